"""Small edits of a log-sum-exp and of a histogram on the CPU, each beside the plain kernel.

Run as `python -m benchmarks.cpu_edits`.
"""

from __future__ import annotations

import functools
import runpy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tilewheel as tw

from benchmarks.edited_kernels import EDITS
from benchmarks.timing import OURS, Contestants, Result, race

KERNELS = runpy.run_path(str(Path(__file__).parents[1] / "plugins/cpu/tests/test_cpu_sweeps.py"))


def measure() -> Iterator[Result]:
    yield from _log_sum_exps()
    yield from _histograms()


def _histograms() -> Iterator[Result]:
    x, bins = np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8), np.zeros(256, np.int32)
    calls = {name: functools.partial(tw.compile(each, "cpu"), x, bins) for name, each in EDITS["histogram"].items()}
    plain = calls.pop("as it is")
    for name, call in calls.items():
        yield race(f"histogram, {name}", 1e-9 * x.size, "Gelement/s", {OURS: call, "plain": plain}, target=0.9)


def _log_sum_exps() -> Iterator[Result]:
    x = np.random.default_rng(0).standard_normal((128, 128256), np.float32)
    sums, rows = np.empty(len(x), np.float32), np.empty_like(x)
    halve = tw.compile(KERNELS["scaled"], "cpu")
    plain = functools.partial(tw.compile(KERNELS["plain"], "cpu"), x, 0.7, sums)

    def plain_and_a_pass() -> None:
        plain()
        halve(x, 0.5, rows)

    for edited in KERNELS["SWEPT"][1:]:
        name, compiled = edited.__name__, tw.compile(edited, "cpu")
        source, writes_rows = x.astype(tw.bf16.numpy) if name == "narrow" else x, name == "log_softmax"
        contestants: Contestants = {OURS: functools.partial(compiled, source, 0.7, rows if writes_rows else sums)}
        contestants |= {"plain and a pass": plain_and_a_pass} if writes_rows else {"plain": plain}
        yield race(name, 1e-9 * x.size, "Gelement/s", contestants, target=0.9)


if __name__ == "__main__":
    for found in measure():
        print(found, flush=True)
