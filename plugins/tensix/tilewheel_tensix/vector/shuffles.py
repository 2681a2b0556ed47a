"""Routines that move values between the lanes of a tile: transposing it, repeating a line of it, and running sums.

The matrix engine can transpose too, but by default it flushes parts of a 32-bit element that look subnormal.
"""

from __future__ import annotations

import functools

from tilewheel_tensix.scalars import ZERO, Expr
from tilewheel_tensix.vector.builder import Builder, Lanes
from tilewheel_tensix.vector.isa import (
    CORNER,
    LANE_REGISTER,
    LEFT_COLUMNS,
    TILE_ADDRESSES,
    TOP_ROWS,
    WHOLE_TILE,
    Instruction,
    Routine,
    Sweep,
    column_at,
    row_at,
)
from tilewheel_tensix.vector.operations import Spelling
from tilewheel_tensix.vector.tiles import fold_parts

_LANES_ACROSS = 8


def _exchange(v: Builder, low: Lanes, high: Lanes, distance: int) -> tuple[Lanes, Lanes]:
    """Swaps the lanes of `low` whose number has the bit `distance` with those of `high` whose number lacks it."""
    bit = v("bit_and", 2 * distance, Lanes(fixed=LANE_REGISTER))
    new_low = v.if_zero(bit, low, v.rotate(high, distance))
    return new_low, v.if_zero(bit, v.rotate(low, _LANES_ACROSS - distance), high)


def _exchanges(register: int, apart: int, distances: tuple[int, ...]) -> Routine:
    """Between every two addresses that differ in the bit `apart`."""
    v = Builder()
    low, high = v.load(register), v.load(register, apart)
    for distance in distances:
        low, high = _exchange(v, low, high, distance)
    v.store(low, register)
    v.store(high, register, apart)
    return v.finish(Sweep(TILE_ADDRESSES // (2 * apart), 2 * apart, apart // 2, 2))


@functools.cache
def transpose(register: int) -> tuple[Routine, ...]:
    """Swaps each bit of an element's row with that of its column.

    An address holds the column's bits 0 and 4 and the row's 2 to 4, and a lane's number the rest. The engine's
    "transpose" swaps the row's lowest two with two of the address, so the column's bit 1 goes there first.
    """
    four = [(each, register * TILE_ADDRESSES + 2 * each) for each in range(4)]
    body = (
        *(Instruction("load", (each,), address) for each, address in four),
        Instruction("transpose", (0, 1, 2, 3)),
        *(Instruction("store", (each,), address) for each, address in four),
    )
    faces = Builder()
    upper_right = faces("move", faces.load(register, 16))
    faces.store(faces.load(register, 32), register, 16)
    faces.store(upper_right, register, 32)
    return (
        _exchanges(register, 4, (1,)),
        Routine(Sweep(1, 0, 8, 8), (), body),
        _exchanges(register, 4, (1, 2)),
        _exchanges(register, 8, (4,)),
        faces.finish(Sweep(1, 0, 8, 2)),
    )


def repeat(register: int, over_rows: bool, line: Expr | None) -> Routine:
    """Puts row `line` in all rows, or that column in all columns. With no `line`, it repeats the diagonal."""
    v = Builder()
    own, other = (v.rows, v.columns) if over_rows else (v.columns, v.rows)
    distance = own(ZERO - line) if line else v.subtract(own(ZERO), other(ZERO))

    def part(address: int) -> Lanes:
        further = (row_at if over_rows else column_at)(address)
        return v.if_zero(v.add(distance, further) if further else distance, v.load(register, address), 0)

    return fold_parts(v, part, register, over_rows, lambda v, a, b: v("bit_or", a, b), WHOLE_TILE)


def sum_across(register: int, before: int | None, add: Spelling, sweep: Sweep) -> Routine:
    """The running sum along each row. It goes on from the last column of the register `before`."""
    v = Builder()
    column = v("bit_and", 14, Lanes(fixed=LANE_REGISTER))
    # Only the first lane of this counts.
    start = None if before is None else v.rotate(v.load(before, 18), 1)
    for face in (0, 16):
        even = v.load(register, face)
        if start:
            even = v.if_zero(column, add(v, even, start), even)
        total = add(v, even, v.load(register, face + 2))
        for distance in (1, 2, 4):
            total = v.if_negative(v.add(column, -2 * distance), total, add(v, total, v.rotate(total, distance)))
        start = v.rotate(total, 1)
        v.store(v.if_zero(column, even, add(v, even, start)), register, face)
        v.store(total, register, face + 2)
    return v.finish(LEFT_COLUMNS if sweep == WHOLE_TILE else CORNER)


def sum_down(register: int, before: int | None, add: Spelling) -> Routine:
    """The running sum down each column. It goes on from the last row of the register `before`."""
    v = Builder()
    total = None if before is None else v.each_row(v.load(before, LEFT_COLUMNS.addresses[-1]))[-1]
    for address in LEFT_COLUMNS.addresses:
        four = v.load(register, address)
        if total:
            four = v.if_zero(v.rows(ZERO), add(v, four, total), four)
        total, *rest = v.each_row(four)
        result = total
        for row, term in enumerate(rest, 1):
            total = add(v, total, term)
            result = v.if_negative(v.rows(ZERO - row), result, total)
        v.store(result, register, address)
    return v.finish(TOP_ROWS)
