"""Loads and stores as operations on the tensor that is a memory's contents.

An index that is linear in dimensions of its own selects a window, by slices and reshapes. The other indices are
merged into one, for a gather or a scatter. Out of range, that one points at a spare row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilewheel.ir import i32

from tilewheel_dm.graph import (
    RESHAPE,
    Argument,
    Dimension,
    Dims,
    Gather,
    Linear,
    Scatter,
    Tensor,
    swapped,
    union,
    without,
)
from tilewheel_dm.lowering.reductions import total
from tilewheel_dm.lowering.vector import Engine

Forms = Mapping[Dimension, Linear]
Change = Callable[[Tensor], Tensor]


def window_forms(dims: Dims, indices: Sequence[Tensor], avoided: Iterable[Dimension] = ()) -> Forms:
    """The dimensions of a memory that are read as windows. No such window uses one of `avoided`."""
    pairs = dict(zip(dims, indices, strict=True))
    forms = {dim: index.linear for dim, index in pairs.items() if index.linear and _is_window(index.linear, dim)}
    while True:
        used = set(avoided).union(*(index.dims for dim, index in pairs.items() if dim not in forms))
        kept = {}
        for dim, form in forms.items():
            if used.isdisjoint(dict(form.terms)):
                kept[dim] = form
                used.update(dict(form.terms))
        if len(kept) == len(forms):
            return forms
        forms = kept


def _is_window(form: Linear, along: Dimension) -> bool:
    """Whether each term steps over all that the smaller ones reach, and the window is not mostly padding."""
    reach = 0
    for dim, coefficient in reversed(form.terms):
        if coefficient <= reach:
            return False
        reach += coefficient * (dim.size - 1)
    return len(form.terms) == 0 or form.terms[0][1] <= along.size


class _Lens:
    """Takes a window of a tensor step by step, and remembers how to put a changed one back."""

    def __init__(self, do: Engine, tensor: Tensor, fill: Tensor) -> None:
        self.do, self.tensor, self.fill = do, tensor, fill
        self._undoings: list[Change] = []

    def window(self, along: Dimension, offset: int, size: int) -> Dimension:
        whole, to = self.tensor, self.do.resized(along, size)
        self.tensor = self.do.window(whole, along, offset, to, self.fill)
        self._undoings.append(lambda part: self.do.put_window(whole, along, offset, part))
        return to

    def add_spare_row(self, along: Dimension, is_read: bool) -> Dimension:
        """One that is only written may be that of the scatter before. The vendor's compiler fails to replace it."""
        whole, to = self.tensor, self.window(along, 0, along.size + 1)
        if not is_read:
            self.tensor = self.do.uncropped(whole, along, to) or self.tensor
        return to

    def move(self, how: Callable[[Tensor, Dims], Tensor], dims: Dims) -> None:
        before = self.tensor.dims
        self.tensor = how(self.tensor, dims)
        self._undoings.append(lambda part: how(part, before))

    def focus(self, forms: Forms) -> None:
        """Leaves the dimensions of each form's terms in place of the dimension that it indexes."""
        while forms:
            splits: dict[Dimension, Dims] = {}
            inner_forms: dict[Dimension, Linear] = {}
            for along, form in forms.items():
                if not form.terms:
                    splits[self.window(along, form.offset, 1)] = ()
                    continue
                (dim, stride), *rest = form.terms
                reach = sum(coefficient * (each.size - 1) for each, coefficient in rest)
                shift = form.offset % stride if form.offset % stride + reach < stride else 0
                window = self.window(along, form.offset - shift, stride * dim.size)
                splits[window] = (dim,)
                if stride > 1:
                    is_plain = [(each.size, coefficient) for each, coefficient in rest] == [(stride, 1)]
                    inner = rest[0][0] if is_plain else Dimension(along.name, stride)
                    splits[window] += (inner,)
                    inner_forms |= {} if is_plain else {inner: Linear(tuple(rest), shift)}
            self.move(self.do.reshape, union(*(splits.get(dim, (dim,)) for dim in self.tensor.dims)))
            forms = inner_forms

    def merge(self, indirect: Dims) -> Dimension:
        """Makes `indirect` into one leading dimension."""
        rows = without(self.tensor.dims, indirect)
        flat = self.do.resized(indirect[0], math.prod(dim.size for dim in indirect))
        self.move(self.do.arrange, (*indirect, *rows))
        self.move(self.do.reshape, (flat, *rows))
        return flat

    def put_back(self, part: Tensor) -> Tensor:
        part = self.do.arrange(part, self.tensor.dims, self.tensor.dtype)
        for undo in reversed(self._undoings):
            part = undo(part)
        return part


def _flat_index(lens: _Lens, indices: Mapping[Dimension, Tensor], mask: Tensor, is_read: bool) -> tuple[Tensor, Dims]:
    """One index for all of `indices`, and the dimensions that it runs over. Adds the spare row if it is needed."""
    do, flat, dims = lens.do, lens.do.value(0), tuple(indices)
    conditions = [mask]
    for dim, index in indices.items():
        conditions += [do.compare(index, ">=", 0), do.compare(index, "<", dim.size)]
        flat = do("add", do("mul", flat, dim.size), index)
    is_inside, spare = do.every(conditions), math.prod(dim.size for dim in dims)
    if is_inside.constant == 1:
        return do.arrange(flat, flat.dims, i32), dims
    dims = (lens.add_spare_row(dims[0], is_read), *dims[1:])
    source = flat.args[0] if flat.op == RESHAPE else flat
    if isinstance(source.op, Argument) and source.dtype is i32 and len(dims) == 1 and mask.constant == 1:
        # The launcher has these indices in hand as it copies them, which saves a pass through the chip.
        return do.reshape(do.make(Argument(source.op.name, spare), (), source.dims, i32), flat.dims), dims
    guarded = do.where(is_inside, flat, spare)
    return do.arrange(guarded, guarded.dims, i32), dims


def read(do: Engine, contents: Tensor, indices: Sequence[Tensor], fill: Tensor) -> Tensor:
    lens, forms = _Lens(do, contents, fill), window_forms(contents.dims, indices)
    indirect = {dim: index for dim, index in zip(contents.dims, indices, strict=True) if dim not in forms}
    flat, merged = _flat_index(lens, indirect, do.value(1), is_read=True)
    lens.focus(forms)
    steps = [dim for dim in lens.tensor.dims if any(dim in index.steps for index in indices)]
    for step in sorted(steps, key=lambda step: step.depth):
        lens.tensor = do.pick(lens.tensor, step)
    if not indirect or lens.tensor.constant is not None:
        return do.value(lens.tensor)
    along = lens.merge(merged)
    table = lens.tensor
    if rows := table.dims[1:]:
        return do.make(Gather(), [table, flat], (*flat.dims, *rows), table.dtype)
    # The vendor's compiler gathers only rows of two elements or more.
    twice = Dimension("twice", 2)
    pairs = do.make(Gather(), [do.arrange(table, (along, twice)), flat], (*flat.dims, twice), table.dtype)
    return do.reshape(do.slice(pairs, twice, 0, do.resized(twice, 1)), flat.dims)


def write(do: Engine, contents: Tensor, indices: Sequence[Tensor], value: Tensor, mask: Tensor, adds: bool) -> Tensor:
    """The contents after a store. `value` and `mask` have no dimension that the indices lack."""
    lens = _Lens(do, contents, do.constant(0, contents.dtype))
    steps = union(*(index.steps for index in indices))
    forms = window_forms(contents.dims, indices, steps)
    if len(forms) == len(indices):
        lens.focus(forms)
        return lens.put_back(do.where(mask, do("add", lens.tensor, value) if adds else value, lens.tensor))
    forms = window_forms(contents.dims, indices, (*steps, *mask.dims))
    indirect = {dim: index for dim, index in zip(contents.dims, indices, strict=True) if dim not in forms}
    flat, merged = _flat_index(lens, indirect, mask, is_read=False)
    lens.focus(forms)
    along = lens.merge(merged)
    table = lens.tensor
    lanes = union(flat.dims, *(index.dims for index in indirect.values()))
    if adds:
        # The chip's scatter cannot add, so each row sums the values that name it.
        named = do.where(do.compare(flat, "==", do.ramp(along)), value, do.constant(0, value.dtype))
        return lens.put_back(do("add", table, total(do, named, lanes)))
    lanes = lanes or (Dimension("one", 1),)
    rows = do.arrange(value, swapped(table.dims, along, *lanes), table.dtype)
    return lens.put_back(do.make(Scatter(), [rows, do.arrange(flat, lanes), table], table.dims, table.dtype))
