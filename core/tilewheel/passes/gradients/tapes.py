"""Scratch in which an instance leaves values of each step, for the steps to be taken backwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.ir import Builder, Loop, Term, Value
from tilewheel.passes.gradients.checkpoints import Span, State, root, spans_in
from tilewheel.passes.gradients.draft import Stepped, Uniform, allocate, defined, refuse
from tilewheel.passes.steps import step_count, step_number, stride


class Tapes:
    """Makes those of one grid, whose tiles all have a size."""

    def __init__(self, host: Builder, grid: ir.Grid) -> None:
        self._host, self._levels = host, grid.levels
        self._uniform = Uniform(host, defined([grid]))

    def spans(self, new: Builder, loop: Loop, count: Value) -> list[Span]:
        """How `loop` is taken backwards, which has `count` steps here."""
        host, one, most = self._host, new.const(1), self._most_steps(loop)
        if not loop.carries:
            return [(one, None)]
        if most is None:
            # With no memory, n steps cost about n ** (4 / 3).
            width = root(new, count, 3)
            return [(new.value(width * width), None), (width, None), (one, None)]

        def tape(slots: Term) -> _Carried:
            return _Carried(new, self, [self._make(each.inside, [host.value(slots)]) for each in loop.carries])

        if _is_small_beside_its_data(loop):
            return [(one, tape(most))]
        width = root(host, most, 2)
        return [(width, tape(spans_in(most, width))), (one, tape(width))]

    def log(self, new: Builder, load: ir.Load, loops: Sequence[Loop]) -> ir.Memory:
        """Stores what `load` gave, in each step of the loops around it."""
        counts = list(filter(None, map(self._most_steps, loops)))
        if len(counts) < len(loops):
            what = f"`{load.memory.name}`, which this grid writes too, in a loop whose steps no extent bounds"
            raise refuse(load, what, "put min(..., N) around the loop's stop, or carry the value in a variable")
        tape = self._make(load, counts)
        steps = [step_number(new, loop.over) for loop in loops if isinstance(loop.over, Stepped)]
        new.store(tape, self.cell(new, steps, load.axes), load, padded=True)
        return tape

    def cell(self, new: Builder, slots: Sequence[Value], axes: Sequence[ir.Axis]) -> list[Term]:
        lanes = (new.index(axis) - (0 if axis.extent else new.index(axis, "start")) for axis in axes)
        return [*(step_number(new, level) for level in self._levels), *slots, *lanes]

    def _make(self, like: Value, slots: Sequence[Value]) -> ir.Scratch:
        host = self._host
        instances = [step_count(host, level) for level in self._levels]
        lanes = [axis.extent or host.const(axis.size or 1) for axis in like.axes]
        host.location = like.location
        return allocate(host, f"{like.name or 'value'}_steps", like.dtype, [*instances, *slots, *lanes])

    def _limit(self, value: Value, op: str) -> Value | None:
        """What the host knows that `value` does not pass, from the side of a "minimum" or a "maximum"."""
        if not self._uniform(value) and isinstance(value, ir.Map) and value.op == op:
            return next(filter(None, (self._limit(arg, op) for arg in value.args)), None)
        return self._uniform(value)

    def _most_steps(self, loop: Loop) -> Value | None:
        """Bounds that only an instance knows lie within an extent that the loop walks."""
        host, level = self._host, loop.over
        if not isinstance(level, Stepped):
            return None
        if known := self._uniform.level(level):
            return step_count(host, known)
        variable = ir.level_variable(level)
        start, stop = self._limit(level.start, "maximum"), self._limit(level.stop, "minimum")
        if start and stop and (isinstance(level, ir.Tiles) or (ir.constant(level.step) or 0) > 0):
            return step_count(host, replace(level, start=start, stop=stop))
        if isinstance(level, ir.Tiles) and level.parent is not None:
            return host.value(spans_in(level.parent.extent or host.const(level.parent.size or 1), stride(level)))
        for node in ir.accesses([each for each in loop.body if not isinstance(each, ir.Region)]):
            is_checked = node.fill is None if isinstance(node, ir.Load) else not node.padded
            if is_checked:
                for index, extent in zip(node.indices, node.memory.extents, strict=True):
                    is_lanes = isinstance(index, ir.Index) and (index.axis, index.part) == (variable, "lanes")
                    if is_lanes or index is variable:
                        return host.value(spans_in(extent, stride(level))) if is_lanes else extent
        return None


def _is_small_beside_its_data(loop: Loop) -> bool:
    """Whether each step touches as many cells of its own as any carry has, so that a tape is no larger than those."""
    if not isinstance(loop.over, ir.Range):
        return True
    touched = [set(ir.union_axes(each.indices)) for each in ir.accesses(loop.body) if loop.over.counter in each.indices]
    return all(any(axes.issuperset(carry.inside.axes) for axes in touched) for carry in loop.carries)


@dataclass
class _Carried:
    """Checkpoints of a loop's carries."""

    new: Builder
    owner: Tapes
    tapes: Sequence[ir.Memory]
    _like: State = ()

    def save(self, slot: Value, state: State) -> None:
        self._like = state
        for tape, value in zip(self.tapes, state, strict=True):
            self.new.store(tape, self.owner.cell(self.new, [slot], value.axes), value, padded=True)

    def restore(self, slot: Value) -> State:
        new = self.new
        return [
            new.load(tape, *self.owner.cell(new, [slot], like.axes), fill=new.const(0, tape.dtype))
            for tape, like in zip(self.tapes, self._like, strict=True)
        ]
