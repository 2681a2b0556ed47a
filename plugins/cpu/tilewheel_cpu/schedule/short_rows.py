"""Finds a second layout, for calls whose rows turn out to be short: each lane then takes a row of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.ir import Axis, Value

from tilewheel_cpu.analysis.accesses import loop_axes
from tilewheel_cpu.analysis.coalescing import Coalescing
from tilewheel_cpu.analysis.costs import LANES, LONGEST_SHORT_ROW, cycles_of, guessed_elements
from tilewheel_cpu.schedule.layout import Layout, choose_layout

_TYPICAL_LENGTH = 6
_MOST_NODES = 300
"""A larger program takes long to compile twice, and the start of a row is little of its work."""

Span = tuple[Value | None, Value]
"""A start, or None for 0, and a stop. The launch can work out both."""


@dataclass(frozen=True)
class ShortRows:
    program: ir.Program
    row: Span
    lanes: Span | None
    """The rows that then share a vector, if the launch can count them."""


def find_short_rows(program: ir.Program, layout: Layout, coalescing: Coalescing) -> ShortRows | None:
    nodes = list(ir.walk(program))
    if len(nodes) > _MOST_NODES or any(isinstance(node, ir.Dot | ir.Sort) for node in nodes):
        return None
    axis = _busiest_axis(program, layout)
    if axis is None or axis.size is not None or axis.typical or (row := _span(program, axis)) is None:
        return None
    is_merged = any(inner.dim is row[1] for _, inner in coalescing.pairs)
    if is_merged or (row[0] is None and (ir.constant(row[1]) or 0) > LONGEST_SHORT_ROW):
        return None
    axes = ir.union_axes(ir.nodes_of(program, Value))
    alike = [other for other in axes if other.size is None and _span(program, other) == row]
    short = {other: replace(other, typical=_TYPICAL_LENGTH) for other in alike}
    grid = ir.Clone(short).node(program.grid)
    assert isinstance(grid, ir.Grid)
    program = replace(program, grid=grid)
    lanes = _busiest_axis(program, choose_layout(program))
    if lanes is None or lanes.typical == _TYPICAL_LENGTH or (lanes.size or LANES) < LANES:
        return None
    rows = _span(program, lanes)
    # A scalar counts the parts of a split, which are few.
    return None if rows and rows[1] in program.scalars else ShortRows(program, row, rows)


def _busiest_axis(program: ir.Program, layout: Layout) -> Axis | None:
    """The vector axis of most of the work that has several axes."""
    cycles: dict[Axis, float] = {}
    for node, elements in guessed_elements(program):
        if len(axes := loop_axes(node)) > 1:
            along = layout.vector_axis(axes)
            cycles[along] = cycles.get(along, 0) + elements * cycles_of(node, along)
    return max(cycles, key=cycles.__getitem__, default=None)


def _span(program: ir.Program, axis: Axis) -> Span | None:
    if axis.extent is not None:
        return None, axis.extent
    level = ir.tile_levels(program)[axis]
    if not {*program.prelude, *program.dims, *program.scalars}.issuperset(ir.bounds(level)):
        return None
    return None if ir.constant(level.start) == 0 else level.start, level.stop
