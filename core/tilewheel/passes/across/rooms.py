"""Memory in which an instance keeps a tile, so that it can read that at other positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.ir import Axis, Builder, DType, Term, Value
from tilewheel.passes.across.positions import Line, at, is_repeatable
from tilewheel.passes.steps import host_of, make_launch, scratch_like, step_count, step_number

Reader = Callable[[Term], Value]
"""Gives a value at positions along one of its axes."""

_CELLS_OF_A_TILE = 1024
_WIDEST = 256
_MOST_SHARED_BYTES = 24 << 10
"""For the rooms of one program, which every GPU has. Any others lie in scratch."""


@dataclass(frozen=True)
class Room:
    """Positions out of range read 0, and are not written."""

    new: Builder
    memory: ir.Memory
    instance: tuple[Value, ...]
    axes: tuple[Axis, ...]
    along: Axis

    def indices(self, position: Term) -> tuple[Value, ...]:
        own = (self.new.value(position) if a is self.along else Line(self.new, a).positions for a in self.axes)
        return *self.instance, *own

    def store(self, position: Term, value: Term) -> None:
        self.new.store(self.memory, self.indices(position), value, padded=True)

    def load(self, position: Term) -> Value:
        return self.new.load(self.memory, *self.indices(position), fill=self.new.const(0, self.memory.dtype))

    def count(self, position: Term) -> Value:
        """Adds 1 there for each element, and gives each what the cell held before."""
        new, indices = self.new, self.indices(position)
        one, axes = new.const(1, self.memory.dtype), ir.union_axes(indices)
        return new.emit(
            ir.Atomic("add", self.memory, indices, (one,), True, dtype=one.dtype, axes=axes, location=new.location)
        )


class Rooms:
    """Those of one program, with the new axes and the tile sizes that they take.

    Args:
        are_reused: Whether rooms for the same use and shape are one.
        has_shared: Whether the target has shared memory. If not, every room lies in scratch.
    """

    def __init__(self, program: ir.Program, are_reused: bool, has_shared: bool = True) -> None:
        self._program, self._are_reused, self._has_shared = program, are_reused, has_shared
        self.host = host_of(program)[0]
        self._sizes: dict[Axis, int] = {}
        self._memories: dict[Hashable, ir.Memory] = {}
        axes = (*ir.union_axes(ir.nodes_of(program, Value)), *ir.tile_levels(program))
        self._orders = itertools.count(1 + max((axis.order for axis in axes), default=0))

    def axis(self, name: str, size: int | None = None, is_whole: bool = False) -> Axis:
        return Axis(name, next(self._orders), size, self.host.const(size) if size and is_whole else None)

    def twin(self, axis: Axis) -> Axis:
        """Of a whole axis."""
        return replace(axis, order=next(self._orders))

    def size(self, axis: Axis) -> int | None:
        return axis.size or self._sizes.get(axis)

    def pin(self, axis: Axis, size: int) -> int:
        """Gives a tile this size, unless it has one."""
        return axis.size or self._sizes.setdefault(axis, size)

    def pin_beside(self, axes: Iterable[Axis], cells: int | None) -> None:
        """Fixes the open tiles among `axes`, for a tile that has so many `cells` besides. None is very many."""
        sizes = [self.size(axis) or (_CELLS_OF_A_TILE if axis.extent else 1) for axis in axes]
        left = _CELLS_OF_A_TILE // max(math.prod(sizes) * (cells or _CELLS_OF_A_TILE), 1)
        for axis in sorted(axes, key=lambda axis: -axis.order):
            if not (self.size(axis) or axis.extent):
                left //= self.pin(axis, min(1 << max(left.bit_length() - 1, 0), _WIDEST))

    def room(self, new: Builder, dtype: DType, axes: Sequence[Axis], along: Axis, use: object) -> Room:
        """For a tile whose `axes` lie in this order. It holds until another is made for the same `use`."""
        if not along.extent:
            self.pin(along, _WIDEST)
        self.pin_beside([axis for axis in axes if axis is not along], self.size(along))
        sizes = (self.size(axis) or axis.most for axis in axes)
        extents = tuple(
            self.host.const(size or 0) if size or not axis.extent else axis.extent
            for axis, size in zip(axes, sizes, strict=True)
        )
        key = dtype, extents, use if self._are_reused else object()
        if memory := self._memories.get(key) or self._shared(dtype, extents, new.location):
            return Room(new, self._memories.setdefault(key, memory), (), tuple(axes), along)
        levels = self._program.grid.levels
        if len(levels) + len(extents) > ir.MAX_RANK:
            message = f"this tile and its grid have over {ir.MAX_RANK} axes between them"
            raise KernelError(message, new.location, "merge some")
        pairs = [(each, self.pin(each.axis, _WIDEST // 8) if isinstance(each, ir.Tiles) else None) for each in levels]
        counts = (step_count(self.host, *pair) for pair in pairs)
        scratch = replace(scratch_like("tile", dtype, (*counts, *extents), new.location), is_room=True)
        self.host.emit(ir.Allocate(scratch, location=new.location))
        return Room(new, scratch, tuple(step_number(new, *pair) for pair in pairs), tuple(axes), along)

    def reader(self, new: Builder, value: Value, axis: Axis, use: object) -> Reader:
        """Out of range it gives any number."""
        if is_repeatable(value, axis):
            return lambda position: at(new, value, axis, position, is_inside=True)
        kept = self.room(new, value.dtype, value.axes, axis, use)
        kept.store(Line(new, axis).positions, value)
        return kept.load

    def _shared(self, dtype: DType, extents: tuple[Value, ...], location: ir.Location) -> ir.Shared | None:
        sizes = tuple(size for size in map(ir.constant, extents) if size is not None)
        if len(sizes) < len(extents) or not self._has_shared:
            return None
        made = ir.Shared("tile", dtype, ir.Mode.INOUT, sizes, extents, location, is_room=True)
        held = (*self._memories.values(), made)
        taken = sum(each.dtype.bytes * math.prod(ir.constant(size) or 0 for size in each.extents) for each in held)
        return made if taken <= _MOST_SHARED_BYTES else None

    def steps(self, grid: ir.Grid) -> list[ir.Node]:
        """The host's steps that run this grid in place of the program's, written with that program's arguments."""
        program, host = self._program, self.host
        (sized,) = ir.Clone({axis: replace(axis, size=size) for axis, size in self._sizes.items()}).block([grid])
        assert isinstance(sized, ir.Grid)
        scalars = (node for node in host.nodes if isinstance(node, Value) and node not in program.prelude)
        return [*host.nodes, make_launch(program, sized, (*program.prelude, *scalars), keeps=program.operands)]
