"""Works out a function of several tables for every index ahead, so that one lookup at a loaded index gives it.

Each lookup in a large table misses the cache, and a graph has many more edges than nodes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Load, Map, Node, Program, Value, call
from tilewheel.passes.steps import host_of, make_launch, replace_launches, scratch_like, with_arguments

_FEWEST_LOOKUPS, _LOOKUPS_A_CELL, _MOST_BYTES = 1 << 21, 4, 48 << 20


@dataclass(frozen=True)
class _Function:
    """Of nothing but lookups at one index in tables of one length, and of the call's scalars."""

    value: Value
    index: Value
    length: Value
    nodes: frozenset[Value]
    """That lead from the lookups to the value, with both."""


def join_lookups(sequence: ir.Sequence) -> ir.Sequence:
    def join(launch: ir.Launch) -> Sequence[Node] | None:
        program = launch.program
        host, uniform = host_of(program)
        if (found := _largest_function(program, uniform)) is None:
            return None
        value, indices = found.value, analysis.without_exact_casts(found.index)
        table = scratch_like(value.name or "joined", value.dtype, [found.length], value.location)

        def look_up(node: Node, original: Node) -> Sequence[Node] | None:
            new = ir.Builder(node.location)
            return new.giving(new.load(table, found.index)) if original is value else None

        def joined() -> None:
            host.emit(ir.Allocate(table, location=table.location))
            host.emit(_filling(program, found, table))
            host.emit(make_launch(program, ir.rewrite(program, look_up).grid, program.prelude, keeps=program.operands))

        assert isinstance(indices, Load)
        count = functools.reduce(operator.mul, (extent.to(ir.i64) for extent in indices.memory.extents))
        pays = count >= call("maximum", found.length.to(ir.i64) * _LOOKUPS_A_CELL, _FEWEST_LOOKUPS)
        whole = ir.Launch(program, program.operands, program.dims, program.scalars, location=launch.location)
        host.branch(pays & (found.length <= _MOST_BYTES // value.dtype.bytes), joined, lambda: host.nodes.append(whole))
        return with_arguments(host.nodes, launch)

    return replace_launches(sequence, join)


def _largest_function(program: Program, uniform: Collection[Value]) -> _Function | None:
    """The last that takes the place of two lookups or more."""
    found: dict[Value, _Function] = {}
    for node in ir.nodes_of(program.grid.body, Load, Map):
        if isinstance(node, Load):
            if _is_lookup(node, uniform):
                found[node] = _Function(node, node.indices[0], node.memory.extents[0], frozenset([node]))
            continue
        args = [found.get(arg) for arg in ir.inputs(node) if arg not in uniform]
        if len({arg and (arg.index, arg.length) for arg in args}) == 1 and args[0] and node.axes == args[0].value.axes:
            nodes = frozenset([node]).union(*(arg.nodes for arg in args if arg))
            found[node] = _Function(node, args[0].index, args[0].length, nodes)
    users = ir.users(program)

    def saves_lookups(each: _Function) -> bool:
        is_closed = all(each.nodes.issuperset(users[node]) for node in each.nodes - {each.value})
        return is_closed and len({node.memory for node in each.nodes if isinstance(node, Load)}) > 1

    return next(filter(saves_lookups, reversed(found.values())), None)


def _is_lookup(load: Load, uniform: Collection[Value]) -> bool:
    if not (analysis.is_copy(load) and len(load.indices) == 1 and load.fill is None):
        return False
    index = analysis.without_exact_casts(load.indices[0])
    if not (isinstance(index, Load) and analysis.is_copy(index) and index.indices):
        return False
    return all(extent in uniform for extent in (*load.memory.extents, *index.memory.extents))


def _filling(program: Program, found: _Function, table: ir.Scratch) -> ir.Launch:
    new, axis = ir.Builder(program.location), ir.Axis("cell", 0)
    zero = new.const(0)
    with new.inside() as scope:
        at, own = new.index(axis), dict[Value, Value]()
        for node in (node for node in ir.nodes_of(program.grid.body, Load, Map) if node in found.nodes):
            if isinstance(node, Load):
                own[node] = new.load(node.memory, at)
            elif isinstance(node, Map):
                own[node] = new.emit(replace(node, args=tuple(own.get(x, x) for x in node.args), axes=(axis,)))
        new.store(table, [at], own[found.value])
    grid = ir.Grid((ir.Tiles(axis, zero, found.length),), tuple(scope.nodes), location=program.grid.location)
    return make_launch(program, grid, (*program.prelude, *new.nodes))
