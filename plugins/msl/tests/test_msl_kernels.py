"""What Metal lacks or does its own way, and what fills its 32 KB of threadgroup memory."""

import math

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Exclusive, InOut, Out, dims, f16, f32, grid, i32, i64, kernel, threads, tiles
from tilewheel.testing import Case, Data, check, check_gradients
from tilewheel_msl import chip

M, N = dims("M N")
Cell = tw.one_of(tw.f16, tw.bf16, tw.f8e4m3, tw.i8, tw.u16, tw.i64, tw.u64)
Scalar = tw.one_of(tw.f16, tw.bf16, tw.i8, tw.u64, tw.boolean)


def agrees(compiled, kernel, make, **settings):
    check(Case(kernel.__name__, "", kernel, make, None, **settings), compiled(kernel))


@kernel
def polyfilled(x: f32[N], out: Out[f32[3, N]]):
    for n in grid(tiles(N)):
        out[0, n], out[1, n], out[2, n] = tw.log1p(x[n]), tw.expm1(x[n]), tw.erf(x[n])


def test_polyfills_are_within_four_ulp(compiled):
    sizes = np.concatenate([np.linspace(0, 5, 20001), np.geomspace(1e-30, 80, 5000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        exact = np.stack([np.log1p(wide), np.expm1(wide), np.vectorize(math.erf)(wide)])
    got, finite = compiled(polyfilled)(x), np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(exact[finite]))
    assert (abs(got[finite] - exact[finite]) <= 4 * np.spacing(abs(exact[finite]).astype(np.float32))).all()


@kernel
def half_math(x: f16[N], y: f16[N], out: Out[f16[5, N]]):
    for n in grid(tiles(N)):
        a, b = x[n], y[n]
        for row, value in enumerate((tw.log1p(a), tw.tanh(a), a**b, tw.minimum(a, b), tw.maximum(a, b))):
            out[row, n] = value


def test_math_on_half(compiled):
    edges = np.float16([0, 1e-4, -1, 0.5, 2, 60, -60, 60000, np.inf, -np.inf, np.nan])
    agrees(compiled, half_math, lambda d: (np.repeat(edges, 11), np.tile(edges, 11)), ulps=1 << 13)


@kernel
def add_rows(x: Cell[M, N], out: Accumulate[Cell[N]]):
    for t in threads(40):
        for m in range(t, M, 40):
            for n in range(N):
                out[n] += x[m, n]


@pytest.mark.parametrize("dtype", [tw.f16, tw.bf16, tw.f8e4m3, tw.i8, tw.u16, tw.i64, tw.u64], ids=str)
def test_threads_accumulate_into_cells_that_have_no_atomic(compiled, dtype):
    data = Data("cells")
    # Floats sum exactly, whatever the order. Integers wrap, and 64-bit ones carry.
    x = (data.floats(14, 5) > 0).astype(dtype.numpy) if dtype.is_float else data.integers(90, 5, dtype=dtype)
    around = np.ones(7, dtype.numpy)
    compiled(add_rows)(x, around[1:6])
    total = x.astype(np.float32).sum(0) + 1 if dtype.is_float else x.sum(0, x.dtype) + x.dtype.type(1)
    assert around.tolist() == [1, *total.tolist(), 1]


@kernel
def float_exchanges(cells: InOut[f32[32]], seen: Out[f32[3, 32]]):
    for t in threads(32):
        seen[0, t] = tw.atomic_cas(cells[t], cells[t], 2.5)
        seen[1, t] = tw.atomic_swap(cells[t], -0.0)
        tw.atomic_store(cells[t], tw.atomic_load(cells[t]) + tw.where(t % 2 == 0, math.nan, 0.5))
        seen[2, t] = tw.atomic_max(cells[t], 1.0)


def test_float_atomics_compare_bits_and_pass_nan_on(compiled):
    agrees(compiled, float_exchanges, lambda d: [np.where(np.arange(32) % 3, d.floats(32), np.nan)], ulps=0)


@kernel
def long_shuffles(x: i64[32], out: Out[i64[2, 32]], narrow: Out[i32[32]]):
    for t in threads(32):
        out[0, t], out[1, t] = tw.subgroup.shuffle_xor(x[t], 3), tw.subgroup.shuffle_up(x[t], t % 3)
        narrow[t] = tw.subgroup.shuffle_xor(t, t % 5)


def test_shuffles_of_64_bits_and_by_masks_that_differ(compiled):
    agrees(compiled, long_shuffles, lambda d: [d.integers(32, dtype=i64)])


@kernel
def last_one_sums(x: i32[N], parts: InOut[i32[N]], arrived: InOut[i32[1]], total: Accumulate[i32[1]]):
    for n in grid(range(N)):
        for _ in threads(1):
            tw.atomic_store(parts[n], 2 * x[n])
            tw.fence()
            if tw.atomic_add(arrived[0], 1) == N - 1:
                tw.fence()
                for i in range(N):
                    total[0] += tw.atomic_load(parts[i])


def test_a_fence_passes_values_between_instances(compiled):
    x = np.arange(9, dtype=np.int32)
    assert compiled(last_one_sums)(x, 0 * x, np.int32([0]))[2] == 72


@kernel
def echo(like: Scalar[1], out: Out[Scalar[1]], wide: Out[i64[1]], value: Scalar, count: i64, flag: tw.u8):
    out[0], wide[0] = value, count + flag


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(f16, 0.1), (tw.bf16, -3.14159), (tw.i8, -128), (tw.u64, 2**64 - 1), (tw.boolean, True)],
    ids=str,
)
def test_packed_scalars(compiled, dtype, value):
    out, wide = compiled(echo)(np.zeros(1, dtype.numpy), value=value, count=-(2**40), flag=255)
    assert (out[0], wide[0]) == (dtype.numpy.type(value), 255 - 2**40)


@kernel
def keywords(device: f32[N], thread: f32[N], half: Out[f32[N]], arguments: f32 = 2.0):
    for constant in grid(tiles(N)):
        threadgroup = device[constant] * arguments
        half[constant] = threadgroup + thread[constant]


def test_metals_keywords_are_ordinary_names(compiled):
    assert compiled(keywords)(np.float32([1, 2]), np.float32([5, 7])).tolist() == [7, 11]


@kernel
def chatty(x: f32[N], big: i64):
    for n in grid(tiles(N)):
        print(f'100% "é" %s\\ {n} {x[n]:7.2f} {big} {n - 1:x}')


def test_print(compiled, capsys):
    compiled(chatty)(np.float32([1.5, -2]), -(2**40))
    assert sorted(capsys.readouterr().out.splitlines()) == [
        '100% "é" %s\\ 0    1.50 -1099511627776 ffffffff',
        '100% "é" %s\\ 1   -2.00 -1099511627776 0',
    ]


@kernel
def turned(x: i64[128, N], out: InOut[i64[N, 128]]):
    for n in grid(tiles(N, size=128)):
        out[n, :] += x[:, n]


@kernel
def both_argmaxes(x: i64[64, 256], down: Out[i32[256]], across: Out[i32[64]]):
    tile = x[:, :]
    down[:], across[:] = tile.argmax(64), tile.argmax(256)


@kernel
def both_cumsums(x: i64[64, 256], down: Out[i64[64, 256]], across: Out[i64[64, 256]]):
    tile = x[:, :]
    down[:, :], across[:, :] = tile.cumsum(64), tile.cumsum(256)


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [(turned, [(128, 150), (150, 128)]), (both_argmaxes, [(64, 256)]), (both_cumsums, [(64, 256)])],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_tiles_larger_than_threadgroup_memory_pass_through_it_in_pieces(compiled, kernel, shapes, monkeypatch):
    monkeypatch.setitem(chip._LIMITS, "shared_bytes", 8 << 10)
    assert "piece" in tw.printed_kernels(kernel, "msl")[0].source
    agrees(compiled, kernel, lambda d: [d.integers(*shape, dtype=i64) for shape in shapes])


@kernel
def column_totals(x: f32[M, N], out: Exclusive[f32[N]]):
    for m, n in grid(tiles(M, size=8), tiles(N)):
        out[n] += x[m, n].sum(m)


def test_exclusive_sums_repeat_their_bits_in_any_strides(compiled):
    x = Data("totals").floats(1500, 36)
    first, backwards = compiled(column_totals)(x), np.full(72, np.nan, np.float32)[::-2]
    np.testing.assert_allclose(first, x.sum(0, np.float64), 1e-5)
    assert (compiled(column_totals)(x) == first).all()
    np.testing.assert_allclose(compiled(column_totals)(x, backwards), first, 1e-5)


@kernel
def carried_row(x: f32[M, N], out: Out[f32[N]]):
    total = tw.zeros(N)
    for m in range(M):
        total = total * 0.5 + x[m, :].cumsum(N)
    out[:] = total


def test_a_carried_row_has_no_limit(compiled):
    agrees(compiled, carried_row, lambda d: [d.floats(2, 16385)])


@kernel
def decaying_row(x: f32[M, N], out: Out[f32[N]], steps: Out[i32[()]]):
    total, count = tw.zeros(N), 0
    for m in range(M):
        total, count = total * 0.5 + x[m, :], count + 1
    out[:] = total
    steps[()] = count


@kernel
def normed_product(a: f16[M, 40], b: f16[40, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        acc = tw.zeros(m, N)
        for k in tiles(40):
            acc += a[m, k] @ b[k, :]
        out[m, :] = acc / acc.sum(N)


def test_a_carried_row_whose_positions_never_meet_has_no_limit(compiled):
    ramp = np.arange(16385, dtype=np.float32)
    total, steps = compiled(decaying_row)(np.stack([4 * ramp, 2 * ramp, ramp]))
    np.testing.assert_array_equal(total, 3 * ramp)
    assert steps == 3
    shares = compiled(normed_product)(np.ones((3, 40), np.float16), np.ones((40, 512), np.float16))
    np.testing.assert_array_equal(shares, np.full((3, 512), 1 / 512))


Wide = tw.Dim("Wide", one_of=(128,))


@kernel(grad=True)
def attention(q: f32[M, Wide], k: f32[N, Wide], v: f32[N, Wide], out: Out[f32[M, Wide]]):
    for m in grid(tiles(M)):
        query = q[m, :]
        peak, total, acc = tw.full(f32.min, m), tw.zeros(m), tw.zeros(m, Wide)
        for n in tiles(N):
            scores = query @ k[n, :] / Wide
            higher = tw.maximum(peak, scores.max(n))
            weights, fade = tw.exp(scores - higher), tw.exp(peak - higher)
            peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights @ v[n, :]
        out[m, :] = acc / total


@pytest.mark.full
def test_a_gradient_that_keeps_wide_tiles_shrinks_to_one_fragment(compiled):
    case = Case("attention", "", attention, lambda d: (d.floats(19, 128), d.floats(21, 128), d.floats(21, 128)), None)
    check_gradients(case, compiled)
    assert any("threadgroup(32)" in each.source for each in tw.printed_kernels(attention.derived[1], "msl"))
