"""How a reduction or a running sum goes on from one tile of a streamed axis to the next."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewheel import ir
from tilewheel.analysis import Scale
from tilewheel.ir import Axis, Carry, Node, Reduce, Scan, Value, call
from tilewheel.passes.across.folds import continued
from tilewheel.passes.compensate import add_exactly


@dataclass
class Scope:
    """A block being written: the body of the loop that streams `axis`, or the block around all such loops."""

    nodes: list[Node]
    axis: Axis | None = None
    level: ir.Tiles | None = None
    carries: list[Carry] = field(default_factory=list)
    copies: dict[Value, Value] = field(default_factory=dict)

    def builder(self, location: ir.Location) -> ir.Builder:
        new = ir.Builder(location)
        new.scopes = [ir.Scope(self.nodes)]
        return new


Chain = tuple[Scope, ...]


class Carrier:
    """Adds carries along `axes` to the innermost loop of a chain, and through `new` nodes to its body."""

    def __init__(self, chain: Chain, like: Value, axes: tuple[Axis, ...]) -> None:
        self._before, self.new = (scope.builder(like.location) for scope in chain[-2:])
        self._carries, self._name, self._axes = chain[-1].carries, like.name, axes
        self._initials: dict[Value, Value] = {}

    def start(self, initial: Value | ir.Number, dtype: ir.DType) -> ir.Variable:
        inside = self.new.variable(self._name, dtype, self._axes)
        is_value = isinstance(initial, Value)
        self._initials[inside] = initial if is_value else self._before.const(initial, dtype, self._axes)  # type: ignore[assignment, arg-type]
        return inside

    def finish(self, inside: ir.Variable, update: ir.Term) -> Value:
        result = self.new.variable(self._name, inside.dtype, self._axes)
        self._carries.append(Carry(inside, self._initials[inside], self.new.broadcast(update, self._axes), result))
        return result


def continue_scan(scan: Scan, chain: Chain) -> Value:
    carrier = Carrier(chain, scan, tuple(axis for axis in scan.axes if axis is not scan.over))
    before = carrier.start(0, scan.dtype)
    carrier.finish(before, before + carrier.new.reduce("sum", scan.source, scan.over))
    return carrier.new.value(before + scan)


def continue_fold(fold: ir.Fold, chain: Chain) -> Value:
    """A scan for the current tile, or a total for after the loop."""
    carrier, level = Carrier(chain, fold, tuple(axis for axis in fold.axes if axis is not fold.over)), chain[-1].level
    assert level
    before = [carrier.start(0, source.dtype) for source in fold.sources]
    is_later = carrier.new.index(level.axis, "start") > level.start
    totals = list(map(carrier.finish, before, continued(carrier.new, fold, before, is_later, is_scan=False)))
    return (
        continued(carrier.new, fold, before, is_later, is_scan=True)[fold.pick] if fold.is_scan else totals[fold.pick]
    )


def continue_reduction(part: Value, op: str, carrier: Carrier) -> Value:
    row = ir.REDUCTIONS[op]
    if row.result is None:
        total = carrier.start(row.identity(part.dtype), part.dtype)
        return carrier.finish(total, call(row.combine, total, part))
    # The index in `part` is kept if its element beats those of all earlier tiles.
    assert isinstance(part, Reduce)
    best, index = carrier.start(row.identity(part.source.dtype), part.source.dtype), carrier.start(-1, ir.i32)
    joined = call(row.combine, best, carrier.new.reduce(op.removeprefix("arg"), part.source, *part.over))
    improves = call("eq", best, best) & call("ne", joined, best)
    carrier.finish(best, joined)
    return carrier.finish(index, call("where", call("eq", index, -1) | improves, part, index))


@dataclass(frozen=True)
class Shift:
    """It follows a running maximum, but stays finite: -inf minus -inf would spoil a sum before any element counts."""

    before: Value
    after: Value
    last: Value


def continue_shift(part: Reduce, carrier: Carrier) -> Shift:
    before = carrier.start(part.dtype.min, part.dtype)
    after = call("maximum", before, part)
    return Shift(before, carrier.new.value(after), carrier.finish(before, after))


def continue_shifted_sum(part: Reduce, shift: Shift, scale: Scale, weight: Value | None, carrier: Carrier) -> Value:
    """The sum of the exponentials of what `part` reduces, rescaled whenever their shift grows."""
    new = carrier.new
    total, lost = (carrier.start(0, part.dtype) for _ in range(2))
    terms = call("exp", scale.times(part.source - shift.after))
    fade = call("where", call("eq", total, 0), 0, call("exp", scale.times(shift.before - shift.after)))
    more = new.reduce("sum", terms * weight if weight else terms, *part.over)
    new_total, new_lost = add_exactly(new, total * fade, more + lost * fade)
    carrier.finish(lost, new_lost)
    return carrier.finish(total, new_total)
