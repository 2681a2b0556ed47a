"""Makes tile values: which kernel produces each, and the compute kernel's chains, reductions and dots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Const, Dot, Index, Load, Map, Reduce, Scan, Value

from tilewheel_tensix.chips import tiles_in
from tilewheel_tensix.lowering import relayout
from tilewheel_tensix.lowering.chains import chain
from tilewheel_tensix.lowering.draft import Draft, Item, Position, Use, on
from tilewheel_tensix.lowering.layout import Layout
from tilewheel_tensix.lowering.movement import fill_by_elements, mover, read_tile
from tilewheel_tensix.scalars import ONE, ZERO, Expr, call, number
from tilewheel_tensix.spatial import (
    CORE_X,
    CORE_Y,
    Acquire,
    Matmul,
    Multicast,
    Pack,
    Pop,
    Push,
    Reserve,
    Role,
    Unpack,
    Vector,
    Wait,
)
from tilewheel_tensix.vector import shuffles, tiles
from tilewheel_tensix.vector.operations import Spelling, combiner

STREAM_PAGES = 4


def make(draft: Draft, value: Value, layout: Layout, use: Use) -> tuple[str, list[Item]]:
    """A new buffer, and the items that put the whole of `value` in it."""
    pages = draft.pages(value, layout)
    is_native = layout == draft.layouts.of(value)
    role: Role
    # An elementwise value is computed in whatever layout it is wanted, unless the unpacker can transpose it.
    is_recomputed = isinstance(value, Map) and not (use.contracted and value.dtype is ir.bf16 and len(layout.axes) == 2)
    source = None if is_recomputed else _source(draft, value, layout)
    if source:
        role, buffer = "compute", draft.buffer(value, pages, "compute", use)
        items = _pack_each(
            draft, value, layout, buffer, use.contracted, lambda at: _relay(draft, value, source, at, 0, use)
        )
    elif isinstance(value, Load):
        role = mover(value)
        buffer = draft.buffer(value, pages * (draft.plan.depth if role == "reader" else 1), role, use)
        items = _read(draft, value, layout, use, buffer)
    elif _needs_writer(draft, value, is_native):
        role, buffer = "writer", draft.buffer(value, pages, "writer", use)
        items = fill_by_elements(draft, value, layout, use, buffer, not isinstance(value, Map))
    else:
        role, buffer = "compute", draft.buffer(value, pages, "compute", use)
        # Another use copies the vector engine's buffer where there will be one anyway.
        computes = use == Use() or value in draft.inlined
        items = compute_into(draft, value, layout, buffer, computes=computes, contracted=use.contracted)
    return buffer, [*on(role, Reserve(buffer, pages)), *items, *on(role, Push(buffer, pages))]


def _needs_writer(draft: Draft, value: Value, is_native: bool) -> bool:
    if value in draft.scalars or isinstance(value, Const | Index):
        return False
    return draft.is_by_elements(value) if isinstance(value, Map) else not is_native


def _source(draft: Draft, value: Value, layout: Layout) -> Layout | None:
    is_free = value in draft.scalars or isinstance(value, Const | Index)
    return None if is_free else relayout.source_layout(draft, value, layout)


def _relay(draft: Draft, value: Value, source: Layout, at: Position, register: int, use: Use) -> list[Item]:
    """Leaves a tile in a register, from the one that has its elements in the layout `source`."""
    by_unpacker = bool(use.contracted) and value.dtype is ir.bf16 and at.layout == source.transposed
    by_unpacker &= len(source.axes) == 2
    tile = _fetch(draft, value, relayout.position_in(source, at), Use(is_narrow=by_unpacker))
    items = tile.around(on("compute", Unpack(tile.buffer, tile.page, register, by_unpacker)))
    return items if by_unpacker else items + on("compute", *map(Vector, relayout.routines(source, at, register)))


def _read(draft: Draft, load: Load, layout: Layout, use: Use, buffer: str) -> list[Item]:
    items = draft.each_tile(
        load.axes, Position(layout, {}), lambda at: read_tile(draft, load, at, use, buffer, draft.page(load, at))
    )
    along = draft.plan.shared.get(load)
    if along is None:
        return items
    first = 2 * sorted(set(draft.plan.shared.values())).index(along)
    is_sender = call("eq", ir.boolean, CORE_X if along == "rows" else CORE_Y, 0)
    share = Multicast(buffer, draft.pages(load, layout), along, (first, first + 1))
    return draft.when(is_sender, items) + on("reader", share)


def compute_into(
    draft: Draft, value: Value, layout: Layout, buffer: str, *, computes: bool, contracted: Axis | None = None
) -> list[Item]:
    """Packs every tile of `value` into reserved pages. Unless it `computes`, it may copy the value's own buffer."""
    if computes and isinstance(value, Dot):
        return _dot(draft, value, buffer)
    if computes and isinstance(value, Scan):
        return _scan(draft, value, buffer)

    def tile(at: Position) -> list[Item]:
        if computes and isinstance(value, Reduce):
            return _reduce(draft, value, at)
        return evaluate(draft, value, at, computes=computes)

    return _pack_each(draft, value, layout, buffer, contracted, tile)


def _pack_each(
    draft: Draft,
    value: Value,
    layout: Layout,
    buffer: str,
    contracted: Axis | None,
    tile: Callable[[Position], list[Item]],
) -> list[Item]:
    def packed(at: Position) -> list[Item]:
        items = tile(at) + (_mask(draft, 0, contracted, at, number(0.0, ir.f32)) if contracted else [])
        return [*on("compute", Acquire()), *items, *on("compute", Pack(buffer, draft.page(value, at)))]

    return draft.each_tile(value.axes, Position(layout, {}), packed)


def evaluate(
    draft: Draft, value: Value, at: Position, register: int = 0, *, computes: bool = False, onto: Spelling | None = None
) -> list[Item]:
    """Leaves one tile of `value` in a register. See `chain`."""
    planned = chain(draft, value, at, register, computes=computes, onto=onto)
    items: list[Item] = []
    for leaf, place in planned.leaves.items():
        here = at.of(leaf)
        source = _source(draft, leaf, here.layout)
        # One tile for each line of the source would take far more room than it.
        if source and (len(source.axes) > len(here.layout.axes) or _is_streamed(draft, leaf, here.layout)):
            items += _relay(draft, leaf, source, here, place, Use())
        else:
            tile = _fetch(draft, leaf, here, Use())
            items += tile.around(on("compute", Unpack(tile.buffer, tile.page, place)))
    return items + (on("compute", Vector(planned.routine)) if planned.routine else [])


@dataclass(frozen=True)
class _Fetched:
    """Where one tile is, between the items `before` and `after`."""

    buffer: str
    page: Expr
    before: Sequence[Item] = ()
    after: Sequence[Item] = ()

    def around(self, items: list[Item]) -> list[Item]:
        return [*self.before, *items, *self.after]


def _is_streamed(draft: Draft, value: Value, layout: Layout) -> bool:
    is_input = isinstance(value, Load) and mover(value) == "reader"
    return is_input and draft.pages(value, layout) > draft.plan.most_kept_pages


def _fetch(draft: Draft, value: Value, at: Position, use: Use) -> _Fetched:
    """An input too large to keep is read just for this use."""
    if not (isinstance(value, Load) and _is_streamed(draft, value, at.layout)):
        return _Fetched(draft.hold(value, at.layout, use), draft.page(value, at))
    buffer = draft.buffer(value, STREAM_PAGES, "reader", use)
    read = [
        *on("reader", Reserve(buffer)),
        *read_tile(draft, value, at, use, buffer, ZERO),
        *on("reader", Push(buffer)),
    ]
    return _Fetched(buffer, ZERO, read + on("compute", Wait(buffer)), on("compute", Pop(buffer)))


def _mask(draft: Draft, register: int, axis: Axis, at: Position, value: Expr) -> list[Item]:
    lanes = draft.lanes(axis, at)
    routine = tiles.mask(register, axis is at.layout.rows, lanes, value, draft.sweep)
    return draft.if_short(lanes, on("compute", Vector(routine)))


def _reduce(draft: Draft, node: Reduce, at: Position) -> list[Item]:
    """Combines the source's tiles lane by lane, and only then the lanes of the one tile that is left."""
    reduction, layout = ir.REDUCTIONS[node.op], draft.layouts.of_source(node)
    combine = combiner(reduction.combine, node.dtype)
    identity = number(reduction.identity(node.dtype), node.dtype)
    folded = [axis for axis in node.over if axis in layout]

    def add_tile(here: Position) -> list[Item]:
        masks = [item for axis in folded for item in _mask(draft, 1, axis, here, identity)]
        if not masks:
            return evaluate(draft, node.source, here, 1, onto=combine)
        accumulate = Vector(tiles.accumulate(0, 1, combine, draft.sweep))
        return evaluate(draft, node.source, here, 1) + masks + on("compute", accumulate)

    return [
        *on("compute", Vector(tiles.fill(0, identity, draft.sweep))),
        *draft.each_tile(node.over, Position(layout, at.steps), add_tile),
        *on("compute", *(Vector(tiles.fold(0, axis is layout.rows, combine, draft.sweep)) for axis in folded)),
    ]


def _scan(draft: Draft, node: Scan, buffer: str) -> list[Item]:
    """Each tile goes on from the one before it along the axis, which waits in a buffer of its own."""
    layout, add = draft.layouts.of(node), combiner("add", node.dtype)
    has_one_tile = draft.steps(node.over, layout) == ONE

    def summed(at: Position, previous: str | None) -> list[Item]:
        items = [*on("compute", Acquire()), *evaluate(draft, node.source, at)]
        before = 1 if previous else None
        if previous:
            items += on("compute", Unpack(previous, ZERO, 1), Pop(previous))
        if node.over is layout.columns:
            return items + on("compute", Vector(shuffles.sum_across(0, before, add, draft.sweep)))
        if node.over is layout.rows:
            return items + on("compute", Vector(shuffles.sum_down(0, before, add)))
        return items + (on("compute", Vector(tiles.accumulate(0, 1, add, draft.sweep))) if previous else [])

    if has_one_tile:
        return draft.each_tile(
            node.axes,
            Position(layout, {}),
            lambda at: summed(at, None) + on("compute", Pack(buffer, draft.page(node, at))),
        )
    last = draft.buffer(node, 2, "compute", Use(), "running_sum")
    keep = on("compute", Pack(last, ZERO), Push(last), Wait(last))

    def step(at: Position) -> list[Item]:
        copy = on("compute", Acquire(), Unpack(last, ZERO, 0), Pack(buffer, draft.page(node, at)))
        return [*on("compute", Reserve(last)), *summed(at, last), *keep, *copy]

    def line(at: Position) -> list[Item]:
        zeros = on("compute", Reserve(last), Acquire(), Vector(tiles.fill(0, ZERO, draft.sweep)))
        return [*zeros, *keep, *draft.each_tile([node.over], at, step), *on("compute", Pop(last))]

    return draft.each_tile([axis for axis in node.axes if axis is not node.over], Position(layout, {}), line)


def _before_widening(side: Value) -> Value:
    while isinstance(side, Map) and side.op == "cast" and side.args[0].dtype.is_float:
        if not ir.converts_exactly(side.args[0].dtype, side.dtype):
            break
        side = side.args[0]
    return side


def _dot(draft: Draft, dot: Dot, buffer: str) -> list[Item]:
    """Makes as many tiles of a row of the product at once as there are registers."""
    layout, use = draft.layouts.of(dot), Use(contracted=dot.over)
    sides = (dot.left, dot.right)
    is_swapped = layout.rows not in (None, *dot.left.axes) or layout.columns not in (None, *dot.right.axes)
    left, right = map(_before_widening, sides[::-1] if is_swapped else sides)
    transposes = draft.layouts.of(right).columns is dot.over
    left_layout = Layout(layout.rows, dot.over)
    right_layout = Layout(layout.columns, dot.over) if transposes else Layout(dot.over, layout.columns)
    addend = None if isinstance(dot.addend, Const) and dot.addend.value == 0 else dot.addend
    width = 1
    if layout.columns and addend not in draft.inlined:
        capacity = tiles_in(draft.span(layout.columns).size)
        width = max(count for count in range(1, draft.target.destination_tiles + 1) if capacity % count == 0)

    def products(places: Sequence[Position], k: Expr) -> list[Item]:
        """One tile of the left side meets one of the right for each register."""
        fetched = _fetch(draft, left, Position(left_layout, {**places[0].steps, dot.over: k}), use)
        items: list[Item] = []
        for register, at in enumerate(places):
            other = _fetch(draft, right, Position(right_layout, {**at.steps, dot.over: k}), use)
            product = Matmul(fetched.buffer, fetched.page, other.buffer, other.page, register, transposes)
            items += other.around(on("compute", product))
        return fetched.around(items)

    def strip(row: Position, first: Expr) -> list[Item]:
        columns = layout.columns
        places = [Position(layout, {**row.steps, columns: first + place}) if columns else row for place in range(width)]
        items = on("compute", Acquire())
        if addend:
            items += [item for register, at in enumerate(places) for item in evaluate(draft, addend, at, register)]
        depth = draft.steps(dot.over, right_layout)
        items += draft.repeat(f"{dot.over.name}_tile", depth, functools.partial(products, places))
        return items + on("compute", Pack(buffer, draft.page(dot, places[0]), width))

    def row_of_tiles(row: Position) -> list[Item]:
        if layout.columns is None:
            return strip(row, ZERO)
        strips = (draft.steps(layout.columns, layout) + (width - 1)) // width
        return draft.repeat(f"{layout.columns.name}_strip", strips, lambda step: strip(row, step * width))

    return draft.each_tile(
        [axis for axis in dot.axes if axis is not layout.columns], Position(layout, {}), row_of_tiles
    )
