"""The arrays that a random kernel is called with: their values, and how they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewheel import ir
from tilewheel.ir import Array, DType
from tilewheel.testing.random_source import INPUT_BOUND, Operand

_ALIGNMENT = 128
# None is below the smallest normal of any dtype, where results may flush. Some are ties, and some just overflow.
_WILD_FLOATS = (math.nan, math.inf, -math.inf, 0, 0.5, -1.5, 2.5, 1.0625, 127.5, -129, 257, 465, 65520, 3e9, -1e19)


def make_array(random: np.random.Generator, operand: Operand, extents: Mapping[str, int]) -> Array:
    shape = [_evaluate(extent, extents) for extent in operand.shape]
    with np.errstate(all="ignore"):
        values = np.asarray(_values(random, operand, shape, extents)).astype(operand.dtype.numpy)
    return _laid_out(random, values, operand.layout)


def _evaluate(extent: str, extents: Mapping[str, int]) -> int:
    return int(eval(extent, {}, extents))


def _values(random: np.random.Generator, operand: Operand, shape: list[int], extents: Mapping[str, int]) -> Array:
    dtype = operand.dtype
    match operand.values.split(" ", 1):
        case ["below", extent]:
            return random.integers(0, _evaluate(extent, extents), shape)
        case ["distinct"]:
            return random.permutation(math.prod(shape)).reshape(shape)
        case ["exponents"]:
            return random.integers(127, 130, shape)
        case _ if dtype is ir.boolean:
            return random.random(shape) < 0.6
        case ["real"]:
            return np.asarray(random.uniform(1 / 16, 3, shape) * random.choice((1, 1, -1), shape))
        case ["wild"]:
            return _wild(random, dtype, shape)
    return random.integers(-(INPUT_BOUND // 2) if dtype.min < 0 else 0, INPUT_BOUND + 1, shape)


def _wild(random: np.random.Generator, dtype: DType, shape: list[int]) -> Array:
    """Any values, and among them the edges of the dtype."""
    if dtype.is_float:
        usual, edges = random.uniform(1, 40, shape) * random.choice((1, -1), shape), np.array(_WILD_FLOATS)
    else:
        usual = random.integers(int(dtype.min), int(dtype.max), shape, dtype.numpy, endpoint=True)
        edges = np.array([dtype.min, dtype.max, 0, 1, 31, 32, 64, -1 if dtype.min else 2], dtype.numpy)
    return np.where(random.random(shape) < random.choice((0.02, 0.3)), random.choice(edges, shape), usual)


def _aligned(shape: Sequence[int], dtype: np.dtype[np.generic], offset: int = 0) -> Array:
    """An array of ones, so that what lies between its cells shows if it is read."""
    size = math.prod(shape)
    room = np.ones(size + offset + _ALIGNMENT, dtype)
    start = -room.ctypes.data % _ALIGNMENT // dtype.itemsize + offset
    return room[start : start + size].reshape(shape)


def _laid_out(random: np.random.Generator, values: Array, layout: str) -> Array:
    shape, dtype = list(values.shape), values.dtype
    if not values.size or not shape or layout in ("contiguous", "offset"):
        array = _aligned(shape, dtype, offset=layout == "offset")
    elif layout == "permuted":
        order = np.roll(np.arange(len(shape)), 1)
        array = _aligned([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    else:
        axis = len(shape) - 1 if layout == "pitched" else int(random.integers(len(shape)))
        extent, before = shape[axis], (slice(None),) * axis
        if layout == "broadcast":
            return np.broadcast_to(values[(*before, slice(1))], shape)
        pitch = extent + int(random.choice((3, -extent % 16 + 16)))
        shape[axis], part = {
            "pitched": (pitch, slice(extent)),
            "stepped": (2 * extent, slice(None, None, 2)),
            "reversed": (extent, slice(None, None, -1)),
        }[layout]
        array = _aligned(shape, dtype)[(*before, part)]
    array[...] = values
    return array
