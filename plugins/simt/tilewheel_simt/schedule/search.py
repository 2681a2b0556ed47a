"""Finds the schedule that the cost model likes best."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewheel import ir

from tilewheel_simt.layout.bits import log2
from tilewheel_simt.machine import Blocking, Machine
from tilewheel_simt.schedule.cost import Counts, cycles, fills_twice, score
from tilewheel_simt.schedule.counting import Counter
from tilewheel_simt.schedule.lengths import Guesser, Lengths
from tilewheel_simt.schedule.sizing import Sizer
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.schedule.workload import Workload
from tilewheel_simt.variants.cases import Case

Point = tuple[int, ...]
"""The logarithms of the threads of an instance, and then of each open size."""

_BLOCK, _SMALL_BLOCK = 256, 64
_STARTS, _WORTH_A_STEP = 3, 0.998
_MOST_ELEMENTS_BITS = 6
"""Of one tile in one thread, where there is a choice."""
_LARGEST_BLOCK_RISK = 1.1
"""A held row that takes a few more registers than estimated leaves such a block alone, and memory idle as it sums."""
_SECOND_ROUND_RISK = 1.05
"""The parts of a split all end together, and memory idles until the next have started."""


def choose_schedule(program: ir.Program, machine: Machine, case: Case, blocking: Blocking) -> Schedule:
    """For a program with dots."""
    return Sizer(program, machine, case).around_dots(blocking)


class Search:
    """For a program without dots. Unless `shares_subgroups`, an instance has one thread or a whole block.

    With a `share`, it is for calls that have only so much of the usual number of instances.
    """

    def __init__(
        self, program: ir.Program, machine: Machine, case: Case, shares_subgroups: bool = True, share: float = 1
    ) -> None:
        self._share = share
        self.sizer = sizer = Sizer(program, machine, case)
        self.workload = Workload(sizer.roomy())
        self.guesser = Guesser(self.workload, case)
        self.lengths = self._guessed(case.lengths)
        is_block = any(
            (program.shared, ir.thread_counts(program), ir.exclusive_operands(program), ir.nodes_of(program, ir.Take))
        )
        self._has_teams = bool(program.grid.levels) and not is_block
        self._has_few_blocks = len(self.workload.in_turn) == len(program.grid.levels)
        self._shares_subgroups = shares_subgroups and bool(machine.dialect.team_shuffle_xor)
        fewest = 1 if self._has_teams else max(sizer.fewest_threads, ir.SUBGROUP_SIZE)
        most = min(machine.max_threads, _BLOCK if ir.thread_counts(program) else ir.MAX_THREADS)
        # The loops of a thin product are short, and fewer subgroups join their sums sooner.
        most = min(most, 2 * _BLOCK) if case.single else most
        most = max(fewest, most if sizer.used else 1)
        # The loops that stream one axis have its order, and take one size.
        self._open = {axis.order: axis for axis in sizer.limits}
        self.ranges = [(log2(fewest), log2(most)), *((0, min(16, log2(sizer.limits[x]))) for x in self._open.values())]
        self.cycles = functools.cache(self._cycles)

    def _guessed(self, typical: Mapping[ir.Axis, int]) -> Lengths:
        short = self.guesser.short_lengths(typical) if self.sizer.case.has_short_loops else None
        return short or self.guesser.lengths(typical)

    def schedule(self, point: Point) -> Schedule:
        threads, *sizes = (1 << bits for bits in point)
        # Blocks whose instances loop are small, so that few instances still reach every multiprocessor.
        machine = self.sizer.machine
        block = min(_SMALL_BLOCK if self.workload.has_loops else _BLOCK, machine.max_threads)
        if self._has_few_blocks:
            block = machine.max_threads
        is_packed = self._has_teams and threads <= ir.SUBGROUP_SIZE and (threads == 1 or self._shares_subgroups)
        by_order = dict(zip(self._open, sizes, strict=True))
        chosen = {axis: min(by_order[axis.order], 1 << log2(most)) for axis, most in self.sizer.limits.items()}
        grows = is_packed and machine.grows_blocks and not (self.workload.in_turn or self.sizer.case.single)
        return self.sizer.schedule(
            threads, chosen, block // threads if is_packed else 1, _BLOCK // block if grows else 1
        )

    def point(self, threads: int, sizes: Mapping[ir.Axis, int]) -> Point:
        """The other open axes get tiles of 1."""
        return self._clamped([log2(threads), *(log2(sizes.get(axis, 1)) for axis in self._open.values())])

    def _cycles(self, point: Point) -> float:
        schedule = self.schedule(point)
        bits = max(len(schedule.bits(axes)) for axes in [(), *self.sizer.shapes]) - point[0]
        is_idle = bits < 0 and point[0] > self.ranges[0][0]
        if is_idle or schedule.threads * schedule.teams < ir.SUBGROUP_SIZE:
            return math.inf
        if not (counter := Counter(self.workload, schedule, self.lengths)).is_possible:
            return math.inf
        # The extents of a thin product are taken to be a layer's.
        case, counts = self.sizer.case, counter.counts()
        is_known = case.single or self._share < 1
        time = cycles(counts, share=self._share) if is_known else score(counts, least_share=case.least_share)
        holds_row = bool(case.limits) and not self.workload.has_loops
        risk = _LARGEST_BLOCK_RISK if holds_row and schedule.threads == ir.MAX_THREADS else 1
        if self.workload.program.grid.typical and schedule.threads > _BLOCK and fills_twice(counts):
            risk *= _SECOND_ROUND_RISK
        return risk * time * 16.0 ** max(0, bits - _MOST_ELEMENTS_BITS)

    def counter(self, point: Point, lengths: Lengths) -> Counter:
        return Counter(self.workload, self.schedule(point), lengths)

    def counts(self, point: Point, typical: Mapping[ir.Axis, int]) -> Counts:
        """At other typical lengths than those of its case."""
        return self.counter(point, self._guessed(typical)).counts()

    def neighbours(self, point: Point) -> Iterator[Point]:
        places = range(len(point))
        for moved in (*itertools.combinations(places, 1), *itertools.combinations(places, 2)):
            for steps in itertools.product((-1, 1), repeat=len(moved)):
                change = dict(zip(moved, steps, strict=True))
                yield self._clamped([bits + change.get(place, 0) for place, bits in enumerate(point)])

    def _clamped(self, point: list[int]) -> Point:
        return tuple(min(max(bits, low), high) for bits, (low, high) in zip(point, self.ranges, strict=True))

    def _descend(self, point: Point) -> Point:
        while True:
            best = min(self.neighbours(point), key=self.cycles)
            if not self.cycles(best) < _WORTH_A_STEP * self.cycles(point):
                return best if self.cycles(best) < self.cycles(point) else point
            point = best

    def best_point(self) -> Point:
        """Descends from the best of: a thread, a subgroup or a block for an instance, along any contiguous axis."""
        axes, vectors = list(self._open.values()), self.sizer.vectors
        contiguous: list[ir.Axis | None] = [axis for axis in axes if axis in vectors or len(axes) < 3]
        starts = [
            self._clamped([threads, *((threads + log2(vectors.get(axis, 1))) * (axis is along) for axis in axes)])
            for threads in (0, 3, 5, 8, 10)
            for along in (*contiguous, None)
        ]
        return min(map(self._descend, sorted(dict.fromkeys(starts), key=self.cycles)[:_STARTS]), key=self.cycles)

    def finished(self, point: Point) -> Schedule:
        counter = self.counter(point, self.lengths)
        schedule, workload = counter.schedule, self.workload
        # A window's loads find their cells in the first cache, and many large blocks hide each other's waits.
        waits = bool(counter.unrolled or workload.segments)
        waits = waits and not (workload.program.shared or any(map(workload.windows, workload.accesses)))
        waits = waits and not (workload.segments and schedule.threads > _BLOCK)
        resident = 1 if schedule.teams > 1 else ir.MAX_THREADS // schedule.threads
        return replace(schedule, unrolled=counter.unrolled, resident=resident if waits else None)

    def provided(self, *guards: str) -> Search:
        """The same, for a kernel that takes fewer calls."""
        case = replace(self.sizer.case, guards=(*self.sizer.case.guards, *guards))
        return Search(self.sizer.program, self.sizer.machine, case, share=self._share)

    def best(self) -> Schedule:
        return self.finished(self.best_point())
