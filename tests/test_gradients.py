"""Derived gradients, against central differences in f64."""

from argparse import Namespace
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import tilewheel as tw
import torch
from tilewheel import (
    Accumulate,
    Batch,
    Dim,
    Exclusive,
    InOut,
    Out,
    bf16,
    dims,
    exp,
    f32,
    f64,
    full,
    grid,
    i32,
    indices,
    ir,
    kernel,
    log,
    maximum,
    one_of,
    padded,
    rsqrt,
    scan,
    scratch,
    sigmoid,
    stop_gradient,
    tanh,
    tiles,
    uniform,
    where,
    zeros,
)  # fmt: skip
from tilewheel.analysis import has_unordered_sums
from tilewheel.build.planning import find_targets, variants_to_build
from tilewheel.cli import main
from tilewheel.cli.choosing import read_project
from tilewheel.frontend import trace
from tilewheel.interpreter import host
from tilewheel.language import ELEMENTWISE
from tilewheel.testing import find_place
from tilewheel.testing.random_kernels import random_kernel

B, M, N, K, V = dims("B M N K V")
Rows, D, T = Batch("Rows"), Dim("D", one_of=(8,)), one_of(f64, f32, bf16)
Head = Dim("Head", one_of=(32,))
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.normal(0.5, 1, shape)


@kernel(grad=True)
def rms_norm(x: T[Rows, N], out: Out[T[Rows, N]], weight: T[N] | None = None):
    for m in grid(tiles(Rows)):
        y = x[m, :] * rsqrt((x[m, :] ** 2).mean(N) + 1e-6)
        out[m, :] = y if weight is None else y * weight[:]


@kernel(grad=True)
def gated(x: T[M, K], up: T[K, N], gate: T[N, K], out: Out[T[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        a, b = zeros(m, n), zeros(m, n)
        for k in tiles(K):
            a += x[m, k] @ up[k, n]
            b += x[m, k] @ gate[n, k]
        out[m, n] = a * sigmoid(b)


def attention_with(epilogue):
    @kernel(grad=True)
    def attention(q: T[B, M, D], k: T[B, M, D], v: T[B, M, D], out: Out[T[B, M, D]], extra: Out[T[B, M]]):
        for b, m in grid(range(B), tiles(M)):
            peak, total, acc = full(f32.min, m), zeros(m), zeros(m, D)
            for n in tiles(m.stop):
                scores = where(n <= m, q[b, m, :] @ k[b, n, :] * 0.3, -tw.inf)
                higher = maximum(peak, scores.max(n))
                weights, fade = exp(scores - higher), exp(peak - higher)
                peak, total, acc = higher, total * fade + weights.sum(n), acc * fade + weights.to(T) @ v[b, n, :]
            out[b, m, :], extra[b, m] = acc / total, epilogue(peak, total)

    return attention


attention = attention_with(lambda peak, total: peak + log(total))


@kernel(grad="logits")
def cross_entropy(logits: f64[M, V], labels: i32[M], loss: Out[f64[()]]):
    total = scratch(Exclusive[f64[2]])
    for m in grid(tiles(M)):
        row, counts = logits[m, :], labels[m] >= 0
        peak = row.max(V)
        total[0] += where(counts, peak + log(exp(row - peak).sum(V)) - padded(logits)[m, labels[m]], 0).sum(m)
        total[1] += counts.sum(m)
    loss[()] = total[0] / total[1]


@kernel(grad=True)
def rope(x: f64[M, D], angles: f64[M, D // 2], out: Out[f64[M, D]]):
    for m in grid(tiles(M)):
        i = indices(D // 2)
        a, b, c, s = x[m, i], x[m, i + D // 2], tw.cos(angles[m, i]), tw.sin(angles[m, i])
        out[m, i], out[m, i + D // 2] = a * c - b * s, a * s + b * c


@kernel(grad=True)
def recurrent(x: f64[M, N], w: f64[N], out: Out[f64[M, N]], last: Out[f64[M]]):
    for m in grid(tiles(M)):
        state, other = zeros(m), x[m, 0]
        for n in range(N):
            state, other = tanh(state * w[n] + x[m, n] + other), state
            if n % 3:
                out[m, n] = state
            last[m] = other


@kernel(grad=True)
def selective_scan(a: f64[B, N], x: f64[B, N], out: Out[f64[B, N]]):
    for b in grid(range(B)):
        state = 0.0
        for t in tiles(N, size=16):
            gain, y = scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (sigmoid(a[b, t]), x[b, t]), over=t)
            y += gain * state
            out[b, t], state = y, y.at(t, t.stop - 1)


@kernel(grad=True)
def rearranged(x: f64[M, N], ordered: Out[f64[M, N]], top: Out[f64[M, 3]], places: Out[i32[M, 3]]):
    for m in grid(tiles(M)):
        row = x[m, :].cumsum(N) * where(uniform(7, m, indices(N)) > 0.3, 2, 0.5)
        ordered[m, :] = row.sort(N) + tanh(row).cumprod(N) + row.min(N)
        top[m, :], places[m, :] = row.topk(N, 3)


@kernel(grad=("table", "fill"))
def scattered(table: f64[V, N], fill: f64[()], ids: i32[M], out: Accumulate[f64[V, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[(ids[m] + 1) % V, n] += table[ids[m], n] * padded(table, fill[()])[ids[m] - 1, n + 1]


@kernel(grad=True)
def composed(x: f64[M, N], out: Out[f64[M, N]], sums: Out[f64[M]]):
    first = scratch(f64[M, N], fill=2)
    for m in grid(range(1, M)):
        first[m, :] = x[m, :] * x[m - 1, :]
    rms_norm(first, out)
    for m in grid(tiles(M)):
        sums[m] = (out[m, :] * x[m, :]).sum(N)


def normal(*shapes):
    return [floats(*shape) for shape in shapes]


@kernel(grad=True)
def repeated(x: f64[3], y: f64[N], out: Out[f64[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n % 3] * y[n // 2]


def attend(scores, values, n, peak, total, acc):
    higher = maximum(peak, scores.max(n))
    weights, fade = exp(scores - higher), exp(peak - higher)
    return higher, total * fade + weights.sum(n), acc * fade + weights @ values


def windowed_with(**settings):
    @kernel(grad=True, **settings)
    def windowed(
        q: f64[B, M, Head], k: f64[K, N, Head], v: f64[K, N, Head], sinks: f64[B], heat: f64[()],
        out: Out[f64[B, M, Head]], reach: i32 = 40,
    ):  # fmt: skip
        """Shared keys that outnumber the queries, a window, a learnt temperature, and a sink."""
        for h, m in grid(range(B), tiles(M)):
            query, g, scale = tanh(q[h, m, :]), h // (B // K), exp(heat[()] / 8)
            state = full(0, m, dtype=f64) + sinks[h], full(1, m), zeros(m, Head)
            for n in tiles(max(m.start + (N - M) - reach, 0), m.stop + (N - M)):
                is_seen = (n <= m + (N - M)) & (n >= m + (N - M) - reach)
                state = attend(where(is_seen, query @ k[g, n, :] * scale, -tw.inf), v[g, n, :], n, *state)
            out[h, m, :] = state[2] * (1 / state[1])

    return windowed


@kernel(grad=True)
def packed(q: f64[M, Head], k: f64[M, Head], v: f64[M, Head], starts: i32[B], out: Out[f64[M, Head]]):
    for b in grid(range(B - 1)):
        for m in tiles(starts[b], starts[b + 1]):
            state = full(f32.min, m), zeros(m), zeros(m, Head)
            for n in tiles(starts[b], m.stop):
                state = attend(where(n <= m, q[m, :] @ k[n, :], -tw.inf), v[n, :], n, *state)
            out[m, :] = where(state[1] > 0, state[2] / state[1], 0)


@kernel(grad=True)
def linear_loss(x: T[M, K], w: T[V, K], labels: i32[M], loss: Out[T[M]]):
    for m in grid(tiles(M)):
        peak, total, picked = full(f32.min, m), zeros(m), zeros(m)
        for v in tiles(V):
            logits = zeros(m, v)
            for k in tiles(K):
                logits += x[m, k] @ w[v, k]
            higher = maximum(peak, logits.max(v))
            peak, total = higher, total * exp(peak - higher) + exp(logits - higher).sum(v)
            picked += where(v == labels[m], logits, 0).sum(v)
        loss[m] = peak + log(total) - picked


@kernel(grad=True)
def streamed(x: f64[M, N], labels: i32[M], out: Out[f64[M, N]], picked: Out[f64[M]]):
    for m in grid(tiles(M)):
        picked[m] = x[m, labels[m]] ** 2
        peak, total = full(-tw.inf, m), zeros(m)
        for n in tiles(N):
            peak = maximum(peak, x[m, n].max(n))
        for n in tiles(N):
            total += exp(x[m, n] - peak).sum(n)
        for n in tiles(N):
            out[m, n] = exp(x[m, n] - peak) / total


@kernel(grad=True)
def convolved(x: f64[B, M, K], w: f64[3, K, N], out: Out[f64[B, M, N]]):
    for b, m, n in grid(range(B), tiles(M), tiles(N)):
        acc = zeros(m, n)
        for r in range(3):
            for k in tiles(K):
                acc += padded(x)[b, m + r - 1, k] @ w[r, k, n]
        out[b, m, n] = maximum(acc, 0)


@kernel(grad=True)
def iterated(x: f64[N], counts: i32[N], out: Out[f64[N]], sums: Out[f64[N]]):
    for n in grid(range(N)):
        y, total, k = x[n] ** 2 + 1, 0.0, 0
        for _ in range(counts[n]):
            y += tw.sin(y * x[n]) / 4
        while y > 0.01:
            y = y * 0.8 + tanh(x[n] * y) * 0.1
        while k < counts[n]:
            total, k = total + tw.cos(x[n] * k), k + 1
        out[n], sums[n] = y, total


@kernel(grad=True)
def stateful(x: f64[B, N], w: f64[D], out: Out[f64[B, N]]):
    for b in grid(tiles(B)):
        state = zeros(b, D)
        for t in range(N):
            state = tanh(state * w[:] / 2 + x[b, t])
            out[b, t] = state.sum(D)


@kernel(grad=True)
def in_place(x: f64[M, N], residual: InOut[f64[M, N]], out: Out[f64[M, N]]):
    for m in grid(tiles(M)):
        residual[m, :] *= x[m, :]
        for n in range(1, N):
            residual[m, n] += tanh(residual[m, n - 1])
    for m, n in grid(tiles(M), tiles(N)):
        residual[m, n] = residual[m, n] ** 2
        out[m, n] = x[m, n] * residual[m, n]


@kernel(grad=True)
def diffused(heat: InOut[f64[N]], rate: f64[N], steps: i32):
    after, reach = scratch(f64[N]), 1
    for step in range(steps):
        for n in grid(tiles(N)):
            after[n] = heat[n] + rate[n] * tanh(padded(heat)[n - 1] - heat[n]) / (step + 2)
        if step % 3:
            for n in grid(tiles(N)):
                heat[n] = after[n]
    while reach < N:
        total = scratch(Accumulate[f64[()]])
        for n in grid(tiles(N)):
            after[n] = heat[n] * tw.cos(padded(heat)[n - reach])
            total[()] += heat[n].sum()
        for n in grid(tiles(N)):
            heat[n] = after[n] + total[()] / N
        reach *= 2


@kernel(grad=True)
def staged(q: f64[M, Head], k: f64[M, Head], v: f64[M, Head], out: Out[f64[M, Head]], soft: Out[f64[M, Head]]):
    """Only the diagonal has a mask, so what each loop gives depends on the tile."""
    for m in grid(tiles(M)):
        acc = zeros(m, Head)
        for n in tiles(m.start):
            acc += tanh(q[m, :] @ k[n, :] / 9) @ v[n, :]
        for n in tiles(m.start, m.stop):
            acc += where(n <= m, tanh(q[m, :] @ k[n, :] / 9), 0) @ v[n, :]
        out[m, :] = tanh(acc / 30)
    for m in grid(tiles(M)):
        state = full(f32.min, m), zeros(m), zeros(m, Head)
        for n in tiles(m.start):
            state = attend(q[m, :] @ k[n, :] / 9, v[n, :], n, *state)
        for n in tiles(m.start, m.stop):
            state = attend(where(n <= m, q[m, :] @ k[n, :] / 9, -tw.inf), v[n, :], n, *state)
        soft[m, :] = state[2] / state[1]


@kernel(grad=True)
def perceptron(x: f64[M, K], up: f64[K, N], gate: f64[N, K], out: Out[f64[M, K]], total: Out[f64[()]] | None = None):
    hidden = gated(x, up, gate)
    for m, k in grid(tiles(M), tiles(K)):
        acc = zeros(m, k)
        for n in tiles(N):
            acc += hidden[m, n] @ gate[n, k]
        out[m, k] = acc
    if total is not None:
        total[()] = (out[:, :] ** 2).mean()


def product(a, b, m, n, depth):
    acc = zeros(m, n)
    for k in tiles(depth):
        acc += a[m, k] @ b[n, k]
    return acc


@kernel(grad=True)
def gated_layers(x: T[M, K], gate: T[N, K], up: T[N, K], down: T[K, N], out: Out[T[M, K]]):
    gates, ups, hidden = scratch(T[M, N]), scratch(T[M, N]), scratch(T[M, N])
    for m, n in grid(tiles(M), tiles(N)):
        a, b = zeros(m, n), zeros(m, n)
        for k in tiles(K):
            a, b = a + x[m, k] @ gate[n, k], b + x[m, k] @ up[n, k]
        gates[m, n], ups[m, n] = a, b
    for m, n in grid(tiles(M), tiles(N)):
        hidden[m, n] = sigmoid(gates[m, n]) * ups[m, n]
    for m, k in grid(tiles(M), tiles(K)):
        out[m, k] = product(hidden, down, m, k, N)


@kernel(grad=True)
def stored_logits(x: T[M, K], w: T[V, K], loss: Out[T[M]]):
    logits = scratch(T[M, V])
    for m, v in grid(tiles(M), tiles(V)):
        logits[m, v] = product(x, w, m, v, K)
    for m in grid(tiles(M)):
        loss[m] = log(exp(logits[m, :]).sum(V))


@kernel(grad=True)
def entangled(x: f64[N, N], turned: Out[f64[N, N]], shifted: Out[f64[N, N]], late: Out[f64[N, N]]):
    """Its elementwise phases read other cells than their own, or wait for a phase between."""
    square, sums = scratch(f64[N, N]), scratch(f64[N])
    for m, n in grid(tiles(N), tiles(N)):
        square[m, n] = product(x, x, m, n, N) / 9
    for m, n in grid(tiles(N), tiles(N)):
        turned[m, n] = square[m, n] * tanh(square[n, m] + x[m, n])
    for m, n in grid(range(N), tiles(N)):
        shifted[m, n] = turned[m, n] * padded(turned)[m, n + 1]
    for m in grid(tiles(N)):
        sums[m] = shifted[m, :].sum(N)
    for m, n in grid(tiles(N), tiles(N)):
        late[m, n] = shifted[m, n] * sums[n] + m


CALLS = {
    "gated_layers": (gated_layers, normal((35, 5), (37, 5), (37, 5), (5, 37))),
    "stored_logits": (stored_logits, normal((35, 5), (37, 5))),
    "entangled": (entangled, normal((35, 35))),
    "staged": (staged, normal(*[(150, 32)] * 3)),
    "perceptron": (perceptron, normal((35, 5), (5, 37), (37, 5))),
    "windowed": (windowed_with(), normal((4, 50, 32), (2, 90, 32), (2, 90, 32), (4,), ())),
    "deterministic": (windowed_with(deterministic=True), normal((4, 50, 32), (2, 90, 32), (2, 90, 32), (4,), ())),
    "packed": (packed, [*normal(*[(120, 32)] * 3), np.array([0, 70, 70, 71, 117], "i")]),
    "linear_loss": (linear_loss, [*normal((35, 5), (4200, 5)), RANDOM.integers(0, 4200, 35, "i")]),
    "streamed": (streamed, [floats(5, 70), RANDOM.integers(0, 70, 5, "i")]),
    "convolved": (convolved, normal((2, 35, 5), (3, 5, 37))),
    "iterated": (iterated, [floats(4), np.array([0, 1, 9, 30], "i")]),
    "stateful": (stateful, normal((35, 11), (8,))),
    "in_place": (in_place, normal((35, 5), (35, 5))),
    "diffused": (diffused, [*normal((9,), (9,)), 7]),
    "repeated": (repeated, normal((3,), (37,))),
    "rms_norm": (rms_norm, normal((2, 19, 5))),
    "weighted": (rms_norm, [floats(37, 5), None, floats(5)]),
    "empty": (rms_norm, [floats(0, 5), None, floats(5)]),
    "gated": (gated, normal((33, 37), (37, 35), (35, 37))),
    "attention": (attention, normal(*[(2, 70, 8)] * 3)),
    "shifted": (attention_with(lambda peak, total: total + peak), normal(*[(1, 70, 8)] * 3)),
    "cross_entropy": (cross_entropy, [floats(37, 9), RANDOM.integers(-1, 9, 37, "i")]),
    "rope": (rope, normal((5, 8), (5, 4))),
    "recurrent": (recurrent, normal((35, 7), (7,))),
    "selective_scan": (selective_scan, normal((2, 37), (2, 37))),
    "rearranged": (rearranged, normal((3, 11))),
    "scattered": (scattered, [floats(5, 7), floats(), RANDOM.integers(0, 5, 37, "i")]),
    "composed": (composed, normal((5, 7))),
}


def floating(results):
    return [each for each in (results if isinstance(results, tuple) else (results,)) if each.dtype.kind == "f"]


def check(function, arguments):
    def copies(place=None, way=0):
        return [
            np.array(each + way if index == place else each) if isinstance(each, np.ndarray) else each
            for index, each in enumerate(arguments)
        ]

    results, pullback = function.vjp(*copies())
    weights = [floats(*each.shape) for each in floating(results)]
    places = [place for place, each in enumerate(arguments) if getattr(each, "dtype", None) == np.float64]
    for place, gradient in zip(places, [each for each in pullback(*weights) if each is not None], strict=True):
        assert (gradient.shape, gradient.dtype) == (arguments[place].shape, arguments[place].dtype)
        way = floats(*gradient.shape) * 1e-6
        changes = map(np.subtract, *(floating(function(*copies(place, each))) for each in (way, -way)))
        expected = sum(map(np.vdot, weights, changes)) / 2
        assert np.vdot(gradient, way) == pytest.approx(expected, rel=1e-6, abs=1e-13), place


@pytest.mark.parametrize("name", CALLS)
def test_the_interpreter(name):
    check(tw.interpret(CALLS[name][0]), CALLS[name][1])


SAMPLE = ("weighted", "empty", "attention", "scattered", "diffused")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.full] * (n not in SAMPLE)) for n in CALLS])
def test_the_cpu(name):
    check(tw.compile(CALLS[name][0], "cpu:generic"), CALLS[name][1])


@pytest.mark.parametrize(
    "name", [name for name in ELEMENTWISE if ir.OPS[name].accepts(f64) and not ir.OPS[name].result]
)
def test_each_function(name):
    function, arity = ELEMENTWISE[name], ir.OPS[name].arity

    @kernel(grad=True)
    def applied(x: f64[N], y: f64[N], out: Out[f64[N]]):
        out[:] = function(*(x[:], y[:])[:arity]) * y[:] ** x[:]

    check(tw.interpret(applied), [RANDOM.uniform(0.1, 0.9, 9) + (name == "acosh"), RANDOM.uniform(0.1, 2, 9)])


@pytest.mark.parametrize("name", ["weighted", "attention"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 1e-5), (bf16, 2e-2)])
def test_narrow_gradients_on_metal(name, dtype, tolerance):
    function, given = CALLS[name]
    narrow = [each if each is None else each.astype(dtype.numpy) for each in given]
    results, pullback = find_place("msl").on_numpy(function).vjp(*narrow)
    results = results if isinstance(results, tuple) else (results,)
    results = [floats(*each.shape).astype(dtype.numpy) for each in results]
    exact = tw.interpret(function).vjp(*(each if each is None else each.astype("d") for each in narrow))[1]
    for found, expected in zip(pullback(*results), exact(*(each.astype("d") for each in results)), strict=True):
        assert found.dtype == dtype.numpy
        assert np.linalg.norm(found.astype("d") - expected) <= tolerance * np.linalg.norm(expected)


def is_compared(seed):
    """False if the random kernel has no gradient, or the interpreter refuses its forward."""
    drawn = random_kernel(Random(seed), dtypes=(f32, i32, tw.boolean), without=("threads", "atomics", "NaN"), largest=9)
    source = drawn.source.replace("@kernel", "@kernel(grad=True)").replace("f32", "f64")
    forward, noise = replace(drawn, source=source).load(), np.random.default_rng(seed)
    kinds = {each.mode for each in forward.signature.parameters if each.shape is not None and each.dtype is f64}
    if not (kinds & {ir.Mode.IN, ir.Mode.INOUT} and kinds - {ir.Mode.IN}):
        return False
    allocated = [each.name for each in forward.signature.parameters if each.mode not in (ir.Mode.IN, ir.Mode.INOUT)]
    given = {name: value for name, value in drawn.keywords().items() if name not in allocated}
    names = [each.name[5:] for each in forward.derived[1].signature.parameters if each.mode is ir.Mode.OUT]
    # Whole numbers would stand on the kinks of `abs` and `floor`.
    given |= {name: np.asarray(given[name] + noise.uniform(0.1, 0.4, given[name].shape)) for name in names}
    given |= {name: drawn.extents[name] for name in forward.signature.keywords}
    function = tw.interpret(forward, tile=4)

    def copies(**changed):
        return {name: each.copy() if isinstance(each, np.ndarray) else each for name, each in (given | changed).items()}

    try:
        function(**copies())
    except (IndexError, tw.KernelError):
        return False
    try:
        results, pullback = function.vjp(**copies())
        weights = [np.asarray(noise.normal(size=each.shape) * np.isfinite(each)) for each in floating(results)]
        gradients = pullback(*weights)
    except tw.KernelError as error:
        assert "whose steps no extent bounds" in error.message or "over 8 extents" in error.message, source
        return False
    ways = {name: noise.normal(size=given[name].shape) * 1e-6 for name in names}
    moved = (function(**copies(**{n: np.asarray(given[n] + sign * ways[n]) for n in names})) for sign in (1, -1))
    up, down = (
        sum(np.vdot(w, np.where(w != 0, x, 0)) for w, x in zip(weights, floating(each), strict=True)) for each in moved
    )
    rounding = 1e-13 * (1 + sum(abs(each[np.isfinite(each)]).sum() for each in floating(results)))
    assert sum(map(np.vdot, gradients, ways.values())) == pytest.approx((up - down) / 2, 1e-5, rounding), source
    return True


@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.full) for start in range(50, 1700, 50))])
def test_random_kernels(start):
    assert sum(map(is_compared, range(start, start + 50))) > 10


def derived(kernel, **variant):
    """The residuals' shapes, the backward's scratch, and its programs."""
    saving, backward = kernel.derived
    sequence = trace(backward, variant)
    saved = saving.signature.parameters[len(kernel.signature.parameters) :] if saving else ()
    scratches = [step.memory for step in ir.nodes_of(sequence.body, ir.Allocate)]
    return [each.shape for each in saved], scratches, sequence.programs


def adding(program):
    """How deep in loops each memory is added to."""
    stores = ((node, around) for node, around in ir.walk_nested(program) if isinstance(node, ir.Store))
    return {node.memory.name: len(around) - 1 for node, around in stores if node.memory.mode.adds}


def test_attention_has_five_dots_a_step_with_its_keys_outermost():
    saved, scratches, (_, main, _) = derived(attention, T=bf16)
    (loop,) = ir.nodes_of(main, ir.Loop)
    assert saved == [(B, M)] * 2 and max(len(each.extents) for each in scratches) == 3
    assert len(ir.nodes_of(loop.body, ir.Dot)) == 5 and adding(main) == {"grad_q": 1}
    assert (loop.over.start.axis, loop.over.start.part) == (main.grid.levels[-1].axis, "start")


@pytest.mark.parametrize(("name", "dots"), [("windowed", [5]), ("packed", [5]), ("deterministic", [3, 4])])
def test_other_attentions_are_exchanged_too(name, dots):
    counts = [len(ir.nodes_of(program, ir.Dot)) for program in derived(CALLS[name][0])[2]]
    assert sorted(filter(None, counts)) == dots
    assert has_unordered_sums(trace(CALLS[name][0].derived[1])) == (name != "deterministic")


def test_products_have_products_for_gradients():
    _, _, programs = derived(gated, T=bf16)
    assert [len(ir.nodes_of(each, ir.Dot)) for each in programs] == [0, 2, 2] and not any(map(adding, programs))


def test_a_loss_keeps_only_a_strip_of_its_logits():
    saved, scratches, programs = derived(linear_loss, T=bf16)
    assert saved == [(M,)] * 2 and all(V not in each.shape for each in scratches)
    assert [len(ir.nodes_of(each, ir.Dot)) for each in programs] == [1, 1, 1, 0]


def test_elementwise_phases_join_the_launches_that_feed_them():
    saved, scratches, programs = derived(gated_layers, T=bf16)
    assert saved == [(M, N)] * 2 and [each.dtype for each in scratches] == [bf16] * 3
    assert [len(ir.nodes_of(each, ir.Dot)) for each in programs] == [1, 1, 2, 2]
    assert [len(ir.nodes_of(loop.body, ir.Dot)) for loop in ir.nodes_of(programs[-1], ir.Loop)] == [1, 1]
    assert len(trace(gated_layers.derived[0], {"T": bf16}).programs) == 2
    _, scratches, programs = derived(stored_logits, T=bf16)
    assert [each.dtype for each in scratches] == [bf16] and len(programs) == 3


@pytest.mark.parametrize(
    ("name", "spared"),
    [("gated_layers", [2, 2, 2, 2]), ("linear_loss", [2, 2]), ("attention", [0, 0, 0])],
)
def test_frozen_inputs_cost_no_launches(name, spared, monkeypatch):
    """`spared` are the launches that are left out when each input alone needs a gradient."""
    function, given, launches = tw.interpret(CALLS[name][0]), CALLS[name][1], []
    launch = host.launch
    monkeypatch.setattr(host, "launch", lambda *args: launches.append(launch(*args)))

    def gradients(*places):
        tensors = [torch.from_numpy(each).requires_grad_(place in places) for place, each in enumerate(given)]
        results = function(*tensors)
        launches.clear()
        sum(each.sin().sum() for each in (results if isinstance(results, tuple) else [results])).backward()
        return [each.grad for each in tensors], len(launches)

    expected, most = gradients(*range(len(spared)))
    for place, count in enumerate(spared):
        found, fewer = gradients(place)
        torch.testing.assert_close(found, [each if n == place else None for n, each in enumerate(expected)])
        assert most - fewer == count, place


def test_rows_take_one_pass_and_write_each_cell_once():
    assert list(map(adding, derived(rms_norm, T=f32, weight=True, grad_weight=True)[2])) == [{"grad_weight": 0}]
    for function in (streamed, rope):
        _, scratches, (program,) = derived(function)
        assert not scratches and not adding(program)
    assert not ir.nodes_of(trace(rope.derived[1]).body, ir.Clear)


def test_an_input_that_the_backward_does_not_read_is_not_kept():
    @kernel(grad="x")
    def scaled(x: f32[N], by: f32[N], out: Out[f32[N]]):
        out[:] = x[:] * by[:]

    assert [each.name for each in scaled.derived[1].signature.parameters] == ["by", "grad_out", "grad_x"]


def test_what_is_cut_or_not_taken_has_no_gradient():
    @kernel(grad=True)
    def cut(x: f64[N], out: Out[f64[N]], other: Out[f64[N]]):
        out[:] = where(x[:] > 0, tw.sqrt(x[:]) * stop_gradient(x[:]), 0)
        other[:] = x[:]

    (gradient,) = tw.interpret(cut).vjp(np.array([-1.0, 0, 4]))[1](np.ones(3), None)
    assert gradient.tolist() == [0, 0, 1]


def test_an_optional_output_has_a_gradient():
    given, function = CALLS["perceptron"][1], tw.interpret(perceptron)
    (out, _), pullback = function.vjp(*given, total=np.zeros(()))
    expected = function.vjp(*given)[1](2 * out / out.size)
    for found, other in zip(pullback(None, np.ones(())), expected, strict=True):
        np.testing.assert_allclose(found, other, 1e-12)


def test_pytorch_needs_no_plugin():
    x, weight = (torch.from_numpy(each).requires_grad_() for each in normal((2, 3, 5), (5,)))
    function = tw.compile(rms_norm, "cpu:generic")
    assert torch.autograd.gradcheck(lambda x, weight: function(x, weight=weight), (x, weight))
    (first,) = torch.autograd.grad(function(x, weight=weight).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
    (first,) = torch.autograd.grad(function(x, weight=weight).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (first * x).sum().backward()
    with pytest.raises(ValueError, match="for a gradient the call allocates 'out'"):
        function(x, torch.empty_like(x), weight)


def test_what_cannot_be_differentiated_is_located():
    @kernel(grad=True)
    def threaded(x: f32[32], out: Out[f32[32]]):
        for t in tw.threads(32):
            out[t] = x[t] * 2

    with pytest.raises(tw.KernelError, match=r"through threads(.|\n)*for t in"):
        trace(threaded.derived[1])


def test_mlx_differentiates_a_call_or_refuses():
    mx = pytest.importorskip("mlx.core")
    function, (x, weight) = tw.interpret(rms_norm), (each.astype("f") for each in normal((3, 5), (5,)))
    expected = function.vjp(x, weight=weight)[1](np.ones_like(x))
    found = mx.grad(lambda x, weight: function(x, weight=weight).sum(), (0, 1))(mx.array(x), mx.array(weight))
    for each, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(each, other)
    plain = tw.interpret(kernel(rms_norm.function))
    with pytest.raises(ValueError, match="rms_norm has no gradient for 'x'"):
        mx.grad(lambda x: plain(x).sum())(mx.array(x))
    assert mx.grad(lambda by: (plain(mx.array(x)) * by).sum())(mx.array(1.0)).item() == pytest.approx(plain(x).sum())
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        mx.jvp(function, [mx.array(x)], [mx.array(x)])


PACKAGE = """
from tilewheel import *
M, N = dims("M N")
T = one_of(f16, bf16)

@kernel(grad=True)
def softmax(x: T[M, N], out: Out[T[M, N]]):
    for m in grid(tiles(M)):
        e = exp(x[m, :] - x[m, :].max(N))
        out[m, :] = e / e.sum(N) + x[m, :].min(N)

@kernel(grad=True)
def rounded(x: f32[N], out: Out[f32[N]]):
    out[:] = x[:] + stop_gradient(round(x[:]) - x[:])

@kernel
def cube_backward(x: f32[N], grad_out: f32[N], grad_x: Out[f32[N]]):
    grad_x[:] = 3.01 * x[:] ** 2 * grad_out[:]

@kernel(backward=cube_backward)
def cube(x: f32[N], out: Out[f32[N]]):
    out[:] = x[:] ** 3
"""


@pytest.mark.full
def test_the_command_line_prints_and_checks_gradients(tmp_path, capsys):
    (tmp_path / "kernels.py").write_text(PACKAGE)
    settings = 'kernels = ["kernels.py"]\ntargets = ["cpu:generic"]\nvariants.softmax = [{ T = "bf16" }]'
    (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "layers"\nversion = "1"\n[tool.tilewheel]\n{settings}')
    assert main(["print", f"{tmp_path}/kernels.py:softmax", "--ir"]) == 0
    assert "softmax_backward(T=bf16)" in capsys.readouterr().out
    assert main(["check", str(tmp_path), "-k", "softmax", "-k", "rounded", "-k", "cube"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].endswith("match finite differences") and lines[3].endswith("since it cuts a path")
    assert "the gradient of `x` of cube" in lines[5] and lines[-1] == "2 passed, 1 failed"
    config, ((name, backward),), _ = read_project(Namespace(project=tmp_path, target=[], kernel=["softmax_backward"]))
    assert variants_to_build(config, name, backward.signature, find_targets(config)[0][1]) == [{"T": bf16}]
