"""The classes of calls that each get a kernel: by alignment, by the length of a row, and by a product's rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewheel import analysis, ir
from tilewheel.ir import Axis
from tilewheel.passes import stream_axes, unbounded_axes

from tilewheel_simt.machine import Machine
from tilewheel_simt.variants.host import host_expressions, instance_count

AccessNode = ir.Load | ir.Store | ir.Atomic

MOST_HELD = 16384
"""Elements of one tile, in a program without dots. As a target's limit "held_elements", longer rows go to scratch."""
_FEW_ROWS, _LAYER, _VECTOR_BYTES = 8, 4096, 16


@dataclass(frozen=True)
class Case:
    """The calls that one kernel is made for."""

    is_aligned: bool = False
    """Whether the kernel may ask for aligned addresses, strides and extents, where that lets it move vectors."""
    limits: Mapping[Axis, int] = field(default_factory=dict)
    """The most that each whole axis of run-time extent can be."""
    transposed: frozenset[ir.Memory] = frozenset()
    """Operands that are contiguous along their last dimension but one."""
    single: Axis | None = None
    """A tile axis that has so few elements that one tile takes all, and no dot is a matrix product."""
    conditions: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()
    """More conditions, which do not set its class apart, but leave some calls of it to later kernels."""
    long_axis: Axis | None = None
    """A streamed whole axis that is long. Accesses along it may ask for a stride of 1."""
    dense_axis: Axis | None = None
    """A whole axis that is held, and along which accesses may ask for the same."""
    is_dense: bool = False
    """Whether any access may ask for a stride of 1."""
    lengths: Mapping[Axis, int] = field(default_factory=dict)
    """How long some axes typically are, for the cost model."""
    least_share: float = 0
    """Of the typical number of instances, that its conditions let a call have."""
    parts: int = 96
    """How many a split typically has."""
    tiles: int = 0
    """If a split's tiles of one row are widened, how many instances are then typical."""
    is_optional: bool = False
    """Whether it is to have a kernel only if the next longer class's would be slower."""
    packed: frozenset[ir.Memory] = frozenset()
    """Operands whose last dimension stands for two of the caller's."""
    streamed_row: Axis | None = None
    """A whole axis of which short lengths have cases of their own."""
    has_short_loops: bool = False
    """Whether the loops that `lengths` leaves open are short."""
    reruns: bool = False
    """Whether a loop that carries a streamed axis runs again for each tile of it."""
    combined: tuple[ir.Memory, ...] = ()
    """Operands whose adds a block sums in a table, over several instances."""
    widest: int = _VECTOR_BYTES
    """The most elements of a vector."""

    @property
    def has_ragged_rows(self) -> bool:
        """Whether its calls are likely to have rows that start anywhere in a sector."""
        return not self.is_aligned or self.widest < _VECTOR_BYTES

    def dimension(self, memory: ir.Memory) -> int:
        """The one along which `memory` is taken to be contiguous."""
        return len(memory.shape) - 1 - (memory in self.transposed)

    def is_long(self, axis: Axis | None) -> bool:
        """Whether `axis` is one of the tile axes that stream the long one."""
        return axis is not None and self.long_axis is not None and axis.order == self.long_axis.order

    def writes_long(self, program: ir.Program) -> bool:
        """Whether the program stores along the long axis, for which it usually reads that a second time."""
        return any(self.is_long(self.contiguous_axis(store)) for store in ir.nodes_of(program, ir.Store))

    def contiguous_axis(self, access: AccessNode) -> Axis | None:
        if not access.indices:
            return None
        index = access.indices[self.dimension(access.memory)]
        form = analysis.affine(index)
        steady = [axis for axis, step in form.coefficients.items() if step.constant == 1] if form else []
        return max(steady or index.axes, key=lambda axis: axis.order, default=None)


def is_open(axis: Axis) -> bool:
    """Whether its tiles may have any size. A split's choice of one row does not bind a transposed case."""
    return axis.size is None or axis.size == axis.typical == 1


def main_accesses(program: ir.Program) -> list[AccessNode]:
    """Those that move with the most levels and axes, and so with the most bytes."""
    dependence = analysis.Dependence(program)
    counters = {level.counter for node in ir.walk(program) for level in ir.levels(node) if isinstance(level, ir.Range)}
    ranks = {
        node: len(ir.union_axes(node.indices)) + len(counters & dependence.of(node.indices))
        for node in ir.accesses(program)
        if node.indices and isinstance(node.memory, ir.GlobalOperand) and not analysis.is_flag(program, node)
    }
    return [node for node, rank in ranks.items() if rank == max(ranks.values())]


def dot_cases(program: ir.Program) -> list[Case]:
    """The aligned cases of a program with dots: one, or a few sizes if it carries an axis of run-time extent."""
    unbounded = unbounded_axes(program)
    _, held = stream_axes(program, unbounded)
    return [
        Case(True, {axis: most for axis in unbounded if axis in held}) for most in ((64, 128, 256) if held else (0,))
    ]


def has_whole_lines(program: ir.Program) -> bool:
    """Whether every row has a fixed length of whole vectors, so that all dense calls are aligned. Tables need not."""
    lines = [node for node in ir.accesses(program) if isinstance(node.memory, ir.GlobalOperand) and node.indices]
    lines = [node for node in lines if len(ir.union_axes(node.indices)) > node.memory.dtype.is_integer]
    lengths = ((ir.constant(node.memory.extents[-1]) or 1) * node.memory.dtype.bytes for node in lines)
    return all(length % _VECTOR_BYTES == 0 for length in lengths)


def fills_plain_tiles(program: ir.Program, machine: Machine) -> tuple[str, ...]:
    """The conditions that a call has more than half a tile of rows, where no matrix unit makes the rest cheap."""
    dots, host = ir.nodes_of(program, ir.Dot), host_expressions(program)
    if any(unit.shapes_for(dot) for dot in dots for unit in machine.units):
        return ()
    levels = [x for x in program.grid.levels if isinstance(x, ir.Tiles) and host.keys() >= set(ir.bounds(x))]
    levels = [x for x in levels if x.axis.size is None and all(x.axis in dot.axes for dot in dots)]
    rows = [x for x in levels if not any(x.axis in dot.left.axes and x.axis in dot.right.axes for dot in dots)]
    return tuple(f"{machine.blocking.rows // 2 + 1} <= {instance_count([level], host, {})}" for level in rows[:1])


def turnable_loads(program: ir.Program) -> list[ir.Load]:
    """The sides of a program's only dot that a caller may well pass transposed: `a @ b.T` is as usual as `a @ b`."""
    dots = ir.nodes_of(program, ir.Dot)
    return _turnable_sides(dots) if len(dots) == 1 else []


def _turnable_sides(dots: Sequence[ir.Dot]) -> list[ir.Load]:
    sides = (analysis.without_exact_casts(side) for dot in dots for side in (dot.left, dot.right))
    return [
        side
        for side in sides
        if isinstance(side, ir.Load) and analysis.is_copy(side) and side.dtype.is_float and side.dtype.bits >= 16
        if len(side.indices) <= 3 and len(side.axes) == 2 and all(index.axes for index in side.indices[-2:])
        if analysis.classify(side).kind is analysis.AccessKind.TENSOR
    ]


def unpacks(program: ir.Program) -> bool:
    """Whether a side of a dot comes from integers that each hold several of its elements."""
    dependence = analysis.Dependence(program)
    return any(
        form and form.coefficients and 1 < form.divisor <= load.dtype.bits
        for dot in ir.nodes_of(program, ir.Dot)
        for side in (dot.left, dot.right)
        for load in dependence.of([side])
        if isinstance(load, ir.Load) and load.dtype.is_integer and load.axes == side.axes
        for form in map(analysis.affine, load.indices)
    )


def thin_cases(program: ir.Program, machine: Machine, has_own_products: bool) -> Iterator[Case]:
    """A product with a few rows is bound by reading the other side, which sums in registers do best."""
    dots, host = ir.nodes_of(program, ir.Dot), host_expressions(program)
    has_unit = any(unit.shapes_for(dot) for dot in dots if dot.left.dtype.bits < 32 for unit in machine.units)
    is_beyond_sums = analysis.is_chained(program) or (has_own_products and unpacks(program))
    if not dots or dot_cases(program)[0].limits or (has_unit and is_beyond_sums):
        return
    for level in program.grid.levels:
        if not isinstance(level, ir.Tiles) or level.axis.size is not None:
            continue
        if {level.start, level.stop} <= host.keys() and all(analysis.is_thin(dot, level.axis) for dot in dots):
            sides = _turnable_sides(dots) * (not analysis.is_chained(program))
            others = frozenset(load.memory for load in sides if level.axis not in load.axes)
            lengths = {axis: _LAYER for dot in dots for axis in (*dot.axes, dot.over)}
            for rows in (1,) if has_unit else (1, _FEW_ROWS):
                is_few = f"{instance_count([level], host, {})} <= {rows}"
                for turned in dict.fromkeys([frozenset(), others]):
                    yield Case(True, {}, turned, level.axis, (is_few,), lengths=lengths | {level.axis: rows})
            return


def general_case(program: ir.Program, limits: Mapping[Axis, int]) -> Case:
    """With those of `limits` that running loops again does not lift."""
    held = stream_axes(program, unbounded_axes(program), reruns=True)[1] if limits else set()
    if held >= limits.keys():
        return Case(False, limits)
    return Case(False, {axis: most for axis, most in limits.items() if axis in held}, reruns=True)
