"""Makes arguments for a kernel that comes with none."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tilewheel as tw
from tilewheel import ir
from tilewheel.checking.case import Case, Data
from tilewheel.checking.survey import IndexUses, index_uses
from tilewheel.language import Parameter, Signature, Variant


def with_extents(signature: Signature, variant: Variant, cells: int, least: int = 1) -> Variant:
    """`variant` with an extent for each open Dim. They differ, and give operands of about `cells` elements."""
    rank = max((len(parameter.shape or ()) for parameter in signature.parameters), default=1)
    side = max(round(cells ** (1 / max(rank, 1))), least)
    open_dims = enumerate(dim for dim in signature.dims if dim.name not in variant)
    return {**variant, **{dim.name: min(side + place % 4, dim.at_most or ir.MAX_EXTENT) for place, dim in open_dims}}


def cells_for(sequence: ir.Sequence, usual: int) -> int:
    """The size of operands. A sample integer is about as large as an extent, and so is a loop that it bounds."""
    return int(usual**0.7) if index_uses(sequence).bounds else usual


@dataclass(frozen=True)
class Sample:
    """A call with random floats, integers that may be indices, and scalars at their defaults where they have any."""

    kernel: tw.Kernel
    sized: Variant
    uses: IndexUses
    values: Mapping[str, ir.Number] = field(default_factory=dict)
    """Scalars, and operands to fill with one number."""
    is_positive: bool = False
    """Whether floats are, as a logarithm needs."""
    first_integer: int = 3
    """That of the first integer scalar. Each later one is larger, so that a range between two is not empty."""
    shrink: int = 1
    """By how much to divide the range of operands from which indices are worked out."""

    @property
    def extents(self) -> dict[str, int]:
        return {name: value for name, value in self.sized.items() if isinstance(value, int)}

    @property
    def has_room(self) -> bool:
        """Whether the indices of its scattered stores can be distinct."""
        scattering = (each for each in self.kernel.signature.parameters if each.name in self.uses.scattering)
        return all(math.prod(map(self._length, each.shape or ())) <= self._limit(each.name) for each in scattering)

    def case(self) -> Case:
        kernel, label = self.kernel, ir.variant_text(self.sized)
        return Case(f"{kernel.__name__}({label})", kernel.__name__, kernel, self._arguments, tw.interpret(kernel))

    def with_valid_indices(self, run: Callable[[Case], object]) -> Sample:
        """With loaded integers small enough that `run` raises no IndexError. If none are, it raises the first."""
        sample, first = self, None
        while True:
            try:
                run(sample.case())
                return sample
            except IndexError as error:
                first = first or error
                if all(sample._limit(name) == 1 for name in self.uses.indices - self.values.keys()):
                    raise first from None
            sample = dataclasses.replace(sample, shrink=sample.shrink * 2)

    def _length(self, extent: ir.Extent) -> int:
        return max(ir.evaluate_extent(extent, self.extents) or 0, 0)

    def _limit(self, name: str) -> int:
        every = [extent for parameter in self.kernel.signature.parameters for extent in parameter.shape or ()]
        lengths = [self._length(extent) for extent in self.uses.extents.get(name, ())]
        return max(min(lengths, default=max(map(self._length, every), default=1)) // self.shrink, 1)

    def _arguments(self, data: Data) -> list[Any]:
        arguments: list[Any] = []
        integer = self.first_integer
        for parameter in self.kernel.signature.parameters:
            if not parameter.is_in(self.sized):
                flag = self.sized[parameter.name]
                arguments.append(flag.value if parameter.flag and isinstance(flag, ir.Flag) else None)
                continue
            dtype, value = parameter.dtype_in(self.sized), self.values.get(parameter.name, parameter.default)
            if parameter.shape is not None:
                arguments.append(self._operand(data, parameter, dtype, value))
                continue
            if value is None and dtype.is_integer:
                value, integer = integer, integer + 2
            elif value is None:
                value = 0.75 if dtype.is_float else True
            arguments.append(value)
        return arguments

    def _operand(self, data: Data, parameter: Parameter, dtype: ir.DType, value: ir.Number | None) -> ir.Array:
        """An `Out` is filled too, so that a store which is missed or stray shows."""
        name, shape = parameter.name, [self._length(extent) for extent in parameter.shape or ()]
        if value is not None:
            try:
                return np.full(shape, value, dtype.numpy)
            except OverflowError as error:
                raise tw.ConfigError(f"the value {value} does not fit `{name}`: {error}") from error
        if parameter.mode.adds:
            return np.zeros(shape, dtype.numpy)
        if dtype.is_float:
            floats = data.floats(*shape, dtype=tw.f64)
            return np.asarray(abs(floats) + 0.125 if self.is_positive else floats).astype(dtype.numpy)
        numbers = data.random.permutation(count := math.prod(shape))
        if dtype is ir.boolean:
            numbers = (numbers + 1) % 2
        elif name in self.uses.indices | self.uses.bounds:
            # Distinct where there is room, as a scatter needs.
            limit = min(self._limit(name), int(dtype.max) + 1)
            numbers = data.random.permutation(limit)[:count] if count <= limit else numbers % limit
            numbers = np.sort(numbers) if name in self.uses.bounds else numbers
        return np.asarray(numbers.reshape(shape)).astype(dtype.numpy)
