"""A reduction over pairs: its sides go to shared memory, from which each thread takes a few rows and columns."""

from __future__ import annotations

from collections.abc import Callable

from tilewheel import analysis, ir

from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Layout, Position, SharedTile, Tile, counted, restricted

_UNROLLED = 8


def each_term(
    emitter: Values, pairing: analysis.Pairing, layout: Layout, take: Callable[[Position, str], None]
) -> None:
    """Calls `take` inside the loops over the depth and over the results that a thread holds."""
    schedule, depth = emitter.schedule, emitter.schedule.bits([pairing.depth])
    own = {side: tuple(axis for axis in side.axes if axis is not pairing.depth) for side in pairing.sides}
    forms = (
        SharedTile(x.dtype, schedule.bits(axes), depth, bool(axes) * 16 // x.dtype.bytes) for x, axes in own.items()
    )
    rooms = dict(zip(own, emitter.scratch(*forms), strict=True))
    for side, room in rooms.items():
        loaded = emitter.placement.layout(side)
        emitter.write(room, emitter.tile(side, loaded), side.axes, loaded)
    emitter.barrier()
    steady = (arg for term in pairing.terms for arg in term.args if pairing.depth not in arg.axes)
    tiles = {value: emitter.tile(value, layout) for value in steady}
    emitter.line(f"#pragma unroll {_UNROLLED}")
    with emitter.braces(f"for (i32 k = 0; k < {emitter.span(pairing.depth)[1]}; ++k)"):
        for side, room in rooms.items():
            tiles[side] = emitter.read(room, side.name, own[side], restricted(layout, own[side]), counted(depth, "k"))
        with emitter.elements(pairing.reduction.axes, layout) as at:
            for term in pairing.terms:
                tiles[term] = _element(emitter, term, [tiles[arg].at(at) for arg in term.args])
            take(at, tiles[pairing.reduction.source].at(at))


def _element(emitter: Values, term: ir.Map, args: list[str]) -> Tile:
    name = emitter.names.fresh(term.name)
    spelled = args[0] if term.op == "broadcast" else emitter.spelling(term)(args)
    emitter.assign(f"const {emitter.dialect.type(term.dtype)} {name}", spelled)
    return Tile(term.dtype, lambda _: name)
