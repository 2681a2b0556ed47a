"""Where every tile of a grid level adds to the same cells, an instance adds up a batch of tiles first."""

from __future__ import annotations

from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Node, Value


def batch_sums(program: ir.Program) -> ir.Program:
    if ir.nodes_of(program, ir.Dot, ir.Atomic):
        return program
    for level in reversed(program.grid.levels):
        adding = [store for store in ir.nodes_of(program, ir.Store) if store.memory.mode.adds]
        stores = [store for store in adding if level not in analysis.separating_levels(program, store.memory)]
        if stores and isinstance(level, ir.Tiles) and level.axis.size is None and _can_wait(program, level, stores):
            program = _batched(program, level, stores)
    return program


def _can_wait(program: ir.Program, level: ir.Tiles, stores: list[ir.Store]) -> bool:
    """Whether the stores can follow a loop over the level, and their indices be worked out before it."""
    body = set(program.grid.body)
    unready = analysis.Dependence(program).on([level.axis, *(value for node in body for value in _late_results(node))])
    is_wide = all(store.memory.dtype.bits >= 32 for store in stores)
    return is_wide and body.issuperset(stores) and unready.isdisjoint(i for store in stores for i in store.indices)


def _late_results(node: Node) -> tuple[Value, ...]:
    is_late = isinstance(node, ir.Region) or (isinstance(node, ir.Load) and node.memory.mode is not ir.Mode.IN)
    return ir.results(node) if is_late else ()


def _batched(program: ir.Program, level: ir.Tiles, stores: list[ir.Store]) -> ir.Program:
    grid, new = program.grid, ir.Builder(program.grid.location)
    batch = ir.Axis(f"{level.axis.name}_batch", level.axis.order)
    new.nodes.extend(ir.needed(grid.body, (index for store in stores for index in store.indices)))
    moved = {*stores, *new.nodes}

    def step(*totals: Value) -> list[ir.Term]:
        new.nodes.extend(node for node in grid.body if node not in moved)
        return [total + store.value for total, store in zip(totals, stores, strict=True)]

    zeros = [new.const(0, store.value.dtype, store.value.axes) for store in stores]
    totals = new.loop(ir.Tiles(level.axis, new.index(batch, "start"), new.index(batch, "stop"), batch), zeros, step)
    new.nodes.extend(replace(store, value=total) for store, total in zip(stores, totals, strict=True))
    levels = tuple(replace(level, axis=batch) if other is level else other for other in grid.levels)
    return replace(program, grid=replace(grid, levels=levels, body=tuple(new.nodes)))
