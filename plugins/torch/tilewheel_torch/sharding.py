"""Tells DTensor along which Dims an operator can run on parts. tilewheel worked them out when it built the kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewheel_torch.operators import Operator, Rule


def register_shardings(operator: Operator, shardings: Mapping[str, Rule]) -> None:
    if not torch.distributed.is_available() or not operator.inputs:
        return
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.experimental import register_sharding

    def strategies(*args: Any) -> list[tuple[list[Any], list[Any]]]:
        others = [Replicate() if hasattr(arg, "placements") else None for arg in args[len(operator.inputs) :]]
        given = list(zip(operator.inputs, args, strict=False))
        return [
            (
                [_placement(rule[parameter.name]) for parameter in operator.outputs],
                [*(arg and _placement(rule[parameter.name]) for parameter, arg in given), *others],
            )
            for rule in _rules(operator, shardings, args)
        ]

    def in_place(kind: type, overload: Any, types: object, args: Sequence[Any], keywords: object) -> Any:
        return _run_in_place(operator, _rules(operator, shardings, args), overload, args)

    for overload in filter(None, (operator.overload, operator.boxed)):
        if operator.mutated:
            torch.library.register_torch_dispatch(overload, DTensor, in_place, lib=operator.library)
        elif operator.outputs:
            register_sharding(overload)(strategies)


def _rules(operator: Operator, shardings: Mapping[str, Rule], args: Sequence[Any]) -> list[Rule]:
    """With the tensors' own axes for places. Each extent of a Batch has a rule."""
    shapes = {each.name: arg for each, arg in zip(operator.inputs, args, strict=False) if arg is not None}
    sizes = operator.sizes({name: torch.empty([1] * len(arg.shape), device="meta") for name, arg in shapes.items()})
    rules: list[Rule] = [defaultdict(lambda: "whole")]
    # A Dim that is passed as a number would stay whole in every part.
    for dim, rule in ((dim, rule) for dim, rule in shardings.items() if dim not in operator.extras):
        split = [each for each in (*operator.inputs, *operator.outputs) if isinstance(rule.get(each.name), int)]
        for place in range(len(sizes[dim]) if isinstance(sizes.get(dim), tuple) else 1):
            rules.append({**rule, **{p.name: operator.axes(p, rule[p.name], sizes).start + place for p in split}})
    return rules


def _placement(outcome: int | str) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return Shard(outcome) if isinstance(outcome, int) else Partial() if outcome == "partial" else Replicate()


def _run_in_place(operator: Operator, rules: Sequence[Rule], overload: Any, args: Sequence[Any]) -> Any:
    """DTensor's own dispatch may move an operand and leave the write in the copy, so the written ones lead here."""
    from torch.distributed.tensor import DTensor

    tensors = {
        parameter.name: tensor for parameter, tensor in zip(operator.inputs, args, strict=False) if tensor is not None
    }
    mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            raise TypeError(f"{operator.name}: '{name}' must be a DTensor on the same mesh as the other operands")
        if name in operator.mutated and any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{operator.name}: '{name}' is written in place, so its placement cannot be Partial")

    def best(axis: int) -> Rule:
        def staying(rule: Rule) -> tuple[int, int]:
            stays = [name for name, tensor in tensors.items() if tensor.placements[axis] == _placement(rule[name])]
            return sum(name in operator.mutated for name in stays), len(stays)

        return max((rule for rule in rules if all(rule[name] != "partial" for name in tensors)), key=staying)

    chosen = list(map(best, range(mesh.ndim)))

    def placements(name: str) -> tuple[Any, ...]:
        return tuple(_placement(rule[name]) for rule in chosen)

    with torch.no_grad():
        moved = {
            name: tensor if tensor.placements == placements(name) else tensor.redistribute(mesh, placements(name))
            for name, tensor in tensors.items()
        }
        results = overload(
            *(moved[n]._local_tensor if n in moved else arg for n, arg in zip(operator.names, args, strict=False))
        )
        for name in (name for name in operator.mutated if name in moved):
            if moved[name] is not tensors[name]:
                returned = moved[name].redistribute(mesh, tensors[name].placements)
                tensors[name]._local_tensor.copy_(returned._local_tensor)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    wholes = operator.allocate(torch.empty, operator.bind(args), "meta")
    return operator.returned(
        {
            name: DTensor.from_local(local, mesh, placements(name), shape=whole.shape, stride=whole.stride())
            for (name, whole), local in zip(wholes.items(), results, strict=True)
        }
    )
