"""What a carry is, and the pass that splits long loops over the machine."""

import contextlib
from random import Random

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import (
    Out,
    analysis,
    bf16,
    dims,
    exp,
    exp2,
    f32,
    full,
    grid,
    i32,
    inf,
    ir,
    kernel,
    maximum,
    tiles,
    where,
    zeros,
)
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel.interpreter.host import launches
from tilewheel.passes.split import Capacity, split_long_loops
from tilewheel.testing import CASES, check
from tilewheel.testing.random_kernels import random_kernel

M, N, K = dims("M N K")


def always_split(sequence):
    return ir.verify_sequence(split_long_loops(sequence, Capacity(64, is_eager=True)))


def kinds(kernel):
    loop = ir.nodes_of(trace(kernel).program, ir.Loop)[0]
    return {carry.inside.name: kind for carry, kind in analysis.classify_carries(loop).items()}


SPELLINGS = {
    "plain": (lambda x: exp(x), lambda peak: peak),
    "base 2": (lambda x: exp2(x * 1.44), lambda peak: peak),
    "temperature": (lambda x: exp(x / (M + 0.5)), lambda peak: peak),
    "clamped": (lambda x: exp(x), lambda peak: maximum(peak, -1e30)),
    "guarded": (lambda x: exp(x), lambda peak: where(peak == -inf, 0, peak)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_rescaled_sum_is_known_however_it_is_spelt(spelling, monkeypatch):
    power, clamp = SPELLINGS[spelling]

    @kernel
    def attend(x: bf16[M, N], v: f32[N, K], out: Out[f32[M, K]]):
        for m, k in grid(tiles(M), tiles(K)):
            peak, total, acc = full(f32.min, m), zeros(m), zeros(m, k)
            for n in tiles(N):
                higher = maximum(peak, x[m, n].max(n))
                weights, fade = power(x[m, n] - clamp(higher)), power(peak - clamp(higher))
                peak, total, acc = higher, weights.sum(n) + fade * total, acc * fade + (weights @ v[n, k]) * 0.9
            out[m, k] = acc / total

    found = kinds(attend)
    assert found["peak"] == analysis.Fold("maximum")
    assert all(isinstance(found[name], analysis.Rescaled) for name in ("total", "acc"))
    random = np.random.default_rng(0)
    x, v = random.normal(1, 3, (2, 50)).astype(bf16.numpy), random.random((50, 3), "f")
    x[0, :40] = x[1, 10:] = -np.inf
    whole = tw.interpret(attend)(x, v)
    with splitting(monkeypatch, 3):
        np.testing.assert_allclose(tw.interpret(attend)(x, v), whole, 1e-5)


@contextlib.contextmanager
def splitting(monkeypatch, programs=None):
    def traced(*args, **keywords):
        sequence = always_split(trace(*args, **keywords))
        assert programs in (None, len(sequence.programs))
        return sequence

    with monkeypatch.context() as patch:
        patch.setattr("tilewheel.jit.trace", traced)
        yield


def test_a_weighted_softmax_is_split_in_one_pass(monkeypatch):
    @kernel
    def attend(scores: f32[M, N], v: f32[N, 3], out: Out[f32[M, 3]]):
        for m in grid(range(M)):
            row = scores[m, :]
            weights = exp(row - row.max(N))
            out[m, :] = (weights * v[:, :]).sum(N) / weights.sum(N)

    random = np.random.default_rng(0)
    scores, v = random.normal(1, 30, (2, 50)).astype("f"), random.random((50, 3), "f")
    scores[0, :40] = -np.inf
    weights = np.exp(scores - scores.max(1, keepdims=True))
    with splitting(monkeypatch, 3):
        np.testing.assert_allclose(tw.interpret(attend)(scores, v), weights @ v / weights.sum(1, keepdims=True), 1e-5)


def test_selections_recurrences_and_guarded_sums_are_split(monkeypatch):
    @kernel
    def mixed(x: f32[N], smoothed: Out[f32[N]], least: Out[f32[()]], place: Out[i32[()]]):
        level, positives, best, where_best = 1.0, 0.0, inf, -1
        for i in range(N):
            level = 0.9 * level + x[i] * 0.1
            if x[i] > 0:
                positives += x[i]
            smoothed[i] = level + positives
        for i in range(N):
            if x[i] < best:
                best, where_best = x[i], i
        least[()], place[()] = best, where_best

    assert kinds(mixed) == {"level": analysis.Linear(), "positives": analysis.Fold("add")}
    x = np.random.default_rng(0).integers(-3, 4, 100).astype("f")
    whole = tw.interpret(mixed)(x)
    with splitting(monkeypatch, 3):
        for got, expected in zip(tw.interpret(mixed)(x), whole, strict=True):
            np.testing.assert_allclose(got, expected, 1e-5)


@pytest.mark.parametrize("spoiled", [0, 20, 34, 50, 99])
def test_the_best_so_far_stops_at_a_nan_in_any_part(monkeypatch, spoiled):
    @kernel
    def highest(x: f32[N], peak: Out[f32[()]], place: Out[i32[()]]):
        best, where_best = -inf, -1
        for i in range(N):
            best, where_best = maximum(best, x[i]), where(x[i] > best, i, where_best)
        peak[()], place[()] = best, where_best

    for x in (np.arange(100, dtype="f"), -np.arange(100, dtype="f")):
        x[spoiled] = np.nan
        with splitting(monkeypatch, 3):
            peak, place = tw.interpret(highest)(x)
        assert np.isnan(peak) and place == (x[:spoiled].argmax() if spoiled else -1)


def test_a_carry_of_no_known_kind_is_left_alone():
    @kernel
    def chaotic(x: f32[N], out: Out[f32[()]]):
        state = 0.5
        for i in range(N):
            state = state * (x[i] - state)
        out[()] = state

    assert kinds(chaotic) == {"state": None}
    assert len(always_split(trace(chaotic)).programs) == 1


@pytest.mark.full
def test_splitting_keeps_the_meaning_of_every_case(monkeypatch):
    def split_call(case, **arguments):
        with splitting(monkeypatch):
            return tw.interpret(case.kernel, strict=False, tile=16)(**arguments)

    for case in (case for case in CASES if case.strict and case.feature != "threads"):
        check(case, lambda case=case, **arguments: split_call(case, **arguments))


def test_splitting_keeps_the_meaning_of_random_kernels():
    count = 0
    for random in (random_kernel(Random(seed), largest=40) for seed in range(120)):
        split = always_split(random.sequence)
        if len(split.programs) > len(random.sequence.programs):
            count += 1
            expected, vars(random)["sequence"] = random.expected[0], split
            random._compare(random._interpret(random.extents, 13, False), expected, "the split")
    assert count > 30


@pytest.mark.parametrize("stops", [(0, 9, 9, 11, 40), (40, 39, 38, 37, 2), ()], ids=["apart", "overlapping", "none"])
@pytest.mark.parametrize("place", ["interpreter", "cpu:generic"])
def test_the_long_rows_of_loaded_bounds_are_split(monkeypatch, stops, place):
    @kernel
    def pooled(starts: i32[M], stops: i32[M], x: f32[K], v: f32[K, 3], out: Out[f32[M, 3]]):
        for m in grid(range(M)):
            peak, total, acc = f32.min, 1.0, zeros(3)
            for k in tiles(starts[m], stops[m]):
                higher = maximum(peak, x[k].max(k))
                weights, fade = exp(x[k] - higher), exp(peak - higher)
                peak, total, acc = higher, total * fade + weights.sum(k), acc * fade + (weights * v[k, :]).sum(k)
            out[m, :] = acc / total

    starts = np.int32([0, *stops][:-1]) * (stops == tuple(sorted(stops)))
    x, v = np.random.default_rng(0).normal(1, 3, 40).astype("f"), np.arange(120, dtype="f").reshape(40, 3)
    expected = tw.interpret(pooled)(starts, np.int32(stops), x, v)
    with splitting(monkeypatch, 4):
        run = tw.interpret(pooled) if place == "interpreter" else tw.compile(pooled, place)
        np.testing.assert_allclose(run(starts, np.int32(stops), x, v), expected, 1e-5)


def test_long_rows_are_looked_for_among_any_number_of_rows():
    @kernel
    def totals(starts: i32[M], x: f32[K], out: Out[f32[M - 1]]):
        for m in grid(range(M - 1)):
            total = 0.0
            for k in tiles(starts[m], starts[m + 1]):
                total += x[k].sum(k)
            out[m] = total

    sequence = prepare(trace(totals), find_target("cuda")[1])
    assert [len(launches(sequence, {"M": rows, "K": 12 * rows}, {})) for rows in (4000, 10**5, 10**8)] == [1, 4, 4]


def test_a_bound_that_a_branch_gives_leaves_its_loop_whole():
    @kernel
    def heads(lengths: i32[M], x: f32[M, N], out: Out[f32[M]]):
        for m in grid(range(M)):
            stop, total = lengths[m], 0.0
            if stop < 0:
                stop = lengths[0]
            for n in tiles(stop):
                total += x[m, n].sum(n)
            out[m] = total

    assert len(always_split(trace(heads)).programs) == 1


@kernel
def product(a: f32[M, K], b: f32[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc = zeros(m, n)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc


@pytest.mark.parametrize(
    ("m", "n", "k", "count"),
    [
        (4096, 4096, 4096, 1),
        (192, 192, 256, 1),
        (64, 64, 512, 2),
        (192, 192, 1024, 2),
        (192, 192, 65536, 2),
        (2048, 2048, 2**20, 2),
    ],
)
def test_the_extents_of_a_call_decide(m, n, k, count):
    sequence = prepare(trace(product), find_target("cuda")[1])
    assert len(launches(sequence, {"M": m, "N": n, "K": k}, {})) == count


def test_the_rows_of_a_window_are_not_split_but_a_batch_is():
    @kernel
    def window(x: f32[M, K], w: f32[N, K, 64], out: Out[f32[M, 64]]):
        for m in grid(tiles(M)):
            acc = zeros(m, 64)
            for r in range(N):
                for k in tiles(K):
                    acc += tw.padded(x, 0)[m + r, k] @ w[r, k, :]
            out[m, :] = acc

    @kernel
    def batch(x: f32[N, M, K], w: f32[N, K, 64], out: Out[f32[M, 64]]):
        for m in grid(tiles(M)):
            acc = zeros(m, 64)
            for r in range(N):
                for k in tiles(K):
                    acc += x[r, m, k] @ w[r, k, :]
            out[m, :] = acc

    assert [len(prepare(trace(each), find_target("cuda")[1]).programs) for each in (window, batch)] == [1, 3]


def test_a_split_sum_repeats_bit_for_bit_at_any_thread_count():
    @kernel
    def total(x: f32[N], out: Out[f32[()]]):
        out[()] = (x[:] * x[:]).sum()

    x = np.random.default_rng(0).normal(1, 1, 3_000_001).astype("f")
    assert len(launches(prepare(trace(total), find_target("cpu")[1]), {"N": len(x)}, {})) == 2
    (only,) = {float(tw.compile(total, "cpu:generic", {"threads": threads})(x)) for threads in (1, 2)}
    assert only == pytest.approx(np.square(x, dtype="d").sum(), 1e-5)


def test_a_split_output_is_not_cleared_first():
    @kernel
    def doubled(x: f32[N], out: Out[f32[N]]):
        out[:] = 2 * x[:]

    sequence = prepare(trace(doubled, {}), find_target("cpu")[1])
    assert len(sequence.programs) == 2
    assert analysis.assigned_operands(sequence) == ("out",)
