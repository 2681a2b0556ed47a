"""Times dropout, sorts and general scans beside PyTorch or a copy: `python -m benchmarks.values DEVICE`."""

from __future__ import annotations

import argparse
import functools
import re
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import tilewheel as tw
import torch

from benchmarks import value_kernels as kernels
from benchmarks.long_loops import seconds
from benchmarks.timing import OURS

Call = Callable[[], object]

SCANS = (
    (kernels.row_recurrence, (4096, 4096)),
    (kernels.row_recurrence, (4, 1 << 22)),
    (kernels.discounted, (4096, 4096)),
    (kernels.drawdown, (65536, 250)),
    (kernels.last_state, (512, 32768)),
    (kernels.channel_recurrence, (8, 2048, 1024)),
    (kernels.whole_channels, (16, 1000, 1024)),
)


def rows(device: str) -> Iterator[tuple[str, float, Call, str, Call]]:
    """Each has a name, a target, our call, and a peer's name and call."""
    compiled = functools.partial(tw.compile, target="cuda:sm_90a" if device == "cuda" else "cpu")
    x, logits = torch.rand(4096, 1024, device=device), torch.randn(8, 128_256, device=device)
    bind = functools.partial
    yield "dropout 4096×1024", 1.2, bind(compiled(kernels.dropout), x), "PyTorch", bind(torch.dropout, x, 0.1, True)
    yield "top 50 of 8×128256", 1.0, bind(compiled(kernels.largest), logits, K=50), "PyTorch", bind(logits.topk, 50)
    yield "sort 4096×1024", 1.0, bind(compiled(kernels.ordered), x), "PyTorch", x.sort
    for shape, count in (((1024, 32_000), 50), ((4096, 1000), 5)):
        x = torch.randn(shape, device=device)
        yield (
            f"top {count} of {_text(shape)}",
            1.0,
            bind(compiled(kernels.largest), x, K=count),
            "PyTorch",
            bind(x.topk, count),
        )
    x = torch.randn(16384, 256, device=device, dtype=torch.bfloat16)
    yield "routing 16384×256", 1.0, bind(compiled(kernels.routed), x), "PyTorch's topk", bind(x.topk, 8)
    for shape in ((32768, 100), (512, 3000), (8, 128_256)):
        x = torch.randn(shape, device=device, dtype=torch.bfloat16)
        peer = bind(x.argsort, descending=True, stable=True)
        yield f"ranking {_text(shape)}", 1.0, bind(compiled(kernels.ranking), x), "PyTorch", peer
    for kernel, extents in SCANS:
        a, terms = torch.rand(2, *extents, device=device)
        out = compiled(kernel)(a, terms)
        source, copy = torch.rand(2, a.numel() + out.numel() // 2, device=device)
        yield (
            f"{kernel.__name__} {_text(extents)}",
            0.7,
            bind(compiled(kernel), a, terms, out),
            "a copy",
            bind(copy.copy_, source),
        )


def _text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("pattern", nargs="?", default="")
    arguments = parser.parse_args()
    for name, target, ours, peer, theirs in rows(arguments.device):
        if re.search(arguments.pattern, name):
            times = seconds(arguments.device, {OURS: ours, peer: theirs})
            print(f"| {name} | {times[OURS] * 1e6:,.0f} µs | {times[peer] / times[OURS]:.2f} × {peer} | {target} |")
    x, out, bias = *np.ones((2, 2, 2, 2), "f"), np.ones(2, "f")
    biased = tw.compile(kernels.biased, "cpu")
    each = min(timeit.repeat(lambda: biased(x, out, bias, negated=True), number=1000, repeat=50)) * 1e3
    print(f"A call with a Batch, a flag and an optional operand takes {each:.2f} µs")


if __name__ == "__main__":
    main()
