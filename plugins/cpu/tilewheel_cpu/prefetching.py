"""Keeps memory busy all the time: while a tile is worked on, the rows of the next one are fetched.

A tile may take several passes, such as a reduction and then a scaling. Each pass fetches a part of every row that
the next tile reads or writes, in proportion to its own cost, so that the requests are spread evenly.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Value

from tilewheel_cpu.code import Code
from tilewheel_cpu.fusion import Nest, Step, computed_inputs, index_inputs, loop_axes
from tilewheel_cpu.layout import line_along, linear_form
from tilewheel_cpu.planning import Plan
from tilewheel_cpu.spellings import cost_of

Level = ir.Tiles | ir.Range
Stream = ir.Load | ir.Store
WHOLE = 1 << 16
"""Parts of a row are counted in these."""


@dataclass(frozen=True)
class Fetches:
    """What one nest fetches."""

    aheads: dict[Stream, str]
    """The names of the distances, in elements, from each access to its next tile."""
    reach: str
    """The name of the part of the next tile that the cache has room for."""
    start: int
    length: int


def print_fetches(code: Code, steps: Sequence[Step], around: Sequence[Level]) -> Iterator[Fetches | None]:
    """For each step of a block inside the levels `around`, what it fetches. Prints the names as they fall due."""
    passes = _passes(code.plan, steps)
    found: dict[Step, Fetches] = {}
    for place, step in enumerate(steps):
        if isinstance(step, Nest) and passes.get(step.axes, [None])[0] is step:
            nests = passes[step.axes]
            if streams := _streams(code.plan, nests, steps[place:], around):
                found |= _share_out(code, nests, _print_aheads(code, streams, around))
        yield found.get(step)


def _passes(plan: Plan, steps: Sequence[Step]) -> dict[tuple[Axis, ...], list[Nest]]:
    """The nests over the block's largest tiles. Past a loop, the next tile is too far off."""
    passes: dict[tuple[Axis, ...], list[Nest]] = defaultdict(list)
    if not any(isinstance(step, ir.Loop) for step in steps):
        for step in steps:
            if isinstance(step, Nest) and step.is_vector:
                passes[step.axes].append(step)
    return {axes: nests for axes, nests in passes.items() if not any(set(axes) < set(other) for other in passes)}


def _nodes(plan: Plan, nest: Nest) -> list[ir.Node]:
    return [*plan.fusion.expand(value for root in nest.roots for value in computed_inputs(root))[0], *nest.roots]


def _streams(plan: Plan, nests: list[Nest], later: Sequence[Step], around: Sequence[Level]) -> list[Stream]:
    """The accesses that cover the tile in rows, move with a level, and have indices that any pass can work out."""
    unknown = {value for step in later if isinstance(step, ir.Node) for value in ir.results(step)}
    unknown |= {root for step in later if isinstance(step, Nest) for root in step.roots if isinstance(root, Value)}
    streams: dict[tuple[ir.Memory, tuple[Value, ...]], Stream] = {}
    for nest in nests:
        for node in _nodes(plan, nest):
            # The result of a dot is too large to be worth its room in the cache.
            if isinstance(node, ir.Load if plan.products else Stream) and not isinstance(node.memory, ir.Shared):
                line = line_along(node, nest.crossing or nest.axes[-1])
                is_rows = line and line.place == len(node.indices) - 1 and line.step.constant == 1
                is_known = not any(v.axes or v in unknown for index in node.indices for v in index_inputs(index))
                if is_rows and is_known and len(loop_axes(node)) == len(nest.axes) and any(_movers(node, around)):
                    streams.setdefault((node.memory, node.indices), node)
    return list(streams.values())


def _movers(stream: Stream, around: Sequence[Level]) -> Iterator[tuple[Level, int, ir.Polynomial]]:
    """The levels that move an index, each with the index's place and its coefficient there."""
    for level, (place, index) in itertools.product(around, enumerate(stream.indices)):
        form = linear_form(index)
        if isinstance(level, ir.Range) and index is level.counter:
            yield level, place, ir.Polynomial.of(1)
        elif isinstance(level, ir.Tiles) and form and level.axis in form.coefficients:
            yield level, place, form.coefficients[level.axis]


def _print_moves(code: Code, around: Sequence[Level]) -> dict[Level, str]:
    """Names how far each level's variable moves before the block's next run."""
    moves: dict[Level, str] = {}
    wraps, pending = code.names.fresh("wraps"), list(around)
    code.line(f"bool {wraps} = true;")
    while pending:
        level = bounded = pending.pop()
        # The tiles of a tile go on into the next one.
        while isinstance(bounded, ir.Tiles) and pending and bounded.parent is ir.level_variable(pending[-1]):
            bounded = pending.pop()
        if isinstance(level, ir.Tiles):
            at, step = code.start(level.axis), code.size(level.axis)
        else:
            at, step = code.scalar(level.counter), code.scalar(level.step)
        moves[level] = code.names.fresh(f"{ir.level_variable(level).name}_move")
        bounds = f"{code.scalar(bounded.start)}, {code.scalar(bounded.stop)}"
        code.line(f"const i64 {moves[level]} = next_move(&{wraps}, {at}, {bounds}, {step});")
    return moves


def _print_aheads(code: Code, streams: list[Stream], around: Sequence[Level]) -> dict[Stream, str]:
    moves, aheads = _print_moves(code, around), {}
    for stream in streams:
        terms = [
            f"{moves[level]} * ({code.polynomial(factor)}) * {code.stride(stream.memory, place)}".replace(" * (1)", "")
            for level, place, factor in _movers(stream, list(moves))
        ]
        aheads[stream] = code.names.fresh(f"{stream.memory.name}_ahead")
        code.line(f"const i64 {aheads[stream]} = {' + '.join(terms) or 0};")
    return aheads


def _share_out(code: Code, nests: list[Nest], aheads: dict[Stream, str]) -> dict[Step, Fetches]:
    reach, volume = code.names.fresh("reach"), " * ".join(map(code.count, nests[0].axes))
    element_bytes = sum(max(1, stream.memory.dtype.bits // 8) for stream in aheads)
    code.line(f"const i64 {reach} = prefetch_reach(job, {volume} * {element_bytes});")
    # A nest that transposes fetches its own lines.
    own = {nest: {s: aheads[s] for s in aheads if s in nest.roots} for nest in nests if nest.crossing}
    found: dict[Step, Fetches] = {nest: Fetches(mine, reach, 0, WHOLE) for nest, mine in own.items() if mine}
    rest = {stream: ahead for stream, ahead in aheads.items() if not any(stream in mine for mine in own.values())}
    costs = {nest: 2 + sum(map(cost_of, _nodes(code.plan, nest))) for nest in nests if rest and not nest.crossing}
    ends = [WHOLE * done // sum(costs.values()) for done in itertools.accumulate(costs.values())]
    for nest, (start, stop) in zip(costs, itertools.pairwise([0, *ends]), strict=True):
        found[nest] = Fetches(rest, reach, start, stop - start)
    return found
