"""`SpatialProgram`: what each core's reader, compute kernel and writer do, and the buffers between them.

Every core runs the same three kernels, and tells its share of the work from `CORE_X` and `CORE_Y`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tilewheel.ir import DType, Location, Mode, Number, Program, f8e4m3, f32

from tilewheel_tensix.chips import TILE, SpatialLowerError, SpatialTarget
from tilewheel_tensix.fills import External, Fill
from tilewheel_tensix.scalars import Expr, name
from tilewheel_tensix.vector.isa import Routine

Role = Literal["reader", "compute", "writer"]
ROLES: tuple[Role, ...] = ("reader", "compute", "writer")
Direction = Literal["rows", "columns"]

CORE_X, CORE_Y = name("core_x"), name("core_y")
NOC_ARGUMENTS = ("own_x", "own_y", "first_x", "first_y", "second_x", "second_y", "last_x", "last_y")
"""Where this core, the first, the one diagonally next to it and the last are on the NoC."""
SHARED_BUFFER = "shared_memory"


@dataclass(frozen=True)
class Buffer:
    """A circular buffer in L1. Those that are never in use together may have the same `index`."""

    name: str
    index: int
    dtype: DType
    """Of its elements: bf16, f32, or i32 for any integer."""
    pages: int
    producer: Role
    consumer: Role
    kind: Literal["tiles", "matrix", "words", "scratch"] = "tiles"
    """"matrix" tiles feed the matrix engine, and "words" are scalars. Nothing is pushed to "scratch"."""
    location: Location | None = field(default=None, compare=False, repr=False)

    @property
    def configuration(self) -> tuple[object, ...]:
        """What the buffers of one index must have in common."""
        return self.dtype, self.pages, self.producer, self.consumer, self.kind

    @property
    def page_bytes(self) -> int:
        return 64 if self.kind == "words" else TILE * TILE * self.dtype.bytes

    @property
    def bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def unpacks_exactly(self) -> bool:
        """Whether it must go straight to the destination registers, since the usual way keeps only 19 bits."""
        return self.kind == "tiles" and self.consumer == "compute" and self.dtype is f32


def narrows_exponents(buffers: Iterable[Buffer]) -> bool:
    """Whether Metalium would feed f32 tiles to the matrix engine as f16, as it does beside integers and no bf16."""
    kinds = {(buffer.dtype.name, buffer.kind) for buffer in buffers}
    dtypes = {dtype for dtype, _ in kinds}
    return ("f32", "matrix") in kinds and "i32" in dtypes and "bf16" not in dtypes


def is_tiled(dtype: DType, shape: tuple[int, ...]) -> bool:
    """Whether a host of ours lays an operand out in tiles, or else in rows. The kernels take either.

    One dimension would fill only the first row of each tile, and ttnn has no tiles of 8-bit floats.
    """
    return len(shape) != 1 and dtype is not f8e4m3


def as_planes(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The shape as (planes, rows, columns)."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading), rows, columns


@dataclass(frozen=True)
class Operand:
    """A tensor in DRAM: planes of 32×32 tiles, or of rows, which are interleaved over the banks."""

    name: str
    identifier: str
    dtype: DType
    shape: tuple[int, ...]
    mode: Mode
    fill: Fill = field(default_factory=External)

    @property
    def planes(self) -> tuple[int, int, int]:
        return as_planes(self.shape)


@dataclass(frozen=True)
class Scalar:
    """A scalar argument."""

    name: str
    identifier: str
    dtype: DType
    value: Number | None = None
    """What the standalone host program passes."""

    @property
    def words(self) -> int:
        """Of runtime arguments, the low one first."""
        return 2 if self.dtype.bits > 32 else 1


@dataclass(frozen=True)
class Note:
    """The line of the kernel file that the statements after it come from."""

    location: Location


@dataclass(frozen=True)
class Let:
    name: str
    value: Expr


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expr


@dataclass(frozen=True)
class For:
    """Regions of different kernels that have one `label` are the same region, and run as many times."""

    label: int
    counter: str
    count: Expr
    body: Body


@dataclass(frozen=True)
class While:
    label: int
    condition: Expr
    body: Body


@dataclass(frozen=True)
class When:
    label: int
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Handshake:
    buffer: str
    pages: int = 1


class Reserve(Handshake):
    """Blocks until there is room at the back."""


class Push(Handshake):
    """Hands the reserved pages to the consumer, once all reads into them have landed."""


class Wait(Handshake):
    """Blocks until the pages are at the front."""


class Pop(Handshake):
    """Frees the pages at the front, once all writes from them have left."""


@dataclass(frozen=True)
class Cell:
    """A place in a buffer: at its back when written, and at its front when read."""

    buffer: str
    page: Expr
    row: Expr
    column: Expr


@dataclass(frozen=True)
class Box:
    """`rows` × `columns` elements of an operand, from `corner`: a plane, a row and a column."""

    operand: str
    corner: tuple[Expr, Expr, Expr]
    rows: Expr
    columns: Expr


@dataclass(frozen=True)
class Read:
    """Copies a box to a tile, from `row` down. Outside the operand it gives `fill`; the tile's rest is anything."""

    buffer: str
    page: Expr
    row: Expr
    box: Box
    fill: Expr


@dataclass(frozen=True)
class Write:
    """Copies a tile, from `row` down, to the part of a box that is inside the operand."""

    buffer: str
    page: Expr
    row: Expr
    box: Box


@dataclass(frozen=True)
class Poke:
    cell: Cell
    value: Expr


@dataclass(frozen=True)
class Put:
    """Writes one element of an operand, if it is in range."""

    operand: str
    place: tuple[Expr, Expr, Expr]
    value: Expr


@dataclass(frozen=True)
class Spread:
    """Repeats a tile's first row in all its "rows", or its first column in all its "columns"."""

    buffer: str
    page: Expr
    over: Direction


@dataclass(frozen=True)
class Clear:
    """Zeroes a tile's rows, or columns, from `start` on."""

    buffer: str
    page: Expr
    over: Direction
    start: Expr


@dataclass(frozen=True)
class Multicast:
    """The first core of each of the "rows", or "columns", of cores sends its reserved pages to the others."""

    buffer: str
    pages: int
    along: Direction
    semaphores: tuple[int, int]
    """One counts the receivers that are ready, and one tells them that the pages have come."""


@dataclass(frozen=True)
class Send:
    """Puts a scalar in the reserved page of a buffer of words."""

    buffer: str
    value: Expr


@dataclass(frozen=True)
class Receive:
    name: str
    dtype: DType
    buffer: str


@dataclass(frozen=True)
class Acquire:
    """Takes the destination registers, which hold zeros."""


@dataclass(frozen=True)
class Unpack:
    buffer: str
    page: Expr
    register: int
    transposes: bool = False
    """Only a tile of bf16 can be, and its subnormals may become 0."""


@dataclass(frozen=True)
class Matmul:
    """Adds the product of two tiles to a register."""

    left: str
    left_page: Expr
    right: str
    right_page: Expr
    register: int
    transposes_right: bool


@dataclass(frozen=True)
class Vector:
    routine: Routine


@dataclass(frozen=True)
class Pack:
    """Copies the first `registers` registers to reserved pages, from `page` on, and releases them all."""

    buffer: str
    page: Expr
    registers: int = 1


Region = For | While | When
Movement = Read | Write | Poke | Put | Spread | Clear | Multicast | Send
Arithmetic = Acquire | Unpack | Matmul | Vector | Pack
Statement = Note | Let | Assign | Receive | Region | Handshake | Movement | Arithmetic
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class SpatialProgram:
    """One program, placed on `columns` × `rows` cores of a chip."""

    source: Program = field(repr=False)
    target: SpatialTarget = field(repr=False)
    columns: int
    rows: int
    busy_cores: int
    """How many of them have an instance of the grid to run."""
    tile_sizes: Mapping[str, int]
    operands: tuple[Operand, ...]
    scalars: tuple[Scalar, ...]
    buffers: tuple[Buffer, ...]
    semaphores: int
    reader: Body = field(repr=False)
    compute: Body = field(repr=False)
    writer: Body = field(repr=False)
    shared: tuple[Operand, ...] = ()
    """Memory of an instance, which only the writer uses. It lies in `SHARED_BUFFER`, a word to an element."""

    @property
    def kernels(self) -> dict[Role, Body]:
        return {"reader": self.reader, "compute": self.compute, "writer": self.writer}

    @property
    def allocations(self) -> list[Buffer]:
        """One buffer for each index."""
        return list({buffer.index: buffer for buffer in self.buffers}.values())

    @property
    def temporaries(self) -> tuple[Operand, ...]:
        """The last of `operands`, which the source lacks. Whoever launches it provides them, as zeros."""
        return self.operands[len(self.source.operands) :]

    @property
    def l1_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.allocations)

    @property
    def runtime_arguments(self) -> int:
        """The core's x and y, the operands' addresses, the scalars, and for multicast `NOC_ARGUMENTS`."""
        return 2 + len(self.operands) + sum(x.words for x in self.scalars) + len(NOC_ARGUMENTS) * bool(self.semaphores)

    def fault(self, message: str, location: Location | None = None) -> SpatialLowerError:
        """The error for a rule that it breaks."""
        return SpatialLowerError(f"{self.target}: {message}", location or self.source.location)


def bodies(statement: object) -> tuple[Body, ...]:
    if isinstance(statement, When):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, Region) else ()


def with_bodies(region: Region, new: Iterable[Iterable[Statement]]) -> Region:
    return dataclasses.replace(region, **dict(zip(("body", "otherwise"), map(tuple, new), strict=False)))  # type: ignore[arg-type]


def control(region: Region) -> Expr:
    return region.count if isinstance(region, For) else region.condition


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from walk(inner)


def expressions(statement: Statement) -> Iterator[Expr]:
    """Every expression, and part of one, that the statement itself evaluates."""

    def inside(item: object) -> Iterator[Expr]:
        if isinstance(item, Expr):
            yield from item.walk()
        elif isinstance(item, tuple | Cell | Box):
            for part in item if isinstance(item, tuple) else vars(item).values():
                yield from inside(part)

    if isinstance(statement, Vector):
        return inside(statement.routine.scalars)
    return inside(control(statement) if isinstance(statement, Region) else tuple(vars(statement).values()))


def names_read(statement: Statement) -> set[str]:
    return {expr.leaf for expr in expressions(statement) if expr.op == "name"}


def buffers_read(statement: Statement) -> set[str]:
    """The buffers at whose front the statement itself looks."""
    peeked = {expr.leaf for expr in expressions(statement) if expr.op == "peek"}
    if isinstance(statement, Matmul):
        return {statement.left, statement.right}
    return peeked | {statement.buffer} if isinstance(statement, Write | Unpack | Receive) else peeked


def buffer_ends(statement: Statement) -> Iterator[tuple[str, bool]]:
    """The buffers that the statement itself touches, each with whether it does so at the back."""
    if isinstance(statement, Handshake):
        yield statement.buffer, isinstance(statement, Reserve | Push)
    elif isinstance(statement, Poke):
        yield statement.cell.buffer, True
    elif isinstance(statement, Read | Spread | Clear | Multicast | Send | Pack):
        yield statement.buffer, True
    yield from ((buffer, False) for buffer in sorted(buffers_read(statement)))


def operands_touched(body: Body) -> set[str]:
    touched: set[str] = set()
    for statement in walk(body):
        touched.update(expr.leaf for expr in expressions(statement) if expr.op == "element")
        if isinstance(statement, Read | Write):
            touched.add(statement.box.operand)
        elif isinstance(statement, Put):
            touched.add(statement.operand)
    return touched
