"""What a backend implements and returns."""

from tilewheel.backend.contract import (
    Artifact,
    Launch,
    LaunchedArtifact,
    MatrixShape,
    NativeArtifact,
    Options,
    PrintedKernel,
    Simulator,
    Source,
    Target,
)
from tilewheel.backend.hooks import hookimpl
from tilewheel.backend.options import check_options
from tilewheel.errors import ConfigError, LowerError

__all__ = [
    "Artifact",
    "ConfigError",
    "Launch",
    "LaunchedArtifact",
    "LowerError",
    "MatrixShape",
    "NativeArtifact",
    "Options",
    "PrintedKernel",
    "Simulator",
    "Source",
    "Target",
    "check_options",
    "hookimpl",
]
