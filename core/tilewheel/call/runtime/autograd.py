"""Runs a kernel under PyTorch's autograd.

tilewheel-torch holds this file too, to serve wheels of any age, so it imports only its neighbour.
"""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

from .gradients import Callee, Gradients, Named, packed


def wanting_gradients(bound: Named) -> list[str]:
    """The names of the arguments for which autograd wants a graph."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return []
    return [name for name, value in bound.items() if isinstance(value, torch.Tensor) and value.requires_grad]


def check_determinism(callee: Callee) -> None:
    torch = sys.modules["torch"]
    if torch.are_deterministic_algorithms_enabled() and callee.is_unordered():
        message = (
            f"{callee.name} adds floats in no fixed order, and torch.use_deterministic_algorithms is on. For a "
            "derived backward, write @kernel(grad=..., deterministic=True); for a sum of your own, use Exclusive"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def with_autograd(gradients: Gradients, bound: Named) -> Any:
    """The kernel works on copies of what it mutates, so autograd sees those writes as `copy_`."""
    gradients.refuse_outputs(bound)
    for name in wanting_gradients(bound):
        if name not in gradients.inputs:
            raise RuntimeError(
                f"{gradients.forward.name}: '{name}' requires grad, and there is no backward kernel for it. Use "
                f".detach(), or add it to grad=(...), or grad_{name} to {gradients.backward.name}"
            )
    before = {**bound, **{name: bound[name].clone() for name in gradients.remembered if name in bound}}
    results = _Application(gradients.saving, before, gradients).apply()
    for name in (name for name in gradients.forward.mutated if name in bound):
        results[name] = bound[name].copy_(results[name])
    return packed([results[name] for name in gradients.forward.returned(bound)])


class _Application:
    """One call, as an `autograd.Function` sees it. With no `gradients` it is that of a backward kernel."""

    def __init__(self, callee: Callee, bound: Named, gradients: Gradients | None) -> None:
        self.callee, self.gradients, self.names = callee, gradients, tuple(bound)
        self.returned = callee.returned(bound)
        self._values: tuple[Any, ...] = tuple(bound.values())

    def apply(self) -> dict[str, Any]:
        # The graph holds this object, and must hold no tensor but those that are saved.
        values, self._values = self._values, ()
        function = _function(sys.modules["torch"]._C._are_functorch_transforms_active())
        return dict(zip(self.returned, function.apply(self, *values), strict=True))

    def forward(self, *values: Any) -> tuple[Any, ...]:
        check_determinism(self.callee)
        bound = dict(zip(self.names, values, strict=True))
        bound |= {name: bound[name].clone() for name in self.callee.mutated if name in bound}
        return tuple(self.callee(bound).values())

    def save(self, context: Any, values: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        context.application = self
        context.set_materialize_grads(False)
        if (gradients := self.gradients) is None:
            return
        bound, results = dict(zip(self.names, values, strict=True)), dict(zip(self.returned, outputs, strict=True))
        needed, tensor = gradients.needed(bound, results), sys.modules["torch"].Tensor
        context.saved = [name for name, value in needed.items() if isinstance(value, tensor)]
        context.save_for_backward(*map(needed.pop, context.saved))
        context.others = needed
        context.likes = {name: (x.shape, x.dtype) for name, x in (bound | results).items() if isinstance(x, tensor)}

    def backward(self, context: Any, *incoming: Any) -> tuple[Any, ...]:
        torch, gradients = sys.modules["torch"], self.gradients
        if gradients is None:
            raise RuntimeError(f"{self.callee.name} has no derivative, so one cannot differentiate twice through it")
        pairs = zip(self.returned, incoming, strict=True)
        given = {name: each for name, each in pairs if name in gradients.incoming}
        first = next((each for each in given.values() if each is not None), None)
        if first is None:
            return (None,) * (1 + len(self.names))
        for name, message in gradients.ignored(given).items():
            # A compiled graph gives zeros for an output that is not used. This test neither waits nor breaks it.
            local = given[name].to_local() if hasattr(given[name], "to_local") else given[name]
            torch._assert_async((local == 0).all(), message)

        def zeros(name: str) -> Any:
            return first.new_zeros(context.likes[name][0], dtype=context.likes[name][1])

        needed = context.others | dict(zip(context.saved, context.saved_tensors, strict=True))
        frozen = [name for name, needs in zip(self.names, context.needs_input_grad[1:], strict=True) if not needs]
        arguments = {**gradients.arguments(needed, given, self.names, zeros), **gradients.switches(frozen)}
        backward = gradients.backward
        if not backward.has_backward and (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()):
            found = _Application(backward, arguments, None).apply()
        else:
            check_determinism(backward)
            found = backward(arguments)
        return None, *(None if name in frozen else found.get(f"grad_{name}") for name in self.names)


@functools.cache
def _function(is_for_transforms: bool) -> Any:
    """`torch.func` needs the context set up apart from the call, which costs more."""

    def forward(application: _Application, *values: Any) -> tuple[Any, ...]:
        return application.forward(*values)

    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        inputs[0].save(context, inputs[1:], outputs)

    def both(context: Any, application: _Application, *values: Any) -> tuple[Any, ...]:
        application.save(context, values, outputs := application.forward(*values))
        return outputs

    def backward(context: Any, *incoming: Any) -> Any:
        return context.application.backward(context, *incoming)

    def jvp(context: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{context.application.callee.name} has no forward-mode derivative; use reverse mode")

    functions = {"forward": forward, "setup_context": setup_context} if is_for_transforms else {"forward": both}
    methods = {name: staticmethod(each) for name, each in {**functions, "backward": backward, "jvp": jvp}.items()}  # type: ignore[arg-type, var-annotated, unused-ignore]
    return type(
        "Kernel", (sys.modules["torch"].autograd.Function,), {**methods, "generate_vmap_rule": is_for_transforms}
    )
