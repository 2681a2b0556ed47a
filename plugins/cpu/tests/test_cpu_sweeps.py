"""A row's maximum and its sums of exponentials are found in one sweep, however they are spelt."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Out, bf16, dims, exp, exp2, f32, grid, inf, ir, kernel, log, log2, maximum, passes, tiles, where

M, N = dims("M N")


def log_sum_exp(row, peak):
    return log(exp(row - peak).sum(N)) + peak


@kernel
def plain(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = log_sum_exp(x[m, :], x[m, :].max(N))


@kernel
def narrow(x: bf16[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = log_sum_exp(x[m, :], x[m, :].max(N))


@kernel
def temperature(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        peak = x[m, :].max(N)
        out[m] = log(exp((x[m, :] - peak) / by).sum(N)) + peak / by


@kernel
def scaled_first(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = log_sum_exp(x[m, :] * by, (x[m, :] * by).max(N))


@kernel
def base_two(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        peak = x[m, :].max(N)
        out[m] = log2(exp2((x[m, :] - peak) * 1.442695).sum(N)) / 1.442695 + peak


@kernel
def clamped(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = log_sum_exp(x[m, :], maximum(x[m, :].max(N), -1e30))


@kernel
def zero_if_masked(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(range(M)):
        peak = x[m, :].max(N)
        out[m] = log_sum_exp(x[m, :], where(peak == -inf, 0, peak))


@kernel
def smoothed(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = log_sum_exp(x[m, :], x[m, :].max(N)) - 0.1 * x[m, :].sum(N) / N


@kernel
def mean_under_softmax(x: f32[M, N], by: f32, out: Out[f32[M]]):
    for m in grid(tiles(M)):
        e = exp(x[m, :] - x[m, :].max(N))
        out[m] = (e * x[m, :]).sum(N) / e.sum(N)


@kernel
def log_softmax(x: f32[M, N], by: f32, out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        gap = x[m, :] - x[m, :].max(N)
        out[m, :] = gap - log(exp(gap).sum(N))


@kernel
def softmax(x: f32[M, N], by: f32, out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        e = exp(x[m, :] - x[m, :].max(N))
        out[m, :] = e / e.sum(N)


@kernel
def scaled(x: f32[M, N], by: f32, out: Out[f32[M, N]]):
    """For benchmarks/cpu_edits.py: the pass that log-softmax adds."""
    for m in grid(tiles(M)):
        out[m, :] = x[m, :] * by


SWEPT = [plain, narrow, temperature, scaled_first, base_two, clamped, zero_if_masked, smoothed, mean_under_softmax]
SWEPT += [log_softmax]


def whole_row_reductions(function):
    """Of the program that is not split, once the pass has run."""
    swept = []
    with passes.observing(lambda name, unit: name == "sweep_exponentials" and swept.append(unit)):
        tw.printed_kernels(function, "cpu")
    (program,) = (each for each in swept if [operand.name for operand in each.operands] == ["x", "out"])
    return [node for node in ir.nodes_of(program, ir.Reduce) if node.over[0].extent is not None]


@pytest.mark.parametrize("function", SWEPT)
def test_one_loop_holds_every_reduction(function):
    assert whole_row_reductions(function) == []


def test_exponentials_that_are_stored_are_not_made_twice():
    assert len(whole_row_reductions(softmax)) == 2


@pytest.mark.parametrize("function", SWEPT)
@pytest.mark.sample(2)
def test_one_sweep_gives_the_values_of_two(function):
    compiled = tw.compile(function, "cpu:generic")
    for length, by in (0, 1), (1, 0.7), (20001, 0.7), (20001, -40):
        x = np.random.default_rng(0).normal(3, 30, (7, length))
        x[0], x[1, :15000], x[2, -1:], x[3, :1], x[4] = -np.inf, -np.inf, np.inf, np.nan, np.sort(x[4])
        x = x.astype((bf16 if function is narrow else f32).numpy)
        np.testing.assert_allclose(compiled(x, by), tw.interpret(function)(x, by), 1e-5, 1e-5)
