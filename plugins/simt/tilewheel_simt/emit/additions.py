"""`+=` to `Accumulate` operands, and to `Exclusive` ones, which a block makes in grid order."""

from __future__ import annotations

from tilewheel import analysis, ir

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit import combining, memory
from tilewheel_simt.emit.cells import Cells
from tilewheel_simt.emit.exchange import shuffled
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import THREAD, Bit, Layout, Position, SharedTile, Tile, log2, owner_conditions
from tilewheel_simt.schedule.tiling import serial_axes
from tilewheel_simt.variants.levels import ordered_levels

_MOST_GATHERED_BITS, _MOST_MERGED_BITS = 6, 3


def add(emitter: Values, node: ir.Store) -> None:
    if node.memory.mode is ir.Mode.EXCLUSIVE:
        _add_exclusively(emitter, node)
    elif not _gather(emitter, node, layout := memory.layout_for(emitter, node, [node.value])):
        if lanes := _meeting_lanes(emitter, node, layout):
            _add_merged(emitter, node, layout, lanes)
        else:
            memory.store(emitter, node)


def _meeting_lanes(emitter: Values, node: ir.Store, layout: Layout) -> list[int]:
    """The bits of a lane's number along which only a loaded index tells cells apart."""
    keys = [index for index in node.indices if index.axes]
    is_scattered = node.memory in emitter.tables or (len(keys) == 1 and keys[0] in emitter.plan.scatters.get(node, ()))
    if not is_scattered or node.memory.dtype.bits < 32 or emitter.schedule.products:
        return []
    return [place for place, bit in enumerate(layout[:_MOST_MERGED_BITS]) if bit]


def _add_merged(emitter: Values, node: ir.Store, layout: Layout, lanes: list[int]) -> None:
    """Neighbouring lanes with one index add once, since sorted indices would otherwise queue for each cell."""
    dtype = node.memory.dtype
    cells, value = Cells(emitter, node, layout, widest=1), emitter.tile(node.value, layout)
    index = next(tile for tile, index in zip(cells.indices, node.indices, strict=True) if index.axes)
    has_table = node.memory in emitter.tables
    with emitter.each(cells.starts, cells.base, braced=True) as at:
        key = combining.key_of(cells, at) if has_table else f"(i32){index.at(at)}"
        emitter.assign("i32 key", f"{all_of(cells.conditions(at)) or 'true'} ? {key} : -1")
        emitter.assign(f"{emitter.dialect.type(dtype)} term", value.at(at))
        for mask in (str(1 << place) for place in lanes):
            with emitter.braces():
                emitter.assign("const bool is_same", f"{shuffled(emitter, ir.i32, 'key', mask)} == key")
                emitter.assign(f"const {emitter.dialect.type(dtype)} other", shuffled(emitter, dtype, "term", mask))
                emitter.line(f"if (is_same) term = {emitter.dialect.operation('add', dtype, ['term', 'other'])};")
                emitter.line(f"if (is_same && ({THREAD} & {mask})) key = -1;")
        with emitter.when(["key >= 0", *cells.owner]):
            direct_add = memory.spelled_atomic(emitter, "add", cells, at, ["term"])
            if has_table:
                combining.add_or(emitter, node.memory, direct_add)
            else:
                emitter.line(f"{direct_add};")


def _add_exclusively(emitter: Values, node: ir.Store) -> None:
    dtype, repeats = node.memory.dtype, serial_axes(node)
    if emitter.in_threads or (repeats and not dtype.is_float):
        memory.store(emitter, node)
    elif repeats:
        # One thread takes all the positions that may share a cell, one after another.
        layout = emitter.schedule.blocked([axis for axis in ir.union_axes(node.indices) if axis not in repeats])
        cells, value = Cells(emitter, node, layout, widest=1), emitter.tile(node.value, layout)
        with (
            emitter.when(cells.owner),
            emitter.each(cells.starts, cells.base) as at,
            emitter.when(cells.conditions(at)),
        ):
            old = Tile(dtype, lambda at: f"({cells.line(at)})")
            emitter.assign(cells.line(at), _sum(emitter, old, value).at(at))
    elif not _gather(emitter, node, layout := memory.layout_for(emitter, node, [node.value])):
        _add_in_memory(emitter, node, layout)


def _sum(emitter: Values, *terms: Tile) -> Tile:
    dialect, dtype, wide = emitter.dialect, terms[0].dtype, ir.widen(terms[0].dtype)

    def total(at: Position) -> str:
        widened = [dialect.cast(term.at(at), dtype, wide) for term in terms]
        return dialect.cast(dialect.operation("add", wide, widened), wide, dtype)

    return Tile(dtype, total)


def _gather(emitter: Values, node: ir.Store, layout: Layout) -> bool:
    """If every instance of the block adds to the same few cells, their sum waits in registers for `add_gathered`."""
    loop, axes = emitter.ordered_loop, ir.union_axes(node.indices)
    if not (loop and node in loop.steady and len(emitter.registers(axes, layout)) <= _MOST_GATHERED_BITS):
        return False
    value = emitter.tile(node.value, layout)
    with emitter.into(loop.before):
        total = emitter.copy(f"{node.memory.name}_sum", emitter.constant(0, value.dtype), axes, layout)
    emitter.fill(total, _sum(emitter, total, value), axes, layout)
    loop.sums[node] = layout, total
    _note_assigned(emitter, node)
    return True


def add_gathered(emitter: Values, node: ir.Store, layout: Layout, total: Tile) -> None:
    """After the block's last instance."""
    emitter.block(ir.needed(emitter.program.grid.body, [*node.indices]))
    if has_teams := emitter.schedule.teams > 1:
        _join_teams(emitter, total, emitter.registers(ir.union_axes(node.indices), layout))
    with emitter.when(["team == 0"] * has_teams):
        memory.write(emitter, node, layout, total, is_atomic=node.memory.mode is ir.Mode.ACCUMULATE)


def _join_teams(emitter: Values, total: Tile, registers: tuple[Bit, ...]) -> None:
    """Sums their tiles into the first one's, half of them into the other half at a time."""
    threads, barrier = emitter.schedule.threads, emitter.dialect.barrier
    cell = ir.Axis("thread", 0)
    room = emitter.keep(
        SharedTile(total.dtype, tuple((cell, i) for i in range(log2(threads * emitter.schedule.teams))), ())
    )
    other = Tile(total.dtype, lambda _: f"{room.pointer}[thread_position + half_count * {threads}]")
    halving = f"for (u32 half_count = {emitter.schedule.teams // 2}; half_count; half_count /= 2)"
    with emitter.each(registers, {}) as at, emitter.braces(halving):
        for line in (barrier, f"{room.pointer}[thread_position] = {total.at(at)};", barrier):
            emitter.line(line)
        emitter.line(f"if (team < half_count) {total.at(at)} = {_sum(emitter, total, other).at(at)};")


def _add_in_memory(emitter: Values, node: ir.Store, layout: Layout) -> None:
    """To cells that no other block touches."""
    value, loop = emitter.tile(node.value, layout), emitter.ordered_loop
    assert loop
    if not (value.dtype in (ir.f32, ir.i32, ir.u32) and emitter.schedule.products):
        # A thread that holds a copy would race with the owner's write.
        with emitter.when(owner_conditions(layout)):
            memory.write(emitter, node, layout, _sum(emitter, memory.read(emitter, node, layout, "old", None), value))
        return
    # An atomic does not wait for the old value, and a product's result leaves no registers to load it into.
    with emitter.when([loop.is_first] * (node in loop.steady)):
        if node in loop.steady:
            memory.write(emitter, node, layout, value)
            emitter.line("} else {")
            _note_assigned(emitter, node)
        memory.write(emitter, node, layout, value, is_atomic=True)


def _note_assigned(emitter: Values, node: ir.Store) -> None:
    ordered = ordered_levels(emitter.program)
    if emitter.ordered_loop and analysis.covers(node, [x for x in emitter.program.grid.levels if x not in ordered]):
        emitter.ordered_loop.assigned.add(node.memory)
