"""Works out a costly tile that depends only on its indices once for the call, as a transform's twiddles can be."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewheel import ir
from tilewheel.ir import Axis, Map, Node, Program, Value
from tilewheel.passes.steps import host_of, make_launch, replace_launches, scratch_like, with_arguments

_COSTLY = ("sin", "cos", "exp", "exp2", "log", "log2", "pow", "tanh", "erf")
_CELLS = range(256, (1 << 18) + 1)
"""A larger table would not stay in a cache."""


def tabulate(sequence: ir.Sequence) -> ir.Sequence:
    def change(launch: ir.Launch) -> Sequence[Node] | None:
        program, lengths = launch.program, _fixed_lengths(launch.program)
        if not (values := _worth_a_table(program, lengths)):
            return None
        host, _ = host_of(program)
        tables = {
            value: scratch_like(
                value.name or "table", value.dtype, [host.const(lengths[x]) for x in value.axes], value.location
            )
            for value in values
        }
        host.nodes.extend(ir.Allocate(table, location=table.location) for table in tables.values())
        for axes in dict.fromkeys(value.axes for value in values):
            host.emit(_filling(program, {value: tables[value] for value in values if value.axes == axes}))

        def rule(node: Node, original: Node) -> Sequence[Node] | None:
            if not (isinstance(original, Value) and original in tables):
                return None
            new = ir.Builder(node.location)
            return new.giving(new.load(tables[original], *map(new.index, original.axes)))

        host.emit(make_launch(program, ir.rewrite(program, rule).grid, program.prelude, keeps=program.operands))
        return with_arguments(host.nodes, launch)

    return replace_launches(sequence, change)


def _fixed_lengths(program: Program) -> dict[Axis, int]:
    whole = {axis: axis.size for axis in ir.union_axes(ir.nodes_of(program, Value)) if axis.extent}
    tiled = {axis: ir.constant(x.stop) for axis, x in ir.tile_levels(program).items() if ir.constant(x.start) == 0}
    return {axis: length for axis, length in (whole | tiled).items() if length}


def _worth_a_table(program: Program, lengths: Mapping[Axis, int]) -> list[Value]:
    """The last costly values of each chain of such. Any number of instances must need them."""
    if all(ir.constant(level.stop) is not None for level in program.grid.levels):
        return []
    fixed, costly = {*program.dims, *program.scalars, *program.prelude}, dict[Value, None]()
    for node in ir.nodes_of(program.grid.body, ir.Const, ir.Index, Map):
        is_lanes = not isinstance(node, ir.Index) or node.part == "lanes"
        if is_lanes and fixed.issuperset(ir.inputs(node)) and lengths.keys() >= set(node.axes):
            fixed.add(node)
            if isinstance(node, Map) and (node.op in _COSTLY or not costly.keys().isdisjoint(node.args)):
                costly[node] = None
    users = ir.users(program)
    last = [value for value in costly if not all(user in costly for user in users[value])]
    return [x for x in last if len(x.axes) == 2 and math.prod(lengths[axis] for axis in x.axes) in _CELLS]


def _filling(program: Program, tables: Mapping[Value, ir.Scratch]) -> ir.Launch:
    new, (first, *_) = ir.Builder(program.location), tables.items()
    axes = {axis: Axis(axis.name, axis.order) for axis in first[0].axes}
    zero, sizes = new.const(0), [new.const(ir.constant(extent) or 0) for extent in first[1].extents]
    levels = tuple(ir.Tiles(axis, zero, size) for axis, size in zip(axes.values(), sizes, strict=True))
    with new.inside() as scope:
        copy = ir.Clone(axes)
        new.nodes.extend(copy.block(ir.needed(tuple(ir.nodes_of(program.grid.body, ir.Const, ir.Index, Map)), tables)))
        for value, table in tables.items():
            new.store(table, map(new.index, axes.values()), copy(value))
    grid = ir.Grid(levels, tuple(scope.nodes), location=program.grid.location)
    return make_launch(program, grid, (*program.prelude, *new.nodes))
