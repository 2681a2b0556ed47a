"""Batches, flags, optional operands and keywords, through a wheel, PyTorch operators and each command."""

import pytest
from tilewheel.cli import main

KERNELS = """
from typing import Literal
from tilewheel import *
M, N, K = Batch("M"), Dim("N"), Dim("K")

@kernel
def scale_backward(
    x: f32[M, N], weight: f32[N] | None, grad_out: f32[M, N], way: Literal["up", "down"],
    grad_x: Out[f32[M, N]], grad_weight: Accumulate[f32[N]] | None = None,
):
    for m in grid(tiles(M)):
        grad = grad_out[m, :] * (2 if way == "up" else 0.5)
        grad_x[m, :] = grad if weight is None else grad * weight[:]
        if grad_weight is not None:
            grad_weight[:] += (grad * x[m, :]).sum(m)

@kernel(backward=scale_backward)
def scale(x: f32[M, N], out: Out[f32[M, N]], weight: f32[N] | None = None, way: Literal["up", "down"] = "up"):
    for m in grid(tiles(M)):
        y = x[m, :] * (2 if way == "up" else 0.5)
        out[m, :] = y if weight is None else y * weight[:]

@kernel(grad=True)
def head(x: f32[N], out: Out[f32[K]], negated: bool = False):
    out[:] = -x[indices(K)] if negated else x[indices(K)]
"""
FILE = "src/mypkg/kernels.py"
VARIANTS = """
[tool.tilewheel.variants]
scale = [{ way = "up" }, { way = "down", weight = false }]
scale_backward = [{ way = "up", weight = true, grad_weight = true }]
"""


@pytest.fixture
def listed(project, monkeypatch):
    project.write("src/mypkg/__init__.py", "")
    project.write(FILE, KERNELS)
    project.configure('targets = ["cpu:generic"]' + VARIANTS)
    monkeypatch.chdir(project.root)
    return project


def test_a_wheel_has_the_listed_variants_and_serves_pytorch(listed, capsys):
    listed.install(wheel := listed.build())
    code = """
        del sys.modules["torch"]
        import torch, tilewheel_torch
        from mypkg import kernels
        x, weight = torch.ones(2, 1, 3), torch.tensor([1.0, 2, 3])
        print(kernels.scale(x, way="down").shape, kernels.head(weight, K=2, negated=True).tolist())
        try:
            kernels.scale(x, weight=weight, way="down")
        except ValueError as error:
            print("not built for (weight=True, way=down)" in str(error))
        ops = tilewheel_torch.register(kernels)
        torch.library.opcheck(ops.scale, (x, None, "down"), test_utils=("test_schema", "test_faketensor"))
        torch.compile(ops.scale, fullgraph=True, backend="aot_eager")(x, weight.requires_grad_()).sum().backward()
        print(weight.grad.tolist(), ops.head(x[0, 0], 1, True).tolist())
        (kernels.head(weight, K=1).sum() + ops.head(weight, 2, True).sum()).backward()
        print(weight.grad.tolist(), kernels.head.vjp(np.ones(2, "f"), K=1)[1](np.float32([3])))
    """
    assert listed.python(code).splitlines() == [
        "torch.Size([2, 1, 3]) [-1.0, -2.0]",
        "True",
        "[4.0, 4.0, 4.0] [-1.0]",
        "[4.0, 3.0, 4.0] (array([3., 0.], dtype=float32),)",
    ]
    assert main(["inspect", str(wheel)]) == 0
    assert "weight: f32[N] | None, way: Literal['up', 'down'])" in capsys.readouterr().out


@pytest.mark.full
def test_the_commands_take_them(listed, capsys, tmp_path):
    assert main(["check", "-k", "scale"]) == 0
    assert main(["print", f"{FILE}:scale", "--ir", "--set", "way=down", "weight=true"]) == 0
    assert capsys.readouterr().out.count("sequence scale(weight=True, way=down)") == 1
    assert main(["export", FILE, str(tmp_path / "out")]) == 0
    header = (tmp_path / "out/include/mypkg_kernels/scale.h").read_text()
    assert "mypkg_kernels_scale_weight_False_way_down(const float* x_, float* out_, int32_t M_," in header


def test_a_value_that_is_not_listed_is_located(listed, capsys):
    listed.configure('targets = ["cpu:generic"]\nvariants = { scale = [{ way = "don" }] }')
    assert main(["check"]) == 1
    assert "way of scale cannot be 'don'" in (error := capsys.readouterr().err) and "pyproject.toml:" in error
