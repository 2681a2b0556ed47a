"""Finds the loops that run on one strip of a tile after another, with their carries in registers.

A strip is a few vectors of one row. The loop's steps are then a chain of latencies, which the vectors overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Node, Value

from tilewheel_cpu.analysis.accesses import (
    computed_inputs,
    direct_form,
    fits_vectors,
    index_inputs,
    line_along,
)
from tilewheel_cpu.analysis.costs import LANES, REGISTERS
from tilewheel_cpu.schedule.layout import Layout

_MOST_VECTORS = 4
_CROSSING_VECTORS = 2
"""Each lane is then a stream from memory, of which the hardware follows only so many."""


@dataclass(frozen=True, eq=False)
class StripLoop:
    loop: ir.Loop
    axes: tuple[Axis, ...]
    """Outermost first. Strips lie along the last."""
    vectors: int
    live: frozenset[Node]
    """Its nodes, without those that only make indices which are printed from scalars."""
    inputs: tuple[Value, ...]
    is_whole_tile: bool
    """Whether it asks if any lane is true, so that a tile may hold no more than one strip."""
    blocks: Mapping[ir.Loop, list[list[ir.Load | ir.Store]]]
    """For each of its loops, the groups of accesses that step along rows through one transposed block."""


def vectors_for(carried: Sequence[Value], axis: Axis, is_wide: bool) -> int:
    """As many as leave half of the registers free."""
    registers = sum(1 + (value.dtype.bits == 64 and not is_wide) for value in carried)
    room = min(REGISTERS // 2 // max(registers, 1), -(-(axis.size or 1 << 30) // (LANES >> is_wide)))
    return next(count for count in (_MOST_VECTORS, 2, 1) if count <= max(room, 1))


def _is_pointwise(loop: ir.Loop) -> bool:
    return all(
        isinstance(node.over, ir.Range | ir.While)
        if isinstance(node, ir.Loop)
        else isinstance(node, ir.Const | ir.Index | ir.Map | ir.Load | ir.Store | ir.If)
        or (isinstance(node, ir.Reduce) and node.op == "any" and not node.axes and len(node.over) == 1)
        for node in ir.walk([loop])
    )


def find_strip_loops(block: ir.Block, layout: Layout, is_wide: bool) -> Iterator[StripLoop]:
    """The outermost ones."""
    for node in block:
        if isinstance(node, ir.Loop) and _is_pointwise(node) and (found := _in_strips(node, layout, is_wide)):
            yield found
        else:
            yield from (found for inner in ir.blocks(node) for found in find_strip_loops(inner, layout, is_wide))


def _in_strips(loop: ir.Loop, layout: Layout, is_wide: bool) -> StripLoop | None:
    nodes = list(ir.walk([loop]))
    carries = [carry.inside for inner in ir.nodes_of([loop], ir.Loop) for carry in inner.carries]
    axes = layout.sorted(axis for node in (*nodes, *carries) for axis in ir.loop_axes(node))
    carried = [value for value in carries if axes and axes[-1] in value.axes]
    if not carried or any(value.dtype is ir.f32 and value.axes and value not in carried for value in carries):
        return None
    along, is_whole_tile = axes[-1], any(isinstance(node, ir.Reduce) for node in nodes)
    if is_whole_tile and (len(axes) > 1 or along.extent is not None or along.size):
        return None
    # Along an empty axis no strip runs, and so none could give a result or make a store that lacks it.
    outcomes = [*ir.results(loop), *ir.nodes_of([loop], ir.Store)]
    if any(
        axis.extent is not None and not axis.size and axis not in ir.loop_axes(n) for axis in axes for n in outcomes
    ):
        return None
    defined = {value for node in nodes for value in (*ir.results(node), *ir.bound_inside(node))}
    accesses = [node for node in nodes if isinstance(node, ir.Load | ir.Store)]
    if not all(_is_private(store, accesses, axes, defined) for store in accesses if isinstance(store, ir.Store)):
        return None
    vectors = vectors_for(carried, along, is_wide)
    for node, around in ir.walk_nested([loop]):
        if isinstance(node, ir.Load | ir.Store) and along in ir.loop_axes(node):
            line = line_along(node, along)
            if not fits_vectors(node, along) or (not is_whole_tile and _streams(node, along, around)):
                return None
            if line and line.place < len(node.indices) - 1:
                vectors = min(vectors, _CROSSING_VECTORS)
    live = {node for node in nodes if not isinstance(node, Value)}
    needed = {value: None for node in nodes if node in live for value in computed_inputs(node)}
    for node in reversed(nodes):
        if node in needed:
            live.add(node)
            needed |= dict.fromkeys(computed_inputs(node))
    inputs = tuple(value for value in needed if value not in defined)
    blocks = {inner: _blocks(inner, along) for inner in ir.nodes_of([loop], ir.Loop)}
    return StripLoop(loop, axes, vectors, frozenset(live), inputs, is_whole_tile, blocks)


def _blocks(loop: ir.Loop, along: Axis) -> list[list[ir.Load | ir.Store]]:
    """Accesses to memory that the loop writes share a block, so they must all be of the same cells."""
    level, nodes = loop.over, list(ir.walk([loop]))
    if not (isinstance(level, ir.Range) and ir.constant(level.step) in (1, -1)):
        return []
    changing = {value for node in nodes for value in (*ir.results(node), *ir.bound_inside(node))}

    def steps_along(access: ir.Load | ir.Store) -> bool:
        *others, column = access.indices
        moving = column
        while isinstance(moving, ir.Map) and moving.op in ("add", "sub") and len(set(moving.args) & changing) == 1:
            (moving,) = set(moving.args) & changing
        is_fixed = changing.isdisjoint(value for index in others for value in index_inputs(index))
        return moving is level.counter and not column.axes and is_fixed and line_along(access, along) is not None

    groups: dict[object, list[ir.Load | ir.Store]] = {}
    for node in (node for node in nodes if isinstance(node, ir.Load | ir.Store) and node.indices):
        groups.setdefault(node if node.memory.mode is ir.Mode.IN else node.memory, []).append(node)
    return [group for group in groups.values() if steps_along(group[0]) and len({a.indices for a in group}) == 1]


def _is_private(
    store: ir.Store, accesses: Sequence[ir.Load | ir.Store], axes: Sequence[Axis], defined: set[Value]
) -> bool:
    """Whether no two positions of the tile touch one cell of the store's memory, other than to set a flag."""

    def position(index: Value) -> tuple[Axis, analysis.Polynomial] | None:
        while isinstance(index, ir.Map) and index.op == "where" and (ir.constant(index.args[2]) or 0) < 0:
            index = index.args[1]
        form = direct_form(index)
        return (
            (form.unit_axis, form.offset)
            if form and form.unit_axis and defined.isdisjoint(form.offset.values)
            else None
        )

    others = [access for access in accesses if access.memory is store.memory]
    columns = [set(map(position, column)) for column in zip(*(access.indices for access in others), strict=True)]
    apart = {only[0] for column in columns if len(column) == 1 for only in column if only}
    is_flag = all(analysis.set_the_same_flag(store, other) for other in others)
    return is_flag or (apart.issuperset(axes) and not store.memory.mode.adds)


def _streams(access: ir.Load | ir.Store, along: Axis, around: Sequence[ir.Region]) -> bool:
    """Whether each step takes another row. Memory serves whole rows much faster than their strips."""
    line, loops = line_along(access, along), [region for region in around if isinstance(region, ir.Loop)]
    if line is None or line.place < len(access.indices) - 1:
        return False
    sources = analysis.Dependence(tuple(loops[-1:])).of(access.indices[:-1])
    return not sources.isdisjoint(ir.bound_inside(loops[-1]))
