"""What each part of a split leaves in scratch, and how those partial results are combined."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.analysis import Fold, Linear, Rescaled, Selection
from tilewheel.ir import Builder, Carry, GridLevel, Loop, Term, Value, call
from tilewheel.passes.recurrences import stepped, without_terms
from tilewheel.passes.split.chains import REDUCTION_OF, Chain, maps_before
from tilewheel.passes.steps import scratch_like

Along = GridLevel | ir.Axis
"""A level of the grid, or a whole axis."""
Loader = Callable[[Value], Value]
"""Gives a partial result at the parts' numbers."""


def identity(new: Builder, op: str, like: Value) -> Value:
    number = ir.REDUCTIONS[REDUCTION_OF[op]].identity(like.dtype)
    return new.const(like.dtype.min if like.dtype is ir.f8e4m3 and op == "maximum" else number, like.dtype, like.axes)


def parts_axis() -> ir.Axis:
    return ir.Axis("part", -(10**6), counts_parts=True)


def fold(new: Builder, op: str, start: Value, count: Value, term: Callable[[Value], Term]) -> Value:
    """`start` joined to the terms of the first `count` parts."""
    axis = parts_axis()
    wide = start.dtype if start.dtype is ir.boolean else ir.widen(start.dtype)

    def step(total: Value) -> list[Term]:
        return [call(op, total, new.reduce(REDUCTION_OF[op], new.cast(term(new.index(axis)), wide), axis))]

    (total,) = new.loop(ir.Tiles(axis, new.const(0), count), [new.cast(start, wide)], step)
    return new.cast(total, start.dtype)


def first_with(new: Builder, best: Value, count: Value, load: Loader) -> Value:
    """The number of the first part whose result is `best`, or is NaN."""
    wide = ir.widen(best.dtype)

    def number(parts: Value) -> Term:
        own = load(parts).to(wide)
        is_found = call("eq", own, best.to(wide))
        return call("where", is_found | call("isnan", own) if wide.is_float else is_found, parts, count - 1)

    return fold(new, "minimum", new.broadcast(count - 1, best.axes), count, number)


def extent_along(host: Builder, along: Along, dims: Collection[Value] = ()) -> Value:
    """How many cells a partial result has."""
    if isinstance(along, ir.Axis):
        assert along.extent is not None
        return along.extent
    if ir.constant(along.start) == 0 and along.stop in dims:
        return along.stop
    return host.map("maximum", along.stop - along.start, 0)


@dataclass(frozen=True)
class Room:
    """Scratch for one value of each part of each instance."""

    scratch: ir.Scratch
    levels: Sequence[GridLevel]
    cells: Sequence[Along]
    has_parts_first: bool

    @staticmethod
    def allocate(
        host: Builder,
        value: Value,
        levels: Sequence[GridLevel],
        parts: Value,
        has_parts_first: bool,
        dims: Collection[Value] = (),
        ends_narrow: bool = False,
    ) -> Room:
        cells: list[Along] = [each for each in levels if isinstance(each, ir.Range) or each.axis in value.axes]
        cells += [axis for axis in value.axes if axis.extent is not None]
        extents = [extent_along(host, each, dims) for each in cells]
        extents.insert(0 if has_parts_first else len(extents), parts)
        scratch = scratch_like(f"{value.name or 'partial'}_parts", value.dtype, extents, value.location)
        scratch = replace(scratch, ends_narrow=ends_narrow)
        host.emit(ir.Allocate(scratch, location=value.location))
        return Room(scratch, levels, cells, has_parts_first)

    def save(self, new: Builder, part: Term, value: Value) -> None:
        """Of the instances that find the same value, the first does."""
        lacking = [each for each in self.levels if isinstance(each, ir.Tiles) and each.axis not in value.axes]
        firsts = (call("eq", new.index(level.axis, "start"), level.start) for level in lacking)
        indices = self._indices(new, part)
        new.branch(
            functools.reduce(operator.and_, firsts, new.value(True)), lambda: new.store(self.scratch, indices, value)
        )

    def load(self, new: Builder, part: Term) -> Value:
        return new.load(self.scratch, *self._indices(new, part))

    def _indices(self, new: Builder, part: Term) -> list[Term]:
        places: list[Term] = [
            new.index(x)
            if isinstance(x, ir.Axis)
            else (new.index(x.axis) if isinstance(x, ir.Tiles) else x.counter) - x.start
            for x in self.cells
        ]
        return [part, *places] if self.has_parts_first else [*places, part]


def starting_afresh(new: Builder, loop: Loop, original: Loop, chain: Chain) -> Loop:
    """`loop`, a copy of `original`, as a part runs it.

    Each linear carry adds one, for the product of its factors. So does a best that a NaN spoils, for its last winner.
    """
    carries, extra, body = [], [], ir.Builder(loop.location)
    kinds = [chain.kinds[carry] for carry in original.carries]
    peaks = {kind.peak for kind in kinds if isinstance(kind, Rescaled)}
    leaders = {kind.best for kind in kinds if isinstance(kind, Selection)}
    for carry, own, kind in zip(loop.carries, original.carries, kinds, strict=True):
        initial = carry.initial
        if own in peaks:
            # A part may be masked from its start, where -inf minus -inf would spoil its sums.
            finite = call("maximum", initial.to(ir.widen(initial.dtype)), float(initial.dtype.min))
            initial = new.cast(finite, initial.dtype)
        elif isinstance(kind, Fold) and own not in leaders:
            initial = identity(new, kind.op, initial)
        elif isinstance(kind, Rescaled | Linear):
            initial = identity(new, "add", initial)
        carries.append(replace(carry, initial=initial))
        if isinstance(kind, Linear):
            inside, one = replace(carry.inside), new.const(1.0, initial.dtype, initial.axes)
            update = body.broadcast(without_terms(body, loop.body, carry, inside, lambda value: value), inside.axes)
            extra.append(Carry(inside, one, update, replace(inside)))
        elif _keeps_nan(own, chain):
            found = analysis.classify_carries(loop).values()
            choice = next(each for each in found if isinstance(each, Selection) and each.best is carry)
            inside = replace(carry.inside, name="winner")
            update = body.map("where", choice.condition, body.cast(choice.candidate, inside.dtype), inside)
            extra.append(Carry(inside, initial, update, replace(inside)))
    return replace(loop, carries=(*carries, *extra), body=(*loop.body, *body.nodes))


def _keeps_nan(carry: Carry, chain: Chain) -> bool:
    """Whether it is a best by `minimum` or `maximum`, which no candidate beats once it has met a NaN."""
    leads = any(isinstance(kind, Selection) and kind.best is carry for kind in chain.kinds.values())
    return leads and isinstance(chain.kinds[carry], Fold) and carry.inside.dtype.is_float


def combine_carries(
    new: Builder, loop: Loop, chain: Chain, loads: Sequence[Loader], count: Value, now: Callable[[Value], Value]
) -> dict[Carry, Value]:
    """What each carry holds after `count` parts."""
    own = dict(zip(loop.carries, loads, strict=False))
    extra, found, winners = iter(loads[len(loop.carries) :]), dict[Carry, Value](), dict[Carry, Value]()
    for carry in loop.carries:
        kind, initial = chain.kinds[carry], now(carry.initial)
        if isinstance(kind, Fold):
            found[carry] = fold(new, kind.op, initial, count, own[carry])
            if _keeps_nan(carry, chain):
                winners[carry] = _winner_before_nan(new, kind.op, initial, count, own[carry], next(extra))
        elif isinstance(kind, Selection) and kind.best is carry:
            found[carry] = fold(new, "maximum" if kind.is_largest else "minimum", initial, count, own[carry])
        elif isinstance(kind, Linear):
            found[carry] = _in_turn(new, initial, count, next(extra), own[carry])
    for carry in (carry for carry in loop.carries if carry not in found):
        kind = chain.kinds[carry]
        if isinstance(kind, Selection):
            found[carry] = own[carry](
                winners.get(kind.best) or first_with(new, found[kind.best], count, own[kind.best])
            )
        elif isinstance(kind, Rescaled):
            found[carry] = _rescaled(new, loop, carry, kind, own, found[kind.peak], count, now)
    return found


def _winner_before_nan(new: Builder, op: str, initial: Value, count: Value, best: Loader, winner: Loader) -> Value:
    """The number of the part that has the last winner."""
    wide, last = ir.widen(initial.dtype), new.broadcast(count - 1, initial.axes)
    stop = fold(
        new, "minimum", last, count, lambda parts: call("where", call("isnan", best(parts).to(wide)), parts, last)
    )

    def running(parts: Value) -> Value:
        return new.map("where", parts <= stop, winner(parts), initial)

    return first_with(new, fold(new, op, initial, count, running), count, running)


def _in_turn(new: Builder, initial: Value, count: Value, factor: Loader, term: Loader) -> Value:
    level = ir.Range(part := new.variable("part", ir.i32), new.const(0), count, new.const(1))
    return new.loop(level, [initial], lambda value: [stepped(value, factor(part), term(part))])[0]


def _rescaled(
    new: Builder,
    loop: Loop,
    carry: Carry,
    kind: Rescaled,
    loads: Mapping[Carry, Loader],
    peak: Value,
    count: Value,
    now: Callable[[Value], Value],
) -> Value:
    """Each part's sum fades from its own peak to the last, by the author's formula."""
    own = {value for node in ir.walk([loop]) for value in (*ir.results(node), *ir.bound_inside(node))}
    ends = kind.peak.update, analysis.without_casts(kind.peak.update)

    def fade(before: Value) -> Value:
        made = {kind.peak.inside: before, **{end: new.cast(peak, end.dtype) for end in ends}}
        for node in maps_before(kind.fade, own, list(made)) or ():
            if isinstance(node, ir.Map):
                made[node] = new.map(node.op, *(made.get(arg) or now(arg) for arg in node.args), dtype=node.dtype)
            elif isinstance(node, ir.Const):
                made[node] = new.const(node.value, node.dtype)
        return made[kind.fade]

    initial = now(carry.initial)
    is_zero = isinstance(initial, ir.Const) and initial.value == 0
    start = initial if is_zero else new.value(initial * fade(now(kind.peak.initial)))
    return fold(new, "add", start, count, lambda parts: loads[carry](parts) * fade(loads[kind.peak](parts)))
