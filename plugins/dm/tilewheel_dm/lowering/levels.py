"""How many positions a grid level or a loop has at build time, and the indices and masks of its tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewheel import analysis, ir

from tilewheel_dm.chip import RNGD
from tilewheel_dm.graph import Dimension, Dims, Tensor, union
from tilewheel_dm.lowering.numbers import divide
from tilewheel_dm.lowering.ranges import indexed_range
from tilewheel_dm.lowering.vector import Engine

_MAX_MASKED_STEPS = 2**24
_MAX_LANES = 2**30


@dataclass(frozen=True)
class Lanes:
    """The current tile of an axis. One of a single lane, or of none, has no dimension."""

    dims: Dims
    origin: Tensor
    """The index of the first lane, which lies before `start` if that is known only at run time."""
    indices: Tensor
    mask: Tensor
    start: Tensor
    stop: Tensor
    limit: int | None = None
    """Set if the mask says only that the indices are below this."""


@dataclass(frozen=True)
class Scope:
    instances: Dims
    active: Tensor
    copies: int = 1
    """How many times unrolling repeats this code."""


Enter = Callable[[Tensor, Dims, Scope], tuple[Scope, Tensor]]
"""Binds a level's variable for a part, from its first position and its dimension. Also gives whether the part runs."""


class Levels:
    def __init__(self, do: Engine, values: dict[ir.Value, Tensor], max_steps: int | None) -> None:
        """It reads bounds from `values`, and puts counters there."""
        self._do, self._values, self._max_steps = do, values, max_steps
        self._tiles: dict[ir.Axis, Lanes] = {}

    def lanes(self, axis: ir.Axis) -> Lanes:
        if axis not in self._tiles:
            assert axis.extent is not None
            do, size = self._do, int(self._values[axis.extent].constant or 0)
            dims, zero = dims_for(axis.name, size), do.value(0)
            self._tiles[axis] = Lanes(dims, zero, self._ramp(dims), do.value(int(size > 0)), zero, do.value(size))
        return self._tiles[axis]

    def _ramp(self, dims: Dims) -> Tensor:
        """The position in row-major order."""
        do, position = self._do, self._do.value(0)
        for dim in dims:
            position = do("add", do("mul", position, dim.size), do.ramp(dim))
        return position

    def over(self, *axes: ir.Axis) -> tuple[Dims, Tensor]:
        """Their dimensions, and the mask of their lanes."""
        tiles = list(map(self.lanes, axes))
        return union(*(each.dims for each in tiles)), self._do.every(each.mask for each in tiles)

    def positions(self, region: ir.Grid | ir.Loop, level: ir.Level) -> tuple[int, Enter, Callable[[], Tensor] | None]:
        """How many a level has, how to enter them, and, if that count may be too low, what tells so afterwards."""
        do = self._do
        if isinstance(level, ir.While):

            def holds() -> Tensor:
                return self._values[level.condition]

            return self._allowed_steps(region), lambda first, dims, scope: (scope, holds()), holds
        assert not isinstance(level, ir.Threads)
        start, stop, *rest = (self._values[bound] for bound in ir.bounds(level))
        low, high = start.bounds[0], stop.bounds[1]
        indexed = indexed_range(level, region.body)
        if indexed is not None and None in (start.constant, stop.constant):
            low, high = max(low, indexed.start), min(high, indexed.stop)
        if isinstance(level, ir.Tiles) and level.axis.size is None:
            if high - low > _MAX_LANES and level.parent is None:
                way_out = "index an operand with the tile outside any `if`, or clamp its bounds with min and max"
                raise RNGD.refusal("needs a bound at build time on the range of these tiles", region.location, way_out)
            return *self._open_tiles(level, start, stop, low, high), None
        stride = rest[0] if rest else do.value(level.axis.size or 1 if isinstance(level, ir.Tiles) else 1)
        direction = do.clamp(stride, -1, 1)
        trips = divide(do, do("add", do("sub", stop, start), do("sub", stride, direction)), stride)[0]
        trips = do.select(stride, "==", 0, 0, trips)
        count = trips.bounds[1]
        if trips.constant is None and stride.bounds[0] > 0:
            count = min(count, -((low - high) // stride.bounds[0]))
        is_unbounded = trips.constant is None and count > (self._max_steps or _MAX_MASKED_STEPS)
        if trips.constant is None and indexed is not None:
            count, is_unbounded = min(count, len(indexed)), False
        count = self._allowed_steps(region) if is_unbounded else max(count, 0)

        def enter(first: Tensor, dims: Dims, scope: Scope) -> tuple[Scope, Tensor]:
            position = do("add", first, self._ramp(dims))
            counter = do("add", do("mul", position, stride), start)
            if isinstance(level, ir.Range):
                self._values[level.counter] = counter
            else:
                size = min(level.axis.size or 1, high - low)
                lanes = dims_for(level.axis.name, size)
                indices, end = do("add", counter, self._ramp(lanes)), do("minimum", do("add", counter, size), stop)
                mask = do.compare(indices, "<", stop)
                self._tiles[level.axis] = Lanes(lanes, counter, indices, mask, counter, end, _limit(stop))
            return replace(scope, instances=(*scope.instances, *dims)), do.compare(position, "<", trips)

        return count, enter, (lambda: do.compare(trips, ">", count)) if is_unbounded else None

    def _open_tiles(self, level: ir.Tiles, start: Tensor, stop: Tensor, low: int, high: int) -> tuple[int, Enter]:
        """Their lanes run from `low` whatever `start` is, or lie on their parent's, so that accesses stay windows."""
        do, origin, count, is_aligned = self._do, self._do.value(low), max(high - low, 0), start.constant is not None
        if level.parent is not None:
            parent = self.lanes(level.parent)
            origin, count, is_aligned = parent.origin, _size(parent.dims), parent.origin is start

        def enter(first: Tensor, dims: Dims, scope: Scope) -> tuple[Scope, Tensor]:
            size = _size(dims)
            base, position = do("add", origin, first), do("add", first, self._ramp(dims))
            indices = do("add", origin, position)
            conditions = [do.value(1) if is_aligned else do.compare(indices, ">=", start)]
            limit = _limit(stop) if conditions[0].constant == 1 else None
            conditions.append(do.compare(indices, "<", stop))
            begin = base if is_aligned else do("maximum", base, start)
            end = do("minimum", do("add", base, size), stop)
            self._tiles[level.axis] = Lanes(dims, base, indices, do.every(conditions), begin, end, limit)
            return scope, do.compare(base, "<", stop) if is_aligned else do.compare(begin, "<", end)

        return count, enter

    def _allowed_steps(self, region: ir.Grid | ir.Loop) -> int:
        if self._max_steps is None:
            way_out = "set the option max_steps, or fix the scalars that decide it with the option scalars"
            raise RNGD.refusal("needs a bound at build time on the steps of this loop", region.location, way_out)
        return self._max_steps


def dims_for(name: str, size: int) -> Dims:
    """One position needs no dimension."""
    return (Dimension(name, size),) if size > 1 else ()


def group_size(axis: ir.Axis, body: ir.Block) -> int:
    """A constant by which an index divides the lanes, or 1. A store's comes first, since a scatter costs the most."""
    if any(scan.over is axis for scan in ir.nodes_of(body, ir.Scan)):
        return 1
    accesses: list[ir.Store | ir.Load] = [*ir.nodes_of(body, ir.Store), *ir.nodes_of(body, ir.Load)]
    return next((by for node in accesses for index in node.indices for by in _divisors(index, axis) if by > 1), 1)


def grouped_dims(name: str, size: int, group: int) -> Dims:
    """Two dimensions for whole groups, so that a lane's group and its place in that stay linear."""
    return (*dims_for(name, size // group), *dims_for(name, group)) if size % group == 0 else dims_for(name, size)


def _divisors(index: ir.Value, axis: ir.Axis) -> Iterator[int]:
    seen, pending = {index}, [index]
    while pending:
        if isinstance(node := pending.pop(), ir.Map) and axis in node.axes:
            form = analysis.affine(node.args[0]) if node.op in ("floordiv", "mod") else None
            if form and form.unit_axis is axis:
                yield ir.constant(node.args[1]) or 0
            pending += (arg for arg in node.args if arg not in seen)
            seen.update(node.args)


def _size(dims: Dims) -> int:
    return math.prod(dim.size for dim in dims)


def _limit(stop: Tensor) -> int | None:
    return None if stop.constant is None else int(stop.constant)
