"""Prints `Take` and `Sort`, each a step of its own from stored tiles to a stored tile."""

from __future__ import annotations

from tilewheel import ir

from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.emit.spellings import value_type


def print_take(code: Code, node: ir.Take) -> None:
    """A position out of range reads nothing."""
    source, axes, c_type = code.plan.buffers[node.source], code.plan.layout.sorted(node.axes), value_type(node.dtype)
    place = Position(code).of(node.position)
    is_there, offset = f"is_below({place}, {code.count(node.over)})", f"{place} * {code.pitch(source, node.over)}"
    element = f"{is_there} ? *({code.address(node.source, [node.over])} + {offset}) : 0"
    if not axes:
        code.define(node, element)
    elif axes[-1] is source.axes[-1] and axes[-1] not in (node.over, *node.position.axes):
        row, size = code.address(node.source, [node.over, axes[-1]]), f"sizeof({c_type}) * {code.count(axes[-1])}"
        with code.loops(axes[:-1]):
            code.line(f"if ({is_there}) __builtin_memcpy({code.address(node, axes[-1:])}, {row} + {offset}, {size});")
    else:
        with code.loops(axes):
            code.line(f"*({code.address(node)}) = {element};")


def print_sort(code: Code, node: ir.Sort) -> None:
    buffers, dtype = code.plan.buffers, node.keys.dtype
    room = code.reserve(code.names.fresh("entries"), f"entry_{dtype}", ["2", code.size(node.over)], is_rare=True)
    keys, places = (
        f"{code.address(value, [axis])}, {code.pitch(buffers[value], axis)}, {code.count(axis)}"
        for value, axis in ((node.keys, node.over), (node, node.ranks))
    )
    with code.loops([axis for axis in buffers[node].axes if axis is not node.ranks]):
        code.line(f"find_order_{dtype}({keys}, {places}, {room});")
