"""wgmma: four warps multiply 64 rows at once, while their threads go on with other work."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.backend import MatrixShape
from tilewheel_simt import (
    Bit,
    Layout,
    Position,
    Product,
    SharedTile,
    Tile,
    Values,
    bare,
    gather,
    log2,
    restricted,
    spread,
    thread_position,
)

from tilewheel_cuda.instructions import function
from tilewheel_cuda.pipeline.unpacking import Unpacker
from tilewheel_cuda.units import Mma

WARPGROUP = 128
WARPGROUP_BITS = log2(WARPGROUP)
_FEWEST_COLUMN_BITS = 4
_SLICE_BITS = 2
_LONGEST_SHORT_SUM = 256


@dataclass(frozen=True)
class Sides:
    a: SharedTile | str
    """A string names an array of words."""
    b: SharedTile


def own_rows(product: Product) -> tuple[Bit, ...]:
    """The bits that number one warpgroup's blocks of 64 rows."""
    return tuple(bit for bit in product.rows[6:] if bit not in product.layout)


def _own_depth(product: Product) -> tuple[Bit, ...]:
    """The bits that number the instructions along the depth."""
    return product.depth[log2(product.shape.k) :]


def _own_columns(product: Product, first: int) -> tuple[Bit, ...]:
    return tuple(bit for bit in product.columns[first:] if bit not in product.layout)


def has_short_sums(dot: ir.Dot) -> bool:
    """Whether wgmma keeps its sums in about 14 bits."""
    return dot.left.dtype.is_float and dot.left.dtype.bits == 8


class Wgmma(Mma):
    """A warp's registers are arranged as for mma.sync."""

    def shapes_for(self, dot: ir.Dot) -> list[MatrixShape]:
        is_too_long = has_short_sums(dot) and (dot.over.size or 0) > _LONGEST_SHORT_SUM
        return [] if is_too_long else super().shapes_for(dot)

    def layout(
        self, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], thread_bits: int, whole_rows: bool
    ) -> Layout:
        """A second warpgroup takes other rows, or else the other half of the columns."""
        lanes = self.arrangement("accumulator", shape, rows, columns, ()).lanes
        return (*lanes, *rows[4:], *columns[_FEWEST_COLUMN_BITS:][-1:], *[None] * thread_bits)[:thread_bits]

    def narrowed(self, shape: MatrixShape, columns: int) -> MatrixShape:
        return replace(shape, n=min(shape.n, columns))

    def declare(self, emitter: Values, product: Product, rows: Sequence[Bit] | None = None) -> Tile:
        """An accumulator whose registers are in the instruction's order. `rows` number its blocks of 64."""
        rows = own_rows(product) if rows is None else rows
        bits = (product.columns[0], product.rows[3], *_own_columns(product, 3), *rows)
        name = emitter.names.fresh(product.dot.name or "sum")
        emitter.line(f"{product.dot.dtype} {name}[{1 << len(bits)}];")
        return Tile(product.dot.dtype, lambda at: f"{name}[{bare(gather(at.get(bit, 0) for bit in bits))}]", name)

    def begin(self, emitter: Values, product: Product, initial: ir.Value | None) -> Tile:
        """With no `initial` it is left unset, and the one product that it takes overwrites it."""
        accumulator = self.declare(emitter, product)
        if initial:
            emitter.fill(accumulator, emitter.tile(initial, product.layout), product.dot.axes, product.layout)
        return accumulator

    def takes_registers(self, emitter: Values, product: Product) -> bool:
        """A side that was just computed is used where it is. One that a loop reuses waits in shared memory."""
        a = product.a
        is_in_place = emitter.placement.fixed(a) in (None, restricted(self.arranged("a", product)[1], a.axes))
        return is_in_place and not isinstance(a, ir.Load) and emitter.region[a] == emitter.region[product.dot]

    def declare_words(self, emitter: Values, product: Product) -> str:
        name = emitter.names.fresh(f"{product.a.name or 'side'}_words")
        emitter.line(f"u32 {name}[{4 << len(_own_depth(product) + own_rows(product))}];")
        return name

    def pack(
        self, emitter: Values, product: Product, words: str, tile: Tile | None = None, part: Position | None = None
    ) -> None:
        """The first side, or `tile` in its place; all of it, or what lies at `part`."""
        (arrangement, layout), a, over = self.arranged("a", product), product.a, product.dot.over
        is_whole = tile is None and (over in emitter.full or emitter.is_zero_past_end(a, over))
        unpacked = Unpacker(emitter, a.dtype, layout, product.depth[0]).words(a) if is_whole else None
        spell = unpacked or functools.partial(emitter.vector, tile or emitter.masked(a, layout, over))
        packed = log2(4 // product.shape.operand.bytes)
        fixed = {**thread_position(layout), **(part or {})}
        with emitter.each([bit for bit in _own_depth(product) + own_rows(product) if bit not in fixed], fixed) as at:
            first = gather([0, 0, *(at[bit] for bit in _own_depth(product) + own_rows(product))])
            for place, start in enumerate(spread(at, arrangement.registers[packed:])):
                emitter.assign(
                    f"{words}[{first} + {place}]", spell(list(spread(start, arrangement.registers[:packed])))
                )

    def sides(self, emitter: Values, product: Product) -> Sides:
        requests = [(product.b, self.form(emitter, product, "b"))]
        if not self.takes_registers(emitter, product):
            b, a = emitter.stage(product.dot, [*requests, (product.a, self.form(emitter, product, "a"))])
            return Sides(a, b)
        self.pack(emitter, product, words := self.declare_words(emitter, product))
        return Sides(words, *emitter.stage(product.dot, requests))

    def _descriptor(self, emitter: Values, product: Product, shared: SharedTile) -> str:
        warpgroup = {bit: ("warpgroup", place) for place, bit in enumerate(product.layout[WARPGROUP_BITS:]) if bit}
        row_bytes, name = shared.pitch * shared.dtype.bytes, emitter.names.fresh("matrix")
        panel_bytes = 16 if shared.columns[0] == product.depth[0] else row_bytes << len(product.depth)
        start = f"{shared.pointer} + {shared.offset(warpgroup)}"
        emitter.line(f"const u64 {name} = tw_descriptor({start}, {row_bytes}, {panel_bytes});")
        return name

    def start(
        self,
        emitter: Values,
        product: Product,
        accumulator: Tile,
        sides: Sides,
        part: Position | None = None,
        adds: bool | None = None,
    ) -> None:
        """Sets the product going, or what of it lies at `part`. By default it `adds` if the dot has an addend."""
        part, adds = part or {}, product.dot.addend is not None if adds is None else adds
        shared = [side for side in (sides.a, sides.b) if isinstance(side, SharedTile)]
        descriptors = [self._descriptor(emitter, product, side) for side in shared]
        flags = ", ".join(str(int(side.columns[0] != product.depth[0])) for side in shared)
        name = f"{function(product.shape, 'registers' if isinstance(sides.a, str) else 'shared')}<{flags}>"
        depth, rows = _own_depth(product), own_rows(product)
        self.pin(emitter, accumulator, None if part else sides)
        emitter.line("tw_wgmma_begin();")
        pieces = (*_own_columns(product, log2(product.shape.n)), *(bit for bit in rows + depth if bit not in part))
        with emitter.each(pieces, part) as at:
            operands = [
                f"tw_advance({descriptor}, ({side.offset(at)}) * {side.dtype.bytes})"
                for descriptor, side in zip(descriptors, shared, strict=True)
            ]
            if isinstance(sides.a, str):
                operands.insert(0, f"{sides.a} + {gather([0, 0, *(at[bit] for bit in depth + rows)])}")
            keeps = "1" if adds else gather(at[bit] for bit in depth)
            emitter.line(f"{name}(&{accumulator.at(at)}, {', '.join(operands)}, {keeps});")
        emitter.line("tw_wgmma_commit();")

    def pin(self, emitter: Values, accumulator: Tile, sides: Sides | None = None) -> None:
        emitter.line(f"tw_pin({accumulator.name});")
        if sides and isinstance(sides.a, str):
            emitter.line(f"tw_pin({sides.a});")

    def wait(self, emitter: Values, accumulator: Tile, sides: Sides | None = None) -> None:
        emitter.line("tw_wgmma_await<0>();")
        self.pin(emitter, accumulator, sides)

    def multiply_in_slices(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        """Makes the first side a slice of the depth at a time, beside the last slice's product, in few registers."""
        (b,), words = (
            emitter.stage(product.dot, [(product.b, self.form(emitter, product, "b"))]),
            self.declare_words(emitter, product),
        )
        with emitter.each(_own_depth(product)[_SLICE_BITS:], {}, "slice") as part:
            self.pack(emitter, product, words, part=part)
            self.start(emitter, product, accumulator, Sides(words, b), part)
            emitter.line("tw_wgmma_await<1>();")
        self.wait(emitter, accumulator)

    def settle(self, emitter: Values, accumulator: Tile) -> None:
        self.wait(emitter, accumulator)

    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        sides = self.sides(emitter, product)
        self.start(emitter, product, accumulator, sides)
        self.wait(emitter, accumulator, sides)
