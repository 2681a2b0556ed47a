"""Which kernels a program gets, and what keeps their loads in flight. None of it needs a GPU."""

import runpy
from pathlib import Path

import pytest
from tilewheel import ir
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel_cuda.chips import find_target, machine, read_settings
from tilewheel_simt import Rehearsal, plan

SIMT = runpy.run_path(str(Path(__file__).parents[2] / "simt/tests/simt_cases.py"))
KERNELS = SIMT["PLAIN"] | SIMT
TARGET = find_target("sm_90a")


def planned(name, step=-1):
    """The last program is the one that no pass has split."""
    program = prepare(trace(KERNELS[name]), TARGET).programs[step]
    return program, plan(program, machine(TARGET, TARGET.chips[0], read_settings({})))


@pytest.mark.parametrize("name", ["peeled", "unit_rows"])
def test_a_transposed_row_is_held_only_in_a_tile_of_about_its_length(name):
    cases = [kernel.schedule.case for kernel in planned(name)[1]]
    limits = [most for case in cases if case.transposed for most in case.limits.values()]
    assert limits == sorted(limits) and limits[0] <= 32 and limits[-1] == 1024


def test_only_small_calls_take_the_kernel_for_them(monkeypatch):
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    program, kernels = planned("laplacian")
    small, large = (
        Rehearsal(program, dict(zip((dim.name for dim in program.dims), shape, strict=True))).first(kernels)
        for shape in ((9, 524), (8192, 8192))
    )
    assert large.schedule.case.is_aligned and not small.schedule.case.is_aligned


def test_the_loop_that_writes_a_part_has_no_barrier():
    program, kernels = planned("unit_rows", 1)
    assert len(program.grid.levels) == 2 and ir.nodes_of(program, ir.Store)
    for kernel in (each for each in kernels if not each.schedule.case.transposed):
        assert "__syncthreads" not in kernel.source.rpartition("for (u32 step")[2]


def test_only_the_last_pass_of_a_split_reads_past_the_cache():
    assert "__ldcs" in planned("column_energies", 0)[1][0].source
    assert "__ldcs" not in planned("unit_rows", 0)[1][0].source


def test_masked_narrow_loads_take_no_branch():
    assert "tw_load_if<bf16>" in planned("middle_sum")[1][-1].source
