"""The Furiosa RNGD backend: a kernel becomes a plan for data memory, and TCL for the vendor's compiler."""

from __future__ import annotations

import functools

from tilewheel import hookimpl
from tilewheel.backend import (
    Artifact,
    ConfigError,
    Launch,
    LaunchedArtifact,
    Options,
    PrintedKernel,
    Simulator,
    Target,
)
from tilewheel.ir import Program
from tilewheel.vendor import SimulatorError

from tilewheel_dm import launcher
from tilewheel_dm.artifact import artifact, source
from tilewheel_dm.chip import RNGD, Settings
from tilewheel_dm.device import Context, Device, TensorError
from tilewheel_dm.mappings import Axis, Broadcast, Mapping, MappingError, Pair, Reframe
from tilewheel_dm.parsing import mapping
from tilewheel_dm.plan import Buffer, IndexedTransfer, Plan, Transfer
from tilewheel_dm.planner import make_plan
from tilewheel_dm.printing import print_tcl
from tilewheel_dm.tensors import DmTensor, HbmTensor, View
from tilewheel_dm.vendor.compiler import cycles
from tilewheel_dm.vendor.session import Session

__all__ = [
    "Axis",
    "Broadcast",
    "Buffer",
    "Context",
    "Device",
    "DmTensor",
    "HbmTensor",
    "IndexedTransfer",
    "Mapping",
    "MappingError",
    "Pair",
    "Plan",
    "Reframe",
    "SimulatorError",
    "TensorError",
    "Transfer",
    "View",
    "cycles",
    "make_plan",
    "mapping",
    "print_tcl",
]


@hookimpl
def name() -> str:
    return "dm"


@hookimpl
def target(arch: str | None) -> Target:
    if arch not in (None, *RNGD.archs):
        raise ConfigError(f"dm has no architecture {arch!r}", hint=f"it has {', '.join(RNGD.archs)}")
    return RNGD


@hookimpl
def printed_kernels(program: Program, target: Target, options: Options) -> list[PrintedKernel]:
    plan = make_plan(program, options)
    return [
        PrintedKernel(f"{program.symbol}.tc", "kernel", source(plan, Settings.of(options))),
        PrintedKernel(f"{program.symbol}.plan", "plan", str(plan)),
    ]


@hookimpl
def lower(program: Program, target: Target, options: Options) -> Artifact:
    return artifact(make_plan(program, options), Settings.of(options))


@functools.cache
def shared_session() -> Session:
    """The one vendor process of this process."""
    return Session()


@hookimpl
def simulator(target: Target) -> Simulator:
    def simulate(program: Program, artifact: Artifact) -> Launch:
        assert isinstance(artifact, LaunchedArtifact)
        return launcher.load(
            artifact.files, functools.partial(shared_session().run, program.name, artifact.files["kernel.tc"])
        )

    return simulate
