"""The conformance cases: calls of kernels that cover the language, which every backend must get right or refuse.

`pytest --pyargs tilewheel.testing --backend NAME` runs them. For tests of your own:

Example:
    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_matches_the_interpreter(case):
        check(case, tw.compile(case.kernel, "mybackend"))
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from tilewheel.checking.case import TOLERANCES, Case, Data, cases, check, check_reference
from tilewheel.checking.gradients import check_gradients
from tilewheel.checking.places import Place, find_place
from tilewheel.interpreter import run as run_program
from tilewheel.testing.kernels import control, dots, examples, memory, numbers, phases, rows, threads, traps, values
from tilewheel.testing.kernels.derived import GRADIENT_CASES
from tilewheel.testing.packages import BuiltPackage, build_package

_FILES = (rows, numbers, dots, memory, control, threads, traps, phases, values)
CASES: tuple[Case, ...] = tuple(case for file in _FILES for case in file.CASES)
example_cases: Callable[[Path], list[Case]] = examples.example_cases

__all__ = [
    "CASES",
    "GRADIENT_CASES",
    "TOLERANCES",
    "BuiltPackage",
    "Case",
    "Data",
    "Place",
    "build_package",
    "cases",
    "check",
    "check_gradients",
    "check_reference",
    "example_cases",
    "find_place",
    "run_program",
]
