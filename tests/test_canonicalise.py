"""The spellings of one job get one form on a GPU, and keep their values."""

import itertools

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, bf16, dims, f32, full, grid, inf, ir, kernel, maximum, tiles, zeros
from tilewheel.frontend import trace
from tilewheel.passes.canonicalise import prefer_tiles

B, K, M, N = dims("B K M N")
SHAPES = (3, 5, 37), (1, 2, 1), (0, 4, 6), (4, 3, 0), (40, 0, 2)


@pytest.fixture
def canonical(monkeypatch):
    monkeypatch.setattr("tilewheel.jit.trace", lambda *given, **named: prefer_tiles(trace(*given, **named)))
    return lambda source: tw.interpret(source, tile=4)


def form(source):
    (program,) = prefer_tiles(trace(source, {})).programs
    loops = [type(loop.over) for loop in ir.nodes_of(program, ir.Loop)]
    return [type(level) for level in program.grid.levels], loops, len(ir.nodes_of(program, ir.Dot))


def data(*shape):
    return np.random.default_rng(0).normal(1, 2, shape).astype("f")


@pytest.mark.parametrize(("rows", "planes"), [*itertools.product((range, tiles), repeat=2)])
def test_nested_reductions(canonical, rows, planes):
    @kernel
    def peaks(x: f32[B, M, N], peak: Out[f32[M]], total: Out[f32[M]]):
        for m in grid(rows(M)):
            best, sum_ = -inf, 2.0
            for b in planes(B):
                for n in tiles(N):
                    over = (b, n) if planes is tiles else (n,)
                    best, sum_ = maximum(best, x[b, m, n].max(*over)), sum_ + x[b, m, n].sum(*over)
            peak[m], total[m] = best, sum_

    assert form(peaks) == ([ir.Tiles], [ir.Tiles] * 2, 0)
    for x in itertools.starmap(data, SHAPES):
        peak, total = canonical(peaks)(x)
        np.testing.assert_array_equal(peak, x.max((0, 2), initial=-np.inf))
        np.testing.assert_allclose(total, 2 + x.sum((0, 2)), 1e-5)


def test_a_sum_over_the_grid_divides_once_and_is_zero_with_no_terms(canonical):
    @kernel
    def means(x: f32[B, M, N], mean: Accumulate[f32[M]]):
        for b, m, n in grid(range(B), tiles(M), tiles(N)):
            mean[m] += 2 * x[b, m, n].sum(n) / B / N

    assert form(means) == ([ir.Tiles], [ir.Tiles] * 2, 0)
    for x in itertools.starmap(data, SHAPES):
        np.testing.assert_allclose(canonical(means)(x), 2 * x.sum((0, 2)) / max(len(x) * x.shape[2], 1), 1e-5)


def test_a_factor_that_changes_stays_in_the_sum(canonical):
    @kernel
    def weighted(x: f32[B, N], weights: f32[B], out: Accumulate[f32[N]]):
        for b, n in grid(range(B), tiles(N)):
            out[n] += x[b, n] * weights[b] / 4

    x, weights = data(9, 7), data(9)
    np.testing.assert_allclose(canonical(weighted)(x, weights), weights @ x / 4, 1e-5)


@pytest.mark.parametrize("depth", [range, tiles])
def test_a_sum_of_products_is_a_dot_of_narrow_sides(canonical, depth):
    @kernel
    def product(a: bf16[M, K], b: bf16[K, N], out: Out[f32[M, N]]):
        for m, n in grid(tiles(M), tiles(N)):
            total = zeros(m, n)
            for k in depth(K):
                total += (a[m, k] * b[k, n]).sum(k) if depth is tiles else a[m, k] * b[k, n]
            out[m, n] = total

    (dot,) = ir.nodes_of(prefer_tiles(trace(product, {})).programs[0], ir.Dot)
    assert dot.left.dtype is dot.right.dtype is bf16
    for m, k, n in SHAPES:
        a, b = data(m, k).astype(bf16.numpy), data(k, n).astype(bf16.numpy)
        np.testing.assert_allclose(canonical(product)(a, b), a.astype("f") @ b.astype("f"), 1e-5, 1e-5)


def test_a_recurrence_keeps_its_order():
    @kernel
    def fading(x: f32[M, N], out: Out[f32[N]]):
        for n in grid(tiles(N)):
            state = full(1.0, n)
            for m in range(M):
                state = maximum(state * 0.5, x[m, n])
            out[n] = state

    assert form(fading) == ([ir.Tiles], [ir.Range], 0)


@pytest.mark.parametrize("is_centred", [False, True])
def test_loops_over_one_input_are_joined_unless_one_needs_the_other(canonical, is_centred):
    @kernel
    def moments(x: f32[M, N], total: Out[f32[M]], squares: Out[f32[M]]):
        for m in grid(tiles(M)):
            first = zeros(m)
            for n in tiles(N):
                first += x[m, n].sum(n)
            second = full(2.0, m)
            for n in tiles(N):
                second += ((x[m, n] - first if is_centred else x[m, n]) ** 2).sum(n)
            total[m], squares[m] = first, second

    assert form(moments)[1] == [ir.Tiles] * (1 + is_centred)
    for x in (data(5, 37), data(3, 0)):
        total, squares = canonical(moments)(x)
        np.testing.assert_allclose(total, x.sum(1), 1e-5)
        np.testing.assert_allclose(squares, 2 + ((x - is_centred * total[:, None]) ** 2).sum(1), 1e-5)
