"""What passes between threads: reductions, running sums and subgroup operations."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import bare

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.pairings import each_term
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import (
    LANE_BITS,
    THREAD,
    Bit,
    Layout,
    Position,
    SharedTile,
    Tile,
    gather,
    thread_position,
)

_MANY_SUBGROUP_BITS = 4


def shuffled(emitter: Values, dtype: ir.DType, value: str, lane: str, is_xor: bool = True) -> str:
    dialect = emitter.dialect
    shuffle = dialect.shuffle_xor if is_xor else dialect.shuffle
    if emitter.schedule.teams > 1:
        shuffle = functools.partial(_within_team, emitter)
    if dtype.bits >= 32:
        return shuffle(dtype, value, lane)
    bits = ir.dtype_named(f"u{dtype.bits}")
    word = shuffle(ir.u32, dialect.cast(dialect.bitcast(value, dtype, bits), bits, ir.u32), lane)
    return dialect.bitcast(dialect.cast(word, ir.u32, bits), bits, dtype)


def _within_team(emitter: Values, dtype: ir.DType, value: str, mask: str) -> str:
    dialect, bits = emitter.dialect, ir.dtype_named(f"u{dtype.bits}")
    whole = dialect.bitcast(value, dtype, bits)
    words = [f"(u32)({whole} >> {shift})" if dtype.bits > 32 else whole for shift in range(0, dtype.bits, 32)]
    low, *high = (dialect.team_shuffle_xor.format(word, mask, emitter.schedule.threads) for word in words)
    return dialect.bitcast(f"((u64){high[0]} << 32 | {low})" if high else low, bits, dtype)


class Partial:
    """A reduction under way: each thread's result so far."""

    def __init__(self, emitter: Values, node: ir.Reduce, layout: Layout, tile: Tile | None = None) -> None:
        self.emitter, self.node, self.layout = emitter, node, layout
        self.op = ir.REDUCTIONS[node.op].combine
        self.start = emitter.constant(ir.REDUCTIONS[node.op].identity(node.dtype), node.dtype)
        self.tile = tile or emitter.copy(node.name or node.op, self.start, node.axes, layout)

    def _join(self, position: Position, other: str) -> None:
        own = self.tile.at(position)
        self.emitter.assign(own, self.emitter.dialect.operation(self.op, self.node.dtype, [own, other]))

    def add_own(self) -> None:
        """Takes in the elements that the thread holds."""
        emitter, node = self.emitter, self.node
        if pairing := emitter.schedule.pairings.get(node):
            each_term(emitter, pairing, self.layout, self._join)
            return
        # A sum needs no mask where loads already give zeros.
        is_product = isinstance(node.source, ir.Map) and node.source.op == "mul"
        factors = ir.inputs(node.source) if is_product else (node.source,)
        zeroed = [axis for axis in node.over if all(emitter.is_zero_past_end(factor, axis) for factor in factors)]
        source, identity = emitter.tile(node.source, self.layout), ir.REDUCTIONS[node.op].identity(node.dtype)
        ragged = [axis for axis in node.over if not emitter.holds_past_end(identity, node.source, self.layout, axis)]
        inside = emitter.inside([axis for axis in ragged if node.op != "sum" or axis not in zeroed])
        with emitter.elements(node.source.axes, self.layout) as at:
            element, conditions = source.at(at), inside(at)
            if conditions and source.depth:
                # A select, since the compiler would branch around each element's arithmetic.
                emitter.assign(
                    f"const {emitter.dialect.type(source.dtype)} {(name := emitter.names.fresh(''))}", element
                )
                element, conditions = f"({all_of(conditions)} ? {name} : {self.start.at(at)})", []
            with emitter.when(conditions):
                self._join(at, element)

    def finish(self) -> Tile:
        """Joins the threads' results, so that each has the whole."""
        crossed = {place: bit for place, bit in enumerate(self.layout) if bit and bit[0] in self.node.over}
        lanes = [place for place in crossed if place < LANE_BITS]
        self._join_lanes(lanes)
        if subgroups := tuple(bit for place, bit in crossed.items() if place >= LANE_BITS):
            # Where there are many, the lanes that now hold copies each read a share, and then meet again.
            lanes = lanes[: len(subgroups)] if len(subgroups) >= _MANY_SUBGROUP_BITS else []
            self._join_subgroups(subgroups, lanes)
            self._join_lanes(lanes)
        return self.tile

    def _join_lanes(self, places: Sequence[int]) -> None:
        for place in places:
            with self.emitter.elements(self.node.axes, self.layout) as at:
                self._join(at, shuffled(self.emitter, self.tile.dtype, self.tile.at(at), str(1 << place)))

    def _join_subgroups(self, subgroups: tuple[Bit, ...], lanes: Sequence[int]) -> None:
        emitter, axes, layout = self.emitter, self.node.axes, self.layout
        bits, registers = emitter.schedule.bits(axes), emitter.registers(axes, layout)
        share = {bit: (THREAD, place) for bit, place in zip(subgroups, lanes, strict=False)}
        form = SharedTile(self.tile.dtype, bits, subgroups, padding=bool(share and bits))
        cuts = emitter.excess(form.bytes, registers)
        kept, held = (tuple(bit for bit in group if bit not in cuts) for group in (bits, registers))
        with emitter.each(cuts, {}, "piece") as piece:
            base = {**thread_position(layout), **piece}
            (room,) = emitter.scratch(replace(form, columns=kept))
            emitter.write(room, self.tile, axes, layout, piece)
            with emitter.each(held, base) as at:
                emitter.assign(self.tile.at(at), self.start.at(at))
            emitter.barrier()
            with emitter.each(held, {**base, **share}) as own, emitter.each(subgroups[len(share) :], own, "j") as at:
                self._join(at, f"{room.pointer}[{bare(room.offset(at))}]")


def reduce(emitter: Values, node: ir.Reduce) -> None:
    layout = emitter.placement.layout(node.source)
    carried, own = emitter.accumulators.get(node), set(emitter.registers(node.over, layout))
    if carried and (fade := emitter.plan.reductions[node].fade):
        emitter.fill(carried, emitter.combined("mul", carried, emitter.tile(fade, layout)), node.axes, layout)
    # A float sum of many elements goes apart first, so that a carried one is rounded once a step.
    is_apart = node.op == "sum" and node.dtype is ir.f32 and len(own) > 1
    partial = Partial(emitter, node, layout, None if is_apart else carried)
    partial.add_own()
    if carried and is_apart:
        emitter.fill(carried, emitter.combined("add", carried, partial.tile), node.axes, layout)
    if not carried:
        emitter.bind(node, layout, partial.tile if node in emitter.plan.shares else partial.finish())


def scan(emitter: Values, node: ir.Scan) -> None:
    """Doubles the length of the summed runs once for each bit: the upper run of a pair gains the lower one's total."""
    layout, dtype, dialect = emitter.placement.layout(node.source), node.dtype, emitter.dialect
    source = emitter.tile(node.source, layout)
    sums, totals = (emitter.copy(stem, source, node.axes, layout) for stem in (node.name or "sums", "totals"))
    everywhere, threads = emitter.registers(node.axes, layout), thread_position(layout)
    # A run's total is kept at its first element.
    runs, first = list(everywhere), dict[Bit, int]()

    def gain(cell: str, amount: str) -> None:
        emitter.assign(cell, dialect.operation("add", dtype, [cell, amount]))

    def join(run: Position, place: int, other: str) -> None:
        emitter.assign(f"const {dtype} other", other)
        with emitter.when([gather([(THREAD, place)])]), emitter.each(list(first), run, "j") as at:
            gain(sums.at(at), "other")
        gain(totals.at(run), "other")

    for bit in emitter.schedule.bits([node.over]):
        if bit not in layout:
            with emitter.each([other for other in everywhere if other != bit], threads) as at:
                gain(sums.at({**at, bit: 1}), totals.at({**at, **first, bit: 0}))
            runs.remove(bit)
            with emitter.each(runs, {**threads, **first}) as at:
                gain(totals.at({**at, bit: 0}), totals.at({**at, bit: 1}))
            first[bit] = 0
            continue
        place = layout.index(bit)
        if place < LANE_BITS:
            with emitter.each(runs, {**threads, **first}, braced=True) as run:
                join(run, place, shuffled(emitter, dtype, totals.at(run), str(1 << place)))
            continue
        numbered = tuple(other for other in layout if other)
        cuts = emitter.excess(SharedTile(dtype, numbered, tuple(runs)).bytes, runs)
        held = tuple(other for other in runs if other not in cuts)
        with emitter.each(cuts, {**threads, **first}, "piece") as piece:
            (room,) = emitter.scratch(SharedTile(dtype, numbered, held))
            with emitter.each(held, piece) as at:
                emitter.assign(f"{room.pointer}[{room.offset(at)}]", totals.at(at))
            emitter.barrier()
            with emitter.each(held, piece, braced=True) as run:
                join(run, place, f"{room.pointer}[{room.offset(run)} ^ {1 << numbered.index(bit)}]")
    emitter.bind(node, layout, sums)


def partners(emitter: Values, tiles: Sequence[Tile], bit: Bit, layout: Layout, held: Sequence[Bit]) -> list[Tile]:
    """The tiles as they are where `bit` is the other way. `held` are the bits that pick their registers."""
    others, threads = [emitter.array("other", tile.dtype, held) for tile in tiles], thread_position(layout)
    pairs = list(zip(others, tiles, strict=True))
    if bit in held:
        with emitter.each([each for each in held if each != bit], threads) as at:
            for (other, tile), side in itertools.product(pairs, (0, 1)):
                emitter.assign(other.at({**at, bit: side}), tile.at({**at, bit: 1 - side}))
    elif (place := layout.index(bit)) < LANE_BITS:
        with emitter.each(held, threads) as at:
            for other, tile in pairs:
                emitter.assign(other.at(at), shuffled(emitter, tile.dtype, tile.at(at), str(1 << place)))
    else:
        numbered = tuple(each for each in layout if each)
        cuts = emitter.excess(sum(SharedTile(tile.dtype, numbered, tuple(held)).bytes for tile in tiles), held)
        kept = tuple(each for each in held if each not in cuts)
        with emitter.each(cuts, threads, "piece") as piece:
            rooms = emitter.scratch(*(SharedTile(tile.dtype, numbered, kept) for tile in tiles))
            with emitter.each(kept, piece) as at:
                for room, tile in zip(rooms, tiles, strict=True):
                    emitter.assign(f"{room.pointer}[{room.offset(at)}]", tile.at(at))
            emitter.barrier()
            with emitter.each(kept, piece) as at:
                for room, other in zip(rooms, others, strict=True):
                    emitter.assign(other.at(at), f"{room.pointer}[{room.offset(at)} ^ {1 << numbered.index(bit)}]")
    return others


def subgroup(emitter: Values, node: ir.Subgroup) -> None:
    args, lane = [emitter.scalar(arg) for arg in node.args], "(i32)subgroup_lane"
    if node.op == "lane":
        spelled = f"({lane})"
    elif node.op in ("all", "any", "ballot"):
        spelled = emitter.dialect.vote(node.op, args[0])
    else:
        beyond = {"shuffle_up": "tw_lane_below", "shuffle_down": "tw_lane_above"}.get(node.op)
        source = f"{beyond}({lane}, {args[1]})" if beyond else f"({args[1]} & 31)"
        spelled = shuffled(emitter, node.dtype, args[0], source, is_xor=node.op == "shuffle_xor")
    nowhere = emitter.nowhere
    emitter.bind(node, nowhere, emitter.copy(node.name or node.op, Tile(node.dtype, lambda _: spelled), (), nowhere))
