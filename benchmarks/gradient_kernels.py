"""Kernels with derived gradients beyond those of examples/training, and backward kernels that are written by hand."""

from tilewheel import (
    Accumulate, Dim, Exclusive, Out, bf16, dims, exp, f32, full, grid, i32, i64, inf, kernel, log, maximum, one_of,
    rsqrt, scratch, tanh, tiles, where, zeros,
)  # fmt: skip

T = one_of(bf16, f32)
B, H, S, M, N, K = dims("B H S M N K")
D = Dim("D", one_of=(64, 128))


@kernel(grad=True)
def layer_norm(x: T[M, N], gain: T[N], bias: T[N], out: Out[T[M, N]]):
    for m in grid(tiles(M)):
        centred = x[m, :] - x[m, :].mean(N)
        out[m, :] = centred * rsqrt((centred**2).mean(N) + 1e-5) * gain[:] + bias[:]


@kernel(grad=True)
def cross_entropy(logits: T[M, N], labels: i64[M], loss: Out[f32[M]]):
    for m in grid(tiles(M)):
        row = logits[m, :]
        peak = row.max(N)
        loss[m] = log(exp(row - peak).sum(N)) + peak - logits[m, labels[m]]


@kernel(grad=True)
def streamed_cross_entropy(x: T[M, K], weight: T[N, K], labels: i64[M], loss: Out[f32[M]]):
    """A linear layer's loss that stores no logits, so that its backward works them out again."""
    for m in grid(tiles(M)):
        label = labels[m].to(i32)
        peak, total, picked = full(f32.min, m), zeros(m), zeros(m)
        for n in tiles(N):
            logits = zeros(m, n)
            for k in tiles(K):
                logits += x[m, k] @ weight[n, k]
            higher = maximum(peak, logits.max(n))
            peak, total = higher, total * exp(peak - higher) + exp(logits - higher).sum(n)
            picked += where(n == label, logits, 0).sum(n)
        loss[m] = peak + log(total) - picked


def gelu(y):
    return 0.5 * y * (1 + tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


@kernel(grad=True)
def gelu_mlp(x: T[M, K], up: T[N, K], bias: T[N], down: T[K, N], out: Out[T[M, K]]):
    before, hidden = scratch(T[M, N]), scratch(T[M, N])
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += x[m, k] @ up[n, k]
        before[m, n] = acc + bias[n]
    for m, n in grid(tiles(M), tiles(N)):
        hidden[m, n] = gelu(before[m, n])
    for m, k in grid(tiles(M), tiles(K)):
        acc = zeros(m, k)
        for n in tiles(N):
            acc += hidden[m, n] @ down[k, n]
        out[m, k] = acc


@kernel(grad=True)
def linear_gelu(x: T[M, K], weight: T[N, K], bias: T[N], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += x[m, k] @ weight[n, k]
        out[m, n] = gelu(acc + bias[n])


@kernel(grad=True)
def attention(q: T[B, H, S, D], k: T[B, H, S, D], v: T[B, H, S, D], out: Out[T[B, H, S, D]]):
    for b, h, m in grid(range(B), range(H), tiles(S)):
        query = q[b, h, m, :]
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(m.stop):
            scores = where(n <= m, query @ k[b, h, n, :] * D**-0.5, -inf)
            higher = maximum(peak, scores.max(n))
            weights, fade = exp(scores - higher), exp(peak - higher)
            peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights.to(T) @ v[b, h, n, :]
        out[b, h, m, :] = acc / total


@kernel
def attention_by_hand(
    q: T[B, H, S, D], k: T[B, H, S, D], v: T[B, H, S, D], out: T[B, H, S, D], lse: f32[B, H, S], dout: T[B, H, S, D],
    dq: Accumulate[T[B, H, S, D]], dk: Out[T[B, H, S, D]], dv: Out[T[B, H, S, D]],
):  # fmt: skip
    delta = scratch(f32[B, H, S])
    for b, h, m in grid(range(B), range(H), tiles(S)):
        delta[b, h, m] = (out[b, h, m, :] * dout[b, h, m, :]).sum(D)
    for b, h, n in grid(range(B), range(H), tiles(S)):
        key, value = k[b, h, n, :], v[b, h, n, :]
        dkey, dvalue = zeros(n, D), zeros(n, D)
        for m in tiles(n.start, S):
            query, slope = q[b, h, m, :], dout[b, h, m, :]
            p = where(n <= m, exp(query @ key * D**-0.5 - lse[b, h, m]), 0)
            ds = (p * (slope @ value - delta[b, h, m]) * D**-0.5).to(T)
            dvalue += p.to(T) @ slope
            dkey += ds @ query
            dq[b, h, m, :] += ds @ key
        dk[b, h, n, :], dv[b, h, n, :] = dkey, dvalue


@kernel
def rms_norm_by_hand(x: T[M, N], gain: T[N], dout: T[M, N], dx: Out[T[M, N]], dgain: Exclusive[T[N]]):
    for m in grid(tiles(M)):
        scale = rsqrt((x[m, :] ** 2).mean(N) + 1e-6)
        normed, slope = x[m, :] * scale, dout[m, :] * gain[:]
        dx[m, :] = (slope - normed * (slope * normed).mean(N)) * scale
        dgain[:] += (dout[m, :] * normed).sum(m)


@kernel
def layer_norm_by_hand(
    x: T[M, N], gain: T[N], dout: T[M, N], dx: Out[T[M, N]], dgain: Exclusive[T[N]], dbias: Exclusive[T[N]]
):
    for m in grid(tiles(M)):
        centred = x[m, :] - x[m, :].mean(N)
        scale = rsqrt((centred**2).mean(N) + 1e-5)
        normed, slope = centred * scale, dout[m, :] * gain[:]
        dx[m, :] = (slope - slope.mean(N) - normed * (slope * normed).mean(N)) * scale
        dgain[:] += (dout[m, :] * normed).sum(m)
        dbias[:] += dout[m, :].sum(m)
