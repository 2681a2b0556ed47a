"""The rows of benchmarks.cuda_speed: each kernel's arguments, in bf16, and its peers."""

import functools
import importlib
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewheel as tw
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks import cuda_triton, kernels

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples/kernels/src/tilewheel_examples/kernels.py"))
FUSED = ("linear_gelu", "linear_int8", "gated_mlp", "attention", "decode", "softmax", "norm", "cross_entropy", "rope")
"""Parts of the names of the kernels that stand for several of a library's operations."""
F32, I32 = torch.float32, torch.int32

Peers = Mapping[str, Callable[[], Any]]


@dataclass(frozen=True)
class Work:
    arguments: tuple[Any, ...]
    """With the outputs."""
    expected: Callable[[], Tensor]
    """The first output."""
    peers: Peers
    flops: float = 0
    bytes: int = 0
    """For work that memory bounds, which is also timed beside a copy of as many."""


@dataclass(frozen=True)
class Row:
    name: str
    kernel: tw.Kernel
    make: Callable[[], Work]

    @property
    def is_fused(self) -> bool:
        return any(part in self.kernel.__name__ for part in FUSED)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype) * scale


def compiled(function: Callable[..., Any], *inputs: Any, **options: Any) -> Peers:
    return {"torch.compile": functools.partial(_compile(function, **options), *inputs)}


@functools.cache
def _compile(function: Callable[..., Any], **options: Any) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def streaming(function: Callable[..., Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor], **more: Any) -> Work:
    """Work that memory bounds, beside `function` as it is and compiled."""
    peers = {"PyTorch": lambda: function(*inputs), **compiled(function, *inputs), **more}
    return Work((*inputs, *outputs), peers["PyTorch"], peers, bytes=sum(each.nbytes for each in (*inputs, *outputs)))


def matmul(m: int, n: int, k: int, turned: str = "", dtype: torch.dtype = torch.bfloat16) -> Work:
    a = random(k, m, dtype=dtype).T if "a" in turned else random(m, k, dtype=dtype)
    b = random(n, k, dtype=dtype).T if "b" in turned else random(k, n, dtype=dtype)
    out = random(m, n, dtype=dtype)
    peers = {"cuBLAS": lambda: torch.mm(a, b, out=out)}
    if dtype is not F32 and "a" not in turned:
        peers["Triton"] = cuda_triton.matmul(a, b, out)
    return Work((a, b, out), lambda: a @ b, peers, **({"bytes": b.nbytes} if m <= 16 else {"flops": 2 * m * n * k}))


def batched_matmul(batch: int, size: int) -> Work:
    a, b, out = random(3, batch, size, size)
    return Work((a, b, out), lambda: a @ b, {"cuBLAS": lambda: torch.bmm(a, b, out=out)}, 2 * batch * size**3)


def matmul_split_k(m: int, n: int, k: int) -> Work:
    a, b = random(m, k), random(k, n)
    return Work((a, b, random(m, n, dtype=F32)), lambda: a @ b, {"cuBLAS": lambda: torch.mm(a, b, F32)}, 2 * m * n * k)


def matmul_int8(size: int) -> Work:
    a, b = torch.randint(-128, 128, (2, size, size), device="cuda", dtype=torch.int8)
    peers = {"cuBLASLt": lambda: torch._int_mm(a, b.T), "Triton": cuda_triton.matmul(a, b.T, out := a.int())}
    return Work((a, b, out), peers["cuBLASLt"], peers, 2 * size**3)


def grouped_matmul(experts: int, m: int, n: int, k: int) -> Work:
    ends = [m * (e + 1) // experts - 37 * (e % 2 == 0) for e in range(experts)]
    x, weight, offsets = random(m, k), random(experts, k, n), torch.tensor([0, *ends], device="cuda", dtype=I32)

    def each_alone() -> Tensor:
        for e, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            torch.mm(x[start:stop], weight[e], out=out[start:stop])
        return out

    out = random(m, n)
    peers = {"torch._grouped_mm": lambda: torch._grouped_mm(x, weight, offsets[1:]), "cuBLAS in a loop": each_alone}
    return Work((x, weight, offsets, out), peers["torch._grouped_mm"], peers, 2 * m * n * k)


def _linear_gelu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(a @ b + bias, approximate="tanh")


def linear_gelu(m: int, n: int, k: int) -> Work:
    inputs = a, b, bias = random(m, k), random(k, n, scale=k**-0.5), random(n)
    peers = {"cuBLASLt": lambda: torch._addmm_activation(bias, a, b, use_gelu=True), **compiled(_linear_gelu, *inputs)}
    return Work((*inputs, random(m, n)), peers["cuBLASLt"], peers, 2 * m * n * k)


def _gated_mlp(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(x @ gate.T) * (x @ up.T)


def gated_mlp(m: int, n: int, k: int) -> Work:
    inputs = random(m, k), random(n, k), random(n, k)
    peers = {"cuBLAS": lambda: _gated_mlp(*inputs), **compiled(_gated_mlp, *inputs)}
    return Work((*inputs, random(m, n)), peers["cuBLAS"], peers, 4 * m * n * k)


def _linear_int8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (x @ weight.bfloat16().T * scale).bfloat16()


def linear_int8(m: int, n: int, k: int) -> Work:
    weight = torch.randint(-128, 128, (n, k), device="cuda", dtype=torch.int8)
    inputs, out = (random(m, k), weight, random(n, dtype=F32)), random(m, n)
    # That option is what makes it fuse the conversion into a product of one row.
    peers = {**compiled(_linear_int8, *inputs, coordinate_descent_tuning=m == 1)}
    peers["Triton"] = cuda_triton.linear_int8(*inputs, out)
    amount = {"bytes": weight.nbytes} if m <= 16 else {"flops": 2 * m * n * k}
    return Work((*inputs, out), lambda: _linear_int8(*inputs), peers, **amount)


def conv2d(size: int, channels: int, filters: int, window: int, stride: int) -> Work:
    torch.backends.cudnn.benchmark = True
    x, w, side = random(64, size, size, channels), random(window, window, channels, filters), size // stride
    image = x.permute(0, 3, 1, 2)
    weight = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    peers = {"cuDNN": lambda: functional.conv2d(image, weight, stride=stride, padding=window // 2).permute(0, 2, 3, 1)}
    arguments = x, w, random(64, side, side, filters), stride, window // 2
    return Work(arguments, peers["cuDNN"], peers, 128 * side**2 * w.numel())


def attention(*shape: int, is_causal: bool = True) -> Work:
    q, k, v, out = (random(*shape, 128) for _ in range(4))

    def through(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    peers = {
        "cuDNN": lambda: through(SDPBackend.CUDNN_ATTENTION),
        "FlashAttention-2": lambda: through(SDPBackend.FLASH_ATTENTION),
    }
    peers |= {"Triton": cuda_triton.causal_attention(q, k, v, out)} if is_causal else {}
    return Work((q, k, v, out), peers["cuDNN"], peers, (2 if is_causal else 4) * q.numel() * shape[-1])


def changed_attention(length: int, window: int, cap: float) -> Work:
    q, k, v, out = (random(1, 32, length, 128) for _ in range(4))

    def is_visible(batch: Any, head: Any, m: Tensor, n: Tensor) -> Tensor:
        return (n <= m) & (m - n < window) if window < length else n <= m

    def capped(scores: Tensor, *place: Any) -> Tensor:
        return cap * torch.tanh(scores / cap) if cap else scores

    def head(h: int) -> Tensor:
        scores = capped(q[0, h].float() @ k[0, h].float().T / 128**0.5)
        return scores.masked_fill(~mask, -torch.inf).softmax(1) @ v[0, h].float()

    mask = is_visible(0, 0, *torch.meshgrid(*[torch.arange(length, device="cuda")] * 2, indexing="ij"))
    blocks = flex_attention.create_block_mask(is_visible, None, None, length, length, "cuda")
    change = (lambda score, b, h, m, n: capped(score)) if cap else None
    peers = {"flex_attention": lambda: _compile(flex_attention.flex_attention)(q, k, v, change, blocks)}
    return Work(
        (q, k, v, out), lambda: torch.stack([*map(head, range(32))])[None], peers, 4 * 32 * 128 * int(mask.sum())
    )


def paged_decode(sequences: int, length: int) -> Work:
    pages = sequences * length // 16
    q, pools = random(sequences, 8, 4, 128), [random(pages, 16, 8, 128) for _ in range(2)]
    table = torch.randperm(pages, device="cuda", dtype=I32).view(sequences, -1)
    arguments = q, *pools, table, torch.full((sequences,), length, device="cuda", dtype=I32), torch.empty_like(q)

    def expected() -> Any:
        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in pools)
        return (q @ k.mT / 128**0.5).float().softmax(-1).bfloat16() @ v

    return Work(arguments, expected, {"Triton": cuda_triton.paged_decode(*arguments)}, bytes=2 * pools[0].nbytes)


def add(m: int, n: int) -> Work:
    a, b, out = random(3, m * n)
    return streaming(torch.add, (a, b), [out], Triton=cuda_triton.add(a, b, out))


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def softmax(m: int, n: int) -> Work:
    x, out = random(m, n), random(m, n)
    return streaming(_softmax, [x], [out], **({"Triton": cuda_triton.softmax(x, out)} if n <= 32768 else {}))


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm(m: int, n: int) -> Work:
    x, weight, out = random(m, n), random(n), random(m, n)
    return streaming(_rms_norm, (x, weight), [out], Triton=cuda_triton.rms_norm(x, weight, out))


def _layer_norm(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x + residual, gain.shape, gain, bias)


def layer_norm(m: int, n: int) -> Work:
    return streaming(_layer_norm, (random(m, n), random(m, n), random(n), random(n)), [random(m, n)])


def layer_norm_backward(m: int, n: int) -> Work:
    """The peers are given the forward pass's statistics, which the kernel works out again."""
    inputs = x, dy, gain = random(m, n), random(m, n), random(n)
    _, mean, scale = torch.native_layer_norm(x, (n,), gain, gain, 1e-5)
    given = dy, x, (n,), mean, scale, gain, gain, [True] * 3
    peers = {"PyTorch": lambda: _layer_norm_backward(*given), **compiled(_layer_norm_backward, *given)}
    outputs = random(m, n), random(n, dtype=F32), random(n, dtype=F32)
    return Work((*inputs, *outputs), lambda: _layer_norm_backward(*given)[0], peers, bytes=3 * x.nbytes)


def _layer_norm_backward(*arguments: Any) -> Any:
    return torch.ops.aten.native_layer_norm_backward(*arguments)


def _cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(logits, label.long(), reduction="none")


def cross_entropy(m: int, n: int) -> Work:
    label = torch.randint(n, (m,), device="cuda", dtype=I32)
    return streaming(_cross_entropy, (random(m, n), label), [random(m, dtype=F32)])


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, cos, sin = x[:, :, 0], x[:, :, 1], cos[:, None], sin[:, None]
    return torch.stack([(first * cos - second * sin).bfloat16(), (second * cos + first * sin).bfloat16()], 2)


def rope(length: int) -> Work:
    return streaming(_rope, (random(length, 32, 2, 64), *random(2, length, 64, dtype=F32)), [random(length, 32, 2, 64)])


def _transpose(x: Tensor) -> Tensor:
    return x.T.contiguous()


def transpose(m: int, n: int) -> Work:
    return streaming(_transpose, [random(m, n)], [random(n, m)])


def _column_sum(x: Tensor) -> Tensor:
    return x.sum(0, dtype=F32)


def column_sum(m: int, n: int) -> Work:
    return streaming(_column_sum, [random(m, n)], [random(n, dtype=F32)])


def _cumsum(x: Tensor) -> Tensor:
    return x.cumsum(1)


def cumsum(m: int, n: int) -> Work:
    return streaming(_cumsum, [random(m, n, dtype=F32)], [random(m, n, dtype=F32)])


def matrix_vector(n: int, k: int) -> Work:
    return streaming(torch.mv, (random(n, k), random(k)), [random(n)])


def histogram(size: int) -> Work:
    x = torch.randint(256, (size,), device="cuda", dtype=torch.uint8)
    peers = {"PyTorch": lambda: torch.bincount(x), "CUB": _cub_histogram(x)}
    return Work((x, torch.zeros(256, device="cuda", dtype=I32)), peers["PyTorch"], peers, bytes=size)


def _cub_histogram(x: Tensor) -> Callable[[], Tensor]:
    cupy, cub = map(importlib.import_module, ("cupy", "cupy.cuda.cub"))
    values, counts = cupy.from_dlpack(x), torch.zeros(256, device="cuda", dtype=torch.int64)
    bins = cupy.from_dlpack(counts)
    return lambda: (cub.cub_histogram(values, bins, 257), counts)[1]


def row(kernel: str, make: Callable[..., Work], *sizes: int, label: str = "{}", **keywords: Any) -> Row:
    name = f"{kernel} {label.format('×'.join(map(str, sizes)), *sizes)}"
    return Row(name, EXAMPLES.get(kernel) or getattr(kernels, kernel), functools.partial(make, *sizes, **keywords))


def rows(make: Callable[..., Work], *shapes: tuple[int, ...], label: str = "{}") -> list[Row]:
    """For the kernel that has the name of `make`."""
    return [row(make.__name__, make, *shape, label=label) for shape in shapes]


CUBE = (4096, 4096, 4096)
CONVOLUTIONS = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (14, 512, 512, 3, 2)]
CONVOLUTIONS += [(56, 64, 256, 1, 1)]
"""ResNet-50's at a batch of 64: the image's side, channels, filters, the window's side and the stride."""
HEADLINE = [
    *rows(matmul, CUBE, (8192,) * 3, (4096, 14336, 4096), (1024,) * 3, (128, 14336, 4096), (4000, 4104, 4200)),
    *rows(linear_gelu, CUBE),
    *(row("causal_attention", attention, *shape) for shape in [(4, 32, 4096), (1, 32, 16384)]),
    *rows(add, (32768, 4096)),
    *rows(softmax, (32768, 4096)),
    *rows(rms_norm, (32768, 4096)),
    *rows(paged_decode, (64, 4096)),
]
WIDE = [
    *(row("matmul", matmul, *CUBE, label=f"4096³, {side} transposed", turned=side) for side in "ab"),
    *(row("matmul", matmul, m, 4096, 4096, label="{}, b transposed", turned="b") for m in (1, 16)),
    *rows(matmul, (1, 4096, 4096)),
    *rows(batched_matmul, (32, 1024), label="{}³"),
    row("matmul", matmul, *CUBE, label="4096³, f32", dtype=F32),
    *rows(matmul_int8, (4096,), label="{}³"),
    *rows(grouped_matmul, (8, 8192, 4096, 4096)),
    *rows(matmul_split_k, (256, 256, 65536)),
    *rows(gated_mlp, (4096, 14336, 4096)),
    *rows(linear_int8, *((m, 14336, 4096) for m in (1, 16, 4096))),
    *rows(matrix_vector, (14336, 4096)),
    row("full_attention", attention, 4, 32, 4096, is_causal=False),
    row("window_attention", changed_attention, 8192, 1024, 0, label="1×32×{1}, window {2}"),
    row("capped_attention", changed_attention, 8192, 8192, 50, label="1×32×{1}"),
    *rows(conv2d, *CONVOLUTIONS, label="{1}² {2}→{3}, {4}×{4}, stride {5}"),
    *rows(softmax, (262144, 512), (131072, 1001), (16384, 5120), (4096, 32000), (2048, 50257)),
    *rows(layer_norm, (32768, 4096)),
    *rows(layer_norm_backward, (32768, 4096)),
    *rows(cross_entropy, (4096, 128256)),
    *rows(rope, (32768,)),
    *rows(transpose, (8192, 8192)),
    *rows(column_sum, (32768, 4096)),
    *rows(cumsum, (16384, 4096)),
    *rows(histogram, (2**28,)),
]
