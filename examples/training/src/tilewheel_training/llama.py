"""Puts the kernels into a `transformers` Llama."""

from __future__ import annotations

from types import MethodType
from typing import Any

import tilewheel_torch
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, LlamaRMSNorm

from tilewheel_training import kernels

_HEADS = (64, 128)


def patch(model: Any) -> Any:
    """Changes this model alone, and returns it. Given labels, it then returns a loss and no logits.

    Attention that has a cache, a padding mask or dropout keeps its own code.
    """
    attention = next((each for each in model.modules() if isinstance(each, LlamaAttention)), None)
    if attention is None:
        raise TypeError(f"{type(model).__name__} holds no Llama")
    if attention.head_dim not in _HEADS or attention.config.hidden_act != "silu":
        found = f"heads of {attention.head_dim} and {attention.config.hidden_act}"
        raise ValueError(f"the kernels are built for heads of 64 or 128 and silu, and this model has {found}")
    tilewheel_torch.register(kernels)
    forwards: dict[type, Any] = {
        LlamaRMSNorm: _norm,
        LlamaMLP: _mlp,
        LlamaAttention: _attention,
        LlamaForCausalLM: _causal_lm,
    }
    forwards[torch.nn.Linear] = _linear
    for module in model.modules():
        if forward := forwards.get(type(module)):
            module.forward = MethodType(forward, module)
    return model


def _norm(self: Any, hidden_states: torch.Tensor) -> Any:
    return kernels.rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


def _linear(self: Any, x: torch.Tensor) -> Any:
    """Only for f32 on the CPU. A GPU's own library is as fast."""
    is_ours = x.is_cpu and x.dtype == torch.float32 and self.bias is None and not torch.is_autocast_enabled("cpu")
    return kernels.linear(x, self.weight) if is_ours else torch.nn.Linear.forward(self, x)


def _mlp(self: Any, x: torch.Tensor) -> Any:
    def down(gate: torch.Tensor, up: torch.Tensor) -> Any:
        return self.down_proj(kernels.swiglu(gate, up))

    gate, up = self.gate_proj(x), self.up_proj(x)
    # On a GPU the backward pass works out swiglu again, which spares a seventh of the memory.
    return down(gate, up) if x.is_cpu else checkpoint(down, gate, up, use_reentrant=False)


def _attention(self: Any, hidden_states: torch.Tensor, position_embeddings: Any, **others: Any) -> Any:
    is_plain = all(others.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
    if not is_plain or (self.training and self.attention_dropout) or self.config._attn_implementation != "sdpa":
        return LlamaAttention.forward(self, hidden_states, position_embeddings, **others)
    projections = self.q_proj, self.k_proj, self.v_proj
    q, k, v = (each(hidden_states).unflatten(-1, (-1, self.head_dim)) for each in projections)
    cos, sin = (each[..., : self.head_dim // 2].expand(len(q), -1, -1) for each in position_embeddings)
    return self.o_proj(kernels.attention(kernels.rope(q, cos, sin), kernels.rope(k, cos, sin), v).flatten(2)), None


def _causal_lm(self: Any, input_ids: Any = None, attention_mask: Any = None, *args: Any, **others: Any) -> Any:
    if others.get("labels") is None or type(self.lm_head) is not torch.nn.Linear:
        return LlamaForCausalLM.forward(self, input_ids, attention_mask, *args, **others)
    labels, count = others.pop("labels"), others.pop("num_items_in_batch", None)
    targets = others.pop("shift_labels", None)
    targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100) if targets is None else targets
    outputs = self.model(input_ids, attention_mask, *args, **others | {"use_cache": False})
    losses = kernels.linear_cross_entropy(outputs.last_hidden_state, self.lm_head.weight, targets)
    loss = losses.sum() / ((targets >= 0).sum() if count is None else count)
    return CausalLMOutputWithPast(loss=loss, hidden_states=outputs.hidden_states)
