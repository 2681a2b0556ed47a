"""The summed loss of a linear layer, with three products and only a strip of its logits in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewheel_training import kernels

Losses = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

STRIP_BYTES = 1 << 30
"""Of logits. Their gradient takes as much again."""


def summed(losses: Losses, x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, scale: Any = 1) -> Any:
    """`losses(x, weight, labels).sum() * scale`, for a function that takes each row of `x` alone."""
    x, labels = x.flatten(0, -2), labels.flatten()
    strips = list(_strips(x, weight, labels))
    if len(strips) > 1 and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _Summed.apply(losses, x, weight, labels, scale)  # type: ignore[no-untyped-call]
    return sum(losses(rows, weight, own).sum() for rows, own in strips) * scale


def _strips(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    rows = max(STRIP_BYTES // (len(weight) * x.element_size()) // 256, 1) * 256
    return zip(torch.split(x, rows), torch.split(labels, rows), strict=True)


class _Summed(torch.autograd.Function):
    """A number's pullback is a multiple of that of 1. So each strip's is taken at once, while its logits last."""

    @staticmethod
    def forward(context: Any, losses: Losses, x: Any, weight: Any, labels: Any, scale: Any) -> Any:
        _, needs_x, needs_weight, _, _ = context.needs_input_grad
        weight, parts, slopes = weight.detach().requires_grad_(needs_weight), [], list[Any]()
        for rows, own in _strips(x.detach(), weight, labels):
            with torch.enable_grad():
                parts.append(losses(rows.requires_grad_(needs_x), weight, own).sum() * scale)
            parts[-1].backward()
            slopes.append(rows.grad)
        context.save_for_backward(torch.cat(slopes) if needs_x else None, weight.grad)
        return torch.stack(parts).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Any) -> Any:
        return (
            None,
            *(None if each is None else kernels.scaled(each, slope) for each in context.saved_tensors),
            None,
            None,
        )
