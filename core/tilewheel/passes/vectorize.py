"""Turns the steps of a `range` loop, or of threads that stride through a range, into tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Atomic, Block, Carry, If, Load, Loop, Map, Node, Range, Store, Value
from tilewheel.passes.compensate import has_few_steps
from tilewheel.passes.lockstep import Lockstep
from tilewheel.passes.recurrences import linear_combine, stepped, without_terms
from tilewheel.passes.simplify import remove_dead_code

_REDUCTIONS = {row.combine: row.name for row in ir.REDUCTIONS.values() if row.result is None}


def without_branches(loop: Loop) -> Loop | None:
    """None if it has inner loops, or uses what atomics give."""
    users = ir.users(loop.body)
    for node, around in ir.walk_nested(loop.body):
        is_write = isinstance(node, Store) or (isinstance(node, Atomic) and not users[node])
        if not (isinstance(node, If | ir.Const | ir.Index | Map | Load | ir.Reduce) or is_write):
            return None
        if around and isinstance(node, Store | Atomic) and not (node.indices or node.memory.mode.adds):
            return None
    flat = Lockstep(loop.body, loop.location)
    flat.block(loop.body)
    carries = tuple(replace(carry, update=flat.of(carry.update)) for carry in loop.carries)
    return replace(loop, body=tuple(flat.new.nodes), carries=carries)


def next_order(program: ir.Program) -> int:
    axes = (*ir.union_axes(ir.nodes_of(program, Value)), *ir.tile_levels(program))
    return 1 + max((axis.order for axis in axes), default=0)


def tile_strided_loops(program: ir.Program) -> ir.Program:
    """Threads that stride through a range together, and only count, may as well take tiles of it as vectors."""
    users, levels = ir.users(program), ir.tile_levels(program)

    def base_of(start: Value, threads: ir.Threads) -> ir.Index | None:
        """What the thread's number is added to, if that is its only use and cannot wrap."""
        if not (isinstance(start, Map) and start.op == "add" and users[threads.counter] == [start]):
            return None
        base = start.args[start.args[0] is threads.counter]
        if not (isinstance(base, ir.Index) and base.part == "start" and len(users[start]) == 1):
            return None
        room = (ir.MAX_EXTENT - 1) % (base.axis.size or 1) + 2
        return base if ir.constant(levels[base.axis].start) == 0 and room >= threads.count else None

    def only_counts(body: Block, counter: Value) -> bool:
        varying = analysis.Dependence(body).on([counter])
        return all(
            analysis.is_flag(program, node) or (analysis.is_count(node, users) and not varying.isdisjoint(node.indices))
            if isinstance(node, Store | Atomic)
            else analysis.is_pure(node) and not (isinstance(node, Load) and node.fill in varying)
            for node in body
        )

    # It replaces no value, so the nodes that it has not yet reached stay as they are.
    def rule(_: Node, original: Node) -> Sequence[Node] | None:
        match original:
            case Loop(ir.Threads() as threads, _, (*before, Loop(Range() as level, ()) as inner)):
                base, flat = base_of(level.start, threads), without_branches(inner)
                is_dense = ir.constant(level.step) == threads.count and all(map(analysis.is_pure, before))
                if base and is_dense and flat and only_counts(flat.body, level.counter):
                    axis = ir.Axis(level.counter.name, -1)
                    lanes = Lockstep(flat.body, inner.location, (level.counter, axis))
                    lanes.block(flat.body)
                    is_tile = isinstance(stop := level.stop, ir.Index) and (stop.axis, stop.part) == (base.axis, "stop")
                    tiles = ir.Tiles(axis, base, stop, base.axis if is_tile else None)
                    loop = Loop(tiles, (), tuple(lanes.new.nodes), location=original.location)
                    return [*(node for node in before if node is not level.start), loop]
        return None

    return ir.rewrite(program, rule)


def vectorize_loops(program: ir.Program, is_wanted: Callable[[Loop], bool], has_folds: bool = False) -> ir.Program:
    """Makes tiles of the wanted `range` loops whose steps meet only in sums, extremes and running sums.

    With `has_folds`, they may also meet in linear recurrences. Floats are then added in another order.
    """
    loops = [node for node in ir.nodes_of(program, Loop) if isinstance(node.over, Range) and is_wanted(node)]
    if not loops or ir.thread_counts(program):
        return program
    first = next_order(program)

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Loop) and isinstance(original, Loop) and original in loops):
            return None
        order = first + loops.index(original)
        loop = _as_tiles(program, node, order, has_folds) or _nest_as_tiles(program, node, order)
        return [loop] if loop else None

    return remove_dead_code(ir.rewrite(program, rule))


def tile_reducing_loops(program: ir.Program) -> ir.Program:
    """Makes tiles of the `range` loops that only reduce."""

    def only_reduces(loop: Loop) -> bool:
        reads = all(analysis.is_copy(node) or analysis.is_flag(program, node) for node in ir.accesses(loop.body))
        return bool(loop.carries) and reads and not has_few_steps(loop.over)

    return vectorize_loops(program, only_reduces)


def _as_tiles(program: ir.Program, loop: Loop, order: int, has_folds: bool) -> Loop | None:
    level, flat = loop.over, without_branches(loop)
    if not (isinstance(level, Range) and analysis.has_any_tiles(level) and flat):
        return None
    loop, body, axis = flat, flat.body, ir.Axis(level.counter.name, order)
    kinds, dependence = analysis.classify_carries(loop), analysis.Dependence(body)
    ops = {
        carry: kind.op for carry, kind in kinds.items() if isinstance(kind, analysis.Fold) and kind.op in _REDUCTIONS
    }
    linear = [
        carry
        for carry, kind in kinds.items()
        if has_folds and kind in (analysis.Linear(), analysis.Fold("mul")) and carry.inside.dtype in (ir.f32, ir.f64)
    ]
    ops |= dict.fromkeys(linear, "add")
    if len(ops) < len(kinds) or not _has_steps_apart(program, body, level.counter):
        return None
    lanes, users = Lockstep(body, loop.location, (level.counter, axis)), ir.users([loop])
    new, updates = lanes.new, {}
    # Each step starts from the identity, so that its update is its own term.
    for carry, op in ops.items():
        chain = dependence.on([carry.inside]) & dependence.of([carry.update])
        is_hidden = all(
            user in chain for link in chain - {carry.update} if isinstance(link, Value) for user in users[link]
        )
        is_plain = not any(isinstance(link, Map) and link.op == "cast" for link in chain)
        if not (is_hidden and is_plain and carry.update in body) or (len(users[carry.update]) > 1 and op != "add"):
            return None
        inside = carry.inside
        lanes.copies[inside] = new.const(
            ir.REDUCTIONS[_REDUCTIONS[op]].identity(inside.dtype), inside.dtype, inside.axes
        )
    ends: Mapping[Node, Carry] = {carry.update: carry for carry in ops}
    for node in body:
        lanes.block([node])
        if ended := ends.get(node):
            terms, inside = lanes.spread(lanes.of(ended.update)), ended.inside
            if ended in linear:
                factors = lanes.spread(without_terms(new, body, ended, new.const(1, inside.dtype), lanes.of))
                pairs = tuple(new.broadcast(each, terms.axes) for each in (factors, terms))
                fold = functools.partial(new.fold, linear_combine(inside.dtype, node.location), pairs, axis)
                updates[ended], lanes.copies[ended.update] = (
                    new.value(stepped(inside, fold(0, is_scan), fold(1, is_scan))) for is_scan in (False, True)
                )
                continue
            updates[ended] = new.map(ops[ended], inside, _reduced(new, ops[ended], terms, axis))
            if len(users[ended.update]) > 1:
                sums = ir.Scan(terms, axis, dtype=terms.dtype, axes=terms.axes, location=node.location)
                lanes.copies[ended.update] = new.value(inside + new.emit(sums))
    carries = tuple(replace(carry, update=updates[carry]) for carry in loop.carries)
    return Loop(ir.Tiles(axis, level.start, level.stop), carries, tuple(new.nodes), location=loop.location)


def _reduced(new: ir.Builder, op: str, terms: Value, axis: ir.Axis) -> Value:
    """Terms that are themselves such reductions need only one."""
    row = ir.REDUCTIONS[_REDUCTIONS[op]]
    match terms:
        case Map(name, (ir.Const(number), term) | (term, ir.Const(number))) if name == op:
            if number == row.identity(terms.dtype) and term.axes == terms.axes:
                return _reduced(new, op, term, axis)
        case ir.Reduce(row.name, source, over):
            return new.reduce(row.name, source, *over, axis)
    return new.reduce(row.name, terms, axis)


def _nest_as_tiles(program: ir.Program, loop: Loop, order: int) -> Loop | None:
    """For a loop that only hands its carries to an inner one over tiles, which then takes its steps too."""
    *before, inner = loop.body or (loop,)
    if not (isinstance(inner, Loop) and isinstance(inner.over, ir.Tiles) and all(map(analysis.is_pure, before))):
        return None
    handed = {(carry.initial, carry.result) for carry in inner.carries}
    if handed != {(carry.inside, carry.update) for carry in loop.carries} or len(inner.carries) != len(loop.carries):
        return None
    users, own = ir.users([loop]), {*before, *ir.bound_inside(loop)}
    if any(len(users[carry.inside]) > 1 for carry in loop.carries) or not own.isdisjoint(ir.bounds(inner.over)):
        return None
    merged = replace(inner, over=loop.over, body=(*before, *inner.body))
    if ir.nodes_of([merged], Store, Atomic) or not (tiled := _as_tiles(program, merged, order, has_folds=False)):
        return None
    return replace(loop, over=tiled.over, body=(replace(tiled, over=inner.over),))


def _has_steps_apart(program: ir.Program, body: Block, counter: Value) -> bool:
    """Whether no step touches a cell that another writes, other than to add to it."""
    accesses, varying = ir.accesses(body), analysis.Dependence(body).on([counter])
    for node in accesses:
        if isinstance(node, Load):
            if node.fill in varying:
                return False
        elif not (node.memory.mode is ir.Mode.ACCUMULATE or analysis.is_flag(program, node)):
            is_alone = all(other.indices == node.indices for other in accesses if other.memory is node.memory)
            if not (isinstance(node, Store) and is_alone and counter in node.indices):
                return False
        elif varying.isdisjoint(node.indices) and not (analysis.is_flag(program, node)):
            return False
    return True
