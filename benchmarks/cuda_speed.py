"""Times the CUDA backend beside its peers: `python -m benchmarks.cuda_speed [PATTERN] [--wide] [--products]`.

Calls are queued back to back behind a pause, so the host's time does not count, and go round enough sets of arguments
to keep them out of the L2 cache. Each figure is a median over rounds in which the contestants take turns. A ratio above
1 means that tilewheel is faster. Every contestant's result is first compared with PyTorch's.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import tilewheel as tw
import torch

from benchmarks import cuda_triton
from benchmarks.cuda_products import PRODUCTS
from benchmarks.cuda_work import EXAMPLES, HEADLINE, WIDE, Row, Work, random

OURS, COPY = "tilewheel", "a copy"
ROWS = {row.name: row for row in HEADLINE + WIDE + PRODUCTS}
ROUNDS, TURN_MS, MOST_CALLS = 7, 8, 96
CYCLED_BYTES = 250e6
"""Five times an H100's L2 cache."""

Calls = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Result:
    name: str
    speed: str
    ratios: Mapping[str, float]

    @property
    def against_fastest(self) -> float:
        return min(ratio for who, ratio in self.ratios.items() if who != COPY)

    def __str__(self) -> str:
        ranked = sorted(self.ratios.items(), key=lambda item: (item[0] == COPY, item[1]))
        return f"| {self.name} | {self.speed} | {', '.join(f'{ratio:.2f} × {who}' for who, ratio in ranked)} |"


@functools.cache
def compiled(kernel: tw.Kernel, options: str = "{}") -> Callable[..., Any]:
    return tw.compile(
        kernel, "cuda:sm_90a" if torch.cuda.get_device_capability() == (9, 0) else "cuda", json.loads(options)
    )


def contestants(row: Row, work: Work, options: str) -> dict[str, Callable[[], Any]]:
    return {OURS: functools.partial(compiled(row.kernel, options), *work.arguments), **work.peers}


def check(name: str, options: str) -> None:
    """Also compiles what the row needs."""
    work = ROWS[name].make()
    expected = work.expected().float()
    for who, call in contestants(ROWS[name], work, options).items():
        result = call()
        result = (result[0] if isinstance(result, tuple | list) else result).float()
        error = float((result - expected).norm() / expected.norm())
        assert error < 2e-2, f"{who} is wrong by {error:.2g} on {name}"
    del work, expected, result, call
    torch.cuda.empty_cache()


def milliseconds(calls: Calls, count: int, pause_ms: float = 0) -> tuple[float, float]:
    """What one of `count` calls takes of the GPU's time, and of the host's."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(int(pause_ms * 2e6))  # type: ignore[no-untyped-call]
    began = time.perf_counter()
    start.record()
    for number in range(count):
        calls[number % len(calls)]()
    stop.record()
    queued = time.perf_counter()
    stop.synchronize()
    return start.elapsed_time(stop) / count, (queued - began) * 1e3 / count


def race(entrants: Mapping[str, Calls]) -> list[dict[str, float]]:
    """Each round's milliseconds for a call, by contestant."""
    turns, rounds = [], []
    for who, calls in entrants.items():
        milliseconds(calls, len(calls))
        device, host = milliseconds(calls, len(calls))
        count = len(calls) * math.ceil(min(TURN_MS / device, MOST_CALLS) / len(calls))
        turns.append((who, functools.partial(milliseconds, calls, count, 1.5 * host * count)))
    for _ in range(ROUNDS):
        rounds.append({who: turn()[0] for who, turn in turns})
        turns.append(turns.pop(0))
    return rounds


def measure(name: str, options: str) -> Result:
    row = ROWS[name]
    first = row.make()
    size = sum(argument.nbytes for argument in first.arguments if isinstance(argument, torch.Tensor))
    works = [first, *(row.make() for _ in range(int(CYCLED_BYTES // size)))]
    sets = [contestants(row, work, options) for work in works]
    entrants = {who: [calls[who] for calls in sets] for who in sets[0]}
    if first.bytes:
        pairs = torch.randint(256, (len(works), 2, first.bytes // 512 * 256), device="cuda", dtype=torch.uint8)
        entrants[COPY] = [functools.partial(torch.Tensor.copy_, *pair) for pair in pairs]
    rounds = race(entrants)
    ours = statistics.median(times[OURS] for times in rounds)
    ratios = {who: statistics.median(times[who] / times[OURS] for times in rounds) for who in entrants if who != OURS}
    speed = f"{first.flops / ours / 1e9:,.0f} TFLOP/s" if first.flops else f"{first.bytes / ours / 1e6:,.0f} GB/s"
    return Result(name, speed, ratios)


def measure_all(rows: Sequence[Row], options: str) -> Iterator[Result]:
    """Processes compile side by side. When all have finished, each row is timed alone in the one that compiled it."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for _ in os.sched_getaffinity(0)
        ]
        owners = {row.name: workers[number % len(workers)] for number, row in enumerate(rows)}
        for checked in [worker.submit(check, name, options) for name, worker in owners.items()]:
            checked.result()
        for name, worker in owners.items():
            yield worker.submit(measure, name, options).result()
            worker.submit(torch.cuda.empty_cache).result()


def summary(results: Sequence[Result]) -> Iterator[str]:
    for label, is_fused in (("Fused kernels", True), ("The rest", False)):
        if ratios := {each.name: each.against_fastest for each in results if ROWS[each.name].is_fused == is_fused}:
            mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            yield f"{label}: {mean:.2f} × the fastest peer, {len(ratios)} rows; lowest {ratios[lowest]:.2f}, {lowest}"
    if copies := {each.name: each.ratios[COPY] for each in results if COPY in each.ratios}:
        lowest = min(copies, key=copies.__getitem__)
        yield f"Memory-bound rows: lowest {copies[lowest]:.2f} × a copy, {lowest}"


def launch_times() -> Iterator[str]:
    """Host microseconds for one launch, with the queue never full."""
    a, b, out = (random(1024) for _ in range(3))
    ours = compiled(EXAMPLES["add"])
    runs = {OURS: lambda: ours(a, b, out), "PyTorch": lambda: torch.add(a, b, out=out)}
    for who, run in (runs | {"Triton": cuda_triton.add(a, b, out)}).items():
        yield f"{who} {statistics.median(milliseconds([run], 200)[1] for _ in range(21)) * 1e3:.1f} µs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows to run")
    parser.add_argument("--wide", action="store_true", help="also run kernels beyond the headline ones")
    parser.add_argument("--products", action="store_true", help="run the products of language models instead")
    parser.add_argument("--options", default="{}", help="the backend's options, as JSON")
    arguments = parser.parse_args()
    offered = PRODUCTS if arguments.products else HEADLINE + WIDE * arguments.wide
    rows = [row for row in offered if re.search(arguments.pattern, row.name)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n\n| Work | Speed | Beside |\n|---|---|---|")
    results = []
    for result in measure_all(rows, arguments.options):
        print(result, flush=True)
        results.append(result)
    print("", *summary(results), f"A launch: {', '.join(launch_times())}", sep="\n")


if __name__ == "__main__":
    main()
