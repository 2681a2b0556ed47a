"""Arm Linux on an x86-64 Linux machine: a cross compiler, and an Arm Python that qemu runs.

`python -m devtools.arm` installs them. `python -m devtools.arm PROCESSOR ARGUMENT...` also runs that Python.
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from tilewheel.vendor import conda, fill_once, run_step

from devtools import CHECKOUT, HOME

CAN_EMULATE = (sys.platform, platform.machine()) == ("linux", "x86_64")

_PYTHON = "3.11"
_WHEELS = ("numpy>=2", "ml_dtypes!=0.7.0", "cloudpickle", "fastjsonschema", "pluggy", "pytest", "scikit-build-core")
_SCRIPT = "guest/bin/emulated-python"
_SOURCES = ("core", "plugins/cpu", "plugins/simt")


def _fill(root: Path) -> None:
    conda(root / "host", "qemu-execve-aarch64", "gcc_impl_linux-aarch64")
    conda(root / "guest", f"python={_PYTHON}", subdir="linux-aarch64")
    site = root / f"guest/lib/python{_PYTHON}/site-packages"
    tags = ("--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64", f"--python-version={_PYTHON}")
    run_step(sys.executable, "-m", "pip", "install", "--target", site, *tags, "--only-binary=:all:", *_WHEELS)
    # Stands for tilewheel's own metadata. The code comes from whichever checkout runs.
    info = site / "tilewheel-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tilewheel\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[tilewheel]\ncpu = tilewheel_cpu\n[pytest11]\ntilewheel = tilewheel.pytest_plugin\n"
    )
    # As its own sys.executable, the script lets the Arm Python start another.
    qemu, system = root / "host/bin/qemu-execve-aarch64", root / "host/aarch64-conda-linux-gnu/sysroot"
    words = [shlex.quote(str(path)) for path in (qemu, system, root / f"guest/bin/python{_PYTHON}")]
    (root / _SCRIPT).write_text('#!/bin/sh\nexec {} -L {} -0 "$0" {} "$@"\n'.format(*words))
    (root / _SCRIPT).chmod(0o755)


def install() -> Path:
    return fill_once(HOME / f"arm-python{_PYTHON}", _fill)


def compiler() -> str:
    """For `CC`."""
    return shlex.join([str(install() / "host/bin/aarch64-conda-linux-gnu-gcc"), f"-I{python_headers()}"])


def python_headers() -> Path:
    """For any 64-bit target. This Python's own may serve its machine alone, as Debian's do."""
    return install() / f"guest/include/python{_PYTHON}"


def python(processor: str, *arguments: str | Path, cwd: Path = CHECKOUT, **variables: str) -> str:
    """Runs the Arm Python on one of qemu's processors. It finds this checkout unless `PYTHONPATH` is given."""
    path = os.pathsep.join(str(CHECKOUT / folder) for folder in _SOURCES)
    environment = os.environ | {"QEMU_CPU": processor, "CC": compiler(), "PYTHONPATH": path} | variables
    done = subprocess.run([install() / _SCRIPT, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode} on {processor}:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    if sys.argv[1:]:
        print(python(*sys.argv[1:]), end="")
    elif CAN_EMULATE:
        install()
