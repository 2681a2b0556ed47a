"""What calls a compiled kernel. Every wheel holds a copy, so it imports nothing of tilewheel.

Importing a built package reads this file alone; the rest waits for the first call.
"""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import inspect

    from .dispatch import Dispatcher
    from .signature import Signature

Recipe = Callable[[], tuple[Any, ...]]
"""Gives what `__reduce__` does, for a kernel that its module does not hold under its name."""


class Kernel:
    """A compiled kernel. The arguments' device picks the target, and their dtypes and extents the variant."""

    # The subclasses lay out the instance: `PythonKernel`, and the one that native/module.c makes.
    __slots__ = ()

    __name__: str
    _make_dispatcher: Callable[[], Dispatcher]
    _recipe: Recipe | None

    def __init__(
        self, module: str, name: str, doc: str, make_dispatcher: Callable[[], Dispatcher], recipe: Recipe | None = None
    ) -> None:
        vars(self).update(__module__=module, __name__=name, __qualname__=name, __doc__=doc)
        vars(self).update(_make_dispatcher=make_dispatcher, _recipe=recipe)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        finish = self._dispatcher.resolve(args, kwargs, self)
        assert callable(finish), "only the native subclass can follow a plan"
        return finish()

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """The results, and a function from a gradient for each float output to a tuple of the inputs' gradients."""
        from . import libraries

        gradients = self._dispatcher.own_gradients(self)
        return gradients.vjp(self._bind(*args, **kwargs), libraries)

    # What follows, down to `_delegate_to`, is for frameworks. docs/calling.md describes it.
    def _bind(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        from . import signature

        return signature.bind(self._dispatcher.signature, args, kwargs)

    def _prepare(self, bound: dict[str, Any], device: tuple[int, int]) -> Any:
        return self._dispatcher.prepare(bound, device, self)

    def _gradients(self, runner: Callable[[Any], Any]) -> Any:
        return self._dispatcher.gradients(self, runner)

    def _delegate_to(self, delegate: Callable[[Any], Any]) -> None:
        from . import libraries

        self._dispatcher.delegate, libraries.Torch.heeds_autocast = delegate, True

    def _resolve(self, values: tuple[Any, ...], keywords: tuple[str, ...] | None) -> Any:
        count = len(values) - len(keywords or ())
        return self._dispatcher.resolve(values[:count], dict(zip(keywords or (), values[count:], strict=True)), self)

    def _native_signature(self) -> tuple[Any, ...]:
        return self._dispatcher.native_signature()

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return self._make_dispatcher()

    @property
    def __signature__(self) -> inspect.Signature:
        return self._dispatcher.signature.inspected()

    @property
    def axes(self) -> dict[str, tuple[str, ...]]:
        """The extents of each operand as the kernel file writes them, such as `{"x": ("M", "N")}`."""
        return {operand.name: operand.extent_texts for operand in self._dispatcher.signature.operands}

    def __repr__(self) -> str:
        return f"<compiled kernel {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._recipe() if self._recipe else self.__name__

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self


class PythonKernel(Kernel):
    """For targets that launch from Python, which need no extension module."""


class Package:
    """What a compiled kernel file exports. `targets` are each `name:arch`, in the order in which calls try them."""

    def __init__(
        self,
        module: str,
        targets: list[str],
        docs: dict[str, str],
        kernel_type: type[Kernel] = PythonKernel,
        make_dispatcher: Callable[[str, list[str]], Dispatcher] | None = None,
        extras: Callable[[], dict[str, dict[str, Any]]] | None = None,
        derived: Callable[[str], tuple[str | None, ...]] | None = None,
    ) -> None:
        self._module = module
        self._targets = targets
        self._docs = docs
        self._kernel_type = kernel_type
        self._make_dispatcher = make_dispatcher or _packaged
        self._extras = extras or _packaged_extras
        self._derived = derived or (lambda name: (self._extras()[name]["forward"], self._extras()[name]["backward"]))
        self._by_target: dict[str, types.SimpleNamespace] = {}

    def exports(self) -> dict[str, Any]:
        exported = self._kernels(self._targets) | {"on": self.on}
        return exported | {"__all__": list(exported), "__getattr__": self._refuse, "__tilewheel__": self.describe}

    def describe(self) -> dict[str, Any]:
        """The kernels as plain data, for frameworks. docs/calling.md gives the form, which only ever gains keys."""
        return {
            name: describe(self._make_dispatcher(name, self._targets).signature, extras)
            for name, extras in self._extras().items()
        }

    def on(self, target: str) -> types.SimpleNamespace:
        """The kernels for one target, `name` or `name:arch`, where the arguments' device does not tell.

        Example:
            kernels.on("msl").softmax(x)
        """
        if target not in self._by_target:
            wanted = str(target).strip().lower()
            named = [each for each in self._targets if wanted in (each.lower(), each.partition(":")[0])]
            if not named:
                raise ValueError(
                    f"{self._module} was built for {', '.join(self._targets)}, not for {target!r}; "
                    "add that to `targets` under [tool.tilewheel]"
                )
            self._by_target[target] = types.SimpleNamespace(**self._kernels(named, target))
        return self._by_target[target]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of `on` finds it again in the module."""
        return importlib.import_module, (self._module,)

    def __deepcopy__(self, memo: object) -> Package:
        return self

    def _kernels(self, targets: list[str], asked: str | None = None) -> dict[str, Any]:
        def make(name: str, doc: str) -> Kernel:
            recipe = None if asked is None else lambda: (_kernel_on, (self.on, asked, name))
            return self._kernel_type(self._module, name, doc, functools.partial(dispatcher, name), recipe)

        def dispatcher(name: str) -> Dispatcher:
            made = self._make_dispatcher(name, targets)
            made.is_unordered = lambda: bool(self._extras()[name]["is_unordered"])
            saving, backward = self._derived(name)
            if backward:
                made.derived = lambda: (saving and kernels[saving], kernels[backward])
            return made

        kernels = {name: make(name, doc) for name, doc in self._docs.items()}
        return dict(kernels)

    def _refuse(self, name: str) -> None:
        raise AttributeError(
            f"module {self._module!r} has no attribute {name!r}: a compiled kernel file exports only its kernels and "
            f"`on`. If the file defines {name}, move it to another module"
        )


def describe(signature: Signature, extras: dict[str, Any]) -> dict[str, Any]:
    parameters = [parameter._asdict() for parameter in signature.parameters]
    own = {"choices": dict(signature.choices), "keywords": signature.keywords, "batches": signature.batches}
    return {"parameters": parameters, **own, **extras}


def _kernel_on(on: Callable[[str], types.SimpleNamespace], target: str, name: str) -> Any:
    return getattr(on(target), name)


def _packaged_extras() -> dict[str, dict[str, Any]]:
    from . import packaged

    return packaged.extras()


def _packaged(name: str, targets: list[str]) -> Dispatcher:
    from . import packaged

    return packaged.dispatcher(name, targets)
