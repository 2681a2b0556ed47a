"""The forward pass, and greedy decoding with a KV cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewheel_llm import shapes
from tilewheel_llm.checkpoint import Config, ModelError, read_config, read_weights
from tilewheel_llm.devices import Tensor, open_device

DTYPES: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16}
PREFILL_CHUNK = 512


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


def _layer_stacks(config: Config, number: int) -> list[dict[str, tuple[int, ...]]]:
    width, q, kv = config.width, config.query_width, config.kv_heads * config.head_size
    stacks: list[dict[str, tuple[int, ...]]] = [
        {"input_layernorm": (width,)},
        {"self_attn.q_proj": (q, width), "self_attn.k_proj": (kv, width), "self_attn.v_proj": (kv, width)},
        {"self_attn.o_proj": (width, q)},
        {"post_attention_layernorm": (width,)},
        {"mlp.gate_proj": (config.hidden, width)},
        {"mlp.up_proj": (config.hidden, width)},
        {"mlp.down_proj": (width, config.hidden)},
    ]
    return [{f"model.layers.{number}.{name}.weight": shape for name, shape in stack.items()} for stack in stacks]


class Model:
    """With `dtype="bf16"`, so are the weights, the cache and the sides of each product. The default is the device's."""

    def __init__(self, folder: Path, device: str = "cpu", *, simulate: bool = False, dtype: str | None = None) -> None:
        self.config = config = read_config(folder)
        self.device = open_device(device, simulate)
        self.dtype = dtype or self.device.dtype
        if self.dtype not in DTYPES:
            raise ModelError(f"the dtype is {dtype!r}, and must be {' or '.join(DTYPES)}")
        self.is_narrow = self.dtype != "f32"
        tables = ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not config.is_tied)
        stacks: list[dict[str, tuple[int, ...]]] = [{name: (config.vocabulary, config.width)} for name in tables]
        stacks += [{"model.norm.weight": (config.width,)}]
        stacks += [stack for number in range(config.layers) for stack in _layer_stacks(config, number)]
        weights = map(self.device.upload, read_weights(folder, stacks, DTYPES[self.dtype] if self.is_narrow else None))
        self.embedding = next(weights)
        self.head = self.embedding if config.is_tied else next(weights)
        self.final_norm = next(weights)
        self.layers = [Layer(*(next(weights) for _ in Layer._fields)) for _ in range(config.layers)]
        self.frequencies = self.device.upload(config.frequencies)

    def generate(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """The likeliest token after `prompt`, again and again, until `max_tokens` or the end of the context."""
        config = self.config
        if not 0 < len(prompt) < config.context:
            raise ModelError(f"the prompt has {len(prompt)} tokens, and the model takes 1 to {config.context - 1}")
        count = min(max_tokens, config.context - len(prompt))
        if count <= 0:
            return
        decoder = Decoder(self, len(prompt) + count)
        decoder.feed(prompt)
        yield decoder.token()
        for _ in range(count - 1):
            decoder.step()
            yield decoder.token()


class Decoder:
    """One sequence of up to `length` tokens. It all lies on the device, so a pass never waits for the host."""

    def __init__(self, model: Model, length: int) -> None:
        self.model, self._room = model, length
        config, device = model.config, model.device
        context = shapes.context_bucket(config, length) if device.has_fixed_shapes else length
        shape, dtype = (config.kv_heads, context, config.head_size), DTYPES[model.dtype]
        self._cache = [(device.empty(shape, dtype), device.empty(shape, dtype)) for _ in model.layers]
        self._position, self._token = (device.upload(np.zeros(1, np.int32)) for _ in range(2))
        self._last, self._last_normed = (device.empty((1, config.width), np.float32) for _ in range(2))
        self._logits = device.empty((1, config.vocabulary), np.float32)
        self._spare = context - length

    def feed(self, tokens: Sequence[int]) -> None:
        """Extends the sequence by `tokens`."""
        config, device = self.model.config, self.model.device
        if not all(0 <= token < config.vocabulary for token in tokens):
            raise ModelError(f"the prompt has a token outside the model's {config.vocabulary}")
        start = 0
        while start < len(tokens):
            rows = min(len(tokens) - start, PREFILL_CHUNK)
            if device.has_fixed_shapes:
                rows = shapes.row_bucket(rows, self._room + self._spare)
            chunk = tokens[start : start + rows]
            self._take(len(chunk))
            # The padding lands in the cache after the tokens, where nothing attends before it is overwritten.
            padded = device.upload(np.pad(np.array(chunk, np.int32), (0, rows - len(chunk))))
            self._run(padded, _Activations(self.model, rows), len(chunk))
            start += rows

    def step(self) -> None:
        """Extends the sequence by `token()`."""
        self._take(1)
        self._decode()

    def token(self) -> int:
        """The likeliest to follow."""
        return int(self.model.device.download(self._token)[0])

    def logits(self) -> NDArray[np.float32]:
        return np.array(self.model.device.download(self._logits)[0])

    def _take(self, count: int) -> None:
        if count > self._room:
            raise ModelError(f"the decoder has room for {self._room} more tokens, not {count}")
        self._room -= count

    @functools.cached_property
    def _decode(self) -> Callable[[], None]:
        # A recording holds only addresses, so the tensors are kept here.
        self._decoding = _Activations(self.model, 1)
        return self.model.device.recorded(functools.partial(self._run, self._token, self._decoding, 1))

    def _run(self, tokens: Tensor, own: _Activations, count: int) -> None:
        """A pass over `tokens`, of which the first `count` are real."""
        model, kernels, config = self.model, self.model.device.kernels, self.model.config
        x, normed, eps, narrow = own.x, own.normed, config.eps, model.is_narrow
        kernels.embed(tokens, model.embedding, x)
        for layer, (keys, values) in zip(model.layers, self._cache, strict=True):
            kernels.rms_norm(x, layer.attention_norm, normed, eps)
            kernels.linear(normed, layer.qkv, own.qkv, narrow)
            kernels.rope(own.qkv, model.frequencies, self._position, own.queries, keys, values)
            kernels.attention(own.queries, keys, values, self._position, own.attended)
            kernels.add_linear(own.attended, layer.output, x, narrow)
            kernels.rms_norm(x, layer.mlp_norm, normed, eps)
            kernels.swiglu(normed, layer.gate, layer.up, own.hidden, narrow)
            kernels.add_linear(own.hidden, layer.down, x, narrow)
        if own.rows > 1:
            x = kernels.embed(model.device.upload(np.array([count - 1], np.int32)), x, self._last)
        kernels.rms_norm(x, model.final_norm, self._last_normed, eps)
        kernels.linear(self._last_normed, model.head, self._logits, narrow)
        kernels.argmax(self._logits, self._token, self._position, count)


class _Activations:
    def __init__(self, model: Model, rows: int) -> None:
        config, empty = model.config, model.device.empty
        widths = config.width, config.width, config.qkv_width, config.query_width, config.hidden
        self.rows = rows
        self.x, self.normed, self.qkv, self.attended, self.hidden = (empty((rows, each), np.float32) for each in widths)
        self.queries = empty((config.kv_heads, rows * config.group, config.head_size), DTYPES[model.dtype])
