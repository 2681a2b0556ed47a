"""The mapping algebra: expressions that take a position in memory to a tensor index, or to padding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tilewheel import Error
from tilewheel.ir import Array

from tilewheel_dm.boxes import Box, Form, Refine

Symbol = Literal["/", "%", "=", "#"]


class MappingError(Error, ValueError):
    """A mapping that is ill-formed. If it came from text, `location` is the place in that."""


@dataclass(frozen=True)
class Mapping:
    """An `Axis`, a `Broadcast`, a `Pair` or a `Reframe`. `==` compares spelling, and `equivalent` meaning."""

    @functools.cached_property
    def size(self) -> int:
        """The number of positions."""
        match self:
            case Axis(_, count) | Broadcast(count):
                return count
            case Pair(left, right):
                return left.size * right.size
        assert isinstance(self, Reframe)
        return self.inner.size // self.number if self.symbol == "/" else self.number

    @functools.cached_property
    def axes(self) -> dict[str, int]:
        """The extent of each axis that it names, in the order of their first mention."""
        match self:
            case Axis(name, extent):
                return {name: extent}
            case Pair(left, right):
                return left.axes | right.axes
            case Reframe(inner):
                return inner.axes
        return {}

    def index(self, position: int) -> dict[str, int] | None:
        """The index along every axis that it names, or None for padding."""
        if not 0 <= (position := operator.index(position)) < self.size:
            raise IndexError(f"position {position} is outside `{self}`, whose size is {self.size}")
        found = self._holds(Form(Box(position, ()), position, ()))
        return None if found is None else {name: found[name].offset for name in self.axes}

    def indices(self) -> tuple[dict[str, Array], Array]:
        """`index` at all positions at once: an array for each axis, and one that is False at padding."""
        found = {name: np.zeros(self.size, np.int64) for name in self.axes}
        is_live = self._add_indices(np.arange(self.size), found)
        for name, extent in self.axes.items():
            is_live &= found[name] < extent
        return found, is_live

    def equivalent(self, other: Mapping) -> bool:
        """Whether both have one size and hold the same at every position. An axis that one lacks counts as 0.

        The answer is exact. It comes from boxes of positions on which both are affine, whose number depends on how
        the expressions' divisors meet and not on the size.
        """
        if self.size != other.size:
            return False
        pending = [] if self == other else [Box(0, ((1, self.size),))]
        while pending:
            positions = pending.pop().positions()
            try:
                ours, theirs = self._holds(positions), other._holds(positions)
            except Refine as finer:
                pending += reversed(finer.boxes)
                continue
            if _nonzero(ours) != _nonzero(theirs):
                return False
        return True

    def _holds(self, positions: Form) -> dict[str, Form] | None:
        total: dict[str, Form] = {}
        for term in self._terms(positions):
            if term is None:
                return None
            name, form = term
            total[name] = total[name] + form if name in total else form
        return total if all(total[name].is_below(extent) for name, extent in self.axes.items()) else None

    def _terms(self, positions: Form) -> Iterator[tuple[str, Form] | None]:
        match self:
            case Axis(name):
                yield name, positions
            case Pair(left, right):
                major, minor = positions.divided(right.size)
                yield from left._terms(major)
                yield from right._terms(minor)
            case Reframe(inner, "#") if not positions.is_below(inner.size):
                yield None
            case Reframe(inner, symbol, number):
                yield from inner._terms(positions * number if symbol == "/" else positions)

    def _add_indices(self, positions: Array, found: dict[str, Array]) -> Array:
        match self:
            case Axis(name):
                found[name] += positions
            case Pair(left, right):
                major, minor = np.divmod(positions, right.size)
                return np.asarray(left._add_indices(major, found) & right._add_indices(minor, found))
            case Reframe(inner, symbol, number):
                positions = positions * number if symbol == "/" else positions
                return np.asarray(inner._add_indices(positions, found) & (positions < inner.size))
        return np.ones(positions.shape, bool)

    def __str__(self) -> str:
        match self:
            case Axis(name):
                return name
            case Pair(left, right):
                return f"{left._grouped()}, {right}"
            case Reframe(inner, symbol, number):
                return f"{inner._grouped()} {symbol} {number}"
        return str(self.size)

    def _grouped(self) -> str:
        return f"[{self}]" if isinstance(self, Pair) else str(self)


@dataclass(frozen=True)
class Axis(Mapping):
    name: str
    extent: int

    def __post_init__(self) -> None:
        _require_count(self.extent, f"the extent of {self.name}")


@dataclass(frozen=True)
class Broadcast(Mapping):
    """`count` positions that all hold the empty index."""

    count: int

    def __post_init__(self) -> None:
        _require_count(self.count, "a broadcast")


@dataclass(frozen=True)
class Pair(Mapping):
    """`left` is the major part. Their indices add up, and a sum past an axis's extent is padding."""

    left: Mapping
    right: Mapping

    def __post_init__(self) -> None:
        for name, extent in self.right.axes.items():
            if self.left.axes.get(name, extent) != extent:
                raise MappingError(f"{name} has the extents {self.left.axes[name]} and {extent} in `{self}`")


@dataclass(frozen=True)
class Reframe(Mapping):
    """`inner` strided (`/`), taken modulo (`%`), cut short (`=`) or padded (`#`)."""

    inner: Mapping
    symbol: Symbol
    number: int

    def __post_init__(self) -> None:
        _require_count(self.number, f"the number in `{self}`")
        size, number = self.inner.size, self.number
        divides = (size % number == 0, "does not divide")
        rules = {"/": divides, "%": divides, "=": (number <= size, "is above"), "#": (number >= size, "is below")}
        is_met, fault = rules[self.symbol]
        if not is_met:
            raise MappingError(f"in `{self}`, {number} {fault} the size of `{self.inner}`, which is {size}")


def _require_count(number: object, what: str) -> None:
    if type(number) is not int or number < 1:
        raise MappingError(f"{what} must be an int of at least 1, not {number!r}")


def _nonzero(index: dict[str, Form] | None) -> dict[str, Form] | None:
    return index and {name: form for name, form in index.items() if form.highest}


def paired(*parts: Mapping) -> Mapping:
    """`a, b, c`, nested to the right. Of nothing it is `1`."""
    return functools.reduce(lambda right, left: Pair(left, right), parts[::-1]) if parts else Broadcast(1)
