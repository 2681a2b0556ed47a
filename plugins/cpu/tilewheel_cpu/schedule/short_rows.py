"""Finds a second form of a program, for calls whose rows turn out to be short.

Rows that lie end to end become one, if only shifts tell them apart. Otherwise each lane takes a row of its own,
which also suits a stencil or a looping reduction whose inputs turn out to be column-major.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis, Node, Value

from tilewheel_cpu.analysis.accesses import place_of
from tilewheel_cpu.analysis.coalescing import Coalescing
from tilewheel_cpu.analysis.costs import LANES, LONGEST_SHORT_ROW, cycles_of, guessed_elements
from tilewheel_cpu.schedule.layout import Layout, choose_layout
from tilewheel_cpu.schedule.pipeline import prepare

_TYPICAL_LENGTH = 6
_MOST_NODES = 300
"""A larger program takes long to compile twice, and the start of a row is little of its work."""

Span = tuple[Value | None, Value]
"""A start, or None for 0, and a stop. The launch can work out both."""


@dataclass(frozen=True)
class ShortRows:
    program: ir.Program
    layout: Layout
    rows: tuple[Span, ...]
    """The lengths that have to be short."""
    lanes: Span | None
    """The rows that then share a vector, if the launch can count them."""
    longest: int = LONGEST_SHORT_ROW
    merged: passes.MergedAxes | None = None
    turned: tuple[tuple[int, int], ...] = ()
    """Its inputs by number. If each is contiguous at its place, they are read where they lie, however long."""


def find_short_rows(
    written: ir.Program, prepared: ir.Program, layout: Layout, coalescing: Coalescing
) -> ShortRows | None:
    nodes = list(ir.walk(prepared))
    if len(nodes) > _MOST_NODES or any(isinstance(node, ir.Sort) for node in nodes):
        return None
    if any(isinstance(node, ir.Dot) for node in nodes):
        return _small_products(written)
    if (merged := passes.merge_last_axes(passes.widen_ranges(written))) and _has_short_rows(merged, coalescing):
        program = prepare(merged.program)
        return ShortRows(program, choose_layout(program), (), None, merged=merged)
    axis = _busiest_axis(prepared, layout)
    if axis is None or axis.size is not None or axis.typical or (row := _span(prepared, axis)) is None:
        return None
    if coalescing.merges(row[1]) or (row[0] is None and (ir.constant(row[1]) or 0) > LONGEST_SHORT_ROW):
        return None
    found = _with_other_lanes(_shortened(prepared, [row]), (row,))
    if not found or analysis.scatters(prepared):
        return None
    moved = _moved(found)
    found = replace(found, longest=_longest(found, moved))
    loads = [node for node in moved if isinstance(node, ir.Load)]
    places = (
        (found.program.operands.index(load.memory), place_of(load, found.layout.vector_axis(load.axes)))
        for load in loads
        if isinstance(load.memory, ir.GlobalOperand)
    )
    turned = tuple(dict.fromkeys(places))
    if analysis.is_map(prepared) and len(loads) > len({load.memory for load in loads}):
        return replace(found, layout=found.layout.without_crossings(), turned=turned)
    # A whole row may be far too long to be held for a vector of rows.
    if not (found.longest and len(loads) == len(moved) and axis.extent is None):
        turned = ()
    # Sums in batches join their lanes seldom, and gain nothing on short rows.
    longest = 0 if axis.extent is None and ir.tile_levels(prepared)[axis].parent else found.longest
    return replace(found, longest=longest, turned=turned) if longest or turned else None


def _moved(found: ShortRows) -> list[ir.Load | ir.Store | ir.Atomic]:
    """The accesses whose rows the lanes cross."""
    program, vector_axis = found.program, found.layout.vector_axis
    short = {axis for axis in ir.union_axes(ir.nodes_of(program, Value)) if _span(program, axis) in found.rows}
    along = (node for node in ir.accesses(program) if node.indices and short & {*node.indices[-1].axes})
    return [node for node in along if vector_axis(ir.loop_axes(node)) not in short]


def _longest(found: ShortRows, moved: Sequence[ir.Load | ir.Store | ir.Atomic]) -> int:
    """A row in a lane saves idle lanes and the joining of lanes, and each access pays for that with a transposition."""
    if any(isinstance(node, ir.Load) and node.fill and not isinstance(node.indices[-1], ir.Index) for node in moved):
        # Every row passes a margin, and would be copied first.
        return 0
    if len(moved) <= 1:
        return LONGEST_SHORT_ROW
    reduced = (axis for node in ir.nodes_of(found.program, ir.Reduce) for axis in node.over)
    is_shifted = len({(type(node), node.memory) for node in moved}) < len(moved)
    if not is_shifted and any(_span(found.program, axis) in found.rows for axis in reduced):
        return 2 * LANES - 1
    return LANES - 1 if len(moved) == 2 else LANES // 2 + 1


def _has_short_rows(merged: passes.MergedAxes, coalescing: Coalescing) -> bool:
    """An image's rows are long, so two axes alone are not worth a second plan."""
    is_deep = all(len(merged.program.operands[number].extents) > 2 for number in merged.operands)
    return is_deep and not coalescing.merges(merged.width)


def _small_products(program: ir.Program) -> ShortRows | None:
    """Where each instance multiplies whole matrices of its own, packing them would cost more than the products."""
    axes = ir.union_axes(side for dot in ir.nodes_of(program, ir.Dot) for side in (dot.left, dot.right))
    whole = [axis for axis in axes if axis.extent is not None]
    for dot in ir.nodes_of(program, ir.Dot):
        if dot.scales or not {dot.over, *set(dot.left.axes) ^ set(dot.right.axes)} <= set(whole):
            return None
    if not whole or any((axis.size or axis.typical or 0) > LANES for axis in whole):
        return None

    def rule(dot: Node, _: Node) -> Sequence[Node] | None:
        new = ir.Builder(dot.location)
        return new.giving(passes.dot_as_sum(new, dot)) if isinstance(dot, ir.Dot) else None

    rows = tuple(dict.fromkeys((None, axis.extent) for axis in whole if axis.extent and axis.size is None))
    program = prepare(_shortened(ir.rewrite(program, rule), rows))
    found = None if ir.nodes_of(program, ir.Dot) else _with_other_lanes(program, rows)
    return found and replace(found, longest=LANES)


def _with_other_lanes(program: ir.Program, rows: tuple[Span, ...]) -> ShortRows | None:
    layout = choose_layout(program)
    axis = _busiest_axis(program, layout)
    if axis is None or axis.counts_parts or (axis.size or LANES) < LANES or (lanes := _span(program, axis)) in rows:
        return None
    found = ShortRows(program, layout, rows, lanes)
    if lanes and axis.extent is not None and axis.size is None:
        # The rows of a small matrix are few too.
        return _with_other_lanes(_shortened(program, [lanes]), (*rows, lanes)) or found
    return found


def _shortened(program: ir.Program, rows: Collection[Span]) -> ir.Program:
    axes = [axis for axis in ir.union_axes(ir.nodes_of(program, Value)) if _span(program, axis) in rows]
    return ir.with_axes(program, {axis: replace(axis, typical=_TYPICAL_LENGTH) for axis in axes})


def _busiest_axis(program: ir.Program, layout: Layout) -> Axis | None:
    """The vector axis of most of the work that has several axes."""
    cycles: dict[Axis, float] = {}
    for node, elements in guessed_elements(program):
        if len(axes := ir.loop_axes(node)) > 1:
            along = layout.vector_axis(axes)
            cycles[along] = cycles.get(along, 0) + elements * cycles_of(node, along)
    return max(cycles, key=cycles.__getitem__, default=None)


def _span(program: ir.Program, axis: Axis) -> Span | None:
    if axis.extent is not None:
        return None, axis.extent
    level = ir.tile_levels(program)[axis]
    if level.parent and level.parent.size is None:
        level = ir.tile_levels(program)[level.parent]
    if not analysis.is_uniform(program, level):
        return None
    return None if ir.constant(level.start) == 0 else level.start, level.stop
