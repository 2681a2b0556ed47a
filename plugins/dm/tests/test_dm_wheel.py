"""A package built for dm, and called where there is the vendor's runtime and no tilewheel."""

import os
import re
import subprocess

import pytest
from tilewheel.testing import build_package

OPTIONS = "options.dm = { edf = true }\n"
SHAPES = "shapes.relu = [{ M = 37, N = 13 }]\n"
KERNELS = """
from tilewheel import Out, dims, f32, grid, kernel, maximum, tiles

M, N = dims("M N")


@kernel
def relu(x: f32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = maximum(x[m, n], 0)
"""
CALL = """
import numpy as np
from ramps.kernels import relu

x = np.random.default_rng(0).normal(0.5, 1, (37, 13)).astype("f")
np.testing.assert_array_equal(relu(x), np.maximum(x, 0))
"""


def test_a_wheel_holds_the_tcl_and_a_cached_binary(vendor, tmp_path):
    with pytest.raises(AssertionError, match=re.escape("[tool.tilewheel.shapes]\nrelu = [{ M = 256, N = 256 }]")):
        build_package(tmp_path, "ramps", KERNELS, "dm", OPTIONS)
    first, second = (build_package(tmp_path, "ramps", KERNELS, "dm", OPTIONS + SHAPES) for _ in range(2))
    assert "[13/13] edf" in first.log and "furiosa-tcc" not in second.log
    (binary,), (tcl,) = (list(second.site.glob(f"**/kernel.{suffix}")) for suffix in ("edf", "tc"))
    assert binary.stat().st_size > 10_000 and "max_f" in tcl.read_text()
    variables = {"PYTHONPATH": str(second.site), "TILEWHEEL_DM_DEVICE": "cpu"}
    subprocess.run([vendor / "bin/python", "-c", CALL], cwd=tmp_path, env=os.environ | variables, check=True)
