"""The rows of `python -m benchmarks.cuda_speed --products`. Peers get weights in the layout that they like best."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import product_kernels as kernels
from benchmarks.cuda_work import F32, I32, Peers, Row, Work, compiled, random
from benchmarks.product_kernels import CHUNK, GROUP, LATENT, ROTARY

BF16, F64, FP8 = torch.bfloat16, torch.float64, torch.float8_e4m3fn


def attention_backward(batch: int, heads: int, length: int, size: int, is_causal: bool) -> Work:
    q, k, v, do = random(4, batch, heads, length, size)
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = functional.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], is_causal=is_causal)
    lse = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal)[1].contiguous()
    cudnn = functools.partial(torch.autograd.grad, out, leaves, do, retain_graph=True)
    flops = 10 * batch * heads * length**2 * size / (1 + is_causal)
    return Work((q, k, v, do, lse, (out.detach().float() * do).sum(-1)), lambda: cudnn()[0], {"cuDNN": cudnn}, flops)


def _latent_attention(q: Tensor, q_rope: Tensor, cache: Tensor, k_rope: Tensor, length: Tensor) -> Tensor:
    scores = ((q @ cache.mT).float() + q_rope @ k_rope.mT) * 192**-0.5
    unused = torch.arange(cache.shape[1], device=q.device) >= length[:, None, None]
    return torch.softmax(scores.masked_fill(unused, -torch.inf), -1).to(q.dtype) @ cache


def mla_decode(batch: int, heads: int, longest: int) -> Work:
    length = torch.randint(longest * 3 // 4, longest + 1, (batch,), device="cuda", dtype=I32)
    given = *(random(batch, rows, width, scale=0.5) for rows in (heads, longest) for width in (LATENT, ROTARY)), length
    flops = 2 * heads * int(length.sum()) * (2 * LATENT + ROTARY)
    return Work(given, lambda: _latent_attention(*given), compiled(_latent_attention, *given), flops)


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    state, results = torch.zeros(*q.shape[:2], q.shape[3], v.shape[3], device=q.device), []
    for query, key, value, decay in zip(
        *(torch.split(each.float(), CHUNK, 2) for each in (q, k, v, gate)), strict=True
    ):
        query, key = query * decay.cumsum(2).exp() * q.shape[3] ** -0.5, key / decay.cumsum(2).exp()
        results.append(query @ state + (query @ key.mT).tril() @ value)
        state = (state + key.mT @ value) * decay.sum(2).exp()[..., None]
    return torch.cat(results, 2)


def gated_linear_attention(batch: int, heads: int, length: int) -> Work:
    q, k, v, gate = random(4, batch, heads, length, 128, scale=0.5)
    given = q, k, v, functional.logsigmoid(gate.float()) / 16
    turned = [each.transpose(1, 2).contiguous() for each in given]
    chunked = importlib.import_module("fla.ops.gla").chunk_gla
    peers = {"fla-core": lambda: chunked(*turned)[0].transpose(1, 2)}
    return Work(given, lambda: _in_chunks(*given), peers, bytes=sum(each.nbytes for each in (*given, v)))


def with_cublas(formula: Callable[..., Tensor], *given: Tensor, flops: int, compiles: bool = False) -> Work:
    plain = functools.partial(formula, *given)
    return Work(given, plain, {"cuBLAS": plain, **(compiled(formula, *given) if compiles else {})}, flops)


def linear(m: int, n: int, k: int, dtype: torch.dtype = BF16, compiles: bool = False) -> Work:
    x, w = random(m, k, dtype=dtype), random(n, k, dtype=dtype)
    return with_cublas(_linear, x, w, flops=2 * m * n * k, compiles=compiles)


def wide_linear(size: int) -> Work:
    return with_cublas(lambda x, w: torch.mm(x, w.T, F32), *random(2, size, size), flops=2 * size**3)


def _linear(x: Tensor, w: Tensor) -> Tensor:
    return x @ w.T


def _residual_linear(x: Tensor, w: Tensor, bias: Tensor, before: Tensor) -> Tensor:
    return functional.linear(x, w, bias) + before


def residual_linear(m: int, n: int, k: int) -> Work:
    given = random(m, k), random(n, k), random(n), random(m, n)
    return with_cublas(_residual_linear, *given, flops=2 * m * n * k, compiles=True)


def matmul(size: int, dtype: torch.dtype) -> Work:
    return with_cublas(torch.mm, *random(2, size, size, dtype=dtype), flops=2 * size**3)


def low_rank(size: int, rank: int) -> Work:
    def formula(x: Tensor, w: Tensor, low: Tensor, up: Tensor) -> Tensor:
        return (x @ w.T).addmm_(low, up.T, alpha=2)

    return with_cublas(formula, *random(2, size, size), *random(2, size, rank), flops=2 * size**2 * (size + rank))


def linear_fp8(m: int, n: int, k: int) -> Work:
    x, w, rows, columns = random(m, k).to(FP8), random(n, k).to(FP8), random(m, dtype=F32), random(n, dtype=F32)
    vendor = functools.partial(torch._scaled_mm, x, w.T, rows[:, None], columns[None], out_dtype=BF16)
    return Work((x, w, rows, columns), vendor, {"torch._scaled_mm": vendor}, 2 * m * n * k)


def linear_fp8_blocks(m: int, n: int, k: int) -> Work:
    x, w = random(m, k).to(FP8), random(n, k).to(FP8)
    x_scale, w_scale = (torch.rand(rows, k // GROUP, device="cuda") for rows in (m, n // GROUP))
    vendor = functools.partial(torch._scaled_mm, x, w.T, x_scale.T.contiguous().T, w_scale.T, out_dtype=BF16)
    return Work((x, x_scale, w, w_scale), vendor, {"cuBLASLt": vendor}, 2 * m * n * k)


def _levels(count: int, *shape: int) -> Tensor:
    return torch.randint(count, shape, device="cuda")


def _packed(levels: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Along the last dimension, lowest bits first."""
    shifts = torch.arange(0, 8 * dtype.itemsize, bits, device="cuda")
    return torch.sum(torch.unflatten(levels, -1, (-1, len(shifts))) << shifts, -1).to(dtype)


def _spread(each: Tensor, group: int = GROUP) -> Tensor:
    return each.repeat_interleave(group, 1)


def _quantised(m: int, weight: Tensor, *stored: Tensor, more: Callable[[Tensor], Peers] = lambda _: {}) -> Work:
    x, w = random(m, weight.shape[1]), weight.to(BF16)
    peers = {"cuBLAS in bf16": lambda: x @ w.T, **more(x)}
    size: dict[str, Any] = {"bytes": sum(each.nbytes for each in stored)} if m <= 64 else {"flops": 2 * m * w.numel()}
    return Work((x, *stored), peers["cuBLAS in bf16"], peers, **size)


def linear_int4(m: int, n: int, k: int) -> Work:
    levels, scale = _levels(16, n, k), random(n, k // GROUP)
    packed, pairs = _packed(levels, 4, torch.uint8), torch.stack((scale.T, torch.zeros_like(scale.T)), -1).contiguous()
    theirs = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)

    def more(x: Tensor) -> Peers:
        return {"PyTorch's int4": lambda: torch._weight_int4pack_mm(x, theirs, GROUP, pairs)} if m <= 64 else {}

    return _quantised(m, (levels - 8) * _spread(scale), packed, scale, more=more)


def linear_int2(m: int, n: int, k: int) -> Work:
    levels, (scale, least) = _levels(4, n, k), random(2, n, k // 64)
    weight = levels * _spread(scale.float(), 64) + _spread(least, 64)
    return _quantised(m, weight, _packed(levels, 2, torch.uint8), scale, least)


def linear_words(m: int, n: int, k: int, is_deep: bool) -> Work:
    levels, zero, scale = _levels(16, n, k), _levels(16, n, k // GROUP), random(n, k // GROUP)
    words = _packed(levels, 4, I32).T if is_deep else _packed(levels.T, 4, I32)
    stored = (each.contiguous().view(torch.uint32) for each in (words, _packed(zero.T, 4, I32)))
    return _quantised(m, (levels - _spread(zero)) * _spread(scale), *stored, scale.T.contiguous())


def linear_uint8(m: int, n: int, k: int) -> Work:
    levels, zero, scale = _levels(256, n, k), _levels(256, n, k // GROUP), random(n, k // GROUP)
    return _quantised(m, (levels - _spread(zero)) * _spread(scale), levels.byte(), zero.byte(), scale)


def linear_codebook(m: int, n: int, k: int) -> Work:
    levels, table, scale = _levels(16, n, k), random(16, dtype=F32), random(n, k // 64, dtype=F32)
    packed = _packed(levels, 4, torch.uint8)
    return _quantised(m, table[levels] * _spread(scale, 64), packed << 4 | packed >> 4, table, scale)


def _row(name: str, make: Callable[..., Work], *sizes: Any, kernel: Any = None, **more: Any) -> Row:
    label = "×".join(str(size) for size in sizes if type(size) is int)
    return Row(f"{name} {label}", kernel or getattr(kernels, make.__name__), functools.partial(make, *sizes, **more))


_LAYER = 28672, 8192
PRODUCTS = [
    *(
        _row(kernel.__name__, attention_backward, 2, 2048 // size, 4096, size, is_causal, kernel=kernel)
        for kernel, is_causal in ((kernels.causal_backward, True), (kernels.full_backward, False))
        for size in (128, 64)
    ),
    _row("mla_decode", mla_decode, 128, 128, 4096),
    _row("linear_fp8", linear_fp8, 4096, 4096, 4096),
    _row("linear_fp8_blocks", linear_fp8_blocks, 4096, 7168, 4096),
    *(_row("linear_int4", linear_int4, m, *_LAYER) for m in (1, 16, 64, 4096)),
    _row("linear_int2", linear_int2, 16, *_LAYER),
    _row("linear_deep_words", linear_words, 16, *_LAYER, True, kernel=kernels.linear_deep_words),
    _row("linear_wide_words", linear_words, 16, *_LAYER, False, kernel=kernels.linear_wide_words),
    _row("linear_uint8", linear_uint8, 16, *_LAYER),
    _row("linear_codebook", linear_codebook, 16, *_LAYER),
    _row("odd vocabulary", linear, 4096, 50257, 768, compiles=True),
    _row("odd depth", linear, 4096, 4096, 1027, compiles=True),
    _row("odd, with a bias and a residual", residual_linear, 4096, 3001, 2049),
    _row("deep and small", linear, 192, 192, 65536),
    _row("low_rank", low_rank, 4096, 32),
    _row("linear to f32", wide_linear, 4096),
    _row("matmul in f64", matmul, 4096, F64),
    _row("linear in f64", linear, 4096, 4096, 4096, F64),
    _row("matmul in f32", matmul, 4096, F32),
    _row("linear in f32", linear, 4096, 4096, 4096, F32),
    *[_row("gated_linear_attention", gated_linear_attention, 8, 16, 4096)] * bool(importlib.util.find_spec("fla")),
]
