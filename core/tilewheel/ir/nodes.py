"""The IR: frozen nodes in structured SSA.

A node that computes something *is* its value, so `node.args[0]` is the node that made the argument. Nodes
compare by identity. A value is visible after its place in its block, nested blocks included.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tilewheel.errors import Location
from tilewheel.ir.dtypes import Choice, DType, Number
from tilewheel.ir.extents import Extent

SUBGROUP_SIZE = 32
MAX_THREADS = 1024

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Axis:
    """A *tile* axis belongs to one `Tiles` level. A *whole* axis comes from `:` and runs from 0 to `extent`."""

    name: str
    order: int
    """Where it stands in every `Value.axes`. It says nothing of layout."""
    size: int | None = None
    """A whole axis's length when that is fixed; a tile axis's `size=`."""
    extent: Value | None = None
    """A whole axis's length, an i32 of the prelude. None for a tile axis."""
    most: int | None = None
    """What the call has checked that `extent` does not pass, or the most that a pass has a tile axis run over."""
    typical: int | None = None
    """A guess at `extent`, or at what a tile axis runs over, for cost models, where a pass knows more than they do."""
    counts_parts: bool = False
    """Whether it runs over the parts of a split launch, which are no more than fill the machine."""
    is_last_pass: bool = False
    """Whether no later launch of a split reads again what its loop does."""

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    location: Location


def _operator(op: str, is_swapped: bool = False) -> Callable[[Any, Term], Expression]:
    return lambda self, other: Expression(op, (other, self) if is_swapped else (self, other))


class Arithmetic:
    """Operators for passes. `==` stays identity, so equality is `call("eq", x, y)`."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("lt", True), _operator("le", True)

    def __neg__(self: Any) -> Expression:
        return Expression("neg", (self,))

    def __invert__(self: Any) -> Expression:
        return Expression("not", (self,))

    def __abs__(self: Any) -> Expression:
        return Expression("abs", (self,))

    def to(self: Any, dtype: DType) -> Expression:
        return Expression("cast", (self,), dtype)

    def bitcast(self: Any, dtype: DType) -> Expression:
        return Expression("bitcast", (self,), dtype)


@dataclass(frozen=True, eq=False)
class Expression(Arithmetic):
    """Rows of `OPS` that stand in no block yet. `Builder.value` makes their nodes."""

    op: str
    args: tuple[Term, ...]
    dtype: DType | None = None


def call(op: str, *args: Term) -> Expression:
    """A row of `OPS` that has no operator: `call("where", x < 0, 0, x)`."""
    return Expression(op, args)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Value(Node, Arithmetic):
    """A scalar if it has no axes. It stands for the same number along any axis that it lacks."""

    dtype: DType
    axes: tuple[Axis, ...] = ()
    name: str = ""
    """The author's name for it, if any: not unique, and not always ASCII."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.dtype}{list(self.axes)}>"


Block = tuple[Node, ...]
Term = Value | Expression | Number


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Value):
    """A value that the program or a region binds: a Dim, a scalar argument, a counter, a carry or a result.

    It stands in no block.
    """


class Mode(enum.Enum):
    """How a kernel may touch a memory."""

    IN = "In"
    OUT = "Out"
    INOUT = "InOut"
    ACCUMULATE = "Accumulate"
    """Stores add, from any instance in any order."""
    EXCLUSIVE = "Exclusive"
    """Stores add, in grid order. It is cleared before the launch."""

    @property
    def adds(self) -> bool:
        return self in (Mode.ACCUMULATE, Mode.EXCLUSIVE)


@dataclass(frozen=True, eq=False)
class Memory:
    name: str
    dtype: DType
    mode: Mode
    shape: tuple[Extent, ...]
    """As the author wrote it."""
    extents: tuple[Value, ...]
    """As i32 values of the prelude: a `Const` where fixed."""
    location: Location = field(repr=False)
    is_room: bool = field(default=False, kw_only=True)
    """Whether a pass made it, to hold a tile that one instance reads at other positions."""
    ends_narrow: bool = field(default=False, kw_only=True)
    """Whether all that later launches make of its cells is rounded to 16 bits or fewer."""


@dataclass(frozen=True, eq=False)
class GlobalOperand(Memory):
    """An array argument. Its address and strides, which may be anything, arrive at the launch."""


@dataclass(frozen=True, eq=False)
class Shared(Memory):
    """`InOut` memory of one instance, with fixed extents. Its `fill=` is an ordinary `Store`."""


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    """`value`, which `dtype` holds exactly, at every position of `axes`."""

    value: Number


@dataclass(frozen=True, eq=False, repr=False)
class Index(Value):
    """An i32: the indices along `axis` (from the tile's start, not from 0), or its current tile's bounds."""

    axis: Axis
    part: Literal["lanes", "start", "stop"]


@dataclass(frozen=True, eq=False, repr=False)
class Map(Value):
    """A row of `OPS` applied at every position. Only "broadcast" has axes that its arguments lack."""

    op: str
    args: tuple[Value, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Value):
    """A row of `REDUCTIONS` over some axes of `source`. "argmax" and "argmin" take one and give its index."""

    op: str
    source: Value
    over: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Value):
    """The inclusive running sum along `over`, within the tile."""

    source: Value
    over: Axis


@dataclass(frozen=True, eq=False)
class Combine:
    """An associative function of two tuples of scalars. Its block reads nothing but its parameters."""

    parameters: tuple[Variable, ...]
    """The earlier tuple, the later one, and then what both share."""
    body: tuple[Const | Map, ...]
    results: tuple[Value, ...]

    def apply(self, args: Iterable[Item], step: Callable[[Const | Map, list[Item]], Item]) -> list[Item]:
        """Its results in any representation, in which `step` works out a node from its arguments."""
        known: dict[Value, Item] = dict(zip(self.parameters, args, strict=True))
        for node in self.body:
            known[node] = step(node, [known[arg] for arg in node.args] if isinstance(node, Map) else [])
        return [known[result] for result in self.results]


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Value):
    """Item `pick` of the tuples along `over`, combined in their order within the tile.

    If it has that axis it is the inclusive scan. Otherwise it is the total, or over nothing any number. Folds that
    differ only in `pick` and in that are *siblings*, which a backend works out together.
    """

    combine: Combine
    args: tuple[Value, ...]
    """The tuple's items, which have `over`, and then the shared values, which lack it."""
    over: Axis
    pick: int

    @property
    def sources(self) -> tuple[Value, ...]:
        return self.args[: len(self.combine.results)]

    @property
    def shared(self) -> tuple[Value, ...]:
        return self.args[len(self.combine.results) :]

    @property
    def is_scan(self) -> bool:
        return self.over in self.axes

    @property
    def family(self) -> tuple[Combine, tuple[Value, ...], Axis]:
        """What siblings have in common."""
        return self.combine, self.args, self.over


@dataclass(frozen=True, eq=False, repr=False)
class Take(Value):
    """`source` at the i32 `position` along `over`, from the tile's start. Out of range it gives any number."""

    source: Value
    over: Axis
    position: Value


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Value):
    """The i32 positions along `over` of the least keys, rising along `ranks`. Of equal keys the first comes first."""

    keys: Value
    """Of u32 or u64."""
    over: Axis
    ranks: Axis
    """`over` itself, or a whole axis that is no longer."""


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Value):
    """`addend + sum(left * right)` along `over`. The sides share a dtype; other shared axes are batch axes."""

    left: Value
    right: Value
    over: Axis
    addend: Value | None = None
    """Has the result's dtype and axes. `acc += a @ b` arrives as one Dot."""
    scales: tuple[Value, ...] = ()
    """For `dot_scaled`, a u8 for each side, by which its elements are `2 ** (scale - 127)` times larger."""


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """Reads `memory` at i32 or i64 `indices`, whose axes it has. Out of range it gives `fill`, or else 0."""

    memory: Memory
    indices: tuple[Value, ...]
    fill: Value | None = None
    """A scalar of the memory's dtype, under `padded`."""


@dataclass(frozen=True, eq=False, repr=False)
class Store(Node):
    """Writes `value`, or adds it if `memory.mode.adds`, at every position of the indices that is in range."""

    memory: Memory
    indices: tuple[Value, ...]
    value: Value
    """Has the memory's dtype, and no axis that the indices lack."""
    padded: bool = False
    """Whether the author expects indices out of range. Compiled code drops those writes either way."""


@dataclass(frozen=True, eq=False, repr=False)
class Atomic(Value):
    """A row of `ATOMICS`, relaxed, at every position of the indices. Gives the old value, or 0 out of range.

    The dtype has 32 or 64 bits. "cas" takes (expected, new) and compares bits. Nothing uses a "store"'s value.
    """

    op: str
    memory: Memory
    indices: tuple[Value, ...]
    args: tuple[Value, ...]
    padded: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Subgroup(Value):
    """An exchange among 32 consecutive threads, all of which arrive.

    Shuffles take (value, i32). "shuffle" and "shuffle_xor" take the source lane modulo 32; "shuffle_up" and
    "shuffle_down" give a thread its own value where the source is outside the group. "ballot" gives a u32.
    """

    op: Literal["lane", "shuffle", "shuffle_xor", "shuffle_up", "shuffle_down", "all", "any", "ballot"]
    args: tuple[Value, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Fence(Node):
    """Orders this thread's accesses before it ahead of those after it, as all instances see them."""


@dataclass(frozen=True, eq=False, repr=False)
class Check(Node):
    """The call fails unless the boolean `condition` holds everywhere. `passes.bounds` replaces it."""

    condition: Value
    message: str
    error: Literal["IndexError", "ValueError"] = "ValueError"
    """Where only a device can tell, it is always an `IndexError`."""


@dataclass(frozen=True, eq=False, repr=False)
class Print(Node):
    """Prints a line for every position of `args`: `texts[0]`, `args[0]`, `texts[1]`, ..., `texts[-1]`."""

    texts: tuple[str, ...]
    """The author's text, to be escaped."""
    args: tuple[Value, ...]
    """Of 32 or 64 bits."""
    formats: tuple[str, ...]
    """A printf conversion for each argument, with no `%` and no length: "d", "u", "x", "g", "8.3f"."""


@dataclass(frozen=True, eq=False, repr=False)
class Breakpoint(Print):
    """Shows `args`, of any dtypes, in a debugger. Only a trace for the interpreter has one, so no backend sees it."""

    variables: Callable[..., dict[str, object]]
    """The author's variables, from the numbers in `args` and each memory's array by name."""


@dataclass(frozen=True, eq=False)
class Tiles:
    """Tiles along `axis` from `start` to `stop`, both i32 scalars. The last is shorter; none is empty."""

    axis: Axis
    start: Value
    stop: Value
    parent: Axis | None = None
    """For `tiles(part)`, the axis whose current tile `start` and `stop` bound."""


@dataclass(frozen=True, eq=False)
class Range:
    """Python's `range`, in the counter's dtype (i32 or i64). The counter never wraps; a step of 0 runs nothing."""

    counter: Variable
    start: Value
    stop: Value
    step: Value


@dataclass(frozen=True, eq=False)
class While:
    """Runs while `condition`, the `inside` of one of the loop's carries, is true."""

    condition: Variable


@dataclass(frozen=True, eq=False)
class Threads:
    """Runs the body in `count` threads, between two barriers. It carries nothing and holds only scalars."""

    counter: Variable
    count: int


GridLevel = Tiles | Range
Level = Tiles | Range | While | Threads


@dataclass(frozen=True, eq=False)
class Carry:
    """`inside` is `initial` in the first step and the last step's `update` after; `result` follows the loop.

    All four have one dtype and the same axes. A loop's carries change together, so one's update may be
    another's `inside`.
    """

    inside: Variable
    initial: Value
    update: Value
    result: Variable


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Node):
    over: Level
    carries: tuple[Carry, ...]
    body: Block


@dataclass(frozen=True, eq=False)
class Merge:
    """`result` is the value of the arm that ran. All three have one dtype and the same axes."""

    result: Variable
    then: Value
    otherwise: Value


@dataclass(frozen=True, eq=False, repr=False)
class If(Node):
    condition: Value
    then: Block
    otherwise: Block
    merges: tuple[Merge, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Node):
    """One instance of `body` for each combination of `levels`, whose bounds are in the prelude."""

    levels: tuple[Tiles | Range, ...]
    body: Block
    typical: int | None = None
    """A guess at how many instances it has, for cost models, where a pass knows more than they do."""


@dataclass(frozen=True, eq=False)
class Program:
    """One launch: all that a backend sees. Tile sizes are the backend's to choose."""

    name: str
    symbol: str
    """A C identifier that no other program of the build has. A backend starts its global names with it."""
    variant: Mapping[str, Choice]
    """What was fixed at build time, by the names in the kernel file."""
    operands: tuple[GlobalOperand, ...]
    scalars: tuple[Variable, ...]
    dims: tuple[Variable, ...]
    """The i32 extents that arrive at the launch."""
    shared: tuple[Shared, ...]
    prelude: Block
    """Every scalar `Const`, and every `Map` that needs only those, `dims` and `scalars`: a host can run it."""
    grid: Grid
    location: Location = field(repr=False)
    arguments: Mapping[str, Number] = field(default_factory=dict)
    """For the `bundle` hook: the values of those scalars that the author's defaults or the command line decide."""
