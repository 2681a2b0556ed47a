"""Runs wolfpine's Wormhole as the listener: it would dial, and so does tt-metalium 0.59."""

# mypy: disable-error-code="import-not-found, import-untyped"

import os
import runpy
import signal
import threading
from collections import Counter
from typing import Any

import pynng
from framework.bridge.device import Device

CYCLES_PER_POLL, MOST_CYCLES_PER_POLL = 200, 3000


def end_with_owner() -> None:
    """The owner holds the other end of standard input, which closes however the owner ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def run_ahead_of_polls() -> None:
    """The chip runs only when the host sends a message, and a host that waits sleeps between its polls.

    So the more often it has read one word since it last wrote, the further each read lets the chip run.
    """
    polls = Counter[object]()
    read, write = Device.read, Device.write

    def read_later(device: Any, core: object, address: int, size: int) -> Any:
        if earlier := polls[core, address, size]:
            device.tt_device.run(min(earlier * CYCLES_PER_POLL, MOST_CYCLES_PER_POLL))
        polls[core, address, size] += 1
        return read(device, core, address, size)

    def write_afresh(*arguments: Any) -> None:
        polls.clear()
        write(*arguments)

    Device.read, Device.write = read_later, write_afresh


threading.Thread(target=end_with_owner, daemon=True).start()
run_ahead_of_polls()
Pair1 = pynng.Pair1
pynng.Pair1 = lambda dial: Pair1(listen=dial)
runpy.run_module("framework.sim.wormhole", run_name="__main__")
