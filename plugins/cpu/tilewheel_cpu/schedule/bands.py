"""Finds the accesses whose rows move in bands if they turn out to lie one element apart.

They do in a column-major argument, and in a loop that steps along the rows of a row-major one. Gathering such a row
would take a cache line for each element. A band of them is transposed in registers, all at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import Access, index_inputs, place_of
from tilewheel_cpu.schedule.fusion import Fusion, Nest, Step


@dataclass(frozen=True)
class Band:
    nest: Nest
    access: ir.Load | ir.Store
    rows: Axis | ir.Range
    """An axis of the nest, or the loop whose body holds the nest."""

    @property
    def columns(self) -> Axis:
        return self.nest.axes[-1]

    @property
    def places(self) -> tuple[int, int]:
        """Of its rows and its columns among the access's indices."""
        access, rows = self.access, self.rows
        place = place_of(access, rows) if isinstance(rows, Axis) else access.indices.index(rows.counter)
        return place, place_of(access, self.columns)


def find_bands(
    program: ir.Program, fusion: Fusion, steps: Mapping[ir.Node, Sequence[Sequence[Step]]]
) -> Iterator[Band]:
    accesses = Counter(node.memory for node in ir.walk(program) if isinstance(node, Access))
    bounds = analysis.LoopBounds(program)
    for region, arms in steps.items():
        nests = [
            step for arm in arms for step in arm if isinstance(step, Nest) and step.is_vector and not step.strip_vectors
        ]
        inside = {*ir.bound_inside(region), *(v for block in ir.blocks(region) for n in block for v in ir.results(n))}
        for nest, access in ((each, box) for each in nests for box in _boxes(fusion, each)):
            # A loop's band is read early and written late, which no other access may notice.
            is_unseen = access.memory.mode is ir.Mode.IN or accesses[access.memory] == 1
            match nest.axes, region:
                case (*_, rows, _), _ if rows in ir.union_axes(access.indices):
                    yield Band(nest, access, rows)
                case (_,), ir.Loop(ir.Range() as level) if is_unseen and _steps_along(access, level, inside, bounds):
                    yield Band(nest, access, level)


def _boxes(fusion: Fusion, nest: Nest) -> Iterator[ir.Load | ir.Store]:
    for node in fusion.nodes(nest) if not nest.crossing else ():
        if isinstance(node, ir.Load | ir.Store) and isinstance(node.memory, ir.GlobalOperand):
            is_box = analysis.classify(node).kind is analysis.AccessKind.TENSOR and not node.memory.mode.adds
            if is_box and nest.axes[-1] in ir.union_axes(node.indices):
                yield node


def _steps_along(access: Access, level: ir.Range, inside: set[ir.Value], bounds: analysis.LoopBounds) -> bool:
    """Whether the counter is one of its indices and stays in range, and nothing else of it changes in the loop."""
    if access.indices.count(level.counter) != 1 or ir.constant(level.step) != 1:
        return False
    extent = access.memory.extents[access.indices.index(level.counter)]
    others = (value for index in access.indices if index is not level.counter for value in index_inputs(index))
    return bounds.is_within(level.counter, extent) and inside.isdisjoint(others)
