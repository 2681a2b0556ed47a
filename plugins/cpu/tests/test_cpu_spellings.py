"""A job takes the same lanes however it is spelt: `range` or `tiles`, a short axis or its components."""

import itertools
import re

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, dims, f32, grid, i32, i64, kernel, minimum, tiles, where, zeros

K, M, N, R = dims("K M N R")
RANDOM = np.random.default_rng(0)


def whole_numbers(*shape, dtype="f", high=9):
    return RANDOM.integers(0, high, shape).astype(dtype)


def printed(function):
    """The last program is the kernel as it is written."""
    return tw.printed_kernels(function, "cpu")[-1].source


def segment_totals(over):
    @kernel
    def totals(starts: i32[M], x: f32[K], out: Out[f32[M - 1]], least: Out[f32[M - 1]]):
        for row in grid(range(M - 1)):
            total, low = 1.0, 99.0
            for k in over(starts[row], starts[row + 1]):
                total += x[k].sum(k) if over is tiles else x[k]
                low = minimum(low, x[k].min(k) if over is tiles else x[k])
            out[row], least[row] = total, low

    return totals


@pytest.mark.parametrize("over", [range, tiles])
def test_short_segments_take_steps_and_long_ones_vectors(agree, over):
    function = segment_totals(over)
    assert "< 16ll" in printed(function) and "FOLD(" in printed(function)
    starts = np.cumsum([0, 0, 1, 15, 16, 17, 0, 9000, 3], dtype="i")
    agree(function, starts, whole_numbers(starts[-1]) + 1)
    agree(function, starts[:2], whole_numbers(0))


def test_a_long_range_of_adds_is_accurate(target):
    x = np.full(3_000_000, 0.1, "f")
    total, _ = tw.compile(segment_totals(range), target)(np.array([0, len(x)], "i"), x)
    np.testing.assert_allclose(total, 1 + x.sum(dtype="d"), rtol=1e-5)


def filtered(over, stride):
    @kernel
    def filtered(x: f32[M, N], taps: f32[R], out: Out[f32[M, (N - R) // stride + 1]]):
        for m, n in grid(range(M), tiles((N - R) // stride + 1)):
            total = zeros(n)
            for r in over(R):
                term = taps[r] * x[m, stride * n + r]
                total += term.sum(r) if over is tiles else term
            out[m, n] = total

    return filtered


@pytest.mark.parametrize(("over", "stride"), [(tiles, 1), (range, 3)])
def test_a_window_slides_in_strips_unless_it_strides(agree, over, stride):
    function = filtered(over, stride)
    assert ("MULTIPLY(" in printed(function)) == (stride > 1)
    for length, taps in [(5, 5), (70, 1), (131, 19)]:
        agree(function, whole_numbers(3, length), whole_numbers(taps))


@kernel
def nearest_colours(pixels: f32[M, 3], palette: f32[K, 3], out: Out[f32[M, 3]]):
    for m in grid(tiles(M)):
        best, chosen = tw.full(1e9, m), zeros(m, 3)
        for k in range(K):
            gap = abs(pixels[m, :] - palette[k, :]).sum(3)
            if k != 2:
                best, chosen = minimum(best, gap), where(gap < best, palette[k, :], chosen)
        out[m, :] = chosen


def test_a_short_axis_needs_no_tiles(agree):
    assert not re.search(r"\bv3_", printed(nearest_colours))
    for pixels, colours in [(0, 3), (1, 0), (45, 7)]:
        agree(nearest_colours, whole_numbers(pixels, 3), whole_numbers(colours, 3))


@kernel
def enlarged(x: f32[2, M, N], times: i32, out: Out[f32[2, M, K]]):
    for c, m, k in grid(range(2), range(M), tiles(K)):
        out[c, m, k] = tw.padded(x, 7)[c, m, (k - 3) * 2 // times] + c


def test_cells_that_one_vector_holds_are_picked_from_it(target, between_guard_pages):
    compiled = tw.compile(enlarged, target)
    for length, times, step in itertools.product((1, 7, 8, 16, 41), (1, 2, 5, -3), (1, 2)):
        x = between_guard_pages(whole_numbers(2, 2, length * step, high=99)[..., ::step], True)
        got, expected = np.empty((2, 2, 2, 130), "f")
        compiled(x, times, got)
        tw.interpret(enlarged)(x, times, expected)
        np.testing.assert_array_equal(got, expected)


@kernel
def enlarged_pixels(x: f32[M, N, 3], times: i32, out: Out[f32[M, K, 3]]):
    for m, k, c in grid(range(M), tiles(K), range(3)):
        out[m, k, c] = tw.padded(x, 7)[m, (k - 3) * 2 // times, c] + c


def test_a_channel_that_two_vectors_hold_is_picked_from_them(target, between_guard_pages):
    compiled = tw.compile(enlarged_pixels, target)
    for length, times, pitch in itertools.product((1, 7, 16, 17, 41), (1, 2, 3, 5, -3), (1, 3, 4, 5)):
        shape = (2, 3, length) if pitch == 1 else (2, length, pitch)
        x = between_guard_pages(whole_numbers(*shape, high=99), True)
        x = x.swapaxes(1, 2) if pitch == 1 else x[..., -3:]
        got, expected = np.empty((2, 2, 130, 3), "f")
        compiled(x, times, got)
        tw.interpret(enlarged_pixels)(x, times, expected)
        np.testing.assert_array_equal(got, expected)


@kernel
def add_rows(x: f32[M, N], source: i64[K], place: i32[K], out: Accumulate[f32[R, N]], counts: Accumulate[i32[R]]):
    for k in grid(range(K)):
        out[place[k], :] += x[source[k], :]
        counts[place[k]] += 1


def test_threads_add_to_large_copies_and_fetch_rows_ahead(target, between_guard_pages):
    x, compiled = whole_numbers(50_000, 5), tw.compile(add_rows, target)
    for edges, rows in [(0, 3), (11, 3), (400_003, 9001), (30_000, 300_000)]:
        source, place = whole_numbers(edges, dtype="q", high=len(x)), whole_numbers(edges, dtype="i", high=rows)
        out, counts, expected = np.ones((rows, 5), "f"), np.zeros(rows, "i"), np.ones((rows, 5), "f")
        compiled(x, between_guard_pages(source, True), between_guard_pages(place, True), out, counts)
        np.add.at(expected, place, x[source])
        np.testing.assert_array_equal(out, expected)
        np.testing.assert_array_equal(counts, np.bincount(place, minlength=rows))


T = tw.one_of(tw.bf16, f32, tw.f64)


@kernel
def times_vector(a: T[M, N], x: T[N], out: Out[tw.f64[M]]):
    for m in grid(tiles(M)):
        out[m] = a[m, :] @ x[:]


@pytest.mark.parametrize("dtype", [tw.bf16, f32, tw.f64], ids=str)
def test_short_rows_times_a_vector(agree, dtype):
    for rows, columns in itertools.product((5, 37), (0, 1, 2, 3, 5, 7, 8, 15, 33, 64)):
        agree(times_vector, whole_numbers(rows, columns, dtype=dtype.numpy), whole_numbers(columns, dtype=dtype.numpy))


@kernel
def cosine_sums(x: f32[M, N], steps: f32[K], out: Out[f32[M, K]]):
    for m, k in grid(range(M), tiles(K)):
        out[m, k] = (abs(x[m, :]) * tw.floor(steps[k] * tw.indices(N) % 5)).sum(N)


def test_a_sum_between_computed_matrices_is_a_dot(agree):
    assert "MULTIPLY(" in printed(cosine_sums)
    for rows, length, count in [(0, 3, 2), (3, 0, 2), (1, 5, 1), (23, 70, 19)]:
        agree(cosine_sums, whole_numbers(rows, length) - 2, whole_numbers(count))


def lagged_products(over):
    @kernel
    def lagged(x: f32[M, N], y: f32[M, N], out: Out[f32[M, 40]]):
        for m, lag in grid(range(M), over(40)):
            total = 0.0
            for n in tiles(N):
                total += (x[m, n] * tw.padded(y, 2)[m, n + lag - 3]).sum(n)
            out[m, lag] = total

    return lagged


@pytest.mark.parametrize("over", [range, tiles])
def test_many_lags_take_the_lanes(agree, over):
    function = lagged_products(over)
    assert "STRIP_VECTOR(lag" in printed(function)
    for length in (0, 5, 300):
        agree(function, whole_numbers(3, length), whole_numbers(3, length))


Narrow = tw.one_of(tw.i8, tw.bf16)


@kernel
def clipped_peaks(x: Narrow[M, N], label: i64[M], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        peak = minimum(tw.maximum(x[m, n], tw.padded(x, 0)[m, n + 1]), tw.padded(x, 0)[m, n - 1])
        out[m, n] = where(n == label[m], x[m, n], peak) + where(label[m] != n, 100, 0)


@pytest.mark.parametrize("dtype", [tw.i8, tw.bf16], ids=str)
def test_extremes_stay_wide_and_labels_are_compared_narrow(agree, dtype):
    source = tw.printed_kernels(clipped_peaks, "cpu", Narrow=dtype)[-1].source
    assert not re.search(r"narrow_i8|to_bf16|TW_WIDE_LANES", source)
    labels = np.array([0, 20, -1, 2**32 + 3, -(2**32), 2**63 - 1])
    agree(clipped_peaks, (whole_numbers(6, 21, high=250) - 125).astype(dtype.numpy), labels)
