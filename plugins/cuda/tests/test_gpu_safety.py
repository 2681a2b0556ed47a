"""Awkward memory, wild indices, threads and names, on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Exclusive, Out, bf16, dims, dot, f32, grid, i32, kernel, tiles, zeros
from tilewheel.testing import CASES, Case, check, example_cases

EXAMPLES = example_cases(Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py")
KERNELS = {case.kernel.__name__: case.kernel for case in (*CASES, *EXAMPLES)}
M, N, K, S = dims("M N K S")
WILD = np.int32([-1, -(2**31), 2**31 - 1, 2**30, 2**27, 1000])


@kernel
def totals(x: bf16[M, N], out: Exclusive[f32[N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[n] += x[m, n].to(f32).sum(m)


@kernel
def routed_product(x: bf16[S, K], rows: i32[M], w: bf16[K, N], places: i32[M], out: Out[bf16[S, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[places[m], n] = dot(x[rows[m], :], w[:, n], over=K)


def floats(d, *shapes):
    return [d.floats(*shape, dtype=bf16, mean=0.1, spread=0.5) for shape in shapes]


def shifted(array):
    return np.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape)


VIEWS = {
    "reversed_rows": lambda x: x[::-1],
    "reversed_columns": lambda x: x[..., ::-1],
    "repeated_rows": lambda x: np.broadcast_to(x[:1], x.shape),
    "repeated_columns": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "spaced": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "unaligned": shifted,
}
CALLS = {
    "add": lambda d: floats(d, (5000,), (5000,)),
    "softmax": lambda d: floats(d, (7, 20000)),
    "rms_norm": lambda d: floats(d, (9, 1024), (1024,)),
    "matmul": lambda d: floats(d, (200, 136), (136, 264)),
    "matmul_split_k": lambda d: floats(d, (72, 3000), (3000, 40)),
    "causal_attention": lambda d: floats(d, *[(2, 2, 200, 64)] * 3),
    "histogram": lambda d: [d.integers(1600, dtype=tw.u8)],
}


@pytest.mark.parametrize("name", CALLS)
def test_any_strides_and_addresses(on_gpu, name):
    run = on_gpu(KERNELS[name])
    for label, view in VIEWS.items():
        check(Case(f"{name}-{label}", "", KERNELS[name], lambda d, view=view: map(view, CALLS[name](d)), None), run)


def wild_pages(d):
    table = d.random.permutation(40).reshape(4, 10).astype(np.int32)
    table[:, 1::2] = d.random.choice(WILD, (4, 5))
    return *floats(d, (4, 2, 4, 64), *[(40, 16, 2, 64)] * 2), table, np.int32([160, -(2**31), 3000, -1])


def wild_routes(d):
    rows, places = (d.random.permutation(200).astype(np.int32) for _ in range(2))
    rows[::3], places[1::3] = d.random.choice(WILD, (2, 67))
    x, w = floats(d, (200, 72), (72, 136))
    return x, rows, w, places


def wild_offsets(*offsets):
    return lambda d: (*floats(d, (300, 72), (len(offsets) - 1, 72, 136)), np.int32(offsets))


def wild_window(stride, pad):
    return lambda d: (*floats(d, (9, 12, 12, 64), (3, 3, 64, 64), (9, 6, 6, 64)), stride, pad)


WILD_CALLS = {
    "pages": (KERNELS["paged_decode"], wild_pages),
    "routes": (routed_product, wild_routes),
    "offsets_outside": (KERNELS["grouped_product"], wild_offsets(-300, 50, 50, 190, 2000)),
    "offsets_falling": (KERNELS["grouped_product"], wild_offsets(2**31 - 1, 290, 37, 280, -(2**31))),
    "offsets_at_the_top": (KERNELS["grouped_product"], wild_offsets(2**31 - 200, 2**31 - 1, 0, 100)),
    "offsets_at_the_bottom": (KERNELS["grouped_product"], wild_offsets(100, -(2**31), 300 - 2**31)),
    **{f"window_{s}_{p}": (KERNELS["conv2d"], wild_window(s, p)) for s, p in ((0, 1), (-1, -9), (8, 1), (9, 1))},
    **{
        f"window_{s}_{p}": (KERNELS["conv2d"], wild_window(s, p))
        for s, p in ((2**30, 0), (1, 2**31 - 1), (2, -(2**31)))
    },
}


@pytest.mark.parametrize("name", WILD_CALLS)
def test_wild_indices_read_zero_and_write_nothing(on_gpu, name):
    wild, make = WILD_CALLS[name]
    check(Case(name, "", wild, make, None, strict=False), on_gpu(wild))


@pytest.mark.parametrize("stride", [2**31 + 8, 2**31 + 1])
def test_rows_that_lie_gigabytes_apart(torch, target, stride):
    x, out = (torch.empty_strided((3, 20480), (stride, 1), device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x.copy_(torch.arange(1, 4)[:, None])
    softmax, matmul = (tw.compile(KERNELS[name], target) for name in ("softmax", "matmul"))
    for length in (4096, 20480):
        torch.testing.assert_close(softmax(x[:, :length], out[:, :length]), x[:, :length].softmax(1))
    matmul(x[:, :64], torch.ones_like(x[:1, :256]).repeat(64, 1), out[:, :256])
    assert torch.equal(out[:, :256], 64 * x[:, :256])


def test_tensors_of_over_two_billion_elements(torch, target):
    x = torch.zeros(2**19 + 100, 4096, device="cuda", dtype=torch.bfloat16)
    x[-100:] = last = torch.randint(3, (100, 4096), device="cuda").bfloat16()
    softmax, matmul = (tw.compile(KERNELS[name], target) for name in ("softmax", "matmul"))
    assert torch.equal(tw.compile(totals, target)(x), last.float().sum(0))
    assert torch.equal(matmul(x, last[:16].T)[-100:], (last.float() @ last[:16].float().T).bfloat16())
    result = softmax(x)
    torch.testing.assert_close(result[-100:], last.softmax(1))
    assert (result[:: 2**12][:-1] == 2.0**-12).all()


@pytest.mark.parametrize("size", [2**31 - 1, 2**31 - 16])
def test_the_longest_extent(torch, target, size):
    x = torch.zeros(size, device="cuda", dtype=torch.uint8)
    x[-3:] = 7
    counts = tw.compile(KERNELS["histogram"], target)(x)
    assert (counts[0], counts[7], counts.sum()) == (size - 3, 3, size)


def test_eight_threads_on_streams_of_their_own(torch, target):
    add_up, matmul = tw.compile(totals, target), tw.compile(KERNELS["matmul"], target)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((4096, 64), number, device="cuda", dtype=torch.bfloat16)
            results = [add_up(matmul(x, x[:64])) for _ in range(50)]
            return {value for result in results for value in result.tolist()}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{4096 * 64 * number**2} for number in range(8)]


def test_a_kernel_that_starts_early_sees_all_that_came_before(torch, target):
    add, matmul = (tw.compile(KERNELS[name], target) for name in ("add", "matmul"))
    x, y, one = (torch.full((1024, 1024), value, device="cuda", dtype=torch.bfloat16) for value in (0, 0, 1))
    reverse = torch.eye(1024, device="cuda", dtype=torch.bfloat16).flip(0)
    add(one[0], one[0]), matmul(one, one)
    torch.cuda._sleep(20_000_000)  # so that the calls queue up
    for _ in range(80):
        add(x.view(-1), one.view(-1), y.view(-1))
        add(y.view(-1), one.view(-1), x.view(-1))
        matmul(reverse, x, y)
        torch.add(y, one, out=x)
    assert (x == 240).all()


@kernel
def __global__(float: bf16[M, K], threadIdx: bf16[K, N], shared_memory: Exclusive[f32[M, N]], asm: f32, warpgroup: i32):
    for template, uint4, part in grid(tiles(M), tiles(N), tiles(K, size=128)):
        __restrict__ = zeros(template, uint4)
        for volatile in tiles(part):
            __restrict__ += float[template, volatile] @ threadIdx[volatile, uint4]
        __syncthreads = __restrict__ * asm
        shared_memory[template, uint4] += __syncthreads + (part.start == 0) * warpgroup


def test_names_that_are_cudas_own(on_gpu):
    for k in (264, 131):
        make = lambda d, k=k: (*floats(d, (70, k), (k, 40)), None, 0.5, 3)  # noqa: E731
        check(Case("keywords", "", __global__, make, None), on_gpu(__global__))
