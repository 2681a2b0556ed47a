"""Runs a kernel under `jax.vmap`: in one call if the batch can join a Dim, and else in a loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tilewheel_jax.calls import Named

Call = Callable[[Named], dict[str, Any]]


def batchable(plain: Call, description: Named) -> Call:
    shapes = {each["name"]: each["shape"] for each in description["parameters"]}
    function: Any = jax.custom_batching.custom_vmap(plain)

    def axes(name: str, place: int, rank: int) -> tuple[int, int]:
        """Those of an array that an extent of its annotation stands for. At most one is a Batch."""
        counts = [rank - len(shapes[name]) + 1 if each in description["batches"] else 1 for each in shapes[name]]
        return sum(counts[:place]), sum(counts[: place + 1])

    def rule(size: int, flags: list[dict[str, bool]], arrays: Named) -> tuple[Named, Named]:
        (is_batched,) = flags
        ones = {n: jax.ShapeDtypeStruct(x.shape[is_batched[n] :], x.dtype) for n, x in arrays.items()}  # type: ignore[no-untyped-call, unused-ignore]
        likes = jax.eval_shape(plain, ones)
        names = [*(name for name in arrays if is_batched[name]), *likes]
        rules = (each for dim, each in description["shardings"].items() if dim not in description["keywords"])
        places = next((each for each in rules if all(isinstance(each.get(name), int) for name in names)), None)
        if places is None or len(description["batches"]) > 1:
            results = jax.vmap(plain, ({name: 0 if is_batched[name] else None for name in arrays},))(arrays)
            return results, dict.fromkeys(results, True)
        # Positions along that Dim need no others, so the elements can lie side by side along it.
        joined, results = dict(arrays), {}
        for name in (name for name in arrays if isinstance(places[name], int)):
            start, stop = axes(name, places[name], ones[name].ndim)
            whole = jnp.broadcast_to(arrays[name], (size, *ones[name].shape))
            joined[name] = jax.lax.collapse(jnp.moveaxis(whole, 0, start), start, stop + 1)
        for name, result in function(joined).items():
            start, shape = axes(name, places[name], likes[name].ndim)[0], likes[name].shape
            results[name] = jnp.moveaxis(result.reshape(*shape[:start], size, *shape[start:]), start, 0)
        return results, dict.fromkeys(results, True)

    function.def_vmap(rule)
    return function  # type: ignore[no-any-return]
