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
    Mode,
    Program,
    Range,
    Store,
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
Edges = Mapping[Source, list[Source]]


def _edges(scope: Program | ir.Block, also: Mapping[Source, Iterable[Source]] | None = None) -> tuple[Edges, Edges]:
    """To what depends on each source, and back."""
    dependents: dict[Source, list[Source]] = defaultdict(list)
    sources: dict[Source, list[Source]] = defaultdict(list)

    def add(dependent: Source, own: Iterable[Source]) -> None:
        for source in own:
            dependents[source].append(dependent)
            sources[dependent].append(source)

    for dependent, own in (also or {}).items():
        add(dependent, own)
    for node in walk(scope):
        if isinstance(node, Value):
            add(node, (node.axis,) if isinstance(node, Index) else (*inputs(node), *node.axes))
        for level in levels(node):
            if isinstance(level, Tiles | Range):
                add(level_variable(level), bounds(level))
        if isinstance(node, Loop):
            for carry in node.carries:
                add(carry.inside, (carry.initial, carry.update))
                add(carry.result, (carry.inside, *controls(node)))
        elif isinstance(node, If):
            for merge in node.merges:
                add(merge.result, (merge.then, merge.otherwise, node.condition))
    return dependents, sources


_program_edges = ir.once_for_each_program(_edges)


class Dependence:
    """What values are computed from, through arithmetic, loads, carries, loop bounds and conditions."""

    def __init__(self, program: Program | ir.Block, also: Mapping[Source, Iterable[Source]] | None = None) -> None:
        edges = _program_edges(program) if isinstance(program, Program) and not also else _edges(program, also)
        self._dependents, self._sources = edges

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


def scatters(program: Program) -> dict[Store, list[Value]]:
    """Each `+=` to an `Accumulate` operand at indices that depend on the contents of memory, with those indices."""
    adds = [store for store in nodes_of(program, Store) if store.memory.mode is Mode.ACCUMULATE]
    loaded = data_dependent(program) if adds else set()
    return {store: keys for store in adds if (keys := [index for index in store.indices if index in loaded])}
