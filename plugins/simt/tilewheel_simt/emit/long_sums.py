"""Keeps f32 sums accurate in loops of any length, at no cost to the steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewheel.ir import Axis, f32

from tilewheel_simt.emit.writer import Writer
from tilewheel_simt.layout.bits import Layout, Position, Tile, gather, spread
from tilewheel_simt.schedule.sums import RUN

_MOST_REGISTER_BITS = 2


@dataclass(frozen=True)
class LongSum:
    tile: Tile
    axes: Sequence[Axis]
    layout: Layout


@dataclass(frozen=True)
class LongProduct(LongSum):
    """The accumulator of a matrix unit that truncates, whose error grows with what it holds."""

    run: int
    settle: Callable[[], None]
    """Waits until it can be read."""


@contextlib.contextmanager
def counting(
    writer: Writer, kind: str, names: Sequence[str], bounds: Sequence[str], sums: Sequence[LongSum], pragma: str = ""
) -> Iterator[None]:
    """A loop with a counter and an end of these names, from, to and by `bounds`.

    After each run of steps, the sums move into ones of their own and keep only what that addition rounded away.
    `sums` may still grow while the body is printed.
    """
    (counter, end), (first, stop, stride) = names, bounds
    head, tail = writer.code.place(), f"{counter} += {stride}" if stride != "1" else f"++{counter}"
    yield
    if not sums:
        head.items += [
            *filter(None, [pragma]),
            f"for ({kind} {counter} = {first}, {end} = {stop}; {counter} < {end}; {tail}) {{",
        ]
        writer.line("}")
        return
    products = [each for each in sums if isinstance(each, LongProduct)]
    steps = min((each.run for each in products), default=RUN)
    # If a run were unrolled or could be empty, ptxas would wait for each product in turn.
    pragma = "#pragma unroll 1" if products else pragma
    runs, pause = writer.names.fresh("runs"), writer.names.fresh("pause")
    with writer.into(head):
        asides = [(_High if isinstance(each, LongProduct) else _Compensated)(writer, each, runs) for each in sums]
        writer.line(f"u32 {runs} = 0;")
        writer.line(f"for ({kind} {counter} = {first}, {end} = {stop}; {counter} < {end}; ++{runs}) {{")
        # Groups of subgroups pause at different steps, so that one keeps the matrix unit busy.
        is_early = f"{runs} == 0 && {end} > {steps} && {writer.group}"
        run = f"({is_early} ? {-(-steps // 2)} : {steps})" if products and writer.group else f"{steps} * {stride}"
        writer.line(f"const {kind} {pause} = {end} - {counter} > {run} ? {counter} + {run} : {end};")
        head.items += [*filter(None, [pragma]), "do {" if products else f"for (; {counter} < {pause}; {tail}) {{"]
    writer.line(f"}} while ({tail} < {pause});" if products else "}")
    for product in products:
        product.settle()
    writer.line(f"if ({counter} >= {end}) break;")
    for aside in asides:
        aside.take()
    writer.line("}")
    with writer.when([runs]):
        for each, aside in zip(sums, asides, strict=True):
            writer.fill(each.tile, writer.combined("add", each.tile, aside.tile), each.axes, each.layout)


class _Compensated:
    """Room for the sum of the runs so far. A large one alternates, which keeps it out of registers."""

    def __init__(self, writer: Writer, held: LongSum, runs: str) -> None:
        self.writer, self.held, self.runs = writer, held, runs
        bits = writer.registers(held.axes, held.layout)
        if len(bits) <= _MOST_REGISTER_BITS:
            self.tile = self.later = writer.declare("aside", f32, held.axes, held.layout)
            return
        name = writer.names.fresh("aside")
        writer.line(f"f32 {name}[2][{1 << len(bits)}];")
        self.tile = Tile(f32, lambda at: f"{name}[{runs} & 1][{gather(at[bit] for bit in bits)}]")
        self.later = Tile(f32, lambda at: f"{name}[~{runs} & 1][{gather(at[bit] for bit in bits)}]")

    def take(self) -> None:
        """All cells are read before any is written, so that the reads overlap."""
        writer, held = self.writer, self.held
        earlier = Tile(f32, lambda at: f"({self.runs} ? {self.tile.at(at)} : 0.0f)")
        before = writer.copy("before", earlier, held.axes, held.layout)
        with writer.each(writer.registers(held.axes, held.layout), {}, braced=True) as at:
            own = held.tile.at(at)
            writer.line(f"const f32 grown = {before.at(at)} + {own};")
            writer.line(f"{own} = fabs(grown) < TW_INF ? {own} - (grown - {before.at(at)}) : 0.0f;")
            writer.assign(self.later.at(at), "grown")


class _High:
    """Only the high 16 bits of each cell, two to a register. The rest is small, and stays in the accumulator."""

    def __init__(self, writer: Writer, held: LongSum, _: str) -> None:
        self.writer, self.held, self.name = writer, held, writer.names.fresh("high")
        self.half, *self.words = writer.registers(held.axes, held.layout)
        writer.line(f"u32 {self.name}[{1 << len(self.words)}] = {{}};")
        self.tile = Tile(f32, lambda at: f"tw_f32_from_bits({self._word(at)} >> 16 * {gather([at[self.half]])} << 16)")

    def _word(self, at: Position) -> str:
        return f"{self.name}[{gather(at[bit] for bit in self.words)}]"

    def take(self) -> None:
        writer, held = self.writer, self.held
        writer.fill(held.tile, writer.combined("add", held.tile, self.tile), held.axes, held.layout)
        with writer.each(self.words, {}) as at:
            low, high = (f"tw_f32_bits({held.tile.at(each)})" for each in spread(at, [self.half]))
            writer.assign(self._word(at), f"{low} >> 16 | {high} >> 16 << 16")
        with writer.elements(held.axes, held.layout) as at:
            # Worked out ahead of the test, so that the compiler has no branch to remove for each cell.
            own = held.tile.at(at)
            writer.line(f"const f32 low = {own} - {self.tile.at(at)};")
            writer.assign(own, f"fabs({own}) < TW_INF ? low : {own}")
