"""A program as one case runs it: with loops over the axes that the case does not hold."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from tilewheel import ir, passes
from tilewheel.ir import Axis

from tilewheel_simt.layout.bits import log2
from tilewheel_simt.machine import Machine
from tilewheel_simt.variants.cases import MOST_HELD, Case

_MOST_CARRIED = 1 << 20
"""Elements of a tile that cannot be streamed. Most of such a tile lies in local memory."""
LONGEST_DOT_AXES = (256, 64)
"""With dots, the longest axis that is held whole: the first of these for which the tiles fit."""


def streamed(program: ir.Program, case: Case, longest: int = LONGEST_DOT_AXES[0]) -> ir.Program:
    """`program` with the axes that `case` does not bound, and the fixed ones that are too long, turned into loops."""
    long = {axis for axis in passes.unbounded_axes(program) if axis not in case.limits}
    shapes, has_dots = passes.tile_shapes(program), bool(ir.nodes_of(program, ir.Dot))

    def size(axis: Axis) -> int:
        return 1 if axis in long else 1 << log2(case.limits.get(axis) or axis.size or 1)

    if has_dots:
        long |= {axis for shape in shapes for axis in shape if size(axis) > longest}
    for shape in shapes:
        while math.prod(map(size, shape)) > MOST_HELD * (4 if has_dots else 1):
            long.add(max(shape, key=lambda axis: (axis not in case.limits, size(axis))))

    def stream_long_axes(program: ir.Program) -> ir.Program:
        return passes.stream_axes(program, long, case.reruns)[0]

    def load_early(program: ir.Program) -> ir.Program:
        # Beside a product's result there is room only for vectors, such as a bias.
        return passes.load_early(program, 1 if has_dots else max([1, *map(len, passes.tile_shapes(program))]))

    lifting = [passes.lift_loop] * (not (has_dots or case.long_axis))
    sink_adds = functools.partial(passes.sink_adds, held=case.limits)
    return passes.run_passes(
        program,
        [
            stream_long_axes,
            *lifting,
            sink_adds,
            passes.compensate_running_sums,
            passes.expand_arg_reductions,
            load_early,
        ],
    )


def limited(case: Case, looped: ir.Program, longest: int = LONGEST_DOT_AXES[0]) -> Case:
    """`case` with a limit on each axis of run-time extent that streaming the fixed ones has left whole."""
    held = passes.unbounded_axes(looped)
    most = longest if ir.nodes_of(looped, ir.Dot) else passes.longest_held(looped, set(held), MOST_HELD)
    return replace(case, limits={**case.limits, **{axis: most for axis in held if axis not in case.limits}})


def refuse_huge_tiles(looped: ir.Program, machine: Machine) -> None:
    for node in ir.nodes_of(looped, ir.Value):
        if math.prod(axis.size or 1 for axis in node.axes) > _MOST_CARRIED:
            limit = f"cannot keep a tile of more than {_MOST_CARRIED:,} elements"
            raise machine.target.refusal(limit, node.location, "loop over it with `tiles`")
