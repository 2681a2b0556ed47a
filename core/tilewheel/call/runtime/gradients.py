"""Runs a kernel's backward kernel, whose parameters are matched by name, for `vjp` and for PyTorch's autograd."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import libraries
from .signature import Signature

if TYPE_CHECKING:
    from . import Kernel


class Gradients:
    def __init__(self, forward: Signature, backward: Kernel) -> None:
        self.forward, self.backward = forward, backward
        self.own = backward._dispatcher.signature
        self.outputs = [each.name for each in forward.operands if each.is_written]

    def needed(self, bound: Mapping[str, Any], results: Any) -> dict[str, Any]:
        """What the backward kernel takes of a call's arguments and results."""
        known = {**bound, **dict(zip(self.outputs, _tupled(results), strict=True))}
        return {
            name: known[name] for name in (*(p.name for p in self.own.parameters), *self.own.keywords) if name in known
        }

    def refuse_outputs(self, bound: Mapping[str, Any]) -> None:
        if passed := [name for name in self.outputs if name in bound]:
            raise ValueError(f"{self.forward.name}: for a gradient the call allocates '{passed[0]}', so leave it out")

    def run(self, needed: Mapping[str, Any], given: Mapping[str, Any], likes: Mapping[str, Any]) -> dict[str, Any]:
        """The gradient of each input that has one, by that input's name. `given` has each output's, or None."""
        arguments, taken = dict(needed), [each.name for each in self.own.parameters]
        for name, gradient in given.items():
            if f"grad_{name}" in taken:
                arguments[f"grad_{name}"] = _zeros_like(likes[name]) if gradient is None else gradient
            elif gradient is not None:
                raise ValueError(f"{self.forward.name}: '{name}' has a gradient, which {self.own.name} does not take")
        written = [each for each in self.own.operands if each.is_written]
        written = [each for each in written if not each.is_nullable or each.name.removeprefix("grad_") in likes]
        arguments |= {
            each.name: _zeros_like(likes[each.name.removeprefix("grad_")]) for each in written if each.is_nullable
        }
        results = _tupled(self.backward(**arguments))
        return {each.name.removeprefix("grad_"): result for each, result in zip(written, results, strict=True)}


def _tupled(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else () if results is None else (results,)


def _zeros_like(array: Any) -> Any:
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    return (namespace or sys.modules[type(array).__module__.partition(".")[0]]).zeros_like(array)


def vjp(
    kernel: Callable[..., Any], gradients: Gradients, bound: Mapping[str, Any]
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    gradients.refuse_outputs(bound)
    results = kernel(**bound)
    likes = {**bound, **dict(zip(gradients.outputs, _tupled(results), strict=True))}
    floats = [name for name in gradients.outputs if "float" in str(likes[name].dtype)]
    names = [each.name.removeprefix("grad_") for each in gradients.own.operands if each.is_written]

    def pullback(*given: Any) -> tuple[Any, ...]:
        if len(given) != len(floats):
            reason = f"takes a gradient, or None, for each of {', '.join(floats)}, and got {len(given)}"
            raise TypeError(f"the pullback of {gradients.forward.name} {reason}")
        found = gradients.run(gradients.needed(bound, results), dict(zip(floats, given, strict=True)), likes)
        return tuple(map(found.get, names))

    return results, pullback


def requires_grad(bound: Mapping[str, Any]) -> list[str]:
    """The names of the arguments for which PyTorch's autograd wants a graph."""
    names = [name for name, value in bound.items() if libraries.library_of(value).kind == libraries.TORCH]
    return (
        [name for name in names if bound[name].requires_grad]
        if names and sys.modules["torch"].is_grad_enabled()
        else []
    )


def with_autograd(kernel: Callable[..., Any], gradients: Gradients, bound: Mapping[str, Any]) -> Any:
    gradients.refuse_outputs(bound)
    for name in requires_grad(bound):
        if not any(each.name == f"grad_{name}" and each.is_written for each in gradients.own.operands):
            raise ValueError(
                f"{gradients.forward.name}: argument '{name}' requires grad, and {gradients.own.name} gives it none; "
                "use .detach(), or add it to grad=(...)"
            )
    return _function().apply(kernel, gradients, tuple(bound), *bound.values())


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    def forward(
        context: Any, kernel: Callable[..., Any], gradients: Gradients, names: tuple[str, ...], *values: Any
    ) -> Any:
        bound = dict(zip(names, values, strict=True))
        results = kernel(**bound)
        needed = gradients.needed(bound, results)
        context.saved = [name for name, value in needed.items() if isinstance(value, torch.Tensor)]
        context.save_for_backward(*map(needed.pop, context.saved))
        context.mark_non_differentiable(*(each for each in _tupled(results) if not each.is_floating_point()))
        context.set_materialize_grads(False)
        # Only their shapes and dtypes are wanted, so these hold no memory.
        tensors = (*bound.items(), *zip(gradients.outputs, _tupled(results), strict=True))
        context.likes = {name: x.new_empty(()).expand(x.shape) for name, x in tensors if isinstance(x, torch.Tensor)}
        context.others, context.gradients, context.names = needed, gradients, names
        return results

    def backward(context: Any, *given: Any) -> Any:
        # A second derivative is refused only if an argument requires grad, so the saved tensors are arguments too.
        return torch.autograd.function.once_differentiable(differentiate)(context, *context.saved_tensors, *given)

    def differentiate(context: Any, *tensors: Any) -> tuple[Any, ...]:
        needed = context.others | dict(zip(context.saved, tensors, strict=False))
        outputs = dict(zip(context.gradients.outputs, tensors[len(context.saved) :], strict=True))
        return None, None, None, *map(context.gradients.run(needed, outputs, context.likes).get, context.names)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods)
