"""Batches, optional parameters, flags, keywords, bounds, and outputs that are inputs. Each call is made twice, since
the second takes the C call path."""

from typing import Literal

import numpy as np
import pytest
import tilewheel as tw
import torch
from tilewheel import Batch, Dim, InOut, Out, analysis, dims, f16, f32, grid, i32, kernel, one_of, rsqrt, sigmoid, tiles
from tilewheel.frontend import trace

N, K = dims("N K")
M, Inner, Short = Batch("M"), Batch("Inner"), Dim("Short", at_most=16)
U = one_of(f16, f32)


@pytest.fixture(params=["interpreter", "cpu:generic"])
def run(request):
    return tw.interpret if request.param == "interpreter" else lambda each: tw.compile(each, request.param)


@kernel
def rms_norm(
    x: f32[M, N],
    weight: f32[N] | None = None,
    act: Literal["none", "silu"] = "none",
    shift: f32 | None = None,
    out: Out[f32[M, N]] = None,
    scales: Out[f32[M]] | None = None,
    *,
    negated: bool = False,
):
    for m in grid(tiles(M)):
        scale = rsqrt((x[m, :] ** 2).mean(N))
        y = x[m, :] * scale
        if weight is not None:
            y *= weight[:]
        if act == "silu":
            y *= sigmoid(y)
        if shift is not None:
            y += shift
        out[m, :] = -y if negated else y
        if scales is not None:
            scales[m] = scale


def floats(*shape):
    return np.random.default_rng(0).normal(0.5, 1, shape).astype("f")


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


def twice(function, *args, **keywords):
    first, second = function(*args, **keywords), function(*args, **keywords)
    assert type(first) is type(second)
    np.testing.assert_equal(first, second)
    return second


def test_a_batch_has_any_extents_and_strides(run):
    norm, whole = run(rms_norm), floats(4, 3, 6, 5)
    for x in (
        whole,
        whole[0, 0, 0],
        whole[:0],
        whole[::2],
        whole[..., ::-1],
        whole.transpose(2, 1, 0, 3),
        whole[:, :1],
    ):
        found = twice(norm, x)
        assert found.shape == x.shape
        np.testing.assert_allclose(found, normed(x), 1e-5)
    out = np.zeros((6, 3, 4, 5), "f").transpose(2, 1, 0, 3)
    assert twice(norm, whole, out=out) is out
    np.testing.assert_allclose(out, normed(whole), 1e-5)
    found = norm(torch.from_numpy(whole).transpose(0, 1))
    np.testing.assert_allclose(found.transpose(0, 1).numpy(), normed(whole), 1e-5)
    with pytest.raises(ValueError, match=r"'out' has shape \(3, 4, 6, 5\).*M is \(4, 3, 6\) in 'x'"):
        norm(whole, out=np.zeros((3, 4, 6, 5), "f"))
    with pytest.raises(ValueError, match="its rank must be at least 1"):
        norm(floats())


def test_another_operand_tells_a_second_batch(run):
    @kernel
    def biased(x: f32[M, Inner], bias: f32[Inner], out: Out[f32[Inner, M]]):
        for m, n in grid(tiles(M), tiles(Inner)):
            out[n, m] = x[m, n] + bias[n]

    x, compiled = floats(2, 3, 4), run(biased)
    assert twice(compiled, x, x[0]).tolist() == (x + x[0]).transpose(1, 2, 0).tolist()
    assert twice(compiled, x, x[0, 0]).tolist() == (x + x[0, 0]).transpose(2, 0, 1).tolist()


def test_an_ambiguous_batch_is_refused():
    @kernel
    def vague(x: f32[M, N, Inner], out: Out[f32[N]]): ...

    with pytest.raises(tw.KernelError, match=r"test_signatures.py:\d+:15: `x` is ambiguous"):
        trace(vague)


def test_optional_arguments_and_flags_pick_the_variant(run):
    norm, x, weight, scales = run(rms_norm), floats(3, 5), floats(5), np.zeros(3, "f")
    y = normed(x)
    for _ in range(2):
        for keywords, expected in (
            ({}, y),
            ({"weight": weight}, y * weight),
            ({"weight": None, "shift": 2.0}, y + 2),
            ({"act": "".join("silu"), "shift": None}, y / (1 + np.exp(-y))),
            ({"negated": np.True_}, -y),
            ({"negated": False}, y),
        ):
            np.testing.assert_allclose(norm(x, **keywords), expected, 1e-5)
        out, returned = norm(x, scales=scales)
        assert returned is scales
        np.testing.assert_allclose(x * scales[:, None], out, 1e-6)
    with pytest.raises(ValueError, match="argument 'act' must be 'none' or 'silu', not 'gelu'"):
        norm(x, act="gelu")
    with pytest.raises(TypeError, match="argument 'negated' must be False or True, not 1"):
        norm(x, negated=1)


@kernel
def repeated(x: f32[N], out: Out[U[N * K]]):
    for n in grid(tiles(N * K)):
        out[n] = x[n // K]


def test_keywords_give_what_only_outputs_have(run):
    repeat, x = run(repeated), np.float32([1, 2])
    for count, dtype, expected in ((2, np.float16, "e"), (3, f32, "f"), (0, torch.float16, "e"), (1, x.dtype, "f")):
        found = twice(repeat, x, K=count, U=dtype)
        assert (found.tolist(), found.dtype) == (x.repeat(count).tolist(), expected)
    for error, message, keywords in (
        (TypeError, r"no other argument gives K; add K=\.\.\.", {"U": f32}),
        (TypeError, "argument 'K' must be an integer, not bool", {"U": f32, "K": True}),
        (ValueError, "argument 'K' is no extent", {"U": f32, "K": -1}),
        (TypeError, "argument 'U' must be f16 or f32, not f64", {"U": np.float64, "K": 1}),
        (ValueError, "argument 'U' is f16, but it is f32 in 'out'", {"U": f16, "K": 1, "out": x.copy()}),
    ):
        with pytest.raises(error, match=message):
            repeat(x, **keywords)


def test_a_kernel_passes_flags_and_keywords_on(run):
    @kernel
    def outer(x: f32[M, N], flat: f32[N], out: Out[f32[M, N]], wide: Out[f32[N * 2]]):
        rms_norm(x, out=out, negated=True)
        repeated(flat, wide, K=2)

    x = floats(2, 3, 4)
    out, wide = run(outer)(x, x[0, 0])
    np.testing.assert_allclose(out, -normed(x), 1e-5)
    assert wide.tolist() == x[0, 0].repeat(2).tolist()


def test_a_bound_is_checked_and_spares_kernels(run):
    def totals(extent):
        @kernel
        def centred(x: InOut[f32[N, extent]]):
            for n in grid(tiles(N)):
                x[n, :] -= x[n, :].mean(extent)

        return centred

    short = run(totals(Short))
    assert not short(np.ones((2, 16), "f")).any()
    with pytest.raises(ValueError, match="argument 'x' has Short = 17, but Short is at most 16"):
        short(np.ones((2, 17), "f"))
    counts = [tw.printed_kernels(totals(each), "cuda:sm_90a")[-2].source.count("__global__") for each in (Short, K)]
    assert counts[0] < counts[1]


def test_an_output_may_be_its_input_if_instances_keep_apart(run):
    @kernel
    def mirrored(x: i32[N], out: Out[i32[N]]):
        for n in grid(tiles(N)):
            out[n] = x[N - 1 - n]

    norm, x = run(rms_norm), floats(3, 5)
    for own in (x.copy(), x.copy()):
        assert norm(own, out=own) is own
        np.testing.assert_allclose(own, normed(x), 1e-5)
    with pytest.raises(ValueError, match="'out' is written and overlaps 'x'"):
        norm(x[1:], out=x[:-1])
    with pytest.raises(ValueError, match="'out' is written and overlaps 'x'"):
        run(mirrored)(*[np.arange(5, dtype="i")] * 2)


@kernel
def gated(x: U[M, N], y: U[M, N], out: Out[U[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = x[m, n] * sigmoid(y[m, n]) + 1


@pytest.mark.parametrize("shape", [(0, 3), (37, 3), (5, 7, 77), (300, 1029), (2, 70_001)])
def test_a_map_or_a_norm_in_place_makes_no_copy(shape, monkeypatch):
    monkeypatch.setattr("tilewheel.call.runtime.dispatch._through_copies", None)
    gate, norm = tw.compile(gated, "cpu:generic"), tw.compile(rms_norm, "cpu:generic")
    layouts = np.copy, lambda x: x.repeat(2, -1)[..., ::-2], *[np.asfortranarray] * (len(shape) == 2)
    for lay_out in layouts:
        x, y = lay_out(floats(*shape)), floats(*shape) + 1
        for call in (lambda out: gate(x, y, out), lambda out: gate(x, x, out), lambda out: norm(x, out=out)):  # noqa: B023
            expected = call(None)
            assert call(x) is x
            np.testing.assert_allclose(x, expected, 1e-6)


@kernel
def momentum(p: f32[M, N], g: f32[M, N], v: f32[M, N], new_p: Out[f32[M, N]], new_v: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        speed = 0.5 * v[m, n] + g[m, n]
        new_p[m, n] = p[m, n] - speed
        new_v[m, n] = speed


@pytest.mark.parametrize("shape", [(0, 3), (37, 3), (300, 1029), (2, 70_001)])
def test_a_map_with_several_results_in_place_makes_no_copy(shape, monkeypatch):
    assert set(analysis.pairs_needing_no_copy(trace(momentum))) == {("new_p", "p"), ("new_v", "v"), ("new_v", "g")}
    monkeypatch.setattr("tilewheel.call.runtime.dispatch._through_copies", None)
    for lay_out in (np.copy, lambda x: x.repeat(2, -1)[..., ::-2], np.asfortranarray):
        p, g, v = (lay_out(floats(*shape) + shift) for shift in range(3))
        speed, start = 0.5 * v + g, p.copy()
        tw.compile(momentum, "cpu:generic")(p, g, v, p, v)
        np.testing.assert_allclose(v, speed, 1e-6)
        np.testing.assert_array_equal(p, start - v)


def test_a_kernel_that_reads_after_it_writes_gets_a_copy():
    @kernel
    def twice_over(x: f32[M, N], out: Out[f32[M, N]], more: Out[f32[M, N]]):
        for m in grid(tiles(M)):
            out[m, :] = x[m, :] + 1
            more[m, :] = x[m, :] - x[m, :].max(N)

    @kernel
    def from_the_first(x: f32[M, N], out: Out[f32[M, N]]):
        for m in grid(tiles(M)):
            out[m, :] = x[m, :] - x[m, 0]

    for each in (twice_over, from_the_first):
        assert analysis.in_place_pairs(trace(each)) and not analysis.pairs_needing_no_copy(trace(each))


def test_a_flags_text_stays_out_of_the_code():
    @kernel
    def odd(out: Out[f32[()]], word: Literal["*/ x\n"]):
        out[()] = len(word)

    assert tw.compile(odd, "cpu:generic")(word="*/ x\n") == 5
