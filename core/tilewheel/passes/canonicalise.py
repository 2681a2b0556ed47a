"""Gives the spellings of one job a common form, so that they run alike."""

from __future__ import annotations

from tilewheel import analysis, ir
from tilewheel.passes.find_dots import find_matrix_products
from tilewheel.passes.fuse_loops import fuse_loops
from tilewheel.passes.sink import carry_sums
from tilewheel.passes.steps import map_programs
from tilewheel.passes.vectorize import tile_reducing_loops
from tilewheel.passes.widen import widen_ranges


def prefer_tiles(sequence: ir.Sequence) -> ir.Sequence:
    """Nothing is lost by that form, since a backend may give a tile one element."""
    return map_programs(sequence, _with_tiles)


def _with_tiles(program: ir.Program) -> ir.Program:
    program = carry_sums(program)
    for rewrite in (tile_reducing_loops, find_matrix_products, widen_ranges):
        # A backend has its own use for the ranges of a product or a scatter.
        program = program if ir.nodes_of(program, ir.Dot) or analysis.scatters(program) else rewrite(program)
    return fuse_loops(program)
