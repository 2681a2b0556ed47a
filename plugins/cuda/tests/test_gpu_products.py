"""Loops of several dots, packed and scaled sides, wide floats and odd alignments, on a GPU."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, bf16, dims, f8e4m3, f16, f32, f64, grid, i8, i32, kernel, tiles, u8, u32, zeros
from tilewheel.testing import Case, check, check_reference

KERNELS = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/product_kernels.py"))
M, N, K = dims("M N K")
D = tw.Dim("D", one_of=(64,))


@kernel
def added_parts(x: i8[M, K], w: i8[N, K], out: Accumulate[i32[M, N]]):
    for m, n, k in grid(tiles(M), tiles(N), tiles(K)):
        out[m, n] += x[m, k] @ w[n, k]


@kernel
def scaled_groups(x: i8[M, K], w: i8[N, K], rows: bf16[M, K // 128], columns: f32[K // 128, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K, size=128):
            acc = acc * 0.5 + (x[m, k] @ w[n, k]) * rows[m, k.start // 128] * columns[k.start // 128, n]
        out[m, n] = acc


@kernel
def signed_nibbles(x: f16[M, K], packed: i8[N, K // 2], scale: f16[N], out: Out[f16[M, N]]):
    """The first is the high half, and both carry their sign."""
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            level = (packed[n, k >> 1] << (24 + k % 2 * 4)) >> 28
            acc += x[m, k] @ (level * scale[n]).to(f16)
        out[m, n] = acc


@kernel
def chained_f64(q: f64[M, D], k: f64[N, D], v: f64[N, D], out: Out[f64[M, D]]):
    for m in grid(tiles(M)):
        acc = zeros(m, D)
        for n in tiles(N):
            acc += tw.tanh(q[m, :] @ k[n, :]) @ v[n, :]
        out[m, :] = acc


@kernel
def gated_twice(
    x: bf16[2, M, K], w: bf16[N, K], gate: bf16[2, M, N], before: f32[M, N], bias: bf16[N],
    gated: Out[bf16[2, M, N]], summed: Out[f32[2, M, N]], plain: Out[bf16[2, M, N]],
):  # fmt: skip
    for b, m, n in grid(range(2), tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += x[b, m, k] @ w[n, k]
        share = tw.sigmoid(gate[b, m, n])
        gated[b, m, n], summed[b, m, n], plain[b, m, n] = acc * share, acc + before[m, n] + bias[n], share


def case(kernel, label, make, reference=None):
    kernel = KERNELS.get(kernel, kernel)
    return Case(f"{kernel.__name__}-{label}", "", kernel, make, reference)


def floats(dtype, *shapes):
    return lambda d: [d.floats(*shape, dtype=dtype, mean=0.1, spread=0.5) for shape in shapes]


def backward(heads, length, size, dtype=bf16):
    return lambda d: [*floats(dtype, *[(2, heads, length, size)] * 4)(d), *floats(f32, *[(2, heads, length)] * 2)(d)]


def latent(heads):
    shapes = [(4, rows, width) for rows in (heads, 300) for width in (512, 64)]
    return lambda d: [*floats(bf16, *shapes)(d), np.int32([300, 1, 128, 211])]


def gated(length, size):
    def make(d):
        shapes = (1, 2, length, size), (1, 2, length, size), (1, 2, length, 128)
        return [*floats(bf16, *shapes)(d), -abs(d.floats(*shapes[0])) / 16]

    return make


def quantised(m, n=392, k=1408, dtype=bf16):
    def given(*stored):
        def make(d):
            arrays = [
                d.integers(*s, dtype=t) if t.is_integer else d.floats(*s, dtype=t, spread=0.1) for t, *s in stored
            ]
            return [d.floats(m, k, dtype=dtype, mean=0.1), *arrays]

        return make

    label, groups = f"{m}x{n}x{k}_{dtype}", k // 128
    words = (u32, groups, n // 8), (dtype, groups, n)
    return [
        case("linear_int4", label, given((u8, n, k // 2), (dtype, n, groups))),
        case("linear_int2", label, given((u8, n, k // 4), *[(dtype, n, k // 64)] * 2)),
        case("linear_deep_words", label, given((u32, k // 8, n), *words)),
        case("linear_wide_words", label, given((u32, k, n // 8), *words)),
        case("linear_uint8", label, given((u8, n, k), (u8, n, groups), (dtype, n, groups))),
        case("linear_codebook", label, given((u8, n, k // 2), (f32, 16), (f32, n, k // 64))),
    ]


def blocks(d):
    x, w = floats(f8e4m3, (700, 1152), (384, 1152))(d)
    return x, d.floats(700, 9, spread=0.1), w, d.floats(3, 9, spread=0.1)


def groups(d):
    sides = (d.integers(rows, 640, dtype=i8) for rows in (523, 264))
    return *sides, d.floats(523, 5, dtype=bf16), d.floats(5, 264)


def nibbles(d):
    return d.floats(21, 800, dtype=f16), d.integers(200, 400, dtype=i8), d.floats(200, dtype=f16)


def bytes_of(n):
    return lambda d: [d.integers(rows, 528, dtype=i8) for rows in (200, n)]


def shifted(d):
    x, w = floats(bf16, (601, 713), (713, 523))(d)
    return x[1:, 1:], w[1:, ::-1]


SCALED = [
    case(
        "linear_fp8", "ragged", lambda d: floats(f8e4m3, (700, 1168), (392, 1168))(d) + floats(f32, (700,), (392,))(d)
    ),
    case("linear_fp8_blocks", "ragged", blocks),
    case(scaled_groups, "ragged", groups),
]
CHAINED = [
    *(
        case(name, str(size), backward(2, 389, size))
        for name in ("causal_backward", "full_backward")
        for size in (64, 128)
    ),
    case("causal_backward", "256", backward(1, 200, 256, f16)),
    case("causal_backward", "many", backward(40, 260, 64)),
    case("causal_backward", "empty", backward(2, 0, 128)),
    *(case("mla_decode", str(heads), latent(heads)) for heads in (16, 100)),
    *(case("gated_linear_attention", str(size), gated(200, size)) for size in (64, 128)),
]
OTHERS = [
    *quantised(1),
    *quantised(13, 416, dtype=f16),
    *quantised(300, 416),
    case(signed_nibbles, "ragged", nibbles),
    *(case(added_parts, str(n), bytes_of(n)) for n in (264, 131)),
    case("low_rank", "ragged", floats(bf16, (700, 520), (392, 520), (700, 24), (392, 24))),
    *(case("residual_linear", str(n), floats(bf16, (600, 515), (n, 515), (n,), (600, n))) for n in (392, 391)),
    case(chained_f64, "ragged", floats(f64, (300, 64), (210, 64), (210, 64))),
]
LARGE = [
    *(
        case(name, f"{dtype}_{m}x{n}x{k}", floats(dtype, (m, k), (n, k) if name == "linear" else (k, n)), reference)
        for name, reference in (("linear", lambda x, w: x @ w.T), ("matmul", np.matmul))
        for dtype in (bf16, f32, f64)
        for m, n, k in ((1300, 1504, 520), (1300, 1501, 515), (40, 200, 1304), (70, 33, 45), (2, 3, 5001))
    ),
    case("matmul", "views", shifted, np.matmul),
    case("matmul", "both_transposed", lambda d: [x.T for x in floats(bf16, (515, 601), (523, 515))(d)], np.matmul),
]


@pytest.mark.parametrize("case", SCALED + OTHERS, ids=str)
def test_matches_the_interpreter(on_gpu, case):
    check(case, on_gpu(case.kernel))


@pytest.mark.parametrize("case", CHAINED, ids=str)
def test_chained_dots(on_gpu, case):
    # The f32 outputs add products of sides that were rounded to 16 bits.
    check(case, on_gpu(case.kernel), tolerance=1.6e-2)


@pytest.mark.parametrize("case", SCALED + quantised(300, 416)[:3], ids=str)
@pytest.mark.parametrize(
    "tiling", [{"rows": 256, "columns": 128, "cluster": 2}, {"rows": 128, "columns": 256}], ids=str
)
def test_large_tiles(on_gpu, case, tiling):
    check(case, on_gpu(case.kernel, tiling))


@pytest.mark.parametrize(
    "tiling",
    [{}, {"rows": 128, "columns": 128, "cluster": 2, "ping_pong": True}, {"rows": 128, "columns": 256}],
    ids=str,
)
def test_closing_arithmetic_with_several_loads_and_stores(on_gpu, tiling):
    def make(d, m, n):
        x, w, gate, bias = floats(bf16, (2, m, 136), (n, 136), (2, m, n), (n,))(d)
        gate[0, 0, :5] = np.inf, -np.inf, np.nan, 88, -88
        return x, w, gate, d.floats(m, n), bias

    def reference(x, w, gate, before, bias):
        share = 1 / (1 + np.exp(-gate))
        return x @ w.T * share, x @ w.T + before + bias, share

    compiled = on_gpu(gated_twice, tiling)
    for m, n in ((2700, 1432), (300, 391), (70, 40)):
        check_reference(case(gated_twice, f"{m}x{n}", functools.partial(make, m=m, n=n), reference), compiled)


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_matches_numpy(on_gpu, case):
    check_reference(case, on_gpu(case.kernel))


@pytest.mark.parametrize("dtype", [bf16, f16, f8e4m3], ids=str)
@pytest.mark.parametrize("shape", [(1500, 1536, 32768), (16, 9000, 20000), (70, 70, 4000)], ids=str)
def test_sums_of_one_sign_keep_their_accuracy_in_f32(on_gpu, dtype, shape):
    m, n, k = shape
    x, w = np.random.default_rng(0).uniform(0.5, 2, (2, 8, k)).astype(dtype.numpy)
    got = on_gpu(KERNELS["wide_linear"])(x=np.resize(x, (m, k)), w=np.resize(w, (n, k)))
    np.testing.assert_allclose(got[:8, :8], x.astype("f8") @ w.astype("f8").T, rtol=1e-5)


def test_an_f32_product_keeps_every_bit_and_every_special_value(on_gpu):
    matmul, random = on_gpu(KERNELS["matmul"]), np.random.default_rng(0)
    a = (random.normal(size=(256, 256)) * 2.0 ** random.integers(-80, 120, (256, 256))).astype("f4")
    a[0, 0] = np.finfo("f4").max
    np.testing.assert_array_equal(matmul(a=a, b=np.eye(256, dtype="f4")), a)
    np.testing.assert_array_equal(matmul(a=np.eye(256, dtype="f4"), b=a), a)
    a, b = random.normal(size=(2, 256, 256)).astype("f4")
    a[1, 2], a[3, 4], a[5, 6], b[2, 7], b[4, 8], b[2, 9], b[10, 11] = np.inf, -np.inf, np.nan, 0, np.inf, 1, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(matmul(a=a, b=b), (a[:, :, None].astype("f8") * b).sum(1), atol=2e-5)


@kernel
def two_layers(x: f32[M, K], first: f32[N, K], second: f32[N, K], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, :] @ first[n, :] - 2 * (x[m, :] @ second[n, :])


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("turned", ["x", "first", "first second"])
def test_thin_products_with_transposed_sides(torch, target, rows, turned):
    shapes = {"x": (rows, 520), "first": (1028, 520), "second": (1028, 520)}
    sides = {name: torch.randint(-3, 5, shape, device="cuda").float() for name, shape in shapes.items()}
    sides |= {name: sides[name].T.contiguous().T for name in turned.split()}
    expected = sides["x"].double() @ (sides["first"] - 2 * sides["second"]).double().T
    assert torch.equal(tw.compile(two_layers, target)(**sides).double(), expected)


def test_padded_sides_are_captured_in_a_graph(torch, target):
    matmul = tw.compile(KERNELS["matmul"], target)
    a, b = (torch.randn(1027, 1027, device="cuda").bfloat16() for _ in range(2))
    out, graph = matmul(a, b), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matmul(a, b, out)
    a.add_(1)
    graph.replay()
    torch.testing.assert_close(out, (a.float() @ b.float()).bfloat16(), rtol=2e-2, atol=1e-2)


def test_no_slot_is_refilled_while_it_is_being_read(torch, target, examples):
    """The sides of an f32 product pass through registers."""
    a, b = (torch.randn(shape, device="cuda") + 0.25 for shape in ((6144, 1024), (1024, 4096)))
    matmul = tw.compile(examples["matmul"], target)
    first = matmul(a, b)
    assert all(torch.equal(matmul(a, b), first) for _ in range(500))
