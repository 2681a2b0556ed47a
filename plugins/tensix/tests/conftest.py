import importlib
import runpy
import sys
import types
from pathlib import Path

import pytest
import tilewheel as tw
import tilewheel_tensix as tensix
from tilewheel.frontend import trace
from tilewheel_tensix.simulator import install

EXAMPLES = Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py"


@pytest.fixture(scope="session")
def examples():
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES)))


@pytest.fixture(scope="session")
def lowered():
    def lower(kernel, arch="wormhole", options=None, fills=None, scalars=None, **fixed):
        return tensix.lower_to_spatial(
            trace(kernel, fixed).program, tensix.chip(arch), options, fills=fills, scalars=scalars
        )

    return lower


@pytest.fixture
def on_numpy(monkeypatch):
    """Makes callables that run a kernel's SpatialProgram on NumPy. `programs` collects those."""

    def compile(kernel, arch="wormhole", **options):
        def run(program, _, operands, scalars):
            compile.programs.append(tensix.lower_to_spatial(program, tensix.chip(arch), options))
            tensix.run_on_numpy(compile.programs[-1], operands, scalars)

        monkeypatch.setattr(tensix, "shared_session", lambda: types.SimpleNamespace(run=run))
        return tw.compile(kernel, "tensix", options, simulate=True)

    compile.programs = []
    return compile


@pytest.fixture(scope="session")
def simulator():
    """The folder of the installed simulator. Its process ends with the tests."""
    yield install.SIMULATOR.install()
    tensix.shared_session().close()


@pytest.fixture
def llm_source(monkeypatch):
    """examples/llm, from its source. Its own tests import a build of it under the same name."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("tilewheel_llm")}

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/llm/src")
    built = forget()
    yield importlib.import_module("tilewheel_llm")
    forget()
    sys.modules.update(built)
