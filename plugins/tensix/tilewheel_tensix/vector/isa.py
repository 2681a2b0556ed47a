"""The vector engine's instructions, as tilewheel_vector.h spells them, and their meaning in NumPy.

A destination register holds a tile as four faces of 16×16, one below the other. An instruction's 32 lanes are the
even, or odd, columns of four of those 64 rows: address `4 * i + 2 * odd` stands for rows `4 * i` to `4 * i + 3`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tilewheel.ir import Array, Location

from tilewheel_tensix.scalars import Expr

REGISTERS = 8
TILE_ADDRESSES = 64
SIGN = 0x8000_0000

# Read-only registers, by the bits that every lane holds. The last is set when the kernel starts.
CONSTANT_REGISTERS = {0: 9, 0x3F80_0000: 10, 0xBF80_0000: 11}
LANE_REGISTER = 15
"""Holds twice the lane's number."""


@dataclass(frozen=True)
class Instruction:
    op: str
    registers: tuple[int, ...] = ()
    """The one written comes first."""
    immediate: int | Expr | None = None
    origin: tuple[str, Location] | None = None
    """The operation of the kernel that this is part of."""


@dataclass(frozen=True)
class Sweep:
    """The addresses `i * outer_stride + j * inner_stride`, at each of which a routine's body runs."""

    outer: int
    outer_stride: int
    inner: int
    inner_stride: int

    @property
    def addresses(self) -> list[int]:
        return [i * self.outer_stride + j * self.inner_stride for i in range(self.outer) for j in range(self.inner)]


WHOLE_TILE = Sweep(1, 0, 32, 2)
TOP_ROWS = Sweep(2, 16, 2, 2)
LEFT_COLUMNS = Sweep(2, 32, 4, 4)
CORNER = Sweep(1, 0, 1, 0)


def row_at(address: Any) -> Any:
    """Of the first lane there."""
    return (address & 12) + (address >> 5 << 4)


def column_at(address: Any) -> Any:
    return (address & 16) + (address >> 1 & 1)


def top_left(rows: int, columns: int) -> Sweep:
    """Covers that many of a tile's first rows and columns. A face is 16×16, and two addresses are four of its rows."""
    if rows <= 16:
        return Sweep(1 + (columns > 16), 16, 2 * -(-rows // 4), 2)
    return WHOLE_TILE if columns > 16 else Sweep(2, 32, 8, 2)


@dataclass(frozen=True)
class Routine:
    sweep: Sweep
    setup: tuple[Instruction, ...]
    body: tuple[Instruction, ...]

    @property
    def scalars(self) -> tuple[Expr, ...]:
        return tuple(each.immediate for each in self.setup + self.body if isinstance(each.immediate, Expr))

    def accesses(self) -> Iterator[tuple[str, int]]:
        """Each "load" and "store", with its destination register."""
        for each in self.body:
            if each.op in ("load", "store") and isinstance(each.immediate, int):
                yield each.op, each.immediate // TILE_ADDRESSES


@dataclass(frozen=True)
class Opcode:
    meaning: Callable[..., Any]
    """From the arguments as u32, then any immediate, to the result or a tuple of results."""
    overwrites: int = 0
    """How many of its first arguments it replaces with its results."""


def _flushed(bits: Array) -> Array:
    return np.where(bits & 0x7F80_0000, bits, 0).astype(np.uint32)


def _multiply_add(*args: Array) -> Array:
    """Only partly fused: the product keeps three bits more than an f32, the last of which is sticky."""
    a, b, c = (_flushed(arg).view(np.float32).astype(np.float64) for arg in args)
    unit = np.ldexp(1.0, np.frexp(a)[1] + np.frexp(b)[1] - 28)
    exact = a * b / unit
    odd = np.floor(exact / 2) * 2 + 1
    product = np.where(exact == np.floor(exact), exact, odd) * unit
    return _flushed((product + c).astype(np.float32).view(np.uint32))


def _shift(bits: Array, left: Array | int) -> Array:
    count = np.asarray(left).astype(np.int32)
    return np.where(count >= 0, bits << (count & 31).astype(np.uint32), bits >> (-count & 31).astype(np.uint32))


def _sort(a: Array, b: Array) -> tuple[Array, Array]:
    rank_a, rank_b = (np.where(bits & SIGN, ~bits, bits | SIGN) for bits in (a, b))
    return np.where(rank_a < rank_b, a, b), np.where(rank_a < rank_b, b, a)


def _transpose(*four: Array) -> tuple[Array, ...]:
    return tuple(np.stack([register[:, row] for register in four], axis=1) for row in range(4))


OPCODES = {
    "move": Opcode(lambda a: a),
    "multiply_add": Opcode(_multiply_add),
    "negate": Opcode(lambda a: a ^ SIGN),
    "magnitude": Opcode(lambda a: a & (SIGN - 1)),
    "sign_onto": Opcode(lambda sign, a: sign & SIGN | a & (SIGN - 1), 1),
    "set_exponent": Opcode(lambda a, exponent: a & 0x807F_FFFF | exponent << 23),
    "to_float": Opcode(lambda a: (a & (SIGN - 1)).astype(np.float32).view(np.uint32) | a & SIGN),
    "sort": Opcode(_sort, 2),
    "add": Opcode(lambda a, b: a + b, 1),
    "subtract_from": Opcode(lambda a, b: b - a, 1),
    "add_small": Opcode(lambda a, small: a + small % 2**32),
    "bit_and": Opcode(lambda a, b: a & b, 1),
    "bit_or": Opcode(lambda a, b: a | b, 1),
    "bit_xor": Opcode(lambda a, b: a ^ b, 1),
    "bit_not": Opcode(lambda a: ~a),
    "shift": Opcode(_shift, 1),
    "shift_by": Opcode(_shift, 1),
    "move_if_negative": Opcode(lambda old, new, test: np.where(test & SIGN, new, old), 1),
    "move_unless_negative": Opcode(lambda old, new, test: np.where(test & SIGN, old, new), 1),
    "move_if_zero": Opcode(lambda old, new, test: np.where(test, old, new), 1),
    "move_unless_zero": Opcode(lambda old, new, test: np.where(test, new, old), 1),
    "rotate": Opcode(lambda a: np.roll(a, 1, axis=-1)),
    "transpose": Opcode(_transpose, 4),
}
"""Beside these stand "load", "store", "constant", "splat", "row_plus", "column_plus" and "settle"."""


def execute(routine: Routine, destination: Array, word: Callable[[Expr], int]) -> None:
    """Runs a routine on the destination registers, which are u32 of shape (64 × registers, 16)."""
    at = np.array(routine.sweep.addresses).reshape(-1, 1, 1)
    lane = np.arange(32).reshape(4, 8)

    def lanes(value: Any) -> Array:
        return np.broadcast_to(np.asarray(value).astype(np.uint32), (len(at), 4, 8))

    file = {register: lanes(bits) for bits, register in CONSTANT_REGISTERS.items()} | {LANE_REGISTER: lanes(2 * lane)}
    for each in routine.setup + routine.body:
        registers, immediate = each.registers, each.immediate
        if isinstance(immediate, Expr):
            position = {"row_plus": row_at(at), "column_plus": column_at(at)}
            file[registers[0]] = lanes(word(immediate) + position.get(each.op, 0))
        elif each.op == "constant":
            file[registers[0]] = lanes(immediate)
        elif each.op in ("load", "store"):
            address = at + (immediate or 0)
            cells = ((address & ~3) + lane // 8, lane % 8 * 2 + (address >> 1 & 1))
            if each.op == "load":
                file[registers[0]] = destination[cells]
            else:
                destination[cells] = file[registers[0]]
        elif each.op != "settle":
            opcode = OPCODES[each.op]
            args = [file[register] for register in registers[not opcode.overwrites :]]
            with np.errstate(all="ignore"):
                results = opcode.meaning(*args, *([] if immediate is None else [immediate]))
            file.update(zip(registers, results if isinstance(results, tuple) else [results], strict=False))
