"""The conformance cases, the examples and random kernels, against the interpreter."""

from pathlib import Path
from random import Random

import pytest
import tilewheel as tw
from tilewheel.testing import CASES, check, example_cases
from tilewheel.testing.random_kernels import random_kernel

EXAMPLES = example_cases(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py")
REFUSALS = {"f64": "msl has no f64", "64-bit atomics": "msl has no atomic add of i64"}
DTYPES = [dtype for dtype in tw.ir.DTYPES if dtype is not tw.f64]


@pytest.mark.parametrize("case", [*CASES, *EXAMPLES], ids=str)
@pytest.mark.sample(3)
def test_matches_the_interpreter(compiled, case):
    if case.feature in REFUSALS:
        with pytest.raises(tw.LowerError, match=REFUSALS[case.feature]):
            case.call(compiled(case.kernel))
    else:
        check(case, compiled(case.kernel))


@pytest.mark.parametrize(
    "options", [{"matrix": "plain"}, {"rows": 32, "columns": 16, "depth": 16}, {"rows": 128, "depth": 64}], ids=str
)
@pytest.mark.parametrize("name", ["matmul-odd_bf16", "causal_attention-ragged"])
def test_options_keep_the_result(compiled, name, options):
    (case,) = [case for case in EXAMPLES if case.name == name]
    check(case, compiled(case.kernel, **options))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 30)) for seed in range(150)])
@pytest.mark.sample(2)
def test_random_kernels(compiled, seed):
    random_kernel(Random(seed), DTYPES, without=["64-bit atomics"]).check(compiled)
