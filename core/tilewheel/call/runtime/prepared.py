"""A call that is checked from shapes and dtypes alone, for a framework to make later from its own compiled code."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .checker import MAX_RANK, Call, check
from .dtypes import BY_LIBRARY_NAME, DTYPES, numpy_dtype
from .signature import Signature, merged_shape
from .views import Device, Unusable, View

_APART = 2**80


class Prepared(NamedTuple):
    entry: int
    """The address of `tw_run_prepared`, which native/prepared.c describes."""
    description: bytes
    operands: Mapping[str, tuple[tuple[int, ...], Any]]
    """The shape and NumPy dtype of each, in the order of the buffers."""
    scratch_bytes: int


def check_shapes(signature: Signature, bound: Mapping[str, Any], device: Device) -> Call:
    """Each operand is anything with a shape and a dtype, and stands for a dense array of its own."""
    addresses = itertools.count(_APART, _APART)

    def view_of(array: Any) -> View:
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise Unusable(TypeError, f"must be an array, not {type(array).__name__}")
        name, shape = str(array.dtype).rpartition(".")[2], tuple(array.shape)
        dtype = BY_LIBRARY_NAME.get(name, name)
        size = DTYPES[dtype].size if dtype in DTYPES else 1
        strides = tuple(itertools.accumulate((size, *shape[:0:-1]), int.__mul__))[: len(shape)][::-1]
        return View(dtype, shape, strides, next(addresses), size, device, True, array)

    return check(signature, bound, view_of)


def prepared(signature: Signature, call: Call, plan: tuple[Any, ...], native: Callable[[], Any]) -> Prepared:
    import numpy

    address, _, places, slots = plan
    is_covered = {each.name: slot[1] for each, slot in zip(signature.parameters, slots, strict=False)}
    operands = [each for each in signature.operands if each.name in call.shapes]
    words = [address, len(operands), len(places), len(call.scalars)]
    for each in operands:
        shape, is_cleared = merged_shape(each, call.extents), not (each.name in call.arrays or is_covered[each.name])
        words += [len(shape), DTYPES[call.dtypes[each.name]].size, is_cleared, *shape, *[0] * (MAX_RANK - len(shape))]
    words += [call.extents[signature.dims[place]] for place in places]
    scalars = (numpy.asarray(number, numpy_dtype(call.dtypes[name])).tobytes() for name, number in call.scalars.items())
    description = struct.pack(f"{len(words)}q", *words) + b"".join(each.ljust(8, b"\0") for each in scalars)
    entry, scratch_bytes = native().prepare(description, signature.name, call.device[0])
    types = {each.name: (call.shapes[each.name], numpy_dtype(call.dtypes[each.name])) for each in operands}
    return Prepared(entry, description, types, scratch_bytes)
