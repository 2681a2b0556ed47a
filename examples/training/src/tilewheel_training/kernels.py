"""A Llama's layers and loss, and AdamW. Every backward kernel is derived."""

# pyright: reportInvalidTypeForm=false
from tilewheel import (
    Batch, Dim, InOut, Out, bf16, dims, exp, f32, full, grid, i64, indices, inf, kernel, log, maximum, one_of, padded,
    rsqrt, scratch, sigmoid, sqrt, tiles, where, zeros,
)  # fmt: skip

T = one_of(bf16, f32)
Rows = Batch("Rows")
B, S, H, G, N, V = dims("B S H G N V")
D = Dim("D", one_of=(64, 128))


@kernel(grad=True)
def rms_norm(x: T[Rows, N], weight: T[N], out: Out[T[Rows, N]], eps: f32 = 1e-6):
    for m in grid(tiles(Rows)):
        row = x[m, :]
        out[m, :] = row * rsqrt((row * row).mean(N) + eps) * weight[:]


@kernel(grad="x")
def rope(x: T[B, S, H, D], cos: T[B, S, D // 2], sin: T[B, S, D // 2], out: Out[T[B, S, H, D]]):
    """Turns each pair of a head's two halves."""
    for b, s, h in grid(range(B), tiles(S), tiles(H)):
        i = indices(D // 2)
        first, second = x[b, s, h, i], x[b, s, h, i + D // 2]
        out[b, s, h, i] = first * cos[b, s, i] - second * sin[b, s, i]
        out[b, s, h, i + D // 2] = second * cos[b, s, i] + first * sin[b, s, i]


def gated(gate, up):
    return gate * sigmoid(gate) * up


@kernel(grad=True)
def swiglu(gate: T[Rows], up: T[Rows], out: Out[T[Rows]]):
    for n in grid(tiles(Rows)):
        out[n] = gated(gate[n], up[n])


def product(x, weight, m, v, depth=N):
    acc = zeros(m, v)
    for k in tiles(depth):
        acc += x[m, k] @ weight[v, k]
    return acc


@kernel(grad=True)
def linear(x: f32[Rows, N], weight: f32[V, N], out: Out[f32[Rows, V]]):
    for m, v in grid(tiles(Rows), tiles(V)):
        out[m, v] = product(x, weight, m, v)


@kernel(grad=True)
def mlp(x: T[Rows, N], gate: T[V, N], up: T[V, N], down: T[N, V], out: Out[T[Rows, N]]):
    """The backward keeps `gates` and `ups`, which dots fill, and works out `hidden` again."""
    gates, ups, hidden = scratch(T[Rows, V]), scratch(T[Rows, V]), scratch(T[Rows, V])
    for m, v in grid(tiles(Rows), tiles(V)):
        first, second = zeros(m, v), zeros(m, v)
        for n in tiles(N):
            rows = x[m, n]
            first += rows @ gate[v, n]
            second += rows @ up[v, n]
        gates[m, v], ups[m, v] = first, second
    for m, v in grid(tiles(Rows), tiles(V)):
        hidden[m, v] = gated(gates[m, v], ups[m, v])
    for m, n in grid(tiles(Rows), tiles(N)):
        out[m, n] = product(hidden, down, m, n, V)


@kernel(grad=True)
def attention(q: T[B, S, H, D], k: T[B, S, G, D], v: T[B, S, G, D], out: Out[T[B, S, H, D]]):
    """Causal. Each of the G heads of keys and values serves H / G of the queries'."""
    assert H % G == 0, "the heads of the queries must divide among those of the keys"
    for b, h, m in grid(range(B), range(H), tiles(S)):
        query, g = q[b, m, h, :], h // (H // G)
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
        for n in tiles(m.stop):
            scores = where(n <= m, query @ k[b, n, g, :] * D**-0.5, -inf)
            higher = maximum(peak, scores.max(n))
            weights, fade = exp(scores - higher), exp(peak - higher)
            peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights.to(T) @ v[b, n, g, :]
        out[b, m, h, :] = acc / total


@kernel(grad=True)
def linear_cross_entropy(x: T[Rows, N], weight: T[V, N], labels: i64[Rows], loss: Out[f32[Rows]]):
    """The loss of each row's logits `x @ weight.T`, or 0 where its label is negative."""
    logits = scratch(T[Rows, V])
    for m, v in grid(tiles(Rows), tiles(V)):
        logits[m, v] = product(x, weight, m, v)
    for m in grid(tiles(Rows)):
        assert (labels[m] < V).all(), "a label is past the vocabulary"
        row, label = logits[m, :], labels[m]
        peak, picked = row.max(V), padded(logits)[m, label]
        loss[m] = where(label >= 0, peak + log(exp(row - peak).sum(V)) - picked, 0)


@kernel
def scaled(x: T[Rows], by: f32[()], out: Out[T[Rows]]):
    for n in grid(tiles(Rows)):
        out[n] = x[n] * by[()]


@kernel
def adamw(
    weight: InOut[T[Rows]], gradient: T[Rows], mean: InOut[T[Rows]], square: InOut[T[Rows]],
    kept: f32, rate: f32, new_mean: f32, new_square: f32, debias: f32, eps: f32,
):  # fmt: skip
    """`kept` is what decay leaves of a weight, and `new_mean` and `new_square` are 1 − beta."""
    for n in grid(tiles(Rows)):
        g = gradient[n]
        first, second = mean[n] + (g - mean[n]) * new_mean, square[n] + (g * g - square[n]) * new_square
        mean[n], square[n] = first, second
        weight[n] = weight[n] * kept - rate * first / (sqrt(second) * debias + eps)
