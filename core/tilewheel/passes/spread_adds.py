"""Keeps `+=` from many instances accurate on a target that would add each term straight to its cell."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Builder, Memory, Node, Program, Store, Term, Value, call, i64
from tilewheel.passes.split.partials import fold
from tilewheel.passes.steps import for_each_cell, host_of, make_launch, map_launches, scratch_like, with_arguments
from tilewheel.passes.stream import stream_axes, unbounded_axes

Level = ir.Tiles | ir.Range | ir.Threads

_TILE = 64
"""The size that a backend is taken to give the tiles of a product. Any other tile may have one element."""
_UNALIGNED_ROW, _VECTOR = 4096, 8
"""A longer row has its sum in registers only if it moves as vectors."""


def spread_adds(sequence: ir.Sequence, most: int, longest_row: int) -> ir.Sequence:
    """A call with more than `most` adds to a cell makes them to as many copies as that takes, which are then summed.

    It leaves the adds that a backend gathers itself: those of programs without dots or threads, up to `longest_row`.
    """

    def spread(launch: ir.Launch) -> Sequence[Node] | None:
        program = launch.program
        host, known = host_of(program)
        if not (repeats := _repeats(program, known)):
            return None
        counts = {store: _product(host, [_steps(program, x) for x in levels]) for store, levels in repeats.items()}
        rows = {store: _rows(program, store) for store in repeats}
        needs = [
            (counts[x] > most) & (_is_long(_product(host, rows[x]), longest_row) if rows[x] else True) for x in rows
        ]
        copies = host.cast(
            (functools.reduce(functools.partial(host.map, "maximum"), counts.values()) + most - 1) // most, ir.i32
        )

        def with_copies() -> None:
            rooms = {x.memory: _room(x.memory, copies) for x in repeats}
            for room in rooms.values():
                host.nodes.extend((ir.Allocate(room, location=room.location), ir.Clear(room, location=room.location)))
            changed = ir.rewrite(program, functools.partial(_to_copies, repeats, rooms, copies))
            changed = stream_axes(changed, {axis for axis in unbounded_axes(changed) if any(rows.values())})[0]
            modes: dict[Memory, ir.Mode] = dict.fromkeys(rooms.values(), ir.Mode.ACCUMULATE)
            host.emit(make_launch(program, changed.grid, changed.prelude, modes, ir.exclusive_operands(program)))
            for memory, room in rooms.items():
                host.emit(
                    for_each_cell(program, program.prelude, memory, functools.partial(_sum, memory, room, copies))
                )

        whole = ir.Launch(program, program.operands, program.dims, program.scalars, location=launch.location)
        host.branch(functools.reduce(lambda a, b: a | b, needs), with_copies, lambda: host.nodes.append(whole))
        return with_arguments(host.nodes, launch)

    return map_launches(sequence, spread) if most else sequence


def _repeats(program: Program, known: Collection[Value]) -> dict[Store, list[Level]]:
    """For each add that is made plainly, the levels along which it meets the same cells."""
    dots, dependence = ir.nodes_of(program, ir.Dot), analysis.Dependence(program)
    loaded, later = analysis.data_dependent(program), dependence.on(dots)
    # A side that is rounded from another dot has lost more than these adds can.
    coarse = dependence.on(
        dot for dot in dots if dot.left.dtype.bits < 32 and not later.isdisjoint((dot.left, dot.right))
    )
    found: dict[Store, list[Level]] = {}
    for store, around in ir.walk_nested(program):
        if not (isinstance(store, Store) and store.memory.mode is ir.Mode.ACCUMULATE and store.memory.dtype is ir.f32):
            continue
        is_plain = dots or ir.thread_counts(program) or _rows(program, store)
        if not is_plain or store.value in coarse or not loaded.isdisjoint(store.indices):
            continue
        moving = dependence.of(store.indices)
        levels = [
            level
            for region in around
            for level in ir.levels(region)
            if not isinstance(level, ir.While) and all(bound in known for bound in ir.bounds(level))
            if (level.axis if isinstance(level, ir.Tiles) else level.counter) not in moving
        ]
        found |= {store: levels} if levels else {}
    return found


def _rows(program: Program, store: Store) -> list[Term]:
    """The run-time extents of the rows that it adds, if a reduction or a branch keeps those from the grid."""
    is_kept = ir.nodes_of(program, ir.Reduce, ir.If) and not ir.nodes_of(program, ir.Dot)
    return [axis.extent.to(i64) for axis in store.value.axes if is_kept and axis.extent and not axis.size]


def _is_long(row: Value, longest: int) -> ir.Expression:
    return (row > longest) | ((row > _UNALIGNED_ROW) & call("ne", row % _VECTOR, 0))


def _product(new: Builder, factors: Sequence[Term]) -> Value:
    """It stops growing where the language's promise ends."""
    return functools.reduce(lambda total, x: new.map("minimum", total * x, 2**31), factors, new.const(1, i64))


def _place(level: ir.Tiles | ir.Range, end: Value) -> ir.Expression:
    """How many steps of a range, or elements of tiles, lie before `end`."""
    passed = end.to(i64) - level.start.to(i64)
    return call("maximum", -(-passed // level.step.to(i64)) if isinstance(level, ir.Range) else passed, 0)


def _steps(program: Program, level: Level) -> Term:
    if isinstance(level, ir.Threads):
        return level.count
    if isinstance(level, ir.Range):
        return _place(level, level.stop)
    size = level.axis.size or (_TILE if ir.nodes_of(program, ir.Dot) else 1)
    return (_place(level, level.stop) + size - 1) // size


def _room(memory: Memory, copies: Value) -> ir.Scratch:
    return scratch_like(f"{memory.name}_copies", memory.dtype, (copies, *memory.extents), memory.location)


def _to_copies(
    repeats: Mapping[Store, Sequence[Level]],
    rooms: Mapping[Memory, ir.Scratch],
    copies: Value,
    node: Node,
    original: Node,
) -> Sequence[Node] | None:
    """Each copy takes an equal stretch of all the steps, whatever size the tiles get."""
    if not (isinstance(node, Store) and isinstance(original, Store) and original in repeats):
        return None
    new = Builder(node.location)
    place, total = new.const(0, i64), new.const(1, i64)
    for level in repeats[original]:
        if isinstance(level, ir.Threads):
            own, length = level.counter.to(i64), new.value(level.count, i64)
        else:
            first = new.index(level.axis, "start") if isinstance(level, ir.Tiles) else level.counter
            own, length = _place(level, first), new.value(_place(level, level.stop))
        place, total = new.value(place * length + own), new.value(total * length)
    copy = call("minimum", place // (total // copies.to(i64) + 1), copies.to(i64) - 1).to(ir.i32)
    new.store(rooms[node.memory], (copy, *node.indices), node.value, node.padded)
    return new.nodes


def _sum(memory: Memory, room: Memory, copies: Value, new: Builder, at: tuple[Value, ...]) -> None:
    total = fold(
        new, "add", new.const(0, memory.dtype, ir.union_axes(at)), copies, lambda copy: new.load(room, copy, *at)
    )
    new.store(memory, at, new.load(memory, *at) + total)
