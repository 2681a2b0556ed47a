import itertools
import subprocess
import sys

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_dm as dm
from tilewheel import Accumulate, InOut, Out, atomic_add, bf16, dims, f32, f64, grid, i32, indices, kernel, tiles

M, N, K = dims("M N K")
SLICE = 512 * 1024


@pytest.mark.parametrize(
    ("name", "fixed", "slice_bytes"),
    [
        ("rms_norm", {"M": 37, "N": 203, "T": bf16}, SLICE),
        ("linear_gelu", {"M": 70, "K": 75, "N": 301, "T": f32}, 256),
        ("causal_attention", {"B": 2, "H": 3, "S": 40, "D": 64, "T": bf16}, 128),
    ],
)
def test_the_transfers_move_every_element_to_where_its_mapping_says(examples, planned, name, fixed, slice_bytes):
    plan = planned(getattr(examples, name), {"slice_bytes": slice_bytes}, **fixed)
    device, rng, expected = dm.Device(), np.random.default_rng(0), {}

    def contents(buffer):
        expected[buffer] = rng.integers(1, 200, tuple(buffer.mapping.axes.values())).astype(buffer.dtype.numpy)
        return expected[buffer].copy()

    done = []
    for transfer in plan.replay(device, contents, step=1):
        done.append(transfer)
        source, destination = transfer.source, transfer.destination
        tensor, axes = destination.on(device), source.mapping.axes
        indices, is_moved = tensor.mapping.indices()
        for axis in transfer.steps:
            is_moved &= indices.setdefault(axis, np.ones(is_moved.shape, int)) == 1
        cells = tensor.memory.read(tensor.addresses).view(tensor.dtype.numpy)[:, : tensor.element.size].ravel()
        assert is_moved.sum() >= np.prod([size for axis, size in axes.items() if axis not in transfer.steps])
        np.testing.assert_array_equal(cells[is_moved], expected[source][tuple(indices[a][is_moved] for a in axes)])
        expected[destination] = tensor.view().read()
    assert done == plan.transfers and len(done) >= 4
    assert plan.slice_bytes <= slice_bytes
    assert any(transfer.steps for transfer in done) == (slice_bytes < SLICE)


@kernel
def moves_rows(table: f32[M, N], origins: i32[K], places: i32[K], out: InOut[f32[M, N]], plain: InOut[f32[M, N]]):
    for k in grid(tiles(K)):
        out[places[k], :] = 2 * table[origins[k], :]
        plain[origins[k], :] = table[k, :]


def test_gathers_and_scatters_are_replayed(planned):
    plan, device, rng = planned(moves_rows, M=37, N=13, K=11), dm.Device(), np.random.default_rng(0)

    def contents(buffer):
        shape = tuple(buffer.mapping.axes.values())
        values = rng.permutation(37)[:11] if buffer.dtype is i32 else rng.normal(1, 1, shape)
        return values.astype(buffer.dtype.numpy)

    def rows(buffer):
        values = buffer.on(device).view().read()
        return values.T if values.shape[0] == 13 else values

    seen = []
    for event in plan.replay(device, contents):
        if isinstance(event, dm.IndexedTransfer):
            source, found, index = map(rows, (event.source, event.destination, event.index))
            expected = rows(event.initial) if event.initial else source[index]
            if event.initial:
                expected[index] = source
            np.testing.assert_array_equal(found, expected)
            seen.append((str(event).split()[0], event.source.is_in_dm))
    assert sorted(seen) == [("dma_gather", False), ("dma_scatter", False), ("dma_scatter", True)]


def test_indices_that_are_arguments_are_checked_off_the_chip(examples):
    tcl, plan = tw.printed_kernels(moves_rows, "dm", M=37, N=13, K=11)
    assert "faults" not in tcl.source and plan.source.count("the launcher checks") == 2


@kernel
def regroups(x: f32[M, N], out: Out[f32[M // 3, 3 * N]]):
    for m in grid(tiles(M)):
        out[m // 3, m % 3 * N + indices(N)] = x[m, :] + 1


def test_a_divided_tile_needs_no_scatter(planned):
    assert "scatter(" not in dm.print_tcl(planned(regroups, M=36, N=13))


def test_a_mask_on_a_dot_takes_no_pass_of_its_own(examples, planned):
    plan = planned(examples.causal_attention, B=1, H=8, S=512, D=64, T=bf16)
    passes = [each for each in plan.block if each.reads and each.reads[0].size == 8 * 512 * 512]
    # The maximum, the exponential, the sum, the rounding and the second dot, which reads only its divisor besides.
    assert len(passes) == 5 and len(passes[-1].reads) == 3


def test_addresses_are_reused_but_never_shared(examples, planned):
    plan = planned(examples.causal_attention, B=1, H=8, S=512, D=64, T=bf16)
    buffers = [each for each in plan.buffers if each.is_in_dm]
    assert plan.slice_bytes < sum(each.bytes for each in buffers)
    for a, b in itertools.combinations(buffers, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.address + a.bytes <= b.address or b.address + b.bytes <= a.address


def test_a_matmul_that_fits_is_spread_over_every_slice(examples, planned):
    plan = planned(examples.matmul, M=4096, K=4096, N=4096, T=bf16)
    assert plan.slice_bytes == 3 * 4096**2 * 2 // 512
    assert " for " not in dm.print_tcl(plan)


def test_the_plan_decides_the_loops_and_the_layouts(examples, planned):
    plan = planned(examples.matmul, M=16384, K=16384, N=16384, T=bf16)
    tcl = dm.print_tcl(plan)
    assert plan.slice_bytes <= SLICE
    assert "m: 16384 in parts of" in str(plan) and " = for " in tcl
    assert "b_hbm: dram([Broadcast] | [NStep_1, " in tcl
    assert "N_1 @ 204" in dm.print_tcl(planned(examples.softmax, M=37, N=203, T=f32))


def test_an_f32_dot_stays_off_the_engine_that_would_round_it(examples, planned):
    for dtype, tactic in ((f32, "EinsumByVe"), (tw.f16, "EinsumByVe"), (bf16, "EinsumByDpe")):
        assert f"tk.{tactic}(" in dm.print_tcl(planned(examples.matmul, M=8, K=8, N=8, T=dtype))


@kernel
def count(x: i32[N], out: Accumulate[i32[4]]):
    for n in grid(tiles(N)):
        atomic_add(out[x[n]], 1)


@kernel
def doubles(x: f64[N], out: Out[f64[N]]):
    out[:] = x[:]


@kernel
def repeats(x: f32[N], out: Out[f32[N]], times: i32):
    y = x[:]
    for _ in range(times):
        y = y * y
    out[:] = y


@kernel
def sorts(x: f32[N], out: Out[f32[N]]):
    out[:] = x[:].sort(N)


@kernel
def best(x: f32[N], out: Out[f32[3]]):
    j = tw.axis(3)
    out[j] = x[:].topk(N, j)[0]


def test_refusals_point_to_their_line(examples):
    refusals = [
        (sorts, {"N": 99}, "has no u64, in which a long sort", "sort(N)"),
        (best, {"N": 9000}, "has no atomics, with which topk", "topk(N, j)"),
        (examples.histogram, {"N": 99}, "has no threads", "threads(256)"),
        (count, {"N": 9}, "has no atomics", "atomic_add"),
        (doubles, {"N": 9}, "has no f64", "x: f64[N]"),
        (repeats, {"N": 9}, "needs a bound at build time", "range(times)"),
        (examples.softmax, {"M": 4, "N": 2**28, "T": f32}, "cannot fit this in data memory", "e.sum(N)"),
        (examples.matmul, {"M": 2**18, "K": 2**18, "N": 2**18, "T": bf16}, "48 GiB of HBM", "def matmul"),
    ]
    for refused, fixed, limit, line in refusals:
        with pytest.raises(tw.LowerError, match=f"dm:rngd .*{limit}") as caught:
            tw.printed_kernels(refused, "dm", **fixed)
        assert caught.value.hint and line in caught.value.location.text


@pytest.mark.parametrize(
    "options", [{"tile": 8}, {"edf": "yes"}, {"slice_bytes": SLICE + 8}, {"max_steps": 0}, {"scalars": {"times": 0.5}}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(tw.ConfigError, match=next(iter(options))):
        tw.printed_kernels(repeats, "dm", options, N=8)


def test_missing_tools_name_the_command(examples, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWHEEL_DM_HOME", str(tmp_path))
    monkeypatch.setattr(dm, "shared_session", dm.Session)
    with pytest.raises(tw.ConfigError, match="run tilewheel-dm-setup"):
        tw.compile(examples.softmax, "dm", simulate=True)(np.ones((2, 2), "f"))


def test_print_shows_the_tcl_and_the_plan_alike_in_every_process(examples):
    file, fixed = examples.softmax.function.__code__.co_filename, {"M": 99, "N": 65}
    command = [sys.executable, "-m", "tilewheel", "print", f"{file}:softmax", "--target", "dm", "--set", "T=f32"]
    output = subprocess.check_output([*command, *(f"{k}={v}" for k, v in fixed.items())], text=True)
    tcl, plan = tw.printed_kernels(examples.softmax, "dm", T=f32, **fixed)
    assert tcl.source in output and plan.source in output
    assert "to_dm x_" in plan.source and "to_hbm" in plan.source
