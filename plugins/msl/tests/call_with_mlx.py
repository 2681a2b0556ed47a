"""Calls the package in the current folder with real MLX arrays: as Linux exports them, and then as a Mac does."""

import ctypes
import importlib
import sys

import fake_metal
import mlx.core as mx
import numpy as np

sys.path.insert(0, "")
sys.modules.update(fake_metal.modules(device := fake_metal.Device()))
softmax = importlib.import_module("onmetal.kernels").on("msl").softmax
X = np.random.default_rng(0).normal(1, 1, (40, 5)).astype(np.float32)
address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def check():
    # It is lazy, strided and offset.
    x = (mx.array(X) * 2).T[1:]
    y = softmax(x)
    assert isinstance(y, mx.array) and mx.allclose(y, mx.softmax(x, axis=1), rtol=1e-5)
    ((_, (*bound, _), _),) = device.command_buffers[-1].dispatches
    assert [each.ctypes.data for each in bound] == [np.asarray(each).ctypes.data for each in (x, y)]


def export_as_on_a_mac(self, array):
    def export(dl_device=(8, 0), **_):
        capsule = array.__dlpack__()
        if dl_device == (8, 0):
            tensor = (ctypes.c_uint64 * 6).from_address(address_of(capsule, b"dltensor"))
            memory = (ctypes.c_char * (tensor[5] + X.nbytes)).from_address(tensor[0])
            tensor[0], tensor[1] = device.lend(memory), 8
        return capsule

    self.array, self.__dlpack__, self.__dlpack_device__ = array, export, lambda: (8, 0)


check()
assert (device.copies, len(device.foreign)) == (0, 0)
sys.modules["onmetal._kernels_compiled.libraries"].MlxMemory.__init__ = export_as_on_a_mac
device.takes_pages = False
check()
assert (device.copies, len(device.foreign)) == (0, 2)
