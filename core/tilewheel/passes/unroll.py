"""Unrolls short loops of fixed length over tiles, such as a filter's taps, so that their steps fuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewheel import ir
from tilewheel.ir import Node, Value

_MOST_NODES = 160

Step = Mapping[Value | ir.Axis, Value | ir.Axis]
"""What takes the place of a loop's variable, and of any other values, in one copy of its body."""


def unroll_short_loops(program: ir.Program) -> ir.Program:
    def steps(loop: ir.Loop, new: ir.Builder) -> list[Step] | None:
        if not isinstance(level := loop.over, ir.Range) or (numbers := _steps(loop)) is None:
            return None
        return [{level.counter: new.const(number, level.counter.dtype)} for number in numbers]

    return ir.rewrite(program, unrolling(steps))


def unrolling(steps: Callable[[ir.Loop, ir.Builder], Sequence[Step] | None]) -> Callable[[Node, Node], Sequence[Node]]:
    """A rule that puts a copy of a loop's body for each of its `steps` in its place. With None the loop stays."""
    results: dict[Value, Value] = {}

    def rule(node: Node, _: Node) -> Sequence[Node]:
        node, new = ir.substitute(node, results), ir.Builder(node.location)
        if not isinstance(node, ir.Loop) or (own := steps(node, new)) is None:
            return [node]
        held = tuple(carry.initial for carry in node.carries)
        for step in own:
            copy = ir.Clone({**step, **{carry.inside: x for carry, x in zip(node.carries, held, strict=True)}})
            new.nodes.extend(copy.block(node.body))
            held = copy(tuple(carry.update for carry in node.carries))
        results.update({carry.result: value for carry, value in zip(node.carries, held, strict=True)})
        return new.nodes

    return rule


def _steps(loop: ir.Loop) -> range | None:
    start, stop, step = map(ir.constant, ir.bounds(loop.over))
    if start is None or stop is None or not step or abs(stop - start) * len(loop.body) > _MOST_NODES * abs(step):
        return None
    is_pointwise = all(isinstance(node, ir.Const | ir.Index | ir.Map | ir.Load) for node in loop.body)
    return range(start, stop, step) if is_pointwise and any(carry.inside.axes for carry in loop.carries) else None
