"""Drops conversions that change no result, for a target on which they cost more than the arithmetic between them."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Map, Node, Value
from tilewheel.passes.simplify import simplify


def skip_round_trips(program: ir.Program) -> ir.Program:
    """An extreme or a choice of narrow numbers is one of them, so it need not be narrowed only to be widened again."""
    held_by: dict[Value, ir.DType] = {}
    """For wide values, a narrower dtype that holds them."""

    def widened(new: ir.Builder, value: Value, dtype: ir.DType) -> Value:
        match value:
            case Map("cast", [wide]) if wide.dtype is dtype and held_by.get(wide) is value.dtype:
                return wide
        wide = new.map("cast", value, dtype=dtype)
        held_by[wide] = value.dtype
        return wide

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        match node:
            case Map("cast", [narrow]) if narrow.dtype is not ir.boolean and node.dtype is ir.widen(narrow.dtype):
                new = ir.Builder(node.location)
                if not (isinstance(narrow, Map) and narrow.op == "where"):
                    return new.giving(widened(new, narrow, node.dtype))
                wide = new.map("where", narrow.args[0], *(widened(new, arm, node.dtype) for arm in narrow.args[1:]))
                held_by[wide] = narrow.dtype
                return new.giving(wide)
            case Map("maximum" | "minimum", (left, right)) if left in held_by and held_by[left] is held_by.get(right):
                held_by[node] = held_by[left]
        return None

    return simplify(ir.rewrite(program, rule))


def narrow_comparisons(program: ir.Program) -> ir.Program:
    """Tests a tile of `i32` for equality with fewer `i64`, such as positions with a label, in 32 bits."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Map) and node.op in ("eq", "ne") and node.args[0].dtype is ir.i64):
            return None
        for tile, other in (node.args, node.args[::-1]):
            match tile:
                case Map("cast", [narrow]) if narrow.dtype is ir.i32 and not set(narrow.axes) <= set(other.axes):
                    new, low = ir.Builder(node.location), other.to(ir.i32)
                    fits, same = ir.call(node.op, low.to(ir.i64), other), ir.call(node.op, narrow, low)
                    return new.giving(fits & same if node.op == "eq" else fits | same)
        return None

    return simplify(ir.rewrite(program, rule))


def narrow_divisions(program: ir.Program) -> ir.Program:
    """Divides an `i64`, or makes a float of it, in 32 bits where it is known to fit. Few chips do either in 64."""
    ranges = analysis.Ranges(program, program.dims)

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Map) and isinstance(original, Map) and node.args[0].dtype is ir.i64):
            return None
        new = ir.Builder(node.location)
        if node.op in ("floordiv", "mod") and all(ranges.of(arg).fits(ir.u32) for arg in original.args):
            return new.giving(ir.call(node.op, *(arg.to(ir.u32) for arg in node.args)).to(ir.i64))
        if node.op == "cast" and node.dtype.is_float and ranges.of(original.args[0]).fits(ir.i32):
            return new.giving(node.args[0].to(ir.i32).to(node.dtype))
        return None

    return simplify(ir.rewrite(program, rule))
