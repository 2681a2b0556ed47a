"""Merges a few channels or components into the dimension before them, so that a row of pixels is one run of cells."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import GlobalOperand, Node, Program
from tilewheel.passes.scalarize import unroll_axis
from tilewheel.passes.simplify import simplify

CHANNELS = range(2, 5)


def flatten_channels(
    program: Program, but: Collection[GlobalOperand] = ()
) -> tuple[Program, dict[GlobalOperand, GlobalOperand]] | None:
    """For a program that has no other loops than over channels. Also gives what stands for each operand that changes.

    It is right for calls whose channels are dense, and whose merged extents are i32s.
    """
    if not (wanted := _with_channels(program)):
        return None
    program = _without_channel_axes(program, wanted)
    wanted = [each for each in wanted if each not in but]
    wanted = [each for each in wanted if all(_is_plain(program, node) for node in ir.accesses(program, each))]
    if not wanted or ir.nodes_of(program, ir.Loop):
        return None
    prelude, flat = ir.Builder(program.location), dict[GlobalOperand, GlobalOperand]()
    for each in wanted:
        *others, row, channels = each.extents
        flat[each] = replace(each, shape=each.shape[:-1], extents=(*others, prelude.value(row * channels)))

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (
            isinstance(node, ir.Load | ir.Store) and isinstance(node.memory, GlobalOperand) and node.memory in flat
        ):
            return None
        new, (*others, column, channel) = ir.Builder(node.location), node.indices
        index = new.value(column * node.memory.extents[-1] + channel)
        return [*new.nodes, replace(node, memory=flat[node.memory], indices=(*others, index))]

    program, operands = ir.rewrite(program, rule), tuple(flat.get(each, each) for each in program.operands)
    return simplify(replace(program, operands=operands, prelude=(*program.prelude, *prelude.nodes))), flat


def unroll_read_channels(program: Program) -> Program:
    """Where pixels are read and planes are written, writes the channels out, so that every access runs along a row."""
    wanted, rank = _with_channels(program), max((len(each.shape) for each in program.operands), default=0)
    is_split = all(each.mode is ir.Mode.IN for each in wanted) and any(len(each.shape) == rank for each in wanted)
    return _without_channel_axes(program, wanted) if is_split else program


def _with_channels(program: Program) -> list[GlobalOperand]:
    if analysis.beyond_tiles(program) or any(each.mode.adds for each in program.operands):
        return []
    return [each for each in program.operands if len(each.shape) > 1 and ir.constant(each.extents[-1]) in CHANNELS]


def _without_channel_axes(program: Program, operands: Sequence[GlobalOperand]) -> Program:
    program = simplify(ir.rewrite(_with_channels_inside(program), _unrolled))
    for axis in ir.union_axes(node.indices[-1] for each in operands for node in ir.accesses(program, each)):
        program = (_length(program, axis) in CHANNELS and unroll_axis(program, axis)) or program
    return program


def _steps(level: ir.Level) -> range:
    """Those of a `range` over a few channels."""
    if not isinstance(level, ir.Range) or (ir.constant(level.start), ir.constant(level.step)) != (0, 1):
        return range(0)
    return range(stop if (stop := ir.constant(level.stop) or 0) in CHANNELS else 0)


def _with_channels_inside(program: Program) -> Program:
    grid = program.grid
    for level in filter(_steps, grid.levels):
        loop = ir.Loop(level, (), grid.body, location=grid.location)
        grid = replace(grid, levels=tuple(other for other in grid.levels if other is not level), body=(loop,))
    return replace(program, grid=grid)


def _unrolled(node: Node, _: Node) -> Sequence[Node] | None:
    if not (isinstance(node, ir.Loop) and isinstance(node.over, ir.Range) and _steps(node.over)) or node.carries:
        return None
    new, counter = ir.Builder(node.location), node.over.counter
    for step in _steps(node.over):
        body = ir.Clone({counter: new.const(step, counter.dtype)}).block(node.body)
        new.nodes.extend(body)
    return new.nodes


def _length(program: Program, axis: ir.Axis) -> int | None:
    level = ir.tile_levels(program).get(axis)
    return ir.constant(level.stop) if level else axis.size


def _is_plain(program: Program, node: ir.Load | ir.Store | ir.Atomic) -> bool:
    """Whether it takes one channel along a row, at a place that is in range after the merge only if it is before."""
    column, channel = node.indices[-2:]
    form, number = analysis.affine(column), ir.constant(channel)
    level = ir.tile_levels(program).get(form.unit_axis) if form and form.unit_axis else None
    if not (form and level and number in range(ir.constant(node.memory.extents[-1]) or 0)):
        return False
    is_near = form.offset.constant is not None and abs(form.offset.constant) < 1 << 10
    is_whole = ir.constant(level.start) == 0 and level.stop is node.memory.extents[-2]
    return is_near and is_whole and column.dtype is channel.dtype is ir.i32
