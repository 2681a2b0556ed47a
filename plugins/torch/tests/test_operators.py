"""A built package as PyTorch operators."""

import functools
import importlib
import os
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import tilewheel_torch
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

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
        ("unit_norm", lambda: (random(5, 19),)),
        ("diffuse", lambda: (random(7), 2)),
        ("gain_norm", lambda: (random(2, 5, 19, requires_grad=True), random(19, requires_grad=True))),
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


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager")])
def test_a_write_in_place_has_no_gradient(ops, wrap):
    def loss(x, residual):
        return ops.add_norm(x * 2, residual := residual * 2).sum() + residual.sum()

    for name, needs in (("x", (True, False)), ("residual", (False, True))):
        with pytest.raises(RuntimeError, match=f"'{name}' requires grad, and there is no backward kernel"):
            wrap(loss)(*(random(2, 3, requires_grad=each) for each in needs))
    weight, saved = random(3, requires_grad=True), random(3)
    product = (weight * saved).sum()
    wrap(lambda x: ops.scale_(x, 2.0))(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")])
def test_an_output_whose_gradient_the_backward_kernel_does_not_take(ops, wrap):
    x, twice = random(3, requires_grad=True), wrap(lambda x: ops.twice(x))
    assert torch.autograd.grad(twice(x)[0].sum(), x)[0].tolist() == [2, 2, 2]
    with pytest.raises(
        RuntimeError, match=r"'total' has a gradient, which layers_package\.twice_backward does not take"
    ):
        sum(twice(x)).sum().backward()


def test_tangents_are_refused(ops):
    x, forward = random(3), torch.autograd.forward_ad
    with pytest.raises(NotImplementedError, match="'x' has a forward-mode tangent"):
        torch.func.jvp(ops.twice, (x,), (x,))
    with forward.dual_level(), pytest.raises(NotImplementedError, match="'x' has a forward-mode tangent"):
        ops.scale_(forward.make_dual(x.clone(), x), 2.0)


def test_negated_views_and_tracing(ops):
    x = torch.tensor([1.0, 2.0])
    assert ops.twice(torch._neg_view(x))[0].tolist() == [-2, -4]
    with pytest.raises(ValueError, match="'x' is a lazily negated view"):
        ops.scale_(torch._neg_view(x), 3.0)
    assert make_fx(lambda x: ops.twice(x)[0] + 1)(torch.zeros(2))(x).tolist() == [3, 5]


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_scalars_do_not_recompile(ops, compiler):
    def step(x, weight, position, gain):
        ops.scale_(shifted := ops.shift(x[0].detach(), position, gain), gain)
        return shifted, ops.rms_norm(x, weight, gain)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler)
    x, weight = random(2, 3, requires_grad=True), random(3)
    for position in range(2, 6):
        with torch.compiler.set_stance("fail_on_recompile" if position > 2 else "default"):
            shifted, normed = compiled(x, weight, position, gain := position / 8)
        expected = torch.nn.functional.rms_norm(x, [3], weight, gain)
        torch.testing.assert_close((shifted, normed), ((x[0] * gain + position + 0.5) * gain, expected))
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (normed, expected)))


def test_kernels_of_several_phases(ops):
    x, heat = random(5, 19), torch.tensor([0.0, 0, 4, 0, 0])
    torch.testing.assert_close(ops.unit_norm(x), x / x.norm())
    ops.diffuse(heat, 2)
    assert heat.tolist() == [1, 0, 2, 0, 1]


def layer(kernels):
    return lambda x, gain, weight: kernels.project(kernels.gain_norm(x, gain, eps=0.5), weight).sin()


def reference(x, gain, weight):
    return (torch.nn.functional.rms_norm(x, gain.shape, gain, 0.5) @ weight).sin()


def with_gradients(function, *shapes):
    leaves = [random(*shape, requires_grad=True) for shape in shapes]
    result = function(*leaves)
    return result, torch.autograd.grad((result * random(*result.shape)).sum(), leaves)


def agree(function, expected, *shapes):
    torch.testing.assert_close(*(with_gradients(each, *shapes) for each in (function, expected)), rtol=1e-4, atol=1e-4)


WRAPPERS = {
    "eager": lambda f: f,
    "aot_eager": functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager"),
    "checkpoint": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
    "inductor": functools.partial(torch.compile, fullgraph=True),
}


@pytest.mark.parametrize("how", [*list(WRAPPERS)[:-1], pytest.param("inductor", marks=pytest.mark.full)])
def test_a_plain_call_with_derived_gradients(kernels, ops, how):
    agree(WRAPPERS[how](layer(kernels)), reference, (5, 19), (19,), (19, 3))

    def twice(step):
        return lambda x, state: step(x, state := state * 2) + step(x, state) + state

    def mix(x, state):
        before = state.clone()
        return state.copy_(before * x), before**2

    agree(WRAPPERS[how](twice(lambda *a: kernels.mix(*a)[1])), twice(lambda *a: mix(*a)[1]), (7,), (7,))


@pytest.mark.parametrize("how", list(WRAPPERS)[:-1])
@pytest.mark.parametrize("place", [0, 2])
def test_frozen_inputs(kernels, ops, how, place):
    given = [random(*shape, requires_grad=n == place) for n, shape in enumerate(((5, 19), (19,), (19, 3)))]
    functions = WRAPPERS[how](layer(kernels)), reference
    found = (torch.autograd.grad(each(*given).sin().sum(), given[place]) for each in functions)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("places", [(1, None, None), (None, 0, None), (0, None, 2)])
def test_vmap(kernels, ops, places):
    pairs = zip(((5, 19), (19,), (19, 3)), places, strict=True)
    shapes = [shape if place is None else (*shape[:place], 4, *shape[place:]) for shape, place in pairs]
    agree(torch.vmap(layer(kernels), places), torch.vmap(reference, places), *shapes)
    per_sample = (torch.func.grad(lambda *a, f=f: f(*a).sum(), (0, 1, 2)) for f in (layer(kernels), reference))
    found = (torch.vmap(each, places)(*(random(*shape) for shape in shapes)) for each in per_sample)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["eager", "aot_eager"])
def test_autocast(kernels, ops, how):
    x, gain, weight = random(5, 19, requires_grad=True), random(19), random(19, 3, requires_grad=True)
    kernels.project(x.detach(), weight.detach())
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.gain_norm(x.bfloat16(), gain).dtype == torch.float32
        assert kernels.project(x.detach(), weight.detach()).dtype == torch.bfloat16
        found, expected = WRAPPERS[how](layer(kernels))(x, gain, weight), reference(x, gain, weight)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sum(), (x, weight)) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("owner", ["kernels", "ops"])
def test_second_derivatives_and_unordered_sums_are_refused(request, ops, owner):
    functions, x, ids = request.getfixturevalue(owner), random(3, requires_grad=True), torch.zeros(9, dtype=torch.int32)
    (first,) = torch.autograd.grad(functions.gain_norm(x, x.detach()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        torch.autograd.grad((first * x).sum(), x)
    torch.use_deterministic_algorithms(True)
    try:
        functions.gain_norm(x, x).sum().backward()
        assert torch.autograd.grad(functions.ordered_lookup(x, ids).sum(), x)[0].tolist() == [9, 0, 0]
        with pytest.raises(RuntimeError, match=r"lookup_backward adds floats in no fixed order.*deterministic=True"):
            functions.lookup(x, ids).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_kernel_from_its_source():
    pytest.importorskip("tilewheel")
    source = runpy.run_path(str(HERE / "layers.py"))["gain_norm"]
    tilewheel_torch.register(source, "from_source")
    compiled = torch.compile(lambda x, gain: source(x, gain) * 2, fullgraph=True, backend="aot_eager")
    agree(compiled, lambda x, gain: torch.nn.functional.rms_norm(x, [7], gain, 1e-6) * 2, (2, 3, 7), (7,))


def test_a_second_module_overwrites_no_operator_and_a_reloaded_one_replaces_its_own(kernels):
    ops, twin = tilewheel_torch.register(kernels, "shared"), types.ModuleType("twin")
    vars(twin).update(vars(kernels), __name__="twin")
    with pytest.raises(ValueError, match=r"twin would overwrite the operator torch\.ops\.shared\.rms_norm_backward"):
        tilewheel_torch.register(twin, "shared")
    assert tilewheel_torch.register(importlib.reload(kernels), "shared") is ops
    assert ops.twice(torch.ones(1))[0].tolist() == [2]


def test_a_module_that_is_not_built_is_refused():
    with pytest.raises(TypeError, match="not the kernel module of a built package"):
        tilewheel_torch.register(os)


@pytest.mark.full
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
    from tilewheel.vendor import conda  # The other Python imports this file too.

    conda(tmp_path / "env", "python=3.12", "pytorch-cpu=2.10", "numpy", "pytest")
    environment = os.environ | {"LAYERS_SITE": str(site), "PYTHONPATH": str(HERE.parent)}
    subprocess.run(
        [tmp_path / "env/bin/python", "-m", "pytest", "-q", __file__, "-m", "not full"], env=environment, check=True
    )
