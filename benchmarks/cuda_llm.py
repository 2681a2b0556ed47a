"""The installed `examples/llm` on a GPU: `python -m benchmarks.cuda_llm`.

It times decoding beside `transformers` on a model of SmolLM2-135M's shape with random bf16 weights, and the first
call of a kernel from the wheel.
"""

import importlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

PACKAGE = Path(__file__).parents[1] / "examples" / "llm"
SHAPE: dict[str, Any] = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
PROMPT, STEPS = list(range(3, 43)), 100


@torch.inference_mode()
def peer_tokens(model: Any) -> Iterator[int]:
    tokens, cache = torch.tensor([PROMPT], device="cuda"), None
    while True:
        output = model(tokens, past_key_values=cache, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.past_key_values
        yield int(tokens)


def rate(tokens: Iterator[int]) -> float:
    list(itertools.islice(tokens, 5))
    start = time.perf_counter()
    list(itertools.islice(tokens, STEPS))
    return STEPS / (time.perf_counter() - start)


def first_call(kernels: Any) -> float:
    x, weight, out = (torch.ones(shape, device="cuda") for shape in ((8, 576), 576, (8, 576)))
    torch.cuda.synchronize()
    start = time.perf_counter()
    kernels.rms_norm(x, weight, out, 1e-5)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
        subprocess.run([sys.executable, "-m", "pip", *install, "-C", "tilewheel.targets=cpu,cuda", PACKAGE], check=True)
        sys.path.insert(0, site)
        llm = importlib.import_module("tilewheel_llm")
        print(
            f"The first call from a wheel: {first_call(importlib.import_module('tilewheel_llm.kernels')) * 1e3:.1f} ms"
        )
        with torch.device("cuda"):
            peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).bfloat16()
        peer.save_pretrained(folder)
        ours, theirs = rate(llm.Model(Path(folder), "cuda").generate(PROMPT, 2 * STEPS)), rate(peer_tokens(peer))
        print(f"Decoding: {ours:.0f} tokens/s, {ours / theirs:.1f} × transformers")


if __name__ == "__main__":
    main()
