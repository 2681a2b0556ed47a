"""Takes an axis off a block's values, by writing them out for each of a few positions along it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Axis, Carry, If, Loop, Merge, Node, Reduce, Value
from tilewheel.passes.simplify import simplify


def unroll_axis(program: ir.Program, axis: Axis) -> ir.Program | None:
    """For a whole axis or one of the grid, of fixed length. None if something needs its tiles."""
    grid, new = program.grid, ir.Builder(program.grid.location)
    level = ir.tile_levels(program).get(axis)
    start, stop = map(ir.constant, ir.bounds(level)) if level else (0, axis.size)
    if start is None or stop is None or stop <= start or level not in (None, *grid.levels):
        return None
    if not _can_lose(grid.body, axis):
        return None
    _Positions(new, axis, [new.const(place) for place in range(start, stop)]).block(grid.body)
    grid = replace(grid, levels=tuple(other for other in grid.levels if other is not level), body=tuple(new.nodes))
    return simplify(replace(program, grid=grid))


def unroll_components(program: ir.Program) -> ir.Program:
    """Writes out the few coordinates over which pairs of points are summed, so that no lanes are spent on them."""
    pairs = (node for node in ir.nodes_of(program, Reduce) if len(node.axes) > 1)
    for axis in dict.fromkeys(axis for node in pairs for axis in node.over if axis.extent and axis.size in (2, 3)):
        program = unroll_axis(program, axis) or program
    return program


def as_range(new: ir.Builder, loop: Loop) -> Loop | None:
    """A loop over open tiles as the `range` that it is when they have one element."""
    level = loop.over
    if not isinstance(level, ir.Tiles) or level.axis.size or not _can_lose(loop.body, level.axis):
        return None
    counter, step = new.variable(level.axis.name, ir.i32), new.const(1)
    with new.inside() as scope:
        positions = _Positions(new, level.axis, [counter])
        positions.block(loop.body)
    carries = tuple(replace(carry, update=positions.of(carry.update)[0]) for carry in loop.carries)
    return Loop(ir.Range(counter, level.start, level.stop, step), carries, tuple(scope.nodes), location=loop.location)


def _can_lose(block: ir.Block, axis: Axis) -> bool:
    def is_simple(node: Node) -> bool:
        if isinstance(node, Reduce) and axis in node.over:
            return ir.REDUCTIONS[node.op].result is None and (node.dtype.bits >= 32 or node.dtype is ir.boolean)
        if isinstance(node, ir.Const | ir.Index | ir.Map | ir.Load | ir.Store | Reduce | Loop | If):
            return not any(isinstance(level, ir.Tiles) and level.parent is axis for level in ir.levels(node))
        return axis not in ir.union_axes((*ir.inputs(node), *ir.results(node)))

    return all(map(is_simple, ir.walk(block)))


class _Positions:
    def __init__(self, new: ir.Builder, axis: Axis, places: Sequence[Value]) -> None:
        self._new, self._axis, self._places = new, axis, places
        self._copies: list[dict[Value, Value]] = [{} for _ in places]

    def of(self, value: Value) -> list[Value]:
        """A value for each position, or one for all."""
        return [copies.get(value, value) for copies in self._copies[: None if self._axis in value.axes else 1]]

    def _note(self, value: Value, parts: Sequence[Value]) -> None:
        for place, copies in enumerate(self._copies):
            copies[value] = parts[place % len(parts)]

    def _without(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in axes if axis is not self._axis)

    def _variables(self, variable: ir.Variable) -> list[ir.Variable]:
        parts = [replace(variable, axes=self._without(variable.axes)) for _ in self.of(variable)]
        self._note(variable, parts)
        return parts

    def block(self, nodes: Iterable[Node]) -> None:
        new = self._new
        for node in nodes:
            new.location = node.location
            if isinstance(node, Loop | If):
                new.emit(self._loop(node) if isinstance(node, Loop) else self._branch(node))
            elif isinstance(node, Value):
                self._note(node, self._values(node))
            else:
                is_along = self._axis in ir.union_axes(ir.inputs(node))
                new.nodes.extend(ir.substitute(node, copies) for copies in self._copies[: None if is_along else 1])

    def _values(self, node: Value) -> Sequence[Value]:
        new, places, axes = self._new, self._places, self._without(node.axes)
        if isinstance(node, ir.Index) and node.axis is self._axis:
            return places if node.axes else [places[0] if node.part == "start" else new.value(places[-1] + 1)]
        if isinstance(node, Reduce) and self._axis in node.over:
            joined = functools.reduce(functools.partial(new.map, ir.REDUCTIONS[node.op].combine), self.of(node.source))
            return [new.reduce(node.op, joined, *self._without(node.over), name=node.name)]
        parts = [ir.substitute(node, copies) for copies in self._copies[: len(self.of(node))]]
        if isinstance(node, ir.Map) and node.op == "broadcast":
            return [new.broadcast(ir.inputs(part)[0], axes) for part in parts]
        return [new.emit(replace(part, axes=axes)) for part in parts]

    def _inside(self, block: ir.Block) -> ir.Block:
        with self._new.inside() as scope:
            self.block(block)
        return tuple(scope.nodes)

    def _loop(self, loop: Loop) -> Loop:
        insides = [self._variables(carry.inside) for carry in loop.carries]
        body, level = self._inside(loop.body), ir.substitute(replace(loop, carries=()), self._copies[0]).over
        if isinstance(level, ir.While):
            level = ir.While(insides[[carry.inside for carry in loop.carries].index(level.condition)][0])
        carries = (
            map(Carry, own, self.of(carry.initial), self.of(carry.update), self._variables(carry.result))
            for carry, own in zip(loop.carries, insides, strict=True)
        )
        return Loop(level, tuple(carry for parts in carries for carry in parts), body, location=loop.location)

    def _branch(self, node: If) -> If:
        then, otherwise = self._inside(node.then), self._inside(node.otherwise)
        parts = (map(Merge, self._variables(m.result), self.of(m.then), self.of(m.otherwise)) for m in node.merges)
        merges = tuple(merge for each in parts for merge in each)
        return If(self.of(node.condition)[0], then, otherwise, merges, location=node.location)
