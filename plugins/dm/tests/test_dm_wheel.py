"""A package built for dm, and called where there is the vendor's runtime and no tilewheel."""

import os
import re
import subprocess

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_dm as dm
from tilewheel.frontend import trace
from tilewheel.testing import build_package
from tilewheel_dm.vendor import hints

from benchmarks import dm as benchmark

OPTIONS = "options.dm = { edf = true }\n"
SHAPES = "shapes.relu = [{ M = 37, N = 13 }]\n"
KERNELS = """
from tilewheel import Out, dims, f32, grid, i32, kernel, maximum, tiles

M, N = dims("M N")


@kernel
def relu(x: f32[M, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = maximum(x[m, n], 0)


@kernel
def take(table: f32[37, 13], rows: i32[5], out: Out[f32[5, 13]]):
    out[:, :] = table[rows[:], :]
"""
CALL = """
import numpy as np
from ramps.kernels import relu, take

x = np.random.default_rng(0).normal(0.5, 1, (37, 13)).astype("f")
np.testing.assert_array_equal(relu(x), np.maximum(x, 0))

import furiosa.torch
import torch


class OnCard(torch.Tensor):
    device = torch.device("furiosa:0")

    def to(self, device):
        return self.as_subclass(torch.Tensor)

    def numpy(self):
        assert self.dtype == torch.int32 and self.numel() <= 5, "only indices and flags go to the host"
        return super().numpy()


table, rows = torch.from_numpy(x).as_subclass(OnCard), torch.tensor([3, 36, 0, 3, 9], dtype=torch.int32)
y = take(relu(table), rows.as_subclass(OnCard))
assert type(y) is OnCard and y.tolist() == np.maximum(x, 0)[rows].tolist()
try:
    take(table, (rows + 1).as_subclass(OnCard))
except IndexError:
    pass
else:
    raise AssertionError("the row 37 is out of range")
"""
WITH_NO_CARD = """
import sys

import furiosa.torch
import numpy as np
from ramps.kernels import relu

if sys.argv[1:]:
    furiosa.torch.set_fusion(int(sys.argv[1]))
try:
    relu(np.ones((37, 13), "f"))
except RuntimeError as error:
    print(error, furiosa.torch.get_fusion().num_fusion)
"""


def test_a_wheel_holds_the_tcl_and_a_cached_binary(vendor, tmp_path):
    with pytest.raises(AssertionError, match=re.escape("[tool.tilewheel.shapes]\nrelu = [{ M = 256, N = 256 }]")):
        build_package(tmp_path, "ramps", KERNELS, "dm", OPTIONS)
    first, second = (build_package(tmp_path, "ramps", KERNELS, "dm", OPTIONS + SHAPES) for _ in range(2))
    assert "[13/13] edf" in first.log and "furiosa-tcc" not in second.log
    binaries, texts = (list(second.site.glob(f"**/kernel.{suffix}")) for suffix in ("edf", "tc"))
    assert [binary.stat().st_size > 10_000 for binary in binaries] == [True, True]
    assert any("max_f" in tcl.read_text() for tcl in texts)
    variables = {"PYTHONPATH": str(second.site), "TILEWHEEL_DM_DEVICE": "cpu"}
    subprocess.run([vendor / "bin/python", "-c", CALL], cwd=tmp_path, env=os.environ | variables, check=True)
    variables["TILEWHEEL_DM_DEVICE"] = "furiosa:63"
    for fusion, expected in (([], "cannot open the RNGD card furiosa:63.* 8$"), (["4"], r"fuses 4; .*set_fusion\(8\)")):
        command = [vendor / "bin/python", "-c", WITH_NO_CARD, *fusion]
        assert re.search(
            expected, subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)
        )


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "length", "size", "dtype"),
    [(2, 128, 64, tw.bf16), (3, 77, 64, tw.bf16), (2, 128, 64, tw.f32), (8, 1024, 128, tw.bf16)],
)
def test_attention_compiles_to_a_binary(vendor, examples, heads, length, size, dtype):
    program = trace(examples.causal_attention, {"B": 1, "H": heads, "S": length, "D": size, "T": dtype}).program
    assert len(dm.lower(program, dm.RNGD, {"edf": True}).files["kernel.edf"]) > 10_000


@pytest.mark.full
def test_attention_is_near_the_vendors_estimate(vendor):
    (found,) = benchmark.compare(["attention"])
    assert 0 < found.ours <= 1.2 * found.theirs


def test_the_vendor_is_asked_once_about_each_hint(examples, monkeypatch):
    asked = []
    monkeypatch.setattr(hints, "cycles", lambda tcl: asked.append(tcl) or 1000)
    program = trace(examples.matmul, {"M": 256, "N": 256, "K": 256, "T": tw.bf16}).program
    for hook in (dm.printed_kernels, dm.lower):
        hook(program, dm.target(None), {"hints": True})
    assert len(asked) == len(set(asked)) == 4


@pytest.mark.full
def test_hints_lower_the_estimate_and_keep_the_values(vendor, examples):
    fixed = {"B": 1, "H": 2, "S": 1024, "D": 64, "T": tw.bf16}
    plain, hinted = (
        tw.printed_kernels(examples.causal_attention, "dm", {"hints": on}, **fixed) for on in (False, True)
    )
    assert dm.cycles(hinted[0].source) < 0.9 * dm.cycles(plain[0].source)
    arrays = np.random.default_rng(0).normal(0, 1, (3, 1, 2, 1024, 64)).astype(tw.bf16.numpy)
    found = tw.compile(examples.causal_attention, "dm", {"hints": True}, simulate=True)(*arrays)
    expected = tw.interpret(examples.causal_attention, tile=1024)(*arrays)
    np.testing.assert_allclose(found.astype("f"), expected.astype("f"), 2**-7, 2**-9)
