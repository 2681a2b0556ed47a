"""Where a value can lie in memory so that programs with other tile sizes, or another order of loops, find it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from tilewheel import ir
from tilewheel.analysis import Source
from tilewheel.ir import Axis, Builder, Value
from tilewheel.passes.gradients.draft import Stepped

Cells = Mapping[Source, Value]
"""The axis or counter that indexes each extent."""


def find_cells(
    axes: Sequence[Axis],
    levels: Sequence[Stepped],
    extent_of: Callable[[Value], Value | None],
    witnesses: Iterable[ir.Load | ir.Store],
) -> Cells | None:
    """For a value with these axes, in each step of these levels.

    Args:
        extent_of: An extent that holds the indices below a bound, if one can be had.
        witnesses: Accesses that reach other cells in each step, as the store of an output does. Their indices serve
            where the levels' own bounds do not, such as those of segments that are loaded.
    """
    whole = {axis: extent_of(axis.extent) for axis in axes if axis.extent}
    for found in (_by_bounds(levels, extent_of), *(_by_witness(each, levels, extent_of) for each in witnesses)):
        if found is not None and {each for each in found if isinstance(each, Axis)} == set(axes) - whole.keys():
            cells = {variable: extent for variable, extent in (*found.items(), *whole.items()) if extent}
            if len(cells) == len(found) + len(whole) <= ir.MAX_RANK:
                return cells
    return None


def indices_of(new: Builder, cells: Cells) -> list[Value]:
    return [new.index(variable) if isinstance(variable, Axis) else variable for variable in cells]


def _by_bounds(
    levels: Sequence[Stepped], extent_of: Callable[[Value], Value | None]
) -> dict[Source, Value | None] | None:
    found: dict[Source, Value | None] = {}
    for level in levels:
        start = ir.constant(level.start)
        if isinstance(level, ir.Tiles) and level.parent in found:
            found[level.axis] = found.pop(level.parent)
        elif start is not None and start >= 0 and (isinstance(level, ir.Tiles) or ir.constant(level.step) == 1):
            found[ir.level_variable(level)] = extent_of(level.stop)
        else:
            return None
    return found


def _by_witness(
    access: ir.Load | ir.Store, levels: Sequence[Stepped], extent_of: Callable[[Value], Value | None]
) -> dict[Source, Value | None] | None:
    variables, found = list(map(ir.level_variable, levels)), dict[Source, Value | None]()
    if access.padded if isinstance(access, ir.Store) else access.fill:
        return None
    for index, extent in zip(access.indices, access.memory.extents, strict=True):
        variable = index.axis if isinstance(index, ir.Index) and index.part == "lanes" else index
        if variable in variables:
            found[variable] = extent_of(extent)
        elif not (isinstance(variable, ir.Const) or (isinstance(variable, Axis) and variable.extent)):
            return None
    return {variable: found[variable] for variable in variables if variable in found}
