"""Runs a `SpatialProgram` on NumPy: every kernel of every core, down to the vector engine's instructions.

It is far quicker than the simulator and has both chips, but it runs neither the printed text nor the headers.
Memory that nothing has written holds NaN, so that a missing mask shows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tilewheel.ir import Array, DType, Mode, Number, bf16, f32, i32

from tilewheel_tensix import spatial
from tilewheel_tensix.chips import TILE
from tilewheel_tensix.scalars import Expr, compute, from_word, to_word
from tilewheel_tensix.spatial import Body, Box, Buffer, Operand, SpatialProgram, Statement
from tilewheel_tensix.vector.isa import TILE_ADDRESSES, execute

_UNWRITTEN = 0x7FC1_0000
_KEPT_BY_MATRIX_ENGINE = (0xFFFF_E000, 0xFFFF_C000)
"""Of the left and the right side: 10 and 9 bits of fraction."""
_FACE = TILE // 2


def run_on_numpy(program: SpatialProgram, operands: Mapping[str, Array], scalars: Mapping[str, Number]) -> None:
    """Runs the program in place on arrays, which like the scalars are given by name."""
    operands = {**operands, **{each.name: np.zeros(each.shape, each.dtype.numpy) for each in program.temporaries}}
    memory = {each.identifier: operands[each.name].reshape(each.planes).copy() for each in program.operands}
    arguments = {each.identifier: scalars[each.name] for each in program.scalars}
    cores: dict[tuple[int, int], _Core] = {}
    cores |= {place: _Core(program, place, memory, cores) for place in np.ndindex(program.columns, program.rows)}
    running = [_Kernel(core, arguments).run(body) for core in cores.values() for body in program.kernels.values()]
    while running:
        progress = sum(core.handshakes for core in cores.values()), len(running)
        running = [kernel for kernel in running if next(kernel, False)]
        if progress == (sum(core.handshakes for core in cores.values()), len(running)):
            raise program.fault("the kernels deadlock")
    for each in program.operands:
        if each.mode is not Mode.IN:
            operands[each.name][...] = memory[each.identifier].reshape(each.shape)


class Scope:
    """The scalars of one kernel on one core, and the control that they decide."""

    def __init__(self, place: tuple[int, ...], arguments: Mapping[str, Number]) -> None:
        self.names: dict[str, Any] = {spatial.CORE_X.leaf: place[0], spatial.CORE_Y.leaf: place[1], **arguments}

    def value(self, expr: Expr) -> Any:
        if not expr.args:
            return self.names[expr.leaf] if expr.op == "name" else expr.leaf
        return self.apply(expr, [self.value(arg) for arg in expr.args])

    def apply(self, expr: Expr, args: list[Any]) -> Any:
        return compute(expr, args)

    def passes(self, region: spatial.Region) -> Iterator[Body]:
        if isinstance(region, spatial.When):
            yield region.body if self.value(region.condition) else region.otherwise
        elif isinstance(region, spatial.While):
            while self.value(region.condition):
                yield region.body
        else:
            for step in range(self.value(region.count)):
                self.names[region.counter] = step
                yield region.body


@dataclass
class _Ring:
    """A circular buffer, whose elements are all words here. `pushed` and `popped` count pages."""

    buffer: Buffer
    pushed: int = 0
    popped: int = 0
    pages: dict[int, Array] = field(default_factory=dict)

    def _page(self, first: int, page: int) -> Array:
        if not 0 <= first % self.buffer.pages + page < self.buffer.pages:
            raise IndexError(f"page {page} is outside {self.buffer.name}")
        if first + page not in self.pages:
            self.pages[first + page] = np.full((TILE, TILE), _UNWRITTEN, np.uint32)
        return self.pages[first + page]

    def converted(self, tile: Array) -> Array:
        """Between bf16 and the destination registers, a NaN becomes an infinity."""
        is_lost = np.isnan(tile.view(np.float32)) & (self.buffer.dtype is bf16)
        return np.where(is_lost, tile & 0xFF80_0000, tile)

    def back(self, page: int) -> Array:
        return self._page(self.pushed, page)

    def front(self, page: int) -> Array:
        tile = self._page(self.popped, page)
        return tile & 0xFFFF_0000 if self.buffer.dtype is bf16 else tile


class _Core:
    def __init__(
        self,
        program: SpatialProgram,
        place: tuple[int, ...],
        memory: Mapping[str, Array],
        cores: Mapping[tuple[int, int], _Core],
    ) -> None:
        self.place, self.cores = place, cores
        self.memory = {**memory, **{each.identifier: _unwritten(each) for each in program.shared}}
        self.operands: dict[str, Operand] = {each.identifier: each for each in (*program.operands, *program.shared)}
        rings = {buffer.index: _Ring(buffer) for buffer in program.buffers}
        self.rings = {buffer.name: rings[buffer.index] for buffer in program.buffers}
        self.destination = np.zeros((program.target.destination_tiles * TILE_ADDRESSES, _FACE), np.uint32)
        self.inbox: dict[str, deque[list[Array]]] = {"rows": deque(), "columns": deque()}
        self.handshakes = 0

    def register(self, index: int) -> Array:
        """A view as (row of faces, row, column of faces, column)."""
        faces: Array = self.destination.reshape(-1, 2, 2, _FACE, _FACE)[index]
        return faces.transpose(0, 2, 1, 3)


def _unwritten(memory: Operand) -> Array:
    return np.full(memory.planes, -1, f"i{memory.dtype.bytes}").view(memory.dtype.numpy)


def _words(values: Array, dtype: DType) -> Array:
    return values.astype((f32 if dtype.is_float else i32).numpy).view(np.uint32)


class _Kernel(Scope):
    def __init__(self, core: _Core, arguments: Mapping[str, Number]) -> None:
        super().__init__(core.place, arguments)
        self._core, self._rings = core, core.rings

    def apply(self, expr: Expr, args: list[Any]) -> Any:
        if expr.op == "peek":
            return from_word(self._rings[expr.leaf].front(args[0])[args[1], args[2]], expr.dtype)
        if expr.op == "element":
            cell = self._cell(expr.leaf, args[:3])
            return cell.item() if cell.size else args[3]
        return compute(expr, args)

    def _cell(self, operand: str, place: list[int]) -> Array:
        """A view of one element, or of none if it is out of range."""
        return self._core.memory[operand][tuple(slice(max(at, 0), max(at + 1, 0)) for at in place)]

    def _word(self, expr: Expr) -> int:
        return to_word(self.value(expr), expr.dtype)

    def run(self, body: Body) -> Iterator[bool]:
        """Yields whenever it is blocked."""
        for statement in body:
            if isinstance(statement, spatial.Region):
                for inner in self.passes(statement):
                    yield from self.run(inner)
            elif isinstance(statement, spatial.Handshake):
                yield from self._handshake(statement)
            elif isinstance(statement, spatial.Multicast):
                yield from self._multicast(statement)
            elif isinstance(statement, spatial.Arithmetic):
                self._calculate(statement)
            else:
                self._move(statement)

    def _handshake(self, statement: spatial.Handshake) -> Iterator[bool]:
        ring, pages = self._rings[statement.buffer], statement.pages
        while isinstance(statement, spatial.Reserve) and ring.pushed - ring.popped + pages > ring.buffer.pages:
            yield True
        while isinstance(statement, spatial.Wait) and ring.pushed - ring.popped < pages:
            yield True
        if isinstance(statement, spatial.Push):
            ring.pushed += pages
        elif isinstance(statement, spatial.Pop):
            ring.popped += pages
            ring.pages = {page: tile for page, tile in ring.pages.items() if page >= ring.popped}
        self._core.handshakes += 1

    def _multicast(self, statement: spatial.Multicast) -> Iterator[bool]:
        core, ring = self._core, self._rings[statement.buffer]
        along = int(statement.along == "columns")
        if core.place[along] == 0:
            tiles = [ring.back(page).copy() for page in range(statement.pages)]
            for place, other in core.cores.items():
                if other is not core and place[1 - along] == core.place[1 - along]:
                    other.inbox[statement.along].append(tiles)
            return
        while not core.inbox[statement.along]:
            yield True
        for page, tile in enumerate(core.inbox[statement.along].popleft()):
            ring.back(page)[...] = tile

    def _overlap(self, box: Box, tile: Array, row: Expr) -> tuple[Array, Array, Array]:
        """Views of the box in the tile, and of its part that is in range: in the tile and in the operand."""
        plane, top, left = map(self.value, box.corner)
        rows, columns = max(0, self.value(box.rows)), max(0, self.value(box.columns))
        whole = tile[self.value(row) :][:rows, :columns]
        planes = self._core.memory[box.operand]
        if not 0 <= plane < len(planes):
            return whole, whole[:0], whole[:0].copy()
        inside = planes[plane, max(top, 0) : max(top + rows, 0), max(left, 0) : max(left + columns, 0)]
        return whole, whole[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]], inside

    def _move(self, statement: Statement) -> None:
        value, rings = self.value, self._rings
        match statement:
            case spatial.Let(name, expr) | spatial.Assign(name, expr):
                self.names[name] = value(expr)
            case spatial.Read(buffer, page, row, box, fill):
                whole, part, inside = self._overlap(box, rings[buffer].back(value(page)), row)
                whole[...] = self._word(fill)
                part[...] = _words(inside, self._core.operands[box.operand].dtype)
            case spatial.Write(buffer, page, row, box):
                _, part, inside = self._overlap(box, rings[buffer].front(value(page)), row)
                inside[...] = part.view(np.float32 if rings[buffer].buffer.dtype.is_float else np.int32)
            case spatial.Poke(cell, expr):
                rings[cell.buffer].back(value(cell.page))[value(cell.row), value(cell.column)] = self._word(expr)
            case spatial.Put(operand, place, expr):
                self._cell(operand, list(map(value, place)))[...] = value(expr)
            case spatial.Spread(buffer, page, over):
                tile = rings[buffer].back(value(page))
                tile[...] = tile[:1] if over == "rows" else tile[:, :1]
            case spatial.Clear(buffer, page, over, start):
                tile = rings[buffer].back(value(page))
                (tile if over == "rows" else tile.T)[max(0, value(start)) :] = 0
            case spatial.Send(buffer, expr):
                rings[buffer].pages[rings[buffer].pushed] = np.asarray(value(expr), expr.dtype.numpy)
            case spatial.Receive(name, _, buffer):
                self.names[name] = rings[buffer].front(0).item()

    def _calculate(self, statement: spatial.Arithmetic) -> None:
        core, value, rings = self._core, self.value, self._rings
        faces = (2, _FACE, 2, _FACE)
        match statement:
            case spatial.Acquire():
                core.destination[...] = 0
            case spatial.Unpack(buffer, page, register, transposes):
                tile = rings[buffer].converted(rings[buffer].front(value(page)))
                core.register(register)[...] = (tile.T if transposes else tile).reshape(faces)
            case spatial.Matmul(left, left_page, right, right_page, register, transposes):
                tiles = rings[left].front(value(left_page)), rings[right].front(value(right_page))
                a, b = (
                    (tile & kept).view(np.float32) for tile, kept in zip(tiles, _KEPT_BY_MATRIX_ENGINE, strict=True)
                )
                with np.errstate(all="ignore"):
                    core.register(register).view(np.float32)[...] += (a @ (b.T if transposes else b)).reshape(faces)
            case spatial.Vector(routine):
                execute(routine, core.destination, self._word)
            case spatial.Pack(buffer, page, registers):
                for register in range(registers):
                    tile = rings[buffer].converted(core.register(register).reshape(TILE, TILE))
                    rings[buffer].back(value(page) + register)[...] = tile
