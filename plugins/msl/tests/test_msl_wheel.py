"""A package built for msl, and its launcher against a stand-in for Metal."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tilewheel.testing import build_package

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in runs on the simulator, which needs Linux")

FAKE = runpy.run_path(str(Path(__file__).with_name("fake_metal.py")))
KERNELS = """
from tilewheel import Out, dims, exp, f32, grid, kernel, tiles

M, N = dims("M N")


@kernel
def softmax(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        e = exp(x[m, :] - x[m, :].max(N))
        out[m, :] = e / e.sum(N)


@kernel
def shout(x: f32[1]):
    print(f"{x[0]:.1f}!")
"""
XCRUN = """#!/bin/sh
case "$*" in
  "-sdk macosx metal --version") ;;
  *-fmetal-math-mode=safe*) { echo MTLB; cat *.metal; } > kernels.metallib ;;
  *) exit 1 ;;
esac
"""
X = np.random.default_rng(0).normal(1, 1, (5, 40)).astype(np.float32)
EXPECTED = np.exp(X) / np.exp(X).sum(1, keepdims=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("onmetal"), "onmetal", KERNELS, "msl").site


@pytest.fixture
def device(monkeypatch):
    for name, module in FAKE["modules"](device := FAKE["Device"]()).items():
        monkeypatch.setitem(sys.modules, name, module)
    return device


@pytest.fixture
def load(monkeypatch):
    """Imports the package afresh."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("onmetal")]:
            del sys.modules[name]

    def load(site):
        forget()
        monkeypatch.syspath_prepend(site)
        return importlib.import_module("onmetal.kernels").on("msl")

    yield load
    forget()


def test_without_metal_it_says_so(site):
    code = "import sys; sys.modules['tilewheel'] = None; import numpy, onmetal.kernels as k; "
    code += "k.on('msl').softmax(numpy.ones((2, 3), 'f'))"
    result = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True)
    assert "RuntimeError: the target msl needs Metal, and there is none here" in result.stderr


def test_an_older_gpu_is_named(site, load, device):
    device.supportsFamily_ = lambda family: False
    with pytest.raises(RuntimeError, match="an M1 or a later chip, and Metal finds Some GPU"):
        load(site).softmax(X)


@pytest.mark.parametrize("takes_pages", [True, False])
def test_arrays_are_copied_only_if_metal_refuses_their_pages(site, load, device, takes_pages):
    device.takes_pages = takes_pages
    softmax = load(site).softmax
    np.testing.assert_allclose(softmax(X), EXPECTED, 1e-5)
    around = np.full((5, 80), 7, np.float32)
    softmax(X[::-1], around[::-1, ::2])
    np.testing.assert_allclose(around[:, ::2], EXPECTED, 1e-5)
    assert (around[:, 1::2] == 7).all()
    assert device.copies == (0 if takes_pages else 4)
    assert device.options == {
        "LanguageVersion": 196610,
        "MathMode": 0,
        "MathFloatingPointFunctions": 1,
        "EnableLogging": False,
    }
    assert softmax(np.ones((3, 0), np.float32)).shape == (3, 0)


def test_a_kernel_that_prints_gets_a_log(site, load, device, capsys):
    load(site).shout(np.float32([2]))
    (handler,) = device.handlers
    handler(None, None, 3, "from the GPU")
    assert device.options["EnableLogging"] and capsys.readouterr().out == "2.0!\nfrom the GPU\n"


def test_a_failure_on_the_gpu_is_raised(site, load, device):
    device.failure = "it took too long"
    with pytest.raises(RuntimeError, match="softmax failed on the GPU: it took too long"):
        load(site).softmax(X)


def test_a_metallib_goes_along_where_there_is_a_compiler(tmp_path, load, device):
    (tmp_path / "xcrun").write_text(XCRUN)
    (tmp_path / "xcrun").chmod(0o755)
    site = build_package(tmp_path / "project", "onmetal", KERNELS, "msl", PATH=f"{tmp_path}:{os.environ['PATH']}").site
    np.testing.assert_allclose(load(site).softmax(X), EXPECTED, 1e-5)
    assert (device.precompiled, device.options) == (1, None)
    for library in [path for path in site.rglob("*") if path.is_file() and path.read_bytes().startswith(b"MTLB")]:
        library.write_text("for another system")
    np.testing.assert_allclose(load(site).softmax(X), EXPECTED, 1e-5)
    assert device.precompiled == 2 and device.options
