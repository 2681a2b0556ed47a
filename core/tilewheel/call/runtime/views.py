"""Where an array's elements lie, whichever library holds it."""

from __future__ import annotations

import itertools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from .dtypes import BY_DLPACK, numpy_dtype

Device = tuple[int, int]
"""DLPack's DLDeviceType, and the device's number."""

HOST: Device = (1, 0)
METAL: Device = (8, 0)
DEVICE_NAMES = {1: "cpu", 2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 14: "oneapi", 15: "webgpu"}
_PINNED_TYPES, _MANAGED_TYPE = (3, 11), 13
_READ_ONLY_FLAG, _COPIED_FLAG = 1, 2
_OVERLAP_WORK = 100_000
"""Deciding overlap is NP-complete. Past this many candidates it counts as overlap."""


class Unusable(Exception):
    """Why an argument cannot be read as an array: the words after its name, and the error to raise."""

    def __init__(self, kind: type[Exception], reason: str) -> None:
        self.kind = kind
        self.reason = reason


class DeviceArray(NamedTuple):
    """What a launcher gets for an array on its `DLPACK_DEVICE`. The offset and the strides are in bytes."""

    handle: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    owner: object


class View(NamedTuple):
    dtype: str
    """One of `DTYPES`, or the library's word for another."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes. None if the memory is out of reach, and `address` merely tells arrays apart."""
    address: int
    element_bytes: int
    device: Device
    writable: bool
    owner: object
    """What keeps the memory alive."""
    handle: int = 0
    """Where a device's memory has no addresses: the buffer, and `address` is this plus an offset."""

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_aligned(self) -> bool:
        if self.strides is None or self.is_empty:
            return True
        steps = (stride for stride, extent in zip(self.strides, self.shape, strict=True) if extent > 1)
        return not any(offset % self.element_bytes for offset in (self.address, *steps))

    def span(self) -> tuple[int, int]:
        """The first byte, and the one past the last."""
        reaches = [stride * (extent - 1) for stride, extent in zip(self.strides or (), self.shape, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + below, self.address + above + self.element_bytes

    def merges(self, start: int, stop: int) -> bool:
        """Whether one stride walks these extents in order."""
        if self.strides is None:
            return stop - start == 1
        pairs = [pair for pair in zip(self.shape[start:stop], self.strides[start:stop], strict=True) if pair[0] != 1]
        return self.is_empty or all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(pairs))

    def is_same(self, other: View) -> bool:
        return self[:4] == other[:4]

    def overlaps(self, other: View) -> bool:
        if self.is_empty or other.is_empty or self.handle != other.handle:
            return False
        if self.strides is None or other.strides is None:
            return self.address == other.address
        (start, stop), (other_start, other_stop) = self.span(), other.span()
        return start < other_stop and other_start < stop and _share_memory(self._raw(), other._raw())

    def overlaps_itself(self) -> bool:
        if self.strides is None or self.is_empty:
            return False
        reach = self.element_bytes
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < reach:
                # Two indices that meet differ first along some axis, and one of them may be moved to 0 there.
                rests = (self._raw()[(0,) * axis] for axis in range(len(self.shape)))
                return any(_share_memory(rest[:1], rest[1:]) for rest in rests)
            reach += stride * (extent - 1)
        return False

    def numpy(self) -> Any:
        """A NumPy array over the same host memory."""
        import numpy

        if self.is_empty:
            return numpy.empty(self.shape, numpy_dtype(self.dtype))
        return self._raw().view(numpy_dtype(self.dtype))

    def in_buffer(self, shape: tuple[int, ...]) -> DeviceArray:
        """With its extents merged to `shape`."""
        strides = (0,) * len(shape) if self.is_empty else self._raw().reshape(shape).strides
        return DeviceArray(self.handle, self.address - self.handle, shape, strides, numpy_dtype(self.dtype), self)

    def _raw(self) -> Any:
        import numpy

        interface = {
            "version": 3,
            "typestr": f"|V{self.element_bytes}",
            "data": (self.address, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
        }
        return numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self.owner))


def _share_memory(left: Any, right: Any) -> bool:
    """Reads addresses only, so it serves device memory too."""
    import numpy

    return bool(numpy.may_share_memory(left, right, max_work=_OVERLAP_WORK))  # type: ignore[arg-type, unused-ignore]


def device_name(device: Device) -> str:
    name = DEVICE_NAMES.get(device[0], f"DLPack device type {device[0]}")
    return name if device == HOST else f"{name}:{device[1]}"


def working_device(device_type: int, number: int) -> Device:
    """Where a kernel on such memory runs: pinned memory is the host's, and managed memory its GPU's."""
    if device_type == HOST[0] or device_type in _PINNED_TYPES:
        return HOST
    return (2 if device_type == _MANAGED_TYPE else int(device_type)), number


def dense_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def capsule_view(capsule: object, mutable: bool) -> View:
    """Reads a DLPack capsule. One from before DLPack 1.0 has no flags, so `mutable` speaks for it."""
    import ctypes
    import struct

    def function(name: str, result: Any) -> Any:
        return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))

    def read(layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))

    is_versioned = function("PyCapsule_IsValid", ctypes.c_int)(capsule, b"dltensor_versioned")
    name = b"dltensor_versioned" if is_versioned else b"dltensor"
    address = function("PyCapsule_GetPointer", ctypes.c_void_p)(capsule, name)
    if is_versioned:
        major, _, _, _, flags = read("IIPPQ", address)
        if major != 1:
            raise Unusable(TypeError, f"comes as DLPack {major}, and this kernel reads DLPack 1")
        mutable = not flags & (_READ_ONLY_FLAG | _COPIED_FLAG)
        address += struct.calcsize("IIPPQ")
    data, device_type, number, rank, code, bits, lanes, shape_at, strides_at, offset = read("PiiiBBHPPQ", address)
    shape = read(f"{rank}q", shape_at) if rank else ()
    strides = read(f"{rank}q", strides_at) if rank and strides_at else dense_strides(shape)
    dtype = BY_DLPACK.get((code, bits, lanes), f"DLPack type {code} of {bits * lanes} bits")
    size = max(bits // 8, 1)
    device = working_device(device_type, number)
    steps, handle = tuple(stride * size for stride in strides), data if device_type == METAL[0] else 0
    return View(dtype, shape, steps, data + offset, size, device, mutable, capsule, handle)
