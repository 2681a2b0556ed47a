"""The installed package against `transformers`: a tiny random Llama, and the real SmolLM2 for the whole run."""

import copy
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

EXAMPLE = Path(__file__).parents[1]
TEXT = EXAMPLE.parents[1] / "LICENSE"
MODEL = "HuggingFaceTB/SmolLM2-135M"
# One variant of each kernel for one instruction set is a twelfth of the build.
ONLY_F32 = "".join(
    f'variants.{name} = [{{ T = "f32"{", D = 64" * (name in ("rope", "attention"))} }}]\n'
    for name in ("rms_norm", "rope", "swiglu", "mlp", "attention", "linear_cross_entropy", "scaled", "adamw")
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project, folder = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    shutil.copytree(EXAMPLE, project, dirs_exist_ok=True)
    settings = (project / "pyproject.toml").read_text("utf-8")
    (project / "pyproject.toml").write_text(settings.replace('["cpu"]\n', f'["cpu:generic"]\n{ONLY_F32}'), "utf-8")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder, project]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


@pytest.fixture(scope="module")
def training(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield importlib.import_module("tilewheel_training")


def tiny(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 301, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings))


@pytest.mark.parametrize("kind", ["plain", "padded", "checkpointed", "in strips", "frozen", "biased"])
def test_the_loss_and_every_gradient(training, kind, monkeypatch):
    plain, tokens = tiny(mlp_bias=kind == "biased").train(), torch.randint(301, (2, 150))
    batch = {"input_ids": tokens, "labels": tokens.where(tokens > 30, -100), "use_cache": False}
    if kind == "padded":
        batch["attention_mask"] = torch.arange(150) < torch.tensor([[150], [99]])
    if kind == "checkpointed":
        plain.gradient_checkpointing_enable()
    if kind in ("in strips", "frozen"):
        monkeypatch.setattr(training.loss, "STRIP_BYTES", 1)
    for name, weight in plain.named_parameters():
        weight.requires_grad_(kind != "frozen" or "up_proj" in name)
    models = training.patch(copy.deepcopy(plain)), plain
    results = [model(**batch) for model in models]
    assert results[0].logits is None
    torch.testing.assert_close(*(each.loss for each in results))
    weights = ([each for each in model.parameters() if each.requires_grad] for model in models)
    found = (torch.autograd.grad(each.loss / 3, own) for each, own in zip(results, weights, strict=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_patched_model_still_generates(training):
    plain, prompt = tiny().eval(), torch.arange(5, 20)[None]
    answers = (each.generate(prompt, max_new_tokens=5) for each in (training.patch(copy.deepcopy(plain)), plain))
    assert torch.equal(*answers)


def test_adamw_is_pytorchs(training):
    weights = [torch.linspace(-1, 2, 3 * 37).view(3, 37).requires_grad_() for _ in range(2)]
    for weight, kind in zip(weights, (training.AdamW, torch.optim.AdamW), strict=True):
        optimizer = kind([weight], lr=0.1, betas=(0.8, 0.9), weight_decay=0.3)
        for _ in range(5):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*weights)


def test_refusals(training, tmp_path, capsys):
    with pytest.raises(ValueError, match="this model has heads of 80"):
        training.patch(tiny(head_dim=80))
    with pytest.raises(IndexError, match="a label is past the vocabulary"):
        training.patch(tiny())(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 301]]))
    assert importlib.import_module("tilewheel_training.finetune").main([str(tmp_path / "absent.txt")]) == 1
    assert "absent.txt" in capsys.readouterr().err


def losses_of(site, out, *arguments, ranks=1):
    environment = os.environ | {
        "PYTHONPATH": str(site),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher * (ranks > 1), "-m", "tilewheel_training", TEXT, "--out", out, *arguments]
    subprocess.run(command, env=environment, check=True, timeout=1200)
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG") and (out / "model.safetensors").exists()
    return json.loads((out / "losses.json").read_text())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_the_command_follows_the_plain_model(training, site, tmp_path, ranks):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{MODEL}-Instruct")
    for part in (tokenizer, tiny(vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "model")
    arguments = ["--model", str(tmp_path / "model"), "--steps", "4", "--length", "20", "--lr", "0.01"]
    main = importlib.import_module("tilewheel_training.finetune").main
    assert main([str(TEXT), "--out", str(tmp_path / "plain"), "--plain", *arguments]) == 0
    expected = json.loads((tmp_path / "plain/losses.json").read_text())
    assert losses_of(site, tmp_path / "ours", *arguments, ranks=ranks) == pytest.approx(expected, abs=1e-3)


@pytest.mark.full
def test_twenty_steps_of_smollm2(site, tmp_path):
    expected = losses_of(site, tmp_path / "plain", "--length", "32", "--plain")
    assert sum(expected[-5:]) < sum(expected[:5])
    for ranks in (1, 2):
        assert losses_of(site, tmp_path / f"ours{ranks}", "--length", "32", ranks=ranks) == pytest.approx(
            expected, abs=1e-3
        )
