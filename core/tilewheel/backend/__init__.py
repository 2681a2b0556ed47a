"""What a backend implements and returns."""

from tilewheel.backend.contract import (
    Artifact,
    Explanation,
    Launch,
    LaunchedArtifact,
    MatrixShape,
    NativeArtifact,
    Options,
    PrintedKernel,
    Remark,
    Simulator,
    Source,
    Target,
    Template,
)
from tilewheel.backend.hooks import hookimpl
from tilewheel.backend.options import check_options
from tilewheel.errors import ConfigError, LowerError

__all__ = [
    "Artifact",
    "ConfigError",
    "Explanation",
    "Launch",
    "LaunchedArtifact",
    "LowerError",
    "MatrixShape",
    "NativeArtifact",
    "Options",
    "PrintedKernel",
    "Remark",
    "Simulator",
    "Source",
    "Target",
    "Template",
    "check_options",
    "hookimpl",
]
