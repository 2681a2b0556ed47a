"""Kernels on a GPU, against the interpreter."""

from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import (
    Accumulate,
    Dim,
    Exclusive,
    InOut,
    Out,
    bf16,
    dims,
    dot,
    exp,
    f16,
    f32,
    full,
    grid,
    i32,
    inf,
    kernel,
    maximum,
    rsqrt,
    tiles,
    where,
    zeros,
)  # fmt: skip
from tilewheel.frontend import trace
from tilewheel.testing import CASES, Case, check, check_reference, example_cases
from tilewheel_cuda.chips import CHIPS

EXAMPLES = example_cases(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py")
KERNELS = {case.kernel.__name__: case.kernel for case in (*CASES, *EXAMPLES)}
B, M, N, K, S, W = dims("B M N K S W")
D = Dim("D", one_of=(64,))


@kernel
def ragged_attention(q: bf16[B, S, W], k: bf16[B, S, W], v: bf16[B, S, W], bounds: i32[B, 2], out: Out[bf16[B, S, W]]):
    """The head size is not fixed, the keys start and end anywhere, and the query is computed."""
    for b, m in grid(range(B), tiles(S)):
        query = (q[b, m, :] * 0.125).to(bf16)
        peak, total, acc = full(f32.min, m), zeros(m), zeros(m, W)
        for n in tiles(bounds[b, 0], bounds[b, 1]):
            scores = query @ k[b, n, :]
            new_peak = maximum(peak, scores.max(n))
            weights, fade = exp(scores - new_peak), exp(peak - new_peak)
            faded = acc * fade
            peak, total, acc = new_peak, total * fade + weights.sum(n), faded + weights.to(bf16) @ v[b, n, :]
        out[b, m, :] = where(total > 0, acc / total, 0)


@kernel
def recentred_attention(q: bf16[S, 128], k: bf16[S, 128], v: bf16[S, 128], out: Out[bf16[S, 128]]):
    """Its warpgroups meet in each step, to sum down the columns."""
    for m in grid(tiles(S, size=128)):
        peak, acc = full(f32.min, m), zeros(m, 128)
        for n in tiles(S):
            scores = q[m, :] @ k[n, :] * 0.1
            scores -= scores.sum(m) / 128
            higher = maximum(peak, scores.max(n))
            peak, acc = higher, acc * exp(peak - higher) + exp(scores - higher).to(bf16) @ v[n, :]
        out[m, :] = acc


@kernel
def key_gradients(
    q: bf16[S, D], k: bf16[S, D], v: bf16[S, D], dout: bf16[S, D], dk: Out[f32[S, D]], dv: Out[f32[S, D]],
    dq: Accumulate[f32[S, D]],
):  # fmt: skip
    """The five dots of attention's backward pass, one of which contracts the rows of another."""
    for n in grid(tiles(S)):
        keys, values, key_sum, value_sum = k[n, :], v[n, :], zeros(n, D), zeros(n, D)
        for m in tiles(n.start, S):
            weights = exp(where(n <= m, q[m, :] @ keys * 0.02, -inf))
            value_sum += weights.to(bf16) @ dout[m, :]
            slopes = (weights * (dout[m, :] @ values)).to(bf16)
            key_sum += slopes @ q[m, :]
            dq[m, :] += slopes @ keys
        dk[n, :], dv[n, :] = key_sum, value_sum


@kernel
def normed_product(x: bf16[M, K], w: bf16[N, K], residual: InOut[bf16[M, N]], best: Out[f32[M]]):
    for m in grid(tiles(M)):
        row = x[m, :]
        scale, top = rsqrt((row * row).sum(K) / K), full(-inf, m)
        for n in tiles(N):
            product = (row * scale).to(bf16) @ w[n, :]
            residual[m, n] += product
            top = maximum(top, product.max(n))
        best[m] = top


@kernel
def gathered_product(x: f16[S, K], rows: i32[M], w: f16[K, N], out: Out[f16[N, M]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[n, m] = dot(x[rows[m], :], w[:, n], over=K)


@kernel
def residual_norm(x: bf16[M, N], residual: InOut[bf16[M, N]], out: Out[bf16[M, N]], sums: Exclusive[f32[N]]):
    for m in grid(tiles(M)):
        row = x[m, :] + residual[m, :]
        residual[m, :] = row
        out[m, :] = row * rsqrt((row * row).sum(N) / N)
        sums[:] += row.sum(m)


@kernel
def running_rows(x: f32[M, N], out: Out[f32[M, N]], place: Out[i32[M]]):
    for m in grid(tiles(M)):
        out[m, :], place[m] = x[m, :].cumsum(N), x[m, :].argmax(N)


@kernel
def best_of_rows(x: bf16[M, N], gain: bf16[N], out: Out[f32[M, N]], place: Out[i32[M]]):
    """Its operands' rows start at different places within a vector."""
    for m in grid(tiles(M)):
        row = x[m, :] * gain[:] - 100
        out[m, :], place[m] = row - row.max(N), row.argmax(N)


@kernel
def recentred_rows(x: f32[M, N], out: Out[f32[M, N]]):
    """Its chain of reductions is long enough to be rolled into a loop."""
    for m in grid(tiles(M)):
        row = x[m, :]
        for step in (1, 2, 3, 4, 5):
            row = row * row / step - row.sum(N) / N
            row = row / abs(row).max(N)
        out[m, :] = row


@kernel
def balanced(x: f32[M, N], out: Out[f32[M, N]]):
    plan = exp(x[:, :])
    for _ in (1, 2, 3):
        plan = plan / plan.sum(M)
        plan = plan / plan.sum(N)
    out[:, :] = plan * M * N


@kernel
def tall_tiles(a: f16[K, M], b: f16[K, N], out: Out[f32[M, N]]):
    """Both axes of its carry are too long to hold."""
    for m in grid(tiles(M, size=512)):
        acc = zeros(m, N)
        for k in tiles(K):
            acc += a[k, m] @ b[k, :]
        out[m, :] = acc


@kernel
def weighted_by_long_sums(x: f32[M, N], weights: f32[M, 20000], out: Out[f32[N]]):
    """Its loop has a second streamed axis, of fixed extent."""
    total = zeros(N)
    for m in range(M):
        total = total * 0.5 + x[m, :] * weights[m, :].max()
    out[:] = total


@kernel
def chosen_sides(a: bf16[M, K], b: bf16[K, N], w: bf16[D, D], first: bf16[M, D], way: i32, out: Out[f32[M, N]]):
    """The rows of its dots come straight from a branch, a carry and a loop's result."""
    for m, n in grid(tiles(M), tiles(N)):
        acc, state = zeros(m, n), first[m, :]
        for k in tiles(K):
            acc += (a[m, k] if way > 0 else (-a[m, k]).to(bf16)) @ b[k, n]
        for step in range(3):
            acc += state @ b[step + tw.indices(D), n]
            state = (state + w[step, :]).to(bf16)
        out[m, n] = acc + state @ b[tw.indices(D), n]


@kernel
def gathered_flags(a: tw.i8[M, K], flags: tw.boolean[S, N], rows: i32[K], out: Out[i32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n, dtype=i32)
        for k in tiles(K):
            acc += a[m, k] @ flags[rows[k], n].to(tw.i8)
        out[m, n] = acc


def case(kernel, label, make, reference=None):
    kernel = KERNELS.get(kernel, kernel)
    return Case(f"{kernel.__name__}-{label}", "", kernel, make, reference)


def floats(dtype, *shapes, spread=0.5):
    return lambda d: [d.floats(*shape, dtype=dtype, mean=spread / 4, spread=spread) for shape in shapes]


def key_ranges(width):
    bounds = np.int32([[0, 300], [37, 290], [5, 5], [128, 256], [299, 300]])
    return lambda d: (*floats(bf16, *[(5, 300, width)] * 3)(d), bounds)


def long_decode(d):
    table = d.random.permutation(200).reshape(4, 50).astype(np.int32)
    return *floats(bf16, (4, 2, 4, 128), *[(200, 16, 2, 128)] * 2)(d), table, np.int32([800, 0, 129, 645])


def expert_rows(d):
    return *floats(bf16, (700, 136), (4, 136, 264))(d), np.int32([0, 300, 300, 429, 690])


def many_experts(d):
    return *floats(bf16, (900, 24), (600, 24, 40))(d), np.sort(d.integers(601, low=0, high=900))


def quantised(d):
    return d.floats(296, 528, dtype=bf16), d.integers(392, 528, dtype=tw.i8), d.floats(392)


def gathered_rows(d):
    return d.floats(90, 200, dtype=f16), d.integers(264, low=0, high=89), d.floats(200, 136, dtype=f16)


def image(batch, side, stride):
    shapes = (batch, side, side, 72), (3, 3, 72, 136), (batch, -(-side // stride), -(-side // stride), 136)
    return lambda d: (*floats(bf16, *shapes)(d), stride, 1)


def loud_scores(d):
    """Whole numbers, so that scores of up to some thousands are exact. Every third row's stay small."""
    q, k = (d.integers(1, 2, 300, 64, low=-20, high=20).astype(bf16.numpy) for _ in "qk")
    q[:, :, ::3] /= 256
    return q, k, d.floats(1, 2, 300, 64, dtype=bf16)


def turned(dtype, m, n, k, side):
    def make(d):
        a, b = floats(dtype, (m, k), (k, n))(d)
        return (np.asfortranarray(a), b) if side == "a" else (a, np.asfortranarray(b))

    return make


def flag_rows(d):
    return d.integers(136, 272, dtype=tw.i8), d.floats(90, 144, mean=0.1) > 0, d.integers(272, low=0, high=89)


def count_bytes(x):
    return np.bincount(x, minlength=256)


# Sizes at which rings wrap, blocks take several tiles, and the last tile of every axis is short.
PRODUCTS = [
    case("matmul", "large", floats(bf16, (2200, 712), (712, 2312)), np.matmul),
    case("matmul", "b_transposed", lambda d: (d.floats(300, 520, dtype=bf16), d.floats(392, 520, dtype=bf16).T)),
    case("matmul", "a_transposed", lambda d: (d.floats(520, 296, dtype=bf16).T, d.floats(520, 392, dtype=bf16))),
    case("product_nt", "wide", floats(bf16, (392, 520), (600, 520))),
    case("product_tn", "wide", floats(f16, (520, 392), (520, 600))),
    case("gated_product", "wide", floats(bf16, (392, 520), (600, 520), (600, 520), spread=0.2)),
    case("grouped_product", "wide", expert_rows),
    case("product_int8", "wide", lambda d: (d.integers(296, 1040, dtype=tw.i8), d.integers(392, 1040, dtype=tw.i8))),
    case("linear_int8", "wide", quantised),
    case(gathered_product, "wide", gathered_rows),
]
OTHER_DOTS = [
    case("matmul", "no_depth", floats(bf16, (136, 0), (0, 136))),
    case("causal_attention", "long", floats(bf16, *[(2, 3, 900, 128)] * 3, spread=1)),
    case("causal_attention", "many", floats(f16, *[(5, 30, 200, 64)] * 3, spread=1)),
    case("paged_decode", "long", long_decode),
    case("conv2d", "wide", lambda d: (*floats(bf16, (3, 28, 28, 72), (3, 3, 72, 136), (3, 28, 28, 136))(d), 1, 1)),
    case("causal_attention", "paired", floats(bf16, *[(7, 25, 300, 128)] * 3, spread=1)),
    case(
        "batched_product",
        "broadcast",
        lambda d: (d.floats(3, 136, 72, dtype=bf16), np.broadcast_to(d.floats(72, 200, dtype=bf16), (3, 72, 200))),
    ),
    case("matmul", "one_aligned_row", floats(bf16, (1, 1304), (1304, 136))),
    case("gated_product", "few_rows", floats(f32, (3, 1304), (36, 1304), (36, 1304), spread=0.1)),
    case("matmul_split_k", "many_turns", floats(bf16, (1032, 9000), (9000, 1032), spread=0.1), np.matmul),
    case("window_attention", "padded", floats(f16, *[(2, 300, 40)] * 3)),
    *(case(ragged_attention, str(width), key_ranges(width)) for width in (48, 128, 200, 37)),
    case(normed_product, "ragged", floats(bf16, (200, 264), (328, 264), (200, 328))),
]
ROWS = [
    case(kernel, str(length), make(length))
    for length in (8, 64, 200, 1000, 2048, 2056, 8192, 12000, 16392, 50257)
    for kernel, make in (
        ("softmax", lambda n: floats(bf16, (11, n), spread=3)),
        (residual_norm, lambda n: floats(bf16, (37, n), (37, n))),
        (running_rows, lambda n: floats(f32, (5, n))),
    )
]
ROWS += [case(recentred_rows, str(length), floats(f32, (3, length))) for length in (200, 4099, 16392)]
ROWS += [case(weighted_by_long_sums, "short", floats(f32, (3, 301), (3, 20000)))]
ROWS += [case(balanced, f"{m}x{n}", floats(f32, (m, n))) for m, n in ((13, 70), (150, 9))]
# Each takes a path that the Metal backend, which also runs the lists above, does not have.
OWN_PATHS = [
    *(case("conv2d", f"batched_by_{stride}", image(11, 10, stride)) for stride in (1, 2, 3)),
    *(case(tall_tiles, str(n), floats(f16, (24, 136), (24, n))) for n in (40, 300)),
    *(
        case(
            chosen_sides,
            str(way),
            lambda d, way=way: [*floats(bf16, (200, 264), (264, 136), (64, 64), (200, 64))(d), way],
        )
        for way in (0, 1)
    ),
    case(gathered_flags, "wide", flag_rows),
    case("causal_attention", "loud", loud_scores),
    case(recentred_attention, "ragged", floats(bf16, *[(300, 128)] * 3)),
    case("matmul", "f32", floats(f32, (1300, 264), (264, 1500)), np.matmul),
    *(case("matmul", f"f32_{side}_transposed", turned(f32, 296, 200, 264, side)) for side in "ab"),
    *(case("matmul", f"{m}_rows_transposed", turned(bf16, m, 1000, 1304, "b")) for m in (1, 13)),
    case("matmul_split_k", "few_cells", floats(bf16, (72, 20000), (20000, 136), spread=0.1), np.matmul),
    case("grouped_product", "many_groups", many_experts),
    case("linear_int8", "f16", lambda d: (d.floats(13, 528, dtype=f16), *quantised(d)[1:])),
    *(case(best_of_rows, str(n), floats(bf16, (9, n), (n,))) for n in (131, 1001, 3001, 4099, 16392, 50257)),
    *(case(residual_norm, str(n), floats(bf16, (37, n), (37, n))) for n in (131, 1001, 3001, 4099)),
    *(case("histogram", str(n), lambda d, n=n: [d.integers(n, dtype=tw.u8)], count_bytes) for n in (140_000, 70_001)),
]


def has_narrow_dots(case):
    sides = {value.dtype for value in case.arguments() if isinstance(value, np.ndarray)}
    program = trace(case.kernel, next(iter(case.kernel.signature.variants({})))).programs[0]
    return min(dtype.itemsize for dtype in sides or [np.dtype("f4")]) < 4 and any(
        isinstance(node, tw.ir.Dot) for node in tw.ir.walk(program)
    )


EVERY = [*CASES, *EXAMPLES, *PRODUCTS, *OTHER_DOTS, *ROWS]
# Rounding a side to 16 bits after sums in another order moves a few elements by one step.
TOLERANCES = {"normed_product": 1.6e-2, "running_rows": 1e-4}


def compare(case, function):
    if case.reference and not case.feature:  # too large for the interpreter
        check_reference(case, function)
    else:
        check(case, function, tolerance=TOLERANCES.get(case.kernel.__name__))


@pytest.mark.parametrize("case", EVERY + OWN_PATHS, ids=str)
def test_matches_the_interpreter(on_gpu, case):
    compare(case, on_gpu(case.kernel))


@pytest.mark.parametrize("case", [case for case in EVERY if has_narrow_dots(case)], ids=str)
@pytest.mark.parametrize("path", ["mma", "wmma", "plain"])
def test_each_matrix_path(on_gpu, path, case):
    compare(case, on_gpu(case.kernel, {"matrix": path}))


@pytest.mark.parametrize("case", PRODUCTS, ids=str)
@pytest.mark.parametrize(
    "tiling", [(128, 256, 2, False), (128, 128, 2, True), (64, 64, 1, True), (256, 128, 2, False)], ids=str
)
def test_each_tiling(on_gpu, tiling, case):
    compare(case, on_gpu(case.kernel, dict(zip(("rows", "columns", "cluster", "ping_pong"), tiling, strict=True))))


@pytest.mark.parametrize("path", ["wgmma", "mma"])
def test_five_chained_dots(on_gpu, path):
    check(
        case(key_gradients, path, floats(bf16, *[(328, 64)] * 4)),
        on_gpu(key_gradients, {"matrix": path}),
        tolerance=1.6e-2,
    )


@pytest.mark.parametrize("case", PRODUCTS[3:] + OTHER_DOTS[1:5], ids=str)
def test_ampere_ptx_runs_on_later_chips(on_gpu, torch, monkeypatch, case):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU for which the wheel holds no machine code")
    monkeypatch.setitem(CHIPS, "sm_90a", CHIPS["sm_75"])
    check(case, on_gpu(case.kernel, arch="cuda"))


def test_tf32_is_only_taken_when_asked_for(on_gpu):
    a, b = np.full((40, 64), 1 + 2.0**-12, np.float32), np.ones((64, 24), np.float32)
    assert (on_gpu(KERNELS["matmul"])(a=a, b=b) == 64 + 2.0**-6).all()
    assert (on_gpu(KERNELS["matmul"], {"tf32": True})(a=a, b=b) == 64).all()


@kernel
def curves(x: f32[N], grown: Out[f32[N]], squashed: Out[f32[N]]):
    for n in grid(tiles(N)):
        # The part that a rounding to bf16 drops shows the error of the quick functions.
        for out, value in ((grown, exp(x[n])), (squashed, tw.tanh(x[n]))):
            rounded = value.to(bf16)
            rest = (value - rounded).to(bf16)
            out[n] = rounded + (rest + (value - rounded - rest).to(bf16))


@pytest.mark.parametrize(("exact_math", "bounds"), [(False, (2.0**-17, 2.0**-11)), (True, (2.0**-21, 2.0**-21))])
def test_quick_functions_keep_the_documented_bounds(on_gpu, exact_math, bounds, monkeypatch):
    # A kernel that shows their error would not otherwise get them.
    monkeypatch.setattr("tilewheel_simt.schedule.plan.approximate_values", lambda p: set(tw.ir.nodes_of(p, tw.ir.Map)))
    x = np.concatenate([np.linspace(-60, 60, 500_000), np.linspace(-3, 3, 500_000)]).astype(np.float32)
    results = on_gpu(curves, {"exact_math": exact_math})(x=x)
    for result, function, bound in zip(results, (np.exp, np.tanh), bounds, strict=True):
        np.testing.assert_allclose(result, function(x.astype(np.float64)), rtol=bound)


@kernel
def phasors(x: f32[N], sines: Out[f32[N]], cosines: Out[f32[N]]):
    for n in grid(tiles(N)):
        sines[n], cosines[n] = tw.sin(x[n]), tw.cos(x[n])


def test_sines_and_cosines_of_any_angle_are_within_2_ulp(on_gpu):
    sizes = np.concatenate([[0], np.geomspace(1e-30, 3e38, 200_000), np.arange(1, 50_000) * (np.pi / 2)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    for result, function in zip(on_gpu(phasors)(x=x), (np.sin, np.cos), strict=True):
        expected = function(x.astype(np.float64))
        assert (abs(result - expected) <= 2 * np.spacing(abs(expected).astype(np.float32))).all()
        assert (np.signbit(result) == np.signbit(expected)).all()
