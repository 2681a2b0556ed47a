"""The builder of a trace: it lifts uniform scalars to the start, and follows where in the kernel the trace is."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Literal

import numpy as np

from tilewheel import ir
from tilewheel.errors import KernelError, Location
from tilewheel.frontend.limits import Budget
from tilewheel.ir import Axis, Const, DType, Map, Memory, Number, Scope, Scratch, Shared, Value, Variable, f32
from tilewheel.ir.builder import rounded

UNNAMED = {Shared: "shared", Scratch: "scratch"}


class Builder(ir.Builder):
    def __init__(self, location: Location, is_differentiated: bool = False) -> None:
        super().__init__(location)
        self.is_differentiated = is_differentiated
        self.budget = Budget()
        self.prelude = Scope()
        self.uniform: set[Value] = set()
        """The values of the prelude, and the arguments that it starts from."""
        self.is_in_grid = False
        self.is_in_threads = False
        self.written: set[Memory] = set()
        self.readable: set[Memory] = set()
        """What earlier phases wrote, which later ones may read whatever its mode."""
        self.calls: set[Location] = set()
        """Where other kernels are called."""
        self.exact: dict[Value, Number] = {}
        """The number behind each f32 constant to which the author gave no dtype."""
        self.spellings: dict[Value, str] = {}
        """How the length of each `indices` of a plain number was written."""
        self.pinned: set[Axis] = set()
        """Tiles that the author left open, and that had to be given a size."""
        self.twins: dict[Axis, Axis] = {}
        """The tile of each `axis(tile)`."""
        self.origins: dict[Value, tuple[Axis, ...]] = {}
        """The axis of each scan or reduction that is written out as a loop."""
        self.tables: dict[Hashable, Scratch] = {}
        self.requirements: list[ir.Require] = []
        """Those that every call must meet."""
        self._axis_orders = itertools.count()

    def axis(self, name: str, size: int | None = None, extent: Value | None = None, most: int | None = None) -> Axis:
        return Axis(name, next(self._axis_orders), size, extent, most)

    def argument(self, name: str, dtype: DType) -> Variable:
        self.uniform.add(variable := self.variable(name, dtype))
        return variable

    def end_phase(self) -> None:
        self.readable |= self.written

    def is_open(self, axis: Axis) -> bool:
        """Whether it is a tile of which the author fixed no size."""
        axis = self.twins.get(axis, axis)
        return axis.extent is None and (axis.size is None or axis in self.pinned)

    def pin(self, axis: Axis, size: int) -> int:
        """Gives a tile this size, unless it has one. Nodes are frozen only once the frontend hands them on."""
        if axis.size is None:
            self.pinned.add(axis)
            object.__setattr__(axis, "size", size)
        return axis.size or size

    def check(self, condition: ir.Term, message: str, error: Literal["IndexError", "ValueError"]) -> None:
        holds = self.value(condition)
        if isinstance(holds, Const) and (holds.value or len(self.scopes) <= 1 + self.is_in_grid):
            if not holds.value:
                raise KernelError(message)
        elif holds in self.uniform and len(self.scopes) == 1:
            text = f"{ir.source_place(self.location)}: {message}"
            self.requirements.append(ir.Require(holds, error, (text,), location=self.location))
        else:
            self.emit(ir.Check(holds, message, error, location=self.location))

    def check_within(self, index: Value, start: ir.Term, stop: ir.Term, what: str) -> None:
        for holds in (self.cast(start, index.dtype) <= index, index < self.cast(stop, index.dtype)):
            self.check(holds, f"an index is out of range for {what}", "IndexError")

    def untyped(self, number: Number, axes: tuple[Axis, ...] = ()) -> Value:
        node = Const(rounded(number, f32), dtype=f32, axes=axes, location=self.location)
        self.exact[value := self.pure(("untyped", repr(number), axes), node)] = number
        return value

    def const_like(self, like: Const, axes: tuple[Axis, ...]) -> Value:
        return self.untyped(self.exact[like], axes) if like in self.exact else super().const_like(like, axes)

    def given(self, value: Value) -> Value:
        """`value`, with a dtype that the author chose."""
        if value.dtype is not f32 or isinstance(value, ir.Load):
            return value
        if isinstance(value, Const):
            return self.const(value.value, f32, value.axes)
        if isinstance(value, Map) and value.op == "cast" and value.args[0].dtype.is_float:
            return value
        return self.pure(("given", value), Map("cast", (value,), dtype=f32, axes=value.axes, location=self.location))

    def folded(self, op: str, args: tuple[Value, ...], dtype: DType, axes: tuple[Axis, ...]) -> Value | None:
        """Constants with no dtype are folded in f64."""
        if op == "bitcast" or not all(isinstance(a, Const) and (a in self.exact or not a.dtype.is_float) for a in args):
            return super().folded(op, args, dtype, axes)
        numbers = [self.exact.get(arg, arg.value) for arg in args if isinstance(arg, Const)]
        if op in ("cast", "broadcast") and dtype is f32:
            return self.untyped(numbers[0], axes)
        if not any(arg in self.exact for arg in args):
            return super().folded(op, args, dtype, axes)
        is_whole = (
            op == "cast" and dtype.is_integer and type(numbers[0]) is int and dtype.min <= numbers[0] <= dtype.max
        )
        wide = [
            np.asarray(n, np.float64 if arg in self.exact else arg.dtype.numpy)
            for n, arg in zip(numbers, args, strict=True)
        ]
        result = numbers[0] if is_whole else ir.apply(op, ir.f64 if dtype is f32 else dtype, wide).item()
        return self.untyped(result, axes) if dtype is f32 else self.const(result, dtype, axes)

    def pure(self, key: Hashable, value: Value) -> Value:
        if not (isinstance(value, Const | Map) and not value.axes and self.uniform.issuperset(ir.inputs(value))):
            return super().pure(key, value)
        if key not in self.prelude.known:
            self.prelude.known[key] = value
            self.prelude.nodes.append(value)
            self.uniform.add(value)
        return self.prelude.known[key]


def give_name(thing: object, name: str) -> None:
    """Gives a fresh value or memory the author's name. Nodes are frozen only once the frontend hands them on."""
    is_fresh = isinstance(thing, Value) and not thing.name and not (isinstance(thing, Const) and not thing.axes)
    if is_fresh or (isinstance(thing, Memory) and thing.name == UNNAMED.get(type(thing))):
        object.__setattr__(thing, "name", name)
