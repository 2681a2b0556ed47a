"""Drafts the program's structure: the grid on the cores, loops, branches, scalars and stores."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from tilewheel import ir
from tilewheel.ir import Block, Load, Program, Range, Store, Tiles, Value

from tilewheel_tensix.chips import SpatialTarget
from tilewheel_tensix.lowering.arithmetic import STREAM_PAGES, compute_into, evaluate, make
from tilewheel_tensix.lowering.chains import choose_inlined
from tilewheel_tensix.lowering.draft import Draft, Held, Item, Nest, Position, Slot, Span, Use, on
from tilewheel_tensix.lowering.movement import Element, mover, moves_by_rows, write_scalar, write_tile
from tilewheel_tensix.lowering.plan import Level, Plan
from tilewheel_tensix.lowering.riscv import is_riscv, riscv_scalars
from tilewheel_tensix.scalars import ONE, ZERO, Expr, call, least, less, name, number
from tilewheel_tensix.spatial import (
    CORE_X,
    CORE_Y,
    Acquire,
    Assign,
    For,
    Let,
    Note,
    Pack,
    Pop,
    Push,
    Reserve,
    Role,
    Vector,
    Wait,
    When,
    While,
)
from tilewheel_tensix.vector import shuffles


def draft_program(program: Program, target: SpatialTarget, plan: Plan) -> tuple[Draft, list[Item]]:
    draft = Draft(program, target, plan, make)
    return draft, _Control(draft, program).grid()


class _Control:
    def __init__(self, draft: Draft, program: Program) -> None:
        self._draft, self._program = draft, program
        self._scalars = riscv_scalars(program)
        self._users = ir.users(program)
        self._is_real = number(True, ir.boolean)
        """False in the instances past the grid's edge, which only keep step with the others' multicasts."""
        draft.inlined = choose_inlined(draft, program, {*filter(is_riscv, self._scalars), *draft.scalars})

    def grid(self) -> list[Item]:
        draft, plan, program = self._draft, self._draft.plan, self._program
        items = [*map(self._slot, program.scalars), *self._block(program.prelude)]
        mesh = plan.mesh or ()
        serial = [level for level in program.grid.levels if mesh and level not in mesh]

        def instance(levels: Sequence[Level]) -> list[Item]:
            if levels:
                return self._each_step(levels[0], lambda: instance(levels[1:]))
            return self._block(program.grid.body)

        def across(places: Sequence[tuple[Level, Expr, int]]) -> list[Item]:
            if not places:
                return instance(serial)
            level, core, cores = places[0]
            steps = self._steps(level).constant

            def each_round(count: Expr) -> list[Item]:
                step, is_padded = count * cores + core, bool(steps % cores)
                if is_padded:
                    self._is_real = call("and", ir.boolean, self._is_real, less(step, steps))
                return self._enter(level, step, is_padded) + across(places[1:])

            return draft.repeat("round", number(-(-steps // cores)), each_round)

        if mesh:
            return items + across(list(zip(mesh, (CORE_Y, CORE_X), (plan.rows, plan.columns), strict=True)))

        counts = [self._steps(level) for level in program.grid.levels]
        core, cores = draft.let("core", CORE_Y * plan.columns + CORE_X, items), plan.columns * plan.rows

        def deal(count: Expr) -> list[Item]:
            entered: list[Item] = []
            rest = draft.let("instance", count * cores + core, entered)
            for level, count in reversed(list(zip(program.grid.levels, counts, strict=True))):
                divisor = count if count != ZERO else ONE
                entered += self._enter(level, rest if level is program.grid.levels[0] else rest % divisor)
                rest //= divisor
            return entered + instance(serial)

        total = functools.reduce(operator.mul, counts, ONE)
        return items + draft.repeat("round", call("steps", ir.i32, core, total, cores), deal)

    def _scalar(self, value: Value) -> Expr:
        return self._draft.copies.get(value) or self._draft.scalars[value]

    def _steps(self, level: Level) -> Expr:
        start, stop = self._scalar(level.start), self._scalar(level.stop)
        step = self._scalar(level.step) if isinstance(level, Range) else self._draft.plan.sizes[level.axis]
        return call("steps", ir.i32, start, stop, step)

    def _enter(self, level: Level, step: Expr, may_be_empty: bool = False) -> list[Item]:
        """Binds the level's variable for one step."""
        draft, start = self._draft, self._scalar(level.start)
        items: list[Item] = []
        if isinstance(level, Range):
            dtype, stride = level.counter.dtype, self._scalar(level.step)
            if (start, stride) != (ZERO, ONE):
                step = call("add", dtype, start, call("mul", dtype, call("cast", dtype, step), stride))
            draft.scalars[level.counter] = draft.let(level.counter.name, step, items)
            draft.slots[level.counter] = Slot()
            return [*items, draft.slots[level.counter]]
        size, stop = draft.plan.sizes[level.axis], self._scalar(level.stop)
        first = draft.let(f"{level.axis.name}_start", start + step * size, items)
        whole = (draft.span(level.parent).length if level.parent else stop - start).constant
        length = number(size) if whole is not None and whole % size == 0 else least(stop - first, size)
        if may_be_empty:
            length = call("maximum", ir.i32, least(stop - first, size), 0)
        draft.spans[level.axis] = Span(first, draft.let(f"{level.axis.name}_length", length, items), size)
        return items

    def _each_step(self, level: Level, body: Callable[[], list[Item]]) -> list[Item]:
        counter = self._draft.names.fresh(f"{ir.level_variable(level).name}_step")
        steps = self._steps(level)
        items = self._enter(level, ZERO if steps == ONE else name(counter)) + body()
        return [Nest(For(self._draft.label(), counter, steps, ()), (items,))]

    def _block(self, block: Block) -> list[Item]:
        items: list[Item] = []
        for node in block:
            if isinstance(node, Store):
                items += self._draft.when(self._is_real, self._store(node))
            elif isinstance(node, ir.Loop):
                items += self._loop(node)
            elif isinstance(node, ir.If):
                items += self._branch(node)
            elif isinstance(node, Value):
                items.append(self._slot(node))
                if node in self._scalars and node not in self._draft.scalars:
                    items += self._define(node)
        return items

    def _slot(self, value: Value) -> Slot:
        return self._draft.slots.setdefault(value, Slot())

    def _define(self, value: Value) -> list[Item]:
        draft = self._draft
        owner: Role = mover(value) if isinstance(value, Load) else "writer"
        here = Element(draft, owner, {})
        expr = here.computed(value) if is_riscv(value) else here.looked_up(value)
        items = here.items
        if isinstance(value, Load) or not is_riscv(value):
            items += [Note(value.location), *on(owner, Let(draft.names.of(value), expr))]
            expr = name(draft.names.of(value), value.dtype)
        (draft.scalars if is_riscv(value) else draft.copies)[value] = draft.let(value.name, expr, items)
        return items

    def _store(self, store: Store) -> list[Item]:
        draft, value = self._draft, store.value
        if value in draft.scalars and not ir.union_axes(store.indices):
            return [Note(store.location), *write_scalar(draft, store)]
        buffer = draft.buffer(value, STREAM_PAGES, "compute", Use("writer"), store.memory.name)
        layout = draft.layouts.of_store(store)
        transposes = len(layout.axes) == 2 and not store.memory.mode.adds and not moves_by_rows(store, layout)
        transposes = transposes and moves_by_rows(store, layout.transposed)
        written = layout.transposed if transposes else layout

        def tile(at: Position) -> list[Item]:
            return [
                *on("compute", Reserve(buffer), Acquire()),
                *evaluate(draft, value, at),
                *on("compute", *map(Vector, shuffles.transpose(0) if transposes else ())),
                *on("compute", Pack(buffer, ZERO), Push(buffer)),
                *on("writer", Wait(buffer)),
                *write_tile(draft, store, Position(written, at.steps), buffer),
                *on("writer", Pop(buffer)),
            ]

        at = Position(layout, {})
        return [Note(store.location), *draft.each_tile(ir.union_axes(store.indices), at, tile)]

    def _carry_buffer(self, variable: Value, copies: int) -> str:
        """A buffer for a carry or a merge."""
        pages = self._draft.pages(variable, self._draft.layouts.of(variable))
        return self._draft.buffer(variable, copies * pages, "compute", Use())

    def _bind(self, variable: Value, buffer: str) -> list[Item]:
        layout = self._draft.layouts.of(variable)
        self._draft.held[variable, layout, Use()] = buffer
        return [Held(buffer, self._draft.pages(variable, layout)), self._slot(variable)]

    def _yield(self, value: Value, variable: Value, buffer: str, block: Block) -> list[Item]:
        """Pushes `value` as the next content of a carry or a merge, straight from the registers if it can."""
        draft, layout = self._draft, self._draft.layouts.of(variable)
        is_direct = len(self._users[value]) == 1 and value in block and layout == draft.layouts.of(value)
        items = compute_into(draft, value, layout, buffer, computes=is_direct and isinstance(value, ir.Dot | ir.Reduce))
        pages = draft.pages(variable, layout)
        return [
            Note(value.location),
            *on("compute", Reserve(buffer, pages)),
            *items,
            *on("compute", Push(buffer, pages)),
        ]

    def _declare(self, variable: Value, initial: Expr) -> Let:
        self._draft.scalars[variable] = name(self._draft.names.of(variable), variable.dtype)
        return Let(self._draft.names.of(variable), initial)

    def _loop(self, loop: ir.Loop) -> list[Item]:
        draft = self._draft
        scalar = [carry for carry in loop.carries if carry.inside in self._scalars]
        buffers = {carry: self._carry_buffer(carry.inside, 2) for carry in loop.carries if carry not in scalar}
        items: list[Item] = [self._declare(carry.inside, self._scalar(carry.initial)) for carry in scalar]
        for carry, buffer in buffers.items():
            items += self._yield(carry.initial, carry.inside, buffer, ())

        def step() -> list[Item]:
            body = [item for carry, buffer in buffers.items() for item in self._bind(carry.inside, buffer)]
            body += [self._slot(carry.inside) for carry in scalar]
            body += self._block(loop.body)
            for carry, buffer in buffers.items():
                body += self._yield(carry.update, carry.inside, buffer, loop.body)
            # The carries change together.
            updates = [Let(draft.names.fresh(f"next_{c.inside.name}"), self._scalar(c.update)) for c in scalar]
            changes = zip(scalar, updates, strict=True)
            return [
                *body,
                *updates,
                *(Assign(draft.names.of(c.inside), name(u.name, u.value.dtype)) for c, u in changes),
            ]

        items.append(Note(loop.location))
        if isinstance(loop.over, ir.While):
            items.append(Nest(While(draft.label(), self._scalar(loop.over.condition), ()), (step(),)))
        else:
            assert isinstance(loop.over, Tiles | Range)
            items += self._each_step(loop.over, step)
        for carry in scalar:
            draft.scalars[carry.result] = draft.scalars[carry.inside]
            items.append(self._slot(carry.result))
        return items + [item for c, buffer in buffers.items() for item in self._bind(c.result, buffer)]

    def _branch(self, branch: ir.If) -> list[Item]:
        draft = self._draft
        scalar = [merge for merge in branch.merges if merge.result in self._scalars]
        buffers = {merge: self._carry_buffer(merge.result, 1) for merge in branch.merges if merge not in scalar}
        items: list[Item] = [self._declare(merge.result, call("cast", merge.result.dtype, 0)) for merge in scalar]

        def arm(block: Block, taken: Callable[[ir.Merge], Value]) -> list[Item]:
            body = self._block(block)
            for merge, buffer in buffers.items():
                body += self._yield(taken(merge), merge.result, buffer, block)
            return body + [Assign(draft.names.of(merge.result), self._scalar(taken(merge))) for merge in scalar]

        arms = arm(branch.then, lambda merge: merge.then), arm(branch.otherwise, lambda merge: merge.otherwise)
        items += [Note(branch.location), Nest(When(draft.label(), self._scalar(branch.condition), ()), arms)]
        items += [self._slot(merge.result) for merge in scalar]
        return items + [item for m, buffer in buffers.items() for item in self._bind(m.result, buffer)]
