"""What a call means: it is inlined, a function of the language, another kernel, or Python's own at build time."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from tilewheel.errors import KernelError
from tilewheel.frontend import phases
from tilewheel.frontend.breakpoints import emit_breakpoint
from tilewheel.frontend.evaluation import Evaluator, at_build_time
from tilewheel.frontend.frames import Function
from tilewheel.frontend.hints import is_from_array_library, own_form
from tilewheel.frontend.kernel import KernelSource
from tilewheel.frontend.library import Method, RangeOf, TilesOf
from tilewheel.frontend.pitfalls import refuse_if_unrepeatable
from tilewheel.frontend.structures import is_named_tuple
from tilewheel.frontend.values import NotConstant, describe
from tilewheel.ir import DType
from tilewheel.language import Intrinsic

_LIBRARY_BUILTINS = (range, len, abs, round, pow, min, max, sum, print)
_RESHAPING_BUILTINS: tuple[Any, ...] = (enumerate, zip, reversed, tuple, list)


class Calls(Evaluator):
    @abc.abstractmethod
    def inline(
        self, callee: Function | FunctionType, args: Sequence[object], keywords: dict[str, object]
    ) -> object: ...

    def call(self, callee: object, args: Sequence[object], keywords: dict[str, object]) -> object:
        if isinstance(callee, KernelSource):
            return phases.call_kernel(self.values, callee, args, keywords, self._trace)
        if isinstance(callee, functools.partial):
            return self.call(callee.func, [*callee.args, *args], callee.keywords | keywords)
        refuse_if_unrepeatable(callee)
        if callee is breakpoint:
            if self._constants.keeps_breakpoints:
                emit_breakpoint(self.values, self.frame)
            return None
        if isinstance(callee, FunctionType) and is_from_array_library(callee):
            self._constant_arguments(callee, args, keywords)
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, [callee.__self__, *args], keywords)
        if isinstance(callee, FunctionType | Function):
            return self.inline(callee, args, keywords)
        if isinstance(callee, Intrinsic):
            bound = bind(callee.__name__, inspect.signature(callee), args, keywords)
            return self.library.intrinsic(callee.__name__, bound.args, bound.kwargs)
        if isinstance(callee, DType):
            dtype = callee
            callee = Method(lambda x: self.values.to(x, dtype))
        if isinstance(callee, BuiltinFunctionType | type) and callee in _LIBRARY_BUILTINS:
            callee = Method(getattr(self.library, f"call_{callee.__name__}"))
        if isinstance(callee, Method):
            bound = bind("this function", inspect.signature(callee.call), args, keywords)
            return callee.call(*bound.args, **bound.kwargs)
        if callee is reversed and len(args) == 1 and isinstance(args[0], TilesOf | RangeOf):
            return self.library.reversed(args[0])
        if isinstance(callee, type) and callee in _RESHAPING_BUILTINS:
            sequences = [arg if isinstance(arg, int) else self.unrolled(arg) for arg in args]
            items = at_build_time(tuple, at_build_time(functools.partial(callee, *sequences, **keywords)))
            return self.listed(items) if callee is list else items
        if callable(callee) and is_named_tuple(callee):
            return at_build_time(functools.partial(callee, *args, **keywords))
        if not callable(callee):
            raise KernelError(f"{describe(callee)} cannot be called", hint="to read an operand, use [...]")
        positional, constants = self._constant_arguments(callee, args, keywords)
        self._constants.watch((callee, *positional, *constants.values()))
        self.builder.budget.hold(tuple(arg for arg in positional if isinstance(arg, range)))
        return at_build_time(functools.partial(callee, *positional, **constants))

    def _constant_arguments(
        self, callee: object, args: Sequence[object], keywords: dict[str, object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        role = f"an argument of {describe(callee)}"
        try:
            return self.constant(tuple(args), role), {name: self.constant(x, role) for name, x in keywords.items()}
        except NotConstant as error:
            error.hint = own_form(str(getattr(callee, "__name__", ""))) or error.hint
            raise


def bind(
    name: str, signature: inspect.Signature, args: Sequence[object], keywords: dict[str, object]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **keywords)
    except TypeError as error:
        names = ", ".join(signature.parameters) or "nothing"
        raise KernelError(f"wrong arguments for {name}: {error}", hint=f"it takes {names}") from None
