"""Makes tensors, each only once, and the operations that move them without arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from tilewheel.ir import DType, Location, Number, i32

from tilewheel_dm.graph import (
    CONCAT,
    RESHAPE,
    TRANSMUTE,
    Argument,
    Broadcast,
    Commit,
    Constant,
    Dimension,
    Dims,
    Linear,
    Operation,
    Pick,
    Ramp,
    Repeat,
    Slice,
    Tensor,
    among,
    swapped,
    union,
    without,
)


class Shapes:
    def __init__(self, location: Location) -> None:
        self.location = location
        """The source line that new tensors point to."""
        self._made: dict[object, Tensor] = {}
        self._sized: dict[tuple[Dimension, int], Dimension] = {}
        self._serials = itertools.count()

    def make(
        self,
        op: Operation,
        args: Sequence[Tensor],
        dims: Dims,
        dtype: DType,
        bounds: tuple[int, int] | None = None,
        linear: Linear | None = None,
        within: Iterable[Dimension] = (),
    ) -> Tensor:
        key = (op, *args, dims, dtype)
        if key not in self._made:
            steps = frozenset(within).union(*(arg.steps for arg in args))
            steps -= {op.step} if isinstance(op, Repeat) else set()
            bounds = bounds or ((0, 0) if dtype.is_float else (int(dtype.min), int(dtype.max)))
            serial = next(self._serials)
            self._made[key] = Tensor(op, tuple(args), dims, dtype, steps, serial, self.location, bounds, linear)
        return self._made[key]

    def resized(self, dim: Dimension, size: int) -> Dimension:
        """The same dimension each time, so that equal windows are one tensor."""
        return dim if size == dim.size else self._sized.setdefault((dim, size), Dimension(dim.name, size))

    def constant(self, value: Number, dtype: DType = i32, dims: Dims = ()) -> Tensor:
        with np.errstate(all="ignore"):
            bits = int(np.asarray(value).astype(dtype.numpy).view(f"i{dtype.bytes}"))
        if dtype.is_float:
            return self.make(Constant(bits), (), dims, dtype)
        return self.make(Constant(bits), (), dims, dtype, (bits, bits), Linear((), bits))

    def ramp(self, dim: Dimension) -> Tensor:
        return self.make(Ramp(), (), (dim,), i32, (0, dim.size - 1), Linear(((dim, 1),)))

    def pick(self, tensor: Tensor, step: Dimension) -> Tensor:
        dims = without(tensor.dims, [step])
        if tensor.constant is not None:
            return self.constant(tensor.constant, tensor.dtype, dims)
        return self.make(Pick(step), [tensor], dims, tensor.dtype, tensor.bounds, tensor.linear, [step])

    def reshape(self, tensor: Tensor, dims: Dims) -> Tensor:
        if tensor.constant is not None:
            return self.constant(tensor.constant, tensor.dtype, dims)
        source = tensor.args[0] if tensor.op == RESHAPE else tensor
        return source if source.dims == dims else self.make(RESHAPE, [source], dims, source.dtype, source.bounds)

    def transmute(self, tensor: Tensor, dtype: DType) -> Tensor:
        if isinstance(tensor.op, Constant):
            value = np.asarray(tensor.op.bits, f"i{dtype.bytes}").view(dtype.numpy)
            return self.constant(float(value) if dtype.is_float else int(value), dtype, tensor.dims)
        return tensor if tensor.dtype is dtype else self.make(TRANSMUTE, [tensor], tensor.dims, dtype)

    def arrange(self, tensor: Tensor, dims: Dims, dtype: DType | None = None) -> Tensor:
        """`tensor` along exactly `dims`, and rounded or wrapped to `dtype`, which is of its own kind."""
        dtype = dtype or tensor.dtype
        if tensor.constant is not None:
            return self.constant(tensor.constant, dtype, dims)
        own = among(dims, tensor.dims)
        assert len(own) == len(tensor.dims), "a dimension cannot be dropped"
        if (own, dtype) != (tensor.dims, tensor.dtype):
            if tensor.op == Commit() and tensor.dtype is tensor.args[0].dtype:
                return self.arrange(tensor.args[0], dims, dtype)
            tensor = self.make(Commit(), [tensor], own, dtype, tensor.bounds if dtype.bits == 32 else None)
        return tensor if own == dims else self.make(Broadcast(), [tensor], dims, dtype, tensor.bounds)

    def spread(self, tensor: Tensor, dims: Iterable[Dimension]) -> Tensor:
        return self.arrange(tensor, union(without(dims, tensor.dims), tensor.dims))

    def copy(self, tensor: Tensor, dims: Dims, dtype: DType, within: Iterable[Dimension] = ()) -> Tensor:
        """As `arrange`, but with storage of its own."""
        source = self.spread(tensor, dims)
        return self.make(Commit(next(self._serials)), [source], dims, dtype, within=within)

    def slice(self, tensor: Tensor, along: Dimension, offset: int, to: Dimension) -> Tensor:
        dims, place = swapped(tensor.dims, along, to), tensor.dims.index(along)
        if to.size == along.size:
            return self.reshape(tensor, dims)
        if tensor.constant is not None:
            return self.constant(tensor.constant, tensor.dtype, dims)
        if tensor.op == CONCAT and all(arg.dims[place] is not along for arg in tensor.args):
            parts = []
            for arg in tensor.args:
                parts += self.part(arg, arg.dims[place], offset, offset + to.size)
                offset -= arg.shape[place]
            return self.concat(parts, dims, place)
        return self.make(Slice(along, offset), [tensor], dims, tensor.dtype, tensor.bounds)

    def part(self, tensor: Tensor, along: Dimension, start: int, stop: int) -> list[Tensor]:
        """What `tensor` has from `start` to `stop`, if anything."""
        start, stop = max(start, 0), min(stop, along.size)
        return [self.slice(tensor, along, start, self.resized(along, stop - start))] if start < stop else []

    def concat(self, parts: Sequence[Tensor], dims: Dims, place: int) -> Tensor:
        first = parts[0]
        if len(parts) == 1:
            return self.reshape(first, dims)
        if isinstance(first.op, Argument) and all(part.op == Constant(0) for part in parts[1:]):
            return self.make(first.op, (), dims, first.dtype)
        parts = [self.reshape(part, swapped(dims, dims[place], part.dims[place])) for part in parts]
        return self.make(CONCAT, parts, dims, first.dtype)

    def window(self, tensor: Tensor, along: Dimension, offset: int, to: Dimension, fill: Tensor) -> Tensor:
        """As `slice`, with `fill` where it reaches outside."""

        def margin(size: int) -> list[Tensor]:
            dims = swapped(tensor.dims, along, self.resized(along, min(size, to.size)))
            return [self.arrange(fill, dims, tensor.dtype)] if size > 0 else []

        stop = offset + to.size
        parts = [*margin(-offset), *self.part(tensor, along, offset, stop), *margin(stop - along.size)]
        return self.concat(parts, swapped(tensor.dims, along, to), tensor.dims.index(along))

    def uncropped(self, tensor: Tensor, along: Dimension, to: Dimension) -> Tensor | None:
        """What `tensor` is the start of, if that is as long as `to`."""
        source, dims = tensor.args[0] if tensor.op == RESHAPE else tensor, swapped(tensor.dims, along, to)
        is_start = isinstance(source.op, Slice) and source.op.offset == 0 and source.shape == tensor.shape
        fits = is_start and source.args[0].shape == tuple(dim.size for dim in dims)
        return self.reshape(source.args[0], dims) if fits else None

    def put_window(self, tensor: Tensor, along: Dimension, offset: int, window: Tensor) -> Tensor:
        """`tensor` with what `window` took replaced."""
        place = tensor.dims.index(along)
        parts = [
            *self.part(tensor, along, 0, offset),
            *self.part(window, window.dims[place], -offset, along.size - offset),
            *self.part(tensor, along, offset + window.shape[place], along.size),
        ]
        return self.concat(parts, tensor.dims, place)
