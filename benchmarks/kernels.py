"""Kernels beyond the examples, written the obvious way, for the wide benchmarks."""

from tilewheel import (
    Dim, Exclusive, Out, bf16, dims, exp, f32, full, grid, i8, i32, inf, kernel, log, maximum, one_of, rsqrt, tanh,
    tiles, where, zeros,
)  # fmt: skip

T = one_of(bf16, f32)
B, E, H, M, N, K, S = dims("B E H M N K S")
D, Half = Dim("D", one_of=(64, 128)), Dim("Half", one_of=(64,))
Space = Dim("Space", one_of=(3,))


@kernel
def layer_norm(x: T[M, N], residual: T[M, N], gain: T[N], bias: T[N], out: Out[T[M, N]]):
    for m in grid(tiles(M)):
        row = x[m, :] + residual[m, :]
        centred = row - row.sum(N) / N
        out[m, :] = centred * rsqrt((centred * centred).sum(N) / N + 1e-5) * gain[:] + bias[:]


@kernel
def layer_norm_backward(
    x: T[M, N], dy: T[M, N], gain: T[N], dx: Out[T[M, N]],
    dgain: Exclusive[f32[N]], dbias: Exclusive[f32[N]],
):  # fmt: skip
    for m in grid(tiles(M)):
        centred = x[m, :] - x[m, :].sum(N) / N
        scale = rsqrt((centred * centred).sum(N) / N + 1e-5)
        normed, slope = centred * scale, dy[m, :] * gain[:]
        dx[m, :] = (slope - slope.sum(N) / N - normed * (slope * normed).sum(N) / N) * scale
        dgain[:] += (dy[m, :] * normed).sum(m)
        dbias[:] += dy[m, :].sum(m)


@kernel
def cross_entropy(logits: T[M, N], label: i32[M], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        row = logits[m, :]
        peak = row.max(N)
        out[m] = log(exp(row - peak).sum(N)) + peak - logits[m, label[m]]


@kernel
def rope(x: T[S, H, 2, Half], cos: f32[S, Half], sin: f32[S, Half], out: Out[T[S, H, 2, Half]]):
    for s, h in grid(tiles(S), tiles(H)):
        first, second = x[s, h, 0, :], x[s, h, 1, :]
        out[s, h, 0, :] = first * cos[s, :] - second * sin[s, :]
        out[s, h, 1, :] = second * cos[s, :] + first * sin[s, :]


@kernel
def transpose(x: T[M, N], out: Out[T[N, M]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[n, m] = x[m, n]


@kernel
def column_sum(x: T[M, N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        total = zeros(n)
        for m in tiles(M):
            total += x[m, n].sum(m)
        out[n] = total


@kernel
def cumsum(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :].cumsum(N)


@kernel
def matrix_vector(w: T[N, K], x: T[K], out: Out[T[N]]):
    for n in grid(tiles(N)):
        out[n] = w[n, :] @ x[:]


@kernel
def gated_mlp(x: T[M, K], gate: T[N, K], up: T[N, K], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        g, u = zeros(m, n), zeros(m, n)
        for k in tiles(K):
            g += x[m, k] @ gate[n, k]
            u += x[m, k] @ up[n, k]
        out[m, n] = g / (1 + exp(-g)) * u


@kernel
def matmul_int8(a: i8[M, K], b: i8[N, K], out: Out[i32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n, dtype=i32)
        for k in tiles(K):
            acc += a[m, k] @ b[n, k]
        out[m, n] = acc


@kernel
def advance(place: f32[M, 3], speed: f32[M, 3], out: Out[f32[M, 3]]):
    for m in grid(tiles(M)):
        out[m, :] = place[m, :] + 0.1 * speed[m, :]


@kernel
def gravity(bodies: f32[M, Space], others: f32[N, Space], out: Out[f32[M, Space]]):
    for m in grid(tiles(M)):
        pull = zeros(m, Space)
        for n in tiles(N):
            gap = others[n, :] - bodies[m, :]
            nearness = rsqrt((gap * gap).sum(Space) + 0.01)
            pull += (gap * (nearness * nearness * nearness)).sum(n)
        out[m, :] = pull


@kernel
def running_sum(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        total = zeros(m)
        for n in range(N):
            total += x[m, n]
            out[m, n] = total


@kernel
def complex_product(x: f32[N, 2], y: f32[N, 2], out: Out[f32[N, 2]]):
    for n in grid(tiles(N)):
        out[n, 0] = x[n, 0] * y[n, 0] - x[n, 1] * y[n, 1]
        out[n, 1] = x[n, 0] * y[n, 1] + x[n, 1] * y[n, 0]


@kernel
def batched_matmul(a: T[B, M, K], b: T[B, K, N], out: Out[T[B, M, N]]):
    for i, m, n in grid(range(B), tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[i, m, k] @ b[i, k, n]
        out[i, m, n] = acc


@kernel
def grouped_matmul(x: T[M, K], weight: T[E, K, N], offsets: i32[E + 1], out: Out[T[M, N]]):
    for e, n in grid(range(E), tiles(N)):
        for m in tiles(offsets[e], offsets[e + 1]):
            acc = zeros(m, n)
            for k in tiles(K):
                acc += x[m, k] @ weight[e, k, n]
            out[m, n] = acc


def attention(q, k, v, out, keys, score):
    for b, h, m in grid(range(B), range(H), tiles(S)):
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(*keys(m)):
            scores = score(q[b, h, m, :] @ k[b, h, n, :] * D**-0.5, m, n)
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            peak, total, acc = new_peak, total * fade + weights.sum(n), acc * fade + weights.to(T) @ v[b, h, n, :]
        out[b, h, m, :] = acc / total


Heads = T[B, H, S, D]


@kernel
def full_attention(q: Heads, k: Heads, v: Heads, out: Out[Heads]):
    attention(q, k, v, out, lambda m: (0, S), lambda s, m, n: s)


@kernel
def window_attention(q: Heads, k: Heads, v: Heads, out: Out[Heads], window: i32 = 1024):
    def score(s, m, n):
        return where((n <= m) & (m - n < window), s, -inf)

    attention(q, k, v, out, lambda m: (max(0, m.start - window), m.stop), score)


@kernel
def capped_attention(q: Heads, k: Heads, v: Heads, out: Out[Heads]):
    attention(q, k, v, out, lambda m: (0, m.stop), lambda s, m, n: where(n <= m, 50 * tanh(s / 50), -inf))
