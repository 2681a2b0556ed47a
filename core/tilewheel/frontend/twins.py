"""`axis(m)`, a second axis over a tile. It is that of a loop over the tile, in tiles as long, which runs one step."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.frontend.builder import Builder
from tilewheel.ir import Axis, Block

_SIZE = 64
"""Of an open tile, where tiles have its square."""


def twin(new: Builder, axis: Axis) -> Axis:
    """Its loop stays empty until the whole kernel is traced."""
    other = new.axis(f"{axis.name}2", new.pin(axis, _SIZE))
    new.twins[other] = new.twins.get(axis, axis)
    level = ir.Tiles(other, new.index(axis, "start"), new.index(axis, "stop"), axis)
    new.emit(ir.Loop(level, (), (), location=new.location))
    return other


def fill_twin_loops(sequence: ir.Sequence, twins: Collection[Axis]) -> ir.Sequence:
    """Each takes in what follows it, as far as its axis is used, and carries out what is used later."""
    body = sequence.body
    for axis in reversed(list(twins)):
        carried: dict[ir.Value, ir.Value] = {}
        body = _filled(body, axis, carried, ())
        body = _reading_results(body, axis, carried)
    return replace(sequence, body=body)


def _is_loop_over(node: ir.Node, axis: Axis) -> bool:
    return isinstance(node, ir.Loop) and isinstance(node.over, ir.Tiles) and node.over.axis is axis


def _uses(node: ir.Node, axis: Axis) -> bool:
    values = [value for inner in ir.walk([node]) for value in (*ir.inputs(inner), *ir.results(inner))]
    return any(axis in value.axes or (isinstance(value, ir.Index) and value.axis is axis) for value in values)


def _filled(block: Block, axis: Axis, carried: dict[ir.Value, ir.Value], yielded: tuple[ir.Value, ...]) -> Block:
    start = next((place for place, node in enumerate(block) if _is_loop_over(node, axis)), None)
    if start is None:
        return tuple(
            ir.map_blocks(node, lambda inner, node=node: _filled(inner, axis, carried, ir.inputs(node)))  # type: ignore[misc]
            for node in block
        )
    stop = 1 + max((place for place, node in enumerate(block) if _uses(node, axis)), default=start)
    loop, body, rest = block[start], block[start + 1 : stop], block[stop:]
    assert isinstance(loop, ir.Loop)
    # Whatever does not need the axis, and touches no memory that changes, stays ahead of the loop.
    ahead, inside, own = list[ir.Node](), list[ir.Node](), set[ir.Value]()
    for node in body:
        is_pure = analysis.is_pure(node) or bool(ir.crossed(node))
        if is_pure and not _uses(node, axis) and own.isdisjoint(ir.inputs(node)):
            ahead.append(node)
        else:
            inside.append(node)
            own.update(ir.results(node))
    new, carries = ir.Builder(loop.location), []
    for value in dict.fromkeys((*yielded, *(value for node in ir.walk(rest) for value in ir.inputs(node)))):
        if value in own and axis not in value.axes:
            before, carried[value] = (new.variable(value.name, value.dtype, value.axes) for _ in range(2))
            carries.append(ir.Carry(before, new.const(0, value.dtype, value.axes), value, carried[value]))  # type: ignore[arg-type]
    return (*block[:start], *ahead, *new.nodes, replace(loop, carries=tuple(carries), body=tuple(inside)), *rest)


def _reading_results(block: Block, axis: Axis, carried: dict[ir.Value, ir.Value]) -> Block:
    """The loop itself goes on reading its own values."""
    loop = next((node for node in ir.walk(block) if _is_loop_over(node, axis)), None)
    return ir.rewrite_block(block, lambda _, original: [original] if original is loop else None, carried)
