"""Which layouts the compute kernel can make from a value's own, so that no mover copies it element by element."""

from __future__ import annotations

from tilewheel.ir import Load, Value

from tilewheel_tensix.chips import TILE
from tilewheel_tensix.lowering.draft import Draft, Position
from tilewheel_tensix.lowering.layout import Layout
from tilewheel_tensix.lowering.movement import moves_as_box, moves_by_rows
from tilewheel_tensix.vector import shuffles
from tilewheel_tensix.vector.isa import WHOLE_TILE, Routine


def source_layout(draft: Draft, value: Value, layout: Layout) -> Layout | None:
    """The layout in which `value` comes about, if `layout` is another that has no further axes."""
    if draft.sweep != WHOLE_TILE:
        return None
    own = draft.layouts.of(value)
    if isinstance(value, Load):
        if layout.columns and moves_by_rows(value, layout):
            return None
        if not (len(own.axes) > len(layout.axes) > 0 and moves_as_box(value, own)):
            own = layout.transposed
        if not (own.columns and moves_by_rows(value, own)):
            return None
    return own if own != layout and all(axis in own for axis in layout.axes) else None


def position_in(source: Layout, at: Position) -> Position:
    """The tile of that layout in which the one `at` lies."""
    dropped = {axis: at.steps[axis] // TILE for axis in source.axes if axis not in at.layout}
    return Position(source, {**at.steps, **dropped})


def routines(source: Layout, at: Position, register: int) -> list[Routine]:
    """They turn that tile into the one `at`."""
    found = [
        shuffles.repeat(register, axis is source.rows, at.steps[axis] % TILE)
        for axis in source.axes
        if axis not in at.layout
    ]
    if source.only(at.layout.axes) == at.layout:
        return found
    if len(at.layout.axes) == 2:
        return list(shuffles.transpose(register))
    return [*found, shuffles.repeat(register, at.layout.rows is None, None)]
