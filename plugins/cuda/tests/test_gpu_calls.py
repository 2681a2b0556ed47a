"""Streams, graphs, array libraries and errors, on a GPU."""

import subprocess
import sys
import threading

import pytest
import tilewheel as tw
from tilewheel import Exclusive, Out, dims, f32, grid, kernel, tiles, zeros
from tilewheel.testing import GRADIENT_CASES, check_gradients

M, N = dims("M N")


@kernel
def column_totals(x: f32[M, N], out: Exclusive[f32[N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[n] += x[m, n].sum(m)


@kernel
def carried_row(x: f32[M, N], out: Out[f32[N]]):
    total = zeros(N)
    for m in tiles(M):
        total = total.max(N) * 0.5 + x[m, :].sum(m)
    out[:] = total


@pytest.fixture(scope="module")
def add(examples, target):
    return tw.compile(examples["add"], target)


def keep_busy(torch):
    torch.cuda._sleep(50_000_000)


def test_a_kernel_called_from_source_finds_the_gpu(torch, examples):
    x = torch.rand(1000, device="cuda")
    result = examples["add"](x, x)
    assert result.device == x.device and torch.equal(result, x + x)


def test_launches_on_the_current_stream(torch, add):
    x = torch.zeros(4096, device="cuda")
    add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy(torch)
        x.fill_(3)
        result = add(x, x)
    torch.cuda.synchronize()
    assert (result == 6).all()


def test_a_graph_replays_tensor_maps_and_workspaces(torch, examples, target):
    matmul, totals = tw.compile(examples["matmul"], target), tw.compile(column_totals, target)
    a, x = torch.zeros(256, 256, device="cuda", dtype=torch.bfloat16), torch.zeros(5000, 40, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # the first calls, which load the modules
        product, total = matmul(a, a), totals(x)
    for value in (1, 2):
        a.fill_(value), x.fill_(value)
        graph.replay()
        assert (product == 256 * value**2).all() and (total == 5000 * value).all()


def test_exclusive_sums_repeat_their_bits_in_any_strides(torch, target):
    totals, x = tw.compile(column_totals, target), torch.randn(100_000, 24, device="cuda") + 1
    spaced = torch.full((48,), 7.0, device="cuda")
    totals(x, out=spaced[::2])
    torch.testing.assert_close(spaced[::2], x.double().sum(0).float())
    assert (spaced[1::2] == 7).all()
    assert all(torch.equal(totals(x), totals(x)) for _ in range(5))


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_exclusive_cells_that_nothing_adds_to_end_as_zero(torch, target, rows):
    @kernel
    def diagonal(x: f32[M, N], out: Exclusive[f32[N, N]]):
        for i, n in grid(range(M), tiles(N)):
            out[n, n] += x[i, n]

    x, out = torch.ones(rows, 40, device="cuda"), torch.ones(40, 40, device="cuda")
    assert torch.equal(tw.compile(diagonal, target)(x, out), torch.diag(x.sum(0)))
    assert torch.equal(tw.compile(column_totals, target)(x, out[0].fill_(1)), x.sum(0))


def test_allocates_nothing_but_outputs(torch, examples, target):
    attention = tw.compile(examples["causal_attention"], target)
    q = torch.randn(1, 8, 4096, 128, device="cuda", dtype=torch.bfloat16)
    out = attention(q, q, q)
    torch.cuda.reset_peak_memory_stats()
    attention(q, q, q, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_addresses_have_64_bits(torch, examples, target):
    x = torch.ones(3, 2**30, device="cuda", dtype=torch.bfloat16)[:, :4096]
    out = torch.empty_strided(x.shape, x.stride(), device="cuda", dtype=x.dtype)
    assert (tw.compile(examples["softmax"], target)(x, out=out) == 2.0**-12).all()


def test_works_from_a_thread_with_no_context(torch, add):
    x, out = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    thread = threading.Thread(target=add, args=(x, x, out))
    thread.start()
    thread.join()
    assert (out == 2).all()


def green_context(driver):
    _, whole = driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    _, parts, *_ = driver.cuDevSmResourceSplitByCount(1, whole, 0, 16)
    _, description = driver.cuDevResourceGenerateDesc(parts[:1], 1)
    _, green = driver.cuGreenCtxCreate(description, 0, driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    return driver.cuCtxFromGreenCtx(green)[1]


def test_launches_in_the_callers_green_context(torch, examples, target):
    from cuda.bindings import driver

    a, out = torch.ones(512, 512, device="cuda").half(), torch.zeros(512, 512, device="cuda").half()
    matmul = tw.compile(examples["matmul"], target)
    matmul(a, a, torch.empty_like(out))
    torch.cuda.synchronize()
    assert not int(driver.cuCtxPushCurrent(context := green_context(driver))[0])
    try:
        matmul(a, a, out)
        assert int(driver.cuCtxGetCurrent()[1]) == int(context) and not int(driver.cuCtxSynchronize()[0])
    finally:
        driver.cuCtxPopCurrent()
    assert (out == 512).all()


def test_cupy_arrays_on_their_stream(torch, add):
    cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(3000, dtype="f4")
        result = add(x[::-3], x[:1000])
        stream.synchronize()
        assert isinstance(result, cupy.ndarray) and (result == x[::-3] + x[:1000]).all()
    assert (add(torch.ones(1000, device="cuda"), x[:1000]) == torch.arange(1, 1001, device="cuda")).all()


def test_arguments_on_different_devices_are_refused(torch, add):
    with pytest.raises(ValueError, match=r"add.*cpu"):
        add(torch.ones(4, device="cuda"), torch.ones(4))


def test_a_build_for_another_gpu_says_so(torch, examples):
    other = "sm_89" if torch.cuda.get_device_capability() == (7, 5) else "sm_75"
    x = torch.ones(4, device="cuda")
    with pytest.raises((RuntimeError, ValueError), match=f"built for {other}, and GPU 0 is sm_"):
        tw.compile(examples["add"], f"cuda:{other}")(x, x)


@pytest.mark.parametrize("length", [16384, 16385, 300_000])
def test_a_carried_row_has_no_limit(torch, target, length):
    assert (tw.compile(carried_row, target)(torch.ones(1, length, device="cuda")) == 1).all()


def test_print(torch, target, tmp_path):
    (tmp_path / "talk.py").write_text(
        "import torch\n"
        "from tilewheel import *\n"
        "@kernel\n"
        "def talk(x: i64[3], out: Out[i64[3]]):\n"
        "    print(f'100% \"é\" {x[:]} {x[0] / 4:.2f}')\n"
        "    out[:] = x[:]\n"
        f"compile(talk, {target!r})(torch.tensor([1, -2, 2**40], device='cuda'))\n"
        "torch.cuda.synchronize()\n",
        encoding="utf-8",
    )
    printed = subprocess.run([sys.executable, tmp_path / "talk.py"], capture_output=True, check=True, encoding="utf-8")
    assert sorted(printed.stdout.splitlines()) == [f'100% "é" {number} 0.25' for number in (-2, 1, 2**40)]


def test_jax_arrays_get_outputs_from_the_driver(torch, add, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    numpy = pytest.importorskip("jax.numpy", reason="needs JAX and an NVIDIA GPU")
    x = numpy.arange(3000, dtype="f4")
    result = add(x, x)
    assert result.device == x.device and (result == 2 * x).all()


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_derived_gradients(on_gpu, case):
    check_gradients(case, on_gpu)
