"""Turns a `range` of the grid into `tiles`, so that neighbouring instances share vectors and the sides of dots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import If, Loop, Node, Program, Range, Store, Tiles, While
from tilewheel.passes.lockstep import Lockstep
from tilewheel.passes.simplify import hoist_uniform, remove_dead_code

Varying = set[analysis.Source]
"""What differs between the instances along a level."""


def widen_range(program: Program, level: Tiles | Range, size: int | None = None) -> Program | None:
    """The program with tiles of `size` in place of a level of its grid; None unless those instances can run in step.

    The new axis comes before all others, and at most one side of any dot has it.
    """
    return _widened(program, level, size, _runs_in_step)


def widen_ranges(program: Program) -> Program:
    """Does that for each level that allows it, the last first."""
    for level in reversed(program.grid.levels):
        program = widen_range(program, level) or program
    return program


def predicate_range(program: Program, level: Tiles | Range) -> Program | None:
    """The same for instances that hold only scalars, whose branches and loops may differ."""
    return _widened(ir.rewrite(program, _sink_common_store), level, None, _runs_under_masks)


def _widened(
    program: Program, level: Tiles | Range, size: int | None, can_run: Callable[[Node, Varying], bool]
) -> Program | None:
    if not (isinstance(level, Range) and analysis.has_any_tiles(level)):
        return None
    grid, varying = program.grid, analysis.Dependence(program).on([level.counter])
    is_apart = all(level in analysis.separating_levels(program, each) for each in ir.exclusive_operands(program))
    if program.shared or not is_apart or not all(can_run(node, varying) for node in ir.walk(grid.body)):
        return None
    others = (*ir.union_axes(ir.nodes_of(program, ir.Value)), *ir.tile_levels(program))
    axis = ir.Axis(level.counter.name, min((other.order for other in others), default=0) - 1, size)
    lanes = Lockstep(program, grid.location, (level.counter, axis))
    lanes.block(grid.body)
    levels = tuple(Tiles(axis, level.start, level.stop) if other is level else other for other in grid.levels)
    grid = replace(grid, levels=levels, body=tuple(lanes.new.nodes))
    return remove_dead_code(hoist_uniform(replace(program, grid=grid)))


def _runs_in_step(node: Node, varying: Varying) -> bool:
    match node:
        case ir.Atomic() | ir.Print() | ir.Fence() | Loop(ir.Threads()):
            return False
        case Loop(While(condition)) | If(condition):
            return condition not in varying
        case Loop(level):
            return not any(bound in varying for bound in ir.bounds(level))
        case ir.Dot(left, right):
            return node not in varying or (left in varying) != (right in varying)
        case ir.Load(fill=fill):
            return fill not in varying
        case Store(memory, indices):
            is_summed = memory.mode is ir.Mode.ACCUMULATE and memory.dtype.bits >= 32
            return is_summed or any(index in varying for index in indices)
    return True


def _sink_common_store(node: Node, _: Node) -> Sequence[Node] | None:
    """Where both arms end by writing one cell, one store follows the branch, and needs no mask."""
    match node:
        case If(then=(*then, Store() as first), otherwise=(*otherwise, Store() as second)):
            if (first.memory, first.indices) == (second.memory, second.indices) and not ir.union_axes(first.indices):
                result = ir.Variable(dtype=first.value.dtype, location=node.location)
                merges = (*node.merges, ir.Merge(result, first.value, second.value))
                branch = replace(node, then=tuple(then), otherwise=tuple(otherwise), merges=merges)
                return [branch, replace(first, value=result)]
    return None


def _runs_under_masks(node: Node, varying: Varying) -> bool:
    match node:
        case Loop(Range(step=step) as level):
            return varying.isdisjoint(ir.bounds(level)) or ir.constant(step) in (1, -1)
        case ir.Load():
            return not node.axes and node.fill not in varying
        case Store():
            return bool(node.indices) and not ir.union_axes(node.indices)
        case ir.Const() | ir.Index() | ir.Map():
            return not node.axes
    return isinstance(node, If) or (isinstance(node, Loop) and isinstance(node.over, While))
