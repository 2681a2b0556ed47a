"""The values of a program in the layouts that their users ask for.

Nodes that must run where they stand (dots, reductions, accesses to memory that changes, regions) are printed in
order. The others leave a gap, which is filled when a user asks for the value in some layout.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Map, Value

from tilewheel_simt.dialect.code import Code, all_of
from tilewheel_simt.emit.hazards import Hazards
from tilewheel_simt.emit.writer import Writer
from tilewheel_simt.layout.bits import Layout, Position, SharedTile, Tile, gather, restricted
from tilewheel_simt.schedule.approximation import is_rounding
from tilewheel_simt.schedule.facts import without_sign
from tilewheel_simt.schedule.margins import Margins
from tilewheel_simt.schedule.plan import Plan

_DEEPEST_EXPRESSION = 6


@dataclass
class Definition:
    """The place where a value is defined, and the forms in which it exists so far."""

    code: Code
    loops: int
    tiles: dict[Layout, Tile] = field(default_factory=dict)
    staged: dict[tuple[SharedTile, Axis], SharedTile] = field(default_factory=dict)
    is_anchored: bool = False
    """Whether it cannot be computed again, so that other layouts are conversions of the first."""


@dataclass
class OrderedLoop:
    """The loop in which a block runs instances one after another."""

    before: Code
    steady: Sequence[ir.Store]
    is_first: str
    sums: dict[ir.Store, tuple[Layout, Tile]] = field(default_factory=dict)
    """The terms that wait in registers for the end of the loop."""
    assigned: set[ir.Memory] = field(default_factory=set)
    """The operands of which every cell is assigned before it is added to, if there is an instance at all."""


def fills_with_zero(load: ir.Load) -> bool:
    return load.fill is None or (isinstance(load.fill, ir.Const) and repr(float(load.fill.value)) == "0.0")


@dataclass(frozen=True)
class Table:
    """Two arrays in shared memory of `2**bits` slots: the numbers of cells, and what is to be added to them."""

    keys: str
    sums: str
    bits: int


class Values(Writer, abc.ABC):
    """Its attributes beyond those of the plan say where in the text it is, and what is known there."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(schedule := plan.schedule)
        self.plan, self.program, self.placement, self.facts = plan, schedule.program, plan.placement, plan.facts
        self.users, self.region = plan.users, plan.region
        self.conditions: list[str] = []
        """What the host has to check before it launches this kernel."""
        self.asks_for_alignment = schedule.case.is_aligned
        self.definitions: dict[Value, Definition] = {}
        self.nowhere: Layout = (None,) * (schedule.threads.bit_length() - 1)
        """The layout of a scalar."""
        self.loops = 0
        self.in_threads = False
        self.hazards = Hazards(plan)
        self.ordered_loop: OrderedLoop | None = None
        self.spans: dict[Axis, tuple[str, str]] = {}
        """The start and the length of the current tile of each axis."""
        self.full = {axis for axis in schedule.capacities if self.facts.is_always_full(axis)}
        self.early: set[Axis] = set()
        """Axes whose first tile starts before 0, with lanes there that do not count."""
        self.last_pass: set[ir.Node] = set()
        """Accesses to cells that are not wanted again."""
        self.private_copies: dict[ir.Memory, str] = {}
        """For shared arrays of which each lane now has a copy: where those are."""
        self.tables: dict[ir.Memory, Table] = {}
        self.together: Position = {}
        """0 for the low bits of axes whose lengths `conditions` make multiples: one test serves a whole vector."""
        self.known_conditions: Mapping[Value, bool] = {}
        """Conditions that are known for the whole of the current tiles."""
        self.margins = Margins((), set(), {})
        """What is known of the current instance."""
        self.flags: dict[ir.Store, tuple[str, Value]] = {}
        """For the stores by which checks report: the variable that gathers the condition until the end, and that."""
        self.accumulators: dict[Value, Tile] = {}
        """For dots and reductions that only add to a carry: what they add to."""
        self.past_end: dict[tuple[str, Axis], float] = {}
        """What some variables now hold past the end of a short tile."""

    @abc.abstractmethod
    def block(self, block: ir.Block) -> None: ...

    @abc.abstractmethod
    def load(self, node: ir.Load, layout: Layout) -> Tile: ...

    def order_before(self, nodes: Sequence[ir.Node]) -> None:
        """Keeps their accesses behind the earlier ones that they may meet."""
        if not self.in_threads and self.hazards.need_barrier(nodes):
            self.barrier()

    def arguments(self) -> None:
        """Brings the kernel's scalars and its prelude into scope."""
        for variable in (*self.program.dims, *self.program.scalars):
            name = self.names.of(variable)
            self.bind_scalar(variable, f"({name} != 0)" if variable.dtype is ir.boolean else name)
        self.block(self.program.prelude)

    def bind(self, value: Value, layout: Layout, tile: Tile) -> None:
        tiles = {restricted(layout, value.axes): tile}
        self.definitions[value] = Definition(self.code.place(value.location), self.loops, tiles, is_anchored=True)

    def bind_scalar(self, value: Value, expression: str) -> None:
        self.bind(value, self.nowhere, Tile(value.dtype, lambda _: expression))

    def scalar(self, value: Value) -> str:
        return self.tile(value, self.nowhere).at({})

    def tile(self, value: Value, layout: Layout) -> Tile:
        """`value` in `layout`. Any code that this takes goes to where the value is defined."""
        layout = restricted(layout, value.axes)
        # A stack, since unrolled kernels hold chains far longer than Python's recursion allows.
        pending = [(value, layout)]
        while pending:
            wanted, how = pending[-1]
            definition = self.definitions[wanted]
            if how in definition.tiles:
                pending.pop()
            elif missing := [
                need for need in self._needs(wanted, how) if need[1] not in self.definitions[need[0]].tiles
            ]:
                pending += reversed(missing)
            else:
                with self.into(definition.code):
                    definition.tiles[how] = self.compute(wanted, how)
        return self.definitions[value].tiles[layout]

    def origin(self, value: Value, layout: Layout) -> Layout:
        """The layout in which to compute a value that is wanted in `layout`."""
        definition = self.definitions[value]
        if definition.is_anchored:
            return next(iter(definition.tiles))
        if isinstance(value, ir.Load):
            return layout if self.loads_well(value, layout) else self.placement.layout(value)
        return self.placement.fixed(value) or layout

    def loads_well(self, load: ir.Load, layout: Layout) -> bool:
        return self.schedule.is_coalesced(load, layout)

    def is_read_where_used(self, load: ir.Node) -> bool:
        """Whether a load is written out in its user's expression, and so takes no tile of registers."""
        return False

    def operands(self, value: Value) -> tuple[Value, ...]:
        """The arguments that a `Map` needs here."""
        if isinstance(value, Map) and value.op == "where" and value.args[0] in self.known_conditions:
            return (value.args[1 if self.known_conditions[value.args[0]] else 2],)
        if value in self.margins.unclamped:
            return (self.margins.unclamped[value],)
        return value.args if isinstance(value, Map) else ()

    def _needs(self, value: Value, layout: Layout) -> list[tuple[Value, Layout]]:
        if (origin := self.origin(value, layout)) != layout:
            return [(value, origin)]
        return [(arg, restricted(layout, arg.axes)) for arg in self.operands(value)]

    def compute(self, value: Value, layout: Layout) -> Tile:
        if (origin := self.origin(value, layout)) != layout:
            return self.convert(self.tile(value, origin), value.name, value.axes, origin, layout)
        match value:
            case ir.Const(number):
                return self.constant(number, value.dtype)
            case ir.Index(axis, "lanes"):
                start = self.span(axis)[0]
                return Tile(ir.i32, lambda at: _sum(start, self.lane(axis, at)))
            case ir.Index(axis, part):
                start, length = self.span(axis)
                return Tile(ir.i32, lambda _: start if part == "start" else _sum(start, length))
            case ir.Load():
                return self.load(value, layout)
        assert isinstance(value, Map)
        return self._map(value, layout)

    def _map(self, value: Map, layout: Layout) -> Tile:
        args = [self.tile(arg, layout) for arg in self.operands(value)]
        depth = max(arg.depth for arg in args)
        if value.op == "broadcast" or len(args) < len(value.args):
            tile = replace(args[0], name="")
        elif dropped := dict.fromkeys(self.facts.dropped_bits(value), 0):
            # Neighbours then have the same text, and the compiler works out once what follows from it.
            spell, lanes = self.spelling(value), self.tile(without_sign(value.args[0]), layout)
            first = Tile(ir.i32, lambda at: f"(({value.dtype}){lanes.at({**at, **dropped})})")
            tile = Tile(value.dtype, lambda at: spell([first.at(at), args[1].at(at)]), depth=1)
        else:
            spell = self.spelling(value)
            tile = Tile(value.dtype, lambda at: spell([arg.at(at) for arg in args]), depth=depth + 1)
        if is_rounding(value):
            source = args[0]
            wide = Tile(ir.f32, lambda at: self.dialect.cast(source.at(at), source.dtype, ir.f32))
            return replace(tile, unrounded=wide)
        if tile.depth == 0 or (tile.depth < _DEEPEST_EXPRESSION and self._is_written_out(value)):
            return tile
        return self.copy(value.name, tile, value.axes, layout)

    def _is_written_out(self, value: Map) -> bool:
        """Whether a value is printed inside its one user's expression rather than given a variable."""
        if len(self.users[value]) != 1:
            return False
        (user,) = self.users[value]
        if self.region[user] != self.region[value] or isinstance(user, ir.Loop):
            return False
        if isinstance(user, Map) and is_rounding(user) and len(self.users[user]) > 1:
            return False
        if not value.dtype.is_float:
            return bool(value.axes) or not value.name
        # Inside `?:` it would be computed under a branch.
        return not value.name and (not isinstance(user, Map) or (user.axes == value.axes and user.op != "where"))

    def spelling(self, value: Map) -> Callable[[Sequence[str]], str]:
        """From its arguments' elements to its own."""
        dialect, op, dtype = self.dialect, value.op, value.args[-1].dtype
        if op in ("cast", "bitcast"):
            convert = dialect.cast if op == "cast" else dialect.bitcast
            return lambda args: convert(args[0], dtype, value.dtype)
        divisor = ir.constant(value.args[-1]) or 0
        if op in ("floordiv", "mod") and divisor > 0 and divisor.bit_count() == 1:
            tail = f">> {divisor.bit_length() - 1}" if op == "floordiv" else f"& {dialect.literal(divisor - 1, dtype)}"
            return lambda args: f"({args[0]} {tail})"
        is_approximate, key = value in self.plan.approximate, self.plan.spellings.get(value, op)
        if key in dialect.operations or (is_approximate and key in dialect.approximate_operations):
            op = key
        return lambda args: dialect.operation(op, dtype, args, is_approximate)

    def span(self, axis: Axis) -> tuple[str, str]:
        return ("0", self.scalar(axis.extent)) if axis.extent else self.spans[axis]

    def lane(self, axis: Axis, position: Position) -> str:
        """How far into the current tile `position` is."""
        return gather(position.get(bit, 0) for bit in self.schedule.bits([axis]))

    def inside(self, axes: Sequence[Axis]) -> Callable[[Position], list[str]]:
        """The conditions under which a position is not past the end of a short tile."""
        spans = {axis: self.span(axis) for axis in axes if axis not in self.full}

        def conditions(at: Position) -> list[str]:
            lanes = {axis: self.lane(axis, {**at, **self.together}) for axis in spans}
            early = [f"{spans[axis][0]} + {lanes[axis]} >= 0" for axis in spans if axis in self.early]
            return early + [f"{lanes[axis]} < {spans[axis][1]}" for axis in spans]

        return conditions

    def is_zero_past_end(self, value: Value, axis: Axis) -> bool:
        value = analysis.without_exact_casts(value)
        if not isinstance(value, ir.Load) or self.facts.overshoots(value):
            return False
        return axis in value.axes and fills_with_zero(value) and (axis, 0) not in self.facts.repeats(value)

    def holds_past_end(self, number: ir.Number, value: Value, layout: Layout, axis: Axis) -> bool:
        """For a value that has been computed in `layout`."""
        if isinstance(value, Map) and is_rounding(value) and number == 0:
            value = value.args[0]
        tile = self.definitions[value].tiles.get(restricted(layout, value.axes))
        return tile is not None and self.past_end.get((tile.name, axis)) == number

    def masked(self, value: Value, layout: Layout, axis: Axis) -> Tile:
        """`value`, with 0 past the end of the tile along `axis`."""
        tile, inside = self.tile(value, layout), self.inside([axis])
        if axis in self.full or self.is_zero_past_end(value, axis) or self.holds_past_end(0, value, layout, axis):
            return tile

        def hide(shown: Tile) -> Tile:
            zero = self.dialect.literal(0, shown.dtype)
            return Tile(shown.dtype, lambda at: f"({all_of(inside(at))} ? {shown.at(at)} : {zero})")

        return replace(hide(tile), unrounded=hide(tile.unrounded) if tile.unrounded else None)

    def stage(self, dot: ir.Dot, requests: Sequence[tuple[Value, SharedTile]]) -> list[SharedTile]:
        """The sides of a dot in shared memory, with 0 past the end of its depth. Each is staged once for its loop."""
        placed: dict[int, SharedTile] = {}
        over, passing = dot.over, []
        for place, (value, form) in enumerate(requests):
            definition, layout = self.definitions[value], self.staging_layout(value, form)
            tile = self.masked(value, layout, over)
            if definition.loops == self.loops:
                passing.append((place, value, tile, layout))
                continue
            if (form, over) not in definition.staged:
                with self.into(definition.code):
                    self.barrier()
                    definition.staged[form, over] = self.keep(form)
                    self.write(definition.staged[form, over], tile, value.axes, layout)
                    self.publish()
            placed[place] = definition.staged[form, over]
        if passing:
            rooms = self.rooms(dot, [requests[place][1] for place, *_ in passing])
            for (place, value, tile, layout), room in zip(passing, rooms, strict=True):
                self.write(room, tile, value.axes, layout)
                placed[place] = room
            self.publish()
        return [placed[place] for place in range(len(requests))]

    def staging_layout(self, value: Value, form: SharedTile) -> Layout:
        return self.placement.layout(value)

    def rooms(self, dot: ir.Dot, forms: Sequence[SharedTile]) -> list[SharedTile]:
        """Where sides of a dot can be written now."""
        return self.scratch(*forms)

    def publish(self) -> None:
        """Makes what was staged visible to the matrix unit."""
        self.barrier()


def _sum(start: str, offset: str) -> str:
    return offset if start == "0" else f"({start} + {offset})"
