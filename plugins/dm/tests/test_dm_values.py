"""The printed TCL, evaluated by the vendor's runtime, against the interpreter."""

from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_dm as dm
from tilewheel import Exclusive, InOut, Out, dims, f32, grid, i32, indices, ir, kernel, tiles, u32, where, zeros
from tilewheel.frontend import trace
from tilewheel.testing import CASES, GRADIENT_CASES, Data, cases, check, check_gradients, example_cases
from tilewheel.testing.random_kernels import random_kernel
from tilewheel_dm.lowering import numbers

EXAMPLES = Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py"
M, N = dims("M N")


@kernel
def powers(x: f32[N], y: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n] ** y[n]


@kernel
def comparisons(x: f32[M], y: f32[N], out: Out[i32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        a, b = x[m], y[n]
        out[m, n] = (a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != b) + 16 * (a > b)


@kernel
def decayed_sums(x: f32[M, N], out: Out[f32[M, N]], total: Exclusive[f32[N]]):
    for n in grid(tiles(N)):
        state = zeros(n)
        for m in range(M):
            state = 0.75 * state + x[m, n]
            out[m, n] = state
        total[n] += state


@kernel
def sweep(x: InOut[f32[M, N]]):
    for n in grid(tiles(N)):
        for m in range(1, M):
            x[m, n] = x[m, n] - 0.5 * x[m - 1, n]


@kernel
def dropout(x: f32[M, N], out: Out[f32[M, N]], seed: u32):
    for m, n in grid(tiles(M), tiles(N)):
        hashed = ((m * N + n).to(u32) ^ seed) * u32(2654435761)
        out[m, n] = where((hashed ^ hashed >> 15) % 10 < 7, x[m, n] / 0.7, 0)


@kernel
def distances(x: f32[M], y: f32[N], out: Out[f32[M]], nearest: Out[i32[M]]):
    for m in grid(tiles(M)):
        gap = abs(x[m] - y[:])
        out[m], nearest[m] = gap.min(N), gap.argmin(N)


@kernel
def regroups(x: f32[M, N], scale: f32[M // 6], out: Out[f32[M // 3, 3 * N]]):
    for m in grid(tiles(M)):
        out[m // 3, m % 3 * N + indices(N)] = x[m, :] * scale[m // 6] + (m + 4) // 3


@kernel
def faded(x: f32[M, N], fade: f32[M], total: f32[M], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = (zeros(m, N) * fade[m] + x[m, :]) / total[m]


EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, -7, np.inf, -np.inf, np.nan])
OWN = [
    *cases(regroups, "", None, long=lambda d: (d.floats(642, 53), d.floats(107))),
    *cases(faded, "", None, edges=lambda d: (d.floats(121, 5), *(each.ravel() for each in np.meshgrid(EDGES, EDGES)))),
    *cases(powers, "", None, edges=lambda d: [each.ravel() for each in np.meshgrid(EDGES, EDGES)]),
    *cases(comparisons, "", None, edges=lambda d: (np.append(EDGES, np.float32([3e38, -3e38])),) * 2),
    *cases(decayed_sums, "", None, long=lambda d: (d.floats(21, 7001),)),
    *cases(sweep, "", None, long=lambda d: (d.floats(13, 37),)),
    *cases(dropout, "", None, ragged=lambda d: (d.floats(19, 45), None, 0x9E3779B9)),
    *cases(distances, "", None, ragged=lambda d: (d.floats(70), d.floats(301))),
]
ALL = {case.name: case for case in (*example_cases(EXAMPLES), *CASES, *OWN)}
ESTIMATED = """
    add-ragged softmax-ragged rms_norm-bf16 matmul-ragged matmul-odd_bf16 linear_gelu-bf16 causal_attention-ragged
    causal_attention-bf16 paged_decode-bf16 embedding-wild scatter_rows-wild scatter_add-f32 stencil-ragged
    layer_norm-ragged extremes-ties decayed_sums-long dropout-ragged distances-ragged sweep-long
    nested_tiles-ragged branches-ragged
""".split()  # noqa: SIM905
CUT = """
    add-bf16 softmax-bf16 linear_int8-bf16 matmul-deep causal_attention-ragged matmul_split_k-ragged column_sum-ragged
    cumsum_rows-long ordered_sums-dirty decayed_sums-long distances-ragged regroups-long
""".split()  # noqa: SIM905
LIMITS = "has no (threads|shared memory|atomics|[fiu]64|f8e5m2|exact // or % of floats)"


@pytest.fixture
def plans(vendor, monkeypatch):
    """Collects the plans that the test's calls run."""
    made, artifact = [], dm.artifact
    monkeypatch.setattr(dm, "artifact", lambda plan, settings: artifact(made.append(plan) or plan, settings))
    return made


def simulated(kernel, **options):
    return tw.compile(kernel, "dm", options, simulate=True)


@pytest.mark.parametrize("name", ALL)
def test_matches_the_interpreter_or_names_a_stated_limit(plans, name):
    try:
        check(ALL[name], simulated(ALL[name].kernel, max_steps=64 if "odd_prefix" in name else 12))
    except tw.LowerError as error:
        assert name not in ESTIMATED and error.location
        with pytest.raises(tw.LowerError, match=LIMITS):
            raise


@pytest.mark.parametrize("name", ESTIMATED)
def test_the_compiler_counts_cycles(plans, name):
    check(ALL[name], simulated(ALL[name].kernel))
    assert dm.cycles(dm.print_tcl(plans[0])) > 0


@pytest.mark.parametrize("name", CUT)
def test_work_that_is_cut_into_parts_gives_the_same(plans, name):
    check(ALL[name], simulated(ALL[name].kernel, slice_bytes=128))
    assert any(cut.part < cut.count for cut in plans[0].graph.cuts.values())
    assert dm.cycles(dm.print_tcl(plans[0])) > 0


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(each, marks=pytest.mark.full) for each in range(20, 55))])
def test_random_kernels(vendor, seed):
    random = random_kernel(Random(seed), dm.RNGD.dtypes, threads=False, without=["float // and %"], largest=70)
    random.check(lambda each: simulated(each, max_steps=9), calls=1)


def test_an_f32_dot_keeps_all_its_bits(vendor, examples):
    a = np.full((4, 1), 1 + 2**-20, np.float32) * np.eye(4, dtype="f")
    np.testing.assert_array_equal(simulated(examples.matmul)(a, np.eye(4, dtype="f")), a)


@kernel
def long_sums(x: f32[N], whole: Out[f32[()]], carried: Out[f32[()]], added: Exclusive[f32[()]]):
    whole[()] = x[:].sum()
    total = 0.0
    for n in tiles(N, size=512):
        total += x[n].sum()
    carried[()] = total
    for n in grid(tiles(N, size=512)):
        added[()] += x[n].sum()


def test_long_sums_keep_their_accuracy(vendor):
    x = np.full(1 << 20, 0.1, "f")
    np.testing.assert_allclose(simulated(long_sums)(x), x.sum(dtype="d"), 1e-5)


@kernel
def means(x: i32[M, N], exact: Out[f32[M]], floored: Out[i32[M]]):
    for m in grid(tiles(M)):
        exact[m], floored[m] = x[m, :].sum(N) / N, x[m, :].sum(N) // N


def test_an_integer_sum_does_not_wrap(vendor):
    x = Data("x").integers(3, 70)
    exact, floored = simulated(means)(x)
    np.testing.assert_allclose(exact, x.mean(1), 1e-6)
    np.testing.assert_array_equal(floored, x.sum(1, dtype=np.int64) // 70)


def test_a_length_past_the_page_table_is_an_index_error(vendor):
    case = ALL["paged_decode-ragged"]
    arguments = case.keywords()
    arguments["length"][0] = 1 << 20
    with pytest.raises(IndexError, match="out of range"):
        simulated(case.kernel)(**arguments)


def test_a_loop_that_outruns_max_steps_writes_nothing(vendor):
    x, out = np.ones(5, "f"), np.full(5, 7, "f")
    with pytest.raises(RuntimeError, match="max_steps"):
        simulated(ALL["fibonacci-nine"].kernel, max_steps=3)(x, out, 4)
    assert (out == 7).all()


def test_a_scalar_that_was_built_in_must_be_passed(vendor):
    fibonacci, x = simulated(ALL["fibonacci-nine"].kernel, scalars={"steps": 10}), np.ones(5, "f")
    np.testing.assert_array_equal(fibonacci(x, steps=10), 89)
    with pytest.raises(ValueError, match="steps is 4, but it was built for dm as 10"):
        fibonacci(x, steps=4)


@tw.kernel
def floors(x: tw.f32[3], out: tw.Out[tw.f32[3]]):
    out[:] = tw.floor(x[:])


def test_a_new_function_is_refused_until_it_has_its_row(vendor, monkeypatch):
    def rename(node, _):
        return [replace(node, op="trunc")] if isinstance(node, ir.Map) and node.op == "floor" else None

    monkeypatch.setitem(ir.OPS, "trunc", ir.Op("trunc", 1, "float", np.trunc))
    program, arrays = (
        ir.rewrite(trace(floors).program, rename),
        {"x": np.float32([-1.5, 2.5, 7]), "out": np.zeros(3, "f")},
    )
    with pytest.raises(tw.LowerError, match="has no `trunc` of f32") as caught:
        dm.make_plan(program)
    assert "tw.floor" in caught.value.location.text
    rows = numbers._FLOAT_COMPOSITES
    monkeypatch.setitem(rows, "trunc", lambda do, x: do.select(x, "<", 0.0, rows["ceil"](do, x), rows["floor"](do, x)))
    dm.simulator(dm.RNGD)(program, dm.lower(program, dm.RNGD, {}))(arrays, {}, {})
    assert arrays["out"].tolist() == [-1, 2, 7]


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_derived_gradients(vendor, case):
    check_gradients(case, lambda each: tw.compile(each, "dm", simulate=True))
