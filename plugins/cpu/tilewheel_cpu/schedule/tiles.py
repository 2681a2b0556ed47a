"""Bounds the size of each tile axis, by the cache that its tiles should stay in and the runs that memory needs."""

from __future__ import annotations

import enum
from collections import defaultdict
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import line_along
from tilewheel_cpu.analysis.costs import CACHE_LINE, GATHER, L1, L2, PAGE, cost_of, crosses_rows
from tilewheel_cpu.schedule.planning import Plan

WORD = 4
"""The bytes of a usual element."""


class Priority(enum.IntEnum):
    """Axes choose their sizes in this order, each with the room that those before it have left."""

    ROWS, COLUMNS, DEPTH, PLAIN, BATCH = range(1, 6)


@dataclass(frozen=True, kw_only=True)
class Limits:
    priority: Priority = Priority.PLAIN
    room: int
    """The bytes that one tile should take, with the axes that have chosen."""
    least: int = CACHE_LINE // WORD
    most: int
    granule: int = CACHE_LINE // WORD
    efficient: int
    """The size below which splitting it among threads starts to cost."""


# A tile without dots leaves half of L1 to what it is made from. A row is best at least a page long.
VECTOR = Limits(room=L1 // 2, most=L1 // 2 // WORD, efficient=PAGE // WORD)
REDUCED_VECTOR = replace(VECTOR, room=L1, most=L1 // WORD)
_OUTER = replace(VECTOR, least=1, granule=1, efficient=1)
# Clearing the result of a reduction across rows, and adding it on, take about a row each.
_REDUCED_OUTER = replace(_OUTER, least=32, efficient=32)
# Work that all its rows share is done again for each tile.
_SHARING_OUTER = replace(_OUTER, least=16, efficient=16)
# A matrix that all its rows are reduced with comes from memory again for each tile.
_REUSING_OUTER = replace(_OUTER, least=8, efficient=8)
# Where each element lies in a cache line of its own, the tile is a square, so that whole lines are used.
GATHERED = replace(VECTOR, most=CACHE_LINE, efficient=CACHE_LINE)
# A transposed tile lies in L2, with long runs on both sides. One that goes straight to its output needs no room.
_CROSSED_LINES = Limits(room=L2 // 2, most=PAGE // 8 // WORD, efficient=PAGE // 8 // WORD)
_CROSSED_LENGTH = replace(_CROSSED_LINES, most=PAGE // 2 // WORD)
_MOVED = Limits(room=8 * L2, most=PAGE // WORD, granule=CACHE_LINE, efficient=PAGE // 4 // WORD)
# A batch is counted in its own tiles.
_BATCH = Limits(priority=Priority.BATCH, room=0, least=1, most=64, granule=1, efficient=16)

_BLOCK_ROWS, _BLOCK_DEPTH = 6, 384
"""Those of the product's register block and panels, in tw_cpu_dot.c."""
_PACKING_ROWS = 32 * _BLOCK_ROWS
"""With this many rows, packing the right side takes a few percent of a product."""
# The right side is packed once for all rows, so rows are many if the left side needs no tile.
_ROWS = Limits(
    priority=Priority.ROWS,
    room=32 * L2,
    least=_BLOCK_ROWS,
    most=171 * _BLOCK_ROWS,
    granule=_BLOCK_ROWS,
    efficient=_PACKING_ROWS,
)
_COMPUTED_ROWS = replace(_ROWS, room=8 * L2, most=_PACKING_ROWS, efficient=_PACKING_ROWS // 2)
# Columns and depth take several pages in the direction in which the right side's lines run, and else one block.
_COLUMNS = Limits(priority=Priority.COLUMNS, room=4 * L2, least=256, most=4 * PAGE // WORD, efficient=128)
_SHORT_COLUMNS = replace(_COLUMNS, most=_BLOCK_DEPTH)
_DEPTH = Limits(
    priority=Priority.DEPTH, room=16 * L2, least=_BLOCK_DEPTH, most=4 * PAGE // WORD, granule=32, efficient=256
)
_SHORT_DEPTH = replace(_DEPTH, least=256, most=_BLOCK_DEPTH)

_UNSTORED = 1 / 16
"""What is never stored takes no room. This bounds it to an instance of about 0.1 ms, so that threads end together."""


def find_footprints(plan: Plan) -> dict[tuple[Axis, ...], float]:
    """For each set of axes that a nest runs over, the bytes that a position takes in the cache.

    Two stored tiles may take twice the room of one, since their sources are then no longer needed.
    """
    stored: dict[frozenset[Axis], float] = defaultdict(float)
    for buffer in set(plan.buffers.values()):
        stored[frozenset(buffer.axes)] += max(buffer.dtype.bits / 8, WORD) / 2
    footprints: dict[tuple[Axis, ...], float] = {}
    for node in ir.walk(plan.program):
        if (axes := ir.loop_axes(node)) and not isinstance(node, ir.Dot):
            is_held = isinstance(node, ir.Load | ir.Store) or (
                node in plan.buffers and ir.results(node)[0].axes == axes
            )
            dtype = node.memory.dtype if isinstance(node, ir.Load | ir.Store) else ir.f32
            own = max(dtype.bits / 8, WORD) if is_held else _UNSTORED
            footprints[axes] = max(footprints.get(axes, 0), own, stored[frozenset(axes)])
    return footprints


def find_batches(program: ir.Program) -> dict[Axis, Axis]:
    """The open tile axes that only hold the tiles of another, whether `batch_sums` or the author made them."""
    used, levels = ir.union_axes(ir.nodes_of(program, ir.Value)), ir.tile_levels(program).values()
    found = {lv.parent: lv.axis for lv in levels if lv.parent and lv.parent.size is None and lv.parent not in used}
    return {} if ir.nodes_of(program, ir.Dot) else {outer: inner for outer, inner in found.items() if inner in used}


def find_limits(plan: Plan) -> dict[Axis, Limits]:
    batches = dict.fromkeys(find_batches(plan.program), _BATCH)
    return dict.fromkeys(ir.tile_levels(plan.program), _OUTER) | _plain_limits(plan) | _dot_limits(plan) | batches


def _plain_limits(plan: Plan) -> dict[Axis, Limits]:
    nodes = list(ir.walk(plan.program))
    shapes = [axes for axes in dict.fromkeys(map(ir.loop_axes, nodes)) if axes]
    reductions = [node for node in nodes if isinstance(node, ir.Reduce) and node not in plan.fusion.running]
    limits = {axis: _REDUCED_OUTER for node in reductions for axis in node.over}
    outer = {axis for axes in shapes for axis in plan.layout.sorted(axes)[:-1]}
    for nest in plan.nests:
        if nest.crossing or sum(map(cost_of, plan.fusion.nodes(nest))) > GATHER:
            larger = (axes for axes in shapes if set(nest.axes) < set(axes) and nest.axes[-1] not in outer)
            limits = {axis: _SHARING_OUTER for axes in larger for axis in axes if axis in outer - {*nest.axes}} | limits
    dependence = analysis.Dependence(plan.program)
    for node in ir.nodes_of(plan.program, ir.Reduce):
        for load in dependence.of([node.source]):
            if isinstance(load, ir.Load) and len(load.axes) > 1 and not set(node.over).isdisjoint(load.axes):
                limits = dict.fromkeys(outer & {*node.axes} - {*load.axes}, _REUSING_OUTER) | limits
    inner = {axis for axes in shapes for axis in axes if axis not in outer}
    limits |= {axis: REDUCED_VECTOR if axis in limits else VECTOR for axis in inner}
    for access in (node for node in nodes if isinstance(node, ir.Load | ir.Store) and len(ir.loop_axes(node)) > 1):
        if line_along(access, last := plan.layout.vector_axis(ir.loop_axes(access))) and crosses_rows(access, last):
            limits[last] = GATHERED
    for nest in plan.nests:
        if nest.crossing:
            limits[nest.crossing] = _CROSSED_LENGTH if plan.buffers else _MOVED
            limits[nest.axes[-1]] = _CROSSED_LINES if plan.buffers else _MOVED
    return limits


def _dot_limits(plan: Plan) -> dict[Axis, Limits]:
    wishes: dict[Axis, list[Limits]] = defaultdict(list)
    for product in plan.products.values():
        left, right, depth = product.left, product.right, product.dot.over
        for axis in left.axes:
            wishes[axis].append(_ROWS if left.in_place else _COMPUTED_ROWS)
        wishes[right.axes[0]].append(_COLUMNS if right.in_place and right.along[0] is not depth else _SHORT_COLUMNS)
        wishes[depth].append(_DEPTH if left.in_place and right.in_place else _SHORT_DEPTH)
    return {axis: min(wished, key=lambda limits: (limits.most, limits.priority)) for axis, wished in wishes.items()}
