"""Runs a loop or a branch again for each tile of a streamed axis, where positions along that never meet inside it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, If, Index, Loop, Node, Value


class Retiling(ir.Clone):
    """Copies nodes to run along `tiles` in place of other axes. The bounds of a tile stay those of the old one."""

    def __init__(self, tiles: Mapping[Axis, Axis], values: Mapping[Value, Value]) -> None:
        super().__init__({**tiles, **{old: new for old, new in values.items() if new is not old}})
        self._tiles = tiles

    def node(self, node: Node) -> Node:
        if isinstance(node, Index) and node.part != "lanes" and node.axis in self._tiles:
            copy = self.copies[node] = replace(node)
            return copy
        return super().node(node)


def can_rerun(region: Loop | If, streamed: Collection[Axis]) -> bool:
    """Whether it only computes, has just one of the streamed axes, and treats each position along that by itself."""
    nodes = list(ir.walk([region]))
    axes = ir.union_axes(value for node in nodes for value in (*ir.inputs(node), *ir.results(node)))
    return sum(axis in streamed for axis in axes) == 1 and all(_is_repeatable(node, streamed) for node in nodes)


def _is_repeatable(node: Node, streamed: Collection[Axis]) -> bool:
    if crossed := ir.crossed(node):
        return not any(axis in streamed for axis in crossed)
    return isinstance(node, Loop | If) or analysis.is_pure(node)


def without_axis(region: Loop | If, axis: Axis, replacements: Mapping[Value, Value]) -> Node:
    """The region less the values that have `axis`, reading the replacements."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if isinstance(node, Loop):
            return [replace(node, carries=tuple(carry for carry in node.carries if axis not in carry.inside.axes))]
        if isinstance(node, If):
            return [replace(node, merges=tuple(merge for merge in node.merges if axis not in merge.result.axes))]
        return [] if isinstance(node, Value) and axis in node.axes else None

    return ir.rewrite_block((region,), rule, replacements)[0]
