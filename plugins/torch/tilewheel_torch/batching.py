"""Runs an operator under `torch.vmap`: in one call if the batch can join a Dim, and else in one for each element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewheel_torch.operators import Operator, Rule


def register_batching(operator: Operator, shardings: Mapping[str, Rule]) -> None:
    def rule(info: Any, places: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        bound, size = operator.bind(args), info.batch_size
        batched = [name for name, place in zip(operator.names, places, strict=False) if place is not None]
        bound |= {
            n: bound[n].movedim(place, 0) for n, place in zip(operator.names, places, strict=False) if n in batched
        }
        if lacking := [name for name in operator.mutated if name in bound and name not in batched]:
            raise ValueError(f"{operator.name}: '{lacking[0]}' is written in place, so vmap must map over it too")
        names = [*batched, *(each.name for each in operator.outputs)]
        rules = (each for dim, each in shardings.items() if dim not in operator.extras and not operator.mutated)
        sharing = next((each for each in rules if all(isinstance(each.get(name), int) for name in names)), None)
        if size == 0:
            one = {name: bound[name].new_empty(bound[name].shape[1:]) for name in batched}
            results = {n: x.new_empty((0, *x.shape)) for n, x in operator.allocate(torch.empty, bound | one).items()}
        elif sharing:
            results = _at_once(operator, sharing, bound, batched, size)
        else:
            parts = [operator.callee(bound | {name: bound[name][place] for name in batched}) for place in range(size)]
            results = {each.name: torch.stack([part[each.name] for part in parts]) for each in operator.outputs}
        return operator.returned(results), operator.returned(dict.fromkeys(results, 0))

    torch.library.register_vmap(operator.overload, rule, lib=operator.library)


def _at_once(
    operator: Operator, rule: Rule, bound: dict[str, Any], batched: Sequence[str], size: int
) -> dict[str, Any]:
    """Positions along the rule's Dim need no others, so the elements can lie side by side along it."""
    one = bound | {name: bound[name][0] for name in batched}
    sizes, joined = operator.sizes(one), dict(bound)
    for each in (each for each in operator.inputs if each.name in bound and isinstance(rule[each.name], int)):
        axes = operator.axes(each, rule[each.name], sizes)
        tensor = bound[each.name] if each.name in batched else bound[each.name].expand(size, *bound[each.name].shape)
        joined[each.name] = tensor.movedim(0, axes.start).flatten(axes.start, axes.stop)
    results, likes = operator.callee(joined), operator.allocate(torch.empty, one, "meta")
    for each in operator.outputs:
        axes = operator.axes(each, rule[each.name], sizes)
        shape = size, *likes[each.name].shape[axes.start : axes.stop]
        results[each.name] = results[each.name].unflatten(axes.start, shape).movedim(axes.start, 0)
    return results
