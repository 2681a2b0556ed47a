"""A tuple or a NumPy array, read at an index that is known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewheel import ir
from tilewheel.frontend.limits import MAX_TABLE
from tilewheel.frontend.structures import are_alike, leaves, with_leaves
from tilewheel.frontend.values import NotConstant, Values, describe
from tilewheel.ir import Value, call
from tilewheel.passes.steps import scratch_like

_MOST_SELECTED = 32
"""A longer table of constants is written to scratch, ahead of the first phase."""


def look_up(values: Values, table: tuple[object, ...] | ir.Array, keys: Sequence[object]) -> object:
    new = values.builder
    indices = [values.integer(key, "an index into a table") for key in keys]
    shape = table.shape[: len(keys)] if isinstance(table, np.ndarray) else (len(table),)
    if len(shape) != len(keys) or not 0 < math.prod(shape) <= MAX_TABLE:
        hint = f"a table has 1 to {MAX_TABLE} entries, and takes an index for each of its first extents"
        raise NotConstant(f"a table of shape {shape} cannot be read at {len(keys)} run-time indices", hint=hint)
    flat = new.const(0)
    for index, extent in zip(indices, shape, strict=True):
        new.check_within(index, 0, extent, "this table")
        flat = new.value(index.to(ir.i32) + flat * extent)
    dtype = None
    if isinstance(table, np.ndarray):
        # NumPy's usual dtypes are no choice of the author's.
        dtype = next((each for each in ir.DTYPES if each.numpy == table.dtype and each not in (ir.f64, ir.i64)), None)
        table = table.reshape(-1, *table.shape[len(keys) :]).tolist()
    entries = [_plain(entry) for entry in table]
    if odd := [entry for entry in entries if not are_alike(entry, entries[0])]:
        raise NotConstant(f"a table holds numbers, or tuples of one length, and this holds {describe(odd[0])}")
    columns = zip(*map(leaves, entries), strict=True)
    return with_leaves(entries[0], iter([_entry(values, column, flat, dtype) for column in columns]))


def _plain(entry: object) -> object:
    if isinstance(entry, list) or type(entry) is tuple:
        return tuple(map(_plain, entry))
    return entry.item() if isinstance(entry, np.generic) else entry


def _entry(values: Values, column: Sequence[object], index: Value, dtype: ir.DType | None) -> Value:
    new = values.builder
    operands = [
        values.to(each.number, each.dtype) if isinstance(each, ir.TypedNumber) else values.operand(each)
        for each in column
    ]
    numbers = [operand for operand in operands if not isinstance(operand, Value)]
    is_long = len(operands) > _MOST_SELECTED and len(numbers) == len(operands)
    own = dtype or values.shared_dtype(operands)
    if dtype is None and len(numbers) == len(operands) and own is ir.i32:
        fitting = (
            each for each in (own, ir.u32, ir.i64, ir.u64) if each.min <= min(numbers) <= max(numbers) <= each.max
        )
        own = next(fitting, own)
    if dtype is None and is_long and own is ir.f32 and values.has_f64:
        own = ir.f64
    entries = [values.to(operand, own) if dtype else values.typed(operand, own) for operand in operands]
    if not is_long:
        return _selected(new, entries, index)
    if (key := (own, *map(repr, numbers))) not in new.tables:
        new.tables[key] = _written(values, entries)
    return new.load(new.tables[key], index, fill=new.const(0, own))


def _selected(new: ir.Builder, entries: Sequence[Value], index: Value) -> Value:
    for bit in range((len(entries) - 1).bit_length()):
        is_set = call("ne", index & 1 << bit, 0)
        pairs = zip(entries[::2], (*entries[1::2], entries[-1]), strict=False)
        entries = [even if even is odd else new.map("where", is_set, odd, even) for even, odd in pairs]
    return new.broadcast(entries[0], index.axes)


def _written(values: Values, entries: Sequence[Value]) -> ir.Scratch:
    new = values.builder
    memory = scratch_like("table", entries[0].dtype, [new.const(len(entries))], new.location)
    with new.inside() as scope:
        for place, entry in enumerate(entries):
            new.store(memory, [place], entry)
    steps = ir.Allocate(memory, location=new.location), ir.Grid((), tuple(scope.nodes), location=new.location)
    new.scopes[0].nodes[:0] = steps
    return memory
