"""Several loops over one short row run as one step each, and keep their values."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Out, dims, exp, f32, full, grid, i32, ir, kernel, maximum, rsqrt, tiles, zeros
from tilewheel.frontend import trace
from tilewheel.passes.hold import hold_short_rows

M, N = dims("M N")
LONGEST = 40


@kernel
def softmax(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        peak, total = full(f32.min, m), zeros(m)
        for n in tiles(N):
            higher = maximum(peak, x[m, n].max(n))
            peak, total = higher, total * exp(peak - higher) + exp(x[m, n] - higher).sum(n)
        for n in tiles(N):
            out[m, n] = exp(x[m, n] - peak) / total


@kernel
def standardised(x: f32[M, N], out: Out[f32[M, N]], covered: Out[i32[M]]):
    for m in grid(range(M)):
        total, squares, count = 0.0, 1e-3, 0
        for n in tiles(N):
            total, count = total + x[m, n].sum(n), count + n.stop - n.start
        for n in tiles(N):
            squares += ((x[m, n] - total / N) ** 2).sum(n)
        for n in tiles(N):
            if m % 2 == 0:
                out[m, n] = (x[m, n] - total / N) * rsqrt(squares / N)
            else:
                out[m, n] = x[m, n] * n
        covered[m] = count


@kernel
def first_dozen(x: f32[M, N], out: Out[f32[M, 12]]):
    for m in grid(tiles(M)):
        total = zeros(m)
        for n in tiles(12):
            total += tw.padded(x, 1)[m, n].sum(n)
        for n in tiles(12):
            out[m, n] = tw.padded(x, 1)[m, n] - total


@kernel
def centred_columns(x: f32[M, N], out: Out[f32[M, N]]):
    for n in grid(tiles(N)):
        total = zeros(n)
        for m in tiles(M):
            total += x[m, n].sum(m)
        for m in tiles(M):
            out[m, n] = x[m, n] - total / M


def held(source):
    return ir.verify_sequence(hold_short_rows(trace(source), LONGEST))


@pytest.mark.parametrize("shape", [(3, 0), (0, 5), (5, 1), (7, 37), (2, LONGEST), (2, LONGEST + 1)], ids=str)
@pytest.mark.parametrize("source", [softmax, standardised, first_dozen], ids=lambda each: each.__name__)
def test_held_rows_give_the_same_values(source, shape, monkeypatch):
    x = np.random.default_rng(0).normal(1, 2, shape).astype("f")
    expected, sequence = tw.interpret(source, tile=4)(x), held(source)
    monkeypatch.setattr("tilewheel.jit.trace", lambda *_, **__: sequence)
    got = tw.interpret(source, tile=4)(x)
    for own, wanted in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, expected)), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-5, atol=1e-5)


def test_rows_with_infinities_and_nans_stay_as_they_were(monkeypatch):
    x = np.array([[-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, 1]], "f")
    expected, sequence = tw.interpret(softmax)(x), held(softmax)
    monkeypatch.setattr("tilewheel.jit.trace", lambda *_, **__: sequence)
    np.testing.assert_array_equal(tw.interpret(softmax)(x), expected)


def test_an_online_softmax_loads_a_short_row_and_takes_its_exponentials_once():
    short, long = held(softmax).programs
    assert len(ir.nodes_of(short, ir.Load)) == [node.op for node in ir.nodes_of(short, ir.Map)].count("exp") == 1
    assert not ir.nodes_of(short, ir.Loop) and len(ir.nodes_of(long, ir.Loop)) == 2


def test_a_fixed_length_needs_no_second_launch():
    (program,) = held(first_dozen).programs
    assert not ir.nodes_of(program, ir.Loop)


def test_columns_are_not_held():
    (program,) = held(centred_columns).programs
    assert len(ir.nodes_of(program, ir.Loop)) == 2
