"""AdamW with one pass over each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tilewheel_training import kernels


class AdamW(torch.optim.Optimizer):
    """As `torch.optim.AdamW` with these arguments, for f32 and bf16. The moments have their parameter's dtype."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not (min(lr, eps, weight_decay, *betas) >= 0 and max(betas) < 1):
            raise ValueError("lr, eps and weight_decay must not be negative, and each beta must lie in [0, 1)")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override, unused-ignore]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    self._update(weight, group["lr"], group["betas"], group["eps"], group["weight_decay"])
        return loss

    def _update(self, weight: torch.Tensor, lr: float, betas: Sequence[float], eps: float, decay: float) -> None:
        state, (beta1, beta2) = self.state[weight], betas
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        step = state["step"] = int(state["step"]) + 1
        rate, debias = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        moments = state["exp_avg"], state["exp_avg_sq"]
        kernels.adamw(weight, weight.grad, *moments, 1 - lr * decay, rate, 1 - beta1, 1 - beta2, debias, eps)
