"""What values are computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tilewheel import ir
from tilewheel.ir import (
    Atomic,
    Axis,
    If,
    Index,
    Load,
    Loop,
    Program,
    Range,
    Tiles,
    Value,
    bounds,
    controls,
    inputs,
    level_variable,
    levels,
    nodes_of,
    walk,
)

Source = Value | Axis
Point = TypeVar("Point")


class Dependence:
    """What values are computed from, through arithmetic, loads, carries, loop bounds and conditions."""

    def __init__(self, program: Program | ir.Block, also: Mapping[Source, Iterable[Source]] | None = None) -> None:
        self._dependents: dict[Source, list[Source]] = defaultdict(list)
        self._sources: dict[Source, list[Source]] = defaultdict(list)
        for dependent, sources in (also or {}).items():
            self._add(dependent, sources)
        for node in walk(program):
            if isinstance(node, Value):
                self._add(node, (node.axis,) if isinstance(node, Index) else (*inputs(node), *node.axes))
            for level in levels(node):
                if isinstance(level, Tiles | Range):
                    self._add(level_variable(level), bounds(level))
            if isinstance(node, Loop):
                for carry in node.carries:
                    self._add(carry.inside, (carry.initial, carry.update))
                    self._add(carry.result, (carry.inside, *controls(node)))
            elif isinstance(node, If):
                for merge in node.merges:
                    self._add(merge.result, (merge.then, merge.otherwise, node.condition))

    def _add(self, dependent: Source, sources: Iterable[Source]) -> None:
        for source in sources:
            self._dependents[source].append(dependent)
            self._sources[dependent].append(source)

    def on(self, sources: Iterable[Source]) -> set[Source]:
        """`sources` and all that depends on any of them."""
        return reached(self._dependents, sources)

    def of(self, dependents: Iterable[Source]) -> set[Source]:
        """`dependents` and all that any of them depends on."""
        return reached(self._sources, dependents)


def reached(edges: Mapping[Point, list[Point]], starts: Iterable[Point]) -> set[Point]:
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def data_dependent(program: Program | ir.Block) -> set[Source]:
    """The values and axes that depend on the contents of memory."""
    return Dependence(program).on(nodes_of(program, Load, Atomic))
