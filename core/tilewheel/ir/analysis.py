"""Facts about a program that the verifier, the call path and the backends share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tilewheel.errors import Location
from tilewheel.ir.access import affine, without_exact_casts
from tilewheel.ir.nodes import (
    Atomic,
    Axis,
    Fence,
    GlobalOperand,
    If,
    Index,
    Level,
    Load,
    Loop,
    Memory,
    Mode,
    Print,
    Program,
    Range,
    Store,
    Threads,
    Tiles,
    Value,
    Variable,
    While,
)
from tilewheel.ir.walk import Region, bounds, constant, inputs, levels, nodes_of, walk, walk_nested

Source = Value | Axis


def tile_levels(program: Program) -> Mapping[Axis, Tiles]:
    """The level that owns each tile axis."""
    return {level.axis: level for node in walk(program) for level in levels(node) if isinstance(level, Tiles)}


def thread_counts(program: Program) -> list[int]:
    """How many threads each `threads` loop runs."""
    return [loop.over.count for loop in nodes_of(program, Loop) if isinstance(loop.over, Threads)]


def exclusive_operands(program: Program) -> list[GlobalOperand]:
    return [operand for operand in program.operands if operand.mode is Mode.EXCLUSIVE]


def level_variable(level: Tiles | Range) -> Axis | Variable:
    return level.axis if isinstance(level, Tiles) else level.counter


def controls(region: Region) -> tuple[Source, ...]:
    """What decides whether, and how often, the contents of a loop or an `if` run."""
    if isinstance(region, If):
        return (region.condition,)
    if isinstance(region, Loop):
        return (region.over.condition,) if isinstance(region.over, While) else bounds(region.over)
    return ()


class Dependence:
    """What values are computed from, through arithmetic, loads, carries, loop bounds and conditions."""

    def __init__(self, program: Program) -> None:
        self._dependents: dict[Source, list[Source]] = defaultdict(list)
        for node in walk(program):
            if isinstance(node, Value):
                self._add(node, (node.axis,) if isinstance(node, Index) else (*inputs(node), *node.axes))
            for level in levels(node):
                if isinstance(level, Tiles | Range):
                    self._add(level_variable(level), bounds(level))
            if isinstance(node, Loop):
                for carry in node.carries:
                    self._add(carry.inside, (carry.initial, carry.update))
                    self._add(carry.result, (carry.inside, *controls(node)))
            elif isinstance(node, If):
                for merge in node.merges:
                    self._add(merge.result, (merge.then, merge.otherwise, node.condition))

    def _add(self, dependent: Source, sources: Iterable[Source]) -> None:
        for source in sources:
            self._dependents[source].append(dependent)

    def on(self, sources: Iterable[Source]) -> set[Source]:
        """`sources` and all that depends on any of them."""
        found = set(sources)
        pending = list(found)
        while pending:
            fresh = set(self._dependents.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found


def data_dependent(program: Program) -> set[Source]:
    """The values and axes that depend on the contents of memory."""
    return Dependence(program).on(nodes_of(program, Load, Atomic))


def beyond_tiles(program: Program) -> tuple[str, Location, str] | None:
    """For a target that runs only tiles, the arguments of its `refusal` of the first thing that needs more."""
    for node in walk(program):
        match node:
            case Loop(Threads()):
                return "has no threads", node.location, "write this with tiles"
            case Atomic() | Fence():
                return "has no atomics", node.location, "write with += to an Accumulate[...] operand"
            case Print():
                return "cannot print", node.location, "run the kernel with tw.interpret to see its values"
    for memory in program.shared:
        return "has no shared memory", memory.location, "keep the values in a tile"
    return None


def is_covered(program: Program, memory: Memory) -> bool:
    """Whether a launch provably assigns every cell of `memory`, so that a fresh one needs no clearing."""
    return not memory.mode.adds and any(
        isinstance(node, Store) and node.memory is memory and _covers(node, around)
        for node, around in walk_nested(program)
    )


def _covers(store: Store, around: tuple[Region, ...]) -> bool:
    if any(isinstance(region, If) for region in around):
        return False
    unused: list[Level] = [level for region in around for level in levels(region)]
    seen: set[Source] = set()
    for index, extent in zip(store.indices, store.memory.extents, strict=True):
        variable: Source = index.axis if isinstance(index, Index) and index.part == "lanes" else index
        if variable in seen or not _spans(variable, extent, unused):
            return False
        seen.add(variable)
    # Any other loop around the store might run no step.
    return not unused


def _spans(variable: Source, extent: Value, unused: list[Level]) -> bool:
    """Whether `variable` takes every value below `extent`. Removes the levels that this relies on."""
    if isinstance(variable, Axis) and variable.extent is not None:
        return variable.extent is extent
    for level in unused:
        if isinstance(level, Tiles | Range) and level_variable(level) is variable:
            unused.remove(level)
            if isinstance(level, Tiles) and level.parent is not None:
                return _spans(level.parent, extent, unused)
            is_dense = isinstance(level, Tiles) or constant(level.step) == 1
            return is_dense and constant(level.start) == 0 and level.stop is extent
    return False


def separating_levels(program: Program, memory: Memory) -> tuple[Tiles | Range, ...]:
    """The grid's levels along which instances provably touch different cells of `memory`.

    Instances that differ in one of these never meet there, so only the other levels need an order or atomics.
    """
    owners = tile_levels(program)

    def position(index: Value) -> tuple[Source, int] | None:
        form = affine(index)
        if form is None or not index.axes:
            return without_exact_casts(index), 0
        axis = form.unit_axis
        if axis is None or form.offset.constant is None:
            return None
        while axis in owners and (parent := owners[axis].parent) is not None:
            axis = parent
        return axis, form.offset.constant

    accesses = [node for node in walk(program) if isinstance(node, Load | Store | Atomic) and node.memory is memory]
    columns = [set(map(position, column)) for column in zip(*(node.indices for node in accesses), strict=True)]
    agreed = {only[0] for column in columns if len(column) == 1 for only in column if only}
    return tuple(level for level in program.grid.levels if not accesses or level_variable(level) in agreed)
