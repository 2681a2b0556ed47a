"""Kernels of several grids, with scratch, steps on the host, and calls of other kernels."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import (
    Accumulate,
    Dim,
    Exclusive,
    InOut,
    Out,
    analysis,
    bf16,
    dims,
    f32,
    grid,
    i32,
    ir,
    kernel,
    one_of,
    scratch,
    shared,
    tiles,
)
from tilewheel.call.runtime.steps import evaluate
from tilewheel.frontend import trace
from tilewheel.testing.kernels.phases import diffuse, diffused, unit_norm

M, N, K = dims("M N K")
T = one_of(f32, bf16)


@pytest.fixture(params=["interpreter", "cpu:generic", "msl"])
def run(request):
    if request.param == "interpreter":
        return tw.interpret
    return lambda kernel: tw.compile(kernel, request.param, simulate=request.param == "msl")


@kernel
def scaled(x: T[N], out: Out[T[N]], by: f32 = 2):
    for n in grid(tiles(N)):
        out[n] = x[n] * by


@kernel
def summed(x: f32[N], out: Exclusive[f32[()]]):
    for n in grid(tiles(N)):
        out[()] += x[n].sum()


def test_a_callee_takes_its_dims_and_dtypes_from_its_arguments(run):
    @kernel
    def both(x: f32[M], y: bf16[K], a: Out[f32[M]], b: Out[bf16[K]], total: Out[f32[()]], by: f32):
        scaled(scaled(x), a, by=by + 1)
        scaled(y, out=b)
        summed(a, total)

    a, b, total = run(both)(np.ones(5, "f"), np.ones(3, bf16.numpy), total=np.full((), 9, "f"), by=2)
    assert (a.tolist(), b.tolist(), total) == ([6] * 5, [2] * 3, 30)


def test_extents_that_a_callee_needs_equal_are_checked_before_anything_is_written(run):
    @kernel
    def copy(x: f32[M], first: Out[f32[M]], second: Out[f32[K]]):
        scaled(x, first)
        scaled(x, second)

    first = np.zeros(4, "f")
    with pytest.raises(ValueError, match=r"copy: test_phases.py:\d+: extent 0 of `second` is 3, but `scaled` needs 4"):
        run(copy)(np.ones(4, "f"), first, np.zeros(3, "f"))
    assert not first.any()


def test_an_exclusive_operand_ends_as_the_sum_of_every_phase(run):
    @kernel
    def repeated(x: T[N], out: Exclusive[T[()]], steps: i32):
        for _ in range(steps):
            for n in grid(tiles(N)):
                out[()] += x[n].sum()

    for dtype, steps in ((f32, 0), (f32, 3), (bf16, 300)):
        assert run(repeated)(np.ones(1, dtype.numpy), np.full((), 7, dtype.numpy), steps) == steps


def test_loops_and_branches_around_grids_carry_values_of_the_device(run):
    @kernel
    def power_method(a: f32[N, M], v: InOut[f32[M]], last: Out[f32[()]], steps: i32):
        w, norm, weights = scratch(f32[N]), 1.0, v[:] * 0 + 1
        for step in range(steps):
            for n in grid(tiles(N)):
                w[n] = (a[n, :] * v[:] * weights).sum(M) / norm
            if step % 2:
                for m in grid(tiles(M)):
                    v[m] = (a[:, m] * w[:]).sum(N)
                norm = v[:].max()
            weights = weights * 0.5
        last[()] = norm

    a, v, norm = np.arange(1, 13, dtype="f").reshape(4, 3), np.ones(3), 1
    for step in (1, 3):
        v = a.T @ (a @ v * 0.5**step / norm)
        norm = v.max()
    got, last = run(power_method)(a, np.ones(3, "f"), steps=5)
    np.testing.assert_allclose([*got, last], [*v, norm], 1e-5)


def test_statements_ahead_of_a_grid_see_memory_before_it_is_written(run):
    @kernel
    def from_first(x: InOut[f32[N]], counted: Out[f32[N]]):
        first, counts = x[0], scratch(Accumulate[f32[N]])
        filled = scratch(f32[N], fill=first)
        for n in grid(tiles(N, size=2)):
            x[n] -= first
            counts[n] += 1
        for n in grid(tiles(N)):
            counted[n] = counts[n] + filled[n]

    x, counted = run(from_first)(np.arange(5, 12, dtype="f"))
    assert (x.tolist(), counted.tolist()) == (list(range(7)), [6] * 7)


def test_reading_unwritten_scratch_is_an_error_in_the_interpreter():
    @kernel
    def forgetful(out: Out[f32[N]]):
        kept = scratch(f32[N])
        for n in grid(tiles(N - 1)):
            kept[n] = 1
        for n in grid(tiles(N)):
            out[n] = kept[n]

    with pytest.raises(tw.KernelError, match="a cell of `kept` that nothing has written"):
        tw.interpret(forgetful)(np.zeros(4, "f"))


@pytest.mark.parametrize("length", [2**13, 2**17])
def test_scratch_that_cannot_be_had_is_a_memory_error_with_nothing_written(run, length):
    @kernel
    def greedy(x: InOut[f32[N]], total: Exclusive[f32[()]]):
        for n in grid(tiles(N)):
            x[n] += 1
            total[()] += x[n].sum()
        room = scratch(f32[N, N, N, N])
        room[0, 0, 0, 0] = 1
        x[0] = room[0, 0, 0, 0]

    x, total = np.zeros(length, "f"), np.full((), 5, "f")
    with pytest.raises(MemoryError, match=r"greedy: .*scratch"):
        run(greedy)(x, total)
    assert not x.any() and total == 5


def test_calls_with_scratch_from_several_threads():
    def call(seed):
        x = np.random.default_rng(seed).random((40 + seed, 300), "f")
        np.testing.assert_allclose(norm(x), x / np.linalg.norm(x), 1e-5)
        np.testing.assert_allclose(steps(x.copy(), 3), diffused(x, 3), 1e-5)

    norm, steps = tw.compile(unit_norm, "cpu:generic"), tw.compile(diffuse, "cpu:generic")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(64)))


def refusal(function):
    with pytest.raises(tw.KernelError) as caught:
        trace(kernel(function))
    assert caught.value.location is not None
    return str(caught.value)


def test_misuse_is_a_located_error():
    def loaded_bound(steps: i32[()], out: Out[f32[N]]):
        for _ in range(steps[()]):
            for n in grid(tiles(N)):
                out[n] = 1

    def in_a_grid(x: f32[N], out: Out[f32[N]]):
        for _ in grid(range(1)):
            scaled(x, out)

    def read_while_added(x: f32[N], out: Out[f32[N]]):
        total = scratch(Accumulate[f32[()]])
        for n in grid(tiles(N)):
            total[()] += x[n].sum()
            out[n] = total[()]

    def shared_across(out: Out[f32[N]]):
        kept = shared(f32[1])
        for _ in grid(range(N)):
            kept[0] = 1
        for n in grid(tiles(N)):
            out[n] = kept[0]

    def in_place(x: InOut[f32[N]]):
        scaled(x, x)

    def wrong_dtype(x: i32[N], out: Out[i32[N]]):
        scaled(x, out)

    def loaded_scalar(x: f32[N], out: Out[f32[N]]):
        scaled(x, out, x[0])

    assert "only extents and scalar arguments" in refusal(loaded_bound)
    assert "cannot be inside a grid" in refusal(in_a_grid)
    assert "read it in a later grid" in refusal(read_while_added)
    assert "ended with the instances that wrote it" in refusal(shared_across)
    assert "given twice" in refusal(in_place)
    assert "has dtype i32, and must have f32 or bf16" in refusal(wrong_dtype)
    assert "take it as an operand" in refusal(loaded_scalar)


NUMBERS = {
    "float": [0.0, 1.5, -2.5, 7.0, 3e9, math.inf, math.nan],
    "signed": [0, 1, -1, 5, -7, 33, 2**31 - 1, -(2**31)],
    "unsigned": [0, 1, 5, 33, 2**32 - 1],
    "boolean": [False, True],
}
# Their powers are exact. With AVX-512, NumPy rounds others differently from C's library.
BASES = [0.0, 1.0, 0.25, 4.0, -4.0, math.inf, math.nan]


def host_rows():
    for op, dtype in itertools.product(
        sorted(analysis.HOST_OPS - {"where"}), (f32, tw.f64, i32, tw.i64, tw.u32, tw.u64, tw.boolean)
    ):
        results = (f32, i32, tw.u8, tw.i64, tw.boolean) if op == "cast" else (ir.OPS[op].result or dtype,)
        if ir.OPS[op].accepts(dtype):
            choices = [NUMBERS[dtype.kind]] * ir.OPS[op].arity
            if op == "pow" and dtype.kind == "float":
                choices[0] = BASES
            for result, args in itertools.product(results, itertools.product(*choices)):
                yield (
                    op,
                    dtype,
                    result,
                    args,
                    ir.apply(op, result, [np.asarray(arg, dtype.numpy) for arg in args]).item(),
                )


def test_python_works_out_the_hosts_values_as_the_interpreter_does():
    for op, dtype, result, args, expected in host_rows():
        np.testing.assert_equal(evaluate(op, result.name, dtype.name, args), expected, f"{op}{args} of {dtype}")


def test_c_works_out_the_hosts_values_as_the_interpreter_does(monkeypatch):
    @kernel
    def nothing(out: Out[f32[()]]):
        out[()] = 1

    def with_checks(*args, **keywords):
        traced = trace(*args, **keywords)
        new, here = ir.Builder(traced.location), traced.location
        for op, dtype, result, numbers, expected in host_rows():
            given = tuple(new.const(number, dtype) for number in numbers)
            got = new.emit(ir.Map(op, given, dtype=result, location=here))
            is_right = (
                new.map("isnan", got)
                if expected != expected
                else new.map("eq", got, expected)
                if result.bits >= 32 or result is tw.boolean
                else new.map("eq", got.to(i32), expected)
            )
            new.emit(ir.Require(is_right, "ValueError", (f"{op}{numbers} of {dtype} to {result}",), location=here))
        return ir.Sequence(**vars(traced) | {"body": (*new.nodes, *traced.body)})

    monkeypatch.setattr("tilewheel.jit.trace", with_checks)
    assert tw.compile(nothing, "cpu:generic")() == 1


def test_a_dim_with_one_of_needs_a_constant_in_the_caller():
    D = Dim("D", one_of=(4, 8))

    @kernel
    def fixed(x: f32[D], out: Out[f32[D]]):
        out[:] = x[:]

    def open_extent(x: f32[N], out: Out[f32[N]]):
        fixed(x, out)

    assert "must be 4 or 8, and known at build time" in refusal(open_extent)
