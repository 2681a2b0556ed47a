"""A call that leaves most of the machine idle ends sooner with more threads, each of which has less to do."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir

from tilewheel_simt.schedule.cost import RATES, Counts, cycles
from tilewheel_simt.schedule.search import Point, Search
from tilewheel_simt.variants.host import host_expressions, instance_count

_FEW_THREADS = 4096
"""That a small call would start of a kernel for large ones."""
_QUICKEST = 1000
"""The cycles of a kernel that only loads and stores."""
_WORTH_A_KERNEL, _WORTH_A_SHORT_KERNEL, _WORTH_TAKING = 1.5, 1.15, 1.3
_MOST_IDLE = 8
"""A loop's tile may be this many times as long as the loop."""
_MOST_KERNELS, _MOST_TRIES, _MOST_NODES = 3, 4, 400


def for_small_calls(usual: Sequence[tuple[Search, Point]]) -> list[tuple[Search, Point]]:
    """Kernels for the classes whose small calls are slowest. They have no vectors, and so serve all dense calls."""
    if os.environ.get("TILEWHEEL_NO_SMALL_KERNELS"):
        return []
    found = [(x, x.counts(point, _longest(x))) for x, point in usual if _may_gain(x, point)]
    found = [(search, counts) for search, counts in found if _share(counts) < 1]
    slowest: dict[object, tuple[Search, Counts]] = {}
    for search, counts in sorted(found, key=lambda each: -cycles(each[1], share=_share(each[1]))):
        slowest.setdefault((*_class_conditions(search), *search.sizer.case.limits.values()), (search, counts))
    small: list[tuple[Search, Point]] = []
    for search, counts in list(slowest.values())[:_MOST_TRIES]:
        if len(small) < _MOST_KERNELS and not any(_serves(*each, search) for each in small):
            small += _with_more_threads(search, counts)
    return sorted(small, key=lambda each: each[1][0])


def _class_conditions(search: Search) -> tuple[str, ...]:
    return search.sizer.case.conditions * search.workload.has_loops


def _host_loops(search: Search) -> list[ir.Tiles]:
    host, loops = host_expressions(program := search.workload.program), ir.nodes_of(program, ir.Loop)
    return [x.over for x in loops if isinstance(x.over, ir.Tiles) and host.keys() >= set(ir.bounds(x.over))]


def _longest(search: Search) -> dict[ir.Axis, int]:
    """The lengths of the calls in its class whose loops take the most steps."""
    looped, case = {level.axis.order for level in _host_loops(search)}, search.sizer.case
    short = {x.axis: round(search.lengths.of[x.axis]) for x in _host_loops(search) if case.has_short_loops}
    return {axis: 2 * n if axis.order in looped else n for axis, n in {**case.lengths, **short}.items()}


def _serves(small: Search, point: Point, other: Search) -> bool:
    """Whether a kernel for a longer class also takes the usual calls of this one."""
    schedule = small.schedule(point)
    tiles = {level.axis.order: schedule.sizes[level.axis] for level in _host_loops(small)}
    # With the largest block for each row, a few hundred rows fill the machine, and idle threads cost time.
    idle = 1 if min([schedule.threads, *tiles.values()]) >= ir.MAX_THREADS else _MOST_IDLE
    usual, own = ({x.order: n for x, n in each.sizer.case.lengths.items()} for each in (other, small))
    return bool(tiles) and all(size // idle <= usual.get(x, 0) < own.get(x, 0) for x, size in tiles.items())


def _with_more_threads(search: Search, counts: Counts) -> Iterator[tuple[Search, Point]]:
    program, share = search.workload.program, _share(counts)
    worth = _WORTH_A_KERNEL if search.workload.has_loops else _WORTH_A_SHORT_KERNEL
    allowed = (cycles(counts, share=share) + RATES.launch) / worth - RATES.launch
    if allowed < _QUICKEST:
        return
    case = replace(search.sizer.case, conditions=_class_conditions(search), guards=(), lengths=_longest(search))
    small = Search(program, search.sizer.machine, replace(case, is_aligned=False, is_dense=True), share=share)
    own = small.counter(best := small.best_point(), small.lengths).counts()
    if cycles(own, share=share) > allowed:
        return
    while share < 1 and _WORTH_TAKING * cycles(own, share=2 * share) < cycles(counts, share=2 * share):
        share *= 2
    schedule, host = small.schedule(best), host_expressions(program)
    instances = instance_count(program.grid.levels, host, schedule.sizes)
    most = round(share * own.rounds * schedule.teams)
    tests = [f"{instances} <= {most}"]
    for level in _host_loops(small):
        size, length = schedule.sizes[level.axis], instance_count([level], host, {})
        # A loop that is shorter than its tile takes this kernel no less time, and the usual one much less.
        tests += f"{size // _MOST_IDLE} <= {length}", f"{instances} <= {max(most // size, 1)} * {length}"
    yield small.provided(*dict.fromkeys(tests)), best


def _share(counts: Counts) -> float:
    return _FEW_THREADS / (counts.rounds * counts.threads)


def _may_gain(search: Search, point: Point) -> bool:
    """Instances that have a block already are split if they are few, and a split sizes its own launches."""
    program, case = search.workload.program, search.sizer.case
    if program.grid.typical or search.workload.in_turn or search.workload.segments or case.transposed:
        return False
    is_counted = host_expressions(program).keys() >= set(ir.inputs(program.grid))
    is_plain = (case.is_aligned or case.is_dense) and len(list(ir.walk(program))) <= _MOST_NODES
    return is_counted and is_plain and search.schedule(point).teams > 1
