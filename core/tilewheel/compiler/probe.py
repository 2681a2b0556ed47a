"""The function of a kernel that any target can run, to learn whether one runs here and what its launcher is."""

from tilewheel.ir import f32
from tilewheel.language import Dim, Out, grid, tiles

N = Dim("N")


def probe(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n] + 1
