"""The matrix units that one warp drives: wmma, and mma.sync for narrow sides and for f64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.backend import MatrixShape
from tilewheel_simt import (
    THREAD,
    Arrangement,
    Bit,
    Fragment,
    FragmentUnit,
    Position,
    Product,
    RegisterUnit,
    Role,
    SharedTile,
    Tile,
    Values,
    log2,
    spread,
    thread_position,
)

from tilewheel_cuda.instructions import function, wmma_registers


def _order(fragment: Fragment) -> str:
    return "col" if fragment.is_column_major else "row"


@dataclass(frozen=True)
class Wmma(FragmentUnit):
    shapes: tuple[MatrixShape, ...]

    def fragment_type(self, fragment: Fragment) -> str:
        register = "f32" if fragment.role == "accumulator" else "u32"
        return f"tw_fragment<{register}, {wmma_registers(fragment.shape, fragment.role)}>"

    def fill(self, fragment: Fragment, name: str, value: str) -> str:
        return f"tw_unrolled(j, 8) {name}.x[j] = {value};"

    def load(self, fragment: Fragment, name: str, pointer: str, pitch: int) -> str:
        return f"{function(fragment.shape, 'load', fragment.role, _order(fragment))}({name}, {pointer}, {pitch});"

    def cast(self, fragment: Fragment, name: str) -> str | None:
        return f"tw_round_to_tf32({name});" if fragment.dtype is ir.f32 else None

    def execute(self, a: Fragment, b: Fragment, accumulator: str, a_name: str, b_name: str) -> str:
        return f"{function(a.shape, _order(a), _order(b))}({accumulator}, {a_name}, {b_name});"

    def store(self, fragment: Fragment, name: str, pointer: str, pitch: int) -> str:
        return f"{function(fragment.shape, 'store')}({name}, {pointer}, {pitch});"


@dataclass(frozen=True)
class Mma(RegisterUnit):
    """Four lanes share a row of A or of the result, or a column of B, and each holds whole words along it."""

    shapes: tuple[MatrixShape, ...]
    scaled_shapes: tuple[MatrixShape, ...] = ()
    truncates = True

    def arrangement(
        self, role: Role, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], depth: Sequence[Bit]
    ) -> Arrangement:
        word = log2(4 // shape.operand.bytes)
        match role:
            case "a":
                return Arrangement((*depth[word : word + 2], *rows[:3]), (*depth[:word], rows[3], depth[word + 2]))
            case "b":
                return Arrangement((*depth[word : word + 2], *columns[:3]), (*depth[:word], depth[word + 2]))
            case "a_scale":
                return Arrangement((rows[3], None, *rows[:3]))
            case "b_scale":
                return Arrangement((None, None, *columns[:3]))
        return Arrangement((*columns[1:3], *rows[:3]), (columns[0], rows[3]))

    def transposes(self, dtype: ir.DType) -> bool:
        return dtype.bits == 16

    def fetch(self, product: Product, role: Role, shared: SharedTile, position: Position, words: str) -> str:
        """ldmatrix: each word is a matrix of 8 rows of 16 bytes, and each lane gives the address of one row."""
        free = product.rows if role == "a" else product.columns
        is_transposed = shared.columns[0] != product.depth[0]
        registers = self.arranged(role, product)[0].registers[log2(4 // shared.dtype.bytes) :]
        lanes = (*(product.depth if is_transposed else free)[:3], *registers)
        row = shared.offset({**position, **{bit: (THREAD, place) for place, bit in enumerate(lanes)}})
        return f"tw_load_matrices<{1 << len(registers)}, {int(is_transposed)}>({words}, {shared.pointer} + {row});"

    def execute(self, shape: MatrixShape, accumulator: Sequence[str], a: str, b: str) -> str:
        return f"{function(shape)}({', '.join((*accumulator, a, b))});"

    def execute_scaled(
        self, shape: MatrixShape, accumulator: Sequence[str], a: str, b: str, scales: Sequence[str]
    ) -> str:
        return f"{function(shape)}({', '.join((*accumulator, a, b, *scales))});"


class Dmma(Mma):
    """A lane holds two neighbours along the depth, as a result does along its columns. Any order would do for a sum."""

    def arrangement(
        self, role: Role, shape: MatrixShape, rows: Sequence[Bit], columns: Sequence[Bit], depth: Sequence[Bit]
    ) -> Arrangement:
        if role == "a":
            return Arrangement((*depth[1:3], *rows[:3]), (rows[3], depth[0]))
        if role == "b":
            return Arrangement((*depth[1:3], *columns[:3]), (depth[0],))
        return Arrangement((*columns[1:3], *rows[:3]), (columns[0], rows[3]))

    def transposes(self, dtype: ir.DType) -> bool:
        return True

    def multiply(self, emitter: Values, product: Product, accumulator: Tile) -> None:
        held, depth = self.takes_registers(emitter, product), product.depth
        requests = [(product.b, self.form(emitter, product, "b")), (product.a, self.form(emitter, product, "a"))]
        staged = emitter.stage(product.dot, requests[: 2 - held])
        if not held and len(depth) > 3 and staged[0].columns[0] == depth[0]:  # so that two rows share no bank
            product = replace(product, depth=(depth[0], *depth[2:4], depth[1], *depth[4:]))
        roles: tuple[Role, ...] = ("a", "b", "accumulator")
        (a, a_layout), (b, b_layout), (total, _) = (self.arranged(role, product) for role in roles)
        left = emitter.masked(product.a, a_layout, product.dot.over) if held else None
        pieces = [bit for bit in (*product.rows[4:], *product.columns[3:]) if bit not in product.layout]
        with emitter.each(product.depth[3:], {}, "k", braced=True) as step:
            left = left or emitter.read(staged[1], "left", product.a.axes, a_layout, step)
            right = emitter.read(staged[0], "right", product.b.axes, b_layout, step)
            with emitter.each(pieces, {**step, **thread_position(a_layout)}) as at:
                parts = (accumulator, total), (left, a), (right, b)
                operands = [tile.at(each) for tile, own in parts for each in spread(at, own.registers)]
                emitter.line(f"{function(product.shape)}({', '.join(operands)});")
