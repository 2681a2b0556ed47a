"""The products that people write custom kernels for. They are drawn apart from the rest, with `--products`."""

import torch
from tilewheel import (
    Accumulate, Dim, Out, bf16, dims, dot, exp, f8e4m3, f16, f32, f64, full, grid, i32, kernel, maximum, tiles, u8,
    where, zeros,
)  # fmt: skip
from torch.nn import functional as F

from benchmarks.drawn.draw import COMPUTE_BOUND, Draw, Job

B, H, K, M, N, R, S = dims("B H K M N R S")
GROUP = 128


def _product(a, b, m, n, depth=K):
    acc = zeros(m, n, dtype=f64 if a.dtype is f64 else f32)
    for k in tiles(depth):
        acc += a[m, k] @ b[n, k]
    return acc


def _in_groups(d: Draw, work: int, most_rows: int):
    rows, columns, depth = d.extents(work, (1, most_rows), (GROUP, 1 << 15), (GROUP, 1 << 14))
    return rows, columns // GROUP * GROUP, depth // GROUP * GROUP


def attention_backward(d: Draw):
    T, width, is_causal = d.dtype(bf16, f16), d.choose("D", 64, 80, 128, 256), d.choose("causal", True, False)
    heads, length = d.extents(COMPUTE_BOUND // width, (1, 512), (16, 1 << 13), powers=(1, 2))
    D, order = Dim("D", one_of=(width,)), d.spelling("queries last", "queries first")

    @kernel
    def attention_backward(
        q: T[H, S, D], k: T[H, S, D], v: T[H, S, D], do: T[H, S, D], lse: f32[H, S], delta: f32[H, S],
        dq: Accumulate[f32[H, S, D]], dk: Out[T[H, S, D]], dv: Out[T[H, S, D]],
    ):  # fmt: skip
        for h, n in grid(range(H), tiles(S)):
            dkey, dvalue = zeros(n, D), zeros(n, D)
            for m in tiles(n.start if is_causal else 0, S):
                p = exp(q[h, m, :] @ k[h, n, :] * D**-0.5 - lse[h, m])
                p = where(n <= m, p, 0) if is_causal else p
                ds = (p * (do[h, m, :] @ v[h, n, :] - delta[h, m]) * D**-0.5).to(T)
                if order == "queries first":
                    dq[h, m, :] += ds @ k[h, n, :]
                dvalue += p.to(T) @ do[h, m, :]
                dkey += ds @ q[h, m, :]
                if order == "queries last":
                    dq[h, m, :] += ds @ k[h, n, :]
            dk[h, n, :], dv[h, n, :] = dkey, dvalue

    def formula(q, k, v, do, lse, delta):
        p = (q @ k.mT * width**-0.5 - lse[..., None]).exp()
        p = p.tril() if is_causal else p
        ds = (p * (do @ v.mT - delta[..., None]) * width**-0.5).to(q.dtype)
        return (ds @ k).float(), ds.mT @ q, p.to(q.dtype).mT @ do

    sides = (d.floats(T, heads, length, width, scale=0.5) for _ in range(4))
    return Job(attention_backward, (*sides, *(d.floats(f32, heads, length, low=2.0) for _ in range(2))), formula)


def latent_decode(d: Draw):
    T, width, heads = d.dtype(bf16, f16), d.choose("latent", 256, 512), d.choose("heads", 16, 64, 128)
    batch, length = d.extents(COMPUTE_BOUND // width // heads, (1, 256), (64, 1 << 15))

    @kernel
    def latent_decode(
        q: T[B, H, width], q_rope: T[B, H, 64], cache: T[B, S, width], k_rope: T[B, S, 64], out: Out[T[B, H, width]]
    ):
        for b, h in grid(range(B), tiles(H)):
            peak, total, acc = full(f32.min, h), zeros(h), zeros(h, width)
            for n in tiles(S):
                latent = cache[b, n, :]
                scores = (q[b, h, :] @ latent + q_rope[b, h, :] @ k_rope[b, n, :]) * width**-0.5
                higher = maximum(peak, scores.max(n))
                weights, fade = exp(scores - higher), exp(peak - higher)
                peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights.to(T) @ latent
            out[b, h, :] = acc / total

    def formula(q, q_rope, cache, k_rope):
        return ((q @ cache.mT + q_rope @ k_rope.mT) * width**-0.5).softmax(-1) @ cache

    arguments = (d.floats(T, batch, rows, size, scale=0.5) for rows in (heads, length) for size in (width, 64))
    return Job(latent_decode, tuple(arguments), formula)


def linear_attention(d: Draw):
    T, width, chunk = d.dtype(bf16, f16), d.choose("D", 64, 128), 64
    heads, chunks = d.extents(COMPUTE_BOUND // width**2 // chunk, (1, 512), (1, 64))
    D, E = Dim("D", one_of=(width,)), Dim("E", one_of=(width,))

    @kernel
    def linear_attention(q: T[H, S, D], k: T[H, S, D], v: T[H, S, E], out: Out[T[H, S, E]]):
        for h, e in grid(range(H), tiles(E)):
            state = zeros(D, e)
            for i in tiles(S, size=chunk):
                result = q[h, i, :] @ state.to(T)
                for j in tiles(i, size=chunk):
                    result += where(j <= i, q[h, i, :] @ k[h, j, :], 0).to(T) @ v[h, j, e]
                    state = state + dot(k[h, j, :], v[h, j, e], over=j)
                out[h, i, e] = result

    def formula(*sides):
        q, k, v = (each.unflatten(1, (-1, chunk)) for each in sides)
        added = (k.mT @ v).float()
        return (q @ (added.cumsum(1) - added).to(q.dtype) + (q @ k.mT).tril() @ v).flatten(1, 2)

    return Job(linear_attention, tuple(d.floats(T, heads, chunks * chunk, width, scale=0.2) for _ in range(3)), formula)


def fp8_linear(d: Draw):
    (rows, columns, depth), is_blockwise = _in_groups(d, 4 * COMPUTE_BOUND, 1 << 14), d.choose("blocks", True, False)
    groups = K // GROUP if is_blockwise else 1

    @kernel
    def fp8_linear(
        x: f8e4m3[M, K], w: f8e4m3[N, K], left: f32[M, groups], right: f32[N // GROUP, groups], out: Out[bf16[M, N]]
    ):
        for m, n in grid(tiles(M), tiles(N)):
            if is_blockwise:
                acc = zeros(m, n)
                for k in tiles(K, size=GROUP):
                    acc += (x[m, k] @ w[n, k]) * left[m, k.start // GROUP] * right[n // GROUP, k.start // GROUP]
            else:
                acc = _product(x, w, m, n) * left[m, 0] * right[n // GROUP, 0]
            out[m, n] = acc

    def formula(x, w, left, right):
        scales = left, right.repeat_interleave(GROUP, 0)
        a, b = (
            side.float() * s.repeat_interleave(depth // s.shape[1], 1) for side, s in zip((x, w), scales, strict=True)
        )
        return a.bfloat16() @ b.bfloat16().T

    scales = (d.floats(f32, size, depth // GROUP if is_blockwise else 1, low=0.5) for size in (rows, columns // GROUP))
    return Job(
        fp8_linear,
        (*(d.floats(bf16, size, depth).to(torch.float8_e4m3fn) for size in (rows, columns)), *scales),
        formula,
    )


def packed_linear(d: Draw):
    T, (rows, columns, depth) = d.dtype(bf16, f16), _in_groups(d, COMPUTE_BOUND // 4, 256)
    bits, is_word, along = (
        d.choose("bits", 2, 4, 4, 8),
        d.choose("words", False, True),
        d.choose("along", "K", "K", "N"),
    )
    Cell, count = (i32, 32 // bits) if is_word else (u8, 8 // bits)
    shape = (N, K // count) if along == "K" else (K, N // count)

    @kernel
    def packed_linear(x: T[M, K], w: Cell[shape], zero: u8[N, K // GROUP], scale: T[N, K // GROUP], out: Out[T[M, N]]):
        for m, n in grid(tiles(M), tiles(N)):
            acc = zeros(m, n)
            for k in tiles(K):
                outer, inner = (n, k) if along == "K" else (k, n)
                level = (w[outer, inner // count] >> (inner % count * bits)) & (2**bits - 1)
                acc += x[m, k] @ ((level - zero[n, k // GROUP]) * scale[n, k // GROUP]).to(T)
            out[m, n] = acc

    def formula(x, w, zero, scale):
        levels = ((w[..., None] >> torch.arange(0, count * bits, bits, device=w.device)) & (2**bits - 1)).flatten(1)
        levels = (levels if along == "K" else levels.T).unflatten(1, (-1, GROUP))
        return x @ ((levels - zero[..., None]) * scale[..., None]).flatten(1).T

    outer, inner = (columns, depth) if along == "K" else (depth, columns)
    stored = (
        d.integers(Cell, 2**31 if is_word else 256, outer, inner // count),
        d.integers(u8, 2**bits, columns, depth // GROUP),
    )
    scale = d.floats(T, columns, depth // GROUP, scale=2.0**-bits)
    return Job(packed_linear, (d.floats(T, rows, depth), *stored, scale), formula)


def low_rank_linear(d: Draw):
    T, rank = d.dtype(bf16, f16), d.choose("rank", 8, 16, 64)
    rows, columns, depth = d.extents(COMPUTE_BOUND, (1, 1 << 15), (8, 1 << 14), (8, 1 << 14))

    @kernel
    def low_rank_linear(x: T[M, K], w: T[N, K], low: T[M, R], up: T[N, R], gain: f32, out: Out[T[M, N]]):
        for m, n in grid(tiles(M), tiles(N)):
            out[m, n] = _product(x, w, m, n) + gain * _product(low, up, m, n, R)

    sides = [d.floats(T, size, width, scale=0.1) for width in (depth, rank) for size in (rows, columns)]
    return Job(low_rank_linear, (*sides, 1.5), lambda x, w, low, up, gain: torch.addmm(x @ w.T, low, up.T, alpha=gain))


def wide_linear(d: Draw):
    T, (rows, columns, depth) = d.dtype(f32, f64), d.extents(COMPUTE_BOUND // 2, *[(8, 1 << 14)] * 3)

    @kernel
    def wide_linear(x: T[M, K], w: T[N, K], out: Out[T[M, N]]):
        for m, n in grid(tiles(M), tiles(N)):
            out[m, n] = _product(x, w, m, n)

    return Job(wide_linear, (d.floats(T, rows, depth), d.floats(T, columns, depth)), F.linear)
