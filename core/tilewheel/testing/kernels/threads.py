"""Threads, shared memory, atomics and subgroup operations."""

import numpy as np

import tilewheel as tw
from tilewheel import (
    Accumulate,
    InOut,
    Out,
    bf16,
    dims,
    f32,
    grid,
    i32,
    i64,
    kernel,
    one_of,
    shared,
    subgroup,
    threads,
    tiles,
    u32,
)
from tilewheel.checking.case import cases

B, N = dims("B N")
Integer = one_of(i32, u32, i64)
T = one_of(f32, bf16, i32)


@kernel
def tree_sum(x: f32[B, 64], out: Out[f32[B]]):
    for b in grid(range(B)):
        partial = shared(f32[64])
        partial[:] = x[b, :]
        width = 32
        while width > 0:
            for t in threads(32):
                if t < width:
                    partial[t] += partial[t + width]
            width //= 2
        out[b] = partial[0]


@kernel
def shared_transpose(x: f32[B, 5, 7], out: Out[f32[B, 7, 5]]):
    for b in grid(range(B)):
        turned = shared(f32[7, 5])
        for t in threads(35):
            turned[t % 7, t // 7] = x[b, t // 7, t % 7]
        out[b, :, :] = turned[:, :] + 1


@kernel
def collatz(x: i32[N], out: Out[i32[N]]):
    for part in grid(tiles(N, size=48)):
        for t in threads(48):
            if part.start + t < part.stop:
                value, steps = x[part.start + t], 0
                while value != 1:
                    value = value // 2 if value % 2 == 0 else 3 * value + 1
                    steps += 1
                out[part.start + t] = steps


def collatz_steps(value):
    return 0 if value == 1 else 1 + collatz_steps(3 * value + 1 if value % 2 else value // 2)


COMBINING = (tw.atomic_add, tw.atomic_sub, tw.atomic_min, tw.atomic_max, tw.atomic_and, tw.atomic_or, tw.atomic_xor)


@kernel
def integer_atomics(x: Integer[B, 32], cells: InOut[Integer[7]]):
    for b in grid(range(B)):
        for t in threads(32):
            for place, atomic in enumerate(COMBINING):
                atomic(cells[place], x[b, t])


def integer_atomics_reference(x, cells):
    combines = (np.add, np.subtract, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    return np.stack([f.reduce(np.append(cell, x), dtype=x.dtype) for f, cell in zip(combines, cells, strict=True)])


def integer_atomics_of(dtype):
    return lambda d: (d.integers(3, 32, dtype=dtype) & 0x7F0FFFFF | 0x50, d.integers(7, dtype=dtype) | 0x70)


@kernel
def float_atomics(x: f32[B, 32], cells: InOut[f32[4]], each: Out[f32[B, 4]]):
    for b in grid(range(B)):
        local = shared(f32[4], fill=0)
        for t in threads(32):
            for place, atomic in enumerate(COMBINING[:4]):
                atomic(cells[place], x[b, t])
                atomic(local[place], x[b, t])
        each[b, :] = local[:]


def float_atomics_reference(x, cells):
    each = np.stack([x.sum(1), -x.sum(1), x.min(1, initial=0), x.max(1, initial=0)], 1)
    return [cells[0] + x.sum(), cells[1] - x.sum(), min(cells[2], x.min()), max(cells[3], x.max())], each


@kernel
def exchanging_atomics(cells: InOut[i32[32]], counter: Accumulate[i32[1]], seen: Out[i32[4, 32]]):
    for t in threads(32):
        seen[0, t] = tw.atomic_swap(cells[t], t)
        seen[1, t] = tw.atomic_cas(cells[t], t - t % 2, 100)
        tw.fence()
        seen[2, t] = tw.atomic_load(cells[t])
        tw.atomic_store(cells[t], -t)
        expected = -1
        found = tw.atomic_load(counter[0])
        while found != expected:
            expected = found
            found = tw.atomic_cas(counter[0], expected, expected + 2)
        seen[3, t] = found % 2


def exchanging_atomics_reference(cells):
    t = np.arange(32)
    return -t, [64], [cells, t, np.where(t % 2, t, 100), 0 * t]


@kernel
def tile_atomics(x: i32[N], counts: Accumulate[i32[16]], highest: InOut[i32[16]]):
    for n in grid(tiles(N)):
        tw.atomic_add(counts[x[n] % 16], 1)
        tw.atomic_max(highest[x[n] % 16], x[n])


def tile_atomics_reference(x, _, highest):
    np.maximum.at(highest, x % 16, x)
    return np.bincount(x % 16, minlength=16), highest


@kernel
def shuffles(x: T[64], out: Out[T[4, 64]]):
    for t in threads(64):
        out[0, t] = subgroup.shuffle(x[t], 7 * subgroup.lane)
        out[1, t] = subgroup.shuffle_xor(x[t], 5)
        out[2, t] = subgroup.shuffle_up(x[t], 3)
        out[3, t] = subgroup.shuffle_down(x[t], 3)


def shuffles_reference(x):
    t = np.arange(64)
    lane = t % 32
    return [x[t - lane + 7 * lane % 32], x[t ^ 5], x[t - 3 * (lane >= 3)], x[t + 3 * (lane < 29)]]


@kernel
def votes(x: i32[64], out: Out[u32[3, 64]]):
    for t in threads(64):
        out[0, t], out[1, t], out[2, t] = (
            subgroup.all(x[t] > 0),
            subgroup.any(x[t] > 40),
            subgroup.ballot(x[t] % 3 == 0),
        )


def votes_reference(x):
    groups = x.reshape(2, 32)
    ballots = (groups % 3 == 0) @ (1 << np.arange(32))
    return np.repeat([(groups > 0).all(1), (groups > 40).any(1), ballots], 32, 1)


@kernel
def subgroup_sum(x: f32[B, N], out: Accumulate[f32[B]]):
    for b in grid(range(B)):
        for t in threads(96):
            if t < 64:
                total = 0.0
                for i in range(t, N, 64):
                    total += x[b, i]
                offset = 16
                while offset > 0:
                    total += subgroup.shuffle_xor(total, offset)
                    offset //= 2
                if subgroup.lane == 0:
                    out[b] += total


CASES = [
    *cases(tree_sum, "threads", lambda x: x.sum(1), plain=lambda d: (d.floats(3, 64),)),
    *cases(shared_transpose, "threads", lambda x: x.swapaxes(-1, -2) + 1, plain=lambda d: (d.floats(3, 5, 7),)),
    *cases(collatz, "threads", np.vectorize(collatz_steps), ragged=lambda d: (d.integers(61, low=1, high=26),)),
    *cases(
        integer_atomics, "atomics", integer_atomics_reference, i32=integer_atomics_of(i32), u32=integer_atomics_of(u32)
    ),
    *cases(integer_atomics, "64-bit atomics", integer_atomics_reference, i64=integer_atomics_of(i64)),
    *cases(float_atomics, "atomics", float_atomics_reference, plain=lambda d: (d.floats(3, 32), d.floats(4))),
    *cases(exchanging_atomics, "atomics", exchanging_atomics_reference, plain=lambda d: (d.integers(32),)),
    *cases(tile_atomics, "atomics", tile_atomics_reference, ragged=lambda d: (d.integers(301), None, d.integers(16))),
    *cases(
        shuffles,
        "subgroups",
        shuffles_reference,
        ulps=0,
        f32=lambda d: (d.floats(64),),
        bf16=lambda d: (d.floats(64, dtype=bf16),),
    ),
    *cases(votes, "subgroups", votes_reference, plain=lambda d: (np.arange(64, dtype=np.int32),)),
    *cases(subgroup_sum, "subgroups", lambda x: x.sum(1), ragged=lambda d: (d.floats(2, 301),)),
]
