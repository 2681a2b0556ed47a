"""Prints, as JSON, the TCL of kernels made of furiosa-kernels' own operations. It runs in the vendor's Python."""

# mypy: ignore-errors

# Axes are names that only TCL's front end resolves.
# ruff: noqa: F821
from __future__ import annotations

import json
import re

import furiosa.tcl as tcl
from furiosa.kernels.common import activation, contract, math
from furiosa.kernels.common.attention import sdpa_bf16_sharded
from furiosa.kernels.common.rms_norm import rms_norm_bf16_naive
from furiosa.kernels.common.softmax import softmax as softmax_along
from furiosa.tcl import bf16, boolean, i32


@tcl.kernel
def add(a: bf16[M, N], b: bf16[M, N]) -> bf16[M, N]:
    out: bf16[M, N] = math.binary_add(a, b, bf16)
    return out


@tcl.kernel
def softmax(x: bf16[M, N]) -> bf16[M, N]:
    out: bf16[M, N] = softmax_along(x, [N], bf16)
    return out


@tcl.kernel
def rms_norm(x: bf16[M, N], weight: bf16[N]) -> bf16[M, N]:
    out: bf16[M, N] = rms_norm_bf16_naive(x, weight, [N], 1e-6, 4096.0)
    return out


@tcl.kernel
def matmul(a: bf16[M, K], b: bf16[K, N]) -> bf16[M, N]:
    out: bf16[M, N] = contract.einsum_dpe_typed(a, b, [M, N], bf16)
    return out


@tcl.kernel
def linear_gelu(a: bf16[M, K], b: bf16[K, N], bias: bf16[N]) -> bf16[M, N]:
    biased: bf16[M, N] = contract.einsum_dpe_bias(a, b, bias, [M, N])
    out: bf16[M, N] = activation.gelu_pytorch_tanh(biased)
    return out


@tcl.kernel
def gather(table: bf16[N, K], index: i32[R]) -> bf16[R, K]:
    out: bf16[R, K] = tcl.gather(table, index, N)
    return out


@tcl.kernel
def attention(
    q: bf16[B, M, O, H, G, E], k: bf16[B, K, O, H, E], v: bf16[B, K, O, H, E], mask: boolean[B, M, K]
) -> bf16[B, M, O, H, G, E]:
    # Its scale needs a head's size as a number.
    D = tcl.Axis(128)
    query, key = tcl.reshape(q, to=[B, M, O, H, G, D]), tcl.reshape(k, to=[B, K, O, H, D])
    value = tcl.reshape(v, to=[B, K, O, H, D])
    attended: bf16[B, M, O, H, G, D] = sdpa_bf16_sharded(query, key, value, mask, None, True)
    out: bf16[B, M, O, H, G, E] = tcl.reshape(attended)
    return out


def with_extents(text):
    """The estimate is 0 unless asserts fix the extents."""
    extents = {"M": 1024, "K": 1024, "N": 4096, "R": 512, "B": 1, "O": 1, "H": 8, "G": 1, "E": 128}
    start = text.rindex("def ")
    callees, (head, body) = text[:start], text[start:].split(":\n", 1)
    named = {name: size for name, size in extents.items() if re.search(rf"\b{name}\b", head)}
    head = re.sub(r"def \w+", rf"\g<0><{', '.join(f'{name}={size}' for name, size in named.items())}>", head)
    return f"{callees}{head}:\n" + "".join(f"    assert {name} == {size}\n" for name, size in named.items()) + body


kernels = {"add": add, "softmax": softmax, "rms_norm": rms_norm, "matmul": matmul}
kernels |= {"linear_gelu": linear_gelu, "gather": gather, "attention": attention}
print(json.dumps({name: with_extents(tcl.Kernel.from_edsl(each).dsl) for name, each in kernels.items()}))
