"""Which indices are in range by the bounds of their loops, so that an access needs no test."""

from __future__ import annotations

from tilewheel import ir
from tilewheel.analysis.affine import without_exact_casts
from tilewheel.ir import Axis, Index, Map, Value


class LoopBounds:
    def __init__(self, program: ir.Program) -> None:
        self.levels, self._dims = ir.tile_levels(program), program.dims
        levels = (level for node in ir.walk(program) for level in ir.levels(node))
        self.ranges: dict[Value, ir.Range] = {level.counter: level for level in levels if isinstance(level, ir.Range)}

    def is_within(self, index: Value, extent: Value) -> bool:
        """Whether `index` is in range wherever its lanes are."""
        index = without_exact_casts(index)
        if isinstance(index, Index) and index.part == "lanes" and self._stays_below(index.axis, extent):
            return True
        if self._keeps_its_margins(index, extent):
            return True
        if level := self.ranges.get(index):
            return self.counts_up(level) and self._at_most(level.stop, extent)
        if isinstance(index, Map) and index.op == "mod" and (ir.constant(index.args[1]) or 0) > 0:
            return self._at_most(index.args[1], extent)
        number, size = ir.constant(index), ir.constant(extent)
        return number is not None and size is not None and 0 <= number < size

    def _keeps_its_margins(self, index: Value, extent: Value) -> bool:
        """As `i + 1` does where `i` stops at `extent - 1`."""
        base, shift = with_shift(index)
        level = self.levels.get(base.axis) if isinstance(base, Index) and base.axes else self.ranges.get(base)
        if level is None or base.dtype is not ir.i32 or (isinstance(level, ir.Range) and not self.counts_up(level)):
            return False
        start, (stop, short), (whole, less) = ir.constant(level.start), with_shift(level.stop), with_shift(extent)
        is_sound = stop is whole and whole in self._dims and -ir.MAX_EXTENT < min(short, less) <= max(short, less) <= 0
        return is_sound and start is not None and start + shift >= 0 and short + shift <= less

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
        if isinstance(value, Map) and value.op == "maximum":
            return any(map(self.is_natural, value.args))
        number = ir.constant(value)
        return number is not None and number >= 0

    def _at_most(self, value: Value, extent: Value) -> bool:
        if isinstance(value, Map) and value.op == "minimum":
            return any(self._at_most(arg, extent) for arg in value.args)
        if isinstance(value, Index):
            return self._at_most(value.axis.extent or self.levels[value.axis].stop, extent)
        number, size = ir.constant(value), ir.constant(extent)
        return value is extent or (number is not None and size is not None and number <= size)


def with_shift(value: Value) -> tuple[Value, int]:
    """As another value plus a number."""
    if isinstance(value, Map) and value.op in ("add", "sub") and (number := ir.constant(value.args[1])) is not None:
        base, shift = with_shift(value.args[0])
        return base, shift + (number if value.op == "add" else -number)
    return value, 0
