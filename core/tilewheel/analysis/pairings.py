"""Finds the reductions that have a matrix product's shape and another function, as distances between two sets do."""

from __future__ import annotations

from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Map, Reduce, Value


@dataclass(frozen=True)
class Pairing:
    """A reduction along `depth` of terms made of sides, none of which has both `rows` and `columns`."""

    reduction: Reduce
    rows: Axis
    columns: Axis
    depth: Axis
    sides: tuple[Value, ...]
    terms: tuple[Map, ...]
    """The values that have all three axes, in order."""


def pairings(program: ir.Program) -> list[Pairing]:
    """None unless they share their axes, and no other use is made of a value that has all three."""
    places = {node: place for place, node in enumerate(ir.walk(program))}
    found = list(filter(None, (_pairing(node, places) for node in places if isinstance(node, Reduce))))
    if len(shapes := {(each.rows, each.columns, each.depth) for each in found}) != 1:
        return []
    axes, own = set(shapes.pop()), {node for each in found for node in (each.reduction, *each.terms)}
    others = (node for node in places if node not in own)
    return [] if any(axes <= set(ir.union_axes((*ir.inputs(x), *ir.results(x)))) for x in others) else found


def _pairing(node: Reduce, places: dict[ir.Node, int]) -> Pairing | None:
    if len(node.over) != 1 or len(node.axes) < 2 or ir.REDUCTIONS[node.op].result:
        return None
    (depth,), (rows, columns) = node.over, node.axes[-2:]
    terms, sides, pending = set[Map](), dict[Value, None](), [node.source]
    while pending:
        value = pending.pop()
        if not {rows, columns, depth} <= set(value.axes):
            sides |= {value: None} if depth in value.axes else {}
        elif not isinstance(value, Map):
            return None
        elif value not in terms:
            terms.add(value)
            pending += value.args
    if not all(any(axis in side.axes for side in sides) for axis in (rows, columns)):
        return None
    return Pairing(node, rows, columns, depth, tuple(sides), tuple(sorted(terms, key=places.__getitem__)))
