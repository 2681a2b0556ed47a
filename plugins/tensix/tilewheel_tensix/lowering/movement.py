"""The work of the reader and the writer: boxes where an access allows, and else rows or single elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Const, Index, Load, Map, Mode, Store, Value

from tilewheel_tensix.lowering.draft import Draft, Item, Offsets, Position, Use, on
from tilewheel_tensix.lowering.layout import Layout
from tilewheel_tensix.scalars import ONE, ZERO, Expr, call, less, name, number, runs_on_riscv
from tilewheel_tensix.spatial import (
    Box,
    Cell,
    Clear,
    Direction,
    Let,
    Operand,
    Poke,
    Put,
    Read,
    Role,
    Spread,
    Write,
)
from tilewheel_tensix.vector.isa import WHOLE_TILE


def mover(load: Load) -> Role:
    """The writer itself reads what it writes, which keeps loads and stores in order."""
    return "reader" if load.memory.mode is Mode.IN else "writer"


def peek(cell: Cell, dtype: ir.DType) -> Expr:
    return Expr("peek", (cell.page, cell.row, cell.column), dtype, cell.buffer)


class Element:
    """Expressions for values at one element. `items` must run before them."""

    def __init__(self, draft: Draft, role: Role, offsets: Offsets) -> None:
        self._draft, self._role, self._offsets = draft, role, offsets
        self._known: dict[Value, Expr] = {}
        self.items: list[Item] = []

    def of(self, value: Value) -> Expr:
        """Integer arithmetic is done on the spot; any other value is looked up in its tile."""
        if scalar := self._draft.scalars.get(value) or self._draft.copies.get(value):
            return scalar
        if value not in self._known:
            is_integral = isinstance(value, Map) and not any(arg.dtype.is_float for arg in value.args)
            is_input = isinstance(value, Load) and mover(value) == "reader"
            is_choice = self._draft.plan.saves_code and isinstance(value, Map) and value.op == "where"
            is_direct = is_integral or is_choice or is_input or isinstance(value, Const | Index)
            expr = self.computed(value) if is_direct else self.looked_up(value)
            if expr.args:
                self.items += on(self._role, Let(identifier := self._draft.names.fresh(value.name or "at"), expr))
                expr = name(identifier, value.dtype)
            self._known[value] = expr
        return self._known[value]

    def looked_up(self, value: Value) -> Expr:
        layout = self._draft.layouts.of(value)
        buffer = self._draft.hold(value, layout, Use(self._role))
        return peek(self._draft.cell(buffer, value, layout, self._offsets), value.dtype)

    def computed(self, value: Value) -> Expr:
        match value:
            case Const():
                return number(value.value, value.dtype)
            case Index(axis, part):
                span = self._draft.span(axis)
                return span.start + (self._offsets[axis] if part == "lanes" else span.length if part == "stop" else 0)
            case Load():
                return self.read(value, self.fill(value))
        assert isinstance(value, Map)
        if not runs_on_riscv(value.op, value.args[-1].dtype):
            raise self._draft.target.refusal(f"has no `{value.op}` of {value.dtype}", value.location, "use f32")
        return call(value.op, value.dtype, *map(self.of, value.args))

    def fill(self, load: Load) -> Expr:
        return self.of(load.fill) if load.fill else number(load.dtype.numpy.type(0).item(), load.dtype)

    def read(self, access: Load | Store, fill: Expr) -> Expr:
        operand = self._draft.operands[access.memory]
        return Expr("element", (*self.place(access), fill), operand.dtype, operand.identifier)

    def place(self, access: Load | Store) -> tuple[Expr, Expr, Expr]:
        """The plane, which is −1 if any index before the last two is out of range, the row and the column."""
        indices = [_narrowed(self.of(index)) for index in access.indices]
        row, column = [ZERO, ZERO, *indices][-2:]
        plane, checks = ZERO, []
        for index, extent in zip(indices[:-2], self._draft.operands[access.memory].shape, strict=False):
            plane = plane * extent + index
            checks.append(less(call("cast", ir.u32, index), number(extent, ir.u32)))
        if len(checks) > 1:
            plane = call(
                "where", ir.i32, functools.reduce(functools.partial(call, "and", ir.boolean), checks), plane, -1
            )
        return plane, row, column


def _narrowed(index: Expr) -> Expr:
    """An i64 that no i32 holds stays out of range."""
    if index.dtype is ir.i32:
        return index
    low, high = number(-1, ir.i64), number(ir.i32.max, ir.i64)
    return call("cast", ir.i32, call("minimum", ir.i64, call("maximum", ir.i64, index, low), high))


def _runs_along(access: Load | Store, axis: Axis | None, place: int) -> bool:
    """Whether `axis` moves the index at `place`, and no other, one by one."""
    if axis is None:
        return True
    moved = [at - len(access.indices) for at, index in enumerate(access.indices) if axis in index.axes]
    return moved == [place] and _follows(access.indices[place], axis)


def _follows(index: Value, axis: Axis) -> bool:
    """Whether it is `axis` plus terms that do not vary along that, whatever they do along other axes."""
    if (form := analysis.affine(index)) and form.is_linear:
        return axis in form.coefficients and form.coefficients[axis].constant == 1
    if not (isinstance(index, Map) and index.op in ("add", "sub")):
        return False
    moving = [arg for arg in index.args if axis in arg.axes]
    return len(moving) == 1 and (index.op == "add" or moving[0] is index.args[0]) and _follows(moving[0], axis)


def moves_by_rows(access: Load | Store, layout: Layout) -> bool:
    return _runs_along(access, layout.columns, -1)


def moves_as_box(access: Load | Store, layout: Layout) -> bool:
    return moves_by_rows(access, layout) and _runs_along(access, layout.rows, -2)


def _transfer(
    draft: Draft,
    access: Load | Store,
    at: Position,
    role: Role,
    box: Callable[[Element, Expr, Box], list[Item]] | None,
    element: Callable[[Element, Expr, Expr], list[Item]],
) -> list[Item]:
    """Moves a tile as one box, as a box for each row, or by elements: the first that the indices allow."""
    rows, columns = draft.lanes(at.layout.rows, at), draft.lanes(at.layout.columns, at)

    def as_box(row: Expr, height: Expr) -> list[Item]:
        assert box
        corner = Element(draft, role, at.offsets(row))
        moves = box(corner, row, Box(draft.operands[access.memory].identifier, corner.place(access), height, columns))
        return corner.items + moves

    def as_element(row: Expr, column: Expr) -> list[Item]:
        here = Element(draft, role, at.offsets(row, column))
        moves = element(here, row, column)
        return here.items + moves

    if not (box and moves_by_rows(access, at.layout)):
        return draft.repeat("row", rows, lambda row: draft.repeat("column", columns, lambda x: as_element(row, x)))
    if moves_as_box(access, at.layout):
        return as_box(ZERO, rows)
    return draft.repeat("row", rows, lambda row: as_box(row, ONE))


def read_tile(draft: Draft, load: Load, at: Position, use: Use, buffer: str, page: Expr) -> list[Item]:
    role = mover(load)
    items = _transfer(
        draft,
        load,
        at,
        role,
        lambda corner, row, box: on(role, Read(buffer, page, row, box, corner.fill(load))),
        lambda here, row, column: on(role, Poke(Cell(buffer, page, row, column), here.computed(load))),
    )
    return items + _finish_tile(draft, role, at, use, buffer, page)


def _finish_tile(draft: Draft, role: Role, at: Position, use: Use, buffer: str, page: Expr) -> list[Item]:
    """Repeats the tile along the axes that it lacks, and zeroes what the matrix engine must not add."""
    items: list[Item] = []
    sides: dict[Direction, Axis | None] = {"columns": at.layout.columns, "rows": at.layout.rows}
    for direction, axis in sides.items():
        if axis is None and use.role == "compute" and (direction == "columns" or draft.sweep == WHOLE_TILE):
            items += on(role, Spread(buffer, page, direction))
    for direction, axis in sides.items():
        if axis and axis is use.contracted:
            lanes = draft.lanes(axis, at)
            items += draft.if_short(lanes, on(role, Clear(buffer, page, direction, lanes)))
    return items


def write_tile(draft: Draft, store: Store, at: Position, buffer: str) -> list[Item]:
    def put(here: Element, row: Expr, column: Expr) -> list[Item]:
        return _put(draft, here, store, peek(Cell(buffer, ZERO, row, column), store.memory.dtype))

    def write(_: Element, row: Expr, box: Box) -> list[Item]:
        return on("writer", Write(buffer, ZERO, row, box))

    return _transfer(draft, store, at, "writer", None if store.memory.mode.adds else write, put)


def write_scalar(draft: Draft, store: Store) -> list[Item]:
    """One element that the RISC-V cores hold, which needs no tile."""
    here = Element(draft, "writer", {})
    moves = _put(draft, here, store, draft.scalars[store.value])
    return here.items + moves


def _put(draft: Draft, here: Element, store: Store, value: Expr) -> list[Item]:
    dtype = store.memory.dtype
    if lost := draft.lost.get(store.memory):
        return _add_exactly(draft, here, store, lost, value)
    if store.memory.mode.adds:
        wide, old = ir.widen(dtype), here.read(store, call("cast", dtype, 0))
        value = call("cast", dtype, call("add", wide, call("cast", wide, old), call("cast", wide, value)))
    return on("writer", Put(draft.operands[store.memory].identifier, here.place(store), value))


def _add_exactly(draft: Draft, here: Element, store: Store, lost: Operand, value: Expr) -> list[Item]:
    """Kahan's sum, as `passes.add_exactly` has it for tiles."""
    f32, place, zero = ir.f32, here.place(store), number(0.0, ir.f32)
    items: list[Item] = []

    def let(title: str, expr: Expr) -> Expr:
        items.extend(on("writer", Let(identifier := draft.names.fresh(title), expr)))
        return name(identifier, f32)

    old = let("old", here.read(store, zero))
    term = let("term", call("add", f32, value, Expr("element", (*place, zero), f32, lost.identifier)))
    total = let("total", call("add", f32, old, term))
    rest = let("rest", call("sub", f32, term, call("sub", f32, total, old)))
    rest = call("where", f32, less(call("abs", f32, rest), number(f32.max, f32)), rest, zero)
    own = draft.operands[store.memory]
    return items + on("writer", Put(own.identifier, place, total), Put(lost.identifier, place, rest))


def fill_by_elements(draft: Draft, value: Value, layout: Layout, use: Use, buffer: str, copies: bool) -> list[Item]:
    """The writer does what the compute engines cannot: a rare operation, or a copy into a layout of other axes."""

    def visit(axes: Sequence[Axis], offsets: Offsets) -> list[Item]:
        if axes:
            axis = axes[0]
            return draft.repeat(axis.name, draft.span(axis).length, lambda at: visit(axes[1:], {**offsets, axis: at}))
        here = Element(draft, "writer", offsets)
        expr = here.looked_up(value) if copies else here.computed(value)
        return here.items + on("writer", Poke(draft.cell(buffer, value, layout, offsets), expr))

    return visit(value.axes, {}) + draft.each_tile(
        value.axes,
        Position(layout, {}),
        lambda at: _finish_tile(draft, "writer", at, use, buffer, draft.page(value, at)),
    )
