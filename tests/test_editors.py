"""Type checkers accept correct kernels, know what is inside them, and catch wrong calls of built ones."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tilewheel as tw
from tilewheel import ir
from tilewheel.build import generated
from tilewheel.build.importing import KernelFile
from tilewheel.build.sources import load
from tilewheel.call.description import describe_signature
from tilewheel.cli import main
from tilewheel.editors import stub
from tilewheel.frontend.methods import METHODS

CHECKOUT = Path(__file__).parents[1]

KERNELS = """
from typing import Literal
from tilewheel import Accumulate, Dim, Exclusive, f16, i32, one_of, scratch, u64

T = one_of(f16, f32)
K = Dim("K")

@kernel
def middle(x: T[M, N], out: Out[T[M, N]], gain: f32, act: Literal["relu", "none"] = "none", eps: f32 = 1e-6):
    for m in grid(tiles(M)):
        out[m, :] = x[m, :].to(T) * gain + eps + f32.eps + u64(1)

@kernel
def forms(x: f32[M, N], y: f32[N // 2, 3], z: f32[()], out: Accumulate[i32[K]], bias: f32[N] | None = None):
    squares, total = scratch(Exclusive[f32[()]]), 0.0
    for n in reversed(tiles(N)):
        total += x[min(n.start, 3), n].sum() * N**-0.5
    squares[()] += total

def calls_from_python() -> None:
    import tilewheel as tw
    tw.printed_kernels(middle, "cpu", T=tw.f32)

@kernel
def wrong(x: f32[M, N]):
    for m in grid(tiles(M)):
        exp(x[m, :], 2)  # error
        x[m, :].sort(N, falling=True)  # error
        m.start.to()  # error
"""

USE = """
import numpy as np
from mypkg.built import forms, middle, on, softmax

x = np.ones((2, 2), np.float32)
softmax(x).sum()
softmax(x, out=None)
middle(x, gain=2)
middle(x, x, 2, "relu")
middle(x, None, 2)
on("cpu").middle(x, gain=2)
forms(x, x, x, K=3)
softmax()  # error
softmax([1.0])  # error
softmax(x).no_such_method()  # error
middle(x)  # error
middle(x, x)  # error
middle(x, gain=2, act="gelu")  # error
on("cpu").middle(x)  # error
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """What `tilewheel init` writes, beside more kernels and a built stub."""
    root = tmp_path_factory.mktemp("editors") / "mypkg"
    main(["init", str(root)])
    folder = root / "src/mypkg"
    shutil.copy(CHECKOUT / "examples/kernels/src/tilewheel_examples/kernels.py", folder / "examples.py")
    shutil.copy(CHECKOUT / "examples/library/src/tilewheel_library/kernels.py", folder / "library.py")
    (more := folder / "more.py").write_text((folder / "kernels.py").read_text() + KERNELS)
    file = load(KernelFile(more, folder, "more"))
    signatures = {name: describe_signature(kernel.signature, name) for name, kernel in file.kernels.items()}
    (folder / "built.pyi").write_text(generated.stub(file, signatures))
    (folder / "built.py").touch()
    (folder / "use.py").write_text(USE)
    return root


def marked(package):
    lines = {path.name: path.read_text().splitlines() for path in package.glob("src/mypkg/*.py")}
    return {(name, place) for name in lines for place, line in enumerate(lines[name], 1) if line.endswith("# error")}


def output(package, *command):
    return subprocess.run([sys.executable, "-m", *command], cwd=package, capture_output=True, text=True).stdout


def test_pyright_finds_the_marked_errors_and_no_others(package):
    report = json.loads(output(package, "basedpyright", "--outputjson", "--pythonpath", sys.executable))
    found = report["generalDiagnostics"]
    assert {(Path(each["file"]).name, each["range"]["start"]["line"] + 1) for each in found} == marked(package), found


def test_mypy_finds_the_marked_errors_and_no_others(package):
    report = output(package, "mypy", "--check-untyped-defs", "src", "tests")
    found = {(name, int(line)) for name, line in re.findall(r"([\w.]+):(\d+): error", report)}
    assert found == marked(package), report


def test_the_stub_is_current():
    assert stub.PATH.read_text("utf-8") == stub.text(), "run `python -m tilewheel.editors.stub`"
    functions = {node.name: node for node in ast.parse(stub.text()).body if isinstance(node, ast.FunctionDef)}
    assert ast.get_docstring(functions["erfinv"]) == tw.erfinv.__doc__ == ir.OPS["erfinv"].doc


def test_every_method_of_a_tile_is_declared_and_documented():
    tree = ast.parse((stub.PATH.parent / "editors/values.pyi").read_text("utf-8"))
    (tile,) = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Tile")
    documented = {node.name for node in tile.body if isinstance(node, ast.FunctionDef) and ast.get_docstring(node)}
    assert documented == {*METHODS, *ir.REDUCTIONS, "dtype", "__matmul__"}
