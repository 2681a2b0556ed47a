"""Finds backends through entry points, and holds each to the contract."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import PurePosixPath
from typing import Any

import pluggy

from tilewheel.backend import hooks
from tilewheel.backend.contract import (
    Explanation,
    LaunchedArtifact,
    NativeArtifact,
    Options,
    PrintedKernel,
    Simulator,
    Source,
    Target,
    Template,
)
from tilewheel.errors import ConfigError, Error, suggestion
from tilewheel.ir import Number, Program

NATIVE = "native"
"""As a target, whatever this machine runs. As an architecture, that of its first such device."""

_REQUIRED_HOOKS = ("name", "target", "printed_kernels", "lower")


def backends() -> list[str]:
    """The names of the installed backends. None of them is imported.

    Example:
        assert "cpu" in tw.backends()
    """
    return sorted({entry.name for entry in metadata.entry_points(group=hooks.PROJECT)})


def split_target(text: str) -> tuple[str, str | None]:
    """The backend and architecture of `name` or `name:arch`, in any letter case."""
    if not isinstance(text, str):
        raise ConfigError(f"{text!r} is no target", hint='write "name" or "name:arch"')
    name, _, arch = text.lower().partition(":")
    return name.strip(), arch.strip() or None


def find_target(text: str) -> tuple[Backend, Target]:
    name, arch = split_target(text)
    if name == NATIVE:
        raise ConfigError(f'"{text}" stands for several targets', hint=f'name one, as in "cpu:{NATIVE}"')
    backend = find_backend(name)
    if arch == NATIVE and not (arch := next(iter(backend.native_archs()), None)):
        raise ConfigError(
            f"this machine has no device for {name}", hint=f"`tilewheel targets {name}` lists the choices"
        )
    return backend, backend.target(arch)


def expand_target(text: str) -> list[str]:
    """`native` as the targets that it stands for here."""
    if split_target(text) != (NATIVE, None):
        return [text]
    return list(dict.fromkeys(f"{name}:{arch}" for name in backends() for arch in find_backend(name).native_archs()))


def backend_for_device(device: str) -> str | None:
    """The one that has DLPack's name for the device, or else one whose target claims it."""
    if device in backends():
        return device
    for name in backends():
        with contextlib.suppress(Error):
            if find_target(name)[1].device == device:
                return name
    return None


def find_backend(name: str) -> Backend:
    claims = {_origin(entry): entry for entry in metadata.entry_points(group=hooks.PROJECT) if entry.name == name}
    if not claims:
        installed = backends()
        raise ConfigError(
            f'no backend named "{name}" is installed; there is {", ".join(installed)}',
            hint=f"{suggestion(name, installed)}Install the backend's distribution (such as tilewheel-{name}), "
            "and list it in [build-system] requires to build a package with it",
        )
    if len(claims) == 1:
        return _load(*claims.values(), *claims)
    owners = [origin for origin in claims if origin in (hooks.PROJECT, f"{hooks.PROJECT}-{name}")]
    if not owners:
        raise ConfigError(f'{" and ".join(sorted(claims))} both provide the backend "{name}"', hint="uninstall one")
    owner = min(owners)
    others = ", ".join(sorted(claims.keys() - {owner}))
    warnings.warn(f'{others} takes the name "{name}" of a backend from {owner}, and is ignored', stacklevel=2)
    return _load(claims[owner], owner)


def _origin(entry: metadata.EntryPoint) -> str:
    return entry.dist.name.lower().replace("_", "-") if entry.dist else entry.value


@functools.cache
def _load(entry: metadata.EntryPoint, origin: str) -> Backend:
    return Backend(entry, origin)


class Backend:
    """One plugin, in a `PluginManager` of its own so that no other can answer for it or stop it."""

    def __init__(self, entry: metadata.EntryPoint, origin: str) -> None:
        self.name = entry.name
        self.origin = origin
        self.entry = entry
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        try:
            self._manager.register(entry.load(), self.name)
            self._manager.check_pending()
        except (Exception, SystemExit) as error:
            raise self.fault(f"fails to load: {type(error).__name__}: {error}") from error
        if missing := [hook for hook in _REQUIRED_HOOKS if not self.implements(hook)]:
            raise self.fault(f"lacks the hook {', '.join(missing)}; each is marked with @tilewheel.hookimpl")
        if (claimed := self._call("name", str)) != self.name:
            raise self.fault(f'calls itself "{claimed}", which is not the name of its entry point')

    def fault(self, problem: str) -> ConfigError:
        """The error for a backend that breaks the contract."""
        return ConfigError(
            f'the backend "{self.name}" {problem}', hint=f"update or uninstall {self.origin}, or tell its authors"
        )

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def target(self, arch: str | None) -> Target:
        target: Target = self._call("target", Target, arch=arch)
        if target.backend != self.name:
            raise self.fault(f'returned a target of "{target.backend}"')
        return target

    def native_archs(self) -> list[str]:
        archs = self._call("native_archs", list, tuple) if self.implements("native_archs") else []
        self._expect("native_archs", archs, str)
        return list(archs)

    def printed_kernels(self, program: Program, target: Target, options: Options) -> list[PrintedKernel]:
        printed = self._call("printed_kernels", list, tuple, program=program, target=target, options=options)
        self._expect("printed_kernels", printed, PrintedKernel)
        self._expect("printed_kernels", (kernel.source for kernel in printed), str)
        self._check_file_names(kernel.name for kernel in printed)
        return list(printed)

    def lower(self, program: Program, target: Target, options: Options) -> NativeArtifact | LaunchedArtifact:
        artifact: NativeArtifact | LaunchedArtifact = self._call(
            "lower", NativeArtifact, LaunchedArtifact, program=program, target=target, options=options
        )
        if isinstance(artifact, LaunchedArtifact):
            self._expect("lower", [artifact.launcher], str)
            self._expect("lower", [artifact.files], Mapping)
            self._expect("lower", artifact.files.values(), bytes)
            self._check_file_names(artifact.files)
            return artifact
        self._expect("lower", [artifact.sources, artifact.link_flags], tuple, list)
        self._expect("lower", [artifact.headers, artifact.blobs], Mapping)
        self._expect("lower", artifact.sources, Source)
        self._expect("lower", [*artifact.headers.values(), *(source.text for source in artifact.sources)], str)
        self._expect("lower", artifact.blobs.values(), bytes)
        self._check_file_names([*artifact.headers, *(source.name for source in artifact.sources)])
        for name in artifact.blobs:
            if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
                raise self.fault(f"names a blob {name!r}, which is no C identifier")
        return artifact

    def simulator(self, target: Target) -> Simulator:
        if not self.implements("simulator"):
            raise ConfigError(f'the backend "{self.name}" has no simulator', hint="leave out simulate=True")
        simulator: Simulator = self._call("simulator", object, target=target)
        if not callable(simulator):
            raise self.fault(f"returned {type(simulator).__name__} from simulator, not a function")
        return simulator

    def tuning_space(self, program: Program, target: Target) -> list[Options]:
        if not self.implements("tuning_space"):
            return []
        candidates = self._call("tuning_space", list, tuple, program=program, target=target)
        self._expect("tuning_space", candidates, Mapping)
        return list(candidates)

    def bundle(self, program: Program, target: Target, options: Options) -> Mapping[str, str | bytes]:
        """The backend's standalone project for the program, or else its printed kernels."""
        if not self.implements("bundle"):
            return {kernel.name: kernel.source for kernel in self.printed_kernels(program, target, options)}
        files: Mapping[str, str | bytes] = self._call(
            "bundle", Mapping, program=program, target=target, options=options
        )
        self._expect("bundle", files.values(), str, bytes)
        self._check_file_names(files)
        return files

    def explain(
        self, program: Program, target: Target, options: Options, arguments: Mapping[str, Number]
    ) -> Explanation | None:
        if not self.implements("explain"):
            return None
        given = {"program": program, "target": target, "options": options, "arguments": arguments}
        explanation: Explanation = self._call("explain", Explanation, **given)
        return explanation

    def template(self, target: Target) -> Template:
        return self._call("template", Template, target=target) if self.implements("template") else Template()

    def _call(self, hook: str, *types: type, **arguments: object) -> Any:
        try:
            result = getattr(self._manager.hook, hook)(**arguments)
        except Error:
            raise
        except (Exception, SystemExit) as error:
            program, target = arguments.get("program"), arguments.get("target")
            if isinstance(error, RecursionError) and isinstance(program, Program) and isinstance(target, Target):
                limit = "ran out of stack on this kernel, whose values depend on each other too deeply"
                raise target.refusal(limit, program.location, "loop with `range` where it unrolls") from error
            raise self.fault(f"failed in {hook}: {type(error).__name__}: {error}") from error
        self._expect(hook, [result], *types)
        return result

    def _expect(self, hook: str, values: Iterable[object], *types: type) -> None:
        for value in values:
            if not isinstance(value, types):
                expected = " or ".join(kind.__name__ for kind in types)
                raise self.fault(f"returned {type(value).__name__} from {hook}, where {expected} belongs")

    def _check_file_names(self, names: Iterable[object]) -> None:
        for name in names:
            path = PurePosixPath(str(name))
            is_plain = isinstance(name, str) and path.parts and not {"\\", "\0"} & set(name)
            if not is_plain or path.is_absolute() or ".." in path.parts:
                raise self.fault(f"would write {name!r}, which is not a file inside its folder")
