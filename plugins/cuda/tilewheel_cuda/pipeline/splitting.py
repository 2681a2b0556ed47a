"""f32 products on the tensor cores at full accuracy: each side is the exact sum of three bf16 pieces."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import ir
from tilewheel.backend import MatrixShape
from tilewheel_simt import Bit, Layout, Position, Product, Tile, Values, gather, spread, thread_position

from tilewheel_cuda.pipeline.wgmma import Sides, Wgmma
from tilewheel_cuda.units import Mma

TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
"""The pieces that are multiplied. The smallest come first, since the unit truncates. The rest are under 2⁻²¹."""


class SplitWgmma(Mma):
    truncates = False

    def shapes_for(self, dot: ir.Dot) -> list[MatrixShape]:
        return [shape for shape in self.shapes if shape.operand is ir.bf16 and dot.left.dtype is ir.f32]

    def layout(
        self, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], thread_bits: int, whole_rows: bool
    ) -> Layout:
        return Wgmma(self.shapes).layout(shape, rows, columns, thread_bits, whole_rows)

    def narrowed(self, shape: MatrixShape, columns: int) -> MatrixShape:
        return Wgmma(self.shapes).narrowed(shape, columns)

    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        wgmma, dot, b = Wgmma(self.shapes), product.dot, product.b
        form, b_layout = self.form(emitter, product, "b"), emitter.placement.layout(b)
        pieces = _split(emitter, b, b_layout, dot.over, form.columns[0])
        rooms = emitter.rooms(dot, [form] * len(pieces))
        for room, piece in zip(rooms, pieces, strict=True):
            emitter.write(room, piece, b.axes, b_layout)
        words = []
        for piece in _split(emitter, product.a, self.arranged("a", product)[1], dot.over, product.depth[0]):
            words.append(wgmma.declare_words(emitter, product))
            wgmma.pack(emitter, product, words[-1], piece)
        emitter.publish()
        part = wgmma.declare(emitter, product)
        for term in TERMS:
            wgmma.start(emitter, product, part, Sides(words[term[0]], rooms[term[1]]), adds=term is not TERMS[0])
        wgmma.wait(emitter, part)
        for each in words:
            emitter.line(f"tw_pin({each});")
        emitter.fill(accumulator, emitter.combined("add", accumulator, part), dot.axes, product.layout)


def _split(emitter: Values, side: ir.Value, layout: Layout, over: ir.Axis, along: Bit) -> list[Tile]:
    """Two elements at a time, which are neighbours `along` that bit if a thread holds both."""
    tile, registers = emitter.masked(side, layout, over), emitter.registers(side.axes, layout)
    pair = [bit for bit in registers if bit == along]
    pairs, name = [bit for bit in registers if bit != along], emitter.names.fresh("pieces")
    emitter.line(f"u32 {name}[{1 << len(pairs)}][3];")
    with emitter.each(pairs, thread_position(layout)) as at:
        both = [tile.at(each) for each in spread(at, pair)]
        emitter.line(f"tw_split_pair({name}[{gather(at[bit] for bit in pairs)}], {both[0]}, {both[-1]});")

    def piece(place: int) -> Tile:
        def element(at: Position) -> str:
            number, half = (gather(at[bit] for bit in bits) for bits in (pairs, pair))
            return f"((bf16)({name}[{number}][{place}] >> 16 * {half}))"

        return Tile(ir.bf16, element)

    return list(map(piece, range(3)))
