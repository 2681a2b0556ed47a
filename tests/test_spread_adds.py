"""`+=` from many instances, where a GPU would add each term to its cell. The interpreter adds in the same way."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, bf16, dims, f32, grid, ir, kernel, threads, tiles
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel.passes.spread_adds import spread_adds

M, N, K = dims("M N K")


@kernel
def by_threads(x: f32[N], out: Accumulate[f32[2]]):
    for first in grid(range(0, N, 32)):
        for t in threads(32):
            if first + t < N:
                out[1] += x[first + t]


@kernel
def by_dots(a: bf16[M, K], b: bf16[K, N], out: Accumulate[f32[M, N]], total: Accumulate[f32[()]]):
    for m, n in grid(tiles(M), tiles(N)):
        for k in tiles(3, K, size=2):
            product = a[m, k] @ b[k, n]
            out[m, n] += product
            total[()] += product.sum()


@kernel
def by_rows(x: f32[M, N], peaks: Out[f32[M]], out: Accumulate[f32[N]]):
    for m in grid(range(M - 1, -1, -1)):
        peaks[m] = peak = x[m, :].max(N)
        out[:] += x[m, :] / peak


def arguments(kernel, count):
    random = np.random.default_rng(count)
    if kernel is by_dots:
        return [random.integers(1, 4, shape).astype(bf16.numpy) for shape in ((3, count), (count, 70))]
    return [random.uniform(1, 2, (count,) if kernel is by_threads else (count, 9)).astype("f4")]


@pytest.mark.parametrize("count", [0, 5, 131])
@pytest.mark.parametrize("kernel", [by_threads, by_dots, by_rows])
def test_copies_give_the_same_sums(kernel, count, monkeypatch):
    given = arguments(kernel, count)
    expected = tw.interpret(kernel)(*given)
    spread = ir.verify_sequence(spread_adds(trace(kernel), most=4, longest_row=8))
    assert len(spread.programs) >= 3
    monkeypatch.setattr("tilewheel.jit.trace", lambda *_, **__: spread)
    got = tw.interpret(kernel, strict=False)(*given)
    for own, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, expected)), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-5)


def test_tenths_from_many_threads_keep_their_accuracy_on_a_gpu():
    x = np.full(60_000, 0.1, "f4")
    assert abs(np.cumsum(x)[-1] / 6000 - 1) > 1e-4
    np.testing.assert_allclose(tw.compile(by_threads, "msl", simulate=True)(x), [0, 6000], rtol=1e-5)


def test_the_cpu_has_no_copies():
    assert len(prepare(trace(by_threads), find_target("cpu")[1]).programs) == 1
