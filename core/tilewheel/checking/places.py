"""Finds a way to run a target on this machine from NumPy arrays: on the device itself, or else in its simulator."""

from __future__ import annotations

import ctypes
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewheel as tw
from tilewheel.backend import Options
from tilewheel.backend.discovery import find_target
from tilewheel.call.runtime.views import DEVICE_NAMES, HOST
from tilewheel.compiler.probe import probe
from tilewheel.ir import Array, Mode

_GUARD_BYTES = 256
_DATA_AT, _STRIDES_AT = 32, 64
"""In a DLManagedTensorVersioned."""


def _torch() -> Any:
    return importlib.import_module("torch")


class _Copy:
    """An array on a device, between guards of all ones: NaN to a stray read, and a witness to a stray write."""

    def __init__(self, array: Array, device: str) -> None:
        array, size = array if array.flags.aligned and array.size else array.copy(), array.itemsize
        backwards = tuple(dimension for dimension, stride in enumerate(array.strides) if stride < 0)
        forwards = np.flip(array, backwards) if backwards else array
        low = forwards.ctypes.data if array.size else 0
        high = low + size + int(np.dot(forwards.strides, np.subtract(array.shape, 1))) if array.size else 0
        start = _GUARD_BYTES + low % 16
        host = np.full(start + high - low + _GUARD_BYTES, 255, np.uint8)
        np.ndarray(array.shape, array.dtype, host, start, forwards.strides if array.size else None)[...] = forwards
        memory = _torch().from_numpy(host).to(device)
        strides = [stride // size for stride in forwards.strides]
        tensor = memory.view(getattr(_torch(), array.dtype.name)).as_strided(array.shape, strides, start // size)
        self.array = _Reversed(tensor, backwards) if backwards else tensor
        self._guards = memory[:start], memory[-_GUARD_BYTES:]

    def is_intact(self) -> bool:
        return all((guard.cpu().numpy() == 255).all() for guard in self._guards)


class _Reversed:
    """A tensor read backwards along some dimensions, which DLPack can say and PyTorch cannot."""

    def __init__(self, tensor: Any, dimensions: tuple[int, ...]) -> None:
        self.tensor, self.dimensions, self.device = tensor, dimensions, tensor.device
        signed = [-stride if place in dimensions else stride for place, stride in enumerate(tensor.stride())]
        self._strides = (ctypes.c_int64 * len(signed))(*signed)
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __array_namespace__(self) -> Any:
        return _torch()

    def __dlpack__(self, **request: Any) -> object:
        tensor, prototype = self.tensor, ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        capsule = tensor.__dlpack__(**request | {"max_version": (1, 0)})
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        first = sum((tensor.shape[place] - 1) * tensor.stride(place) for place in self.dimensions)
        ctypes.c_uint64.from_address(address + _DATA_AT).value += first * tensor.element_size()
        ctypes.c_uint64.from_address(address + _STRIDES_AT).value = ctypes.addressof(self._strides)
        return capsule


@dataclass(frozen=True)
class Place:
    target: str
    is_simulated: bool = False
    torch_device: str | None = None
    """For a device whose memory the host cannot reach, PyTorch holds the arrays."""

    def __str__(self) -> str:
        return self.target + " (simulated)" * self.is_simulated

    def compile(self, kernel: tw.Kernel, options: Options | None = None) -> Callable[..., Any]:
        """The kernel as a function of this place's own arrays."""
        return tw.compile(kernel, self.target, options, simulate=self.is_simulated)

    def on_numpy(self, kernel: tw.Kernel, options: Options | None = None) -> Callable[..., Any]:
        """The kernel as a function of NumPy arrays. On a device, a write just outside one is an `AssertionError`."""
        compiled, parameters = self.compile(kernel, options), kernel.signature.parameters
        if (device := self.torch_device) is None:
            return compiled

        def run(*positional: Any, **named: Any) -> Any:
            given = {parameter.name: value for parameter, value in zip(parameters, positional, strict=False)} | named
            if not any(isinstance(value, np.ndarray) for value in given.values()):
                # With no input, only the outputs can say which device is meant.
                made = tw.interpret(kernel, strict=False)(**given)
                outputs = [
                    parameter.name
                    for parameter in parameters
                    if parameter.mode is not Mode.IN and not parameter.is_nullable
                ]
                given |= zip(outputs, map(np.zeros_like, made if isinstance(made, tuple) else [made]), strict=True)
            copies = {name: _Copy(value, device) for name, value in given.items() if isinstance(value, np.ndarray)}
            results = self.download(compiled(**given | {name: copy.array for name, copy in copies.items()}))
            for name, copy in copies.items():
                assert copy.is_intact(), f"{kernel.__name__} wrote outside `{name}`"
            return results

        return run

    def upload(self, value: Any) -> Any:
        """On a device, an array keeps its strides and its address modulo 16."""
        is_sent = self.torch_device is not None and isinstance(value, np.ndarray)
        return _Copy(value, str(self.torch_device)).array if is_sent else value

    def download(self, value: Any) -> Any:
        if self.torch_device is None or value is None:
            return value
        if isinstance(value, tuple):
            return tuple(map(self.download, value))
        if isinstance(value, _Reversed):
            return np.flip(self.download(value.tensor), value.dimensions)
        # As integers, since PyTorch does not know ml_dtypes' floats.
        bits = value.view(getattr(_torch(), f"int{8 * value.element_size()}"))
        return bits.cpu().numpy().view(str(value.dtype).removeprefix("torch."))

    def seconds(self, call: Callable[[], object], budget: float = 0.2) -> float:
        """The time of one call: the best of five batches, which together take about `budget`."""

        def batch(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                call()
            if self.torch_device is not None:
                getattr(_torch(), self.torch_device).synchronize()
            return (time.perf_counter() - start) / count

        batch(1)
        count = max(1, int(budget / 5 / batch(2)))
        return min(batch(count) for _ in range(5))


def find_place(text: str, simulate: bool | None = None) -> Place:
    """With `simulate` None, the simulator serves only if the device does not. If neither runs, a `ConfigError`."""
    backend, target = find_target(text)
    is_remote = backend.name in DEVICE_NAMES.values() and backend.name != DEVICE_NAMES[HOST[0]]
    places = [] if simulate else [Place(str(target)), *[Place(str(target), torch_device=backend.name)] * is_remote]
    places += [Place(str(target), is_simulated=True)] * (simulate is not False and backend.implements("simulator"))
    reasons = []
    for place in places:
        try:
            place.on_numpy(tw.kernel(probe))(x=np.ones(2, np.float32))
        except tw.LowerError:
            return place
        # PyTorch without the device's support says so with an assertion.
        except (tw.Error, RuntimeError, TypeError, ValueError, ImportError, AssertionError) as error:
            reasons.append(str(error))
        else:
            return place
    raise tw.ConfigError(f"{target} cannot run on this machine: {'; '.join(reasons) or 'it has no simulator'}")
