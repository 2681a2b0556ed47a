"""Runs a loop or a branch again for each tile of a streamed axis, where positions along that never meet inside it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Axis, Carry, Dot, If, Index, Loop, Merge, Node, Reduce, Scan, Value, Variable

from tilewheel_simt.passes import is_copy


def with_axes(value: Value, new: Mapping[Axis, Axis]) -> Value:
    """A copy that runs along the `new` axes. A tile's bounds stay those of the old one."""

    def renamed(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(new.get(axis, axis) for axis in axes)

    value = replace(value, axes=renamed(value.axes))
    match value:
        case Index(axis, "lanes"):
            return replace(value, axis=new.get(axis, axis))
        case Reduce(over=axes):
            return replace(value, over=renamed(axes))
        case Scan(over=axis) | Dot(over=axis):
            return replace(value, over=new.get(axis, axis))
    return value


def can_rerun(region: Loop | If, streamed: Collection[Axis]) -> bool:
    """Whether it only computes, has just one of the streamed axes, and treats each position along that by itself."""
    nodes = list(ir.walk([region]))
    axes = ir.union_axes(value for node in nodes for value in (*ir.inputs(node), *ir.results(node)))
    return sum(axis in streamed for axis in axes) == 1 and all(_is_repeatable(node, streamed) for node in nodes)


def _is_repeatable(node: Node, streamed: Collection[Axis]) -> bool:
    if isinstance(node, Reduce):
        return not any(axis in streamed for axis in node.over)
    if isinstance(node, Scan | Dot):
        return node.over not in streamed
    return isinstance(node, ir.Const | Index | ir.Map | Loop | If) or is_copy(node)


class Rerun:
    """Copies regions with `tile` in place of `axis`, or for None without the values that have `axis`.

    `outer` gives the copy of a value from outside.
    """

    def __init__(self, axis: Axis, tile: Axis | None, outer: Callable[[Value], Value]) -> None:
        self.copies: dict[Value, Value] = {}
        self._axes = {axis: tile} if tile else {}
        self._dropped = None if tile else axis
        self._own_axes: dict[Axis, Axis] = {}
        self._outer = outer

    def region(self, region: Loop | If) -> Node:
        return self._loop(region) if isinstance(region, Loop) else self._branch(region)

    def _keeps(self, value: Value) -> bool:
        return self._dropped not in value.axes

    def _copy_of(self, value: Value) -> Value:
        return self.copies.get(value) or self._outer(value)

    def _define(self, value: Value) -> Value:
        copy = ir.substitute(value, {arg: self._copy_of(arg) for arg in ir.inputs(value)})
        if isinstance(copy, Index):
            copy = replace(copy, axis=self._own_axes.get(copy.axis, copy.axis))
        self.copies[value] = with_axes(copy, self._axes | self._own_axes)
        return self.copies[value]

    def _variable(self, variable: Variable) -> Variable:
        copy = self._define(variable)
        assert isinstance(copy, Variable)
        return copy

    def _block(self, block: ir.Block) -> ir.Block:
        nodes: list[Node] = []
        for node in block:
            if isinstance(node, Loop | If):
                nodes.append(self.region(node))
            elif isinstance(node, Value) and self._keeps(node):
                nodes.append(self._define(node))
        return tuple(nodes)

    def _level(self, level: ir.Level) -> ir.Level:
        bounds = tuple(map(self._copy_of, ir.bounds(level)))
        if isinstance(level, ir.Tiles):
            axis = self._own_axes[level.axis] = replace(level.axis)
            return ir.Tiles(axis, bounds[0], bounds[1], level.parent and self._own_axes.get(level.parent, level.parent))
        if isinstance(level, ir.Range):
            return ir.Range(self._variable(level.counter), *bounds)
        assert isinstance(level, ir.While), "a `threads` loop has effects, or else is dead"
        condition = self.copies[level.condition]
        assert isinstance(condition, Variable)
        return ir.While(condition)

    def _loop(self, loop: Loop) -> Loop:
        insides = {carry: self._variable(carry.inside) for carry in loop.carries if self._keeps(carry.inside)}
        level, body = self._level(loop.over), self._block(loop.body)
        carries = tuple(
            Carry(inside, self._copy_of(carry.initial), self._copy_of(carry.update), self._variable(carry.result))
            for carry, inside in insides.items()
        )
        return replace(loop, over=level, carries=carries, body=body)

    def _branch(self, branch: If) -> If:
        then, otherwise = self._block(branch.then), self._block(branch.otherwise)
        merges = tuple(
            Merge(self._variable(merge.result), self._copy_of(merge.then), self._copy_of(merge.otherwise))
            for merge in branch.merges
            if self._keeps(merge.result)
        )
        return replace(branch, condition=self._copy_of(branch.condition), then=then, otherwise=otherwise, merges=merges)
