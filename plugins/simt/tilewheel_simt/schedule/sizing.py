"""Gives sizes to the tile axes that a program leaves open."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.backend import MatrixShape
from tilewheel.ir import Axis, Dot, Value

from tilewheel_simt.layout.bits import LANE_BITS, log2
from tilewheel_simt.machine import Blocking, Machine, Unit
from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.tiling import PlainUnit, Product, Schedule, serial_axes
from tilewheel_simt.variants.cases import Case, main_accesses

_SERIAL_SIZE = 8
_ELEMENTS_BESIDE_DOTS, _CHECKS_BESIDE_DOTS = 32, 4
_PAIRED_THREADS, _PAIRED_BYTES = 128, 128
_LARGE = 1 << 10


def sides(dot: Dot, program: ir.Program) -> tuple[Value, Value]:
    """The side that gives the rows, then the other. Units take the first from registers, and keep it longest."""
    outer = {level.axis for level in program.grid.levels if isinstance(level, ir.Tiles)}

    def rank(side: Value) -> tuple[bool, bool]:
        return not outer.isdisjoint(set(side.axes) - {dot.over}), not analysis.is_copy(side)

    return (dot.right, dot.left) if rank(dot.right) > rank(dot.left) else (dot.left, dot.right)


def _own_axes(side: Value, other: Value) -> list[Axis]:
    return [axis for axis in side.axes if axis not in other.axes]


def _checking_axes(program: ir.Program) -> list[Axis]:
    """Of the loops that only check indices. Without vectors, each check of a thread is a branch to compile."""
    return [
        loop.over.axis
        for loop in ir.nodes_of(program, ir.Loop)
        if isinstance(loop.over, ir.Tiles) and not loop.carries
        if all(analysis.is_flag(program, node) for node in ir.nodes_of(loop.body, ir.Store, ir.Atomic, ir.Print))
        if all(set(node.axes) <= {loop.over.axis} for node in ir.nodes_of(loop.body, Value))
    ]


class Sizer:
    """Knows the sizes that are given, and makes a schedule of any choice for the others."""

    def __init__(self, program: ir.Program, machine: Machine, case: Case) -> None:
        self.program, self.machine, self.case = program, machine, case
        self.levels, stores = ir.tile_levels(program), ir.nodes_of(program, ir.Store)
        self.shapes = [*passes.tile_shapes(program), *(ir.union_axes(store.indices) for store in stores)]
        self.used = tuple(dict.fromkeys(axis for axes in self.shapes for axis in axes))
        given = {axis: case.limits.get(axis, axis.size) for axis in (*self.used, *self.levels)}
        self.sizes = {axis: size for axis, size in given.items() if size is not None}
        self.sizes |= {case.single: case.lengths[case.single]} if case.single else {}
        self.padded: dict[Axis, int] = {}
        self.limits = {axis: self.longest(axis) for axis in self.used if axis not in self.sizes}
        """The open axes, and the size past which each gains nothing."""
        for store in stores:
            if store.memory.mode is ir.Mode.EXCLUSIVE and store.memory.dtype.is_float:
                self.limits |= {x: min(self.limits[x], _SERIAL_SIZE) for x in serial_axes(store) if x in self.limits}
        self.fewest_threads = 1 << log2(max(ir.thread_counts(program), default=1))
        self._reduced = frozenset(
            x for node in ir.nodes_of(program, ir.Reduce, ir.Fold, ir.Sort) for x in ir.crossed(node)
        )
        self.vectors: Mapping[Axis, int] = {}
        self.vectors = self._vectors()

    def capacity(self, axis: Axis) -> int:
        return self.padded.get(axis) or 1 << log2(self.sizes.get(axis, 1))

    def elements(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.capacity, axes))

    def longest(self, axis: Axis) -> int:
        """A length that no tile along `axis` can exceed."""
        level = self.levels[axis]
        if level.parent:
            return self.sizes.get(level.parent) or self.longest(level.parent)
        start, stop = ir.constant(level.start), ir.constant(level.stop)
        return ir.MAX_EXTENT if start is None or stop is None else stop - start

    def schedule(self, threads: int, chosen: Mapping[Axis, int], teams: int = 1, growth: int = 1) -> Schedule:
        sizes = {**self.sizes, **chosen}
        for axis in reversed(list(self.levels)):
            if axis not in sizes:
                inner = [sizes[child] for child, level in self.levels.items() if level.parent is axis]
                sizes[axis] = min(8 * max(inner, default=256), 1 << 30)
        capacities = {axis: self.padded.get(axis) or 1 << log2(size) for axis, size in sizes.items()}
        given = self.program, self.machine, self.case
        return Schedule(*given, threads, sizes, capacities, self.vectors, self._reduced, teams=teams, growth=growth)

    def roomy(self) -> Schedule:
        """One that shows what holds of any schedule whose open tiles are large enough."""
        return self.schedule(ir.SUBGROUP_SIZE, dict.fromkeys(self.limits, _LARGE))

    def _vectors(self) -> dict[Axis, int]:
        case, dialect, facts = self.case, self.machine.dialect, Facts(self.roomy())
        vectors: dict[Axis, int] = {}
        most: dict[Axis, int] = {}
        main = [] if ir.nodes_of(self.program, Dot) else main_accesses(self.program)
        for node in ir.accesses(self.program):
            if (axis := case.contiguous_axis(node)) is None or analysis.is_flag(self.program, node):
                continue
            is_loose = case.is_long(axis) and bool(dialect.address)
            is_vector = (case.is_aligned or is_loose) and not (isinstance(node, ir.Atomic) or axis.counts_parts)
            width = facts.schedule.widest_vector(node.memory.dtype) if is_vector else 1
            vectors[axis] = max(width, vectors.get(axis, 1))
            # Neighbours that a thread holds and cannot move at once would spread each access over many lines.
            if node in main and isinstance(node, ir.Store) and node.memory.mode is ir.Mode.ACCUMULATE:
                most[axis] = min(most.get(axis, _LARGE), dialect.widest_accumulation(node.memory.dtype))
            elif node in main and is_loose:
                most[axis] = min(most.get(axis, _LARGE), width)
            elif node in main and facts.is_never_vector(node, axis):
                most[axis] = 1
        return {axis: min(width, most.get(axis, width)) for axis, width in vectors.items()}

    def around_dots(self, blocking: Blocking) -> Schedule:
        """For a program with dots, whose tiles follow from `blocking`."""
        dots = ir.nodes_of(self.program, Dot)
        units, threads = self._size_dots(dots, blocking), max(self.fewest_threads, blocking.threads)
        for axis in _checking_axes(self.program) * (not self.case.is_aligned):
            self._share([axis], threads * _CHECKS_BESIDE_DOTS)
        self._size_others(threads * _ELEMENTS_BESIDE_DOTS)
        result, later = self.schedule(threads, {}), analysis.Dependence(self.program).on(dots)
        whole_rows = any(node.source in later for node in ir.nodes_of(self.program, ir.Reduce))
        whole_rows |= analysis.is_chained(self.program)
        products = {}
        for dot, (unit, shape) in units.items():
            a, b = sides(dot, self.program)
            rows, columns = result.bits(_own_axes(a, b)), result.bits(_own_axes(b, a))
            layout = unit.layout(shape, rows, columns, log2(threads), whole_rows)
            own = unit.narrowed(shape, 1 << len(set(columns) - set(layout[LANE_BITS:])))
            products[dot] = Product(dot, unit, own, a, b, rows, columns, result.bits([dot.over]), layout)
        return replace(result, products=products)

    def around_pairings(self) -> Schedule:
        """Each thread takes 8 × 4 pairs, and a step takes a line of the cache from each row."""
        found = analysis.pairings(self.program)
        widest = max(side.dtype.bytes for each in found for side in each.sides)
        self.sizes |= dict.fromkeys(ir.union_axes(each.reduction for each in found), 1)
        self.sizes |= dict.fromkeys((found[0].rows, found[0].columns), passes.PAIRED_TILE)
        self.sizes[found[0].depth] = _PAIRED_BYTES // max(widest, 4)
        self._size_others((threads := min(_PAIRED_THREADS, self.machine.max_threads)) * _ELEMENTS_BESIDE_DOTS)
        return replace(self.schedule(threads, {}), pairings={each.reduction: each for each in found})

    def _share(self, axes: Sequence[Axis], elements: int) -> None:
        """Sizes those of `axes` that are open, so that together they have about `elements`."""
        free = [axis for axis in reversed(axes) if axis not in self.sizes]
        self.sizes |= dict.fromkeys(free, 1)
        while free := [axis for axis in free if self.sizes[axis] < self.longest(axis)]:
            for axis in free:
                if self.elements(axes) >= elements:
                    return
                self.sizes[axis] *= 2

    def _size_dots(self, dots: list[Dot], blocking: Blocking) -> dict[Dot, tuple[Unit, MatrixShape]]:
        pairs = [sides(dot, self.program) for dot in dots]
        for dot in dots:
            self._share([axis for axis in dot.axes if axis in dot.left.axes and axis in dot.right.axes], 1)
        for a, b in pairs:
            self._share(_own_axes(a, b), blocking.rows)
            self._share(_own_axes(b, a), blocking.columns)
        for dot in dots:
            self._share([dot.over], max(8, 2 * blocking.depth // dot.left.dtype.bytes))
        units = {}
        for dot, (a, b) in zip(dots, pairs, strict=True):
            groups = _own_axes(a, b), _own_axes(b, a), [dot.over]
            units[dot] = _, shape = self._unit(dot, *groups[:2])
            for axes, least in zip(groups, (shape.m, shape.n, shape.k), strict=True):
                if (elements := self.elements(axes)) < least:
                    self.padded[axes[-1]] = self.capacity(axes[-1]) * least // elements
        return units

    def _unit(self, dot: Dot, rows: list[Axis], columns: list[Axis]) -> tuple[Unit, MatrixShape]:
        def area(shape: MatrixShape) -> int:
            return max(shape.m, self.elements(rows)) * max(shape.n, self.elements(columns))

        has_batch = self.elements(dot.axes) > self.elements(rows + columns)
        unit = next(unit for unit in (*self.machine.units * (not has_batch), PlainUnit()) if unit.shapes_for(dot))
        return unit, min(unit.shapes_for(dot), key=area)

    def _size_others(self, budget: int) -> None:
        """The smallest grows first, and of equals one that is contiguous."""
        free = sorted((axis for axis in self.limits if axis not in self.sizes), key=lambda x: x not in self.vectors)
        self.sizes |= dict.fromkeys(free, 1)

        def fits(axis: Axis) -> bool:
            largest = max(self.elements(shape) for shape in self.shapes if axis in shape)
            return self.sizes[axis] < self.limits[axis] and 2 * largest <= budget

        while axis := next(filter(fits, sorted(free, key=self.sizes.__getitem__)), None):
            self.sizes[axis] *= 2
