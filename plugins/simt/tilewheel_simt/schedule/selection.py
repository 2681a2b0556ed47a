"""Picks the cases of a program without dots that are worth a kernel, and searches for their schedules."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from tilewheel import ir, passes
from tilewheel.ir import Axis

from tilewheel_simt.dialect.spelling import Space
from tilewheel_simt.machine import Machine
from tilewheel_simt.schedule.cost import cycles, score, times
from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.lengths import SHORT_LOOP
from tilewheel_simt.schedule.search import Point, Search
from tilewheel_simt.schedule.sizing import Sizer
from tilewheel_simt.schedule.small_calls import for_small_calls
from tilewheel_simt.variants.cases import Case, is_open
from tilewheel_simt.variants.host import host_expressions, instance_count
from tilewheel_simt.variants.ladders import ladders
from tilewheel_simt.variants.scatters import COMBINING_THREADS, COMBINING_TILE, combining_case
from tilewheel_simt.variants.streaming import limited, refuse_huge_tiles, streamed
from tilewheel_simt.variants.transposed import with_planes

_PRIVATE_BYTES, _PRIVATE_THREADS, _PRIVATE_RUN, _FEWEST_RUNS = 32 << 10, 256, 32768, 16
_ADDS_A_CELL, _FEWEST_CROWDED_RUNS = 512, 2
"""With so many adds to each cell, plain ones queue for longer than even a few blocks take."""
_BAND_HEIGHT, _BAND_WIDTH, _NARROW_BAND = 16, 8192, 384
_MOST_NODES = 1000
"""A larger program gets no kernels for short classes, each of which would take long to compile."""
_WORTH_A_KERNEL, _WORTH_SCALARS = 1.2, 2.5
"""How many times slower the next longer class has to be: for a class to have a kernel, and to do without vectors."""
_STREAMED_ROW = 1024
_CROWDED = 8
"""Classes are compared with this many times the instances, since those that fill the machine show what is wasted."""


def _privatised(program: ir.Program, found: passes.Privatised, machine: Machine) -> Iterator[tuple[Search, Point]]:
    """For many adds at loaded indices into few cells, which would otherwise queue for those."""
    host, copy = host_expressions(program), found.program.shared[0]
    has_atomics = machine.dialect.atomic("add", copy.dtype, Space.SHARED, "cell", ["term"]) is not None
    if not (has_atomics and host.keys() >= {*ir.inputs(program.grid), *found.limits}):
        return

    steps = functools.partial(instance_count, host=host, sizes={})
    cells = " * ".join([f"steps(0, {host[x]}, 1)" for x in found.limits] or map(str, copy.shape))
    crowded = f"maximum({_ADDS_A_CELL} * {cells}, {_PRIVATE_RUN * _FEWEST_CROWDED_RUNS})"
    # Shared memory adds other dtypes by compare and swap, and a crowded cell then takes many tries.
    adds_natively, fewest = copy.dtype.is_integer and copy.dtype.bits == 32, _PRIVATE_RUN * _FEWEST_RUNS
    conditions = (
        f"{f'minimum({crowded}, {fewest})' if adds_natively else fewest} <= {steps(program.grid.levels)}",
        f"{_PRIVATE_RUN // _FEWEST_RUNS} <= {steps(found.levels)}",
        *(f"{host[extent]} <= {most}" for extent, most in found.limits.items()),
    )
    # Each block clears and sums a copy, and several small ones overlap that with their counting.
    machine = replace(machine, max_threads=min(machine.max_threads, _PRIVATE_THREADS))
    *rows, last = map(ir.level_variable, found.levels)
    widths = (last, ir.level_variable(found.program.grid.levels[-1])) if rows else ()
    # A band of wide rows has only a few, which would leave most of a taller tile empty.
    is_wide = (f"{_PRIVATE_RUN // _BAND_HEIGHT} <= {steps(found.levels[-1:])}",) * any(
        isinstance(x, Axis) for x in rows
    )
    for is_aligned, tests in dict.fromkeys([(True, is_wide), (False, is_wide), (False, ())]):
        sizes = dict.fromkeys(widths, _BAND_WIDTH if tests == is_wide else _NARROW_BAND)
        sizes |= dict.fromkeys(rows, 1 if tests == is_wide else _PRIVATE_RUN // _NARROW_BAND)
        lengths = {x: n for x, n in sizes.items() if isinstance(x, Axis)}
        search = search_for(found.program, machine, Case(is_aligned, conditions=(*conditions, *tests), lengths=lengths))
        yield search, search.best_point()


def _combining(program: ir.Program, machine: Machine) -> Iterator[tuple[Search, Point]]:
    """The size of a block follows from that of its tables, of which the cost model knows nothing."""
    if (case := combining_case(program, machine)) and isinstance(last := program.grid.levels[-1], ir.Tiles):
        search = Search(program, machine, case)
        yield search, search.point(COMBINING_THREADS, {last.axis: COMBINING_TILE})


def _flattened(
    program: ir.Program, machine: Machine, planar: frozenset[ir.GlobalOperand]
) -> Iterator[tuple[Search, Point]]:
    """For pixels or points of a few components, which move as vectors only along whole rows."""
    found = passes.flatten_channels(program, but=planar) if machine.knows_packed else None
    if found and not passes.unbounded_axes(found[0]):
        (flat, operands), host = found, host_expressions(program)
        if host.keys() >= (rows := {each.extents[-2]: None for each in operands}).keys():
            conditions = tuple(f"{host[row]} <= {ir.MAX_EXTENT // 8}" for row in rows)
            columns = {x: _BAND_WIDTH // 4 for x, level in ir.tile_levels(flat).items() if level.stop in rows}
            lengths = columns if len(flat.grid.levels) > 1 else {}
            case = Case(True, {}, planar, conditions=conditions, lengths=lengths, packed=frozenset(operands.values()))
            search = search_for(flat, machine, case)
            moved = [node for node in ir.accesses(search.workload.program) if node.memory in case.packed]
            if all(map(Facts(search.sizer.roomy()).has_vectors, moved)):
                yield search, search.best_point()


def searches(program: ir.Program, machine: Machine) -> Iterator[tuple[Search, Point]]:
    """For a prepared program without dots: the search for each of its kernels, and what that found."""
    private = passes.privatise_scatter(program, min(machine.shared_bytes // 2, _PRIVATE_BYTES), _PRIVATE_RUN)
    yield from _privatised(program, private, machine) if private else ()
    yield from _combining(program, machine) if not private or private.limits else ()
    layouts = dict.fromkeys([frozenset[ir.GlobalOperand](), with_planes(program)])
    flat = [each for planar in layouts for each in _flattened(program, machine, planar)]
    usual = list(
        _by_class(passes.run_passes(program, [passes.unroll_components, passes.unroll_read_channels]), machine)
    )
    yield from (*for_small_calls(usual), *flat, *usual)


def _by_class(program: ir.Program, machine: Machine) -> Iterator[tuple[Search, Point]]:
    vectors = Sizer(looped := streamed(program, Case(True)), machine, limited(Case(True), looped)).vectors
    is_small = len(list(ir.walk(program))) <= _MOST_NODES
    for ladder in ladders(program, machine, max(vectors.values(), default=1)):
        kept, guarded = list[tuple[Search, Point]](), set[int]()
        for case in (each for each in ladder if is_small or not each.is_optional):
            search = search_for(program, machine, case)
            best = search.best_point()
            rivals = [(search, best), *kept * case.is_optional]
            own, *longer = (cycles(x.counts(at, case.lengths), share=_CROWDED) for x, at in rivals)
            if ladder[0].is_aligned and (is_short := _is_short(program, case, ladder[0])):
                # A short call that is not aligned enough for this kernel might be for those of the longer classes.
                for place, time in enumerate(longer):
                    if time > _WORTH_SCALARS * own and place not in guarded:
                        kept[place] = kept[place][0].provided(f"({is_short}) == 0"), kept[place][1]
                        guarded.add(place)
            if all(time > _WORTH_A_KERNEL * own for time in longer[-1:]):
                kept.append(_streamed_if_quicker(program, search, best))
        for search, point in reversed(kept):
            if is_small and (search.sizer.case.is_aligned or search.sizer.case.is_dense):
                yield from _for_short_loops(search, point)
            yield search, point


def _is_short(program: ir.Program, case: Case, longest: Case) -> str:
    """The condition that sets a class apart from the longest of its ladder."""
    host = host_expressions(program)
    limits = (f"{host[x.extent]} <= {n}" for x, n in case.limits.items() if x.extent and longest.limits.get(x) != n)
    return [*(each for each in case.conditions if each not in longest.conditions), *limits, ""][0]


def _streamed_if_quicker(program: ir.Program, search: Search, point: Point) -> tuple[Search, Point]:
    """A row that is passed over once need not be held, and a loop does no arithmetic far past its end."""
    case, host = search.sizer.case, host_expressions(program)
    rows = [axis for axis in case.lengths if axis.extent in host and case.limits.get(axis, 0) >= _STREAMED_ROW]
    if not rows or len(rows) < len(case.limits):
        return search, point
    lengths = {axis: case.limits[axis] * 9 // 16 for axis in rows}
    bounds = tuple(f"{host[axis.extent]} <= {case.limits[axis]}" for axis in rows if axis.extent)
    looping = replace(case, limits={}, lengths=lengths, conditions=(*case.conditions, *bounds), dense_axis=None)
    looped = streamed(program, looping)
    if passes.unbounded_axes(looped) or len(ir.nodes_of(looped, ir.Loop)) != 1 or ir.nodes_of(program, ir.Loop):
        return search, point
    parts = times(search.counts(point, lengths))[0]
    if ir.nodes_of(program, ir.Scan, ir.Fold) or parts["instructions"] < max(parts.values()):
        return search, point
    other = Search(looped, search.sizer.machine, looping)
    best = other.best_point()
    is_quicker = _WORTH_A_KERNEL * score(other.counts(best, lengths)) < score(search.counts(point, lengths))
    return (other, best) if is_quicker else (search, point)


def _for_short_loops(search: Search, point: Point) -> Iterator[tuple[Search, Point]]:
    """Threads that would share a long loop had better each take an instance, if the host finds it short."""
    case, host = search.sizer.case, host_expressions(search.workload.program)
    loops = search.guesser.open_loops(case.lengths)
    if not loops or not all(bound in host for level in loops for bound in (level.start, level.stop)):
        return
    are_short = (f"steps({host[level.start]}, {host[level.stop]}, 1) <= {SHORT_LOOP}" for level in loops)
    case = replace(case, conditions=(*case.conditions, *are_short), has_short_loops=True)
    short = Search(search.workload.program, search.sizer.machine, case)
    best = short.best_point()
    own, usual = (cycles(short.counter(each, short.lengths).counts()) for each in (best, point))
    if usual > _WORTH_A_KERNEL * own:
        yield short, best


def search_for(program: ir.Program, machine: Machine, case: Case) -> Search:
    if case.tiles and (narrowed := [x for x in ir.tile_levels(program) if x.size and is_open(x)]):
        program = ir.with_axes(program, {axis: replace(axis, size=None, typical=None) for axis in narrowed})
        program = replace(program, grid=replace(program.grid, typical=case.tiles))
    looped = streamed(program, case)
    refuse_huge_tiles(looped, machine)
    typical = {axis: axis.typical for axis in passes.unbounded_axes(program) if axis.typical}
    return Search(looped, machine, limited(replace(case, lengths={**case.lengths, **typical}), looped))
