"""Gathers, views and the write modes."""

import numpy as np

from tilewheel import (
    Accumulate,
    Dim,
    Exclusive,
    InOut,
    Out,
    bf16,
    dims,
    f32,
    grid,
    i32,
    i64,
    inf,
    kernel,
    one_of,
    padded,
    paged,
    sink,
    source,
    tiles,
    u8,
)
from tilewheel.checking.case import cases

B, M, N, V, Pages, Slots = dims("B M N V Pages Slots")
Page = Dim("Page", one_of=(4,))
Id = one_of(i32, i64, u8)
T = one_of(f32, bf16, i32)


@kernel
def embedding(table: f32[V, N], ids: Id[M], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = table[ids[m], :]


@kernel
def take_columns(x: f32[M, V], ids: i32[N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, ids[n]]


@kernel
def scatter_rows(x: f32[M, N], ids: i32[M], out: Out[f32[V, N]]):
    for m in grid(tiles(M)):
        out[ids[m], :] = x[m, :]


def scatter_rows_reference(x, ids, out):
    inside = (ids >= 0) & (ids < len(out))
    out[ids[inside]] = x[inside]
    return out


@kernel
def scatter_add(x: T[M, N], ids: i32[M], out: Accumulate[T[V, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[ids[m], n] += x[m, n]


def scatter_add_reference(x, ids, out):
    np.add.at(out, ids, x)
    return out


def small_whole_numbers(dtype):
    """Sums of these are exact in any order."""
    return lambda d: (
        d.integers(90, 37, low=0, high=3).astype(dtype.numpy),
        d.integers(90, low=0, high=6),
        np.ones((7, 37), dtype.numpy),
    )


@kernel
def count_values(x: i32[N], counts: Accumulate[i32[10]]):
    for n in grid(tiles(N)):
        counts[x[n]] += 1


@kernel
def ordered_sums(x: f32[M, N], columns: Exclusive[f32[N]], total: Exclusive[f32[()]]):
    for m, n in grid(tiles(M), tiles(N)):
        columns[n] += x[m, n].sum(m)
        total[()] += x[m, n].sum(m, n)


@kernel
def fixed_order(x: f32[M, N], out: Exclusive[f32[N]]):
    for i, n in grid(range(M), tiles(N)):
        out[n] += x[i, n]


@kernel
def stencil(x: f32[M, N], out: Out[f32[M, N]]):
    image = padded(x, 1.5)
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = image[m - 1, n] + image[m + 1, n] + image[m, n - 1] + image[m, n + 2] - x[m, n]


def stencil_reference(x):
    image = np.pad(x, ((1, 1), (1, 2)), constant_values=1.5)
    return image[:-2, 1:-2] + image[2:, 1:-2] + image[1:-1, :-3] + image[1:-1, 3:] - x


@kernel
def resample(x: f32[V], out: Out[f32[4, N]], stride: i32, offset: i32):
    line = padded(x, -inf)
    for n in grid(tiles(N)):
        out[0, n] = line[n * stride + offset]
        out[1, n] = line[(2 * n + offset) // 3]
        out[2, n] = x[(n + offset) % 5]
        out[3, n] = line[V - 1 - n]


def resample_reference(x, out, stride, offset):
    n = np.arange(out.shape[1])
    places = np.stack([n * stride + offset, (2 * n + offset) // 3, (n + offset) % 5, len(x) - 1 - n])
    return np.where((places >= 0) & (places < len(x)), x.take(places, mode="clip"), -inf)


@kernel
def diagonal(x: f32[N, N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n, n]


@kernel
def shift_into(x: f32[N], out: Out[f32[N]], by: i32):
    for n in grid(tiles(N)):
        padded(out, 0)[n + by] = x[n]


@kernel
def swap_rows(x: InOut[f32[2, N]]):
    for n in grid(tiles(N)):
        first = x[0, n]
        x[0, n] = x[1, n]
        x[1, n] = first + x[0, n]


@kernel
def flips(x: bf16[M, N], out: Out[f32[M, N]], back: Out[bf16[M, N]]):
    wide = padded(x, 7)
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = wide[m, N + 7 - n] - wide[m, N - 3 - n].to(f32)
        back[m, N - 1 - n] = x[m, n]


@kernel
def reverse_in_place(x: InOut[f32[M, N]]):
    for m in grid(range(M)):
        for n in tiles(N // 2):
            left, right = x[m, n], x[m, N - 1 - n]
            x[m, n], x[m, N - 1 - n] = right, left


@kernel
def read_pages(pool: f32[Pages, Page, N], table: i32[B, Slots], out: Out[f32[B, M, N]]):
    for b, m in grid(range(B), tiles(M)):
        out[b, m, :] = paged(pool, table)[b, m, :]


def read_pages_reference(pool, table, out):
    inside = (table >= 0) & (table < len(pool))
    rows = (pool.take(table, 0, mode="clip") * inside[..., None, None]).reshape(len(table), -1, pool.shape[2])
    return np.pad(rows, ((0, 0), (0, out.shape[1]), (0, 0)))[:, : out.shape[1]]


@kernel
def sink_everywhere(
    x: f32[M, N],
    table: i32[1, Slots],
    pool: InOut[f32[Pages, Page, N]],
    spaced: Out[f32[2 * M, N]],
    sums: Accumulate[f32[N]],
):
    def spread(value, m, n):
        paged(pool, table)[0, m + 1, n] = value
        spaced[2 * m + 1, n] = value
        sums[n] += value.sum(m)

    doubled = source(lambda m, n: 2 * x[m, n] + m)
    for m, n in grid(tiles(M), tiles(N)):
        sink(spread)[m, n] = doubled[m, n]


def sink_everywhere_reference(x, table, pool):
    position = np.arange(len(x)) + 1
    value, spaced = 2 * x + position[:, None] - 1, np.zeros((2 * len(x), x.shape[1]))
    pool[table[0, position // 4], position % 4] = spaced[1::2] = value
    return pool, spaced, value.sum(0)


def shuffled(d, *shape):
    return d.random.permutation(np.prod(shape)).reshape(shape).astype(np.int32)


WILD = np.int32([3, -1, 50, i32.max, i32.min, 0, 49])


def _flips(x):
    wide = np.pad(x.astype("f")[:, ::-1], ((0, 0), (8, 2)), constant_values=7)
    return wide[:, :-10] - wide[:, 10:], x[:, ::-1]


CASES = [
    *cases(
        flips,
        "shifted indices",
        _flips,
        aligned=lambda d: (d.floats(5, 72, dtype=bf16),),
        ragged=lambda d: (d.floats(3, 37, dtype=bf16),),
    ),
    *cases(
        embedding,
        "gathers",
        lambda table, ids: table[ids],
        ragged=lambda d: (d.floats(50, 70), d.integers(37, low=0, high=49)),
        u8=lambda d: (d.floats(256, 5), d.integers(70, dtype=u8)),
    ),
    *cases(
        embedding,
        "indices out of range",
        lambda table, ids: table.take(ids, 0, mode="clip") * ((ids >= 0) & (ids < 50))[:, None],
        strict=False,
        wild=lambda d: (d.floats(50, 20), WILD),
        wild_i64=lambda d: (d.floats(50, 20), np.int64([1, 2**32 + 1, -(2**63), 2**62, 7])),
    ),
    *cases(
        take_columns,
        "gathers",
        lambda x, ids: x[:, ids],
        ragged=lambda d: (d.floats(9, 50), d.integers(77, low=0, high=49)),
    ),
    *cases(
        scatter_rows,
        "scatters",
        scatter_rows_reference,
        ragged=lambda d: (d.floats(37, 70), shuffled(d, 50)[:37], d.floats(50, 70)),
    ),
    *cases(
        scatter_rows,
        "indices out of range",
        scatter_rows_reference,
        strict=False,
        wild=lambda d: (d.floats(7, 20), WILD, d.floats(50, 20)),
    ),
    *cases(
        scatter_add,
        "Accumulate",
        scatter_add_reference,
        ulps=0,
        f32=small_whole_numbers(f32),
        i32=small_whole_numbers(i32),
        bf16=small_whole_numbers(bf16),
    ),
    *cases(
        count_values,
        "indices out of range",
        lambda x: np.bincount(x)[:10],
        strict=False,
        past_last_bin=lambda d: (d.integers(999, low=0, high=12),),
    ),
    *cases(
        ordered_sums,
        "Exclusive",
        lambda x, *_: (x.sum(0), x.sum()),
        dirty=lambda d: (d.floats(301, 75), d.floats(75), d.floats()),
        empty=lambda d: (d.floats(0, 5), d.floats(5), d.floats()),
    ),
    *cases(
        fixed_order,
        "Exclusive",
        lambda x: np.cumsum(x, 0, np.float32)[-1],
        ulps=0,
        ragged=lambda d: (d.floats(23, 70, spread=1e3),),
    ),
    *cases(stencil, "padded", stencil_reference, ragged=lambda d: (d.floats(37, 70),), one=lambda d: (d.floats(1, 1),)),
    *cases(
        resample,
        "run-time coefficients",
        resample_reference,
        ulps=0,
        forwards=lambda d: (d.floats(100), d.floats(4, 133), 3, -7),
        backwards=lambda d: (d.floats(100), d.floats(4, 70), -2, 111),
        still=lambda d: (d.floats(100), d.floats(4, 70), 0, 4),
    ),
    *cases(diagonal, "gathers", np.diagonal, ragged=lambda d: (d.floats(45, 45),)),
    *cases(
        shift_into,
        "padded",
        lambda x, _, by: np.concatenate([np.zeros(by), x[:-by]]),
        right=lambda d: (d.floats(77), None, 5),
    ),
    *cases(swap_rows, "InOut", lambda x: [x[1], x[0] + x[1]], ragged=lambda d: (d.floats(2, 77),)),
    *cases(reverse_in_place, "InOut", np.fliplr, ragged=lambda d: (d.floats(3, 177),)),
    *cases(
        read_pages,
        "paged",
        read_pages_reference,
        ragged=lambda d: (d.floats(24, 4, 37), shuffled(d, 2, 12), d.floats(2, 45, 37)),
    ),
    *cases(
        read_pages,
        "indices out of range",
        read_pages_reference,
        strict=False,
        wild=lambda d: (d.floats(50, 4, 9), WILD[None], d.floats(1, 35, 9)),
    ),
    *cases(
        sink_everywhere,
        "sources and sinks",
        sink_everywhere_reference,
        ragged=lambda d: (d.floats(45, 37), shuffled(d, 1, 12), d.floats(12, 4, 37)),
    ),
]
