"""A built package as JAX functions."""

import importlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tilewheel_jax
from tilewheel.testing import build_package

KERNELS = """
from tilewheel import *

M, N, K, V = dims("M N K V")
Rows = Batch("Rows")

@kernel(grad=True)
def rms_norm(x: f32[Rows, N], weight: f32[N], out: Out[f32[Rows, N]], eps: f32 = 1e-6):
    for m in grid(tiles(Rows)):
        out[m, :] = x[m, :] * rsqrt((x[m, :] ** 2).mean(N) + eps) * weight[:]

@kernel(grad="x")
def mix(x: f32[N], state: InOut[f32[N]], out: Out[f32[N]]):
    total = scratch(Exclusive[f32[()]])
    for n in grid(tiles(N)):
        total[()] += x[n].sum()
    for n in grid(tiles(N)):
        out[n] = state[n] * total[()]
        state[n] *= x[n]

@kernel
def count(ids: i32[M], counts: Accumulate[i32[V]], wide: Out[f64[()]] | None = None):
    assert V > 1, "there must be several bins"
    for m in grid(tiles(M)):
        counts[ids[m]] += 1
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    target = "cuda" if jax.default_backend() == "gpu" else "cpu:generic"
    built = build_package(tmp_path_factory.mktemp("jax"), "jax_layers", KERNELS, target)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(built.site)
        yield tilewheel_jax.register(importlib.import_module("jax_layers.kernels"))


def random(*shape):
    return jnp.asarray(np.random.default_rng(len(shape)).normal(0.5, 1, shape), jnp.float32)


def rms_norm(x, weight, eps=1e-6):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def agree(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-4, strict=True), found, expected)


def gradient(function):
    return jax.value_and_grad(lambda *args: jnp.sin(function(*args, eps=0.5)).sum(), (0, 1))


@pytest.mark.parametrize("shape", [(19,), (2, 5, 19), (0, 3), (3, 70_001)])
def test_jit_and_grad(ops, shape):
    x, weight = random(*shape), random(shape[-1])
    agree(ops.rms_norm(x, weight), rms_norm(x, weight))
    agree(jax.jit(gradient(ops.rms_norm))(x, weight)[1], gradient(rms_norm)(x, weight)[1])


@pytest.mark.parametrize("place", [0, 1])
def test_a_frozen_input(ops, place):
    given = random(5, 19), random(19)
    agree(*(jax.grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), place)(*given) for f in (ops.rms_norm, rms_norm)))


@pytest.mark.parametrize("places", [(1, None), (None, 0), (0, 1)])
@pytest.mark.sample(2)
def test_vmap_inside_and_outside_grad(ops, places):
    pairs = zip(((5, 19), (19,)), places, strict=True)
    args = [random(*(shape if at is None else (*shape[:at], 4, *shape[at:]))) for shape, at in pairs]

    def mapped(function):
        return lambda *args, eps: jax.vmap(lambda *args: function(*args, eps=eps), places)(*args)

    agree(*(gradient(mapped(each))(*args) for each in (ops.rms_norm, rms_norm)))
    agree(*(jax.vmap(gradient(each), places)(*args) for each in (ops.rms_norm, rms_norm)))


def test_a_batch_of_rows_is_one_call_with_no_python(ops):
    text = jax.jit(jax.vmap(jax.vmap(ops.rms_norm, (0, None)), (0, None))).lower(random(2, 3, 5), random(5)).as_text()
    assert text.count("custom_call @tilewheel") == 1 and "while" not in text and "callback" not in text


def test_what_is_written_is_a_result(ops):
    x, state = random(7), random(7) + 1
    agree(ops.mix(x, state), (state * x, state * x.sum()))
    agree(state, random(7) + 1)
    found = jax.grad(lambda x: jax.checkpoint(ops.mix)(x, state)[1].sum() + ops.mix(x, state)[0].sum())(x)
    agree(found, state.sum() + state)
    ids = jnp.array([1, 1, 4])
    assert ops.count(ids, V=5).tolist() == [0, 2, 0, 0, 1]
    assert ops.count(ids, jnp.ones(5, jnp.int32)).tolist() == [1, 3, 1, 1, 2]


def test_refusals_name_their_causes(ops):
    x, ids = random(3), jnp.array([7])
    with pytest.raises(ValueError, match=r"rms_norm: argument 'x' has shape \(3,\).*N is 4 in 'weight'"):
        jax.jit(ops.rms_norm)(x, random(4))
    with pytest.raises(TypeError, match="the scalar 'eps' is traced"):
        jax.jit(lambda eps: ops.rms_norm(x, x, eps=eps))(0.1)
    with pytest.raises(ValueError, match="mix has no gradient for 'state'"):
        jax.grad(lambda state: ops.mix(x, state)[1].sum())(x)
    with pytest.raises(ValueError, match="No kernel has a second derivative"):
        jax.grad(lambda x: jax.grad(lambda x: ops.rms_norm(x, x).sum())(x).sum())(x)
    with pytest.raises(ValueError, match="there must be several bins"):
        ops.count(ids, V=1)
    with pytest.raises(TypeError, match="'wide' has dtype f32, and must have f64"):
        ops.count(ids, wide=np.zeros(()), V=9)
    with pytest.raises(jax.errors.JaxRuntimeError, match="an index is out of range for `counts`"):
        for _ in range(2):
            ops.count(ids, V=5).block_until_ready()


def test_a_kernel_from_its_source(tmp_path):
    (path := tmp_path / "kernels.py").write_text(KERNELS)
    x, weight = random(2, 5), random(5)
    agree(tilewheel_jax.register(runpy.run_path(str(path))["rms_norm"])(x, weight), rms_norm(x, weight))
