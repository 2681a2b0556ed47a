"""Chooses tile sizes within the limits of each axis. The choice is C, made at each launch from the extents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewheel import analysis, ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import line_along, place_of
from tilewheel_cpu.analysis.costs import L2
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.estimates import Estimates
from tilewheel_cpu.options import CpuOptions
from tilewheel_cpu.schedule.products import Product
from tilewheel_cpu.schedule.tiles import (
    GATHERED,
    REDUCED_VECTOR,
    VECTOR,
    WORD,
    Priority,
    find_batches,
    find_footprints,
    find_limits,
)

_LONG_RUN, _LARGEST_TILE, _BAND_COLUMNS = 512, 1 << 21, 256
_THIN_COMPUTED_DEPTH = 512
"""With few rows, a right side that is computed stays in L1."""
_STREAMED_LINES = 4
"""A vector is multiplied by so many lines of a matrix at a time, so even a few long ones can be shared out."""
_FEWEST_ROWS = 48
"""Whole register blocks and whole vectors."""


class Tiling:
    def __init__(self, code: Code, options: CpuOptions) -> None:
        self.code = code
        self.options = options
        plan = code.plan
        self._products = plan.products.values()
        self.levels = ir.tile_levels(plan.program)
        bounds = (bound for level in self.levels.values() if not level.parent for bound in ir.bounds(level))
        self._in_bounds = analysis.Dependence(plan.program).of(bounds)
        self._batched = find_batches(plan.program)
        self.estimates = Estimates(code)
        self._footprints = find_footprints(plan)
        self.limits = find_limits(plan)

    def split(self, level: ir.Tiles | ir.Range) -> str:
        """The fields of a `tw_cpu_split`."""
        if isinstance(level, ir.Range) or level.axis.size:
            return self.code.count_of(level)
        axis = level.axis
        return f"{self.estimates.extent(level)}, &{self.code.size(axis)}, {self._granule(axis)}, {self._smallest(axis)}"

    def _granule(self, axis: Axis) -> str:
        """Columns come in whole panels, unless the rows are so few that nothing is packed."""
        if axis in self._batched:
            return self.code.size(self._batched[axis])
        for product in self._products:
            if axis in product.left.axes[:-1]:
                return "1"
            if axis in product.right.axes and (is_packed := self._is_packed(product, axis)):
                return f"{is_packed} ? TW_CPU_PANEL : {self.limits[axis].granule}"
            if axis in product.right.axes and not product.left.axes and product.right.along[0] is product.dot.over:
                return str(_STREAMED_LINES)
        return str(self.limits[axis].granule)

    def _is_packed(self, product: Product, axis: Axis) -> str | None:
        """Whether it has more than a few rows, if their sizes are chosen before that of the axis."""
        rows = product.left.axes
        are_known = all(
            row.extent is not None or row.size or self.limits[row].priority is Priority.ROWS for row in rows
        )
        return (
            f"{self.code.volume(rows)} > 4"
            if rows and are_known and self.limits[axis].priority > Priority.ROWS
            else None
        )

    def _smallest(self, axis: Axis) -> str:
        """The size below which splitting a tile among threads starts to cost."""
        smallest = str(self.limits[axis].efficient)
        if axis in self._batched:
            return f"{smallest} * {self._granule(axis)}"
        for rows in (product.left.axes for product in self._products if axis in product.left.axes[:-1]):
            return f"1 + how_often({smallest}, {self.code.volume(rows[rows.index(axis) + 1 :])})"
        return smallest

    def _longest(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        level = self.levels[axis]
        if level.parent is not None:
            return self.code.size(level.parent) if level.parent in chosen else self._longest(level.parent, chosen)
        return self.estimates.extent(level) or "INT32_MAX"

    def choices(self) -> Iterator[tuple[Axis, str]]:
        """The size of each tile axis, as an expression of the extents and the sizes before it."""
        layout = self.code.plan.layout
        used = ir.union_axes(ir.nodes_of(self.code.plan.program, ir.Value))
        chosen = dict.fromkeys(axis for axis in used if axis.extent is not None)
        innermost_first = [*reversed(layout.sorted(filter(layout.__contains__, self.levels))), *self.levels]
        in_turn = sorted(dict.fromkeys(innermost_first), key=lambda a: 0 if a.size else self.limits[a].priority)
        for axis in in_turn:
            limit = self.options.tiles.get(axis.name, self.options.tile)
            wanted = str(axis.size or limit or self._wanted(axis, chosen))
            granule = 1 if axis.size or limit else self._granule(axis)
            for strip in self.code.plan.strips.values():
                if strip.is_whole_tile and axis in strip.axes:
                    wanted, granule = f"minimum_i64({wanted}, {strip.vectors} * W)", 1
            yield axis, f"tile_size({wanted}, {granule}, {self._longest(axis, chosen)})"
            chosen[axis] = None

    def _wanted(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        limits, most = self.limits[axis], str(self.limits[axis].most)
        if axis in self._batched:
            return f"{most} * {self._granule(axis)}"
        wanted = self._within_budget(axis, chosen)
        if for_dot := self._for_dots(axis, chosen, wanted):
            return for_dot
        if row := self._row_bytes(axis):
            wanted = f"minimum_i64({wanted}, how_often({L2 // 2}, {row}))"
        if strided := self._strided(axis):
            wanted = f"({strided} ? {GATHERED.most // 2} : {wanted})"
        return self._for_bands(axis, chosen, wanted) if limits.priority == Priority.PLAIN else wanted

    def _for_dots(self, axis: Axis, chosen: Iterable[Axis], wanted: str) -> str | None:
        # The rows of one dot share their limit, as the two axes of an image do.
        for rows in (product.left.axes for product in self._products):
            if axis in rows and (others := [row for row in rows if row in chosen]):
                return f"{self.limits[axis].most} / ({self.code.volume(others)})"
        if self.limits[axis].priority is Priority.ROWS and axis in self._in_bounds:
            # Half of each tile on a triangle's diagonal is wasted, so a short side takes small ones.
            eighth = f"{_FEWEST_ROWS} * maximum_i64(1, {self._longest(axis, chosen)} / {8 * _FEWEST_ROWS})"
            return f"minimum_i64({wanted}, {eighth})"
        for product in self._products:
            side, is_packed = product.right, self._is_packed(product, axis)
            if is_packed and not side.in_place and axis in side.value.axes and axis not in product.outer:
                thin = _THIN_COMPUTED_DEPTH if axis is product.dot.over else self.limits[axis].granule
                return f"({is_packed} ? {wanted} : {thin})"
            # One row streams through the other side, in runs as long as the tile if that lies across the depth.
            if isinstance(load := side.value, ir.Load) and side.along[1:] == (axis,) and not product.left.axes:
                stride = f"{self.code.operand(load.memory)}.strides[{place_of(load, axis)}]"
                return f"({stride} == 1 ? {VECTOR.most} : {wanted})"
        return None

    def _row_bytes(self, axis: Axis) -> str:
        """If several loops step along the same rows, the bytes of a lane that should stay in the cache between them."""
        strips = [strip for strip in self.code.plan.strips.values() if strip.axes[-1] is axis]
        memories = [group[0].memory for strip in strips for groups in strip.blocks.values() for group in groups]
        sizes = (f"{each.dtype.bytes}ll * {self.code.scalar(each.extents[-1])}" for each in dict.fromkeys(memories))
        return " + ".join(sizes) if len(strips) > 1 else ""

    def _for_bands(self, axis: Axis, chosen: Iterable[Axis], otherwise: str) -> str:
        """A column-major argument needs many rows, and a row-major one beside it many columns."""
        bands = [band for band in self.code.plan.bands.values() if axis in (band.rows, band.columns)]
        if not bands:
            return otherwise
        is_banded = " || ".join(dict.fromkeys(map(self.code.is_banded, bands)))
        if all(axis is band.columns for band in bands):
            return f"({is_banded} ? {_BAND_COLUMNS} : {otherwise})"
        shapes = (tuple(other for other in axes if other in chosen) for axes in self._footprints if axis in axes)
        widest = "1"
        for axes in filter(None, dict.fromkeys(shapes)):
            widest = f"maximum_i64({widest}, {self.code.volume(axes)})"
        return f"({is_banded} ? band_size({widest}) : {otherwise})"

    def _strided(self, axis: Axis) -> str:
        """Whether an argument lies across this vector axis, as a column-major one does."""
        plan, tests = self.code.plan, []
        for node in ir.walk(plan.program) if self.limits[axis] in (VECTOR, REDUCED_VECTOR) else ():
            if isinstance(node, ir.Load | ir.Store) and isinstance(node.memory, ir.GlobalOperand):
                line = line_along(node, axis)
                if line and line.place > 0 and len(ir.union_axes(node.indices)) > 1:
                    tests.append(f"lies_across({self.code.operand(node.memory)}, {line.place})")
        return " || ".join(dict.fromkeys(tests))

    def _within_budget(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        limits, most = self.limits[axis], str(self.limits[axis].most)
        others: dict[tuple[Axis, ...], float] = {}
        for shape, footprint in self._footprints.items():
            if axis in shape:
                axes = tuple(other for other in shape if other in chosen)
                others[axes] = max(others.get(axes, 0), footprint if limits.priority is Priority.PLAIN else WORD)
        is_plain_row = limits in (VECTOR, REDUCED_VECTOR)
        if is_plain_row and any(buffer.axes == (axis,) for buffer in self.code.plan.buffers.values()):
            most = str(min(limits.most, max(_LONG_RUN, int(limits.room / self._footprints.get((axis,), WORD)))))
        wanted = most
        for axes, footprint in others.items():
            if axes and not any(set(axes) < set(larger) and footprint <= more for larger, more in others.items()):
                fitting = f"how_often({int(limits.room / footprint)}, {self.code.volume(axes)})"
                if limits is VECTOR:
                    # Below many whole rows, memory needs long runs more than the tile needs L1.
                    is_stored = any(set(buffer.axes) > {axis} for buffer in self.code.plan.buffers.values())
                    run = f"minimum_i64({_LONG_RUN}, how_often({_LARGEST_TILE}, {self.code.volume(axes)}))"
                    fitting = f"maximum_i64({fitting}, {run})" if is_stored else most
                wanted = f"minimum_i64({wanted}, {fitting})"
        return f"maximum_i64({limits.least}, {wanted})" if wanted != most else most
