"""Gives a search for the nearest of many the form in which its distances are found a tile of pairs at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Carry, Loop, Node, Value, call
from tilewheel.passes.lockstep import Lockstep
from tilewheel.passes.simplify import remove_dead_code
from tilewheel.passes.vectorize import next_order, without_branches

PAIRED_TILE, FEWEST_PAIRED_TILES, SHORTEST_PAIRED_SIDE, LEAST_PAIRED_DEPTH = 64, 32, 32, 16
"""The side of a pairing's tiles on a GPU, and how large a call has to be for those."""


def pair_up(program: ir.Program) -> ir.Program | None:
    """The program with tiles for each `range` loop that keeps the best so far, if it then has pairings."""
    if analysis.beyond_tiles(program) or ir.nodes_of(program, ir.Dot):
        return None
    order = next_order(program)

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        tiled = _selecting_in_tiles(node, order) if isinstance(node, Loop) else None
        return [tiled] if tiled else None

    paired = program if analysis.pairings(program) else remove_dead_code(ir.rewrite(program, rule))
    return paired if analysis.pairings(paired) else None


def _selecting_in_tiles(loop: Loop, order: int) -> Loop | None:
    level = loop.over
    if not (isinstance(level, ir.Range) and analysis.has_any_tiles(level) and (flat := without_branches(loop))):
        return None
    kinds = analysis.classify_carries(flat)
    selections = {carry: kind for carry, kind in kinds.items() if isinstance(kind, analysis.Selection)}
    if len(set(selections.values())) != 1 or not all(map(analysis.is_copy, ir.accesses(flat.body))):
        return None
    (kind,) = set(selections.values())
    best, followers = kind.best, [carry for carry in selections if carry is not kind.best]
    candidate = kind.candidate
    taken = {carry: ir.inputs(carry.update)[1] for carry in followers}
    is_plain = candidate.dtype is best.inside.dtype and candidate.dtype.bits >= 32 and kind.test == "lt"
    is_plain &= all(value is candidate or value.dtype.is_integer for value in taken.values())
    if not is_plain or len(followers) + 1 < len(kinds):
        return None
    axis, carried = ir.Axis(level.counter.name, order), analysis.Dependence(flat.body).on(x.inside for x in kinds)
    lanes = Lockstep(flat.body, loop.location, (level.counter, axis))
    lanes.block(node for node in flat.body if node not in carried)
    new, candidates, taken = lanes.new, lanes.of(candidate), {carry: lanes.of(x) for carry, x in taken.items()}
    if axis not in candidates.axes:
        return None
    updates = _selected(new, axis, kind, candidates, taken, keeps_nan=best not in selections)
    carries = tuple(replace(carry, update=updates[carry]) for carry in flat.carries)
    return Loop(ir.Tiles(axis, level.start, level.stop), carries, tuple(new.nodes), location=loop.location)


def _selected(
    new: ir.Builder,
    axis: ir.Axis,
    kind: analysis.Selection,
    candidates: Value,
    taken: dict[Carry, Value],
    keeps_nan: bool,
) -> dict[Carry, Value]:
    """The carries after a tile. A NaN never wins, and where the best keeps it, nothing after it does."""
    row, best, places = ir.REDUCTIONS["max" if kind.is_largest else "min"], kind.best.inside, new.index(axis)

    def first(where: ir.Term) -> Value:
        return new.reduce("min", call("where", where, places, ir.MAX_EXTENT), axis)

    running = candidates
    if best.dtype.is_float:
        is_nan = call("isnan", candidates)
        is_out = places >= first(is_nan) if keeps_nan else is_nan
        running = new.map("where", is_out, row.identity(best.dtype), candidates)
    extreme = new.reduce(row.name, running, axis)
    wins, place = extreme > best if kind.is_largest else extreme < best, first(call("eq", running, extreme))
    updates = {kind.best: new.map("where", wins, extreme, best)}
    if keeps_nan:
        updates[kind.best] = new.map(row.combine, best, new.reduce(row.name, candidates, axis))
    for carry, value in taken.items():
        own = place if value is places else extreme
        if value is not places and value is not candidates:
            wide = ir.widen(value.dtype)
            own = new.reduce("sum", call("where", call("eq", places, place), value.to(wide), 0), axis)
        updates[carry] = new.map("where", wins, new.cast(own, value.dtype), carry.inside)
    return updates
