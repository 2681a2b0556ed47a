"""Calls for every backend of the SIMT layer: one for each way to map work to threads, and sums with known values."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Exclusive, Out, bf16, dims, exp, f32, grid, i32, kernel, tiles, zeros
from tilewheel.testing import Case, check

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
PLAIN = runpy.run_path(str(BENCHMARKS / "plain_kernels.py"))
EDITS = runpy.run_path(str(BENCHMARKS / "edited_kernels.py"))["EDITS"]
M, N, K = dims("M N K")


@kernel
def segment_shares(starts: i32[M], x: f32[K], out: Out[f32[K]], total: Accumulate[f32[()]]):
    for row in grid(range(M - 1)):
        size = 0.0
        for k in tiles(starts[row], starts[row + 1]):
            size += abs(x[k]).sum(k)
        for k in tiles(starts[row], starts[row + 1]):
            out[k] = x[k] / size
        if size > 1:
            total[()] += size


@kernel
def weighted_counts(bins: i32[N], weights: f32[N], out: Accumulate[f32[K]]):
    for n in grid(tiles(N)):
        out[bins[n]] += weights[n]


@kernel
def byte_counts(image: tw.u8[M, N], totals: Accumulate[i32[16]]):
    for m, n in grid(tiles(M), tiles(N)):
        totals[image[m, n] // 16] += 1


@kernel
def counts_by_row(keys: i32[M, N], totals: Accumulate[i32[K]]):
    for m, n in grid(range(M), tiles(N)):
        totals[keys[m, n]] += 1


@kernel
def looked_up(table: bf16[K, N], keys: i32[M], out: Out[tw.i8[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = (table[keys[m], :] * 8).to(tw.i8)


@kernel
def row_counts(image: tw.u8[M, N], totals: Accumulate[i32[M, 256]]):
    for m, n in grid(range(M), tiles(N)):
        totals[m, image[m, n]] += 1


@kernel
def smoothed(x: f32[M, N], taps: f32[K], out: Out[f32[M, N]]):
    """It clamps one index and pads the other."""
    for m, n in grid(tiles(M), tiles(N)):
        total = tw.padded(x, 2)[m - 1, n] + tw.padded(x, 3)[m + 2, n + 1]
        for k in range(K):
            total += taps[k] * x[m, tw.minimum(tw.maximum(n + k - K // 2, 0), N - 1)]
        out[m, n] = total


@kernel
def tripled(x: f32[M, N], out: Out[f32[3 * M, N]]):
    for m, n in grid(range(3 * M), tiles(N)):
        above = tw.maximum(m - 1, 0) // 3
        out[m, n] = x[above, n] + 2 * x[tw.minimum(above + 1, M - 1), N - 1 - n]


@kernel
def butterflies(x: bf16[M, N], out: Out[bf16[M, N // 4 * 3]]):
    for m, n in grid(tiles(M), tiles(N // 4)):
        first, last = x[m, 4 * n], tw.padded(x, 1)[m, 4 * n + 5]
        out[m, 3 * n + 2], out[m, 3 * n], out[m, 3 * n + 1] = first - last, first + last, x[m, 2 * n + 1]


@kernel
def swapped_channels(image: tw.u8[M, N, 3], gains: f32[3], out: Out[bf16[M, N, 3]], grey: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        for c in range(3):
            out[m, n, 2 - c] = (image[m, n, c] - 0.5 * tw.padded(image, 7)[m, n + 1, c]) * gains[c]
        grey[m, n] = (image[m, n, :] * gains[:]).sum(3)


@kernel
def stretched(image: f32[M, N, 3], out: Out[f32[M, 3 * N, 3]]):
    for m, n in grid(tiles(M), tiles(3 * N)):
        place = tw.maximum(2 * n - 2, 0)
        left, share = image[m, place // 6, :], place % 6 / 6
        out[m, n, :] = left + (tw.padded(image, 0)[m, place // 6 + 1, :] - left) * share


@kernel
def batch_energies(x: bf16[M, K, N], out: Out[f32[K]]):
    for k in grid(tiles(K)):
        total = tw.zeros(k)
        for m in range(M):
            total += (x[m, k, :] * x[m, k, :]).sum(N)
        out[k] = total


@kernel
def sign_changes(x: tw.i16[M, N], out: Out[i32[M]], total: Out[i32[M]]):
    for m in grid(tiles(M)):
        count, ends = zeros(m, dtype=i32), zeros(m, dtype=i32)
        for n in tiles(N - 3):
            count, ends = count + (x[m, n] * x[m, n + 3] < 0).sum(n), ends + x[m, n].sum(n)
        out[m], total[m] = count, ends


@kernel
def cosine_transform(x: f32[M, 40], rate: f32, out: Out[f32[M, 12]]):
    for m, k in grid(tiles(M), tiles(12)):
        out[m, k] = (x[m, :] * tw.cos((tw.indices(40) + 0.5) * k * rate)).sum(40)


@kernel
def leaky(fade: f32[M, N], x: f32[M, N], out: Out[f32[M, N]], last: Out[f32[M]]):
    for m in grid(range(M)):
        state, grown = 0.25, 0.0
        for n in range(N):
            state, grown = (state * fade[m, n] - x[m, n]) / 4, 3 * grown
            out[m, n] = state
        last[m] = state + grown


@kernel
def gram(x: f32[M, N], out: Accumulate[f32[N, N]]):
    for i, j, m in grid(tiles(N), tiles(N), tiles(M)):
        out[i, j] += x[m, i] @ x[m, j]


@kernel
def spans(starts: i32[M], stops: i32[M], x: f32[K, N], total: Out[f32[M, N]], least: Out[f32[M]]):
    for m, n in grid(range(M), tiles(N)):
        sums, low = tw.full(0.5, n), 9.0
        for k in tiles(starts[m], stops[m]):
            sums, low = sums + x[k, n].sum(k), tw.minimum(low, x[k, 0].min(k))
        total[m, n] = sums
        if n.start == 0:
            least[m] = low


def hubs(*stops, overlap=False):
    """Rows of very different lengths."""
    starts = np.int32([0, *stops[:-1]]) * (not overlap)
    return lambda d: (starts, np.int32(stops), d.floats(max(stops), 8))


@kernel
def recentred(x: f32[M, K, N], out: Out[f32[M, N]]):
    """It carries a row, reduces along it, and takes it from a branch."""
    for m in grid(tiles(M)):
        row = zeros(m, N)
        for k in range(K):
            if k % 2:
                row = row * 0.5 - row.max(N)
            row += x[m, k, :]
        out[m, :] = row


@kernel
def scaled_softmax(x: f32[M, N], scale: f32, out: Out[f32[M, N]], again: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        row = x[m, :] * scale
        e = exp(row - row.max(N))
        out[m, :] = e / e.sum(N)
        peak = tw.full(f32.min, m)
        for n in tiles(N):
            peak = tw.maximum(peak, (x[m, n] * scale).max(n))
        for n in tiles(N):
            again[m, n] = exp(x[m, n] * scale - peak)


@kernel
def slopes(x: f32[N], slope: Out[bf16[N]], gate: Out[bf16[N]], rounded: Out[bf16[N]], wide: Out[f32[N]]):
    for n in grid(tiles(N)):
        slope[n], gate[n] = 1 - tw.tanh(x[n]) ** 2, 1 + tw.tanh(-x[n] * 1.125)
        rounded[n] = wide[n] = tw.tanh(x[n] / 4)


@kernel
def moments(x: f32[M, K, N], mean: Accumulate[f32[K]], square: Accumulate[f32[K]]):
    for m, k, n in grid(range(M), tiles(K), tiles(N)):
        mean[k] += x[m, k, n].sum(n) / M / N
        square[k] += 0.5 * (x[m, k, n] ** 2).sum(n)


@kernel
def plane_peaks(x: f32[M, K, N], peaks: Out[f32[K]], totals: Out[f32[K]]):
    for k in grid(range(K)):
        peak, total = -9.0, 1.0
        for m in range(M):
            for n in tiles(N):
                peak, total = tw.maximum(peak, x[m, k, n].max(n)), total + x[m, k, n].sum(n)
        peaks[k], totals[k] = peak, total


@kernel
def outer_products(a: bf16[M, K], b: bf16[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        total = tw.zeros(m, n)
        for k in range(K):
            total += a[m, k] * b[k, n]
        out[m, n] = total


@kernel
def pooled(scores: f32[M, N], values: f32[M, N, 8], out: Out[f32[M, 8]]):
    for m in grid(range(M)):
        weights = tw.exp(scores[m, :] - scores[m, :].max(N))
        out[m, :] = (weights * values[m, :, :]).sum(N) / weights.sum(N)


@kernel
def nearest(points: f32[M, N], centres: f32[K, N], label: Out[i32[M]], gap: Out[f32[M]], last: Out[i32[M]]):
    for m in grid(range(M)):
        best, place, mirrored = tw.inf, -1, -2
        for k in range(K):
            distance = abs(points[m, :] - centres[k, :]).sum(N)
            is_nearer = distance < best
            best, place = tw.minimum(best, distance), tw.where(is_nearer, k, place)
            mirrored = tw.where(is_nearer, K - k, mirrored)
        label[m], gap[m], last[m] = place, best, mirrored


@kernel
def farthest(points: f32[M, N], centres: f32[K, N], label: Out[i32[M]]):
    for m in grid(range(M)):
        best, place = 0.0, -1
        for k in range(K):
            distance = abs(points[m, :] - centres[k, :]).max(N)
            if distance > best:
                best, place = distance, k
        label[m] = place


def whole_points(d):
    """Sums of these are exact, so ties are too. A NaN stands among the centres."""
    points, centres = (d.integers(count, 17, low=0, high=3).astype("f") for count in (700, 150))
    centres[140, 5] = np.nan
    return points, centres


@kernel
def affinities(a: bf16[2, M, K], b: bf16[2, K, N], weights: f32[K], width: f32[M], out: Out[f32[2, M, N]]):
    for g, m, n in grid(range(2), tiles(M), tiles(N)):
        gap = (a[g, m, :] - b[g, :, n]) * width[m]
        out[g, m, n] = (gap * gap * weights[:]).sum(K) + (1 + gap).min(K)


@kernel
def column_energies(x: f32[M, N], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = (x[m, :] ** 2).sum(N)


@kernel
def peeled(x: f32[M, N], out: Out[f32[M, 3]]):
    for m in grid(range(M)):
        left = x[m, :]
        for j in range(3):
            out[m, j] = left.max(N)
            left = tw.where(left == left.max(N), -9, left)


@kernel
def planes(image: tw.u8[M, N, 3], out: Out[bf16[3, M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[:, m, n] = image[m, n, :] - tw.indices(3)


@kernel
def pooled_online(scores: f32[M, N], values: f32[M, N, 8], out: Out[f32[M, 8]]):
    for m in grid(range(M)):
        peak, total, sums = f32.min, 0.0, zeros(8)
        for n in tiles(N):
            higher = tw.maximum(peak, scores[m, n].max(n))
            weights, fade = exp(scores[m, n] - higher), exp(peak - higher)
            peak, total, sums = higher, total * fade + weights.sum(n), sums * fade + (weights * values[m, n, :]).sum(n)
        out[m, :] = sums / total


def masked_at_first(draw):
    scores = draw.floats(2, 9001)
    scores[0, :8000] = -np.inf
    return scores, draw.floats(2, 9001, 8)


@kernel
def row_totals(rows: f32[M, 4], keys: i32[M], out: Accumulate[f32[K, 4]]):
    for m in grid(range(M)):
        out[keys[m], :] += rows[m, :]


def sorted_rows(count):
    return lambda d: [
        np.ones((count, 4), "f"),
        np.arange(count, dtype="i") // 1000,
        np.zeros((count // 1000 + 1, 4), "f"),
    ]


def floats(*shapes, dtype=f32):
    return lambda d: [d.floats(*shape, dtype=dtype) for shape in shapes]


def segments(rows, mean):
    def make(d):
        starts = np.r_[0, d.integers(rows, low=0, high=2 * mean).cumsum()].astype(np.int32)
        return starts, d.floats(starts[-1])

    return make


def scattered(count, cells):
    return lambda d: (d.integers(count, low=0, high=cells - 1), d.floats(count), d.floats(cells))


def bytes_of(*shape):
    return lambda d: [d.integers(*shape, low=0, high=255, dtype=tw.u8)]


def turned(make):
    """With the last two dimensions of its first argument swapped."""
    return lambda d: [each.swapaxes(-1, -2) if place == 0 else each for place, each in enumerate(make(d))]


def nibble_counts(image):
    return np.bincount(image.ravel() // 16, minlength=16)


def case(name, label, make, reference=None):
    chosen = PLAIN.get(name, name)
    return Case(f"{chosen.__name__}-{label}", "", chosen, make, reference)


MAPPED = [
    case("collatz", "ragged", lambda d: [d.integers(301, low=1, high=999)]),
    *(case("scalar_axpy", f"{m}x{n}", floats((m, n), (m, n))) for m, n in ((70, 3), (9, 24), (3, 1001))),
    *(case("segment_max", str(mean), segments(67, mean)) for mean in (1, 12, 300, 1300)),
    *(case(segment_shares, str(mean), segments(rows, mean)) for rows, mean in ((301, 2), (67, 20), (5, 900))),
    *(case("positive_totals", str(n), floats((5, n))) for n in (3, 28, 203, 2052)),
    case("moving_average", "ragged", floats((70, 37))),
    *(case("laplacian", f"{h}x{w}", floats((h, w))) for h, w in ((40, 4), (19, 24), (9, 524), (9, 523))),
    case("laplacian", "transposed", lambda d: [d.floats(50, 70).T]),
    case("laplacian", "transposed and wide", lambda d: [d.floats(131, 77).T]),
    case(smoothed, "transposed", lambda d: [d.floats(67, 150).T, d.floats(3)]),
    case(column_energies, "transposed", lambda d: [d.floats(70_001, 67).T]),
    *(case(planes, str(n), bytes_of(5, n, 3)) for n in (77, 528)),
    case(planes, "transposed", lambda d: [bytes_of(5, 3, 528)(d)[0].transpose(0, 2, 1)]),
    case(column_energies, "transposed and tall", lambda d: [d.floats(1030, 1027).T]),
    *(case(column_energies, f"{m} transposed rows", lambda d, m=m: [d.floats(70_001, m).T]) for m in (3, 8, 13)),
    case(column_energies, "many parts", floats((1, 1_100_003))),
    *(case("unit_rows", f"transposed {n}", lambda d, n=n: [d.floats(n, 1030).T]) for n in (3, 16, 50, 201, 700)),
    case("unit_rows", "transposed and split", lambda d: [d.floats(66_003, 11).T]),
    *(case(peeled, f"transposed {n}", lambda d, n=n: [d.floats(n, 1030).T]) for n in (5, 24, 130)),
    case(planes, "offset", lambda d: [bytes_of(5 * 528 * 3 + 1)(d)[0][1:].reshape(5, 528, 3)]),
    *(case(pooled_online, str(n), floats((3, n), (3, n, 8))) for n in (5, 1001)),
    *(case("unit_rows", str(n), floats((3, n))) for n in (1593, 5007, 8193)),
    case("max_pool", "transposed and narrow", turned(floats((2, 37, 150)))),
    case("max_pool", "odd", floats((2, 11, 71))),
    *(case("middle_sum", str(m), floats((2, m, 40 + m % 2), dtype=bf16)) for m in (3, 60, 301)),
    *(case("unit_rows", str(n), floats((77, n))) for n in (3, 7, 16, 40, 128)),
    case("distances", "ragged", floats((37, 3), (45, 3))),
    case(
        "scatter_rows",
        "ragged",
        lambda d: (d.floats(45, 40, dtype=bf16), d.integers(45, low=0, high=6), d.floats(7, 40)),
    ),
    *(
        case(weighted_counts, str(n), scattered(n, 50), lambda i, w, out: out + np.bincount(i, w))
        for n in (999, 530_004)
    ),
    *(case(byte_counts, str(n), bytes_of(130, n), nibble_counts) for n in (4096, 4099)),
    case(
        counts_by_row,
        "narrow",
        lambda d: [d.integers(701, 190, low=0, high=15), d.integers(16, low=0, high=9)],
        lambda keys, totals: totals + np.bincount(keys.ravel()),
    ),
    *(
        case(looked_up, str(n), lambda d, n=n: [d.floats(9, n, dtype=bf16), d.integers(301, low=0, high=8)])
        for n in (4, 12, 28)
    ),
    *(case(butterflies, f"rows of {4 * n}", floats((70, 4 * n), dtype=bf16)) for n in (3, 12)),
    *(case(column_energies, f"transposed {n}", turned(floats((n, 65 * n + 1030)))) for n in (5, 48, 131)),
    case(column_energies, "transposed and square", turned(floats((130, 6151)))),
    case(row_counts, "long", bytes_of(3, 180_000), lambda x: np.apply_along_axis(np.bincount, 1, x, None, 256)),
    *(case(smoothed, f"{m}x{n}", floats((m, n), (k,))) for m, n, k in ((23, 600, 5), (9, 603, 45), (2, 3, 7))),
    case(tripled, "ragged", floats((5, 1100))),
    *(case(butterflies, str(n), floats((9, 4 * n), dtype=bf16)) for n in (264, 37)),
    *(case(swapped_channels, str(n), lambda d, n=n: [bytes_of(5, n, 3)(d)[0], d.floats(3)]) for n in (528, 77)),
    case(swapped_channels, "in planes", turned(lambda d: [bytes_of(5, 3, 528)(d)[0], d.floats(3)])),
    case(stretched, "dense", floats((5, 140, 3))),
    *(case(stretched, f"{n} in planes", turned(floats((5, 3, n)))) for n in (140, 37)),
    *(case(batch_energies, f"transposed {k}", turned(floats((3, 50, k), dtype=bf16))) for k in (520, 515)),
    case(batch_energies, "transposed and split", turned(floats((70, 1030, 24), dtype=bf16))),
    case(swapped_channels, "of four", lambda d: [bytes_of(5, 64, 4)(d)[0][..., :3], d.floats(3)]),
    *(case(sign_changes, str(n), lambda d, n=n: [d.integers(3, n, low=-9, high=9, dtype=tw.i16)]) for n in (8, 4104)),
    case(cosine_transform, "ragged", lambda d: [d.floats(37, 40), 0.0785]),
    *(case(leaky, f"{m}x{n}", floats((m, n), (m, n))) for m, n in ((70, 5), (3, 1028), (2, 3001))),
    case(weighted_counts, "sorted", lambda d: [np.arange(999, dtype="i") // 21, d.floats(999), d.floats(50)]),
    case(gram, "ragged", lambda d: [d.floats(150, 21), d.floats(21, 21)]),
    case(spans, "hubs", hubs(3, 3, 7000, 7040, 7041, 9000)),
    case(spans, "overlapping", hubs(9000, 2, 8000, 8999, 7000, overlap=True)),
    *(case(moments, str(m), floats((m, 5, n), (5,), (5,))) for m, n in ((0, 8), (3, 1001), (70, 24))),
    *(case(plane_peaks, str(m), floats((m, 3, n))) for m, n in ((2, 0), (3, 1001), (170, 24))),
    *(case(outer_products, str(k), floats((37, k), (k, 40), dtype=bf16)) for k in (0, 72)),
    *(case(each, "pairs", whole_points) for each in (nearest, farthest)),
    case(affinities, "pairs", lambda d: floats((2, 200, 37), (2, 37, 201), dtype=bf16)(d) + floats((37,), (200,))(d)),
    case(pooled, "masked", masked_at_first),
    case(row_totals, "sorted", sorted_rows(270_001), lambda _, keys, out: out + np.bincount(keys)[:, None]),
    *(case(recentred, str(n), floats((2, 4, n))) for n in (300, 16_400)),
    *(
        Case(f"{name}, {edit}", "", EDITS[name][edit], make, None)
        for name, make in (
            ("softmax", floats((2, 17_000), dtype=bf16)),
            ("histogram", lambda d: [d.integers(9000, dtype=tw.u8)]),
        )
        for edit in EDITS[name]
    ),
]
SMALL = ["laplacian-9x524", "max_pool-odd", "pooled_online-1001", "sign_changes-4104", "middle_sum-301"]
"""Those of them to run again with the kernels for small calls."""
ATTENTIONS = [
    Case(edit, "", each, floats(*[(1, 200, 128)] * 3, dtype=bf16), None) for edit, each in EDITS["attention"].items()
]


@kernel
def whole_sum(x: f32[M, N], out: Out[f32[()]]):
    out[()] = x[:, :].sum()


@kernel
def carried_tiles(x: f32[M, N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        total = zeros(n)
        for m in range(M):
            total += x[m, n]
        out[n] = total


@kernel
def nested_sums(x: f32[M, N], out: Out[f32[()]]):
    total = 0.0
    for m in tiles(M, size=2):
        for n in tiles(N, size=2):
            total += x[m, n].sum()
    out[()] = total


@kernel
def running_sums(x: f32[M, N], out: Out[f32[M, N]]):
    for n in grid(tiles(N)):
        out[:, n] = x[:, n].cumsum(M)


@kernel
def any_order(x: f32[M, N], out: Accumulate[f32[()]]):
    for m in grid(range(M)):
        for n in tiles(N, size=4):
            out[()] += x[m, n].sum()


@kernel
def grid_order(x: f32[M, N], out: Exclusive[f32[N]]):
    for m in grid(range(M)):
        if x[m, 0] > 0:
            out[:] += x[m, :]


SUMS = [whole_sum, carried_tiles, nested_sums, running_sums, any_order, grid_order]


def check_small(name, compile, monkeypatch):
    """Call it on a fresh run of this file, whose kernels have not been compiled."""
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    (found,) = (each for each in MAPPED if each.name == name)
    check(found, compile(found.kernel))


def check_grouped_rows(compile, rows, width):
    """Keys follow Zipf's law, so that some have many chunks and some none. Small calls need TILEWHEEL_SPLIT_ALWAYS."""
    random, run = np.random.default_rng(0), compile(PLAIN["scatter_rows"])
    x = random.integers(1, 9, (rows, width), "i1").astype(bf16.numpy)
    for count in (2, rows // 5):
        keys, out = (count ** random.random(rows)).astype("i") - 1, np.ones((count, width), "f")
        expected = out.copy()
        np.add.at(expected, keys, x.astype("f"))
        np.testing.assert_array_equal(run(x=x, rows=keys, out=out), expected)
    keys[rows // 2] = count
    with pytest.raises(IndexError):
        # A GPU reports it at the next call.
        for _ in range(2):
            run(x=x, rows=keys, out=out)
        run(x=x, rows=keys, out=out)


@kernel
def deposit(
    x: i32[M, N], y: tw.i64[M, N], mass: f32[M, N], totals: Accumulate[f32[K, K]], counts: Accumulate[i32[K, K]]
):
    for m, n in grid(range(M), tiles(N)):
        totals[y[m, n], x[m, n]] += mass[m, n]
        counts[y[m, n], x[m, n]] += 1


def check_popular_cells(compile, is_sorted):
    """Added one by one, these tenths are 2·10⁻³ off. With tables, the error depends on which keys win the slots."""
    random, adds, cells = np.random.default_rng(0), (1 << 22) + 1234, 50_001
    keys = random.permutation(cells)[(cells ** random.random(adds)).astype("i") - 1].astype("i")
    keys = np.sort(keys) if is_sorted else keys
    got = compile(weighted_counts)(keys, np.full(adds, 0.1, "f"), np.zeros(cells, "f"))
    expected = np.bincount(keys, minlength=cells) * float(np.float32(0.1))
    assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)


def check_popular_pairs(compile):
    """Two operands with two keys each, in rows that end inside a tile and inside a block's run."""
    random, shape, side = np.random.default_rng(0), (67, 63_001), 301
    x, y = ((side ** random.random(shape)).astype(dtype) - 1 for dtype in "iq")
    mass, flat = random.integers(1, 5, shape).astype("f"), (y * side + x).ravel()
    totals, counts = compile(deposit)(x, y, mass, np.ones((side, side + 3), "f")[:, :side], np.zeros((side, side), "i"))
    np.testing.assert_array_equal(totals.ravel(), 1 + np.bincount(flat, mass.ravel(), side * side))
    np.testing.assert_array_equal(counts.ravel(), np.bincount(flat, minlength=side * side))


def check_tenths(summing, last_of, rows):
    """`last_of` runs the kernel on `rows` × 4 tenths, and gives its result's last element."""
    terms = rows * (4 if summing in (whole_sum, nested_sums, any_order) else 1)
    assert abs(last_of(rows) / (terms * float(np.float32(0.1))) - 1) < 1e-5


def check_huge_rows(compile, length):
    x = np.stack([np.full(length, -1e30), np.linspace(-3, 3, length)]).astype(np.float32)
    out, again = compile(scaled_softmax)(x=x, scale=0.3)
    np.testing.assert_allclose(out[0], 1 / length, rtol=1e-5)
    assert (again[0] == 1).all() and again[1, -1] == 1


def check_slopes(compile):
    x = np.linspace(0.01, 4, 999).astype(np.float32)
    slope, gate, _, wide = (each.astype(np.float64) for each in compile(slopes)(x=x))
    np.testing.assert_allclose(slope, np.cosh(x.astype(np.float64)) ** -2, rtol=2**-7.8)
    np.testing.assert_allclose(gate, 1 + np.tanh(x.astype(np.float64) * -1.125), rtol=2**-7.8)
    np.testing.assert_allclose(wide, np.tanh(x.astype(np.float64) / 4), rtol=4 * 2**-23)
