"""`tilewheel explain`."""

import re

import pytest
from tilewheel.cli import main

KERNELS = """
from tilewheel import *

M, N, K = dims("M N K")


@kernel
def totals(x: f32[M, N], out: Out[f32[M]]):
    for m in grid(tiles(M)):
        out[m] = x[m, :].sum(N)


@kernel
def settle(x: f32[M, N], out: Out[f32[M]]):
    for m in grid(range(M)):
        state = 0.0
        for n in range(N):
            state = tanh(state + x[m, n])
        out[m] = state


@kernel
def stepped(x: InOut[f32[N]], steps: i32):
    for _ in range(steps):
        for n in grid(tiles(N)):
            x[n] += 1


@kernel
def product(a: bf16[M, K], b: bf16[K, N], out: Out[bf16[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@kernel
def strided(a: bf16[M, K], b: bf16[K, N], step: i32, out: Out[bf16[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += padded(a, 0)[m * step, k] @ b[k, n]
        out[m, n] = acc


@kernel
def windowed(a: bf16[M, K], b: bf16[K, N], share: f32, out: InOut[bf16[M, N]]):
    for m, n in grid(tiles(i32(M * share)), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
"""


@pytest.fixture
def explain(tmp_path, capsys):
    def run(name, target, *pairs, status=0):
        (path := tmp_path / "kernels.py").write_text(KERNELS)
        assert main(["explain", f"{path}:{name}", "--target", target, "--set", *pairs]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "msl"])
def test_the_steps_follow_the_extents(explain, target):
    few, many = explain("totals", target, "M=2", "N=1000000"), explain("totals", target, "M=100000", "N=64")
    assert "step 2" in few and "scratch" in few and "slow" not in few
    assert "step 2" not in many and "m=100,000" in many


def test_a_loop_that_cannot_be_split_is_named_only_where_that_is_slow(explain):
    few = explain("settle", "cuda:sm_90a", "M=2", "N=1000000")
    assert "kernels.py:17:9: instances are few, and this is not split: `state` is no sum" in few
    assert "slow" not in explain("settle", "cuda:sm_90a", "M=1000000", "N=64")


def test_a_repeated_launch_is_shown_once(explain):
    assert "step 1, 50 times" in explain("stepped", "cpu", "N=100", "steps=50")


def test_what_decides_the_steps_has_to_be_given(explain):
    assert "add --set N=4096" in explain("totals", "cpu", "M=2", status=1)
    assert "add --set steps=1" in explain("stepped", "cpu", "N=2", status=1)


def test_a_gpu_says_its_path_blocks_and_tiles(explain):
    aligned = explain("product", "cuda:sm_90a", "M=4096", "N=4096", "K=4096")
    assert "wgmma products fed by the copy engine" in aligned and "slow" not in aligned
    assert re.search(r"blocks +\d+ of \d+ threads\n +tiles +m=\d+, n=\d+, k=\d+", aligned)
    odd = explain("product", "cuda:sm_90a", "M=4096", "N=4096", "K=4095")
    assert "fed by the copy engine from padded copies of a" in odd and "slow" not in odd
    odd = explain("product", "cuda:sm_80", "M=4096", "N=4096", "K=4095")
    assert "rows of `a` have 8,190 bytes, no multiple of 16" in odd


def test_a_step_that_the_call_gives_decides_how_a_side_is_fetched(explain):
    near, far = (explain("strided", "cuda:sm_90a", f"step={step}", "M=4096", "N=4096", "K=4096") for step in (2, 9))
    assert "copy engine" in near and "copy engine" not in far


def test_a_bound_that_the_launcher_cannot_work_out_does_not_shrink_the_tiles(explain):
    found = explain("windowed", "cuda:sm_90a", "share=1", "M=4096", "N=4096", "K=4096")
    assert min(map(int, re.search(r"tiles +m=(\d+), n=(\d+)", found).groups())) >= 128
