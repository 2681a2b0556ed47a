"""Puts copies at the edges of regions, as leaving SSA needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Node, Value


def copy_carries(program: ir.Program) -> ir.Program:
    """Gives each carry and merge tiles that nothing else reads, so that a backend can put them where it likes."""

    def copy(new: ir.Builder, value: Value) -> Value:
        return new.copy(value) if value.axes else value

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        first, second = ir.Builder(node.location), ir.Builder(node.location)
        if isinstance(node, ir.Loop):
            carries = tuple(
                replace(c, initial=copy(first, c.initial), update=copy(second, c.update)) for c in node.carries
            )
            return [*first.nodes, replace(node, carries=carries, body=(*node.body, *second.nodes))]
        if isinstance(node, ir.If):
            merges = tuple(
                replace(m, then=copy(first, m.then), otherwise=copy(second, m.otherwise)) for m in node.merges
            )
            arms = (*node.then, *first.nodes), (*node.otherwise, *second.nodes)
            return [replace(node, then=arms[0], otherwise=arms[1], merges=merges)]
        return None

    return ir.rewrite(program, rule)
