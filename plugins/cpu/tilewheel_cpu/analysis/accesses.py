"""How accesses walk through memory, and what a node needs once its indices are printed from scalars."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from fractions import Fraction

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Node, Value

Access = ir.Load | ir.Store | ir.Atomic
_LONGEST_STEP = 8


@dataclass(frozen=True)
class Line:
    """An access walks a straight line of memory along some axis: only the index at `place` moves, by `step`."""

    place: int
    step: analysis.Polynomial
    repeats: int
    """How often each element comes, as in `x[k // 2]`."""


def direct_form(index: ir.Value) -> analysis.Affine | None:
    """The form of an index that is printed from its scalars, so that its tile is never computed."""
    form = analysis.affine(index)
    return form if form and form.modulus is None and form.divisor < 1 << 31 else None


def line_along(access: Access, axis: Axis) -> Line | None:
    places = [place for place, index in enumerate(access.indices) if axis in index.axes]
    form = direct_form(access.indices[places[0]]) if len(places) == 1 else None
    if not form or axis not in form.coefficients:
        return None
    step = form.coefficients[axis]
    is_straight = form.divisor == 1 or (isinstance(access, ir.Load) and step.constant == 1)
    return Line(places[0], step, form.divisor) if is_straight else None


def record_length(access: Access) -> int:
    """The last extent, if that is short and fixed and the access takes one field of it, as `x[n, 0]` does; else 0."""
    length = ir.constant(access.memory.extents[-1]) or 0
    return length if length <= _LONGEST_STEP and not access.indices[-1].axes else 0


def density(access: Access, axis: Axis) -> Fraction:
    """The elements of a dense argument that a row passes for each of its own; 0 if they are far apart."""
    line = line_along(access, axis)
    if not line:
        return Fraction(0)
    pitch = {1: 1, 2: record_length(access)}.get(len(access.indices) - line.place, 0)
    step = (line.step.constant or 0) * pitch
    return Fraction(step if abs(step) <= _LONGEST_STEP else 0, line.repeats)


def place_of(access: Access, axis: Axis) -> int:
    """Of the first index that moves along `axis`."""
    return next(place for place, index in enumerate(access.indices) if axis in index.axes)


def index_inputs(index: Value) -> tuple[Value, ...]:
    form = direct_form(index)
    if form is None:
        return (index,)
    return tuple(value for part in (form.offset, *form.coefficients.values()) for value in part.values)


def computed_inputs(node: Node) -> tuple[Value, ...]:
    if not isinstance(node, ir.Load | ir.Store | ir.Atomic):
        return ir.inputs(node)
    others = ir.inputs(node)[len(node.indices) :]
    return (*(value for index in node.indices for value in index_inputs(index)), *others)


def walks_a_line(access: ir.Load | ir.Store, axis: Axis) -> bool:
    """Otherwise it is gathered or scattered. So is an add whose step might be 0, where lanes would meet in one cell."""
    line = line_along(access, axis)
    return line is not None and not (
        isinstance(access, ir.Store) and access.memory.mode.adds and not line.step.constant
    )


def fits_vectors(access: ir.Load | ir.Store, axis: Axis) -> bool:
    """Scattered adds are quicker as scalars."""
    forms = [form for form in map(direct_form, access.indices) if form and axis in form.coefficients]
    return walks_a_line(access, axis) or (all(form.is_linear for form in forms) and not access.memory.mode.adds)


@functools.lru_cache(maxsize=4096)
def is_piecewise_straight(index: Value, axis: Axis) -> bool:
    """Whether it may well rise by 1 along the axis for long stretches, as a clamped, wrapped or reflected one does."""
    if (form := direct_form(index)) is not None:
        return axis in form.coefficients and form.coefficients[axis].constant in (1, -1)
    ops = ("add", "sub", "neg", "abs", "minimum", "maximum", "mod", "where", "broadcast")
    if not (isinstance(index, ir.Map) and index.op in ops):
        return False
    moving = [arg for arg in index.args[index.op == "where" :] if axis in arg.axes]
    return bool(moving) and all(is_piecewise_straight(arg, axis) for arg in moving)
