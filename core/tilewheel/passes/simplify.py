"""Tidies a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TypeVar, cast

from tilewheel import ir
from tilewheel.analysis import is_pure
from tilewheel.ir import controls
from tilewheel.ir.nodes import (
    Atomic,
    Const,
    Dot,
    If,
    Loop,
    Map,
    Node,
    Program,
    Value,
)
from tilewheel.ir.walk import bounds, inputs, needed, rewrite, users, walk, walk_nested

Region = TypeVar("Region", ir.Grid, Loop)


def remove_dead_code(program: Program) -> Program:
    """Drops what no store, atomic or print needs, carries and merges included."""
    program = replace(program, grid=ir.map_blocks(program.grid, without_dead_code))
    body = list(walk(program.grid.body))
    touched = {node.memory for node in ir.accesses(program)}
    shared = tuple(memory for memory in program.shared if memory in touched)
    roots = [value for node in body for value in inputs(node)]
    roots += [value for level in program.grid.levels for value in bounds(level)]
    roots += [extent for memory in (*program.operands, *touched) for extent in memory.extents]
    roots += [axis.extent for node in body if isinstance(node, Value) for axis in node.axes if axis.extent]
    roots += [node.axis.extent for node in body if isinstance(node, ir.Index) and node.axis.extent]
    return replace(program, shared=shared, prelude=needed(program.prelude, roots))


def without_dead_code(block: ir.Block) -> ir.Block:
    """For a program's block or the host's."""
    needs: dict[Node, list[Node]] = {}
    live: set[Node] = set()
    for node, around in walk_nested(block):
        needs[node] = list(around[-1:])
        if isinstance(node, Loop | If):
            needs[node] += controls(node)
        else:
            needs[node] += inputs(node)
        if isinstance(node, Loop):
            for carry in node.carries:
                needs[carry.inside] = [node, carry.initial, carry.update]
                needs[carry.result] = [carry.inside]
        elif isinstance(node, If):
            needs.update({merge.result: [node, merge.then, merge.otherwise] for merge in node.merges})
        elif isinstance(node, Atomic) or not isinstance(node, Value):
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

    return ir.rewrite_block(block, prune)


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


def hoist_uniform(program: Program) -> Program:
    """Moves the scalars that need only the arguments to the prelude, where the host can work them out."""
    uniform: set[Node] = {*program.dims, *program.scalars, *program.prelude}
    known = {value_key(node): node for node in reversed(program.prelude) if isinstance(node, Const | Map)}
    prelude = list(program.prelude)

    def hoist(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Const | Map) and not node.axes and uniform.issuperset(inputs(node))):
            return None
        if known.setdefault(value_key(node), node) is node:
            uniform.add(node)
            prelude.append(node)
        return [ir.Alias(known[value_key(node)], location=node.location)]

    program = rewrite(program, hoist)
    return replace(program, prelude=tuple(prelude))


def value_key(node: Node) -> tuple[object, ...]:
    """Pure nodes with equal keys give equal values."""
    parts = (getattr(node, each.name) for each in fields(node) if each.name not in ("name", "location"))
    # As text, 0.0 differs from -0.0.
    return type(node), *(repr(part) if isinstance(part, float) else part for part in parts)


def without_repeats(region: Region) -> Region:
    """A value that the region's own body has worked out is not worked out again, there or further in."""
    firsts, outermost = dict[object, Value](), set(region.body)

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Value) and (is_pure(node) or isinstance(node, ir.Reduce | Dot))):
            return None
        if (first := firsts.get(key := value_key(node))) is not None:
            return [ir.Alias(first, location=node.location)]
        if original in outermost:
            firsts[key] = node
        return None

    return cast(Region, ir.rewrite_block((region,), rule)[0])


def without_idle_carries(program: Program) -> Program:
    """A carry that no step changes is its initial value."""
    loops = ir.nodes_of(program, Loop)
    conditions = {loop.over.condition for loop in loops if isinstance(loop.over, ir.While)}
    kept: dict[Value, Value] = {}
    for carry in (carry for loop in loops for carry in loop.carries):
        if carry.update is carry.inside and carry.inside not in conditions:
            kept |= dict.fromkeys((carry.inside, carry.result), kept.get(carry.initial, carry.initial))

    def drop(node: Node, _: Node) -> Sequence[Node] | None:
        if not isinstance(node, Loop):
            return None
        return [replace(node, carries=tuple(each for each in node.carries if each.result not in kept))]

    if not kept:
        return program
    grid = replace(program.grid, body=ir.substitute_block(program.grid.body, kept))
    # An inner loop that passed a carry on unchanged may have been its only update.
    return without_idle_carries(rewrite(replace(program, grid=grid), drop))


def simplify(program: Program) -> Program:
    """The normal form in which backends get a program."""
    return remove_dead_code(demote_unread_swaps(fuse_accumulation(remove_dead_code(hoist_uniform(program)))))
