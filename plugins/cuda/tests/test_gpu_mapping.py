"""Each way to map work to threads, long sums, and calls that take scratch, on a GPU."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tilewheel as tw
from tilewheel import Exclusive, Out, dims, f32, grid, kernel, rsqrt, scratch, tiles
from tilewheel.testing import check, check_reference

SIMT_FILE = str(Path(__file__).parents[2] / "simt/tests/simt_cases.py")
SIMT = runpy.run_path(SIMT_FILE)
STENCILS = runpy.run_path(str(Path(__file__).parents[2] / "simt/tests/simt_stencils.py"))
M, N = dims("M N")


@pytest.mark.parametrize("case", [*SIMT["MAPPED"], *SIMT["ATTENTIONS"]], ids=str)
def test_matches_the_interpreter(on_gpu, case):
    (check_reference if case.reference else check)(case, on_gpu(case.kernel))


@pytest.mark.parametrize("name", SIMT["SMALL"])
def test_small_calls(on_gpu, name, monkeypatch):
    runpy.run_path(SIMT_FILE)["check_small"](name, on_gpu, monkeypatch)


@pytest.mark.parametrize("width", [1024, 1027])
def test_rows_are_summed_by_key(on_gpu, width):
    SIMT["check_grouped_rows"](on_gpu, 33_001, width)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_popular_cells_keep_their_accuracy(on_gpu, is_sorted):
    SIMT["check_popular_cells"](on_gpu, is_sorted)


def test_popular_cells_of_two_operands(on_gpu):
    SIMT["check_popular_pairs"](on_gpu)


@pytest.mark.parametrize("seed", range(16))
def test_drawn_stencils(on_gpu, seed, tmp_path):
    STENCILS["check_stencil"](seed, on_gpu, tmp_path)


@pytest.mark.parametrize("summing", SIMT["SUMS"], ids=lambda each: each.__name__)
def test_long_sums_of_tenths(torch, target, summing):
    def last_of(rows):
        return float(tw.compile(summing, target)(torch.full((rows, 4), 0.1, device="cuda")).flatten()[-1])

    SIMT["check_tenths"](summing, last_of, 2**26)


@pytest.mark.parametrize("length", [4, 5000, 40_000])
def test_a_scaled_row_is_one_number_in_every_pass(on_gpu, length):
    SIMT["check_huge_rows"](on_gpu, length)


def test_quick_functions_are_not_taken_where_their_error_would_show(on_gpu):
    SIMT["check_slopes"](on_gpu)


def test_division_by_a_count_is_correctly_rounded(torch, target):
    @kernel
    def shares(x: f32[N], count: tw.i32, out: Out[f32[N]]):
        for n in grid(tiles(N)):
            out[n] = x[n] / count

    x = torch.cat([torch.randn(1 << 20) * 1e3, torch.tensor([0.0, -0.0, torch.inf, 3e38])])
    for count in (3, -7, 1001, 2**24 - 1):
        exact = (x.double() / count).float()
        assert torch.equal(tw.compile(shares, target)(x.cuda(), count).cpu().view(torch.int32), exact.view(torch.int32))


@kernel
def unit_norm(x: f32[M, N], out: Out[f32[M, N]]):
    squares = scratch(Exclusive[f32[()]])
    for m, n in grid(tiles(M), tiles(N)):
        squares[()] += (x[m, n] ** 2).sum()
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, n] * rsqrt(squares[()])


def test_scratch_from_several_threads_and_streams(torch, target):
    normalise = tw.compile(unit_norm, target)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((256 * number, 256 * number), float(number), device="cuda")
            results = [normalise(x) for _ in range(20)]
            return all(torch.allclose(each, torch.full_like(x, 1 / len(x)), 1e-5, 0) for each in results)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(1, 7)))


def test_scratch_in_a_graph_that_is_instantiated_twice(torch, target):
    from cuda.bindings import driver

    normalise, x = tw.compile(unit_norm, target), torch.ones(1024, 1024, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        out = normalise(normalise(x))
    made = [driver.cuGraphInstantiate(driver.CUgraph(graph.raw_cuda_graph()), 0) for _ in range(2)]
    for rows, (status, instance) in zip((1024, 16), made, strict=True):
        assert status == driver.CUresult.CUDA_SUCCESS
        x.zero_()[:rows] = 3
        driver.cuGraphLaunch(instance, torch.cuda.current_stream().cuda_stream)
        torch.testing.assert_close(out, x / x.norm(), rtol=1e-5, atol=0)
        driver.cuGraphExecDestroy(instance)


def test_scratch_that_cannot_be_had_is_a_memory_error(torch, target):
    @kernel
    def outer(x: f32[N], out: Out[f32[N]]):
        table = scratch(f32[N, N])
        for i, j in grid(tiles(N), tiles(N)):
            table[i, j] = x[i] * x[j]
        for n in grid(tiles(N)):
            out[n] = table[n, 0]

    out = torch.full((1 << 20,), 7.0, device="cuda")
    with pytest.raises(MemoryError):
        tw.compile(outer, target)(torch.ones_like(out), out)
    assert (out == 7).all()


def test_a_bad_index_in_a_captured_first_call_is_raised_by_the_next(torch, target):
    @kernel
    def pick(x: f32[N], places: tw.i32[M], out: Out[f32[M]]):
        for m in grid(tiles(M)):
            out[m] = x[places[m]]

    picking, x = tw.compile(pick, target), torch.ones(8, device="cuda")
    places = torch.full((4,), 8, device="cuda", dtype=torch.int32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        picking(x, places)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="`x`"):
        picking(x, places - 1)
    assert (picking(x, places - 1) == 1).all()


@pytest.mark.parametrize("dtype", [tw.u8, tw.bf16, f32, tw.f64], ids=str)
def test_a_transposed_input_is_copied_in_tiles_of_any_shape(torch, target, dtype):
    @kernel
    def copied(x: dtype[3, M, N], out: Out[dtype[3, M, N]]):
        for b, m in grid(range(3), range(M)):
            out[b, m, :] = x[b, m, :]

    copy = tw.compile(copied, target)
    for m, n in ((2, 70_001), (70_001, 3), (515, 1027)):
        x = torch.randint(256, (3, m, n), device="cuda").to(getattr(torch, dtype.numpy.name))
        for order in ((0, 2, 1), (2, 1, 0)):
            assert torch.equal(copy(x.permute(order).contiguous().permute(order)), x)
