"""Dropout, sorts and scans, written the plain way."""

from tilewheel import (
    Batch,
    Dim,
    Out,
    axis,
    bf16,
    dims,
    exp,
    f32,
    grid,
    i32,
    kernel,
    maximum,
    reduce,
    scan,
    tiles,
    u64,
    uniform,
    where,
    zeros,
)

B, K, M, N = dims("B K M N")
Rows, Width = Batch("Rows"), Dim("Width")


@kernel
def dropout(x: f32[M, N], out: Out[f32[M, N]], seed: u64 = 1, p: f32 = 0.1):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = where(uniform(seed, m, n) >= p, x[m, n] / (1 - p), 0)


@kernel
def largest(x: f32[M, N], values: Out[f32[M, K]], places: Out[i32[M, K]]):
    for m in grid(tiles(M)):
        values[m, :], places[m, :] = x[m, :].topk(N, K)


@kernel
def routed(scores: bf16[M, N], weights: Out[f32[M, 8]], experts: Out[i32[M, 8]]):
    for m in grid(tiles(M)):
        j = axis(8)
        best, experts[m, j] = scores[m, :].topk(N, j)
        weights[m, j] = exp(best) / exp(best).sum(j)


@kernel
def ordered(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :].sort(N)


@kernel
def ranking(x: bf16[M, N], out: Out[i32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :].argsort(N, descending=True)


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@kernel
def row_recurrence(a: f32[M, N], x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = scan(affine, (a[m, :], x[m, :]), over=N)[1]


@kernel
def discounted(a: f32[M, N], x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = scan(affine, (0.99 * a[m, :], x[m, :]), over=N, reverse=True)[1]


@kernel
def drawdown(a: f32[M, N], x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        worth = a[m, :] * x[m, :]
        out[m, :] = scan(maximum, worth, over=N) - worth


@kernel
def last_state(a: f32[M, N], x: f32[M, N], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = reduce(affine, (a[m, :], x[m, :]), over=N)[1]


@kernel
def channel_recurrence(a: f32[B, N, K], x: f32[B, N, K], out: Out[f32[B, N, K]]):
    for b, k in grid(range(B), tiles(K)):
        state = zeros(k)
        for t in tiles(N):
            gain, y = scan(affine, (a[b, t, k], x[b, t, k]), over=t)
            y += gain * state
            out[b, t, k], state = y, y.at(t, t.stop - 1)


@kernel
def whole_channels(a: f32[B, N, K], x: f32[B, N, K], out: Out[f32[B, N, K]]):
    for b, k in grid(range(B), tiles(K)):
        out[b, :, k] = scan(affine, (a[b, :, k], x[b, :, k]), over=N)[1]


@kernel
def biased(x: f32[Rows, Width], out: Out[f32[Rows, Width]], bias: f32[Width] | None = None, negated: bool = False):
    for m, n in grid(tiles(Rows), tiles(Width)):
        y = x[m, n] if bias is None else x[m, n] + bias[n]
        out[m, n] = -y if negated else y
