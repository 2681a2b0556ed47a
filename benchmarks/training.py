"""Times a training step of a Llama with random weights: `python -m benchmarks.training DEVICE`.

On the CPU it has the shape of SmolLM2-135M, in f32. On a GPU it has a billion parameters, in bf16.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import tilewheel as tw
import torch
import transformers

from benchmarks.gradients import compiled, example
from benchmarks.timing import OURS, Result

_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SIZES = {"cpu": (49152, 576, 1536, 30, 9, 3), "cuda": (128256, 2048, 8192, 16, 32, 8)}
TOKENS = {"cpu": (2, 256), "cuda": (8, 2048)}
TARGETS = {"cpu": 1.2, "cuda": 1.05}
PEERS = {"cpu": ("PyTorch",), "cuda": ("torch.compile", "Liger")}
"""Liger changes `transformers` for good, so it comes last."""


def make_step(who: str, device: str) -> Callable[[], float]:
    """A step gives its loss. On a GPU the peers have PyTorch's fused AdamW."""
    torch.manual_seed(0)
    sizes: dict[str, Any] = dict(zip(_NAMES, SIZES[device], strict=True))
    config, dtype = transformers.LlamaConfig(**sizes, tie_word_embeddings=True), {"cuda": torch.bfloat16}.get(device)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()  # type: ignore[no-untyped-call]
        tokens = torch.randint(config.vocab_size, TOKENS[device])
    optimizer: Any = functools.partial(torch.optim.AdamW, fused=device == "cuda" or None)

    def loss() -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    if who == OURS:
        example().patch(model)
        optimizer, kernels = example().AdamW, vars(example().kernels)
        kernels.update({name: compiled(each, device) for name, each in kernels.items() if isinstance(each, tw.Kernel)})
    elif who == "Liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    elif who == "torch.compile":
        loss = _compiled_by_parts(model, tokens)
    optimizer = optimizer(model.parameters(), lr=1e-4)

    def step() -> float:
        (found := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(found.detach())

    return step


def _compiled_by_parts(model: Any, tokens: torch.Tensor) -> Callable[[], Any]:
    """The layers share one graph, and the head with its loss is another."""
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    head = torch.compile(lambda x: model.loss_function(model.lm_head(x), tokens, model.vocab_size), dynamic=False)
    return lambda: head(model.model(input_ids=tokens, use_cache=False).last_hidden_state)


def timed(step: Callable[[], float]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def on_cpu() -> dict[str, float]:
    """The seconds of each one's best step of three. They take turns, since a shared host changes its pace."""
    steps = {who: make_step(who, "cpu") for who in (OURS, *PEERS["cpu"])}
    print("First losses:", ", ".join(f"{who} {step():.4f}" for who, step in steps.items()))
    turns = [{who: timed(step) for who, step in steps.items()} for _ in range(3)]
    return {who: min(turn[who] for turn in turns) for who in steps}


def on_gpu(who: str) -> float:
    """The seconds of the median step of five."""
    gc.collect()
    loss = (step := make_step(who, "cuda"))()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed(step) for _ in range(5))
    print(f"{who}: first loss {loss:.4f}, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    device = parser.parse_args().device
    times = on_cpu() if device == "cpu" else {who: on_gpu(who) for who in (OURS, *PEERS[device])}
    rates = {who: math.prod(TOKENS[device]) / seconds for who, seconds in times.items()}
    print(Result("training step", "tokens/s", rates, TARGETS[device]))


if __name__ == "__main__":
    main()
