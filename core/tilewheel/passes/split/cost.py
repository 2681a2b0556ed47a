"""Works out on the host, from the extents of a call, into how many parts to cut a chain."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Builder, Dot, Term, Value, call, i64
from tilewheel.passes.pair_up import FEWEST_PAIRED_TILES, LEAST_PAIRED_DEPTH, PAIRED_TILE, SHORTEST_PAIRED_SIDE, pair_up
from tilewheel.passes.split.chains import Chain

_MOST_SCRATCH_BYTES = (64 << 20) - (64 << 10)
_LINE = 64
"""The elements that a backend is taken to put side by side in a tile, where they lie so or feed a matrix unit."""
_PAIRED = 16
_THIN = 8
"""With no more rows than this, a product is taken to be cut into instances of as many columns."""
_CELLS_OF_A_PART = 8192
CELLS_WORTH_A_LAUNCH = 65536
_CELLS_WORTH_A_SPARE_LAUNCH = 3 << 24
_CELLS_OF_A_SCALAR_STEP, _CELLS_OF_A_WAIT = 32, 2048
_CELLS_OF_A_SEGMENT = 256
_CELLS_OF_A_ROUND = 1 << 19
"""That a machine works through while one instance waits for one step's loads."""
_DEPTH_OF_A_PART, _TINY_DEPTH = 512, 320
_ACCURATE_DEPTH = 4096
_SHARE_OF_A_PRODUCT = 4
"""An instance with dots fills as much of the machine as this many without."""
_WIDE, _LANES = 128, 2048
"""The fewest instances of a GPU, and the cells of a step that keep one busy."""
_ROUNDS = 4
_FEW = 8
"""Instances are few if so many times as many would fit."""

Verdict = tuple[ir.Expression, ir.Expression]
"""How many parts, and whether they pay."""


@dataclass(frozen=True)
class Capacity:
    instances: int
    """How many fill the machine."""
    depth: int | None = None
    """The most terms over which its f32 dots stay accurate, if there is a limit."""
    is_eager: bool = False
    """For tests: whatever can be split is, into about three parts."""

    @property
    def is_wide(self) -> bool:
        """Whether it is a GPU, whose instances each have many threads and never change places."""
        return self.instances >= _WIDE


@dataclass(frozen=True)
class Cut:
    """i32 values of the host. Part p starts at `p * granules * granule`, and none is empty."""

    is_worthwhile: Value
    count: Value
    granules: Value
    granule: int
    has_products: bool
    dense: Collection[Axis]
    """The axes worth a tile of several elements, in a launch without products."""
    typical_instances: tuple[int, int]
    """Of a launch without the parts, and of one with them."""
    has_few_rows: bool
    is_wide: bool


def cut(host: Builder, chain: Chain, capacity: Capacity, uniform: Collection[Value]) -> Cut:
    model = _Model(host, chain, uniform, capacity.is_wide)
    length = model.length(chain.start, chain.stop)
    room = model.number(_MOST_SCRATCH_BYTES) // call("maximum", model.bytes_of_a_part(), 1) if chain.stages else None
    is_serial = capacity.is_wide and not model.products and model.is_serial
    typical = max(capacity.instances // _FEW // 4, 1), capacity.instances
    instances, lanes = call("maximum", model.instances(), 1), _LANES // (_FEW if chain.spread else 1)
    if is_serial and not model.pairing:
        # The steps of a `range` over tiles run one after another, so a narrow tile leaves most threads idle.
        own = call("maximum", call("minimum", model.width() // model.cells_of_a_lane, lanes), 1)
        instances = _rounded_up(instances * own, lanes)
        if len(ir.nodes_of(chain.work, ir.Loop)) == len(chain.work):
            typical = capacity.instances, capacity.instances * (lanes // _LINE if model.is_narrow else _FEW)
    count, is_worthwhile = (_parts_of_products if model.products else _parts)(model, capacity, instances, length)
    if capacity.is_eager:
        count, is_worthwhile = call("minimum", length, 3), length > 0
    is_deep: Term = False
    if capacity.depth and any(dot.dtype is ir.f32 for dot in model.products) and room is not None:
        is_deep = length > capacity.depth
        count = call("where", is_deep, call("maximum", count, _rounded_up(length, _ACCURATE_DEPTH)), count)
        # Accuracy comes before the limit on scratch, which is then still small beside the sides.
        room = call("maximum", room, _rounded_up(length, capacity.depth))
    count = call("maximum", count if room is None else call("minimum", count, room), 1)
    granule = model.granule(1 if capacity.is_eager else _LINE)
    granules = call("maximum", _rounded_up(_rounded_up(length, count), granule), 1)
    if model.pairing and not capacity.is_eager and model.own.isdisjoint([model.pairing.depth]):
        whole = call("where", model.is_paired_in_tiles, model.number(max(PAIRED_TILE // granule, 1)), 1)
        granules = _rounded_up(granules, whole) * whole
    count = _rounded_up(length, granules * granule)
    # The last part's nominal end must be an i32 too.
    fits = chain.stop.to(i64) + granules * granule <= ir.MAX_EXTENT
    is_worthwhile = (is_worthwhile | is_deep) & (count > 1) & fits
    dense = _dense_axes(ir.nodes_of(chain.program, ir.Store)) if model.products else model.dense | model.paired
    numbers = host.value(is_worthwhile), host.cast(count, ir.i32), host.cast(granules, ir.i32)
    return Cut(
        *numbers, granule, bool(model.products), dense, typical, not (is_serial and model.is_narrow), capacity.is_wide
    )


def _parts_of_products(model: _Model, capacity: Capacity, instances: ir.Expression, length: Value) -> Verdict:
    fill = model.number(max(capacity.instances // _SHARE_OF_A_PRODUCT, 1))
    count = call("minimum", fill // instances, length // _DEPTH_OF_A_PART)
    is_worthwhile = (count >= 4) & (length >= _ACCURATE_DEPTH)
    if not (capacity.is_wide and any(dot.left.dtype is ir.f32 for dot in model.products)):
        return count, is_worthwhile
    # A step takes so long in this dtype that even a few hundred terms outlast a second launch.
    is_tiny = (instances * _FEW <= fill) & (length >= _TINY_DEPTH) & (length < _ACCURATE_DEPTH)
    return call("where", is_tiny, call("minimum", fill // instances, length // _LINE), count), is_worthwhile | is_tiny


def _parts(model: _Model, capacity: Capacity, instances: ir.Expression, length: Value) -> Verdict:
    cells, fill = model.cells_of_a_step(capacity.is_wide) * length, model.number(capacity.instances)
    count = call("minimum", fill // instances, cells // _CELLS_OF_A_PART)
    is_worthwhile = (instances * _FEW <= fill) & (cells >= CELLS_WORTH_A_LAUNCH)
    if not capacity.is_wide:
        return count, is_worthwhile
    # A part that just overran a tile would wait for memory twice.
    count = call("minimum", fill // instances, _rounded_up(cells, _CELLS_OF_A_PART))
    if model.is_serial and model.is_narrow:
        # A part then has only a few threads. It takes in all parts before it, which limits how many pay.
        more = call("minimum", _ROUNDS * fill, length // fill)
        count = call("where", instances <= 1, call("maximum", count, more), count)
    if (model.dense | model.paired).isdisjoint(map(ir.level_variable, model.chain.program.grid.levels)):
        # Several rounds of long parts end more evenly than one, in which some instances may find no room.
        rounds = call("minimum", _ROUNDS * fill // instances, fill)
        count = call("maximum", count, call("minimum", rounds, cells // CELLS_WORTH_A_LAUNCH))
        is_worthwhile |= (instances <= fill) & (cells >= _ROUNDS * CELLS_WORTH_A_LAUNCH)
        if model.may_be_transposed:
            # A tile would then take many rows at once, and the parts may not depend on strides.
            is_large = cells * instances >= _CELLS_WORTH_A_SPARE_LAUNCH
            spare = call("minimum", _FEW * fill // instances, cells // _CELLS_OF_A_PART)
            count = call("where", is_large & (instances >= _FEW), call("maximum", count, spare), count)
            is_worthwhile |= is_large
    if model.pairing:
        is_worthwhile |= model.is_paired_in_tiles & (2 * instances <= fill)
    return count, is_worthwhile


@dataclass(frozen=True)
class SegmentCut:
    """Values of the host. A row of more than `longest` steps is cut into parts of `part`; both are i64."""

    is_worthwhile: Value
    is_small: Value
    """Whether the rows are so few that each had better have a whole block, which saves four launches."""
    longest: Value
    part: Value
    slots: Value
    """For the parts of all rows."""
    workers: int


def cut_segments(
    host: Builder,
    chain: Chain,
    rows: ir.Range,
    extents: Iterable[Value],
    capacity: Capacity,
    uniform: Collection[Value],
) -> SegmentCut:
    model, workers = _Model(host, chain, uniform), 2 * capacity.instances
    total = model.product(extent.to(i64) for extent in extents)
    count, width = call("maximum", model.length(rows.start, rows.stop), 1), model.width()
    room = call("maximum", model.number(_MOST_SCRATCH_BYTES // 4) // (model.bytes_of_a_part(rows) + 8), 4)
    least = call("maximum", model.number(_CELLS_OF_A_SEGMENT) // width, _CELLS_OF_A_SCALAR_STEP)
    least = call("maximum", least, 2 * total // room)
    # A backend sizes an instance for the mean row, so a row may be only so many times that before all wait for it.
    patience = call("maximum", total // _CELLS_OF_A_ROUND, _FEW) * call("maximum", total // count, 4)
    longest = host.map("maximum", call("minimum", patience, total // workers), least)
    part = call("maximum", total // (2 * workers), least)
    is_worthwhile = total * width >= CELLS_WORTH_A_LAUNCH
    is_small: Term = False
    if all(isinstance(x, ir.Tiles) for loop in chain.work for x in ir.levels(loop)) and not capacity.is_eager:
        is_small = (total * width >= _LANES) & (total * width <= 2 * _CELLS_OF_A_ROUND) & (count <= _ROUNDS * workers)
        is_worthwhile &= ~host.value(is_small)
    if capacity.is_eager:
        longest, part, is_worthwhile = model.number(2), call("maximum", total // 5, 2), count > 0
    granule = model.granule(1)
    part = _rounded_up(part, granule) * granule
    slots = host.cast(total // longest + total // part + 1, ir.i32)
    longest = host.map("where", is_worthwhile, longest, 2**32)
    return SegmentCut(host.value(is_worthwhile), host.value(is_small), longest, host.value(part), slots, workers)


def _dense_axes(accesses: Collection[ir.Load | ir.Store]) -> set[Axis]:
    """Those along which one of these touches neighbouring cells. A small one, such as a label, does not count."""
    shapes = {access: set(ir.union_axes(access.indices)) for access in accesses if access.indices}
    forms = (analysis.affine(x.indices[-1]) for x, own in shapes.items() if not any(own < y for y in shapes.values()))
    return {form.unit_axis for form in forms if form and form.unit_axis}


def _rounded_up(dividend: Value | ir.Expression, divisor: Term) -> ir.Expression:
    return (dividend + divisor - 1) // divisor


class _Model:
    """Its counts are i64 values of the host, and stop growing far above any that matters."""

    def __init__(self, host: Builder, chain: Chain, uniform: Collection[Value], has_pairings: bool = False) -> None:
        self.host, self.chain, self.uniform = host, chain, uniform
        self.levels = ir.tile_levels(chain.program)
        self.pairing: analysis.Pairing | None = None
        if has_pairings and (paired := pair_up(chain.program)):
            self.pairing, self.levels = analysis.pairings(paired)[0], {**self.levels, **ir.tile_levels(paired)}
        sliced = [node for node in chain.program.grid.body if chain.along(node)]
        self.nodes = list(ir.walk([*chain.work, *sliced]))
        dots = [node for node in self.nodes if isinstance(node, Dot)]
        self.products = [
            dot for dot in dots if set(dot.left.axes) - set(dot.right.axes) and set(dot.right.axes) - set(dot.left.axes)
        ]
        self.loads = [node for node in self.nodes if isinstance(node, ir.Load | ir.Store) and node.indices]
        # What is loaded ahead of a row counts as it would inside a loop.
        sources = analysis.Dependence(chain.program).of(value for node in self.nodes for value in ir.inputs(node))
        self.dense = _dense_axes([*self.loads, *(each for each in sources if isinstance(each, ir.Load))])
        grid = {level.axis for level in chain.program.grid.levels if isinstance(level, ir.Tiles)}
        shapes = [grid.intersection(ir.union_axes(load.indices)) for load in self.loads]
        self.paired = {axis for one in shapes for other in shapes if other - one for axis in one - other}
        self.paired |= grid & {self.pairing.rows, self.pairing.columns} if self.pairing else set()
        """The rows and columns of an outer product, whose tiles reuse what they load."""
        self.own = {chain.axis, *(each.axis for n in chain.work for each in ir.levels(n) if isinstance(each, ir.Tiles))}

    @property
    def is_serial(self) -> bool:
        """Whether the chain is of `range` loops over tiles. A backend can make tiles of one that walks along rows."""
        are_ranges = all(isinstance(x, ir.Loop) and isinstance(x.over, ir.Range) for x in self.chain.work)
        return are_ranges and any(self.dense.intersection(ir.union_axes(load.indices)) for load in self.loads)

    @property
    def may_be_transposed(self) -> bool:
        """Whether it only reduces an array of which the grid takes the last dimension but one."""
        grid = set(map(ir.level_variable, self.chain.program.grid.levels))
        rank = max([2, *(len(load.indices) for load in self.loads)])
        rows = (load.indices[-2].axes for load in self.loads if len(load.indices) == rank)
        return not self.chain.spread and any(axes and grid.issuperset(axes) for axes in rows)

    @property
    def is_narrow(self) -> bool:
        """Whether a step has no long work of its own."""
        has_rows = any(axis.extent and not axis.size for load in self.loads for axis in ir.union_axes(load.indices))
        return not has_rows and len(ir.nodes_of(self.chain.work, ir.Loop)) == len(self.chain.work)

    @property
    def cells_of_a_lane(self) -> int:
        """A thread takes several if it would otherwise exchange its sums, or load again what its neighbours do."""
        shapes = {ir.union_axes(load.indices) for load in self.loads}
        is_outer = any(set(one) - set(other) and set(other) - set(one) for one in shapes for other in shapes)
        return _FEW if is_outer or ir.nodes_of(self.chain.work, ir.Reduce) else 1

    def number(self, number: int) -> Value:
        return self.host.const(number, i64)

    def product(self, factors: Iterable[Term]) -> Value:
        def times(left: Term, right: Term) -> Value:
            return self.host.map("minimum", self.host.map("mul", left, right), 2**31)

        return functools.reduce(times, factors, self.number(1))  # type: ignore[arg-type, return-value, unused-ignore]

    def length(self, start: Value, stop: Value) -> Value:
        if not (start in self.uniform or isinstance(start, ir.Const)) or stop not in self.uniform:
            return self.number(_LINE)
        return self.host.map("minimum", call("maximum", stop.to(i64) - start.to(i64), 0), 2**32)

    def extent(self, axis: Axis) -> Value:
        level = self.levels.get(axis)
        return self.length(level.start, level.stop) if level else self.length(self.host.const(0), axis.extent)  # type: ignore[arg-type]

    def tile(self, axis: Axis) -> Term:
        """The size that a backend is taken to give a tile of the grid."""
        if axis.size:
            return axis.size
        for dot in (dot for dot in self.products if axis in dot.axes):
            others = [other for other in dot.axes if other is not axis]
            is_thin = self.product(map(self.extent, others)) <= _THIN
            # Wide tiles read the sides fewer times, and so are worth more parts.
            is_wide = functools.reduce(operator.and_, (self.extent(each) > _LINE for each in dot.axes))
            line = call("where", is_wide, self.number(2 * _LINE), _LINE)
            return call("where", is_thin & (axis not in self.dense), self.number(_THIN), line)
        size = _LINE if axis in self.dense else _PAIRED if axis in self.paired else 1
        if self.pairing and axis in (self.pairing.rows, self.pairing.columns):
            return call("where", self.is_paired_in_tiles, self.number(PAIRED_TILE), size)
        return size

    @functools.cached_property
    def is_paired_in_tiles(self) -> Value:
        assert self.pairing
        rows, columns, depth = map(self.extent, (self.pairing.rows, self.pairing.columns, self.pairing.depth))
        is_large = (call("minimum", rows, columns) >= SHORTEST_PAIRED_SIDE) & (depth >= LEAST_PAIRED_DEPTH)
        tiles = _rounded_up(rows, PAIRED_TILE) * _rounded_up(columns, PAIRED_TILE)
        return self.host.value(is_large & (tiles >= FEWEST_PAIRED_TILES))

    def instances(self) -> Value:
        return self.product(
            _rounded_up(self.extent(level.axis), self.tile(level.axis))
            if isinstance(level, ir.Tiles)
            else self.length(level.start, level.stop)
            for level in self.chain.program.grid.levels
        )

    def cells_of_a_step(self, is_wide: bool) -> Value:
        """On a GPU, a step of a `range` that loops or reduces waits for its loads before the next starts any."""
        ranges = [node for node in self.chain.work if isinstance(node, ir.Loop) and isinstance(node.over, ir.Range)]
        waits = is_wide and any(ir.nodes_of(loop.body, ir.Loop, ir.Reduce) for loop in ranges)
        return self.host.map(
            "maximum", self.width(), _CELLS_OF_A_WAIT if waits else _CELLS_OF_A_SCALAR_STEP if ranges else 1
        )

    def width(self) -> Value:
        """What an instance reads or writes of its largest operand, for each position along the chain."""
        grid = {level.axis for level in self.chain.program.grid.levels if isinstance(level, ir.Tiles)}
        around = {node: regions[1:] for node, regions in ir.walk_nested(self.chain.work)}

        def factors(load: ir.Load | ir.Store) -> Iterator[Term]:
            for axis in ir.union_axes(load.indices):
                if axis not in self.own:
                    yield call("minimum", self.extent(axis), self.tile(axis)) if axis in grid else self.extent(axis)
            levels = (level for region in around.get(load, ()) for level in ir.levels(region))
            yield from (self.length(level.start, level.stop) for level in levels if isinstance(level, ir.Range))

        sizes = [self.product(factors(load)) for load in self.loads]
        return functools.reduce(functools.partial(self.host.map, "maximum"), sizes, self.number(1))

    def bytes_of_a_part(self, within: ir.Range | None = None) -> Value:
        """For one step of `within`, and all of the other levels."""
        levels = [level for level in self.chain.program.grid.levels if level is not within]
        ranges = [self.length(each.start, each.stop) for each in levels if isinstance(each, ir.Range)]
        total = self.number(0)
        for value in (value for unit in self.chain.stages for value in ir.results(unit)):
            cells = self.product([*ranges, *(self.extent(axis) for axis in value.axes if axis is not self.chain.axis)])
            items = len(value.sources) if isinstance(value, ir.Fold) else 1
            # Only a plain sum is sure to leave one value.
            is_single = isinstance(value, Dot) or any(self.products)
            total = self.host.value(total + cells * (max(value.dtype.bytes, 4) if is_single else 16 * items))
        return total

    def granule(self, line: int) -> int:
        """Parts start at multiples of this, which keeps vectors aligned and fixed tiles where they were."""
        sizes = [axis.size for axis in self.own if axis and axis.extent is None and axis.size]
        return math.lcm(*sizes, line if self.products or not self.dense.isdisjoint(self.own) else 1)
