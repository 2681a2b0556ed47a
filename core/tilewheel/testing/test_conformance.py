"""Every case on the `--backend`: it gives the interpreter's values, or a refusal that it declares."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import tilewheel as tw
from tilewheel.backend.discovery import find_target
from tilewheel.ir import DTYPES
from tilewheel.testing import CASES, GRADIENT_CASES, Case, Place, check, check_gradients, find_place
from tilewheel.testing.features import read_refusals


@pytest.fixture(scope="session")
def place(pytestconfig: pytest.Config) -> Place:
    target = pytestconfig.getoption("--backend")
    if not target:
        pytest.exit(f"name a backend with --backend; there is {', '.join(tw.backends())}", pytest.ExitCode.USAGE_ERROR)
    try:
        find_target(target)
    except tw.ConfigError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    try:
        return find_place(target)
    except tw.ConfigError as error:
        pytest.skip(str(error))


def _remembered(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` once for each set of shapes, since a simulator is slow and a case may be compared twice."""
    results: dict[tuple[tuple[int, ...], ...], Any] = {}

    def call(**arguments: Any) -> Any:
        shapes = tuple(map(np.shape, arguments.values()))
        if shapes not in results:
            results[shapes] = function(**arguments)
        return results[shapes]

    return call


def _outcome(case: Case, place: Place, config: pytest.Config) -> str:
    compiled = functools.cache(place.on_numpy)
    forward = _remembered(compiled(case.kernel))

    def compare(tolerance: float | None) -> None:
        check(case, forward, tolerance=tolerance)
        if case.kernel.grad:
            check_gradients(case, compiled, tolerance)

    try:
        compare(None)
    except AssertionError:
        if case.is_stated or case.name not in config.getoption("--backend-differs"):
            compare(config.getoption("--backend-tolerance"))
        return "differs"
    return "passes"


def _is_declared(message: str, place: Place, config: pytest.Config) -> bool:
    """By an option, or by naming a dtype that the target does not list."""
    _, target = find_target(place.target)
    lacking = {dtype.name for dtype in DTYPES if dtype not in target.dtypes}
    path = config.getoption("--backend-refusals")
    listed = read_refusals(config.invocation_params.dir / path) if path else []
    return (
        not lacking.isdisjoint(re.findall(r"\w+", message))
        or any(phrase and phrase in message for phrase in config.getoption("--backend-refuses"))
        or any(refusal.covers(place.target, message) for refusal in listed)
    )


@pytest.mark.parametrize("case", [*CASES, *GRADIENT_CASES], ids=str)
def test_matches_the_interpreter_or_refuses(case: Case, place: Place, request: pytest.FixtureRequest) -> None:
    largest = request.config.getoption("--backend-largest")
    if (
        largest is not None
        and not case.is_stated
        and sum(np.size(value) for value in case.keywords().values()) > largest
    ):
        pytest.skip(f"has more than {largest} input elements")
    outcome = "FAILS"
    try:
        outcome = _outcome(case, place, request.config)
        if outcome == "differs" and case.name in request.config.getoption("--backend-differs"):
            pytest.xfail("differs, as the backend's docs state")
    except tw.LowerError as error:
        assert error.location is not None and error.hint, "a refusal has a place and a way out"
        if not _is_declared(error.message, place, request.config):
            pytest.fail(f"{error}\nThis refusal is not declared; if it is meant, give --backend-refuses", pytrace=False)
        outcome = "refuses"
        pytest.xfail(f"refused: {error.message}")
    finally:
        request.node.user_properties.append(("conformance", (str(place), case.name, outcome)))
