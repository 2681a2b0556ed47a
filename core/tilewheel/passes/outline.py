"""Cuts a traced kernel into the host's steps and a program for each phase.

The frontend hands on one block, in which grids stand among other statements. Each grid becomes a launch. So does
each run of statements that writes memory, or works out something that later phases should not each work out again.
Those leave their values in scratch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.analysis import Dependence, is_host_operation
from tilewheel.errors import KernelError
from tilewheel.ir import Block, Memory, Node, Value
from tilewheel.passes.simplify import without_dead_code
from tilewheel.passes.steps import make_launch, scratch_like

_STEPS = (ir.Grid, ir.Launch, ir.Allocate, ir.Clear, ir.Require)


def outline(traced: ir.Sequence) -> ir.Sequence:
    # No node reads an extent, so the scalars at the start all stay for now.
    count = ir.scalars_at_start(traced.body)
    body = (*traced.body[:count], *without_dead_code(traced.body[count:]))
    traced = replace(traced, body=_carried_in_scratch(body, _device_values(body)))
    grids = [node for node in traced.body if _holds_steps(node)]
    if not grids:
        whole = ir.Grid((), body[count:], location=traced.location)
        traced = replace(traced, body=(*body[:count], whole))
    if len(grids) > 1 or not all(isinstance(grid, ir.Grid) for grid in grids):
        return _Outliner(traced).run()
    # The one program of a kernel takes its operands as they are declared.
    single = _Outliner(traced, traced.operands).run()
    return single if len(single.programs) == 1 else _Outliner(traced).run()


def _is_scalar(node: Node) -> bool:
    return isinstance(node, ir.Const | ir.Map) and not node.axes


def _holds_steps(node: Node) -> bool:
    return any(isinstance(inner, _STEPS) for inner in ir.walk([node]))


def _device_values(body: Block) -> set[object]:
    """Those that the host cannot work out."""
    seeds: list[Value] = []
    for node in ir.walk(body):
        if isinstance(node, Value) and not is_host_operation(node):
            seeds.append(node)
        elif isinstance(node, ir.Loop) and isinstance(node.over, ir.Tiles | ir.Threads):
            seeds += (*ir.results(node), *ir.bound_inside(node))
    return set(Dependence(body).on(seeds))


def _cells(new: ir.Builder, value: Value) -> list[Value]:
    return [new.index(axis) for axis in value.axes]


def _room_for(value: Value) -> ir.Scratch:
    extents = [axis.extent for axis in value.axes if axis.extent]
    return scratch_like(value.name or "kept", value.dtype, extents, value.location)


def _carried_in_scratch(body: Block, device: set[object]) -> Block:
    """What loops and branches around grids carry and merge goes through scratch, unless the host has it."""
    loads: dict[Value, Value] = {}

    def through(room: Memory, variable: Value | None, value: Value | None = None) -> list[Node]:
        """The store of `value`, or the load that stands for `variable`."""
        new = ir.Builder(room.location)
        if value is not None:
            new.store(room, _cells(new, value), value)
        elif variable is not None:
            loads[variable] = new.load(room, *_cells(new, variable))
        return new.nodes

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, ir.Loop | ir.If) and _holds_steps(node)):
            return None
        before: list[Node] = []
        after: list[Node] = []
        for result in (result for result in ir.results(node) if result in device):
            before.append(ir.Allocate(room := _room_for(result), location=node.location))
            after += through(room, result)
            if isinstance(node, ir.Loop):
                (carry,) = (carry for carry in node.carries if carry.result is result)
                before += through(room, None, carry.initial)
                body = (*through(room, carry.inside), *node.body, *through(room, None, carry.update))
                node = replace(node, body=body, carries=tuple(c for c in node.carries if c is not carry))
            else:
                (merge,) = (merge for merge in node.merges if merge.result is result)
                then, otherwise = through(room, None, merge.then), through(room, None, merge.otherwise)
                merges = tuple(other for other in node.merges if other is not merge)
                node = replace(node, then=(*node.then, *then), otherwise=(*node.otherwise, *otherwise), merges=merges)
        return [*before, node, *after]

    for node in ir.walk(body):
        _check_control(node, device)
    body = ir.rewrite_block(body, rule)
    return ir.substitute_block(body, loads) if loads else body


def _check_control(node: Node, device: set[object]) -> None:
    if isinstance(node, ir.Grid) and not device.isdisjoint(ir.inputs(node)):
        raise KernelError(
            "a grid's bounds may use only extents and scalar arguments",
            node.location,
            "run the grid over the whole extent, and put this bound on a loop or an `if` inside it",
        )
    if isinstance(node, ir.Launch) and not device.isdisjoint(ir.inputs(node)):
        raise KernelError(
            f"a scalar that `{node.program.name}` is given may use only extents and scalar arguments",
            node.location,
            "store it in scratch, and take it as an operand with no extents, such as f32[()]",
        )
    if isinstance(node, ir.Loop | ir.If) and _holds_steps(node):
        if any(isinstance(level, ir.Tiles | ir.Threads) for level in ir.levels(node)):
            message = "a loop over tiles or threads cannot hold a grid, scratch or a call of a kernel"
            raise KernelError(message, node.location, "loop with `range`, or put this loop inside the grid")
        if not device.isdisjoint(ir.controls(node)):
            raise KernelError(
                "a loop or an `if` around a grid may use only extents and scalar arguments",
                node.location,
                "put this test inside the grid",
            )


def _reads(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in ir.walk(list(nodes)) for value in ir.inputs(node)]


def _written(nodes: Iterable[Node]) -> set[Memory]:
    found: set[Memory] = set()
    for node in ir.walk(list(nodes)):
        if isinstance(node, ir.Store | ir.Atomic | ir.Clear):
            found.add(node.memory)
        elif isinstance(node, ir.Launch):
            pairs = zip(node.program.operands, node.operands, strict=True)
            found.update(memory for own, memory in pairs if own.mode is not ir.Mode.IN)
    return found


def _has_effects(node: Node) -> bool:
    """Beyond the shared memory of its instance."""
    return bool(ir.nodes_of([node], ir.Print, ir.Check)) or any(
        not isinstance(each, ir.Shared) for each in _written([node])
    )


class _Outliner:
    def __init__(self, traced: ir.Sequence, keeps: Sequence[Memory] = ()) -> None:
        self.traced = traced
        self.keeps = keeps
        self.device = _device_values(traced.body)
        self.steering = self._steering()
        self.sources: dict[Value, Node | Memory] = {}
        """How a later program gets a value: it runs this node again, or loads this scratch."""
        self.fillers: dict[Memory, list[Node]] = {}
        """The statements outside grids that write each shared memory, which each instance runs for itself."""
        self.order: dict[object, int] = {}
        self.spent: set[Memory] = set()
        """Shared memory that a program has written, and that ended with it."""
        self.launches = 0

    def _steering(self) -> set[object]:
        """What the host must know in order to take its steps."""
        regions = [node for node in ir.walk(self.traced.body) if isinstance(node, ir.Grid | ir.Loop | ir.If)]
        roots = [v for node in regions if _holds_steps(node) for v in (*ir.controls(node), *ir.inputs(node))]
        return set(Dependence(self.traced.body).of(roots))

    def run(self) -> ir.Sequence:
        body = self.block(self.traced.body)
        if not self.launches:
            body += (self.launch(ir.Grid((), (), location=self.traced.location)),)
        return replace(self.traced, body=body)

    def is_hosts(self, node: Node) -> bool:
        """Whether it is a step, or a loop or a branch whose variables programs get from the host."""
        return _holds_steps(node) or (
            isinstance(node, ir.Region)
            and not self.steering.isdisjoint(ir.results(node))
            and all(self.device.isdisjoint(ir.results(n)) and not _has_effects(n) for n in ir.walk([node]))
        )

    def block(self, block: Block) -> Block:
        steps: list[Node] = []
        start = 0
        for place, node in enumerate((*block, None)):
            if node is not None and not self.is_hosts(node):
                continue
            steps += self.statements(block[start:place], block[place:])
            start = place + 1
            if isinstance(node, ir.Grid):
                steps.append(self.launch(node))
            elif node is not None:
                steps.append(ir.map_blocks(node, self.block))
        return tuple(steps)

    def statements(self, nodes: Block, rest: Block) -> list[Node]:
        """The steps for what stands between two others."""
        changing, once = _written(rest), []
        for node in reversed(nodes):
            is_repeatable = not _has_effects(node) and not self.is_costly(node, rest)
            loaded = {each.memory for each in ir.accesses([node]) if not isinstance(each.memory, ir.Shared)}
            once += [] if is_repeatable and changing.isdisjoint(loaded) else [node]
            changing |= _written([node])
        own = set(once)
        wanted = self.wanted_later(nodes, own, rest)
        rooms = {value: _room_for(value) for node in reversed(once) for value in ir.results(node) if value in wanted}
        steps: list[Node] = [node for node in nodes if _is_hosts_too(node, self.device)]
        if rooms or any(map(_has_effects, once)):
            new = ir.Builder(once[-1].location)
            for value, room in rooms.items():
                new.store(room, _cells(new, value), value)
            steps += (ir.Allocate(room, location=room.location) for room in rooms.values())
            steps.append(self.launch(ir.Grid((), (*nodes, *new.nodes), location=once[-1].location)))
        for node in nodes:
            self.order[node] = len(self.order)
            if node not in own:
                self.sources.update(dict.fromkeys(ir.results(node), node))
                for memory in _written([node]):
                    self.fillers.setdefault(memory, []).append(node)
                    self.spent.discard(memory)
        self.sources.update(rooms)
        self.order.update(dict.fromkeys(rooms, -1))
        return steps

    def is_costly(self, node: Node, rest: Block) -> bool:
        """Whether it should run once, and not in each instance of the grids that use it."""
        if not ((ir.crossed(node) or isinstance(node, ir.Loop)) and ir.nodes_of(rest, ir.Grid)):
            return False
        if any(isinstance(each.memory, ir.Shared) for each in ir.accesses([node])):
            return False
        inner = list(ir.walk([node]))
        lengths = {axis.extent for each in inner for axis in ir.union_axes(ir.inputs(each))}
        lengths |= {bound for each in inner for level in ir.levels(each) for bound in ir.bounds(level)}
        lengths = {length for length in lengths if length is not None and not isinstance(length, ir.Const)}
        # Ahead of the first grid a launch would be added, which pays only where the work would grow with the square.
        grids = ir.nodes_of(rest, ir.Grid)
        return bool(self.launches) or any(not lengths.isdisjoint(ir.inputs(grid)) for grid in grids)

    def wanted_later(self, nodes: Block, once: set[Node], rest: Block) -> set[Value]:
        wanted = set(_reads(rest))
        shared = {each.memory for each in ir.accesses(rest)}
        for node in reversed(nodes):
            is_wanted = not wanted.isdisjoint(ir.results(node)) or not shared.isdisjoint(_written([node]))
            if is_wanted and node not in once:
                wanted.update(_reads([node]))
                shared.update(each.memory for each in ir.accesses([node]))
        return wanted

    def launch(self, grid: ir.Grid) -> ir.Launch:
        """Each instance first works out, or loads, the earlier values that it needs."""
        repeated: dict[Node, None] = {}
        new, loads = ir.Builder(grid.location), dict[Value, Value]()
        pending: list[Node] = [grid, *(n for each in self.traced.operands for n in each.extents)]
        while pending:
            node = pending.pop()
            needs: list[Node] = [f for each in ir.accesses([node]) for f in self.fillers.get(each.memory, ())]
            for value in (*_reads([node]), *_extents_in(node), *([node] if isinstance(node, Value) else ())):
                source = self.sources.get(value)
                if isinstance(source, Memory) and value not in loads:
                    loads[value] = new.load(source, *_cells(new, value))
                    pending += source.extents
                needs += [source] if isinstance(source, Node) else []
            fresh = [need for need in dict.fromkeys(needs) if need not in repeated]
            repeated.update(dict.fromkeys(fresh))
            pending += fresh
        self._refuse_spent_memory([*repeated, grid])
        earlier = sorted(repeated, key=self.order.__getitem__)
        uniform = _uniform([*earlier, *(() if grid.levels else grid.body)], set(loads))
        body = tuple(node for node in (*new.nodes, *earlier, *grid.body) if node not in uniform)
        grid = replace(grid, body=ir.substitute_block(body, loads) if loads else body)
        self.launches += 1
        return make_launch(self.traced, grid, tuple(uniform), keeps=self.keeps)

    def _refuse_spent_memory(self, nodes: Sequence[Node]) -> None:
        for access in ir.accesses(nodes):
            if access.memory in self.spent:
                raise KernelError(
                    f"`{access.memory.name}` is shared memory, and ended with the instances that wrote it",
                    access.location,
                    "pass values from one phase to the next in scratch(...)",
                )
        self.spent |= {memory for memory in _written(nodes[-1:]) if isinstance(memory, ir.Shared)}


def _is_hosts_too(node: Node, device: set[object]) -> bool:
    return _is_scalar(node) and node not in device


def _extents_in(node: Node) -> list[Value]:
    inner = list(ir.walk([node]))
    axes = [axis for each in inner if isinstance(each, Value) for axis in each.axes]
    axes += [each.axis for each in inner if isinstance(each, ir.Index)]
    return [*(axis.extent for axis in axes if axis.extent), *(e for a in ir.accesses([node]) for e in a.memory.extents)]


def _uniform(nodes: Sequence[Node], varying: set[Value]) -> dict[Node, None]:
    """The scalars that need only what the launch is given."""
    found: dict[Node, None] = {}
    for node in nodes:
        if _is_scalar(node) and varying.isdisjoint(ir.inputs(node)):
            found[node] = None
        else:
            varying.update(ir.results(node))
    return found
