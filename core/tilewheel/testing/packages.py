"""Builds a kernel package, for a backend's tests of what its wheels hold and do."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tilewheel.backend.discovery import split_target

_PROJECT = """\
[build-system]
requires = ["tilewheel", "tilewheel-{backend}"]
build-backend = "tilewheel.build"

[project]
name = "{name}"
version = "1"

[tool.tilewheel]
kernels = ["src/{name}/kernels.py"]
targets = ["{target}"]
{settings}
"""


@dataclass(frozen=True)
class BuiltPackage:
    site: Path
    """The unpacked wheel, to put on `sys.path`."""
    log: str


def build_package(
    folder: Path, name: str, kernels: str, target: str, settings: str = "", **variables: str
) -> BuiltPackage:
    """Builds the package `name`, whose module `kernels` has that text, with a cache in `folder`.

    Args:
        settings: More lines of `[tool.tilewheel]`.
        variables: For the build's environment.

    Raises:
        AssertionError: With the log, if the build fails.
    """
    (source := folder / "src" / name).mkdir(parents=True, exist_ok=True)
    (source / "__init__.py").touch()
    (source / "kernels.py").write_text(kernels, "utf-8")
    project = _PROJECT.format(backend=split_target(target)[0], name=name, target=target, settings=settings)
    (folder / "pyproject.toml").write_text(project, "utf-8")
    done = subprocess.run(
        [sys.executable, "-c", "import tilewheel.build; tilewheel.build.build_wheel('dist')"],
        cwd=folder,
        env=os.environ | {"TILEWHEEL_CACHE_DIR": str(folder / "cache")} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise AssertionError(done.stdout)
    shutil.rmtree(site := folder / "site", ignore_errors=True)
    with zipfile.ZipFile(next(folder.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return BuiltPackage(site, done.stdout)
