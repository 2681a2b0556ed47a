"""The products that train and serve language models, each written the plain way."""

from tilewheel import (
    Accumulate, Dim, Out, bf16, dims, dot, exp, f8e4m3, f16, f32, f64, full, grid, i32, kernel, maximum, one_of, tiles,
    u8, u32, where, zeros,
)  # fmt: skip

T, Narrow, Any = one_of(bf16, f16), one_of(bf16, f16, f8e4m3), one_of(bf16, f32, f64)
B, H, K, M, N, R, S = dims("B H K M N R S")
D, Dv = Dim("D", one_of=(64, 128, 256)), Dim("Dv", one_of=(128,))
LATENT, ROTARY, CHUNK, GROUP = 512, 64, 64, 128


def backward(q, k, v, do, lse, delta, dq, dk, dv, is_causal):
    for b, h, n in grid(range(B), range(H), tiles(S)):
        key, value = k[b, h, n, :], v[b, h, n, :]
        dkey, dvalue = zeros(n, D), zeros(n, D)
        for m in tiles(n.start if is_causal else 0, S):
            query, dout = q[b, h, m, :], do[b, h, m, :]
            p = exp(query @ key * D**-0.5 - lse[b, h, m])
            if is_causal:
                p = where(n <= m, p, 0)
            ds = (p * (dout @ value - delta[b, h, m]) * D**-0.5).to(T)
            dvalue += p.to(T) @ dout
            dkey += ds @ query
            dq[b, h, m, :] += ds @ key
        dk[b, h, n, :], dv[b, h, n, :] = dkey, dvalue


@kernel
def causal_backward(
    q: T[B, H, S, D], k: T[B, H, S, D], v: T[B, H, S, D], do: T[B, H, S, D], lse: f32[B, H, S], delta: f32[B, H, S],
    dq: Accumulate[f32[B, H, S, D]], dk: Out[T[B, H, S, D]], dv: Out[T[B, H, S, D]],
):  # fmt: skip
    """`delta` is each row's sum of `out * do`."""
    backward(q, k, v, do, lse, delta, dq, dk, dv, True)


@kernel
def full_backward(
    q: T[B, H, S, D], k: T[B, H, S, D], v: T[B, H, S, D], do: T[B, H, S, D], lse: f32[B, H, S], delta: f32[B, H, S],
    dq: Accumulate[f32[B, H, S, D]], dk: Out[T[B, H, S, D]], dv: Out[T[B, H, S, D]],
):  # fmt: skip
    backward(q, k, v, do, lse, delta, dq, dk, dv, False)


@kernel
def mla_decode(
    q: T[B, H, LATENT], q_rope: T[B, H, ROTARY], cache: T[B, S, LATENT], k_rope: T[B, S, ROTARY], length: i32[B],
    out: Out[T[B, H, LATENT]],
):  # fmt: skip
    for b, h in grid(range(B), tiles(H)):
        query, rotated = q[b, h, :], q_rope[b, h, :]
        peak, total, acc = full(f32.min, h), zeros(h), zeros(h, LATENT)
        for n in tiles(length[b]):
            latent = cache[b, n, :]
            scores = (query @ latent + rotated @ k_rope[b, n, :]) * 192**-0.5
            higher = maximum(peak, scores.max(n))
            weights, fade = exp(scores - higher), exp(peak - higher)
            peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights.to(T) @ latent
        out[b, h, :] = acc / total


@kernel
def gated_linear_attention(
    q: T[B, H, S, D], k: T[B, H, S, D], v: T[B, H, S, Dv], gate: f32[B, H, S, D], out: Out[T[B, H, S, Dv]]
):
    """`gate` is the logarithm of each step's decay."""
    for b, h, e in grid(range(B), range(H), tiles(Dv)):
        state = zeros(D, e)
        for i in tiles(S, size=CHUNK):
            query = (q[b, h, i, :] * exp(gate[b, h, i, :].cumsum(i)) * D**-0.5).to(T)
            result = query @ state.to(T)
            for j in tiles(i, size=CHUNK):  # one step: the chunk again, as a second axis
                decay, value = gate[b, h, j, :], v[b, h, j, e]
                key = (k[b, h, j, :] * exp(-decay.cumsum(j))).to(T)
                result += where(j <= i, query @ key, 0).to(T) @ value
                state = (state + dot(key, value, over=j)) * exp(decay.sum(j))
            out[b, h, i, e] = result


def product(a, b, m, n, depth=K):
    acc = zeros(m, n)
    for k in tiles(depth):
        acc += a[m, k] @ b[n, k]
    return acc


@kernel
def linear(x: Any[M, K], w: Any[N, K], out: Out[Any[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(x, w, m, n)


@kernel
def wide_linear(x: Narrow[M, K], w: Narrow[N, K], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(x, w, m, n)


@kernel
def matmul(a: Any[M, K], b: Any[K, N], out: Out[Any[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@kernel
def residual_linear(x: T[M, K], w: T[N, K], bias: T[N], before: T[M, N], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(x, w, m, n) + bias[n] + before[m, n]


@kernel
def low_rank(x: T[M, K], w: T[N, K], low: T[M, R], up: T[N, R], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(x, w, m, n) + 2 * product(low, up, m, n, R)


@kernel
def linear_fp8(x: f8e4m3[M, K], w: f8e4m3[N, K], rows: f32[M], columns: f32[N], out: Out[bf16[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(x, w, m, n) * rows[m] * columns[n]


@kernel
def linear_fp8_blocks(
    x: f8e4m3[M, K], x_scale: f32[M, K // GROUP], w: f8e4m3[N, K], w_scale: f32[N // GROUP, K // GROUP],
    out: Out[bf16[M, N]],
):  # fmt: skip
    """A scale for 1 × 128 activations, and one for 128 × 128 weights."""
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K, size=GROUP):
            block = k.start // GROUP
            acc += (x[m, k] @ w[n, k]) * x_scale[m, block] * w_scale[n // GROUP, block]
        out[m, n] = acc


def quantised(x, out, weight):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += x[m, k] @ weight(n, k).to(T)
        out[m, n] = acc


@kernel
def linear_int4(x: T[M, K], packed: u8[N, K // 2], scale: T[N, K // GROUP], out: Out[T[M, N]]):
    quantised(x, out, lambda n, k: (((packed[n, k // 2] >> (k % 2 * 4)) & 15) - 8) * scale[n, k // GROUP])


@kernel
def linear_int2(x: T[M, K], packed: u8[N, K // 4], scale: T[N, K // 64], least: T[N, K // 64], out: Out[T[M, N]]):
    quantised(x, out, lambda n, k: ((packed[n, k // 4] >> (k % 4 * 2)) & 3) * scale[n, k // 64] + least[n, k // 64])


def nibble(word, place):
    return ((word >> (place % 8 * 4).to(u32)) & 15).to(i32)


@kernel
def linear_deep_words(
    x: T[M, K], words: u32[K // 8, N], zero: u32[K // GROUP, N // 8], scale: T[K // GROUP, N], out: Out[T[M, N]]
):
    """Eight weights along the depth in a word, as GPTQ has them."""

    def weight(n, k):
        return (nibble(words[k // 8, n], k) - nibble(zero[k // GROUP, n // 8], n)) * scale[k // GROUP, n]

    quantised(x, out, weight)


@kernel
def linear_wide_words(
    x: T[M, K], words: u32[K, N // 8], zero: u32[K // GROUP, N // 8], scale: T[K // GROUP, N], out: Out[T[M, N]]
):
    """Eight weights along the columns in a word."""

    def weight(n, k):
        return (nibble(words[k, n // 8], n) - nibble(zero[k // GROUP, n // 8], n)) * scale[k // GROUP, n]

    quantised(x, out, weight)


@kernel
def linear_uint8(x: T[M, K], levels: u8[N, K], zero: u8[N, K // GROUP], scale: T[N, K // GROUP], out: Out[T[M, N]]):
    quantised(x, out, lambda n, k: (levels[n, k] - zero[n, k // GROUP]) * scale[n, k // GROUP])


@kernel
def linear_codebook(x: T[M, K], packed: u8[N, K // 2], table: f32[16], scale: f32[N, K // 64], out: Out[T[M, N]]):
    """The first weight of a byte is its high half, and each indexes a table, as in NF4."""

    def weight(n, k):
        both = packed[n, k // 2]
        return table[where(k % 2 == 0, both >> 4, both & 15)] * scale[n, k // 64]

    quantised(x, out, weight)
