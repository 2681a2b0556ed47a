"""The kernels that have a hand-written peer in TCL and none among the examples."""

# mypy: ignore-errors

from tilewheel import InOut, Out, bf16, dims, f32, grid, i32, kernel, tiles

K, M, N = dims("K M N")


@kernel
def double(x: f32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, n] * 2


@kernel
def put_rows(rows: f32[K, N], index: i32[K], table: InOut[f32[M, N]]):
    for k in grid(tiles(K)):
        table[index[k], :] = rows[k, :]


@kernel
def take_rows(table: bf16[M, N], index: i32[K], out: Out[bf16[K, N]]):
    for k in grid(tiles(K)):
        out[k, :] = table[index[k], :]
