"""Each rewrite and fast path of the CPU backend, at the sizes that set it off and at its edges."""

import itertools
import math
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import (
    Accumulate,
    Exclusive,
    InOut,
    Out,
    atomic_add,
    dims,
    f32,
    f64,
    grid,
    i8,
    i16,
    i32,
    kernel,
    maximum,
    one_of,
    padded,
    threads,
    tiles,
    u8,
    u16,
    zeros,
)

B, K, M, N = dims("B K M N")
Bits = one_of(u8, u16, f32, f64)
RANDOM = np.random.default_rng()
EXAMPLES = runpy.run_path(str(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py"))


@pytest.fixture(autouse=True)
def _seeded():
    RANDOM.bit_generator.state = np.random.PCG64(0).state


def whole_numbers(*shape, dtype=np.float32, low=-2, high=4):
    """Sums of these are exact in any order."""
    return RANDOM.integers(low, high, shape).astype(dtype)


@kernel
def moves(x: Bits[N], out: Out[Bits[6, N]], shift: i32):
    line, first = padded(x, 7), padded(out, 0)
    for n in grid(tiles(N)):
        out[0, n] = line[N - 1 - n + shift]
        out[1, n] = line[2 * n + shift]
        out[2, n] = line[(n + shift) // 2]
        out[3, n] = line[(n + shift) // 48]
        first[4, 2 * n + 1] = x[n]
        out[5, N - 1 - n] = x[n]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
def test_reversed_strided_and_repeated_lines(target, dtype, between_guard_pages):
    compiled = tw.compile(moves, target)
    for length, shift, step in [(64, 0, 1), (301, 0, 1), (301, -3, 1), (301, 5, 2), (97, 1, -1), (0, 0, 1)]:
        x = whole_numbers(length * abs(step), dtype=dtype, low=0, high=250)[::step]
        expected = tw.interpret(moves)(x, np.full((6, length), 9, dtype), shift)
        for at_end in (True, False):
            got = compiled(between_guard_pages(x, at_end), np.full((6, length), 9, dtype), shift)
            np.testing.assert_array_equal(got, expected)


@kernel
def transposed(x: Bits[M, N], out: Out[Bits[N, K]]):
    for m, n in grid(tiles(M), tiles(N)):
        padded(out, 0)[n, m] = x[m, n]


@kernel
def transposed_and_used(x: Bits[M, N], out: Out[Bits[N, K]]):
    for m, n in grid(tiles(M), tiles(N)):
        padded(out, 0)[n, m] = x[m, n] + 0


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
@pytest.mark.parametrize("transposing", [transposed, transposed_and_used], ids=["moved", "used"])
def test_transposes_of_every_size_of_element(target, dtype, transposing, between_guard_pages):
    compiled, large = tw.compile(transposing, target), 8200 // np.dtype(dtype).itemsize
    # The last two are large enough for their stores to pass the cache by.
    for m, n, width, pitch in [
        (1, 1, 1, 9),
        (131, 517, 131, 140),
        (70, 64, 50, 64),
        (1100, large, 1100, 1152),
        (1100, large, 1100, 1111),
    ]:
        x = between_guard_pages(whole_numbers(m, n, dtype=dtype, low=0, high=250), True)
        got, expected = np.full((2, n, pitch), 251, dtype)
        expected[:, 3 : 3 + width] = x.T[:, :width]
        compiled(x, got[:, 3 : 3 + width])
        np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(compiled(x[:200, :300].T, np.zeros((200, 300), dtype)), x[:200, :300])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
def test_transposes_of_few_or_short_lines(target, dtype, between_guard_pages):
    compiled, sizes = tw.compile(transposed, target), (1, 2, 3, 5, 8, 9, 17, 77)
    for m, n, gap in itertools.product(sizes, sizes, (0, 1)):
        x = between_guard_pages(whole_numbers(m, n, dtype=dtype, low=0, high=250), True)
        got = between_guard_pages(np.full((n, m + gap), 251, dtype), True)
        assert (compiled(x, got[:, :m]) == x.T).all() and (got[:, m:] == 251).all()


@kernel
def shifted_rows(x: Bits[B, M, N], out: Out[Bits[B, M, N]], peaks: Out[Bits[B, M]], shift: i32):
    for b, m in grid(range(B), tiles(M)):
        row = padded(x, 7)[b, m + shift, :]
        out[b, m, :], peaks[b, m] = row, row.max(N)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
def test_column_major_arguments_move_in_bands(target, dtype, between_guard_pages):
    for options in ({}, {"tile": 300}) if dtype is np.float32 else ({},):
        compiled = tw.compile(shifted_rows, target, options)
        for m, n, shift, step in [(2, 2, 0, 1), (333, 131, 0, 1), (333, 3, 1, -1), (700, 70, -1, 2), (0, 5, 0, 1)]:
            x = whole_numbers(2, n * abs(step), m, dtype=dtype, low=0, high=250).swapaxes(1, 2)[:, :, ::step]
            expected = tw.interpret(shifted_rows)(x, shift=shift)
            for at_end in (True, False):
                out = between_guard_pages(np.zeros((2, n, m), dtype).swapaxes(1, 2)[:, :, :: np.sign(step)], at_end)
                got = compiled(between_guard_pages(x, at_end), out, shift=shift)
                np.testing.assert_equal(got, expected)


@kernel
def recurrence(x: Bits[B, M, N], out: Out[Bits[B, M, N]], chain: InOut[i32[M, N]], shift: i32):
    for m in grid(tiles(M)):
        for b in range(B):
            state = x[b, m, 0]
            for n in range(1, N):
                state = maximum(x[b, m, n], state // 2)
                padded(out, 0)[b, m + shift, n] = state
        for n in range(1, N):
            chain[m, n] = chain[m, n] + chain[m, n - 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_a_loop_along_rows_moves_them_in_bands(target, dtype, between_guard_pages):
    compiled = tw.compile(recurrence, target)
    for m, n, shift in [(1, 9, 0), (9, 1, 0), (21, 129, 0), (300, 131, 1), (40, 300, -1), (19, 5, 0)]:
        x, chain = whole_numbers(2, m, n, dtype=dtype, low=0, high=250), whole_numbers(m, n, dtype="i")
        expected = np.ones_like(x), chain.copy()
        tw.interpret(recurrence)(x, *expected, shift)
        got = between_guard_pages(np.ones_like(x), True), chain
        compiled(between_guard_pages(x, True), *got, shift)
        np.testing.assert_equal(got, expected)


Wide = one_of(f32, f64)


@kernel
def doubled_rows(x: Wide[M, N], out: Out[Wide[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = 2 * x[m, n]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("width", "pitch", "start"),
    [(64, 64, 0), (64, 64, 4), (1001, 1008, 0), (1001, 1004, 4), (1001, 1002, 1), (20, 24, 0)],
)
def test_outputs_large_enough_to_pass_the_cache_by(target, dtype, width, pitch, start):
    x = whole_numbers((17 << 20) // np.dtype(dtype).itemsize // width, width, dtype=dtype)
    memory = np.full(len(x) * pitch + 32, 9, dtype)
    start += -memory.ctypes.data % 64 // memory.itemsize
    out = memory[start : start + len(x) * pitch].reshape(-1, pitch)[:, :width]
    assert (tw.compile(doubled_rows, target, {"threads": 4})(x, out) == 2 * x).all()
    assert (memory == 9).sum() == memory.size - x.size


@kernel
def mirrored(x: Wide[M, N], out: Out[Wide[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, N - 1 - n] = 2 * x[m, n] + x[m, N - 1 - n]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_that_run_backwards_at_any_length(target, dtype, between_guard_pages):
    compiled = tw.compile(mirrored, target)
    # The last two pass the cache by, where the end of a row is aligned for it.
    for shape in [*((2, width) for width in range(35)), (4200, 1024), (4200, 1027)]:
        x = between_guard_pages(whole_numbers(*shape, dtype=dtype), shape[1] % 2)
        assert (compiled(x) == 2 * x[:, ::-1] + x).all()


@pytest.mark.parametrize("dtype", [f32, tw.bf16], ids=str)
def test_a_column_major_left_side_beside_many_columns(target, dtype, between_guard_pages):
    compiled = tw.compile(EXAMPLES["matmul_split_k"], target)
    for m, n, k in [(1, 1600, 9), (3, 1600, 70), (50, 1601, 530), (37, 400, 3)]:
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        left = between_guard_pages(a.astype(dtype.numpy, "F"), True)
        np.testing.assert_array_equal(compiled(left, b.astype(dtype.numpy)), a @ b)


@kernel
def divided(x: f32[M, N], by: f32[M], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :] / by[m]


def test_dividing_a_row_by_one_number_rounds_as_division_does(target):
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 49, 2**24 - 1]
    x = np.float32([*specials, *range(1000), *RANDOM.normal(0, 100, 3000)])
    by = np.float32([*specials, 1e-35, 1e34, *RANDOM.normal(0, 100, 300)])
    with np.errstate(all="ignore"):
        expected = x / by[:, None]
    got = tw.compile(divided, target)(np.tile(x, (len(by), 1)), by)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


def test_instances_that_take_turns_add_in_grid_order(target):
    a = whole_numbers(40, 30 * 1024) * np.repeat(RANDOM.choice(np.float32([1, 2**12, 2**24]), 30), 1024)
    b, expected = whole_numbers(30 * 1024, 48), np.zeros((40, 48), np.float32)
    for start in range(0, len(b), 1024):
        expected += a[:, start : start + 1024] @ b[start : start + 1024]
    compiled = tw.compile(EXAMPLES["matmul_split_k"], target)
    for _ in range(20):
        np.testing.assert_array_equal(compiled(a, b), expected)


@kernel
def scaled_with_sums(x: f32[M, N], out: Out[f32[M, N]], columns: Exclusive[f32[N]], total: Accumulate[f32[()]]):
    for m in grid(tiles(M)):
        columns[:] += x[m, :].sum(m)
        out[m, :] = x[m, :] * x[m, :].max(N)
        total[()] += x[m, :].sum()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (3, 5), (1001, 1500), (40000, 17)])
def test_batches_of_tiles_add_up(target, shape):
    x = whole_numbers(*shape)
    out, columns, total = tw.compile(scaled_with_sums, target)(x)
    np.testing.assert_array_equal(out, x * x.max(1, keepdims=True, initial=-np.inf))
    np.testing.assert_array_equal(columns, x.sum(0))
    assert total == x.sum()


@kernel
def counted(x: i32[M], counts: Accumulate[i32[N]], pairs: Accumulate[f32[3, N]]):
    for m in grid(tiles(M)):
        atomic_add(padded(counts, 0)[x[m]], 1)
        padded(pairs, 0)[m % 3, x[m]] += 0.5


@pytest.mark.parametrize(("length", "bins"), [(10, 100), (1_000_001, 100), (300_000, 40_000)])
def test_scattered_sums_with_and_without_a_copy(target, length, bins):
    x = whole_numbers(length, dtype=np.int32, low=0, high=bins + 3)
    counts, pairs = np.ones(2 * bins, np.int32)[::-2], np.ones((bins, 3), np.float32).T
    tw.compile(counted, target)(x, counts, pairs)
    np.testing.assert_array_equal(counts, 1 + np.bincount(x, minlength=bins)[:bins])
    np.testing.assert_array_equal(pairs, [1 + np.bincount(x[i::3], minlength=bins)[:bins] / 2 for i in range(3)])


@kernel
def channel_totals(x: f32[K, M, N], totals: Accumulate[f32[M]], in_order: Exclusive[f32[M]]):
    for k, m, n in grid(tiles(K), tiles(M), tiles(N)):
        totals[m] += x[k, m, n].sum(k, n)
        in_order[m] += x[k, m, n].sum(k, n) * 2


@pytest.mark.parametrize("shape", [(0, 3, 5), (1, 1, 1), (203, 37, 301), (3, 2, 600_001), (70_001, 3, 5)])
def test_sums_in_batches_along_two_levels(target, shape):
    x = whole_numbers(*shape, low=0, high=4)
    totals, in_order = tw.compile(channel_totals, target)(x)
    np.testing.assert_array_equal(totals, x.sum((0, 2), "d"))
    np.testing.assert_array_equal(in_order, 2 * totals)


@kernel
def gram(x: f32[K, N], out: Accumulate[f32[N, N]]):
    for i, j, k in grid(tiles(N, size=24), tiles(N, size=40), tiles(K, size=8)):
        out[i, j] += x[k, i] @ x[k, j]


def test_tiles_that_never_meet_take_different_locks_and_lose_no_add(target):
    x = whole_numbers(20_001, 70, low=0, high=4)
    assert "tw_cpu_row_lock" in tw.printed_kernels(gram, "cpu")[-1].source
    np.testing.assert_array_equal(tw.compile(gram, target)(x), x.T @ x)


@kernel
def added_products(a: f32[M, K], b: f32[K, N], out: Accumulate[f32[M, N]]):
    for m, n, k in grid(tiles(M), tiles(N), tiles(K)):
        out[m, n] += a[m, k] @ b[k, n]


@pytest.mark.parametrize("shape", [(70, 3, 64), (3, 9, 48), (1100, 7, 1040), (37, 5, 41), (20, 9000, 32), (5, 0, 16)])
def test_a_product_is_added_straight_to_its_output_only_where_it_is_the_only_one(target, shape):
    (m, k, n), compiled = shape, tw.compile(added_products, target)
    a, b = whole_numbers(m, k, low=0, high=4), whole_numbers(k, n, low=0, high=4)
    assert ".accumulates = is_in_output" in tw.printed_kernels(added_products, "cpu")[-1].source
    for step in (1, 2):
        whole = np.full((m, step * n + 3), 5, "f")
        compiled(a, b, out := whole[:, : step * n : step])
        np.testing.assert_array_equal(out, 5 + a @ b)
        assert whole.sum(dtype="d") == 5 * whole.size + (a @ b).sum(dtype="d")


Place = one_of(tw.u8, i16, i32, tw.i64)


@kernel
def picked(x: f32[N], places: Place[K], out: Out[f32[K]]):
    for k in grid(tiles(K)):
        out[k] = padded(x, -1)[places[k]]


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8"])
def test_indices_that_are_read_from_their_row_stay_in_range(target, dtype, between_guard_pages):
    compiled, places = tw.compile(picked, target), (np.arange(1003) * 7 % 200).astype(dtype)
    places[[40, 500]] = 200, np.iinfo(dtype).min or 255
    for x in (between_guard_pages(whole_numbers(200), True), whole_numbers(400)[::2]):
        expected = np.where((places >= 0) & (places < 200), x[places.clip(0, 199)], -1)
        np.testing.assert_array_equal(compiled(x, between_guard_pages(places, True)), expected)
        np.testing.assert_array_equal(compiled(x, places[::-3]), expected[::-3])


@kernel
def running_rows(x: f32[M, N], out: Out[f32[M, N]]):
    for n in grid(tiles(N)):
        total = zeros(n)
        for m in range(M):
            total = total * -1 + x[m, n]
            out[m, n] = total


@pytest.mark.parametrize("shape", [(70_001, 19), (300, 40)])
def test_a_split_recurrence_moves_column_major_rows_in_bands(target, shape):
    x, signs = np.asfortranarray(whole_numbers(*shape)), (-1) ** np.arange(shape[0])[:, None]
    assert all(".rows = " in each.source for each in tw.printed_kernels(running_rows, "cpu")[:1])
    got = tw.compile(running_rows, target)(x, np.zeros_like(x))
    np.testing.assert_array_equal(got, signs * np.cumsum(signs * x, 0))


@kernel
def strided_sums(x: i32[N], out: Out[i32[40]]):
    for t in threads(40):
        total, last = 0, -1
        for i in range(t, N, 40):
            total, last = total * 3 + x[i] + last, i
        out[t] = total


@pytest.mark.parametrize("length", [0, 17, 40, 1001])
def test_threads_that_stride_keep_their_own_carries(target, length):
    x = whole_numbers(length, dtype=np.int32)
    np.testing.assert_array_equal(tw.compile(strided_sums, target)(x), tw.interpret(strided_sums)(x))


@pytest.mark.parametrize("dtype", [tw.f32, tw.bf16])
@pytest.mark.parametrize(
    ("batch", "side", "channels", "filters", "window", "stride"),
    [(2, 61, 3, 64, 7, 2), (9, 7, 40, 70, 3, 1), (3, 20, 330, 16, 3, 1), (1, 33, 1, 32, 9, 1), (2, 5, 0, 16, 3, 1)],
)
def test_convolutions_whose_steps_are_collected(
    target, dtype, batch, side, channels, filters, window, stride, between_guard_pages
):
    x, w = whole_numbers(batch, side, side, channels), whole_numbers(window, window, channels, filters)
    pad = window // 2
    patches = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(patches, (window, window), (1, 2))[:, ::stride, ::stride]
    expected = np.tensordot(patches, w, [(4, 5, 3), (0, 1, 2)]).astype(dtype.numpy)
    compiled = tw.compile(EXAMPLES["conv2d"], target, {"emulate_bf16_dot": True} if target == "cpu:avx512" else {})
    x = between_guard_pages(x.astype(dtype.numpy), True)
    np.testing.assert_array_equal(compiled(x, w.astype(dtype.numpy), np.full_like(expected, 9), stride, pad), expected)


@kernel
def small_steps(a: f32[B, M, K], b: f32[K, N], out: Out[f32[B, M, N]]):
    for i, m, n in grid(range(B), tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K, size=7):
            acc += a[i, m, k] @ b[k, n]
        out[i, m, n] = acc


@pytest.mark.parametrize(("batch", "m", "n", "k"), [(5, 1, 48, 100), (3, 50, 64, 1000), (1, 2, 33, 15), (4, 9, 16, 0)])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_shallow_steps_and_a_batch_that_shares_one_side(target, batch, m, n, k, orders):
    a, b = whole_numbers(batch, m, k).copy(orders[0]), whole_numbers(k, n).copy(orders[1])
    out = np.full((batch, m + 1, n), 9, np.float32)
    tw.compile(small_steps, target)(a, b, out[:, :m])
    np.testing.assert_array_equal(out[:, :m], a @ b)
    assert (out[:, m] == 9).all()


Left, Right = one_of(i8, u8, i16), one_of(i8, u8, i16)


@kernel
def byte_product(a: Left[M, K], b: Right[K, N], out: Out[i32[M, N]], step: i32):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n, dtype=i32)
        for start in range(0, K, step):
            for k in tiles(start, min(start + step, K)):
                acc += a[m, k].to(i32) @ b[k, n].to(i32)
        out[m, n] = acc


@pytest.mark.parametrize(("left", "right"), [("i1", "i1"), ("u1", "i1"), ("i1", "u1"), ("u1", "u1")])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_dots_of_bytes_are_exact(target, left, right, orders, between_guard_pages):
    compiled = tw.compile(byte_product, target)
    shapes = [(1, 70, 9001), (3, 33, 7), (13, 21, 515), (40, 2, 301), (55, 150, 1702), (64, 64, 64), (7, 9, 0)]
    for (m, n, k), step in itertools.product(shapes, (10_000, 7, 32)):
        a, b = (whole_numbers(*shape, dtype="u1", low=0, high=256) for shape in ((m, k), (k, n)))
        a[0], b[:, 0], a[-1], b[:, -1] = 128, 128, 255, 127
        a, b = a.view(left).copy(orders[0]), b.view(right).copy(orders[1])
        got = compiled(between_guard_pages(a, True), between_guard_pages(b, True), step=step)
        np.testing.assert_array_equal(got, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(("left", "right"), [("i2", "i2"), ("i2", "i1"), ("u1", "i2")])
def test_dots_of_16_bit_integers_wrap_as_i32_does(target, left, right, between_guard_pages):
    compiled, random = tw.compile(byte_product, target), np.random.default_rng(0)
    for (m, n, k), orders in itertools.product([(1, 70, 901), (40, 2, 301), (55, 150, 770)], ["CC", "CF", "FC", "FF"]):
        a, b = (random.integers(-(2**15), 2**15, shape) for shape in ((m, k), (k, n)))
        a[0], b[:, 0] = -(2**15), -(2**15)
        a, b = a.astype(left, orders[0]), b.astype(right, orders[1])
        got = compiled(between_guard_pages(a, True), between_guard_pages(b, True), step=k)
        np.testing.assert_array_equal(got, a.astype("i4") @ b.astype("i4"))


def test_dots_link_when_cflags_widen_the_baseline(avx512, monkeypatch):
    monkeypatch.setenv("CFLAGS", f"{os.environ.get('CFLAGS', '')} -march=native")
    a = whole_numbers(20, 20)
    np.testing.assert_array_equal(tw.compile(byte_product, "cpu:generic")(*[a.astype("i1")] * 2, step=20), a @ a)
    halves = [a.astype(tw.bf16.numpy)] * 2
    np.testing.assert_array_equal(tw.compile(EXAMPLES["matmul_split_k"], "cpu:generic")(*halves), a @ a)


@pytest.mark.parametrize("emulates", [False, True])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_thin_dots_of_bf16_pairs(avx512, emulates, orders, between_guard_pages):
    compiled = tw.compile(EXAMPLES["matmul_split_k"], avx512, {"emulate_bf16_dot": emulates})
    for m, n, k in [(1, 70, 1001), (3, 33, 7), (4, 16, 1), (13, 21, 515), (40, 2, 302)]:
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        sides = (
            between_guard_pages(x.astype(tw.bf16.numpy, order), True) for x, order in zip((a, b), orders, strict=True)
        )
        np.testing.assert_array_equal(compiled(*sides), a @ b)


NAMES = ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos", "erf")
F64_FUNCTIONS = tuple(getattr(tw, name) for name in NAMES)


@kernel
def in_f64(x: f64[N], out: Out[f64[10, N]]):
    for n in grid(tiles(N)):
        for row, function in enumerate(F64_FUNCTIONS):
            out[row, n] = function(x[n])


def test_f64_functions_are_within_4_ulp_over_the_whole_range(target):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 709.78, 709.79, 1023.9, 1024, 5e-324, 1.7e308]
    x = np.concatenate([edges, RANDOM.integers(0, 2**64, 50_000, np.uint64).view(float), RANDOM.normal(0, 1, 50_000)])
    x = np.concatenate([x, RANDOM.uniform(-800, 800, 50_000), np.arange(0, 700_000, 7) * (np.pi / 2)])
    with np.errstate(all="ignore"):
        expected = [getattr(np, name, np.vectorize(math.erf))(x) for name in NAMES]
    np.testing.assert_allclose(tw.compile(in_f64, target)(x), expected, 4 * 2.0**-52, 2.0**-1022)


@kernel
def powers(x: f32[N], y: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n] ** y[n]


def test_powers_are_within_an_ulp(target):
    bases, exponents = [0.0, 1, np.inf, np.nan, 1e-40, 3e38, 2, 0.3], [1, -1, 3, 0.5, -2.5, 100, -1e30, 1e-9]
    x, y = np.concatenate([np.meshgrid(bases, exponents), RANDOM.normal(0, 5, (2, 999, 8))], 1).reshape(2, -1)
    for x_, y_ in [(abs(x), y), (-x, np.round(y))]:
        arguments = x_.astype(np.float32), y_.astype(np.float32)
        np.testing.assert_allclose(
            tw.compile(powers, target)(*arguments), tw.interpret(powers)(*arguments), 2**-23, 2**-126
        )


@kernel
def added_to_rows(x: i32[M, N], row: i32[M], out: Accumulate[i32[B, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[row[m], n] += x[m, n]


@pytest.mark.parametrize(("rows", "width"), [(3, 40), (3, 20_000), (900, 40)])
def test_scattered_rows_each_have_a_lock(target, rows, width):
    assert "tw_cpu_row_lock(" in tw.printed_kernels(added_to_rows, "cpu")[-1].source
    x = whole_numbers(4_000_000 // width, width, dtype="i")
    row = whole_numbers(len(x), dtype="i", low=0, high=3) * (rows // 3)
    out = tw.compile(added_to_rows, target, {"threads": 4})(x, row, np.zeros((rows, width), "i"))
    np.testing.assert_array_equal(out[:: rows // 3], [x[row == each].sum(0) for each in range(0, rows, rows // 3)])


@kernel
def one_in_a_thousand(x: f32[N], out: Accumulate[f32[N]]):
    for n in grid(tiles(N // 1000)):
        out[n * 1000] += x[n]


def test_large_outputs_are_cleared_on_all_threads():
    for length in 2**20 + 5, 3 * 2**20 - 1, 3 * 2**20 - 1:
        out = tw.compile(one_in_a_thousand, "cpu:generic")(np.ones(length, "f"))
        assert np.count_nonzero(out) == out.sum() == length // 1000
        out[:] = 7


@kernel
def margins(x: Bits[M, N], out: Out[Bits[M, N]], peaks: Out[Bits[M, N]], shift: tw.i64, taps: i32):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = maximum(padded(x, 7)[m - 1, n + shift], padded(x, 0)[m, n - shift])
    for m, n in grid(range(M), tiles(N)):
        peak = zeros(n, dtype=Bits)
        for tap in range(taps):
            peak = maximum(peak, padded(x, 3)[m + 1, n + tap + shift])
        peaks[m, n] = peak


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_padded_rows_are_read_in_place_up_to_their_ends(target, dtype, between_guard_pages):
    compiled = tw.compile(margins, target)
    for length, shift, at_end in itertools.product((1, 8, 21, 100), (*range(-18, 19), 99, 2**62), (False, True)):
        x = whole_numbers(3, length, dtype=dtype, low=1, high=250)

        def moved(rows, columns, fill, x=x, length=length):
            m, n = np.arange(3)[:, None] + rows, np.arange(length) + columns
            return np.where((m >= 0) & (m < 3) & (n >= 0) & (n < length), x[m % 3, n % length], fill)

        out, peaks = compiled(between_guard_pages(x, at_end), shift=shift, taps=3)
        assert (out == np.maximum(moved(-1, shift, 7), moved(0, -shift, 0))).all()
        assert (peaks == np.max([moved(1, shift + tap, 3) for tap in range(3)], 0)).all()


@kernel
def pooled(x: f32[M, N], out: Out[f32[M // 2, N // 2]]):
    for m, n in grid(tiles(M // 2), tiles(N // 2)):
        out[m, n] = x[2 * m, 2 * n] + 3 * x[2 * m + 1, 2 * n + 1]


@kernel
def less_the_greatest(x: f64[M, N], out: Out[f64[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :] - x[m, :].max(N)


@pytest.mark.parametrize("shape", [(2, 70_001), (4, 66_000), (33, 37), (67, 301), (130, 64)])
def test_column_major_inputs_that_are_gathered_or_read_twice(agree, shape):
    agree(pooled, np.asfortranarray(whole_numbers(*shape)))
    agree(less_the_greatest, np.asfortranarray(whole_numbers(*shape, dtype=np.float64)))
