"""Copies blocks so that their runs for many values of a counter go in step, as the lanes of a new axis.

Where branches and loops differ among the lanes, a mask says which are active. Both arms of a branch run, a loop goes
on while any lane is still in it, and the writes of the other lanes go out of range.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Atomic, Block, Carry, If, Loop, Node, Range, Store, Term, Value, While

_SHORT_ARM = 16
"""In nodes. A longer arm is skipped when no lane takes it."""

Held = dict[Value | str, Value]
"""A loop's values by what each stands for: one of its variables, or the name of one that is added."""


class Lockstep:
    """With no `lanes`, it only puts masks in the place of branches."""

    def __init__(self, scope: ir.Program | Block, at: ir.Location, lanes: tuple[Value, ir.Axis] | None = None) -> None:
        self.new = ir.Builder(at)
        self.copies: dict[Value, Value] = {lanes[0]: self.new.index(lanes[1])} if lanes else {}
        self._axes = lanes[1:] if lanes else ()
        self._varying, self._users = analysis.Dependence(scope).on(self.copies), ir.users(scope)

    def of(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def spread(self, term: Term, is_needed: bool = True) -> Value:
        return self.new.broadcast(term, self._axes if is_needed else ())

    def _varies(self, *values: Value) -> bool:
        return any(axis in value.axes for axis in self._axes for value in values)

    def _within(self, mask: Value | None, condition: Value | ir.Expression) -> Value:
        return self.spread(condition if mask is None else mask & condition)

    def block(self, nodes: Iterable[Node], mask: Value | None = None) -> None:
        for original in nodes:
            self.new.location = original.location
            if isinstance(original, If):
                self.copies.update(zip(ir.results(original), self._branch(original, mask), strict=True))
            elif isinstance(original, Loop):
                self._loop(original, mask)
            else:
                node = self._plain(ir.substitute(original, self.copies), mask)
                if isinstance(node, Value) and isinstance(original, Value) and node is not original:
                    axes = self._axes if self._varies(*ir.inputs(node)) else ()
                    node = self.copies[original] = replace(node, axes=ir.ordered((*node.axes, *axes)))
                self.new.emit(node)

    def _plain(self, node: Node, mask: Value | None) -> Node:
        match node:
            case Store() | Atomic():
                return self._masked(node, mask) if mask else self._unmasked(node)
            case ir.Load(fill=None) if mask:
                return replace(node, fill=self.new.const(0, node.dtype))
            case ir.Dot(addend=Value() as addend) if self._varies(node.left, node.right):
                return replace(node, addend=self.spread(addend))
        return node

    def _unmasked(self, node: Store | Atomic) -> Node:
        if isinstance(node, Store) and self._axes and not self._varies(*node.indices):
            if node.memory.mode.adds and node.memory.dtype.bits >= 32:
                return replace(node, value=self.new.reduce("sum", self.spread(node.value), *self._axes))
            if node.memory.mode.adds or self._varies(node.value):
                return replace(node, indices=(self.spread(node.indices[0]), *node.indices[1:]))
        return node

    def _masked(self, node: Store | Atomic, mask: Value) -> Node:
        if isinstance(node, Store) and not node.indices:
            return self._unmasked(replace(node, value=self.new.map("where", mask, node.value, 0)))
        if isinstance(node, Atomic) and isinstance(node.memory, ir.Shared) and analysis.is_count(node, self._users):
            # Adding 0 there costs less than a branch.
            return replace(node, args=(self.new.map("where", mask, node.args[0], 0),), padded=True)
        indices = list(node.indices)
        place = max((place for place, index in enumerate(indices) if self._varies(index)), default=0)
        indices[place] = self.new.map("where", mask, indices[place], -1)
        return replace(node, indices=tuple(indices), padded=True)

    def _branch(self, node: If, mask: Value | None) -> Sequence[Value]:
        new, condition = self.new, self.of(node.condition)

        def run(arm: int, lanes: Value | None) -> list[Value]:
            self.block(ir.blocks(node)[arm], lanes)
            values = ((self.of((merge.then, merge.otherwise)[arm]), merge.result) for merge in node.merges)
            return [self.spread(value, result in self._varying) for value, result in values]

        def run_if_taken(arm: int, lanes: Value) -> Sequence[Value]:
            nodes = list(ir.walk(ir.blocks(node)[arm]))
            if not self._axes or (len(nodes) <= _SHORT_ARM and not any(isinstance(inner, Loop) for inner in nodes)):
                return run(arm, lanes)
            unused = [self.spread(new.const(0, merge.result.dtype, merge.result.axes)) for merge in node.merges]
            return new.branch(new.reduce("any", lanes, *self._axes), lambda: run(arm, lanes), lambda: unused)

        if self._axes and not self._varies(condition):
            return new.branch(condition, lambda: run(0, mask), lambda: run(1, mask))
        arms = run_if_taken(0, self._within(mask, condition)), run_if_taken(1, self._within(mask, ~condition))
        return [new.map("where", condition, then, otherwise) for then, otherwise in zip(*arms, strict=True)]

    def _loop(self, loop: Loop, mask: Value | None) -> None:
        level = loop.over
        initials: Held = {c.inside: self.spread(self.of(c.initial), c.inside in self._varying) for c in loop.carries}
        diverges = self._varies(*(initials.get(value, self.of(value)) for value in ir.controls(loop)))
        # A lane that has left the loop keeps its results, while its other values run on.
        kept = [carry for carry in loop.carries if diverges and self._users[carry.result]]
        keys = {carry: carry.inside if self._varies(initials[carry.inside]) else carry.result for carry in kept}
        initials |= {keys[carry]: self.spread(initials[carry.inside]) for carry in kept}
        if diverges:
            initials |= {level.counter: self.of(level.start)} if isinstance(level, Range) else {}
            initials |= self._activity(level, initials, mask)
        insides = {
            key: self.new.variable(key if isinstance(key, str) else key.name, initial.dtype, initial.axes)
            for key, initial in initials.items()
        }
        self.copies |= {key: inside for key, inside in insides.items() if isinstance(key, Value)}
        with self.new.inside() as scope:
            self.block(loop.body, insides.get("active", mask))
            updates: Held = {
                c.inside: self.new.broadcast(self.of(c.update), insides[c.inside].axes) for c in loop.carries
            }
            if diverges:
                if isinstance(level, Range):
                    updates[level.counter] = self.new.value(insides[level.counter] + level.step)
                updates |= self._activity(level, updates, insides["active"])
            for carry, key in keys.items():
                updates[key] = self.new.map("where", insides["active"], updates[carry.inside], insides[key])
        carries = {key: Carry(inside, initials[key], updates[key], replace(inside)) for key, inside in insides.items()}
        if diverges or isinstance(level, While):
            level = While(insides[level.condition if isinstance(level, While) and not diverges else "is_any_active"])
        else:
            level = ir.substitute(Loop(level, (), (), location=loop.location), self.copies).over
        self.new.emit(Loop(level, tuple(carries.values()), tuple(scope.nodes), location=loop.location))
        self.copies |= {carry.result: carries[keys.get(carry, carry.inside)].result for carry in loop.carries}

    def _activity(self, level: ir.Level, held: Mapping[Value | str, Value], mask: Value | None) -> Held:
        """Which lanes take a step that starts with these values."""
        if isinstance(level, While):
            active = self._within(mask, held[level.condition])
        else:
            assert isinstance(level, Range)
            counter, stop = held[level.counter], self.of(level.stop)
            active = self._within(mask, counter < stop if ir.constant(level.step) == 1 else counter > stop)
        return {"active": active, "is_any_active": self.new.reduce("any", active, *self._axes)}
