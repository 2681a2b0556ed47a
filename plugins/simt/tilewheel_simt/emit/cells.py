"""The addresses that an access touches, and the conditions under which it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import bare

from tilewheel_simt.dialect.spelling import Space
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import (
    THREAD,
    Bit,
    Layout,
    Position,
    log2,
    owner_conditions,
    spread,
    thread_position,
)
from tilewheel_simt.schedule.facts import runs_along
from tilewheel_simt.variants.cases import AccessNode


def stride_name(names: ir.Names, memory: ir.Memory, dimension: int | None) -> str:
    """For None, the stride between the parts of an `Exclusive` operand."""
    return f"{names.of(memory).removesuffix('_')}_{'part' if dimension is None else f'stride{dimension}'}"


class Cells:
    """The cells that one access touches in one layout, a vector at a time."""

    def __init__(self, emitter: Values, access: AccessNode, layout: Layout, widest: int | None = None) -> None:
        self.emitter, self.access, self.layout = emitter, access, layout
        self.memory = memory = access.memory
        self.space = Space.SHARED if isinstance(memory, ir.Shared) else Space.GLOBAL
        axes = ir.union_axes(access.indices)
        self.repeats = tuple(bit for bit in emitter.facts.repeats(access) if bit not in layout)
        registers = emitter.registers(axes, (*layout, *self.repeats))
        self.vector: tuple[Bit, ...] = ()
        self.is_loose = False
        """Whether a vector may be unaligned or partly out of range, so that each has to be tested."""
        self.is_backward = False
        """Whether a vector holds its elements from last to first."""
        self.shift = 0
        """How many elements before the wanted ones an aligned vector starts."""
        self.step = 1
        """How many cells apart a vector's elements are. They then lie in that many lines."""
        self.unit_dimension: int | None = None
        """The one whose stride is known to be 1."""
        if isinstance(memory, ir.GlobalOperand) and access.indices:
            self._ask_for_contiguity(memory, registers, widest)
        self.starts = [bit for bit in registers if bit not in self.vector]
        self.indices = [emitter.tile(index, layout) for index in access.indices]
        self._bases = [self._base(index) for index in access.indices]
        self.inside = emitter.inside(axes)
        may_overshoot = self.shift and emitter.facts.overshoots(access) and not emitter.full.issuperset(axes)
        self.bounds = {
            dimension: emitter.scalar(extent)
            for dimension, (index, extent) in enumerate(zip(access.indices, memory.extents, strict=True))
            if not emitter.facts.is_within(index, extent) or (self.shift and dimension == self.unit_dimension)
            if (index, extent) not in emitter.margins.in_range or (may_overshoot and dimension == self.unit_dimension)
        }

    def _base(self, index: ir.Value) -> Callable[[Position], str]:
        """In 64 bits, so that the compiler can share the address of a cell with those of its neighbours."""
        emitter = self.emitter
        base, offset = emitter.facts.peeled(emitter.margins.without_clamps(index))
        tile, shift = (
            emitter.tile(base, self.layout),
            emitter.scalar(offset) if isinstance(offset, ir.Value) else offset,
        )
        if not (emitter.margins is emitter.plan.margins and isinstance(base, ir.Index) and base.axes):
            return lambda at: f"((i64){tile.at(at)} + {shift})" if shift else tile.at(at)
        # It also sees then that one cell is another's at a different shift.
        own = emitter.registers(base.axes, self.layout)

        def split(at: Position) -> str:
            first, ahead = (
                tile.at({**at, **dict.fromkeys(own, 0)}),
                emitter.lane(base.axis, {bit: at[bit] for bit in own}),
            )
            return f"((i64){first} + {shift} + {ahead})"

        return split

    def _ask_for_contiguity(self, memory: ir.GlobalOperand, registers: Sequence[Bit], most: int | None) -> None:
        """Takes the widest vector for which the host can vouch, or else what the case allows without it."""
        emitter, case = self.emitter, self.emitter.schedule.case
        axis, dimension = case.contiguous_axis(self.access), case.dimension(memory)
        is_fast = (case.is_aligned or case.is_dense) and not analysis.is_flag(emitter.program, self.access)
        # A side of a dot may well be transposed, and a small operand's stride does not matter.
        if (
            is_fast and not emitter.schedule.products and self.access in emitter.plan.main_accesses
        ) or memory in case.packed:
            self._ask_for_unit_stride(memory)
        if axis is None or axis.counts_parts:
            return
        widest = emitter.vector_bits(memory.dtype, emitter.schedule.bits([axis]), registers)[: most and log2(most)]
        for count in range(len(widest), 0, -1) if emitter.asks_for_alignment else ():
            shift = emitter.facts.shift(self.access, 1 << count)
            if (proof := emitter.facts.vector(self.access, axis, 1 << count, shift)) is not None:
                self.vector, self.shift, self.unit_dimension = widest[:count], shift, dimension
                self.step = emitter.facts.step(self.access)
                self.is_backward = emitter.facts.runs_backwards(self.access, axis)
                emitter.conditions += proof
                if not emitter.facts.overshoots(self.access):
                    emitter.together = {**emitter.together, **dict.fromkeys(self.vector, 0)}
                return
        if axis is case.dense_axis or case.is_long(axis):
            self._ask_for_unit_stride(memory)
        is_loose = case.is_long(axis) and most is None and emitter.dialect.address
        if is_loose and widest and runs_along(self.access, axis, dimension):
            self.vector, self.is_loose = widest, True

    def _ask_for_unit_stride(self, memory: ir.GlobalOperand) -> None:
        self.unit_dimension = self.emitter.schedule.case.dimension(memory)
        self.emitter.conditions += self.emitter.facts.aligned(memory, 1) or ()

    def conditions(self, position: Position, ahead: int = 0) -> list[str]:
        conditions = self.inside(position)
        for dimension, extent in self.bounds.items():
            index = self.indices[dimension]
            unsigned = f"(u{index.dtype.bits})"
            moved = f" + {unsigned}({ahead})" if ahead and dimension == self.unit_dimension else ""
            conditions.append(f"{unsigned}{index.at(position)}{moved} < {unsigned}{extent}")
        return conditions

    def is_whole(self, start: Position) -> list[str]:
        """The conditions under which a loose vector can move at once."""
        address, size = self.emitter.dialect.address.format(self.pointer(start)), self.memory.dtype.bytes
        ends = self.conditions(start) + self.conditions(self.positions(start)[-1])
        return [*ends, f"{address} % {size << len(self.vector)} == 0"]

    def is_begun(self, start: Position) -> list[str]:
        """The conditions under which a loose vector does not lie wholly past the end of its tile."""
        emitter, axis = self.emitter, self.vector[0][0]
        return [] if axis in emitter.full else [f"{emitter.lane(axis, start)} < {emitter.span(axis)[1]}"]

    def pointer(self, position: Position) -> str:
        names, memory = self.emitter.names, self.memory
        if self.space is Space.SHARED:
            offset = "0"
            for index, extent in zip((x.at(position) for x in self.indices), memory.shape, strict=True):
                offset = index if offset == "0" else f"({offset} * {extent} + {index})"
            if copies := self.emitter.private_copies.get(memory):
                return f"{copies} + {offset} * {ir.SUBGROUP_SIZE} + ({THREAD} & {ir.SUBGROUP_SIZE - 1})"
            return f"{names.of(memory)} + {offset}"
        indices = [base(position) for base in self._bases]
        terms = [
            index if dimension == self.unit_dimension else f"{index} * {stride_name(names, memory, dimension)}"
            for dimension, index in enumerate(indices)
        ]
        if memory.mode is ir.Mode.EXCLUSIVE:
            terms.insert(0, f"part * {stride_name(names, memory, None)}")
        return " + ".join([names.of(memory), *terms])

    def positions(self, start: Position) -> list[Position]:
        """Those of a vector, in the order of their addresses."""
        return list(spread(start, self.vector))[:: -1 if self.is_backward else 1]

    def element(self, position: Position) -> str:
        return f"*({self.pointer(position)})"

    def element_ahead(self, position: Position, is_const: bool = False) -> str:
        """`element`. Along a dense axis it is an offset from the thread's first, which is found ahead of any test."""
        emitter, axis = self.emitter, self.emitter.schedule.case.dense_axis
        if not (axis and self.unit_dimension is not None and runs_along(self.access, axis, self.unit_dimension)):
            return self.element(position)
        own = {bit: position[bit] for bit in emitter.registers([axis], self.layout)}
        pointer = emitter.dialect.pointer(emitter.dialect.stored_type(self.memory.dtype), self.space, is_const)
        name = emitter.names.fresh("first")
        emitter.assign(f"{pointer} {name}", self.pointer({**position, **dict.fromkeys(own, 0)}))
        return f"{name}[{bare(emitter.lane(axis, own))}]"

    def line(self, position: Position, is_const: bool = False, ahead: int = 0) -> str:
        """The vector, or the element, that starts at `position`."""
        if not self.vector:
            return self.element(position)
        width = 1 << len(self.vector)
        ahead -= (width - 1) * self.is_backward
        pointer = self.pointer(position) + f" + {ahead}" * bool(ahead)
        return self.emitter.as_vector(self.memory.dtype, width, self.space, pointer, is_const)

    @property
    def base(self) -> Position:
        return {**thread_position(self.layout), **dict.fromkeys(self.vector + self.repeats, 0)}

    @property
    def owner(self) -> list[str]:
        return [] if self.emitter.in_threads else owner_conditions(self.layout)
