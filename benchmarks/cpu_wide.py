"""Kernels written the obvious way on the CPU, in f32, beside vendor libraries and `torch.compile`.

Run alone as `python -m benchmarks.cpu_wide [WORD...]`, which measures the rows whose names hold a word.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tilewheel as tw
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention as flex

from benchmarks import kernels
from benchmarks.cpu import EXAMPLES, checked, random
from benchmarks.timing import OURS, Result, race

Peers = Mapping[str, Callable[[], Any]]
COPY = "a copy"


@dataclass(frozen=True)
class Work:
    kernel: tw.Kernel
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    peers: Peers
    """The first one gives the right value of the first output."""
    flops: float = 0
    """Without any, its speed is the bytes of its arguments."""
    scalars: Mapping[str, int] = field(default_factory=dict)
    is_memory_bound: bool = False

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))


def eager_and_compiled(function: Callable[..., Any], *inputs: Tensor) -> Peers:
    compiled = torch.compile(function, dynamic=False)
    return {"PyTorch": lambda: function(*inputs), "torch.compile": lambda: compiled(*inputs)}


def streaming(kernel: tw.Kernel, function: Callable[..., Any], inputs: Sequence[Tensor], *outputs: Tensor) -> Work:
    return Work(kernel, inputs, outputs, eager_and_compiled(function, *inputs), is_memory_bound=True)


def layer_norm(m: int, n: int) -> Work:
    def peer(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x + residual, (n,), gain, bias)

    return streaming(kernels.layer_norm, peer, [random(m, n), random(m, n), random(n), random(n)], random(m, n))


def layer_norm_backward(m: int, n: int) -> Work:
    """The peers are given each row's mean and scale, which the kernel works out again."""
    x, gain = random(m, n), random(n)
    _, mean, scale = torch.native_layer_norm(x, (n,), gain, gain, 1e-5)

    def peer(x: Tensor, dy: Tensor, gain: Tensor) -> Any:
        return torch.ops.aten.native_layer_norm_backward(dy, x, (n,), mean, scale, gain, gain, [True] * 3)

    return streaming(kernels.layer_norm_backward, peer, [x, random(m, n), gain], random(m, n), random(n), random(n))


def cross_entropy(m: int, n: int) -> Work:
    def peer(logits: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(logits, label.long(), reduction="none")

    return streaming(kernels.cross_entropy, peer, [random(m, n), torch.randint(n, (m,)).int()], random(m))


def rope(length: int, heads: int) -> Work:
    def peer(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second, cos, sin = x[:, :, 0], x[:, :, 1], cos[:, None], sin[:, None]
        return torch.stack([first * cos - second * sin, second * cos + first * sin], 2)

    x, out = (random(length, heads, 2, 64) for _ in range(2))
    return streaming(kernels.rope, peer, [x, random(length, 64), random(length, 64)], out)


def transpose(m: int, n: int) -> Work:
    return streaming(kernels.transpose, lambda x: x.T.contiguous(), [random(m, n)], random(n, m))


def column_sum(m: int, n: int) -> Work:
    return streaming(kernels.column_sum, lambda x: x.sum(0), [random(m, n)], random(n))


def cumsum(m: int, n: int) -> Work:
    return streaming(kernels.cumsum, lambda x: x.cumsum(1), [random(m, n)], random(m, n))


def histogram(size: int) -> Work:
    """A core adds to one bin a cycle at best, so memory is not its limit."""
    x = torch.randint(256, (size,), dtype=torch.uint8)
    peers: Peers = {"PyTorch": lambda: torch.bincount(x), "NumPy": lambda: np.bincount(x.numpy())}
    return Work(EXAMPLES["histogram"], [x], [torch.zeros(256, dtype=torch.int32)], peers)


def product(kernel: tw.Kernel, a: Tensor, b: Tensor) -> Work:
    out = a @ b
    peers: Peers = {
        "PyTorch": lambda: torch.matmul(a, b, out=out),
        "NumPy": functools.partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()),
    }
    return Work(kernel, [a, b], [out], peers, 2 * out.numel() * a.shape[-1])


def a_transposed(m: int, n: int, k: int) -> Work:
    return product(EXAMPLES["matmul"], random(k, m).T, random(k, n))


def b_transposed(m: int, n: int, k: int) -> Work:
    return product(EXAMPLES["matmul"], random(m, k), random(n, k).T)


def batched_matmul(batch: int, m: int, n: int, k: int) -> Work:
    return product(kernels.batched_matmul, random(batch, m, k), random(batch, k, n))


def matmul_split_k(m: int, n: int, k: int) -> Work:
    return product(EXAMPLES["matmul_split_k"], random(m, k), random(k, n))


def grouped_matmul(experts: int, m: int, n: int, k: int) -> Work:
    offsets = [0, *(m * (e + 1) // experts - 37 * (e % 2 == 0) for e in range(experts))]
    x, weight, out = random(m, k), random(experts, k, n), random(m, n)

    def each_expert(matmul: Callable[..., Any], x: Any, weight: Any, out: Any) -> Any:
        for expert, (start, stop) in enumerate(itertools.pairwise(offsets)):
            matmul(x[start:stop], weight[expert], out=out[start:stop])
        return out

    peers: Peers = {
        "PyTorch": functools.partial(each_expert, torch.matmul, x, weight, out),
        "NumPy": functools.partial(each_expert, np.matmul, x.numpy(), weight.numpy(), out.numpy()),
    }
    return Work(kernels.grouped_matmul, [x, weight, torch.tensor(offsets).int()], [out], peers, 2 * m * n * k)


def gated_mlp(m: int, n: int, k: int) -> Work:
    inputs = random(m, k) / 32, random(n, k), random(n, k)
    peers = eager_and_compiled(lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T), *inputs)
    return Work(kernels.gated_mlp, inputs, [random(m, n)], peers, 4 * m * n * k)


def linear_int8(m: int, n: int, k: int) -> Work:
    x, weight, scale = random(m, k), torch.randint(-128, 128, (n, k), dtype=torch.int8), random(n)
    widened, narrow_x, narrow_scale = weight * scale[:, None], x.bfloat16(), scale.bfloat16()
    peers: Peers = {
        "PyTorch, f32 weights": lambda: x @ widened.T,
        "PyTorch, bf16 rows": lambda: torch._weight_int8pack_mm(narrow_x, weight, narrow_scale),
    }
    flops = 2 * m * n * k * (m > 1)
    return Work(EXAMPLES["linear_int8"], [x, weight, scale], [random(m, n)], peers, flops, is_memory_bound=m == 1)


def changed_attention(kernel: tw.Kernel, heads: int, length: int, size: int, window: int, cap: float) -> Work:
    q, k, v, out = (random(1, heads, length, size) for _ in range(4))

    def is_seen(_batch: Any, _head: Any, m: Tensor, n: Tensor) -> Tensor:
        return (n <= m) & (m - n < window)

    def capped(scores: Tensor, *_: Any) -> Tensor:
        return cap * torch.tanh(scores / cap) if cap else scores

    mask = is_seen(0, 0, torch.arange(length)[:, None], torch.arange(length))
    blocks = flex.create_block_mask(is_seen, None, None, length, length, device="cpu")
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    peers: Peers = {
        "PyTorch": (
            (lambda: capped(q @ k.mT * size**-0.5).masked_fill_(~mask, -torch.inf).softmax(-1) @ v)
            if cap
            else (lambda: functional.scaled_dot_product_attention(q, k, v, mask))
        ),
        "torch.compile": lambda: compiled(q, k, v, lambda s, b, h, m, n: capped(s), blocks),
    }
    return Work(kernel, [q, k, v], [out], peers, 4 * heads * size * int(mask.sum()), {} if cap else {"window": window})


def window_attention(heads: int, length: int, size: int, window: int) -> Work:
    return changed_attention(kernels.window_attention, heads, length, size, window, 0)


def capped_attention(heads: int, length: int, size: int) -> Work:
    return changed_attention(kernels.capped_attention, heads, length, size, length, 50)


def conv2d(side: int, channels: int, filters: int, window: int, stride: int, batch: int = 8) -> Work:
    x, w = random(batch, side, side, channels), random(window, window, channels, filters)
    out, pad = random(batch, side // stride, side // stride, filters), window // 2
    image, weight = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    peers: Peers = {"oneDNN": lambda: functional.conv2d(image, weight, stride=stride, padding=pad).permute(0, 2, 3, 1)}
    flops = 2 * out.numel() * w.numel() // filters
    return Work(EXAMPLES["conv2d"], [x, w], [out], peers, flops, {"stride": stride, "pad": pad})


def matmul_int8(m: int, n: int, k: int) -> Work:
    """PyTorch's integer product is slow on some processors, so the same product in f32 competes too."""
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    out = torch.empty(m, n, dtype=torch.int32)
    peers: Peers = {
        "PyTorch": lambda: torch._int_mm(a, b.T, out=out),
        "PyTorch in f32": functools.partial(torch.matmul, a.float(), b.float().T, out=out.float()),
    }
    return Work(kernels.matmul_int8, [a, b], [out], peers, 2 * m * n * k)


def mapped(kernel: tw.Kernel, function: Callable[..., Tensor], *inputs: Tensor, flops: float = 0) -> Work:
    return Work(kernel, inputs, [torch.empty(inputs[0].shape)], eager_and_compiled(function, *inputs), flops)


def column_major_softmax(m: int, n: int) -> Work:
    return mapped(EXAMPLES["softmax"], lambda x: x.softmax(1), random(n, m).T)


def advance(m: int, n: int) -> Work:
    return mapped(kernels.advance, lambda place, speed: place.add(speed, alpha=0.1), random(m, n), random(m, n))


def gravity(m: int, n: int) -> Work:
    def peer(bodies: Tensor, others: Tensor) -> Tensor:
        gap = others - bodies[:, None]
        return (gap * ((gap * gap).sum(2, keepdim=True) + 0.01).rsqrt() ** 3).sum(1)

    return mapped(kernels.gravity, peer, random(m, 3), random(n, 3), flops=18 * m * n)


def running_sum(m: int, n: int) -> Work:
    return mapped(kernels.running_sum, lambda x: x.cumsum(1), random(m, n))


def complex_product(n: int) -> Work:
    x, y = random(n, 2), random(n, 2)
    peers: Peers = {"PyTorch": lambda: torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y))}
    return Work(kernels.complex_product, [x, y], [random(n, 2)], peers)


def row(make: Callable[..., Work], *sizes: int, label: str = "") -> tuple[str, Callable[[], Work]]:
    name = label.format(*sizes) or f"{make.__name__} {'×'.join(map(str, sizes))}"
    return name, functools.partial(make, *sizes)


RESNET_50 = [(224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1)]
RESNET_50 += [(14, 1024, 256, 1, 1), (14, 512, 512, 3, 2), (7, 512, 512, 3, 1)]
ROWS = {
    "fused kernels": [
        row(layer_norm, 8192, 4096),
        row(layer_norm_backward, 8192, 4096),
        row(cross_entropy, 512, 128256),
        row(rope, 8192, 32),
        row(gated_mlp, 512, 3072, 1024),
        row(linear_int8, 1, 14336, 4096),
        row(linear_int8, 16, 14336, 4096),
        row(window_attention, 8, 4096, 64, 512, label="window_attention {}×{}×{}, window {}"),
        row(capped_attention, 8, 2048, 64),
    ],
    "the rest": [
        row(a_transposed, 1024, 1024, 1024, label="matmul {}×{}×{}, a transposed"),
        row(b_transposed, 1024, 1024, 1024, label="matmul {}×{}×{}, b transposed"),
        row(batched_matmul, 64, 256, 256, 256),
        row(grouped_matmul, 8, 2048, 1024, 1024),
        row(matmul_split_k, 64, 64, 65536),
        row(matmul_split_k, 256, 256, 16384),
        *(row(conv2d, *sizes, label="conv2d {0}² {1}→{2}, {3}×{3}, stride {4}") for sizes in RESNET_50),
        row(transpose, 8192, 4096),
        row(column_sum, 8192, 4096),
        row(cumsum, 8192, 4096),
        row(histogram, 2**26),
    ],
    "awkward shapes and dtypes": [
        row(matmul_int8, 2048, 2048, 2048),
        row(column_major_softmax, 4096, 4096),
        row(advance, 2**20, 3),
        row(gravity, 2048, 2048),
        row(running_sum, 2048, 2048),
        row(complex_product, 2**20),
    ],
}


def keep_freed_memory() -> None:
    """Peers that allocate their results would otherwise spend most of their time in page faults."""
    trim_threshold, mmap_max = -1, -4
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def run(name: str, work: Work) -> Result:
    compiled = tw.compile(work.kernel, "cpu")
    expected = first(next(iter(work.peers.values()))()).clone()
    work.outputs[0].zero_()
    contestants = {OURS: checked(lambda: first(compiled(*work.inputs, *work.outputs, **work.scalars)), expected)}
    contestants |= work.peers
    if work.is_memory_bound:
        source, copy = torch.ones(2, work.bytes // 8)
        contestants[COPY] = lambda: copy.copy_(source)
    amount, unit = (work.flops, "GFLOP/s") if work.flops else (work.bytes, "GB/s")
    return race(name, amount / 1e9, unit, contestants, turns=4)


def measure(*words: str) -> Iterator[Result]:
    keep_freed_memory()
    for (kind, rows), target in zip(ROWS.items(), (1.15, 1.0, None), strict=True):
        ratios = []
        for name, make in rows:
            if not words or any(word in name for word in words):
                with torch.no_grad():
                    result = run(name, work := make())
                yield (beside_peers := result.against(*work.peers, target=0.7))
                ratios.append(beside_peers.ratio)
                if work.is_memory_bound:
                    yield result.against(COPY, target=0.85)
        if target and not words:
            rates = {OURS: statistics.geometric_mean(ratios), "the fastest peer": 1.0}
            yield Result(f"{kind}, geometric mean", "ratio", rates, target)


if __name__ == "__main__":
    for found in measure(*sys.argv[1:]):
        print(found, flush=True)
