"""The state of a trace as it runs Python, and how Python's objects become constants or values."""

from __future__ import annotations

import abc
import ast
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewheel.errors import Error, KernelError
from tilewheel.frontend import phases
from tilewheel.frontend.constants import Constants
from tilewheel.frontend.control import Control
from tilewheel.frontend.formatting import Text
from tilewheel.frontend.frames import Frame
from tilewheel.frontend.library import Library, RangeOf
from tilewheel.frontend.limits import MAX_UNROLL, check_extent, too_many_to_unroll
from tilewheel.frontend.structures import Listed, latest, rebuilt
from tilewheel.frontend.values import NotConstant, Values, describe
from tilewheel.frontend.views import View
from tilewheel.ir import Axis, Derived, DType, TypedNumber, Value
from tilewheel.language import OneOf


class Evaluator(abc.ABC):
    def __init__(
        self, values: Values, dtypes: dict[OneOf, DType], frame: Frame, constants: Constants, trace: phases.Tracer
    ) -> None:
        self._constants = constants
        self._trace = trace
        self.values = values
        self.builder = values.builder
        self.control = Control(values)
        self.library = Library(values, lambda function, *args: self.call(function, args, {}))
        self.frame = frame
        self.unrollable = 0
        """How many loops around the trace would be unrolled if something had to be a constant."""
        self._dtypes = dtypes

    @abc.abstractmethod
    def call(self, callee: object, args: Sequence[object], keywords: dict[str, object]) -> object: ...

    @contextlib.contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Nodes made inside are placed at `node`, and so is an error that has no place yet."""
        outer, here = self.builder.location, self.frame.file.locate(node, self.frame.caller)
        self.builder.location = here
        try:
            self.builder.budget.spend()
            yield
        except Error as error:
            error.placed(here)
            raise
        finally:
            self.builder.location = outer

    @contextlib.contextmanager
    def entering(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    def admit(self, thing: object) -> object:
        """A Python object as kernels see it."""
        if isinstance(thing, OneOf):
            if thing not in self._dtypes:
                raise KernelError(f"no parameter of this kernel has the dtype {thing}", hint="use it in an annotation")
            return self._dtypes[thing]
        if isinstance(thing, TypedNumber):
            return self.values.to(thing.number, thing.dtype)
        if isinstance(thing, Derived):
            check_extent(thing)
        if isinstance(thing, np.generic):
            return thing.item()
        # As tuples, Python's lists cannot change while a loop's body is traced more than once.
        return tuple(thing) if isinstance(thing, list) else latest(thing)

    def listed(self, items: Iterable[object]) -> Listed:
        return Listed.of(items, self.builder.scopes[-1])

    def unrolled(self, thing: object) -> list[object]:
        items = self.library.items(thing)
        if items[MAX_UNROLL:]:
            raise too_many_to_unroll()
        self.builder.budget.spend(len(items) // 8)
        return [self.admit(item) for item in items]

    def constant(self, thing: object, role: str) -> Any:
        """`thing` as a plain Python object."""
        if isinstance(thing, tuple):
            self.builder.budget.spend(1 + len(thing) // 8)
            return rebuilt(thing, [self.constant(self.admit(item), role) for item in thing])
        thing = self.values.static(thing)
        if isinstance(thing, Value | Axis | View | Text):
            raise NotConstant(
                f"{role} must be known at build time, and this is {describe(thing)}",
                hint="use tilewheel's functions, .to(dtype) and operands for what changes at run time",
            )
        return thing.constant if isinstance(thing, RangeOf) and thing.constant is not None else thing

    def condition(self, thing: object) -> bool | Value:
        thing = self.values.static(thing)
        if isinstance(thing, Value | Axis | View):
            hint = "for tiles use where(...) and the operators & | ~, or reduce with .any or .all"
            return self.values.truth(self.library.scalar(thing, "a condition", hint))
        return bool(at_build_time(bool, thing))


def at_build_time(function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise KernelError(f"{type(error).__name__} at build time: {error}") from None
