"""Turns `(a[m, k] * b[k]).sum(k)` into a dot, which reads the side that its rows share less often."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Node, Value
from tilewheel.passes.simplify import simplify


def find_dots(program: ir.Program, is_read_in_place: Callable[[ir.Load, Axis], bool]) -> ir.Program:
    """Between two matrices, each element is used often enough to pay for a computed side. A vector needs loads."""
    users = ir.users(program)

    def is_loaded(side: Value, axis: Axis) -> bool:
        load = analysis.without_exact_casts(side)
        return isinstance(load, ir.Load) and is_read_in_place(load, axis) and len(users[load]) == len(users[side]) == 1

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, ir.Reduce) and isinstance(original, ir.Reduce) and node.op == "sum"):
            return None
        match _term(original.source), original.over, _term(node.source):
            case ir.Map("mul", (left, right)) as product, [axis], ir.Map("mul", sides):
                is_matrix = bool(node.axes) and set(left.axes) & set(right.axes) == {axis}
                is_alone = len(users[product]) == len(users[original.source]) == 1
                is_open = all(each.size is None for each in product.axes) and product.axes == node.source.axes
                pays = all(len(side.axes) > 1 for side in sides) or (is_loaded(left, axis) and is_loaded(right, axis))
                if is_matrix and is_alone and is_open and pays and node.dtype.is_float:
                    new = ir.Builder(node.location)
                    return new.giving(new.dot(sides[0], sides[1], axis))
        return None

    return simplify(ir.rewrite(program, rule))


def find_matrix_products(program: ir.Program) -> ir.Program:
    """Only those between two matrices, with sides as narrow as they came, which is what a matrix unit takes."""

    def narrow(node: Node, _: Node) -> Sequence[Node] | None:
        if not isinstance(node, ir.Dot):
            return None
        left, right = map(analysis.without_exact_casts, (node.left, node.right))
        is_half = left.dtype is right.dtype and left.dtype in (ir.f16, ir.bf16) and node.dtype is ir.f32
        is_same = (left.axes, right.axes) == (node.left.axes, node.right.axes)
        return [replace(node, left=left, right=right)] if is_half and is_same else None

    found = find_dots(program, lambda *_: False)
    return simplify(ir.rewrite(found, narrow)) if ir.nodes_of(found, ir.Dot) else program


def _term(value: Value) -> Value:
    """A step of a loop that has become tiles adds its term to zero."""
    match value:
        case ir.Map("add", (ir.Const(0), term) | (term, ir.Const(0))):
            return term
    return value
