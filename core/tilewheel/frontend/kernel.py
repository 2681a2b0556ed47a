"""A kernel as its author defined it."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from tilewheel.frontend.annotations import read_signature
from tilewheel.frontend.source import Texts
from tilewheel.ir import Batch, Dim
from tilewheel.language import OneOf, Signature


class KernelSource:
    """What the frontend traces. `tilewheel.Kernel` adds the means to call it."""

    __name__: str
    __qualname__: str
    grad: bool | tuple[str, ...] = False
    is_deterministic = False
    derived_from: KernelSource | None = None
    """For a kernel that `grad=` derives, the one that it comes from."""

    def __init__(self, function: FunctionType, scope: dict[str, Any], backward: KernelSource | None = None) -> None:
        self.function = function
        self.backward = backward
        """The one that is written by hand."""
        self.scope = scope
        """The local names where it was defined, which its annotations may use."""
        self.texts = Texts(function)
        self._symbols = {
            name: value for name, value in function.__globals__.items() if type(value) in (Dim, Batch, OneOf)
        }
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    @functools.cached_property
    def signature(self) -> Signature:
        return read_signature(self.function, self.texts, self.scope)

    @functools.cached_property
    def declared(self) -> dict[str, Dim | OneOf]:
        """Its parameters' Dims and `one_of`s by their global names, which a notebook may go on to reuse."""
        own = (*self.signature.dims, *self.signature.one_ofs.values())
        return {name: value for name, value in self._symbols.items() if value in own}
