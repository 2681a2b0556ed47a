"""Makes the nodes that a pass puts in another's place."""

from __future__ import annotations

from typing import TypeVar

from tilewheel.errors import Location
from tilewheel.ir.dtypes import DType, Number, i32
from tilewheel.ir.extents import MAX_EXTENT
from tilewheel.ir.nodes import Axis, Const, Dot, Index, Map, Node, Reduce, Value
from tilewheel.ir.ops import OPS
from tilewheel.ir.walk import union_axes

ValueT = TypeVar("ValueT", bound=Value)


class NewNodes:
    """Each method appends to `nodes`, which a rule of `rewrite` can return, and gives the value that it made."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.nodes: list[Node] = []

    def add(self, value: ValueT) -> ValueT:
        self.nodes.append(value)
        return value

    def number(self, number: Number, dtype: DType = i32) -> Value:
        return self.add(Const(number, dtype=dtype, location=self.location))

    def map(self, op: str, *args: Value, dtype: DType | None = None, name: str = "") -> Value:
        """By default it has the dtype that its row of `OPS` gives."""
        dtype = dtype or OPS[op].result or args[-1].dtype
        return self.add(Map(op, args, dtype=dtype, axes=union_axes(args), name=name, location=self.location))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.map("cast", value, dtype=dtype)

    def reduce(self, op: str, source: Value, over: Axis, name: str = "") -> Value:
        axes = tuple(axis for axis in source.axes if axis is not over)
        return self.add(Reduce(op, source, (over,), dtype=source.dtype, axes=axes, name=name, location=self.location))

    def dot_as_sum(self, dot: Dot) -> Value:
        """A dot that has no scales, as a product and a sum."""
        terms = self.map("mul", self.cast(dot.left, dot.dtype), self.cast(dot.right, dot.dtype))
        total = self.reduce("sum", terms, dot.over)
        return self.map("add", dot.addend, total, name=dot.name) if dot.addend else total

    def place_of_extreme(self, node: Reduce) -> Value:
        """An "argmax" or "argmin" as two plain reductions: the least index at which the extreme, or a NaN, stands."""
        source, (axis,) = node.source, node.over
        is_found = self.map("eq", source, self.reduce(node.op.removeprefix("arg"), source, axis, "extreme"))
        if source.dtype.is_float:
            is_found = self.map("or", is_found, self.map("isnan", source))
        lanes = self.add(Index(axis, "lanes", dtype=i32, axes=(axis,), location=self.location))
        # The identity of min, which no index reaches.
        nowhere = self.number(MAX_EXTENT)
        first = self.reduce("min", self.map("where", is_found, lanes, nowhere), axis, "first")
        return self.map("where", self.map("eq", first, nowhere), self.number(-1), first, name=node.name)
