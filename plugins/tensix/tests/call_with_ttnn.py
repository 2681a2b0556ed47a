"""call_with_ttnn.py SITE: a user's script for the wheel of test_wheel.py, run by the simulator's Python."""

import importlib
import os
import sys
import unittest

import ttnn

sys.path.insert(0, sys.argv[1])
kernels = importlib.import_module("totals.kernels")
scale_and_sum = kernels.scale_and_sum
raises = unittest.TestCase().assertRaisesRegex
device = ttnn.open_device(device_id=0)


def on_host(values):
    return ttnn.Tensor(values, [1, 1, 1, len(values)], ttnn.float32, ttnn.TILE_LAYOUT).reshape([len(values)])


def values_of(tensor):
    return tensor.cpu().to(ttnn.ROW_MAJOR_LAYOUT).to_numpy().ravel().tolist()


ramp = [float(place) for place in range(40)]
x = on_host(ramp).to(device)
out, total = scale_and_sum(x, total=on_host([7.0]).to(device), factor=-0.5)
assert tuple(out.shape) == (40,) and out.dtype == ttnn.float32
assert values_of(out)[:40] == [-0.5 * value for value in ramp]
assert values_of(total)[0] == sum(ramp)

norm = sum(value * value for value in ramp) ** 0.5
assert all(abs(got - value / norm) < 1e-6 for got, value in zip(values_of(kernels.unit_norm(x)), ramp, strict=False))
assert values_of(kernels.pick(out, x))[:40] == [-0.5 * value for value in ramp]
with raises(IndexError, "an index is out of range for `x`"):
    kernels.pick(x, out)

dense, _ = scale_and_sum(on_host(ramp).to(ttnn.ROW_MAJOR_LAYOUT).to(device), factor=2.0)
assert dense.layout == ttnn.ROW_MAJOR_LAYOUT and values_of(dense) == [2 * value for value in ramp]

with raises(ValueError, "first tensor is not on a device"):
    scale_and_sum(on_host(ramp))
with raises(ValueError, "argument 'out' is not on a device"):
    scale_and_sum(x, out=on_host(ramp))
with raises(ValueError, "overlaps 'x'"):
    scale_and_sum(x, out=x)
with raises(ValueError, "N"):
    scale_and_sum(on_host(ramp[:9]).to(device))
assert "tilewheel" not in sys.modules
os._exit(0)
