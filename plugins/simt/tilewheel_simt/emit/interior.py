"""Finds the steps of a loop that need no mask: their tile is full, and every `where` on indices goes one way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewheel import analysis, ir

from tilewheel_simt.emit.values import Values

_LONGEST_COPIED = 48


@dataclass(frozen=True)
class Interior:
    conditions: list[str]
    """Scalar tests, made once a step."""
    full: set[ir.Axis]
    known_conditions: Mapping[ir.Value, bool]
    in_range: set[tuple[ir.Value, ir.Value]]


def interior(emitter: Values, loop: ir.Loop) -> Interior | None:
    """None unless a second copy of the body pays: an innermost loop's masks fall on a dot or a long row."""
    level, nodes, case = loop.over, list(ir.walk(loop.body)), emitter.schedule.case
    if not isinstance(level, ir.Tiles) or any(isinstance(node, ir.Loop) for node in nodes):
        return None
    dots = [node for node in nodes if isinstance(node, ir.Dot) and case.is_aligned]
    depths = {x.over for x in dots if not all(emitter.is_zero_past_end(side, x.over) for side in (x.left, x.right))}
    masks_dot = any(level.axis in dot.axes or (dot.over is level.axis and dot.over in depths) for dot in dots)
    has_steps = emitter.schedule.has_many_steps(level) and not emitter.plan.margins
    masks_row = (case.is_long(level.axis) or (case.is_dense and has_steps)) and len(nodes) <= _LONGEST_COPIED
    if not (masks_dot or masks_row):
        return None
    own = {*nodes, *ir.bound_inside(loop), *(value for node in nodes for value in ir.results(node))}
    conditions, known_conditions = [], {}
    for node in nodes:
        if isinstance(node, ir.Map) and node.op == "where" and node.args[0] in own and level.axis in node.args[0].axes:
            # The constant side is what hides a position, and of two constants the one that is not 0.
            wanted = bool(node.args[1].axes) or (
                isinstance(node.args[1], ir.Const) and node.args[1].value == 0 and not node.args[2].axes
            )
            if tests := _tests(emitter, node.args[0], wanted, own):
                conditions += tests
                known_conditions[node.args[0]] = wanted
    axes = dict.fromkeys([level.axis, *(dot.over for dot in dots if dot.over in depths and not dot.over.extent)])
    full = [axis for axis in axes if axis not in emitter.full]
    conditions += [f"{emitter.span(axis)[1]} == {emitter.schedule.capacities[axis]}" for axis in full]
    conditions += [f"{emitter.span(axis)[0]} >= 0" for axis in full if axis in emitter.early]
    in_range: set[tuple[ir.Value, ir.Value]] = set()
    for node in ir.accesses(loop.body) * (masks_row and not case.is_long(level.axis)):
        for index, extent in zip(node.indices, node.memory.extents, strict=True):
            if isinstance(index, ir.Index) and index.axes == (level.axis,):
                start, length = emitter.span(level.axis)
                conditions += [f"{start} >= 0", f"{start} + {length} <= {emitter.scalar(extent)}"]
                in_range.add((index, extent))
    return Interior(list(dict.fromkeys(conditions)), set(full), known_conditions, in_range) if conditions else None


def _tests(emitter: Values, condition: ir.Value, wanted: bool, own: set[ir.Node]) -> list[str] | None:
    """Tests that, if all pass, show `condition` to be `wanted` at every position."""
    if not isinstance(condition, ir.Map):
        return None
    if condition.op == "not":
        return _tests(emitter, condition.args[0], not wanted, own)
    if condition.op in ("and", "or"):
        first, second = (_tests(emitter, arg, wanted, own) for arg in condition.args)
        if wanted == (condition.op == "and"):
            return first + second if first and second else None
        return first or second
    if condition.op not in ("lt", "le") or condition.args[0].dtype.kind != "signed":
        return None
    small, large = condition.args if wanted else condition.args[::-1]
    highest, lowest = _extreme(emitter, small, True, own), _extreme(emitter, large, False, own)
    return [f"{highest} {'<' if (condition.op == 'lt') == wanted else '<='} {lowest}"] if highest and lowest else None


def _extreme(emitter: Values, value: ir.Value, is_highest: bool, own: set[ir.Node]) -> str | None:
    form = analysis.affine(value)
    if not (form and form.is_linear and own.isdisjoint(form.offset.values)):
        return None
    terms = [form.offset.text(lambda factor: f"(i64){emitter.scalar(factor)}")] if form.offset.terms else []
    for axis, coefficient in form.coefficients.items():
        if (step := coefficient.constant) is None:
            return None
        start, length = emitter.span(axis)
        end = f"((i64){start} + {length} - 1)" if (step > 0) == is_highest else f"(i64){start}"
        terms.append(end if step == 1 else f"{step} * {end}")
    return " + ".join(terms) or "0"
