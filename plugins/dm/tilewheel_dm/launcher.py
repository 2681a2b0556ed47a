"""Launches a kernel that tilewheel built for RNGD. It needs furiosa-torch, and takes its tensors or NumPy arrays."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

TAKES_HOST_ARRAYS = True

Array = Any
"""A NumPy array, or a PyTorch tensor on the card."""
Execute = Callable[[Sequence[Array], Sequence[str]], Sequence[Array]]
"""Runs the TCL on arrays of bits, whose dtypes it is told by name. The results are bits, and tensors if some were."""

_PROCESSING_ELEMENTS = 8
_TORCH_DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "boolean": "bool",
}
_ON_HOST: dict[str, Callable[..., Array]] = {
    **{"constant": np.asarray, "same": np.asarray, "max_i": np.maximum, "min_i": np.minimum},
    **{"+_fxp": np.add, "-_fxp": np.subtract, "*_i": np.multiply},
    **{"&_i": np.bitwise_and, "|_i": np.bitwise_or, "^_i": np.bitwise_xor},
    **{"<<": np.left_shift, ">>": np.right_shift, ">>>": lambda x, count: x.astype(np.uint32) >> count},
    **{"<": np.less, "<=": np.less_equal, "==": np.equal, "!=": np.not_equal, ">": np.greater, ">=": np.greater_equal},
}


def _is_tensor(array: Any) -> bool:
    """Whoever has one has imported PyTorch."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def describe(tensor: Any) -> tuple[str, tuple[int, ...]] | None:
    if not (_is_tensor(tensor) and tensor.device.type == "furiosa"):
        return None
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError("a tensor requires grad, and the kernel has no backward; use .detach() or torch.no_grad()")
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def allocate(shape: tuple[int, ...], dtype_name: str, like: Any) -> Array:
    if _is_tensor(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], _TORCH_DTYPES[dtype_name]))
    return np.empty(shape, _numpy_dtype(_TORCH_DTYPES[dtype_name]))


def clear(array: Array) -> None:
    array[...] = 0


def read(array: Array) -> Array:
    """As bits, on the host."""
    return _bits(array).cpu().numpy() if _is_tensor(array) else _bits(array)


def load(files: Mapping[str, bytes], execute: Execute | None = None) -> Callable[..., None]:
    interface = json.loads(files["interface.json"])
    name = interface["name"]
    run = execute or executor(files, os.environ.get("TILEWHEEL_DM_DEVICE") or "furiosa:0")

    def launch(operands: Mapping[str, Array], extents: Mapping[str, int], scalars: Mapping[str, Any]) -> None:
        given = dict(operands)
        for key, scalar in interface["scalars"].items():
            given[key] = _scalar(scalars[key], scalar["dtype"])
            if "fixed" in scalar and given[key].tobytes() != _scalar(scalar["fixed"], scalar["dtype"]).tobytes():
                raise ValueError(f"{name}: {key} is {scalars[key]}, but it was built for dm as {scalar['fixed']}")
        failed = [check for check in interface["checks"] if _evaluate(check["steps"], given).any()]
        parameters = interface["parameters"]
        packed = [_packed(given[each["name"]], each) for each in parameters]
        arrays = run(packed, [each["dtype"] for each in parameters]) if interface["results"] else []
        results = {
            each["name"]: array.reshape(each["whole"]) for array, each in zip(arrays, interface["results"], strict=True)
        }
        if results.pop(interface["overrun"], np.zeros(1)).any():
            raise RuntimeError(f"{name}: a loop needs more steps than the option max_steps allows; nothing was written")
        for key, bits in results.items():
            target = _bits(operands[key])
            bits = sys.modules["torch"].as_tensor(bits) if _is_tensor(target) else bits
            target[...] = bits[tuple(map(slice, target.shape))]
        for check in failed:
            operands[check["operand"]][check["cell"]] = 1

    return launch


def _numpy_dtype(name: str) -> Any:
    return getattr(importlib.import_module("ml_dtypes"), name) if name.startswith(("bfloat", "float8")) else name


def _scalar(value: Any, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(_numpy_dtype(dtype))


def _bits(array: Array) -> Array:
    """The same memory as signed integers, with at least one extent."""
    array, name = array if array.ndim else array[None], f"int{8 * array.itemsize}"
    return array.view(getattr(sys.modules["torch"] if _is_tensor(array) else np, name))


def _padded(array: Array, shape: Sequence[int]) -> Array:
    if tuple(array.shape) == tuple(shape):
        return array
    padded = array.new_zeros(shape) if _is_tensor(array) else np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _evaluate(steps: Sequence[Any], given: Mapping[str, Array]) -> Array:
    """A check of indices, in the chip's 32-bit arithmetic."""
    values: list[Array] = []
    for (name, *constants), sources, shape in steps:
        args = [values[number].transpose(order).reshape(lined_up) for number, order, lined_up in sources]
        if name == "argument":
            value = _padded(read(given[constants[0]]), shape)
        elif name == "slice":
            value = args[0].take(range(constants[1], constants[1] + shape[constants[0]]), constants[0])
        elif name == "select":
            value = np.where(_ON_HOST[constants[0]](args[0], constants[1]), *args[1:])
        elif name in ("ramp", "reshape"):
            value = args[0].reshape(shape) if args else np.arange(shape[0])
        else:
            value = _ON_HOST[name](*args, *constants)
        values.append(np.broadcast_to(np.asarray(value).astype(np.int32), shape))
    return values[-1]


def _packed(array: Array, form: Mapping[str, Any]) -> Array:
    """An operand as it lies in HBM."""
    bits = _bits(array)
    if (limit := form["limit"]) is not None:
        bits = read(bits)
        bits = np.where((bits >= 0) & (bits < limit), bits, limit)
    bits = _padded(bits, form["whole"]).reshape(form["shape"])
    if (order := form["order"]) is not None:
        bits = _padded(bits.permute(order) if _is_tensor(bits) else bits.transpose(order), form["sizes"])[None]
    return bits.contiguous() if _is_tensor(bits) else np.require(bits, requirements=["C", "W"])


def executor(files: Mapping[str, bytes], device: str) -> Execute:
    """On the device "cpu", the vendor's runtime evaluates the TCL. A card with no EDF compiles it at the first call."""
    modules: list[Any] = []

    def execute(arrays: Sequence[Array], dtypes: Sequence[str]) -> Sequence[Array]:
        torch, furiosa = _runtime()
        pairs = zip(arrays, dtypes, strict=True)
        tensors = [torch.as_tensor(array).view(getattr(torch, _TORCH_DTYPES[dtype])) for array, dtype in pairs]
        if not modules:
            if device != "cpu":
                _open_card(device, "kernel.edf" in files)
            if device != "cpu" and "kernel.edf" in files:
                module = furiosa.Runnable(furiosa.ir.Runnable.from_serialized_edf(files["kernel.edf"]))
            else:
                module = furiosa.TclModule(files["kernel.tc"].decode())
                module = module if device == "cpu" else furiosa.CompileModule.from_module(module, tuple(tensors))
            modules.append(module.to(device))
        results = modules[0](*(tensor.to(device) for tensor in tensors))
        return [_bits(each) if any(map(_is_tensor, arrays)) else read(each) for each in results]

    return execute


def _open_card(device: str, has_binary: bool) -> None:
    torch, furiosa = _runtime()
    try:
        # The runtime's default is one of the eight, and its first use settles that for the process.
        furiosa.set_fusion(_PROCESSING_ELEMENTS)
    except RuntimeError as error:
        if has_binary:
            raise RuntimeError(
                f"the kernel's binary needs all {_PROCESSING_ELEMENTS} processing elements of a card, and this process "
                f"fuses {furiosa.get_fusion().num_fusion}; call furiosa.torch.set_fusion({_PROCESSING_ELEMENTS}) first"
            ) from error
    try:
        # The runtime lists cards whether or not they are there, and calls a missing one full.
        torch.ones(1).to(device)
    except RuntimeError as error:
        advice = "TILEWHEEL_DM_DEVICE=cpu evaluates the kernel on the CPU"
        raise RuntimeError(f"cannot open the RNGD card {device}; {advice}") from error


@functools.cache
def _runtime() -> tuple[Any, Any]:
    try:
        return importlib.import_module("torch"), importlib.import_module("furiosa.torch")
    except ImportError as error:
        raise ImportError(f"kernels built for dm need the vendor's package furiosa-torch: {error}") from error
