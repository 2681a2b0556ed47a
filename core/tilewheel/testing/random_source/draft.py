"""A kernel being written: its lines, its operands, its extents and the names in scope."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel.testing.random_source.choices import Choices
from tilewheel.testing.random_source.terms import Axis, Term

DIMS = ("M", "N", "K", "D")
"""Those that are tiled. B is short, for `range`; V is never 0, for what is gathered from."""
OPTIONAL = (
    "threads",
    "atomics",
    "64-bit atomics",
    "subgroups",
    "while",
    "NaN",
    "float // and %",
    "dot_scaled",
    "fractions in dots",
)
"""The features that can be left out."""

EXTENTS = (2, 1, 3, 5, 7, 13, 16, 17, 33, 3, 5, 7, 13, 17, 33, 0)
_SIZES = {
    "small": EXTENTS,
    "medium": (8, 1, 31, 32, 37, 64, 65, 67, 97),
    "aligned": (16, 32, 64, 64, 128, 128, 40, 136),
    "large": (64, 1, 128, 129, 192, 256, 257, 264),
    "long": (2, 1, 3, 5),
}
_LONG = (521, 1024, 2053, 4097)
_COMMON = (ir.f32, ir.f32, ir.f32, ir.i32, ir.i32, ir.bf16, ir.bf16, ir.f16)
_MOST_CELLS = 100_000


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: DType
    shape: tuple[str, ...]
    mode: str = ""
    values: str = "small"
    """What it holds before the call: a kind that `random_arrays` knows, or `below EXTENT`."""
    layout: str = "contiguous"
    """How it lies in memory, or "omitted"."""
    tolerance: float = 0.0

    def __str__(self) -> str:
        tensor = f"{self.dtype}[{', '.join(self.shape) or '()'}]"
        return f"{self.name}: {f'{self.mode}[{tensor}]' if self.mode else tensor}"


class Draft:
    def __init__(self, choices: Choices, dtypes: Sequence[DType], without: Collection[str], largest: int) -> None:
        self.choose = choices
        self.dtypes = dtypes
        self.without = without
        self.operands: list[Operand] = []
        self.lines: list[str] = []
        self.terms = [Term("shift", ir.i32)]
        """The variables in scope."""
        self.counters: list[Term] = []
        """The grid's variables over `range(B)`."""
        self.features: set[str] = set()
        self.depth = 1
        self.trips = 1
        """About how often the interpreter runs the current line."""
        self.in_threads = False
        self._numbers = itertools.count()
        size = choices.weighted(small=6, medium=3, aligned=4, large=2, long=1)
        self.is_tidy = not choices.chance(0.15 if size in ("aligned", "large") else 0.55)
        """Whether every operand is contiguous and aligned, as fast paths need."""
        self.extents = {dim: choices.pick(_SIZES[size]) for dim in DIMS}
        if size in ("aligned", "large"):
            self.extents["D"] = choices.pick((32, 64, 64, 128))
        if size == "long":
            self.extents[choices.pick(DIMS[:3])] = choices.pick(_LONG)
        self.extents |= {"B": choices.pick((2, 1, 3)), "V": choices.pick((3, 1, 19, 50))}
        self.extents = {dim: min(extent, largest) for dim, extent in self.extents.items()}
        self.fixed = [dim for dim in DIMS if choices.chance(0.6 if dim == "D" else 0.1) and self.extents[dim]]

    def may_use(self, feature: str) -> bool:
        return feature not in self.without

    def dtype(self, accepts: Callable[[DType], bool] = lambda _: True) -> DType:
        return self.choose.pick([d for d in (*_COMMON * 2, *ir.DTYPES) if d in self.dtypes and accepts(d)])

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, head: str, *terms: Term, trips: int = 1) -> Iterator[None]:
        self.line(f"{head}:")
        outer = self.terms, self.depth, self.trips
        self.terms, self.depth, self.trips = [*self.terms, *terms], self.depth + 1, self.trips * max(trips, 1)
        yield
        self.terms, self.depth, self.trips = outer

    def name(self, term: Term, stem: str = "v") -> Term:
        """Assigns `term` to a variable, which later expressions may use."""
        named = replace(term, text=self.fresh(stem))
        self.line(f"{named.text} = {term.text}")
        self.terms.append(named)
        return named

    def axis(self, dim: str, name: str | None = None) -> Axis:
        """The whole of `dim`, or with a name a tile of it."""
        return Axis(name or dim, dim, name is None, self.extents[dim])

    def free_axes(self, taken: Sequence[Axis]) -> list[Axis]:
        """The whole axes that can join `taken` in a tile of modest size."""
        cells = math.prod(axis.extent for axis in taken)
        fits = (axis for axis in map(self.axis, reversed(DIMS)) if cells * axis.extent <= _MOST_CELLS)
        return [axis for axis in fits if axis not in taken and len(taken) < 3]

    def tiles(self, axis: Axis, bounds: str | None = None, sized: float = 0.15) -> str:
        if not self.choose.chance(sized):
            return f"tiles({bounds or axis.dim})"
        size = self.choose.pick(
            [size for size in (4, 7, 16, 32, 40, 64, 128, 1024, 2048) if 4 * size >= axis.extent][:4]
        )
        return f"tiles({bounds or axis.dim}, size={size})"

    def some(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if not self.choose.chance(0.2)]

    @contextlib.contextmanager
    def grid(self, axes: Sequence[Axis], batched: bool, sized: Collection[Axis] = ()) -> Iterator[None]:
        """The grid, or with no level the one instance. The axes in `sized` get tiles of a fixed size."""
        levels = [(axis.name, self.tiles(axis, sized=1 if axis in sized else 0.12)) for axis in axes]
        if batched:
            levels.insert(0, ("b", "range(B)"))
            self.counters = [Term("b", ir.i32)]
        if not levels:
            yield
            return
        names, ranges = zip(*(self.choose.shuffled(levels) if self.choose.chance(0.2) else levels), strict=True)
        trips = math.prod(map(steps, axes)) * (self.extents["B"] if batched else 1)
        with self.block(f"for {', '.join(names)} in grid({', '.join(ranges)})", *self.counters, trips=trips):
            yield


def steps(axis: Axis) -> int:
    """About how many tiles the interpreter cuts `axis` into."""
    return min(4, axis.extent // 11 + 1)
