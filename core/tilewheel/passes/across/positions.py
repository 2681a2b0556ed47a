"""A value at other positions along one of its axes. It is worked out again there if that is cheap, and else taken."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Builder, Node, Term, Value

_MOST_REPEATED, _MOST_REPEATED_OF_A_ROW = 12, 64
"""Operations. A long row would otherwise go through scratch."""
_SHORT = 1024


@dataclass(frozen=True)
class Line:
    """An axis whose positions count from 0."""

    new: Builder
    axis: Axis

    @property
    def start(self) -> Value:
        return self.new.const(0) if self.axis.extent else self.new.index(self.axis, "start")

    @property
    def length(self) -> Value:
        return self.axis.extent or self.new.value(self.new.index(self.axis, "stop") - self.start)

    @property
    def positions(self) -> Value:
        return self.new.value(self.new.index(self.axis) - self.start)

    @property
    def backwards(self) -> Value:
        return self.new.value(self.length - 1 - self.positions)


def at(new: Builder, value: Value, axis: Axis, position: Term, is_inside: bool = False) -> Value:
    """For a position that is in range. With `is_inside`, `value` is checked elsewhere, so its copy needs no checks."""
    line, where = Line(new, axis), new.value(position)
    if axis not in value.axes:
        return new.broadcast(value, where.axes)
    if where is line.positions:
        return value
    if not is_repeatable(value, axis, _runs_backwards(where, axis)):
        return new.take(value, axis, where)
    return _repeated(new, [value], axis, new.value(line.start + where), is_inside)[0]


def mirrored(new: Builder, value: Value, axis: Axis) -> Value:
    return at(new, value, axis, Line(new, axis).backwards)


def is_repeatable(value: Value, axis: Axis, is_backwards: bool = False) -> bool:
    """Whether `at` needs no `Take` for it."""
    is_row = axis.extent is not None and (axis.size or _SHORT + 1) > _SHORT
    return _operations([value], axis, _MOST_REPEATED_OF_A_ROW if is_row else _MOST_REPEATED, is_backwards) is not None


def store_backwards(program: ir.Program) -> ir.Program:
    """A store of a mirrored value, such as a reversed scan, mirrors its indices instead."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not isinstance(node, ir.Store):
            return None
        for axis in node.value.axes:
            found = _operations(ir.inputs(node), axis, _MOST_REPEATED_OF_A_ROW, is_backwards=True)
            if found and any(isinstance(each, ir.Take) for each in found):
                line = Line(new := Builder(node.location), axis)
                *indices, value = _repeated(new, ir.inputs(node), axis, new.value(line.start + line.backwards), False)
                return [*new.nodes, replace(node, indices=tuple(indices), value=value)]
        return None

    return ir.rewrite(program, rule)


def _runs_backwards(position: Value, axis: Axis) -> bool:
    """Since all are in range, positions that fall by 1 are the last to the first."""
    form = analysis.affine(position) if position.axes == (axis,) else None
    return bool(form and form.is_linear and axis in form.coefficients and form.coefficients[axis].constant == -1)


def _operations(values: Sequence[Value], axis: Axis, most: int, is_backwards: bool) -> set[Value] | None:
    """Those along the axis that make the values. None if they are too many, or cannot be done at other positions."""
    seen, pending = set[Value](), list(values)
    while pending:
        node = pending.pop()
        if axis not in node.axes or isinstance(node, ir.Index | ir.Const) or node in seen:
            continue
        seen.add(node)
        if is_backwards and isinstance(node, ir.Take) and node.over is axis and _runs_backwards(node.position, axis):
            continue
        if not analysis.is_pure(node) or len(seen) > most:
            return None
        pending += ir.inputs(node)
    return seen


def _repeated(new: Builder, values: Sequence[Value], axis: Axis, index: Value, is_inside: bool) -> list[Value]:
    @functools.cache
    def again(node: Value) -> Value:
        others = tuple(each for each in node.axes if each is not axis)
        match node:
            case _ if axis not in node.axes:
                return node
            case ir.Const():
                return new.const_like(node, others)
            case ir.Take(source):
                return source
            case ir.Map("broadcast", (source,)):
                return new.broadcast(again(source), others)
            case ir.Map("cast", (source,)) if source.dtype is node.dtype:
                return new.emit(replace(node, args=(again(source),), axes=again(source).axes))
            case ir.Map(op, args):
                return new.map(op, *map(again, args), dtype=node.dtype, name=node.name)
            case ir.Load(memory, indices, fill):
                moved, fill = tuple(map(again, indices)), fill or (new.const(0, node.dtype) if is_inside else None)
                copy = replace(node, indices=moved, fill=fill, axes=ir.union_axes(moved))
                return new.pure((memory, moved, fill), copy)
        return index

    return [new.broadcast(again(value), index.axes) if axis in value.axes else value for value in values]
