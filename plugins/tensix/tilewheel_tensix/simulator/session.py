"""One simulated chip and its host process, which serve many jobs since they take ten seconds to start."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
from tilewheel.backend import ConfigError, LaunchedArtifact
from tilewheel.ir import Array, Mode, Number, Program

from tilewheel_tensix.chips import TILE, tiles_in
from tilewheel_tensix.simulator.install import COMMAND, GUEST, home, is_installed
from tilewheel_tensix.spatial import as_planes

_DEFAULT_TIMEOUT = "600"
_POLL_SECONDS = 0.2


class SimulatorError(RuntimeError):
    """A job did not compile, failed, or ran out of time."""


def _timeout() -> float:
    text = os.environ.get("TILEWHEEL_TENSIX_TIMEOUT") or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ConfigError(f"TILEWHEEL_TENSIX_TIMEOUT is {text!r}, which is no number of seconds above 0")


@contextlib.contextmanager
def simulated_chip(command: Sequence[object], **options: Any) -> Iterator[tuple[list[subprocess.Popen[Any]], Path]]:
    """Runs a Metalium host program against a fresh chip. Gives the chip's process and the host's, and their log.

    Both, with any compilers, are one process group, which ends with the block or with this process.
    """
    if not is_installed():
        raise ConfigError("the Tensix simulator is not installed", hint=f"run {COMMAND}")
    root = home()
    # The host dials /tmp/$USER_<time>_nng_ipc, so USER leads it into the scratch folder.
    with tempfile.TemporaryDirectory(prefix="tensix-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        environment = os.environ | {
            "TT_METAL_HOME": str(root / "env/libexec/tt-metalium"),
            "TT_METAL_SIMULATOR": str(root / "wormhole"),
            "TT_METAL_CACHE": folder,
            "TT_METAL_SLOW_DISPATCH_MODE": "1",
            "TT_SIM_NO_HOST_STOP": "1",
            "SIM_SOCKET": f"{folder}/socket",
            "NNG_SOCKET_ADDR": f"ipc://{folder}/socket",
            "USER": f"{scratch.name}/host",
            "TMPDIR": folder,
        }
        with open(scratch / "log", "wb") as log:
            common: dict[str, Any] = {"env": environment, "cwd": folder, "stdout": log, "stderr": log}
            chip_command = [str(root / "env/bin/python"), "-I", str(GUEST / "chip.py")]
            # A group of its own, but in this session, so that the host can join it.
            chip = subprocess.Popen(chip_command, stdin=subprocess.PIPE, preexec_fn=os.setpgrp, **common)
            processes = [chip]
            try:
                processes.append(
                    subprocess.Popen(
                        list(map(str, command)),
                        stdin=subprocess.DEVNULL,
                        preexec_fn=lambda: os.setpgid(0, chip.pid),
                        **common,
                        **options,
                    )
                )
                yield processes, scratch / "log"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(chip.pid, signal.SIGKILL)
                for process in processes:
                    process.communicate()


def log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join([line[:300] for line in lines if "[info]" not in line and "EmulationDriver" not in line][-40:])


class Session:
    """Starts at its first job, and again after one that failed. It stops when closed or collected, and at exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self.processes: list[subprocess.Popen[Any]] = []
        weakref.finalize(self, self._stack.close)

    def close(self) -> None:
        self._stack.close()
        self.processes = []

    def run(
        self, program: Program, artifact: LaunchedArtifact, operands: Mapping[str, Array], scalars: Mapping[str, Number]
    ) -> None:
        """Runs the artifact's own launcher, and copies the written operands back."""
        tiled = {name: _padded(array) for name, array in operands.items()}
        written = [each.name for each in program.operands if each.mode is not Mode.IN]
        job = {
            "launcher": artifact.launcher,
            "files": dict(artifact.files),
            "operands": {name: (array.tobytes(), array.shape, array.itemsize) for name, array in tiled.items()},
            "written": written,
            "scalars": dict(scalars),
        }
        timeout = _timeout()
        with self._lock:
            try:
                results = self._exchange(program.name, job, timeout)
            except BaseException:
                self.close()
                raise
        for name in written:
            result = np.frombuffer(results[name], tiled[name].dtype).reshape(tiled[name].shape)
            operands[name][...] = _cells(result, operands[name].shape).reshape(operands[name].shape)

    def _exchange(self, name: str, job: object, timeout: float) -> Mapping[str, bytes]:
        deadline = time.monotonic() + timeout
        if not self.processes:
            self._start()

        def receive() -> Any:
            while not self._connection.poll(_POLL_SECONDS):
                if time.monotonic() > deadline:
                    raise SimulatorError(
                        f"{name} ran for more than {timeout:g} s on the simulator; "
                        "use smaller shapes, or raise TILEWHEEL_TENSIX_TIMEOUT"
                    )
                if any(process.poll() is not None for process in self.processes):
                    raise EOFError
            return self._connection.recv()

        try:
            receive()  # The host says when it will read, so that sending a large job cannot outlast the timeout.
            self._connection.send(job)
            reply = receive()
        except (EOFError, ConnectionError):
            raise SimulatorError(f"the simulator stopped while running {name}:\n{log_tail(self._log)}") from None
        if isinstance(reply, str):
            raise SimulatorError(f"{name} failed on the simulator:\n{reply}\n{log_tail(self._log)}")
        return dict(reply)

    def _start(self) -> None:
        ours, theirs = Pipe()
        self._connection = self._stack.enter_context(ours)
        with theirs:
            command = [home() / "env/bin/python", "-I", GUEST / "host.py", theirs.fileno()]
            self.processes, self._log = self._stack.enter_context(simulated_chip(command, pass_fds=[theirs.fileno()]))


def _cells(planes: Array, shape: tuple[int, ...]) -> Array:
    return planes[tuple(map(slice, as_planes(shape)))]


def _padded(array: Array) -> Array:
    """Planes of whole tiles. Nothing may rely on the padding, so it has every bit set: NaN, or −1."""
    count, rows, columns = as_planes(array.shape)
    shape = (max(1, count), tiles_in(rows) * TILE, tiles_in(columns) * TILE)
    planes = np.full(shape, -1, f"i{array.itemsize}").view(array.dtype)
    cells = _cells(planes, array.shape)
    cells[...] = array.reshape(cells.shape)
    return planes
