"""One simulated chip and its host process, which serve many jobs since they take ten seconds to start."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tilewheel import vendor
from tilewheel.backend import ConfigError, LaunchedArtifact
from tilewheel.ir import Array, Mode, Number, Program

from tilewheel_tensix.chips import TILE, tiles_in
from tilewheel_tensix.simulator.install import GUEST, SIMULATOR
from tilewheel_tensix.spatial import as_planes, is_tiled

_DEFAULT_TIMEOUT = "600"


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
    root = SIMULATOR.require()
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


class Session(vendor.Session):
    def start(self, handle: int, resources: contextlib.ExitStack) -> Sequence[subprocess.Popen[Any]]:
        command = [SIMULATOR.home() / "env/bin/python", "-I", GUEST / "host.py", handle]
        processes, self._log = resources.enter_context(simulated_chip(command, pass_fds=[handle]))
        return processes

    def log(self) -> str:
        return log_tail(self._log)

    def run(
        self, program: Program, artifact: LaunchedArtifact, operands: Mapping[str, Array], scalars: Mapping[str, Number]
    ) -> None:
        """Runs the artifact's own launcher, and copies the written operands back."""
        has_tiles = {each.name: is_tiled(each.dtype, operands[each.name].shape) for each in program.operands}
        padded = {name: _padded(operands[name], has_tiles[name]) for name in has_tiles}
        written = [each.name for each in program.operands if each.mode is not Mode.IN]
        job = {
            "launcher": artifact.launcher,
            "files": dict(artifact.files),
            "operands": {name: (x.tobytes(), x.shape, x.itemsize, has_tiles[name]) for name, x in padded.items()},
            "written": written,
            "scalars": dict(scalars),
        }
        timeout = _timeout()
        try:
            results = self.exchange(program.name, job, timeout)
        except TimeoutError:
            raise vendor.SimulatorError(
                f"{program.name} ran for more than {timeout:g} s on the simulator; "
                "use smaller shapes, or raise TILEWHEEL_TENSIX_TIMEOUT"
            ) from None
        for name in written:
            result = np.frombuffer(results[name], padded[name].dtype).reshape(padded[name].shape)
            operands[name][...] = _cells(result, operands[name].shape).reshape(operands[name].shape)


def _cells(planes: Array, shape: tuple[int, ...]) -> Array:
    return planes[tuple(map(slice, as_planes(shape)))]


def _padded(array: Array, has_tiles: bool) -> Array:
    """Planes of whole tiles, or rows. Nothing may rely on the padding, so it has every bit set: NaN, or −1."""
    count, rows, columns = as_planes(array.shape)
    shape = (max(1, count), tiles_in(rows) * TILE if has_tiles else max(1, rows), tiles_in(columns) * TILE)
    planes = np.full(shape, -1, f"i{array.itemsize}").view(array.dtype)
    cells = _cells(planes, array.shape)
    cells[...] = array.reshape(cells.shape)
    return planes
