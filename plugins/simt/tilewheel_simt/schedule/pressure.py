"""Counts the registers that the results of a program's dots fill at once."""

from __future__ import annotations

from collections.abc import Mapping

from tilewheel import ir
from tilewheel.ir import Dot, Map, Value

from tilewheel_simt.schedule.tiling import Schedule


def product_registers(schedule: Schedule, most: Mapping[Dot, int] | None = None, with_side: bool = True) -> int:
    """About how many a thread needs, with the largest side that is made from a result. `most` caps some results."""

    def registers(value: Value) -> int:
        count = (value.dtype.bytes << len(schedule.bits(value.axes))) // 4 // schedule.threads
        return min(count, (most or {}).get(value, count)) if isinstance(value, Dot) else count

    homes, sides = _homes(schedule.program), {x for dot in schedule.products for x in (dot.left, dot.right)}
    spans = [(homes[value], *span) for value, span in _lives(schedule.program).items() if value not in sides]
    spans = [span for span in spans if span[0]]
    peak = max(
        (
            sum(map(registers, frozenset().union(*(own for own, first, last in spans if first <= now < last))))
            for _, now, _ in spans
        ),
        default=0,
    )
    return peak + with_side * max(
        (registers(each.a) for each in schedule.products.values() if homes[each.a]), default=0
    )


class _Homes(dict[Value, frozenset[Value]]):
    def __missing__(self, value: Value) -> frozenset[Value]:
        return frozenset()


def _homes(program: ir.Program) -> _Homes:
    """For each value, the results or carries in whose registers it can lie: arithmetic works in place."""
    homes, shapes = _Homes(), {dot.axes for dot in ir.nodes_of(program, Dot)}
    for node in ir.walk(program):
        if isinstance(node, Dot):
            homes[node] = (node.addend and homes[node.addend]) or frozenset([node])
        elif isinstance(node, Map):
            homes[node] = frozenset().union(*(homes[arg] for arg in node.args if arg.axes == node.axes))
        elif isinstance(node, ir.Loop):
            for carry in (carry for carry in node.carries if carry.inside.axes in shapes):
                homes[carry.inside] = homes[carry.result] = homes[carry.initial] or frozenset([carry.inside])
    return homes


def _lives(program: ir.Program) -> dict[Value, tuple[int, int]]:
    """The places, in program order, at which each value is made and last needed."""
    lives: dict[Value, tuple[int, int]] = {}
    now = 0

    def visit(block: ir.Block) -> None:
        nonlocal now
        for node in block:
            start = now = now + 1
            lives.update(dict.fromkeys(ir.bound_inside(node), (now, now)))
            for inner in ir.blocks(node):
                visit(inner)
            now += 1
            initials = [carry.initial for carry in node.carries] if isinstance(node, ir.Loop) else []
            # What a region reads from outside it lasts through all its steps.
            for value in (value for each in ir.walk([node]) for value in ir.inputs(each) if value in lives):
                if lives[value][0] < start or value in ir.inputs(node):
                    lives[value] = lives[value][0], start if value in initials else now
            lives.update(dict.fromkeys(ir.results(node), (now, now + 1)))

    visit(program.grid.body)
    return lives
