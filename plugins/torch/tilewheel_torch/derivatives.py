"""Ties an operator to its backward kernel. Any other derivative is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewheel_torch.autograd import wanting_gradients, with_autograd
from tilewheel_torch.gradients import Gradients, Named
from tilewheel_torch.operators import Operator


def register_gradient(forward: Operator, gradients: Gradients | None) -> None:
    """In place of PyTorch's own wrapper, which lets tangents and writes in place go by unseen."""
    mutated = [forward.names.index(name) for name in forward.mutated]

    def autograd(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(forward, args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return forward.returned(
                forward.callee.named(bound := forward.bind(args), differentiated(forward, gradients, bound))
            )
        results = forward.below_autograd(forward.overload, args)
        # The kernel does this only for a plain tensor, and not for one that wraps or stands for another.
        for tensor in (args[place] for place in mutated if place < len(args) and args[place] is not None):
            torch.autograd.graph.increment_version(tensor)
        return results

    forward.library.impl(forward.overload, torch.compiler.disable(autograd), "Autograd")  # type: ignore[no-untyped-call]
    if forward.boxed is not None:
        # Only compiled graphs call it, whose gradients are already worked out.
        forward.library.impl(forward.boxed, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]


def differentiated(forward: Operator, gradients: Gradients | None, bound: Named) -> Any:
    """What the kernel would return, for a call of which some argument requires grad."""
    if gradients is None:
        raise RuntimeError(
            f"{forward.name}: '{wanting_gradients(bound)[0]}' requires grad, and there is no backward kernel for it. "
            "Call it under torch.no_grad(), or write @kernel(grad=True)"
        )
    return with_autograd(gradients, bound)


def _refuse_tangents(forward: Operator, args: Sequence[Any]) -> None:
    for parameter, tensor in zip(forward.inputs, args, strict=False):
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(
                f"{forward.name}: '{parameter.name}' has a forward-mode tangent, and a kernel has no such derivative. "
                "Use reverse mode, or .detach()"
            )
