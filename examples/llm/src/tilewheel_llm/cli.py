"""The command `tilewheel-llm`."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence

from tilewheel_llm.chat import Chat
from tilewheel_llm.checkpoint import ModelError, find_model, read_config
from tilewheel_llm.devices import DEVICES
from tilewheel_llm.model import DTYPES, Model
from tilewheel_llm.shapes import shapes_table

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilewheel-llm", description="Answers a prompt with a Llama-family model.")
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a name on the hub (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="the longest answer (default: 256)")
    parser.add_argument("--device", default="cpu", type=str.lower, choices=list(DEVICES))
    parser.add_argument("--simulate", action="store_true", help="run on the device's simulator")
    parser.add_argument("--dtype", type=str.lower, choices=list(DTYPES), help="of products (default: the device's)")
    parser.add_argument("--shapes", action="store_true", help="print the model's table of shapes for a build, and stop")
    args = parser.parse_args(argv)
    if args.prompt is None and not args.shapes:
        parser.error("give a prompt")
    if args.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    try:
        folder = find_model(args.model)
        if args.shapes:
            print(shapes_table(read_config(folder)), end="")
        else:
            model = Model(folder, args.device, simulate=args.simulate, dtype=args.dtype)
            _answer(model, Chat(folder), args.prompt, args.max_tokens)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (ModelError, RuntimeError, ValueError, MemoryError) as error:
        print(f"tilewheel-llm: {error}", file=sys.stderr)
        return 1
    return 0


def _answer(model: Model, chat: Chat, text: str, max_tokens: int) -> None:
    prompt = chat.encode(text)
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in model.generate(prompt, max_tokens):
            times.append(time.perf_counter())
            if token in model.config.end_tokens:
                return
            yield token

    for piece in chat.decode(timed()):
        print(piece, end="", flush=True)
    print(flush=True)
    report = f"prompt: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.1f} tokens/s"
    if len(times) > 2:
        report += f"; answer: {len(times) - 1} tokens, {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    print(report, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
