import runpy
from pathlib import Path

import pytest
from tilewheel.backend.discovery import find_target
from tilewheel.testing import Place

EXAMPLES = Path(__file__).parents[3] / "examples/kernels/src/tilewheel_examples/kernels.py"


@pytest.fixture(scope="session")
def examples():
    return runpy.run_path(str(EXAMPLES))


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch and an NVIDIA GPU")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return torch


@pytest.fixture(scope="session")
def target(torch):
    """The one architecture of this GPU, which compiles sooner than plain `cuda`."""
    return str(find_target("cuda:native")[1])


@pytest.fixture(scope="session")
def on_gpu(torch, target):
    """Compiles a kernel into a function of NumPy arrays."""
    return lambda kernel, options=None, arch=target: Place(arch, torch_device="cuda").on_numpy(kernel, options)
