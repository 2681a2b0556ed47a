"""A built package as PyTorch operators."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tilewheel_torch
import torch

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if "LAYERS_SITE" in os.environ:
        return Path(os.environ["LAYERS_SITE"])
    folder = tmp_path_factory.mktemp("layers")
    (folder / "source/layers_package").mkdir(parents=True)
    (folder / "source/layers_package/__init__.py").touch()
    kernels = shutil.copy(HERE / "layers.py", folder / "source/layers_package/kernels.py")
    export = ["export", "--python", "--target", "cpu:generic", kernels, folder / "built"]
    subprocess.run([sys.executable, "-m", "tilewheel", *export], check=True)
    return folder / "built/python"


@pytest.fixture(scope="module")
def kernels(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield importlib.import_module("layers_package.kernels")


@pytest.fixture(scope="module")
def ops(kernels):
    assert tilewheel_torch.register(kernels) is tilewheel_torch.register(kernels) is torch.ops.layers_package
    return torch.ops.layers_package


def random(*shape, **settings):
    return torch.normal(0.5, 1, shape, generator=torch.Generator().manual_seed(len(shape)), **settings)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("rms_norm", lambda: (random(5, 19, requires_grad=True), random(19, requires_grad=True))),
        ("rms_norm", lambda: (random(19, 5).T, random(19), 0.5)),
        ("matmul", lambda: (random(5, 19), random(19, 3))),
        ("count", lambda: (torch.tensor([1, 1, 4], dtype=torch.int32), 6)),
        ("scale_", lambda: (random(7), 3.0)),
    ],
)
def test_opcheck(ops, name, make):
    assert set(torch.library.opcheck(getattr(ops, name), make()).values()) == {"SUCCESS"}


def test_names_and_defaults_that_a_schema_cannot_spell(ops):
    x = torch.tensor([-3e38, 1, 5])
    assert torch.equal(ops.name_(x), x) and ops.name_(x, 2).tolist() == [2, 2, 5]
    assert set(torch.library.opcheck(ops.name_, (x,)).values()) == {"SUCCESS"}


def test_outputs_that_no_input_sizes(ops):
    counts, pairs = ops.count(torch.tensor([1, 1, 4], dtype=torch.int32), V=6)
    assert (counts.tolist(), pairs.tolist()) == ([0, 2, 0, 0, 1, 0], [1, 0, 1, 0, 4, 0])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_one_compiled_graph_for_any_number_of_rows(ops, compiler):
    compiled = torch.compile(lambda x, w: ops.rms_norm(x + 1, w) * 2, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (3, 8):
        x, weight = random(rows, 19, requires_grad=True), random(19)
        results = compiled(x, weight), torch.nn.functional.rms_norm(x + 1, [19], weight, 1e-6) * 2
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))


def test_gradcheck(ops):
    inputs = [random(*shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 7), (7,))]
    assert torch.autograd.gradcheck(ops.rms_norm, inputs)


def test_a_gradient_with_no_backward_kernel_is_refused(ops):
    a, b = random(2, 3), random(3, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"matmul: 'b' requires grad, and there is no backward kernel"):
        ops.matmul(a, b)
    with torch.no_grad():
        torch.testing.assert_close(ops.matmul(a, b), a @ b)


def test_a_module_that_is_not_built_is_refused():
    with pytest.raises(TypeError, match="not the kernel module of a built package"):
        tilewheel_torch.register(os)


def test_a_tensor_parallel_mlp_on_two_processes(site, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": f"{site}:{HERE.parent}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    commands = [[sys.executable, HERE / "parallel_mlp.py", rank, tmp_path / "meeting"] for rank in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.full
def test_the_same_build_on_another_pytorch_and_python_without_tilewheel(site, tmp_path):
    packages = ["python=3.12", "pytorch-cpu=2.10", "numpy", "pytest"]
    subprocess.run(["micromamba", "create", "-qy", "-p", tmp_path / "env", "-c", "conda-forge", *packages], check=True)
    environment = os.environ | {"LAYERS_SITE": str(site), "PYTHONPATH": str(HERE.parent)}
    subprocess.run(
        [tmp_path / "env/bin/python", "-m", "pytest", "-q", __file__, "-m", "not full"], env=environment, check=True
    )
