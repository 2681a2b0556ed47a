"""How the GPU's tests and commands move arrays, with the host standing in for the device."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import InOut, Out, dims, f16, grid, i32, indices, kernel, tiles
from tilewheel.testing import Data, Place

pytest.importorskip("torch", reason="PyTorch holds a device's arrays")

HOST = Place("cpu", torch_device="cpu")
M, N = dims("M N")
VIEWS = {
    "dense": lambda x: x,
    "unaligned": lambda x: x[1:, 3:],
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-2, ::-1],
    "empty": lambda x: x[:0, ::-1],
}


@kernel
def shuffle(x: InOut[f16[M, N]], y: f16[M, N], old: Out[f16[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        old[m, n] = x[m, n]
        x[m, n] = y[m, n] * 2


@pytest.mark.parametrize("view", VIEWS)
def test_arrays_keep_their_values_in_any_strides(view):
    x = VIEWS[view](Data(view).floats(7, 9, dtype=f16))
    y = np.broadcast_to(Data("y").floats(x.shape[1], dtype=f16), x.shape)
    doubled, old = HOST.on_numpy(shuffle)(x, y=y)
    np.testing.assert_array_equal(doubled.astype("f4"), y.astype("f4") * 2)
    np.testing.assert_array_equal(old.astype("f4"), x.astype("f4"))


def test_an_upload_keeps_strides_and_alignment():
    x = np.zeros((4, 8), np.float32)[:, 1::2]
    sent = HOST.upload(x)
    assert (sent.stride(), sent.data_ptr() % 16) == ((8, 2), x.ctypes.data % 16)


def test_a_kernel_with_no_input_gets_its_outputs():
    @kernel
    def count(out: Out[i32[5]]):
        out[:] = indices(5)

    assert HOST.on_numpy(count)().tolist() == [0, 1, 2, 3, 4]


def test_a_stray_write_is_seen(monkeypatch):
    monkeypatch.setattr(tw, "compile", lambda *_, **__: lambda x, y: x.as_strided((7,), (1,)).zero_())
    with pytest.raises(AssertionError, match="wrote outside `x`"):
        HOST.on_numpy(shuffle)(*np.ones((2, 2, 3), f16.numpy))
