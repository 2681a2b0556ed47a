"""A schedule: the number of threads, the size of every tile, and the unit of every dot."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewheel import analysis, ir
from tilewheel.backend import MatrixShape
from tilewheel.ir import Axis, Dot

from tilewheel_simt.layout.bits import LANE_BITS, Bit, Layout, log2
from tilewheel_simt.machine import Machine, Unit
from tilewheel_simt.variants.cases import Case
from tilewheel_simt.variants.host import host_expressions

_FEWEST_STEPS = 3


@dataclass(frozen=True)
class Product:
    """A `Dot` as a matrix product. The bits of each group are listed lowest first."""

    dot: ir.Dot
    unit: Unit
    shape: MatrixShape
    a: ir.Value
    """The side that gives the rows, which need not be the left one."""
    b: ir.Value
    rows: tuple[Bit, ...]
    columns: tuple[Bit, ...]
    depth: tuple[Bit, ...]
    layout: Layout
    """Of the result."""


class PlainUnit(Unit):
    """For the dots that no matrix unit takes."""

    shapes = ()

    def shapes_for(self, dot: ir.Dot) -> list[MatrixShape]:
        return [MatrixShape("plain", 1, 1, 1, dot.left.dtype, dot.dtype)]

    def layout(
        self, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], thread_bits: int, whole_rows: bool
    ) -> Layout:
        return plain_layout(rows, columns, thread_bits)


def plain_layout(rows: Sequence[Bit], columns: Sequence[Bit], thread_bits: int) -> Layout:
    # The lowest two bits of both come last, so that a thread's reads are vectors.
    # Neighbouring lanes share what they read of one side or the other, which halves the time that it takes.
    lanes = (*rows[2:3], *columns[2:5], *rows[3:4], *columns[5:6])
    wanted = (*lanes, *rows[4:], *columns[6:], *reversed(rows[:2]), *reversed(columns[:2]))
    return (*wanted, *[None] * thread_bits)[:thread_bits]


@dataclass(frozen=True)
class Schedule:
    program: ir.Program
    machine: Machine
    case: Case
    threads: int
    """That share an instance."""
    sizes: Mapping[Axis, int]
    capacities: Mapping[Axis, int]
    """Powers of two, at least the sizes."""
    vectors: Mapping[Axis, int]
    """The axes along which some access is contiguous, with the number of neighbours that a thread should hold."""
    reduced: frozenset[Axis]
    """The axes along which threads have to meet."""
    products: Mapping[Dot, Product] = field(default_factory=dict)
    pairings: Mapping[ir.Reduce, analysis.Pairing] = field(default_factory=dict)
    """The reductions that are tiled as plain products are."""
    teams: int = 1
    """How many instances a block runs side by side. If several, each has at most a subgroup, and no shared memory."""
    unrolled: Mapping[ir.Level, int] = field(default_factory=dict)
    """For some loops, how many steps' loads are to be on their way at once."""
    resident: int | None = None
    """If set, so many blocks may share all of a multiprocessor's registers, which those loads need."""
    growth: int = 1
    """How many times as many teams the host may give a block, since small blocks start too slowly if they are many."""

    def bits(self, axes: Sequence[Axis]) -> tuple[Bit, ...]:
        """Those of the last axis first."""
        return sum(map(self._own_bits.__getitem__, reversed(axes)), ())

    def widest_vector(self, dtype: ir.DType) -> int:
        return min(self.machine.dialect.widest_vector(dtype), self.case.widest)

    @functools.cached_property
    def _own_bits(self) -> Mapping[Axis, tuple[Bit, ...]]:
        return {axis: tuple((axis, i) for i in range(log2(size))) for axis, size in self.capacities.items()}

    @functools.cached_property
    def _scanned(self) -> set[Axis]:
        """Beside dots, where the cost model has no say in how threads share them."""
        return {node.over for node in ir.nodes_of(self.program, ir.Scan) if self.products}

    def blocked(self, axes: Sequence[Axis], fastest: Axis | None = None) -> Layout:
        """A vector for each thread along one axis, the lanes side by side, and subgroups where they need not meet."""
        count, order = log2(self.threads), sorted(axes, key=lambda axis: (axis is fastest, axis in self.vectors))
        bits, own = self.bits(order), self.bits(order[-1:])
        vector = log2(self.vectors.get(order[-1], 1)) if order else 0
        bits = bits[min(vector, len(own), max(0, len(bits) - count)) :]
        # Threads that take whole stretches of a scan have only their totals to exchange.
        scanned = self._scanned - {*order[-1:]}
        bits = tuple((axis, log2(self.capacities[axis]) - 1 - at if axis in scanned else at) for axis, at in bits)
        subgroups = sorted(bits[LANE_BITS:], key=lambda bit: (bit[0] in self.reduced, bit in own))
        return (*bits[:LANE_BITS], *subgroups, *[None] * count)[:count]

    def has_many_steps(self, level: ir.Tiles) -> bool:
        """Whether it is known to be so long that a copy of its body for full tiles pays."""
        is_classed = host_expressions(self.program).keys() >= set(ir.bounds(level))
        lengths = [n for axis, n in self.case.lengths.items() if is_classed and axis.order == level.axis.order]
        return max([level.axis.typical or 0, *lengths]) >= _FEWEST_STEPS * self.sizes[level.axis]

    def paired(self, pairing: analysis.Pairing) -> Layout:
        return plain_layout(self.bits([pairing.rows]), self.bits([pairing.columns]), log2(self.threads))

    def is_coalesced(self, load: ir.Load, layout: Layout) -> bool:
        """Whether a subgroup that loads in `layout` takes whole 32-byte sectors."""
        axis = self.case.contiguous_axis(load)
        if axis is None or len(self.bits(load.axes)) < 10:
            return True
        return not any(bit in layout[LANE_BITS:] for bit in self.bits([axis])[: log2(32 // load.dtype.bytes)])


def serial_axes(store: ir.Store) -> list[Axis]:
    """The axes along which a store may meet one cell twice."""
    distinct = {form.unit_axis for form in map(analysis.affine, store.indices) if form}
    return [axis for axis in ir.union_axes(store.indices) if axis not in distinct]
