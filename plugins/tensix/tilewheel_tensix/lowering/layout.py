"""Which of a value's axes run down and across its 32×32 tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Dot, Load, Map, Program, Reduce, Scan, Store, Value

from tilewheel_tensix.chips import TILE


@dataclass(frozen=True)
class Layout:
    """Where it has None, all rows, or all columns, are alike. A value's other axes count whole tiles."""

    rows: Axis | None = None
    columns: Axis | None = None

    def __contains__(self, axis: Axis) -> bool:
        return axis is self.rows or axis is self.columns

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in (self.rows, self.columns) if axis)

    @property
    def transposed(self) -> Layout:
        return Layout(self.columns, self.rows)

    def only(self, axes: Sequence[Axis]) -> Layout:
        return Layout(self.rows if self.rows in axes else None, self.columns if self.columns in axes else None)

    def nesting(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """`axes` in the order of a buffer's pages, the slowest first."""
        return (*(axis for axis in axes if axis not in self), *self.only(axes).axes)


class Layouts:
    """The layout in which each value comes about most cheaply."""

    def __init__(self, program: Program, stepped: frozenset[Axis], sizes: Mapping[Axis, int]) -> None:
        self._stepped, self._sizes = stepped, sizes
        self._preferred: dict[Value, Layout | None] = {}
        self._sources: dict[Value, tuple[Value, ...]] = {}
        self._reduced: dict[Value, Layout] = {}
        self._carried: dict[Value, Value] = {}
        for node in ir.walk(program):
            if isinstance(node, ir.Loop):
                for carry in node.carries:
                    self._sources |= {carry.inside: (carry.update, carry.initial), carry.result: (carry.inside,)}
                    self._carried[carry.result] = carry.inside
            elif isinstance(node, ir.If):
                self._sources |= {merge.result: (merge.then, merge.otherwise) for merge in node.merges}
        # In program order, so that a long chain of operations needs no deep recursion.
        for node in ir.walk(program):
            for value in ir.bound_inside(node) or ir.results(node):
                self._preference(value)

    def of(self, value: Value) -> Layout:
        value = self._carried.get(value, value)
        return self._preference(value) or self._filled(Layout(), value.axes)

    def of_source(self, node: Reduce) -> Layout:
        return self._reduced[node]

    def of_store(self, store: Store) -> Layout:
        """The value's own layout, if it has one: any can be written."""
        axes = ir.union_axes(store.indices)
        preferred = self._preference(store.value) if store.value.axes == axes else None
        return preferred or self._in_memory(store)

    def _product(self, dot: Dot) -> Layout:
        left, right = dot.left, dot.right
        if self.of(left).rows is dot.over and self.of(right).columns is dot.over:
            left, right = right, left

        def free(side: Value, other: Value) -> Axis | None:
            axes = [axis for axis in self.of(side).nesting(side.axes) if axis not in other.axes]
            return next((axis for axis in reversed(axes) if axis not in self._stepped), None)

        return Layout(free(left, right), free(right, left))

    def _preference(self, value: Value) -> Layout | None:
        if value not in self._preferred:
            self._preferred[value] = None  # What a carry finds when it meets itself.
            self._preferred[value] = self._choose(value)
        return self._preferred[value]

    def _choose(self, value: Value) -> Layout | None:
        match value:
            case Load():
                return self._in_memory(value) if len(value.axes) > 1 else None
            case Dot():
                return self._product(value)
            case Reduce(source=source) | Scan(source=source):
                self._reduced[value] = self.of(source)
                return self._reduced[value].only(value.axes)
        sources = value.args if isinstance(value, Map) else self._sources.get(value, ())
        found = [layout for layout in map(self._preference, sources) if layout and layout.axes]
        return self._filled(max(found, key=self._fullness), value.axes) if found else None

    def _fullness(self, layout: Layout) -> int:
        """Of three axes, two long ones fill a tile best, as in a product with few rows."""
        if len(layout.axes) < 2:
            return 0
        return math.prod(min(TILE, self._sizes.get(axis) or axis.size or TILE) for axis in layout.axes)

    def _in_memory(self, access: Load | Store) -> Layout:
        return self._filled(Layout(), [axis for index in access.indices for axis in index.axes])

    def _filled(self, layout: Layout, axes: Iterable[Axis]) -> Layout:
        """`layout`, with its gaps taken by the last of `axes`."""
        spare = [axis for axis in dict.fromkeys(reversed(list(axes))) if axis not in layout]
        rest = iter(axis for axis in spare if axis not in self._stepped)
        columns = layout.columns or next(rest, None)
        return Layout(layout.rows or next(rest, None), columns)
