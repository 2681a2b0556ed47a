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
from tilewheel_simt.schedule.facts import rising_steps, runs_along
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
        self._parts = [self._parts_of(dimension) for dimension in range(len(access.indices))]
        self._narrow = [dimension for dimension in range(len(access.indices)) if self._ask_for_narrow_stride(dimension)]
        self.inside = emitter.inside(axes)
        may_overshoot = self.shift and emitter.facts.overshoots(access) and not emitter.full.issuperset(axes)
        self.bounds = {
            dimension: emitter.scalar(extent)
            for dimension, (index, extent) in enumerate(zip(access.indices, memory.extents, strict=True))
            if not emitter.facts.is_within(index, extent) or (self.shift and dimension == self.unit_dimension)
            if (index, extent) not in emitter.margins.in_range or (may_overshoot and dimension == self.unit_dimension)
        }

    def _parts_of(self, dimension: int) -> Callable[[Position], tuple[str, list[str]]]:
        """An index as that of the thread's first cell, and what to add to it in 64 bits.

        The compiler can then share one address among neighbours. Where a sum would wrap, it is out of range either way.
        """
        emitter, index = self.emitter, self.access.indices[dimension]
        base, offset = emitter.facts.peeled(emitter.margins.without_clamps(index))
        tile = emitter.tile(base, self.layout)
        shifts = [emitter.scalar(offset)] if isinstance(offset, ir.Value) else [str(offset)] * bool(offset)
        is_split = dimension == self.unit_dimension or emitter.margins is emitter.plan.margins
        steps = rising_steps(base) if is_split and not emitter.schedule.products else {}
        own = {axis: bits for axis in steps if (bits := emitter.registers([axis], self.layout))}

        def parts(at: Position) -> tuple[str, list[str]]:
            first = tile.at({**at, **{bit: 0 for bits in own.values() for bit in bits}})
            lanes = {axis: emitter.lane(axis, {bit: at[bit] for bit in bits}) for axis, bits in own.items()}
            return first, [*shifts, *(x if steps[axis] == 1 else f"{steps[axis]} * {x}" for axis, x in lanes.items())]

        return parts

    def _ask_for_narrow_stride(self, dimension: int) -> bool:
        """Where a thread visits several rows, a stride of 32 bits gives each one's address in one instruction."""
        emitter, index, case = self.emitter, self.access.indices[dimension], self.emitter.schedule.case
        is_fast = (case.is_aligned or case.is_dense) and not emitter.schedule.products
        if not (emitter.dialect.step and is_fast and isinstance(self.memory, ir.GlobalOperand)):
            return False
        is_walked = dimension >= len(self.access.indices) - 2 and index in emitter.plan.walking
        if dimension == self.unit_dimension or not (is_walked or emitter.registers(index.axes, self.layout)):
            return False
        emitter.conditions.append(f"narrow({emitter.program.operands.index(self.memory)}, {dimension})")
        return True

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
        # A value for each row is too little to be worth a condition on the number of rows.
        main_axes = {each.order for each in map(case.contiguous_axis, emitter.plan.main_accesses) if each}
        is_minor = axis is not None and axis.order not in main_axes and self._has_fewer_axes
        if axis is None or axis.counts_parts or (is_minor and not emitter.schedule.products):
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

    @property
    def _has_fewer_axes(self) -> bool:
        own = set(ir.union_axes(self.access.indices))
        return any(own < set(ir.union_axes(each.indices)) for each in self.emitter.plan.main_accesses)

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
        return " + ".join(self._address(position))

    def _address(self, position: Position) -> list[str]:
        """A pointer to global memory, and how far past it the cell lies along the unit dimension."""
        names, memory, ahead = self.emitter.names, self.memory, []
        terms = [f"part * {stride_name(names, memory, None)}"] * (memory.mode is ir.Mode.EXCLUSIVE)
        for dimension, (first, more) in enumerate(parts(position) for parts in self._parts):
            if dimension == self.unit_dimension:
                terms, ahead = [*terms, first], more
            elif dimension not in self._narrow:
                index = f"((i64){' + '.join([first, *more])})" if more else first
                terms.append(f"{index} * {stride_name(names, memory, dimension)}")
        pointer = " + ".join([names.of(memory), *terms])
        for dimension in self._narrow:
            index, stride = bare(self.indices[dimension].at(position)), stride_name(names, memory, dimension)
            pointer = self.emitter.dialect.step.format(pointer, index, stride)
        return [pointer, *ahead]

    def positions(self, start: Position) -> list[Position]:
        """Those of a vector, in the order of their addresses."""
        return list(spread(start, self.vector))[:: -1 if self.is_backward else 1]

    def element(self, position: Position) -> str:
        return f"*({self.pointer(position)})"

    def element_ahead(self, position: Position, is_const: bool = False) -> str:
        """`element`, with its address found ahead of any test, under which neighbours would share none of that."""
        emitter = self.emitter
        if self.space is Space.SHARED or emitter.schedule.products or not self.conditions(position):
            return self.element(position)
        kind = emitter.dialect.pointer(emitter.dialect.stored_type(self.memory.dtype), self.space, is_const)
        name, (pointer, *ahead) = emitter.names.fresh("first"), self._address(position)
        emitter.assign(f"{kind} {name}", pointer)
        return f"*({' + '.join([name, *ahead])})"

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
