"""Calls a kernel on MLX arrays as a custom function, since `mx.grad` would take a plain result for a constant."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import libraries
from .gradients import Gradients, Named, packed


def mlx_arguments(bound: Named) -> list[str]:
    mlx = sys.modules.get("mlx.core")
    return [name for name, value in bound.items() if isinstance(value, mlx.array)] if mlx else []


def call_with_mlx(kernel: Any, gradients: Callable[[], Gradients] | None, bound: Named) -> Any:
    mlx, names = sys.modules["mlx.core"], mlx_arguments(bound)
    results = kernel(**{**bound, **{name: libraries.MlxMemory(bound[name]) for name in names}})
    returned = results if isinstance(results, tuple) else (results,)
    floats = [name for name in names if mlx.issubdtype(bound[name].dtype, mlx.floating)]
    if not (floats and all(isinstance(each, mlx.array) for each in returned)):
        return results
    wiring = gradients() if gradients else None
    # MLX does not tell which gradients it wants, so an argument that has none refuses for itself.
    lacking = [name for name in floats if not (wiring and name in wiring.inputs)]
    arrays = [
        _refusing(f"{kernel.__name__} has no gradient for '{n}'")(bound[n]) if n in lacking else bound[n]
        for n in floats
    ]

    def backward(primals: list[Any], cotangents: list[Any], _: object) -> list[Any]:
        found = {}
        if wiring:
            pullback = wiring.vjp({**bound, **dict(zip(floats, primals, strict=True))}, libraries)[1]
            given = (each for each in cotangents if mlx.issubdtype(each.dtype, mlx.floating))
            known = {name: each for name, each in zip(wiring.inputs, pullback(*given), strict=True) if each is not None}
            last = _refusing(f"{kernel.__name__} has no second derivative", lambda *_: known)
            found = last(primals, cotangents)
        return [found[name] if name in found else mlx.zeros_like(x) for name, x in zip(floats, primals, strict=True)]

    function = _refusing(f"{kernel.__name__} has no forward-mode derivative", lambda _: list(returned))
    function.vjp(backward)
    return packed(function(arrays))


def _refusing(reason: str, run: Callable[..., Any] = lambda array: array) -> Any:
    def refuse(*_: object) -> None:
        raise ValueError(f"{reason}; use mx.stop_gradient, or give the kernel grad=(...) and use reverse mode")

    function = sys.modules["mlx.core"].custom_function(run)
    function.vjp(refuse)
    function.jvp(refuse)
    return function
