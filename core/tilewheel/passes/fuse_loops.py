"""Joins loops that walk the same tiles of one input, so that it is read once."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Block, Loop, Node
from tilewheel.passes.simplify import simplify, without_idle_carries, without_repeats


def fuse_loops(program: ir.Program) -> ir.Program:
    """Only where nothing needs the first loop's results before the second ends, so that no more is held at once."""
    if len(ir.nodes_of(program, Loop)) < 2:
        return program
    fused = busy = without_idle_carries(program)
    while (grid := _fused_within(fused.grid)) is not None:
        assert isinstance(grid, ir.Grid)
        fused = replace(fused, grid=grid)
    return program if fused is busy else simplify(fused)


def _fused_within(region: Node) -> Node | None:
    """With one pair of loops joined, at any depth."""
    for block in ir.blocks(region):
        if changed := _fused(block):
            break
    else:
        return None
    return ir.map_blocks(region, lambda each: changed if each is block else each)


def _fused(block: Block) -> Block | None:
    loops = [(place, node) for place, node in enumerate(block) if isinstance(node, Loop) and _inputs_walked(node)]
    for (start, first), (stop, second) in itertools.combinations(loops, 2):
        read = {value for node in ir.walk(block[start + 1 : stop + 1]) for value in ir.inputs(node)}
        shares = _inputs_walked(first) & _inputs_walked(second)
        if shares and _tiling(first.over) == _tiling(second.over) and read.isdisjoint(ir.results(first)):
            return (*block[:start], *block[start + 1 : stop], _joined(first, second), *block[stop + 1 :])
    inner = ((place, _fused_within(node)) for place, node in enumerate(block))
    return next(((*block[:place], node, *block[place + 1 :]) for place, node in inner if node), None)


def _joined(first: Loop, second: Loop) -> Loop:
    assert isinstance(first.over, ir.Tiles) and isinstance(second.over, ir.Tiles)
    copy = ir.Clone({second.over.axis: first.over.axis})
    body = *first.body, *copy.block(second.body)
    return without_repeats(replace(first, body=body, carries=(*first.carries, *copy(second.carries))))


def _tiling(level: ir.Level) -> tuple[object, ...]:
    assert isinstance(level, ir.Tiles)
    bounds = (bound if ir.constant(bound) is None else ir.constant(bound) for bound in ir.bounds(level))
    return *bounds, level.axis.size, level.parent


def _inputs_walked(loop: Loop) -> set[ir.Memory]:
    """None unless it is over tiles, and only reads."""
    only_reads = all(analysis.is_pure(node) or isinstance(node, ir.Reduce | ir.Dot) for node in loop.body)
    if not (only_reads and isinstance(loop.over, ir.Tiles)):
        return set()
    return {load.memory for load in ir.nodes_of(loop.body, ir.Load) if loop.over.axis in load.axes}
