"""The hooks that a backend implements, each marked with `@tilewheel.hookimpl`.

A backend is a module under the entry-point group `tilewheel`, whose entry point has the backend's name. Give
hook parameters no defaults: pluggy would never override them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pluggy

from tilewheel.backend.contract import Artifact, Explanation, Options, PrintedKernel, Simulator, Target, Template
from tilewheel.ir import Number, Program

PROJECT = "tilewheel"

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


@_hookspec
def name() -> str:
    """The backend's name, which is its entry point's."""
    raise NotImplementedError


@_hookspec
def target(arch: str | None) -> Target:
    """The chip called `arch`, or the default for None. An unknown one is a `ConfigError` that lists the known."""
    raise NotImplementedError


@_hookspec
def printed_kernels(program: Program, target: Target, options: Options) -> list[PrintedKernel]:
    """The program as the target's source text.

    Pure: the same input gives the same bytes, with no vendor tool, device or input data. What the target cannot
    do is a `LowerError`, and an unknown option a `ConfigError`.
    """
    raise NotImplementedError


@_hookspec
def lower(program: Program, target: Target, options: Options) -> Artifact:
    """What goes into the wheel for the program. It may run vendor compilers, and be called from several threads."""
    raise NotImplementedError


@_hookspec
def tuning_space(program: Program, target: Target) -> Sequence[Options]:
    """Optional: the options for `tilewheel tune` to try."""
    raise NotImplementedError


@_hookspec
def simulator(target: Target) -> Simulator:
    """Optional: a way to run an artifact without the device."""
    raise NotImplementedError


@_hookspec
def bundle(program: Program, target: Target, options: Options) -> Mapping[str, str | bytes]:
    """Optional: a standalone project for the program, by relative path, which `tilewheel print --bundle` writes."""
    raise NotImplementedError


@_hookspec
def explain(program: Program, target: Target, options: Options, arguments: Mapping[str, Number]) -> Explanation:
    """Optional: how a launch would run, given its Dims and scalars by name, on contiguous and aligned operands."""
    raise NotImplementedError


@_hookspec
def template(target: Target) -> Template:
    """Optional: what `tilewheel init` adds to a new package."""
    raise NotImplementedError


@_hookspec
def native_archs() -> Sequence[str]:
    """Optional: the architecture of each device that this machine has, for the target `native`."""
    raise NotImplementedError
