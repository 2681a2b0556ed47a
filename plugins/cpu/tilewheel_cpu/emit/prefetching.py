"""Keeps memory busy all the time: while a tile is worked on, the rows of the next one are fetched.

A tile may take several passes, such as a reduction and then a scaling. Each pass fetches a part of every row that
the next tile reads or writes, in proportion to its own cost, so that the requests are spread evenly.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Value

from tilewheel_cpu.analysis.accesses import density, direct_form, index_inputs, record_length
from tilewheel_cpu.analysis.costs import cost_of
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.schedule.fusion import Nest, Step
from tilewheel_cpu.schedule.planning import Plan
from tilewheel_cpu.schedule.strips import StripLoop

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
    # Between loaded bounds there is mostly one short tile, and no telling where the next will lie.
    is_segment = bool(around) and any(isinstance(bound, ir.Load) for bound in ir.bounds(around[-1]))
    passes = {} if is_segment and not code.plan.products else _passes(code.plan, steps)
    found: dict[Step, Fetches] = {}
    for place, step in enumerate(steps):
        if isinstance(step, Nest) and passes.get(step.axes, [None])[0] is step:
            nests = passes[step.axes]
            if streams := _streams(code.plan, nests, steps[place:], around):
                found |= _share_out(code, nests, _print_aheads(code, streams, around))
        yield found.get(step)


def print_row_fetch(position: Position, access: Stream, axis: Axis) -> None:
    """For `x[index[k], :]` in a loop over `k`, fetches a later step's row, which the hardware cannot foresee."""
    code, memory = position.code, access.memory
    for place, index in enumerate(access.indices[:-1]):
        match analysis.without_exact_casts(index):
            case ir.Load(table, [step]) if isinstance(step, ir.Index) or step in code.bounds.ranges:
                later, cell = f"{position.index(step)} + ROWS_AHEAD", code.names.of(table)
                row = f"{cell}[({later}) * {code.stride(table, 0)}] * {code.stride(memory, place)}"
                offset = f"{row} + {position.locate(access, [place], [axis])[1]}"
                name, size = code.names.of(memory), " * ".join(map(code.scalar, memory.extents))
                tests = f"are_rows_far(sizeof *{name} * {size}, sizeof *{name} * {code.count(axis)})"
                tests += f" && is_below({later}, {code.scalar(table.extents[0])})"
                if table.mode is ir.Mode.IN and isinstance(memory, ir.GlobalOperand) and density(access, axis) == 1:
                    code.line(f"if ({tests}) prefetch_start({name}, {offset}, {code.count(axis)}, sizeof *{name});")


def _passes(plan: Plan, steps: Sequence[Step]) -> dict[tuple[Axis, ...], list[Nest]]:
    """The nests over the block's largest tiles. Past a loop, the next tile is too far off."""
    passes: dict[tuple[Axis, ...], list[Nest]] = defaultdict(list)
    if not any(isinstance(step, ir.Loop | StripLoop) for step in steps):
        for step in steps:
            if isinstance(step, Nest) and step.is_vector and not step.crossing and not step.strip_vectors:
                passes[step.axes].append(step)
    return {axes: nests for axes, nests in passes.items() if not any(set(axes) < set(other) for other in passes)}


def _streams(plan: Plan, nests: list[Nest], later: Sequence[Step], around: Sequence[Level]) -> list[Stream]:
    """The accesses that cover the tile in rows, move with a level, and have indices that any pass can work out."""
    unknown = {value for step in later if isinstance(step, ir.Node) for value in ir.results(step)}
    unknown |= {root for step in later if isinstance(step, Nest) for root in step.roots if isinstance(root, Value)}
    streams: dict[object, Stream] = {}
    for nest in nests:
        for node in plan.fusion.nodes(nest):
            if isinstance(node, Stream) and _is_worth_fetching(plan, node):
                is_known = not any(v.axes or v in unknown for index in node.indices for v in index_inputs(index))
                is_whole = len(ir.loop_axes(node)) == len(nest.axes)
                if is_known and is_whole and density(node, nest.axes[-1]):
                    streams[_neighbourhood(node)] = node
    return [stream for stream in streams.values() if any(_movers(stream, around))]


def _is_worth_fetching(plan: Plan, stream: Stream) -> bool:
    """The result of a dot is too large to be worth its room in the cache."""
    is_spared = isinstance(stream, ir.Store) and (plan.products or plan.is_transposed_output(stream))
    return isinstance(stream.memory, ir.GlobalOperand) and not is_spared


def _neighbourhood(stream: Stream) -> object:
    """What accesses have in common that differ by a fixed shift, as a stencil's do, or by the field of a record."""
    indices = stream.indices[:-1] if record_length(stream) else stream.indices
    forms = [(index, direct_form(index) if index.axes else None) for index in indices]
    shifted = (form and (*form.coefficients.items(), *form.offset.values, form.divisor) for _, form in forms)
    return stream.memory, *(key or index for key, (index, _) in zip(shifted, forms, strict=True))


def _movers(stream: Stream, around: Sequence[Level]) -> Iterator[tuple[Level, int, analysis.Polynomial, int]]:
    """The levels that move an index, each with the index's place, and its coefficient and divisor there."""
    for level, (place, index) in itertools.product(around, enumerate(stream.indices)):
        form = direct_form(index)
        if isinstance(level, ir.Range) and index is level.counter:
            yield level, place, analysis.Polynomial.of(1), 1
        elif isinstance(level, ir.Tiles) and form and level.axis in form.coefficients:
            yield level, place, form.coefficients[level.axis], form.divisor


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
        terms = []
        for level, place, factor, divisor in _movers(stream, list(moves)):
            scale = f" * ({code.polynomial(factor)})" * (factor.constant != 1) + f" / {divisor}" * (divisor > 1)
            terms.append(f"{moves[level]}{scale} * {code.stride(stream.memory, place)}")
        aheads[stream] = code.names.fresh(f"{stream.memory.name}_ahead")
        code.line(f"const i64 {aheads[stream]} = {' + '.join(terms) or 0};")
    return aheads


def _share_out(code: Code, nests: list[Nest], aheads: dict[Stream, str]) -> dict[Step, Fetches]:
    reach, volume = code.names.fresh("reach"), " * ".join(map(code.count, nests[0].axes))
    element_bytes = sum(max(1, stream.memory.dtype.bits // 8) for stream in aheads)
    last_strides = dict.fromkeys(code.stride(stream.memory, len(stream.indices) - 1) for stream in aheads)
    are_runs = " && ".join(f"is_run({stride})" for stride in last_strides)
    code.line(f"const i64 {reach} = {are_runs} ? prefetch_reach(job, {volume} * {element_bytes}) : 0;")
    costs = [2 + sum(map(cost_of, code.plan.fusion.nodes(nest))) for nest in nests]
    ends = [WHOLE * done // sum(costs) for done in itertools.accumulate(costs, initial=0)]
    parts = zip(nests, itertools.pairwise(ends), strict=True)
    return {nest: Fetches(aheads, reach, start, stop - start) for nest, (start, stop) in parts}
