"""Registers tilewheel kernels as PyTorch operators. For those of a built package it needs only PyTorch."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from tilewheel_torch.autocast import register_autocast
from tilewheel_torch.batching import register_batching
from tilewheel_torch.calls import register_calls
from tilewheel_torch.derivatives import register_gradient
from tilewheel_torch.gradients import Gradients
from tilewheel_torch.operators import Operator, ascii_name, operator_name
from tilewheel_torch.sharding import register_shardings

__all__ = ["register"]

# PyTorch's own table of operators belongs to the process too, and an operator lasts only as long as its Library.
_registered: dict[tuple[str, str], tuple[object, torch.library.Library, list[str]]] = {}


def register(kernels: Any, namespace: str | None = None) -> Any:
    """Makes each kernel `torch.ops.<namespace>.<kernel>`, with its shapes, gradient, and rules for vmap and DTensor.

    From then on a plain call of the kernel goes to its operator wherever PyTorch must see it, as under `torch.compile`.
    An operator takes the kernel's inputs and returns its outputs. A second call does nothing.

    Args:
        kernels: A kernel module of a built package, a module of kernels' sources, or one such kernel.
        namespace: By default the package's name.

    Returns:
        `torch.ops.<namespace>`.

    Raises:
        ValueError: If the namespace has an operator of the same name from elsewhere. Nothing is registered.

    Example:
        tilewheel_torch.register(mypkg.kernels)
        y = torch.compile(lambda x: mypkg.kernels.softmax(x) + 1, fullgraph=True)(x)
    """
    is_module = isinstance(kernels, ModuleType)
    sources = [each for each in (vars(kernels).values() if is_module else [kernels]) if hasattr(type(each), "_exports")]
    built = [vars(kernels)] if is_module and "__tilewheel__" in vars(kernels) else [each._exports() for each in sources]
    if not built:
        raise TypeError(f"{kernels!r} is not the kernel module of a built package, or a kernel, and holds none")
    owner = kernels.__name__ if is_module else f"{kernels.__module__}.{kernels.__qualname__}"
    namespace = ascii_name(namespace or owner.partition(".")[0].strip("_"))
    callables = {
        name: each for exports in built for name, each in exports.items() if hasattr(type(each), "_dispatcher")
    }
    build, library, own = _registered.get((namespace, owner), (None, None, list[str]()))
    if build == callables:
        return getattr(torch.ops, namespace)
    described: dict[str, Any] = {}
    for name, entry in (item for exports in built for item in exports["__tilewheel__"]().items()):
        described[name] = entry if entry["backward"] else described.get(name, entry)
    names = [operator_name(namespace, name) for name in described]
    for name in names:
        if names.count(name) > 1 or (name not in own and hasattr(getattr(torch.ops, namespace), name)):
            raise ValueError(
                f"{owner} would overwrite the operator torch.ops.{namespace}.{name}; "
                "give `register` a namespace of its own, or rename the kernel"
            )
    if library is not None:
        # The module has been imported again, or a constant that its kernels read has changed.
        library._destroy()  # type: ignore[no-untyped-call]
    library = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    _registered[namespace, owner] = callables, library, names
    _register_all({name: Operator(library, callables[name], entry) for name, entry in described.items()}, described)
    torch.compiler.allow_in_graph(sources)  # type: ignore[no-untyped-call]
    return getattr(torch.ops, namespace)


def _register_all(operators: dict[str, Operator], described: dict[str, Any]) -> None:
    callees = {name: operator.callee for name, operator in operators.items()}
    helpers = {entry.get(role) for entry in described.values() for role in ("forward", "backward")}
    for name, operator in operators.items():
        saving, backward = (callees.get(described[name].get(role)) for role in ("forward", "backward"))
        gradients = Gradients(operator.callee, saving, backward, operator.keywords) if backward else None
        register_gradient(operator, gradients)
        register_batching(operator, described[name]["shardings"])
        register_shardings(operator, described[name]["shardings"])
        register_calls(operator, gradients, is_cast=name not in helpers)
        # A backward runs in the dtypes that its forward had.
        if name not in helpers:
            register_autocast(operator)
