"""Triton's side of benchmarks.cuda_speed: plain kernels, with tensor descriptors where they multiply."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


def _bound(kernel, grid, out, *arguments, **settings):
    def launch():
        kernel[grid](*arguments, **settings)
        return out

    return launch


@triton.jit
def _matmul(a, b, out, M, N, K, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IS_TURNED: tl.constexpr):
    rows, columns = tl.cdiv(M, 128), tl.cdiv(N, COLUMNS)
    m, n = tl.swizzle2d(tl.program_id(0) // columns, tl.program_id(0) % columns, rows, columns, 16)
    acc = tl.zeros((128, COLUMNS), tl.int32 if DEPTH == 128 else tl.float32)
    for k in range(0, K, DEPTH):
        right = b.load([n * COLUMNS, k]).T if IS_TURNED else b.load([k, n * COLUMNS])
        acc = tl.dot(a.load([m * 128, k]), right, acc, out_dtype=acc.dtype)
    out.store([m * 128, n * COLUMNS], acc.to(out.dtype))


def matmul(a: Tensor, b: Tensor, out: Tensor) -> Callable[[], Tensor]:
    """A function that launches it, with the largest tile that still gives most multiprocessors one."""
    (m, k), n, depth, is_turned = a.shape, b.shape[1], 128 // a.element_size(), not b.is_contiguous()
    widths = (256, 128) if out.element_size() == 2 else (128,)  # the result passes through shared memory
    columns = next((size for size in widths if triton.cdiv(m, 128) * triton.cdiv(n, size) >= 100), 64)
    right = (b.T, [columns, depth]) if is_turned else (b, [depth, columns])
    maps = [TensorDescriptor.from_tensor(*pair) for pair in ((a, [128, depth]), right, (out, [128, columns]))]
    blocks, stages = triton.cdiv(m, 128) * triton.cdiv(n, columns), 3 if columns == 256 else 4 if depth == 128 else 5
    return _bound(_matmul, (blocks,), out, *maps, m, n, k, columns, depth, is_turned, num_warps=8, num_stages=stages)


@triton.jit
def _linear_int8(x, weight, scale, out, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows, columns = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    m, n = tl.swizzle2d(tl.program_id(0) // columns, tl.program_id(0) % columns, rows, columns, 8)
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for k in range(0, K, DEPTH):
        acc = tl.dot(weight.load([n * COLUMNS, k]).to(tl.bfloat16), x.load([m * ROWS, k]).T, acc)
    acc *= tl.load(scale + n * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    out.store([m * ROWS, n * COLUMNS], acc.to(tl.bfloat16).T)


def linear_int8(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor) -> Callable[[], Tensor]:
    (m, k), n = x.shape, len(weight)
    tile = rows, columns, depth = (16, 64, 256) if m <= 16 else (256, 128, 64)
    boxes = (x, [rows, depth]), (weight, [columns, depth]), (out, [rows, columns])
    x, weight, result = (TensorDescriptor.from_tensor(*pair) for pair in boxes)
    grid = (triton.cdiv(m, rows) * triton.cdiv(n, columns),)
    return _bound(
        _linear_int8, grid, out, x, weight, scale, result, m, n, k, *tile, num_warps=columns // 16, num_stages=4
    )


@triton.jit
def _attend(query, k, v, peak, total, acc, first, n, rows, IS_MASKED: tl.constexpr):
    scores = tl.dot(query, k.load([first + n, 0]).T) * (1.4426950408889634 / 128**0.5)
    if IS_MASKED:
        scores = tl.where(n + tl.arange(0, 128)[None, :] <= rows[:, None], scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(tl.bfloat16), v.load([first + n, 0]), acc * fade[:, None])
    return new_peak, total * fade + tl.sum(weights, 1), acc


@triton.jit
def _attention(q, k, v, out, S):
    m, first = (tl.num_programs(0) - 1 - tl.program_id(0)) * 128, tl.program_id(1) * S
    query, rows = q.load([first + m, 0]), m + tl.arange(0, 128)
    peak, total, acc = (
        tl.full((128,), -1e30, tl.float32),
        tl.zeros((128,), tl.float32),
        tl.zeros((128, 128), tl.float32),
    )
    for n in range(0, m, 128):
        peak, total, acc = _attend(query, k, v, peak, total, acc, first, n, rows, False)
    peak, total, acc = _attend(query, k, v, peak, total, acc, first, m, rows, True)
    out.store([first + m, 0], (acc / total[:, None]).to(tl.bfloat16))


def causal_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Callable[[], Tensor]:
    batch, heads, length, _ = q.shape
    maps = [TensorDescriptor.from_tensor(x.view(-1, 128), [128, 128]) for x in (q, k, v, out)]
    return _bound(_attention, (length // 128, batch * heads), out, *maps, length, num_warps=8, num_stages=3)


@triton.jit
def _decode(q, k, v, table, lengths, out, SLOTS: tl.constexpr):
    """Eight cached heads of 128, each with four query heads, in pages of 16."""
    b, h, g, d = tl.program_id(1), tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
    own, length = ((b * 8 + h) * 4 + g) * 128 + d, tl.load(lengths + b)
    query = tl.load(q + own, g < 4, 0)
    peak, total, acc = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.float32), tl.zeros((16, 128), tl.float32)
    for start in range(0, length, 64):
        n = start + tl.arange(0, 64)
        cells = ((tl.load(table + b * SLOTS + n // 16, n < length, 0) * 16 + n % 16) * 8 + h)[:, None] * 128 + d
        scores = tl.dot(query, tl.load(k + cells).T) * (1.4426950408889634 / 128**0.5)
        scores = tl.where(n[None, :] < length, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        acc = tl.dot(weights.to(tl.bfloat16), tl.load(v + cells), acc * fade[:, None])
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
    tl.store(out + own, acc / total[:, None], g < 4)


def paged_decode(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, out: Tensor) -> Callable[[], Tensor]:
    return _bound(_decode, (8, len(q)), out, q, k, v, table, lengths, out, table.shape[1], num_stages=3)


@triton.jit
def _add(a, b, out, N):
    n = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    tl.store(out + n, tl.load(a + n, n < N) + tl.load(b + n, n < N), n < N)


def add(a: Tensor, b: Tensor, out: Tensor) -> Callable[[], Tensor]:
    return _bound(_add, (triton.cdiv(a.numel(), 2048),), out, a, b, out, a.numel())


@triton.jit
def _row(x, weight, out, N: tl.constexpr, ROOM: tl.constexpr, IS_SOFTMAX: tl.constexpr):
    n = tl.arange(0, ROOM)
    row = tl.load(x + tl.program_id(0) * N + n, n < N, float("-inf") if IS_SOFTMAX else 0.0).to(tl.float32)
    if IS_SOFTMAX:
        e = tl.exp(row - tl.max(row))
        row = e / tl.sum(e)
    else:
        row = row * tl.rsqrt(tl.sum(row * row) / N + 1e-6) * tl.load(weight + n, n < N)
    tl.store(out + tl.program_id(0) * N + n, row, n < N)


def _rows(x, weight, out, is_softmax):
    room = triton.next_power_of_2(x.shape[1])
    return _bound(_row, (len(x),), out, x, weight, out, x.shape[1], room, is_softmax, num_warps=max(1, room // 1024))


def softmax(x: Tensor, out: Tensor) -> Callable[[], Tensor]:
    return _rows(x, x, out, True)


def rms_norm(x: Tensor, weight: Tensor, out: Tensor) -> Callable[[], Tensor]:
    return _rows(x, weight, out, False)
