"""Kernels that each take a path through the lowering that the example kernels do not."""

import numpy as np
import tilewheel as tw
from tilewheel import (
    Accumulate,
    InOut,
    Out,
    bf16,
    dims,
    f16,
    f32,
    full,
    grid,
    i8,
    i32,
    kernel,
    padded,
    tiles,
    u8,
    where,
    zeros,
)
from tilewheel.testing import cases

B, M, N, K, P, V = dims("B M N K P V")


@kernel
def column_peaks(x: f32[M, N], scale: f32[M], peak: Out[f32[N]], place: Out[i32[N]]):
    for n in grid(tiles(N)):
        scaled = x[:, n] * scale[:]
        peak[n] = scaled.max(M)
        place[n] = scaled.argmax(M)


@kernel
def dot_beside_integers(a: f32[M, K], b: f32[K, N], bias: i32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[m, :] @ b[:, n] + bias[m, n]


def past_f16(d):
    a, b = (d.integers(*shape, low=-3, high=7).astype("f") for shape in ((3, 7), (7, 5)))
    return a * 2.0**20, b / 2.0**20, d.integers(3, 5, low=0, high=9)


@kernel
def bag_sums(table: bf16[V, N], ids: i32[B, K], length: i32[B], out: Out[f32[B, N]]):
    for b in grid(range(B)):
        total = zeros(N)
        for k in tiles(length[b]):
            total += table[ids[b, k], :].sum(k)
        out[b, :] = total


@kernel
def halve_until_small(x: InOut[f32[B, N]], steps: Out[i32[B]]):
    for b in grid(range(B)):
        row, count = x[b, :], 0
        while abs(row).max(N) > 1:
            row, count = row * 0.5, count + 1
        x[b, :] = row
        steps[b] = count


@kernel
def narrow_stencil(x: f16[N], code: i8[N], smooth: Out[f16[N]], running: Out[i32[N]], counts: Accumulate[f32[5]]):
    edge = padded(x, 2)
    for part in grid(tiles(N, size=40)):
        smooth[part] = (edge[part - 1] + edge[part + 1]) / 3
        running[part] = (code[part] * code[part] // 7).cumsum(part)
        counts[code[part] % 5] += x[part].to(f32)


@kernel
def every_function(x: f32[N], y: bf16[N], out: Out[f32[18, N]], rounded: Out[bf16[N]]):
    for n in grid(tiles(N)):
        a, b = x[n], y[n]
        rounded[n] = where(tw.isnan(a * b), 0, a * b)
        unary = (tw.exp, tw.exp2, tw.expm1, tw.log, tw.log2, tw.log1p, tw.sqrt, tw.rsqrt, tw.tanh, tw.erf, tw.floor)
        others = (tw.sin(a) + 3, a / b, a % b, tw.minimum(a, b), where(a < b, a, -b), a.to(bf16), (a * 50).to(u8))
        for row, value in enumerate([function(a) for function in unary] + list(others)):
            out[row, n] = value


@kernel
def gram_both_ways(a: f32[K, M], out: Out[f32[M, M]]):
    """A dot that contracts rows, beside a load that is transposed."""
    for m, n in grid(tiles(M), tiles(M)):
        out[m, n] = padded(a, 0)[n, m] + a[:, m] @ a[:, n] * 2


@kernel
def many_inputs(x: f32[12, M, N], out: Out[f32[M, N]]):
    """More leaves than destination registers, and more live values than vector registers."""
    for m, n in grid(tiles(M), tiles(N)):
        rows = [x[place, m, n] for place in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)]
        powers = [tw.tanh(rows[0] * scale) for scale in (1, 2, 3, 4, 5, 6, 7, 8, 9)]
        total = full(0.0, m, n)
        for power, row in zip(powers + powers[::-1], rows + rows[:6], strict=True):
            total = total * power + row
        out[m, n] = total


@kernel
def swapped_carries(x: f32[M, N], flip: i32[N], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        a, b = zeros(m), full(1.0, m)
        for j in range(N):
            if flip[j] > 0:
                a, b = b, a
            else:
                a = a + x[m, j] * b
        out[m] = a - x[m, :].min(N) * b


@kernel
def cube_sums(x: f32[B, M, N], w: f32[B], out: Out[f32[M]], whole: Accumulate[f32[()]]):
    for m in grid(tiles(M)):
        cube = x[:, m, :] * w[:]
        out[m] = cube.max(N).sum(B)
        whole[()] += cube.sum(B, m, N)


@kernel
def nearest(x: f32[M, K], y: f32[N, K], out: Out[f32[M, N]], near: Out[i32[M]]):
    """Comparing a sum with its own minimum needs every copy of it to have the same bits."""
    for m in grid(tiles(M)):
        best, at = full(tw.inf, m), full(-1, m, dtype=i32)
        for n in tiles(N):
            d = abs(x[m, :] - y[n, :]).sum(K)
            out[m, n] = d
            at = where(d.min(n) < best, d.argmin(n), at)
            best = tw.minimum(best, d.min(n))
        near[m] = at


@kernel
def after_the_peak(x: f32[M, N], out: Out[f32[M]], t: f16 = 0.1):
    """An index that the compute kernel finds."""
    for m in grid(tiles(M)):
        j = x[m, :].argmax(N)
        out[m] = x[m, (j + 1) % N] * t


@kernel
def two_gradients(q: f32[M, K], k: f32[N, K], do: f32[M, P], dv: Out[f32[N, P]], dk: Out[f32[N, K]]):
    """One tile is contracted along its rows."""
    for n in grid(tiles(N)):
        a, b = zeros(n, P), zeros(n, K)
        for m in tiles(M):
            p = tw.tanh(q[m, :] @ k[n, :])
            a += p @ do[m, :]
            b += tw.dot(p * p, q[m, :], over=m)
        dv[n, :] = a
        dk[n, :] = b


@kernel
def reversed_rows(x: f32[M, N], out: Out[f32[M, N]], o2: Out[f32[M]]):
    """A branch on a reduction."""
    for m in grid(range(M - 1, -1, -1)):
        r = x[m, :]
        s = r.sum(N)
        if tw.sqrt(abs(s)) > 3.5 and m % 2 == 0:
            r = r * 2
            o2[m] = s
        out[m, :] = r + x[m, N - 1 - tw.indices(N)]


@kernel
def deep_dot(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    """Its operands do not fit in L1."""
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[m, :] @ b[:, n]


@kernel
def narrow_types(x: u8[M, N], mask: tw.boolean[M, N], out: Out[i32[N]], f: Out[tw.boolean[M, N]], h: Out[tw.u16[M, N]]):
    for n in grid(tiles(N)):
        v = x[:, n]
        out[n] = where(mask[:, n], v, 0).sum(M) + (n.to(tw.i64) * 3000000000 // 7 % 1000).to(i32)
        f[:, n] = (v > v.min(M) + 9) & ~mask[:, n]
        h[:, n] = v.to(f16).bitcast(tw.u16)


@kernel
def transposes(x: i32[M, N], y: i32[N, M], bias: i32[M], loaded: Out[i32[M, N]], stored: Out[i32[N, M]]):
    """Every bit must come through."""
    for m, n in grid(tiles(M), tiles(N)):
        loaded[m, n] = x[m, n] ^ y[n, m] ^ bias[m]
        stored[n, m] = x[m, n]


@kernel
def transposed_left(a: bf16[K, M], b: bf16[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[:, m] @ b[:, n]


@kernel
def exact_transposed_left(a: f32[K, M], b: f32[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[:, m] @ b[:, n]


@kernel
def running_sums(x: f32[M, N], counts: i32[M, N], across: Out[f32[M, N]], down: Out[i32[M, N]]):
    across[:, :] = x[:, :].cumsum(N)
    down[:, :] = counts[:, :].cumsum(M)


@kernel
def running_planes(x: f32[B, M, N], out: Out[f32[B, M, N]]):
    out[:, :, :] = x[:, :, :].cumsum(B) + x[:, :, :].cumsum(M)


@kernel
def alternate_sums(x: f32[N], out: Accumulate[f32[2]]):
    """The writer adds these one at a time."""
    for n in grid(tiles(N)):
        out[n % 2] += x[n]


@kernel
def eight_bit_floats(x: tw.f8e4m3[B, M, N], out: Out[tw.f8e4m3[B, M, N]]):
    """They lie in rows, not in tiles."""
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        out[b, m, n] = x[b, m, n] * 2 + x[0, 1, 2]


@kernel
def long_lines(x: f32[N], y: bf16[N], out: Out[f32[N]], narrow: Out[bf16[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n] * y[n] + padded(x, 5)[n + 1] + n
        narrow[n] = y[n] * x[0]


@kernel
def line_totals(x: f32[N], total: tw.Exclusive[f32[()]], below: tw.Exclusive[i32[()]]):
    for n in grid(tiles(N)):
        total[()] += tw.exp(x[n]).sum()
        below[()] += (x[n] < 1).sum()


@kernel
def whole_lines(x: f32[N], rounds: i32, out: Out[f32[N]], peak: Out[i32[()]]):
    """A whole axis, in a carry, a merge and a reduction."""
    line = x[:]
    for step in range(rounds):
        if step % 2:
            line = line * 0.5 + x[:]
    out[:] = line
    peak[()] = (-abs(x[:])).argmax(N)


@kernel
def inner_lines(x: i32[B, N], out: Out[i32[B, N]], short: Out[i32[N]]):
    """The first loop ends with its operand, and the second inside it."""
    for b in grid(range(B)):
        for n in tiles(3, N, size=64):
            out[b, n] = x[b, n - 3] + n.start * n.stop
        out[b, tw.indices(3)] = 0
        if b == 0:
            short[:] = 7
            for k in tiles(N - 9):
                short[k] = k


def any_bits(m, n):
    return lambda d: (d.integers(m, n), d.integers(n, m), d.integers(m))


def sides(k, m, n, dtype):
    return lambda d: (d.floats(k, m, dtype=dtype), d.floats(k, n, dtype=dtype))


def summands(*shape):
    return lambda d: (d.floats(*shape), d.integers(*shape))


def special_pairs(d):
    x = np.float32([0, 1, -1, np.inf, -np.inf, np.nan, 88.5, -87, 1e-20, *d.floats(28, spread=3)])
    return x, np.float32([1, 0, -3, 2, np.inf, 1, 5, 7, -np.inf, *d.floats(28, spread=3)]).astype(bf16.numpy)


def unusual(kernel, make, **options):
    return cases(kernel, "tensix", None, small=make, **options)[0]


ON_SIMULATOR = [
    unusual(dot_beside_integers, past_f16, ulps=0),
    unusual(column_peaks, lambda d: (d.floats(19, 35, mean=-3), abs(d.floats(19)))),
    unusual(bag_sums, lambda d: (d.floats(40, 20, dtype=bf16), d.integers(2, 5, low=0, high=39), np.int32([5, 0]))),
    unusual(halve_until_small, lambda d: (d.floats(2, 35, spread=2),)),
    unusual(narrow_stencil, lambda d: (d.floats(45, dtype=f16), d.integers(45, dtype=i8))),
    unusual(every_function, special_pairs, ulps=4),
]
ON_SIMULATOR_IN_FULL = [
    unusual(line_totals, lambda d: (d.floats(1100),)),
    unusual(whole_lines, lambda d: (d.floats(150), 4)),
    unusual(inner_lines, lambda d: (d.integers(2, 140),)),
    unusual(alternate_sums, lambda d: (d.floats(600),)),
    unusual(eight_bit_floats, lambda d: (d.floats(2, 2, 35, dtype=tw.f8e4m3),)),
    unusual(transposes, any_bits(30, 35)),
    unusual(transposed_left, lambda d: [d.integers(40, n, low=-3, high=4).astype(bf16.numpy) for n in (24, 20)]),
    unusual(exact_transposed_left, sides(35, 7, 3, f32)),
    unusual(running_sums, summands(34, 35)),
    unusual(after_the_peak, lambda d: (d.floats(5, 19),)),
    unusual(reversed_rows, lambda d: (d.floats(3, 25),)),
    unusual(narrow_types, lambda d: (d.integers(3, 19, dtype=u8), d.floats(3, 19) > 0)),
    unusual(swapped_carries, lambda d: (d.floats(7, 6), np.int32([0, 1, 0, 0, 1, 0]))),
]
ON_NUMPY = [
    *cases(transposes, "tensix", None, wide=any_bits(70, 100), empty=any_bits(0, 5)),
    *cases(transposed_left, "tensix", None, wide=sides(200, 70, 40, bf16), empty=sides(0, 3, 5, bf16)),
    *cases(running_sums, "tensix", None, wide=summands(70, 100), one=summands(5, 19), empty=summands(3, 0)),
    unusual(running_planes, lambda d: (d.floats(3, 37, 35),)),
    unusual(nearest, lambda d: (d.floats(35, 5), d.floats(40, 5))),
    unusual(two_gradients, lambda d: [d.floats(*shape, spread=0.2) for shape in ((40, 20), (35, 20), (40, 33))]),
    unusual(deep_dot, lambda d: (d.floats(3, 7000), d.floats(7000, 5))),
    unusual(gram_both_ways, lambda d: (d.floats(37, 45),)),
    unusual(many_inputs, lambda d: (d.floats(12, 33, 35),)),
    unusual(cube_sums, lambda d: (d.floats(3, 37, 35), d.floats(3))),
]
