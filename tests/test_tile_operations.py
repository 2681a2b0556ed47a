"""`Fold`, `Take` and `Sort` keep their meaning in each form that the core gives them. All run on the interpreter."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Out, axis, dims, f32, f64, grid, i32, ir, jit, kernel, passes, tiles
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel.passes.across.expand import expand_tile_operations
from tilewheel.passes.bounds import check_indices
from tilewheel.passes.split import Capacity, split_long_loops
from tilewheel.passes.steps import map_programs
from tilewheel.testing import check
from tilewheel.testing.kernels import values

M, N = dims("M N")
ALL = ("fold", "take", "sort")
CASES = [case for case in values.CASES if case.feature in ("at", "general scans", "sorting")]


def streamed(program):
    return passes.stream_axes(program, passes.unbounded_axes(program))[0]


FORMS = {
    "plain": lambda traced: expand_tile_operations(traced, ()),
    "in registers": lambda traced: map_programs(expand_tile_operations(check_indices(traced), ALL, 16384), streamed),
    "split": lambda traced: split_long_loops(expand_tile_operations(traced, ALL), Capacity(64, is_eager=True)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", [case for case in CASES if case.name != "row_scans-long"], ids=str)
def test_each_form_keeps_the_meaning(case, form, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jit, "trace", lambda *args, **named: ir.verify_sequence(FORMS[form](trace(*args, **named))))
        changed = tw.interpret(case.kernel, tile=512 if case.feature == "sorting" else 32)
        results = case.call(changed)
    check(case, lambda **_: results)


def test_the_plain_form_has_none_of_them():
    for each in dict.fromkeys(case.kernel for case in CASES):
        programs = FORMS["plain"](trace(each)).programs
        assert not any(ir.nodes_of(program, ir.Fold, ir.Take, ir.Sort) for program in programs)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["row_scans", "selective_scan", "products", "suffixes", "variances", "soft_peaks"])
def test_a_scan_passes_through_no_memory_and_needs_no_check(name, target):
    sequence = prepare(trace(getattr(values, name)), find_target(target)[1], splits=False)
    assert not sequence.program.shared and not ir.nodes_of(sequence.body, ir.Allocate) and not sequence.faults


def test_few_long_rows_are_scanned_in_parts():
    sequence = prepare(trace(values.products), find_target("cuda")[1])
    assert [bool(ir.nodes_of(program, ir.Fold)) for program in sequence.programs] == [True] * 3


@pytest.mark.parametrize("target", ["cpu:generic", "msl"])
def test_at_keeps_the_sign_of_zero(target):
    @kernel
    def last_product(x: f32[M, N], out: Out[f32[M]]):
        for m in grid(tiles(M)):
            out[m] = x[m, :].cumprod(N).at(N, N - 1)

    assert np.signbit(tw.compile(last_product, target, simulate=target == "msl")(np.float32([[0, 2, -1]]))).all()


def test_numbers_take_the_width_that_they_reach():
    @kernel
    def widths(x: i32[N], powers: Out[f64[N]], sums: Out[f64[N]]):
        n = axis(N)
        powers[n], sums[n] = tw.full(0.1, n).cumprod(n), x[n].cumsum(n, reverse=True)

    powers, sums = tw.interpret(widths)(np.full(3, 2**30, "i"))
    np.testing.assert_allclose(powers, [0.1, 0.01, 0.001], 1e-15)
    assert sums.tolist() == [3 * 2**30, 2**31, 2**30]
