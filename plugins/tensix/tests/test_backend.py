"""The public face: printing, fills, options and refusals."""

import re
from dataclasses import replace

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_tensix as tensix
from tilewheel import Accumulate, Out, dims, f32, f64, grid, i32, kernel, tiles
from tilewheel.cli import main
from tilewheel_tensix import Constant, External, Ramp, Random, SpatialLowerError, TensixBackend, Zeros
from tilewheel_tensix.fills import generate

M, N = dims("M N")
SHAPE = {"M": 40, "N": 70, "T": tw.bf16}


@kernel
def doubles(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n].to(f64) * 2


@kernel
def tallies(x: i32[N], counts: Accumulate[i32[4]]):
    for n in grid(tiles(N)):
        tw.atomic_add(counts[x[n]], 1)


@kernel
def carries_rows(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        row = x[m, :]
        for _ in range(M):
            row = row * row
        out[m, :] = row


@kernel
def awkward(int: f32[N], größe: f32[N], rows: Out[f32[N]], core_x: f32 = 2.0):
    for at in grid(tiles(N)):
        π = int[at] + größe[at]  # */ \
        rows[at] = π * core_x


def test_printed_kernels_do_not_depend_on_fills(examples, lowered):
    backend = TensixBackend(tensix.chip())
    external = lowered(examples.rms_norm, **SHAPE)
    filled = lowered(examples.rms_norm, fills={"x": Random(1), "weight": Ramp()}, scalars={"eps": 0.1}, **SHAPE)
    kernels = backend.printed_kernels(external)
    assert [each.fill for each in external.operands] == [External()] * 3
    assert [each.role for each in kernels] == ["reader", "compute", "writer"]
    assert kernels == backend.printed_kernels(filled) == tw.printed_kernels(examples.rms_norm, "tensix", **SHAPE)
    assert backend.compute_kernel_source(external) == kernels[1].source
    assert backend.lower(external) == backend.lower(filled)
    assert isinstance(backend, tensix.SpatialBackend)


def test_the_host_program_refuses_what_it_cannot_reproduce(examples, lowered):
    for method in (TensixBackend().print_host, TensixBackend().lower_tensix):
        with pytest.raises(SpatialLowerError, match="data of `weight`, whose fill is External"):
            method(lowered(examples.rms_norm, fills={"x": Zeros()}, scalars={"eps": 0.1}, **SHAPE))
        with pytest.raises(SpatialLowerError, match="a value for the scalar `eps`"):
            method(lowered(examples.rms_norm, fills={"x": Zeros(), "weight": Zeros()}, **SHAPE))


SCALED = """
from tilewheel import *
@kernel
def scaled(x: f32[4], out: Out[f32[4]], by: f32, plus: f32 = 0.25):
    out[:] = x[:] * by + plus
"""


def test_a_bundle_takes_a_scalars_default_or_refuses(tmp_path, capsys):
    (tmp_path / "kernels.py").write_text(SCALED)
    command = ["print", str(tmp_path / "kernels.py"), "-t", "tensix", "--bundle", str(tmp_path / "out")]
    assert main(command) == 1 and "needs a value for the scalar `by`" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--set", "by=2"]) == 0
    assert "0x40000000, 0x3e800000}" in (tmp_path / "out/host.cpp").read_text()


def test_the_golden_is_the_interpreters(examples, lowered):
    program = lowered(examples.add, fills={"a": Ramp(), "b": Constant(2)}, N=300, T=f32)
    golden = re.search(r"golden_out_ = \{(.*?)\}", TensixBackend().print_host(program), re.DOTALL)[1]
    words = np.uint32([int(word, 16) for word in re.findall("0x[0-9a-f]+", golden)])
    np.testing.assert_array_equal(words.view(np.float32), np.arange(300) % 256 / 256 + 2)


def test_random_fills_repeat_and_differ_by_seed():
    first, again, other = (generate(Random(seed), f32, (50, 40)) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).mean() > 0.9
    assert first.min() == -0.5 and 1.4 < first.max() < 1.5 and 0.4 < first.mean() < 0.6


def test_printed_text_does_not_grow_with_the_shape(examples):
    def lines(size):
        kernels = tw.printed_kernels(examples.matmul, "tensix", M=size, K=size, N=size, T=tw.bf16)
        return sum(each.source.count("\n") for each in kernels)

    assert lines(2**16) <= lines(4096) + 12 < 300


@pytest.mark.parametrize("arch", ["wormhole", "blackhole"])
def test_a_large_product_fills_the_chip_and_shares_its_operands(arch, examples, lowered):
    program = lowered(examples.matmul, arch, M=4096, K=4096, N=4096, T=tw.bf16)
    assert program.busy_cores >= 0.9 * program.target.cores
    assert 1 <= tensix.dram_bytes(program) / (3 * 4096**2 * 2) <= 4


def test_a_chain_stays_in_the_destination_registers(examples, lowered):
    program = lowered(examples.linear_gelu, M=64, K=64, N=64, T=tw.bf16)
    assert {each.name for each in program.buffers if each.producer == "compute"} == {"cb_acc_", "cb_out_"}


def test_the_matmul_shortcut():
    source = tensix.compile_to_tenstorrent_matmul(100, 64, 70, tw.bf16)
    assert "matmul_tiles(" in source and "void kernel_main()" in source
    assert source == tensix.compile_to_tenstorrent_matmul(100, 64, 70, "bf16")
    with pytest.raises(SpatialLowerError, match="no matrix product of f64"):
        tensix.compile_to_tenstorrent_matmul(32, 32, 32, f64)


def test_the_authors_names_stay_harmless():
    for each in tw.printed_kernels(awkward, "tensix", N=5):
        assert each.source.isascii() and "\\\n" not in each.source and "*/" not in each.source


def test_refusals_point_at_the_line(examples):
    for chosen, fixed, message, text in (
        (examples.histogram, {"N": 9}, "has no threads", "threads(256)"),
        (tallies, {"N": 9}, "has no atomics", "atomic_add"),
        (doubles, {"N": 9}, "has no f64", ".to(f64)"),
        (carries_rows, {"M": 9, "N": 50_000}, "KiB of L1", "row"),
    ):
        with pytest.raises(SpatialLowerError, match=f"tensix:blackhole .*{message}") as caught:
            tw.printed_kernels(chosen, "tensix:blackhole", **fixed)
        assert isinstance(caught.value, tw.LowerError) and caught.value.hint
        assert text in caught.value.location.text or "range" in caught.value.location.text


def test_an_open_extent_is_refused(examples, lowered):
    with pytest.raises(SpatialLowerError, match="`N` is not fixed"):
        lowered(examples.add, T=f32)


@pytest.mark.parametrize(
    "options",
    [
        {"core": 1},
        {"cores": [9, 8]},
        {"cores": 4},
        {"cores": [0, 1]},
        {"multicast": 1},
        {"tiles": {"n": 0}},
        {"scalars": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, examples):
    with pytest.raises(tw.ConfigError, match=next(iter(options))):
        tw.printed_kernels(examples.add, "tensix", options, N=9, T=f32)


def test_bad_names_are_listed(examples, lowered):
    with pytest.raises(tw.ConfigError, match="wormhole, blackhole"):
        tensix.chip("grayskull")
    with pytest.raises(tw.ConfigError, match="it has a, b, out"):
        lowered(examples.add, fills={"c": Zeros()}, N=9, T=f32)
    with pytest.raises(tw.ConfigError, match="is no fill"):
        lowered(examples.add, fills={"a": 0}, N=9, T=f32)
    with pytest.raises(tw.ConfigError, match="only tensix:wormhole"):
        tw.compile(examples.add, "tensix:blackhole", simulate=True)


@tw.kernel
def two_copies(x: f32[40], y: f32[40], first: tw.Out[f32[40]], second: tw.Out[f32[40]]):
    first[:] = x[:]
    second[:] = y[:]


def test_fewer_circular_buffers_are_shared_harder(lowered):
    roomy = lowered(two_copies)
    count = len(roomy.allocations)
    tight = tensix.lower_to_spatial(roomy.source, replace(roomy.target, circular_buffers=count - 1))
    assert len(tight.allocations) < count
