"""Guesses the lengths that only a call knows, for the cost model."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, GridLevel, Value

from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.schedule.workload import Access, Workload
from tilewheel_simt.variants.cases import Case
from tilewheel_simt.variants.host import host_expressions

_TYPICAL_CELLS, _TYPICAL_TERMS, _TYPICAL_WHILE_STEPS, _FAR = 1 << 26, 1 << 29, 16, 1024
SHORT_LOOP = 40
"""A loop that the host finds no longer than this has a kernel of its own, if that pays."""
_FILTERED_ROW, _LONGEST, _CELLS_OF_A_PART = 256, 16384, 1024
_SHORT, _SEGMENT, _TILE = 12, 32, 64
"""Typical lengths: of a short extent, a segment, and the tiles by which a pass counts instances."""


@dataclass(frozen=True)
class Lengths:
    of: Mapping[analysis.Source, float]
    """How far each axis and counter runs."""
    strides: Mapping[Access, Mapping[analysis.Source, float]]
    """In bytes."""
    doubts: Mapping[Axis, tuple[float, float]] = field(default_factory=dict)
    """For the tile axes whose lengths are guesses, the range in which those may lie."""


class Guesser:
    def __init__(self, workload: Workload, case: Case) -> None:
        self.workload, self.program, self.accesses = workload, workload.program, workload.accesses
        self._case, self._levels = case, workload.levels

    def lengths(self, typical: Mapping[Axis, int]) -> Lengths:
        """The axes and counters of which nothing is known share a large problem equally."""
        return self._sharing(self._known(typical))

    def short_lengths(self, typical: Mapping[Axis, int]) -> Lengths | None:
        """Here the first of those takes nearly all of it. None if there are no others."""
        known = self._known(typical)
        unknown = [source for source in self._sources if source not in known]
        outer = [level for level in self.program.grid.levels if ir.level_variable(level) in unknown][:1]
        long = {source for source, x in self._levels.items() if ir.bounds(x) in map(ir.bounds, outer)}
        short = [x for x in unknown if x not in long and not getattr(self._levels.get(x), "parent", None)]
        row = self._case.streamed_row
        short = [x for x in short if not (row and isinstance(x, Axis) and x.order == row.order)]
        return self._sharing(known | dict.fromkeys(short, _SHORT)) if short else None

    def open_loops(self, typical: Mapping[Axis, int]) -> list[GridLevel]:
        """Those that only `short_lengths` takes to be short."""
        known, short = self._known(typical), self.short_lengths(typical)
        loops = {x: level for x, level in self._levels.items() if level not in self.program.grid.levels}
        return [level for x, level in loops.items() if short and x not in known and short.of[x] == _SHORT]

    @functools.cached_property
    def _sources(self) -> list[analysis.Source]:
        whole = (axis for node in ir.nodes_of(self.program, Value) for axis in node.axes if axis.extent)
        return list(dict.fromkeys([*self._levels, *whole]))

    def _known(self, typical: Mapping[Axis, int]) -> dict[analysis.Source, float]:
        by_order = {axis.order: length for axis, length in typical.items()}
        known: dict[analysis.Source, float] = {}
        for source in self._sources:
            level = self._levels.get(source)
            bounds = [ir.constant(x) for x in ir.bounds(level)] if level else [0, source.size]  # type: ignore[union-attr]
            if None not in bounds:
                known[source] = max(1, (bounds[1] - bounds[0]) / ([*bounds[2:], 1][0] or 1))  # type: ignore[operator]
            elif isinstance(source, Axis):
                length = by_order.get(source.order) or self._case.limits.get(source) or source.typical
                length = length or _SEGMENT * (level in self.workload.segments)
                length = self._case.parts if source.counts_parts else length
                known |= {source: length} if length else {}
        grid = self.program.grid
        unknown = [source for source in map(ir.level_variable, grid.levels) if source not in known]
        if grid.typical and unknown:
            tiles = {x: (x.size or _TILE) if isinstance(x, Axis) else 1 for x in map(ir.level_variable, grid.levels)}
            known |= {source: tiles[source] for source in unknown}
            instances = math.prod(math.ceil(known[source] / size) for source, size in tiles.items())
            known[unknown[0]] *= max(1, grid.typical // instances)
        # Loops over the same bounds are equally long.
        by_bounds = {ir.bounds(level): known[source] for source, level in self._levels.items() if source in known}
        return known | {
            x: by_bounds[ir.bounds(level)] for x, level in self._levels.items() if ir.bounds(level) in by_bounds
        }

    def _sharing(self, known: Mapping[analysis.Source, float]) -> Lengths:
        shares, spaces = [float(_TYPICAL_CELLS)], [(self._spanning(access), _TYPICAL_CELLS) for access in self.accesses]
        for nest, (axes, _) in [
            *self.workload.instructions,
            *((each.nest, (each.frame[0], 0)) for each in self.accesses),
        ]:
            levels = [x for x in (*self.program.grid.levels, *nest) if isinstance(x, GridLevel)]
            spaces.append(({*axes, *map(ir.level_variable, levels)}, _TYPICAL_TERMS))
        inner = {x for x, level in self._levels.items() if getattr(level, "parent", None)}
        for sources, size in ((sources - inner, size) for sources, size in spaces):
            if unknown := len(sources - known.keys()):
                shares.append((size / math.prod(known.get(x, 1) for x in sources)) ** (1 / unknown))
        return replace(self.measured(defaultdict(lambda: max(4.0, min(shares)), known)), doubts=self._doubts(known))

    def _spanning(self, access: Access) -> set[analysis.Source]:
        return access.steps.keys() - {ir.level_variable(loop) for loop, _ in self.workload.windows(access)}

    def _doubts(self, known: Mapping[analysis.Source, float]) -> dict[Axis, tuple[float, float]]:
        case, grid, doubts = self._case, self.program.grid, dict[Axis, tuple[float, float]]()
        unknown = [source for source in self._sources if source not in known]
        is_long = len(unknown) == 1 and math.prod(known.values()) <= _FAR
        for level in (x for x in self._levels.values() if isinstance(x, ir.Tiles) and not (x.parent or x.axis.size)):
            axis = level.axis
            # A layer's extents, and long aligned rows, tend to be round numbers.
            if case.single or (case.is_aligned and case.is_long(axis)):
                continue
            if axis in unknown:
                if not is_long:
                    least = max(self._shortest(level, unknown), self._shortest_part(level, known, unknown))
                    doubts[axis] = least, _LONGEST
            elif ir.constant(level.stop) is None and not (level in grid.levels and grid.typical):
                doubts[axis] = known[axis] / 4, known[axis] * 2
        return doubts

    def _shortest_part(
        self, level: ir.Tiles, known: Mapping[analysis.Source, float], unknown: Collection[analysis.Source]
    ) -> float:
        """A split gives each part a thousand cells or more, so its loop is long unless a step has many."""
        grid = self.program.grid
        if not grid.typical or level in grid.levels or host_expressions(self.program).keys() >= set(ir.bounds(level)):
            return 0
        if (
            level in self.workload.segments
            or len({ir.bounds(self._levels[x]) for x in unknown if x in self._levels}) > 1
        ):
            return 0
        outer = set(map(ir.level_variable, grid.levels))
        steps = (ir.union_axes(each.node.indices) for each in self.accesses if level.axis in each.steps)
        cells = (math.prod(min(known.get(x, 1), _TILE if x in outer else math.inf) for x in axes) for axes in steps)
        return _CELLS_OF_A_PART / max(cells, default=math.inf)

    def _shortest(self, level: ir.Tiles, unknown: Collection[analysis.Source]) -> float:
        """The least that is likely for a length of which nothing is known."""
        axis, grid, bounds = level.axis, self.program.grid.levels, ir.bounds(level)
        loops = {ir.bounds(loop) for source, loop in self._levels.items() if source in unknown and loop not in grid}
        if level not in grid and loops == {bounds} and host_expressions(self.program).keys() >= set(bounds):
            return SHORT_LOOP
        if any(axis in each.node.indices[-1].axes for each in self.accesses if len(each.node.indices) > 1):
            is_filtered = any(axis is x for each in self.accesses for _, x in self.workload.windows(each))
            return _FILTERED_ROW if is_filtered else _SHORT
        is_shifted = any(isinstance(x, ir.Map) and axis in x.axes for each in self.accesses for x in each.node.indices)
        # Any other may be a batch, which is often of one.
        return 2 if is_shifted else 0.5

    def measured(self, lengths: Mapping[analysis.Source, float]) -> Lengths:
        """With the strides that these lengths give dense operands."""
        strides: dict[Access, dict[analysis.Source, float]] = {}
        for access in self.accesses:
            extents = [ir.constant(extent) for extent in access.node.memory.extents]
            for source, (dimension, _) in access.steps.items():
                if ir.constant(access.node.memory.extents[dimension]) is None:
                    extents[dimension] = max(extents[dimension] or 0, round(lengths[source]))
            order = sorted(range(len(extents)), key=self._case.dimension(access.node.memory).__eq__)
            inner = {place: math.prod(extents[x] or _FAR for x in order[k + 1 :]) for k, place in enumerate(order)}
            # Neighbouring segments start a whole segment apart.
            walked = [x for x in map(ir.level_variable, self.workload.segments) if x in access.steps]
            apart = {source: lengths[x] for x in walked for source in self.workload.dependence.of([x]) - {x}}
            strides[access] = {
                source: step * apart.get(source, 1) * access.node.memory.dtype.bytes * inner[dimension]
                for source, (dimension, step) in access.steps.items()
            }
        return Lengths(lengths, strides)


def steps_of(level: ir.Level, schedule: Schedule, lengths: Lengths) -> float:
    """About how many a level takes."""
    if not isinstance(level, GridLevel):
        return _TYPICAL_WHILE_STEPS if isinstance(level, ir.While) else 1
    if isinstance(level, ir.Range):
        return lengths.of[level.counter]
    length = min(schedule.sizes[level.parent], lengths.of[level.parent]) if level.parent else lengths.of[level.axis]
    return math.ceil(length / schedule.sizes[level.axis])
