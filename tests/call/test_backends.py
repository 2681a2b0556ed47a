"""Backends from outside the tree, sound and broken, through `tw.compile`."""

from types import SimpleNamespace as Box

import numpy as np
import pytest
import tilewheel as tw
import torch
from tilewheel import Out, dims, f32, f64, grid, kernel, one_of, tiles
from tilewheel.cli import main

pytestmark = pytest.mark.usefixtures("toys")

N = dims("N")
T = one_of(f32, f64)
X = np.array([1, 2, 3], np.float32)


@kernel
def double(x: T[N], out: Out[T[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n] + x[n]


def test_each_kind_of_backend_runs():
    assert {"cpu", "toyc", "toypy"} <= set(tw.backends())
    for compiled in (
        tw.compile(double, "toyc"),
        tw.compile(double, "toypy"),
        tw.compile(double, "toypy", simulate=True),
    ):
        assert compiled(X).tolist() == [2, 4, 6]
        assert torch.equal(compiled(torch.from_numpy(X)), torch.tensor([2.0, 4, 6]))


def test_a_kernel_compiles_for_its_arguments():
    assert double(X).tolist() == [2, 4, 6] and double(np.ones(70)).tolist() == [2] * 70


def test_fixed_extents_come_from_each_call():
    compiled = tw.compile(double, "toypy:boxed")
    for x in (X, X[:1], X):
        assert compiled(Box(contents=x)).contents.tolist() == (2 * x).tolist()


@kernel
def far_element(x: f32[N], out: Out[f32[1]]):
    out[0] = x[999]


def test_a_vendors_tensor_suits_a_kernel_that_takes_only_some_extents():
    assert tw.compile(far_element, "toypy:boxed")(Box(contents=np.arange(1000, dtype="f"))).contents.tolist() == [999]


def test_printed_kernels():
    assert [each.name for each in tw.printed_kernels(double, "toyc", T=f64)] == ["tw_kernel_double_f64.c"]
    assert len(tw.printed_kernels(double, "toyc")) == 2
    assert "# 'hi'" in tw.printed_kernels(double, "toypy:boxed", {"note": "hi"}, N=9)[0].source
    with pytest.raises(tw.ConfigError, match="as in N=256"):
        tw.printed_kernels(double, "toypy:boxed")
    with pytest.raises(tw.ConfigError, match="has no simulator"):
        tw.compile(double, "toyc", simulate=True)


SOUND = """
from tilewheel import hookimpl, ir
from tilewheel.backend import *
@hookimpl
def name(): return "odd"
@hookimpl
def target(arch): return Target(backend="odd", arch="one", description="", dtypes=ir.DTYPES)
@hookimpl
def printed_kernels(program, target, options): return []
@hookimpl
def lower(program, target, options): return ARTIFACT
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("from tilewheel.backend", "from absent", "fails to load: ModuleNotFoundError"),
        ("@hookimpl\ndef name", "raise SystemExit\ndef name", "fails to load: SystemExit"),
        ("@hookimpl\ndef lower", "def lower", "lacks the hook lower"),
        ("def lower", "def lowre", "unknown hook 'lowre'"),
        ("target(arch)", "target(chip)", "fails to load: PluginValidationError"),
        ('return "odd"', 'return "cpu"', 'calls itself "cpu"'),
        ('backend="odd"', 'backend="cpu"', 'returned a target of "cpu"'),
        ("return []", "return ['text']", "returned str from printed_kernels, where PrintedKernel belongs"),
        ("ARTIFACT", "None", "returned NoneType from lower"),
        ("ARTIFACT", "1 / 0", "failed in lower: ZeroDivisionError"),
        ("ARTIFACT", "LaunchedArtifact('', {'../a': b''})", "would write '../a'"),
        ("ARTIFACT", "LaunchedArtifact('', {'a': ''})", "returned str from lower, where bytes belongs"),
        ("ARTIFACT", "LaunchedArtifact('def')", "gave a launcher that is not Python"),
        ("ARTIFACT", "LaunchedArtifact('')", "gave a launcher with no function `load`"),
        ("ARTIFACT", "NativeArtifact((Source('/a.c', ''),))", "would write '/a.c'"),
        ("ARTIFACT", "NativeArtifact((), blobs={'a b': b''})", "is no C identifier"),
        ("ARTIFACT", "NativeArtifact((Source('a.c', 'nonsense'),))", "gave C that .* rejects"),
        ("ARTIFACT", "NativeArtifact((Source('a.c', ''),))", "(?s:gave C that .* rejects.*tw_kernel_double_f32)"),
    ],
)
def test_a_broken_backend_is_named_and_the_others_work(install_plugin, old, new, words):
    install_plugin("odd", SOUND.replace(old, new), "odd-dist")
    with pytest.raises(tw.ConfigError, match=f'^the backend "odd" .*{words}') as raised:
        tw.compile(double, "odd")(X)
    assert "odd-dist" in raised.value.hint
    assert tw.compile(double, "toypy")(X).tolist() == [2, 4, 6]


def test_targets_reports_broken_backends_and_lists_the_rest(install_plugin, capsys):
    install_plugin("aaa", "import absent", "broken")
    install_plugin("cpu", SOUND, "impostor")
    install_plugin("toyc", SOUND, "rival")
    assert main(["targets"]) == 0
    listing, complaints = capsys.readouterr()
    assert "cpu:" in listing and "toypy:host" in listing
    assert 'the backend "aaa" fails to load' in complaints
    assert 'impostor takes the name "cpu" of a backend from tilewheel' in complaints
    assert 'rival and toy-backends both provide the backend "toyc"' in complaints
