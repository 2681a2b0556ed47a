"""Which kernels a program gets, and what keeps their loads in flight. None of it needs a GPU."""

import math
import runpy
from pathlib import Path

import pytest
from tilewheel import Out, bf16, dims, exp, f64, grid, ir, kernel, padded, tiles, zeros
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel_cuda.chips import find_target, machine, read_settings
from tilewheel_cuda.pipeline import pipelined_launches
from tilewheel_simt import Rehearsal, plan, visits

SIMT = runpy.run_path(str(Path(__file__).parents[2] / "simt/tests/simt_cases.py"))
KERNELS = SIMT["PLAIN"] | SIMT
TARGET = find_target("sm_90a")
L, C, K = dims("L C K")


def planned(name, step=-1):
    """The last program is the one that no pass has split."""
    program = prepare(trace(KERNELS[name]), TARGET).programs[step]
    return program, plan(program, machine(TARGET, TARGET.chips[0], read_settings({})))


def taken(program, kernels, *extents):
    return Rehearsal(program, dict(zip((dim.name for dim in program.dims), extents, strict=True))).first(kernels)


@pytest.mark.parametrize("name", ["peeled", "unit_rows"])
def test_a_transposed_row_is_held_only_in_a_tile_of_about_its_length(name):
    cases = [each.schedule.case for each in planned(name)[1]]
    limits = [most for case in cases if case.transposed for most in case.limits.values()]
    assert limits == sorted(limits) and limits[0] <= 32 and limits[-1] == 1024


def test_only_small_calls_take_the_kernel_for_them(monkeypatch):
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    program, kernels = planned("laplacian")
    small, large = taken(program, kernels, 9, 524), taken(program, kernels, 8192, 8192)
    assert large.schedule.case.is_aligned and not small.schedule.case.is_aligned


@pytest.mark.parametrize("length", [200, 1000, 9000])
def test_a_small_call_loops_over_a_row_of_any_length_in_a_few_steps(monkeypatch, length):
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    program, kernels = planned("sign_changes")
    sizes = taken(program, kernels, 64, length).schedule.sizes
    assert length <= 4 * max(size for axis, size in sizes.items() if axis.name == "n")


@kernel
def densities(at: f64[L], x: f64[K], out: Out[f64[L]]):
    for n in grid(tiles(L)):
        out[n] = exp(-((at[n] - x[:]) ** 2)).sum(K)


def test_a_few_hundred_costly_rows_get_a_block_each(monkeypatch):
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    program = prepare(trace(densities), TARGET).programs[-1]
    kernels = plan(program, machine(TARGET, TARGET.chips[0], read_settings({})))
    assert taken(program, kernels, 384, 512).schedule.threads >= 128


@pytest.mark.parametrize(("length", "widest"), [(16, 16), (12, 4), (28, 4), (13, 1)])
def test_a_short_row_moves_in_the_widest_vectors_that_divide_it(length, widest):
    program, kernels = planned("looked_up")
    extents = ({"N": length}.get(dim.name, 1 << 20) for dim in program.dims)
    assert max(taken(program, kernels, *extents).schedule.vectors.values()) == widest


def test_narrow_rows_of_a_histogram_share_a_tile_however_they_are_spelt():
    program, kernels = planned("counts_by_row")
    sizes = {axis.name: size for axis, size in taken(program, kernels, 4096, 192, 16).schedule.sizes.items()}
    assert sizes["m"] > 1 and sizes["n"] <= 256


def test_pixels_in_planes_are_written_as_whole_rows():
    assert any(each.schedule.case.transposed and each.schedule.case.packed for each in planned("stretched")[1])


def test_a_remainder_that_fits_32_bits_is_taken_in_those():
    assert all("mod_u32" in each.source and "mod_i64" not in each.source for each in planned("stretched")[1])


def test_a_narrow_transposed_batch_is_read_in_vectors():
    schedules = [each.schedule for each in planned("batch_energies", 0)[1] if each.schedule.case.transposed]
    assert schedules[0].case.is_aligned and max(schedules[0].vectors.values()) == 8


def test_the_loads_of_a_pooling_window_together_count_as_reading_all_of_their_input():
    program, _ = planned("max_pool")
    rehearsal = Rehearsal(program, {dim.name: 60 for dim in program.dims})
    ((operand, factors),) = visits(program).items()
    assert math.prod(rehearsal[each] for each in factors) >= 0.9 * math.prod(rehearsal.shape(operand))


def test_the_loop_that_writes_a_part_has_no_barrier():
    program, kernels = planned("unit_rows", 1)
    assert len(program.grid.levels) == 2 and ir.nodes_of(program, ir.Store)
    for source in (each.source for each in kernels if not each.schedule.case.transposed):
        assert "__syncthreads" not in source.rpartition("for (u32 step")[2]


def test_only_the_last_pass_of_a_split_reads_past_the_cache():
    assert "__ldcs" in planned("column_energies", 0)[1][0].source
    assert "__ldcs" not in planned("unit_rows", 0)[1][0].source


def test_masked_narrow_loads_take_no_branch():
    assert "tw_load_if<bf16>" in planned("middle_sum")[1][-1].source


def test_a_short_loop_takes_the_kernel_for_small_calls_only_if_they_are_smaller_still(monkeypatch):
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    program, kernels = planned("smoothed")
    small = taken(program, kernels, 4, 256, 8)
    assert small is kernels[0] and taken(program, kernels, 64, 512, 64) is small
    assert taken(program, kernels, 64, 512, 8) is not small


@pytest.mark.parametrize(
    ("name", "extents", "copies"),
    [
        ("byte_counts", (64, 4096), 1),
        ("byte_counts", (8, 4096), 0),
        ("counts_by_row", (512, 256, 256), 1),
        ("counts_by_row", (512, 256, 512), 0),
        ("weighted_counts", (1 << 18, 16), 0),
        ("weighted_counts", (1 << 19, 4096), 1),
    ],
)
def test_only_integer_adds_go_to_shared_memory_sooner_where_the_cells_are_few(name, extents, copies):
    program, kernels = planned(name)
    assert len(taken(program, kernels, *extents).schedule.program.shared) == copies


@pytest.mark.parametrize(("adds", "cells", "tables"), [(1 << 22, 50_000, 1), (1 << 21, 50_000, 0), (1 << 22, 4096, 0)])
def test_only_many_adds_into_many_cells_take_a_table(adds, cells, tables):
    program, kernels = planned("weighted_counts")
    assert len(taken(program, kernels, adds, cells).schedule.case.combined) == tables


@kernel
def windowed(x: bf16[L, C], w: bf16[3, C, K], out: Out[bf16[L, K]]):
    for n, k in grid(tiles(L), tiles(K)):
        total = zeros(n, k)
        for tap in range(3):
            for c in tiles(C):
                total += padded(x, 0)[n + tap - 1, c] @ w[tap, c, k]
        out[n, k] = total


def test_no_pipeline_that_loads_a_side_by_cells_competes_with_those_that_copy_it():
    program, chip, settings = prepare(trace(windowed), TARGET).programs[-1], TARGET.chips[0], read_settings({})
    launches = pipelined_launches(program, machine(TARGET, chip, settings), chip, settings)
    assert launches and all({0, 1} <= {each.operand for each in launch.maps} for launch in launches)


@pytest.mark.parametrize(("name", "has_turns"), [("ragged_attention", True), ("recentred_attention", False)])
def test_warpgroups_take_turns_only_in_a_loop_in_which_they_never_meet(name, has_turns):
    each = runpy.run_path(str(Path(__file__).with_name("test_gpu_kernels.py")))[name]
    program, chip, settings = prepare(trace(each), TARGET).programs[-1], TARGET.chips[0], read_settings({})
    sources = [x.kernel.source for x in pipelined_launches(program, machine(TARGET, chip, settings), chip, settings)]
    assert any("tw_wgmma_await<1>" in source and "tw_meet(1, 256)" in source for source in sources)
    assert any("tw_pass(" in source for source in sources) == has_turns
