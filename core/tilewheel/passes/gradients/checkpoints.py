"""Takes a loop's steps from the last to the first, on the host or in an instance.

The steps are cut into spans, and those into shorter ones. The carries at the start of a span come from a checkpoint, or
else from running again the steps before it in the span around it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tilewheel import ir
from tilewheel.ir import Builder, Loop, Term, Value, call
from tilewheel.passes.steps import step_count, stride

State = Sequence[Value]
Step = Callable[[Mapping[Any, Any], State], State]
"""Takes what stands for the loop's variable and carries in one step, and values to carry. Gives their updates."""


class Checkpoints(Protocol):
    def save(self, slot: Value, state: State) -> None: ...

    def restore(self, slot: Value) -> State | None:
        """None if it keeps only memory, and not the carries."""


Span = tuple[Value, Checkpoints | None]
"""A number of steps, and what keeps the state at the start of each such span."""


def root(new: Builder, count: Value, degree: int) -> Value:
    """At least 1, and near that root of `count`."""
    return new.cast(call("maximum", call("ceil", call("pow", count.to(ir.f32), 1 / degree)), 1), ir.i32)


def spans_in(count: Value | ir.Expression, width: Term) -> ir.Expression:
    return -(-count // width)


@dataclass
class Rewinder:
    new: Builder
    loop: Loop
    """As it runs from one checkpoint to the next."""
    pure: Loop
    """The same with no effects, which gives only the carries."""

    def count(self) -> Value:
        new, loop = self.new, self.pure
        if isinstance(loop.over, ir.Tiles | ir.Range):
            return step_count(new, loop.over)
        assert isinstance(loop.over, ir.While)
        steps = new.variable("steps", ir.i32)
        with new.inside() as scope:
            update = new.value(steps + 1)
        counter = ir.Carry(steps, new.const(0), update, replace(steps))
        counting = replace(loop, carries=(*loop.carries, counter), body=(*loop.body, *scope.nodes))
        return ir.results(new.emit(ir.Clone().node(counting)))[-1]

    def run(self, count: Value, spans: Sequence[Span], held: State, step: Step) -> State:
        """The last of `spans` has one step."""
        return self._span([carry.initial for carry in self.loop.carries], self.new.const(0), count, spans, held, step)

    def _span(self, state: State, first: Value, stop: Value, spans: Sequence[Span], held: State, step: Step) -> State:
        new = self.new
        if not spans:
            return self._at(self.pure, first, held, lambda given, *held: step(given | self._insides(state), held))
        (width, checkpoints), *shorter = spans
        count = new.value(spans_in(stop - first, width))

        def ends(slot: Value) -> tuple[Value, Value]:
            start = new.value(first + slot * width)
            return start, new.value(start + call("minimum", stop - start, width))

        def record(*state: Value) -> State:
            assert checkpoints is not None
            checkpoints.save(ahead, state)
            start, end = ends(ahead)
            return self._advance(self.loop, state, start, end) if shorter else self._step(self.loop, start, *state)

        def rewind(*held: Value) -> State:
            start, end = ends(back)
            kept = checkpoints.restore(back) if checkpoints else None
            then = self._advance(self.pure, state, first, start) if kept is None else kept
            return self._span(then, start, end, shorter, held, step)

        ahead, back = new.variable("span", ir.i32), new.variable("span", ir.i32)
        if checkpoints:
            new.loop(ir.Range(ahead, new.const(0), count, new.const(1)), state, record)
        return new.loop(ir.Range(back, new.value(count - 1), new.const(-1), new.const(-1)), held, rewind)

    def _insides(self, state: State) -> dict[Any, Any]:
        return {carry.inside: value for carry, value in zip(self.loop.carries, state, strict=True)}

    def _advance(self, loop: Loop, state: State, first: Value, stop: Value) -> State:
        number = self.new.variable("step", ir.i32)
        steps = ir.Range(number, first, stop, self.new.const(1))
        return self.new.loop(steps, state, lambda *state: self._step(loop, number, *state))

    def _step(self, loop: Loop, number: Value, *state: Value) -> State:
        def body(given: dict[Any, Any], *state: Value) -> State:
            copy = ir.Clone(given | self._insides(state))
            self.new.nodes.extend(copy.block(loop.body))
            return copy(tuple(carry.update for carry in loop.carries))

        return self._at(loop, number, state, body)

    def _at(self, loop: Loop, number: Value, held: State, body: Callable[..., State]) -> State:
        """Runs `body` with the loop's variable as it is in that step."""
        new, level = self.new, loop.over
        if not isinstance(level, ir.Tiles | ir.Range):
            return body({}, *held)
        first = new.value(level.start + number.to(level.start.dtype) * stride(level))
        if isinstance(level, ir.Range):
            return body({level.counter: first}, *held)
        one = ir.Tiles(
            replace(level.axis), first, new.value(first + call("minimum", level.stop - first, stride(level)))
        )
        return new.loop(one, held, lambda *held: body({level.axis: one.axis}, *held))
