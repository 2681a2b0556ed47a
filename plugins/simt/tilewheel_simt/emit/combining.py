"""A table in shared memory, in which a block sums its adds to the first cells that it meets.

A popular cell nearly always finds a slot, and then gets one add from the block. Otherwise its millions of adds would
queue for it, and lose their last bits to the total.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewheel import ir

from tilewheel_simt.dialect.spelling import Space
from tilewheel_simt.emit.cells import Cells, stride_name
from tilewheel_simt.emit.values import Table, Values
from tilewheel_simt.layout.bits import THREAD, Position, SharedTile

_SLOT_BITS = 10
_FREE = "-1"


@contextlib.contextmanager
def tables(emitter: Values) -> Iterator[None]:
    """Around a block's instances: empties the tables, and afterwards adds them to their operands."""
    memories, axis = emitter.schedule.case.combined, ir.Axis("slot", 0)
    bits = _SLOT_BITS - (len(memories) > 1)
    slots = f"for (i32 i = {THREAD}; i < {1 << bits}; i += {emitter.schedule.threads})"
    for memory in memories:
        forms = (
            SharedTile(dtype, tuple((axis, place) for place in range(bits)), ()) for dtype in (ir.i32, memory.dtype)
        )
        keys, sums = (emitter.keep(form).pointer for form in forms)
        emitter.tables[memory] = Table(keys, sums, bits)
        emitter.line(f"{slots} {keys}[i] = {_FREE}, {sums}[i] = 0;")
    if memories:
        emitter.barrier()
    yield
    if memories:
        emitter.barrier()
    for memory, table in emitter.tables.items():
        with emitter.braces(slots):
            emitter.assign("const i32 key", f"{table.keys}[i]")
            total = emitter.dialect.accumulate(memory.dtype, Space.GLOBAL, _cell(emitter, memory), f"{table.sums}[i]")
            emitter.line(f"if (key >= 0) {total};")


def key_of(cells: Cells, at: Position) -> str:
    """The cell's number in row-major order, if it is in range."""
    key, *others = (f"(i32){index.at(at)}" for index in cells.indices)
    for index, extent in zip(others, cells.memory.extents[1:], strict=True):
        key = f"({key} * {cells.emitter.scalar(extent)} + {index})"
    return key


def _cell(emitter: Values, memory: ir.Memory) -> str:
    """Where the cell with the number `key` is."""
    rest, terms = "key", []
    for dimension in reversed(range(len(memory.extents))):
        extent, stride = emitter.scalar(memory.extents[dimension]), stride_name(emitter.names, memory, dimension)
        terms.append(f"{rest} % {extent} * {stride}" if dimension else f"{rest} * {stride}")
        rest = f"{rest} / {extent}"
    return f"({' + '.join([emitter.names.of(memory), *terms])})"


def add_or(emitter: Values, memory: ir.Memory, direct_add: str) -> None:
    """Adds `term` in one of the two slots that `key` may have, or runs `direct_add` if others hold both."""
    table, dialect = emitter.tables[memory], emitter.dialect

    def at_slot(op: str, dtype: ir.DType, array: str, *args: str) -> str | None:
        return dialect.atomic(op, dtype, Space.SHARED, f"({array} + slot)", args)

    # Neighbouring keys get neighbouring slots, and multiples of a power of two still differ.
    mixed = f"key ^ key >> {table.bits} ^ key >> {2 * table.bits}"
    emitter.line(f"i32 slot = ({mixed}) & {(1 << table.bits) - 1};")
    emitter.line(f"i32 holder = {(holder := at_slot('load', ir.i32, table.keys))};")
    emitter.line(f"if (holder >= 0 && holder != key) slot ^= {1 << (table.bits - 1)}, holder = {holder};")
    emitter.line(f"if (holder < 0) holder = {at_slot('cas', ir.i32, table.keys, _FREE, 'key')};")
    emitter.line(f"if (holder < 0 || holder == key) {at_slot('add', memory.dtype, table.sums, 'term')};")
    emitter.line(f"else {direct_add};")
