"""Pickles kernels: by name where a module holds them, as functions are, and otherwise with their source."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import pkgutil
from collections.abc import Callable
from types import CodeType
from typing import Any

from tilewheel.frontend import KernelSource

_DERIVED = ("scope", "_states", "derived")
"""Once the signature is read, the definer's local names are of no more use, and they may hold anything."""


def reduce_kernel(kernel: KernelSource) -> str | tuple[Any, ...]:
    name = f"{kernel.function.__module__}:{kernel.__qualname__}"
    if _find(name) is not kernel:
        return _load, (_by_value(kernel),)
    # A worker of joblib or Dask has a main module of its own.
    return (_find_or_load, (name, _by_value(kernel))) if name.startswith("__main__:") else kernel.__qualname__


def reduce_call(function: Callable[..., Any], *args: object) -> tuple[Any, ...]:
    """For what `function(*args)` made. One pickle holds the kernel and its constants, so they share their `one_of`s."""
    return _load, (_by_value(_Call(function, args)),)


class _Call:
    def __init__(self, function: Callable[..., Any], args: tuple[object, ...]) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _by_value(thing: object) -> bytes:
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, CodeType):
                # cloudpickle drops the name of the file, by which the source is found.
                return marshal.loads, (marshal.dumps(each),)
            if not isinstance(each, KernelSource):
                return super().reducer_override(each)
            _ = each.signature, each.declared
            return _new, (type(each),), {name: value for name, value in vars(each).items() if name not in _DERIVED}

    Pickler(stream := io.BytesIO()).dump(thing)
    return stream.getvalue()


def _new(kind: type[KernelSource]) -> KernelSource:
    return kind.__new__(kind)


def _find(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None


def _find_or_load(name: str, data: bytes) -> object:
    return found if isinstance(found := _find(name), KernelSource) else _load(data)


@functools.lru_cache(maxsize=64)
def _load(data: bytes) -> object:
    """A pool sends its function again with each task, which must not compile it again."""
    return pickle.loads(data)
