"""Every tensor operation of a Llama. Activations are f32, weights are W, and the cache is C.

Each takes whole tensors, since a chip's own have no views.
"""

from tilewheel import (
    Dim, InOut, Out, bf16, cos, dims, exp, f16, f32, full, grid, i32, indices, inf, kernel, maximum, one_of, rsqrt,
    sin, tiles, where, zeros,
)  # fmt: skip

W, C = one_of(bf16, f16, f32), one_of(bf16, f32)
M, N, K, V, H, R, Context = dims("M N K V H R Context")
D = Dim("D", one_of=(64, 128))


@kernel
def embed(tokens: i32[M], table: W[V, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = table[tokens[m], :]


@kernel
def rms_norm(x: f32[M, N], weight: W[N], out: Out[f32[M, N]], eps: f32):
    for m in grid(tiles(M)):
        row = x[m, :]
        out[m, :] = row * rsqrt((row * row).sum(N) / N + eps) * weight[:]


def project(x, weight, m, n, narrow):
    """A `narrow` product rounds x to the weights' dtype, which is what matrix engines take."""
    dtype = W if narrow else f32
    acc = zeros(m, n)
    for k in tiles(K):
        acc += x[m, k].to(dtype) @ weight[n, k].to(dtype)
    return acc


@kernel
def linear(x: f32[M, K], weight: W[N, K], out: Out[f32[M, N]], narrow: bool = False):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = project(x, weight, m, n, narrow)


@kernel
def add_linear(x: f32[M, K], weight: W[N, K], residual: InOut[f32[M, N]], narrow: bool = False):
    for m, n in grid(tiles(M), tiles(N)):
        update = project(x, weight, m, n, narrow)
        residual[m, n] += update


@kernel
def swiglu(x: f32[M, K], gate: W[N, K], up: W[N, K], out: Out[f32[M, N]], narrow: bool = False):
    for m, n in grid(tiles(M), tiles(N)):
        g = project(x, gate, m, n, narrow)
        out[m, n] = g / (1 + exp(-g)) * project(x, up, m, n, narrow)


def rotated(first, second, cosine, sine):
    return first * cosine - second * sine, second * cosine + first * sine


@kernel
def rope(
    qkv: f32[M, N],
    frequencies: f32[D // 2],
    position: i32[1],
    queries: Out[C[H, R, D]],
    keys: Out[C[H, Context, D]],
    values: Out[C[H, Context, D]],
):
    """Rotates q and k, and puts k and v in the cache from `position` on. G query heads share each of H."""
    G = R // M
    for m in grid(tiles(M)):
        at, low = position[0] + m, indices(D // 2)
        high = low + D // 2
        angle = at.to(f32) * frequencies[:]
        turn = cos(angle), sin(angle)
        for h in range(H):
            k, v = (G * H + h) * D, ((G + 1) * H + h) * D
            keys[h, at, low], keys[h, at, high] = rotated(qkv[m, k + low], qkv[m, k + high], *turn)
            values[h, at, :] = qkv[m, v + indices(D)]
            for g in range(G):
                row, q = m * G + g, (h * G + g) * D
                queries[h, row, low], queries[h, row, high] = rotated(qkv[m, q + low], qkv[m, q + high], *turn)


@kernel
def attention(
    queries: C[H, R, D],
    keys: C[H, Context, D],
    values: C[H, Context, D],
    position: i32[1],
    out: Out[f32[M, N]],
):
    """Causal attention over the cache. The G heads of a group are rows of one tile, so they share each read."""
    G = R // M
    for h, r in grid(range(H), tiles(R)):
        peak, total, acc = full(f32.min, r), zeros(r), zeros(r, D)
        for n in tiles(position[0] + (r.stop - 1) // G + 1):
            scores = where(n <= position[0] + r // G, queries[h, r, :] @ keys[h, n, :] * D**-0.5, -inf)
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            peak, total, acc = new_peak, total * fade + weights.sum(n), acc * fade + weights.to(C) @ values[h, n, :]
        out[r // G, (h * G + r % G) * D + indices(D)] = acc / total


@kernel
def argmax(logits: f32[1, V], token: Out[i32[1]], position: InOut[i32[1]], steps: i32):
    """Picks the likeliest token, and moves `position` past the `steps` tokens that led to it."""
    token[0] = logits[0, :].argmax(V)
    position[0] += steps
