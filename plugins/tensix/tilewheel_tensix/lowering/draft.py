"""The sequential program from which the three kernels are split, and the state of writing it.

A tile value is made on demand. When something first asks for it, in some layout and for some use, the code that
makes it goes into the slot that was left at its definition.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewheel import ir
from tilewheel.ir import Axis, DType, Program, Value

from tilewheel_tensix.chips import TILE, SpatialTarget, tiles_in
from tilewheel_tensix.lowering.adds import compensated_by_writer
from tilewheel_tensix.lowering.layout import Layout, Layouts
from tilewheel_tensix.lowering.plan import Plan, known_scalars
from tilewheel_tensix.scalars import ONE, ZERO, Expr, call, least, less, name, number
from tilewheel_tensix.spatial import Buffer, Cell, For, Let, Note, Operand, Role, Scalar, Statement, When, While
from tilewheel_tensix.vector.isa import TOP_ROWS, WHOLE_TILE, Sweep, top_left
from tilewheel_tensix.vector.operations import spelling


@dataclass(frozen=True)
class On:
    """A statement of one kernel. If it is a `Let`, the kernel sends the value to any other that needs it."""

    role: Role
    statement: Statement


@dataclass(frozen=True)
class Held:
    """From here a buffer has a value's pages at its front, until the last item of the block that reads it."""

    buffer: str
    pages: int


@dataclass(frozen=True)
class Nest:
    """A region, whose own bodies are empty."""

    region: For | While | When
    bodies: tuple[Sequence[Item], ...]


@dataclass(frozen=True)
class Slot:
    items: list[Item] = field(default_factory=list)


Item = On | Held | Nest | Slot | Statement
"""A bare statement belongs to every kernel that needs it."""


def on(role: Role, *statements: Statement) -> list[Item]:
    return [On(role, statement) for statement in statements]


@dataclass(frozen=True)
class Use:
    """Who reads a value. The matrix engine needs zeros past the end of the `contracted` axis."""

    role: Role = "compute"
    contracted: Axis | None = None
    is_narrow: bool = False
    """Whether bf16 may stay as it is, since it is bound for the matrix engine."""


@dataclass(frozen=True)
class Span:
    """The current tile of an axis, which has at most `size` elements."""

    start: Expr
    length: Expr
    size: int


Offsets = Mapping[Axis, Expr]
"""One element, by its distance from the start of each axis's span."""


@dataclass(frozen=True)
class Position:
    """One 32×32 tile of a value. `steps` counts tiles along the layout's axes, and elements along the others."""

    layout: Layout
    steps: Mapping[Axis, Expr]

    def of(self, value: Value) -> Position:
        return Position(self.layout.only(value.axes), self.steps)

    def offsets(self, row: Expr = ZERO, column: Expr = ZERO) -> Offsets:
        within = {self.layout.rows: row, self.layout.columns: column}
        return {axis: step * TILE + within[axis] if axis in within else step for axis, step in self.steps.items()}


class Draft:
    def __init__(
        self,
        program: Program,
        target: SpatialTarget,
        plan: Plan,
        make: Callable[[Draft, Value, Layout, Use], tuple[str, list[Item]]],
    ) -> None:
        self.target, self.plan, self._make = target, plan, make
        self.names = ir.Names()
        self.layouts = Layouts(program, plan.stepped, plan.sizes)
        self.scalars = known_scalars(program)
        """The values that the RISC-V cores hold."""
        self.copies: dict[Value, Expr] = {}
        """Those that the writer takes from a tile, which the compute kernel goes on using."""
        self.inlined: set[Value] = set()
        """The elementwise values that are computed where they are used, and have no buffer."""
        self.arguments: list[Scalar] = []
        for each in program.scalars:
            passed = ir.f32 if each.dtype.is_float else each.dtype
            self.arguments.append(Scalar(each.name, self.names.of(each), passed))
            self.scalars[each] = call("cast", each.dtype, name(self.names.of(each), passed))
        self.operands: dict[ir.Memory, Operand] = {}
        for memory in (*program.operands, *program.shared):
            shape = tuple(self.scalars[extent].constant for extent in memory.extents)
            self.operands[memory] = Operand(memory.name, self.names.of(memory), memory.dtype, shape, memory.mode)
        self.shared = tuple(self.operands[memory] for memory in program.shared)
        self.lost: dict[ir.Memory, Operand] = {
            memory: replace(self.operands[memory], name=title, identifier=self.names.fresh(title))
            for memory, title in compensated_by_writer(program).items()
        }
        """Temporaries, for what the writer's adds to an operand lose to rounding."""
        self.spans: dict[Axis, Span] = {}
        self.slots: dict[Value, Slot] = {}
        self.buffers: dict[str, Buffer] = {}
        self.held: dict[tuple[Value, Layout, Use], str] = {}
        self._labels = itertools.count()
        # With no second axis anywhere, only the first row of a tile is ever looked at.
        is_flat = all(len(node.axes) < 2 for node in ir.walk(program) if isinstance(node, Value)) and all(
            len(ir.union_axes(node.indices)) < 2 for node in ir.walk(program) if isinstance(node, ir.Store)
        )
        self.sweep = TOP_ROWS if is_flat else WHOLE_TILE

    def is_by_elements(self, value: Value) -> bool:
        """Whether it is an elementwise operation that the vector engine does not do."""
        if not isinstance(value, ir.Map):
            return False
        is_integral = not any(each.dtype.is_float for each in (value, *value.args))
        is_spared = self.plan.saves_code and bool(value.axes) and (is_integral or value.op == "where")
        return is_spared or spelling(value) is None

    def hold(self, value: Value, layout: Layout, use: Use) -> str:
        """The buffer that has the whole of `value` at its front."""
        if (value, layout, use) not in self.held:
            buffer, items = self._make(self, value, layout, use)
            self.slots[value].items.extend([Note(value.location), *items, Held(buffer, self.pages(value, layout))])
            self.held[value, layout, use] = buffer
        return self.held[value, layout, use]

    def buffer(self, value: Value, pages: int, producer: Role, use: Use, title: str = "") -> str:
        title = title or value.name or (value.memory.name if isinstance(value, ir.Load) else _kind(value))
        identifier = self.names.fresh(f"cb_{title}")
        kind: Literal["tiles", "matrix"] = "matrix" if use.contracted else "tiles"
        # Packing to bf16, and unpacking from it, would lose a NaN.
        is_narrow = use.is_narrow or use.contracted is not None
        is_narrow |= self.plan.narrows_tiles and (producer, use) != ("compute", Use())
        dtype = self._stored_as(value, is_narrow)
        self.buffers[identifier] = Buffer(identifier, 0, dtype, pages, producer, use.role, kind, value.location)
        return identifier

    def _stored_as(self, value: Value, may_narrow: bool) -> DType:
        if value.dtype.bits > 32:
            raise self.target.refusal(f"has no tiles of {value.dtype}", value.location, "use 32 bits")
        return value.dtype if may_narrow and value.dtype is ir.bf16 else ir.f32 if value.dtype.is_float else ir.i32

    def span(self, axis: Axis) -> Span:
        if axis.extent is None:
            return self.spans[axis]
        return Span(ZERO, self.scalars[axis.extent], max(1, self.scalars[axis.extent].constant))

    def _capacity(self, axis: Axis, layout: Layout) -> int:
        size = self.span(axis).size
        return tiles_in(size) if axis in layout else size

    def pages(self, value: Value, layout: Layout) -> int:
        return math.prod(self._capacity(axis, layout) for axis in value.axes)

    def page(self, value: Value, at: Position) -> Expr:
        page = ZERO
        for axis in at.layout.nesting(value.axes):
            page = page * self._capacity(axis, at.layout) + at.steps[axis]
        return page

    def cell(self, buffer: str, value: Value, layout: Layout, offsets: Offsets) -> Cell:
        steps = {axis: offsets[axis] // TILE if axis in layout else offsets[axis] for axis in value.axes}
        row, column = (offsets[axis] % TILE if axis else ZERO for axis in (layout.rows, layout.columns))
        return Cell(buffer, self.page(value, Position(layout, steps)), row, column)

    def lanes(self, axis: Axis | None, at: Position) -> Expr:
        """How many of the tile's rows, or columns, are within `axis`."""
        if axis is None:
            return ONE
        length = self.span(axis).length
        if length.constant and length.constant % TILE == 0:
            return number(TILE)
        return least(length - at.steps[axis] * TILE, TILE)

    def live_part(self, layout: Layout) -> Sweep:
        """Leaves out what lies past the end of short axes. With no axis, every row or column counts."""
        spans = (axis and self.span(axis) for axis in (layout.rows, layout.columns))
        rows, columns = (max(1, min(span.size, span.length.constant or TILE)) if span else TILE for span in spans)
        return top_left(rows, columns) if self.sweep == WHOLE_TILE else top_left(1, columns)

    def steps(self, axis: Axis, layout: Layout) -> Expr:
        span = self.span(axis)
        if axis not in layout:
            return span.length
        return ONE if span.size <= TILE and span.length != ZERO else (span.length + (TILE - 1)) // TILE

    def label(self) -> int:
        return next(self._labels)

    def repeat(self, title: str, count: Expr, body: Callable[[Expr], list[Item]]) -> list[Item]:
        if count == ONE:
            return body(ZERO)
        counter = self.names.fresh(title)
        return [Nest(For(self.label(), counter, count, ()), (body(name(counter)),))]

    def when(self, condition: Expr, body: list[Item]) -> list[Item]:
        if condition.constant is not None:
            return body if condition.constant else []
        return [Nest(When(self.label(), condition, ()), (body, []))]

    def if_short(self, lanes: Expr, body: list[Item]) -> list[Item]:
        return self.when(less(lanes, TILE), body)

    def let(self, title: str, value: Expr, items: list[Item]) -> Expr:
        """Gives an expression a name, unless it is no longer than one."""
        if not value.args:
            return value
        items.append(Let(identifier := self.names.fresh(title), value))
        return name(identifier, value.dtype)

    def each_tile(self, axes: Iterable[Axis], at: Position, body: Callable[[Position], list[Item]]) -> list[Item]:
        """Loops over `axes`, which `at` lacks."""
        nesting = at.layout.nesting(list(axes))
        if not nesting:
            return body(at)
        axis = nesting[0]
        return self.repeat(
            f"{axis.name}_{'tile' if axis in at.layout else 'at'}",
            self.steps(axis, at.layout),
            lambda step: self.each_tile(nesting[1:], Position(at.layout, {**at.steps, axis: step}), body),
        )


def _kind(value: Value) -> str:
    return value.op if isinstance(value, ir.Map | ir.Reduce) else type(value).__name__.lower()
