"""Checks and times the job that a seed draws."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tilewheel as tw
import torch

from benchmarks.drawn.draw import Draw, Job
from benchmarks.drawn.families import FAMILIES, PRODUCTS, Families

CAP = 2.0
"""The most that a row counts for in the mean, so that a weak peer cannot hide slow rows."""

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
_NARROW_TOLERANCE = 2e-2
_UNEQUAL_SHARE = 2e-3
"""Of integers that come from floats, which a tie or a rounding may decide."""
_CACHE_BYTES = 256 << 20
_CPU_TURNS, _GPU_TURNS, _SECONDS, _LONG_TURN = 5, 3, 0.03, 0.1
_TRIES, _MOST_WAITING = 2, 0.25
_FAR_BEHIND = 4
"""A peer that takes this many times as long as another gets no more turns."""
_PAUSE = 0.03
"""Between contestants, until the idle threads of the last one have stopped spinning."""

Call = Callable[[], object]


@dataclass(frozen=True)
class Settings:
    device: str
    is_small: bool = False
    compiles_peers: bool = True
    draws_products: bool = False

    @property
    def families(self) -> Families:
        return PRODUCTS if self.draws_products else FAMILIES


@dataclass
class Row:
    seed: int
    family: str
    notes: str = ""
    ours: dict[str, float] = field(default_factory=dict)
    """Seconds by spelling. The first is the one that the seed drew, and the one that is compared with the peers."""
    peers: dict[str, float] = field(default_factory=dict)
    failure: str | None = None

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / next(iter(self.ours.values()))

    @property
    def spread(self) -> float:
        return max(self.ours.values()) / min(self.ours.values())

    def __str__(self) -> str:
        title = f"{self.seed:>6} {self.family} ({self.notes})"
        if self.failure:
            return f" FAILED {title}: {self.failure}"
        times = ", ".join(f"{name} {seconds * 1e3:.3f}" for name, seconds in (self.ours | self.peers).items())
        return f"{self.ratio:7.2f} {title}; ms: {times}"


def family_of(seed: int, families: Families = FAMILIES) -> str:
    """Families take turns, so any run of seeds covers them evenly."""
    return list(families)[seed % len(families)]


def prepare(seed: int, settings: Settings, row: Row) -> tuple[dict[str, Call], dict[str, Call]]:
    """Our spellings and the peers, each compiled and run once. Ours are checked against the formula."""
    ours: dict[str, Call] = {}
    # By default cuDNN would round the sides of an f32 convolution to 11 bits.
    torch.backends.cudnn.allow_tf32 = False
    with _one_thread():
        for variant in (0, 1):
            # The second draw is only for its kernel.
            draw = Draw(seed, settings.device, variant, settings.is_small or variant > 0)
            job = settings.families[row.family](draw)
            if variant == 0:
                arguments, formula, row.notes = job.arguments, _edited(job, draw), ", ".join(draw.notes)
                expected = formula(*map(_wider, arguments))
            if (name := "+".join(draw.spellings) or "tilewheel") not in ours:
                ours[name] = functools.partial(job.kernel, *arguments)
                _compare(name, ours[name](), expected, arguments)
    peers: dict[str, Call] = {"eager": functools.partial(formula, *arguments)}
    return ours, peers | (_compiled(formula, arguments) if settings.compiles_peers and job.compiles else {})


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, PyTorch's threads spend most of their time spinning for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def compile_peer(seed: int, settings: Settings) -> None:
    """PyTorch keeps it on disk. Our kernel does not run, so the seed still counts as unseen."""
    job = settings.families[family_of(seed, settings.families)](draw := Draw(seed, settings.device))
    if job.compiles:
        _compiled(_edited(job, draw), job.arguments)


def _compiled(formula: Callable[..., object], arguments: Sequence[Any]) -> dict[str, Call]:
    """Nothing if it fails. The row shows which peers ran."""
    torch.compiler.reset()
    compiled = functools.partial(torch.compile(formula, dynamic=False), *arguments)
    try:
        compiled()
    except torch._dynamo.exc.TorchDynamoException:
        return {}
    return {"torch.compile": compiled}


def measure(seed: int, settings: Settings, is_timed: bool = True) -> Row:
    row = Row(seed, family_of(seed, settings.families))
    try:
        ours, peers = prepare(seed, settings, row)
    except (tw.Error, AssertionError, IndexError, ValueError, MemoryError, torch.OutOfMemoryError) as error:
        row.failure = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        return row
    if is_timed:
        times_of, turns = (_on_cpu, _CPU_TURNS) if settings.device == "cpu" else (_each_on_gpu, _GPU_TURNS)
        row.ours, row.peers = dict.fromkeys(ours, math.inf), dict.fromkeys(peers, math.inf)
        with undisturbed():
            for _ in range(turns):
                row.ours = {name: min(row.ours[name], seconds) for name, seconds in times_of(ours).items()}
                limit = _FAR_BEHIND * min(row.peers.values())
                for name in [name for name, seconds in row.peers.items() if seconds <= limit]:
                    row.peers[name] = min(row.peers[name], *times_of({name: peers[name]}).values())
    return row


def _edited(job: Job, draw: Draw) -> Callable[..., tuple[torch.Tensor, ...]]:
    edit = draw.drawn_edit.in_torch

    def formula(*arguments: Any) -> tuple[torch.Tensor, ...]:
        results = job.formula(*arguments)
        first, *others = results if isinstance(results, tuple) else (results,)
        return edit(first), *others

    return formula


def _wider(argument: Any) -> Any:
    if not (isinstance(argument, torch.Tensor) and argument.is_floating_point()):
        return argument
    return argument.double() if argument.element_size() >= 4 else argument.float()


def _compare(name: str, results: Any, expected: Sequence[torch.Tensor], arguments: Sequence[Any]) -> None:
    """An output that a draw leaves out has no elements, and the formula does not give it."""
    outputs = [each for each in (results if isinstance(results, tuple) else (results,)) if each.numel()]
    inputs = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
    for place, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        assert got.shape == want.shape, f"{name} gives the shape {got.shape} for {want.shape}"
        if got.is_floating_point():
            error = ((got.double() - want).norm() / want.double().norm().clamp(min=1e-30)).item()
            allowed = max(_TOLERANCES.get(each.dtype, _NARROW_TOLERANCE) for each in (got, *inputs))
        else:
            error, allowed = (got != want).double().mean().item(), _UNEQUAL_SHARE * bool(inputs)
        assert error <= allowed, f"{name} is wrong: output {place} has an error of {error:.1e}"


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """On Linux, gives the caller a core that no worker shares, and all threads the top priority if that is allowed.

    A worker of OpenMP that wakes on the caller's core spins there for a whole time slice, which would flatter us.
    """
    threads = [int(path.name) for path in Path("/proc/self/task").glob("*")]
    if not threads:
        yield
        return
    cores, niceness = os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0)

    def arrange(own: set[int], others: set[int], niceness: int) -> None:
        for thread in threads:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, own if thread == threading.get_native_id() else others)
                os.setpriority(os.PRIO_PROCESS, thread, niceness)

    arrange({min(cores)}, cores - {min(cores)} or cores, -20)
    try:
        yield
    finally:
        arrange(cores, cores, niceness)


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks of any size, as the allocators that PyTorch recommends do.

    Otherwise the state of the heap decides whether a call faults in its results and temporaries afresh, which can take
    longer than the work.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _on_cpu(calls: Mapping[str, Call]) -> dict[str, float]:
    """The quickest of each, since other work only adds time. They alternate, so that it meets them alike.

    A turn is taken again if other processes kept its threads waiting for a core.
    """
    quickest, order = dict.fromkeys(calls, math.inf), list(calls)
    for _ in range(_TRIES):
        time.sleep(_PAUSE)
        waited, first, rounds = _seconds_waited(), time.perf_counter(), 0
        while (each := (time.perf_counter() - first) / len(calls)) < _SECONDS or (rounds < 3 and each < _LONG_TURN):
            for name in order:
                start = time.perf_counter()
                calls[name]()
                quickest[name] = min(quickest[name], time.perf_counter() - start)
            rounds, order = rounds + 1, order[::-1]
        if _seconds_waited() - waited < _MOST_WAITING * each * len(calls):
            break
    return quickest


def _seconds_waited() -> float:
    return sum(int(path.read_text().split()[1]) for path in Path("/proc/self/task").glob("*/schedstat")) / 1e9


def _each_on_gpu(calls: Mapping[str, Call]) -> dict[str, float]:
    return {name: _on_gpu(call) for name, call in calls.items()}


def _on_gpu(call: Call) -> float:
    """By the device's events, with its cache emptied before each call."""
    cache, times = torch.empty(_CACHE_BYTES, dtype=torch.uint8, device="cuda"), list[float]()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    until = time.perf_counter() + _SECONDS
    while time.perf_counter() < until or len(times) < 3:
        cache.zero_()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(times)
