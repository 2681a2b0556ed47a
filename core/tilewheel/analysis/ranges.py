"""The numbers that each integer can take, whatever the arguments are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.analysis.carries import Fold, classify_carries
from tilewheel.ir import Axis, Carry, Const, Dot, Index, Loop, Map, Merge, Reduce, Scan, Value


@dataclass(frozen=True)
class Interval:
    """Both ends are included."""

    low: int
    high: int

    @staticmethod
    def of(dtype: ir.DType) -> Interval:
        return Interval(int(dtype.min), int(dtype.max))

    def __add__(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __mul__(self, other: Interval) -> Interval:
        return _hull(x * y for x, y in self.corners(other))

    def __or__(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def corners(self, other: Interval) -> Iterable[tuple[int, int]]:
        return itertools.product((self.low, self.high), (other.low, other.high))

    def fits(self, dtype: ir.DType) -> bool:
        return dtype.min <= self.low and self.high <= dtype.max


def _hull(numbers: Iterable[int]) -> Interval:
    found = list(numbers)
    return Interval(min(found), max(found))


_ZERO = Interval(0, 0)


class Ranges:
    """For a block or a program. `limits` has the most that some Dims can be."""

    def __init__(
        self, scope: ir.Program | ir.Block, dims: Iterable[Value], limits: Mapping[Value, int] | None = None
    ) -> None:
        self._exact = {dim: Interval(0, (limits or {}).get(dim, ir.MAX_EXTENT)) for dim in dims}
        self._tiles = ir.tile_levels(scope)
        self._counters: dict[Value, ir.Range | ir.Threads] = {}
        self.joins: dict[Value, tuple[Loop | ir.If, Carry | Merge]] = {}
        """The region that binds each carry and merge."""
        self._kinds: dict[Loop, Mapping[Carry, object]] = {}
        for node in ir.walk(scope):
            self._counters |= {
                each.counter: each for each in ir.levels(node) if isinstance(each, ir.Range | ir.Threads)
            }
            if isinstance(node, Loop):
                self.joins |= {variable: (node, c) for c in node.carries for variable in (c.inside, c.result)}
            elif isinstance(node, ir.If):
                self.joins |= {merge.result: (node, merge) for merge in node.merges}

    def of(self, value: Value) -> Interval:
        """What it holds."""
        exact = self.exact(value)
        return exact if exact.fits(value.dtype) else Interval.of(value.dtype)

    def exact(self, value: Value) -> Interval:
        """What it would hold if its own arithmetic did not wrap."""
        if value not in self._exact:
            # Without recursion along a chain of arithmetic, which may be long.
            pending = [value]
            while pending:
                node = pending[-1]
                args = node.args if isinstance(node, Map) else ()
                if unknown := [arg for arg in args if arg not in self._exact and not arg.dtype.is_float]:
                    pending += unknown
                elif pending.pop() not in self._exact:
                    # A carry may be met again on the way.
                    self._exact[node] = Interval.of(node.dtype)
                    self._exact[node] = self._found(node) or self._exact[node]
        return self._exact[value]

    def is_sum(self, value: Value) -> bool:
        """Whether it adds up a number of terms that the kernel does not spell out."""
        loop, carry = self.joins.get(value, (None, None))
        if isinstance(loop, Loop) and isinstance(carry, Carry):
            if loop not in self._kinds:
                self._kinds[loop] = classify_carries(loop)
            return self._kinds[loop][carry] == Fold("add")
        return isinstance(value, Dot | Scan) or (isinstance(value, Reduce) and value.op == "sum")

    def length(self, axis: Axis) -> int:
        """The most that a tile has along it."""
        if axis.extent is not None:
            return max(self.of(axis.extent).high, 0)
        return min(self._span(self._tiles[axis]), axis.size or ir.MAX_EXTENT)

    def _span(self, level: ir.Level) -> int:
        """The most indices that a loop covers."""
        if isinstance(level, ir.Tiles) and level.parent is not None:
            return self.length(level.parent)
        if not isinstance(level, ir.Tiles | ir.Range):
            return 2**64
        start, stop = self.of(level.start), self.of(level.stop)
        is_upward = isinstance(level, ir.Tiles) or self.of(level.step).low >= 0
        return max(stop.high - start.low, 0 if is_upward else start.high - stop.low, 0)

    def _found(self, value: Value) -> Interval | None:
        match value:
            case Const(number):
                return Interval(int(number), int(number))
            case Index(axis, part):
                return self._index(axis, part)
            case Map():
                return self._mapped(value)
            case Reduce("argmax" | "argmin", _, (axis,)):
                return self._index(axis, "lanes") | Interval(-1, -1)
            case Reduce("sum") | Scan() | Dot():
                addend = self.of(value.addend) if isinstance(value, Dot) and value.addend else _ZERO
                return addend + self._terms(value, frozenset())
            case Reduce("max" | "min" as op, source, over):
                identity = int(ir.REDUCTIONS[op].identity(value.dtype))
                is_filled = all(axis.extent is None or self.of(axis.extent).low > 0 for axis in over)
                return self.of(source) if is_filled else self.of(source) | Interval(identity, identity)
            case ir.Take(source):
                return self.of(source) | _ZERO
            case ir.Subgroup("lane"):
                return Interval(0, ir.SUBGROUP_SIZE - 1)
        if isinstance(level := self._counters.get(value), ir.Threads):
            return Interval(0, level.count - 1)
        if level is not None:
            start, stop = self.of(level.start), self.of(level.stop)
            is_upward = self.of(level.step).low >= 0
            return Interval(start.low, max(stop.high - 1, start.low)) if is_upward else start | stop
        return self._joined(value) if value in self.joins else None

    def _index(self, axis: Axis, part: str) -> Interval:
        level = self._tiles.get(axis)
        low, high = (self.of(level.start).low, self.of(level.stop).high) if level else (0, self.length(axis))
        return Interval(low, max(high - (part != "stop"), low))

    def _mapped(self, node: Map) -> Interval | None:
        if node.args[-1].dtype.is_float or node.dtype is ir.boolean:
            return None
        x, y = (*map(self.of, node.args[node.op == "where" :]), _ZERO)[:2]
        is_natural, bits = x.low >= 0 and y.low >= 0, node.dtype.bits
        match node.op:
            case "cast" | "broadcast":
                return x
            case "where":
                return x | y
            case "add" | "sub":
                return x + (y if node.op == "add" else -y)
            case "mul":
                return x * y
            case "neg":
                return -x
            case "abs":
                return Interval(max(x.low, -x.high, 0), max(x.high, -x.low))
            case "maximum" | "minimum":
                return _hull(map(max if node.op == "maximum" else min, x.corners(y)))
            case "floordiv":
                return _hull(a // b for a, b in x.corners(y)) if y.low > 0 else x | _ZERO if y.low == 0 else x | -x
            case "mod":
                return Interval(min(y.low + 1, 0), max(min(y.high - 1, x.high) if is_natural else y.high - 1, 0))
            case "and" if x.low >= 0 or y.low >= 0:
                return Interval(0, min(side.high for side in (x, y) if side.low >= 0))
            case "or" | "xor" if is_natural:
                return Interval(0, (1 << max(x.high, y.high).bit_length()) - 1)
            case "shl" | "shr" if 0 <= y.low and y.high < bits:
                return _hull(a << b if node.op == "shl" else a >> b for a, b in x.corners(y))
            case "shr":
                return x | _ZERO
            case "popcount" | "clz" | "ffs":
                return Interval(0, bits)
        return None

    def _terms(self, node: Value, counted: frozenset[Axis]) -> Interval:
        """Of a sum, whose `counted` axes have length 1."""
        assert isinstance(node, Reduce | Scan | Dot)
        each = self.of(node.left) * self.of(node.right) if isinstance(node, Dot) else self.of(node.source)
        for axis in node.over if isinstance(node, Reduce) else (node.over,):
            each *= Interval(0, 1 if axis in counted else self.length(axis))
        return each

    def _joined(self, value: Value) -> Interval | None:
        region, join = self.joins[value]
        if isinstance(join, Merge):
            return self.of(join.then) | self.of(join.otherwise)
        if self.is_sum(value) and isinstance(region, Loop):
            return self.of(join.initial) + self._gain(region, join, frozenset())
        return self.of(join.initial) | self._chosen(join.update, join.inside)

    def _chosen(self, value: Value, inside: Value) -> Interval:
        """For a carry that is only ever replaced, what may replace it."""
        if isinstance(value, Map) and value.op in ("floordiv", "shr") and value.args[0] is inside:
            # It only shrinks towards 0 or -1.
            is_natural = self.of(self.joins[inside][1].initial).low >= 0  # type: ignore[union-attr]
            return Interval(is_natural - 1, 0) if self.of(value.args[1]).low >= 0 else self.of(value)
        if isinstance(value, Map) and value.op in ("where", "maximum", "minimum"):
            others = [self._chosen(arg, inside) for arg in value.args[-2:] if arg is not inside]
            return others[0] | others[-1] if others else self.of(value)
        return self.of(value)

    def _gain(self, loop: Loop, carry: Carry, counted: frozenset[Axis]) -> Interval:
        """What a loop adds to a carry. Its tiles have as many elements in all as it has indices."""
        level = loop.over
        is_counted = isinstance(level, ir.Tiles) and level.parent in counted
        counted |= {level.axis} if isinstance(level, ir.Tiles) else set()
        step = self._added(carry.update, carry.inside, counted) or _ZERO
        return step * Interval(0, 1 if is_counted else self._span(level))

    def _added(self, value: Value, inside: Value, counted: frozenset[Axis]) -> Interval | None:
        """`value - inside`, or None if `value` is a term and does not hold the carry."""
        if value is inside:
            return _ZERO
        region, join = self.joins.get(value, (None, None))
        if isinstance(region, Loop) and isinstance(join, Carry) and value is join.result:
            before = self._added(join.initial, inside, counted)
            return before and before + self._gain(region, join, counted)
        if isinstance(value, Dot) and value.addend:
            before = self._added(value.addend, inside, counted)
            return before and before + self._terms(value, counted)
        is_chain = isinstance(value, Map) and value.op in ("add", "sub", "where", "broadcast")
        args = (join.then, join.otherwise) if isinstance(join, Merge) else ir.inputs(value)[-2:] if is_chain else ()
        parts = [self._added(arg, inside, counted) for arg in args]
        if not any(parts):
            return None
        left, right = (
            part or (self._terms(arg, counted) if isinstance(arg, Reduce | Dot) and self.is_sum(arg) else self.of(arg))
            for part, arg in ((parts[0], args[0]), (parts[-1], args[-1]))
        )
        op = value.op if isinstance(value, Map) else "where"
        return left + right if op == "add" else left + -right if op == "sub" else left | right
