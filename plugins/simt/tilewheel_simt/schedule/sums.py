"""Finds the carries that only gather terms, which threads may therefore gather in any grouping."""

from __future__ import annotations

from tilewheel import analysis, ir, passes

ACCURATE_DEPTH = 1024
"""Terms of one sign over which a unit that truncates stays within 10⁻⁵."""


def long_sums(program: ir.Program) -> set[ir.Carry]:
    """The f32 sums of tiles that nothing reads before their loop ends, and that may have any number of terms."""
    found = set()
    for loop in ir.nodes_of(program, ir.Loop):
        if not loop.carries or isinstance(loop.over, ir.While) or passes.has_few_steps(loop.over):
            continue
        if ir.nodes_of(loop.body, ir.Dot) or not any(node.axes for node in ir.nodes_of(loop.body, ir.Value)):
            continue
        found |= {each.carry for each in analysis.carried_sums(loop) if each.is_private and each.fade is None}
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
