"""A function of several tables at one loaded index becomes one table, where lookups are many."""

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import Accumulate, Out, dims, exp, f32, f64, grid, i32, i64, ir, kernel, padded, tiles
from tilewheel.frontend import trace
from tilewheel.passes import join_lookups as joining

E, M, N = dims("E M N")


@kernel
def spread(source: i32[E], target: i32[E], rank: f64[N], degree: f64[N], damping: f64, out: Accumulate[f64[N]]):
    for e in grid(range(E)):
        out[target[e]] += damping * rank[source[e]] / degree[source[e]]


@kernel
def scaled_rows(starts: i32[M], columns: i64[E], x: f32[N], scale: f32[N], out: Out[f32[M - 1]]):
    for row in grid(range(M - 1)):
        total = 0.0
        for e in tiles(starts[row], starts[row + 1]):
            total += (x[columns[e]] * exp(scale[columns[e]])).sum(e)
        out[row] = total


@kernel
def read_again(at: i32[E], a: f32[N], b: f32[N], weight: f32[E], out: Out[f32[E]]):
    for e in grid(tiles(E)):
        out[e] = a[at[e]] * b[at[e]] * weight[e] + a[at[e]]


@kernel
def with_a_fill(at: i32[E], a: f32[N], b: f32[N], out: Out[f32[E]]):
    for e in grid(tiles(E)):
        out[e] = padded(a, 1.0)[at[e]] + b[at[e]]


@kernel
def two_indices(at: i32[E], other: i32[E], a: f32[N], b: f32[N], out: Out[f32[E]]):
    for e in grid(tiles(E)):
        out[e] = a[at[e]] * b[other[e]]


@pytest.mark.parametrize("each", [spread, scaled_rows])
def test_the_joined_program_reads_one_table(each):
    filling, joined, _ = joining.join_lookups(traced := trace(each, {})).programs
    tables = {load.memory.name for load in ir.nodes_of(filling, ir.Load)}
    assert len(tables) == 2
    assert tables.isdisjoint(load.memory.name for load in ir.nodes_of(joined, ir.Load))
    assert len(ir.nodes_of(joined, ir.Load)) == len(ir.nodes_of(traced.programs[0], ir.Load)) - 1


@pytest.mark.parametrize("each", [read_again, with_a_fill, two_indices])
def test_lookups_that_one_table_cannot_replace_stay(each):
    traced = trace(each, {})
    assert joining.join_lookups(traced).programs == traced.programs


@pytest.mark.parametrize(("edges", "nodes"), [(0, 0), (0, 5), (1000, 7), (2**21 + 3, 1001), (2**21, 2**20)])
def test_values(edges, nodes):
    rng = np.random.default_rng(0)
    source, target = rng.integers(max(nodes, 1), size=(2, edges), dtype=np.int32)
    rank, degree = rng.uniform(1, 2, (2, nodes))
    expected = np.bincount(target, (0.85 * rank / degree)[source], nodes)
    np.testing.assert_allclose(tw.compile(spread, "cpu")(source, target, rank, degree, 0.85), expected, rtol=1e-12)

    starts = np.linspace(0, edges, 50001).astype(np.int32)
    x, scale = rank.astype(np.float32), degree.astype(np.float32)
    sums = np.append(0, (x * np.exp(scale, dtype=np.float64))[source].cumsum())
    got = tw.compile(scaled_rows, "cpu")(starts, source.astype(np.int64), x, scale)
    np.testing.assert_allclose(got, np.diff(sums[starts]), rtol=1e-5)


def test_an_index_out_of_range_still_names_the_authors_table():
    source, ones = np.zeros(2**21, np.int32), np.ones(9)
    source[-1] = 9
    with pytest.raises(IndexError, match="out of range for `rank`"):
        tw.compile(spread, "cpu")(source, np.zeros_like(source), ones, ones, 1.0)
