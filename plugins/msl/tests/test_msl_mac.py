"""For a Mac's owner: what test_msl_wheel.py can only imitate."""

import gc
import importlib
import sys

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Out, dims, f32, grid, kernel, tiles

pytestmark = pytest.mark.skipif(sys.platform != "darwin", reason="needs a Mac")

M, N = dims("M N")
X = np.random.default_rng(0).normal(1, 1, (1024, 1031)).astype(np.float32)


@kernel
def doubled(x: f32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = 2 * x[m, n]


def test_mlx_arrays_are_read_after_their_evaluation():
    mx = importlib.import_module("mlx.core")
    y = tw.compile(doubled, "msl")((mx.array(X) + 1).T[1:])
    assert isinstance(y, mx.array)
    np.testing.assert_array_equal(np.asarray(y + 1), 2 * (X + 1).T[1:] + 1)


def test_mps_tensors_are_read_after_the_work_on_them():
    torch = importlib.import_module("torch")
    y = doubled((torch.from_numpy(X).to("mps") + 1).T[1:])
    assert y.device.type == "mps"
    np.testing.assert_array_equal((y + 1).cpu(), 2 * (X + 1).T[1:] + 1)


def test_calls_leave_no_buffer_behind():
    device, function = importlib.import_module("Metal").MTLCreateSystemDefaultDevice(), tw.compile(doubled, "msl")
    function(X)
    before = device.currentAllocatedSize()
    for _ in range(50):
        function(X.copy())
    gc.collect()
    assert device.currentAllocatedSize() - before < 4 * X.nbytes
