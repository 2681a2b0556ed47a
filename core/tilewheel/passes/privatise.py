"""Has each instance add into shared memory first, where `+=` at loaded indices meets in few cells."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Node, Program, Range, Store, Tiles, Value, call
from tilewheel.passes.simplify import simplify
from tilewheel.passes.widen import widen_range


@dataclass(frozen=True)
class Privatised:
    program: Program
    levels: Sequence[Tiles | Range]
    """Those of the original grid whose steps now share a copy."""
    limits: Mapping[Value, int]
    """The most that the operand's extents may be, if they arrive at the launch."""


def privatise_scatter(program: Program, room: int, run: int) -> Privatised | None:
    """Each instance takes about `run` steps of the last one or two levels, with a copy of up to `room` bytes."""
    outer, level = list(program.grid.levels[:-1]), next(reversed(program.grid.levels), None)
    if not isinstance(level, Tiles) or level.axis.size or not (memory := _scattered(program, level.axis)):
        return None
    stores = ir.accesses(program, memory)
    # A batch of histograms needs a copy of only the instance's own.
    counters = {each.counter for each in outer if isinstance(each, Range)}
    columns = enumerate(zip(*(store.indices for store in stores), strict=True))
    kept = {place: column[0] for place, column in columns if len(set(column)) == 1 and column[0] in counters}
    for rows in (each for each in outer[-1:] if ir.level_variable(each) not in kept.values()):
        # Several narrow rows can then share a tile.
        if widened := widen_range(program, rows):
            return privatise_scatter(widened, room, run)
    extents = {place: extent for place, extent in enumerate(memory.extents) if place not in kept}
    cells = room // memory.dtype.bytes
    shape = tuple(cells if (size := ir.constant(extent)) is None else size for extent in extents.values())
    if not 0 < math.prod(shape) <= cells:
        return None
    new, prelude = ir.Builder(program.location), ir.Builder(program.location)
    sizes = tuple(map(prelude.const, shape))
    copy = ir.Shared(f"{memory.name}_copy", memory.dtype, ir.Mode.INOUT, shape, sizes, memory.location)

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Store) and node.memory is memory):
            return None
        at, axes = tuple(node.indices[place] for place in extents), ir.union_axes(node.indices)
        return [ir.Atomic("add", copy, at, (node.value,), True, dtype=memory.dtype, axes=axes, location=node.location)]

    first = 1 + max(axis.order for axis in (*ir.tile_levels(program), *ir.union_axes(ir.nodes_of(program, Value))))
    part = ir.Axis("part", first, run)
    at = [new.index(ir.Axis("cell", first + 1 + k, *pair)) for k, pair in enumerate(zip(shape, sizes, strict=True))]
    new.store(copy, at, new.const(0, memory.dtype))
    steps = Tiles(level.axis, new.index(part, "start"), new.index(part, "stop"), part)
    loop = ir.Loop(steps, (), ir.rewrite_block(program.grid.body, rule), location=program.location)
    merged = [
        each for each in outer[-1:] if analysis.has_any_tiles(each) and ir.level_variable(each) not in kept.values()
    ]
    for rows in merged:
        band = prelude.map("maximum", call("floordiv", run, call("maximum", level.stop - level.start, 1)), 1)
        outer[-1] = Range(top := new.variable("band", ir.i32), rows.start, rows.stop, band)
        bottom = new.cast(call("minimum", top.to(ir.i64) + band.to(ir.i64), rows.stop.to(ir.i64)), ir.i32)
        loop = ir.Loop(replace(rows, start=top, stop=bottom), (), (loop,), location=program.location)
    new.emit(loop)
    total = new.load(copy, *at)
    # Most cells of a large copy may have been left alone.
    at[0] = new.map("where", call("ne", total, 0), at[0], -1)
    indices = dict(zip(extents, at, strict=True)) | kept
    new.store(memory, [indices[place] for place in sorted(indices)], total, padded=True)
    grid = replace(program.grid, levels=(*outer, Tiles(part, level.start, level.stop)), body=tuple(new.nodes))
    private = replace(program, shared=(copy,), prelude=(*program.prelude, *prelude.nodes), grid=grid)
    limits = {extent: cells for extent in extents.values() if ir.constant(extent) is None}
    return Privatised(simplify(private), (*merged, level), limits)


def _scattered(program: Program, axis: ir.Axis) -> ir.Memory | None:
    """One that is added to at loaded indices, which differ along `axis`."""
    if analysis.beyond_tiles(program) or ir.exclusive_operands(program):
        return None
    tiles = {ir.level_variable(level) for level in program.grid.levels}
    found = (
        store.memory
        for store, keys in analysis.scatters(program).items()
        if store.memory.dtype.bits >= 32 and axis in ir.union_axes(keys)
        if tiles.issuperset(ir.union_axes(store.indices))
    )
    return next(found, None)
