"""Finds the carries that only gather terms, which threads may therefore gather in any grouping."""

from __future__ import annotations

from dataclasses import dataclass

from tilewheel import analysis, ir, passes

ACCURATE_DEPTH = 1024
"""Terms of one sign over which a unit that truncates stays within 10⁻⁵."""


@dataclass(frozen=True)
class Gathering:
    """A carry that only gathers a reduction, after any `fade`. Its threads meet once, after the loop."""

    carry: ir.Carry
    fade: ir.Value | None


def carried_reductions(program: ir.Program) -> dict[ir.Reduce, Gathering]:
    users = ir.users(program)
    found: dict[ir.Reduce, Gathering] = {}
    for loop in ir.nodes_of(program, ir.Loop):
        for carry in loop.carries:
            update = carry.update
            parts = [
                x for x in ir.inputs(update) if isinstance(x, ir.Reduce) and x in loop.body and x.axes == update.axes
            ]
            if not (isinstance(update, ir.Map) and len(update.args) == 2 and len(parts) == 1):
                continue
            part, kept = parts[0], update.args[update.args[0] is parts[0]]
            row, fade = ir.REDUCTIONS[part.op], _fade(loop, carry, kept, part)
            is_private = all(len(users[value]) == 1 for value in (carry.inside, kept, part, update))
            if is_private and row.combine == update.op and not row.result and (kept is carry.inside or fade):
                found[part] = Gathering(carry, fade)
    return found


def _fade(loop: ir.Loop, carry: ir.Carry, kept: ir.Value, part: ir.Reduce) -> ir.Value | None:
    """What a sum from 0 is multiplied by before it gains `part`. Without dots, such a sum is compensated instead."""
    is_sum = part.op == "sum" and isinstance(carry.initial, ir.Const) and carry.initial.value == 0
    if not (is_sum and isinstance(kept, ir.Map) and kept.op == "mul" and carry.inside in kept.args):
        return None
    fade = kept.args[kept.args[0] is carry.inside]
    return fade if ir.nodes_of(loop.body, ir.Dot) and fade in loop.body[: loop.body.index(part)] else None


def long_sums(program: ir.Program) -> set[ir.Carry]:
    """The f32 sums of tiles that nothing reads before their loop ends, and that may have any number of terms."""
    found = set()
    for loop in ir.nodes_of(program, ir.Loop):
        if not loop.carries or isinstance(loop.over, ir.While) or passes.has_few_steps(loop.over):
            continue
        if ir.nodes_of(loop.body, ir.Dot) or not any(node.axes for node in ir.nodes_of(loop.body, ir.Value)):
            continue
        effects = [each for each in ir.walk_nested(loop.body) if isinstance(each[0], ir.Store | ir.Atomic | ir.Print)]
        seen = [value for node, around in effects for value in (*ir.inputs(node), *sum(map(ir.controls, around), ()))]
        dependence = analysis.Dependence((loop,))
        for carry, kind in analysis.classify_carries(loop).items():
            others = [other.update for other in loop.carries if other is not carry]
            is_sum = kind == analysis.Fold("add") and carry.inside.dtype is ir.f32
            if is_sum and dependence.on([carry.inside]).isdisjoint((*seen, *others)):
                found.add(carry)
    return found


def long_products(program: ir.Program) -> set[ir.Carry]:
    """The f32 sums of dots whose last bits show: no rounding comes after them, or to a side that another dot gave."""
    later = analysis.Dependence(program).on(ir.nodes_of(program, ir.Dot))
    return {
        carry
        for loop in ir.nodes_of(program, ir.Loop)
        if not isinstance(loop.over, ir.While)
        for carry in loop.carries
        if isinstance(dot := carry.update, ir.Dot) and dot.dtype is ir.f32 and later.isdisjoint((dot.left, dot.right))
        if not (analysis.ends_narrow(program, dot) or _is_shallow(loop, carry, dot))
    }


def _is_shallow(loop: ir.Loop, carry: ir.Carry, dot: ir.Dot) -> bool:
    """Whether the sum is of one dot from a constant, along a tile of a size that keeps it accurate."""
    level = loop.over
    is_single = dot.addend is carry.inside and isinstance(carry.initial, ir.Const)
    if not (is_single and isinstance(level, ir.Tiles) and level.axis is dot.over and level.parent):
        return False
    return level.parent.size is not None and level.parent.size <= ACCURATE_DEPTH
