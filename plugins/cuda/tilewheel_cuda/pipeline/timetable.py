"""Says from a loop's dependences when each of its dots starts. A dot is waited for where its result is first needed."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Dot, Loop, Map, Node, Value


def start_dots_early(program: ir.Program) -> ir.Program:
    """Orders each loop so that dots start as soon as their sides are there, and arithmetic runs beside them."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        dots = [inner for inner in node.body if isinstance(inner, Dot)] if isinstance(node, Loop) else []
        return [ir.map_blocks(node, _ordered)] if len(dots) > 1 or (dots and dots[0].addend is None) else None

    return ir.rewrite(program, rule)


def _ordered(block: ir.Block) -> ir.Block:
    before, users = _predecessors(block), ir.users(block)
    placed: dict[Node, None] = {}
    started: list[Node] = []
    waiting: list[Node] = [node for node in block if isinstance(node, Dot)]

    def awaited(node: Node) -> int:
        """How many of the dots that have started must end first."""
        return max((place for place, dot in enumerate(started, 1) if dot in before[node]), default=0)

    def has_user(dot: Node) -> bool:
        return any(map(users.get, ir.results(dot)))

    while waiting:
        # Of two that can start together, one with a user goes first, so that the user has the other to run beside.
        ready = [dot for dot in waiting if before[dot].isdisjoint(waiting)]
        dot = min(ready, key=lambda dot: (awaited(dot), not has_user(dot)))
        if awaited(dot):  # making all the sides first frees the results that they come from
            sides = {x for other in ready for x in before[other]}
            placed |= dict.fromkeys(x for x in block if x in sides)
        waiting.remove(dot)
        earlier = block[: block.index(dot)]
        is_last = not (waiting or has_user(dot))
        placed |= dict.fromkeys(x for x in earlier if x in before[dot] or (is_last and awaited(x) <= awaited(dot)))
        placed[dot] = None
        started.append(dot)
    return tuple(placed | dict.fromkeys(block))


def _predecessors(block: ir.Block) -> dict[Node, set[Node]]:
    """For each node, all those of the block that it has to follow."""
    makers = {value: node for node in block for value in ir.results(node)}
    before: dict[Node, set[Node]] = {}
    effects: list[Node] = []
    for node in block:
        direct = {makers[value] for inner in ir.walk([node]) for value in ir.inputs(inner) if value in makers}
        if not (analysis.is_pure(node) or isinstance(node, Dot | ir.Reduce | ir.Scan)):
            direct.update(effects[-1:])
            effects.append(node)
        before[node] = direct.union(*(before[each] for each in direct))
    return before


@dataclass(frozen=True)
class Delay:
    """A loop's last dot, with nothing after it to run beside. It starts in the next step instead, just after `lead`."""

    dot: Dot
    carry: ir.Carry
    lead: Dot
    ends_before: Node


def find_delay(loop: Loop, users: Mapping[Value, list[Node]]) -> Delay | None:
    """For a dot whose result is only carried, and rescaled by what comes of the dot before it."""
    dots = ir.nodes_of(loop.body, Dot)
    if len(dots) < 2 or not all(dot in loop.body for dot in dots):
        return None
    *_, lead, dot = dots
    carry = next((carry for carry in loop.carries if carry.update is dot), None)
    if carry is None or not isinstance(dot.addend, Map) or users[carry.inside] != [dot.addend]:
        return None
    later = loop.body[loop.body.index(lead) :]
    if len(users[dot]) > 1 or len(users[dot.addend]) > 1 or dot.addend not in later:
        return None
    # After a reduction, which takes about as long as the dot, all the rest can mingle with the side's packing.
    between = later[: later.index(dot.addend) + 1]
    follow = [after for node, after in itertools.pairwise(between) if isinstance(node, ir.Reduce)]
    return Delay(dot, carry, lead, follow[0] if follow else dot.addend)


def scaled_sums(program: ir.Program) -> dict[Dot, ir.Carry]:
    """The dots that only update a carry, element by element. They can do so a few rows at a time, in place."""
    users = ir.users(program)

    def only_updates(value: Value, carry: ir.Carry, loop: Loop) -> bool:
        while value is not carry.update:
            match users[value]:
                case [Map(op) as user] if op != "where" and user.axes == value.axes and user in loop.body:
                    value = user
                case _:
                    return False
        return isinstance(value, Map)

    found = {
        carry: dot
        for loop in ir.nodes_of(program, Loop)
        for carry in loop.carries
        for dot in loop.body
        if isinstance(dot, Dot) and dot.addend is None
        if only_updates(dot, carry, loop) and only_updates(carry.inside, carry, loop)
    }
    return {dot: carry for carry, dot in found.items()}
