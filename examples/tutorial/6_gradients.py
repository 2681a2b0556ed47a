import numpy as np
from tilewheel import Out, dims, exp, f32, grid, kernel, tiles

M, K = dims("M K")


@kernel(grad=("centres", "heights"))
def bumps(x: f32[M], centres: f32[K], heights: f32[K], out: Out[f32[M]]):
    """A sum of K bell curves."""
    for m in grid(tiles(M)):
        out[m] = (heights[:] * exp(-((x[m] - centres[:]) ** 2))).sum(K)


x = np.linspace(-4, 4, 200, dtype=np.float32)
wanted = bumps(x, np.float32([-1.5, 2]), np.float32([1, 0.5]))
centres, heights = np.float32([-1, 1]), np.float32([0.2, 0.2])
for _ in range(300):
    out, pullback = bumps.vjp(x, centres, heights)
    grad_centres, grad_heights = pullback(2 * (out - wanted) / len(x))
    centres -= 2 * grad_centres
    heights -= 2 * grad_heights
print("centres:", centres.round(2), "heights:", heights.round(2))
