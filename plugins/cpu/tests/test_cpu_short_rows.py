"""Short rows on the CPU: Dims that a launch swaps and merges, and short axes that leave the vectors."""

import itertools
import re

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Dim, InOut, Out, dims, f32, grid, i32, kernel, tiles, zeros

B, M, N = dims("B M N")
Short = Dim("Short", one_of=(1, 3, 16))


@kernel
def tiled(x: f32[B, M, N], y: f32[B, M, N], out: Out[f32[B, M, N]]):
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        out[b, m, n] = 2 * x[b, m, n] + y[b, m, n]


@kernel
def by_rows(x: f32[B, M, N], y: f32[B, M, N], out: InOut[f32[B, M, N]]):
    for b, m in grid(tiles(B), range(M)):
        out[b, m, :] += x[b, m, :] * y[b, m, :]


@kernel
def summed_over_the_batch(x: f32[B, M, N], y: f32[B, M, N], out: Out[f32[B, M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[:, m, n] = x[:, m, n] - y[:, m, n].sum(B)


@kernel
def uses_the_place(x: f32[B, M, N], y: f32[B, M, N], out: Out[f32[B, M, N]]):
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        out[b, m, n] = x[b, m, n] + n * M + y[b, m, n]


@kernel
def shifted(x: f32[B, M, N], y: f32[B, M, N], out: Out[f32[B, M, N]]):
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        out[b, m, n] = tw.padded(x, 5)[b, m + 1, n] + y[b, m, 0]


@kernel
def scanned(x: f32[B, M, N], y: f32[B, M, N], out: Accumulate[f32[B, M, N]]):
    for b, m in grid(range(B), tiles(M)):
        out[b, m, :] += (x[b, m, :] + y[b, m, :]).cumsum(N)


def coalescings(function, **variant):
    # The last program is the kernel as it is written. Those before it are for calls with few instances.
    return tw.printed_kernels(function, "cpu", **variant)[-1].source.count("tw_cpu_coalesce(")


def laid_out(values, layout):
    if layout == "sliced":
        return np.pad(values, [(0, 0), (0, 0), (0, 1)])[..., :-1]
    if layout == "reversed":
        return values[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]
    return values.transpose(layout).copy().transpose(np.argsort(layout))


LAYOUTS = [*itertools.permutations(range(3)), "sliced", "reversed"]


@pytest.mark.parametrize(
    ("function", "pairs"),
    [(tiled, 2), (by_rows, 2), (summed_over_the_batch, 1), (uses_the_place, 0), (shifted, 0), (scanned, 1)],
)
def test_swapped_and_merged_dims_keep_the_values(target, function, pairs, between_guard_pages):
    assert coalescings(function) == pairs
    compiled, random = tw.compile(function, target), np.random.default_rng(0)
    for shape in [(2, 3, 5), (3, 40, 1), (1, 1, 7), (17, 1, 1), (2, 0, 3), (2, 1500, 3), (2, 4099, 2), (18, 19, 20)]:
        arrays = random.integers(1, 9, (3, *shape)).astype("f")
        expected = arrays[2].copy()
        tw.interpret(function)(*arrays[:2], expected)
        for first, second in [*zip(LAYOUTS, LAYOUTS, strict=True), *itertools.pairwise(LAYOUTS)]:
            x, y, out = (
                between_guard_pages(laid_out(values, layout), at_end=True)
                for values, layout in zip(arrays, (first, second, first), strict=True)
            )
            compiled(x, y, out)
            np.testing.assert_array_equal(out, expected)


@kernel
def moved(place: InOut[f32[M, Short]], speed: f32[M, Short]):
    for m in grid(tiles(M)):
        place[m, :] += 2 * speed[m, :]


@kernel
def moved_by_a_third(place: InOut[f32[M, 3]], speed: i32[M, 3]):
    for m in grid(tiles(M)):
        place[m, :] += speed[m, :] // 3


def test_rows_of_a_fixed_width_merge(target):
    assert coalescings(moved, Short=3) == 1
    for count, width, order in itertools.product((0, 1, 7, 6000), (1, 3, 16), "CF"):
        speed = np.arange(count * width, dtype="f").reshape(count, width).copy(order)
        place = np.ones_like(speed)
        tw.compile(moved, target)(place, speed)
        tw.compile(moved, target)(place, np.broadcast_to(np.float32(4), speed.shape))
        np.testing.assert_array_equal(place, 9 + 2 * speed)
    speed, place = np.arange(300, dtype="i").reshape(100, 3), np.ones((100, 3), "f")
    tw.compile(moved_by_a_third, target)(place, speed)
    np.testing.assert_array_equal(place, 1 + speed // 3)


@kernel
def pulls(points: f32[M, Short], others: f32[N, Short], out: Out[f32[M, Short]]):
    for m in grid(tiles(M)):
        total = zeros(m, Short)
        for n in tiles(N):
            gap = others[n, :] - points[m, :]
            total += (gap * abs(gap).sum(Short)).sum(n)
        out[m, :] = total


@pytest.mark.parametrize("width", [3, 16])
def test_pairs_of_points(target, width, between_guard_pages):
    compiled, random = tw.compile(pulls, target), np.random.default_rng(0)
    for m, n, order in itertools.product((1, 19, 300), (0, 1, 270), "CF"):
        points, others = (random.integers(1, 9, (count, width)).astype("f", order) for count in (m, n))
        gaps = others - points[:, None]
        got = compiled(between_guard_pages(points, True), between_guard_pages(others, True))
        np.testing.assert_array_equal(got, (gaps * abs(gaps).sum(2, keepdims=True)).sum(1))


Bits = tw.one_of(tw.u8, tw.u16, tw.f32, tw.f64)


@tw.kernel
def above_the_least(x: Bits[M, N], out: tw.Out[Bits[M, N]], peaks: tw.Out[tw.i32[M]]):
    for m in tw.grid(tw.tiles(M)):
        out[m, :], peaks[m] = x[m, :] - x[m, :].min(N), x[m, :].argmax(N)


@tw.kernel
def running_and_total(x: tw.f32[M, N], weight: tw.f32[N], out: tw.InOut[tw.f32[M, N]], total: tw.Out[tw.f32[M]]):
    for m in tw.grid(range(M)):
        out[m, :] += (x[m, :] * weight[:]).cumsum(N)
        part = 0.0
        for n in tw.tiles(1, N):
            part += (x[m, n] - x[m, n - 1] * 2).sum(n)
        total[m] = part


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_rows_that_take_a_lane_each_touch_only_their_own_cells(target, dtype, between_guard_pages):
    compiled, random = tw.compile(above_the_least, target), np.random.default_rng(0)
    for rows, length, gap in itertools.product((16, 67, 261), range(1, 34), (0, 3)):
        x = between_guard_pages(random.integers(1, 250, (rows, length)).astype(dtype), True)
        got = between_guard_pages(np.full((rows, x.shape[1] + gap), 251, dtype), True)
        _, peaks = compiled(x, got[:, gap:])
        assert (got[:, gap:] == x - x.min(1, keepdims=True)).all() and (got[:, :gap] == 251).all()
        assert (peaks == x.argmax(1)).all()


@tw.kernel
def looked_up(table: f32[B, N], ids: i32[M], out: Out[f32[M, N]], totals: Out[f32[M]]):
    for m in grid(tiles(M)):
        row = tw.padded(table, 2)[ids[m], :]
        out[m, :], totals[m] = row.cumsum(N), row.sum(N)


def test_the_version_for_short_dense_rows_agrees_with_the_other(target, between_guard_pages):
    compiled, ids = tw.compile(looked_up, target), np.arange(70, dtype="i") % 9 - 1
    assert "const i64 table_stride1 = 1;" in tw.printed_kernels(looked_up, "cpu")[-1].source
    for length, step in itertools.product(range(1, 70, 3), (1, 2)):
        table = between_guard_pages(np.arange(7 * length * step, dtype="f").reshape(7, -1), True)[:, ::step]
        rows = np.where(((ids >= 0) & (ids < 7))[:, None], table[ids.clip(0, 6)], 2)
        out, totals = compiled(table, ids)
        assert (out == rows.cumsum(1)).all() and (totals == rows.sum(1)).all()


@pytest.mark.parametrize("order", "CF")
def test_scans_and_carries_along_rows_that_take_a_lane_each(agree, order):
    for length in (0, 1, 2, 7, 9, 24, 25):
        x, out = (np.random.default_rng(0).integers(1, 9, (150, length)).astype("f", order=order) for _ in range(2))
        agree(running_and_total, x, x[0].copy(), out)


K = Dim("K")


@kernel
def sandwiches(a: f32[B, M, K], c: f32[B, K, N], out: Out[f32[B, M, N]], traces: Out[f32[B]]):
    for b in grid(range(B)):
        product = a[b, :, :] @ c[b, :, :]
        out[b, :, :], traces[b] = product, (product * product).sum(N).sum(M)


@kernel
def to_pixels(x: tw.u8[B, M, N], out: Out[tw.u8[M, N, B]], sums: Out[i32[M, N]]):
    for m, n, b in grid(tiles(M), tiles(N), tiles(B)):
        out[m, n, b] = x[b, m, n] ^ 1
    for m, n in grid(tiles(M), tiles(N)):
        sums[m, n] = tw.padded(out, 9)[m, n + 1, :].sum(B)


def test_small_products_that_take_a_lane_each(agree):
    random = np.random.default_rng(0)
    for count, (m, k, n) in itertools.product((40, 141), [(3, 3, 3), (1, 8, 2), (8, 5, 7), (2, 0, 2), (9, 2, 2)]):
        agree(sandwiches, *(random.integers(0, 5, (count, *shape)).astype("f") for shape in ((m, k), (k, n))))


def test_the_channels_of_pixels(agree):
    for channels in (1, 3, 4, 11):
        agree(to_pixels, np.random.default_rng(0).integers(0, 256, (channels, 3, 150)).astype("u1"))


@pytest.mark.parametrize("function", [above_the_least, running_and_total, sandwiches, to_pixels])
def test_those_kernels_have_a_plan_for_short_rows(function):
    for variant in function.signature.variants({}):
        assert "launch_short_rows" in tw.printed_kernels(function, "cpu", **variant)[-1].source


@kernel
def gaps(x: f32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = tw.padded(x, 0)[m, n + 1] - x[m, n]


@kernel
def bends(x: f32[M, N], out: Out[f32[M, N - 2]]):
    for m, n in grid(tiles(M), tiles(N - 2)):
        out[m, n] = x[m, n] - 2 * x[m, n + 1] + x[m, n + 2]


@kernel
def greatest(x: f32[M, N], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = x[m, :].max(N)


@kernel
def below_the_greatest(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :].max(N) - x[m, :]


def test_rows_take_a_lane_each_up_to_a_length_that_falls_with_the_transpositions():
    sources = [tw.printed_kernels(each, "cpu")[-1].source for each in (greatest, below_the_greatest, bends, gaps)]
    assert [re.findall(r"are_short_rows\(.*, (\d+)\)\)", each) for each in sources] == [["24"], ["15"], ["5"], []]


@pytest.mark.parametrize("function", [gaps, bends])
def test_a_stencil_reads_a_column_major_input_where_it_lies(agree, function):
    assert "runs_along(" in tw.printed_kernels(function, "cpu")[-1].source
    for shape in [(64, 2), (67, 3), (300, 131), (131, 300), (31, 40)]:
        x = np.random.default_rng(0).integers(1, 99, shape).astype("f")
        agree(function, np.asfortranarray(x))
        agree(function, np.asfortranarray(np.tile(x, (2, 2)))[: shape[0], ::-2])


@kernel
def shifted_pixels(x: f32[B, M, N], reach: i32, out: Out[f32[B, M - 1, N]]):
    for b, m in grid(tiles(B), range(1, M)):
        total = x[b, m - 1, :] + b
        for step in range(3):
            total += (step + 2) * tw.padded(x, 5)[b - 1, m + step * reach, :]
        out[b, m - 1, :] = total


@kernel
def tiled_channels(x: f32[B, M, N], reach: i32, out: Out[f32[B, M - 1, N]]):
    for b, m, n in grid(range(B), tiles(M - 1), tiles(N)):
        out[b, m, n] = x[b, m + 1, n] - 2 * tw.padded(x, 7)[b, m - reach, n]


@kernel
def counted_channels(x: f32[B, M, N], reach: i32, out: Out[f32[B, M - 1, N]]):
    for b, m, n in grid(range(B), tiles(M - 1), tiles(N)):
        out[b, m, n] = x[b, m + 1, n] + n * reach


@kernel
def shifted_channels(x: f32[B, M, N], reach: i32, out: Out[f32[B, M - 1, N]]):
    for b, m, n in grid(range(B), tiles(M - 1), tiles(N)):
        out[b, m, n] = x[b, m + 1, n] + tw.padded(x, 7)[b, m, n + reach]


@pytest.mark.parametrize(
    ("function", "is_merged"),
    [
        (shifted_pixels, True),
        (tiled_channels, True),
        pytest.param(counted_channels, False, marks=pytest.mark.full),
        pytest.param(shifted_channels, False, marks=pytest.mark.full),
    ],
)
def test_a_stencil_over_channels_runs_along_whole_rows(agree, function, is_merged):
    assert ("are_joined(" in tw.printed_kernels(function, "cpu")[-1].source) == is_merged
    for shape, reach in itertools.product([(2, 1, 3), (2, 9, 0), (3, 30, 1), (2, 41, 3), (2, 5, 300)], (1, -2, 2**29)):
        x = np.random.default_rng(0).integers(1, 9, shape).astype("f")
        for layout in ((0, 1, 2), (1, 2, 0), "sliced", "reversed"):
            agree(function, laid_out(x, layout), reach)


@kernel
def row_spreads(x: f32[B, M, N], out: Out[f32[B, M]]):
    for b, m in grid(range(B), range(M)):
        low, high = tw.inf, -tw.inf
        for n in tiles(N):
            low, high = tw.minimum(low, x[b, m, n].min(n)), tw.maximum(high, x[b, m, n].max(n))
        out[b, m] = high - low


@kernel
def row_totals_of_a_batch(x: f32[B, M, N], out: Accumulate[f32[M]]):
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        out[m] += x[b, m, n].sum(n)


@pytest.mark.parametrize("function", [row_spreads, row_totals_of_a_batch])
def test_a_loop_reduces_a_column_major_input_where_it_lies(agree, function):
    assert "if (runs_along(" in tw.printed_kernels(function, "cpu")[-1].source
    for batch, rows, length in [(2, 67, 0), (0, 64, 9), (3, 67, 5), (2, 301, 700), (1, 70, 9001)]:
        agree(function, np.random.default_rng(0).integers(9, size=(batch, length, rows)).astype("f").swapaxes(1, 2))
