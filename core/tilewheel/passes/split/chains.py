"""Finds the work of a program that runs along one long extent, and whether parts of it can run side by side."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.analysis import Fold, Linear, Recurrence, Rescaled, Selection, ShiftedSum
from tilewheel.ir import Axis, Carry, Dot, Loop, Memory, Node, Reduce, Value

REDUCTION_OF = {row.combine: name for name, row in ir.REDUCTIONS.items() if row.result is None}

_MOST_STAGES = 3
_SHORTEST = 256
"""A fixed extent below this is never split."""


@dataclass(frozen=True, eq=False)
class Chain:
    program: ir.Program
    start: Value
    stop: Value
    axis: Axis | None
    """The whole axis of this extent, if the program has one."""
    stages: Mapping[Node, int]
    """Each loop, reduction, dot or scan along it that gives something. One needs only those of earlier stages."""
    kinds: Mapping[Carry, Recurrence]
    shifted: Mapping[Node, ShiftedSum]
    """The sums that are found in the stage of their maximum."""
    spread: tuple[Node, ...]
    """The loops and stores along it that the last launch runs, each part its own share."""

    @property
    def work(self) -> list[Node]:
        return list(dict.fromkeys((*self.stages, *self.spread)))

    def along(self, node: Node) -> bool:
        return self.axis in (node.axes if isinstance(node, Value) else ir.union_axes(ir.inputs(node)))


@dataclass(frozen=True)
class Obstacle:
    """Why the work along an extent stays in one piece."""

    location: ir.Location
    reason: str
    chain: Chain
    """The work, which can be measured but not split."""


def find_chain(program: ir.Program, uniform: Collection[Value], flags: Collection[Memory]) -> Chain | None:
    """That with dots, or else with the most work, or the smallest results. Any part may set the `flags`."""

    def rank(chain: Chain) -> tuple[bool, int, int]:
        axes = max((len(value.axes) for unit in chain.stages for value in ir.results(unit)), default=0)
        return bool(ir.nodes_of(chain.work, Dot)), len(chain.stages), -axes

    return max((found for found in survey(program, uniform, flags) if isinstance(found, Chain)), key=rank, default=None)


def survey(program: ir.Program, uniform: Collection[Value], flags: Collection[Memory]) -> list[Chain | Obstacle]:
    """For each extent that may be long and has work along it."""
    if not all(bound in uniform for bound in ir.inputs(program.grid)):
        return []
    found = (_Finder(program, *span, flags).find() for span in dict.fromkeys(_spans(program, uniform)))
    return list(filter(None, found))


def _spans(program: ir.Program, uniform: Collection[Value]) -> Iterator[tuple[Value | None, Value]]:
    """The start, or None for 0, and the stop."""
    for node in program.grid.body:
        spans: list[tuple[Value | None, Value]] = []
        if isinstance(node, Loop) and is_dense(node.over) and not _crosses_a_window(program, node):
            start, stop = ir.bounds(node.over)[:2]
            spans = [(None if ir.constant(start) == 0 else start, stop)] if start in uniform else []
        elif isinstance(node, Value):
            spans = [(None, axis.extent) for axis in node.axes if axis.extent is not None]
        yield from (span for span in spans if span[1] in uniform and (ir.constant(span[1]) or _SHORTEST) >= _SHORTEST)


def _crosses_a_window(program: ir.Program, loop: Loop) -> bool:
    """Whether it shifts the tiles that inner loops multiply, as in a convolution. It has too few steps to split."""
    inner = ir.nodes_of(loop.body, Loop)
    if not isinstance(loop.over, ir.Range) or not ir.nodes_of(inner, Dot):
        return False
    shifted = analysis.Dependence(program).on([loop.over.counter])
    axes = {level.axis for level in program.grid.levels if isinstance(level, ir.Tiles)}
    indices = (index for load in ir.nodes_of(inner, ir.Load) for index in load.indices)
    return any(index in shifted and not axes.isdisjoint(index.axes) for index in indices)


def is_dense(level: ir.Level) -> bool:
    if isinstance(level, ir.Range):
        return analysis.has_any_tiles(level)
    return isinstance(level, ir.Tiles)


class _Finder:
    def __init__(self, program: ir.Program, start: Value | None, stop: Value, flags: Collection[Memory]) -> None:
        self.program, self.start, self.stop, self.flags = program, start, stop, flags
        self.body = program.grid.body
        self.dependence = analysis.Dependence(program)
        axes = (axis for node in self.body if isinstance(node, Value) for axis in node.axes if axis.extent is stop)
        self.axis = next(axes, None) if start is None else None
        self.kinds: dict[Carry, Recurrence] = {}

    def find(self) -> Chain | Obstacle | None:
        axis = self.axis
        loops = [node for node in self.body if isinstance(node, Loop) and self.runs_along(node)]
        units = [node for node in self.body if axis in ir.crossed(node) or (node in loops and ir.results(node))]
        shifted = {found.total: found for found in analysis.shifted_sums(self.program) if self.is_usable(found, units)}
        stages = self.staged(units, shifted)
        stores = [node for node in self.body if isinstance(node, ir.Store) and axis in ir.union_axes(node.indices)]
        rerun = [loop for loop in loops if not loop.carries or analysis.is_read_on_the_way(loop)]
        spread = tuple(node for node in self.body if node in stores or node in rerun)
        start = self.start or ir.Builder(self.program.location).const(0)
        chain = Chain(self.program, start, self.stop, axis, stages, self.kinds, shifted, spread)  # type: ignore[arg-type]
        for node, reason in self.obstacles(chain, loops):
            return Obstacle(node.location, reason, chain)
        return chain if chain.work else None

    def obstacles(self, chain: Chain, loops: list[Loop]) -> Iterator[tuple[Node, str]]:
        program = self.program
        for node in ir.nodes_of(program, ir.Atomic, ir.Print, ir.Fence):
            yield node, "atomics, fences and prints keep their order"
        for node in ir.nodes_of(program, ir.Sort):
            yield node, "a sort needs its whole row"
        if program.shared or ir.thread_counts(program):
            yield program.grid, "`shared` and `threads` belong to one instance"
        for node in ir.walk([node for node in self.body if isinstance(node, ir.Region)]):
            if (isinstance(node, Value) and self.axis in node.axes) or self.axis in ir.union_axes(ir.inputs(node)):
                yield node, "a loop or branch works on the whole row"
        for loop in loops:
            self.kinds |= combinable_carries(loop, self.dependence)
            for carry in [carry for carry in loop.carries if carry not in self.kinds][:1]:
                kinds = "sum, extreme, rescaled sum or linear recurrence"
                yield loop, f"`{carry.inside.name}` is no {kinds} whose parts could be combined"
        for unit, stage in chain.stages.items():
            if isinstance(unit, ir.Take):
                yield unit, "`at` needs the whole row"
            if stage >= _MOST_STAGES:
                yield unit, f"it needs a scan, or {_MOST_STAGES} reductions one after another"
            if not has_cells(program, unit, self.dependence):
                yield unit, "its partial results do not fit an array with a cell for each instance"
        if chain.work and not self.keeps_order(loops, chain.spread):
            yield chain.work[0], "one part could see what another writes"

    def runs_along(self, loop: Loop) -> bool:
        if not is_dense(loop.over):
            return False
        start, stop = ir.bounds(loop.over)[:2]
        return stop is self.stop and (start is self.start or (self.start is None and ir.constant(start) == 0))

    def is_usable(self, found: ShiftedSum, units: list[Node]) -> bool:
        """A weight may have axes of its own, as attention's values do, but is not to wait for another unit."""
        weights = self.dependence.of([found.weight] if found.weight else [])
        is_plain = found.exponential.scale.is_positive and found.peak.dtype is found.total.dtype
        is_plain &= found.weight is None or found.weight.dtype is found.total.dtype
        is_plain &= weights.isdisjoint(value for unit in units for value in ir.results(unit))
        fits = found.total.axes == found.peak.axes or (found.weight and set(found.total.axes) > set(found.peak.axes))
        return bool(is_plain and fits) and found.total in units and found.peak in units

    def staged(self, units: list[Node], shifted: Mapping[Reduce, ShiftedSum]) -> dict[Node, int]:
        stages: dict[Node, int] = {}
        for unit in units:
            if isinstance(unit, Reduce) and unit in shifted:
                stages[unit] = stages[shifted[unit].peak]
                continue
            sources = self.dependence.of(value for node in ir.walk([unit]) for value in ir.inputs(node))
            earlier = [other for other in stages if not sources.isdisjoint(ir.results(other))]
            # A scan's own values exist only in the last launch.
            is_late = any(isinstance(other, Value) and self.axis in other.axes for other in earlier)
            stages[unit] = _MOST_STAGES if is_late else max((stages[other] + 1 for other in earlier), default=0)
        return stages

    def keeps_order(self, loops: list[Loop], spread: tuple[Node, ...]) -> bool:
        """Whether no part, and no launch, can see what another wrote too soon or too late."""
        tops = {inner: node for node in self.body for inner in ir.accesses([node])}
        for memory in self.program.operands:
            found = [] if memory in self.flags else ir.accesses(self.program, memory)
            stores = [node for node in found if isinstance(node, ir.Store)]
            if found[len(found) - len(stores) :] != stores:
                return False
            in_parts = [store for store in stores if tops[store] in spread or tops[store] in loops]
            if not in_parts:
                # One part writes it, while the others may still have to read it.
                if spread and stores and len(stores) < len(found):
                    return False
                continue
            is_early = any(tops[store] not in spread for store in in_parts)
            if memory.mode is ir.Mode.EXCLUSIVE or (is_early and len({tops[node] for node in found}) > 1):
                return False
            places = {self.place(node, tops[node]) for node in found}
            if memory.mode is not ir.Mode.ACCUMULATE and (len(places) > 1 or None in places):
                return False
        return True

    def place(self, access: ir.Load | ir.Store | ir.Atomic, top: Node) -> tuple[int, int] | None:
        """Which of its indices is the position along the chain, and the constant added to that."""
        variable = ir.level_variable(top.over) if isinstance(top, Loop) and self.runs_along(top) else self.axis  # type: ignore[arg-type]
        for place, index in enumerate(access.indices):
            form = analysis.affine(index)
            if index is variable:
                return place, 0
            if form and variable is not None and form.unit_axis is variable and form.offset.constant is not None:
                return place, form.offset.constant
        return None


def combinable_carries(loop: Loop, dependence: analysis.Dependence) -> dict[Carry, Recurrence]:
    """The kinds of those whose parts can be combined."""
    kinds, found = analysis.classify_carries(loop), dict[Carry, Recurrence]()
    own = {value for node in ir.walk([loop]) for value in (*ir.results(node), *ir.bound_inside(node))}
    is_read = analysis.is_read_on_the_way(loop)
    for carry, kind in kinds.items():
        match kind:
            case Fold(op):
                is_usable = op in REDUCTION_OF
            case Selection(test=test):
                is_usable = test == "lt" and not is_read
            case Rescaled(peak, fade):
                leaves = maps_before(fade, own, (peak.inside, peak.update, analysis.without_casts(peak.update)))
                is_usable = leaves is not None and not is_read
            case Linear():
                carried = dependence.on([carry.inside])
                chain = dependence.of([carry.update]) & carried - {carry.inside}
                is_usable = all(isinstance(value, ir.Map) and value in loop.body for value in chain)
            case _:
                continue
        if is_usable:
            found[carry] = kind
    return found


def has_cells(program: ir.Program, unit: Node, dependence: analysis.Dependence) -> bool:
    """Whether its results mean the same in launches that cut the grid into other tiles, and fit an operand."""
    levels = program.grid.levels
    for value in ir.results(unit):
        lacking = [each.axis for each in levels if isinstance(each, ir.Tiles) and each.axis not in value.axes]
        if not dependence.of([value]).isdisjoint(lacking):
            return False
        if sum(isinstance(each, ir.Range) for each in levels) + len(value.axes) >= ir.MAX_RANK:
            return False
    return all(ir.constant(each.step) == 1 for each in levels if isinstance(each, ir.Range))


def maps_before(value: Value, own: Collection[Value], given: Collection[Value]) -> list[Value] | None:
    """The `Const`s and `Map`s among `own` that make `value` of what is `given`, in order; None if it needs others."""
    if value in given or value not in own:
        return []
    if not isinstance(value, ir.Const | ir.Map):
        return None
    found: dict[Value, None] = {}
    for arg in ir.inputs(value):
        if (earlier := maps_before(arg, own, given)) is None:
            return None
        found |= dict.fromkeys(earlier)
    return [*found, value]
