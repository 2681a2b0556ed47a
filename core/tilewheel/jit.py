"""Runs kernels from their source, with no package. A variant is compiled at its first call."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast, overload

from tilewheel import interpreter, pickling
from tilewheel.analysis import assigned_operands, has_unordered_sums, in_place_pairs
from tilewheel.backend import LaunchedArtifact, NativeArtifact, Options, PrintedKernel, Target
from tilewheel.backend.discovery import Backend, backend_for_device, find_backend, find_target
from tilewheel.call import runtime
from tilewheel.call.description import describe_extras, describe_signature, describe_steps, native_build, typed_variant
from tilewheel.call.runtime.checker import Call
from tilewheel.call.runtime.dispatch import Dispatcher, LaunchedBuild, NativeBuild, Route
from tilewheel.call.runtime.steps import Steps
from tilewheel.call.runtime.views import DEVICE_NAMES, Device
from tilewheel.compiler import cache
from tilewheel.compiler.linking import Part, link_library, sequence_addresses
from tilewheel.compiler.lowering import MAX_VARIANTS, Lowering, checked_options, open_dims, variants_for
from tilewheel.compiler.pipeline import prepare_and_lower
from tilewheel.compiler.probe import probe
from tilewheel.errors import ConfigError, Error, KernelError, LowerError
from tilewheel.frontend import Constants, KernelSource, trace
from tilewheel.frontend.constants import MISSING
from tilewheel.frontend.trace import derive_signatures
from tilewheel.ir import Choice, Sequence
from tilewheel.language import Signature, Variant

Build = NativeBuild | LaunchedBuild
Routes = Callable[[Device | None], Iterable[Route]]

_PROBE_EXTENT = 64
_KEPT_STATES = 8


class Kernel(KernelSource):
    """A kernel's source. Calling it compiles it for the arguments' device, on first use.

    It is compiled again once anything that it reads from Python has changed, such as a helper or a constant.
    """

    _states: tuple[tuple[Traces, runtime.Kernel], ...] = ()
    """What it was compiled with and to, the latest first."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        states = self._states
        if states and states[0][0].constants.is_current():
            return states[0][1](*args, **kwargs)
        return self._compiled()(*args, **kwargs)

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """The results, and a function from a gradient for each float output to a tuple of the inputs' gradients."""
        return self._compiled().vjp(*args, **kwargs)

    @functools.cached_property
    def derived(self) -> tuple[Kernel | None, Kernel | None]:
        """The forward that saves residuals, and the backward kernel, as far as it has them. For a build."""
        return self.derive(Constants())

    def derive(self, constants: Constants) -> tuple[Kernel | None, Kernel | None]:
        def made(signature: Signature) -> Kernel:
            derived = Kernel(self.function, {})
            vars(derived).update(derived_from=self, signature=signature, __name__=signature.name)
            return derived

        if not self.grad:
            return None, cast("Kernel | None", self.backward)
        try:
            saving, backward = derive_signatures(self, constants)
        finally:
            constants.accept_changes()
        return made(saving) if saving else None, made(backward)

    def _exports(self) -> dict[str, Any]:
        """For frameworks: what a built module would hold for it, with the constants as they are now."""
        compiled = self._compiled()
        traces = next(each for each, own in self._states if own is compiled)
        family = {each.kernel.__name__: each for each in (traces, *traces.derived) if each}
        callables = filter(None, (compiled, *(compiled._dispatcher.derived or tuple)()))

        def describe() -> dict[str, Any]:
            kernels = {name: each.kernel for name, each in family.items()}
            named = {each: name for name, each in kernels.items()}
            links = {self.__name__: tuple(named[each.kernel] if each else None for each in traces.derived)}
            sequences = [(name, sequence) for name, each in family.items() for sequence in each.all()]
            extras = describe_extras(kernels, sequences, links)
            return {
                name: runtime.describe(describe_signature(kernels[name].signature, name), extras[name])
                for name in kernels
            }

        return {**dict(zip(family, callables, strict=True)), "__tilewheel__": describe}

    def _compiled(self) -> runtime.Kernel:
        states = self._states
        state = next((each for each in states if each[0].constants.is_current()), None)
        if state is None:
            traces = Traces(self, Constants())
            state = traces, compile_for_arguments(traces)
        self._states = (state, *(each for each in states if each is not state))[:_KEPT_STATES]
        return state[1]

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduce_kernel(self)

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self


@overload
def kernel(function: Callable[..., None]) -> Kernel: ...
@overload
def kernel(*, backward: Kernel) -> Callable[[Callable[..., None]], Kernel]: ...
@overload
def kernel(*, grad: bool | Iterable[str], deterministic: bool = False) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    *,
    backward: Kernel | None = None,
    grad: bool | Iterable[str] = False,
    deterministic: bool = False,
) -> Any:
    """Marks a function as a kernel, and keeps its name, docstring and signature.

    Args:
        backward: The kernel for its gradients. That reads any of this one's arguments by name and `grad_X` for an
            output X, and writes `grad_X` for an input X.
        grad: In place of `backward`, the inputs for which to derive one. True is every float operand that is read.
        deterministic: Derive one whose sums keep a fixed order, even where that is slower.

    Example:
        @kernel
        def add(a: f32[N], b: f32[N], out: Out[f32[N]]):
            for n in grid(tiles(N)):
                out[n] = a[n] + b[n]
    """
    if backward is not None and not isinstance(backward, Kernel):
        raise KernelError(f"backward={backward!r} is not a kernel", hint="define it above this one, with @kernel")
    if not isinstance(grad, bool):
        grad = (
            (grad,)
            if isinstance(grad, str)
            else tuple(dict.fromkeys(map(str, grad)))
            if isinstance(grad, Iterable)
            else (str(grad),)
        )
    if grad and backward:
        raise KernelError("a kernel has grad= or backward=, and not both", hint="grad= derives the backward kernel")
    if deterministic and not grad:
        raise KernelError("deterministic= is for the backward that grad= derives", hint="for a sum, use Exclusive[...]")
    if function is None:
        return functools.partial(kernel, backward=backward, grad=grad, deterministic=deterministic)
    if not isinstance(function, types.FunctionType):
        raise KernelError(f"@kernel takes a function, not {function!r}", hint="put it directly above a `def`")
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    made = Kernel(
        function, dict(caller.f_locals) if caller and caller.f_locals is not caller.f_globals else {}, backward
    )
    made.grad, made.is_deterministic = grad, bool(deterministic)
    return made


class Traces:
    """A kernel's variants, all traced with the same constants, each when it is first needed."""

    def __init__(self, kernel: Kernel, constants: Constants) -> None:
        self.kernel = kernel
        self.constants = constants
        self._sequences: dict[tuple[tuple[str, Choice], ...], Sequence] = {}

    @classmethod
    def bound(cls, kernel: Kernel, keeps_breakpoints: bool = False) -> Traces:
        """With the constants as they are now."""
        traces, signature = cls(kernel, Constants(keeps_breakpoints)), _checked(kernel).signature
        if not traces.constants.bind(kernel) and math.prod(map(len, signature.choices.values())) <= MAX_VARIANTS:
            list(traces.all())
        return traces

    @functools.cached_property
    def derived(self) -> tuple[Traces | None, ...]:
        """Those of `Kernel.derived`."""
        return tuple(Traces(each, self.constants) if each else None for each in self.kernel.derive(self.constants))

    def all(self) -> Iterator[Sequence]:
        """The call that needs a faulty variant reports it."""
        for variant in self.kernel.signature.variants():
            with contextlib.suppress(Error):
                yield self[variant]

    def __getitem__(self, variant: Variant) -> Sequence:
        key = tuple(variant.items())
        if key not in self._sequences:
            self._refuse_if_changed("this variant cannot be compiled")
            try:
                self._sequences[key] = trace(self.kernel, variant, constants=self.constants)
            finally:
                self.constants.accept_changes()
        return self._sequences[key]

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_if_changed("it cannot be pickled")
        return Traces, (self.kernel, self.constants)

    def _refuse_if_changed(self, consequence: str) -> None:
        if (thing := self.constants.changed_object()) is not MISSING:
            raise KernelError(
                f"a {type(thing).__name__} that `{self.kernel.__name__}` reads has changed since, so {consequence}",
                self.kernel.signature.location,
                "call tw.compile again, or keep the constants in a list, a dict, a NumPy array or attributes",
            )


def compile(kernel: Kernel, target: str, options: Options | None = None, simulate: bool = False) -> runtime.Kernel:
    """The kernel as a callable for a named target. Each variant is lowered at its first call, and cached on disk.

    Helpers and constants are bound now: later changes to them do not reach the callable.

    Args:
        target: `name` or `name:arch`, as `tilewheel targets` lists them.
        options: The backend's own, such as tile sizes.
        simulate: Run the printed code in the target's simulator, on NumPy arrays.

    Example:
        y = tw.compile(softmax, "cpu")(x)
    """
    return _compile(Traces.bound(kernel), target, checked_options(options), simulate)


def _compile(traces: Traces, target: str, options: Options, simulate: bool) -> runtime.Kernel:
    route = (_Simulated if simulate else Compiled)(traces, *find_target(target), options)
    recipe = functools.partial(pickling.reduce_call, _compile, traces, target, options, simulate)
    again = functools.partial(_compile, target=target, options=options, simulate=simulate)
    return _as_callable(
        traces, again, lambda device: [route], runtime.PythonKernel if simulate else kernel_type(), recipe
    )


def interpret(kernel: Kernel, strict: bool = True, tile: int | None = None) -> runtime.Kernel:
    """The kernel as a callable that runs its IR on NumPy: the meaning that every backend is held to.

    Args:
        strict: Raise on races and indices out of range. If not, read 0 and drop writes there.
        tile: The size of the tiles that the kernel leaves open.

    Example:
        expected = tw.interpret(softmax)(x)
    """
    traces = Traces.bound(kernel, keeps_breakpoints=True)
    return _interpret(traces, {"strict": strict} | ({} if tile is None else {"tile": tile}))


def _interpret(traces: Traces, settings: Mapping[str, Any]) -> runtime.Kernel:
    route, recipe = (
        _Interpreted(traces, settings),
        functools.partial(pickling.reduce_call, _interpret, traces, settings),
    )
    again = functools.partial(_interpret, settings=settings)
    return _as_callable(traces, again, lambda device: [route], runtime.PythonKernel, recipe)


def printed_kernels(
    kernel: Kernel, target: str, /, options: Options | None = None, **fixed: object
) -> list[PrintedKernel]:
    """The kernel as the target's source text. Keywords fix extents, `one_of`s and flags; each variant left is printed.

    Example:
        print(tw.printed_kernels(softmax, "cpu", T=tw.f32)[0].source)
    """
    backend, found = find_target(target)
    signature = _checked(kernel).signature
    variants = variants_for(signature, found, fixed)
    if found.needs_fixed_extents and (missing := open_dims(signature, fixed)):
        example = ", ".join(f"{name}=256" for name in missing)
        raise ConfigError(f"{found} needs fixed extents for {signature.name}", hint=f"give them, as in {example}")
    lowerings = (Lowering(trace(kernel, variant), backend, found, checked_options(options)) for variant in variants)
    return [printed for lowering in lowerings for printed in lowering.printed]


def compile_for_arguments(traces: Traces) -> runtime.Kernel:
    """Calls go to the backend for their DLPack device type, at an architecture that runs there."""

    @functools.cache
    def route(name: str, arch: str | None) -> Compiled:
        backend = find_backend(name)
        return Compiled(traces, backend, backend.target(arch), {})

    def routes(device: Device | None) -> Iterator[Route]:
        if device is not None and (name := serving(DEVICE_NAMES.get(device[0], ""))):
            # One for just this machine compiles soonest.
            yield from (route(name, arch) for arch in native(name))
            yield (default := route(name, None))
            yield from (route(name, arch) for arch in reversed(default.target.archs) if arch != default.target.arch)

    serving, native = (
        functools.cache(backend_for_device),
        functools.cache(lambda name: find_backend(name).native_archs()),
    )
    return _as_callable(traces, compile_for_arguments, routes, kernel_type())


def dispatcher_for(kernel: Kernel, name: str, routes: Routes) -> Dispatcher:
    return Dispatcher(describe_signature(kernel.signature, name), routes, _call_path)


def kernel_type() -> type[runtime.Kernel]:
    """Native where a compiler is at hand. Without one, a target that needs it says so at the call."""
    try:
        return _native_kernel_type()
    except ConfigError:
        return runtime.PythonKernel


@functools.cache
def _native_kernel_type() -> type[runtime.Kernel]:
    return cast("type[runtime.Kernel]", _call_path().kernel_type(runtime.Kernel))


def _as_callable(
    traces: Traces,
    again: Callable[[Traces], runtime.Kernel],
    routes: Routes,
    kind: type[runtime.Kernel],
    recipe: runtime.Recipe | None = None,
) -> runtime.Kernel:
    """`again` makes the same kind of callable for the kernels of its gradients."""
    kernel = traces.kernel
    dispatcher = dispatcher_for(kernel, kernel.__name__, routes)
    dispatcher.is_unordered = functools.cache(lambda: any(map(has_unordered_sums, traces.all())))
    if kernel.backward or kernel.grad:
        dispatcher.derived = functools.cache(lambda: tuple(each and again(each) for each in traces.derived))  # type: ignore[assignment]
    return kind(kernel.function.__module__, kernel.__name__, kernel.signature.doc, lambda: dispatcher, recipe)


def _checked(kernel: Kernel) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a function marked with @kernel, from its source, not {kernel!r}")
    return kernel


@functools.cache
def _call_path() -> types.ModuleType:
    spec = importlib.util.spec_from_file_location("tilewheel.call.native", link_library([], with_call_path=True))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Traced:
    """A `Route` that makes each build when a call first needs it."""

    name: str
    fixes_extents = False

    def __init__(self, traces: Traces) -> None:
        self.traces = traces
        self._builds: dict[tuple[tuple[str, int | str], ...], Build] = {}

    def launcher(self) -> Any:
        return None

    def build(self, call: Call) -> Build:
        variant = call.variant | (call.extents if self.fixes_extents else {})
        key = tuple(variant.items())
        if key not in self._builds:
            ordered = typed_variant(self.traces.kernel.signature, variant)
            self._builds.setdefault(key, self.make(self.traces[ordered]))
        return self._builds[key]

    def make(self, traced: Sequence) -> Build:
        raise NotImplementedError


class _Interpreted(_Traced):
    name = "the interpreter"

    def __init__(self, traces: Traces, settings: Mapping[str, Any]) -> None:
        super().__init__(traces)
        self.settings = settings

    def make(self, traced: Sequence) -> Build:
        run = functools.partial(interpreter.run_sequence, traced, **self.settings)
        return LaunchedBuild(run, assigned_operands(traced), in_place_pairs(traced))


class _Targeted(_Traced):
    def __init__(self, traces: Traces, backend: Backend, target: Target, options: Options) -> None:
        super().__init__(traces)
        self.name = str(target)
        self.fixes_extents = target.needs_fixed_extents
        self.backend = backend
        self.target = target
        self.options = options


class _Simulated(_Targeted):
    def __init__(self, traces: Traces, backend: Backend, target: Target, options: Options) -> None:
        super().__init__(traces, backend, target, options)
        self.simulator = backend.simulator(target)

    def make(self, traced: Sequence) -> Build:
        # Not through the cache: the simulator gets the very object that its backend made.
        lower = functools.partial(self.backend.lower, target=self.target, options=self.options)
        sequence, artifacts = prepare_and_lower(traced, self.target, lower)
        launches = list(map(self.simulator, sequence.programs, artifacts))
        return LaunchedBuild(
            Steps(describe_steps(sequence), launches), assigned_operands(sequence), in_place_pairs(traced)
        )


class Compiled(_Targeted):
    def make(self, traced: Sequence) -> Build:
        lowering = Lowering(traced, self.backend, self.target, self.options)
        sequence, artifacts = lowering.sequence, lowering.artifacts()
        if launched := [artifact for artifact in artifacts if isinstance(artifact, LaunchedArtifact)]:
            launcher = _launcher_module(launched[0].launcher)
            launches = [_launcher_module(artifact.launcher).load(artifact.files) for artifact in launched]
            return LaunchedBuild(
                Steps(describe_steps(sequence), launches, launcher),
                assigned_operands(sequence),
                in_place_pairs(traced),
                launcher,
            )
        (address,) = sequence_addresses([Part(sequence, cast("list[NativeArtifact]", artifacts), self.backend.fault)])
        return native_build(sequence, address, in_place_pairs(traced), lowering.without_copy)

    def launcher(self) -> Any:
        return self._any_launcher

    @functools.cached_property
    def _any_launcher(self) -> Any:
        """Only a launcher can read its vendor's tensors, so some variant is lowered before the call's is known.

        Where extents must be fixed it is another kernel's, since this one may refuse any that are made up.
        """
        traces = Traces.bound(kernel(probe)) if self.fixes_extents else self.traces
        signature = traces.kernel.signature
        fixed = dict.fromkeys(open_dims(signature, {}), _PROBE_EXTENT) if self.fixes_extents else {}
        for variant in variants_for(signature, self.target, fixed):
            try:
                artifact = Lowering(traces[variant], self.backend, self.target, self.options).artifacts()[0]
            except LowerError:
                continue
            if isinstance(artifact, LaunchedArtifact):
                return _launcher_module(artifact.launcher)
            break
        return None


@functools.cache
def _launcher_module(text: str) -> Any:
    """Variants with the same launcher share its state, such as an open device, as they do in a wheel."""
    name = f"tilewheel_launcher_{cache.digest(text)}"
    spec = importlib.util.spec_from_file_location(name, cache.fetch(cache.digest(text), ".py", text.encode))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
