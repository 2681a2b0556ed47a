"""Moves `+=` out of the loops, branches and levels of the grid in which it always reaches the same cells."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import If, Loop, Node, Store
from tilewheel.passes.hoist import invariant_nodes
from tilewheel.passes.simplify import simplify


def sink_adds(program: ir.Program, held: Collection[ir.Axis] = ()) -> ir.Program:
    """The terms are summed in a carry, which is added once.

    Programs with dots are left, and so are rows of run-time extent unless they are `held` in any case.
    """

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not isinstance(node, Loop | If) or any(isinstance(level, ir.Threads) for level in ir.levels(node)):
            return None
        before, after, region = ir.Builder(node.location), [], node
        for store in (inner for block in ir.blocks(node) for inner in block if isinstance(inner, Store)):
            is_alone = ir.accesses([node], store.memory) == [store]
            is_bounded = all(axis.size or not axis.extent or axis in held for axis in store.value.axes)
            is_sum = store.memory.mode.adds and store.value.dtype.bits >= 32 and store not in staying
            if is_sum and is_alone and is_bounded and (sunk := _without(region, store, before)):
                region, last = sunk
                after.append(last)
        return [*before.nodes, region, *after]

    if ir.nodes_of(program, ir.Dot) or not any(operand.mode.adds for operand in program.operands):
        return program
    staying = _scatters_that_stay(program)
    return ir.rewrite(program, rule)


def _scatters_that_stay(program: ir.Program) -> set[Store]:
    """Those that could leave a branch but no loop, and would then add zeros wherever the branch is not taken."""
    scatters, dependence, found = analysis.scatters(program), analysis.Dependence(program), set()
    for node, around in ir.walk_nested(program):
        if isinstance(node, Store) and node in scatters:
            loop = next((region for region in reversed(around) if isinstance(region, Loop)), None)
            axes = [level.axis for level in ir.levels(loop) if isinstance(level, ir.Tiles)] if loop else []
            if not (loop and dependence.of(node.indices).isdisjoint([*ir.bound_inside(loop), *axes])):
                found.add(node)
    return found


def _without(region: Loop | If, store: Store, before: ir.Builder) -> tuple[Loop | If, Store] | None:
    """The region giving the sum of the store's terms, and the store that adds that."""
    block, term = next(block for block in ir.blocks(region) if store in block), store.value
    inner = {value for node in ir.walk([region]) for value in (*ir.results(node), *ir.bound_inside(node))}
    moved = ir.needed(invariant_nodes(region, block), store.indices)
    if any(index in inner and index not in moved for index in store.indices):
        return None
    before.nodes.extend(moved)
    zero, total = before.const(0, term.dtype, term.axes), before.variable(store.memory.name, term.dtype, term.axes)
    rest = ir.map_blocks(region, lambda each: tuple(node for node in each if node is not store and node not in moved))
    if isinstance(rest, If):
        merge = ir.Merge(total, *((term, zero) if block is ir.blocks(region)[0] else (zero, term)))
        return replace(rest, merges=(*rest.merges, merge)), replace(store, value=total, padded=True)
    new, inside = ir.Builder(store.location), replace(total)
    carry = ir.Carry(inside, zero, new.value(inside + term), total)
    loop = replace(rest, carries=(*rest.carries, carry), body=(*rest.body, *new.nodes))
    return loop, replace(store, value=total, padded=True)


def carry_sums(program: ir.Program) -> ir.Program:
    """Makes loops of the grid's levels along which all that it does is to sum by `+=`, and adds each sum once."""
    grid, dependence = program.grid, analysis.Dependence(program)
    stores = [node for node in grid.body if isinstance(node, Store)]
    work = [node for node in grid.body if node not in stores]
    is_sum = all(store.memory.mode is ir.Mode.ACCUMULATE and store.memory.dtype.bits >= 32 for store in stores)
    if not (stores and is_sum and all(analysis.is_pure(x) or isinstance(x, ir.Reduce | ir.Dot) for x in work)):
        return program
    places = dependence.of(index for store in stores for index in store.indices)
    levels = [level for level in grid.levels if ir.level_variable(level) not in places]
    if not (levels and all(map(analysis.has_any_tiles, levels))):
        return program
    varying, users = dependence.on(map(ir.level_variable, levels)), ir.users(program)
    terms, scalings = zip(*(_unscaled(store.value, varying) for store in stores), strict=True)
    dots = [term for term in terms if isinstance(term, ir.Dot) and not term.addend and len(users[term]) == 1]
    if ir.nodes_of(program, ir.Dot) != dots or any(term not in varying for term in terms):
        return program
    new = ir.Builder(grid.location)
    new.nodes.extend(node for node in work if node not in varying)

    def nest(rest: Sequence[ir.Tiles | ir.Range], *totals: ir.Value) -> Sequence[ir.Term]:
        if rest:
            return new.loop(rest[0], totals, functools.partial(nest, rest[1:]))
        new.nodes.extend(node for node in work if node in varying and node not in dots)
        pairs = zip(totals, terms, strict=True)
        return [new.emit(replace(term, addend=total)) if term in dots else total + term for total, term in pairs]

    totals = nest(levels, *(new.const(0, term.dtype, term.axes) for term in terms))
    has_steps = functools.reduce(operator.and_, (level.start < level.stop for level in levels))
    for store, total, steps in zip(stores, totals, scalings, strict=True):
        for step in steps:
            total = new.map(step.op, total, step.args[step.args[0] in varying])
        # With no steps, a divisor may well be 0.
        new.emit(
            replace(store, value=new.value(ir.call("where", has_steps, total, 0) if steps else total), padded=True)
        )
    grid = replace(grid, levels=tuple(each for each in grid.levels if each not in levels), body=tuple(new.nodes))
    return simplify(replace(program, grid=grid))


def _unscaled(value: ir.Value, varying: Collection[analysis.Source]) -> tuple[ir.Value, list[ir.Map]]:
    """Without the factors and divisors that every step shares, and the nodes that apply those."""
    if isinstance(value, ir.Map) and value.op in ("mul", "div"):
        for term, other in (value.args, value.args[::-1])[: 1 + (value.op == "mul")]:
            if other not in varying:
                inner, steps = _unscaled(term, varying)
                return inner, [*steps, value]
    return value, []
