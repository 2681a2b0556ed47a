"""Gives a graph's tensors their names, and their addresses in DM and HBM by lifetime."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

from tilewheel import ir

from tilewheel_dm.chip import round_up
from tilewheel_dm.graph import (
    RESHAPE,
    Argument,
    Commit,
    Computed,
    Dimension,
    Dims,
    Gather,
    Graph,
    Pick,
    Scatter,
    Tensor,
)
from tilewheel_dm.layouts import HbmLayout, spread
from tilewheel_dm.plan import Buffer, Dma, IndexedTransfer, Plan, Transfer, Work
from tilewheel_dm.schedule import Block, Loop, Statement, flattened, schedule

_HBM_ALIGNMENT = 256


class _Axes(dict[Dimension, str]):
    """Names dimensions as they are asked for. TCL wants a capital first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __missing__(self, dim: Dimension) -> str:
        stem = "".join(word.capitalize() for word in ir.ascii_identifier(dim.name).split("_"))
        self._counts[stem] += 1
        self[dim] = f"{stem}_{self._counts[stem]}"
        return self[dim]


class _Names(dict[Tensor, str]):
    def __init__(self, given: Mapping[Tensor, str]) -> None:
        self._given, self._names = given, ir.Names()

    def __missing__(self, tensor: Tensor) -> str:
        source = tensor.args[0] if tensor.op == RESHAPE else tensor
        name = source.op.name if isinstance(source.op, Argument) else self._given.get(tensor, "")
        # A name with a capital first would be taken for an axis.
        self[tensor] = self._names.fresh(ir.ascii_identifier(name or "t").lower())
        return self[tensor]


class Placement:
    """Arithmetic reads and writes DM. Arguments, results, constants and whatever only rearranges lie in HBM."""

    def __init__(self, graph: Graph, capacity: int) -> None:
        self.returns = {name: _unreshaped(result) for name, result in graph.results.items()}
        self.graph, self.block = graph, schedule(self.returns.values())
        self.names, self.axes = _Names(graph.names), _Axes()
        self.users: dict[Tensor, list[Tensor | None]] = defaultdict(list)
        for item in flattened(self.block):
            for each in (
                item.reads if isinstance(item, Statement) else itertools.chain(*item.op.carries, item.op.stacks)
            ):
                self.users[each].append(item.result if isinstance(item, Statement) else None)
        self.parameters = dict(map(self._parameter, (each for each in self.users if isinstance(each.op, Argument))))
        self.parameters |= {each: each for each in self.returns.values() if isinstance(each.op, Argument)}
        self.layouts = self._layouts()

        self.events: list[Dma | Work] = []
        self.locations: list[ir.Location] = []
        self.buffers: list[Buffer] = []
        self.in_hbm: dict[Tensor, Buffer] = {}
        self.in_dm: dict[Tensor, Buffer] = {}
        for parameter in self.parameters:
            self._allocate(parameter, False)
        self._place(self.block)
        for tensor in self.returns.values():
            self._need_in_hbm(tensor)
        for buffer in self.buffers:
            buffer.last = buffer.last if buffer.is_in_dm else len(self.events) - 1

        heights = _assign_addresses(self.buffers, len(self.events))
        self.peak = max(heights, default=0)
        self.excess = self.peak > capacity and self.peak - capacity + sum(
            max(each.bytes - capacity // 8, 0) for each in self.buffers if each.is_in_dm
        )
        """0 if it fits. It falls when any large buffer shrinks, so that two crowded places are cut in turn."""
        self.crowded = self.locations[heights.index(self.peak)] if heights else graph.program.location

    def plan(self) -> Plan:
        buffers, events = tuple(self.buffers), tuple(self.events)
        return Plan(
            self.graph, self.block, self.names, self.axes, self.parameters, self.returns, self.layouts, buffers, events
        )

    def _parameter(self, argument: Tensor) -> tuple[Tensor, Tensor]:
        """An argument that is only reshaped is declared in that shape."""
        first, *others = self.users[argument]
        if first and first.op == RESHAPE and first.dims and not others and argument not in self.returns.values():
            return first, argument
        return argument, argument

    def _layouts(self) -> dict[Tensor, HbmLayout]:
        """Only an argument that goes straight to DM gets one: the vendor's other operations need plain tensors."""
        layouts = {}
        for tensor in self.parameters:
            found = {None} if tensor in self.returns.values() else self._steps_taken(tensor)
            if len(found) == 1 and (steps := found.pop()) is not None:
                layouts[tensor] = HbmLayout.for_dma(tensor, steps)
        return {tensor: layout for tensor, layout in layouts.items() if layout != HbmLayout.plain(tensor)}

    def _steps_taken(self, tensor: Tensor) -> set[Dims | None]:
        """For each way in which it reaches DM, the steps that pick from it on the way. None is any other use."""
        found: set[Dims | None] = set()
        for user in self.users[tensor]:
            if user and isinstance(user.op, Pick):
                found |= {None if rest is None else (user.op.step, *rest) for rest in self._steps_taken(user)}
            else:
                found.add(() if user and isinstance(user.op, Computed) else None)
        return found

    def _add(self, event: Dma | Work, location: ir.Location, *touched: Buffer) -> None:
        for buffer in touched:
            buffer.last = len(self.events)
        self.events.append(event)
        self.locations.append(location)

    def _allocate(self, tensor: Tensor, is_in_dm: bool) -> Buffer:
        hbm_layout = self.layouts.get(tensor) or HbmLayout.plain(tensor)
        layout = spread(tensor, self.axes) if is_in_dm else hbm_layout.mapping(self.axes)
        buffer = Buffer(self.names[tensor], tensor.dtype, layout, len(self.events), len(self.events))
        self.buffers.append(buffer)
        (self.in_dm if is_in_dm else self.in_hbm)[tensor] = buffer
        return buffer

    def _need_in_dm(self, tensor: Tensor) -> Buffer:
        if tensor not in self.in_dm:
            whole, steps = tensor, list[str]()
            while isinstance(whole.op, Pick):
                steps.insert(0, self.axes[whole.op.step])
                whole = whole.args[0]
            source = self._need_in_hbm(whole)
            self._add(Transfer(source, self._allocate(tensor, True), tuple(steps)), tensor.location)
        return self.in_dm[tensor]

    def _need_in_hbm(self, tensor: Tensor) -> Buffer:
        if tensor not in self.in_hbm:
            source = self.in_dm.get(tensor)
            destination = self._allocate(tensor, False)
            event = Transfer(source, destination) if source else Work(f"{destination.name} is made in HBM")
            self._add(event, tensor.location, source or destination)
        return self.in_hbm[tensor]

    def _place(self, block: Block) -> None:
        for item in block:
            if isinstance(item, Loop):
                self._place_loop(item)
            elif item.result not in self.in_hbm and item.result not in self.parameters.values():
                self._place_statement(item)

    def _place_statement(self, statement: Statement) -> None:
        result, reads = statement.result, statement.reads
        is_moved = len(statement.chain) == 1 and isinstance(result.op, Commit) and result.dtype is reads[0].dtype
        if isinstance(result.op, Computed) and not (is_moved and reads[0] not in self.in_dm):
            used = [self._need_in_dm(each) for each in reads]
            text = f"compute {self._allocate(result, True).name} from {', '.join(each.name for each in used)}"
            self._add(Work(text), result.location, *used)
        elif isinstance(result.op, Gather):
            table, index = map(self._need_in_hbm, reads)
            self._add(IndexedTransfer(table, self._allocate(result, True), index), result.location)
        elif isinstance(result.op, Scatter):
            rows = self.in_dm.get(reads[0]) or self._need_in_hbm(reads[0])
            index, initial = map(self._need_in_hbm, reads[1:])
            self._add(IndexedTransfer(rows, self._allocate(result, False), index, initial), result.location, rows)
        else:
            for each in reads:
                if each in self.in_dm:
                    self._need_in_hbm(each)

    def _place_loop(self, loop: Loop) -> None:
        step, location = self.axes[loop.op.step], next(iter(loop.outcomes.values())).location
        for initial, state, _ in loop.op.carries:
            self.in_dm[state] = self.in_dm[loop.outcomes.get(state, state)] = self._need_in_dm(initial)
        start, before = len(self.events), dict(self.in_dm)
        stacks = {each: self._allocate(loop.outcomes[each], False) for each in loop.op.stacks if each in loop.outcomes}
        self._add(Work(f"for each of the {loop.op.step.size} steps of {step}:"), location)
        self._place(loop.body)
        for value, stack in stacks.items():
            if source := self.in_dm.get(value):
                self._add(Transfer(source, stack, (step,)), value.location, source)
        kept = [self.in_dm[each] for _, *pair in loop.op.carries for each in pair if each in self.in_dm]
        kept += [buffer for buffer in before.values() if buffer.last >= start]
        self._add(Work(f"end of {step}"), location, *kept)
        self.in_dm = before


def _unreshaped(tensor: Tensor) -> Tensor:
    """A last reshape is left to the launcher."""
    return tensor.args[0] if tensor.op == RESHAPE and tensor.args[0].dims else tensor


def _assign_addresses(buffers: list[Buffer], events: int) -> list[int]:
    """Gives each buffer of DM the lowest address that is free while it lives. Returns how high each event reaches."""
    end, heights = 0, [0] * events
    live: list[Buffer] = []
    for buffer in buffers:
        if not buffer.is_in_dm:
            buffer.address, end = end, round_up(end + buffer.bytes, _HBM_ALIGNMENT)
            continue
        live = sorted((each for each in live if each.last >= buffer.first), key=lambda each: each.address)
        for other in live:
            if buffer.address + buffer.bytes > other.address:
                buffer.address = max(buffer.address, other.address + other.bytes)
        live.append(buffer)
        heights[buffer.first] = max(heights[buffer.first], buffer.address + buffer.bytes)
    return heights
