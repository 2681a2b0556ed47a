"""Finds the accesses whose rows move in bands if their argument turns out to be column-major.

Gathering such a row would take a cache line for each element. A band of rows is transposed in registers, all at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis

from tilewheel_cpu.fusion import Fusion, Nest
from tilewheel_cpu.layout import place_of


@dataclass(frozen=True)
class Band:
    access: ir.Load | ir.Store
    rows: Axis
    columns: Axis

    def condition(self, program: ir.Program) -> str:
        """Whether the strides call for it, in C."""
        tensor = f"&call->operands[{program.operands.index(self.access.memory)}]"
        return f"is_column_major({tensor}, {place_of(self.access, self.rows)}, {place_of(self.access, self.columns)})"


def find_bands(fusion: Fusion, nest: Nest) -> Iterator[Band]:
    if not nest.is_vector or nest.crossing or len(nest.axes) < 2:
        return
    *_, rows, columns = nest.axes
    for node in fusion.nodes(nest):
        if isinstance(node, ir.Load | ir.Store) and isinstance(node.memory, ir.GlobalOperand):
            is_box = ir.classify(node).kind is ir.AccessKind.TENSOR and not node.memory.mode.adds
            if is_box and {rows, columns} <= set(ir.union_axes(node.indices)):
                yield Band(node, rows, columns)
