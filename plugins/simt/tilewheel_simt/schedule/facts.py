"""What can be proved about indices, so that checks can go and accesses can be vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Index, Map, Value

from tilewheel_simt.layout.bits import Bit
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import AccessNode
from tilewheel_simt.variants.host import host_expressions

Proof = tuple[str, ...] | None
"""What the host must check for a claim to hold. None: it cannot be shown."""

_STEPS = 2, 3, 4
"""Of accesses that still move whole vectors."""
_MOST_STEP = 256


def both(*proofs: Proof) -> Proof:
    return None if None in proofs else tuple(condition for proof in proofs for condition in proof or ())


def runs_along(access: AccessNode, axis: Axis, dimension: int, step: int = 1) -> bool:
    """Whether a step along `axis` is one of `step` along `dimension`, and moves no other index."""
    form = analysis.affine(access.indices[dimension])
    is_unit = form is not None and form.is_linear and form.coefficients.get(axis) == analysis.Polynomial.of(step)
    return is_unit and sum(axis in index.axes for index in access.indices) == 1


def rising_steps(index: Value) -> dict[Axis, int]:
    """How far each axis moves an i32 index, if they all move it up by small numbers."""
    form = analysis.affine(index)
    if not (form and form.is_linear and index.dtype is ir.i32):
        return {}
    steps = {axis: step.constant or 0 for axis, step in form.coefficients.items()}
    return steps if all(0 < step <= _MOST_STEP for step in steps.values()) else {}


def without_sign(value: Value) -> Value:
    """The i32 that a u32 was made from."""
    is_made = isinstance(value, Map) and value.op in ("cast", "bitcast") and value.dtype is ir.u32
    return ir.inputs(value)[0] if is_made and ir.inputs(value)[0].dtype is ir.i32 else value


def _turns(stores: Sequence[ir.Store], axis: Axis | None) -> tuple[ir.Store, ...]:
    """In the order of their cells, if together they fill a row."""
    *rows, first = map(analysis.affine, stores[0].indices)
    turns: dict[int, ir.Store] = {}
    for store in stores:
        *own, last = map(analysis.affine, store.indices)
        if not (first and last and axis and runs_along(store, axis, len(rows), len(stores))):
            return ()
        turn = (last.offset - first.offset).constant
        if turn is None or None in own or own != rows or last.coefficients != first.coefficients:
            return ()
        turns[turn] = store
    return tuple(turns[turn] for turn in sorted(turns)) * (len(turns) == len(stores) == max(turns) - min(turns) + 1)


def _written_out(offset: analysis.Polynomial) -> analysis.Polynomial:
    """With the terms of the sums in it. Those may wrap, which keeps their remainders by a power of two."""
    for value in offset.values:
        if isinstance(value, Map) and value.op in ("add", "sub"):
            (first, second), (factor, rest) = map(analysis.Polynomial.of, value.args), offset.split(value)
            return _written_out(factor * (first + second if value.op == "add" else first - second) + rest)
    return offset


class Facts(analysis.LoopBounds):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.program)
        self.schedule = schedule
        self.host = host_expressions(schedule.program)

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
        access = self.interleaved.get(access, (access,))[0]
        memory, dimension = access.memory, self.schedule.case.dimension(access.memory)
        form = analysis.affine(access.indices[dimension])
        step = -1 if self.runs_backwards(access, axis) else self.step(access)
        if not (form and isinstance(memory, ir.GlobalOperand) and runs_along(access, axis, dimension, step)):
            return None
        others = [factor for other, factor in form.coefficients.items() if other is not axis]
        # A run that falls starts at the last cell of an aligned one.
        offset = (form.offset if step > 0 else _written_out(form.offset)) - analysis.Polynomial.of(shift - (step == -1))
        return both(
            self.aligned(memory, width * memory.dtype.bytes),
            (self.start_multiple if self.overshoots(access) else self.tile_multiple)(axis, width),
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

    def overshoots(self, access: AccessNode) -> bool:
        """Whether a load's last vector may run past its tile, because the tiles stop a few cells short of the row."""
        level = self.levels.get(self.schedule.case.contiguous_axis(access))  # type: ignore[arg-type]
        if self._has_dots or not (analysis.is_copy(access) and level and isinstance(level.stop, Map)):
            return False
        extent = access.memory.extents[self.schedule.case.dimension(access.memory)]
        is_short = (
            level.stop.op == "sub" and level.stop.args[0] is extent and ir.constant(level.stop.args[1]) is not None
        )
        return is_short and runs_along(access, level.axis, self.schedule.case.dimension(access.memory))

    def dropped_bits(self, value: Map) -> tuple[Bit, ...]:
        """For an axis's indices shifted to the right, the bits that make no difference."""
        lanes, count = without_sign(value.args[0]), ir.constant(value.args[-1]) or 0
        if not (value.op == "shr" and 0 < count < 31 and isinstance(lanes, Index) and lanes.axes):
            return ()
        bits, is_long = self.schedule.bits(lanes.axes)[:count], self.schedule.case.is_long(lanes.axis)
        return bits * (self.start_multiple(lanes.axis, 1 << len(bits)) == () and not is_long)

    def step(self, access: AccessNode) -> int:
        """How many cells apart the elements of its vectors are, if it has any."""
        axis, dimension = self.schedule.case.contiguous_axis(access), self.schedule.case.dimension(access.memory)
        if axis is None or self._has_dots or not (analysis.is_copy(access) or access in self.interleaved):
            return 1
        return next((step for step in _STEPS if runs_along(access, axis, dimension, step)), 1)

    @functools.cached_property
    def _has_dots(self) -> bool:
        return bool(ir.nodes_of(self.schedule.program, ir.Dot))

    @functools.cached_property
    def interleaved(self) -> dict[ir.Node, tuple[ir.Store, ...]]:
        """For each of the stores that take turns along a row, as those to `2 * i` and `2 * i + 1` do: all of them."""
        program, found = self.schedule.program, dict[ir.Node, tuple[ir.Store, ...]]()
        blocks = [block for node in ir.walk([program.grid]) for block in ir.blocks(node)]
        for memory in (each for each in program.operands if each.mode is ir.Mode.OUT and not self._has_dots):
            accesses = ir.accesses(program, memory)
            stores = [node for node in accesses if isinstance(node, ir.Store) and node.indices]
            if len(accesses) == len(stores) in _STEPS and any(set(stores) <= set(block) for block in blocks):
                turns = _turns(stores, self.schedule.case.contiguous_axis(stores[0]))
                found |= dict.fromkeys(turns, turns)
        return found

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
        if memory in self.schedule.case.packed:
            return (f"packed({place}, {size})",)
        return (f"aligned({place}, {self.schedule.case.dimension(memory)}, {size})",)

    def peeled(self, index: Value) -> tuple[Value, Value | int]:
        """An index as a value and a scalar or small number. If their sum would wrap, it is out of range either way."""
        base, offset = analysis.with_shift(index)
        is_safe = self._counts_up(base) or (offset > 0 and base.dtype is ir.i32 and not self._has_dots)
        if is_safe and base.axes == index.axes and abs(offset) < 1 << 20:
            return base, offset
        if isinstance(index, Map) and index.op == "add" and index.dtype is ir.i32 and not self._has_dots:
            for lanes, scalar in (index.args, index.args[::-1]):
                if lanes.axes and not scalar.axes and self._counts_up(lanes):
                    return lanes, scalar
        return index, 0

    def _counts_up(self, value: Value) -> bool:
        """Whether it is an axis's indices or a counter, and never negative."""
        if level := self.ranges.get(value):
            return self.counts_up(level) and value.dtype is ir.i32 and not self._has_dots
        return isinstance(value, Index) and value.part == "lanes" and self.is_natural(value)
