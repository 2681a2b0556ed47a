"""Fine-tunes a Llama on a text file, in one process or under torchrun."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from tqdm import trange  # type: ignore[import-untyped, unused-ignore]

from tilewheel_training import AdamW, patch


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tilewheel-finetune", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="the folder for the model and its losses")
    parser.add_argument("--steps", type=_positive, default=20)
    parser.add_argument("--batch", type=_positive, default=2, help="sequences in a step, over all processes")
    parser.add_argument("--length", type=_positive, default=256, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--plain", action="store_true", help="use PyTorch's own operators and AdamW, to compare")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    try:
        tokenizer, model, tokens = _load(options, ranks)
    except (OSError, TypeError, ValueError) as error:
        print(f"tilewheel-finetune: {error}", file=sys.stderr)
        return 1
    losses = _train(model, tokens, options, rank, ranks)
    if rank == 0:
        model.save_pretrained(options.out)
        tokenizer.save_pretrained(options.out)
        (options.out / "losses.json").write_text(json.dumps(losses))
        _plot(losses, options.out / "loss.png")
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The model and loss.png are in {options.out}")
    return 0


def _load(options: argparse.Namespace, ranks: int) -> tuple[Any, Any, torch.Tensor]:
    if options.batch % ranks:
        raise ValueError(f"--batch {options.batch} does not divide among {ranks} processes")
    if options.length < 2:
        raise ValueError("--length must be at least 2, so that a token has one to predict")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, and PyTorch finds no GPU")
    text = options.text.read_text("utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.length:
        raise ValueError(f"{options.text} has {len(tokens)} tokens, fewer than --length {options.length}")
    options.out.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    return tokenizer, model if options.plain else patch(model), tokens


def _train(model: Any, tokens: torch.Tensor, options: argparse.Namespace, rank: int, ranks: int) -> list[float]:
    """Every process draws the same batches and takes its share, so the losses do not depend on their number."""
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = model.to(options.device).train()
    if ranks > 1:
        torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = (torch.optim.AdamW if options.plain else AdamW)(model.parameters(), lr=options.lr)
    windows, draws, losses = tokens.unfold(0, options.length, 1), torch.Generator().manual_seed(0), []
    for _ in (bar := trange(options.steps, unit="step", disable=rank > 0)):
        starts = torch.randint(len(windows), (options.batch,), generator=draws)
        batch = windows[starts[rank::ranks]].to(options.device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if ranks > 1:
            torch.distributed.all_reduce(loss := loss.detach())
        losses.append(loss.item() / ranks)
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
    if ranks > 1:
        # If the wrapper outlived the group, it would join gloo's threads while holding the GIL, which they may need.
        del model
        torch.distributed.destroy_process_group()
    return losses


def _plot(losses: Sequence[float], path: Path) -> None:
    figure = Figure((5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.locator_params("x", integer=True)
    axes.set(xlabel="step", ylabel="loss")
    figure.savefig(path, dpi=150)
