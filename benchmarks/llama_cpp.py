"""llama.cpp from conda-forge as a peer: writes a checkpoint as GGUF, and runs `llama-bench` on it."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from tilewheel.vendor import conda

PREFIX = Path(__file__).parents[1] / ".llama-cpp"
FORMATS = {
    "f16": (torch.float16, gguf.GGMLQuantizationType.F16),
    "bf16": (torch.bfloat16, gguf.GGMLQuantizationType.BF16),
}


def find_llama_bench() -> str:
    program = shutil.which("llama-bench") or str(PREFIX / "bin" / "llama-bench")
    if not Path(program).exists():
        conda(PREFIX, "llama.cpp=*=cpu*")
    return program


def write_gguf(folder: Path, path: Path, dtype_name: str) -> None:
    """With no vocabulary, which `llama-bench` does not use."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    dtype, stored_as = FORMATS[dtype_name]
    for name, weight in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where the checkpoint pairs the two halves of a head.
            weight = torch.unflatten(weight, 0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        assert gguf_name is not None, name
        if weight.ndim == 1:
            writer.add_tensor(gguf_name, weight.float().numpy())
        else:
            writer.add_tensor(gguf_name, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoding_rate(path: Path, context: int, tokens: int) -> float:
    """Tokens a second after `context` tokens, with the better of its two kinds of attention."""
    options = {"-m": path, "-p": 0, "-d": context, "-n": tokens, "-t": torch.get_num_threads(), "-r": 1, "-fa": "0,1"}
    command = [find_llama_bench(), "-o", "json", *(str(word) for option in options.items() for word in option)]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return max(float(run["avg_ts"]) for run in runs)
