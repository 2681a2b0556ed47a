from tilewheel import Out, bf16, dims, f32, grid, kernel, one_of, tiles

N = dims("N")
T = one_of(f32, bf16)
FACTOR = 3


def triple(x):
    return x * FACTOR


@kernel
def scale(x: T[N], out: Out[T[N]]):
    for n in grid(tiles(N)):
        out[n] = triple(x[n])


alias = scale
