"""Runs Metal source on the CPU, and checks every access that it makes to device and threadgroup memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tilewheel.backend import Artifact, Launch, LaunchedArtifact
from tilewheel.ir import Array, Program

from tilewheel_msl.launcher import Code, Launcher
from tilewheel_msl.simulator.library import Library, SimulationError

__all__ = ["Library", "SimulationError", "simulate"]


def simulate(program: Program, artifact: Artifact) -> Launch:
    """The wheel's own launcher, with a `Library` in place of the GPU."""
    assert isinstance(artifact, LaunchedArtifact)
    return Launcher(artifact.files, _dispatch)


def _dispatch(
    code: Code, name: str, arrays: Sequence[tuple[Array, bool]], arguments: bytes, blocks: int, threads: int
) -> None:
    buffers = [array for array, _ in arrays] + [np.frombuffer(arguments, np.uint8).copy()] * bool(arguments)
    Library(code.source).dispatch(name, buffers, (blocks, 1, 1), (threads, 1, 1))
