"""The `@kernel` decorator."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from tilewheel.errors import KernelError
from tilewheel.ir import Dim, DType
from tilewheel.language.intrinsics import Intrinsic
from tilewheel.language.signature import OneOf, Signature


def source_lines(function: FunctionType) -> list[str]:
    """Of the file or the notebook cell that holds the function, as it is now."""
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


class Kernel:
    """A kernel's source. Calling it compiles it for the arguments' device, on first use.

    It is compiled again once a helper or a constant that it uses has been assigned anew.
    """

    __name__: str

    def __init__(self, function: FunctionType, scope: dict[str, Any], backward: Kernel | None = None) -> None:
        self.function = function
        self.backward = backward
        self.scope = scope
        """The local names where it was defined, which its annotations may use."""
        self.source_lines = source_lines(function)
        """Kept from its definition, since the file may be edited before the first call."""
        self._declared = {name: value for name, value in function.__globals__.items() if type(value) in (Dim, OneOf)}
        self._followed: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        functools.update_wrapper(self, function)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    # The imports wait because the frontend and the compiler are built on the language.
    @functools.cached_property
    def signature(self) -> Signature:
        from tilewheel.frontend import read_signature

        return read_signature(self)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        from tilewheel.jit import compile_for_arguments

        return compile_for_arguments(self)

    def read_global(self, scope: dict[str, Any], name: str) -> Any:
        """What a name of some module means to this kernel, though a notebook or a script may assign it again."""
        declared = self._declared.get(name) if scope is self.function.__globals__ else None
        if declared is not None and declared in (*self.signature.dims, *self.signature.one_ofs.values()):
            return declared
        value = scope[name]
        if not isinstance(value, Intrinsic | DType):
            self._followed.setdefault((id(scope), name), (scope, name, value))
        return value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for scope, name, value in tuple(self._followed.values()):
            if scope.get(name, value) is not value:
                self._followed = {}
                vars(self).pop("_compiled", None)
                break
        return self._compiled(*args, **kwargs)


@overload
def kernel(function: Callable[..., None]) -> Kernel: ...
@overload
def kernel(*, backward: Kernel) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, *, backward: Kernel | None = None) -> Any:
    """Marks a function as a kernel, and keeps its name, docstring and signature.

    Args:
        backward: The kernel for its gradients. That reads any of this one's arguments by name and `grad_X` for an
            output X, and writes `grad_X` for an input X.

    Example:
        @kernel
        def add(a: f32[N], b: f32[N], out: Out[f32[N]]):
            for n in grid(tiles(N)):
                out[n] = a[n] + b[n]
    """
    if backward is not None and not isinstance(backward, Kernel):
        raise KernelError(f"backward={backward!r} is not a kernel", hint="define it above this one, with @kernel")
    if function is None:
        return functools.partial(kernel, backward=backward)
    if not isinstance(function, FunctionType):
        raise KernelError(f"@kernel takes a function, not {function!r}", hint="put it directly above a `def`")
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    return Kernel(
        function, dict(caller.f_locals) if caller and caller.f_locals is not caller.f_globals else {}, backward
    )
