"""Runs a program's kernels on ttnn tensors. Each wheel holds a copy of this file, which needs only ttnn."""

from __future__ import annotations

import json
import math
import re
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

_DTYPES = {"f32": "FLOAT32", "bf16": "BFLOAT16", "f8e4m3": "FP8_E4M3", "i32": "INT32", "i8": "INT8"}
_DTYPES |= {"u32": "UINT32", "u16": "UINT16", "u8": "UINT8"}
_BLOCK_FLOATS = ("BFLOAT8_B", "BFLOAT4_B")
"""Sixteen elements share an exponent. Each value is one of bf16, so a kernel works on a copy in that."""
_ROLES = ("reader", "compute", "writer")


def _ttnn() -> Any:
    """Whoever has a tensor has imported it."""
    return sys.modules.get("ttnn")


def _is_release_0_59() -> bool:
    return not hasattr(_ttnn()._ttnn.program_descriptor, "RuntimeArgs")


def describe(tensor: Any) -> tuple[str, tuple[int, ...]] | None:
    if _ttnn() is None or not isinstance(tensor, _ttnn().Tensor):
        return None
    name: str = "BFLOAT16" if tensor.dtype.name in _BLOCK_FLOATS else tensor.dtype.name
    return {theirs: ours for ours, theirs in _DTYPES.items()}.get(name, name.lower()), tuple(tensor.shape)


def allocate(shape: tuple[int, ...], dtype_name: str, like: Any) -> Any:
    ttnn = _ttnn()
    known = [ours for ours, theirs in _DTYPES.items() if hasattr(ttnn.DataType, theirs)]
    if dtype_name not in known:
        raise TypeError(f"this ttnn has no tensors of {dtype_name}; it has {', '.join(known)}")
    if like.storage_type() != ttnn.StorageType.DEVICE:
        raise ValueError("the first tensor is not on a device; use ttnn.to_device")
    dtype = getattr(ttnn.DataType, _DTYPES[dtype_name])
    # ttnn has no tiles of 8-bit floats. Otherwise rows pass on only to a result of the same rank.
    in_rows = dtype_name == "f8e4m3" or (_is_in_rows(like) and len(like.shape) == len(shape))
    layout = ttnn.ROW_MAJOR_LAYOUT if in_rows else ttnn.TILE_LAYOUT
    return ttnn.allocate_tensor_on_device(
        ttnn.Shape(list(shape)), dtype, layout, like.device(), ttnn.DRAM_MEMORY_CONFIG
    )


def _is_in_rows(tensor: Any) -> bool:
    return bool(tensor.layout == _ttnn().ROW_MAJOR_LAYOUT)


def _has_padding_between_rows(tensor: Any) -> bool:
    return math.prod(tuple(tensor.shape)[:-1]) > 1 and math.prod(tensor.padded_shape) != math.prod(tensor.shape)


def clear(tensor: Any) -> None:
    ttnn = _ttnn()
    if tensor.dtype.name == "FP8_E4M3" or (tensor.dtype == ttnn.DataType.INT32 and _is_release_0_59()):
        # It makes no zeros of this dtype.
        plain = ttnn.DataType.UINT32 if tensor.dtype == ttnn.DataType.INT32 else ttnn.DataType.FLOAT32
        zeros = ttnn.to_dtype(ttnn.zeros(tensor.shape, dtype=plain, layout=tensor.layout), tensor.dtype)
    else:
        zeros = ttnn.zeros(tensor.shape, dtype=tensor.dtype, layout=tensor.layout)
    ttnn.copy_host_to_device_tensor(zeros, tensor)


def read(tensor: Any) -> Any:
    """The values of a tensor of one extent."""
    on_host = tensor.cpu().to(_ttnn().ROW_MAJOR_LAYOUT)
    # Release 0.59 has no to_list.
    return on_host.to_list() if hasattr(on_host, "to_list") else on_host.to_numpy().ravel()[: tensor.shape[0]]


def load(files: Mapping[str, bytes]) -> Callable[[Mapping[str, Any], Mapping[str, int], Mapping[str, float]], None]:
    plan = json.loads(files["program.json"])
    sources = {role: _with_headers(files, f"{role}.cpp") for role in _ROLES}

    def launch(operands: Mapping[str, Any], extents: Mapping[str, int], scalars: Mapping[str, float]) -> None:
        tensors = {name: operands[name] for name in plan["operands"]}
        if not plan["written"]:
            return
        device = _device(plan, tensors)
        every = list(map(_without_blocks, tensors.values()))
        for shape in plan["temporaries"]:
            every.append(allocate(shape, "f32", every[0]))
            clear(every[-1])
        # The kernels find the layout in the lowest bit of an address.
        arguments = [tensor.buffer_address() | _is_in_rows(tensor) if all(tensor.shape) else 0 for tensor in every]
        arguments += [word for name, dtype in plan["scalars"].items() for word in _words(scalars[name], dtype)]
        _run(plan, sources, device, every, arguments)
        for (name, tensor), copy in zip(tensors.items(), every, strict=False):
            if name in plan["written"] and copy is not tensor:
                _ttnn().typecast(copy, tensor.dtype, output_tensor=tensor)

    return launch


def _without_blocks(tensor: Any) -> Any:
    return _ttnn().typecast(tensor, _ttnn().bfloat16) if tensor.dtype.name in _BLOCK_FLOATS else tensor


def _with_headers(files: Mapping[str, bytes], name: str) -> str:
    """Metalium compiles a source that is given as text in a folder of its own, away from our headers."""
    return re.sub(r'#include "(tilewheel_\w+\.h)"', lambda found: _with_headers(files, found[1]), files[name].decode())


def _words(value: float, dtype: str) -> list[int]:
    bits = int.from_bytes(struct.pack("<f", value), "little") if dtype == "f32" else int(value)
    return [bits % 2**32, (bits >> 32) % 2**32] if dtype in ("i64", "u64") else [bits % 2**32]


def _device(plan: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
    """The device of the tensors, once they and it are known to suit the kernels."""
    ttnn, kernel = _ttnn(), plan["name"]
    devices: list[Any] = []
    for name, tensor in tensors.items():
        problem = None
        if tensor.storage_type() != ttnn.StorageType.DEVICE:
            problem = "is not on a device; use ttnn.to_device"
        elif _is_in_rows(tensor) and _has_padding_between_rows(tensor):
            problem = "is in rows that are padded; use ttnn.to_layout with ttnn.TILE_LAYOUT"
        elif not _is_in_rows(tensor) and list(tensor.tile.tile_shape) != [32, 32]:
            problem = "is not in tiles of 32×32; use ttnn.to_layout with ttnn.ROW_MAJOR_LAYOUT"
        elif tensor.is_sharded() or tensor.memory_config().buffer_type != ttnn.BufferType.DRAM:
            problem = "is not interleaved in DRAM; use ttnn.to_memory_config with ttnn.DRAM_MEMORY_CONFIG"
        elif devices and tensor.device().id() != devices[0].id():
            problem = "is on another device than the arguments before it"
        if problem:
            raise ValueError(f"{kernel}: argument '{name}' {problem}")
        devices.append(tensor.device())
    addresses = {name: tensor.buffer_address() for name, tensor in tensors.items() if all(tensor.shape)}
    for name in addresses.keys() & plan["written"]:
        for other in addresses:
            if other != name and addresses[other] == addresses[name]:
                raise ValueError(f"{kernel}: argument '{name}' is written and overlaps '{other}'; pass a copy of one")
    arch, grid = devices[0].arch().name.lower(), devices[0].compute_with_storage_grid_size()
    if not arch.startswith(plan["arch"]):
        raise ValueError(f"{kernel}: was built for {plan['arch']}, and the tensors are on a {arch}")
    if grid.x < plan["columns"] or grid.y < plan["rows"]:
        raise ValueError(
            f"{kernel}: needs {plan['columns']}×{plan['rows']} cores, and the device has {grid.x}×{grid.y}; "
            f"build with cores = [{grid.x}, {grid.y}] under [tool.tilewheel.options.tensix]"
        )
    if plan["semaphores"] and not hasattr(devices[0], "worker_core_from_logical_core"):
        raise ValueError(
            f"{kernel}: multicasts, which this release of ttnn cannot set up; "
            "upgrade it, or build with multicast = false under [tool.tilewheel.options.tensix]"
        )
    return devices[0]


def _run(
    plan: Mapping[str, Any], sources: Mapping[str, str], device: Any, tensors: list[Any], arguments: list[int]
) -> None:
    ttnn = _ttnn()
    types = ttnn._ttnn.program_descriptor
    first, last = ttnn.CoreCoord(0, 0), ttnn.CoreCoord(plan["columns"] - 1, plan["rows"] - 1)
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(first, last)])

    def arguments_of(x: int, y: int) -> list[int]:
        second = ttnn.CoreCoord(min(1, last.x), min(1, last.y))
        logical = (ttnn.CoreCoord(x, y), first, second, last) if plan["semaphores"] else ()
        on_noc = [device.worker_core_from_logical_core(core) for core in logical]
        return [x, y, *arguments, *(coordinate for core in on_noc for coordinate in (core.x, core.y))]

    per_core = [[arguments_of(x, y) for y in range(plan["rows"])] for x in range(plan["columns"])]
    semaphores = [
        ttnn.SemaphoreDescriptor(id=index, core_ranges=cores, initial_value=0) for index in range(plan["semaphores"])
    ]
    if not _is_release_0_59():
        source_code = ttnn.KernelDescriptor.SourceType.SOURCE_CODE
        runtime_args = types.RuntimeArgs()
        for x, column in enumerate(per_core):
            for y, values in enumerate(column):
                runtime_args[x][y] = values
    else:
        source_code, runtime_args = types.SourceType.SOURCE_CODE, per_core

    compute = ttnn.ComputeConfigDescriptor()
    compute.math_fidelity, compute.fp32_dest_acc_en = ttnn.MathFidelity.HiFi4, True
    exact = {buffer["index"] for buffer in plan["buffers"] if buffer["unpacks_exactly"]}
    modes = types.UnpackToDestMode
    compute.unpack_to_dest_mode = [
        modes.UnpackToDestFp32 if index in exact else modes.Default for index in range(plan["buffer_indices"])
    ]
    configs = ttnn.ReaderConfigDescriptor(), compute, ttnn.WriterConfigDescriptor()
    kernels = [
        ttnn.KernelDescriptor(
            kernel_source=sources[role],
            source_type=source_code,
            core_ranges=cores,
            compile_time_args=[],
            runtime_args=runtime_args,
            config=config,
        )
        for role, config in zip(_ROLES, configs, strict=True)
    ]
    buffers = [
        ttnn.CBDescriptor(
            each["bytes"],
            cores,
            [
                ttnn.CBFormatDescriptor(
                    each["index"], getattr(ttnn.DataType, _DTYPES[each["dtype"]]), each["page_bytes"]
                )
            ],
        )
        for each in plan["buffers"]
    ]
    # It wants at least an input and an output.
    ttnn.generic_op([*tensors, tensors[-1]], ttnn.ProgramDescriptor(kernels, semaphores, buffers))
