"""The installed package against `transformers`: the real SmolLM2, and tiny random models for other settings."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Raconte une histoire très longue sur un café à Zürich ☕.",
]
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
WITHOUT_THE_BUILD_TOOLS = """
import sys
sys.modules.update(torch=None, transformers=None, tilewheel=None)
from tilewheel_llm.cli import main
sys.exit(main())
"""


def run_command(site, *arguments):
    command = [sys.executable, "-c", WITHOUT_THE_BUILD_TOOLS, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True)


def likeliest_next(folder, sequences):
    """For each sequence, the token that `transformers` picks in f32 after each of its prefixes."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return [reference(torch.tensor([tokens])).logits[0].argmax(-1).tolist() for tokens in sequences]


def assert_greedy(llm, folder, prompts, count, device="cpu"):
    """Each token is the reference's pick after all before it, so the reference would generate the same."""
    model = llm.Model(folder, device)
    answers = [list(model.generate(prompt, count)) for prompt in prompts]
    picks = likeliest_next(folder, [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)])
    assert answers == [tokens[-count:] for tokens in picks]


def test_smollm2_gives_the_tokens_of_transformers(llm, smol):
    prompts = list(map(llm.Chat(smol).encode, PROMPTS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    assert prompts == [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    assert_greedy(llm, smol, prompts, 64)


def test_the_command_streams_an_answer_without_pytorch(llm, site, smol):
    chat = llm.Chat(smol)
    expected = "".join(chat.decode(llm.Model(smol).generate(chat.encode(PROMPTS[0]), 12)))
    done = run_command(site, PROMPTS[0], "--max-tokens", 12)
    assert (done.returncode, done.stdout) == (0, expected + "\n")
    assert re.search(r"answer: 12 tokens, [\d.]+ tokens/s", done.stderr)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.float16, "num_key_value_heads": 1, "head_dim": 128, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"dtype": torch.bfloat16, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ],
    ids=["f16-tied-grouped", "f32-llama3", "bf16-linear"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_other_llamas_in_several_files(llm, save_tiny_model, tmp_path, settings, device):
    past_one_chunk = list(itertools.islice(itertools.cycle(range(3, 300, 7)), 530))
    assert_greedy(llm, save_tiny_model(tmp_path, **settings), [[5], past_one_chunk], 9, device)


def test_the_context_limits_the_answer_and_the_prompt(llm, save_tiny_model, tmp_path):
    model = llm.Model(save_tiny_model(tmp_path))
    assert len(list(model.generate([1] * 637, 10**9))) == 3
    with pytest.raises(llm.ModelError, match="the prompt has 640 tokens"):
        next(model.generate([1] * 640, 1))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), "utf-8-sig")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="gpt2"), "model_type = 'gpt2'"),
        (lambda folder: edit_config(folder, head_dim=80), "heads of 80"),
        (lambda folder: edit_config(folder, intermediate_size=7), "gate_proj.weight is F32 (100, 72)"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "holds model.layers.2"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"cut"), "cannot read the weights"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: None, "tokenizer.json"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_model_is_one_line_that_names_the_cause(site, save_tiny_model, tmp_path, damage, cause):
    damage(folder := save_tiny_model(tmp_path / "model"))
    done = run_command(site, "Hello", "--model", folder)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_the_readme_swaps_a_kernel_into_transformers(llm, save_tiny_model, tmp_path, monkeypatch):
    folder, prompts = save_tiny_model(tmp_path), [list(range(40))]
    before = likeliest_next(folder, prompts)
    monkeypatch.delattr(transformers.models.llama.modeling_llama.LlamaRMSNorm, "forward")
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1], {})
    assert likeliest_next(folder, prompts) == before
