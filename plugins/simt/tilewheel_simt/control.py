"""Loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tilewheel import ir

from tilewheel_simt.code import all_of, bare
from tilewheel_simt.exchange import Partial
from tilewheel_simt.interior import interior
from tilewheel_simt.layout import THREAD, Tile
from tilewheel_simt.long_rows import aligned_tiles, last_pass
from tilewheel_simt.passes import is_copy
from tilewheel_simt.prefetching import prefetch

if TYPE_CHECKING:
    from tilewheel_simt.emitter import Emitter

_SHORT_BODY, _LOADS_IN_FLIGHT = 12, 16
"""A thread's own loop of up to so many nodes is unrolled so many times."""


def step_count(emitter: Emitter, level: ir.Tiles | ir.Range) -> str:
    """An unsigned number, of the width of the level's bounds."""
    step = emitter.schedule.sizes[level.axis] if isinstance(level, ir.Tiles) else emitter.scalar(level.step)
    dtype = ir.i32 if isinstance(level, ir.Tiles) else level.counter.dtype
    return f"tw_steps_{dtype}({bare(emitter.scalar(level.start))}, {bare(emitter.scalar(level.stop))}, {step})"


def enter(emitter: Emitter, level: ir.Tiles | ir.Range, number: str, exists: str = "") -> None:
    """Declares what step `number` of a level gives its body. Where `exists` fails, a tile is empty."""
    start = emitter.scalar(level.start)
    if isinstance(level, ir.Range):
        dtype, name = level.counter.dtype, emitter.names.fresh(level.counter.name)
        step, unsigned = emitter.scalar(level.step), f"(u{dtype.bits})"
        moved = f"{unsigned}{number}" + f" * {unsigned}{step}" * (step != "1")
        emitter.line(f"const {dtype} {name} = ({dtype})({f'{unsigned}{start} + ' * (start != '0')}{moved});")
        emitter.bind_scalar(level.counter, name)
        return
    size, stop = emitter.schedule.sizes[level.axis], emitter.scalar(level.stop)
    first, length = (emitter.names.fresh(f"{level.axis.name}_{part}") for part in ("start", "length"))
    emitter.line(f"const i32 {first} = (i32)({f'(u32){start} + ' * (start != '0')}(u32){number} * {size});")
    cut = f"tw_tile_length({first}, {bare(stop)}, {size})"
    emitter.line(f"const i32 {length} = {f'{exists} ? {cut} : 0' if exists else cut};")
    emitter.spans[level.axis] = first, length


def dot_chain(emitter: Emitter, loop: ir.Loop, carry: ir.Carry) -> list[ir.Dot]:
    """The dots, in inner loops too, that add to a carry which nothing else in the loop touches; else none."""
    chain: list[ir.Dot] = []
    nested = {inner.result: (node, inner) for node in loop.body if isinstance(node, ir.Loop) for inner in node.carries}
    value: ir.Value | None = carry.update
    while value and value is not carry.inside and len(emitter.users[value]) == 1:
        if isinstance(value, ir.Dot) and value in loop.body:
            chain.append(value)
            value = value.addend
        elif value in nested and (inner_chain := dot_chain(emitter, *nested[value])):
            chain += inner_chain
            value = nested[value][1].initial
        else:
            break
    products = [emitter.schedule.products[dot] for dot in chain]
    kinds = {(type(product.unit), product.shape, product.layout, product.rows) for product in products}
    return chain if value is carry.inside and len(emitter.users[value]) == 1 and len(kinds) == 1 else []


def _carried_reduction(emitter: Emitter, loop: ir.Loop, carry: ir.Carry) -> ir.Reduce | None:
    """The reduction, if a carry only gathers one. Its threads then meet once, after the loop."""
    update = carry.update
    if not (isinstance(update, ir.Map) and carry.inside in update.args):
        return None
    part = update.args[update.args[0] is carry.inside] if len(update.args) == 2 else None
    if not (isinstance(part, ir.Reduce) and part in loop.body and part.axes == update.axes):
        return None
    row = ir.REDUCTIONS[part.op]
    is_private = all(len(emitter.users[value]) == 1 for value in (carry.inside, part, update))
    return part if is_private and row.combine == update.op and not row.result else None


class Carries:
    """The variables that hold a loop's carries. Making this declares them."""

    def __init__(self, emitter: Emitter, loop: ir.Loop) -> None:
        self.emitter = emitter
        self.plain: dict[ir.Carry, Tile] = {}
        self._endings: list[Callable[[], None]] = []
        for carry in loop.carries:
            if chain := dot_chain(emitter, loop, carry):
                if chain[0] not in emitter.accumulators:  # else a loop around this one holds them
                    self._hold_dots(carry, chain)
            elif reduction := _carried_reduction(emitter, loop, carry):
                self._hold_reduction(carry, reduction)
            else:
                inside, layout = carry.inside, emitter.placement.layout(carry.inside)
                self.plain[carry] = emitter.copy(inside.name, emitter.tile(carry.initial, layout), inside.axes, layout)

    def _hold_dots(self, carry: ir.Carry, chain: list[ir.Dot]) -> None:
        emitter, product = self.emitter, self.emitter.schedule.products[chain[0]]
        accumulator = product.unit.begin(emitter, product, carry.initial)
        emitter.accumulators.update(dict.fromkeys(chain, accumulator))

        def end() -> None:
            for dot in chain:
                del emitter.accumulators[dot]
            emitter.bind(carry.result, product.layout, product.unit.end(emitter, product, carry.initial, accumulator))

        self._endings.append(end)

    def _hold_reduction(self, carry: ir.Carry, node: ir.Reduce) -> None:
        emitter, layout = self.emitter, self.emitter.placement.layout(node.source)
        partial = Partial(emitter, node, layout)
        emitter.accumulators[node] = partial.tiles[0]

        def end() -> None:
            parts = emitter.tile(carry.initial, layout), partial.finish()
            spell = emitter.dialect.operation
            total = Tile(node.dtype, lambda at: spell(partial.row.combine, node.dtype, [x.at(at) for x in parts]))
            emitter.bind(carry.result, layout, emitter.copy(carry.result.name, total, node.axes, layout))

        self._endings.append(end)

    def enter(self) -> None:
        for carry, tile in self.plain.items():
            self.emitter.bind(carry.inside, self.emitter.placement.layout(carry.inside), tile)

    def update(self, carries: Sequence[ir.Carry] | None = None) -> None:
        emitter, names = self.emitter, {tile.name for tile in self.plain.values()}
        moves = []
        for carry in self.plain if carries is None else carries:
            layout, axes = emitter.placement.layout(carry.inside), carry.inside.axes
            tile = emitter.tile(carry.update, layout)
            if len(self.plain) > 1 and (not tile.name or tile.name in names):
                tile = emitter.copy("next", tile, axes, layout)
            moves.append((self.plain[carry], tile, axes, layout))
        for move in moves:
            emitter.fill(*move)

    def leave(self) -> None:
        for carry, tile in self.plain.items():
            self.emitter.bind(carry.result, self.emitter.placement.layout(carry.inside), tile)
        for end in self._endings:
            end()


@contextlib.contextmanager
def repeated(emitter: Emitter, body: ir.Block) -> Iterator[None]:
    """The body of a loop, where a step may follow any access of the step before."""
    hazards = emitter.hazards
    hazards.unfenced = before = hazards.unfenced | hazards.within(body)
    emitter.loops += 1
    yield
    emitter.loops -= 1
    hazards.unfenced = before


@contextlib.contextmanager
def steps(emitter: Emitter, level: ir.Tiles | ir.Range, first: int = 0, ahead: ir.Loop | None = None) -> Iterator[str]:
    """The loop over a level, from step `first`, which may prefetch for `ahead`. Gives the name of the step's number."""
    count, unsigned = step_count(emitter, level), f"u{32 if isinstance(level, ir.Tiles) else level.counter.dtype.bits}"
    step, end = emitter.names.fresh("step"), emitter.names.fresh("steps")
    with emitter.braces(f"for ({unsigned} {step} = {first}, {end} = {count}; {step} < {end}; ++{step})"):
        if ahead and isinstance(level, ir.Tiles):
            prefetch(
                emitter, ahead, [level.axis], f"{step} + 1 < {end}", lambda: enter(emitter, level, f"({step} + 1)")
            )
        enter(emitter, level, step)
        yield step


def versions(emitter: Emitter, node: ir.Loop) -> Iterator[None]:
    """Yields once for each copy of a loop's body: one for tiles that need no mask, if that pays, and one for any."""
    found = interior(emitter, node)
    if found is None:
        yield
        return
    full, settled, unfenced = emitter.full, emitter.settled, emitter.hazards.unfenced
    emitter.line(f"if ({all_of(found.conditions)}) {{")
    emitter.full, emitter.settled = full | found.full, {**settled, **found.settled}
    yield
    emitter.full, emitter.settled, emitter.hazards.unfenced = full, settled, unfenced
    emitter.line("} else {")
    yield
    emitter.line("}")


def loop(emitter: Emitter, node: ir.Loop) -> None:
    level = node.over
    if isinstance(level, ir.Threads):
        _threads(emitter, node, level)
        return
    carries = Carries(emitter, node)
    head: contextlib.AbstractContextManager[object]
    if isinstance(level, ir.While):
        condition = next(tile for carry, tile in carries.plain.items() if carry.inside is level.condition)
        head = emitter.braces(f"while ({condition.name})")
    else:
        if isinstance(level, ir.Tiles) and emitter.schedule.case.is_long(level.axis):
            emitter.last_pass.update(last_pass(emitter, node))
            level = aligned_tiles(emitter, node, level)
        if emitter.in_threads and _is_short_with_loads(node.body):
            emitter.line(f"#pragma unroll {_LOADS_IN_FLIGHT}")
        # Aligned kernels have enough loads under way as it is.
        is_starved = not (emitter.schedule.products or emitter.schedule.case.is_aligned)
        head = steps(emitter, level, ahead=node if is_starved else None)
    with repeated(emitter, node.body), head:
        for _ in versions(emitter, node):
            carries.enter()
            emitter.block(node.body)
            carries.update()
    carries.leave()


def _is_short_with_loads(body: ir.Block) -> bool:
    return len(body) <= _SHORT_BODY and any(map(is_copy, body)) and not any(map(ir.blocks, body))


def _threads(emitter: Emitter, node: ir.Loop, level: ir.Threads) -> None:
    emitter.hazards.before(node.body)
    is_partial = level.count < emitter.schedule.threads
    with emitter.braces(f"if ({THREAD} < {level.count})" if is_partial else ""):
        emitter.in_threads = True
        emitter.bind_scalar(level.counter, THREAD)
        emitter.block(node.body)
        emitter.in_threads = False


def branch(emitter: Emitter, node: ir.If) -> None:
    layouts = [emitter.placement.layout(merge.result) for merge in node.merges]
    results = [
        emitter.declare(merge.result.name, merge.result.dtype, merge.result.axes, layout)
        for merge, layout in zip(node.merges, layouts, strict=True)
    ]
    before = emitter.hazards.unfenced

    def arm(block: ir.Block, values: list[ir.Value]) -> None:
        emitter.hazards.unfenced = before
        emitter.block(block)
        for result, value, layout in zip(results, values, layouts, strict=True):
            emitter.fill(result, emitter.tile(value, layout), value.axes, layout)

    with emitter.braces(f"if ({bare(emitter.scalar(node.condition))})"):
        arm(node.then, [merge.then for merge in node.merges])
        if node.otherwise or node.merges:
            emitter.line("} else {")
            arm(node.otherwise, [merge.otherwise for merge in node.merges])
    emitter.hazards.unfenced = before | emitter.hazards.within([node])
    for merge, layout, result in zip(node.merges, layouts, results, strict=True):
        emitter.bind(merge.result, layout, result)
