"""The case of a program that reduces over every pair of two large sets, and so is tiled as a product is."""

from __future__ import annotations

from collections.abc import Mapping

from tilewheel import analysis, ir, passes

from tilewheel_simt.variants.cases import Case
from tilewheel_simt.variants.host import host_expressions, instance_count
from tilewheel_simt.variants.streaming import streamed

_MOST_SIDES = 3


def paired_case(program: ir.Program) -> tuple[ir.Program, Case] | None:
    """With the program as that case runs it. Its sides pass through shared memory, so any strides will do."""
    if ir.exclusive_operands(program) or not (paired := passes.pair_up(program)):
        return None
    first = analysis.pairings(paired)[0]
    whole = {axis for axis in (first.rows, first.columns, first.depth) if axis.extent}
    looped = streamed(passes.stream_axes(paired, whole)[0], Case())
    if passes.unbounded_axes(looped) or not (found := analysis.pairings(looped)):
        return None
    axes, host = (found[0].rows, found[0].columns, found[0].depth), host_expressions(looped)
    sides = [side for each in found for side in each.sides]
    others = {axis for side in sides for axis in side.axes} - set(axes)
    if any(axis.size for axis in (*axes, *others)) or any(len(each.sides) > _MOST_SIDES for each in found):
        return None
    rows, columns, depth = (_length(looped, axis, host) for axis in axes)
    is_known = rows and columns and depth and host.keys() >= set(ir.inputs(looped.grid))
    if not is_known or any(side.dtype is ir.boolean for side in sides):
        return None
    tiles = instance_count(looped.grid.levels, host, dict.fromkeys(axes, passes.PAIRED_TILE))
    conditions = (
        f"{passes.SHORTEST_PAIRED_SIDE} <= minimum({rows}, {columns})",
        f"{passes.LEAST_PAIRED_DEPTH} <= {depth}",
        f"{passes.FEWEST_PAIRED_TILES} <= {tiles}",
    )
    is_fixed_short = (ir.constant(ir.tile_levels(looped)[axes[2]].stop) or ir.MAX_EXTENT) < passes.LEAST_PAIRED_DEPTH
    return None if is_fixed_short else (looped, Case(conditions=conditions))


def _length(program: ir.Program, axis: ir.Axis, host: Mapping[ir.Value, str]) -> str | None:
    """For a split's part, that of all parts together."""
    level = ir.tile_levels(program)[axis]
    if level.start in host and level.stop in host:
        return instance_count([level], host, {})
    pairs = (pair for x in ir.nodes_of(program, ir.Load) for pair in zip(x.indices, x.memory.extents, strict=True))
    extents = (host.get(extent) for index, extent in pairs if index.axes == (axis,))
    return next(extents, None) if program.grid.typical else None
