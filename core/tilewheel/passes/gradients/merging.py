"""Joins the adds of an instance that reach the same cells, so that each cell is written once.

An add to one cell of a row joins an add to the whole row, under a `where`. One in a loop joins another loop over the
same tiles, in which its value is worked out again.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Block, Builder, Index, Loop, Node, Value, call
from tilewheel.passes.gradients.draft import Add, Stepped, read

_MOST_ADDS = 16
"""To one memory, since every pair is tried."""


class _Site(NamedTuple):
    add: Add
    loop: Loop | None

    @property
    def top(self) -> Node:
        return self.loop or self.add


def merge_adds(block: Block) -> Block:
    """For a block that `is_reorderable`."""
    block = tuple(ir.map_blocks(node, merge_adds) for node in block)
    for memory in dict.fromkeys(node.memory for node in ir.nodes_of(block, Add)):
        while len(sites := _sites(block, memory)) <= _MOST_ADDS:
            tries = (_merged(block, *pair) for pair in itertools.permutations(sites, 2))
            if (merged := next(filter(None, tries), None)) is None:
                break
            block = merged
    return block


def _sites(block: Block, memory: ir.Memory) -> list[_Site]:
    loops = [node for node in block if isinstance(node, Loop) and isinstance(node.over, Stepped)]
    places = [(node, None) for node in block] + [(node, loop) for loop in loops for node in loop.body]
    return [_Site(node, loop) for node, loop in places if isinstance(node, Add) and node.memory is memory]


def _merged(block: Block, small: _Site, large: _Site) -> Block | None:
    """With `small` taken into `large`."""
    new, copy = Builder(large.add.location), ir.Clone(_renaming(small.loop, large.loop))
    if small.loop:
        moved = ir.needed(small.loop.body, ir.inputs(small.add))
        own = {value for node in small.loop.body for value in ir.results(node)} - {*moved}
        own |= {carry.inside for carry in small.loop.carries}
        if not copy.copies or ir.nodes_of(moved, ir.Dot) or not own.isdisjoint(read((*moved, small.add))):
            return None
        new.nodes.extend(copy.block(moved))
    term, spread = copy(small.add.value), set[Axis]()
    for index, other, extent in zip(copy(small.add.indices), large.add.indices, large.add.memory.extents, strict=True):
        if _key(index) != _key(other):
            if not (isinstance(other, Index) and other.axis not in spread and _spans(other, extent, large.loop)):
                return None
            spread.add(other.axis)
            term = new.map("where", call("eq", other.to(index.dtype), index), term, 0)
    kept = ir.union_axes(each for each in large.add.indices if spread.isdisjoint(each.axes))
    is_once = small.loop or not large.loop or (isinstance(large.loop.over, ir.Tiles) and large.loop.over.axis in spread)
    if not (is_once and copy(ir.union_axes(small.add.indices)) == kept == _unspread(large.add, spread)):
        return None
    new.emit(replace(large.add, value=new.value(large.add.value + term), padded=small.add.padded or large.add.padded))
    top = [replace(large.loop, body=_with(large.loop.body, large.add, new.nodes))] if large.loop else new.nodes
    rest = [replace(small.loop, body=_with(small.loop.body, small.add, []))] if small.loop else []
    first, last = block.index(large.top), block.index(small.top)
    if first > last:
        return _with(_with(block, large.top, top), small.top, rest)
    # The larger one waits for the other's value, and what needs its loop waits with it.
    after = analysis.Dependence(block).on(ir.results(large.top))
    if not after.isdisjoint(read([small.top])):
        return None
    between = block[first + 1 : last]
    waiting = [node for node in between if not after.isdisjoint(read([node]))]
    return (*block[:first], *(n for n in between if n not in waiting), *rest, *top, *waiting, *block[last + 1 :])


def _unspread(add: Add, spread: set[Axis]) -> tuple[Axis, ...] | None:
    """Its other axes, if each of these is in one index alone."""
    is_alone = all(sum(axis in index.axes for index in add.indices) == 1 for axis in spread)
    return tuple(axis for axis in ir.union_axes(add.indices) if axis not in spread) if is_alone else None


def _renaming(source: Loop | None, target: Loop | None) -> dict[Any, Any]:
    """Empty unless they are two loops with the same steps."""
    if not (source and target) or source is target or type(source.over) is not type(target.over):
        return {}
    assert isinstance(source.over, Stepped) and isinstance(target.over, Stepped)
    left, right = ir.level_variable(source.over), ir.level_variable(target.over)
    is_alike = ir.bounds(source.over) == ir.bounds(target.over) and getattr(left, "size", 0) == getattr(
        right, "size", 0
    )
    return {left: right} if is_alike else {}


def _key(index: Value) -> object:
    if isinstance(index, ir.Map):
        return index.op, index.dtype, *(map(_key, index.args) if index.axes else index.args)
    return (index.axis, index.part) if isinstance(index, Index) else index


def _spans(index: Index, extent: Value, loop: Loop | None) -> bool:
    if loop and isinstance(loop.over, ir.Tiles) and loop.over.axis is index.axis:
        return index.part == "lanes" and ir.constant(loop.over.start) == 0 and loop.over.stop is extent
    return index.part == "lanes" and index.axis.extent is extent


def _with(block: Block, old: Node, new: list[Any]) -> Block:
    place = block.index(old)
    return (*block[:place], *new, *block[place + 1 :])
