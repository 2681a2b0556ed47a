"""Ties a kernel to its backward kernel, whose parameters are matched by name, for arrays of any library.

tilewheel-torch holds this file too, to serve wheels of any age, so it imports nothing of the runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Named = Mapping[str, Any]


class Callee:
    """A kernel, or what a framework runs in its place.

    Args:
        parameters: Each has the `name`, `mode` and `is_nullable` that `__tilewheel__()` gives.
        run: Takes arguments by name, and returns what the kernel would.
        is_unordered: Whether it adds floats in no fixed order.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Any],
        keywords: Collection[str],
        run: Callable[[Named], Any],
        is_unordered: Callable[[], bool],
        has_backward: bool,
    ) -> None:
        self.name, self.keywords, self.run = name, keywords, run
        self.is_unordered, self.has_backward = is_unordered, has_backward
        self.read = [each.name for each in parameters if each.mode in ("In", "InOut")]
        self.written = {each.name: each for each in parameters if each.mode != "In"}
        self.mutated = [name for name, each in self.written.items() if each.mode == "InOut" or each.is_nullable]
        """What it writes only in arrays that are passed."""

    def returned(self, given: Collection[str]) -> list[str]:
        return [name for name in self.written if name in given or name not in self.mutated]

    def __call__(self, bound: Named) -> dict[str, Any]:
        return self.named(bound, self.run(bound))

    def named(self, bound: Named, results: Any) -> dict[str, Any]:
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        return dict(zip(self.returned(bound), results, strict=True))


def packed(results: Sequence[Any]) -> Any:
    """As a kernel returns them."""
    return results[0] if len(results) == 1 else tuple(results) or None


class Gradients:
    """`saving` is the forward with outputs for the backward, if any. `sizes` gives a call's Dims and dtypes."""

    def __init__(
        self, forward: Callee, saving: Callee | None, backward: Callee, sizes: Callable[[Named], Named]
    ) -> None:
        self.forward, self.saving, self.backward, self._sizes = forward, saving or forward, backward, sizes
        self.inputs = [name.removeprefix("grad_") for name in backward.written]
        """Those that get a gradient."""
        self.incoming = {
            name: f"grad_{name}_after" if each.mode == "InOut" else f"grad_{name}"
            for name, each in forward.written.items()
        }
        """The backward's name for the gradient of each operand that the forward writes."""
        self.remembered = [name for name in forward.mutated if name in forward.read and name in backward.read]
        """The InOut operands of which the backward needs what they held before the call."""

    def refuse_outputs(self, bound: Named) -> None:
        if passed := [name for name in self.forward.written if name in bound and name not in self.forward.mutated]:
            raise ValueError(f"{self.forward.name}: for a gradient the call allocates '{passed[0]}', so leave it out")

    def needed(self, bound: Named, results: Named) -> dict[str, Any]:
        """What the backward takes of the arguments as they were, and of the results of `saving`."""
        known = {**bound, **{name: each for name, each in results.items() if name not in self.remembered}}
        needed = {name: known[name] for name in self.backward.read if name in known}
        if self.backward.keywords:
            sizes = self._sizes(bound)
            needed |= {name: sizes[name] for name in self.backward.keywords}
        return needed

    def arguments(self, needed: Named, given: Named, names: Collection[str], zeros: Callable[[str], Any]) -> Named:
        """All that the backward takes.

        Args:
            given: A gradient, or None, for each operand that the forward wrote.
            names: The forward's arguments.
            zeros: Makes an array like one of the forward's operands.
        """
        arguments = dict(needed)
        for name, gradient in given.items():
            if self.incoming[name] in self.backward.read:
                arguments[self.incoming[name]] = zeros(name) if gradient is None else gradient
        optional = (name for name in self.inputs if name in names and f"grad_{name}" in self.backward.mutated)
        return arguments | {f"grad_{name}": zeros(name) for name in optional}

    def switches(self, frozen: Collection[str]) -> dict[str, bool]:
        """More arguments, with which a derived backward skips these inputs."""
        found = {f"needs_grad_{name}": name not in frozen for name in self.inputs}
        taken = {*self.backward.read} - {*self.forward.read}
        return {name: is_on for name, is_on in found.items() if name in taken}

    def ignored(self, given: Named) -> dict[str, str]:
        """The outputs whose gradients would be lost, each with a message."""
        names = (name for name, each in given.items() if each is not None)
        return {
            name: f"{self.forward.name}: '{name}' has a gradient, which {self.backward.name} does not take. "
            f"Add {self.incoming[name]} to its parameters, or cut that output off"
            for name in names
            if self.incoming[name] not in self.backward.read
        }

    def vjp(self, bound: Named, arrays: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """`arrays` has `copy_of`, `zeros_like` and `adopted`, as the runtime's `libraries` does."""
        self.refuse_outputs(bound)
        before = {**bound, **{name: arrays.copy_of(bound[name]) for name in self.remembered if name in bound}}
        results = self.saving(bound)
        needed, likes, written = self.needed(before, results), {**bound, **results}, self.forward.returned(bound)
        floats = [name for name in written if "float" in str(results[name].dtype)]

        def pullback(*gradients: Any) -> tuple[Any, ...]:
            if len(gradients) != len(floats):
                reason = f"takes a gradient, or None, for each of {', '.join(floats)}, and got {len(gradients)}"
                raise TypeError(f"the pullback of {self.forward.name} {reason}")
            given = dict(zip(floats, gradients, strict=True))
            for message in self.ignored(given).values():
                raise ValueError(message)
            found = self.backward(self.arguments(needed, given, bound, lambda name: arrays.zeros_like(likes[name])))
            return tuple(arrays.adopted(bound[n], found[f"grad_{n}"]) if n in bound else None for n in self.inputs)

        return packed([results[name] for name in written]), pullback
