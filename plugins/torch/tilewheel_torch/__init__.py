"""Registers a built tilewheel package's kernels as PyTorch operators. It needs only PyTorch."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from tilewheel_torch.gradients import register_gradient
from tilewheel_torch.operators import Operator, ascii_name
from tilewheel_torch.sharding import register_shardings

__all__ = ["register"]


@functools.cache
def register(kernels: ModuleType, namespace: str | None = None) -> Any:
    """Makes each kernel `torch.ops.<namespace>.<kernel>`, with its shapes, gradient and DTensor rules.

    An operator takes the kernel's inputs and returns its outputs. A second call does nothing.

    Args:
        kernels: A kernel module of a built package.
        namespace: By default the package's name.

    Returns:
        `torch.ops.<namespace>`.

    Example:
        ops = tilewheel_torch.register(mypkg.kernels)
        y = torch.compile(lambda x: ops.softmax(x) + 1, fullgraph=True)(x)
    """
    if not isinstance(kernels, ModuleType) or "__tilewheel__" not in vars(kernels):
        raise TypeError(f"{kernels!r} is not the kernel module of a built package; `pip install` the package first")
    namespace = ascii_name(namespace or kernels.__name__.partition(".")[0])
    described = kernels.__tilewheel__()
    operators = {name: Operator(namespace, getattr(kernels, name), entry) for name, entry in described.items()}
    for name, operator in operators.items():
        register_gradient(operator, operators.get(described[name]["backward"]))
        register_shardings(operator, described[name]["shardings"])
    return getattr(torch.ops, namespace)
