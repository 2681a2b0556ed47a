"""Sorts rows that are too long for registers with the whole machine, in launches ahead of their program.

The first writes the keys to scratch, and the second sorts chunks of them. Each further one merges pairs of runs: an
element finds its place by a binary search of the other run. The program then loads the positions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Block, Builder, Node, Program, Sort, Term, Value, call, i32
from tilewheel.passes.simplify import remove_dead_code
from tilewheel.passes.steps import make_launch, scratch_like, step_count, step_number

Pair = tuple[ir.Scratch, ir.Scratch]
"""Keys and positions, each as [rows, length]."""

_CHUNK_BITS, _LONGEST_RUN_BITS = 11, 30


def can_sort_ahead(program: Program, node: Sort) -> bool:
    """Whether each instance sorts whole rows of its own, whose keys need nothing that it writes."""
    body, tiles = program.grid.body, [each.axis for each in program.grid.levels if isinstance(each, ir.Tiles)]
    if node not in body or node.ranks is not node.over or node.over.extent is None or {*tiles} - {*node.axes}:
        return False
    written = ir.written(body[: body.index(node)])
    sources = analysis.Dependence(program).of([node.keys])
    return not any(isinstance(each, ir.Load | ir.Atomic) and each.memory in written for each in sources)


def sort_ahead(host: Builder, program: Program, node: Sort) -> Program:
    """Gives the host those steps, and returns the program that reads their result."""
    return _LongSort(host, program, node).run()


def _without_effects(block: Block) -> Block:
    kept = (node for node in block if not isinstance(node, ir.Store | ir.Atomic | ir.Print | ir.Fence | ir.Check))
    return tuple(ir.map_blocks(node, _without_effects) for node in kept)


class _LongSort:
    def __init__(self, host: Builder, program: Program, node: Sort) -> None:
        self.host, self.program, self.node = host, program, node
        assert node.over.extent is not None
        self.length = node.over.extent
        self.wholes = [axis for axis in node.axes if axis.extent is not None and axis is not node.over]
        self.counts = [step_count(host, level, 1 if isinstance(level, ir.Tiles) else None) for level in self.levels]
        self.counts += [axis.extent for axis in self.wholes if axis.extent is not None]
        self.rows = functools.reduce(functools.partial(host.map, "mul"), self.counts, host.const(1))

    @property
    def levels(self) -> Sequence[ir.Tiles | ir.Range]:
        return self.program.grid.levels

    def cell(self, new: Builder) -> tuple[Term, Term]:
        """Where the program has each key."""
        places = [
            new.index(level.axis) - level.start if isinstance(level, ir.Tiles) else step_number(new, level)
            for level in self.levels
        ]
        row = new.const(0)
        for place, count in zip((*places, *map(new.index, self.wholes)), self.counts, strict=True):
            row = new.value(place if ir.constant(row) == 0 else row * count + place)
        return row, new.index(self.node.over)

    def launch(self, grid: ir.Grid) -> ir.Launch:
        return make_launch(self.program, grid, self.program.prelude)

    def over_rows(self, size: int | None, body: Callable[[Builder, Value, Axis], None]) -> ir.Launch:
        new = Builder(self.node.location)
        row, tile, zero, one = new.variable("row", i32), Axis("n", 0, size), new.const(0), new.const(1)
        with new.inside() as scope:
            body(new, row, tile)
        levels = ir.Range(row, zero, self.rows, one), ir.Tiles(tile, zero, self.length)
        grid = ir.Grid(levels, tuple(scope.nodes), location=new.location)
        return make_launch(self.program, grid, (*self.program.prelude, *new.nodes))

    def scratch(self) -> Pair:
        keys, places = (
            scratch_like(name, dtype, (self.rows, self.length), self.node.location)
            for name, dtype in (("keys", self.node.keys.dtype), ("places", i32))
        )
        self.host.nodes.extend(ir.Allocate(memory, location=memory.location) for memory in (keys, places))
        return keys, places

    def run(self) -> Program:
        host, program, node, first, second = self.host, self.program, self.node, self.scratch(), self.scratch()
        body, new = program.grid.body, Builder(node.location)
        new.store(second[0], self.cell(new), node.keys)
        host.emit(self.launch(replace(program.grid, body=(*_without_effects(body[: body.index(node)]), *new.nodes))))
        host.emit(self.over_rows(1 << _CHUNK_BITS, functools.partial(_sort_chunk, second[0], first)))
        bits, counter = host.value(32 - call("clz", call("maximum", self.length, 1) - 1)), host.variable("bits", i32)

        def there_and_back() -> None:
            """The last merge may have nothing to do but copy."""
            merge = host.emit(self.over_rows(None, functools.partial(_merge, first, second, self.length, counter)))
            other = dict[ir.Memory, ir.Memory](zip((*first, *second), (*second, *first), strict=True))
            merge = ir.substitute(merge, {counter: host.map("minimum", counter + 1, _LONGEST_RUN_BITS)})
            host.emit(replace(merge, operands=tuple(other[memory] for memory in merge.operands)))

        host.loop(ir.Range(counter, host.const(_CHUNK_BITS), bits, host.const(2)), (), there_and_back)
        new = Builder(node.location)
        loading = new.giving(new.load(first[1], *self.cell(new)))

        def rule(_: Node, original: Node) -> Sequence[Node] | None:
            return loading if original is node else None

        return remove_dead_code(ir.rewrite(program, rule))


def _sort_chunk(unsorted: ir.Scratch, to: Pair, new: Builder, row: Value, tile: Axis) -> None:
    lanes = new.index(tile)
    places = new.value(new.index(tile, "start") + new.sort(new.load(unsorted, row, lanes), tile, tile))
    new.store(to[0], (row, lanes), new.load(unsorted, row, places))
    new.store(to[1], (row, lanes), places)


def _merge(source: Pair, to: Pair, length: Value, bits: Value, new: Builder, row: Value, tile: Axis) -> None:
    """Of runs of `2 ** bits`."""
    lanes, one, bit = new.index(tile), new.const(1), new.variable("bit", i32)
    key, place, run = new.load(source[0], row, lanes), new.load(source[1], row, lanes), new.value(one << bits)
    other, is_second = new.value((lanes & -run) ^ run), new.value(call("ne", lanes & run, 0))
    most = new.map("minimum", length - other, run)

    def halve(count: Value) -> list[Term]:
        probe = new.value(count + ((one << bit) - 1))
        found = new.load(source[0], row, other + probe, fill=new.const(0, key.dtype))
        # Of equal keys, those of the first run come first.
        is_before = (found < key) | (is_second & call("eq", found, key))
        return [call("where", (probe < most) & is_before, probe + 1, count)]

    (count,) = new.loop(ir.Range(bit, bits, new.const(-1), new.const(-1)), [new.const(0, i32, (tile,))], halve)
    for memory, value in zip(to, (key, place), strict=True):
        new.store(memory, (row, (lanes & ~run) + count), value)
