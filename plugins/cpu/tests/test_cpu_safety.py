"""Hostile layouts, indices, sizes and callers. `make sanitize` runs these, and the other CPU tests, instrumented."""

import ctypes
import dataclasses
import gc
import mmap
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, dims, f32, grid, i32, i64, ir, kernel, tiles, u8
from tilewheel.testing import CASES, check, example_cases

EXAMPLES = example_cases(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py")
ALL_CASES = [*CASES, *EXAMPLES]
MAP_NORESERVE = 0x4000
B, M, N = dims("B M N")


@kernel
def shifted(x: u8[M, N], out: Out[u8[M, N]], by: u8 = 1):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, n] + by


def changed(case, change):
    """The case with `change(parameter, value)` in place of each argument that it passes."""

    def make(data):
        pairs = zip(case.kernel.signature.parameters, case.make(data), strict=False)
        return [value if value is None else change(parameter, value) for parameter, value in pairs]

    return dataclasses.replace(case, make=make, is_stated=False)


def filled(place, array):
    place[...] = array
    return place


def backwards(array, is_written):
    return filled(np.flip(np.empty(array.shape, array.dtype)), array) if array.ndim else array


def barely_aligned(array, is_written):
    """Column-major, one element into its memory, and read-only if it may be."""
    copy = filled(np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape, order="F"), array)
    copy.flags.writeable = is_written
    return copy


def repeated(array, is_written):
    return array if is_written or not array.ndim else np.broadcast_to(array[:1], array.shape)


def far_apart(axis):
    def lay_out(array, is_written):
        """Spread along one axis over 128 GiB of addresses, so that offsets in elements pass 32 bits."""
        if not array.ndim or not 1 < array.shape[axis] < 2000 or not array.size:
            return array
        span, moved = 1 << 37, np.ascontiguousarray(np.moveaxis(array, axis, 0))
        memory = mmap.mmap(-1, span, mmap.MAP_PRIVATE | MAP_NORESERVE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        strides = (span // len(moved) // 64 * 64, *moved.strides[1:])
        return np.moveaxis(filled(np.ndarray(moved.shape, array.dtype, memory, 0, strides), moved), 0, axis)

    return lay_out


LAYOUTS = [backwards, barely_aligned, repeated, *([far_apart(0), far_apart(-1)] if sys.platform == "linux" else [])]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.full] * (n % 7 > 0)) for n, case in enumerate(ALL_CASES)], ids=str
)
def test_negative_zero_and_huge_strides(case, target):
    compiled = tw.compile(case.kernel, target)
    for layout in LAYOUTS:

        def change(parameter, value, layout=layout):
            # Repeated indices would make a scatter's result a matter of chance.
            if parameter.shape is None or (layout is repeated and value.dtype.kind in "iu"):
                return value
            return layout(value, parameter.mode is not ir.Mode.IN)

        check(changed(case, change), compiled)


def wild_values(dtype):
    """Those at the ends, and those that would land inside an array if they lost bits or were multiplied in 32."""
    limits = np.iinfo(dtype)
    values = [limits.min, limits.max, -1, 10**6, 2**30, 2**31, 2**32, 2**32 + 1, -(2**32), 2**61, 2**62 + 1, 2**28]
    return [value for value in values if limits.min <= value <= limits.max]


INDICES = {"ids", "table", "label"}
INDEXED = [case for case in ALL_CASES if INDICES & {parameter.name for parameter in case.kernel.signature.parameters}]


@pytest.mark.parametrize("case", INDEXED, ids=str)
def test_wild_indices_page_tables_and_lengths(case, target):
    def change(parameter, value):
        if parameter.name == "length":
            return np.resize(np.array([-(2**31), 3000, -1], value.dtype), value.shape)
        if parameter.name in INDICES and value.dtype.kind in "iu":
            value = value.copy()
            value.flat[::2] = np.array(wild_values(value.dtype), value.dtype)
        return value

    check(dataclasses.replace(changed(case, change), strict=False), tw.compile(case.kernel, target))


@kernel
def segment_sums(x: f32[N], start: i32[B], stop: i32[B], sums: Out[f32[B]], counts: Accumulate[i32[N]]):
    for b in grid(range(B)):
        total = 0.0
        for n in tiles(start[b], stop[b]):
            total += tw.padded(x, 0)[n].sum(n)
            tw.padded(counts, 0)[n] += 1
        sums[b] = total


def test_loop_bounds_at_the_ends_of_i32(target):
    low, high = -(2**31), 2**31 - 1
    start, stop = np.int32([(high - 70, high), (low, low + 70), (high, low), (0, low), (-9000, 9000), (3, 10**6)]).T
    sums, counts = tw.compile(segment_sums, target)(np.float32([1, 2, 4, 8, 16]), start, stop)
    assert sums.tolist() == [0, 0, 0, 0, 31, 24] and counts.tolist() == [1, 1, 1, 2, 2]


@kernel
def locate(x: u8[M, N], total: Accumulate[i64[()]]):
    for m, n in grid(range(M), tiles(N)):
        total[()] += (x[m, n].to(i64) * n).sum(n)


@pytest.mark.full
def test_over_2_to_the_31_elements(target):
    x = np.zeros((2, 2**31 - 1), np.uint8)
    x[:, -1] = 1, 2
    assert tw.compile(locate, target)(x) == 3 * (2**31 - 2)
    for shape in ((1, 2**31 - 1), (2**21 + 1, 1025)):
        out = tw.compile(shifted, target)(np.broadcast_to(np.uint8(3), shape))
        assert out.min() == out.max() == 4


def heap_bytes():
    """What malloc has handed out, by ASan's count or glibc's."""
    process = ctypes.CDLL(None)
    if hasattr(process, "__sanitizer_get_current_allocated_bytes"):
        return ctypes.CFUNCTYPE(ctypes.c_size_t)(("__sanitizer_get_current_allocated_bytes", process))()
    information = type("mallinfo2", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})
    counts = ctypes.CFUNCTYPE(information)(("mallinfo2", process))().counts
    return counts[4] + counts[7]


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc for the size of the heap")
@pytest.mark.parametrize("calls", [50_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_calls_leak_nothing(calls):
    compiled = tw.compile(shifted, "cpu:generic")
    x, out, large = np.ones((2, 3), np.uint8), np.ones((2, 3), np.uint8), np.ones((256, 256), np.uint8)
    exporter = type("Exporter", (), {"__dlpack__": lambda self, **request: x.__dlpack__(**request)})()
    right = [(x, out), (x,), (x, None, np.uint8(2)), (exporter, out), (x[:0],), (x.T,)] * 6 + [(large,)] * 4
    wrong = [
        (),
        (x, x[::-1]),
        (exporter, large),
        (x, out, 256),
        (x, out, "1"),
        (x.view("i1"),),
        (x[0],),
        (None,),
        ([1],),
    ]
    wrong.append((x, np.broadcast_to(out, out.shape)))

    def work(count):
        for _ in range(count // (len(right) + len(wrong))):
            for arguments in right:
                compiled(*arguments)
            for arguments in wrong:
                try:
                    compiled(*arguments)
                except (TypeError, ValueError):
                    continue
                pytest.fail(f"{arguments} was taken")
        # The interpreter keeps the last few thousand attribute names that were looked up.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, large, exporter)], sys.getallocatedblocks(), heap_bytes()

    references, *sizes = zip(work(5000), work(calls // 2), work(calls // 2), strict=True)
    assert references[0] == references[1] == references[2]
    # A leak shows in both halves, unlike an allocation of the test runner's own thread.
    blocks, heap = np.diff(sizes).min(axis=1)
    # The rarest kind of call is one in 50, so a leak of one block in each would be far over these.
    assert blocks < 100 and heap < 4000


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_first_calls_from_eight_threads_and_forks_while_they_run():
    compiled, together, done = tw.compile(shifted, "cpu:generic"), threading.Barrier(8), threading.Event()
    running = threading.Barrier(9)

    def is_right(seed):
        return (compiled(np.full((300 + seed, 777), seed, np.uint8), by=seed) == 2 * seed).all()

    def keep_calling(seed):
        together.wait(300)
        outcomes = [is_right(seed)]
        running.wait(300)
        while not done.is_set():
            outcomes.append(is_right(seed))
        return all(outcomes)

    def status_of_a_child():
        if (child := os.fork()) == 0:
            try:
                signal.alarm(120)
                os._exit(0 if is_right(9) and is_right(10) else 1)
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(keep_calling, range(8))
        try:
            running.wait(300)
            # ASan's own allocator may be locked by another thread at a fork, and GCC's never unlocks it in the child.
            if "asan" in os.environ.get("LD_PRELOAD", ""):
                done.set()
                pool.shutdown()
            statuses = [status_of_a_child() for _ in range(10)]
        finally:
            done.set()
        assert all(outcomes) and statuses == [0] * 10
