"""Rows that `+=` sends to loaded places, summed by key before they are added."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, dims, f32, grid, i32, i64, ir, kernel, padded, tiles
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel.interpreter.host import launches
from tilewheel.passes.group_scatters import group_scatters
from tilewheel.passes.sink import sink_adds
from tilewheel.passes.split import Capacity

M, N, R = dims("M N R")


@kernel
def by_tiles(x: f32[M, N], key: i64[M], out: Accumulate[f32[R, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[key[m], n] += x[m, n] * m


@kernel
def by_rows(x: f32[M, N], key: i64[M], out: Accumulate[f32[R, N]]):
    for m in grid(range(2, M)):
        out[key[m - 1], :] += x[key[m] % M, :] * x[m, 0]


@kernel
def dropping(x: f32[M, N], key: i64[M], out: Accumulate[f32[R, N]]):
    for n, m in grid(tiles(N), tiles(M, size=8)):
        padded(out)[key[m] * 2**32 * (m % 5 == 0) + key[m] - 1, N - 1 - n] += x[0, n]


def grouped(sequence):
    return ir.verify_sequence(group_scatters(sequence, Capacity(528, is_eager=True)))


@pytest.mark.parametrize(("rows", "keys"), [(0, 3), (1, 1), (70, 40), (700, 3), (400, 300)])
@pytest.mark.parametrize("kernel", [by_tiles, by_rows, dropping])
def test_chunks_give_the_same_sums(kernel, rows, keys, monkeypatch):
    random = np.random.default_rng(rows)
    x, key = random.uniform(1, 2, (rows, 5)).astype("f"), (keys ** random.random(rows)).astype("i8") % keys
    expected, got = np.ones((2, keys, 5), "f")
    tw.interpret(kernel)(x, key, expected)
    sequence = grouped(trace(kernel))
    assert len(sequence.programs) == 5
    monkeypatch.setattr("tilewheel.jit.trace", lambda *_, **__: sequence)
    tw.interpret(kernel, strict=False)(x, key, got)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@kernel
def centred(x: f32[M, N], key: i32[M], out: Accumulate[f32[R, N]]):
    for m, n in grid(tiles(M, size=4), tiles(N)):
        out[key[m], n] += x[m, n] - x[m, n].sum(m)


@kernel
def by_starts(x: f32[M, N], key: i32[M], out: Accumulate[f32[R, N]]):
    for m, n in grid(tiles(M, size=4), tiles(N)):
        out[key[m], n] += x[m.start, n]


@kernel
def also_copying(x: f32[M, N], key: i32[M], out: Accumulate[f32[R, N]], copy: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        padded(out)[key[m], n] += x[m, n]
        copy[m, n] = x[m, n]


@kernel
def by_cells(x: f32[M, N], key: i32[M, N], out: Accumulate[f32[R, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[key[m, n], n] += x[m, n]


@pytest.mark.parametrize("kernel", [centred, by_starts, also_copying, by_cells])
def test_rows_that_cannot_change_places_stay(kernel):
    assert len(grouped(trace(kernel)).programs) == 1


@pytest.mark.parametrize("kernel", [by_tiles, by_rows])
@pytest.mark.parametrize(
    ("rows", "width", "keys", "count"),
    [(1 << 18, 256, 1 << 14, 4), (1 << 12, 256, 100, 1), (1 << 20, 64, 100, 1), (1 << 14, 4096, 50000, 1)],
)
def test_only_large_calls_with_wide_rows_and_repeated_keys_are_sorted(kernel, rows, width, keys, count):
    sequence = prepare(trace(kernel), find_target("cuda:sm_90a")[1])
    assert len(launches(sequence, {"M": rows, "N": width, "R": keys}, {})) == count


@kernel
def rare_edges(x: f32[M, N], key: i32[M], out: Accumulate[f32[R]]):
    for m in grid(range(M)):
        if x[m, 0] > 2:
            out[key[m]] += x[m, 1]


@kernel
def rare_steps(x: f32[M, N], key: i32[M, N], out: Accumulate[f32[R]]):
    for m in grid(range(M)):
        for n in range(N):
            if x[m, n] > 2:
                out[key[m, n]] += x[m, n]


@kernel
def rare_terms(x: f32[M, N], key: i32[M], out: Accumulate[f32[R]]):
    for m in grid(range(M)):
        for n in range(N):
            if x[m, n] > 2:
                out[key[m]] += x[m, n]


@pytest.mark.parametrize(
    ("kernel", "regions"), [(rare_edges, [ir.If]), (rare_steps, [ir.Loop, ir.If]), (rare_terms, [])]
)
def test_a_scatter_leaves_its_branch_only_to_leave_a_loop(kernel, regions):
    (program,) = trace(kernel).programs
    (around,) = (around for node, around in ir.walk_nested(sink_adds(program)) if isinstance(node, ir.Store))
    assert [*map(type, around)] == [ir.Grid, *regions]
