"""Kernels whose surroundings change after they are defined, as a notebook's do."""

import itertools
import linecache
import runpy

import numpy as np
import pytest
import tilewheel as tw

KERNEL = """
from tilewheel import *
N, T, BIAS = dims("N"), one_of(f32, f64), 0
def act(x): return 2 * x
@kernel
def layer(x: T[N], out: Out[T[N]]):
    for n in grid(tiles(N)):
        out[n] = act(x[n].to(T)) + BIAS
"""
X = np.float32([1, 2, 3])


@pytest.fixture
def cell(monkeypatch):
    """Runs a cell as IPython does, with its text only in linecache, and gives the notebook's names."""
    names, numbers = {"__name__": "__main__"}, itertools.count()
    monkeypatch.setattr("tilewheel.jit.compile_for_arguments", tw.interpret)

    def run(text):
        name = f"<cell {next(numbers)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), names)
        return names

    return run


def test_a_helper_or_constant_that_is_assigned_again_is_followed(cell):
    layer = cell(KERNEL)["layer"]
    assert layer(X).tolist() == [2, 4, 6]
    cell("def act(x): return 3 * x")
    assert layer(X).tolist() == [3, 6, 9]
    cell("BIAS = 1")
    assert layer(X).tolist() == [4, 7, 10]


def test_its_own_dims_and_dtypes_keep_their_meaning(cell):
    layer = cell(KERNEL)["layer"]
    cell("N, T = 2, one_of(f16, f32)")
    assert layer(X).tolist() == [2, 4, 6]


def test_a_file_that_is_edited_before_the_first_call(tmp_path, cell):
    (path := tmp_path / "kernels.py").write_text(KERNEL)
    layer = runpy.run_path(str(path))["layer"]
    path.write_text(KERNEL.replace("+ BIAS", "+ 1000 * 1000"))
    assert layer(X).tolist() == [2, 4, 6]
