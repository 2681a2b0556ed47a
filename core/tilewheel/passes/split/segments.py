"""Splits the longest of a grid's loops whose bounds are loaded, such as the hubs among a sparse matrix's rows.

Only the device knows which those are. One launch lists their parts, the next runs the parts, the program itself then
runs the short rows, and a last launch finishes the long ones. Which slot a part gets differs between calls, but its
bounds and the order in which a row's parts are combined do not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Builder, Loop, Memory, Node, Range, Term, Value, call, i32, i64
from tilewheel.passes.split import partials
from tilewheel.passes.split.chains import Chain, combinable_carries, has_cells, is_dense
from tilewheel.passes.split.cost import CELLS_WORTH_A_LAUNCH, Capacity, SegmentCut, cut_segments
from tilewheel.passes.steps import make_launch, scratch_like

_COUNT, _OVERFLOW = 0, 1
"""The cells of the list's head. Rows that overlap can have more parts than there are slots, and then stay whole."""


@dataclass(frozen=True)
class Segments:
    chain: Chain
    loop: Loop
    rows: Range
    """The level of the grid on which the loop's bounds depend."""
    extents: Sequence[Value]
    """Their product bounds the steps of all rows together, unless those overlap."""


def find_segments(program: ir.Program, uniform: Collection[Value], flags: Collection[Memory]) -> Segments | None:
    grid, dependence, loaded = program.grid, analysis.Dependence(program), analysis.data_dependent(program)
    loops = [node for node in ir.nodes_of(program, Loop) if not loaded.isdisjoint(ir.bounds(node.over))]
    if len(loops) != 1 or (loop := loops[0]) not in grid.body or not (is_dense(loop.over) and loop.carries):
        return None
    if analysis.beyond_tiles(program) or ir.exclusive_operands(program) or ir.nodes_of(program, ir.Dot, ir.Sort):
        return None
    sources = dependence.of(ir.bounds(loop.over))
    levels = [level for level in grid.levels if ir.level_variable(level) in sources]
    if len(levels) != 1 or not isinstance(rows := levels[0], Range) or not is_dense(rows):
        return None
    kinds = combinable_carries(loop, dependence)
    if len(kinds) < len(loop.carries) or not has_cells(program, loop, dependence):
        return None
    earlier = [node for node in grid.body[: grid.body.index(loop)] if isinstance(node, ir.Region)]
    read = dependence.of(value for node in ir.walk([loop]) for value in ir.inputs(node))
    if not read.isdisjoint(value for region in earlier for value in ir.results(region)):
        return None
    work = [*_before(program, loop), loop]
    if not all(node.memory.mode is ir.Mode.IN or node.memory in flags for node in ir.accesses(work)):
        return None
    # Each launch loads the bounds anew, so no output may be the very memory that they come from.
    written = {(each.dtype, each.shape) for each in program.operands if each.mode is not ir.Mode.IN}
    if any(isinstance(x, ir.Load) and (x.memory.dtype, x.memory.shape) in written for x in sources):
        return None
    extents = _extents_walked(loop, rows)
    if not extents or not all(value in uniform for value in (*ir.inputs(grid), *extents)):
        return None
    start, stop = ir.bounds(loop.over)[:2]
    return Segments(Chain(program, start, stop, None, {loop: 0}, kinds, {}, ()), loop, rows, extents)


def _before(program: ir.Program, loop: Loop) -> ir.Block:
    body = program.grid.body
    return ir.needed(body[: body.index(loop)], [value for node in ir.walk([loop]) for value in ir.inputs(node)])


def _extents_walked(loop: Loop, rows: Range) -> list[Value]:
    assert isinstance(loop.over, ir.Tiles | Range)
    variable = ir.level_variable(loop.over)

    def is_step(index: Value) -> bool:
        return index is variable or (isinstance(index, ir.Index) and index.axes == (variable,))

    for load in ir.nodes_of(loop.body, ir.Load):
        if any(map(is_step, load.indices)):
            pairs = zip(load.indices, load.memory.extents, strict=True)
            return [extent for index, extent in pairs if is_step(index) or index is rows.counter]
    return []


def segment_steps(host: Builder, found: Segments, capacity: Capacity, uniform: Collection[Value]) -> None:
    cut = cut_segments(host, found.chain, found.rows, found.extents, capacity, uniform)
    writer = _Writer(host, found, cut)
    short = writer.short_rows()

    def split() -> None:
        writer.list_parts()
        writer.run_parts()
        host.emit(short)
        writer.finish_long_rows()

    def unsplit() -> None:
        host.branch(cut.is_small, lambda: host.nodes.append(writer.wide_rows()), lambda: host.nodes.append(short))

    host.branch(cut.is_worthwhile, split, unsplit)


class _Writer:
    def __init__(self, host: Builder, found: Segments, cut: SegmentCut) -> None:
        self.host, self.cut, self.chain, self.loop, self.rows = host, cut, found.chain, found.loop, found.rows
        self.program, self.at = found.chain.program, found.loop.location
        self.others = [level for level in self.program.grid.levels if level is not self.rows]
        self.new = Builder(self.at)
        self.zero, self.one, self.workers = map(self.new.const, (0, 1, cut.workers))
        self.prelude = (*self.program.prelude, *self.new.nodes)
        self.head = scratch_like("list_head", i32, [host.const(2)], self.at)
        self.owners = scratch_like("part_rows", i32, [cut.slots], self.at)
        self.firsts = scratch_like("first_parts", i32, [cut.slots], self.at)
        self.rooms: list[partials.Room] = []

    def launch(self, levels: Sequence[ir.Tiles | Range], body: Callable[[], object], typical: int | None) -> ir.Launch:
        with self.new.inside() as scope:
            body()
        grid = ir.Grid(tuple(levels), tuple(scope.nodes), typical, location=self.program.grid.location)
        return make_launch(self.program, grid, self.prelude)

    def enter(self, row: Value) -> tuple[ir.Clone, Value]:
        """Works out the bounds of a row's loop, and gives their distance as an i64."""
        copy, (start, stop) = ir.Clone({self.rows.counter: row}), (self.chain.start, self.chain.stop)
        self.new.nodes.extend(copy.block(ir.needed(self.program.grid.body, (start, stop))))
        return ir.Clone(copy.copies), self.new.value(copy(stop).to(i64) - copy(start).to(i64))

    def is_long(self, length: Value) -> Term:
        return length > self.cut.longest

    def count(self, length: Value) -> Value:
        return self.new.cast(call("minimum", (length - 1) // self.cut.part + 1, self.cut.slots.to(i64) + 1), i32)

    def short_rows(self) -> ir.Launch:
        def body() -> None:
            copy, length = self.enter(self.rows.counter)
            rest = copy.block(self.program.grid.body)
            self.new.branch(length <= self.cut.longest, lambda: self.new.nodes.extend(rest))

        return self.launch(self.program.grid.levels, body, None)

    def wide_rows(self) -> ir.Launch:
        """The whole program, with every row taken to be long."""
        level = self.loop.over
        assert isinstance(level, ir.Tiles)
        copy = ir.Clone({level.axis: replace(level.axis, typical=CELLS_WORTH_A_LAUNCH)})
        return self.launch(
            copy(self.program.grid.levels),
            lambda: self.new.nodes.extend(copy.block(self.program.grid.body)),
            self.cut.workers,
        )

    def list_parts(self) -> None:
        new, row = self.new, self.rows.counter

        def claim(length: Value) -> None:
            count, place = self.count(length), (new.const(_COUNT),)
            first = new.emit(ir.Atomic("add", self.head, place, (count,), dtype=i32, location=self.at))
            slots = Range(slot := new.variable("slot", i32), first, new.value(first + count), self.one)

            def keep() -> None:
                new.store(self.owners, [slot], row)
                new.store(self.firsts, [slot], first)

            def give_up() -> None:
                new.emit(ir.Atomic("max", self.head, (new.const(_OVERFLOW),), (self.one,), dtype=i32, location=self.at))

            new.branch((first >= 0) & (first <= self.cut.slots - count), lambda: new.loop(slots, [], keep), give_up)

        def body() -> None:
            length = self.enter(row)[1]
            new.branch(self.is_long(length), lambda: claim(length))

        self.host.nodes.extend(ir.Allocate(each, location=self.at) for each in (self.head, self.owners, self.firsts))
        self.host.emit(ir.Clear(self.head, location=self.at))
        self.host.emit(self.launch([self.rows], body, None))

    def each_item(self, count: Callable[[Value], Term], work: Callable[[Value, Value], None]) -> ir.Launch:
        """Workers take items by turns. Both functions get whether the list is whole."""
        new = self.new
        workers = Range(worker := new.variable("worker", i32), self.zero, self.workers, self.one)

        def body() -> None:
            is_listed = new.value(call("eq", new.load(self.head, _OVERFLOW), 0))
            items = Range(item := new.variable("item", i32), worker, new.value(count(is_listed)), self.workers)
            new.loop(items, [], lambda: work(is_listed, item))

        return self.launch([workers, *self.others], body, self.cut.workers)

    def run_parts(self) -> None:
        new, cut = self.new, self.cut

        def work(_: Value, slot: Value) -> None:
            copy, length = self.enter(new.load(self.owners, slot))
            skipped = new.value((slot - new.load(self.firsts, slot)).to(i64) * cut.part)
            start, stop = (
                new.cast(copy(self.chain.start).to(i64) + each, i32)
                for each in (skipped, call("minimum", skipped + cut.part, length))
            )
            if isinstance(level := self.loop.over, ir.Tiles):
                copy = ir.Clone({**copy.copies, level.axis: replace(level.axis, typical=CELLS_WORTH_A_LAUNCH)})
            *before, loop = copy.block([*_before(self.program, self.loop), self.loop])
            assert isinstance(loop, Loop) and isinstance(loop.over, ir.Tiles | Range)
            new.nodes.extend(before)
            loop = replace(loop, over=replace(loop.over, start=start, stop=stop))
            for value in ir.results(new.emit(partials.starting_afresh(new, loop, self.loop, self.chain))):
                self.rooms.append(room := partials.Room.allocate(self.host, value, self.others, cut.slots, True))
                room.save(new, slot, value)

        launch = self.each_item(lambda is_listed: call("where", is_listed, new.load(self.head, _COUNT), 0), work)
        self.host.emit(launch)

    def finish_long_rows(self) -> None:
        new, body = self.new, self.program.grid.body
        place, rows = body.index(self.loop), partials.extent_along(self.host, self.rows)

        def finish(copy: ir.Clone, length: Value, is_listed: Value, first: Value) -> None:
            def load(room: partials.Room, part: Value) -> Value:
                return room.load(new, first + part)

            def combined() -> list[Value]:
                loaders = [functools.partial(load, room) for room in self.rooms]
                found = partials.combine_carries(new, self.loop, self.chain, loaders, self.count(length), copy)
                return [found[carry] for carry in self.loop.carries]

            def whole() -> Sequence[Value]:
                loop: Node = new.emit(ir.Clone(copy.copies).node(self.loop))
                return ir.results(loop)

            new.nodes.extend(copy.block(body[:place]))
            copy.copies |= dict(zip(ir.results(self.loop), new.branch(is_listed, combined, whole), strict=True))
            new.nodes.extend(copy.block(body[place + 1 :]))

        def work(is_listed: Value, item: Value) -> None:
            def listed() -> list[Term]:
                return [new.load(self.owners, item), call("eq", new.load(self.firsts, item), item)]

            row, is_first = new.branch(is_listed, listed, lambda: [item + self.rows.start, True])
            copy, length = self.enter(row)
            new.branch(is_first & self.is_long(length), lambda: finish(copy, length, is_listed, item))

        def count(is_listed: Value) -> Term:
            return call("where", is_listed, new.load(self.head, _COUNT), rows)

        self.host.emit(self.each_item(count, work))
