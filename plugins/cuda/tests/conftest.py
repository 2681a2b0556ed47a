import runpy
from pathlib import Path

import pytest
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
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    return {"sm_90": "cuda:sm_90a", "sm_120": "cuda:sm_120a", "sm_75": "cuda:sm_75", "sm_89": "cuda:sm_89"}.get(
        arch, "cuda"
    )


@pytest.fixture(scope="session")
def on_gpu(torch, target):
    """Compiles a kernel into a function of NumPy arrays."""
    return lambda kernel, options=None, arch=target: Place(arch, torch_device="cuda").on_numpy(kernel, options)
