"""The CPU backend against the interpreter, on each instruction set that the host has."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel.testing import CASES, Data, check, example_cases

EXAMPLES = example_cases(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py")
ALL_CASES = [*CASES, *EXAMPLES]


def call_with(place, function, /, **arguments):
    return function(**{name: place(value) for name, value in arguments.items()})


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_matches_the_interpreter_and_stays_inside_its_arrays(case, target, between_guard_pages):
    compiled = tw.compile(case.kernel, target)
    for at_end in (True, False):
        check(case, functools.partial(call_with, functools.partial(between_guard_pages, at_end=at_end), compiled))


@pytest.mark.sample(11)
@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_tile_sizes_do_not_matter(case):
    check(case, tw.compile(case.kernel, "cpu:generic", options={"tile": 7}))


@pytest.mark.parametrize("case", [case for case in EXAMPLES if "bf16" in case.name and "matmul" in case.name], ids=str)
def test_the_path_for_bf16_dot_instructions(case, avx512):
    check(case, tw.compile(case.kernel, avx512, options={"emulate_bf16_dot": True}))


@pytest.mark.parametrize("dtype", [tw.f32, tw.bf16])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 9000, 70), (3, 70, 9001), (5, 33, 801), (1100, 700, 801), (7, 5000, 9), (50, 3, 9001), (11, 21, 8999)],
)
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_products_past_every_block_size(target, m, n, k, dtype, order):
    random = np.random.default_rng(m)
    a, b = (
        random.integers(-1, 3, s).astype(dtype.numpy, order=o) for s, o in zip([(m, k), (k, n)], order, strict=True)
    )
    matmul = next(case.kernel for case in EXAMPLES if case.feature == "matmul")
    options = {"emulate_bf16_dot": True} if target == "cpu:avx512" else {}
    exact = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(tw.compile(matmul, target, options)(a, b), exact.astype(dtype.numpy))


@pytest.mark.full
@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_the_cases_in_a_build_that_holds_every_instruction_set(isa):
    script = "import tilewheel.testing as t\nfor case in t.CASES: t.check(case, case.kernel)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TILEWHEEL_CPU_ISA": isa}, check=True)


@pytest.mark.parametrize("depth", [0, 500])
@pytest.mark.parametrize("window", [np.s_[1:-1, 3:51], np.s_[-2:0:-1, :48], np.s_[1:-1, :96:2]])
def test_an_accumulator_that_lies_in_the_output(depth, window):
    case, data = next(case for case in EXAMPLES if case.feature == "linear_gelu"), Data("window")
    arguments = data.floats(19, depth, spread=0.1), data.floats(depth, 48, mean=0.01, spread=0.1), data.floats(48)
    got, expected = np.full((2, 21, 100), np.nan, np.float32)
    tw.compile(case.kernel, "cpu:generic")(*arguments, got[window])
    tw.interpret(case.kernel)(*arguments, expected[window])
    np.testing.assert_allclose(got, expected, 2e-5, 2e-5)
