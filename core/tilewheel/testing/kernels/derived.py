"""Kernels with derived gradients, which use nothing that any target lacks."""

import numpy as np

from tilewheel import Out, dims, f32, grid, kernel, rsqrt, sigmoid, tiles, zeros
from tilewheel.checking.case import cases

M, N, K = dims("M N K")


@kernel(grad=True)
def gated_norm(x: f32[M, N], gate: f32[M, N], weight: f32[N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        y = x[m, :] * sigmoid(gate[m, :])
        out[m, :] = y * rsqrt((y * y).mean(N) + 1e-6) * weight[:]


@kernel(grad=True)
def squared_product(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc * acc


def _gated_norm(x, gate, weight):
    y = x / (1 + np.exp(-gate))
    return y / np.sqrt((y * y).mean(1, keepdims=True) + 1e-6) * weight


GRADIENT_CASES = [
    *cases(
        gated_norm,
        "derived gradients",
        _gated_norm,
        ragged=lambda d: (d.floats(35, 40), d.floats(35, 40), d.floats(40)),
    ),
    *cases(
        squared_product,
        "derived gradients",
        lambda a, b: (a @ b) ** 2,
        ragged=lambda d: (d.floats(35, 40), d.floats(40, 33)),
    ),
]
