"""Compares ways to run the same work. The unit is a term of a dot, and lengths that only the call knows are guessed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewheel import ir
from tilewheel.ir import Axis, Node, Tiles
from tilewheel.passes.gradients.draft import Add, Stepped

_TILE, _ROW, _LENGTH, _COUNT = 128, 512, 4096, 8
_ELEMENTWISE, _STORE = 4, 96
_ADD = 192
"""For each cell. Adding a square tile to memory costs half as much again as the dot that made it."""
_ORDERED_ADD = 64 * _ADD


def cost(steps: Sequence[Node], is_deterministic: bool) -> float:
    def weight(node: Node) -> int:
        if isinstance(node, ir.Store):
            return _STORE if not isinstance(node, Add) else _ORDERED_ADD if is_deterministic else _ADD
        return 1 if isinstance(node, ir.Dot) else _ELEMENTWISE if isinstance(node, ir.Map | ir.Reduce) else 0

    total = 0.0
    for grid in ir.nodes_of(steps, ir.Grid):
        owners = ir.tile_levels([grid])
        for node, around in ir.walk_nested([grid]):
            cells = math.prod(_size(axis, owners) for axis in ir.union_axes((*ir.inputs(node), *ir.results(node))))
            times = math.prod(_steps(level, owners) for region in around for level in ir.levels(region))
            total += weight(node) * cells * times
    return total


def _length(level: Stepped, unknown: int) -> int:
    start, stop = ir.constant(level.start), ir.constant(level.stop)
    return unknown if start is None or stop is None else max(abs(stop - start), 1)


def _size(axis: Axis, owners: Mapping[Axis, Tiles]) -> int:
    return (axis.size or _ROW) if axis.extent else min(axis.size or _TILE, _length(owners[axis], _LENGTH))


def _steps(level: ir.Level, owners: Mapping[Axis, Tiles]) -> float:
    if isinstance(level, Tiles):
        return (_size(level.parent, owners) if level.parent else _length(level, _LENGTH)) / _size(level.axis, owners)
    return _length(level, _COUNT) if isinstance(level, ir.Range) else _COUNT
