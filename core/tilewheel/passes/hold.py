"""Holds a row that several loops pass over, for calls in which it is short enough to be one tile.

Each loop then takes one step, and what they have in common is loaded and worked out once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Loop, Node, Program, Value
from tilewheel.passes.simplify import without_repeats
from tilewheel.passes.steps import host_of, make_launch, map_launches, with_arguments
from tilewheel.passes.unroll import Step, unrolling


def hold_short_rows(sequence: ir.Sequence, longest: int) -> ir.Sequence:
    def hold(launch: ir.Launch) -> Sequence[Node] | None:
        program = launch.program
        host, known = host_of(program)
        if not (levels := _passes(program, known)):
            return None
        length, fixed = levels[0].stop, ir.constant(levels[0].stop)
        if fixed is not None and not 0 < fixed <= longest:
            return None
        row = replace(levels[0].axis, size=fixed, extent=length, most=longest)
        held = make_launch(program, _in_one_step(program, row), program.prelude, keeps=program.operands)
        if fixed:
            return with_arguments([*host.nodes, held], launch)
        looping = ir.with_axes(program, {x.axis: replace(x.axis, typical=2 * longest) for x in levels})
        long = ir.Launch(looping, program.operands, program.dims, program.scalars, location=launch.location)
        is_short = host.value((length > 0) & (length <= longest))
        host.branch(is_short, lambda: host.nodes.append(held), lambda: host.nodes.append(long))
        return with_arguments(host.nodes, launch)

    return map_launches(sequence, hold) if longest else sequence


def _passes(program: Program, known: Collection[Value]) -> list[ir.Tiles]:
    """The levels of all its loops, if those go along the same rows and two of them read one input."""
    loops = ir.nodes_of(program, Loop)
    levels = [loop.over for loop in loops if isinstance(loop.over, ir.Tiles) and loop in program.grid.body]
    if len(levels) < max(len(loops), 2) or analysis.beyond_tiles(program) or ir.nodes_of(program, ir.Dot):
        return []
    is_whole = all(ir.constant(x.start) == 0 and x.stop is levels[0].stop and x.stop in known for x in levels)
    is_open = not any(x.parent or x.axis.size or x.axis.counts_parts for x in levels)
    own = {level.axis for level in levels}
    accesses = [node for node in ir.accesses(program) if not own.isdisjoint(ir.union_axes(node.indices))]
    is_along_rows = all(own.isdisjoint(ir.union_axes(node.indices[:-1])) for node in accesses)
    has_other_rows = any(axis.extent for axis in ir.union_axes(ir.nodes_of(program, Value)))
    rank = max((len(node.indices) for node in accesses), default=0)
    main = {node for node in accesses if analysis.is_copy(node) and len(node.indices) == rank}
    read = [each for loop in loops for each in {node.memory for node in main.intersection(ir.accesses([loop]))}]
    return levels * (is_whole and is_open and is_along_rows and not has_other_rows and len(set(read)) < len(read))


def _in_one_step(program: Program, row: Axis) -> ir.Grid:
    def steps(loop: Loop, _: ir.Builder) -> list[Step]:
        level = loop.over
        assert isinstance(level, ir.Tiles)
        ends = (x for x in ir.nodes_of(loop.body, ir.Index) if x.axis is level.axis and not x.axes)
        bounds = {x: level.start if x.part == "start" else level.stop for x in ends}
        return [dict([(level.axis, row), *bounds.items(), *_faded_zeros(loop).items()])]

    return without_repeats(replace(program.grid, body=ir.rewrite_block(program.grid.body, unrolling(steps))))


def _faded_zeros(loop: Loop) -> dict[Value, Value]:
    """A sum that a running maximum rescales has nothing to fade at first. If its fade is NaN, so is a term."""
    return {
        node: carry.initial
        for carry, kind in analysis.classify_carries(loop).items()
        if isinstance(kind, analysis.Rescaled) and isinstance(carry.initial, ir.Const) and carry.initial.value == 0
        for node in ir.nodes_of(loop.body, ir.Map)
        if node.op == "mul" and set(node.args) == {carry.inside, kind.fade} and node.axes == carry.initial.axes
    }
