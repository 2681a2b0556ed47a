"""Sends a plain call of a kernel to its operator, wherever PyTorch must see it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewheel_torch.autocast import casting
from tilewheel_torch.autograd import wanting_gradients
from tilewheel_torch.derivatives import differentiated
from tilewheel_torch.gradients import Gradients, Named
from tilewheel_torch.operators import Operator


def register_calls(operator: Operator, gradients: Gradients | None, is_cast: bool) -> None:
    def call(bound: Named) -> Any:
        if passed := [each.name for each in operator.outputs if each.name in bound]:
            raise ValueError(f"{operator.name}: here PyTorch's operator allocates '{passed[0]}', so leave it out")
        with casting(operator, bound) as cast:
            return differentiated(operator, gradients, cast) if wanting_gradients(cast) else operator.run(cast)

    def delegate(bound: Named) -> Callable[[], Any] | None:
        tensors = [value for value in bound.values() if isinstance(value, torch.Tensor)]
        if not tensors or operator.is_running():
            return None
        is_passed = any(each.name in bound for each in operator.outputs)
        is_seen = _is_watched(tensors) or (is_cast and not is_passed and torch._C._is_any_autocast_enabled())
        return functools.partial(call, bound) if is_seen else None

    # A package that an earlier tilewheel built has only the operators.
    if hasattr(operator.kernel, "_delegate_to"):
        operator.kernel._delegate_to(delegate)
        torch.compiler.allow_in_graph(operator.kernel)  # type: ignore[no-untyped-call]


def _is_watched(tensors: list[torch.Tensor]) -> bool:
    """Whether one wraps or stands for another, or their operations are being recorded."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        return True
    return any(type(each).__torch_dispatch__ != torch.Tensor.__torch_dispatch__ for each in tensors)
