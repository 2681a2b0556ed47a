"""For backends whose simulator is a vendor's tool, in an environment and a process of its own."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tilewheel.errors import ConfigError

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Installation:
    """A folder of tools for x86-64 Linux, which a set-up command fills."""

    title: str
    command: str
    """`tilewheel-NAME-setup`. The folder is in the cache `tilewheel-NAME`, or under `TILEWHEEL_NAME_HOME`."""
    folder: str
    fill: Callable[[Path], None]
    description: str

    def home(self) -> Path:
        owner = self.command.removesuffix("-setup")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", owner)
        return Path(os.environ.get(f"{owner.upper().replace('-', '_')}_HOME") or cache).absolute() / self.folder

    def is_installed(self) -> bool:
        return (self.home() / "ready").exists()

    def require(self) -> Path:
        if not self.is_installed():
            raise ConfigError(f"{self.title} is not installed", hint=f"run {self.command}")
        return self.home()

    def install(self) -> Path:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise ConfigError(f"{self.command} needs x86-64 Linux")
        return fill_once(self.home(), self.fill)

    def main(self) -> None:
        argparse.ArgumentParser(prog=self.command, description=f"{self.description}, in {self.home()}.").parse_args()
        try:
            print(f"Installed {self.title} in {self.install()}")
        except (ConfigError, OSError) as error:
            sys.exit(f"error: {error}")


def fill_once(root: Path, fill: Callable[[Path], None]) -> Path:
    """Does nothing if the folder has been filled. One that was cut short starts afresh."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "ready").exists():
            shutil.rmtree(root, ignore_errors=True)
            fill(root)
            (root / "ready").touch()
    return root


def run_step(*command: object) -> None:
    """One command of a set-up."""
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise ConfigError(f"the set-up failed at `{' '.join(words)}`:\n{done.stdout[-3000:]}")


def conda(prefix: Path, *packages: str, bare: Sequence[str] = (), subdir: str | None = None) -> None:
    """Makes an environment of packages from conda-forge, and of the `bare` ones without what they depend on.

    `subdir` names another platform than this one, as `linux-aarch64` does.
    """
    if not importlib.util.find_spec("rattler"):
        raise ConfigError("the set-up needs py-rattler", hint="pip install py-rattler")
    options = [*(f"--bare={spec}" for spec in bare), *[f"--subdir={subdir}"] * bool(subdir)]
    run_step(sys.executable, "-m", "tilewheel.conda", prefix, *packages, *options)


class SimulatorError(RuntimeError):
    """A vendor's simulator refused a kernel, stopped, or ran out of time."""


class Session:
    """A guest process that serves many jobs, since it takes seconds to start.

    It starts at its first job, and again after one that was cut short. It stops when closed or collected, and at exit.
    The guest sends any word when it is ready for a job, and then the job's result, or a string that says what failed.
    """

    def __init__(self) -> None:
        self.processes: Sequence[subprocess.Popen[Any]] = []
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def start(self, handle: int, resources: contextlib.ExitStack) -> Sequence[subprocess.Popen[Any]]:
        """Starts the processes, of which the guest inherits the socket `handle`. `resources` is to end them."""
        raise NotImplementedError

    def log(self) -> str:
        raise NotImplementedError

    def close(self) -> None:
        self._resources.close()
        self.processes = []

    def exchange(self, name: str, job: object, timeout: float = float("inf")) -> Any:
        """Raises `TimeoutError` after so many seconds."""
        with self._lock:
            try:
                return self._exchange(name, job, time.monotonic() + timeout)
            except BaseException:
                self.close()
                raise

    def _exchange(self, name: str, job: object, deadline: float) -> Any:
        if not self.processes:
            ours, theirs = Pipe()
            self._connection = self._resources.enter_context(ours)
            with theirs:
                self.processes = self.start(theirs.fileno(), self._resources)
        try:
            # Waiting until the guest will read keeps a large job from outlasting the deadline.
            self._receive(deadline)
            self._connection.send(job)
            reply = self._receive(deadline)
        except (EOFError, ConnectionError):
            raise SimulatorError(f"the simulator stopped while running {name}:\n{self.log()}") from None
        if isinstance(reply, str):
            raise SimulatorError(f"{name} failed on the simulator:\n{reply}\n{self.log()}")
        return reply

    def _receive(self, deadline: float) -> Any:
        while not self._connection.poll(_POLL_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError
            if any(process.poll() is not None for process in self.processes):
                raise EOFError
        return self._connection.recv()
