"""A `Take` as a selection, or through memory."""

from __future__ import annotations

from tilewheel import ir
from tilewheel.ir import Axis, Builder, Take, Value, call
from tilewheel.passes.across.positions import Line
from tilewheel.passes.across.rooms import Rooms

_FEW_LANES = 16


def is_selected(node: Take) -> bool:
    """Whether to compare every position with the wanted one: if one is wanted from each line, or a line has few."""
    is_single = {*node.position.axes} <= {*node.source.axes} - {node.over}
    return is_single or bool(node.over.extent and node.over.size and node.over.size <= _FEW_LANES)


def expand_take(new: Builder, rooms: Rooms, node: Take, moves_bits: bool) -> Value:
    """With `moves_bits`, floats are selected as integers, which keeps the sign of a zero but has no gradient."""
    value, axis = node.source, node.over
    if not is_selected(node):
        kept = rooms.room(new, value.dtype, value.axes, axis, "take")
        kept.store(Line(new, axis).positions, value)
        return kept.load(node.position)
    if axis in node.position.axes:
        other = rooms.twin(axis)
        value, axis = _selected(new, value, axis, new.index(other), moves_bits), other
    return _selected(new, value, axis, node.position, moves_bits)


def _selected(new: Builder, value: Value, axis: Axis, position: Value, moves_bits: bool) -> Value:
    is_there, wide = call("eq", Line(new, axis).positions, position), new.cast(value, ir.widen(value.dtype))
    if wide.dtype.is_float and moves_bits:
        bits = new.value(wide.bitcast(ir.dtype_named(f"u{wide.dtype.bits}")))
        return new.cast(_selected(new, bits, axis, position, moves_bits).bitcast(wide.dtype), value.dtype)
    op, nothing = ("sum", 0) if wide.dtype.is_float else ("max", wide.dtype.min)
    return new.cast(new.reduce(op, call("where", is_there, wide, nothing), axis), value.dtype)
