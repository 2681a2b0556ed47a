"""Calls of the eleven example kernels, which live in their own package."""

import runpy

import numpy as np

from tilewheel import bf16, f16, f32, i8, u8
from tilewheel.checking.case import cases


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=f32.min))
    return e / np.maximum(e.sum(-1, keepdims=True), 1e-300)


def linear_gelu(a, b, bias):
    x = a @ b + bias
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def causal_attention(q, k, v):
    return softmax(np.where(np.tri(q.shape[2]), q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[3]), -np.inf)) @ v


def paged_decode(q, k_pool, v_pool, table, length):
    out = np.zeros_like(q)
    for b, pages in enumerate(table):
        k, v = (pool[pages].reshape(-1, *pool.shape[2:])[: length[b]].swapaxes(0, 1) for pool in (k_pool, v_pool))
        out[b] = softmax(q[b] @ k.swapaxes(-1, -2) / np.sqrt(q.shape[3])) @ v
    return out


def conv2d(x, w, out, stride, pad):
    image = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(image, w.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("bpqcrs,rsck->bpqk", windows, w)


def floats(dtype, *shapes, spread=1.0):
    return lambda d: [d.floats(*shape, dtype=dtype, mean=spread / 2, spread=spread) for shape in shapes]


def decode_step(dtype, groups, size):
    def make(d):
        table = d.random.permutation(40).reshape(4, 10).astype(np.int32)
        arrays = floats(dtype, (4, 2, groups, size), (40, 16, 2, size), (40, 16, 2, size))(d)
        return *arrays, table, np.int32([157, 0, 1, 32])

    return make


def quantised(dtype, m, n, k):
    return lambda d: (d.floats(m, k, dtype=dtype), d.integers(n, k, dtype=i8), d.floats(n, mean=0.01, spread=0.001))


def example_cases(path):
    """The cases for the kernel file of examples/kernels, at `path`."""
    kernels = runpy.run_path(str(path))

    def of(name, reference, **calls):
        return cases(kernels[name], name, reference, **calls)

    return [
        *of(
            "add",
            np.add,
            ragged=floats(f32, (1003,), (1003,)),
            bf16=floats(bf16, (70001,), (70001,)),
            f16=floats(f16, (1,), (1,)),
            empty=floats(f32, (0,), (0,)),
        ),
        *of(
            "softmax",
            softmax,
            ragged=floats(f32, (37, 203)),
            bf16=floats(bf16, (9, 4096)),
            f16=floats(f16, (70, 3)),
            no_columns=floats(f32, (3, 0)),
        ),
        *of(
            "rms_norm",
            lambda x, w: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w,
            ragged=floats(f32, (37, 203), (203,)),
            bf16=floats(bf16, (70, 576), (576,)),
        ),
        *of(
            "linear_gelu",
            linear_gelu,
            ragged=floats(f32, (37, 75), (75, 70), (70,), spread=0.3),
            bf16=floats(bf16, (200, 136), (136, 264), (264,), spread=0.2),
        ),
        *of(
            "matmul",
            np.matmul,
            ragged=floats(f32, (133, 75), (75, 150)),
            deep=floats(f32, (14, 1300), (1300, 70)),
            one_row=floats(f32, (1, 301), (301, 333)),
            one_column=floats(f32, (70, 301), (301, 1)),
            bf16=floats(bf16, (264, 200), (200, 520)),
            odd_bf16=floats(bf16, (37, 75), (75, 71)),
            f16=floats(f16, (37, 64), (64, 72)),
            empty=floats(f32, (0, 5), (5, 3)),
        ),
        *of(
            "linear_int8",
            lambda x, w, scale: x @ w.T * scale,
            ragged=quantised(f32, 37, 70, 75),
            one_row=quantised(bf16, 1, 133, 320),
            bf16=quantised(bf16, 16, 136, 256),
        ),
        *of(
            "matmul_split_k",
            np.matmul,
            ragged=floats(f32, (19, 2100), (2100, 37)),
            bf16=floats(bf16, (72, 3080), (3080, 136)),
        ),
        *of(
            "causal_attention",
            causal_attention,
            ragged=floats(f32, *[(1, 2, 77, 64)] * 3),
            bf16=floats(bf16, *[(2, 1, 333, 128)] * 3),
            f16=floats(f16, *[(1, 1, 1, 64)] * 3),
        ),
        *of(
            "paged_decode",
            paged_decode,
            ragged=decode_step(f32, 3, 64),
            bf16=decode_step(bf16, 4, 128),
            many_heads=decode_step(f16, 19, 64),
        ),
        *of(
            "conv2d",
            conv2d,
            padded=lambda d: (*floats(f32, (2, 9, 11, 5), (3, 3, 5, 19), (2, 9, 11, 19))(d), 1, 1),
            strided=lambda d: (*floats(bf16, (1, 15, 14, 40), (3, 2, 40, 72), (1, 7, 7, 72))(d), 2, 0),
        ),
        *of(
            "histogram",
            lambda x: np.bincount(x, minlength=256),
            ragged=lambda d: (d.integers(3001, dtype=u8),),
            empty=lambda d: (d.integers(0, dtype=u8),),
        ),
    ]
