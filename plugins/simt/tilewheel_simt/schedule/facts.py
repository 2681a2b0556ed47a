"""What can be proved about indices, so that checks can go and accesses can be vectors."""

from __future__ import annotations

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Index, Map, Value

from tilewheel_simt.layout.bits import Bit
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import AccessNode
from tilewheel_simt.variants.host import host_expressions

Proof = tuple[str, ...] | None
"""What the host must check for a claim to hold. None: it cannot be shown."""


def both(*proofs: Proof) -> Proof:
    return None if None in proofs else tuple(condition for proof in proofs for condition in proof or ())


def runs_along(access: AccessNode, axis: Axis, dimension: int, step: int = 1) -> bool:
    """Whether a step along `axis` is one of `step` along `dimension`, and moves no other index."""
    form = analysis.affine(access.indices[dimension])
    is_unit = form is not None and form.is_linear and form.coefficients.get(axis) == analysis.Polynomial.of(step)
    return is_unit and sum(axis in index.axes for index in access.indices) == 1


def _written_out(offset: analysis.Polynomial) -> analysis.Polynomial:
    """With the terms of the sums in it. Those may wrap, which keeps their remainders by a power of two."""
    for value in offset.values:
        if isinstance(value, Map) and value.op in ("add", "sub"):
            (first, second), (factor, rest) = map(analysis.Polynomial.of, value.args), offset.split(value)
            return _written_out(factor * (first + second if value.op == "add" else first - second) + rest)
    return offset


class Facts:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.levels = ir.tile_levels(schedule.program)
        self.host = host_expressions(schedule.program)
        levels = [level for node in ir.walk(schedule.program) for level in ir.levels(node)]
        self.ranges: dict[Value, ir.Range] = {level.counter: level for level in levels if isinstance(level, ir.Range)}

    def is_always_full(self, axis: Axis) -> bool:
        """Whether every tile along `axis` fills its capacity."""
        capacity = self.schedule.capacities[axis]
        if axis.extent:
            return ir.constant(axis.extent) == capacity
        return self.schedule.sizes[axis] == capacity and self.tile_multiple(axis, capacity) == ()

    def multiple(self, value: Value, of: int, patience: int = 8) -> Proof:
        """That an integer scalar is a multiple of a power of two."""
        if (number := ir.constant(value)) is not None or of == 1:
            return None if (number or 0) % of else ()
        proof: Proof = None
        if isinstance(value, Index):
            proof = self.start_multiple(value.axis, of) if value.part == "start" else self.tile_multiple(value.axis, of)
        elif level := self.ranges.get(value):
            proof = both(self.multiple(level.start, of), self.multiple(level.step, of))
        elif isinstance(value, Map) and patience and all(arg.dtype.is_integer for arg in value.args):
            proofs = [self.multiple(arg, of, patience - 1) for arg in value.args]
            if value.op == "mul":
                proof = min((proof for proof in proofs if proof is not None), key=len, default=None)
            elif value.op in ("add", "sub", "neg", "minimum", "maximum", "cast"):
                proof = both(*proofs)
        if proof != () and value in self.host:
            return (f"mod({self.host[value]}, {of}) == 0",)
        return proof

    def start_multiple(self, axis: Axis, of: int) -> Proof:
        if axis.extent:
            return ()
        return None if self.schedule.sizes[axis] % of else self.multiple(self.levels[axis].start, of)

    def tile_multiple(self, axis: Axis, of: int) -> Proof:
        """That every tile starts and stops at a multiple."""
        return both(self.start_multiple(axis, of), self.multiple(axis.extent or self.levels[axis].stop, of))

    def offset_multiple(self, offset: analysis.Polynomial, of: int) -> Proof:
        def term(number: int, factors: tuple[Value, ...]) -> Proof:
            proofs = [proof for factor in factors if (proof := self.multiple(factor, of)) is not None]
            return () if number % of == 0 else min(proofs, key=len, default=None)

        return both(*(term(*parts) for parts in offset.terms))

    def runs_backwards(self, access: AccessNode, axis: Axis) -> bool:
        """Whether its vectors, if it has any, hold their elements from last to first. Sums and dots have no such."""
        is_plain = not (access.memory.mode.adds or ir.nodes_of(self.schedule.program, ir.Dot))
        return runs_along(access, axis, self.schedule.case.dimension(access.memory), -1) and is_plain

    def vector(self, access: AccessNode, axis: Axis, width: int, shift: int = 0) -> Proof:
        """That aligned runs of `width` along `axis`, less `shift`, are contiguous and wholly in or out of range."""
        memory, dimension = access.memory, self.schedule.case.dimension(access.memory)
        form = analysis.affine(access.indices[dimension])
        step = -1 if self.runs_backwards(access, axis) else 1
        if not (form and isinstance(memory, ir.GlobalOperand) and runs_along(access, axis, dimension, step)):
            return None
        others = [factor for other, factor in form.coefficients.items() if other is not axis]
        # A run that falls starts at the last cell of an aligned one.
        offset = (form.offset if step == 1 else _written_out(form.offset)) - analysis.Polynomial.of(
            shift - (step == -1)
        )
        return both(
            self.aligned(memory, width * memory.dtype.bytes),
            self.tile_multiple(axis, width),
            self.multiple(memory.extents[dimension], width),
            *(self.offset_multiple(polynomial, width) for polynomial in (offset, *others)),
        )

    def repeats(self, access: AccessNode) -> tuple[Bit, ...]:
        """The bits along which a load reads one cell again, as `packed[k // 2]` does along the lowest of k."""

        def is_steady(axis: Axis, run: int) -> bool:
            forms = [analysis.affine(index) for index in access.indices if axis in index.axes]
            return all(
                form and form.coefficients == {axis: analysis.Polynomial.of(1)} and form.divisor % run == 0
                and self.offset_multiple(form.offset, run) == self.start_multiple(axis, run) == ()
                for form in forms
            )  # fmt: skip

        # A long row's tiles start wherever its vectors do.
        axes = [axis for axis in ir.union_axes(access.indices) if not self.schedule.case.is_long(axis)]
        return tuple(
            bit for bit in self.schedule.bits(axes) if analysis.is_copy(access) and is_steady(bit[0], 2 << bit[1])
        )

    def shift(self, access: AccessNode, width: int) -> int:
        """How far past an aligned vector a load's constant offset puts it. It then takes its elements from two."""
        form = analysis.affine(access.indices[self.schedule.case.dimension(access.memory)])
        if not (form and analysis.is_copy(access)) or ir.nodes_of(self.schedule.program, ir.Dot):
            return 0
        if any(self.runs_backwards(access, axis) for axis in form.coefficients):
            return 0
        return sum(number for number, factors in form.offset.terms if not factors) % width

    def has_vectors(self, access: AccessNode) -> bool:
        case, dialect = self.schedule.case, self.schedule.machine.dialect
        axis = case.contiguous_axis(access)
        if axis is None or isinstance(access, ir.Atomic) or self.schedule.vectors.get(axis, 2) == 1:
            return False
        is_aligned = case.is_aligned and self.vector(access, axis, 2, self.shift(access, 2)) is not None
        return is_aligned or (case.is_long(axis) and bool(dialect.address))

    def is_never_vector(self, access: AccessNode, axis: Axis) -> bool:
        """Whether it runs along `axis`, and no condition of the host could align it."""
        dimension = self.schedule.case.dimension(access.memory)
        is_global = isinstance(access.memory, ir.GlobalOperand)
        runs = runs_along(access, axis, dimension) or self.runs_backwards(access, axis)
        return is_global and runs and not self.has_vectors(access)

    def aligned(self, memory: ir.GlobalOperand, size: int) -> Proof:
        place = self.schedule.program.operands.index(memory)
        return (f"aligned({place}, {self.schedule.case.dimension(memory)}, {size})",)

    def is_within(self, index: Value, extent: Value) -> bool:
        """Whether `index` is in range wherever its lanes are."""
        index = analysis.without_exact_casts(index)
        if isinstance(index, Index) and index.part == "lanes":
            return self._stays_below(index.axis, extent)
        if level := self.ranges.get(index):
            is_forward = (ir.constant(level.step) or 0) > 0 and self._is_natural(level.start)
            return is_forward and self._at_most(level.stop, extent)
        if isinstance(index, Map) and index.op == "mod" and (ir.constant(index.args[1]) or 0) > 0:
            return self._at_most(index.args[1], extent)
        number, size = ir.constant(index), ir.constant(extent)
        return number is not None and size is not None and 0 <= number < size

    def peeled(self, index: Value) -> tuple[Value, int]:
        """An index as a value and a small constant. Where their sum would wrap, it is out of range either way."""
        base, offset = index, 0
        while isinstance(base, Map) and base.op in ("add", "sub") and ir.constant(base.args[1]) is not None:
            offset += (ir.constant(base.args[1]) or 0) * (1 if base.op == "add" else -1)
            base = base.args[0]
        is_natural = isinstance(base, Index) and base.part == "lanes" and self._is_natural(base)
        return (base, offset) if is_natural and base.axes == index.axes and abs(offset) < 1 << 20 else (index, 0)

    def _stays_below(self, axis: Axis, extent: Value) -> bool:
        if axis.extent:
            return self._at_most(axis.extent, extent)
        return self._is_natural(self.levels[axis].start) and self._at_most(self.levels[axis].stop, extent)

    def _is_natural(self, value: Value) -> bool:
        if isinstance(value, Index):
            return bool(value.axis.extent) or self._is_natural(self.levels[value.axis].start)
        number = ir.constant(value)
        return number is not None and number >= 0

    def _at_most(self, value: Value, extent: Value) -> bool:
        if isinstance(value, Index):
            return self._at_most(value.axis.extent or self.levels[value.axis].stop, extent)
        number, size = ir.constant(value), ir.constant(extent)
        return value is extent or (number is not None and size is not None and number <= size)
