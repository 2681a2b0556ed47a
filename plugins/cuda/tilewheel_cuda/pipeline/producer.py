"""The warpgroup that walks the program's loops ahead of the others, and does nothing but fill the rings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel_simt import LANE_BITS, THREAD, Cells, Definition, Emitter, Layout, Plan, all_of, steps

from tilewheel_cuda.pipeline.rings import Copy, Ring, Way
from tilewheel_cuda.pipeline.wgmma import WARPGROUP

ELECTED = "warp % 4 == 0 && tw_elect()"
"""One thread of the warpgroup, chosen in the way that tells the compiler so."""
_MOST_EARLY_CELLS = 384


class Producer(Emitter):
    def __init__(self, consumer: Emitter, rings: Sequence[Ring], threads: int = WARPGROUP) -> None:
        super().__init__(Plan.of(replace(consumer.schedule, threads=threads, unrolled={})))
        self.names, self.conditions, self.full = consumer.names, consumer.conditions, consumer.full
        self.rings: dict[ir.Node, Ring] = {ring.copies[-1].load: ring for ring in rings}
        self.is_one_thread = not any(Way.LINES in ring.ways for ring in rings)

    def loads_well(self, load: ir.Load, layout: Layout) -> bool:
        return True

    def statement(self, node: ir.Node) -> None:
        if isinstance(node, ir.Value):
            self.definitions[node] = Definition(self.code.place(), self.loops)
        if ring := self.rings.get(node):
            self.fill_slot(ring)
        elif not any(inner in self.rings for inner in ir.walk([node])):
            return
        elif isinstance(node, ir.If):
            super().statement(replace(node, merges=()))
        elif isinstance(node, ir.Loop) and isinstance(node.over, ir.Tiles | ir.Range):
            self.line("#pragma unroll 1")  # it has few registers
            with steps(self, node.over):
                self.block(node.body)

    def fill_slot(self, ring: Ring) -> None:
        self.line(f"tw_barrier_wait({ring.empty()}, 1 - {ring.parity});")
        if boxed := [copy for copy in ring.copies if copy.boxes]:
            with self.when([] if self.is_one_thread else [ELECTED]):
                self.line(f"tw_barrier_expect({ring.full()}, {sum(copy.form.bytes for copy in boxed)});")
                for copy in boxed:
                    self._copy_boxes(ring, copy)
        if Way.LINES in ring.ways:
            for copy in ring.copies:
                if not copy.boxes:
                    self._copy_lines(ring, copy)
            self.line(f"tw_arrive_after_copies({ring.full()});")
        self.line(f"++{ring.turn};")

    def _copy_boxes(self, ring: Ring, copy: Copy) -> None:
        assert copy.boxes
        shared, outer = ring.tile(self, copy), copy.boxes.outer
        # Each block of a cluster fetches half, for both.
        half = {outer[-1]: ("block_position", 0)} if copy.is_multicast else {}
        function = f"tw_{'multicast' if half else 'load'}_box{len(copy.load.indices)}"
        with self.each([bit for bit in outer if bit not in half], half) as at:
            self.line(
                f"{function}({shared.pointer} + {shared.offset(at)}, {ring.full()}, {copy.boxes.arguments(self, at)});"
            )

    def _copy_lines(self, ring: Ring, copy: Copy) -> None:
        shared, cells = ring.tile(self, copy), Cells(self, copy.load, self.placement.coalesced(copy.load))
        assert copy.load.dtype.bytes << len(cells.vector) == 16
        with self.each(cells.starts, cells.base) as at:
            inside = all_of(cells.conditions(at)) or "true"
            self.line(f"tw_copy_line({shared.pointer} + {shared.offset(at)}, {cells.pointer(at)}, {inside});")


class Gatherer(Producer):
    """The producer's three other warps. They take a ring's turns by rotation, since each waits for its own loads."""

    def __init__(self, consumer: Emitter, rings: Sequence[Ring]) -> None:
        super().__init__(consumer, rings, ir.SUBGROUP_SIZE)
        self.asks_for_alignment = False

    def is_read_where_used(self, load: ir.Node) -> bool:
        """Few cells are loaded while their slot is still taken. Many would not fit in a producer's registers."""
        copies = next((ring.copies for ring in self.rings.values() if any(x.load is load for x in ring.copies)), [])
        return sum(1 << len(copy.form.columns) for copy in copies) > _MOST_EARLY_CELLS

    def fill_slot(self, ring: Ring) -> None:
        # With more warps than slots, one could take a phase of the barrier for the phase after next.
        with self.when([f"{ring.turn} % {min(3, ring.stages)} == warp % 4 - 1"]):
            if self.is_read_where_used(ring.copies[0].load):
                self.line(f"const i32 {THREAD} = tw_thread_afresh() % {ir.SUBGROUP_SIZE};")
            layouts = [(*copy.form.columns, *[None] * LANE_BITS)[:LANE_BITS] for copy in ring.copies]
            tiles = [self.load(copy.load, layout) for copy, layout in zip(ring.copies, layouts, strict=True)]
            self.line(f"tw_barrier_wait({ring.empty()}, 1 - {ring.parity});")
            for copy, tile, layout in zip(ring.copies, tiles, layouts, strict=True):
                repeats = dict.fromkeys(self.facts.repeats(copy.load), 0)
                self.write(ring.tile(self, copy), tile, copy.load.axes, layout, repeats)
            self.line("__syncwarp();")
            self.line(f"tw_release<1>({ring.full()});")
        self.line(f"++{ring.turn};")
