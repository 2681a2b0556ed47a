"""The warpgroups that run the program, taking its loads from the rings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel_simt import (
    LANE_BITS,
    THREAD,
    Emitter,
    Layout,
    Plan,
    Schedule,
    SharedTile,
    Space,
    Tile,
    counted,
    log2,
)

from tilewheel_cuda.pipeline.boxes import is_clipped
from tilewheel_cuda.pipeline.design import Design
from tilewheel_cuda.pipeline.epilogue import find_epilogue
from tilewheel_cuda.pipeline.rings import Copy, Ring, Way, find_rings
from tilewheel_cuda.pipeline.softmax import hide_past_end, shifted_exp
from tilewheel_cuda.pipeline.splitting import SplitWgmma
from tilewheel_cuda.pipeline.stores import LEADER, find_bulk_store, meet_warpgroup
from tilewheel_cuda.pipeline.unpacking import read_in_place, read_words
from tilewheel_cuda.pipeline.wgmma import WARPGROUP, Wgmma

_TURN_BARRIERS = 4
"""The first of the two at which a warpgroup waits for its turn."""


class Consumer(Emitter):
    group = "warpgroup"

    def __init__(self, schedule: Schedule, design: Design) -> None:
        super().__init__(Plan.of(schedule))
        self.design = design
        self.asks_for_alignment = not design.is_loose
        if design.cluster:
            self.full.discard(design.cluster.axis)
        self.rings = find_rings(self, design)
        self.copies: dict[ir.Value, tuple[Ring, Copy]] = {c.load: (r, c) for r in self.rings for c in r.copies}
        has_bulk = design.has_engine and design.has_bulk_stores
        self.epilogue = find_epilogue(self) if has_bulk and not design.is_loose else None
        self.joined = {each.node: each for each in self.epilogue.stores} if self.epilogue else {}
        self.bulk_stores = {
            node: bulk
            for node, around in ir.walk_nested(self.program)
            if isinstance(node, ir.Store) and has_bulk
            if (bulk := self.joined.get(node) or find_bulk_store(self, node, around))
        }
        rooms = [bulk.buffer.bytes for node, bulk in self.bulk_stores.items() if node not in self.joined]
        self.store_bytes = max([*rooms, self.epilogue.bytes if self.epilogue else 0])
        """Of the room through which all the bulk stores of one warpgroup pass."""
        start = self.arena.keep(self.store_bytes * self.warpgroups, 1024)
        self.store_room = f"shared_memory + {start} + warpgroup * {self.store_bytes}"
        self.side_rooms: dict[tuple[ir.Dot, tuple[SharedTile, ...]], tuple[str, list[int]]] = {}
        """For the sides that a dot stages: the variable that says which buffer is in use, and where each starts."""
        self._opening = self.code.place()
        self.stages_tiles = False
        """Whether it keeps anything but rings and stores in shared memory."""
        uses = {use for ring in self.rings for use in (ring.first_use, ring.last_use)}
        self.ring_span = [node for node in self.program.grid.body if not uses.isdisjoint(ir.walk([node]))]
        self.has_rings = False
        """For ping-pong: whether it is this warpgroup's turn at the rings."""
        self.takes_turns = design.ping_pong
        """Whether the warpgroups wait for each other's turns, of which the first is warpgroup 0's."""

    @property
    def warpgroups(self) -> int:
        return 2 if self.design.ping_pong else self.schedule.threads // WARPGROUP

    @property
    def turns(self) -> list[str]:
        return list(dict.fromkeys(ring.turn for ring in self.rings))

    @property
    def meeting(self) -> str:
        """The statement at which all of an instance's threads wait for each other."""
        return f"tw_meet(1, {self.schedule.threads});"

    def barrier(self) -> None:
        self.stages_tiles = True
        self.line(self.meeting)

    def publish(self) -> None:
        self.line("tw_async_fence();")
        self.barrier()

    def block(self, block: ir.Block) -> None:
        for node in block:
            with self.into(self.code.place(node.location)):
                if self.epilogue and node is self.ring_span[0]:
                    self.epilogue.begin(self, self.store_room)
                if self.design.ping_pong and node is self.ring_span[0]:
                    self._take_over()
                for ring in self.rings:
                    if ring.first_use is node:
                        self.line(f"tw_barrier_wait({ring.full()}, {ring.parity});")
                        if Way.LINES in ring.ways and ring.readers:
                            self.line("tw_async_fence();")
                with self.into(self.code.place()):
                    self.statement(node)
                for ring in self.rings:
                    if ring.last_use is node:
                        self.leave(ring)
                        self.line(f"++{ring.turn};")
                if node is self.ring_span[-1]:
                    self.hand_over()

    def await_turn(self) -> None:
        self.takes_turns = True
        self.line(f"tw_meet({_TURN_BARRIERS} + warpgroup, {2 * WARPGROUP});")

    def pass_turn(self) -> None:
        self.line(f"tw_pass({_TURN_BARRIERS + 1} - warpgroup, {2 * WARPGROUP});")

    def _take_over(self) -> None:
        self.await_turn()
        for place, turn in enumerate(self.turns):
            self.line(f"{turn} = __shfl_sync(~0u, handed_turns[{2 * place} + warpgroup], 0);")
        self.has_rings = True

    def hand_over(self) -> None:
        """Lets the other warpgroup go on with the rings from where this one stopped."""
        if self.has_rings:
            for place, turn in enumerate(self.turns):
                self.line(f"if ({LEADER}) handed_turns[{2 * place + 1} - warpgroup] = {turn};")
            self.pass_turn()
        self.has_rings = False

    def leave(self, ring: Ring) -> None:
        """Just after its last use in a step."""
        self.release(ring)

    def release(self, ring: Ring, lag: int = 0) -> None:
        units = [self.schedule.products[dot].unit for dot in ring.readers]
        if ring.is_read or not all(isinstance(unit, Wgmma) for unit in units):
            if any(copy.boxes and not copy.is_spent for copy in ring.copies):
                # An arrival does not wait for the loads before it, which the engine's next copy could overtake.
                self.line("tw_async_fence();")
            self.line("__syncwarp();")
        self.line(f"tw_release<{1 + ring.is_multicast}>({ring.empty(lag)});")

    def statement(self, node: ir.Node) -> None:
        if isinstance(node, ir.Reduce) and self.loops:
            hide_past_end(self, node)
        if not (isinstance(node, ir.Store) and node in self.bulk_stores):
            super().statement(node)
        elif node not in self.joined:
            self.bulk_stores[node].emit(self, self.store_room)
        elif self.epilogue and node is self.epilogue.stores[-1].node:
            self.epilogue.emit(self, self.store_room)

    def spelling(self, value: ir.Map) -> Callable[[Sequence[str]], str]:
        """A division's branch to its slow path would leave a lone warp one element at a time to work on."""
        is_exact = value.dtype is ir.f32 and value not in self.plan.approximate
        match value:
            case ir.Map("div", (ir.Const(1), ir.Map("add", (ir.Const(1), ir.Map("exp"))))) if is_exact:
                return lambda args: f"tw_reciprocal_from_one({args[1]})"
        return super().spelling(value)

    def loads_well(self, load: ir.Load, layout: Layout) -> bool:
        return load in self.copies or super().loads_well(load, layout)

    def compute(self, value: ir.Value, layout: Layout) -> Tile:
        if value not in self.copies:
            return (shifted_exp(self, value, layout) if self.loops else None) or super().compute(value, layout)
        ring, copy = self.copies[value]
        shared, load = ring.tile(self, copy), copy.load
        if copy.is_read_in_place:
            return read_in_place(shared, layout)
        repeats = {bit: 0 for bit in self.facts.repeats(load) if bit not in layout}
        words = read_words(self, shared, load, layout, repeats)
        return words or self.read(shared, load.name or load.memory.name, load.axes, layout, repeats)

    def is_zero_past_end(self, value: ir.Value, axis: ir.Axis) -> bool:
        _, copy = self.copies.get(analysis.without_exact_casts(value), (None, None))
        if copy and copy.boxes:
            return is_clipped(self.facts, copy.load, axis)
        return super().is_zero_past_end(value, axis)

    def lies_ready(self, value: ir.Value, dot: ir.Dot) -> bool:
        return value in self.copies and dot in self.copies[value][1].readers

    def stage(self, dot: ir.Dot, requests: Sequence[tuple[ir.Value, SharedTile]]) -> list[SharedTile]:
        others = iter(super().stage(dot, [request for request in requests if not self.lies_ready(request[0], dot)]))
        placed = []
        for value, _ in requests:
            if not self.lies_ready(value, dot):
                placed.append(next(others))
                continue
            ring, copy = self.copies[value]
            placed.append(ring.tile(self, copy))
            if dot.over not in self.full and not self.is_zero_past_end(value, dot.over):
                self._clear_past_end(placed[-1], dot.over)
        return placed

    def staging_layout(self, value: ir.Value, form: SharedTile) -> Layout:
        """From a ring to another order along the same axis, a thread takes whole lines of both."""
        if value not in self.copies or (source := self.copies[value][1].form).columns[0][0] is not form.columns[0][0]:
            return super().staging_layout(value, form)
        lines = [bit for each in (source, form) for bit in each.columns[: log2(16 // form.dtype.bytes)]]
        threads = log2(self.schedule.threads)
        return (*(bit for bit in form.rows + form.columns if bit not in lines), *[None] * threads)[:threads]

    def rooms(self, dot: ir.Dot, forms: Sequence[SharedTile]) -> list[SharedTile]:
        """With two buffers, the barrier that published the last step's sides shows that the step before has ended."""
        buffers, key = self.design.side_buffers, (dot, tuple(forms))
        if not (buffers and isinstance(self.schedule.products[dot].unit, Wgmma | SplitWgmma)):
            return super().rooms(dot, forms)
        if key not in self.side_rooms:
            starts = [self.arena.keep(buffers * form.bytes, form.alignment) for form in forms]
            self.side_rooms[key] = self.names.fresh("buffer"), starts
            self._opening.items.append(f"u32 {self.side_rooms[key][0]} = 0;")
        which, starts = self.side_rooms[key]
        if buffers > 1:
            self.line(f"{which} ^= 1;")
        elif not self._follows_meeting(dot):
            self.barrier()
        addresses = (f"shared_memory + {start} + {which} * {x.bytes}" for x, start in zip(forms, starts, strict=True))
        return [
            replace(x, pointer=self.shared_pointer("staged", x.dtype, at))
            for x, at in zip(forms, addresses, strict=True)
        ]

    def _follows_meeting(self, dot: ir.Dot) -> bool:
        """Whether a reduction across warpgroups comes before it in its block, so that all have left the last step."""
        block = next(block for block in ir.blocks(*self.region[dot]) if dot in block)
        earlier = [x for x in block[: block.index(dot)] if isinstance(x, ir.Reduce) and x not in self.plan.reductions]
        return any(bit and bit[0] in x.over for x in earlier for bit in self.placement.layout(x.source)[LANE_BITS:])

    def _clear_past_end(self, shared: SharedTile, axis: ir.Axis) -> None:
        """A short tile that ends inside its operand arrives with its neighbour's values. Each warpgroup zeroes all."""
        length, dtype = self.span(axis)[1], shared.dtype
        width = 1 if shared.columns[0][0] is axis else 16 // dtype.bytes
        bits = (shared.columns + shared.rows)[log2(width) :]
        at, zero = counted(bits, "i"), self.dialect.literal(0, dtype)
        cell = f"{shared.pointer}[{shared.offset(at)}]"
        if width > 1:
            cell, zero = (
                self.as_vector(dtype, width, Space.SHARED, f"&{cell}"),
                self.dialect.vector(dtype, [zero] * width),
            )
        with self.when([f"{length} < {self.schedule.capacities[axis]}"]):
            self.line("#pragma unroll 1")
            with self.braces(f"for (i32 i = {THREAD} % {WARPGROUP}; i < {1 << len(bits)}; i += {WARPGROUP})"):
                self.line(f"if ({self.lane(axis, at)} >= {length}) {cell} = {zero};")
            self.line("tw_async_fence();")
            meet_warpgroup(self)
