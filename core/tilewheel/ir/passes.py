"""Passes: functions from a program to a program that means the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewheel.ir.analysis import controls
from tilewheel.ir.building import NewNodes
from tilewheel.ir.dtypes import f32, i32
from tilewheel.ir.nodes import (
    Atomic,
    Const,
    Dot,
    Fence,
    If,
    Load,
    Loop,
    Map,
    Node,
    Print,
    Program,
    Store,
    Value,
)
from tilewheel.ir.walk import bounds, inputs, needed, rewrite, users, walk, walk_nested


def remove_dead_code(program: Program) -> Program:
    """Drops what no store, atomic or print needs, carries and merges included."""
    needs: dict[Node, list[Node]] = {}
    live: set[Node] = set()
    for node, around in walk_nested(program):
        needs[node] = list(around[-1:])
        if isinstance(node, Loop | If):
            needs[node] += [value for value in controls(node) if isinstance(value, Value)]
        else:
            needs[node] += inputs(node)
        if isinstance(node, Loop):
            for carry in node.carries:
                needs[carry.inside] = [node, carry.initial, carry.update]
                needs[carry.result] = [carry.inside]
        elif isinstance(node, If):
            needs.update({merge.result: [node, merge.then, merge.otherwise] for merge in node.merges})
        elif isinstance(node, Store | Atomic | Fence | Print):
            live.add(node)
    pending = list(live)
    while pending:
        fresh = set(needs.get(pending.pop(), ())) - live
        live |= fresh
        pending += fresh

    def prune(node: Node, original: Node) -> Sequence[Node] | None:
        if original not in live:
            return []
        if isinstance(node, Loop):
            return [replace(node, carries=tuple(carry for carry in node.carries if carry.inside in live))]
        if isinstance(node, If):
            return [replace(node, merges=tuple(merge for merge in node.merges if merge.result in live))]
        return None

    program = rewrite(program, prune)
    body = list(walk(program.grid.body))
    touched = {node.memory for node in body if isinstance(node, Load | Store | Atomic)}
    shared = tuple(memory for memory in program.shared if memory in touched)
    roots = [value for node in body for value in inputs(node)]
    roots += [value for level in program.grid.levels for value in bounds(level)]
    roots += [extent for memory in (*program.operands, *shared) for extent in memory.extents]
    roots += [axis.extent for node in body if isinstance(node, Value) for axis in node.axes if axis.extent]
    return replace(program, shared=shared, prelude=needed(program.prelude, roots))


def fuse_accumulation(program: Program) -> Program:
    """Turns `addend + a @ b` into one `Dot`, where nothing else reads the product."""
    readers = users(program)
    region = {node: around[-1:] for node, around in walk_nested(program)}

    def fuse(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Map) and isinstance(original, Map) and node.op == "add"):
            return None
        for side in (1, 0):
            product, addend, before = node.args[side], node.args[1 - side], original.args[side]
            if (
                isinstance(product, Dot)
                and product.addend is None
                and product.axes == addend.axes
                and len(readers[before]) == 1
                and region[before] == region[original]
            ):
                return [replace(product, addend=addend, name=node.name)]
        return None

    return rewrite(program, fuse)


def demote_unread_swaps(program: Program) -> Program:
    """A swap whose old value nothing reads is an atomic store."""
    readers = users(program)

    def demote(node: Node, original: Node) -> Sequence[Node] | None:
        if isinstance(node, Atomic) and isinstance(original, Value) and node.op == "swap" and not readers[original]:
            return [replace(node, op="store")]
        return None

    return rewrite(program, demote)


def expand_scaled_dots(program: Program) -> Program:
    """Turns each `dot_scaled` into an f32 dot of scaled sides, for targets with no block-scaled unit."""
    constants: dict[int, Value] = {}

    def number(value: int) -> Value:
        return constants.setdefault(value, Const(value, dtype=i32, location=program.location))

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Dot) and node.scales):
            return None
        new = NewNodes(node.location)

        def scaled(side: Value, scale: Value) -> Value:
            exponent = new.cast(scale, i32)
            # The top mantissa bit makes exponent 0 into 2 ** -127, and exponent 255 into NaN.
            is_special = new.map("eq", new.map("mod", exponent, number(255)), number(0))
            mantissa = new.map("where", is_special, number(1 << 22), number(0))
            bits = new.map("or", new.map("shl", exponent, number(23)), mantissa)
            factor = new.map("bitcast", bits, dtype=f32)
            return new.map("mul", new.cast(side, f32), factor)

        left, right = map(scaled, (node.left, node.right), node.scales)
        return [*new.nodes, replace(node, left=left, right=right, scales=())]

    expanded = rewrite(program, expand)
    return replace(expanded, prelude=(*expanded.prelude, *constants.values()))
