"""Matrix units whose fragments lie in ordinary registers in a known way, so that results need no copying."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilewheel import analysis, ir
from tilewheel.backend import MatrixShape

from tilewheel_simt.emit.dots import MatrixUnit, split_subgroups
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import (
    LANE_BITS,
    Bit,
    Layout,
    Position,
    SharedTile,
    Tile,
    gather,
    log2,
    restricted,
    spread,
    thread_position,
)
from tilewheel_simt.schedule.tiling import Product

Role = Literal["a", "b", "accumulator", "a_scale", "b_scale"]
SCALE_BLOCK = 32


@dataclass(frozen=True)
class Arrangement:
    """How one instruction's matrix is spread over a subgroup."""

    lanes: Layout
    registers: tuple[Bit, ...] = ()
    """The bits that number a thread's elements, lowest first. A side's elements are packed into 32-bit words."""


def swizzled(dtype: ir.DType, along: Sequence[Bit], across: Sequence[Bit]) -> SharedTile:
    """A matrix that is contiguous `along`, as panels of rows of up to 128 bytes."""
    width = log2(128 // dtype.bytes)
    return SharedTile(dtype, tuple(along[:width]), (*across, *along[width:]), swizzled=True)


def has_block_scales(dot: ir.Dot) -> bool:
    """Whether each scale is loaded at `k // 32`, and so holds for a whole instruction."""

    def is_blockwise(index: ir.Value) -> bool:
        form = analysis.affine(index)
        if dot.over not in index.axes:
            return True
        return form is not None and form == analysis.Affine({dot.over: analysis.Polynomial.of(1)}, divisor=SCALE_BLOCK)

    return bool(dot.scales) and all(
        isinstance(scale, ir.Load) and set(scale.axes) <= set(side.axes) and all(map(is_blockwise, scale.indices))
        for scale, side in zip(dot.scales, (dot.left, dot.right), strict=True)
    )


class RegisterUnit(MatrixUnit):
    """Manual MMA, and with `scaled_shapes` block-scaled MMA."""

    scaled_shapes: tuple[MatrixShape, ...] = ()

    @abc.abstractmethod
    def arrangement(
        self, role: Role, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], depth: Sequence[Bit]
    ) -> Arrangement: ...

    @abc.abstractmethod
    def execute(self, shape: MatrixShape, accumulator: Sequence[str], a: str, b: str) -> str:
        """The statement that adds `a @ b`, given as arrays of words, to the accumulator's elements."""

    def execute_scaled(
        self, shape: MatrixShape, accumulator: Sequence[str], a: str, b: str, scales: Sequence[str]
    ) -> str:
        raise NotImplementedError

    @abc.abstractmethod
    def fetch(self, product: Product, role: Role, shared: SharedTile, position: Position, words: str) -> str:
        """The statement that reads the fragment which starts at `position` into the array `words`."""

    def transposes(self, dtype: ir.DType) -> bool:
        """Whether `fetch` can read a side that is not contiguous along the depth."""
        return False

    def shapes_for(self, dot: ir.Dot) -> list[MatrixShape]:
        if not dot.scales:
            return super().shapes_for(dot)
        return [shape for shape in self.scaled_shapes if shape.operand is dot.left.dtype and has_block_scales(dot)]

    def layout(
        self, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], thread_bits: int, whole_rows: bool
    ) -> Layout:
        lanes = self.arrangement("accumulator", shape, rows, columns, ()).lanes
        above = rows[log2(shape.m) :], columns[log2(shape.n) :]
        return lanes + split_subgroups(*above, thread_bits - LANE_BITS, whole_rows)

    def arranged(self, role: Role, product: Product) -> tuple[Arrangement, Layout]:
        """A role's arrangement, and the layout in which every subgroup has the fragments that it needs."""
        arrangement = self.arrangement(role, product.shape, product.rows, product.columns, product.depth)
        return arrangement, arrangement.lanes + product.layout[LANE_BITS:]

    def form(self, emitter: Values, product: Product, role: Role) -> SharedTile:
        """How a side is to lie in shared memory: as it does in global memory, if that can be read."""
        side, free = (product.a, product.rows) if role == "a" else (product.b, product.columns)
        dtype = product.shape.operand
        lies_across = emitter.placement.fastest(side) is free[0][0] and (1 << len(free)) * dtype.bytes >= 32
        if lies_across and self.transposes(dtype):
            return swizzled(dtype, free, product.depth)
        return swizzled(dtype, product.depth, free)

    def takes_registers(self, emitter: Values, product: Product) -> bool:
        """Whether A is used where it was computed rather than staged."""
        return emitter.placement.fixed(product.a) == restricted(self.arranged("a", product)[1], product.a.axes)

    def words(self, emitter: Values, tile: Tile, arrangement: Arrangement, position: Position) -> list[str]:
        packed = log2(4 // tile.dtype.bytes)
        inside, across = arrangement.registers[:packed], arrangement.registers[packed:]
        return [emitter.vector(tile, list(spread(word, inside))) for word in spread(position, across)]

    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        dot, shape = product.dot, product.shape
        a, a_layout = self.arranged("a", product)
        b, _ = self.arranged("b", product)
        total, _ = self.arranged("accumulator", product)
        scales = []
        if dot.scales:
            roles: tuple[Role, Role] = ("a_scale", "b_scale")
            for role, scale in zip(roles, dot.scales if product.a is dot.left else dot.scales[::-1], strict=True):
                layout = self.arranged(role, product)[1]
                scales.append((emitter.tile(scale, layout), thread_position(layout)))
        held = self.takes_registers(emitter, product)
        a_tile = emitter.masked(product.a, a_layout, dot.over) if held else None
        requests = [(product.b, self.form(emitter, product, "b"))]
        staged = emitter.stage(dot, requests + [(product.a, self.form(emitter, product, "a"))] * (not held))
        rows = [bit for bit in product.rows[log2(shape.m) :] if bit not in product.layout]
        columns = [bit for bit in product.columns[log2(shape.n) :] if bit not in product.layout]
        a_words, b_words = ((1 << len(side.registers)) * shape.operand.bytes // 4 for side in (a, b))
        subgroup = thread_position((None,) * LANE_BITS + product.layout[LANE_BITS:])

        def a_name(at: Position) -> str:
            return f"a[{gather(at[bit] for bit in rows)}]"

        with emitter.each(product.depth[log2(shape.k) :], subgroup, "k", braced=True) as step:
            emitter.line(f"u32 a[{1 << len(rows)}][{a_words}], b[{b_words}];")
            with emitter.each(rows, step) as at:
                if a_tile:
                    words = self.words(emitter, a_tile, a, {**at, **thread_position(a_layout)})
                    for place, word in enumerate(words):
                        emitter.assign(f"{a_name(at)}[{place}]", word)
                else:
                    emitter.line(self.fetch(product, "a", staged[1], at, a_name(at)))
            with emitter.each(columns, step, "j") as column:
                emitter.line(self.fetch(product, "b", staged[0], column, "b"))
                with emitter.each(rows, column) as at:
                    sums = [accumulator.at(element) for element in spread(at, total.registers)]
                    if scales:
                        first = dict.fromkeys(product.depth[: log2(shape.k)], 0)
                        factors = [tile.at({**at, **first, **lanes}) for tile, lanes in scales]
                        emitter.line(self.execute_scaled(shape, sums, a_name(at), "b", factors))
                    else:
                        emitter.line(self.execute(shape, sums, a_name(at), "b"))
