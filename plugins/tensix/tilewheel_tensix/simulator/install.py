"""Sets up the simulator: `python -m tilewheel_tensix.simulator.install`."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs
from tilewheel.backend import ConfigError

COMMAND = "tilewheel-tensix-setup"
GUEST = Path(__file__).with_name("guest")
"""Scripts for the simulator's own Python, which has ttnn and no tilewheel."""

_METALIUM, _WOLFPINE = "0.59.0", "2.2"
_LIBRARIES = ("python=3.10", "pip", "numpy<2", "libhwloc=2.11.2", "libnuma", "gmp", "mpfr", "mpc", "loguru", "networkx")
_BARE = ("python-graphviz", "libboost-headers")


def home() -> Path:
    """The simulator's folder, which `TILEWHEEL_TENSIX_HOME` may move."""
    parent = os.environ.get("TILEWHEEL_TENSIX_HOME") or platformdirs.user_cache_path("tilewheel-tensix")
    return Path(parent).absolute() / f"metalium-{_METALIUM}-wolfpine-{_WOLFPINE}"


def is_installed() -> bool:
    return (home() / "ready").exists()


def install() -> Path:
    """Does nothing if the simulator is there. An install that was cut short starts afresh."""
    root = home()
    root.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{root}.lock"):
        if is_installed():
            return root
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise ConfigError("the Tensix simulator needs x86-64 Linux, the only system that tt-metalium is built for")
        if not shutil.which("micromamba"):
            raise ConfigError("the Tensix simulator is installed with micromamba, which is not on the PATH")
        shutil.rmtree(root, ignore_errors=True)
        python = root / "env/bin/python"
        conda = ["--yes", "--quiet", "--prefix", root / "env", "--override-channels", "--channel", "conda-forge"]
        _run("micromamba", "create", *conda, *_LIBRARIES)
        # Their dependencies would bring PyTorch and Graphviz itself, which nothing here calls.
        _run("micromamba", "install", *conda, "--no-deps", f"tt-metalium={_METALIUM}", *_BARE)
        _run(python, "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore", f"wolfpine=={_WOLFPINE}")
        _run(python, "-I", GUEST / "mend.py", root)
        (root / "ready").touch()
    return root


def _run(*command: object) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise ConfigError(f"setting up the Tensix simulator failed at `{' '.join(words)}`:\n{done.stdout[-3000:]}")


def main() -> None:
    argparse.ArgumentParser(
        prog=COMMAND, description=f"Installs tt-metalium and the wolfpine simulator (1.3 GB) in {home()}."
    ).parse_args()
    try:
        print(f"The Tensix simulator is in {install()}")
    except (ConfigError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
