"""Rewrites what the chip lacks into what it has, and refuses the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewheel import analysis, ir, passes

from tilewheel_dm.chip import RNGD
from tilewheel_dm.lowering.ranges import flag_cut_loops

_PIPELINE: tuple[Callable[[ir.Program], ir.Program], ...] = (
    passes.expand_operations,
    passes.expand_scaled_dots,
    passes.split_wide_integers,
    passes.refine_powers,
    # A tile of open size is as long as its range.
    functools.partial(passes.compensate_carries, tile=ir.MAX_EXTENT),
    flag_cut_loops,
)


def prepare(program: ir.Program) -> ir.Program:
    if cause := analysis.beyond_tiles(program):
        raise RNGD.refusal(*cause)
    for operand in program.operands:
        if operand.is_room and operand.dtype.bits == 64:
            limit = f"has no {operand.dtype}, in which a long sort keeps each key with its place"
            raise RNGD.refusal(limit, operand.location, "sort along a fixed axis of up to 32")
    program = passes.run_passes(program, _PIPELINE)
    RNGD.require_dtypes([*program.operands, *program.scalars, *ir.nodes_of(program, ir.Value)])
    return program
