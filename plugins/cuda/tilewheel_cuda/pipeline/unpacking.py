"""Makes a 16-bit side two elements at a time, from small integers and the scales and zero points that go with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tilewheel import analysis, ir
from tilewheel.ir import Const, Map, Value
from tilewheel_simt import Bit, Facts, Layout, Position, Product, Schedule, SharedTile, Tile, Values, bare, gather, log2

Word = Callable[[Sequence[Position]], str]
"""From the positions of two elements to the 32 bits that hold both."""

_UNIT_STEPS = {ir.bf16: 128, ir.f16: 1024}
"""From this number up to twice that, a float's mantissa counts in ones, so an integer is set into it as it is."""


@dataclass(frozen=True)
class _Exact:
    """Two numbers that the dtype holds exactly, each `excess` too large."""

    word: Word
    excess: int = 0


class Unpacker:
    def __init__(self, emitter: Values, dtype: ir.DType, layout: Layout, pair: Bit) -> None:
        self.emitter, self.dtype, self.layout, self.pair = emitter, dtype, layout, pair
        self.ranges = analysis.Ranges(emitter.program, emitter.program.dims)

    def words(self, side: Value) -> Word | None:
        """None unless it is exact, or one operation on what is exact, which then rounds as the kernel's f32 would."""
        if not (isinstance(side, Map) and side.op == "cast" and self.dtype in _UNIT_STEPS):
            return None
        (source,) = side.args
        if self.emitter.placement.fixed(source):
            return None
        match source:
            case Map("add", (Map("mul", (a, b)), c) | (c, Map("mul", (a, b)))) if source.dtype is ir.f32:
                return self._operation("fma", a, b, c)
            case Map("mul" | "add" | "sub" as op, (a, b)) if source.dtype is ir.f32 and not self._is_small(source):
                return self._operation(op, a, b)
        return self._settled(source)

    def _operation(self, op: str, *args: Value) -> Word | None:
        words = [word for arg in args if (word := self._settled(arg))]
        return self._call(op, *words) if len(words) == len(args) else None

    def _call(self, op: str, *words: Word) -> Word:
        return lambda at: f"tw_{op}_pair_{self.dtype}({', '.join(word(at) for word in words)})"

    def _holds(self, number: float) -> bool:
        return abs(number) <= self.dtype.max and float(np.array(number, self.dtype.numpy)) == number

    def _literal(self, number: float) -> Word:
        bits = int(np.array(number, self.dtype.numpy).view(np.uint16))
        return lambda _: f"0x{bits:04x}{bits:04x}u"

    def _settled(self, value: Value) -> Word | None:
        value = analysis.without_exact_casts(value)
        if isinstance(value, Const):
            return self._literal(value.value) if self._holds(value.value) else None
        if value.dtype is self.dtype:
            return lambda at: self.emitter.vector(self.emitter.tile(value, self.layout), at)
        if not self._is_small(value) or (found := self._integer(value)) is None:
            return None
        if not self._holds(found.excess):
            return None
        return self._call("sub", found.word, self._literal(found.excess)) if found.excess else found.word

    def _range(self, value: Value) -> analysis.Interval | None:
        """Of a whole number, which may be held as a float."""
        match value:
            case _ if value.dtype.is_integer:
                return self.ranges.of(value)
            case Const(number) if float(number).is_integer():
                return analysis.Interval(int(number), int(number))
            case Map("cast" | "add" | "sub" as op, args) if value.dtype in (ir.f32, self.dtype):
                spans = [span for arg in args if self._is_small(arg) and (span := self._range(arg))]
                if len(spans) == len(args):
                    return spans[0] if op == "cast" else spans[0] + (spans[1] if op == "add" else -spans[1])
        return None

    def _is_small(self, value: Value) -> bool:
        span = self._range(value)
        return span is not None and max(-span.low, span.high) <= 2 * _UNIT_STEPS[self.dtype]

    def _integer(self, value: Value) -> _Exact | None:
        """For a value that `_is_small`."""
        span, unit = self._range(value), _UNIT_STEPS[self.dtype]
        assert span
        match value:
            case Map("cast", (inner,)) if inner.dtype is not ir.boolean and self._range(inner) == span:
                return self._integer(inner)
            case Map("add" | "sub" as op, (inner, Const(number))) if self._does_not_wrap(value, inner):
                found = self._integer(inner)
                return found and replace(found, excess=found.excess + int(number if op == "sub" else -number))
            case Map("sub", (a, b)) if self._does_not_wrap(value, a, b):
                # Zero points mostly come with the same excess, which then cancels.
                if (first := self._integer(a)) and (second := self._integer(b)) and first.excess == second.excess:
                    return _Exact(self._call("sub", first.word, second.word))
        if not value.dtype.is_integer:
            return None
        tile = self.emitter.tile(value, self.layout)
        if span.high - span.low < unit:
            return _Exact(self._field(value) or self._set_into_mantissa(tile, span.low), unit - span.low)
        if span.high - span.low >= 256:
            return None
        shift = f" - {span.low + 128}" * (span.low != -128)
        return _Exact(
            lambda at: f"tw_i8_pair_to_{self.dtype}(tw_pack4({', '.join(tile.at(x) + shift for x in at)}, 0, 0))",
            -128 - span.low,
        )

    def _does_not_wrap(self, value: Value, *args: Value) -> bool:
        return all(map(self._is_small, args)) and (value.dtype.is_float or self.ranges.exact(value).fits(value.dtype))

    def _set_into_mantissa(self, tile: Tile, least: int) -> Word:
        unit, shift = self._literal(_UNIT_STEPS[self.dtype]), f" - ({least})" * bool(least)
        return lambda at: f"(tw_pack2({', '.join(tile.at(x) + shift for x in at)}) | {unit(at)})"

    def _field(self, value: Value) -> Word | None:
        """For `(cell >> shift) & mask`, which takes one mask for both elements."""
        match value:
            case Map("and", (Map("shr", (cell, shift)) as shifted, Const(mask))) if (int(mask) + 1).bit_count() == 1:
                width, cell = int(mask).bit_length(), analysis.without_exact_casts(cell)
            case _:
                return None
        unit, emitter = self._literal(_UNIT_STEPS[self.dtype]), self.emitter
        fields, shifts = emitter.tile(shifted, self.layout), emitter.tile(shift, self.layout)
        cells, span = emitter.tile(cell, self.layout), self.ranges.of(shift)
        is_one_cell = isinstance(cell, ir.Load) and self.pair in emitter.facts.repeats(cell)

        def word(at: Sequence[Position]) -> str:
            both, counts = ([bare(tile.at(x)) for x in at] for tile in (fields, shifts))
            if isinstance(cells, _Bytes) and self.pair in cells.within and 0 <= span.low <= span.high <= 8 - width:
                places = [gather(x[bit] for bit in cells.within) for x in at]
                counts = [f"8 * {place} + ({count})" for place, count in zip(places, counts, strict=True)]
                both = [f"{cells.word(x)} >> ({count})" for x, count in zip(at, counts, strict=True)]
            elif not is_one_cell:
                return f"tw_masked_pair(tw_pack2({', '.join(both)}), {mask}, {unit(at)})"
            return f"tw_masked_pair(tw_fields<{width}>({', '.join(both + counts)}), {mask}, {unit(at)})"

        return word


@dataclass(frozen=True, kw_only=True)
class _Bytes(Tile):
    """Bytes of which a thread has the whole words."""

    word: Callable[[Position], str]
    within: tuple[Bit, ...]


def _bytes(shared: SharedTile, word: Callable[[Position], str]) -> _Bytes:
    def element(at: Position) -> str:
        return f"(({shared.dtype})tw_byte({word(at)}, {gather(at[bit] for bit in shared.columns[:2])}))"

    return _Bytes(shared.dtype, element, word=word, within=shared.columns[:2])


def read_in_place(shared: SharedTile, layout: Layout) -> Tile:
    """Where lanes want different bytes of the same words, each reads whole lines and picks its own."""
    line, words = shared.columns[:4], shared.columns[2:4]
    if not (shared.dtype.bits == 8 and shared.swizzled and set(words).isdisjoint(layout)):
        return Tile(shared.dtype, lambda at: f"{shared.pointer}[{shared.offset(at)}]")

    def word(at: Position) -> str:
        start = shared.offset({**at, **dict.fromkeys(line, 0)})
        return f"tw_word({shared.pointer} + {start}, {gather(at[bit] for bit in words)})"

    return _bytes(shared, word)


def read_words(emitter: Values, shared: SharedTile, load: ir.Load, layout: Layout, fixed: Position) -> Tile | None:
    """For packed bytes of which each word is one thread's."""
    within = dict.fromkeys(shared.columns[:2], 0)
    if not (fixed and shared.swizzled and load.dtype in (ir.u8, ir.i8) and within.keys().isdisjoint(layout)):
        return None
    words = replace(shared, dtype=ir.u32, columns=shared.columns[2:], pointer=f"((u32*){shared.pointer})")
    return _bytes(shared, emitter.read(words, load.memory.name, load.axes, layout, {**fixed, **within}).at)


def takes_whole_words(product: Product) -> bool:
    return product.depth[0][1] > 0


def with_whole_words(schedule: Schedule) -> Schedule:
    """Orders each dot's depth so that a thread takes whole packed words, and pairs the fields that lie 16 bits apart.

    A pair then costs one shift and one mask. The other side is put in the same order on its way to the dot.
    """
    facts, dependence = Facts(schedule), analysis.Dependence(schedule.program)

    def reordered(product: Product) -> Product:
        depth, sources = product.depth, dependence.of([product.a])
        loads = [x for x in ir.nodes_of(schedule.program, ir.Load) if x in sources and x.axes == product.a.axes]
        runs = {x: len(set(facts.repeats(x)) & set(depth)) for x in loads if x.dtype.is_integer and x.dtype.bits <= 32}
        if not runs or not 0 < runs[load := min(runs, key=runs.__getitem__)] < log2(load.dtype.bits):
            return product
        word = runs[load] + log2(4 // load.dtype.bytes)
        # Neighbouring lanes take words that share no bank.
        first = min(word + (3 if schedule.case.contiguous_axis(load) is product.dot.over else 1), len(depth) - 2)
        lead = (depth[word - 1], *depth[first : first + 2]) if first >= word else ()
        return replace(product, depth=(*lead, *(bit for bit in depth if bit not in lead)))

    return replace(schedule, products={dot: reordered(each) for dot, each in schedule.products.items()})
