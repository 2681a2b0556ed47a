"""Collects nodes into blocks, for the frontend and for passes. It folds constants and reuses equal nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import numpy as np

from tilewheel.errors import Location
from tilewheel.ir.dtypes import DType, Number, accumulator, boolean, converts_exactly, f32, i32
from tilewheel.ir.nodes import (
    Axis,
    Carry,
    Combine,
    Const,
    Dot,
    Expression,
    Fold,
    If,
    Index,
    Level,
    Load,
    Loop,
    Map,
    Memory,
    Merge,
    Node,
    Reduce,
    Sort,
    Store,
    Take,
    Term,
    Value,
    Variable,
)
from tilewheel.ir.ops import OPS, REDUCTIONS, apply
from tilewheel.ir.walk import Alias, constant, ordered, union_axes

NodeT = TypeVar("NodeT", bound=Node)

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


@dataclass
class Scope:
    """A block under construction."""

    nodes: list[Node] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)


class Builder:
    """Each method adds to the innermost open block, and gives the value that it made or found.

    Operators on values make `Expression`s, which any method takes in place of a value. Numbers take the dtype of the
    values beside them, and nothing else is converted.

    Example:
        def step(total):
            return [total + new.reduce("sum", ir.call("exp", new.load(x, new.index(k)) - peak), k)]

        (total,) = new.loop(Tiles(k, start, stop), [new.const(0, f32)], step)
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.scopes = [Scope()]

    @property
    def nodes(self) -> list[Node]:
        return self.scopes[-1].nodes

    def giving(self, term: Term) -> list[Node]:
        """What a rule of `rewrite` returns, to put these nodes in a value's place and have its users read `term`."""
        value = self.value(term)
        return [*self.nodes, Alias(value, location=self.location)]

    @contextlib.contextmanager
    def inside(self, scope: Scope | None = None) -> Iterator[Scope]:
        self.scopes.append(scope or Scope())
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def emit(self, node: NodeT) -> NodeT:
        self.nodes.append(node)
        return node

    def pure(self, key: Hashable, value: Value) -> Value:
        """Emits `value`, unless one with the same key is visible."""
        for scope in self.scopes:
            if key in scope.known:
                return scope.known[key]
        self.scopes[-1].known[key] = value
        return self.emit(value)

    def variable(self, name: str, dtype: DType, axes: tuple[Axis, ...] = ()) -> Variable:
        return Variable(name=name, dtype=dtype, axes=axes, location=self.location)

    def const(self, number: Number, dtype: DType = i32, axes: tuple[Axis, ...] = ()) -> Value:
        held = rounded(number, dtype)
        return self.pure((repr(held), dtype, axes), Const(held, dtype=dtype, axes=axes, location=self.location))

    def const_like(self, like: Const, axes: tuple[Axis, ...]) -> Value:
        return self.const(like.value, like.dtype, axes)

    def value(self, term: Term, dtype: DType | None = None) -> Value:
        """`dtype` is for a number."""
        if isinstance(term, Value):
            return term
        if not isinstance(term, Expression):
            return self.const(term, dtype or {bool: boolean, int: i32, float: f32}[type(term)])
        known = next((scope.known[term] for scope in self.scopes if term in scope.known), None)
        return known or self.scopes[-1].known.setdefault(term, self.map(term.op, *term.args, dtype=term.dtype))

    def map(
        self, op: str, *terms: Term, dtype: DType | None = None, axes: tuple[Axis, ...] = (), name: str = ""
    ) -> Value:
        """A row of `OPS`, by default with the dtype that the row gives."""
        given = [term if isinstance(term, Number) else self.value(term) for term in terms]
        like = next((each.dtype for each in given[op == "where" :] if isinstance(each, Value)), None)
        args = tuple(self.value(each, like) for each in given)
        dtype = dtype or OPS[op].result or args[-1].dtype
        axes = ordered((*axes, *union_axes(args)))
        if op == "cast" and args[0].dtype is dtype:
            return args[0]
        return self.folded(op, args, dtype, axes) or self.pure(
            (op, args, dtype, axes), Map(op, args, dtype=dtype, axes=axes, name=name, location=self.location)
        )

    def folded(self, op: str, args: tuple[Value, ...], dtype: DType, axes: tuple[Axis, ...]) -> Value | None:
        numbers = [np.asarray(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
        if len(numbers) == len(args):
            result = apply(op, dtype, numbers)
            # A Python float would lose the payload of a NaN, which a bitcast can read.
            if op != "bitcast" or result == result:
                return self.const(result.item(), dtype, axes)
        if op in _NEUTRAL and constant(args[1]) == _NEUTRAL[op] and not args[1].axes:
            return args[0]
        if op in ("and", "or") and dtype is boolean:
            for known, other in (args, args[::-1]):
                if isinstance(known, Const) and other.axes == axes:
                    return other if known.value == (op == "and") else self.const(known.value, dtype, axes)
        return None

    def cast(self, term: Term, dtype: DType) -> Value:
        value = self.value(term, dtype)
        if isinstance(value, Map) and value.op == "cast" and value.dtype is not dtype:
            (before,) = value.args
            if before.dtype is dtype and converts_exactly(dtype, value.dtype):
                return before
        return self.map("cast", value, dtype=dtype)

    def broadcast(self, term: Term, axes: tuple[Axis, ...]) -> Value:
        value = self.value(term)
        return value if set(axes) <= set(value.axes) else self.map("broadcast", value, axes=axes)

    def copy(self, value: Value) -> Value:
        """A node of its own that equals `value`, for a backend that gives each node a place."""
        node = Map("broadcast", (value,), dtype=value.dtype, axes=value.axes, name=value.name, location=self.location)
        return self.emit(node)

    def index(self, axis: Axis, part: Literal["lanes", "start", "stop"] = "lanes") -> Value:
        axes = (axis,) if part == "lanes" else ()
        name = axis.name if axes else f"{axis.name}_{part}"
        return self.pure((axis, part), Index(axis, part, name=name, dtype=i32, axes=axes, location=self.location))

    def reduce(self, op: str, term: Term, *over: Axis, name: str = "") -> Value:
        source = self.value(term)
        axes, dtype = tuple(axis for axis in source.axes if axis not in over), REDUCTIONS[op].result or source.dtype
        node = Reduce(op, source, ordered(over), dtype=dtype, axes=axes, name=name, location=self.location)
        return self.pure((op, source, node.over), node) if over else source

    def fold(self, combine: Combine, args: tuple[Value, ...], over: Axis, pick: int, is_scan: bool) -> Value:
        axes = tuple(axis for axis in union_axes(args) if is_scan or axis is not over)
        node = Fold(combine, args, over, pick, dtype=args[pick].dtype, axes=axes, location=self.location)
        return self.pure((node.family, pick, is_scan), node)

    def combined(self, combine: Combine, args: Iterable[Value]) -> list[Value]:
        """Its results, written out."""

        def step(node: Const | Map, args: list[Value]) -> Value:
            if isinstance(node, Const):
                return self.const(node.value, node.dtype)
            return self.map(node.op, *args, dtype=node.dtype, name=node.name)

        return combine.apply(args, step)

    def take(self, source: Value, over: Axis, term: Term) -> Value:
        position = self.value(term)
        axes = ordered((*(axis for axis in source.axes if axis is not over), *position.axes))
        node = Take(source, over, position, dtype=source.dtype, axes=axes, location=self.location)
        return self.pure(("take", source, over, position), node)

    def sort(self, keys: Value, over: Axis, ranks: Axis) -> Value:
        axes = ordered(ranks if axis is over else axis for axis in keys.axes)
        node = Sort(keys, over, ranks, name="order", dtype=i32, axes=axes, location=self.location)
        return self.pure(("sort", keys, over, ranks), node)

    def dot(self, left: Value, right: Value, over: Axis, addend: Value | None = None) -> Value:
        axes, dtype = ordered({*left.axes, *right.axes} - {over}), accumulator(left.dtype)
        return self.emit(Dot(left, right, over, addend, dtype=dtype, axes=axes, location=self.location))

    def load(self, memory: Memory, *indices: Term, fill: Value | None = None) -> Value:
        at = tuple(map(self.value, indices))
        return self.emit(Load(memory, at, fill, dtype=memory.dtype, axes=union_axes(at), location=self.location))

    def store(self, memory: Memory, indices: Iterable[Term], term: Term, padded: bool = False) -> None:
        at = tuple(map(self.value, indices))
        self.emit(Store(memory, at, self.cast(term, memory.dtype), padded, location=self.location))

    def loop(
        self, level: Level, initials: Sequence[Value], body: Callable[..., Sequence[Term] | None]
    ) -> tuple[Value, ...]:
        """`body` takes the carries and gives their updates. This gives their results."""
        insides = [self.variable(initial.name, initial.dtype, initial.axes) for initial in initials]
        with self.inside() as scope:
            pairs = zip(body(*insides) or (), insides, strict=True)
            updates = [self.broadcast(self.value(update, inside.dtype), inside.axes) for update, inside in pairs]
        results = [replace(inside) for inside in insides]
        carries = tuple(map(Carry, insides, initials, updates, results))
        self.emit(Loop(level, carries, tuple(scope.nodes), location=self.location))
        return tuple(results)

    def branch(
        self,
        condition: Term,
        then: Callable[[], Sequence[Term] | None],
        otherwise: Callable[[], Sequence[Term] | None] = tuple,
    ) -> tuple[Value, ...]:
        """Each arm gives its values, and this gives those of the arm that ran. A constant keeps only one arm."""
        test = self.value(condition)
        if isinstance(test, Const):
            return tuple(map(self.value, (then if test.value else otherwise)() or ()))
        with self.inside() as first:
            left = list(map(self.value, then() or ()))
        with self.inside() as second:
            right = list(map(self.value, otherwise() or ()))
        results = [self.variable(value.name, value.dtype, value.axes) for value in left]
        merges = tuple(map(Merge, results, left, right))
        self.emit(If(test, tuple(first.nodes), tuple(second.nodes), merges, location=self.location))
        return tuple(results)


def rounded(number: Number, dtype: DType) -> Number:
    """`number` as a `Const` of `dtype` holds it."""
    with np.errstate(all="ignore"):
        held: Number = np.asarray(number, dtype.numpy).item()
    return float(held) if dtype.is_float else held
