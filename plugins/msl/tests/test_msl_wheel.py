"""A package built for msl, and its launcher against a stand-in for Metal."""

import ctypes
import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tilewheel as tw
from tilewheel.testing import build_package

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in runs on the simulator, which needs Linux")

FAKE = runpy.run_path(str(Path(__file__).with_name("fake_metal.py")))
KERNELS = """
from tilewheel import Exclusive, Out, dims, exp, f32, grid, i32, kernel, scratch, tiles

M, N = dims("M N")


@kernel
def softmax(x: f32[M, N], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        e = exp(x[m, :] - x[m, :].max(N))
        out[m, :] = e / e.sum(N)


@kernel
def centre(x: f32[M, N], rows: i32[M], out: Out[f32[M, N]], sums: Exclusive[f32[N]]):
    taken = scratch(f32[M, N])
    for m, n in grid(tiles(M), tiles(N)):
        taken[m, n] = x[rows[m], n]
    for m, n in grid(tiles(M, size=16), tiles(N)):
        sums[n] += taken[m, n].sum(m)
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = taken[m, n] - sums[n] / M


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
TALL = np.random.default_rng(1).normal(1, 1, (301, 12)).astype(np.float32)
ROWS = np.random.default_rng(2).integers(0, 301, 301, np.int32)
SUMS = TALL[ROWS].sum(0, np.float64)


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


def test_a_gpu_of_any_family_runs_what_it_can(site, load, device):
    device.families = {1005}
    np.testing.assert_allclose(load(site).softmax(X), EXPECTED, 1e-5)
    device.refused = "simd_"
    with pytest.raises(RuntimeError, match=r"Some GPU lacks SIMD-group functions \(GPU family Apple7 or Metal3"):
        load(site).softmax(X)
    device.refused, device.simd_width = None, 64
    with pytest.raises(RuntimeError, match="needs SIMD-groups of 32 threads, and Some GPU has 64"):
        load(site).softmax(X)


def assert_centred(out, sums):
    np.testing.assert_allclose(sums, SUMS, 1e-5)
    np.testing.assert_allclose(out, TALL[ROWS] - SUMS / len(ROWS), atol=1e-5)


@pytest.mark.parametrize("takes_pages", [True, False])
def test_the_steps_of_a_call_share_one_command_buffer(site, load, device, takes_pages):
    device.takes_pages = takes_pages
    centre, around = load(site).centre, np.full(24, 7, np.float32)
    assert_centred(*centre(TALL, ROWS, sums=around[::-2]))
    (commands,) = device.command_buffers
    assert len(commands.dispatches) >= 3 and (around[::2] == 7).all()
    with pytest.raises(IndexError, match="out of range for `x`"):
        centre(TALL, ROWS + 1000)


@pytest.mark.parametrize("pyobjc", [11, 13])
@pytest.mark.parametrize("takes_pages", [True, False])
def test_every_object_is_released_once(site, load, device, pyobjc, takes_pages):
    device.pyobjc, device.takes_pages = pyobjc, takes_pages
    kernels = load(site)
    kernels.centre(TALL, ROWS)
    kernels.shout(np.float32([2]))
    assert len(device.made) > 10 and not any(each.extra for each in device.made)
    buffers = [each for each in device.made if isinstance(each, FAKE["Buffer"])]
    del device.made[:], device.command_buffers[:]
    # The list, the loop's variable and the argument.
    assert {sys.getrefcount(each) for each in buffers} == {3}


@pytest.fixture
def to_mps(device, monkeypatch):
    """Makes tensors that answer as PyTorch's on "mps" do, whose data pointer is an MTLBuffer plus an offset."""
    torch = pytest.importorskip("torch")
    handles, empty, pending = {}, torch.empty, []

    class OnMps(torch.Tensor):
        device = torch.device("mps")

        def untyped_storage(self):
            storage = super().untyped_storage()
            if storage.data_ptr() not in handles:
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                handles[storage.data_ptr()] = device.lend(memory), storage
            return SimpleNamespace(data_ptr=lambda: handles[storage.data_ptr()][0])

        def data_ptr(self):
            return self.untyped_storage().data_ptr() + self.storage_offset() * self.element_size()

    def to_mps(array):
        """Its values arrive only when the library's work has been waited for."""
        tensor = torch.from_numpy(np.zeros_like(array))
        pending.append(lambda: tensor.copy_(torch.from_numpy(array)))
        return tensor.as_subclass(OnMps)

    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: empty(*shape, dtype=dtype).as_subclass(OnMps))
    monkeypatch.setattr(torch.mps, "synchronize", lambda: [pending.pop()() for _ in pending[:]])
    return to_mps


def test_mps_tensors_are_bound_by_their_own_buffers(site, load, device, to_mps):
    centre, wide = load(site).centre, to_mps(np.pad(TALL, ((2, 0), (3, 5))))
    out, sums = centre(wide[2:, 3:15], to_mps(ROWS), sums=to_mps(np.full(24, 7, np.float32))[1::2])
    assert out.device.type == "mps" and (device.copies, len(device.foreign), len(device.command_buffers)) == (0, 4, 1)
    assert_centred(out.numpy(), sums.numpy())
    with pytest.raises(ValueError, match="'out' is written and overlaps 'x'"):
        centre(wide[2:, 3:15], to_mps(ROWS), wide[2:, :12])


@tw.kernel
def doubled(x: tw.f32[40], out: tw.Out[tw.f32[40]]):
    out[:] = 2 * x[:]


def test_a_plain_call_on_mps_tensors_finds_the_backend(to_mps):
    np.testing.assert_array_equal(doubled(to_mps(X[0])).numpy(), 2 * X[0])


def test_mlx_arrays_go_in_and_come_out_with_no_copy(site):
    """In a process of its own, since MLX's threads do not survive the forks of other tests."""
    pytest.importorskip("mlx")
    subprocess.run([sys.executable, Path(__file__).with_name("call_with_mlx.py")], cwd=site, check=True)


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


def test_a_new_package_gets_a_job_that_runs_on_a_mac(tmp_path):
    yaml = pytest.importorskip("yaml")
    command = [sys.executable, "-m", "tilewheel", "init", tmp_path / "fresh", "--target", "msl"]
    subprocess.run(command, check=True, capture_output=True)
    job = yaml.safe_load((tmp_path / "fresh/.github/workflows/wheels.yml").read_text())["jobs"]["metal"]
    assert job["runs-on"].startswith("macos") and "pytest" in job["steps"][-1]["run"]
    assert "pyobjc-framework-Metal" in (tmp_path / "fresh/pyproject.toml").read_text()
    assert "from fresh.kernels import on" in (tmp_path / "fresh/tests/test_kernels.py").read_text()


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
