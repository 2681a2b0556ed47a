"""Matrix units: the ways in which a `Dot` can be done."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from tilewheel import ir

from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Bit, Layout, SharedTile, Tile, counted, restricted, thread_position
from tilewheel_simt.machine import Unit
from tilewheel_simt.schedule.tiling import PlainUnit, Product


class MatrixUnit(Unit):
    """Multiplies tiles. Subclass `FragmentUnit` or `RegisterUnit`, which leave only the spellings open.

    Types and functions that the spellings need go into the dialect's library, and are printed when used.
    """

    truncates = False
    """Whether its f32 sums round toward zero, in an accumulator that `begin` gives as a plain tile."""

    def begin(self, emitter: Values, product: Product, initial: ir.Value | None) -> Tile:
        """Declares an accumulator, which takes any number of `multiply` before its `end`."""
        dot = product.dot
        start = emitter.tile(initial, product.layout) if initial else emitter.constant(0, dot.dtype)
        return emitter.copy(dot.name or "sum", start, dot.axes, product.layout)

    @abc.abstractmethod
    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        """Adds the product. Lanes past the end of the contracted tile must count as 0 on both sides."""

    def settle(self, emitter: Values, accumulator: Tile) -> None:
        """Waits for the products that are still under way."""

    def end(self, emitter: Values, product: Product, initial: ir.Value | None, accumulator: Tile) -> Tile:
        """The sum, in the product's layout."""
        return accumulator


def split_subgroups(rows: Sequence[Bit], columns: Sequence[Bit], count: int, whole_rows: bool) -> Layout:
    """`count` bits that number the subgroups, out of those that lie above one instruction's tile."""
    rows, columns = list(rows), list(columns)
    taken: list[Bit | None] = []
    for _ in range(count):
        if rows and (whole_rows or len(rows) >= len(columns)):
            taken.append(rows.pop(0))
        else:
            taken.append(columns.pop() if columns else None)
    return tuple(taken)


class _Plain(PlainUnit, MatrixUnit):
    """Multiplies and adds: each thread takes a few rows and columns from shared memory at each step of the depth."""

    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        dot, layout, dialect = product.dot, product.layout, emitter.dialect
        sides = (product.a, product.b)
        others = [tuple(axis for axis in side.axes if axis is not dot.over) for side in sides]
        forms = [
            SharedTile(side.dtype, emitter.schedule.bits(axes), product.depth, padding=16 // side.dtype.bytes)
            for side, axes in zip(sides, others, strict=True)
        ]
        staged = emitter.stage(dot, list(zip(sides, forms, strict=True)))
        emitter.line("#pragma unroll 8")
        with emitter.braces(f"for (i32 k = 0; k < {1 << len(product.depth)}; ++k)"):
            step = counted(product.depth, "k")
            a, b = (
                emitter.read(shared, side.name, axes, restricted(layout, axes), step)
                for shared, side, axes in zip(staged, sides, others, strict=True)
            )
            with emitter.each(emitter.registers(dot.axes, layout), thread_position(layout)) as at:
                term = dialect.operation("mul", dot.dtype, [dialect.cast(x.at(at), x.dtype, dot.dtype) for x in (a, b)])
                emitter.assign(accumulator.at(at), dialect.operation("add", dot.dtype, [accumulator.at(at), term]))


def unit_of(product: Product) -> MatrixUnit:
    return product.unit if isinstance(product.unit, MatrixUnit) else _Plain()
