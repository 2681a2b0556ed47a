"""What can be proved about the cells that two accesses touch, in one run of a loop nest over their axes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewheel import ir
from tilewheel.analysis.affine import Polynomial, affine
from tilewheel.ir import Axis, Value

Access = ir.Load | ir.Store | ir.Atomic


def shift(first: Value, second: Value) -> Polynomial | None:
    """How far one index lies past another, if that is the same at every position."""
    if first is second:
        return Polynomial()
    old, new = affine(first), affine(second)
    if old and new and old.is_linear and new.is_linear and old.coefficients == new.coefficients:
        return new.offset - old.offset
    return None


def are_same_cells(first: Access, second: Access) -> bool:
    """Whether they touch the same cell at each position, and that cell at no other."""
    forms = [form for form in map(affine, first.indices) if form and form.is_linear and len(form.coefficients) == 1]
    told_apart = {axis for form in forms for axis, coefficient in form.coefficients.items() if coefficient.constant}
    is_aligned = all(distance == Polynomial() for distance in map(shift, first.indices, second.indices))
    return is_aligned and told_apart.issuperset(ir.union_axes(first.indices))


def set_the_same_flag(first: Access, second: Access) -> bool:
    """Whether both assign one constant, so that neither their order nor their number matters."""
    values = [node.value for node in (first, second) if isinstance(node, ir.Store) and not node.memory.mode.adds]
    numbers = [repr(value.value) for value in values if isinstance(value, ir.Const)]
    return len(numbers) == 2 and numbers[0] == numbers[1]


def may_interleave(earlier: Access, later: Access, levels: Mapping[Axis, ir.Tiles]) -> bool:
    """Whether they may take turns cell by cell, where the program finishes one before it starts the other."""
    if earlier.memory is not later.memory or (isinstance(earlier, ir.Load) and isinstance(later, ir.Load)):
        return True
    if set_the_same_flag(earlier, later) or (isinstance(earlier, ir.Load) and are_same_cells(earlier, later)):
        return True
    return any(_never_meet(*pair, levels) for pair in zip(earlier.indices, later.indices, strict=True))


def _never_meet(first: Value, second: Value, levels: Mapping[Axis, ir.Tiles]) -> bool:
    """As with `0` and `1`, `2 * k` and `2 * k + 1`, or `k` and `k + half` where `k` stays below `half`."""
    distance, form = shift(first, second), affine(first)
    if distance is None or form is None or distance.constant == 0:
        return False
    period = math.gcd(*(number for coefficient in form.coefficients.values() for number, _ in coefficient.terms))
    if distance.constant is not None and (period == 0 or distance.constant % period):
        return True
    if (axis := form.unit_axis) is None:
        return False
    level = levels.get(axis)
    bound = level.stop if level and ir.constant(level.start) == 0 else axis.extent
    return bound is not None and Polynomial.of(bound) in (distance, -distance)
