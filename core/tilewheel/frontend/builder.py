"""Collects nodes into blocks. It folds constants, reuses equal nodes and lifts uniform scalars to the prelude."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tilewheel.errors import KernelError, Location
from tilewheel.frontend.limits import Budget
from tilewheel.ir import (
    OPS,
    Axis,
    Const,
    DType,
    Fence,
    Map,
    Node,
    Number,
    Range,
    Shared,
    Tiles,
    Value,
    Variable,
    apply,
    constant,
    converts_exactly,
    ordered,
    union_axes,
)

NodeT = TypeVar("NodeT", bound=Node)
ValueT = TypeVar("ValueT", bound=Value)

UNNAMED_SHARED = "shared"
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


@dataclass
class Scope:
    """A block under construction."""

    nodes: list[Node] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)
    axis: Axis | None = None
    """The tile axis that exists only in here."""


class Builder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.budget = Budget()
        self.prelude = Scope()
        self.scopes = [Scope()]
        self.uniform: set[Value] = set()
        """The values of the prelude, and the arguments that it starts from."""
        self.shared: list[Shared] = []
        self.levels: tuple[Tiles | Range, ...] | None = None
        """The grid's, from its start on."""
        self.grid_ended = False
        self._axis_orders = itertools.count()

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        try:
            yield scope
        finally:
            self.scopes.pop()

    def axis(self, name: str, size: int | None = None, extent: Value | None = None) -> Axis:
        return Axis(name, next(self._axis_orders), size, extent)

    def variable(self, name: str, dtype: DType, axes: tuple[Axis, ...] = ()) -> Variable:
        return Variable(name=name, dtype=dtype, axes=axes, location=self.location)

    def argument(self, name: str, dtype: DType) -> Variable:
        self.uniform.add(variable := self.variable(name, dtype))
        return variable

    def emit(self, node: NodeT) -> NodeT:
        self.scopes[-1].nodes.append(node)
        return node

    def effect(self, node: NodeT) -> NodeT:
        if self.grid_ended and not isinstance(node, Fence):
            raise outside_grid(self.location)
        return self.emit(node)

    def pure(self, key: Hashable, value: Value, is_uniform: bool = False) -> Value:
        """Emits `value`, unless one with the same key is visible."""
        for scope in (self.prelude,) if is_uniform else self.scopes:
            if key in scope.known:
                return scope.known[key]
        scope = self.prelude if is_uniform else self.scopes[-1]
        scope.known[key] = value
        scope.nodes.append(value)
        if is_uniform:
            self.uniform.add(value)
        return value

    def const(self, number: Number, dtype: DType, axes: tuple[Axis, ...] = ()) -> Value:
        with np.errstate(all="ignore"):
            held = np.asarray(number, dtype.numpy).item()
        held = float(held) if dtype.is_float else held
        node = Const(held, dtype=dtype, axes=axes, location=self.location)
        return self.pure((repr(held), dtype, axes), node, is_uniform=not axes)

    def map(self, op: str, *args: Value, dtype: DType | None = None, axes: tuple[Axis, ...] = ()) -> Value:
        dtype = dtype or OPS[op].result or args[-1].dtype
        axes = ordered((*axes, *union_axes(args)))
        numbers = [np.asarray(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
        if len(numbers) == len(args):
            folded = apply(op, dtype, numbers)
            # A Python float would lose the payload of a NaN, which a bitcast can read.
            if op != "bitcast" or folded == folded:
                return self.const(folded.item(), dtype, axes)
        if op in _NEUTRAL and constant(args[1]) == _NEUTRAL[op] and not args[1].axes:
            return args[0]
        node = Map(op, args, dtype=dtype, axes=axes, location=self.location)
        return self.pure((op, args, dtype, axes), node, is_uniform=not axes and self.uniform.issuperset(args))

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if isinstance(value, Map) and value.op == "cast":
            (before,) = value.args
            if before.dtype is dtype and converts_exactly(dtype, value.dtype):
                return before
        return self.map("cast", value, dtype=dtype)

    def broadcast(self, value: Value, axes: tuple[Axis, ...]) -> Value:
        return value if set(axes) <= set(value.axes) else self.map("broadcast", value, axes=axes)


def outside_grid(location: Location) -> KernelError:
    return KernelError(
        "this is outside the kernel's grid, which must hold every store, atomic and print",
        location,
        "move it into the `grid` loop; a step that follows all instances is a second kernel",
    )


def give_name(thing: object, name: str) -> None:
    """Gives a fresh value or shared memory the author's name. Nodes are frozen only once the frontend hands them on."""
    is_fresh = isinstance(thing, Value) and not thing.name and not (isinstance(thing, Const) and not thing.axes)
    if is_fresh or (isinstance(thing, Shared) and thing.name == UNNAMED_SHARED):
        object.__setattr__(thing, "name", name)
