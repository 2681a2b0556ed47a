"""SpatialPrograms, run on NumPy, against the interpreter."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_tensix as tensix
from tilewheel import ir
from tilewheel.frontend import trace
from tilewheel.testing import CASES, GRADIENT_CASES, Data, cases, check, check_gradients, example_cases
from tilewheel_tensix.lowering.arithmetic import STREAM_PAGES
from tilewheel_tensix.printing.host import MATRIX_TOLERANCE
from tilewheel_tensix.spatial import Matmul, Multicast, Poke, Put, walk
from tilewheel_tensix.vector import operations

HERE = Path(__file__).parent
UNUSUAL = runpy.run_path(str(HERE / "unusual.py"))
EXAMPLES = example_cases(HERE.parents[2] / "examples/kernels/src/tilewheel_examples/kernels.py")
REFUSALS = (
    "cannot print",
    *(f"has no {what}" for what in ("threads", "atomics", "f64", "i64", "u64")),
)
TOO_LARGE = {"fourier_8-ragged": "bytes for code", "fourier_64-ragged": "bytes for code", "row_scans-long": "KiB of L1"}
SLOW = ("-long", "-bf16", "-f16", "product_int8", "product_scaled", "window_attention", "conv2d-strided")
SLOW += (
    "sort_f32_N-ragged",
    "sort_f16_70",
    "sort_i8_40",
    "row_scans-ragged",
    "variances-ragged",
    "draws",
    "largest-short",
)


def has(program, kind):
    return any(isinstance(statement, kind) for body in program.kernels.values() for statement in walk(body))


def check_on_numpy(case, on_numpy, arch="wormhole", **options):
    """Only what has been through the matrix engine gets more than the usual tolerance."""
    function = on_numpy(case.kernel, arch, **options)
    if not case.strict:
        return check(case, function)
    before, results = len(on_numpy.programs), case.call(function)
    is_approximate = any(has(program, Matmul) for program in on_numpy.programs[before:])
    check(replace(case, earlier=None), lambda **_: results, tolerance=MATRIX_TOLERANCE if is_approximate else None)
    return on_numpy.programs[-1] if on_numpy.programs else None


def marked(case):
    return pytest.param(case, id=case.name, marks=[pytest.mark.full] * any(word in case.name for word in SLOW))


@pytest.mark.parametrize("case", [marked(case) for case in (*EXAMPLES, *CASES)])
@pytest.mark.sample(2)
def test_a_conformance_case_is_right_or_beyond_the_chip(case, on_numpy):
    try:
        check_on_numpy(case, on_numpy)
    except tensix.SpatialLowerError as error:
        reasons = [TOO_LARGE[case.name]] if case.name in TOO_LARGE else REFUSALS
        assert any(reason in error.message for reason in reasons), error
        assert error.location.text.strip()


@pytest.mark.parametrize(
    "case", UNUSUAL["ON_SIMULATOR"] + UNUSUAL["ON_SIMULATOR_IN_FULL"] + UNUSUAL["ON_NUMPY"], ids=str
)
@pytest.mark.parametrize("arch", ["wormhole", "blackhole"])
def test_unusual_kernels(case, arch, on_numpy):
    check_on_numpy(case, on_numpy, arch)


def floats(kernel, *shapes, dtype=tw.bf16):
    return cases(kernel, "", None, case=lambda d: [d.floats(*shape, dtype=dtype, spread=0.3) for shape in shapes])[0]


@pytest.mark.parametrize(
    ("arch", "options", "shape", "cores"),
    [
        ("wormhole", {}, (250, 70, 250), (8, 8)),
        ("blackhole", {}, (310, 40, 410), (13, 10)),
        ("wormhole", {"cores": [3, 2]}, (150, 100, 135), (3, 2)),  # The last turn leaves cores past both edges.
        ("wormhole", {"cores": [4, 1]}, (40, 33, 130), (4, 1)),
    ],
)
def test_multicast(arch, options, shape, cores, examples, on_numpy):
    m, k, n = shape
    case = floats(examples.linear_gelu, (m, k), (k, n), (n,))
    program = check_on_numpy(case, on_numpy, arch, multicast=True, tiles={"m": 32, "n": 32, "k": 32}, **options)
    assert has(program, Multicast)
    assert (program.columns, program.rows) == cores


@pytest.mark.parametrize("seed", range(9))
def test_any_tile_sizes_and_cores_give_the_same_values(seed, examples, on_numpy):
    random = np.random.default_rng(seed)
    m, k, n = map(int, random.integers(1, 140, 3))
    tiles = {name: int(random.choice([20, 32, 48, 64, 96, 160])) for name in "mnk"}
    case = [
        floats(examples.matmul, (m, k), (k, n)),
        floats(examples.matmul_split_k, (m, 1024 + k), (1024 + k, 9)),
        floats(examples.causal_attention, *[(1, 2, m, 64)] * 3),
    ][seed % 3]
    cores = list(map(int, random.integers(1, 4, 2)))
    check_on_numpy(case, on_numpy, tiles=tiles, cores=cores, multicast=bool(seed % 2))


def test_a_row_longer_than_l1_is_read_again_for_each_pass(examples, on_numpy):
    program = check_on_numpy(floats(examples.softmax, (2, 9000), dtype=tw.f32), on_numpy)
    assert tensix.dram_bytes(program) == (3 + 1) * 2 * 9000 * 4


def test_an_f32_dot_keeps_every_bit_unless_the_matrix_engine_is_asked_for(examples, on_numpy):
    case = floats(examples.matmul, (9, 40), (40, 35), dtype=tw.f32)
    assert not has(check_on_numpy(case, on_numpy), Matmul)
    assert has(check_on_numpy(case, on_numpy, exact_dots=False), Matmul)


def test_padding_that_is_nan_stays_out_of_a_dot_of_infinities(examples, on_numpy):
    a, b = abs(Data("a").floats(3, 33)), np.full((33, 2), np.inf, np.float32)
    assert (on_numpy(examples.matmul, exact_dots=False)(a, b) == np.inf).all()


def test_a_bf16_nan_stays_one_unless_narrow_tiles_are_asked_for(examples, on_numpy):
    x = np.array([np.nan, 1], tw.bf16.numpy)
    np.testing.assert_array_equal(on_numpy(examples.add)(x, x).astype("f"), [np.nan, 2])
    assert on_numpy(examples.add, exact_nans=False)(x, x).tolist() == [np.inf, 2]


M, N = tw.dims("M N")


@tw.kernel
def quotients(x: tw.f32[M], y: tw.f32[N], shared: tw.Out[tw.f32[M, N]], own: tw.Out[tw.f32[M]]):
    shared[:, :] = x[:] / y[:]
    own[:] = x[:] / (x[:] / 2) + x[:] / 2.0**127


def test_quotients_by_huge_divisors(on_numpy):
    x, y = np.float32([3e38, -1.5e38, 6, 7e20]), np.float32([3e38, -1e38, 2.0**126, 3, np.inf, 2e-38, 0, np.nan])
    shared, own = on_numpy(quotients)(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(shared, x[:, None] / y, 2**-23, 2**-126)
    np.testing.assert_allclose(own, 2 + x / np.float32(2**127), 2**-23)


@tw.kernel
def long_sums(x: tw.f32[N], whole: tw.Out[tw.f32[()]], added: tw.Exclusive[tw.f32[()]]):
    whole[()] = x[:].sum()
    for n in tw.grid(tw.tiles(N, size=32)):
        added[()] += x[n].sum()


def test_long_sums_keep_their_accuracy(on_numpy):
    x = np.full(32768, 0.1, "f")
    np.testing.assert_allclose(on_numpy(long_sums)(x), x.sum(dtype="d"), 5e-7)


def test_adds_that_the_writer_makes_keep_their_accuracy(on_numpy):
    x = np.full(3000, 0.1, "f")
    np.testing.assert_allclose(on_numpy(UNUSUAL["alternate_sums"])(x), x[::2].sum(dtype="d"), 2e-7)
    x[7] = np.inf
    assert on_numpy(UNUSUAL["alternate_sums"])(x[:600])[1] == np.inf


@pytest.mark.parametrize("name", ["transposes", "transposed_left", "running_sums"])
def test_no_mover_transposes_or_sums_by_elements(name, lowered):
    kernel = UNUSUAL[name]
    extents = {str(extent): 70 for each in kernel.signature.parameters for extent in each.shape}
    assert not has(lowered(kernel, **extents), Poke | Put)


@pytest.mark.parametrize(("length", "rows"), [(0, None), (64, None), (65, 3), (1000, 16), (4099, 32)])
def test_long_lines_fill_the_rows_of_tiles(length, rows, on_numpy):
    (case,) = cases(UNUSUAL["long_lines"], "", None, case=lambda d: (d.floats(length), d.floats(length, dtype=tw.bf16)))
    program = check_on_numpy(case, on_numpy, cores=[2, 1])
    assert (program and program.tile_sizes.get("n_row")) == rows


def test_a_whole_line_of_1024_is_one_tile(lowered):
    program = lowered(UNUSUAL["whole_lines"], N=1024)
    assert max(buffer.pages for buffer in program.buffers) <= STREAM_PAGES


@tw.kernel
def mean_of_integers(x: tw.i32[M, N], out: tw.Out[tw.f32[M]]):
    for m in tw.grid(tw.tiles(M)):
        out[m] = x[m, :].sum(N) / N


def test_an_integer_sum_does_not_wrap_on_its_way_to_a_float(on_numpy):
    x = Data("x").integers(3, 70)
    np.testing.assert_allclose(on_numpy(mean_of_integers)(x), x.mean(1), 1e-6)


@tw.kernel
def floors(x: tw.f32[3], out: tw.Out[tw.f32[3]]):
    out[:] = tw.floor(x[:])


def test_a_new_function_is_refused_until_it_has_its_row(monkeypatch):
    def rename(node, _):
        return [replace(node, op="trunc")] if isinstance(node, ir.Map) and node.op == "floor" else None

    monkeypatch.setitem(ir.OPS, "trunc", ir.Op("trunc", 1, "float", np.trunc))
    program, arrays = (
        ir.rewrite(trace(floors).program, rename),
        {"x": np.float32([-1.5, 2.5, 7]), "out": np.zeros(3, "f")},
    )
    with pytest.raises(tw.LowerError, match="has no `trunc` of f32") as caught:
        tensix.lower_to_spatial(program, tensix.chip())
    assert "tw.floor" in caught.value.location.text
    rows = operations._TABLES["float"]
    monkeypatch.setitem(rows, "trunc", lambda v, x: v("sign_onto", x, rows["floor"](v, v("magnitude", x))))
    tensix.run_on_numpy(tensix.lower_to_spatial(program, tensix.chip()), arrays, {})
    assert arrays["out"].tolist() == [-1, 2, 7]


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_derived_gradients(on_numpy, case):
    check_gradients(case, on_numpy)
