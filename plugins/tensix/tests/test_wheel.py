"""A package built for tensix, called with ttnn tensors where there is ttnn and no tilewheel."""

from pathlib import Path

from tilewheel.testing import build_package
from tilewheel_tensix.simulator.session import log_tail, simulated_chip

KERNELS = """
from tilewheel import Exclusive, Out, dims, f32, grid, kernel, tiles

N = dims("N")


@kernel
def scale_and_sum(x: f32[N], out: Out[f32[N]], total: Exclusive[f32[1]], factor: f32 = 1.0):
    for n in grid(tiles(N)):
        out[n] = x[n] * factor
        total[0] += x[n].sum(n)
"""


def test_the_wheel_takes_ttnn_tensors(simulator, tmp_path):
    site = build_package(tmp_path, "totals", KERNELS, "tensix", "shapes.scale_and_sum = [{ N = 40 }]").site
    script = Path(__file__).with_name("call_with_ttnn.py")
    with simulated_chip([simulator / "env/bin/python", "-I", script, site]) as ((_, host), log):
        assert host.wait(600) == 0, log_tail(log)
