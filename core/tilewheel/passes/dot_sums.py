"""Changes what a dot adds its products to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Dot, Loop, Map, Node, Value
from tilewheel.passes.simplify import remove_dead_code


def separate_addends(program: ir.Program, which: Callable[[Dot], bool]) -> ir.Program:
    """Those dots sum their own products first, for a matrix unit whose running sums are short of bits."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Dot) and node.addend and which(node)):
            return None
        new = ir.Builder(node.location)
        return new.giving(new.map("add", node.addend, new.emit(replace(node, addend=None, name="")), name=node.name))

    return ir.rewrite(program, rule)


def join_dot_scales(program: ir.Program, which: Callable[[Dot], bool]) -> ir.Program:
    """In `dot * a * b`, multiplies the scales first, which costs less wherever one holds for many elements."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Map) and node.op == "mul"):
            return None
        for inner, second in (node.args, node.args[::-1]):
            for dot, first in (inner.args, inner.args[::-1]) if isinstance(inner, Map) and inner.op == "mul" else ():
                if isinstance(dot, Dot) and which(dot) and all(set(x.axes) < set(dot.axes) for x in (first, second)):
                    return ir.Builder(node.location).giving(dot * (first * second))
        return None

    return remove_dead_code(ir.rewrite(program, rule))


def chain_dot_loops(program: ir.Program) -> ir.Program:
    """A loop of dots whose sum is added to another product starts from that product, so that one tile holds both."""
    users, later = ir.users(program), analysis.Dependence(program).on(ir.nodes_of(program, Dot))
    chained: dict[Node, tuple[Loop, int]] = {}
    for block in (block for region in ir.walk(program) for block in ir.blocks(region)):
        for loop in reversed([node for node in block if isinstance(node, Loop) and _only_sums_dots(node)]):
            result = loop.carries[0].result
            match users[result]:
                case [Map("add", args) as total] if total in block and total not in chained:
                    if args[place := int(args[0] is result)] in later and args[place].axes == result.axes:
                        chained[total] = loop, place
    waiting: dict[Node, Node | None] = {loop: None for loop, _ in chained.values()}

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if original in waiting:
            waiting[original] = node
            return []
        if original not in chained:
            return None
        loop, start = waiting[chained[original][0]], ir.inputs(node)[chained[original][1]]
        assert isinstance(loop, Loop)
        new = ir.Builder(node.location)
        new.emit(replace(loop, carries=(replace(loop.carries[0], initial=start),)))
        return new.giving(loop.carries[0].result)

    return ir.rewrite(program, rule) if chained else program


def _only_sums_dots(loop: Loop) -> bool:
    """Whether it adds dots to one carry, from 0, and may run at any later time."""
    if len(loop.carries) != 1 or not all(analysis.is_pure(node) or isinstance(node, Dot) for node in loop.body):
        return False
    (carry,), users = loop.carries, ir.users((loop,))
    link: Value | None = carry.update
    while isinstance(link, Dot) and len(users[link]) == 1:
        link = link.addend
    starts_at_zero = isinstance(carry.initial, ir.Const) and carry.initial.value == 0
    return starts_at_zero and link is carry.inside and len(users[carry.inside]) == 1
