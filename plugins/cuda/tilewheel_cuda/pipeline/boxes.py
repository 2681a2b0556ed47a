"""Accesses that the copy engine (TMA) can make, as boxes of a tensor map."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel_simt import Bit, Facts, Position, SharedTile, Values, bare, log2

from tilewheel_cuda.instructions import MAX_BOX_RANK
from tilewheel_cuda.launches import TensorMap

_LONGEST_SIDE_BITS, _LONGEST_STEP = 8, 8


@dataclass(frozen=True)
class Boxes:
    """A tile as equal boxes, which lie one after another in shared memory."""

    access: ir.Load | ir.Store
    map: TensorMap
    outer: tuple[Bit, ...]
    """The bits that number the boxes."""
    conditions: tuple[str, ...]

    def arguments(self, emitter: Values, position: Position) -> str:
        """The map, and the coordinates of the box at `position`."""
        coordinates = []
        for dimension in self.map.dimensions:
            index = self.access.indices[dimension]
            form = analysis.affine(index)
            assert form
            terms = [form.offset.text(emitter.scalar)] * bool(form.offset.terms)
            for axis, step in form.coefficients.items():
                first = " + ".join(x for x in (emitter.span(axis)[0], emitter.lane(axis, position)) if x != "0") or "0"
                terms.append(first if step.constant == 1 else f"({first}) * ({step.text(emitter.scalar)})")
            text = bare(" + ".join(term for term in terms if term != "0") or "0")
            text = f"({text}) >> {log2(form.divisor)}" if form.divisor > 1 else text
            coordinates.append(text if index.dtype is ir.i32 else f"tw_coordinate({text})")
        return ", ".join([f"&{self.map.name}", *coordinates])


def find_boxes(facts: Facts, access: ir.Load | ir.Store, form: SharedTile, name: str, fewest: int = 1) -> Boxes | None:
    """At least `fewest` (1 or 2) boxes that fill `form`, if the copy engine can make the access."""
    memory, found, schedule = access.memory, analysis.classify(access), facts.schedule
    if len(memory.shape) > MAX_BOX_RANK or (walks := _walks(facts, access)) is None:
        return None
    axis, contiguous = form.columns[0][0], schedule.case.dimension(memory)
    if walks.get(axis) != (contiguous, "1") or not isinstance(memory, ir.GlobalOperand):
        return None
    index = found.indices[contiguous]
    assert index
    line = 16 // memory.dtype.bytes * index.divisor
    proofs = facts.aligned(memory, 16), facts.start_multiple(axis, line), facts.offset_multiple(index.offset, line)
    if None in proofs:
        return None
    rows = _box_rows(form.rows, axis, facts.repeats(access))
    if fewest > 1 and rows == form.rows:
        rows = rows[:-1]
    if len(rows) < 3:  # a box holds whole groups of the 8 rows that are swizzled together
        return None
    sides = {axis: 1 << bits for axis, bits in Counter(axis for axis, _ in (*form.columns, *rows)).items()}
    order = [walks[side][0] for side in sides]
    order += [place for place in reversed(range(len(memory.shape))) if place not in order]
    operand = schedule.program.operands.index(memory)
    sizes = (*sides.values(), *[1] * (len(order) - len(sides)))
    conditions = [f"mappable({operand})", *(condition for proof in proofs for condition in proof or ())]
    steps = tuple(walks[side][1] for side in sides)
    for step, size in zip(steps, sizes, strict=False):
        most = min(_LONGEST_STEP, (1 << _LONGEST_SIDE_BITS) // size)
        if step.isdecimal() and int(step) > most:
            return None
        conditions += [] if step.isdecimal() else [f"1 <= {step}", f"{step} <= {most}"]
    outer = form.rows[len(rows) :]
    return Boxes(access, TensorMap(name, operand, memory.dtype, tuple(order), sizes, steps), outer, tuple(conditions))


def _walks(facts: Facts, access: ir.Load | ir.Store) -> dict[ir.Axis, tuple[int, str]] | None:
    """For each axis, the one dimension along which it moves, and by how much: a positive number or a host's value."""
    walks: dict[ir.Axis, tuple[int, str]] = {}
    repeats = Counter(axis for axis, _ in facts.repeats(access))
    for place, form in enumerate(map(analysis.affine, access.indices)):
        if form is None or form.modulus or len(form.coefficients) > 1:
            return None
        for axis, step in form.coefficients.items():
            if form.divisor != 1 << repeats[axis]:
                return None
            is_known = step.constant > 0 if step.constant is not None else all(x in facts.host for x in step.values)
            if axis in walks or not is_known or sum(len(factors) for _, factors in step.terms) > 1:
                return None
            walks[axis] = place, step.text(lambda value: f"wrap32({facts.host[value]})")
    return walks


def _box_rows(rows: Sequence[Bit], contiguous: ir.Axis, repeats: Sequence[Bit]) -> tuple[Bit, ...]:
    """The first of `rows` that count through the sides of a box."""
    taken: list[Bit] = []
    for axis, place in rows:
        skipped = sum(bit[0] is axis for bit in repeats)
        is_in_order = place == skipped or taken[-1:] == [(axis, place - 1)]
        if axis is contiguous or place - skipped >= _LONGEST_SIDE_BITS or not is_in_order:
            break
        taken.append((axis, place))
    return tuple(taken)


def is_clipped(facts: Facts, access: ir.Load | ir.Store, axis: ir.Axis) -> bool:
    """Whether the lanes past the end of a tile are past the operand's end too, which is all that the engine checks."""
    schedule = facts.schedule

    def ends_at(tiled: ir.Axis, extent: ir.Value) -> bool:
        if tiled.extent:
            return tiled.extent is extent
        stop, size = facts.levels[tiled].stop, schedule.sizes[tiled]
        if not (isinstance(stop, ir.Index) and stop.part == "stop"):
            return stop is extent
        is_in_step = facts.start_multiple(tiled, size) == facts.start_multiple(stop.axis, size) == ()
        return is_in_step and ends_at(stop.axis, extent)

    for index, extent in zip(access.indices, access.memory.extents, strict=True):
        if isinstance(index, ir.Index) and index.axes == (axis,):
            return bool(axis.extent or schedule.sizes[axis] == schedule.capacities[axis]) and ends_at(axis, extent)
    return False
