"""The elementwise functions that have expansions, against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.special
import tilewheel as tw
from tilewheel import Dim, Out, f32, f64, grid, kernel, one_of, tiles
from tilewheel.testing import find_place

N, T = Dim("N"), one_of(f32, f64)
UNARY = {
    **{name: getattr(np, name) for name in ("expm1", "log1p", "log10", "tan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("trunc", "sign", "isinf", "isfinite")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "round": np.rint,
    "sigmoid": scipy.special.expit,
    "erfc": scipy.special.erfc,
    "erfinv": scipy.special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
}
BINARY = {"atan2": np.arctan2, "hypot": np.hypot, "copysign": np.copysign}
NAMES = [*UNARY, *BINARY]
FUNCTIONS = [(getattr(tw, name, round), name in BINARY) for name in NAMES]
F = len(NAMES)
EXACT = ("trunc", "round", "sign", "copysign", "isinf", "isfinite")
ULPS = 8


@kernel
def every_function(x: T[N], y: T[N], out: Out[T[F, N]]):
    for n in grid(tiles(N)):
        for row, (function, is_binary) in enumerate(FUNCTIONS):
            out[row, n] = function(x[n], y[n]) if is_binary else function(x[n])


def arguments(dtype, count):
    rng, top = np.random.default_rng(0), np.log(np.finfo(dtype).max) - 2
    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 8.5, 89, 710, 0.49999997, 2**23 + 1, np.inf, np.nan]
    near_one = 1 - np.exp(-rng.uniform(0, 37, count))
    sizes = [edges, near_one, 2 - near_one, *(rng.uniform(0, most, count) for most in (1, 4, 10, 100))]
    sizes = np.concatenate([*sizes, np.exp(rng.uniform(-top, top, count))]).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    corners = np.meshgrid(*[np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype)] * 2)
    return np.append(x, corners[0]), np.append(rng.permutation(x), corners[1])


def check(run, dtype, count):
    x, y = arguments(dtype, count)
    limits, wrong = np.finfo(dtype), {}
    for name, found in zip(NAMES, run(x, y), strict=True):
        with np.errstate(all="ignore"):
            wide = x.astype("d"), y.astype("d")
            expected = (BINARY[name](*wide) if name in BINARY else UNARY[name](wide[0])).astype(dtype)
            room = ULPS * limits.eps * abs(expected) + 8 * limits.smallest_normal
            if name == "lgamma":
                room += ULPS * limits.eps * (np.where(x < 0, 1 + abs(UNARY[name](-wide[0])), 0) + (dtype == "d"))
            if name == "erfc" and dtype == "d":
                # SciPy rounds x * x.
                room += limits.eps * expected * np.minimum(x * x, 800)
            if name == "tan":
                room = np.where(abs(x) < 2**24, room + 2 * limits.eps * (1 + expected**2), np.inf)
            is_near = abs(found - expected) <= (0 if name in EXACT else room)
        is_right = is_near | (found == expected) | (np.isnan(found) & np.isnan(expected))
        if not is_right.all():
            wrong[name] = [each[~is_right][:3] for each in (x, y, found, expected)]
    assert not wrong


@pytest.mark.parametrize("dtype", "fd")
def test_the_interpreter(dtype):
    check(tw.interpret(every_function, tile=4096), dtype, 300)


@pytest.mark.parametrize("dtype", "fd")
def test_the_cpu(dtype):
    check(tw.compile(every_function, "cpu:native"), dtype, 20000)


def test_metal():
    check(find_place("msl").on_numpy(every_function), "f", 200)
