"""Picks the target and the build for a call, and runs those that launch from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from . import libraries
from .autograd import wanting_gradients, with_autograd
from .checker import Call, Pairs, check, overlap_error
from .dtypes import BY_LIBRARY_NAME, DTYPES
from .gradients import Callee, Gradients, Named
from .mlx import call_with_mlx, mlx_arguments
from .prepared import Prepared, check_shapes, prepared
from .signature import Extent, Signature, Variant, bind, merged_shape
from .steps import Launch
from .views import HOST, Device, Unusable, View, device_name

Plan = tuple[Any, ...]
"""What native/plans.c keeps for all calls with the same dtypes, device and fixed extents."""


_PLAIN, _MAY_BE_NONE, _PICKS = -1, -2, -3
"""The roles of native/call.h."""


class NotBuilt(Exception):
    """Why a target has no build for a call."""


class NativeBuild(NamedTuple):
    """One variant's `tw_sequence`."""

    address: int
    variant: Variant
    dims: tuple[str, ...]
    covered: tuple[str, ...]
    in_place: Pairs
    without_copy: Pairs
    """Those of `in_place` for which the code may read what it writes."""

    def plan(self, signature: Signature, call: Call) -> Plan:
        names = [*(each.name for each in signature.parameters), *signature.keywords]
        aliases = {name: sum(1 << names.index(b) for a, b in self.without_copy if a == name) for name in names}
        slots = [
            (DTYPES[call.dtypes.get(name, "boolean")], name in self.covered, name in call.dtypes, aliases[name])
            for name in names
        ]
        return (
            self.address,
            tuple(self.variant.get(dim, -1) for dim in signature.dims),
            tuple(map(signature.dims.index, self.dims)),
            tuple(slots),
        )


class LaunchedBuild:
    """A `Launch` on NumPy arrays, or on the device's own tensors if `launcher` describes those."""

    without_copy: Pairs = ()

    def __init__(self, launch: Launch, covered: tuple[str, ...], in_place: Pairs, launcher: Any = None) -> None:
        self.launch = launch
        self.covered = covered
        self.in_place = in_place
        self.launcher = launcher if hasattr(launcher, "describe") else None
        self._takes_host_arrays: bool = getattr(launcher, "TAKES_HOST_ARRAYS", False)
        self.device_type: int | None = getattr(launcher, "DLPACK_DEVICE", None)
        """That whose buffers it takes, besides the host's arrays."""

    def for_call(self, call: Call) -> LaunchedBuild:
        """Without its launcher's own tensors, if the call has others and it takes those too."""
        if self._takes_host_arrays and not any(view.strides is None for view in call.views.values()):
            return LaunchedBuild(self.launch, self.covered, self.in_place)
        return self

    def run(self, signature: Signature, call: Call) -> Any:
        like = next(iter(call.arrays.values()), None)
        results, operands = dict(call.arrays), {}
        present = [operand for operand in signature.operands if operand.name in call.shapes]
        for operand in present:
            name = operand.name
            if name not in results:
                shape, dtype = call.shapes[name], call.dtypes[name]
                results[name] = (self.launcher or libraries).allocate(shape, dtype, like)
                if results[name] is None:
                    raise TypeError(f"{signature.name}: cannot allocate an output for this array library; pass it")
                if name not in self.covered:
                    self._clear(results[name])
            operands[name] = self._operand(results[name], merged_shape(operand, call.extents), like)
        for library in {libraries.library_of(each) for each in call.arrays.values() if call.device != HOST}:
            library.synchronize(call.device)
        self.launch(operands, call.extents, call.scalars)
        written = [operand.name for operand in present if operand.is_written]
        for name in written:
            if name in call.arrays:
                libraries.library_of(results[name]).note_writes((results[name],))
            elif like is not None and not self.launcher:
                results[name] = libraries.library_of(like).adopt(like, results[name])
        return results[written[0]] if len(written) == 1 else tuple(results[name] for name in written) or None

    def _clear(self, array: Any) -> None:
        if self.launcher:
            self.launcher.clear(array)
        else:
            array[...] = 0

    def _operand(self, array: Any, shape: tuple[int, ...], like: Any) -> Any:
        if self.launcher:
            return array
        if self.device_type:
            # An output of MLX's is lent through NumPy, so only the library of `like` knows its buffer.
            is_lent = libraries.library_of(array).kind == libraries.NUMPY and like is not None
            view = libraries.library_of(like if is_lent else array).device_view(array)
            if view.device[0] == self.device_type:
                return view.in_buffer(shape)
        plain = _as_numpy(array)
        return plain if plain.shape == shape else plain.reshape(shape)


def _through_copies(kernel: Callable[..., Any], signature: Signature, bound: Mapping[str, Any], call: Call) -> Any:
    """Compiled code has one stride for a Batch, and takes it that an input never changes."""
    names = (*call.scattered, *(given for _, given in call.in_place))
    copies = {name: libraries.library_of(bound[name]).dense_copy(bound[name]) for name in names}
    results = kernel(**{**bound, **copies})
    originals = {
        id(copies[each.name]): each.name for each in signature.operands if each.is_written and each.name in copies
    }
    for name in originals.values():
        bound[name][...] = copies[name]

    def own(result: Any) -> Any:
        return bound[originals[id(result)]] if id(result) in originals else result

    return tuple(map(own, results)) if isinstance(results, tuple) else own(results)


def _as_numpy(array: Any) -> Any:
    view = libraries.view_of(array)
    return view.owner if libraries.library_of(array).kind == libraries.NUMPY else view.numpy()


class Route(Protocol):
    """One kernel's builds for one target."""

    name: str

    def launcher(self) -> Any:
        """The module that launches them, if Python does."""

    def build(self, call: Call) -> NativeBuild | LaunchedBuild:
        """Raises `NotBuilt` if there is none for the call."""


class Dispatcher:
    """`routes` gives the targets to try for a device, best first; for None, those with tensors of their own."""

    def __init__(
        self, signature: Signature, routes: Callable[[Device | None], Iterable[Route]], native: Callable[[], Any]
    ) -> None:
        self.signature = signature
        self._routes = routes
        self._native = native
        self.derived: Callable[[], tuple[Any, Any]] | None = None
        """Gives the forward that saves residuals, or None, and the backward kernel."""
        self.is_unordered: Callable[[], bool] = bool
        """Whether it adds floats in no fixed order."""
        self.delegate: Callable[[Named], Callable[[], Any] | None] | None = None
        """A framework's. It sees each call that C does not serve, and gives what finishes those that it takes."""
        self._gradients: Gradients | None = None

    def callee(self, run: Callable[[Named], Any]) -> Callee:
        own = self.signature
        return Callee(own.name, own.parameters, own.keywords, run, self.is_unordered, self.derived is not None)

    def gradients(self, kernel: Any, runner: Callable[[Any], Callable[[Named], Any]]) -> Gradients:
        """`runner` gives the way to run this kernel, and those that it has for its gradients."""
        signature = self.signature
        if self.derived is None:
            raise TypeError(f"{signature.name} has no gradients; write @kernel(grad=True), or name a backward= kernel")

        def sizes(bound: Named) -> Named:
            call = check_shapes(signature, bound, HOST)
            return call.variant | call.extents

        forward, saving, backward = (
            each and each._dispatcher.callee(runner(each)) for each in (kernel, *self.derived())
        )
        return Gradients(forward, saving, backward, sizes)

    def own_gradients(self, kernel: Any) -> Gradients:
        if self._gradients is None:
            self._gradients = self.gradients(kernel, lambda each: lambda bound: each(**bound))
        return self._gradients

    def prepare(self, bound: Named, device: Device, kernel: Any) -> Prepared:
        call = check_shapes(self.signature, bound, device)
        plan = self._among(self._routes(device), bound, call, kernel)
        if not isinstance(plan, tuple):
            raise ValueError(f"{self.signature.name}: its target launches from Python, so compiled code cannot call it")
        return prepared(self.signature, call, plan, self._native)

    def resolve(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], kernel: Callable[..., Any]
    ) -> Plan | Callable[[], Any]:
        """Checks a call of `kernel`. Returns a plan for the C caller, or a function that finishes the call."""
        bound = bind(self.signature, args, kwargs)
        if self.delegate and (delegated := self.delegate(bound)):
            return delegated
        if self.derived and wanting_gradients(bound):
            return functools.partial(with_autograd, self.own_gradients(kernel), bound)
        if mlx_arguments(bound):
            gradients = functools.partial(self.own_gradients, kernel) if self.derived else None
            return functools.partial(call_with_mlx, kernel, gradients, bound)
        first = next((bound[operand.name] for operand in self.signature.operands if operand.name in bound), None)
        if first is not None and _may_be_a_vendors(first):
            for route in self._routes(None):
                launcher = route.launcher()
                if hasattr(launcher, "describe") and launcher.describe(first) is not None:
                    return self._among([route], bound, self._check_own(route, launcher, bound), kernel)
        call = check(self.signature, bound, libraries.view_of)
        return self._among(self._routes(call.device), bound, call, kernel)

    def _among(
        self, routes: Iterable[Route], bound: Mapping[str, Any], call: Call, kernel: Callable[..., Any]
    ) -> Plan | Callable[[], Any]:
        reasons: list[str] = []
        mistakes: list[TypeError] = []
        is_served = False
        for route in routes:
            try:
                build = route.build(call)
                for pair in call.in_place:
                    if pair not in build.in_place or call.views[pair[0]].strides is None:
                        raise overlap_error(self.signature, *pair)
                if call.scattered or not {*call.in_place} <= {*build.without_copy}:
                    return functools.partial(_through_copies, kernel, self.signature, bound, call)
                if isinstance(build, NativeBuild):
                    native = self._native()
                    if not native.serves(build.address, call.device[0]):
                        raise NotBuilt("does not run there")
                    is_served = True
                    native.initialise(build.address, self.signature.name)
                    if (refusal := native.refusal(build.address, *call.device)) is not None:
                        raise NotBuilt(f"says: {refusal}")
                    return build.plan(self.signature, call)
                if is_served:
                    # A native target owns this device, and its refusal must not become a move to another chip.
                    break
                build = build.for_call(call)
                if build.launcher:
                    call = self._check_own(route, build.launcher, bound)
                elif call.device != HOST and call.device[0] != build.device_type:
                    raise NotBuilt("takes arrays in the host's memory")
                return functools.partial(build.run, self.signature, call)
            except NotBuilt as reason:
                reasons.append(f"{route.name} {reason}")
            except _ForeignTensor as foreign:
                mistakes.append(TypeError(*foreign.args))
        if mistakes and not reasons:
            raise mistakes[0]
        subject = f"argument '{next(iter(call.arrays))}' is" if call.arrays else "the call is"
        reasons = reasons or ["none is installed for it"]
        raise ValueError(
            f"{self.signature.name}: {subject} on {device_name(call.device)}, and no target takes the call: "
            + "; ".join(reasons)
        )

    def _check_own(self, route: Route, launcher: Any, bound: Mapping[str, Any]) -> Call:
        def view_of(tensor: object) -> View:
            if (described := launcher.describe(tensor)) is None:
                raise Unusable(_ForeignTensor, f"must be a tensor of {route.name}, not {type(tensor).__name__}")
            dtype, shape = described
            return View(BY_LIBRARY_NAME.get(dtype, dtype), tuple(shape), None, id(tensor), 1, HOST, True, tensor)

        return check(self.signature, bound, view_of)

    def native_signature(self) -> tuple[Any, ...]:
        """What native/plans.c reads, to serve every call like one that `resolve` has passed."""
        signature = self.signature

        def numbered(extent: Extent, is_whole: bool = True) -> tuple[Any, ...]:
            if isinstance(extent, tuple):
                return extent[0][0], numbered(extent[1], False), numbered(extent[2], False)
            if isinstance(extent, str):
                return "b" if is_whole and extent in signature.batches else "d", signature.dims.index(extent)
            return "n", extent

        parameters = tuple(
            (
                each.name,
                None if each.shape is None else tuple(map(numbered, each.shape)),
                each.default,
                each.keyword_only,
                each.is_optional,
                each.is_written,
                _PICKS if each.flag else _MAY_BE_NONE if each.is_nullable else _PLAIN,
            )
            for each in signature.parameters
        )
        roles = [signature.dims.index(name) if name in signature.dims else _PICKS for name in signature.keywords]
        parameters += tuple(
            (name, None, None, True, True, False, role) for name, role in zip(signature.keywords, roles, strict=True)
        )
        return (
            signature.name,
            parameters,
            len(signature.dims),
            bool(signature.batches),
            libraries,
            libraries.allocate,
            "requires_grad",
        )


class _ForeignTensor(TypeError):
    """An argument that a launcher does not take, though another target may."""


def _may_be_a_vendors(array: object) -> bool:
    """Asking a launcher may import its vendor's runtime, so the usual arrays and mistakes skip that."""
    library = libraries.library_of(array)
    if isinstance(library, libraries.Torch):
        return library.is_external(array)
    return type(library) in (libraries.Library, libraries.Foreign) and type(array).__module__ not in (
        "builtins",
        "numpy",
    )
