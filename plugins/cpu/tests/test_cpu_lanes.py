"""What takes the lanes of a vector: instances that diverge, strips of a loop, gathers, and the cheapest axis."""

import itertools

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import (
    Accumulate,
    InOut,
    Out,
    dims,
    f32,
    f64,
    grid,
    i32,
    i64,
    kernel,
    maximum,
    minimum,
    padded,
    tiles,
    u8,
    where,
    zeros,
)  # fmt: skip

M, N, K, R = dims("M N K R")
T = tw.one_of(u8, tw.bf16, f32, f64)
RANDOM = np.random.default_rng(0)


def whole_numbers(*shape, dtype="f", low=0, high=9):
    return RANDOM.integers(low, high, shape).astype(dtype)


def printed(function, **variant):
    return "".join(each.source for each in tw.printed_kernels(function, "cpu", **variant))


@kernel
def collatz(start: i32[N], steps: Out[i32[N]], peaks: Out[i32[N]], long_ones: Accumulate[i32[3]]):
    for n in grid(range(N)):
        x, count, peak = start[n], 0, 0
        while x > 1:
            if x % 2 == 0:
                x = x // 2
            else:
                x = 3 * x + 1
                peak = max(peak, x)
            count += 1
        if count > 20:
            peaks[n] = peak
            long_ones[1] += 1
        if count % 3:
            steps[n] = count
        else:
            steps[n] = -count


@kernel
def ragged(length: i32[N], weights: f64[K], trail: InOut[f64[N, K]], out: Out[f64[N]]):
    for n in grid(range(N)):
        total = f64(1)
        if length[n] != 3:
            for k in range(length[n]):
                left = k
                while left > 2 and total < 1000:
                    total, left = total * 2 + 1 - total * total * total * 0, left - 2
                total += weights[k]
                trail[n, k] = total
            for k in range(length[n] - 1, 0, -1):
                total -= weights[k] * (k + total * 0)
        out[n] = total


@kernel
def sparse_rows(starts: i32[M], columns: i32[K], x: f32[N], out: Out[f32[M - 1]]):
    for row in grid(range(M - 1)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += x[columns[k]]
        out[row] = total


def test_instances_take_lanes_where_that_pays():
    assert "is_any_active" in printed(collatz) and "is_any_active" in printed(ragged)
    assert "is_any_active" not in printed(sparse_rows)


@pytest.mark.parametrize("count", [0, 1, 77])
def test_instances_that_diverge(agree, count):
    agree(collatz, whole_numbers(count, dtype="i", high=99))
    agree(ragged, whole_numbers(count, dtype="i", low=-1, high=8), whole_numbers(7, dtype="d"), np.ones((count, 7)))


@kernel
def there_and_back(x: f64[M, N], y: InOut[f64[M, N]], last: Out[f64[M]]):
    for m in grid(tiles(M)):
        now, before, flips = zeros(m, dtype=f64), zeros(m, dtype=f64), 0
        for n in range(N):
            now, before = maximum(before, now - 3) + x[m, n], now
            if n % 3 == 0:
                now, flips = -now, flips + 1
            y[m, n] = now
        for n in range(N - 2, -1, -1):
            now = minimum(y[m, n + 1], y[m, n]) + minimum(now, flips)
            y[m, n] = now
        last[m] = now + before


@kernel
def filtered(x: T[M, N], taps: f32[R], out: Out[f32[M, N]], wrapped: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        total, around = zeros(m, n), zeros(m, n)
        for r in range(R):
            total += taps[r] * x[m, minimum(maximum(n + r - 2, 0), N - 1)] + padded(x, 5)[m, n - r]
            around += x[m, (n + r) % N]
        out[m, n], wrapped[m, n] = total, around


@kernel
def searched(x: f32[N], edges: f32[K], out: Out[i32[N]]):
    for n in grid(tiles(N)):
        low, size = zeros(n, dtype=i32), K
        while size > 1:
            low, size = where(edges[low + size // 2] <= x[n], low + size // 2, low), size - size // 2
        out[n] = low


def test_recurrences_keep_their_carries_in_registers():
    assert printed(there_and_back).count("read_strip(") == 3 and "TW_WIDE_LANES" in printed(there_and_back)
    assert "STRIP_VECTOR" in printed(searched) and "TW_WIDE_LANES" not in printed(searched)
    assert "are_neighbours(" in printed(filtered, T=f32)


@pytest.mark.parametrize("order", "CF")
def test_loops_in_strips(agree, order):
    for m, n in (1, 1), (3, 0), (70, 5), (9, 131), (16, 70):
        x = np.array(whole_numbers(m, n, dtype="d"), order=order)
        agree(there_and_back, x, np.ones_like(x))
    agree(searched, whole_numbers(131, high=99), np.sort(whole_numbers(13, high=99)))


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_clamped_and_wrapped_indices(agree, dtype):
    for (m, n), order, taps in itertools.product([(1, 1), (2, 200)], "CF", (0, 5)):
        agree(filtered, np.array(whole_numbers(m, n, dtype=dtype), order=order), whole_numbers(taps))


Index = tw.one_of(i32, i64)


@kernel
def moved(x: T[M, N], row: Index[K], column: Index[K], placed: InOut[T[K, N]], picked: Out[T[K]]):
    for k in grid(tiles(K)):
        picked[k] = padded(x, 7)[row[k], column[k]]
        padded(placed, 0)[k, column[k]] = padded(x, 0)[row[k], k - 2]


@pytest.mark.parametrize(("dtype", "index"), [(np.uint8, "i8"), (tw.bf16.numpy, "i4"), ("f", "i8"), ("d", "i4")])
def test_gathers_and_scatters(agree, dtype, index):
    for m, n, k in (0, 4, 5), (4, 0, 5), (5, 6, 3), (5, 60, 99):
        row, column = whole_numbers(2, k, dtype=index, low=-1, high=7)
        row[0], column[1] = np.iinfo(index).min, 2**32 + 1 if index == "i8" else 2**31 - 1
        agree(moved, whole_numbers(m, n, dtype=dtype)[::-1], row, column, np.ones((k, n), dtype))


@kernel
def nearest(points: f32[M, N], centres: f32[K, N], label: Out[i32[M]]):
    for m in grid(tiles(M)):
        label[m] = abs(points[m, :] - centres[:, :]).sum(N).argmin(K)


@kernel
def shrunk(image: u8[M, N, 3], out: Out[u8[M, N, 3]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n, :] = image[m, (n * 0.75).to(i32), :] * 0.5 + 300 * (n == 1) - 2


def test_the_vector_axis_is_the_cheapest(agree):
    assert "TRANSPOSE(" in printed(nearest) and "STRIP_VECTOR(m_at" in printed(nearest)
    assert "FOR_VECTORS(n_at" in printed(shrunk)
    for m, n, k in (1, 1, 1), (150, 0, 2), (150, 19, 7), (3, 300, 2):
        agree(nearest, whole_numbers(m, n), whole_numbers(k, n))
        agree(shrunk, whole_numbers(m, n, 3, dtype="B", high=256))


@kernel
def windowed(x: T[M, N], y: InOut[T[M, N]], window: i32):
    for m in grid(tiles(M)):
        total = zeros(m)
        for n in range(-2, N + 2):
            total = maximum(total - padded(x, 1)[m, n - window], 0) + padded(x, 2)[m, n]
            if n % 7 < 5:
                padded(y, 0)[m, n] = total % 64


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_blocks_of_columns_keep_the_cells_that_are_skipped(agree, dtype):
    for m, n, window in (2, 9, 1), (32, 96, 40), (19, 70, -3):
        agree(windowed, whole_numbers(m, n, dtype=dtype), np.full((m, n), 99, dtype), window)


@kernel
def divided(x: i32[N], y: i32[N], quotient: Out[i32[N]], rest: Out[i32[N]]):
    for n in grid(tiles(N)):
        quotient[n], rest[n] = x[n] // y[n], x[n] % y[n]


def test_integer_division_in_vectors(agree):
    edges = [0, 1, -1, 2, -2, 3, 7, 2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31, 2**30, 46341]
    agree(divided, *np.int32(np.meshgrid(edges, edges)).reshape(2, -1))
    agree(divided, whole_numbers(99, dtype="i"), whole_numbers(99, dtype="i", low=8, high=12))


@kernel
def fifths(x: u8[M, N], row: i32[K], out: Out[u8[K]]):
    for k in grid(tiles(K)):
        out[k] = padded(x, 7)[row[k], 5]


def test_a_gather_from_over_2_to_the_31_elements(target):
    x = np.zeros((3, 2**30), np.uint8)
    x[:, 5] = 1, 2, 3
    np.testing.assert_array_equal(tw.compile(fifths, target)(x, np.int32([2, 0, 1, 3] * 5)), [3, 1, 2, 7] * 5)


@kernel
def spelt_as_sums(a: f32[M, K], x: f32[K], b: f32[K, N], y: Out[f32[M]], c: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        y[m] = (a[m, :] * x[:]).sum(K)
        total = zeros(m, N)
        for k in tiles(K):
            total += (a[m, k] * b[k, :]).sum(k)
        c[m, :] = total


def test_sums_of_products_are_dots(agree):
    assert tw.printed_kernels(spelt_as_sums, "cpu")[-1].source.count("tw_cpu_dot ") == 2
    for m, n, k in (1, 1, 0), (19, 21, 500):
        agree(spelt_as_sums, whole_numbers(m, k), whole_numbers(k), whole_numbers(k, n))


@kernel
def squared_distances(points: f32[M, K], centres: f32[N, K], squares: Out[f32[N, M]]):
    for m in grid(tiles(M)):
        gap = points[m, :] - centres[:, :]
        squares[:, m] = (gap * gap).sum(K)


@kernel
def distances_in_steps(a: f32[M, K], b: f32[N, K], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        total = zeros(m, n)
        for k in tiles(K, size=7):
            total += abs(a[m, k] - b[n, k]).sum(k)
        out[m, n] = total


@pytest.mark.parametrize("function", [squared_distances, distances_in_steps])
def test_two_rows_of_a_pairing_share_each_load(agree, function):
    assert "UNROLLED(v, 2)" in tw.printed_kernels(function, "cpu")[-1].source
    random = np.random.default_rng(0)
    for m, n, k in [(1, 1, 1), (70, 33, 5), (33, 70, 300), (37, 37, 0), (3, 0, 4)]:
        agree(function, *(random.integers(0, 9, (rows, k)).astype("f") for rows in (m, n)))
