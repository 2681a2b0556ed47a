import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder]
    install += ["-C", "tilewheel.targets=cpu:native" + ",cuda" * torch.cuda.is_available()]
    subprocess.run([sys.executable, "-m", "pip", *install, Path(__file__).parents[1]], check=True)
    return folder


@pytest.fixture(scope="session")
def llm(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        import tilewheel_llm

        yield tilewheel_llm


@pytest.fixture(scope="session")
def smol(llm):
    return llm.find_model(MODEL)


def _save_tiny_model(folder, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 301, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 640, "initializer_range": 0.2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings))
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return folder


@pytest.fixture(scope="session")
def save_tiny_model():
    """Saves a random Llama of two layers in a folder."""
    return _save_tiny_model
