"""Which indices are in range by the bounds of their loops, so that an access needs no test."""

from __future__ import annotations

from tilewheel import ir
from tilewheel.analysis.affine import without_exact_casts
from tilewheel.ir import Axis, Index, Map, Value


class LoopBounds:
    def __init__(self, program: ir.Program) -> None:
        self.levels = ir.tile_levels(program)
        levels = (level for node in ir.walk(program) for level in ir.levels(node))
        self.ranges: dict[Value, ir.Range] = {level.counter: level for level in levels if isinstance(level, ir.Range)}

    def is_within(self, index: Value, extent: Value) -> bool:
        """Whether `index` is in range wherever its lanes are."""
        index = without_exact_casts(index)
        if isinstance(index, Index) and index.part == "lanes":
            return self._stays_below(index.axis, extent)
        if level := self.ranges.get(index):
            return self.counts_up(level) and self._at_most(level.stop, extent)
        if isinstance(index, Map) and index.op == "mod" and (ir.constant(index.args[1]) or 0) > 0:
            return self._at_most(index.args[1], extent)
        number, size = ir.constant(index), ir.constant(extent)
        return number is not None and size is not None and 0 <= number < size

    def counts_up(self, level: ir.Range) -> bool:
        return (ir.constant(level.step) or 0) > 0 and self.is_natural(level.start)

    def _stays_below(self, axis: Axis, extent: Value) -> bool:
        if axis.extent:
            return self._at_most(axis.extent, extent)
        return self.is_natural(self.levels[axis].start) and self._at_most(self.levels[axis].stop, extent)

    def is_natural(self, value: Value) -> bool:
        """Whether it is never negative."""
        if isinstance(value, Index):
            return bool(value.axis.extent) or self.is_natural(self.levels[value.axis].start)
        number = ir.constant(value)
        return number is not None and number >= 0

    def _at_most(self, value: Value, extent: Value) -> bool:
        if isinstance(value, Map) and value.op == "minimum":
            return any(self._at_most(arg, extent) for arg in value.args)
        if isinstance(value, Index):
            return self._at_most(value.axis.extent or self.levels[value.axis].stop, extent)
        number, size = ir.constant(value), ir.constant(extent)
        return value is extent or (number is not None and size is not None and number <= size)
