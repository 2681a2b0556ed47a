"""A `Sort` by counting, or in memory. It orders keys with their positions, so that no two entries tie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Builder, Sort, Term, Value, call, i32, u32, u64
from tilewheel.passes.across.positions import Line, at
from tilewheel.passes.across.rooms import Reader, Room, Rooms

Entry = Sequence[Value]
"""A key and a position, in one u64 if they fit."""

_FEW = 32
LANES = 1024
"""The largest few of a longer row are sought among its best lanes. Each lane is every 1,024th element."""
_ROWS_OF_LANES, _LANES_OF_A_TILE, _STEPS_OF_A_TILE = 8, 32, 64
_CHUNK_BITS, _PAIRS_OF_A_TILE = 10, 2048


def is_counted(node: Sort) -> bool:
    """Whether its keys are so few that each is compared with every other."""
    return bool(node.over.extent and node.over.size and node.over.size <= _FEW)


def expand_sort(new: Builder, rooms: Rooms, node: Sort, sorts_chunks: bool) -> Value:
    """With `sorts_chunks`, the target is good at `Sort`s of a few thousand keys."""
    keys, axis, line = node.keys, node.over, Line(new, node.over)
    if node.ranks is not axis and (rooms.size(axis) or axis.most or LANES + 1) <= LANES:
        wanted = call("minimum", new.index(node.ranks), line.length - 1)
        return at(new, new.sort(keys, axis, axis), axis, wanted)
    if is_counted(node):
        other = new.index(twin := rooms.twin(axis))
        is_after = _is_before([keys, line.positions], [at(new, keys, axis, other), other])
        rank = new.reduce("sum", new.cast(is_after, i32), axis)
        return new.reduce("max", call("where", call("eq", rank, line.positions), other, 0), twin)
    axes = sorted(keys.axes, key=lambda each: each is axis)
    dtypes = [u64] if keys.dtype is u32 else [u64, i32]
    kept = [rooms.room(new, dtype, axes, axis, ("sort", place)) for place, dtype in enumerate(dtypes)]
    sorter = _Sorter(new, rooms, node, kept)
    sorter.sort(sorter.keep_all() if node.ranks is axis else sorter.keep_candidates(), sorts_chunks)
    return new.cast(kept[-1].load(Line(new, node.ranks).positions), i32)


def _entry(new: Builder, key: Value, position: Term) -> Entry:
    place = new.broadcast(position, key.axes)
    return [new.value(key.to(u64) << 32 | place.to(u32).to(u64))] if key.dtype is u32 else [key, place]


def _is_before(left: Entry, right: Entry) -> Term:
    is_less = left[0] < right[0]
    return is_less | (call("eq", left[0], right[0]) & (left[1] < right[1])) if left[1:] else is_less


@dataclass(frozen=True)
class _Sorter:
    new: Builder
    rooms: Rooms
    node: Sort
    kept: Sequence[Room]
    """One for each part of an entry."""

    @property
    def length(self) -> Value:
        return Line(self.new, self.node.over).length

    @property
    def rows(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.node.keys.axes if axis is not self.node.over)

    def put(self, position: Term, entry: Sequence[Term]) -> None:
        for room, part in zip(self.kept, entry, strict=True):
            room.store(position, part)

    def keep_all(self) -> Value:
        positions = Line(self.new, self.node.over).positions
        self.put(positions, _entry(self.new, self.node.keys, positions))
        return self.length

    def keep_candidates(self) -> Value:
        """Keeps the entries that reach a bound, and gives their number.

        If k are wanted, the bound is the kth of the lanes' bests. So the row is read once, and k lanes of it again.
        """
        new, rooms, zero = self.new, self.rooms, self.new.const(0)
        read, wanted = rooms.reader(new, self.node.keys, self.node.over, "read"), Line(new, self.node.ranks).length
        lane, rank = rooms.axis("lane", LANES, is_whole=True), rooms.axis("rank", _LANES_OF_A_TILE)
        bests = self.bests(read, lane)
        order = new.sort(bests, lane, lane)
        last = at(new, order, lane, call("minimum", call("maximum", wanted, 1), LANES) - 1)
        bound = new.map("where", wanted <= LANES, at(new, bests, lane, last), u64.max, name="bound")
        reaching = new.reduce("max", new.reduce("sum", new.cast(bests <= bound, i32), lane), *self.rows)
        slot, step = rooms.axis("slot", 1, is_whole=True), rooms.axis("step", _STEPS_OF_A_TILE)
        counter = rooms.room(new, i32, (*self.rows, slot), slot, "count")
        counter.store(0, 0)

        def search_lanes() -> None:
            lanes = at(new, order, lane, new.index(rank))

            def search_steps() -> None:
                position = new.value(new.index(step) * LANES + lanes)
                entry = _entry(new, read(position), position)
                is_in = new.value((position < self.length) & (entry[0] <= bound))
                self.put(call("where", is_in, counter.count(call("where", is_in, 0, -1)), -1), entry)

            new.loop(ir.Tiles(step, zero, new.value(-(-self.length // LANES))), (), search_steps)

        new.loop(ir.Tiles(rank, zero, reaching), (), search_lanes)
        return counter.load(0)

    def bests(self, read: Reader, lane: Axis) -> Value:
        """The first part of the least entry in each lane."""
        new, stride = self.new, _ROWS_OF_LANES * LANES
        first, none = new.variable("first", i32), new.const(u64.max, u64, ir.ordered((*self.rows, lane)))

        def step(best: Value) -> list[Term]:
            for position in (new.value(first + offset + new.index(lane)) for offset in range(0, stride, LANES)):
                part = call("where", position < self.length, _entry(new, read(position), position)[0], u64.max)
                best = new.map("minimum", best, part)
            return [best]

        return new.loop(ir.Range(first, new.const(0), self.length, new.const(stride)), [none], step)[0]

    def pairs(self) -> Axis:
        most = self.rooms.size(self.node.over) or self.node.over.most or ir.MAX_EXTENT
        return self.rooms.axis("pair", min(_PAIRS_OF_A_TILE, 1 << (most // 2).bit_length()))

    def sort(self, count: Value, sorts_chunks: bool) -> None:
        """A bitonic network whose comparators all point one way, so that those past the end can be left out."""
        new, zero, one, pair = self.new, self.new.const(0), self.new.const(1), self.pairs()
        longest = new.reduce("max", count, *count.axes)
        rounds = new.value(32 - call("clz", call("maximum", longest, 1) - 1))
        merge, bit, chunk = (
            new.variable("merge", i32),
            new.variable("bit", i32),
            self.rooms.axis("chunk", 1 << _CHUNK_BITS),
        )

        def sort_chunk() -> None:
            place, (room,) = new.index(chunk), self.kept
            order = new.sort(new.map("where", place < count, room.load(place), u64.max), chunk, chunk)
            room.store(call("where", place < count, place, -1), room.load(new.index(chunk, "start") + order))

        def exchange() -> None:
            stride, number = one << bit, new.index(pair)
            low = number + (number & -stride)
            high = low ^ call("where", call("eq", bit, merge), stride - 1 + stride, stride)
            places = [new.map("where", high < count, each, -1) for each in (low, high)]
            first, second = ([room.load(place) for room in self.kept] for place in places)
            is_turned = _is_before(second, first)
            for place, own, other in zip(places, (first, second), (second, first), strict=True):
                self.put(place, [call("where", is_turned, *sides) for sides in zip(other, own, strict=True)])

        def one_pass() -> None:
            new.loop(ir.Tiles(pair, zero, new.value(one << rounds - 1)), (), exchange)

        def one_merge() -> None:
            new.loop(ir.Range(bit, merge, new.const(-1), new.const(-1)), (), one_pass)

        done = _CHUNK_BITS if sorts_chunks and len(self.kept) == 1 else 0
        if done:
            new.loop(ir.Tiles(chunk, zero, longest), (), sort_chunk)
        new.loop(ir.Range(merge, new.const(done), rounds, one), (), one_merge)
