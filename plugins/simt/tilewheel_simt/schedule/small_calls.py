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
_MOST_KERNELS, _MOST_NODES = 2, 400


def for_small_calls(usual: Sequence[tuple[Search, Point]]) -> list[tuple[Search, Point]]:
    """Kernels for the classes whose small calls are slowest. They have no vectors, and so serve all dense calls."""
    if os.environ.get("TILEWHEEL_NO_SMALL_KERNELS"):
        return []
    found = [(x, x.counter(point, x.lengths).counts()) for x, point in usual if _may_gain(x, point)]
    found = [(search, counts) for search, counts in found if _share(counts) < 1]
    slowest: dict[object, tuple[Search, Counts]] = {}
    for search, counts in sorted(found, key=lambda each: -cycles(each[1], share=_share(each[1]))):
        case = search.sizer.case
        slowest.setdefault((*case.conditions * search.workload.has_loops, *case.limits.values()), (search, counts))
    small = (each for pair in list(slowest.values())[:_MOST_KERNELS] for each in _with_more_threads(*pair))
    return sorted(small, key=lambda each: each[1][0])


def _with_more_threads(search: Search, counts: Counts) -> Iterator[tuple[Search, Point]]:
    program, case, share = search.workload.program, search.sizer.case, _share(counts)
    worth = _WORTH_A_KERNEL if search.workload.has_loops else _WORTH_A_SHORT_KERNEL
    allowed = (cycles(counts, share=share) + RATES.launch) / worth - RATES.launch
    if allowed < _QUICKEST:
        return
    conditions = case.conditions if search.workload.has_loops else ()
    case = replace(case, is_aligned=False, is_dense=True, conditions=conditions)
    small = Search(program, search.sizer.machine, case, share=share)
    own = small.counter(best := small.best_point(), small.lengths).counts()
    if cycles(own, share=share) > allowed:
        return
    while share < 1 and _WORTH_TAKING * cycles(own, share=2 * share) < cycles(counts, share=2 * share):
        share *= 2
    schedule = small.schedule(best)
    host, loops = host_expressions(program), (x.over for x in ir.nodes_of(program, ir.Loop))
    instances = instance_count(program.grid.levels, host, schedule.sizes)
    most = round(share * own.rounds * schedule.teams)
    tests = [f"{instances} <= {most}"]
    for level in (x for x in loops if isinstance(x, ir.Tiles) and host.keys() >= set(ir.bounds(x))):
        size, length = schedule.sizes[level.axis], instance_count([level], host, {})
        # A loop that is shorter than its tile takes this kernel no less time, and the usual one much less.
        tests += f"{size // _MOST_IDLE} <= {length}", f"{instances} <= {max(most // size, 1)} * {length}"
    yield small.provided(*tests), best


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
