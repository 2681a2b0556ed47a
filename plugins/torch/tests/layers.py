"""The kernels of the package that the tests build."""

import tilewheel as tw
from tilewheel import (
    Accumulate,
    Exclusive,
    InOut,
    Out,
    dims,
    f32,
    f64,
    grid,
    i32,
    kernel,
    maximum,
    one_of,
    rsqrt,
    scratch,
    tiles,
    zeros,
)

T, Narrow, Rows = one_of(f32, f64), one_of(tw.bf16, f32), tw.Batch("Rows")
M, N, K, V = dims("M N K V")


@kernel
def rms_norm_backward(
    x: T[M, N], weight: T[N], grad_out: T[M, N], grad_x: Out[T[M, N]], grad_weight: Exclusive[T[N]], eps: f32
):
    for m in grid(tiles(M)):
        row, grad = x[m, :], grad_out[m, :]
        scale = rsqrt((row * row).sum(N) / N + eps)
        normed, weighted = row * scale, grad * weight[:]
        grad_x[m, :] = scale * (weighted - normed * (weighted * normed).sum(N) / N)
        grad_weight[:] += (grad * normed).sum(m)


@kernel(backward=rms_norm_backward)
def rms_norm(x: T[M, N], weight: T[N], out: Out[T[M, N]], eps: f32 = 1e-6):
    for m in grid(tiles(M)):
        row = x[m, :]
        out[m, :] = row * rsqrt((row * row).sum(N) / N + eps) * weight[:]


def product(a, b, m, n):
    acc = zeros(m, n)
    for k in tiles(K):
        acc += a[m, k] @ b[k, n]
    return acc


@kernel
def matmul(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(a, b, m, n)


@kernel
def linear_relu(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = maximum(product(a, b, m, n), 0)


@kernel
def count(ids: i32[M], counts: Accumulate[i32[V]], pairs: Out[i32[2 * M]]):
    for m in grid(tiles(M)):
        counts[ids[m]] += 1
        pairs[2 * m] = ids[m]


@kernel
def scale_(x: InOut[f32[N]], by: f32):
    for n in grid(tiles(N)):
        x[n] *= by


@kernel
def name(größe: f32[N], self: Out[f32[N]], half: f32 = -tw.inf):
    for n in grid(tiles(N)):
        self[n] = tw.maximum(größe[n], half)


@kernel
def add_norm(x: f32[M, N], residual: InOut[f32[M, N]], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        total = x[m, :] + residual[m, :]
        residual[m, :] = total
        out[m, :] = total * rsqrt((total * total).sum(N) / N)


@kernel
def shift(x: f32[N], position: i32, gain: f32, out: Out[f32[N]], bias: f32 = 0.5):
    out[:] = x[:] * gain + position + bias


@kernel
def twice_backward(grad_out: f32[N], grad_x: Out[f32[N]]):
    grad_x[:] = 2 * grad_out[:]


@kernel(backward=twice_backward)
def twice(x: f32[N], out: Out[f32[N]], total: Out[f32[()]]):
    out[:] = 2 * x[:]
    total[()] = x[:].sum()


@kernel
def unit_norm(x: f32[M, N], out: Out[f32[M, N]]):
    squares = scratch(Exclusive[f32[()]])
    for m, n in grid(tiles(M), tiles(N)):
        squares[()] += (x[m, n] ** 2).sum()
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, n] * rsqrt(squares[()])


@kernel
def diffuse(heat: InOut[f32[N]], steps: i32):
    after = scratch(f32[N])
    for _ in range(steps):
        for n in grid(tiles(N)):
            after[n] = (tw.padded(heat)[n - 1] + tw.padded(heat)[n + 1]) / 2
        for n in grid(tiles(N)):
            heat[n] = after[n]


@kernel(grad=True)
def gain_norm(x: Narrow[Rows, N], weight: Narrow[N], out: Out[Narrow[Rows, N]], eps: f32 = 1e-6):
    for m in grid(tiles(Rows)):
        out[m, :] = x[m, :] * rsqrt((x[m, :] ** 2).mean(N) + eps) * weight[:]


@kernel(grad=True)
def project(a: Narrow[M, K], b: Narrow[K, N], out: Out[Narrow[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = product(a, b, m, n)


@kernel(grad=True)
def mix(x: f32[N], state: InOut[f32[N]], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = state[n] ** 2
        state[n] *= x[n]


@kernel(grad=True)
def lookup(table: f32[V], ids: i32[M], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = table[ids[m]]


@kernel(grad=True, deterministic=True)
def ordered_lookup(table: f32[V], ids: i32[M], out: Out[f32[M]]):
    lookup(table, ids, out)
