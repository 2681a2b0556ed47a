"""Puts all axes in one order. Tiles are stored in it, loops nest in it, and the last axis of each is vectorised."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import Access, direct_form, line_along
from tilewheel_cpu.analysis.costs import guessed_cycles

_SHORT_RECORD = 4
"""Fields of records up to this long are picked out one at a time, which is quicker than a transposition."""
_CLEAR_GAIN = 0.75
"""The guesses must favour another order than that of memory by this much."""


class Layout:
    def __init__(self, axes: Sequence[Axis], wishes: Iterable[tuple[Axis, Axis]]) -> None:
        """Each wish is a pair (outer, inner). Where they conflict, the earlier one wins."""
        inner: dict[Axis, list[Axis]] = defaultdict(list)
        for first, second in wishes:
            if second not in inner[first] and first not in analysis.reached(inner, [second]):
                inner[first].append(second)
        self._ranks: dict[Axis, int] = {}
        self._has_crossings = True

        def place(axis: Axis) -> None:
            if axis not in self._ranks:
                for other in reversed(ir.ordered(inner[axis])):
                    place(other)
                self._ranks[axis] = -len(self._ranks)

        for axis in reversed(axes):
            place(axis)

    def sorted(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """Outermost first."""
        return tuple(sorted(set(axes), key=self._ranks.__getitem__))

    def vector_axis(self, axes: Iterable[Axis]) -> Axis:
        return max(axes, key=self._ranks.__getitem__)

    def without_crossings(self) -> Layout:
        """Its loads take no tiles. They move in bands if the launch finds that they lie across the lanes."""
        other = copy.copy(self)
        other._has_crossings = False
        return other

    def crossing(self, node: ir.Node) -> Axis | None:
        """For a load that must be transposed, the axis along which it lies in memory."""
        if not (self._has_crossings and isinstance(node, ir.Load)) or len(node.axes) < 2 or node.dtype is ir.boolean:
            return None
        form, last = direct_form(node.indices[-1]), self.sorted(node.axes)[-1]
        axis = form.unit_axis if form else None
        if axis and axis.size is not None and axis.size <= _SHORT_RECORD:
            return None
        return axis if axis and axis is not last and line_along(node, axis) and line_along(node, last) else None

    def __contains__(self, axis: Axis) -> bool:
        return axis in self._ranks


def choose_layout(program: ir.Program) -> Layout:
    """The order of memory, unless it costs less with one axis moved innermost or outermost.

    That takes transpositions or gathers, which pay where what is loaded is used many times, as between pairs of
    points, or where the last axis is too short to fill a vector.
    """
    axes, wishes = ir.union_axes(ir.nodes_of(program, ir.Value)), list(_wishes(program))
    usual = Layout(axes, wishes)
    if len(axes) < 2 or ir.nodes_of(program, ir.Dot):
        return usual
    inward = [[(other, axis) for other in axes if other is not axis] for axis in axes]
    moves = [*inward, *([(inner, outer) for outer, inner in pairs] for pairs in inward)]
    costs = {usual: _CLEAR_GAIN * guessed_cycles(program, usual.vector_axis)}
    for layout in (Layout(axes, [*move, *wishes]) for move in moves):
        costs[layout] = guessed_cycles(program, layout.vector_axis)
    return min(costs, key=costs.__getitem__)


def _wishes(program: ir.Program) -> Iterator[tuple[Axis, Axis]]:
    """Pairs (outer, inner). Stores come first; a dot reads its sides in either order, so those come last."""
    nodes = list(ir.walk(program))
    dots = [node for node in nodes if isinstance(node, ir.Dot)]
    sides = {analysis.without_exact_casts(side) for dot in dots for side in (dot.left, dot.right)}

    def in_memory_order(accesses: Iterable[Access]) -> Iterator[tuple[Axis, Axis]]:
        for access in accesses:
            yield from _pairs([index.axes for index in access.indices])

    yield from in_memory_order(node for node in nodes if isinstance(node, ir.Store))
    for dot in dots:
        left, right = set(dot.left.axes), set(dot.right.axes)
        yield from _pairs([ir.ordered(axes) for axes in (left & right - {dot.over}, left - right, right - left)])
    yield from in_memory_order(node for node in nodes if isinstance(node, ir.Load) and node not in sides)
    yield from in_memory_order(node for node in nodes if isinstance(node, ir.Load) and node in sides)


def _pairs(groups: Sequence[Sequence[Axis]]) -> Iterator[tuple[Axis, Axis]]:
    for outer, inner in reversed(list(itertools.combinations(groups, 2))):
        yield from itertools.product(outer, inner)
