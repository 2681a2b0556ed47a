"""Sums the rows that `out[key[m], n] += ...` adds to one place first, since atomics are slower than memory.

A counting sort puts the rows with one key into chunks. Three small launches rank each row within its bucket, give
each bucket its chunks, and list each chunk's rows. The last sums a chunk in registers, and adds it once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Builder, Memory, Node, Program, Store, Term, Tiles, Value, call, i32, i64
from tilewheel.passes.lift import lift_loop
from tilewheel.passes.simplify import simplify
from tilewheel.passes.split import Capacity
from tilewheel.passes.steps import host_of, make_launch, map_launches, scratch_like, with_arguments
from tilewheel.passes.stream import stream_axes
from tilewheel.passes.widen import widen_range

_CHUNK, _BUCKETS_A_TILE = 32, 256
_LEAST_WIDTH, _LEAST_CELLS, _LEAST_REPEATS = 256, 1 << 25, 4
"""The sort takes an atomic for each row and four more launches, which narrow, small or sparse calls would not repay."""
_ROWS_A_BUCKET = 64
"""Keys with more rows than this, on average, take several buckets, so that fewer rows queue for each counter."""
_MOST_SCRATCH_CELLS = (16 << 20) - (16 << 10)


@dataclass(frozen=True)
class _Scatter:
    program: Program
    store: Store
    place: int
    """Of the key among its indices."""
    rows: Tiles
    checks: Sequence[Store]


def group_scatters(sequence: ir.Sequence, capacity: Capacity) -> ir.Sequence:
    def group(launch: ir.Launch) -> Sequence[Node] | None:
        program = launch.program
        host, known = host_of(program)
        if (found := _find(program, known)) is None:
            return None
        whole = ir.Launch(program, program.operands, program.dims, program.scalars, location=launch.location)
        is_worthwhile = _is_worthwhile(host, found, capacity.is_eager)
        host.branch(is_worthwhile, lambda: _Writer(host, found).steps(), lambda: host.nodes.append(whole))
        return with_arguments(host.nodes, launch)

    return map_launches(sequence, group) if capacity.is_wide else sequence


def _find(program: Program, known: Collection[Value]) -> _Scatter | None:
    """If the program only adds rows, at a key that depends on one level of the grid."""
    if len(scatters := analysis.scatters(program)) != 1 or analysis.beyond_tiles(program):
        return None
    ((scatter, keys),) = scatters.items()
    sources = analysis.Dependence(program).of(keys)
    moving = [place for place, level in enumerate(program.grid.levels) if ir.level_variable(level) in sources]
    if len(keys) != 1 or len(moving) != 1 or len(scatter.indices) == 1 or scatter.memory.dtype.bits < 32:
        return None
    whole = {axis for axis in ir.union_axes(scatter.indices) if axis.extent}
    program = lift_loop(simplify(stream_axes(program, whole)[0]))
    program = widen_range(program, program.grid.levels[moving[0]]) or program
    rows, body = program.grid.levels[moving[0]], program.grid.body
    if not (isinstance(rows, Tiles) and all(x in known or isinstance(x, ir.Const) for x in ir.inputs(program.grid))):
        return None
    checks = [node for node in body if isinstance(node, Store) and analysis.is_flag(program, node)]
    effects = [node for node in body if not (analysis.is_pure(node) or node in checks)]
    if len(effects) != 1 or not isinstance(store := effects[0], Store) or ir.nodes_of(body, ir.Loop, ir.If):
        return None
    dependence = analysis.Dependence(program)
    varying = dependence.on([rows.axis])
    keyed = [place for place, index in enumerate(store.indices) if index in varying]
    if len(keyed) != 1 or not all(_has_any_order(node, rows.axis) for node in body):
        return None
    first = dependence.of([store.indices[keyed[0]], *(index for check in checks for index in check.indices)])
    others = {ir.level_variable(level) for level in program.grid.levels if level is not rows}
    if not others.isdisjoint(first) or any(isinstance(x, Axis) and x is not rows.axis for x in first):
        return None
    return _Scatter(program, store, keyed[0], rows, checks)


def _has_any_order(node: Node, rows: Axis) -> bool:
    """Whether it gives each row the same, whatever other rows share its tile."""
    is_bound = isinstance(node, ir.Index) and node.axis is rows and not node.axes
    return not is_bound and rows not in ir.crossed(node)


def _length(level: Tiles | ir.Range) -> ir.Expression:
    return call("maximum", level.stop.to(i64) - level.start.to(i64), 0)


def _is_worthwhile(host: Builder, found: _Scatter, is_eager: bool) -> Term:
    rows, keys = _length(found.rows), found.store.memory.extents[found.place].to(i64)
    buckets = call("maximum", keys, rows // _ROWS_A_BUCKET)
    cells = rows + 2 * buckets + (rows // _CHUNK + buckets) * (_CHUNK + 2)
    fits = (rows > 0) & (keys > 0) & (cells <= _MOST_SCRATCH_CELLS)
    if is_eager:
        return fits
    sources = analysis.Dependence(found.program).of(found.store.indices)
    across = [x for x in found.program.grid.levels if x is not found.rows and ir.level_variable(x) in sources]
    width = functools.reduce(
        lambda total, level: host.map("minimum", total * _length(level), _LEAST_CELLS), across, host.const(1, i64)
    )
    return fits & (width >= _LEAST_WIDTH) & (rows * width >= _LEAST_CELLS) & (rows >= keys * _LEAST_REPEATS)


class _Writer:
    def __init__(self, host: Builder, found: _Scatter) -> None:
        self.host, self.found, self.program, self.at = host, found, found.program, found.store.location
        self.new = Builder(self.at)
        self.zero, self.one = self.new.const(0), self.new.const(1)
        self.prelude = (*self.program.prelude, *self.new.nodes)
        rows = host.cast(_length(found.rows), i32)
        self.keys = found.store.memory.extents[found.place]
        self.stripes = host.map("maximum", rows // self.keys // _ROWS_A_BUCKET, 1)
        self.buckets = host.value(self.stripes * self.keys)
        self.most_chunks = host.value(rows // _CHUNK + call("minimum", self.buckets, rows))
        self.counts = self.allocate("bucket_rows", self.buckets + 1)
        """Its last cell counts the chunks."""
        self.firsts, self.ranks = self.allocate("first_chunks", self.buckets), self.allocate("ranks", rows)
        self.heads = self.allocate("chunk_heads", self.most_chunks, 2)
        """The key and the length of each."""
        self.order = self.allocate("chunk_rows", self.most_chunks * _CHUNK)

    def allocate(self, name: str, *extents: Term) -> Memory:
        scratch = scratch_like(name, i32, map(self.host.value, extents), self.at)
        self.host.emit(ir.Allocate(scratch, location=self.at))
        return scratch

    def steps(self) -> None:
        self.host.emit(ir.Clear(self.counts, location=self.at))
        self.each_row(self.rank, self.found.checks)
        self.deal_chunks()
        self.each_row(self.list_row, ())
        self.sum_chunks()

    def launch(self, levels: Sequence[Tiles | ir.Range], body: Callable[[], object], axes: Mapping[Axis, Axis]) -> None:
        with self.new.inside() as scope:
            body()
        grid = ir.Clone(axes).node(ir.Grid(tuple(levels), tuple(scope.nodes), location=self.program.grid.location))
        assert isinstance(grid, ir.Grid)
        self.host.emit(make_launch(self.program, grid, self.prelude))

    def each_row(self, work: Callable[[Value, Value, Value], None], checks: Sequence[Store]) -> None:
        """`work` takes the row, its key and its bucket, which is -1 for a key out of range."""
        new, rows, key = self.new, self.found.rows, self.found.store.indices[self.found.place]
        copy = ir.Clone({rows.axis: replace(rows.axis, size=None)})

        def body() -> None:
            roots = [key, *(value for check in checks for value in ir.inputs(check))]
            new.nodes.extend(copy.block([*ir.needed(self.program.grid.body, roots), *checks]))
            row, wide = new.index(copy(rows.axis)), new.cast(copy(key), i64)
            own, is_inside = new.cast(wide, i32), (wide >= 0) & (wide < self.keys.to(i64))
            work(row, own, new.map("where", is_inside, (row - rows.start) % self.stripes * self.keys + own, -1))

        self.launch([copy(rows)], body, {})

    def add(self, cell: Value, term: Value) -> Value:
        """Gives the count before."""
        return self.new.emit(
            ir.Atomic("add", self.counts, (cell,), (term,), True, dtype=i32, axes=cell.axes, location=self.at)
        )

    def rank(self, row: Value, key: Value, bucket: Value) -> None:
        self.new.store(self.ranks, [row - self.found.rows.start], self.add(bucket, self.one))

    def deal_chunks(self) -> None:
        new, axis = self.new, Axis("bucket", 0, _BUCKETS_A_TILE)

        def body() -> None:
            chunks = new.value((new.load(self.counts, new.index(axis)) + (_CHUNK - 1)) // _CHUNK)
            ends: Value = new.emit(ir.Scan(chunks, axis, dtype=i32, axes=chunks.axes, location=self.at))
            first = self.add(self.buckets, new.reduce("sum", chunks, axis))
            new.store(self.firsts, [new.index(axis)], first + ends - chunks)

        self.launch([Tiles(axis, self.zero, self.buckets)], body, {})

    def list_row(self, row: Value, key: Value, bucket: Value) -> None:
        new, rank = self.new, self.new.load(self.ranks, row - self.found.rows.start)
        first, count = (new.load(each, bucket, fill=self.zero) for each in (self.firsts, self.counts))
        new.store(self.order, [call("where", bucket >= 0, first * _CHUNK + rank, -1)], row, padded=True)
        led = call("where", (bucket >= 0) & call("eq", rank % _CHUNK, 0), first + rank // _CHUNK, -1)
        new.store(self.heads, [led, 0], key, padded=True)
        new.store(self.heads, [led, 1], call("minimum", count - rank, _CHUNK), padded=True)

    def sum_chunks(self) -> None:
        new, store, rows, body = self.new, self.found.store, self.found.rows, self.program.grid.body
        chunks = ir.Range(chunk := new.variable("chunk", i32), self.zero, self.most_chunks, self.one)
        axis = replace(rows.axis, size=None, most=_CHUNK, typical=_CHUNK // 2)
        others = [index for place, index in enumerate(store.indices) if place != self.found.place]

        def step(total: Value) -> list[Term]:
            row = new.load(self.order, new.index(axis))
            lanes = (node for node in body if isinstance(node, ir.Index) and node.axis is rows.axis)
            copy = ir.Clone({rows.axis: axis, **dict.fromkeys(lanes, row)})
            new.nodes.extend(copy.block(ir.needed(body, [store.value])))
            return [total + new.reduce("sum", new.broadcast(copy(store.value), (axis,)), axis)]

        def work() -> None:
            key, length = (new.load(self.heads, chunk, place) for place in range(2))
            level = Tiles(axis, start := new.value(chunk * _CHUNK), new.value(start + length))
            (total,) = new.loop(level, [new.const(0, store.memory.dtype, ir.union_axes(others))], step)
            new.nodes.extend((copy := ir.Clone()).block(ir.needed(body, others)))
            indices = [*map(copy, others)]
            new.store(store.memory, [*indices[: self.found.place], key, *indices[self.found.place :]], total, True)

        across = [level for level in self.program.grid.levels if level is not rows]
        wide = {x.axis: replace(x.axis, typical=2 * _LEAST_WIDTH) for x in across if isinstance(x, Tiles)}
        count = functools.partial(new.load, self.counts, self.buckets)
        self.launch([chunks, *across], lambda: new.branch(chunk < count(), work), wide if len(across) == 1 else {})
