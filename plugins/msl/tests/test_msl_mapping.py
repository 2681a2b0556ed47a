"""Each way to map work to threads, and the accuracy of sums and of Metal's own functions."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_msl
from tilewheel import Dim, Out, f32, grid, kernel, tiles
from tilewheel.testing import check, check_reference

SIMT_FILE = str(Path(__file__).parents[2] / "simt/tests/simt_cases.py")
SIMT = runpy.run_path(SIMT_FILE)
STENCILS = runpy.run_path(str(Path(__file__).parents[2] / "simt/tests/simt_stencils.py"))
N = Dim("N")


@pytest.mark.parametrize("case", [*SIMT["MAPPED"], SIMT["ATTENTIONS"][-1]], ids=str)
@pytest.mark.sample(2)
def test_matches_the_interpreter(compiled, case):
    (check_reference if case.reference else check)(case, compiled(case.kernel))


@pytest.mark.parametrize("name", SIMT["SMALL"])
@pytest.mark.sample(2)
def test_small_calls(compiled, name, monkeypatch):
    runpy.run_path(SIMT_FILE)["check_small"](name, compiled, monkeypatch)


def test_rows_are_summed_by_key(compiled, monkeypatch):
    monkeypatch.setenv("TILEWHEEL_SPLIT_ALWAYS", "1")
    runpy.run_path(SIMT_FILE)["check_grouped_rows"](compiled, 700, 44)


@pytest.mark.parametrize("is_sorted", [False, pytest.param(True, marks=pytest.mark.full)])
def test_popular_cells_keep_their_accuracy(compiled, is_sorted):
    SIMT["check_popular_cells"](compiled, is_sorted)


@pytest.mark.full
def test_popular_cells_of_two_operands(compiled):
    SIMT["check_popular_pairs"](compiled)


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sample(16)
def test_drawn_stencils(compiled, seed, tmp_path):
    STENCILS["check_stencil"](seed, compiled, tmp_path)


@pytest.mark.parametrize("summing", SIMT["SUMS"], ids=lambda each: each.__name__)
def test_long_sums_of_tenths_with_no_split(compiled, summing, monkeypatch):
    serial = dataclasses.replace(tilewheel_msl.find_target(None), parallelism=1)
    monkeypatch.setattr(tilewheel_msl, "find_target", lambda arch: serial)
    SIMT["check_tenths"](summing, lambda rows: compiled(summing)(np.full((rows, 4), 0.1, "f")).flat[-1], 100_000)


@pytest.mark.parametrize("length", [4, 5000])
def test_a_scaled_row_is_one_number_in_every_pass(compiled, length):
    SIMT["check_huge_rows"](compiled, length)


def test_functions_are_within_four_ulp(compiled):
    @kernel
    def curves(x: f32[N], y: f32[N], a: Out[f32[N]], b: Out[f32[N]], c: Out[f32[N]], d: Out[f32[N]]):
        for n in grid(tiles(N)):
            a[n], b[n], c[n], d[n] = tw.log1p(x[n]), tw.expm1(x[n]), tw.tanh(x[n]), abs(x[n]) ** y[n]

    random = np.random.default_rng(0)
    x = np.r_[random.uniform(-1, 3, 9000), np.exp(random.uniform(-80, 4, 3000))].astype("f")
    y = (random.uniform(-125, 127, len(x)) / np.log2(abs(x))).astype("f")
    wide = x.astype("d")
    for got, want in zip(
        compiled(curves)(x, y), (np.log1p(wide), np.expm1(wide), np.tanh(wide), abs(wide) ** y), strict=True
    ):
        np.testing.assert_array_max_ulp(got, want.astype("f"), 4)
    assert np.signbit(compiled(curves)(*np.float32([[-0.0], [1]]))[:3]).all()
