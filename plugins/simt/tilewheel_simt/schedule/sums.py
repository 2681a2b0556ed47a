"""Finds the carries that only gather terms, which threads may therefore gather in any grouping."""

from __future__ import annotations

from tilewheel import analysis, ir, passes
from tilewheel.ir import Map

from tilewheel_simt.schedule.placement import Placement

ACCURATE_DEPTH = 1024
"""Terms of one sign over which a unit that truncates stays within 10⁻⁵."""

RUN = 32
"""Steps after which a sum is set aside."""


def long_sums(program: ir.Program) -> set[ir.Carry]:
    """The f32 sums of tiles that nothing reads before their loop ends, and that may have any number of terms."""
    found = set()
    for loop in ir.nodes_of(program, ir.Loop):
        if not loop.carries or isinstance(loop.over, ir.While) or passes.has_few_steps(loop.over):
            continue
        if isinstance(loop.over, ir.Tiles) and (loop.over.axis.most or ir.MAX_EXTENT) <= RUN:
            continue
        if ir.nodes_of(loop.body, ir.Dot) or not any(node.axes for node in ir.nodes_of(loop.body, ir.Value)):
            continue
        found |= {each.carry for each in analysis.carried_sums(loop) if each.is_private and each.fade is None}
    return found


def rescaled_shares(program: ir.Program, placement: Placement) -> dict[ir.Reduce, ir.Carry]:
    """The terms of rescaled sums of which each thread can keep its own share, to be joined when the loop ends."""
    users, found = ir.users(program), {}
    for loop in [] if ir.nodes_of(program, ir.Dot) else ir.nodes_of(program, ir.Loop):
        for carry in loop.carries:
            if not (chain := _rescaling(loop, carry)):
                continue
            part, *values = chain
            carries = [each for each in loop.carries if each.inside in values]
            is_private = all(user in values or user is loop for value in chain for user in users[value])
            is_private &= not any(each.update in chain for each in loop.carries if each not in carries)
            is_private &= not any(users[each.result] for each in carries if each is not carry)
            starts_at_zero = all(isinstance(x.initial, ir.Const) and x.initial.value == 0 for x in carries)
            # A change of layout would take one thread's share for all.
            stays = all(x.axes == part.axes and placement.layout(x) == placement.layout(part) for x in values)
            if isinstance(part, ir.Reduce) and is_private and starts_at_zero and stays:
                found[part] = carry
    return found


def _rescaling(loop: ir.Loop, total: ir.Carry) -> list[ir.Value]:
    """For `total * fade + part`, compensated or not: the part, and then every value that holds the total."""
    update = total.update
    if not (isinstance(update, Map) and update.op == "add" and update.dtype.is_float):
        return []
    for base, term in (update.args, update.args[::-1]):
        if not (isinstance(base, Map) and base.op == "mul" and base.args.count(total.inside) == 1):
            continue
        fade, part, chain = base.args[base.args[0] is total.inside], term, [total.inside, base, update]
        match fade:
            case Map("where", (Map("eq", (total.inside, ir.Const(0))) as is_zero, ir.Const(0), _)):
                chain += [is_zero, fade]
        for lost in loop.carries:
            residue = passes.rounding_residue(lost.update)
            match term:
                case Map("add", (more, Map("mul", factors) as kept)) if factors == (lost.inside, fade):
                    if residue and ir.inputs(residue[-1]) == (update, base):
                        part, chain = more, [*chain, lost.inside, kept, term, *residue, ir.inputs(residue[0])[0]]
        if isinstance(part, ir.Reduce) and part.op == "sum" and part in loop.body:
            return [part, *chain]
    return []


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
