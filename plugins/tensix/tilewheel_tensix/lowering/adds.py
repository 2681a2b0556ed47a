"""`+=` on a chip with no atomics: one core makes all the adds to a cell, in order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Builder, GlobalOperand, Mode, Node, Program, Store

from tilewheel_tensix.chips import TILE


def loop_over_shared_cells(program: Program) -> Program:
    """The levels of the grid along which instances add to the same cells become loops."""
    grid = program.grid
    apart = [analysis.separating_levels(program, memory) for memory in program.operands if memory.mode.adds]
    parallel = tuple(level for level in grid.levels if all(level in each for each in apart))
    body = grid.body
    for level in reversed(grid.levels):
        body = body if level in parallel else (ir.Loop(level, (), body, location=grid.location),)
    return replace(program, grid=replace(grid, levels=parallel, body=body))


def expand_adds(program: Program) -> Program:
    """Adds of whole boxes become loads and stores. The writer does any others, element by element.

    Where a cell takes many adds, a new operand, which must start as zeros, holds what they lose to rounding.
    """
    for memory in program.operands:
        stores = ir.accesses(program, memory) if memory.mode.adds else []
        if stores and all(analysis.classify(store).kind is analysis.AccessKind.TENSOR for store in stores):
            program = _with_loads(program, memory)
    return passes.hoist_uniform(program)


def compensated_by_writer(program: Program) -> dict[GlobalOperand, str]:
    """The operands whose cells take many adds from the writer, each with a name for what those lose.

    The language lets adds at loaded indices go one by one, which spares a table a second one of its size.
    """
    summed = [memory for memory in program.operands if memory.mode.adds and memory.dtype is ir.f32]
    loaded = analysis.data_dependent(program) if summed else ()
    return {
        memory: _name_for_lost(program, memory)
        for memory in summed
        if _most_adds(program, memory, loaded) > passes.PLAIN_ADDS
    }


def _name_for_lost(program: Program, memory: GlobalOperand) -> str:
    taken = {each.name for each in program.operands}
    return next(name for count in itertools.count() if (name := f"{memory.name}_lost{'_' * count}") not in taken)


def _with_loads(program: Program, memory: GlobalOperand) -> Program:
    plain, lost = replace(memory, mode=Mode.INOUT), None
    if memory.dtype is ir.f32 and _most_adds(program, memory) > passes.PLAIN_ADDS:
        lost = replace(plain, name=_name_for_lost(program, memory))

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Store) and node.memory is memory):
            return None
        new, wide = Builder(node.location), ir.widen(memory.dtype)
        old, term = new.load(plain, *node.indices).to(wide), node.value.to(wide)
        total: ir.Term = old + term
        if lost:
            total, rest = passes.add_exactly(new, old, term + new.load(lost, *node.indices))
            new.store(lost, node.indices, rest, node.padded)
        new.store(plain, node.indices, total, node.padded)
        return new.nodes

    operands = (*(plain if each is memory else each for each in program.operands), *filter(None, [lost]))
    return replace(ir.rewrite(program, expand), operands=operands)


def _most_adds(program: Program, memory: GlobalOperand, loaded: Container[object] = ()) -> int:
    """To one cell, at most, from the stores that have no index among `loaded`."""
    count = 0
    for node, around in ir.walk_nested(program.grid.body):
        if isinstance(node, Store) and node.memory is memory and not any(index in loaded for index in node.indices):
            own = {index.axis if isinstance(index, ir.Index) else index for index in node.indices}
            # Along these, the elements of one tile may meet too.
            mixed = [axis for axis in ir.union_axes(node.indices) if axis not in own]
            mixed = [axis for axis in mixed if not any(_is_shift(index, axis) for index in node.indices)]
            adds = math.prod(ir.constant(axis.extent) or 1 if axis.extent else axis.size or TILE for axis in mixed)
            levels = [level for region in around for level in ir.levels(region)]
            others = [x for x in levels if not (isinstance(x, ir.Tiles | ir.Range) and ir.level_variable(x) in own)]
            count += adds * math.prod(passes.most_steps(program, level, TILE) for level in others)
    return count


def _is_shift(index: ir.Value, axis: ir.Axis) -> bool:
    form = analysis.affine(index)
    return bool(form and form.unit_axis is axis)
