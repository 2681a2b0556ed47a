"""Chooses what may take the lanes of a vector, whether the author wrote `range` or `tiles`, an axis or its parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis, Loop, Node

from tilewheel_cpu.analysis.accesses import density, is_piecewise_straight, line_along
from tilewheel_cpu.analysis.costs import LANES, guessed_cycles
from tilewheel_cpu.schedule.layout import choose_layout

_IDLE_LANES = 2
"""How much longer instances are guessed to take for waiting on the slowest of their vector."""
_FEW_STEPS = 2 * LANES
"""A loop takes fewer in less time than it needs to start a row of vectors and to combine their lanes."""
_STRIP = 3 * LANES
_SHORT_AXIS, _MOST_UNROLLED_NODES = LANES // 2, 400


def choose_loop_forms(program: ir.Program) -> ir.Program:
    """Steps that walk along rows take the lanes, unless they turn out to be few. Those of a sliding window do not."""
    written, loaded = ir.tile_levels(program), analysis.data_dependent(program)
    if not ir.nodes_of(program, ir.Dot):
        program = passes.vectorize_loops(program, _walks_along_rows)

    def rule(loop: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(loop, Loop) and isinstance(level := loop.over, ir.Tiles) and loop.carries):
            return None
        new, is_window = ir.Builder(loop.location), _slides(program, loop, level.axis)
        is_segment = level.axis in loaded and ir.union_axes(ir.nodes_of(loop.body, ir.Value)) == (level.axis,)
        may_be_short = is_segment or level.axis not in written
        if not (is_window or may_be_short) or (steps := passes.as_range(new, loop)) is None:
            return None
        if is_window:
            return [*new.nodes, steps]
        arms = [ir.Clone().node(each) for each in (steps, loop)]
        merges = tuple(map(ir.Merge, (carry.result for carry in loop.carries), *map(ir.results, arms)))
        is_short = new.value(level.stop.to(ir.i64) - level.start.to(ir.i64) < _few_steps(loop, level.axis))
        return [*new.nodes, ir.If(is_short, (arms[0],), (arms[1],), merges, location=loop.location)]

    return passes.simplify(ir.rewrite(program, rule))


def _few_steps(loop: Loop, axis: Axis) -> int:
    """Vectors gain little on steps that gather."""
    is_gathered = any(axis in load.axes and not line_along(load, axis) for load in ir.nodes_of(loop.body, ir.Load))
    return _FEW_STEPS * (4 if is_gathered else 1)


def _walks_along_rows(loop: Loop) -> bool:
    """Whether its steps touch neighbouring cells, and the lanes that it has already do not."""
    assert isinstance(loop.over, ir.Range)
    start, stop, _ = map(ir.constant, ir.bounds(loop.over))
    if not loop.carries or (start is not None and stop is not None and stop - start < _FEW_STEPS):
        return False
    accesses = [node for node in ir.walk(loop.body) if isinstance(node, ir.Load | ir.Store) and node.indices]
    moving = analysis.Dependence(loop.body).on([loop.over.counter]) - analysis.data_dependent(loop.body)
    has_lanes = any(
        is_piecewise_straight(node.indices[-1], axis) for node in accesses for axis in node.indices[-1].axes
    )
    return not has_lanes and any(node.indices[-1] in moving for node in accesses)


def _slides(program: ir.Program, loop: Loop, axis: Axis) -> bool:
    """Whether it reads `x[n + k]` for a carried `n` that may be long. A strip of those then stays in registers."""
    levels = ir.tile_levels(program)
    carried = ir.union_axes(carry.inside for carry in loop.carries)
    long = [other for other in carried if other in levels and (ir.constant(levels[other].stop) or _STRIP) >= _STRIP]
    loads = [load for load in ir.nodes_of(loop.body, ir.Load) if load.indices and axis in load.indices[-1].axes]
    return any(density(load, other) == 1 for load in loads for other in long)


def predicate_instances(program: ir.Program) -> ir.Program:
    """The same for scalar instances whose branches and loops differ, if that pays."""
    lanes = passes.predicate_range(program, program.grid.levels[-1]) if program.grid.levels else None
    if lanes and _IDLE_LANES * guessed_cycles(lanes, itemgetter(0)) < guessed_cycles(program, itemgetter(0)):
        return lanes
    return program


def unroll_short_axes(program: ir.Program) -> ir.Program:
    """The coordinates of a point, or the colours of a pixel, then share a loop nest and need no tile."""
    if ir.nodes_of(program, ir.Dot):
        return program
    for level in program.grid.levels:
        start, stop = map(ir.constant, ir.bounds(level)[:2])
        if isinstance(level, ir.Tiles) and not level.axis.size and start == 0 and 0 < (stop or 0) <= _SHORT_AXIS:
            return unroll_short_axes(ir.with_axes(program, {level.axis: replace(level.axis, size=stop)}))
    for axis in ir.union_axes(ir.nodes_of(program, ir.Value)):
        shapes = [axes for axes in map(ir.loop_axes, ir.walk(program)) if axis in axes]
        if axis.size is not None and 1 < axis.size <= _SHORT_AXIS and axis.size * len(shapes) <= _MOST_UNROLLED_NODES:
            layout, rank = choose_layout(program), max(map(len, shapes))
            is_outer = all(layout.vector_axis(axes) is not axis for axes in shapes if len(axes) == rank)
            if is_outer and _is_one_tile(program, axis) and (unrolled := passes.unroll_axis(program, axis)):
                return unroll_short_axes(unrolled)
    return program


def _is_one_tile(program: ir.Program, axis: Axis) -> bool:
    level = ir.tile_levels(program).get(axis)
    return level is None or (ir.constant(level.start), ir.constant(level.stop)) == (0, axis.size)
