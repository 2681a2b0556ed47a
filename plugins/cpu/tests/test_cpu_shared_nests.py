"""Accesses to one argument that share a loop nest, and pairs that are split and joined in registers."""

import itertools
import runpy
from random import Random

import numpy as np
import pytest
import tilewheel as tw
from tilewheel import InOut, Out, dims, f32, grid, kernel, one_of, padded, tiles

M, N = dims("M N")
T = one_of(tw.f64, f32, tw.bf16, tw.i8)


@kernel
def complex_product(x: T[N, 2], y: T[N, 2], out: Out[T[N, 2]]):
    for n in grid(tiles(N)):
        out[n, 1] = x[n, 0] * y[n, 1] + x[n, 1] * y[n, 0]
        out[n, 0] = x[n, 0] * y[n, 0] - x[n, 1] * y[n, 1]


@kernel
def butterflies(x: InOut[f32[M, N]]):
    for m, k in grid(tiles(M), tiles((N + 1) // 2)):
        cells = padded(x, 7)
        even, odd = cells[m, 2 * k], cells[m, 2 * k + 1]
        cells[m, 2 * k] = even + odd
        cells[m, 2 * k + 1] = even - odd


@kernel
def swapped_halves(x: f32[M, N], out: Out[f32[M, N]]):
    for m, k in grid(tiles(M), tiles(N // 2)):
        out[m, k] = x[m, k + N // 2]
        out[m, k + N // 2] = x[m, k]


@kernel
def momentum_step(slope: f32[N], speed: InOut[f32[N]], weight: InOut[f32[N]]):
    for n in grid(tiles(N)):
        new_speed = 2 * speed[n] + slope[n]
        speed[n] = new_speed
        weight[n] -= new_speed * new_speed


def printed(function, **variant):
    (only,) = tw.printed_kernels(function, "cpu", **variant)
    return only.source.partition("static void run(")[2]


@pytest.mark.parametrize(
    ("function", "variant"),
    [
        (complex_product, {"T": f32}),
        (complex_product, {"T": tw.f64}),
        (butterflies, {}),
        (swapped_halves, {}),
        (momentum_step, {}),
    ],
)
def test_stores_to_different_cells_share_a_nest(function, variant):
    source = printed(function, **variant)
    lean_copies = source.count(".count < 4 * W &&")
    assert source.count("FOR_CHUNKS(") + source.count("FOR_VECTORS(") - lean_copies == 1
    assert ("store_pairs_f" in source) == (function in (complex_product, butterflies))


def layouts(values):
    spaced = np.repeat(values, 2, axis=-1)[..., ::2]
    return [values.copy(), np.asfortranarray(values), values[::-1].copy()[::-1], spaced]


@pytest.mark.parametrize("dtype", [tw.f64, f32, tw.bf16, tw.i8], ids=str)
def test_complex_products(target, dtype, between_guard_pages):
    compiled, random = tw.compile(complex_product, target), np.random.default_rng(0)
    for count in (*range(19), 33, 64, 79, 5000):
        x, y = random.integers(1, 7, (2, count, 2))
        expected = (x @ [1, 1j]) * (y @ [1, 1j])
        for pair in itertools.product(layouts(x.astype(dtype.numpy)), layouts(np.zeros(x.shape, dtype.numpy))):
            first, out = (between_guard_pages(array, at_end=count % 2) for array in pair)
            compiled(first, y.astype(dtype.numpy), out)
            np.testing.assert_array_equal(out.astype("d") @ [1, 1j], expected)


def test_pairs_in_place_stop_at_the_end_of_a_row(target, between_guard_pages):
    compiled, random = tw.compile(butterflies, target), np.random.default_rng(0)
    for width in (0, 1, 2, 15, 16, 17, 18, 32, 131, 256):
        values = random.integers(1, 9, (9, width)).astype("f")
        even, odd = np.pad(values, [(0, 0), (0, width % 2)], constant_values=7).reshape(9, -1, 2).transpose(2, 0, 1)
        for x in layouts(values):
            compiled(x := between_guard_pages(x, at_end=True))
            np.testing.assert_array_equal(x, np.stack([even + odd, even - odd], 2).reshape(9, -1)[:, :width])


HEAD = """
from tilewheel import InOut, dims, f32, grid, kernel, padded, tiles

M, N, K = dims("M N K")

@kernel
def shuffled(x: f32[M, K], y: InOut[f32[M, N]], z: InOut[f32[M, N, 2]]):
    for m in grid(tiles(M)):
        a, b = padded(y, 3), padded(z, 5)
        for k in tiles(K, size=40):
            first = second = x[m, k]
"""
CELLS = [
    ["a[m, k]", "a[m, k + K]", "a[m, k + 1]", "a[m, k + N // 2]", "a[m, K - 1 - k]"],
    ["a[m, 2 * k]", "a[m, 2 * k + 1]", "a[m, 2 * k + 2]", "a[m, 2 * k - 1]", "a[m, k]"],
    ["b[m, k, 0]", "b[m, k, 1]", "b[m, k + 1, 0]", "b[m, k + 1, 1]", "b[m, k, 2]"],
]
STATEMENTS = [
    "{value} = {cell} + first",
    "{cell} = {value} + {number}",
    "{cell} = {other} - {value}",
    "{cell} += {value}",
]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(3)
def test_random_accesses_act_in_program_order(seed, tmp_path, between_guard_pages):
    random, source = Random(seed), HEAD
    for number in range(7):
        cell, other = random.choices(CELLS[seed % 3], (3, 3, 1, 1, 1), k=2)
        parts = {"value": random.choice(["first", "second"]), "cell": cell, "other": other, "number": number}
        source += f"            {random.choice(STATEMENTS).format(**parts)}\n"
    (tmp_path / "shuffled.py").write_text(source)
    function = runpy.run_path(tmp_path / "shuffled.py")["shuffled"]
    for (k, n), order in itertools.product([(1, 2), (37, 74), (37, 50), (90, 200)], "CF"):
        values = np.random.default_rng(seed).integers
        expected = [values(1, 9, shape).astype("f", order) for shape in [(5, k), (5, n), (5, n, 2)]]
        got = [between_guard_pages(array, at_end=True) for array in expected]
        tw.interpret(function)(*expected)
        tw.compile(function, "cpu:generic")(*got)
        np.testing.assert_equal(got, expected, err_msg=source)
