"""call_on_mock_device.py ARCH: a user's script, where tilewheel is installed beside the current ttnn."""

import os
import sys
import unittest

import numpy as np
import tilewheel as tw
import ttnn
from tilewheel import Accumulate, Out, bf16, f8e4m3, grid, i8, tiles, u64
from tilewheel_tensix import launcher

arch, raises = sys.argv[1], unittest.TestCase().assertRaisesRegex
M, N, K = tw.dims("M N K")
device = ttnn.open_device(device_id=0)


@tw.kernel
def most_of_the_api(
    a: bf16[K, M], b: bf16[K, N], codes: i8[M], seed: u64, out: Out[bf16[M, N]], total: Accumulate[i8[M, N]]
):
    """A transposed side, multicast, the vector engine, and a scalar that goes to the compute kernel."""
    for m, n in grid(tiles(M), tiles(N)):
        product = a[:, m] @ b[:, n]
        out[m, n] = tw.exp(product * codes[m] + codes[(codes[0] + seed.to(tw.i32)) % M])
        total[m, n] += product.to(i8)


@tw.kernel
def running_sums(x: f8e4m3[M, N], out: Out[f8e4m3[M, N]]):
    out[:, :] = x[:, :].cumsum(N)


def tensor(dtype, *shape, layout=ttnn.TILE_LAYOUT, memory=ttnn.DRAM_MEMORY_CONFIG):
    return ttnn.allocate_tensor_on_device(ttnn.Shape(list(shape)), dtype, layout, device, memory)


@tw.kernel
def doubled(x: bf16[M, N], out: Out[bf16[M, N]]):
    out[:, :] = 2 * x[:, :]


assert np.__version__.startswith("1.")
x = np.float32([[1, 2.5, -3]]).astype(bf16.numpy)
assert tw.interpret(doubled)(x).tolist() == [[2, 5, -6]]

options = {"multicast": True, "tiles": {"m": 32, "n": 32}}
call = tw.compile(most_of_the_api, f"tensix:{arch}", options)
a, b = tensor(ttnn.bfloat8_b, 40, 50), tensor(ttnn.bfloat16, 40, 60, layout=ttnn.ROW_MAJOR_LAYOUT)
codes, blocks = tensor(ttnn.int8, 50, layout=ttnn.ROW_MAJOR_LAYOUT), tensor(ttnn.bfloat4_b, 50, 60)
assert (b.buffer_page_size(), codes.buffer_num_pages()) == (120, 1), "a page is a row"
out, total = call(a, b, codes, 2**40, blocks)
assert out is blocks and (tuple(total.shape), total.dtype) == ((50, 60), ttnn.int8)
with raises(ValueError, "argument 'codes' is not interleaved in DRAM"):
    call(a, b, tensor(ttnn.int8, 50, memory=ttnn.L1_MEMORY_CONFIG), 0)

# Every dtype is known by a name of ours, and can be made and cleared in each layout that ttnn has for it.
for dtype in set(ttnn.DataType.__members__.values()) - {ttnn.DataType.INVALID}:
    if dtype.name != "FP8_E4M3" or arch == "blackhole":
        layout = ttnn.ROW_MAJOR_LAYOUT if dtype.name == "FP8_E4M3" else ttnn.TILE_LAYOUT
        name, _ = launcher.describe(tensor(dtype, 3, layout=layout))
        for like in (a, codes):
            launcher.clear(made := launcher.allocate((3,), name, like))
            assert launcher.describe(made) == (getattr(tw, name).name, (3,))
            assert made.layout == (layout if like is a else ttnn.ROW_MAJOR_LAYOUT)

if arch == "blackhole":
    x = tensor(ttnn.DataType.FP8_E4M3, 3, 40, layout=ttnn.ROW_MAJOR_LAYOUT)
    out = tw.compile(running_sums, "tensix:blackhole")(x)
    assert (out.dtype, out.layout) == (x.dtype, x.layout)
os._exit(0)
