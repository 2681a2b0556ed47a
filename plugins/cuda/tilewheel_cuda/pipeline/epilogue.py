"""Closing arithmetic with several stores, done a piece at a time for all of them.

The tiles that it loads would not fit in registers beside the result, and each store would work out again what they
share. The copy engine brings each warpgroup its pieces, two ahead.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel_simt import (
    Layout,
    Position,
    SharedTile,
    Values,
    counted,
    fills_with_zero,
    fused,
    gather,
    log2,
    spread,
    thread_position,
)

from tilewheel_cuda.pipeline.boxes import Boxes, find_boxes
from tilewheel_cuda.pipeline.stores import LEADER, BulkStore, find_bulk_store, meet_warpgroup

_SLOTS = 2
_MOST_TILES = 4
_ROW_BYTES = 256
"""Of a piece, over all the stores or all the loads."""


@dataclass(frozen=True)
class _Arrival:
    load: ir.Load
    piece: SharedTile
    boxes: Boxes


@dataclass(frozen=True)
class Epilogue:
    """A warpgroup's room holds a piece of each store, and then `_SLOTS` pieces of each load."""

    stores: tuple[BulkStore, ...]
    """They have the same layout and pieces, and leave where the last one stands."""
    arrivals: tuple[_Arrival, ...]

    @property
    def bytes(self) -> int:
        return sum(each.piece.bytes for each in self.stores) + _SLOTS * self._slot_bytes

    @property
    def _slot_bytes(self) -> int:
        return sum(each.piece.bytes for each in self.arrivals)

    def _slot(self, emitter: Values, room: str, number: str) -> list[SharedTile]:
        start = f"{room} + {self.bytes - _SLOTS * self._slot_bytes} + {number} % {_SLOTS} * {self._slot_bytes}"
        return _placed(emitter, [each.piece for each in self.arrivals], start)

    def set_up(self, emitter: Values, warpgroups: int) -> None:
        """Each warpgroup has a barrier for each slot."""
        if self.arrivals:
            start = emitter.arena.keep(8 * _SLOTS * warpgroups, 8)
            emitter.line(f"u64* const pieces_full = (u64*)(shared_memory + {start}) + warpgroup * {_SLOTS};")
            emitter.line("u32 pieces_turn = 0;")
            with emitter.when(["thread_position == 0"]), emitter.braces(f"tw_unrolled(i, {_SLOTS * warpgroups})"):
                emitter.line("tw_barrier_init(pieces_full + i, 1);")

    def begin(self, emitter: Values, room: str) -> None:
        """Asks for the first pieces, before the products start."""
        if self.arrivals:
            with emitter.braces(f"tw_unrolled(piece, {_SLOTS})"), emitter.when([LEADER]):
                self._fetch(emitter, room, "piece")

    def _fetch(self, emitter: Values, room: str, number: str) -> None:
        first, barrier = self.stores[0], f"pieces_full + {number} % {_SLOTS}"
        at = {**first.warpgroup, **counted(first.pieces, number)}
        with emitter.when([f"{number} < {1 << len(first.pieces)}"]):
            emitter.line(f"tw_barrier_expect({barrier}, {self._slot_bytes});")
            for each, tile in zip(self.arrivals, self._slot(emitter, room, number), strict=True):
                function = f"tw_load_box{len(each.load.indices)}"
                emitter.line(f"{function}({tile.pointer}, {barrier}, {each.boxes.arguments(emitter, at)});")

    def _read(self, emitter: Values, room: str, piece: Position) -> None:
        layout = self.stores[0].layout
        emitter.line(f"tw_barrier_wait(pieces_full + piece % {_SLOTS}, pieces_turn++ / {_SLOTS} % 2);")
        for each, tile in zip(self.arrivals, self._slot(emitter, room, "piece"), strict=True):
            emitter.bind(each.load, layout, emitter.read(tile, each.load.memory.name, each.load.axes, layout, piece))

    def emit(self, emitter: Values, room: str) -> None:
        first = self.stores[0]
        buffers = _placed(emitter, [each.piece for each in self.stores], room)
        with emitter.each(first.pieces, first.warpgroup, "piece") as piece:
            if self.arrivals:
                self._read(emitter, room, piece)
            self._write(emitter, buffers, {**piece, **thread_position(first.layout)})
            emitter.line("tw_async_fence();")
            meet_warpgroup(emitter)
            with emitter.when([LEADER]):
                if self.arrivals:
                    self._fetch(emitter, room, f"(piece + {_SLOTS})")
                for store, buffer in zip(self.stores, buffers, strict=True):
                    store.send(emitter, buffer, piece)
                emitter.line("tw_commit_stores();")

    def _write(self, emitter: Values, buffers: Sequence[SharedTile], base: Position) -> None:
        """The results wait in registers, while the engine still reads the last piece."""
        first, pair = self.stores[0], buffers[0].columns[:1]
        own = [bit for bit in emitter.schedule.bits(first.node.value.axes) if bit not in (*base, *pair)]
        tiles = [fused(emitter, each.node.value, first.layout) for each in self.stores]
        pairs = [(emitter.dialect.vector_type(tile.dtype, 2), emitter.names.fresh("pairs")) for tile in tiles]
        for kind, name in pairs:
            emitter.line(f"{kind} {name}[{1 << len(own)}];")
        with emitter.each(own, base) as at:
            for tile, (_, name) in zip(tiles, pairs, strict=True):
                emitter.assign(f"{name}[{gather(at[x] for x in own)}]", emitter.vector(tile, list(spread(at, pair))))
        emitter.line(f"if ({LEADER}) tw_await_stores<0>();")
        meet_warpgroup(emitter)
        with emitter.each(own, base) as at:
            for buffer, (kind, name) in zip(buffers, pairs, strict=True):
                cell = f"*({kind}*)({buffer.pointer} + {buffer.offset(at)})"
                emitter.assign(cell, f"{name}[{gather(at[x] for x in own)}]")


def _placed(emitter: Values, forms: Sequence[SharedTile], start: str) -> list[SharedTile]:
    offsets = itertools.accumulate((form.bytes for form in forms), initial=0)
    return [
        replace(form, pointer=emitter.shared_pointer("buffer", form.dtype, f"{start} + {offset}"))
        for form, offset in zip(forms, offsets, strict=False)
    ]


def find_epilogue(emitter: Values) -> Epilogue | None:
    """Of the plain stores that end the grid's body."""
    body, kinds = emitter.program.grid.body, ir.Const | ir.Index | ir.Map | ir.Load | ir.Store
    tail = list(itertools.takewhile(lambda node: isinstance(node, kinds), reversed(body)))[::-1]
    nodes = [node for node in tail if isinstance(node, ir.Store) and len(node.value.axes) > 1]
    layouts = {emitter.placement.fixed(node.value) for node in nodes} - {None}
    if len(layouts) != 1 or not 1 < len(nodes) <= _MOST_TILES or not (layout := layouts.pop()):
        return None
    loads = [node for node in tail if isinstance(node, ir.Load) and node.axes == nodes[0].value.axes]
    loads = [load for load in loads if _is_foreseen(load, body) and _only_reaches(emitter, load, nodes, layout)]
    if len(loads) > _MOST_TILES:
        return None
    sizes = [[node.memory.dtype.bytes for node in side] for side in (nodes, loads) if side]
    columns = log2(min(min(_ROW_BYTES // sum(side), 128 // max(side)) for side in sizes) + 1) - 1
    stores = tuple(_joined(emitter, nodes, layout, columns))
    if len(stores) < len(nodes) or len({(x.piece.columns, x.piece.rows, x.pieces) for x in stores}) > 1:
        return None
    arrivals = tuple(_arrivals(emitter, loads, stores[0].piece))
    is_suited = (arrivals or len(stores) > 2) and stores[0].pieces and stores[0].piece.columns[0] not in layout
    return Epilogue(stores, arrivals) if is_suited else None


def _joined(emitter: Values, nodes: Sequence[ir.Store], layout: Layout, columns: int) -> Iterator[BulkStore]:
    """Those that the engine can make unmasked. A call in which it cannot takes another kernel."""
    for node in nodes:
        found = find_bulk_store(emitter, node, (), layout, columns)
        is_within = all(map(emitter.facts.is_within, node.indices, node.memory.extents))
        if found and is_within and node.memory.dtype.bits >= 16 and found.is_clipped(emitter):
            boxes = found.boxes
            required = replace(boxes, map=replace(boxes.map, conditions=()), conditions=boxes.map.conditions)
            yield replace(found, boxes=required)


def _arrivals(emitter: Values, loads: Sequence[ir.Load], like: SharedTile) -> Iterator[_Arrival]:
    for load in loads:
        piece = replace(like, dtype=load.dtype)
        boxes = find_boxes(emitter.facts, load, piece, emitter.names.fresh(f"{load.memory.name}_map"))
        if boxes and not boxes.outer:
            yield _Arrival(load, piece, boxes)


def _is_foreseen(load: ir.Load, body: ir.Block) -> bool:
    """Whether the engine can make it as the instance begins."""
    made = {value for node in body for value in ir.results(node)}
    is_known = all((isinstance(index, ir.Index) and index.axes) or index not in made for index in load.indices)
    return is_known and analysis.is_copy(load) and fills_with_zero(load) and load.dtype.bits in (16, 32)


def _only_reaches(emitter: Values, load: ir.Load, stores: Collection[ir.Node], layout: Layout) -> bool:
    """Whether all that is made of it is `fused` into the values of these stores."""
    made: list[ir.Value] = [load]
    for value in made:
        for user in emitter.users[value]:
            if isinstance(user, ir.Store) and user in stores and value not in user.indices:
                continue
            if not (isinstance(user, ir.Map) and user.axes == load.axes):
                return False
            if emitter.placement.fixed(user) not in (None, layout):
                return False
            made += [user] * (user not in made)
    return True
