"""A tile at other positions, through shared memory; and the order of its keys, by a bitonic network in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.ir import bare

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.exchange import partners
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Bit, Layout, Position, Tile, counted, gather, thread_position


def take(emitter: Values, node: ir.Take) -> None:
    """Only the position's low bits are read, so any is safe."""
    layout, origin = emitter.placement.working(node).layout, emitter.placement.layout(node.source)
    source, position = emitter.tile(node.source, origin), emitter.tile(node.position, layout)
    result, place = emitter.declare(node.name or "taken", node.dtype, node.axes, layout), emitter.names.fresh("place")
    with (
        emitter.staged(source, node.source.axes, origin, layout) as (room, piece),
        emitter.each(emitter.registers(node.axes, layout), thread_position(layout), braced=True) as at,
    ):
        emitter.assign(f"const i32 {place}", position.at(at))
        there = {**at, **counted(emitter.schedule.bits([node.over]), place)}
        with emitter.when([f"{gather([there[bit]])} == {gather([piece[bit]])}" for bit in piece]):
            emitter.assign(result.at(at), f"{room.pointer}[{bare(room.offset(there))}]")
    emitter.bind(node, layout, result)


def sort(emitter: Values, node: ir.Sort) -> None:
    """An entry is a key and its position, so none tie. Those past the end of the tile have the largest key."""
    assert node.ranks is node.over
    layout, axis, dialect = emitter.placement.working(node).layout, node.over, emitter.dialect
    keys, inside, bits = emitter.tile(node.keys, layout), emitter.inside([axis]), emitter.schedule.bits([axis])
    largest = analysis.Ranges(emitter.program, emitter.program.dims).of(node.keys).high

    def key(at: Position) -> str:
        conditions = inside(at)
        own = f"({all_of(conditions)} ? {keys.at(at)} : {dialect.literal(largest, keys.dtype)})"
        return own if conditions else keys.at(at)

    parts = [Tile(ir.u64, key), Tile(ir.u32, lambda at: f"(u32){emitter.lane(axis, at)}")]
    word, shift = (ir.u32, len(bits)) if largest << len(bits) <= ir.u32.max else (ir.u64, 32)
    packed = Tile(word, lambda at: f"(({word}){key(at)} << {shift} | {parts[1].at(at)})")
    entry = [emitter.copy("entry", part, node.axes, layout) for part in ([packed] if keys.dtype is ir.u32 else parts)]
    run = emitter.names.fresh("run")
    with emitter.braces(f"for (i32 {run} = 1; {run} < {emitter.span(axis)[1]}; {run} *= 2)"):
        # Every other pair of runs is to be merged into falling order. Complemented, it merges like the rest.
        with emitter.each(emitter.registers(node.axes, layout), thread_position(layout), braced=True) as at:
            lane = emitter.lane(axis, at)
            emitter.assign("const u32 turns", f"((({lane} & ~1) ^ ({lane} >> 1)) & {run}) != 0")
            for part in entry:
                emitter.line(f"{part.at(at)} ^= ({part.dtype})0 - turns;")
        for bit in reversed(bits):
            with emitter.when([f"{run} >= {1 << bit[1]}"]):
                _order_pairs(emitter, entry, bit, node.axes, layout)
    order = Tile(ir.i32, lambda at: f"((i32){entry[-1].at(at)} & {(1 << len(bits)) - 1})")
    emitter.bind(node, layout, emitter.copy(node.name, order, node.axes, layout))


def _is_before(left: Sequence[str], right: Sequence[str]) -> str:
    is_less = f"({left[0]} < {right[0]})"
    return f"({is_less} || ({left[0]} == {right[0]} && {left[1]} < {right[1]}))" if left[1:] else is_less


def _order_pairs(emitter: Values, entry: Sequence[Tile], bit: Bit, axes: Sequence[ir.Axis], layout: Layout) -> None:
    """Of each two entries that differ in `bit` alone, the lesser goes where that is 0."""
    held, threads = emitter.registers(axes, layout), thread_position(layout)
    if bit in held:
        with emitter.each([other for other in held if other != bit], threads) as at:
            lows, highs = ([part.at({**at, bit: side}) for part in entry] for side in (0, 1))
            emitter.assign("const bool swaps", _is_before(highs, lows))
            for part, low, high in zip(entry, lows, highs, strict=True):
                emitter.assign(f"const {part.dtype} {(old := emitter.names.fresh('old'))}", low)
                emitter.line(f"{low} = swaps ? {high} : {old}, {high} = swaps ? {old} : {high};")
        return
    others = partners(emitter, entry, bit, layout, held)
    with emitter.each(held, threads) as at:
        own, other = ([part.at(at) for part in side] for side in (entry, others))
        emitter.assign("const bool swaps", f"{_is_before(other, own)} != ({gather([at[bit]])} != 0)")
        for mine, theirs in zip(own, other, strict=True):
            emitter.assign(mine, f"swaps ? {theirs} : {mine}")
