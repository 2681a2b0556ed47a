"""Keeps long f32 sums accurate: with Kahan's compensation, or in f64 where a chip has that at little cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Block, Builder, Carry, Dot, If, Loop, Map, Node, Program, Reduce, Term, Value, call, f32, f64
from tilewheel.passes.simplify import hoist_uniform, remove_dead_code, simplify

PLAIN_ADDS = 256
"""So many adds in a row lose less than 10⁻⁵ of the sum of magnitudes."""
_FEW_STEPS = 8
_PLAIN_DOTS = 1 << 14
"""For dots of narrow floats, whose own error is far larger."""


def add_exactly(new: Builder, total: Term, term: Term) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost, to be added with the next term. Past the floats, nothing is."""
    rounded = new.value(call("add", total, term))
    lost = call("sub", term, rounded - total)
    return rounded, new.value(call("where", abs(lost) < float("inf"), lost, 0))


def most_steps(program: Program, level: ir.Level, tile: int) -> int:
    """Of a level, with open tiles of this size. Bounds that are not fixed are taken to span the longest extent."""
    if not isinstance(level, ir.Tiles | ir.Range):
        return ir.MAX_EXTENT
    start, stop, *step = map(ir.constant, ir.bounds(level))
    if isinstance(level, ir.Tiles) and level.parent and level.parent.size:
        start, stop = 0, level.parent.size
    if start is None or stop is None:
        extents = [ir.constant(extent) for memory in program.operands for extent in memory.extents]
        start, stop = 0, max((ir.MAX_EXTENT if size is None else size for size in extents), default=1)
    size = level.axis.size or tile if isinstance(level, ir.Tiles) else step[0] or 1
    return -(-abs(stop - start) // abs(size))


def compensate_carries(program: Program, tile: int) -> Program:
    """Gives each long sum that a loop carries a second carry, for what its adds lose. `tile` is the least open size."""

    def depth(node: Node) -> int:
        inner = max(
            (depth(each) for block in ir.blocks(node) for each in block if isinstance(each, ir.Region)), default=1
        )
        return inner * (most_steps(program, node.over, tile) if isinstance(node, Loop) else 1)

    def visit(block: Block) -> Iterator[Node]:
        for node in block:
            limit = _PLAIN_DOTS if any(d.left.dtype.bits < 32 for d in ir.nodes_of([node], ir.Dot)) else PLAIN_ADDS
            # Outer loops first, since a compensated loop no longer looks like a sum to the one around it.
            for each in _compensated(node) if isinstance(node, Loop) and depth(node) > limit else [node]:
                yield ir.map_blocks(each, lambda body: tuple(visit(body)))

    if all(depth(loop) <= PLAIN_ADDS for loop in ir.nodes_of(program, Loop)):
        return program
    (grid,) = visit((program.grid,))
    assert isinstance(grid, ir.Grid)
    return simplify(replace(program, grid=grid))


def _compensated(loop: Loop) -> list[Node]:
    before = Builder(loop.location)
    sums = {loop.carries.index(found.carry): found for found in analysis.carried_sums(loop)}
    # The private ones first, since the others rebuild the body that holds their fades.
    for place, found in sorted(sums.items(), key=lambda pair: not pair[1].is_private):
        loop = _with_hidden_total(loop, found, before) if found.is_private else _with_lost(loop, place, before)
    return [*before.nodes, loop]


def _with_hidden_total(loop: Loop, found: analysis.CarriedSum, before: Builder) -> Loop:
    """The body adds its terms to what was lost, and the total moves to a carry that the body does not see."""
    carry, end, hidden = found.carry, Builder(loop.location), replace(found.carry.inside)
    total, lost = add_exactly(end, hidden * found.fade if found.fade else hidden, carry.update)
    carries = [Carry(hidden, carry.initial, total, carry.result) if each is carry else each for each in loop.carries]
    carries.append(Carry(carry.inside, before.const(0, f32, hidden.axes), lost, replace(hidden)))
    return replace(loop, carries=tuple(carries), body=(*loop.body, *end.nodes))


def loop_long_sums(program: Program, longest: int) -> Program:
    """Turns a sum along a whole axis that is longer into a loop over tiles, which works out its terms again."""
    stored = ir.written(program)

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Reduce) and node.op == "sum" and node.dtype is f32):
            return None
        axis = max(node.over, key=lambda each: (each.size or 0) if each.extent else 0)
        if axis.extent is None or (axis.size or 0) <= longest:
            return None
        terms = _along(node.source, axis)
        if any(isinstance(n, ir.Variable | ir.Scan | ir.Atomic) or getattr(n, "memory", None) in stored for n in terms):
            return None
        new, tile = Builder(node.location), replace(axis, size=None, extent=None)

        def step(total: Value) -> list[Term]:
            new.nodes.extend(nodes := ir.Clone({axis: tile}).block([*terms, node]))
            assert isinstance(nodes[-1], Value)
            return [total + nodes[-1]]

        return new.giving(new.loop(ir.Tiles(tile, new.const(0), axis.extent), [new.const(0, f32, node.axes)], step)[0])

    while any(rule(node, node) for node in ir.nodes_of(program, Reduce)):
        program = simplify(ir.rewrite(program, rule))
    return program


def _along(value: Value, axis: ir.Axis) -> list[Value]:
    """`value` and what it is made from along `axis`, each after its inputs."""
    found: dict[Value, None] = {}
    pending = [value]
    while pending:
        missing = [each for each in ir.inputs(pending[-1]) if axis in each.axes and each not in found]
        if missing:
            pending += missing
        else:
            found[pending.pop()] = None
    return list(found)


def rounding_residue(node: Node) -> tuple[Value, ...]:
    """If `node` is what `add_exactly` finds to be lost, the nodes that only serve to find that."""
    match node:
        case Map("where", (Map("lt", (Map("abs") as size, _)), Map("sub", (term, Map("sub") as gained)) as lost, _)):
            rounded, total = gained.args
            if isinstance(rounded, Map) and (rounded.op, rounded.args, size.args) == ("add", (total, term), (lost,)):
                return node, size, lost, gained
    return ()


def has_few_steps(level: ir.Level) -> bool:
    """Whether it is known to take too few steps for their roundings to matter."""
    start, stop, *step = [ir.constant(bound) for bound in ir.bounds(level)] or (None, None)
    return start is not None and stop is not None and abs(stop - start) <= _FEW_STEPS * abs([*step, 1][0] or 1)


def compensate_running_sums(program: ir.Program) -> ir.Program:
    """For sums that are read or rescaled on the way, which a backend therefore cannot regroup."""

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Loop) and isinstance(original, Loop)) or has_few_steps(node.over):
            return None
        before = ir.Builder(node.location)
        for found in analysis.carried_sums(original) if not ir.nodes_of(node.body, Dot) else ():
            if (found.fade or not found.is_private) and (found.carry.inside.axes or isinstance(node.over, ir.Tiles)):
                node = _with_lost(node, original.carries.index(found.carry), before)
        return [*before.nodes, node]

    return ir.rewrite(program, rule)


def _with_lost(loop: Loop, place: int, before: ir.Builder) -> Loop:
    inside, update = loop.carries[place].inside, loop.carries[place].update
    if not (isinstance(update, Map) and update.op == "add" and update in loop.body):
        return loop
    for base, term in (update.args, update.args[::-1]):
        is_faded = isinstance(base, Map) and base.op == "mul" and inside in base.args
        if base is inside or is_faded:
            new, lost = ir.Builder(update.location), replace(inside, name="lost")
            kept = lost * ir.inputs(base)[ir.inputs(base)[0] is inside] if is_faded else lost
            total, new_lost = add_exactly(new, base, term + kept)
            at, zero = loop.body.index(update), before.const(0, inside.dtype, inside.axes)
            body = (*loop.body[:at], *new.nodes, *loop.body[at + 1 :])
            grown = Loop(
                loop.over, (*loop.carries, Carry(lost, zero, new_lost, replace(lost))), body, location=loop.location
            )
            (result,) = ir.substitute_block((grown,), {update: total})
            assert isinstance(result, Loop)
            return result
    return loop


def carry_sums_in_f64(program: ir.Program) -> ir.Program:
    """For scalars, and for tiles that are read or rescaled on the way. It leaves those that can be regrouped."""
    chain = {value for loop in ir.nodes_of(program, Loop) for value in _long_chains(loop)}
    if not chain:
        return program
    # Each link is made in f64, and what reads it gets it rounded.
    variables = {link: replace(link, dtype=f64) for link in chain if isinstance(link, ir.Variable)}
    narrow: dict[Value, Value] = {
        old: Map("cast", (now,), dtype=f32, axes=old.axes, location=old.location) for old, now in variables.items()
    }
    rounded = set(narrow.values())

    def wide(new: Builder, value: Value) -> Value:
        return ir.inputs(value)[0] if value in rounded else new.cast(value, f64) if value.dtype is f32 else value

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        new, first, second = (Builder(node.location) for _ in range(3))
        after = [narrow[value] for value in ir.results(original) if value in narrow]
        if isinstance(node, Loop) and isinstance(original, Loop) and after:
            carries = tuple(
                Carry(variables[old.inside], wide(new, now.initial), wide(first, now.update), variables[old.result])
                if old.inside in narrow
                else now
                for old, now in zip(original.carries, node.carries, strict=True)
            )
            starts = [narrow[old.inside] for old in original.carries if old.inside in narrow]
            return [*new.nodes, replace(node, carries=carries, body=(*starts, *node.body, *first.nodes)), *after]
        if isinstance(node, If) and isinstance(original, If) and after:
            merges = tuple(
                ir.Merge(variables[old.result], wide(first, now.then), wide(second, now.otherwise))
                if old.result in narrow
                else now
                for old, now in zip(original.merges, node.merges, strict=True)
            )
            arms = (*node.then, *first.nodes), (*node.otherwise, *second.nodes)
            return [replace(node, then=arms[0], otherwise=arms[1], merges=merges), *after]
        if original not in chain:
            return None
        if isinstance(node, Dot) and node.addend:
            total = new.map("add", wide(new, node.addend), new.emit(replace(node, addend=None)).to(f64))
        else:
            assert isinstance(node, Map)
            total = new.emit(replace(node, args=tuple(wide(new, arg) for arg in node.args), dtype=f64))
        rounded.add(new.emit(Map("cast", (total,), dtype=f32, axes=total.axes, location=node.location)))
        return new.nodes

    grid = ir.map_blocks(program.grid, lambda body: ir.rewrite_block(body, rule, narrow))
    return remove_dead_code(hoist_uniform(replace(program, grid=grid)))


def _long_chains(loop: Loop) -> Iterator[Value]:
    """A `range` of scalar adds stays as it is written, as does an accumulator that is rescaled between dots."""
    is_scalar_loop = not isinstance(loop.over, ir.Tiles) and not ir.nodes_of(loop.body, Reduce, Dot)
    for found in analysis.carried_sums(loop):
        is_between_dots = found.fade and any(isinstance(link, Dot) for link in found.links)
        if not (found.is_regroupable or is_between_dots or (is_scalar_loop and not found.carry.inside.axes)):
            inner = [c.result for each in ir.nodes_of((loop,), Loop) for c in each.carries if c.inside in found.links]
            yield from (link for link in (*found.links, *inner) if isinstance(link, Value))
