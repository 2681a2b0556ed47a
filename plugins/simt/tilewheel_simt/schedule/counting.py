"""Counts what one block does under a schedule, for the cost model."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewheel import analysis, ir

from tilewheel_simt.layout.bits import LANE_BITS, Bit, Layout, log2, restricted
from tilewheel_simt.schedule.cost import Counts
from tilewheel_simt.schedule.lengths import Lengths, steps_of
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.schedule.workload import Access, Nest, Spread, Workload
from tilewheel_simt.variants.levels import MOST_RUNS

_LINE, _SECTOR, _NEAR_BYTES = 128, 32, 1 << 17
"""In bytes. An operand of up to `_NEAR_BYTES` stays in the first cache."""
_PARTLY_WRITTEN = 80
"""Measured: a store to parts of a line's sectors holds up the second cache as long as so many bytes do."""
_UNROLLED_INSTRUCTIONS, _MOST_UNROLLED = 256, 16
_SAMPLES, _SEARCH_BITS = 24, 2


class Counter:
    def __init__(self, workload: Workload, schedule: Schedule, lengths: Lengths) -> None:
        self.workload, self.schedule, self.lengths = workload, schedule, lengths
        self._layout = functools.cache(lambda frame: schedule.blocked(*frame))
        self._steps = functools.cache(lambda nest: math.prod(steps_of(level, schedule, lengths) for level in nest))
        self._held = functools.cache(self._count_held)
        self._team_bits = [
            (source, schedule.sizes.get(source, 1) << place)  # type: ignore[arg-type]
            for level in reversed(workload.program.grid.levels)
            for source in [ir.level_variable(level)]
            for place in range(min(log2(schedule.teams), log2(round(self._steps((level,))))))
        ][: log2(schedule.teams)]
        """What each bit of a team's number moves, and how far."""
        self._each_step: dict[str, dict[Nest, float]] = defaultdict(lambda: defaultdict(float))
        """By the fields of `Counts`."""
        for (nest, spread), count in workload.instructions.items():
            self._add(nest, arithmetic=count * self._held(spread))
        self.is_possible = self._add_meetings()
        self._traffic = [self._add_access(access) for access in workload.accesses]
        self.unrolled = {nest[-1]: count for nest in workload.waits if (count := self._unrolling(nest)) > 1}

    def _add(self, nest: Nest, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._each_step[name][nest] += amount

    def _count_held(self, spread: Spread) -> int:
        """How many of its elements a thread has."""
        axes, frame = spread
        layout, capacities = self._layout(frame), self.schedule.capacities
        return math.prod(capacities[axis] for axis in axes) >> sum(bool(bit and bit[0] in axes) for bit in layout)

    def _add_meetings(self) -> bool:
        """False if teams would need shared memory."""
        is_possible = True
        for (nest, spread, over, words), count in self.workload.exchanges.items():
            crossed = [place for place, bit in enumerate(self._layout(spread[1])) if bit and bit[0] in over]
            others = sum(place >= LANE_BITS for place in crossed)
            moved = count * words * self._held(spread) * (len(crossed) - others + bool(others) * min(2 << others, 9))
            self._add(nest, exchanged=moved, shuffles=count * len(crossed), barriers=2 * count * bool(others))
        for (nest, (axes, source), target), count in self.workload.moves.items():
            if restricted(self._layout(source), axes) != restricted(self._layout(target), axes):
                moved = count * (self._held((axes, source)) + self._held((axes, target)))
                self._add(nest, exchanged=moved, barriers=2 * count)
                is_possible = self.schedule.teams == 1
        for nest, count in self.workload.barriers.items():
            self._add(nest, barriers=count * (self.schedule.threads > 1))
        return is_possible

    @functools.cached_property
    def _minds_parts(self) -> bool:
        """Of sectors. Where a dense row is reduced, the shuffles of a wider team cost more than those."""
        case = self.schedule.case
        return case.has_ragged_rows and not (case.is_dense and self.workload.exchanges and not case.transposed)

    def _add_access(self, access: Access) -> tuple[float, float, float]:
        """Gives the bytes of its cells, those that a block's step fetches, and the length of a run."""
        schedule, node, along = self.schedule, access.node, self.lengths.strides[access]
        size, layout, is_write = node.memory.dtype.bytes, self._layout(access.frame), not isinstance(node, ir.Load)
        strides = {bit: along[bit[0]] * 2 ** bit[1] for bit in schedule.bits(access.axes)}
        width = 1
        while width < access.widest and (bit := (access.contiguous, log2(width))) in strides and bit not in layout:
            width *= 2
        teams = [along.get(source, 0) * steps for source, steps in self._team_bits]
        lanes = [*(strides.get(bit, 0) if bit else 0 for bit in layout[:LANE_BITS]), *teams][:LANE_BITS]
        count = self._held((access.axes, access.frame)) / width
        if neighbours := self.workload.neighbours.get(access):
            axes, shifts = neighbours
            held = tuple(_consecutive(schedule.bits([axis] if axis else []), layout) for axis in axes)
            count *= _distinct_share(shifts, held, width)
        # The lanes of a search start from the same cells, and mostly find them in the first cache.
        is_search = math.inf in lanes and not is_write and any(isinstance(level, ir.While) for level in access.nest)
        runs, run = _runs(lanes[: _SEARCH_BITS if is_search else None], size * width, _SECTOR if is_write else _LINE)
        touched = {"written_runs" if is_write else "lines": count * runs * max(run / _LINE, 1)}
        self._add(
            access.nest, accesses=count * (1 if schedule.case.is_aligned or schedule.case.is_dense else 2), **touched
        )
        ragged = (axis for axis in access.axes if axis not in self.workload.unmasked)
        is_masked = any(schedule.capacities[axis] not in (1, axis.extent and axis.size) for axis in ragged)
        self._add(access.nest, masked=count * is_masked)
        written, case = runs * max(run, _SECTOR), schedule.case
        if node in self.workload.scatters:
            # Each piece of a sector takes its own turn at a cell that many add to.
            written *= 2 if run < _SECTOR else 1
        elif self._minds_parts and run < 2 * _SECTOR:
            lines, span = _runs(lanes, size * width, _LINE)
            written = max(written, lines * (1 + span / _LINE) * _PARTLY_WRITTEN)
        written *= count * schedule.threads * schedule.teams / ir.SUBGROUP_SIZE
        runs, run = _runs([*strides.values(), *teams], size, _SECTOR)
        # Later steps find the rest of a sector in the first cache.
        loops = [ir.level_variable(x) for x in access.nest[-1:] if isinstance(x, ir.Tiles | ir.Range)]
        sectors = run + _SECTOR - size if node.memory in case.transposed and not case.is_aligned else max(run, _SECTOR)
        read = runs * (run if any(0 < along.get(source, 0) <= size for source in loops) else sectors)
        parents = [level.parent for level in access.nest if isinstance(level, ir.Tiles)]
        cells = size * _reach(access, {x: self.lengths.of[x] for x in along if x not in parents})
        if math.inf in along.values() and not is_write:
            # Nothing tells how large a table is that loaded indices pick from.
            cells = min(cells, _NEAR_BYTES * (1 if is_search else 2))
        # Subgroups drift apart, so memory sees only the runs of one.
        own = [stride for bit, stride in strides.items() if bit not in layout[LANE_BITS:]]
        return (
            cells,
            written if is_write else read,
            _runs([*own, *teams[: LANE_BITS - len(layout[:LANE_BITS])]], size, _SECTOR)[1],
        )

    def _unrolling(self, nest: Nest) -> int:
        """An innermost loop with little to do in a step overlaps the loads of several."""
        workload, each = self.workload, self._each_step
        is_inner = bool(nest) and not any(other[: len(nest)] == nest != other for other in workload.waits)
        if not (is_inner and workload.waits[nest] and isinstance(nest[-1], ir.Tiles | ir.Range)):
            return 1
        if each["exchanged"][nest] or workload.barriers[nest] or self.schedule.case.long_axis:
            return 1
        # No load moves past the branch between the copies of such a loop's body.
        if self.schedule.case.is_dense and isinstance(nest[-1], ir.Tiles) and self.schedule.has_many_steps(nest[-1]):
            return 1
        room = _UNROLLED_INSTRUCTIONS / (1 + each["arithmetic"][nest] + 4 * each["accesses"][nest])
        # In a segment each step waits twice: for an index, and for what that picks.
        room *= 2 if nest[-1] in workload.segments and workload.waits[nest] > 1 and self.schedule.teams > 1 else 1
        return 1 << max(0, int(math.log2(min(_MOST_UNROLLED, room, self._steps(nest[-1:]) / 4))))

    def counts(self) -> Counts:
        workload, schedule, each = self.workload, self.schedule, self._each_step
        totals: dict[str, float] = defaultdict(float)
        far = self._add_traffic(totals)
        for name, amounts in each.items():
            totals[name] = sum(amount * self._steps(nest) for nest, amount in amounts.items())
        for nest, count in workload.waits.items():
            overlap = self.unrolled.get(nest[-1], 1) if nest else 1
            totals["far_waits" if nest in far else "near_waits"] += self._steps(nest) * count / overlap
        levels, is_ordered = workload.program.grid.levels, bool(ir.exclusive_operands(workload.program))
        instances = self._steps(levels)
        free = instances / self._steps(workload.in_turn)
        return Counts(
            threads=schedule.threads * schedule.teams,
            rounds=instances / schedule.teams,
            most_blocks=free * (MOST_RUNS if not is_ordered else 1),
            is_ordered=is_ordered,
            is_prefetched=any(each["barriers"][nest] and (nest or workload.in_turn) for nest in far),
            growth=schedule.growth,
            padding=self._padding(levels) * max(map(self._padding, workload.waits), default=1),
            diverging=log2(min(schedule.teams, ir.SUBGROUP_SIZE // schedule.threads or 1)) * bool(workload.segments),
            levels=len(levels) / (1 if schedule.teams > 1 else 2),
            code=sum(each["arithmetic"].values()) + 4 * sum(each["accesses"].values()),
            live_words=max((sum(n * self._held(spread) for spread, n in live) for live in workload.live), default=0),
            open_accesses=max(each["accesses"].values(), default=0),
            **totals,
        )

    def _padding(self, levels: Nest) -> float:
        """How much more of their tiles is likely to lie past an end than at the lengths that were guessed."""
        lengths, sizes = self.lengths, self.schedule.sizes
        axes = [level.axis for level in levels if isinstance(level, ir.Tiles) and level.axis in lengths.doubts]
        return math.prod(_mean_padding(sizes[x], *lengths.doubts[x]) / _padding(sizes[x], lengths.of[x]) for x in axes)

    def _fresh_share(self, access: Access) -> float:
        """Of a window that a loop slides along a tile, most steps find their cells in the first cache."""
        share, sizes, last = 1.0, self.schedule.sizes, self.workload.program.grid.levels[-1:]
        for level, axis in self.workload.windows(access):
            tile = sizes[axis] * (self.schedule.teams if axis in map(ir.level_variable, last) else 1)
            window, steps = self.lengths.of[ir.level_variable(level)], self._steps((level,))
            share *= min(1, (tile + window) / (tile + window / steps) / steps)
        return share

    def _add_traffic(self, totals: dict[str, float]) -> set[Nest]:
        """Gives the loops that wait for memory."""
        groups: dict[tuple[ir.Memory, Nest, bool], list[tuple[Access, tuple[float, float, float]]]] = defaultdict(list)
        for access, traffic in zip(self.workload.accesses, self._traffic, strict=True):
            if isinstance(access.node.memory, ir.GlobalOperand):
                groups[access.node.memory, access.nest, isinstance(access.node, ir.Load)].append((access, traffic))
        far, seen = set(), set()
        for (operand, nest, is_load), group in groups.items():
            cells, fetched, run = max(traffic for _, traffic in group)
            # Partial results are few, but another launch wrote them.
            if is_load and cells <= _NEAR_BYTES and not any(axis.counts_parts for axis in group[0][0].axes):
                continue
            # Loads at shifted indices share all but the edge of a tile.
            columns = zip(*(access.node.indices for access, _ in group), strict=True)
            edges = sum((len(set(x)) - 1) / math.prod(self.schedule.sizes[a] for a in x[0].axes) for x in columns)
            steps = self._steps(nest) * (self._fresh_share(group[0][0]) if is_load else 1)
            totals["cached_bytes"] += (moved := fetched * steps * min(1 + edges, len(group)))
            if (operand, is_load) in seen:
                totals["reread_bytes"] += cells
                totals["kept_bytes"] += moved
            else:
                totals["memory_bytes"] += cells
                totals["memory_runs"] += cells / run
            far |= {nest} if is_load else set()
            seen.add((operand, is_load))
        return far


def _reach(access: Access, lengths: Mapping[analysis.Source, float]) -> float:
    """How many cells it touches. What moves one index, as a window and its position do, may reach the same ones."""
    counts, spans = defaultdict[int, float](lambda: 1), defaultdict[int, float](float)
    for source, length in lengths.items():
        dimension, step = access.steps[source]
        counts[dimension] *= length
        spans[dimension] += length * step if isinstance(access.node.indices[dimension], ir.Map) else math.inf
    return math.prod(min(count, max(spans[dimension], 1)) for dimension, count in counts.items())


def _padding(size: int, length: float) -> float:
    return math.ceil(length / size) * size / length


@functools.cache
def _mean_padding(size: int, low: float, high: float) -> float:
    lengths = (max(1, round(low * (high / low) ** ((step + 0.5) / _SAMPLES))) for step in range(_SAMPLES))
    return sum(_padding(size, length) for length in lengths) / _SAMPLES


def _consecutive(bits: Sequence[Bit], layout: Layout) -> int:
    """How many neighbours along an axis a thread holds."""
    return 1 << len(list(itertools.takewhile(lambda bit: bit not in layout, bits)))


@functools.cache
def _distinct_share(shifts: frozenset[tuple[int, ...]], held: tuple[int, ...], width: int) -> float:
    """How many loads a thread's box needs at all of these shifts, beside those at each. The last index has vectors."""
    cells = {
        tuple(map(operator.add, shift, place)) for shift in shifts for place in itertools.product(*map(range, held))
    }
    return len({(*cell[:-1], cell[-1] // width) for cell in cells}) * width / (len(shifts) * math.prod(held))


def _runs(strides: list[float], size: float, grain: int) -> tuple[int, float]:
    """How many runs, of how many bytes, are reached by any sum of the strides. Gaps under `grain` do not end a run."""
    count = 1
    for stride in sorted(strides):
        if stride <= size or stride < grain:
            size += stride
        else:
            count *= 2
    return count, size
