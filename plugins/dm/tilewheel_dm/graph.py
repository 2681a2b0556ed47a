"""A program as operations on whole tensors, which is what TCL has in place of a grid."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from tilewheel import ir
from tilewheel.ir import DType, Location, Number


@dataclass(frozen=True, eq=False)
class Dimension:
    """An axis of tensors. One that a loop runs along is a *step* inside that loop."""

    name: str
    size: int
    depth: int = 0
    """For a step, the number of loops around its own."""


Dims = tuple[Dimension, ...]


@dataclass(frozen=True)
class Argument:
    """An operand or a scalar. The launcher pads it with zeros to the tensor's shape."""

    name: str
    limit: int | None = None
    """If set, the launcher puts this in place of every value that is not from 0 to below it."""


@dataclass(frozen=True)
class Constant:
    bits: int
    """As a signed integer of the dtype's width, so that NaN equals itself and −0 differs from 0."""


@dataclass(frozen=True)
class Ramp:
    """0, 1, 2, ... along its one dimension."""


@dataclass(frozen=True)
class Vector:
    """An instruction of the vector engine. Arguments line up by dimension, and narrow ones are widened."""

    spelling: str


@dataclass(frozen=True)
class Select:
    """`args[1] if args[0] <predicate> threshold else args[2]`. The chip compares only with a constant."""

    predicate: str
    threshold: Number


@dataclass(frozen=True)
class Reduction:
    spelling: str
    over: Dims


@dataclass(frozen=True)
class Contraction:
    """A product on the dot product engine, summed along the dimensions that the result lacks."""


@dataclass(frozen=True)
class Commit:
    """Its argument in the result's dtype and order of dimensions."""

    copy: int | None = None
    """A number that keeps it apart from its like, since each of a loop's states needs its own storage."""


@dataclass(frozen=True)
class Broadcast:
    """Its argument along more dimensions."""


@dataclass(frozen=True)
class Relabel:
    """The same bytes under other dimensions ("reshape") or another dtype ("transmute"), or joined ("concat").

    "via_dram" changes nothing, but takes them through HBM.
    """

    spelling: str


RESHAPE, TRANSMUTE, CONCAT, VIA_DRAM = map(Relabel, ("reshape", "transmute", "concat", "via_dram"))


@dataclass(frozen=True)
class Slice:
    along: Dimension
    offset: int


@dataclass(frozen=True)
class Pick:
    """What its argument holds at the current step of a loop."""

    step: Dimension


@dataclass(frozen=True)
class Gather:
    """Of (table, index), along the table's first dimension."""


@dataclass(frozen=True)
class Scatter:
    """Of (rows, index, table), along the table's first dimension."""


@dataclass(frozen=True, eq=False)
class State:
    """What a loop carries, as its body sees it."""

    is_memory: bool


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop. Each of `carries` is (initial, state, update), and each of `stacks` is kept for every step."""

    step: Dimension
    carries: tuple[tuple[Tensor, Tensor, Tensor], ...]
    stacks: tuple[Tensor, ...]


@dataclass(frozen=True)
class Outcome:
    """A result of the loop that is its argument: the last value of one of its carries, or one of its stacks."""

    of: Tensor


Computed = Vector | Select | Reduction | Contraction | Commit | Broadcast
Moved = Argument | Constant | Ramp | Relabel | Slice | Pick | Gather | Scatter
Operation = Computed | Moved | State | Repeat | Outcome


@dataclass(frozen=True)
class Linear:
    """`offset + sum(coefficient * index along dimension)`, with the largest coefficient first."""

    terms: tuple[tuple[Dimension, int], ...] = ()
    offset: int = 0

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        sums = dict(self.terms)
        for dim, coefficient in other.terms:
            sums[dim] = sums.get(dim, 0) + factor * coefficient
        terms = sorted((term for term in sums.items() if term[1]), key=lambda term: -term[1])
        return Linear(tuple(terms), self.offset + factor * other.offset)

    def divided(self, by: int) -> tuple[Linear, Linear] | None:
        """The floored quotient and the remainder, if both are linear."""
        whole, (quotient, remainder) = (
            tuple((dim, n // by) for dim, n in self.terms if n % by == 0),
            divmod(self.offset, by),
        )
        rest = tuple((dim, n) for dim, n in self.terms if n % by)
        low, high = (remainder + sum(pick(n * (dim.size - 1), 0) for dim, n in rest) for pick in (min, max))
        return (Linear(whole, quotient), Linear(rest, remainder)) if low >= 0 and high < by else None


@dataclass(frozen=True, eq=False)
class Tensor:
    """It stands for the same numbers along any dimension that it lacks."""

    op: Operation
    args: tuple[Tensor, ...] = field(repr=False)
    dims: Dims
    dtype: DType
    steps: frozenset[Dimension]
    """The loops in whose steps it differs. It is computed outside all others."""
    serial: int
    location: Location = field(repr=False)
    bounds: tuple[int, int] = (0, 0)
    """For an integer, the least and the most that it can be."""
    linear: Linear | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def home(self) -> Dimension | None:
        """The step of the loop whose body computes it."""
        return max(self.steps, key=lambda step: step.depth, default=None)

    @property
    def constant(self) -> Number | None:
        if not isinstance(self.op, Constant):
            return None
        value = np.asarray(self.op.bits, f"i{self.dtype.bytes}").view(self.dtype.numpy)
        return float(value) if self.dtype.is_float else int(value)

    @property
    def is_immediate(self) -> bool:
        """Whether an instruction can spell it as a literal."""
        return isinstance(self.op, Constant) and not self.dims


def union(*groups: Iterable[Dimension]) -> Dims:
    return tuple(dict.fromkeys(dim for group in groups for dim in group))


def without(dims: Iterable[Dimension], dropped: Iterable[Dimension]) -> Dims:
    unwanted = set(dropped)
    return tuple(dim for dim in dims if dim not in unwanted)


def among(dims: Iterable[Dimension], wanted: Iterable[Dimension]) -> Dims:
    """Those of `dims` that are `wanted`, in their own order."""
    kept = set(wanted)
    return tuple(dim for dim in dims if dim in kept)


def swapped(dims: Dims, old: Dimension, *new: Dimension) -> Dims:
    place = dims.index(old)
    return (*dims[:place], *new, *dims[place + 1 :])


@dataclass(frozen=True)
class Cut:
    """A grid level or a loop whose work can be done a part at a time."""

    name: str
    count: int
    part: int


@dataclass(frozen=True)
class Check:
    """The launcher sets a cell of an operand to 1 if `condition` is anywhere not 0."""

    operand: str
    cell: int
    condition: Tensor


@dataclass(frozen=True)
class Graph:
    program: ir.Program
    results: Mapping[str, Tensor]
    """By operand. Each has its operand's rank, or 1, and may be longer along any dimension."""
    names: Mapping[Tensor, str]
    cuts: Mapping[object, Cut]
    """By the program's level, outermost first."""
    checks: tuple[Check, ...] = ()
