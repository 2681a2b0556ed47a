"""The CPU cost model's error: each launch's estimate beside its time on one thread, for drawn kernels.

Run as `python -m benchmarks.cpu_model [FIRST COUNT]`.
"""

from __future__ import annotations

import functools
import math
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable

from benchmarks.drawn.draw import Draw
from benchmarks.drawn.families import FAMILIES
from benchmarks.drawn.measure import family_of, undisturbed

_CALLS = 3


def traced(call: Callable[[], object]) -> tuple[float, float]:
    """The estimated cycles and the nanoseconds of one call's launches."""
    with tempfile.TemporaryFile("w+") as log:
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            call()
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        launches = re.findall(r"estimated (\d+) cycles; took (\d+) ns", log.read())
    return sum(float(cycles) for cycles, _ in launches), sum(float(time) for _, time in launches)


def main(first: int = 0, count: int = len(FAMILIES)) -> None:
    os.environ.update(TILEWHEEL_CPU_TRACE="1", TILEWHEEL_NUM_THREADS="1")
    rates = []
    for seed in range(first, first + count):
        job = FAMILIES[family_of(seed)](draw := Draw(seed, "cpu"))
        traced(call := functools.partial(job.kernel, *job.arguments))
        with undisturbed():
            cycles, time = min(traced(call) for _ in range(_CALLS))
        rates.append(time / cycles)
        print(f"{rates[-1]:7.2f} ns for each estimated cycle: {seed} {family_of(seed)} ({', '.join(draw.notes)})")
    usual = statistics.median(rates)
    errors = [math.exp(abs(math.log(rate / usual))) for rate in rates]
    print(f"At {usual:.2f} ns a cycle, the median estimate is off by {statistics.median(errors):.2f} ×,", end=" ")
    print(f"nine in ten by at most {statistics.quantiles(errors, n=10)[-1]:.1f} ×, the worst by {max(errors):.0f} ×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
