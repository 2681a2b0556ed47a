"""Dots in many dtypes and arrangements."""

import numpy as np

from tilewheel import (
    Dim,
    Out,
    bf16,
    dims,
    dot,
    dot_scaled,
    exp,
    f8e4m3,
    f16,
    f32,
    f64,
    full,
    grid,
    i8,
    i32,
    inf,
    kernel,
    maximum,
    one_of,
    tanh,
    tiles,
    u8,
    where,
    zeros,
)
from tilewheel.checking.case import cases

T = one_of(f32, f16, bf16)
Any = one_of(f32, f16, bf16, f8e4m3)
B, E, M, N, K, S = dims("B E M N K S")
D = Dim("D", one_of=(40, 64))


def accumulate(term, out, dtype=f32):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n, dtype=dtype)
        for k in tiles(K):
            acc += term(m, n, k)
        out[m, n] = acc


@kernel
def product_nt(a: Any[M, K], b: Any[N, K], out: Out[f32[M, N]]):
    accumulate(lambda m, n, k: a[m, k] @ b[n, k], out)


@kernel
def product_tn(a: T[K, M], b: T[K, N], out: Out[f32[M, N]]):
    accumulate(lambda m, n, k: a[k, m] @ b[k, n], out)


@kernel
def product_int8(a: i8[M, K], b: i8[N, K], out: Out[i32[M, N]]):
    accumulate(lambda m, n, k: a[m, k] @ b[n, k], out, i32)


@kernel
def product_f64(a: f64[M, K], b: f64[K, N], out: Out[f64[M, N]]):
    accumulate(lambda m, n, k: a[m, k] @ b[k, n], out, f64)


@kernel
def product_scaled(
    a: f8e4m3[M, K], a_scale: u8[M, K // 32], b: f8e4m3[N, K], b_scale: u8[N, K // 32], out: Out[f32[M, N]]
):
    accumulate(lambda m, n, k: dot_scaled(a[m, k], a_scale[m, k // 32], b[n, k], b_scale[n, k // 32], over=k), out)


def product_scaled_reference(a, a_scale, b, b_scale):
    a, b = (side * 2.0 ** (scale.repeat(32, 1).astype(int) - 127) for side, scale in ((a, a_scale), (b, b_scale)))
    return a @ b.T


def scaled_side(d, rows, depth):
    return d.floats(rows, depth, dtype=f8e4m3), d.integers(rows, depth // 32, low=124, high=130, dtype=u8)


@kernel
def product_of_computed(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    """Past the end of K both sides are 1 or inf, if the backend computes them from zeros."""
    accumulate(lambda m, n, k: exp(a[m, k]) @ (1 / b[k, n]), out)


@kernel
def product_int4(x: f32[M, K], packed: u8[N, K // 2], out: Out[f32[M, N]]):
    accumulate(lambda m, n, k: x[m, k] @ ((packed[n, k // 2] >> (k % 2 * 4) & 15) - 8).to(f32), out)


def product_int4_reference(x, packed):
    return x @ (np.stack([packed & 15, packed >> 4], 2).reshape(len(packed), -1) - 8.0).T


@kernel
def batched_product(a: T[B, M, K], b: T[B, K, N], out: Out[T[B, M, N]]):
    for i, m, n in grid(range(B), tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[i, m, k] @ b[i, k, n]
        out[i, m, n] = acc


@kernel
def batch_axis_product(a: f32[B, M, D], b: f32[B, N, D], out: Out[f32[B, N, M]]):
    for i, m, n in grid(tiles(B), tiles(M), tiles(N)):
        out[i, n, m] = dot(a[i, m, :], b[i, n, :], over=D)


@kernel
def matrix_vector(a: T[M, K], x: T[K], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = a[m, :] @ x[:]


@kernel
def row_dots(a: f32[M, K], b: f32[M, K], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = dot(a[m, :], b[m, :], over=K)


@kernel
def gated_product(x: T[M, K], gate: T[N, K], up: T[N, K], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        g, u = zeros(m, n), zeros(m, n)
        for k in tiles(K):
            g += x[m, k] @ gate[n, k]
            u += x[m, k] @ up[n, k]
        out[m, n] = g / (1 + exp(-g)) * u


def gated_product_reference(x, gate, up):
    g = x @ gate.T
    return g / (1 + np.exp(-g)) * (x @ up.T)


@kernel
def grouped_product(x: T[M, K], weight: T[E, K, N], offsets: i32[E + 1], out: Out[T[M, N]]):
    for e, n in grid(range(E), tiles(N)):
        for m in tiles(offsets[e], offsets[e + 1]):
            acc = zeros(m, n)
            for k in tiles(K):
                acc += x[m, k] @ weight[e, k, n]
            out[m, n] = acc


def grouped_product_reference(x, weight, offsets):
    out = np.zeros((len(x), weight.shape[2]))
    for matrix, start, stop in zip(weight, offsets, offsets[1:], strict=False):
        out[start:stop] = x[start:stop] @ matrix
    return out


@kernel
def window_attention(q: T[B, S, D], k: T[B, S, D], v: T[B, S, D], out: Out[T[B, S, D]], window: i32 = 20):
    """Soft-capped. The loop starts at 0, so whole tiles of scores are masked."""
    for b, m in grid(range(B), tiles(S)):
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(m.stop):
            scores = 30 * tanh(q[b, m, :] @ k[b, n, :] * (D**-0.5 / 30))
            scores = where((n <= m) & (m - n < window), scores, -inf)
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            peak, total, acc = new_peak, total * fade + weights.sum(n), acc * fade + weights.to(T) @ v[b, n, :]
        out[b, m, :] = acc / total


def window_attention_reference(q, k, v):
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    weights = np.exp(30 * np.tanh(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[2]) / 30)) * (
        (distance >= 0) & (distance < 20)
    )
    return weights @ v / weights.sum(2, keepdims=True)


def sides(dtype, *shapes, spread=1.0):
    return lambda d: [d.floats(*shape, dtype=dtype, mean=spread / 2, spread=spread) for shape in shapes]


CASES = [
    *cases(
        product_nt,
        "dots",
        lambda a, b: a @ b.T,
        ragged=sides(f32, (37, 75), (70, 75)),
        one_row=sides(bf16, (1, 300), (133, 300)),
        three_rows=sides(f16, (3, 77), (45, 77)),
        aligned=sides(bf16, (256, 192), (264, 192)),
        no_depth=sides(f32, (5, 0), (3, 0)),
        ones=lambda d: (np.ones((3, 5000), bf16.numpy), np.ones((2, 5000), bf16.numpy)),
    ),
    *cases(
        product_nt,
        "strides",
        lambda a, b: a @ b.T,
        strided=lambda d: (d.floats(75, 37).T, d.floats(70, 150)[::-1, ::2]),
    ),
    *cases(product_nt, "8-bit floats", lambda a, b: a @ b.T, f8=sides(f8e4m3, (37, 96), (70, 96))),
    *cases(
        product_tn,
        "dots",
        lambda a, b: a.T @ b,
        ragged=sides(f32, (75, 37), (75, 70)),
        f16=sides(f16, (136, 72), (136, 200)),
        two_rows=sides(bf16, (75, 2), (75, 170)),
    ),
    *cases(
        product_int8,
        "integer dots",
        lambda a, b: a.astype(int) @ b.T,
        ragged=lambda d: (d.integers(37, 75, dtype=i8), d.integers(70, 75, dtype=i8)),
        aligned=lambda d: (d.integers(64, 256, dtype=i8), d.integers(80, 256, dtype=i8)),
    ),
    *cases(product_f64, "f64", np.matmul, ragged=sides(f64, (37, 75), (75, 70))),
    *cases(
        product_scaled,
        "dot_scaled",
        product_scaled_reference,
        ragged=lambda d: (*scaled_side(d, 37, 160), *scaled_side(d, 70, 160)),
        small=lambda d: (*scaled_side(d, 3, 64), *scaled_side(d, 5, 64)),
    ),
    *cases(
        product_of_computed,
        "short tiles",
        lambda a, b: np.exp(a) @ (1 / b),
        ragged=lambda d: (d.floats(37, 45), d.floats(45, 20, mean=9)),
    ),
    *cases(
        product_int4,
        "gathers",
        product_int4_reference,
        ragged=lambda d: (d.floats(9, 90), d.integers(37, 45, dtype=u8)),
    ),
    *cases(
        batched_product,
        "dots",
        np.matmul,
        ragged=sides(f32, (3, 37, 45), (3, 45, 70)),
        bf16=sides(bf16, (2, 136, 128), (2, 128, 72)),
    ),
    *cases(
        batch_axis_product,
        "batch axes",
        lambda a, b: b @ a.swapaxes(-1, -2),
        ragged=sides(f32, (5, 19, 40), (5, 23, 40)),
    ),
    *cases(matrix_vector, "dots", np.matmul, ragged=sides(f32, (70, 133), (133,)), bf16=sides(bf16, (37, 512), (512,))),
    *cases(row_dots, "batch axes", lambda a, b: (a * b).sum(1), ragged=sides(f32, (37, 133), (37, 133))),
    *cases(
        gated_product,
        "dots",
        gated_product_reference,
        ragged=sides(f32, (37, 75), (70, 75), (70, 75), spread=0.3),
        bf16=sides(bf16, (136, 192), (200, 192), (200, 192), spread=0.2),
    ),
    *cases(
        grouped_product,
        "loaded bounds",
        grouped_product_reference,
        ragged=lambda d: (d.floats(90, 45), d.floats(4, 45, 37), np.int32([0, 3, 3, 70, 88])),
        bf16=lambda d: (d.floats(300, 128, dtype=bf16), d.floats(3, 128, 72, dtype=bf16), np.int32([0, 131, 140, 300])),
    ),
    *cases(
        window_attention,
        "chained dots",
        window_attention_reference,
        ragged=sides(f32, *[(2, 77, 40)] * 3),
        bf16=sides(bf16, *[(1, 330, 64)] * 3),
    ),
]
