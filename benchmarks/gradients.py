"""Times derived gradients, forward and backward together: `python -m benchmarks.gradients DEVICE [PATTERN]`.

The peers are our own backward kernels written by hand, and PyTorch. On a GPU they are `torch.compile`, cuDNN and
liger-kernel, which must be installed.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewheel as tw
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import gradient_kernels as kernels
from benchmarks.long_loops import seconds
from benchmarks.timing import OURS, Contestants, Result

IN_THE_MEAN = ("rms_norm", "layer_norm", "rope", "swiglu", "cross_entropy")


def example() -> Any:
    """examples/training, from its source."""
    sys.path.append(str(Path(__file__).parents[1] / "examples/training/src"))
    return importlib.import_module("tilewheel_training")


@functools.cache
def compiled(kernel: tw.Kernel, device: str) -> Any:
    return tw.compile(kernel, "cuda:sm_90a" if device == "cuda" else "cpu")


@dataclass(frozen=True)
class Rows:
    """Each gives its contestants, once it has compared their gradients."""

    device: str

    def pick(self, on_cpu: Any, on_gpu: Any) -> Any:
        return on_gpu if self.device == "cuda" else on_cpu

    def random(self, *shapes: Sequence[int], scale: float = 1) -> list[torch.Tensor]:
        dtype = self.pick(torch.float32, torch.bfloat16)
        return [(torch.randn(each, device=self.device).add_(0.1) * scale).to(dtype) for each in shapes]

    def ours(self, name: str) -> Any:
        return compiled(getattr(kernels, name, None) or getattr(example().kernels, name), self.device)

    def peers(self, formula: Callable[..., Any], liger: Callable[..., Any] | None = None) -> dict[str, Any]:
        if self.device == "cpu":
            return {"PyTorch": formula}
        module = importlib.import_module("liger_kernel.transformers.functional")
        found: dict[str, Any] = {"torch.compile": torch.compile(formula, dynamic=False)}
        return found | ({"Liger": functools.partial(liger, module)} if liger else {})

    def both_ways(self, functions: Mapping[str, Callable[..., Any]], given: Sequence[torch.Tensor]) -> Contestants:
        """Each has copies of its own, since some write over their arguments."""
        with torch.no_grad():
            slope = torch.randn_like(functions[OURS](*given))

        def run(function: Callable[..., Any], leaves: list[torch.Tensor], slope: torch.Tensor) -> Any:
            return torch.autograd.grad(function(*leaves), leaves, slope)

        return _compared(
            {
                who: functools.partial(run, each, [x.clone().requires_grad_() for x in given], slope.clone())
                for who, each in functions.items()
            }
        )

    def by_hand(self, name: str, given: Sequence[torch.Tensor], taken: Callable[[Any], Sequence[Any]]) -> Contestants:
        """The backward alone. `taken` gives the hand-written one's arguments, but for the last, from the output."""
        out, pullback = self.ours(name).vjp(*given)
        slope, hand = torch.randn_like(out), self.ours(f"{name}_by_hand")
        return _compared({OURS: lambda: pullback(slope), "by hand": functools.partial(hand, *taken(out), slope)})

    def rows(self, count: int) -> list[torch.Tensor]:
        rows, width = self.pick((2048, 2048), (65536, 4096))
        return self.random((rows, width), *[(width,)] * count)

    def heads(self) -> list[torch.Tensor]:
        return self.random(*[self.pick((1, 8, 1024, 64), (4, 32, 4096, 128))] * 3)

    def rms_norm_by_hand(self) -> Contestants:
        given = self.rows(1)
        return self.by_hand("rms_norm", given, lambda _: given)

    def layer_norm_by_hand(self) -> Contestants:
        given = self.rows(2)
        return self.by_hand("layer_norm", given, lambda _: given[:2])

    def attention_by_hand(self) -> Contestants:
        given = self.heads()
        _, peak, total = compiled(kernels.attention.derived[0], self.device)(*given)
        return self.by_hand("attention", given, lambda out: (*given, out, peak + total.log()))

    def attention(self) -> Contestants:
        def peer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(self.pick(SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)):
                return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        return self.both_ways({OURS: self.ours("attention"), self.pick("PyTorch", "cuDNN"): peer}, self.heads())

    def rms_norm(self) -> Contestants:
        peers = self.peers(
            lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6),
            lambda liger, x, gain: liger.liger_rms_norm(x, gain, 1e-6),
        )
        return self.both_ways({OURS: self.ours("rms_norm"), **peers}, self.rows(1))

    def layer_norm(self) -> Contestants:
        peers = self.peers(
            lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
            lambda liger, *given: liger.liger_layer_norm(*given, 1e-5),
        )
        return self.both_ways({OURS: self.ours("layer_norm"), **peers}, self.rows(2))

    def rope(self) -> Contestants:
        batch, length, heads, half = self.pick((2, 512, 32, 64), (32, 2048, 32, 64))
        x, angles, key = self.random((batch, length, heads, 2 * half), (1, length, half), (batch, length, 1, 2 * half))
        cos, sin, rope = angles.cos(), angles.sin(), self.ours("rope")
        both = [torch.cat((each, each), -1) for each in (cos, sin)]

        def formula(x: torch.Tensor) -> torch.Tensor:
            turned = torch.cat((-x[..., half:], x[..., :half]), -1)
            return x * both[0][:, :, None] + turned * both[1][:, :, None]

        # Liger turns keys too, of which it gets one head.
        peers = self.peers(
            formula, lambda liger, x: liger.liger_rope(x.transpose(1, 2), key.transpose(1, 2), *both)[0].transpose(1, 2)
        )
        return self.both_ways({OURS: lambda x: rope(x, *(t.expand(batch, -1, -1) for t in (cos, sin))), **peers}, [x])

    def swiglu(self) -> Contestants:
        peers = self.peers(
            lambda gate, up: functional.silu(gate) * up, lambda liger, *given: liger.liger_swiglu(*given)
        )
        given = self.random(*[self.pick((1024, 4096), (32768, 8192))] * 2)
        return self.both_ways({OURS: self.ours("swiglu"), **peers}, given)

    def cross_entropy(self) -> Contestants:
        rows, classes = self.pick((256, 49152), (8192, 128256))
        labels, ours = torch.randint(classes, (rows,), device=self.device), self.ours("cross_entropy")
        peers = self.peers(
            lambda x: functional.cross_entropy(x.float(), labels),
            lambda liger, x: liger.liger_cross_entropy(x, labels).float(),
        )
        return self.both_ways({OURS: lambda x: ours(x, labels).mean(), **peers}, self.random((rows, classes)))

    def linear_loss(self, ours: Callable[..., Any]) -> Contestants:
        rows, width, classes = self.pick((512, 576, 49152), (16384, 2048, 128256))
        labels = torch.randint(classes, (rows,), device=self.device)
        peers = self.peers(
            lambda x, weight: functional.cross_entropy((x @ weight.T).float(), labels),
            lambda liger, x, weight: liger.liger_fused_linear_cross_entropy(x, weight, labels).float(),
        )
        given = self.random((rows, width), (classes, width), scale=width**-0.25)
        return self.both_ways({OURS: lambda x, weight: ours(x, weight, labels), **peers}, given)

    def linear_cross_entropy(self) -> Contestants:
        losses, summed = self.ours("linear_cross_entropy"), example().loss.summed
        return self.linear_loss(lambda x, weight, labels: summed(losses, x, weight, labels, 1 / len(x)))

    def streamed_cross_entropy(self) -> Contestants:
        losses = self.ours("streamed_cross_entropy")
        return self.linear_loss(lambda *given: losses(*given).mean())

    def mlp(self) -> Contestants:
        rows, width, depth = self.pick((512, 1536, 576), (16384, 8192, 2048))
        peers = self.peers(lambda x, gate, up, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
        given = self.random((rows, depth), (width, depth), (width, depth), (depth, width), scale=depth**-0.25)
        return self.both_ways({OURS: self.ours("mlp"), **peers}, given)

    def gelu_mlp(self) -> Contestants:
        rows, width, depth = self.pick((512, 1536, 576), (16384, 8192, 2048))
        peers = self.peers(
            lambda x, up, bias, down: functional.gelu(functional.linear(x, up, bias), approximate="tanh") @ down.T
        )
        given = self.random((rows, depth), (width, depth), (width,), (depth, width), scale=depth**-0.25)
        return self.both_ways({OURS: self.ours("gelu_mlp"), **peers}, given)

    def linear_gelu(self) -> Contestants:
        rows, width, depth = self.pick((512, 1536, 576), (16384, 8192, 2048))
        peers = self.peers(lambda *given: functional.gelu(functional.linear(*given), approximate="tanh"))
        given = self.random((rows, depth), (width, depth), (width,), scale=depth**-0.25)
        return self.both_ways({OURS: self.ours("linear_gelu"), **peers}, given)


TARGETS: dict[str, float | None] = {
    **dict.fromkeys(("rms_norm_by_hand", "layer_norm_by_hand", "attention_by_hand", "attention"), 0.9),
    **dict.fromkeys((*IN_THE_MEAN, "linear_cross_entropy", "streamed_cross_entropy", "linear_gelu", "mlp", "gelu_mlp")),
}


def _compared(contestants: Contestants) -> Contestants:
    ours: Any = contestants[OURS]()
    for who, call in contestants.items():
        for found, expected in zip(ours, call(), strict=True):  # type: ignore[call-overload]
            error = ((found - expected).float().norm() / expected.float().norm()).item()
            assert error < (2e-2 if found.dtype == torch.bfloat16 else 1e-4), f"{who} differs by {error:.2g}"
    return contestants


def timed(name: str, device: str, contestants: Contestants) -> Result:
    rates = {who: 1 / each for who, each in seconds(device, contestants).items()}
    return Result(name, "calls/s", rates, TARGETS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("pattern", nargs="?", default="")
    arguments, ratios = parser.parse_args(), []
    for name in (name for name in TARGETS if re.search(arguments.pattern, name)):
        print(result := timed(name, arguments.device, getattr(Rows(arguments.device), name)()), flush=True)
        ratios += [result.ratio] * (name in IN_THE_MEAN)
    if len(ratios) == len(IN_THE_MEAN):
        print(
            f"Geometric mean of {', '.join(IN_THE_MEAN)}: {statistics.geometric_mean(ratios):.2f}, for a target of 1.1"
        )


if __name__ == "__main__":
    main()
