"""Moves an elementwise launch to a store of another launch, which already holds the tiles that it would load.

The backward of an activation then runs in the epilogue of the product before it, with no scratch between the two.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.analysis import Source
from tilewheel.ir import Block, Grid, Launch, Memory, Mode, Node, Store, Value
from tilewheel.passes.gradients.draft import loaded, without
from tilewheel.passes.gradients.launches import prelude_of
from tilewheel.passes.steps import make_launch, tidy_steps, with_arguments

_MOST_OPERANDS = 16
_MOST_STEPS = 64
"""Since every pair is tried."""


def fuse_launches(sequence: ir.Sequence) -> ir.Sequence:
    while len(sequence.body) <= _MOST_STEPS and (body := next(_fusions(sequence), None)):
        sequence = replace(sequence, body=body)
    return tidy_steps(sequence)


def _fusions(sequence: ir.Sequence) -> Iterator[Block]:
    grids = {step: _grid_of(step) for step in sequence.body if isinstance(step, Launch)}
    small = [step for step, grid in grids.items() if _is_elementwise(step, grid)]
    for guest, host in itertools.product(reversed(small), grids):
        if guest is host or len({*guest.operands, *host.operands}) > _MOST_OPERANDS:
            continue
        is_later = sequence.body.index(guest) > sequence.body.index(host)
        grid = _fused(host, grids[host], grids[guest], is_later)
        if grid and (around := _around(sequence.body, host, guest)):
            grid = _without_dead_stores(grid, (*around[0], *around[1]))
            modes = {memory: own.mode for memory, own in _pairs(host) if own.mode.adds}
            modes |= dict.fromkeys(ir.written([grids[guest]]), Mode.OUT)
            assigned = {memory: Mode.OUT for memory, own in _pairs(host) if not own.mode.adds}
            yield (*around[0], make_launch(sequence, grid, prelude_of(grid), assigned | modes), *around[1])


def _pairs(launch: Launch) -> Iterator[tuple[Memory, ir.GlobalOperand]]:
    return zip(launch.operands, launch.program.operands, strict=True)


def _grid_of(launch: Launch) -> Grid:
    """With the host's own memories."""
    grid = with_arguments((*launch.program.prelude, launch.program.grid), launch)[-1]
    assert isinstance(grid, Grid)
    return grid


def _source(index: Value) -> Source:
    return index.axis if isinstance(index, ir.Index) and index.part == "lanes" else index


def _key(extent: Value) -> object:
    if isinstance(extent, ir.Map):
        return extent.op, extent.dtype, *map(_key, extent.args)
    return extent.value if isinstance(extent, ir.Const) else extent


def _is_plain(launch: Launch, grid: Grid) -> bool:
    """Whether its stores are all that it does, and the host knows all of its prelude."""
    is_known = all(isinstance(node, ir.Const | ir.Map) for node in launch.program.prelude)
    return is_known and not launch.program.shared and not ir.thread_counts(launch.program) and bool(grid.body)


def _covering(launch: Launch, grid: Grid) -> Iterator[Store]:
    """The stores that alone assign every cell of a memory, and whose indices are the variables of their levels."""
    for memory, own in _pairs(launch):
        found = ir.accesses([grid], memory)
        if own.mode is Mode.OUT and len(found) == 1 and analysis.is_covered(launch.program, own):
            store = found[0]
            if isinstance(store, Store) and all(isinstance(each, ir.Index | ir.Variable) for each in store.indices):
                yield store


def _is_elementwise(launch: Launch, grid: Grid) -> bool:
    """Whether it assigns whole memories of one shape, each cell from its own indices alone."""
    stores = ir.nodes_of([grid], Store)
    is_simple = all(
        isinstance(node, ir.Const | ir.Map | ir.Load | Store) or (isinstance(node, ir.Index) and node.part == "lanes")
        for node in grid.body
    )
    if not (is_simple and _is_plain(launch, grid) and set(stores) == set(_covering(launch, grid))):
        return False
    orders = {tuple(map(_source, store.indices)) for store in stores}
    return len(orders) == 1 and set(*orders).issuperset(ir.union_axes(ir.nodes_of([grid], Value)))


def _fused(launch: Launch, host: Grid, guest: Grid, is_later: bool) -> Grid | None:
    """None unless the guest reads something that the host has in hand at one of its stores."""
    first = ir.nodes_of([guest], Store)[0]
    order, shape = list(map(_source, first.indices)), list(map(_key, first.memory.extents))
    loads = ir.nodes_of([guest], ir.Load)
    aligned = [load for load in loads if list(map(_source, load.indices)) == order and load.fill is None]
    if not _is_plain(launch, host) or not ir.written([guest]).isdisjoint(launch.operands):
        return None
    for site in reversed([each for each in _covering(launch, host) if list(map(_key, each.memory.extents)) == shape]):
        held = _in_hand(launch, host, site, is_later)
        known: dict[Source, Value] = {load: held[load.memory] for load in aligned if load.memory in held}
        if known and ir.written([host]).isdisjoint(load.memory for load in loads if load not in known):
            moved = _moved(guest.body, {**dict(zip(order, site.indices, strict=True)), **known})
            return _with_after(host, site, moved)
    return None


def _in_hand(launch: Launch, host: Grid, site: Store, with_stores: bool) -> dict[Memory, Value]:
    """What memories hold at the indices of `site`, by the accesses of its block up to there."""
    block = next(block for node in ir.walk([host]) for block in ir.blocks(node) if site in block)
    order, stores, written = list(map(_source, site.indices)), set(_covering(launch, host)), ir.written([host])
    held: dict[Memory, Value] = {}
    for node in block[: block.index(site) + 1]:
        if isinstance(node, ir.Load | Store) and list(map(_source, node.indices)) == order:
            if isinstance(node, Store) and with_stores and node in stores:
                held[node.memory] = node.value
            elif isinstance(node, ir.Load) and node.memory not in written:
                held[node.memory] = node
    return held


def _moved(body: Block, given: Mapping[Source, Value]) -> list[Node]:
    """With other indices, whose axes its values then take."""
    new, copies = ir.Builder(body[0].location), dict(given)

    def copy(values: Sequence[Value]) -> list[Value]:
        return [copies.get(_source(value), value) for value in values]

    for node in (node for node in body if node not in given):
        new.location = node.location
        match node:
            case ir.Const(number):
                copies[node] = new.const(number, node.dtype)
            case ir.Map("broadcast", args):
                (copies[node],) = copy(args)
            case ir.Map(op, args):
                copies[node] = new.map(op, *copy(args), dtype=node.dtype, name=node.name)
            case ir.Load(memory, indices, fill):
                copies[node] = new.load(memory, *copy(indices), fill=fill and copy([fill])[0])
            case Store(memory, indices, value):
                new.store(memory, copy(indices), copy([value])[0])
    return new.nodes


def _with_after(grid: Grid, site: Store, nodes: Sequence[Node]) -> Grid:
    def visit(block: Block) -> Block:
        if site in block:
            return (*block[: block.index(site) + 1], *nodes, *block[block.index(site) + 1 :])
        return tuple(ir.map_blocks(node, visit) for node in block)

    return replace(grid, body=visit(grid.body))


def _touched(step: Node) -> tuple[set[Memory], set[Memory]]:
    """All that a step touches, and what of that it changes."""
    changed = {each.memory for each in ir.nodes_of([step], ir.Allocate, ir.Clear)}  # type: ignore[attr-defined]
    pairs = [pair for launch in ir.nodes_of([step], Launch) for pair in _pairs(launch)]
    changed |= {memory for memory, own in pairs if own.mode is not Mode.IN}
    return changed | {memory for memory, _ in pairs}, changed


def _around(steps: Block, *pair: Launch) -> tuple[Block, Block] | None:
    """The other steps, as those before and after a launch that stands for both. None if one has to lie between."""
    start, stop = sorted(map(steps.index, pair))

    def meet(left: Node, right: Node) -> bool:
        (used, changed), (other_used, other_changed) = _touched(left), _touched(right)
        return not (changed.isdisjoint(other_used) and other_changed.isdisjoint(used))

    between, waiting = steps[start + 1 : stop], [steps[start]]
    for step in between:
        waiting += [step] * any(meet(step, each) for each in waiting)
    if any(isinstance(step, ir.Region) for step in between) or any(meet(steps[stop], each) for each in waiting[1:]):
        return None
    return (*steps[:start], *(step for step in between if step not in waiting)), (*waiting[1:], *steps[stop + 1 :])


def _without_dead_stores(grid: Grid, others: Block) -> Grid:
    used = loaded([grid]).union(*(launch.operands for launch in ir.nodes_of(others, Launch)))

    def is_dead(node: Node) -> bool:
        return isinstance(node, Store) and isinstance(node.memory, ir.Scratch) and node.memory not in used

    return replace(grid, body=without(grid.body, is_dead))
