"""Keeps the tensor cores busy, by leaving wgmma's products in flight until something needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewheel import analysis, ir
from tilewheel_simt import (
    Carries,
    Code,
    Product,
    Schedule,
    Tile,
    counted,
    dot_chain,
    enter,
    fused,
    repeated,
    restricted,
    spread,
    step_count,
    steps,
    thread_position,
    unpacks,
    versions,
)

from tilewheel_cuda.pipeline.consumer import Consumer
from tilewheel_cuda.pipeline.design import Design
from tilewheel_cuda.pipeline.rings import Ring, Way
from tilewheel_cuda.pipeline.timetable import Delay, find_delay, scaled_sums
from tilewheel_cuda.pipeline.wgmma import WARPGROUP, Sides, Wgmma, own_rows

_MOST_READ_AHEAD = 16
"""Registers. Twice as many spill."""
_DEPTH_WORTH_TURNS = 128
"""Of a loop's leading dot. With less, the arithmetic is most of a step, and a long loop loses by waiting."""


@dataclass(eq=False)
class _Flight:
    """A product that has started."""

    dot: ir.Dot
    accumulator: Tile
    sides: Sides
    landing: list[Callable[[], None]] = field(default_factory=list)
    """What follows the wait for it."""


@dataclass(frozen=True)
class _Accumulation:
    """Loops whose dots only add to carries. A step's dots run on into the next step, which releases their slots."""

    dots: list[ir.Dot]
    rings: list[Ring]
    first_turn: str


@dataclass
class _Delayed:
    delay: Delay
    words: str
    carried: Tile
    is_pending: bool = False
    turn_starts: list[Code] = field(default_factory=list)
    """Just before each copy of the leading dot."""
    turn_ends: list[Code] = field(default_factory=list)


class OverlappingConsumer(Consumer):
    def __init__(self, schedule: Schedule, design: Design) -> None:
        super().__init__(schedule, design)
        self.flights: list[_Flight] = []
        """Oldest first, which is the order in which they end. None crosses the edge of a block."""
        self.accumulation: _Accumulation | None = None
        self.accumulating: set[ir.Node] = set()
        self.delayed: _Delayed | None = None
        self.reached: set[ir.Node] = set()
        """The nodes of the open blocks that have been printed."""
        self.first_waves: dict[ir.Dot, _Flight] = {}
        self.waves = {carry.update: (dot, carry) for dot, carry in wave_sums(schedule).items() if design.side_buffers}
        for update, (dot, _) in self.waves.items():
            for ring in self.rings:
                if dot in ring.readers and dot in ring.block:
                    ring.last_use = max(ring.last_use, update, key=ring.block.index)

    def block(self, block: ir.Block) -> None:
        super().block(block)
        self.reached.difference_update(block)
        self._land(len(self.flights))
        if (running := self.accumulation) and running.dots[0] in block:
            self.line(f"tw_wgmma_await<{len(running.dots)}>();")
            self._release_behind(running, 2)

    def statement(self, node: ir.Node) -> None:
        if isinstance(node, ir.Region) or (self.delayed and node is self.delayed.delay.ends_before):
            self._land(len(self.flights))
        needed = set(ir.inputs(node))
        if isinstance(node, ir.Dot) and (node in self.accumulators or self._continued(node)):
            needed.discard(node.addend)
        count = max((count for count, each in enumerate(self.flights, 1) if each.dot in needed), default=0)
        if count:
            self._read_ahead(self.flights[count - 1].dot, [each.dot for each in self.flights[count:]])
        self._land(count)
        self.reached.add(node)
        with self.into(self.code.place()):
            super().statement(node)
        if isinstance(node, ir.Value) and node in self.waves:
            self._add_in_waves(*self.waves[node])

    def _read_ahead(self, dot: ir.Dot, later: list[ir.Dot]) -> None:
        """The small loads that this dot's result meets, all at once. Beside wgmma each would wait long on its own."""
        for ring, copy in self.copies.values():
            load = copy.load
            layout = restricted(self.schedule.products[dot].layout, load.axes)
            is_few = 2 < 1 << len(self.registers(load.axes, layout)) <= _MOST_READ_AHEAD
            is_unread = (
                load in self.reached and self.reached.isdisjoint(self.users[load]) and not self.definitions[load].tiles
            )
            if not (copy.way is Way.CELLS and copy.is_read_in_place and dot in ring.block and is_few and is_unread):
                continue
            dependence = analysis.Dependence(self.program)
            if (dependence.on([dot]) - dependence.on(later)).issuperset(self.users[load]):
                repeats = {bit: 0 for bit in self.facts.repeats(load) if bit not in layout}
                self.bind(load, layout, self.read(ring.tile(self, copy), load.memory.name, load.axes, layout, repeats))

    def is_read_where_used(self, load: ir.Node) -> bool:
        if not (isinstance(load, ir.Load) and analysis.is_copy(load)):
            return False
        return len(load.axes) > len(load.indices) and len(self.users[load]) == 1 and is_sliced(self.schedule)

    def leave(self, ring: Ring) -> None:
        if reading := [flight for flight in self.flights if flight.dot in ring.readers]:
            reading[-1].landing.append(functools.partial(self.release, ring, lag=1))
        elif ring.last_use not in self.accumulating and not (self.delayed and ring.last_use is self.delayed.delay.dot):
            self.release(ring)

    def _land(self, count: int) -> None:
        """Waits for so many of the oldest flights."""
        landed, self.flights = self.flights[:count], self.flights[count:]
        if landed:
            self.line(f"tw_wgmma_await<{len(self.flights)}>();")
        for flight in landed:
            if all(other.accumulator is not flight.accumulator for other in self.flights):
                self.line(f"tw_pin({flight.accumulator.name});")
            if isinstance(flight.sides.a, str):
                self.line(f"tw_pin({flight.sides.a});")
        for flight in landed:
            for step in flight.landing:
                step()

    def _continued(self, dot: ir.Dot) -> _Flight | None:
        """The flight that is this dot's addend, if the dot can go on in its registers."""
        products = self.schedule.products
        flight = next((each for each in self.flights if each.dot is dot.addend), None)
        if flight is None or len(self.users[flight.dot]) > 1:
            return None
        kinds = {(each.unit, each.shape, each.layout, each.rows) for each in (products[dot], products[flight.dot])}
        return flight if len(kinds) == 1 else None

    def dot(self, node: ir.Dot) -> None:
        product, delayed = self.schedule.products[node], self.delayed
        if not isinstance(unit := product.unit, Wgmma):
            super().dot(node)
        elif delayed and node is delayed.delay.dot:
            self._prepare_delayed(unit, product, delayed)
        elif node in self.accumulating:
            unit.start(self, product, self.accumulators[node], unit.sides(self, product))
        elif node in self.accumulators and self._is_alone(node) and unit.takes_registers(self, product):
            multiply = (
                unit.multiply_in_slices if is_sliced(self.schedule) else functools.partial(_multiply_in_turn, unit)
            )
            multiply(self, product, self.accumulators[node])
        elif any(node is dot for dot, _ in self.waves.values()):
            self.first_waves[node] = flight = _Flight(
                node, unit.declare(self, product, rows=()), unit.sides(self, product)
            )
            unit.start(self, product, flight.accumulator, flight.sides, counted(own_rows(product), 0))
        else:
            self._take_off(unit, product)
        if delayed and delayed.is_pending and node is delayed.delay.lead:
            self._start_delayed(delayed)

    def _is_alone(self, dot: ir.Dot) -> bool:
        return sum(self.region[other] == self.region[dot] for other in self.schedule.products) == 1

    def _take_off(self, unit: Wgmma, product: Product) -> None:
        dot, continued = product.dot, self._continued(product.dot)
        given = self.accumulators.get(dot) or (continued and continued.accumulator)
        flight = _Flight(dot, given or self._begin(unit, product), unit.sides(self, product))
        if (delayed := self.delayed) and dot is delayed.delay.lead:
            delayed.turn_starts.append(self.code.place())
            flight.landing.append(lambda: delayed.turn_ends.append(self.code.place()))
        unit.start(self, product, flight.accumulator, flight.sides)
        self.flights.append(flight)
        if dot not in self.accumulators:
            flight.landing.append(functools.partial(self.bind, dot, product.layout, flight.accumulator))
        if not self.design.side_buffers:  # a side may lie in scratch, which anything can overwrite
            self._land(len(self.flights))

    def _begin(self, unit: Wgmma, product: Product) -> Tile:
        dot, layout = product.dot, product.layout
        if not (self.loops and (faded := _faded(dot)) and len(self.users[faded[0]]) == 1):
            return unit.begin(self, product, dot.addend)
        accumulator = unit.begin(self, product, faded[0])
        with self.when(self._changes(product)):
            self.fill(accumulator, self.combined("mul", accumulator, self.tile(faded[1], layout)), dot.axes, layout)
        return accumulator

    def _add_in_waves(self, dot: ir.Dot, carry: ir.Carry) -> None:
        """64 rows at a time, so that the product takes few registers beside the carry. The first have started."""
        product, flight = self.schedule.products[dot], self.first_waves.pop(dot)
        unit, layout, rows = product.unit, product.layout, own_rows(product)
        assert isinstance(unit, Wgmma)
        self._land(len(self.flights))
        self.bind(dot, layout, flight.accumulator)
        update, carried = fused(self, carry.update, layout), self.tile(carry.inside, layout)
        for number, wave in enumerate(spread({}, rows)):
            if number:
                unit.start(self, product, flight.accumulator, flight.sides, wave)
            unit.wait(self, flight.accumulator, flight.sides)
            with self.each(self.registers(dot.axes, (*layout, *rows)), {**thread_position(layout), **wave}) as at:
                self.assign(carried.at(at), update.at(at))
        self.bind(carry.update, layout, carried)

    def loop(self, node: ir.Loop) -> None:
        dots = ir.nodes_of(node.body, ir.Dot)
        is_wgmma = dots and all(isinstance(self.schedule.products[dot].unit, Wgmma) for dot in dots)
        if self.accumulation or not (is_wgmma and isinstance(node.over, ir.Tiles | ir.Range)):
            super().loop(node)
        elif self._only_accumulates(node, dots):
            self._accumulating_loop(node, node.over, dots)
        elif (delay := find_delay(node, self.users)) and self._can_delay(node, delay):
            self._delaying_loop(node, node.over, delay)
        else:
            super().loop(node)

    def _only_accumulates(self, loop: ir.Loop, dots: list[ir.Dot]) -> bool:
        held = {dot for carry in loop.carries for dot in dot_chain(self, loop, carry)}
        if not all(dot in held and self.lies_ready(dot.left, dot) and self.lies_ready(dot.right, dot) for dot in dots):
            return False
        inside = set(ir.walk(loop.body))
        rings = [self.copies[side][0] for dot in dots for side in (dot.left, dot.right) if side in inside]
        is_one_body = len({self.region[dot] for dot in dots}) == 1
        return is_one_body and bool(rings) and all(ring.last_use in dots and ring.stages > 1 for ring in rings)

    def _accumulating_loop(self, loop: ir.Loop, level: ir.Tiles | ir.Range, dots: list[ir.Dot]) -> None:
        carries, rings = Carries(self, loop), [ring for ring in self.rings if ring.last_use in dots]
        self.accumulation = running = _Accumulation(dots, rings, self.names.fresh("first_turn"))
        self.line(f"const u32 {running.first_turn} = {rings[0].turn};")
        self.accumulating.update(dots)
        with repeated(self, loop.body), steps(self, level, sums=carries.long_sums):
            carries.enter()
            self.block(loop.body)
            carries.update()
        self.accumulation = None
        if loop is self.ring_span[-1] and not any(ring.last_use is loop for ring in self.rings):
            self.hand_over()
        self.line("tw_wgmma_await<0>();")
        self._release_behind(running, 1)
        self.line("tw_end_block();")
        for name in dict.fromkeys(self.accumulators[dot].name for dot in dots):
            self.line(f"tw_pin({name});")
        carries.leave()

    def _release_behind(self, running: _Accumulation, lag: int) -> None:
        with self.when([f"{running.rings[0].turn} - {running.first_turn} >= {lag}"]):
            for ring in running.rings:
                self.release(ring, lag)

    def _can_delay(self, loop: ir.Loop, delay: Delay) -> bool:
        """Its first side has to wait in registers, and its second in a slot that nothing else needs."""
        dot, product = delay.dot, self.schedule.products[delay.dot]
        if not self.lies_ready(product.b, dot) or any(delay.lead in dot_chain(self, loop, c) for c in loop.carries):
            return False
        assert isinstance(product.unit, Wgmma)
        ring, _ = self.copies[product.b]
        has_slots = ring.first_use in (dot, dot.addend) and ring.last_use is dot and ring.stages > 1
        is_plain = all(update not in loop.body for update in self.waves)
        return has_slots and is_plain and product.unit.takes_registers(self, product)

    def _delaying_loop(self, loop: ir.Loop, level: ir.Tiles | ir.Range, delay: Delay) -> None:
        carries, product = Carries(self, loop), self.schedule.products[delay.dot]
        assert isinstance(product.unit, Wgmma)
        # A barrier's wait ends a basic block, which keeps ptxas from moving the dot's end ahead of the work before it.
        self.copies[product.b][0].first_use = delay.ends_before
        self.delayed = delayed = _Delayed(delay, product.unit.declare_words(self, product), carries.plain[delay.carry])

        def step() -> None:
            carries.enter()
            self.block(loop.body)
            carries.update([carry for carry in carries.plain if carry is not delay.carry])

        code = self.code.place()
        with self.into(code), repeated(self, loop.body), self.when([f"{step_count(self, level)} > 0"]):
            with self.braces():
                enter(self, level, "0")
                for _ in versions(self, loop):
                    step()
            delayed.is_pending = True
            with steps(self, level, first=1):
                for _ in versions(self, loop):
                    step()
            self._start_delayed(delayed)
            self._land(len(self.flights))
        # A warpgroup that waited for the other during its turn would wait for ever.
        if self.meeting not in code.text():
            self._take_turns(delayed)
        self.delayed = None
        carries.leave()

    def _take_turns(self, delayed: _Delayed) -> None:
        """Warpgroups that start together also do their arithmetic together, while the tensor cores idle."""
        depth = 1 << len(self.schedule.products[delayed.delay.lead].depth)
        if self.schedule.threads == 2 * WARPGROUP and depth >= _DEPTH_WORTH_TURNS:
            for start, end in zip(delayed.turn_starts, delayed.turn_ends, strict=True):
                with self.into(start):
                    self.await_turn()
                with self.into(end):
                    self.pass_turn()

    def _prepare_delayed(self, unit: Wgmma, product: Product, delayed: _Delayed) -> None:
        dot, layout = product.dot, product.layout
        assert dot.addend
        self.stage(dot, [(product.b, unit.form(self, product, "b"))])
        unit.pack(self, product, delayed.words)
        faded = _faded(dot)
        with self.when(self._changes(product) if faded and faded[0] is delayed.delay.carry.inside else []):
            self.fill(delayed.carried, self.tile(dot.addend, layout), dot.axes, layout)

    def _changes(self, product: Product) -> list[str]:
        """A carry that is only scaled by rows stays as it is where all those factors are 1, as they mostly are."""
        if (faded := _faded(product.dot)) is None:
            return []
        factor, layout = faded[1], product.layout
        tile = self.tile(factor, layout)
        changes = self.copy("changes", self.constant(False, ir.boolean), (), layout).name
        with self.elements(factor.axes, layout) as at:
            self.line(f"{changes} |= {tile.at(at)} != 1;")
        return [f"__any_sync(~0u, {changes})"]

    def _start_delayed(self, delayed: _Delayed) -> None:
        dot = delayed.delay.dot
        product = self.schedule.products[dot]
        assert isinstance(product.unit, Wgmma)
        ring, copy = self.copies[product.b]
        flight = _Flight(dot, product.unit.declare(self, product), Sides(delayed.words, ring.tile(self, copy, lag=1)))
        self.fill(flight.accumulator, delayed.carried, dot.axes, product.layout)
        product.unit.start(self, product, flight.accumulator, flight.sides)
        flight.landing += [
            functools.partial(self.release, ring, lag=1),
            functools.partial(self.fill, delayed.carried, flight.accumulator, dot.axes, product.layout),
        ]
        self.flights.append(flight)


def _multiply_in_turn(unit: Wgmma, consumer: Consumer, product: Product, accumulator: Tile) -> None:
    """Two warpgroups that start together also end together, and then both prepare a side while the cores idle."""
    sides, is_pair = unit.sides(consumer, product), consumer.schedule.threads == 2 * WARPGROUP
    if is_pair:
        consumer.await_turn()
    unit.start(consumer, product, accumulator, sides)
    if is_pair:
        consumer.pass_turn()
    unit.wait(consumer, accumulator, sides)


def is_sliced(schedule: Schedule) -> bool:
    """Whether it unpacks a side for so few columns that the unpacking is all its work, which wants many warps."""
    return unpacks(schedule.program) and all(x.shape.n <= 64 for x in schedule.products.values())


def _faded(dot: ir.Dot) -> tuple[ir.Value, ir.Value] | None:
    """If its addend is a carry times a factor with fewer axes, those two."""
    if not (isinstance(addend := dot.addend, ir.Map) and addend.op == "mul"):
        return None
    carried, factor = sorted(addend.args, key=lambda arg: arg.axes != addend.axes)
    return (
        (carried, factor) if isinstance(carried, ir.Variable) and carried.axes == addend.axes != factor.axes else None
    )


def wave_sums(schedule: Schedule) -> dict[ir.Dot, ir.Carry]:
    """Those of `scaled_sums` of which a warpgroup has more than 64 rows."""
    found = scaled_sums(schedule.program).items()
    return {dot: c for dot, c in found if isinstance((x := schedule.products[dot]).unit, Wgmma) and own_rows(x)}
