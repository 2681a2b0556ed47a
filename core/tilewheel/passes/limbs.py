"""Works out 64-bit integers as two halves of 32 bits, for chips that have nothing wider."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.ir import Block, Builder, Const, Map, Node, Program, Reduce, Scan, Term, Value, call, f32, i32, u32
from tilewheel.passes.simplify import simplify

_DIVISION_ROUNDS = 4
"""Each finds 19 bits of the quotient or more."""


@dataclass(frozen=True)
class _Pair:
    """Two's complement, both halves as u32."""

    high: Value
    low: Value


class _Unsupported(Exception):
    pass


def _is_wide(value: Value) -> bool:
    return value.dtype.is_integer and value.dtype.bits == 64


def split_wide_integers(program: Program) -> Program:
    """Sums, extents, indices and shared memory that need 64 bits. Given any other use of them, it changes nothing.

    A scalar argument stays as it is, and the prelude takes it apart.
    """
    if not any(map(_is_wide, ir.nodes_of(program, Value))):
        return program
    if any(each.dtype.bits == 64 for each in program.operands):
        return program
    splitter = _Splitter(program)
    try:
        *prelude, grid = splitter.block((*program.prelude, program.grid))[0]
    except _Unsupported:
        return program
    assert isinstance(grid, ir.Grid)
    shared = tuple(half for memory in program.shared for half in splitter.halves.get(memory, [memory]))
    return simplify(replace(program, shared=shared, prelude=(*splitter.new.nodes, *prelude), grid=grid))


class _Arithmetic:
    def __init__(self, new: Builder) -> None:
        self.new = new

    def pair(self, high: Term, low: Term) -> _Pair:
        return _Pair(self.new.cast(high, u32), self.new.cast(low, u32))

    def where(self, condition: Term, a: _Pair, b: _Pair) -> _Pair:
        return self.pair(call("where", condition, a.high, b.high), call("where", condition, a.low, b.low))

    def add(self, a: _Pair, b: _Pair) -> _Pair:
        low = a.low + b.low
        return self.pair(a.high + b.high + (low < a.low).to(u32), low)

    def sub(self, a: _Pair, b: _Pair) -> _Pair:
        return self.pair(a.high - b.high - (a.low < b.low).to(u32), a.low - b.low)

    def neg(self, a: _Pair) -> _Pair:
        return self.sub(self.pair(0, 0), a)

    def mul(self, a: _Pair, b: _Pair) -> _Pair:
        (a1, a0), (b1, b0) = ((each.low >> 16, each.low & 0xFFFF) for each in (a, b))
        middle = a1 * b0 + (a0 * b0 >> 16)
        carried = a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)
        return self.pair(carried + a.high * b.low + a.low * b.high, a.low * b.low)

    def is_negative(self, a: _Pair, is_signed: bool) -> Value:
        return self.new.value(a.high.to(i32) < 0 if is_signed else False)

    def abs(self, a: _Pair, is_signed: bool) -> _Pair:
        return self.where(self.is_negative(a, True), self.neg(a), a) if is_signed else a

    def eq(self, a: _Pair, b: _Pair) -> ir.Expression:
        return call("eq", a.high, b.high) & call("eq", a.low, b.low)

    def lt(self, a: _Pair, b: _Pair, is_signed: bool) -> ir.Expression:
        is_below = a.high.to(i32) < b.high.to(i32) if is_signed else a.high < b.high
        return is_below | (call("eq", a.high, b.high) & (a.low < b.low))

    def shl(self, a: _Pair, count: int) -> _Pair:
        if count >= 32:
            return self.pair(a.low << min(count - 32, 32), 0)
        return self.pair(a.high << count | a.low >> 32 - count, a.low << count) if count else a

    def shr(self, a: _Pair, count: int, is_signed: bool) -> _Pair:
        high = a.high.to(i32 if is_signed else u32)
        if count >= 32:
            return self.pair(high >> 32, high >> min(count - 32, 32))
        return self.pair(high >> count, a.low >> count | a.high << 32 - count) if count else a

    def to_float(self, a: _Pair, is_signed: bool) -> Value:
        size = self.abs(a, is_signed)
        total = size.high.to(f32) * 2.0**32 + size.low.to(f32)
        return self.new.value(call("where", self.is_negative(a, True), -total, total) if is_signed else total)

    def divmod(self, a: _Pair, b: _Pair, is_signed: bool) -> tuple[_Pair, _Pair]:
        """Floored, and both 0 for a divisor of 0. Quotients of floats that fall just short are taken off in turn."""
        zero, one = self.pair(0, 0), self.pair(0, 1)
        quotient, rest, divisor = zero, self.abs(a, is_signed), self.abs(b, is_signed)
        inverse = (1 - 2.0**-20) / self.to_float(divisor, False)
        for _ in range(_DIVISION_ROUNDS):
            estimate = self.to_float(rest, False) * inverse
            high = (estimate * 2.0**-32).to(u32)
            part = self.pair(high, (estimate - high.to(f32) * 2.0**32).to(u32))
            quotient, rest = self.add(quotient, part), self.sub(rest, self.mul(part, divisor))
        is_done = self.lt(rest, divisor, False)
        quotient = self.where(is_done, quotient, self.add(quotient, one))
        rest = self.where(is_done, rest, self.sub(rest, divisor))
        if is_signed:
            differ = self.is_negative(a, True) ^ self.is_negative(b, True)
            rounds_down = differ & ~self.eq(rest, zero)
            quotient = self.where(
                differ, self.neg(self.where(rounds_down, self.add(quotient, one), quotient)), quotient
            )
            rest = self.where(rounds_down, self.sub(divisor, rest), rest)
            rest = self.where(self.is_negative(b, True), self.neg(rest), rest)
        return self.where(self.eq(b, zero), zero, quotient), self.where(self.eq(b, zero), zero, rest)


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.new = Builder(program.location)
        self.do = _Arithmetic(self.new)
        self.levels = ir.tile_levels(program)
        extents = [ir.constant(extent) for memory in program.operands for extent in memory.extents]
        self.longest = max((ir.MAX_EXTENT if size is None else size for size in extents), default=1)
        self.pairs: dict[Value, _Pair] = {x: self.do.pair(x >> 32, x) for x in program.scalars if _is_wide(x)}
        self.now: dict[Value, Value] = {}
        self.halves: dict[ir.Memory, list[ir.Shared]] = {
            memory: [replace(memory, name=f"{memory.name}_{half}", dtype=u32) for half in ("high", "low")]
            for memory in program.shared
            if memory.dtype.is_integer and memory.dtype.bits == 64
        }

    def block(self, block: Block, ends: Iterable[Value] = ()) -> tuple[Block, list[Value]]:
        """Also gives the parts of `ends` at the end of the block."""
        with self.new.inside() as scope:
            for node in block:
                self.new.location = node.location
                self.node(node)
            last = self.parts(ends)
        return tuple(scope.nodes), last

    def parts(self, values: Iterable[Value]) -> list[Value]:
        found = []
        for value in values:
            if pair := self.pairs.get(value):
                found += [self.new.broadcast(half, value.axes) for half in (pair.high, pair.low)]
            else:
                found.append(self.now.get(value, value))
        return found

    def variables(self, originals: Iterable[ir.Variable]) -> list[ir.Variable]:
        found = []
        for variable in originals:
            halves = [replace(variable, dtype=u32), replace(variable, dtype=u32)] if _is_wide(variable) else []
            self.pairs |= {variable: _Pair(*halves)} if halves else {}
            found += halves or [variable]
        return found

    def node(self, node: Node) -> None:
        if any(map(_is_wide, (bound for level in ir.levels(node) for bound in ir.bounds(level)))):
            raise _Unsupported
        match node:
            case ir.Grid():
                self.new.emit(replace(ir.substitute(node, self.now), body=self.block(node.body)[0]))
            case ir.Loop(carries=carries):
                level = ir.substitute(replace(node, carries=()), self.now).over
                initials, insides = self.parts(c.initial for c in carries), self.variables(c.inside for c in carries)
                body, updates = self.block(node.body, [c.update for c in carries])
                joined = tuple(map(ir.Carry, insides, initials, updates, self.variables(c.result for c in carries)))
                self.new.emit(ir.Loop(level, joined, body, location=node.location))
            case ir.If(condition, merges=merges):
                then, firsts = self.block(node.then, [merge.then for merge in merges])
                otherwise, seconds = self.block(node.otherwise, [merge.otherwise for merge in merges])
                merged = tuple(map(ir.Merge, self.variables(merge.result for merge in merges), firsts, seconds))
                self.new.emit(ir.If(self.parts([condition])[0], then, otherwise, merged, location=node.location))
            case ir.Load() | ir.Store() if node.memory in self.halves:
                self.access_halves(node)
            case ir.Load() | ir.Store():
                self.keep(node, {index: self.index(self.pairs[index]) for index in node.indices if _is_wide(index)})
            case Value() if any(map(_is_wide, (node, *ir.inputs(node)))):
                result = self.value(node)
                if isinstance(result, _Pair):
                    self.pairs[node] = result
                else:
                    self.now[node] = self.new.broadcast(result, node.axes)
            case _ if any(map(_is_wide, ir.inputs(node))):
                raise _Unsupported
            case _:
                self.keep(node, {})

    def access_halves(self, node: ir.Load | ir.Store) -> None:
        new, halves = self.new, self.halves[node.memory]
        indices = [
            new.broadcast(self.index(self.pairs[x]), x.axes) if _is_wide(x) else self.now.get(x, x)
            for x in node.indices
        ]
        if isinstance(node, ir.Store):
            for memory, half in zip(halves, self.parts([node.value]), strict=True):
                new.store(memory, indices, half, node.padded)
        else:
            fills = self.parts([node.fill]) if node.fill else [None, None]
            self.pairs[node] = _Pair(*(new.load(x, *indices, fill=y) for x, y in zip(halves, fills, strict=True)))

    def keep(self, node: Node, indices: dict[Value, Value]) -> None:
        inputs = {value: self.now[value] for value in ir.inputs(node) if value in self.now}
        inputs |= {index: self.new.broadcast(narrow, index.axes) for index, narrow in indices.items()}
        copy = self.new.emit(ir.substitute(node, inputs))
        if isinstance(node, Value) and isinstance(copy, Value) and copy is not node:
            self.now[node] = copy

    def index(self, pair: _Pair) -> Value:
        """One that no i32 holds stays out of range."""
        return self.new.map("where", call("eq", pair.high, 0), pair.low.to(i32), -1)

    def value(self, node: Value) -> _Pair | Term:
        match node:
            case Const(number):
                return self.do.pair(int(number) >> 32 & 0xFFFF_FFFF, int(number) & 0xFFFF_FFFF)
            case Map("cast" | "bitcast", (source,)):
                return self.convert(node, source)
            case Map():
                return self.map(node)
            case Reduce("sum") | Scan():
                return self.total(node)
            case Reduce("max" | "min" as op, source, over):
                high, low = self.parts([source])
                ordered = high.to(i32) if node.dtype is ir.i64 else high
                best = self.new.reduce(op, ordered, *over)
                others = call("where", call("eq", ordered, best), low, 0 if op == "max" else 0xFFFF_FFFF)
                return self.do.pair(best, self.new.reduce(op, others, *over))
        raise _Unsupported

    def convert(self, node: Map, source: Value) -> _Pair | Term:
        if ir.f64 in (source.dtype, node.dtype) or source.dtype.is_float:
            raise _Unsupported
        if not _is_wide(source):
            (narrow,) = self.parts([source])
            return self.do.pair(narrow.to(i32) >> 31 if source.dtype.kind == "signed" else 0, narrow)
        pair = self.pairs[source]
        if node.dtype.is_float:
            return self.new.cast(self.do.to_float(pair, source.dtype is ir.i64), node.dtype)
        if node.dtype is ir.boolean:
            return call("ne", pair.high | pair.low, 0)
        return pair if _is_wide(node) else self.new.cast(pair.low, node.dtype)

    def map(self, node: Map) -> _Pair | Term:
        do, op, is_signed = self.do, node.op, node.args[-1].dtype is ir.i64
        if op == "where":
            return do.where(self.parts(node.args[:1])[0], self.pairs[node.args[1]], self.pairs[node.args[2]])
        a, b, count = self.pairs[node.args[0]], self.pairs[node.args[-1]], ir.constant(node.args[-1])
        match op:
            case "broadcast":
                return a
            case "add" | "sub" | "mul":
                return {"add": do.add, "sub": do.sub, "mul": do.mul}[op](a, b)
            case "neg" | "abs":
                return do.neg(a) if op == "neg" else do.abs(a, is_signed)
            case "and" | "or" | "xor":
                return do.pair(call(op, a.high, b.high), call(op, a.low, b.low))
            case "not":
                return do.pair(~a.high, ~a.low)
            case "eq" | "ne":
                return do.eq(a, b) if op == "eq" else ~do.eq(a, b)
            case "lt" | "le":
                return do.lt(a, b, is_signed) if op == "lt" else ~do.lt(b, a, is_signed)
            case "maximum" | "minimum":
                return do.where(do.lt(a, b, is_signed), *((b, a) if op == "maximum" else (a, b)))
            case "shl" | "shr" if count is not None and count >= 0:
                return do.shl(a, count) if op == "shl" else do.shr(a, count, is_signed)
            case "floordiv" if count is not None and count > 0 and count.bit_count() == 1:
                return do.shr(a, count.bit_length() - 1, is_signed)
            case "mod" if count is not None and count > 0 and count.bit_count() == 1:
                return do.pair(a.high & (count - 1 >> 32), a.low & (count - 1 & 0xFFFF_FFFF))
            case "floordiv" | "mod":
                return do.divmod(a, b, is_signed)[op == "mod"]
        raise _Unsupported

    def length(self, axis: ir.Axis) -> int:
        """A tile is no longer than what it indexes, unless its bounds say so."""
        if axis.size is not None or axis not in self.levels:
            return self.longest if axis.size is None else axis.size
        start, stop = map(ir.constant, ir.bounds(self.levels[axis]))
        return self.longest if start is None or stop is None else stop - start

    def total(self, node: Reduce | Scan) -> _Pair:
        """The low halves are added up in fields so narrow that no sum of one wraps."""
        over = node.over if isinstance(node, Reduce) else (node.over,)
        width = 32 - math.prod(map(self.length, over)).bit_length()
        if width < 1:
            raise _Unsupported

        def add_up(term: Term) -> Value:
            return self.new.emit(replace(node, source=self.new.value(term), dtype=u32))

        high, low = self.parts([node.source])
        fields = (
            self.do.shl(self.do.pair(0, add_up(low >> shift & (1 << width) - 1)), shift)
            for shift in range(0, 32, width)
        )
        return functools.reduce(self.do.add, fields, self.do.pair(add_up(high), 0))
