"""The example kernels on the CPU, beside NumPy and PyTorch, on the same threads and with outputs preallocated.

Run alone as `python -m benchmarks.cpu [WORD...]`, which measures the groups whose names hold a word.
"""

from __future__ import annotations

import functools
import runpy
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tilewheel as tw
import torch
from torch.nn import functional

from benchmarks.timing import OURS, Contestants, Result, race

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples/kernels/src/tilewheel_examples/kernels.py"))
GENERATOR = torch.Generator().manual_seed(0)
MATMUL_SHAPES = ((256, 256, 256), (1024, 1024, 1024), (2048, 2048, 2048), (1000, 1100, 1200), (1, 4096, 4096))


@functools.cache
def example(name: str) -> Callable[..., Any]:
    return tw.compile(EXAMPLES[name], "cpu")


def random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.randn(*shape, generator=GENERATOR) + 0.1).to(dtype)


def checked(call: Callable[[], torch.Tensor], expected: torch.Tensor, tolerance: float = 1e-5) -> Callable[[], object]:
    """A fast wrong answer is no result."""
    error = torch.linalg.norm(call().double() - expected.double()) / torch.linalg.norm(expected.double())
    assert error <= tolerance, f"the relative error is {error:.1e}"
    return call


def matmul_f32() -> Iterator[Result]:
    ratios = []
    for m, n, k in MATMUL_SHAPES:
        a, b, out = random(m, k), random(k, n), torch.empty(m, n)
        contestants: Contestants = {
            OURS: checked(functools.partial(example("matmul"), a, b, out), a @ b),
            "NumPy": functools.partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()),
            "PyTorch": functools.partial(torch.matmul, a, b, out=out),
        }
        yield (result := race(f"matmul f32 {m}×{n}×{k}", 2e-9 * m * n * k, "GFLOP/s", contestants, target=0.85))
        ratios.append(result.ratio)
    mean = statistics.geometric_mean(ratios)
    yield Result("matmul f32, geometric mean", "ratio", {OURS: mean, "the faster peer": 1.0}, target=1.0)


def linear_gelu() -> Iterator[Result]:
    n = 1024
    a, b, bias, out = random(n, n) / 32, random(n, n), random(n), torch.empty(n, n)

    def with_torch() -> torch.Tensor:
        torch.ops.aten.gelu_(torch.addmm(bias, a, b, out=out), approximate="tanh")
        return out

    ours = checked(functools.partial(example("linear_gelu"), a, b, bias, out), with_torch().clone())
    yield race("linear_gelu f32 1024³", 2e-9 * n**3, "GFLOP/s", {OURS: ours, "PyTorch": with_torch}, target=1.1)


def matmul_bf16() -> Iterator[Result]:
    n = 2048
    a, b, out = (random(n, n, dtype=torch.bfloat16) for _ in range(3))
    wide = [tensor.float().numpy() for tensor in (a, b, out)]
    contestants: Contestants = {
        OURS: checked(functools.partial(example("matmul"), a, b, out), a.float() @ b.float(), 3e-3),
        "NumPy in f32": functools.partial(np.matmul, *wide),
    }
    # Without oneDNN's bf16 path, PyTorch takes many seconds for one product.
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        contestants["PyTorch"] = functools.partial(torch.matmul, a, b, out=out)
    yield race("matmul bf16 2048³", 2e-9 * n**3, "GFLOP/s", contestants, target=0.9, turns=3)


def rows() -> Iterator[Result]:
    m, n = 8192, 4096
    x, weight, out, squares = random(m, n), random(n), torch.empty(m, n), torch.empty(m, 1)

    def rms_norm() -> torch.Tensor:
        """`functional.rms_norm` has no `out=`, and its allocations make it several times slower than this."""
        torch.linalg.vector_norm(x, dim=1, keepdim=True, out=squares)
        return torch.mul(x, (squares.square() / n + 1e-6).rsqrt(), out=out).mul_(weight)

    pairs: dict[str, tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]] = {
        "softmax": (functools.partial(example("softmax"), x, out), lambda: torch.softmax(x, 1, out=out)),
        "rms_norm": (functools.partial(example("rms_norm"), x, weight, out), rms_norm),
    }
    for name, (ours, theirs) in pairs.items():
        contestants: Contestants = {OURS: checked(ours, theirs().clone()), "PyTorch": theirs}
        result = race(f"{name} f32 {m}×{n}", 8e-9 * m * n, "GB/s", contestants | {"a copy": lambda: out.copy_(x)})
        yield result.against("PyTorch", target=1.3)
        yield result.against("a copy", target=0.8)


def attention() -> Iterator[Result]:
    shape = batch, heads, length, size = 1, 8, 2048, 64
    q, k, v, out = (random(*shape) for _ in range(4))
    theirs = functools.partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    contestants: Contestants = {
        OURS: checked(functools.partial(example("causal_attention"), q, k, v, out), theirs()),
        "PyTorch": theirs,
    }
    amount = 2e-9 * batch * heads * length**2 * size
    yield race("causal_attention f32 1×8×2048×64", amount, "GFLOP/s", contestants, target=1.5)


GROUPS = (matmul_f32, linear_gelu, matmul_bf16, rows, attention)


def measure(*words: str) -> Iterator[Result]:
    for group in GROUPS:
        if not words or any(word in group.__name__ for word in words):
            yield from group()


if __name__ == "__main__":
    for found in measure(*sys.argv[1:]):
        print(found, flush=True)
