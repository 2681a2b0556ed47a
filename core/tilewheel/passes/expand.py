"""Writes operations that a target lacks in terms of those that it has."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Builder, Dot, Map, Node, Program, Reduce, Value, call, f32, i32
from tilewheel.passes.simplify import hoist_uniform, remove_dead_code


def expand_operations(program: Program, native: Collection[str] = ()) -> Program:
    """Replaces each row of `OPS` that has an expansion, apart from the `native` ones."""

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        if isinstance(node, ir.Fold):
            return [replace(node, combine=expand_combine(node.combine))]
        if not isinstance(node, Map) or node.op in native or not (expansion := ir.OPS[node.op].expansion):
            return None
        new = Builder(node.location)
        value = new.broadcast(expansion(*node.args), node.axes)
        # An expansion may use rows that have their own.
        return _expanded(new.giving(value))

    def _expanded(nodes: Sequence[Node]) -> Sequence[Node]:
        *body, last = nodes
        assert isinstance(last, ir.Alias)
        keeper = Map("broadcast", (last.value,), dtype=last.value.dtype, axes=last.value.axes, location=last.location)
        *body, kept = ir.rewrite_block((*body, keeper), expand)
        return [*body, replace(last, value=ir.inputs(kept)[0])]

    @functools.cache
    def expand_combine(combine: ir.Combine) -> ir.Combine:
        keepers = [Builder(result.location).copy(result) for result in combine.results]
        block, count = ir.rewrite_block((*combine.body, *keepers), expand), len(keepers)
        results = tuple(ir.inputs(keeper)[0] for keeper in block[-count:])
        return replace(combine, body=block[:-count], results=results)  # type: ignore[arg-type]

    nodes = [*ir.walk(program), *(node for fold in ir.nodes_of(program, ir.Fold) for node in fold.combine.body)]
    if not any(node.op not in native and ir.OPS[node.op].expansion for node in ir.nodes_of(nodes, Map)):
        return program
    return remove_dead_code(hoist_uniform(ir.rewrite(_without_prelude_rows(program, native), expand)))


def _without_prelude_rows(program: Program, native: Collection[str]) -> Program:
    """Moves rows to expand from the prelude to the body, where `rewrite` sees them, with what depends on them."""
    moved: list[Node] = []
    for node in program.prelude:
        is_lacking = isinstance(node, Map) and node.op not in native and ir.OPS[node.op].expansion
        moved += [node] if is_lacking or any(value in moved for value in ir.inputs(node)) else []
    prelude = tuple(node for node in program.prelude if node not in moved)
    return replace(program, prelude=prelude, grid=replace(program.grid, body=(*moved, *program.grid.body)))


def expand_scaled_dots(program: Program) -> Program:
    """Turns each `dot_scaled` into an f32 dot of scaled sides, for targets with no block-scaled unit."""

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Dot) and node.scales):
            return None
        new = Builder(node.location)

        def scaled(side: Value, scale: Value) -> Value:
            exponent = scale.to(i32)
            # The top mantissa bit makes exponent 0 into 2 ** -127, and exponent 255 into NaN.
            mantissa = call("where", call("eq", exponent % 255, 0), 1 << 22, 0)
            return new.value(side.to(f32) * (exponent << 23 | mantissa).bitcast(f32))

        left, right = map(scaled, (node.left, node.right), node.scales)
        return [*new.nodes, replace(node, left=left, right=right, scales=())]

    return hoist_uniform(ir.rewrite(program, expand)) if any(d.scales for d in ir.nodes_of(program, Dot)) else program


def dot_as_sum(new: Builder, dot: Dot) -> Value:
    """A dot that has no scales, as a product and a sum."""
    total = new.reduce("sum", dot.left.to(dot.dtype) * dot.right.to(dot.dtype), dot.over)
    return new.map("add", dot.addend, total, name=dot.name) if dot.addend else total


def place_of_extreme(new: Builder, node: Reduce) -> Value:
    """An "argmax" or "argmin" as two plain reductions: the least index at which the extreme, or a NaN, stands."""
    source, (axis,) = node.source, node.over
    is_found = call("eq", source, new.reduce(node.op.removeprefix("arg"), source, axis, name="extreme"))
    is_found = is_found | call("isnan", source) if source.dtype.is_float else is_found
    # The identity of min, which no index reaches.
    nowhere = ir.MAX_EXTENT
    first = new.reduce("min", call("where", is_found, new.index(axis), nowhere), axis, name="first")
    return new.map("where", call("eq", first, nowhere), -1, first, name=node.name)


def expand_arg_reductions(program: ir.Program) -> ir.Program:
    """Writes `argmax` and `argmin` as two plain reductions, of which the block may have the first already."""
    if not any(ir.REDUCTIONS[node.op].result for node in ir.nodes_of(program, Reduce)):
        return program
    blocks = {node: block for region in ir.walk([program.grid]) for block in ir.blocks(region) for node in block}
    builders: dict[int, ir.Builder] = {}

    def rule(node: Node, original: Node) -> Sequence[Node] | None:
        if not isinstance(node, Reduce):
            return None
        new = builders.setdefault(id(blocks[original]), ir.Builder(node.location))
        new.location = node.location
        new.nodes.clear()
        if ir.REDUCTIONS[node.op].result:
            return new.giving(place_of_extreme(new, node))
        return new.giving(new.reduce(node.op, node.source, *node.over, name=node.name))

    return ir.rewrite(program, rule)
