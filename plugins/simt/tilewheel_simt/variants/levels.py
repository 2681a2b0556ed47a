"""The parts that the levels of a grid play when instances are dealt to blocks."""

from __future__ import annotations

from tilewheel import analysis, ir, passes
from tilewheel.ir import GridLevel

MOST_RUNS = 256
"""Atomic adds to one cell of an `Accumulate` operand. The roundings of more f32 ones could come to 10⁻⁵."""


def ragged_level(program: ir.Program) -> ir.Tiles | None:
    """The last level of the grid, if its bounds are computed from other levels at the start of the body."""
    last = program.grid.levels[-1] if program.grid.levels else None
    return last if isinstance(last, ir.Tiles) and not analysis.is_uniform(program, last) else None


def group_levels(program: ir.Program) -> list[GridLevel]:
    """Those on which the ragged level's bounds depend."""
    if (ragged := ragged_level(program)) is None:
        return []
    dependence = analysis.Dependence(program)
    return [level for level in program.grid.levels[:-1] if ragged.axis in dependence.on([ir.level_variable(level)])]


def tile_batch(program: ir.Program, size: int) -> ir.Program | None:
    """Makes tiles of a `range` of the grid on which one side of each dot depends, so that it gives more rows."""
    dots = ir.nodes_of(program, ir.Dot)
    if any(dot.scales for dot in dots):
        return None
    for level in program.grid.levels:
        feeds_all = analysis.Dependence(program).on([ir.level_variable(level)]).issuperset(dots)
        if feeds_all and (widened := passes.widen_range(program, level, size)):
            return widened
    return None


def ordered_levels(program: ir.Program) -> list[GridLevel]:
    """The levels along which instances add to the same cells of an `Exclusive` operand."""
    separating = [analysis.separating_levels(program, operand) for operand in ir.exclusive_operands(program)]
    return [level for level in program.grid.levels if any(level not in levels for levels in separating)]


def uneven_levels(program: ir.Program) -> list[GridLevel]:
    """The levels along which the length of some loop changes."""
    loops = [node.over for node in ir.nodes_of(program, ir.Loop)]
    loops = [loop for loop in loops if not (isinstance(loop, ir.Tiles) and loop.parent)]
    ends, dependence = [end for loop in loops for end in ir.bounds(loop)], analysis.Dependence(program)
    return [level for level in program.grid.levels if not dependence.on([ir.level_variable(level)]).isdisjoint(ends)]


def steady_adds(program: ir.Program, levels: list[GridLevel]) -> list[ir.Store]:
    """The `+=` that reach the same cells at every step of these levels, so that their terms can wait in registers."""
    body, changing = program.grid.body, analysis.Dependence(program).on(map(ir.level_variable, levels))
    return [
        node
        for node in body
        if isinstance(node, ir.Store) and node.memory.mode.adds and changing.isdisjoint(node.indices)
        if all(analysis.is_pure(each) for each in ir.needed(body, node.indices)) and _is_made_in(node.indices, program)
        if node.memory.mode is ir.Mode.ACCUMULATE or ir.accesses(program, node.memory) == [node]
    ]


def _is_made_in(indices: tuple[ir.Value, ...], program: ir.Program) -> bool:
    """Whether no loop or branch has a hand in them."""
    given = (value for node in program.grid.body if isinstance(node, ir.Region) for value in ir.results(node))
    return analysis.Dependence(program).of(indices).isdisjoint(given)


def gathered_levels(program: ir.Program) -> list[GridLevel]:
    """The levels along which a block sums for an `Accumulate` operand, and adds once."""
    if ir.exclusive_operands(program) or ir.nodes_of(program, ir.Dot) or analysis.beyond_tiles(program):
        return []
    steady = {level: steady_adds(program, [level]) for level in program.grid.levels}
    stores = [store for found in steady.values() for store in found if store.memory.dtype.bits >= 32]
    return [level for level, found in steady.items() if stores and max(stores, key=stores.count) in found]


def share_steps(program: ir.Program, has_folds: bool) -> ir.Program:
    """Makes tiles of the `range` loops that walk along rows where the instances do not, so that loads coalesce."""
    dependence = analysis.Dependence(program)
    instances = dependence.on(map(ir.level_variable, program.grid.levels))

    def is_along_rows(loop: ir.Loop) -> bool:
        if not isinstance(loop.over, ir.Range) or passes.has_few_steps(loop.over):
            return False
        found = [node for node in ir.accesses(loop.body) if node.indices and not analysis.is_flag(program, node)]
        lasts = [node.indices[-1] for node in found if not instances.isdisjoint(node.indices) or not instances]
        return loop.over.counter in lasts and not any(index.axes for index in lasts)

    return program if ir.nodes_of(program, ir.Dot) else passes.vectorize_loops(program, is_along_rows, has_folds)


def tile_scalars(program: ir.Program) -> ir.Program:
    """Makes tiles of the grid's last `range` if instances have only scalars, so that a thread can take several."""
    if not program.grid.levels or any(node.axes for node in ir.nodes_of(program, ir.Value)):
        return program
    return passes.widen_range(program, program.grid.levels[-1]) or program
