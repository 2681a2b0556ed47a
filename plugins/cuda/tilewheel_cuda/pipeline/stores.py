"""Results leave through shared memory and the copy engine, while the warps start on their next tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel_simt import (
    Bit,
    Cells,
    Layout,
    Position,
    SharedTile,
    Space,
    Tile,
    Values,
    counted,
    fused,
    gather,
    log2,
    spread,
    stride_name,
    thread_position,
)

from tilewheel_cuda.pipeline.boxes import Boxes, find_boxes, is_clipped
from tilewheel_cuda.pipeline.wgmma import WARPGROUP, WARPGROUP_BITS

LEADER = f"thread_position % {WARPGROUP} == 0"
_ROLLED_BITS = 2


def meet_warpgroup(emitter: Values) -> None:
    # Barrier 0 is the block's, and 1 that of all consumers.
    emitter.line(f"tw_meet(2 + warpgroup, {WARPGROUP});")


@dataclass(frozen=True)
class BulkStore:
    """Each warpgroup stores or adds its part of a tile a piece at a time, through a buffer that holds two."""

    node: ir.Store
    layout: Layout
    piece: SharedTile
    pieces: tuple[Bit, ...]
    boxes: Boxes

    @property
    def buffer(self) -> SharedTile:
        return replace(self.piece, rows=self.piece.rows + self.pieces[:1])

    @property
    def warpgroup(self) -> Position:
        return {bit: ("warpgroup", place) for place, bit in enumerate(self.layout[WARPGROUP_BITS:]) if bit}

    def is_clipped(self, emitter: Values) -> bool:
        return all(x in emitter.full or is_clipped(emitter.facts, self.node, x) for x in self.node.value.axes)

    def send(self, emitter: Values, buffer: SharedTile, at: Position) -> None:
        function = f"tw_{'add' if self.node.memory.mode.adds else 'store'}_box{len(self.node.indices)}"
        emitter.line(f"{function}({buffer.pointer} + {buffer.offset(at)}, {self.boxes.arguments(emitter, at)});")

    def _guards(self, emitter: Values) -> list[str]:
        """Under which the engine's clipping is all the masking that is needed. It takes no negative coordinate."""
        node, facts, guards = self.node, emitter.facts, [self.boxes.map.flag]
        for index, extent in zip(node.indices, node.memory.extents, strict=True):
            if not facts.is_within(index, extent):
                guards.append(f"{emitter.span(index.axes[0])[0] if index.axes else emitter.scalar(index)} >= 0")
            if index.axes and index.axes[0] not in emitter.full and not is_clipped(facts, node, index.axes[0]):
                guards.append(f"{emitter.span(index.axes[0])[1]} == {emitter.schedule.capacities[index.axes[0]]}")
        return guards

    def emit(self, emitter: Values, room: str) -> None:
        node, layout = self.node, self.layout
        tile, guards = fused(emitter, node.value, layout), self._guards(emitter)
        buffer = replace(self.buffer, pointer=emitter.shared_pointer("buffer", self.piece.dtype, room))
        together, rounds = (self.pieces, ()) if len(self.pieces) == 1 else ((), self.pieces)
        with emitter.each(rounds, self.warpgroup, "piece") as at:
            emitter.line(f"if ({LEADER}) {'piece ? tw_await_stores<1>() : ' * bool(rounds)}tw_await_stores<0>();")
            meet_warpgroup(emitter)
            _write(emitter, buffer, tile, node.value.axes, layout, at)
            emitter.line("tw_async_fence();")
            meet_warpgroup(emitter)
            with emitter.when(guards):
                with emitter.when([LEADER]):
                    for each in spread(at, together):
                        self.send(emitter, buffer, each)
                    emitter.line("tw_commit_stores();")
                emitter.line("} else {")
                self._drain(emitter, buffer, at, together)

    def _drain(self, emitter: Values, buffer: SharedTile, fixed: Position, pieces: tuple[Bit, ...]) -> None:
        """Where the engine cannot, neighbouring lanes move neighbouring cells, at any alignment."""
        bits = (*self.piece.columns, *self.piece.rows, *pieces)
        layout = (*bits[:WARPGROUP_BITS], *self.layout[WARPGROUP_BITS:])
        threads = {bit: ("drainer", place) for place, bit in enumerate(layout) if bit}
        # Unrolled in full, this would take a fifth of the time in which a product's kernel compiles.
        rest, batches = bits[WARPGROUP_BITS:][:-_ROLLED_BITS], bits[WARPGROUP_BITS:][-_ROLLED_BITS:]
        emitter.line("const i32 drainer = tw_thread_afresh();")
        emitter.line("#pragma unroll 1")
        with emitter.braces(f"for (i32 batch = 0; batch < {1 << len(batches)}; ++batch)"):
            first = {**threads, **fixed, **counted(batches, "batch")}
            self._drain_batch(emitter, buffer, Cells(emitter, self.node, layout, widest=1), first, rest)

    def _drain_batch(
        self, emitter: Values, buffer: SharedTile, cells: Cells, first: Position, rest: tuple[Bit, ...]
    ) -> None:
        emitter.assign(f"{buffer.dtype}* to", cells.pointer(first))
        with emitter.each(rest, {}, "cell", braced=True) as own:
            at, last = {**first, **own}, counted(rest, "(cell - (cell > 0))")
            for dimension, axis in ((d, axis) for d, index in enumerate(self.node.indices) for axis in index.axes):
                step = f"({emitter.lane(axis, own)} - {emitter.lane(axis, last)})"
                emitter.line(f"to += {step} * {stride_name(emitter.names, cells.memory, dimension)};")
            emitter.assign(f"const {buffer.dtype} own", f"{buffer.pointer}[{buffer.offset(at)}]")
            inside = " & ".join(f"({each})" for each in cells.conditions(at)) or "true"
            if cells.memory.mode.adds:
                emitter.line(f"if ({inside}) {emitter.dialect.accumulate(buffer.dtype, Space.GLOBAL, 'to', 'own')};")
            else:
                emitter.line(f"tw_store_if({inside}, to, own);")


def _write(
    emitter: Values, shared: SharedTile, tile: Tile, axes: tuple[ir.Axis, ...], layout: Layout, fixed: Position
) -> None:
    """A product's result that is stored transposed, in 16 bits, takes stmatrix, not an access for each element."""
    columns = emitter.schedule.bits([layout[0][0]])[:3] if layout[0] else ()
    base = {**thread_position(layout), **fixed}
    others = [bit for bit in emitter.schedule.bits(axes) if bit not in (*base, *columns)]
    is_transposed = layout[:5] == (*columns[1:], *shared.columns[:3]) and columns[0] in shared.rows
    is_straight = layout[:5] == (*shared.columns[1:3], *shared.rows[:3]) and shared.columns[0] not in base
    if is_straight and tile.dtype.bits == 32 and shared.columns[4:] and shared.columns[4] not in base:
        _write_crosswise(emitter, shared, tile, [bit for bit in emitter.schedule.bits(axes) if bit not in base], base)
        return
    if not (is_transposed and tile.dtype.bits == 16 and len(others) >= 2):
        emitter.write(shared, tile, axes, layout, fixed)
        return
    with emitter.each(others[2:], base) as at:
        words = [emitter.vector(tile, list(spread(word, columns[:1]))) for word in spread(at, others[:2])]
        row = {**at, **dict.fromkeys(shared.columns[:3], 0), **thread_position((*columns, *others[:2]))}
        emitter.line(f"tw_store_transposed({shared.pointer} + {shared.offset(row)}, {', '.join(words)});")


def _write_crosswise(emitter: Values, shared: SharedTile, tile: Tile, registers: list[Bit], base: Position) -> None:
    """Two rows' pairs of 32-bit cells would meet in their banks, so odd rows write their two halves the other way."""
    pair, half = shared.columns[0], shared.columns[4]
    is_odd = gather([base[shared.rows[0]]])
    with emitter.each([bit for bit in registers if bit not in (pair, half)], base, braced=True) as at:
        for number, own in enumerate(spread(at, [half])):
            for place, cell in enumerate(spread(own, [pair])):
                emitter.assign(f"const {tile.dtype} cell{number}{place}", tile.at(cell))
        for number in range(2):
            emitter.line(f"const i32 half{number} = {is_odd} ^ {number};")
            cells = [f"(half{number} ? cell1{place} : cell0{place})" for place in range(2)]
            address = f"{shared.pointer} + {shared.offset({**at, half: (f'half{number}', 0)})}"
            emitter.assign(
                emitter.as_vector(tile.dtype, 2, Space.SHARED, address), emitter.dialect.vector(tile.dtype, cells)
            )


def find_bulk_store(
    emitter: Values, node: ir.Store, around: tuple[ir.Region, ...], layout: Layout | None = None, column_bits: int = 0
) -> BulkStore | None:
    """Nothing orders the engine's writes, so this takes a sum in any order, or a store that is alone in its cells.

    By default it keeps the layout to which its value is tied, and a piece has rows of 128 bytes.
    """
    schedule, axes, dtype = emitter.schedule, ir.union_axes(node.indices), node.memory.dtype
    stores = [other for other in ir.nodes_of(emitter.program, ir.Store) if other.memory is node.memory]
    loops = [region.over for region in around if isinstance(region, ir.Loop)]
    is_once = len(stores) == 1 and all(isinstance(loop, ir.Tiles) and loop.axis in axes for loop in loops)
    layout, axis = layout or emitter.placement.fixed(node.value), schedule.case.contiguous_axis(node)
    is_plain = all(isinstance(index, ir.Index) or not index.axes for index in node.indices)
    is_sum = node.memory.mode is ir.Mode.ACCUMULATE and dtype in (ir.f32, ir.i32, ir.u32)
    if not ((is_sum or (node.memory.mode is ir.Mode.OUT and is_once)) and is_plain and node.value.axes == axes):
        return None
    if not layout or None in layout or axis is None or dtype is ir.boolean or dtype.bits > 32:
        return None
    columns = schedule.bits([axis])[: column_bits or log2(128 // dtype.bytes)]
    rows = schedule.bits([other for other in axes if other is not axis])[:6]
    if dtype.bytes << len(columns) < 32 or set(layout[:WARPGROUP_BITS]) != set(layout).intersection(columns + rows):
        return None
    piece = SharedTile(dtype, columns, rows, swizzled=True)
    boxes = find_boxes(emitter.facts, node, piece, emitter.names.fresh(f"{node.memory.name}_map"))
    if not boxes or boxes.outer:
        return None
    pieces = tuple(bit for bit in emitter.registers(axes, layout) if bit not in columns + rows)
    # The engine moves 16 bytes at a time, so a row has to end on such a line.
    extent = node.memory.extents[schedule.case.dimension(node.memory)]
    if (whole_lines := emitter.facts.multiple(extent, 16 // dtype.bytes)) is None:
        return None
    optional = replace(boxes.map, conditions=boxes.conditions + whole_lines)
    return BulkStore(node, layout, piece, pieces, replace(boxes, map=optional, conditions=()))
