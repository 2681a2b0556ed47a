"""Puts the kernels into a `transformers` Llama."""

from __future__ import annotations

from types import MethodType
from typing import Any

import tilewheel_torch
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, LlamaRMSNorm

from tilewheel_training import kernels
from tilewheel_training.loss import summed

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
    layers = self.gate_proj, self.up_proj, self.down_proj
    if all(map(_is_plain, layers)):
        return kernels.mlp(x, *(each.weight for each in layers))
    return self.down_proj(kernels.swiglu(self.gate_proj(x), self.up_proj(x)))


def _is_plain(layer: Any) -> bool:
    """False if it has a bias, an adapter or a hook, which its weight alone does not stand for."""
    return (
        type(layer) is torch.nn.Linear and layer.bias is None and not (layer._forward_hooks or layer._forward_pre_hooks)
    )


def _attention(self: Any, hidden_states: torch.Tensor, position_embeddings: Any, **others: Any) -> Any:
    is_plain = all(others.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
    if not is_plain or (self.training and self.attention_dropout) or self.config._attn_implementation != "sdpa":
        return LlamaAttention.forward(self, hidden_states, position_embeddings, **others)
    projected = _projected(hidden_states, self.q_proj, self.k_proj, self.v_proj)
    q, k, v = (each.unflatten(-1, (-1, self.head_dim)) for each in projected)
    cos, sin = (each[..., : self.head_dim // 2].expand(len(q), -1, -1) for each in position_embeddings)
    # The backward keeps `v`, and as a view it would keep the other two as well.
    out = kernels.attention(kernels.rope(q, cos, sin), kernels.rope(k, cos, sin), v.contiguous())
    return self.o_proj(out.flatten(2)), None


def _projected(x: torch.Tensor, *layers: Any) -> Any:
    """On a GPU as one product, which fills it better and leaves no gradients to add up."""
    if x.is_cpu or not all(map(_is_plain, layers)):
        return [each(x) for each in layers]
    joined = torch.nn.functional.linear(x, torch.cat([each.weight for each in layers]))
    return torch.split(joined, [each.out_features for each in layers], -1)


def _causal_lm(self: Any, input_ids: Any = None, attention_mask: Any = None, *args: Any, **others: Any) -> Any:
    if others.get("labels") is None or type(self.lm_head) is not torch.nn.Linear:
        return LlamaForCausalLM.forward(self, input_ids, attention_mask, *args, **others)
    labels, count = others.pop("labels"), others.pop("num_items_in_batch", None)
    targets = others.pop("shift_labels", None)
    targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100) if targets is None else targets
    outputs = self.model(input_ids, attention_mask, *args, **others | {"use_cache": False})
    scale = 1 / ((targets >= 0).sum() if count is None else count)
    loss = summed(kernels.linear_cross_entropy, outputs.last_hidden_state, self.lm_head.weight, targets, scale)
    return CausalLMOutputWithPast(loss=loss, hidden_states=outputs.hidden_states)
