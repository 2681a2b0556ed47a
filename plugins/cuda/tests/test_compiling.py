"""What can be checked with no GPU: every kernel prints, and each matrix path compiles for each architecture."""

import re
import runpy
from pathlib import Path

import pytest
import tilewheel as tw
from tilewheel import Dim, Out, f32, grid, i32, ir, kernel, shared, threads
from tilewheel.frontend import trace
from tilewheel.passes.steps import map_programs
from tilewheel.testing import CASES, Case, check
from tilewheel_cuda.chips import CHIPS, dialect
from tilewheel_cuda.nvrtc import compile_source
from tilewheel_cuda.pipeline.softmax import defer_scales

KERNELS = {case.kernel.__name__: case.kernel for case in CASES}
ONE_TILING = {"rows": 64, "columns": 64, "depth": 64, "cluster": 1, "ping_pong": False}
N = Dim("N")
ON_GPU = runpy.run_path(str(Path(__file__).with_name("test_gpu_kernels.py")))
FULL = pytest.mark.full


def compiled(kernel, arch, options=None, only="", with_last=False, **fixed):
    """With `only`, just the kernels whose names end so, and with `with_last` the general one too.

    The last program is the one that no pass has split.
    """
    variant = next(iter(kernel.signature.variants(fixed)))
    device, _ = tw.printed_kernels(kernel, f"cuda:{arch}", options, **variant)[-2:]
    head, *kernels = device.source.split("// Tiles")
    kept = [text for text in kernels if re.search(rf"{only}\(\n", text) or (with_last and text is kernels[-1])]
    assert kept
    return compile_source("// Tiles".join([head, *kept]), device.name, arch)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.sample(10)
def test_every_kernel_prints_the_same_each_time(name):
    variant = next(iter(KERNELS[name].signature.variants({})))
    assert tw.printed_kernels(KERNELS[name], "cuda:sm_89", **variant) == tw.printed_kernels(
        KERNELS[name], "cuda:sm_89", **variant
    )


# Between them these use every kind of node, and every dtype's conversions.
BROAD = """
    to_integers to_long_integers to_halves to_quarters bit_counts transpose cumsum_rows tiled_argmax scatter_add
    ordered_sums reverse_in_place halve_until_small branches integer_atomics float_atomics exchanging_atomics
    tile_atomics shuffles votes tree_sum product_f64
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=[] if name in BROAD and arch == "sm_75" else FULL)
        for name in KERNELS
        for arch in ("sm_75", "sm_80", "sm_90a", "sm_120a")
    ],
)
def test_compiles(name, arch):
    variant = next(iter(KERNELS[name].signature.variants({})))
    for device in tw.printed_kernels(KERNELS[name], f"cuda:{arch}", **variant)[::2]:
        assert compile_source(device.source, device.name, arch).cubin.startswith(b"\x7fELF")


PATHS = {
    "wmma-f16": ("product_tn", {"T": tw.f16}, {"matrix": "wmma"}, r"wmma\.mma.*k16\.f32\.f32", 75),
    "wmma-bf16": ("product_tn", {"T": tw.bf16}, {"matrix": "wmma"}, r"wmma\.mma.*bf16", 80),
    "wmma-tf32": ("product_tn", {"T": f32}, {"tf32": True}, r"wmma\.mma.*tf32", 80),
    "mma-f16": ("product_tn", {"T": tw.f16}, {"matrix": "mma"}, r"m16n8k16\.row\.col\.f32\.f16", 80),
    "mma-bf16": ("product_nt", {"Any": tw.bf16}, {"matrix": "mma"}, r"m16n8k16\.row\.col\.f32\.bf16", 80),
    "mma-int8": ("product_int8", {}, {"matrix": "mma"}, r"m16n8k32\.row\.col\.s32\.s8", 80),
    "mma-fp8": ("product_nt", {"Any": tw.f8e4m3}, {}, r"m16n8k32\.row\.col\.f32\.e4m3", 89),
    "scaled": ("product_scaled", {}, {}, r"mxf8f6f4\.block_scale", 120),
}


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sample(5)
def test_a_chip_takes_each_path_that_it_has_and_multiplies_plainly_otherwise(path, arch):
    name, fixed, options, instruction, since = PATHS[path]
    ptx = compiled(KERNELS[name], arch, ONE_TILING | options, "pipeline0", with_last=True, **fixed).ptx.decode()
    if CHIPS[arch].capability >= since:
        assert re.search(instruction, ptx)
    elif path != "mma-f16" and (path, arch) != ("scaled", "sm_90a"):  # which scales in f32, and has a path for that
        assert "mma" not in ptx.replace(name, "")


@pytest.mark.parametrize(("name", "limit"), [("tall_tiles", "true"), ("weighted_by_long_sums", "dims[1] <= 16384")])
def test_an_axis_that_streaming_a_fixed_one_would_leave_whole_is_streamed_or_limited(name, limit):
    _, tables = printed(ON_GPU[name])
    assert re.findall("return (.*);", tables.partition("double visits")[0])[-1] == limit


@pytest.mark.parametrize("name", ["chosen_sides", "gathered_flags"])
def test_sides_from_branches_carries_and_booleans_are_pipelined(name):
    assert "wgmma.mma_async" in compiled(ON_GPU[name], "sm_90a", ONE_TILING, "pipeline0").ptx.decode()


def test_an_f32_dot_is_not_tf32_unless_asked():
    assert "tf32" not in tw.printed_kernels(KERNELS["product_tn"], "cuda:sm_90a", T=f32)[-2].source


@pytest.mark.parametrize(
    ("name", "fixed", "only", "instructions"),
    [
        ("matmul", {}, "pipeline0", ["m64n256k16", "multicast::cluster", "setmaxnreg", "tensor.2d.global.shared"]),
        ("linear_gelu", {}, "pipeline2", ["bar.arrive"]),
        ("linear_int8", {}, "pipeline0", ["tensor.2d.shared", "sub.rn.bf16x2", "stmatrix"]),
        ("causal_attention", {"D": 128}, "pipeline0", ["tensor.4d.shared", "wgmma.wait_group.sync.aligned 1"]),
        ("paged_decode", {"D": 128}, "pipeline1", ["cp.async.cg"]),
        ("conv2d", {}, "pipeline1", ["tensor.4d.shared", "multicast::cluster"]),
    ],
)
def test_hopper_pipelines_stay_asynchronous_and_in_registers(examples, name, fixed, only, instructions):
    result = compiled(examples[name], "sm_90a", only=only, T=tw.bf16, **fixed)
    assert all(instruction in result.ptx.decode() for instruction in ["wgmma.mma_async", *instructions])
    assert "serialized" not in result.log
    # A few addresses may spill. The smallest array of these kernels, in local memory, would take 128 bytes.
    assert max(map(int, re.findall(r"(\d+) bytes stack", result.log))) < 128


PRODUCTS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/product_kernels.py"))
PRODUCT_PATHS = [
    ("causal_backward", {"D": 128, "T": tw.bf16}, "pipeline0", ["cp.reduce.async.bulk", "wait_group.sync.aligned 1"]),
    ("mla_decode", {"T": tw.bf16}, "pipeline0", ["m64n32k16", "m64n256k16"]),
    ("linear_fp8_blocks", {}, "pipeline0", ["m64n128k32.f32.e4m3"]),
    ("linear_int4", {"T": tw.bf16}, "pipeline3", ["m64n16k16", "mul.rn.bf16x2"]),
    ("linear_deep_words", {"T": tw.f16}, "pipeline0", ["m64n256k16", "sub.rn.f16x2"]),
    ("low_rank", {"T": tw.bf16}, "pipeline0", ["m64n256k16"]),
    ("wide_linear", {"Narrow": tw.bf16}, "pipeline0", ["m64n256k16"]),
    ("matmul", {"Any": f32}, "pipeline0", ["cvt.rz.satfinite.bf16x2"]),
    ("matmul", {"Any": tw.f64}, "pipeline0", ["m16n8k8.row.col.f64"]),
]


@pytest.mark.parametrize(("name", "fixed", "only", "instructions"), PRODUCT_PATHS)
def test_the_products_of_language_models_stay_asynchronous_and_in_registers(name, fixed, only, instructions):
    result = compiled(PRODUCTS[name], "sm_90a", only=only, **fixed)
    assert all(instruction in result.ptx.decode() for instruction in instructions)
    assert "serialized" not in result.log and "injected" not in result.log
    assert max(map(int, re.findall(r"(\d+) bytes stack", result.log))) < 128


def test_short_sums_of_8_bit_floats_never_reach_an_f32_result():
    assert "wgmma" not in "".join(printed(PRODUCTS["wide_linear"], Narrow=tw.f8e4m3)[0])


def printed(kernel, **fixed):
    """Its kernels' texts and its tables."""
    device, host = tw.printed_kernels(kernel, "cuda:sm_90a", **next(iter(kernel.signature.variants(fixed))))[-2:]
    return device.source.split("// Tiles")[1:], host.source


def test_every_kernel_waits_for_the_one_before_it_ahead_of_its_first_load(examples):
    result = compiled(examples["matmul"], "sm_90a", ONE_TILING, "(pipeline0|_0)", T=f32)
    helpers = compile_source(
        dialect(CHIPS["sm_90a"]).file([], ["tw_clear", "tw_pad", "tw_transpose"]), "helpers.cu", "sm_90a"
    )
    entries = [entry for each in (result, helpers) for entry in each.ptx.decode().split(".entry")[1:]]
    assert len(entries) == 5
    for entry in entries:
        assert entry.index("griddepcontrol.wait") < re.search(r"ld\.global|st\.global|cp\.async", entry).start()


def test_the_rows_of_groups_are_dealt_to_all_blocks():
    kernels, tables = printed(KERNELS["grouped_product"], T=tw.bf16)
    assert sum("instance -= members_" in text for text in kernels) >= 7
    assert "steps(0, dims[2], 1) <= 512" in tables and "513 <= steps(0, dims[2], 1)" in tables


def test_a_strided_window_is_a_box_while_the_engine_can_step_so_far(examples):
    kernels, tables = printed(examples["conv2d"], T=tw.bf16)
    assert any(text.startswith(": b = 8,") for text in kernels)
    assert "apart[1] = wrap32(scalar(0));" in tables and "wrap32(scalar(0)) <= 8" in tables


def test_only_an_exclusive_operand_that_is_written_whole_goes_uncleared():
    @kernel
    def line(x: f32[N], out: tw.Exclusive[f32[N]]):
        for i, n in grid(range(3), tw.tiles(N)):
            out[n] += x[n] * i

    @kernel
    def diagonal(x: f32[N], out: tw.Exclusive[f32[N, N]]):
        for i, n in grid(range(3), tw.tiles(N)):
            out[n, n] += x[n] * i

    assert ".fills_parts = 0" not in printed(line)[1] and ".fills_parts = 1" not in printed(diagonal)[1]


def test_unaligned_long_rows_move_as_vectors(examples):
    kernels, _ = printed(examples["softmax"], T=tw.bf16)
    middling, longest = [re.search(r"(\w+)\(\n", text)[1] for text in kernels if "aligned_start" in text]
    for name in (middling, longest):
        ptx = compiled(examples["softmax"], "sm_90a", only=name, T=tw.bf16).ptx.decode()
        assert all(
            re.search(each, ptx) for each in (r"ld\.global(\.nc)?\.v4", r"st\.global\.cs\.v4", r"prefetch\.global")
        )


def test_deferring_scales_keeps_attention_as_it_was(examples, monkeypatch):
    case = Case("", "", examples["causal_attention"], lambda d: d.floats(3, 1, 1, 70, 64, dtype=tw.bf16), None)

    def deferred(program):
        program = ir.verify(defer_scales(program))
        peak = next(node for node in ir.walk(program) if isinstance(node, ir.Reduce))
        assert isinstance(peak.source.args[1], ir.Dot)
        return program

    def run(**arguments):
        with monkeypatch.context() as patch:
            patch.setattr("tilewheel.jit.trace", lambda *given, **named: map_programs(trace(*given, **named), deferred))
            return tw.interpret(case.kernel, strict=False)(**arguments)

    check(case, run)


def test_too_much_shared_memory_names_the_array_and_the_limit():
    @kernel
    def hoard(out: Out[i32[N]]):
        for n in grid(range(N)):
            large = shared(i32[20000], fill=1)
            for t in threads(1):
                out[n] = large[n + t]

    assert tw.printed_kernels(hoard, "cuda:sm_90a")
    with pytest.raises(tw.LowerError, match=r"cuda:sm_75 has 65,536 bytes(.|\n)*large = shared"):
        tw.printed_kernels(hoard, "cuda:sm_75")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("cuda:sm_90", {}, "choose from all, sm_75, .*sm_90a"),
        ("cuda", {"colums": 64}, 'did you mean "columns"'),
        ("cuda", {"rows": 100}, "choose from 16, 32"),
        ("cuda", {"cluster": True}, "cannot be True"),
    ],
)
def test_bad_settings_are_refused(target, options, message):
    with pytest.raises(tw.ConfigError, match=message):
        tw.printed_kernels(KERNELS["transpose"], target, options)


@pytest.mark.full
def test_a_chain_of_two_thousand_operations_prints():
    unrolled = tuple(range(1000))

    @kernel
    def chain(x: f32[N], out: Out[f32[N]]):
        value = x[:]
        for _ in unrolled:
            value = value * value + 1
        out[:] = value

    assert tw.printed_kernels(chain, "cuda:sm_80")[-2].source.count("+ 1.0f") >= 1000


def test_a_batched_dot_of_one_row_compiles():
    @kernel
    def heads(a: tw.bf16[2, N, 64], b: tw.bf16[2, N, 64], out: Out[f32[2, N, N]]):
        for i, m, n in grid(tw.tiles(2, size=2), tw.tiles(N, size=1), tw.tiles(N)):
            out[i, m, n] = tw.dot(a[i, m, :], b[i, n, :], over=64)

    assert compiled(heads, "sm_90a", only="pipeline0").cubin.startswith(b"\x7fELF")


EDITS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/edited_kernels.py"))["EDITS"]


@pytest.mark.parametrize("edit", EDITS["softmax"])
def test_an_edited_softmax_reads_a_long_row_twice_with_quick_functions(edit):
    kernels, _ = printed(EDITS["softmax"][edit])
    assert kernels[-1].count("tw_steps_i32(0, N_") == 2 and not re.search(r"= exp2?\(", re.sub("//.*", "", kernels[-1]))


@pytest.mark.parametrize("edit", EDITS["attention"])
def test_edited_attention_keeps_its_folded_exponential_and_its_late_dot(edit):
    kernels, _ = printed(EDITS["attention"][edit])
    assert "tw_approximate_exp2(fmaf(" in kernels[0] and "tw_wgmma_await<1>" in kernels[0]


@pytest.mark.parametrize("edit", EDITS["histogram"])
def test_an_edited_histogram_takes_its_bytes_as_vectors(edit):
    assert "uint4" in printed(EDITS["histogram"][edit])[0][0]


def test_small_instances_share_a_block_and_scatters_add_vectors():
    plain = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/plain_kernels.py"))
    assert all("Threads for each instance: 1." in text for text in printed(plain["collatz"])[0])
    assert "tw_add_vector4" in printed(plain["scatter_rows"])[0][0]


def test_parts_of_a_product_have_fewer_tilings_and_a_square_one_for_each_transposed_side(examples):
    parts, *_, whole, _ = tw.printed_kernels(examples["matmul"], "cuda:sm_90a", T=tw.bf16)
    assert "n = 256" in whole.source and "n = 256" not in parts.source
    assert parts.source.count("// Tiles: m = 128, n = 128") == 3


@pytest.mark.parametrize(("name", "is_wide"), [("linear", False), ("wide_linear", True)])
def test_parts_set_their_high_halves_aside_only_for_a_wide_result(name, is_wide):
    (choice,) = PRODUCTS[name].signature.choices
    parts = tw.printed_kernels(PRODUCTS[name], "cuda:sm_80", ONE_TILING, **{choice: tw.bf16})[0]
    assert "_parts" in parts.source and ("u32 high_" in parts.source) == is_wide


@pytest.mark.parametrize(("name", "operands"), [("matmul", "01"), ("linear_gelu", "01"), ("linear_int8", "0")])
def test_each_float_side_has_kernels_that_take_it_transposed(examples, name, operands):
    tables = tw.printed_kernels(examples[name], "cuda:sm_90a", ONE_TILING, T=tw.bf16)[-1].source
    assert set(re.findall(r"mappable\((\d)\)\s+&& aligned\(\1, 0, 16\)", tables)) == set(operands)


@pytest.mark.parametrize(("name", "count"), [("matmul", 3), ("linear", 4)])
def test_only_an_extent_that_the_copies_leave_free_gets_a_kernel_without_vectors(name, count):
    """Each has one kernel for its sides as they are written, and one for each transposed."""
    device = tw.printed_kernels(PRODUCTS[name], "cuda:sm_80", ONE_TILING, Any=tw.bf16)[-2]
    assert device.source.count("_pipeline") == count


def test_the_general_kernel_checks_a_page_table_in_short_tiles(examples):
    device, _ = tw.printed_kernels(examples["paged_decode"], "cuda:sm_80", ONE_TILING, T=tw.bf16, D=64, Page=16)
    assert re.findall(r"// Tiles: .*n = (\d+)\.", device.source)[-1] == "1024"


def test_attention_of_a_fixed_width_spends_little_on_calls_that_are_not_aligned(examples):
    device, _ = tw.printed_kernels(examples["causal_attention"], "cuda:sm_80", T=tw.bf16, D=64)
    assert re.findall(r"// Tiles: .*m = (\d+)", device.source) == ["128", "64", "32"]
