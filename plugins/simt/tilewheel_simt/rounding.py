"""Finds the values whose last bits a later rounding hides, so that a quicker function may compute them."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import ir
from tilewheel.ir import Dot, Map, Node, Value

_JUMPS = ("floor", "ceil", "floordiv", "mod", "bitcast")
"""Operations that turn a small error in an argument into a large one."""


def is_rounding(value: Node) -> bool:
    """Whether it is a conversion to f16 or bf16."""
    return isinstance(value, Map) and value.op == "cast" and value.dtype.is_float and value.dtype.bits == 16


def rough_values(program: ir.Program) -> set[Value]:
    """The values that are seen only after rounding to 16 bits, or that a dot takes so rounded."""
    sources: dict[Node, Sequence[Value]] = {}
    pending: list[Value] = []
    for node in ir.walk(program):
        if isinstance(node, ir.Loop):
            for carry in node.carries:
                sources[carry.inside] = sources[carry.result] = (carry.initial, carry.update)
        elif isinstance(node, ir.If):
            sources.update({merge.result: (merge.then, merge.otherwise) for merge in node.merges})
        elif not isinstance(node, Value) or not node.dtype.is_float or isinstance(node, ir.Atomic):
            pending += ir.inputs(node)
        elif isinstance(node, Map) and node.op in _JUMPS:
            pending += node.args
        elif not is_rounding(node):
            sources[node] = ir.inputs(node)
    exact: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in exact:
            exact.add(value)
            pending += sources.get(value, ())
    sides = [side for node in ir.nodes_of(program, Dot) for side in (node.left, node.right)]
    exact -= {ir.inputs(side)[0] for side in sides if is_rounding(side)}
    return {node for node in ir.nodes_of(program, Map) if node not in exact}
