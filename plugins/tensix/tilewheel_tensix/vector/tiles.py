"""Routines that work on a register as a tile: filling it, hiding its padding, and reducing it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewheel_tensix.scalars import ZERO, Expr
from tilewheel_tensix.vector.builder import Builder, Lanes
from tilewheel_tensix.vector.isa import CORNER, LEFT_COLUMNS, TOP_ROWS, WHOLE_TILE, Routine, Sweep
from tilewheel_tensix.vector.operations import Spelling


def fill(register: int, value: Expr, sweep: Sweep) -> Routine:
    v = Builder()
    v.store(v.splat(value), register)
    return v.finish(sweep)


def mask(register: int, over_rows: bool, count: Expr, value: Expr, sweep: Sweep) -> Routine:
    """Puts `value` in the rows, or columns, from `count` on."""
    v = Builder()
    overshoot = (v.rows if over_rows else v.columns)(ZERO - count)
    v.store(v.if_negative(overshoot, v.load(register), v.splat(value)), register)
    return v.finish(sweep)


def accumulate(register: int, addend: int, combine: Spelling, sweep: Sweep) -> Routine:
    v = Builder()
    v.store(combine(v, v.load(register), v.load(addend)), register)
    return v.finish(sweep)


def fold(register: int, over_rows: bool, combine: Spelling, sweep: Sweep) -> Routine:
    """Combines all the rows, or all the columns, and leaves the result in each of them."""
    v = Builder()
    return fold_parts(v, functools.partial(v.load, register), register, over_rows, combine, sweep)


def fold_parts(
    v: Builder, part: Callable[[int], Lanes], register: int, over_rows: bool, combine: Spelling, sweep: Sweep
) -> Routine:
    """As `fold`, of what `part` gives for each address."""
    addresses = (LEFT_COLUMNS if over_rows else TOP_ROWS).addresses
    join = functools.partial(combine, v)
    total = functools.reduce(join, map(part, addresses))
    if over_rows:
        total = functools.reduce(join, v.each_row(total))
    else:
        # In this order every lane joins the same pairs, so that all round alike.
        for distance in (4, 2, 1):
            total = join(total, v.rotate(total, distance))
    for address in addresses:
        v.store(total, register, address)
    return v.finish(TOP_ROWS if over_rows else LEFT_COLUMNS if sweep == WHOLE_TILE else CORNER)
