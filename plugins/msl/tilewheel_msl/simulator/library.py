"""A Metal source file whose kernels can be dispatched on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import math
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tilewheel
from tilewheel.ir import MAX_THREADS, Array

from tilewheel_msl.launcher import byte_bounds
from tilewheel_msl.simulator import toolchain

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"', re.DOTALL)
_KERNEL = re.compile(r"(?:\[\[max_total_threads_per_threadgroup\((\d+)\)\]\]\s*)?\bkernel void (\w+)\(([^{]*)\)\s*\{")
_PARAMETER = re.compile(r"\s*(?P<type>.*?)\s*\b\w+\s*(?:\[\[(?P<attribute>\w+)(?:\((?P<index>\d+)\))?\]\])?\s*")
_CONVERSION = re.compile(r"%[-+ #0-9.]*(l?)([a-zA-Z%])")
_LOG_WORDS = 1 << 21
_THREADGROUP_BYTES = 32 << 10

Size = tuple[int, int, int]


class SimulationError(tilewheel.Error):
    """Source that does not compile, or a kernel that does what Metal leaves undefined."""


@dataclass(frozen=True)
class _Kernel:
    most_threads: int
    call: str
    """Its arguments in C++."""
    is_written: dict[int, bool]
    """By the index of each buffer."""


def _kernels(source: str) -> dict[str, _Kernel]:
    kernels = {}
    for most_threads, name, parameters in _KERNEL.findall(_COMMENT_OR_STRING.sub("", source)):
        arguments: list[str] = []
        is_written: dict[int, bool] = {}
        for declared in filter(str.strip, parameters.split(",")):
            if not (parameter := _PARAMETER.fullmatch(declared)):
                raise SimulationError(f"the simulator cannot read the parameter `{declared.strip()}` of {name}")
            kind, attribute = parameter["type"], parameter["attribute"]
            if attribute in (None, "buffer"):
                index = int(parameter["index"] or len(is_written))
                is_written[index] = not re.search(r"\b(const|constant)\b", kind)
                arguments.append(f"{'*' * ('&' in kind)}({kind.replace('&', '*')})simulator_buffer({index})")
            else:
                arguments.append(f"simulator::builtin<{kind}>(SIMULATOR_{attribute.upper()})")
        kernels[name] = _Kernel(int(most_threads or MAX_THREADS), ", ".join(arguments), is_written)
    return kernels


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> tuple[dict[str, _Kernel], ctypes.CDLL, threading.Lock]:
    kernels = _kernels(source)
    try:
        code = toolchain.load(source, {name: kernel.call for name, kernel in kernels.items()})
    except toolchain.Rejected as rejection:
        raise SimulationError(f"the Metal source does not compile:\n{rejection}") from None
    code.simulator_dispatch.restype = ctypes.c_char_p
    return kernels, code, threading.Lock()


class Library:
    """Compiles `source`.

    Example:
        Library(source).dispatch("add", [x, y, out], threadgroups=(4, 1, 1), threads=(256, 1, 1))
    """

    def __init__(self, source: str) -> None:
        self._kernels, self._code, self._lock = _compiled(source)

    def dispatch(self, name: str, buffers: Sequence[Array], threadgroups: Size, threads: Size) -> None:
        """Runs a kernel in place on `buffers`, each bound at its first element, and prints what it logs.

        Raises:
            SimulationError: For a missing barrier, a read of unwritten threadgroup memory, an access that is misaligned
                or outside every buffer, or a barrier or SIMD-group function that only some threads reach.
        """
        if not (kernel := self._kernels.get(name)):
            raise SimulationError(f"there is no kernel {name}, only {', '.join(self._kernels) or 'none'}")
        if not 0 < math.prod(threads) <= min(kernel.most_threads, MAX_THREADS):
            raise SimulationError(f"{name} takes 1 to {kernel.most_threads} threads, not {math.prod(threads)}")
        if missing := [index for index in kernel.is_written if index >= len(buffers)]:
            raise SimulationError(f"{name} is given no buffer {missing[0]}")
        start, stop = (ctypes.addressof(ctypes.c_char.in_dll(self._code, f"{end}_{name}")) for end in ("start", "stop"))
        if stop - start > _THREADGROUP_BYTES:
            raise SimulationError(
                f"{name} has {stop - start:,} bytes of threadgroup memory, over {_THREADGROUP_BYTES:,}"
            )
        rows = [(start, start, stop, True)] + [
            (array.ctypes.data, *(byte_bounds(array) if array.size else (0, 0)), kernel.is_written.get(index, False))
            for index, array in enumerate(buffers)
        ]
        table, sizes = np.array(rows, np.uint64), np.array([*threadgroups, *threads], np.uint32)
        log = np.empty(_LOG_WORDS, np.uint64)
        with self._lock:
            entry = getattr(self._code, f"simulate_{name}")
            fault = self._code.simulator_dispatch(entry, sizes.ctypes, table.ctypes, len(rows), log.ctypes, log.size)
        for message in _messages(log):
            print(message)
        if fault:
            raise SimulationError(f"{name}: {fault.decode()}", hint="`tilewheel print` shows the lines")


def _messages(log: Array) -> Iterator[str]:
    """The log holds the address of a format and then a word for each value, and so on, up to a 0."""
    words = map(int, log)

    def field(conversion: re.Match[str]) -> str:
        is_long, letter = conversion.groups()
        if letter == "%":
            return letter
        code = "f" if letter in "efg" else {"d": "iq"}.get(letter, "IQ")[bool(is_long)]
        return str(conversion[0] % struct.unpack_from(code, struct.pack("Q", next(words))))

    while address := next(words):
        yield _CONVERSION.sub(field, ctypes.string_at(address).decode())
