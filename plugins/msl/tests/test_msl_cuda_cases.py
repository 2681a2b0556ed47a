"""The larger calls that CUDA's tests make on a GPU, since both backends print through the SIMT layer."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from tilewheel.testing import Data, check

pytest.importorskip("tilewheel_cuda", reason="its test file imports the CUDA backend")

CUDA = runpy.run_path(str(Path(__file__).parents[2] / "cuda/tests/test_gpu_kernels.py"))
# Elements of all the arguments: past the first number a case takes seconds to simulate, and past the second minutes.
QUICK, FEASIBLE = 300_000, 2_500_000


class Shapes(Data):
    """Tells a case's size without filling its arrays."""

    def floats(self, *shape, **settings):
        return np.broadcast_to(np.float32(0), shape)


def feasible_cases():
    for case in (*CUDA["PRODUCTS"], *CUDA["OTHER_DOTS"], *CUDA["ROWS"]):
        size = sum(value.size for value in case.make(Shapes("")) if isinstance(value, np.ndarray))
        if size <= FEASIBLE:
            yield pytest.param(case, marks=[pytest.mark.full] * (size > QUICK), id=str(case))


@pytest.mark.parametrize("case", list(feasible_cases()))
@pytest.mark.sample(5)
def test_matches_the_interpreter(compiled, case):
    check(case, compiled(case.kernel), tolerance=CUDA["TOLERANCES"].get(case.kernel.__name__))
