"""A maximum that only keeps exponentials in range has no gradient, and a sum rescaled by one is then a plain sum."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewheel import analysis, ir
from tilewheel.analysis import Fold, Rescaled
from tilewheel.ir import Block, Carry, Loop, Map, Memory, Node, Value
from tilewheel.passes.gradients.draft import Stepped, pruned, read


class _Change(NamedTuple):
    """What adding h to the maximum does to a value: it is multiplied by exp(rate * h), or else gains slope * h."""

    rate: float = 0
    slope: float = 0

    @property
    def is_none(self) -> bool:
        return abs(self.rate) + abs(self.slope) < 1e-6


_UNKNOWN = _Change(math.nan, math.nan)
_ZERO = _Change(math.inf)
"""That of a sum which has no terms yet, and so takes the change of its first."""


def _change(node: Value, changes: Sequence[_Change]) -> _Change:
    if all(change.is_none for change in changes):
        return _Change()
    x, y = changes[0], changes[-1]
    is_scaled, is_shifted = not any(c.slope for c in changes), not any(c.rate for c in changes)
    numbers = [arg.value for arg in ir.inputs(node) if isinstance(arg, ir.Const)]
    match node:
        case Map("cast" | "broadcast") if node.dtype.is_float:
            return x
        case Map("add") if _ZERO in changes:
            return (y if x is _ZERO else x) if is_scaled else _UNKNOWN
        case Map("add" | "sub") if is_scaled and math.isclose(x.rate, y.rate, rel_tol=1e-6):
            return x
        case Map("add" | "sub" as op) if is_shifted:
            return _Change(slope=x.slope + (y.slope if op == "add" else -y.slope))
        case Map("mul" | "div" as op) if is_scaled:
            return _Change(x.rate + (y.rate if op == "mul" else -y.rate))
        case Map("mul") if is_shifted and numbers:
            return _Change(slope=(x.slope + y.slope) * numbers[0])
        case Map("exp" | "exp2" as op) if is_shifted:
            return _Change(x.slope * (1 if op == "exp" else math.log(2)))
        case Map("log" | "log2" as op) if is_scaled:
            return _Change(slope=x.rate / (1 if op == "log" else math.log(2)))
        case Map("lt" | "le" | "eq" | "ne") if is_scaled and numbers == [0]:
            return _Change()
        case Map("where", (_, _, ir.Const(0))) if is_scaled and x.is_none:
            return changes[1]
        case ir.Reduce("sum") if is_scaled:
            return x
        case ir.Dot(addend=addend) if is_scaled:
            rate = x.rate + changes[1].rate
            return _Change(rate) if not addend or y is _ZERO or math.isclose(rate, y.rate, rel_tol=1e-6) else _UNKNOWN
    return _UNKNOWN


def _cancels(rest: Block, changes: dict[Value, _Change], ignored: Collection[Memory]) -> bool:
    """Whether nothing that the rest of a block does depends on the maximum. It adds to `changes`."""

    def change(value: Value) -> _Change:
        return changes.get(value, _Change())

    for node in rest:
        if isinstance(node, Value) and not isinstance(node, ir.Load | ir.Atomic):
            changes[node] = _change(node, list(map(change, ir.inputs(node))))
        elif not (isinstance(node, ir.Store) and node.memory in ignored):
            if all(change(value).is_none for value in read([node])):
                continue
            kinds = analysis.classify_carries(node) if isinstance(node, Loop) else {}
            sums = [carry for carry, kind in kinds.items() if kind == Fold("add") and _is_zero(carry.initial)]
            changes |= {carry.inside: _ZERO for carry in sums}
            if not all(_cancels(block, changes, ignored) for block in ir.blocks(node)):
                return False
            changes |= {carry.result: change(carry.update) for carry in sums}
            if not all(change(value).is_none for value in {*ir.inputs(node)} - {carry.update for carry in sums}):
                return False
    return True


def _is_zero(value: Value) -> bool:
    return isinstance(value, ir.Const) and value.value == 0


def without_shifts(body: Block, ignored: Collection[Memory]) -> Block:
    """For the body of a grid. The maximum and the sums may be left in the `ignored` memories as they are."""
    return _ending(body, ignored, ())[:-1]


def _ending(body: Block, ignored: Collection[Memory], yielded: tuple[Value, ...]) -> Block:
    """It ends with a node that reads what now stands for the values which a region takes from its end."""
    done: list[Node] = []
    rest = (*body, ir.Print((), yielded, (), location=body[0].location)) if body else ()
    while rest:
        node, rest = rest[0], rest[1:]
        new = ir.Builder(node.location)
        if isinstance(node, Loop) and (sums := _rescaled_sums(node)):
            rest = _with_plain_sums(new, node, sums, rest, ignored)
        else:
            new.emit(_inside(node, ignored))
            for peak in _maxima(node):
                if _cancels(rest, {peak: _Change(slope=1)}, ignored):
                    rest = ir.substitute_block(rest, {peak: new.map("stop_gradient", peak)})
        done += new.nodes
    return tuple(done)


def _inside(node: Node, ignored: Collection[Memory]) -> Node:
    if isinstance(node, Loop) and node.body:
        *body, last = _ending(node.body, ignored, tuple(carry.update for carry in node.carries))
        carries = (replace(carry, update=update) for carry, update in zip(node.carries, ir.inputs(last), strict=True))
        return replace(node, body=tuple(body), carries=tuple(carries))
    if isinstance(node, ir.If) and not node.merges:
        return ir.map_blocks(node, lambda block: without_shifts(block, ignored))
    return node


def _maxima(node: Node) -> list[Value]:
    if isinstance(node, Loop):
        kinds = analysis.classify_carries(node)
        return [each.result for each, kind in kinds.items() if kind == Fold("maximum") and each.result.dtype.is_float]
    return [node] if isinstance(node, ir.Reduce) and node.op == "max" and node.dtype.is_float else []


def _with_plain_sums(
    new: ir.Builder, loop: Loop, sums: Mapping[Carry, Rescaled], rest: Block, ignored: Collection[Memory]
) -> Block:
    """Writes a loop that finds the maximum and one that sums. Gives the rest of the block, which now reads those."""
    peak = next(iter(sums.values())).peak
    changes: dict[Value, _Change] = {peak.result: _Change(slope=1)}
    for carry, kind in sums.items():
        # A scale that is known only at run time gets a rate that nothing else cancels.
        scale = kind.exponential.scale
        changes[carry.result] = _Change(-math.e if scale.values else -abs(scale.number))
    (final,) = ir.results(
        new.emit(ir.Clone().node(replace(loop, carries=(peak,), body=pruned(loop.body, [peak.update]))))
    )
    if _cancels(rest, changes, ignored):
        final = new.map("stop_gradient", final)
    # It is saved ahead of its first use, so that the backward need not find it again.
    saves = [
        node for node in rest if isinstance(node, ir.Store) and node.memory in ignored and node.value is peak.result
    ]
    moved = (*ir.needed(rest, (index for store in saves for index in store.indices)), *saves)
    new.nodes.extend(ir.substitute_block(moved, {peak.result: final}))
    rest = tuple(node for node in rest if node not in moved)
    ends = {end: new.cast(final, end.dtype) for end in (peak.update, analysis.without_casts(peak.update))}
    fades = {kind.fade for kind in sums.values()}

    def started(carry: Carry) -> Carry:
        """A sum's first value fades once, to the final maximum."""
        if carry not in sums or _is_zero(carry.initial):
            return carry
        copy, fade = ir.Clone({peak.inside: peak.initial, **ends}), sums[carry].fade
        new.nodes.extend(copy.block(ir.needed(tuple(node for node in loop.body if node not in ends), [fade])))
        return replace(carry, initial=new.value(carry.initial * copy(fade)))

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        inner = ir.Builder(node.location)
        if isinstance(original, Value) and original in ends:
            return inner.giving(ends[original])
        if isinstance(node, Map) and isinstance(original, Map) and node.op == "mul" and fades & {*original.args}:
            return inner.giving(inner.broadcast(node.args[original.args[0] in fades], node.axes))
        return None

    others = replace(loop, carries=tuple(started(carry) for carry in loop.carries if carry is not peak))
    (plain,) = ir.rewrite_block((others,), rule, {peak.inside: final})
    assert isinstance(plain, Loop)
    new.emit(replace(plain, body=pruned(plain.body, (carry.update for carry in plain.carries))))
    return ir.substitute_block(rest, {peak.result: final})


def _rescaled_sums(loop: Loop) -> dict[Carry, Rescaled]:
    """All that depends on one running maximum, if that is sums."""
    kinds = analysis.classify_carries(loop)
    sums = {carry: kind for carry, kind in kinds.items() if isinstance(kind, Rescaled)}
    peaks, scales = {kind.peak for kind in sums.values()}, [kind.exponential.scale for kind in sums.values()]
    if len(peaks) != 1 or analysis.is_read_on_the_way(loop) or not all(map(scales[0].matches, scales)):
        return {}
    (peak,) = peaks
    after = analysis.Dependence((loop,)).on([peak.inside])
    is_alone = all(carry.update not in after for carry in loop.carries if carry is not peak and carry not in sums)
    is_pure = not ir.written([loop]) and peak.update in loop.body and isinstance(loop.over, Stepped)
    return sums if is_alone and is_pure else {}
