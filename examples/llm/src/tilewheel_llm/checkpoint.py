"""Finds a model's files, and reads its configuration and weights."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

HEAD_SIZES = (64, 128)
_DTYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}

Stack = Mapping[str, tuple[int, ...]]
"""Tensors by name and shape, to be joined along their first axis."""


class ModelError(Exception):
    """The model cannot be found, read or run."""


def find_model(name: str) -> Path:
    """The folder `name`, or else the model of that name on the Hugging Face hub, downloaded if need be."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        patterns = ["config.json", "generation_config.json", "tokenizer*.json", "*.jinja", "model*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        reason = str(error).strip().split("\n")[0]
        raise ModelError(f"{name} is not a folder, and the Hugging Face hub did not give it: {reason}") from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    eps: float
    is_tied: bool
    frequencies: NDArray[np.float32]
    end_tokens: frozenset[int]

    @property
    def group(self) -> int:
        """The query heads that share each cached one."""
        return self.heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    raw = read_json(path)
    supported: dict[str, tuple[object, ...]] = {
        "model_type": ("llama", "mistral"),
        "hidden_act": ("silu", None),
        "attention_bias": (False, None),
        "mlp_bias": (False, None),
        "sliding_window": (None,),
        "quantization_config": (None,),
    }
    for key, values in supported.items():
        if raw.get(key) not in values:
            raise ModelError(f"{path} has {key} = {raw.get(key)!r}, and only {values[0]!r} is supported")
    ends = read_json(folder / "generation_config.json", required=False).get("eos_token_id", raw.get("eos_token_id"))
    try:
        heads = raw["num_attention_heads"]
        head_size = raw.get("head_dim") or raw["hidden_size"] // heads
        if head_size not in HEAD_SIZES:
            raise ModelError(f"{path} has heads of {head_size}, and the kernels are built for {HEAD_SIZES}")
        return Config(
            vocabulary=raw["vocab_size"],
            width=raw["hidden_size"],
            hidden=raw["intermediate_size"],
            layers=raw["num_hidden_layers"],
            heads=heads,
            kv_heads=raw.get("num_key_value_heads") or heads,
            head_size=head_size,
            context=raw.get("max_position_embeddings", 2048),
            eps=raw.get("rms_norm_eps", 1e-6),
            is_tied=raw.get("tie_word_embeddings", False),
            frequencies=_frequencies(raw, head_size),
            end_tokens=frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends]),
        )
    except KeyError as error:
        raise ModelError(f"{path} lacks {error}") from error


def _frequencies(raw: Mapping[str, Any], head_size: int) -> NDArray[np.float32]:
    """The angle by which each pair of a head turns from one position to the next."""
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    frequencies = float(rope.get("rope_theta") or raw.get("rope_theta", 10000)) ** -(
        np.arange(0, head_size, 2) / head_size
    )
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ModelError(f"RoPE of type {kind!r} is not supported; default, linear and llama3 are")
    return np.asarray(frequencies, np.float32)


def read_weights(folder: Path, stacks: Sequence[Stack], dtype: DTypeLike | None = None) -> list[NDArray[Any]]:
    """An array for each stack, in `dtype` or else as stored.

    The arrays follow each other in one allocation, which the system can back with large pages.
    """
    try:
        return _read_weights(folder, stacks, dtype)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read the weights in {folder}: {error}") from error


def _read_weights(folder: Path, stacks: Sequence[Stack], wanted: DTypeLike | None) -> list[NDArray[Any]]:
    stored: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            stored |= {name: (path, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()}
    shapes = {name: shape for stack in stacks for name, shape in stack.items()}
    for name, shape in shapes.items():
        if name not in stored:
            raise ModelError(f"no model*.safetensors file in {folder} holds {name}")
        if stored[name][1] not in _DTYPES or stored[name][2] != shape:
            raise ModelError(f"{name} is {stored[name][1]} {stored[name][2]}, and should be floats of shape {shape}")
    kinds = {stored[name][1] for name in shapes}
    dtype = np.dtype(wanted or _DTYPES[kinds.pop() if len(kinds) == 1 else "F32"])
    arena = np.empty(sum(map(math.prod, shapes.values())) + 64, dtype)
    end, arrays = -arena.ctypes.data % 64 // dtype.itemsize, []
    for stack in stacks:
        start = end
        for name, shape in stack.items():
            # Closing the file after each tensor keeps its pages out of the process's memory.
            with safe_open(stored[name][0], "numpy") as file:
                arena[end : (end := end + math.prod(shape))] = file.get_tensor(name).reshape(-1)
        arrays.append(arena[start:end].reshape(-1, *shape[1:]))
    return arrays
