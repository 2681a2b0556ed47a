"""Cheaper arithmetic between two dots, where each instruction on a score takes time from the tensor cores.

It applies only to what comes from the sum of a 16-bit dot, whose own error is larger than the rounding that this moves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Const, Map, Node, Reduce, Value
from tilewheel_simt import Layout, Tile, Values

_LOG2_E = math.log2(math.e)
_LARGEST_FOLDED_POWER = 48
_LARGEST_FACTOR = 2.0**40
_MANY_REGISTER_BITS = 3


def _factor(value: Value) -> float | None:
    """A positive constant that is far from both ends of f32's range."""
    if not (isinstance(value, Const) and value.dtype is ir.f32) or value.axes:
        return None
    return float(value.value) if 1 / _LARGEST_FACTOR <= value.value <= _LARGEST_FACTOR else None


def _scaled(value: Value) -> tuple[Value, float]:
    """What `value` is a constant multiple of, and the factor."""
    if isinstance(value, Map) and value.op == "mul":
        for source, other in (value.args, value.args[::-1]):
            if factor := _factor(other):
                return source, factor
    return value, 1.0


def _is_mask(value: Value) -> bool:
    """Whether it is a constant so far out that its last bit cannot matter, and that any factor leaves as it is."""
    return isinstance(value, Const) and (
        math.isinf(value.value) or 1e4 <= abs(value.value) <= 2.0**127 / _LARGEST_FACTOR
    )


def defer_scales(program: ir.Program) -> ir.Program:
    """Moves constant factors past masks and maxima, and joins them, so that `shifted_exp` can take them in."""
    later = analysis.Dependence(program).on(dot for dot in ir.nodes_of(program, ir.Dot) if dot.left.dtype.bits == 16)

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (original in later and isinstance(node, Value)):
            return None
        made = ir.Builder(node.location)
        source, factor = _unscaled(node, made)
        if factor == 1:
            return None
        return made.giving(made.map("mul", source, factor, name=node.name))

    return passes.remove_dead_code(ir.rewrite(program, rule))


def _unscaled(node: Value, made: ir.Builder) -> tuple[Value, float]:
    """`node` as a value, which `made` may have to add, and a factor."""
    match node:
        case Map("mul" | "div" as op, (first, second)):
            inner, outer = _scaled(node) if op == "mul" else (first, 1 / (_factor(second) or 1))
            source, factor = _scaled(inner)
            # Factors on opposite sides of 1 stay apart, since a value may overflow between them.
            return (source, factor * outer) if outer != 1 and (factor < 1) == (outer < 1) else (inner, outer)
        case Map("where", (condition, *arms)) if any(map(_is_mask, arms)):
            factor = math.prod(_scaled(arm)[1] for arm in arms)
            sources = [
                made.const(x.value / factor, x.dtype, x.axes) if isinstance(x, Const) else _scaled(x)[0] for x in arms
            ]
            return made.emit(replace(node, args=(condition, *sources), name="")), factor
        case Reduce("max" | "min", scaled):
            source, factor = _scaled(scaled)
            return made.emit(replace(node, source=source, name="")), factor
    return node, 1


def hide_past_end(emitter: Values, node: Reduce) -> None:
    """Before a maximum of scores, sets those past a short tile's end to -inf. A full tile then pays only a branch."""
    scores, layout = node.source, emitter.placement.layout(node.source)
    is_own = isinstance(scores, Map | ir.Dot) and emitter.region[scores] == emitter.region[node]
    if not (node.op == "max" and scores.dtype is ir.f32 and is_own and node.over[0] not in emitter.full):
        return
    axis, tile = node.over[0], emitter.tile(scores, layout)
    if tile.name and len(emitter.registers([axis], layout)) >= _MANY_REGISTER_BITS:
        with emitter.when([f"{emitter.span(axis)[1]} < {emitter.schedule.capacities[axis]}"]):
            _hide(emitter, tile, scores.axes, layout, axis)
        emitter.past_end[tile.name, axis] = -math.inf


def _hide(emitter: Values, tile: Tile, axes: Sequence[ir.Axis], layout: Layout, axis: ir.Axis) -> None:
    inside, hidden = emitter.inside([axis]), emitter.dialect.literal(-math.inf, ir.f32)
    with emitter.elements(axes, layout) as at:
        emitter.assign(tile.at(at), f"{' && '.join(inside(at))} ? {tile.at(at)} : {hidden}")


def _hidden_axes(emitter: Values, scores: Value, user: Value, layout: Layout) -> list[ir.Axis]:
    """Those along which a maximum has hidden the scores by the time of a later user."""
    blocks = [block for region in emitter.region[user] for block in ir.blocks(region) if user in block]
    maxima = (x for block in blocks for x in block[: block.index(user)] if isinstance(x, Reduce) and x.op == "max")
    axes = (x.over[0] for x in maxima if x.source is scores)
    return [axis for axis in axes if emitter.holds_past_end(-math.inf, scores, layout, axis)]


def shifted_exp(emitter: Values, value: Value, layout: Layout) -> Tile | None:
    """`exp((x * factor - shift) * constant)`, for a shift with fewer axes, as a multiply-add and a power of two."""
    form = next(analysis.exponentials(value, lambda _: False), None)
    if not (form and set(form.shift.axes) < set(form.source.axes) and value in emitter.plan.approximate):
        return None
    if {value.dtype, form.source.dtype, form.shift.dtype} != {ir.f32} or emitter.origin(value, layout) != layout:
        return None
    # Each number of the shift costs two instructions, and each element saves one.
    if len(emitter.registers(value.axes, layout)) - len(emitter.registers(form.shift.axes, layout)) < 2:
        return None
    (source, factor), shift, rate = _scaled(form.source), form.shift, form.scale.number * _LOG2_E

    def number(constant: float) -> str:
        return emitter.dialect.literal(constant, ir.f32)

    axes, peak = value.axes, emitter.tile(shift, layout)
    power = emitter.copy(value.name or "power", emitter.tile(source, layout), axes, layout)
    # Hidden scores give weights of 0, which need no masks.
    hidden = _hidden_axes(emitter, source, value, layout) * (factor * rate > _LARGEST_FACTOR**-2)
    emitter.past_end |= {(power.name, axis): 0 for axis in hidden}
    gain = emitter.copy("gain", emitter.constant(factor * rate, ir.f32), (), layout)
    bias = emitter.copy("bias", Tile(ir.f32, lambda at: f"({peak.at(at)} * {number(-rate)})"), shift.axes, layout)
    is_small = emitter.copy("is_small", emitter.constant(True, ir.boolean), (), layout).name
    with emitter.elements(shift.axes, layout) as at:
        emitter.line(f"{is_small} &= fabsf({peak.at(at)}) <= {number(_LARGEST_FOLDED_POWER / abs(rate))};")
    # The rounding of a large bias would show, so then the difference is taken first, as the kernel has it.
    with emitter.when([f"!{is_small}"]):
        with emitter.elements(axes, layout) as at:
            emitter.assign(power.at(at), f"__fmul_rn({power.at(at)}, {number(factor)}) - {peak.at(at)}")
        for axis in hidden:
            _hide(emitter, power, axes, layout, axis)
        emitter.assign(gain.name, number(rate))
        emitter.fill(bias, emitter.constant(0, ir.f32), shift.axes, layout)
    with emitter.elements(axes, layout) as at:
        emitter.assign(power.at(at), f"tw_approximate_exp2(fmaf({power.at(at)}, {gain.name}, {bias.at(at)}))")
    return power
