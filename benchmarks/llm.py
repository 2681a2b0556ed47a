"""SmolLM2 through the installed `examples/llm`, beside `transformers` and llama.cpp.

Run alone as `python -m benchmarks.llm`.
"""

from __future__ import annotations

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.timing import OURS, Result, race

PACKAGE = Path(__file__).parents[1] / "examples" / "llm"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain, step by step, how a compiler turns source code into a program."
STEPS = 8
"""Tokens in each timed call of decoding."""

PEAK_MEMORY = """
import re, sys, tilewheel_llm.cli
tilewheel_llm.cli.main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Peer:
    """`transformers` with its KV cache and none of `generate`'s bookkeeping."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    @torch.inference_mode()
    def generate(self, prompt: list[int], max_tokens: int) -> Iterator[int]:
        tokens, cache = torch.tensor([prompt]), None
        for _ in range(max_tokens):
            output = self.model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            yield int(tokens)


def _advance(tokens: Iterator[int], count: int) -> None:
    for _ in range(count):
        next(tokens)


def _prefill(model: Any, prompt: list[int]) -> None:
    next(model.generate(prompt, 1))


def _beside_llama_cpp(model: Any, prompt: list[int], folder: Path, scratch: Path) -> Result:
    """Each takes turns at the same 64 tokens, and its best turn counts."""
    count, files = 64, {f"llama.cpp {name}": scratch / f"{name}.gguf" for name in llama_cpp.FORMATS}
    for name, path in zip(llama_cpp.FORMATS, files.values(), strict=True):
        llama_cpp.write_gguf(folder, path, name)
    rates = dict.fromkeys([OURS, *files], 0.0)
    for _ in range(3):
        next(tokens := model.generate(prompt, count + 1))
        start = time.perf_counter()
        _advance(tokens, count)
        rates[OURS] = max(rates[OURS], count / (time.perf_counter() - start))
        for name, path in files.items():
            rates[name] = max(rates[name], llama_cpp.decoding_rate(path, len(prompt), count))
    return Result("SmolLM2 decoding", "tokens/s", rates, target=1.0)


def _measure(site: str) -> Iterator[Result]:
    sys.path.insert(0, site)
    llm = importlib.import_module("tilewheel_llm")
    folder = llm.find_model(MODEL)
    prompt, size = llm.Chat(folder).encode(PROMPT), (folder / "model.safetensors").stat().st_size
    models = {OURS: llm.Model(folder)}
    models |= {f"transformers {name}": Peer(folder, getattr(torch, name)) for name in ("float32", "bfloat16")}

    streams = {name: model.generate(prompt, 2000) for name, model in models.items()}
    contestants = {name: functools.partial(_advance, tokens, STEPS) for name, tokens in streams.items()}
    weights = torch.from_numpy(np.ones(size // 4, np.float32))
    matrix, vector = weights[: len(weights) // 4096 * 4096].reshape(-1, 4096).numpy(), np.ones(4096, np.float32)
    reads = {
        "reading (a sum)": lambda: [weights.sum() for _ in range(STEPS)],
        "reading (GEMV)": lambda: [matrix @ vector for _ in range(STEPS)],
    }
    decoding = race("SmolLM2 decoding", STEPS, "tokens/s", {**contestants, **reads}, turns=4)
    yield decoding.against(*list(models)[1:], target=2.0)
    yield decoding.against(*reads, target=0.75)
    yield _beside_llama_cpp(models[OURS], prompt, folder, Path(site))

    long_prompt = (prompt * 512)[:512]
    contestants = {name: functools.partial(_prefill, model, long_prompt) for name, model in models.items()}
    yield race("SmolLM2, a 512-token prefill", 512, "tokens/s", contestants, target=1.1, turns=2)

    command = [sys.executable, "-c", PEAK_MEMORY, PROMPT, "--model", str(folder)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": site}, capture_output=True, text=True, check=True)
    peak = 1024 * int(done.stdout.split()[-1])
    print(f"SmolLM2 peak memory: {peak / 1e6:.0f} MB, {peak / size:.2f} x the weights file (the target is under 2)")


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as site:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", *install, str(PACKAGE)], check=True, capture_output=True)
        yield from _measure(site)


if __name__ == "__main__":
    for found in measure():
        print(found, flush=True)
