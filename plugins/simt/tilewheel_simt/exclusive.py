"""Stores to `Exclusive` operands, which a block makes in grid order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewheel import ir

from tilewheel_simt import memory
from tilewheel_simt.cells import Cells
from tilewheel_simt.code import Code
from tilewheel_simt.layout import Layout, Position, Tile, owner_conditions
from tilewheel_simt.scheduling import serial_axes

if TYPE_CHECKING:
    from tilewheel_simt.emitter import Emitter

_MOST_GATHERED_BITS = 6


@dataclass(frozen=True)
class Turns:
    """The loop in which a block runs instances in order."""

    before: Code
    changing: set[ir.Value | ir.Axis]
    is_first: str
    is_last: str
    assigned: set[ir.Memory] = field(default_factory=set)
    """The operands of which every cell is assigned before it is added to, if there is a turn at all."""


def store(emitter: Emitter, node: ir.Store) -> None:
    dtype, repeats = node.memory.dtype, serial_axes(node)
    if emitter.in_threads or (repeats and not dtype.is_float):
        memory.store(emitter, node)
    elif repeats:
        # One thread takes all the positions that may share a cell, one after another.
        layout = emitter.placement.blocked([axis for axis in ir.union_axes(node.indices) if axis not in repeats])
        cells, value = Cells(emitter, node, layout, vectorise=False), emitter.tile(node.value, layout)
        with (
            emitter.when(cells.owner),
            emitter.each(cells.starts, cells.base) as at,
            emitter.when(cells.conditions(at)),
        ):
            old = Tile(dtype, lambda at: f"({cells.line(at)})")
            emitter.assign(cells.line(at), _sum(emitter, old, value).at(at))
    else:
        _add_in_turn(emitter, node, memory.layout_for(emitter, node, [node.value]))


def _sum(emitter: Emitter, *terms: Tile) -> Tile:
    dialect, dtype, wide = emitter.dialect, terms[0].dtype, ir.widen(terms[0].dtype)

    def total(at: Position) -> str:
        widened = [dialect.cast(term.at(at), dtype, wide) for term in terms]
        return dialect.cast(dialect.operation("add", wide, widened), wide, dtype)

    return Tile(dtype, total)


def _add_in_turn(emitter: Emitter, node: ir.Store, layout: Layout) -> None:
    """Adds to cells that no other block touches. If every turn adds to the same few, the sum waits in registers."""
    value, axes, turns = emitter.tile(node.value, layout), ir.union_axes(node.indices), emitter.turns
    assert turns
    grid = emitter.program.grid
    is_alone = {other for other in emitter.hazards.within([grid]) if other.memory is node.memory} == {node}
    is_steady = is_alone and node in grid.body and turns.changing.isdisjoint(node.indices)
    if is_steady and len(emitter.registers(axes, layout)) <= _MOST_GATHERED_BITS:
        with emitter.into(turns.before):
            total = emitter.copy(f"{node.memory.name}_sum", emitter.constant(0, value.dtype), axes, layout)
        emitter.fill(total, _sum(emitter, total, value), axes, layout)
        with emitter.when([turns.is_last]):
            memory.write(emitter, node, layout, total)
    elif value.dtype in (ir.f32, ir.i32, ir.u32) and emitter.schedule.products:
        # An atomic does not wait for the old value, and a product's result leaves no registers to load it into.
        with emitter.when([turns.is_first] * is_steady):
            if is_steady:
                memory.write(emitter, node, layout, value)
                emitter.line("} else {")
            memory.write(emitter, node, layout, value, is_atomic=True)
    else:
        # A thread that holds a copy would race with the owner's write.
        with emitter.when(owner_conditions(layout)):
            memory.write(emitter, node, layout, _sum(emitter, memory.read(emitter, node, layout, "old", None), value))
        return
    if is_steady and emitter.facts.covers(node):
        turns.assigned.add(node.memory)
