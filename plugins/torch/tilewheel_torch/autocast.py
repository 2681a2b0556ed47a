"""Casts an operator's operands under `torch.autocast`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from tilewheel_torch.gradients import Named
from tilewheel_torch.operators import DTYPES, Operator

_CAST = (torch.float16, torch.bfloat16, torch.float32)
"""Autocast leaves any other dtype alone."""


def register_autocast(operator: Operator) -> None:
    def run(*args: Any) -> Any:
        with casting(operator, operator.bind(args)) as bound:
            return operator.overload(*map(bound.get, operator.names[: len(args)]))

    for key in ("AutocastCPU", "AutocastCUDA"):
        operator.library.impl(operator.overload, torch.compiler.disable(run), key)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def casting(operator: Operator, bound: Named) -> Iterator[Named]:
    """Gives the arguments as autocast would have them, and turns that off.

    Operands that share a dtype get autocast's if the kernel has dots, as for a matmul, and otherwise their widest.
    """
    present = [(each, bound[each.name]) for each in operator.inputs if isinstance(bound.get(each.name), torch.Tensor)]
    device = present[0][1].device.type if present else "cpu"
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        yield bound
        return
    cast, lower = dict(bound), torch.get_autocast_dtype(device)
    for name in dict.fromkeys(each.dtype for each, _ in present):
        group = {each.name: tensor for each, tensor in present if each.dtype == name}
        allowed = [dtype for dtype in operator.dtypes(name) if dtype in _CAST]
        if allowed and all(tensor.dtype in _CAST for tensor in group.values()):
            widest = functools.reduce(torch.promote_types, (tensor.dtype for tensor in group.values()))
            # What is written in place cannot be a copy.
            written = [tensor.dtype for each, tensor in group.items() if each in operator.mutated]
            liked = (*[lower] * operator.has_dots, widest, DTYPES["f32"], lower, *allowed)
            dtype = next(iter(written), None) or next(each for each in liked if each in allowed)
            cast |= {each: tensor.to(dtype) for each, tensor in group.items() if each not in operator.mutated}
    with torch.autocast(device, enabled=False):
        yield cast
