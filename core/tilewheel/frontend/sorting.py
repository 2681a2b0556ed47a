"""Sorts and the largest few, as the order of unsigned keys."""

from __future__ import annotations

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.frontend.builder import Builder
from tilewheel.ir import Axis, Term, Value, call, u32, u64
from tilewheel.passes.across.positions import Line

_UNUSED_BITS = {ir.bf16: 16, ir.f16: 13, ir.f8e4m3: 20, ir.f8e5m2: 21}
"""Of the fraction of the f32 that holds one."""


def _keys(new: Builder, value: Value, descending: bool) -> Value:
    """NaN is the largest, and the two zeros are equal. Those of a narrow dtype have few bits."""
    dtype, wide = value.dtype, new.given(new.cast(value, ir.widen(value.dtype)))
    if dtype.bits < 32 and not dtype.is_float:
        return new.cast(int(dtype.max) - wide if descending else wide - int(dtype.min), u32)
    unsigned, top = u32 if wide.dtype.bits == 32 else u64, 1 << wide.dtype.bits - 1
    key: Term = wide if wide.dtype is unsigned else wide.bitcast(unsigned) ^ top
    if wide.dtype.is_float:
        bits = wide.bitcast(unsigned)
        key = call("where", call("isnan", wide), unsigned.max, call("where", wide < 0, ~bits, bits | top))
    key = new.map("not", key) if descending else new.value(key)
    return new.value(key >> _UNUSED_BITS[dtype]) if dtype in _UNUSED_BITS else key


def _refuse_open_tile(new: Builder, axis: Axis) -> None:
    if new.is_open(axis):
        hint = "index with `:` to take the whole extent, or fix the tile with tiles(..., size=...)"
        raise KernelError(f"this sorts one tile of `{axis}`, whose size the backend picks", hint=hint)


def order(new: Builder, value: Value, axis: Axis, descending: bool) -> Value:
    """For each place in the sorted order, the position of its element."""
    _refuse_open_tile(new, axis)
    return new.sort(_keys(new, value, descending), axis, axis)


def largest(new: Builder, value: Value, axis: Axis, ranks: Axis) -> Value:
    """The positions of the largest elements, along `ranks`."""
    _refuse_open_tile(new, axis)
    fits = Line(new, ranks).length <= Line(new, axis).length
    new.check(fits, f"`topk` wants more elements than `{axis}` has", "ValueError")
    return new.sort(_keys(new, value, True), axis, ranks)
