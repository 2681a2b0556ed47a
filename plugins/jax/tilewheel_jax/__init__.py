"""Makes tilewheel kernels into JAX functions. For those of a built package it needs only JAX."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

from tilewheel_jax.functions import Function

__all__ = ["register"]


def register(kernels: Any) -> Any:
    """Functions that take the kernels' own arguments, and work under `jit`, `grad` and `vmap`.

    They write no argument: the new contents of an `InOut` operand, or of an output that is passed, are a result.

    Args:
        kernels: A kernel module of a built package, a module of kernels' sources, or one such kernel.

    Returns:
        A namespace with a function for each kernel, or for one kernel its function.

    Example:
        ops = tilewheel_jax.register(mypkg.kernels)
        gradient = jax.jit(jax.grad(lambda x: ops.rms_norm(x, weight).sum()))(x)
    """
    is_module = isinstance(kernels, ModuleType)
    sources = [each for each in (vars(kernels).values() if is_module else [kernels]) if hasattr(type(each), "_exports")]
    built = [vars(kernels)] if is_module and "__tilewheel__" in vars(kernels) else [each._exports() for each in sources]
    if not built:
        raise TypeError(f"{kernels!r} is not the kernel module of a built package, or a kernel, and holds none")
    functions: dict[str, Function] = {}
    for exports in built:
        family: dict[Any, Function] = {}
        for name, description in exports["__tilewheel__"]().items():
            if not hasattr(exports[name], "_prepare"):
                raise TypeError(f"{kernels.__name__} was built by a tilewheel that has no JAX calls; build it again")
            functions[name] = family[exports[name]] = Function(exports[name], description, family)
    return SimpleNamespace(**functions) if is_module else functions[kernels.__name__]
