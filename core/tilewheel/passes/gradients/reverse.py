"""Writes the backward of one grid. Each block is run again, and then walked from its end."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Block, Builder, Loop, Memory, Node, Term, Value, call
from tilewheel.passes.gradients.activity import Active
from tilewheel.passes.gradients.checkpoints import Rewinder
from tilewheel.passes.gradients.derivatives import PARTIALS
from tilewheel.passes.gradients.draft import RECALL, Add, Stepped, add_to, defined, read, refuse, without
from tilewheel.passes.gradients.tapes import Tapes

_MOST_DEPTH = 3
"""How deep a sum is taken apart."""


def is_ordered(loop: Loop, active: Active, overwritten: Collection[Memory]) -> bool:
    """If not, its carries only add up, so every step has the same gradient and they can be taken in any order."""
    written = ir.written([loop])
    if active.isdisjoint([*ir.results(loop), *written]):
        return False
    if any(memory in overwritten and not memory.is_room for memory in written):
        return True
    sums = replace(loop, carries=tuple(carry for carry in loop.carries if carry.inside in active))
    is_plain = all(kind == analysis.Fold("add") for kind in analysis.classify_carries(sums).values())
    return not is_plain or analysis.is_read_on_the_way(sums)


@dataclass
class Reverser:
    """One block."""

    new: Builder
    active: Active
    gradients: Mapping[Memory, Memory]
    overwritten: Collection[Memory]
    tapes: Tapes
    masked: set[Value] = field(default_factory=set)
    """Values whose gradient a `where` has zeroed in places, in which their own derivatives may be anything."""
    copy: ir.Clone = field(default_factory=ir.Clone)
    """Gives the forward's values as they have been worked out again."""
    adjoints: dict[Value, Value] = field(default_factory=dict)
    """The gradient so far of each of the forward's values. It has the widened dtype, and may lack axes."""

    def inner(self, given: Mapping[Any, Any], block: Block, seeds: Iterable[tuple[Value, Value]]) -> Reverser:
        copy = ir.Clone(given)
        copy.copies = self.copy.copies | copy.copies
        return replace(self, copy=copy, adjoints={}).run(block, seeds)

    def run(self, block: Block, seeds: Iterable[tuple[Value, Value]] = ()) -> Reverser:
        self.new.nodes.extend(self.copy.block(_without_effects(block)))
        for value, gradient in seeds:
            self.add(value, gradient)
        for node in reversed(block):
            self.new.location = node.location
            self.reverse(node)
        return self

    def add(self, value: Value, gradient: Term, partial: Term = 1, user: Value | None = None) -> None:
        """Adds `gradient * partial`, summed over the axes that only the `user` has."""
        if value not in self.active:
            return
        new, axes, dtype = self.new, self.copy(value.axes), ir.widen(value.dtype)
        gradient = new.value(gradient)
        factors = [new.value(each, gradient.dtype) for each in _factors(partial)]
        over = tuple(a for a in ir.ordered((*gradient.axes, *self.copy(user.axes if user else ()))) if a not in axes)
        is_masked = user in self.masked
        # What is the same in every term multiplies the sum.
        varying = [each for each in factors if not set(over).isdisjoint(each.axes)]
        if set(over).isdisjoint(gradient.axes) and varying:
            varying = [new.reduce("sum", new.broadcast(self.product(varying[0], varying[1:]), over), *over)]
            total = self.product(gradient, [*varying, *(f for f in factors if set(over).isdisjoint(f.axes))], is_masked)
        else:
            total = self.summed(self.product(gradient, varying, is_masked), over)
            total = self.product(total, [each for each in factors if each not in varying], is_masked)
        total = new.cast(total, dtype)
        self.adjoints[value] = new.value(self.adjoints[value] + total) if value in self.adjoints else total

    def summed(self, value: Value, over: tuple[Axis, ...], depth: int = _MOST_DEPTH) -> Value:
        """A factor that is itself made of a sum stays outside, so that both sums share a pass over the row."""
        new = self.new
        if over and isinstance(value, ir.Map) and _waits(value, over, depth):
            if value.op == "add":
                return new.map("add", *(self.summed(arg, over, depth - 1) for arg in value.args))
            factor, rest = sorted(value.args, key=lambda arg: not set(over).isdisjoint(arg.axes))
            return new.value(factor * self.summed(rest, over, depth - 1))
        return new.reduce("sum", new.broadcast(value, over), *over)

    def product(self, first: Value, factors: Sequence[Value], is_masked: bool = False) -> Value:
        """Small tiles are multiplied first. With `is_masked`, a zero in `first` wins over anything."""
        ordered = sorted((first, *factors), key=lambda each: len(each.axes))
        total = functools.reduce(functools.partial(self.new.map, "mul"), ordered)
        is_safe = not is_masked or all(map(_is_plain_number, factors))
        return total if is_safe else self.new.map("where", call("eq", first, 0), 0, total)

    def gradient(self, value: Value) -> Value:
        """With all the value's axes."""
        axes = self.copy(value.axes)
        return self.new.broadcast(self.adjoints.get(value) or self.new.const(0, ir.widen(value.dtype), axes), axes)

    def reverse(self, node: Node) -> None:
        if isinstance(node, ir.Store | ir.Atomic):
            self.write(node)
        elif isinstance(node, Loop | ir.If):
            if not self.active.isdisjoint([*ir.results(node), *ir.written([node])]):
                self.branch(node) if isinstance(node, ir.If) else self.loop(node)
        elif isinstance(node, ir.Map) and node.op == RECALL:
            self.copy.copies[node.args[0]] = self.copy(node)
            if node in self.adjoints:
                self.masked.update(node.args[:1] if node in self.masked else ())
                self.add(node.args[0], self.adjoints[node])
        elif isinstance(node, Value) and node in self.adjoints:
            self.value(node, self.adjoints[node], self.copy(node))

    def value(self, node: Value, gradient: Value, result: Value) -> None:
        new, copy = self.new, self.copy
        match node:
            case ir.Map("where", (condition, *arms)):
                self.masked.update(arms)
                self.add(arms[0], call("where", copy(condition), gradient, 0), user=node)
                self.add(arms[1], call("where", copy(condition), 0, gradient), user=node)
            case ir.Map(op, args):
                partials = (1,) if op in ("cast", "broadcast") else PARTIALS[op](result, *copy(args))
                self.masked.update(args if node in self.masked or op in ("maximum", "minimum") else ())
                for arg, partial in zip(args, partials, strict=True):
                    self.add(arg, gradient, partial, node)
            case ir.Reduce("sum", source):
                self.masked.update([source] * (node in self.masked))
                self.add(source, gradient)
            case ir.Reduce(_, source, over):
                is_it = new.cast(call("eq", copy(source), result), source.dtype)
                self.masked.add(source)
                self.add(source, is_it * (gradient / call("maximum", new.reduce("sum", is_it, *copy(over)), 1)))
            case ir.Scan(source, over):
                whole = self.gradient(node)
                before = new.emit(ir.Scan(whole, copy(over), dtype=whole.dtype, axes=whole.axes, location=new.location))
                self.add(source, new.reduce("sum", whole, copy(over)) - before + whole)
            case ir.Dot(left, right, _, addend):
                for side, other in ((left, right), (right, left)):
                    if side in self.active:
                        self.add(side, self.dot(self.gradient(node), copy(other), side))
                if addend:
                    self.add(addend, gradient)
            case ir.Load(memory, indices, fill):
                if memory in self.active:
                    add_to(new, self.gradients[memory], copy(indices), gradient, fill is not None)
                if fill is not None and fill in self.active:
                    pairs = zip(copy(indices), memory.extents, strict=True)
                    misses = [(index < 0) | (index >= extent.to(index.dtype)) for index, extent in pairs]
                    self.add(fill, call("where", functools.reduce(lambda x, y: x | y, misses), gradient, 0), user=node)
            case _:
                raise refuse(node, "threads")

    def dot(self, gradient: Value, other: Value, side: Value) -> Term:
        """The gradient is rounded to the dtype of the forward's sides, unless that has 8 bits."""
        new, dtype = self.new, other.dtype if other.dtype.bits > 8 else ir.f32
        over = [axis for axis in other.axes if axis not in self.copy(side.axes)]
        if not over:
            return gradient * other.to(gradient.dtype)
        sides = [new.cast(gradient, dtype), new.cast(other, dtype)]
        # The result's columns, which a matrix unit takes from the right side, are those that lie together in memory.
        is_swapped = any(axis not in other.axes for axis in self.copy(_columns(side)))
        return new.dot(sides[is_swapped], sides[not is_swapped], over[-1])

    def write(self, node: ir.Store | ir.Atomic) -> None:
        new, memory = self.new, node.memory
        if memory not in self.active:
            return
        if isinstance(node, ir.Atomic) and node.op not in ("add", "sub"):
            raise refuse(node, f"atomic_{node.op}")
        given, indices = self.gradients[memory], self.copy(node.indices)
        gradient = new.load(given, *indices, fill=new.const(0, given.dtype) if node.padded else None)
        gradient = new.cast(gradient, ir.widen(memory.dtype))
        if isinstance(node, ir.Atomic):
            self.add(node.args[0], gradient if node.op == "add" else -gradient)
            return
        if memory in self.overwritten and not isinstance(node, Add):
            new.store(given, indices, 0, node.padded)
        self.add(node.value, gradient)

    def outer_values(self, region: Loop | ir.If) -> list[Value]:
        """The active values from outside that its blocks read."""
        yielded = [carry.update for carry in region.carries] if isinstance(region, Loop) else ir.inputs(region)
        inside, own = [node for block in ir.blocks(region) for node in block], defined([region])
        return [each for each in dict.fromkeys([*yielded, *read(inside)]) if each in self.active and each not in own]

    def branch(self, node: ir.If) -> None:
        outer = self.outer_values(node)

        def arm(block: Block, values: Iterable[Value]) -> list[Value]:
            seeds = zip(values, [self.gradient(merge.result) for merge in node.merges], strict=True)
            return list(map(self.inner({}, block, seeds).gradient, outer))

        found = self.new.branch(
            self.copy(node.condition),
            lambda: arm(node.then, (merge.then for merge in node.merges)),
            lambda: arm(node.otherwise, (merge.otherwise for merge in node.merges)),
        )
        for value, gradient in zip(outer, found, strict=True):
            self.masked.add(value)
            self.add(value, gradient)

    def loop(self, loop: Loop) -> None:
        """The gradient of each value from outside is a carry that starts at zero and gains one term a step."""
        if isinstance(loop.over, ir.Threads):
            raise refuse(loop, "threads")
        new, outer = self.new, self.outer_values(loop)
        carries = [carry for carry in loop.carries if carry.inside in self.active]
        zeros = [new.const(0, ir.widen(value.dtype), self.copy(value.axes)) for value in outer]
        # A loop's result may have been recalled since, which this copy is not to disturb.
        again = self.inner({}, (), ()).copy.node(_without_effects((loop,))[0])
        assert isinstance(again, Loop)
        originals = dict(zip(_bound(again), _bound(loop), strict=True))

        def step(
            given: Mapping[Any, Any], seeds: Sequence[Value], sums: Sequence[Value]
        ) -> tuple[Reverser, list[Value]]:
            pairs = zip((carry.update for carry in carries), seeds, strict=True)
            inner = self.inner({originals[own]: value for own, value in given.items()}, loop.body, pairs)
            terms = zip(sums, map(inner.adjoints.get, outer), strict=True)
            return inner, [new.value(total + term) if term else total for total, term in terms]

        def backwards(given: Mapping[Any, Any], held: Sequence[Value]) -> list[Value]:
            inner, sums = step(given, held[: len(carries)], held[len(carries) :])
            return [*(inner.gradient(carry.inside) for carry in carries), *sums]

        def forwards(*held: Value) -> list[Value]:
            insides, sums = held[: len(loop.carries)], held[len(loop.carries) :]
            given: dict[Any, Any] = {each: each for each in originals}
            inner, totals = step(
                given | {c.inside: v for c, v in zip(again.carries, insides, strict=True)}, finals, sums
            )
            return [*(inner.copy(carry.update) for carry in loop.carries), *totals]

        finals = [self.adjoints.get(carry.result) or self.gradient(carry.result) for carry in carries]
        if is_ordered(loop, self.active, self.overwritten):
            rewinder = Rewinder(new, again, again)
            count, starts = rewinder.count(), [*(self.gradient(carry.result) for carry in carries), *zeros]
            results = rewinder.run(count, self.tapes.spans(new, loop, count), starts, backwards)
            finals = list(results[: len(carries)])
        else:
            results = new.loop(again.over, [*(carry.initial for carry in again.carries), *zeros], forwards)
            if isinstance(again.over, ir.While) and isinstance(made := new.nodes[-1], Loop):
                place = [carry.inside for carry in again.carries].index(again.over.condition)
                new.nodes[-1] = replace(made, over=ir.While(made.carries[place].inside))
        for value, total in zip(outer, results[len(results) - len(outer) :], strict=True):
            self.add(value, total)
        for carry, gradient in zip(carries, finals, strict=True):
            self.add(carry.initial, gradient)


def _bound(loop: Loop) -> list[Axis | Value]:
    variables = [ir.level_variable(loop.over)] if isinstance(loop.over, Stepped) else []
    return [*variables, *(carry.inside for carry in loop.carries)]


def _factors(term: Term) -> Iterator[Term]:
    if isinstance(term, ir.Expression) and term.op == "mul":
        for arg in term.args:
            yield from _factors(arg)
    elif not (isinstance(term, ir.Number) and term == 1):
        yield term


def _waits(value: Value, over: tuple[Axis, ...], depth: int) -> bool:
    """Whether one of its terms has a factor that needs a sum over these axes."""
    if not (depth and isinstance(value, ir.Map) and value.op in ("add", "mul")):
        return False
    if value.op == "add":
        return any(_waits(arg, over, depth - 1) for arg in value.args)
    pending = [arg for arg in value.args if set(over).isdisjoint(arg.axes)]
    for each in pending if len(pending) == 1 else ():
        pending += [arg for arg in each.args if arg not in pending] if isinstance(each, ir.Map) else []
        if isinstance(each, ir.Reduce) and each.over == over:
            return True
    return False


def _is_plain_number(factor: Value) -> bool:
    """Whether it is a constant or a scalar variable, such as an argument, which no `where` is there to guard."""
    return isinstance(factor, ir.Const) or (isinstance(factor, ir.Variable) and not factor.axes)


def _columns(side: Value) -> tuple[Axis, ...]:
    source = analysis.without_casts(side)
    return source.indices[-1].axes if isinstance(source, ir.Load) and source.indices else ()


def _without_effects(block: Block) -> Block:
    """Stores to rooms stay, since loads need them."""

    def is_effect(node: Node) -> bool:
        return isinstance(node, ir.Fence) or (isinstance(node, ir.Store | ir.Atomic) and not node.memory.is_room)

    return without(block, is_effect)
