"""Whether stores meet in a cell. Where they cannot, a gradient needs no adding up and no zeroing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tilewheel import analysis, ir
from tilewheel.analysis import Affine, Polynomial, Ranges
from tilewheel.ir import Block, Memory, Value
from tilewheel.passes.gradients.draft import Stepped, Strips

Write = ir.Store | ir.Atomic


class Overlap:
    """For the host's steps, or for one grid."""

    def __init__(self, block: Block, dims: Sequence[Value]) -> None:
        self._dims, self._owners, self._ranges = dims, ir.tile_levels(block), Ranges(block, dims)
        self.sites: dict[Memory, dict[Write, tuple[ir.Region, ...]]] = {}
        """The writes to each memory, with the regions around them."""
        for node, around in ir.walk_nested(block):
            if isinstance(node, Write):
                self.sites.setdefault(node.memory, {})[node] = around

    def is_once(self, memory: Memory, ignored: type[ir.Region] | tuple[()] = ()) -> bool:
        """Whether no cell is written twice, other than from two steps of a region of the `ignored` kind."""
        sites = self.sites.get(memory, {})
        for node, around in sites.items():
            levels = [level for region in around if not isinstance(region, ignored) for level in ir.levels(region)]
            variables = [ir.level_variable(each) if isinstance(each, Stepped) else each for each in levels]
            if not self._told(node, around).issuperset((*variables, *ir.union_axes(node.indices))):
                return False
        return self._are_all_apart(sites)

    def is_reduction(self, memory: Memory) -> bool:
        """Whether instances meet only as they do in a sum over some levels of the grid."""
        sites = self.sites.get(memory, {})
        is_injective = all(self._told(n, around).issuperset(ir.union_axes(n.indices)) for n, around in sites.items())
        return is_injective and self._are_all_apart(sites)

    def _told(self, node: Write, around: Sequence[ir.Region]) -> set[object]:
        """The axes and counters of which two values never reach one cell."""
        told: set[object] = set(node.indices)
        strips = {level.counter for each in around if isinstance(each, Strips) for level in ir.levels(each)}  # type: ignore[union-attr]
        for form in (form for form in map(analysis.affine, node.indices) if form and form.is_linear):
            steps = [(axis, step.constant) for axis, step in form.coefficients.items()]
            if len(steps) != 1 or not steps[0][1]:
                continue
            axis: ir.Axis | None = steps[0][0]
            offsets = {strip for value in form.offset.values for strip in strips.intersection(ir.inputs(value))}
            if not all(map(self._is_fixed, form.offset.values)) and not (offsets and len(form.offset.values) == 1):
                continue
            told |= offsets
            while axis is not None:
                told.add(axis)
                axis = self._owners[axis].parent if axis in self._owners else None
        return told

    def _is_fixed(self, value: Value) -> bool:
        """Whether it is made of Dims and constants alone."""
        if isinstance(value, ir.Map):
            return all(map(self._is_fixed, value.args))
        return isinstance(value, ir.Const) or value in self._dims

    def _are_all_apart(self, sites: Iterable[Write]) -> bool:
        pairs = itertools.combinations(sites, 2)
        return all(any(map(self._are_apart, left.indices, right.indices)) for left, right in pairs)

    def _are_apart(self, left: Value, right: Value) -> bool:
        x, y = self._ranges.of(left), self._ranges.of(right)
        if x.high < y.low or y.high < x.low:
            return True
        first, second = analysis.affine(left), analysis.affine(right)
        if not (first and second and first.is_linear and second.is_linear):
            return False
        if not all(map(self._is_fixed, (*first.offset.values, *second.offset.values))):
            return False
        return any(_separations(first, second)) or any(_separations(second, first))


def _separations(first: Affine, second: Affine) -> Iterator[bool]:
    """Ways for two indices to differ: one starts where the other ends, or they take turns."""
    gap = second.offset - first.offset
    steps = {step.constant for form in (first, second) for step in form.coefficients.values()}
    if len(steps) == 1 and (step := steps.pop()) and gap.constant is not None:
        yield gap.constant % step != 0
    if first.unit_axis and first.unit_axis.extent and second.unit_axis and second.unit_axis.extent:
        yield (gap - Polynomial.of(first.unit_axis.extent)).constant == 0
