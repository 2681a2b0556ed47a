"""Fills whole tiles from values of one axis, which would take only the first row of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis, Builder, Const, Index, Load, Map, Node, Program, Reduce, Store, Tiles, Value

from tilewheel_tensix.chips import TILE, Settings, tiles_in

_ROWS_AT_ONCE = 4
"""What one instruction of the vector engine covers."""


@dataclass(frozen=True)
class _Line:
    """An axis of fixed bounds that no value has beside another."""

    axis: Axis
    start: int
    stop: int
    level: Tiles | None

    @property
    def count(self) -> int:
        """Of rows."""
        return tiles_in(self.stop - self.start)

    @property
    def is_ragged(self) -> bool:
        return bool((self.stop - self.start) % TILE)


def pack_densely(program: Program, settings: Settings) -> Program:
    """Such an axis becomes two, of rows and of 32 columns, if a core would otherwise get several tiles of it."""
    for axis in ir.union_axes(ir.nodes_of(program, Value)):
        line = _line(program, axis)
        if line and (size := _rows_in_a_tile(program, line, settings)) > 1:
            program = _packed(program, line, size)
    return program


def _line(program: Program, axis: Axis) -> _Line | None:
    levels = ir.tile_levels(program)
    level = levels.get(axis)
    start, stop = map(ir.constant, ir.bounds(level)) if level else (0, axis.size)
    if start is None or stop is None or any(each.parent is axis for each in levels.values()):
        return None
    line = _Line(axis, int(start), int(stop), level)
    # The last row's indices must not wrap.
    return line if stop <= ir.MAX_EXTENT - TILE and all(_can_pack(node, line) for node in ir.walk(program)) else None


def _can_pack(node: Node, line: _Line) -> bool:
    axis = line.axis
    if any(axis in value.axes and len(value.axes) > 1 for value in (*ir.results(node), *ir.bound_inside(node))):
        return False
    if isinstance(node, Store) and axis in (axes := ir.union_axes(node.indices)):
        return axes == (axis,) and (not line.is_ragged or _ends_with(node, line))
    has_axis = isinstance(node, Value) and any(axis in value.axes for value in (node, *ir.inputs(node)))
    return not has_axis or isinstance(node, Const | Index | Map | Load | Reduce)


def _ends_with(store: Store, line: _Line) -> bool:
    """Whether the rest of the last row lies outside the memory, where writes are dropped."""
    form, extent = analysis.affine(store.indices[-1]), ir.constant(store.memory.extents[-1])
    if not (form and form.unit_axis is line.axis) or extent is None:
        return False
    return form.offset.constant is not None and line.stop + form.offset.constant >= extent


def _rows_in_a_tile(program: Program, line: _Line, settings: Settings) -> int:
    if line.level is None:
        return line.count
    if given := line.axis.size or settings.tiles.get(line.axis.name):
        return 0 if given % TILE else min(given // TILE, line.count)
    others = math.prod(passes.most_steps(program, x, TILE) for x in program.grid.levels if x is not line.level)
    cores = math.prod(settings.cores) // max(others, 1) if line.level in program.grid.levels else 1
    share = -(-line.count // max(cores, 1))
    return min(TILE, -(-share // _ROWS_AT_ONCE) * _ROWS_AT_ONCE) if share > 1 else 0


def _packed(program: Program, line: _Line, size: int) -> Program:
    axis, constants = line.axis, Builder(program.location)
    order = 1 + max(each.order for each in ir.union_axes(ir.nodes_of(program, Value)))
    count = constants.const(line.count)
    rows = Axis(f"{axis.name}_row", order, size, None if line.level else count)
    both = rows, Axis(f"{axis.name}_column", order + 1, TILE, constants.const(TILE))
    level = Tiles(rows, constants.const(0), count)
    variables = {
        each: replace(each, axes=both)
        for node in ir.nodes_of(program, ir.Loop, ir.If)
        for each in (*ir.bound_inside(node), *ir.results(node))
        if axis in each.axes
    }

    def place(new: Builder, part: Value, column: Value | None = None) -> Value:
        first = part * TILE + line.start if line.start else part * TILE
        return new.value(first + column if column else first)

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        new = Builder(node.location)
        if isinstance(node, Index) and node.axis is axis:
            found = place(new, new.index(rows, node.part), new.index(both[1]) if node.part == "lanes" else None)
            return new.giving(new.map("minimum", found, line.stop) if node.part == "stop" else found)
        if isinstance(node, Reduce) and axis in node.over:
            source = node.source
            if line.is_ragged:
                identity = new.const(ir.REDUCTIONS[node.op].identity(node.dtype), node.dtype)
                source = new.map("where", place(new, *map(new.index, both)) < line.stop, source, identity)
            return new.giving(new.reduce(node.op, source, *both, name=node.name))
        if isinstance(node, ir.Loop | ir.If):
            return [_with_level(ir.Clone(variables), node, axis, level)]
        return [replace(node, axes=both)] if isinstance(node, Value) and axis in node.axes else None

    grid = ir.map_blocks(program.grid, lambda body: ir.rewrite_block(body, rule, variables))
    grid = replace(grid, levels=tuple(level if each is line.level else each for each in grid.levels))
    return passes.hoist_uniform(replace(program, prelude=(*program.prelude, *constants.nodes), grid=grid))


def _with_level(copy: ir.Clone, region: ir.Loop | ir.If, axis: Axis, level: Tiles) -> Node:
    if isinstance(region, ir.If):
        return replace(region, merges=copy(region.merges))
    is_own = isinstance(region.over, Tiles) and region.over.axis is axis
    return replace(region, over=level if is_own else region.over, carries=copy(region.carries))
