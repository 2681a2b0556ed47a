"""A kernel as a JAX function with a derivative."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tilewheel_jax.batching import batchable
from tilewheel_jax.calls import Named, call


@dataclass(frozen=True)
class _Static:
    """A call's scalars, flags and keywords. Their text tells -0.0 from 0.0, and finds NaN equal to itself."""

    text: str
    values: Named = field(compare=False)


class Function:
    """`family` gets the functions of the kernels that it has for its gradients."""

    def __init__(self, kernel: Any, description: Named, family: Mapping[Any, Function]) -> None:
        self.__name__, self.__doc__, self.__wrapped__ = kernel.__name__, kernel.__doc__, kernel
        self._kernel, self._description, self._family = kernel, description, family
        self._operands = [each["name"] for each in description["parameters"] if each["shape"] is not None]
        self._written = [each["name"] for each in description["parameters"] if each["mode"] != "In"]
        self._compiled = jax.jit(self._differentiable, static_argnums=0)

    def __repr__(self) -> str:
        return f"<JAX function of the kernel {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._kernel._bind(*args, **kwargs)
        arrays = {name: self._array(name, bound.pop(name)) for name in self._operands if name in bound}
        others = {name: self._number(name, value) for name, value in bound.items()}
        found = self._compiled(_Static(repr(others), others), arrays)
        results = tuple(found[name] for name in self._written if name in found)
        return results[0] if len(results) == 1 else results or None

    def _array(self, name: str, value: Any) -> Any:
        if not isinstance(value, jax.Array | np.ndarray):
            raise TypeError(
                f"{self.__name__}: argument '{name}' must be a JAX or NumPy array, not {type(value).__name__}"
            )
        return value

    def _number(self, name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{self.__name__}: the scalar '{name}' is traced, and a launch needs its value on the host. Make it a "
                "static argument, or have the kernel take it as an operand with no extents, such as f32[()]"
            )
        return value.item() if isinstance(value, jax.Array) and not value.ndim else value

    @functools.cached_property
    def _gradients(self) -> Any:
        def runner(kernel: Any) -> Any:
            return lambda bound: self._family[kernel](**bound)

        return self._kernel._gradients(runner) if self._description["backward"] else None

    def _differentiable(self, static: _Static, arrays: Named) -> Named:
        plain = batchable(functools.partial(call, self._kernel, self._written, static.values), self._description)
        gradients, likes = self._gradients, {name: (each.shape, each.dtype) for name, each in arrays.items()}
        others: dict[str, Any] = {}
        frozen: list[str] = []

        def forward(primals: Named) -> tuple[dict[str, Any], Named]:
            for name in (name for name, each in primals.items() if each.perturbed):
                if gradients is None or name not in gradients.inputs:
                    raise ValueError(
                        f"{self.__name__} has no gradient for '{name}'; use jax.lax.stop_gradient, or add it to "
                        "@kernel(grad=...). No kernel has a second derivative"
                    )
            given = {name: each.value for name, each in primals.items()}
            if gradients is None:
                return plain(given), {}
            gradients.refuse_outputs(bound := {**given, **static.values})
            results = plain(given) if gradients.saving is gradients.forward else gradients.saving(bound)
            likes.update({name: (each.shape, each.dtype) for name, each in results.items()})
            needed = gradients.needed(bound, results)
            saved = {name: needed.pop(name) for name in list(needed) if name in likes}
            frozen[:] = [name for name, each in primals.items() if not each.perturbed]
            others.update(needed)
            return {name: each for name, each in results.items() if name in self._written}, saved

        def backward(saved: Named, cotangents: Named) -> tuple[Named]:
            floats = (pair for pair in cotangents.items() if jnp.issubdtype(likes[pair[0]][1], jnp.floating))
            given = {name: None if isinstance(each, SymbolicZero) else each for name, each in floats}
            for message in gradients.ignored(given).values():
                raise ValueError(message)
            arguments = gradients.arguments({**others, **saved}, given, names, lambda n: jnp.zeros(*likes[n]))
            found = gradients.backward({**arguments, **gradients.switches(frozen)})
            return ({name: None if name in frozen else found.get(f"grad_{name}") for name in names},)

        names, function = list(arrays), jax.custom_vjp(lambda arrays: plain(arrays))
        function.defvjp(forward, backward, symbolic_zeros=True)
        return function(arrays)
