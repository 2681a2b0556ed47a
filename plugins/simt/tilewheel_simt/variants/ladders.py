"""The cases of a program without dots: for aligned, for dense and for any operands, a ladder of ever shorter rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewheel import ir, passes
from tilewheel.ir import Axis

from tilewheel_simt.machine import Machine
from tilewheel_simt.variants.cases import MOST_HELD, Case, general_case, main_accesses
from tilewheel_simt.variants.host import host_expressions, instance_count
from tilewheel_simt.variants.transposed import transposed_ladders

_SHORT_ALIGNED_ROWS, _SHORT_ROWS = (8, 16, 32, 64, 128, 512), (4, 16, 32, 64, 512, 2048)
_SHORT_TILINGS = 4, 16, 32, 256, 2048
_SHORT_LOOP = 64
_NARROW_VECTOR, _NARROW_ROWS = 4, (4, 16, 32)
_FEW_PARTS, _MANY_PARTS, _MOST_PARTS, _FEW_RESULTS, _FEW_ACROSS = 8, 129, 1024, 2048, 8
_LONGEST_ACROSS = 256
"""A whole axis that is not contiguous, and longer than this, would crowd the contiguous one out of a tile."""
_SIDE, _LONG_ROW, _VERY_LONG_ROW = 512, 4096, 32768

Ladder = list[Case]


def ladders(program: ir.Program, machine: Machine, widest: int) -> Iterator[Ladder]:
    """The aligned ones, if the `widest` vector has several elements, the dense one, one for transposed inputs and the
    general one.

    Each starts with its longest class.
    """
    has_vectors = widest > 1
    yield from _by_parts(program)
    unbounded = passes.unbounded_axes(program)
    looped, held = passes.stream_axes(program, unbounded)
    most = passes.longest_held(program, held, MOST_HELD)
    limits = {axis: min(most, axis.most or most) for axis in unbounded if axis in held}
    uses = Counter(map(Case().contiguous_axis, main_accesses(program)))
    row = max(unbounded, key=lambda axis: (axis in held, uses[axis]), default=None)
    # A row that is not contiguous, or whose tiles can be instances, is held only where the model says so.
    is_row = row is not None and (row in held or bool(uses[row] and passes.lift_loop(looped) is looped))
    is_summed = any(x.memory.mode.adds and row in ir.union_axes(x.indices) for x in ir.nodes_of(program, ir.Store))
    for base in [Case(True, limits)] * has_vectors + [Case(False, limits, is_dense=True)]:
        if base.is_dense and widest > _NARROW_VECTOR:
            yield _with_narrow_vectors(program, limits, row, uses)
        if row is None:
            yield _by_tiling(program, base, uses)
            continue
        classes = machine.row_classes if base.is_aligned or not has_vectors else machine.unaligned_row_classes
        # A sum across rows stays in registers only if the row does.
        classes += tuple(n for n in machine.row_classes if n > max(classes, default=0)) * (is_summed and is_row)
        rungs = _by_row(
            base,
            row,
            most if uses[row] or row in held else _LONGEST_ACROSS,
            classes * is_row,
            (*classes, *(_SHORT_ALIGNED_ROWS if base.is_aligned else _SHORT_ROWS)),
        )
        if is_row and row not in held:
            assert row.extent
            is_long = (f"{min(_LONG_ROW, max(classes, default=0))} <= {host_expressions(program)[row.extent]}",)
            base = replace(base, conditions=is_long, long_axis=row, lengths={row: _VERY_LONG_ROW})
            if not base.is_aligned and has_vectors:
                # These are too long to be held, and would leave most of a very long row's tile empty.
                is_medium = (*is_long, f"{host_expressions(program)[row.extent]} <= {MOST_HELD}")
                lengths = {row: _typical(MOST_HELD)}
                rungs.insert(
                    0, replace(base, conditions=is_medium, lengths=lengths, streamed_row=row, is_optional=True)
                )
        base = replace(base, streamed_row=row)
        enough = [rung for rung in rungs if row.most is not None and rung.limits.get(row, 0) >= row.most]
        shorter = rungs[rungs.index(enough[-1]) + 1 :] if enough else rungs
        yield [replace(enough[-1], is_optional=False) if enough else base, *shorter]
    yield from transposed_ladders(program, limits)
    general = general_case(program, limits)
    yield [
        general,
        *(
            _by_row(Case(False, limits), row, most, [1024] * (row in held), (64, 1024)[: 1 + (row in held)])
            if row
            else []
        ),
    ]


def _with_narrow_vectors(
    program: ir.Program, limits: Mapping[Axis, int], row: Axis | None, uses: Counter[Axis | None]
) -> Ladder:
    """For short rows of narrow cells, such as 12 halves. Without vectors, each store would fill a part of a sector."""
    base, longest = Case(True, limits, widest=_NARROW_VECTOR), max(_NARROW_ROWS)
    if row:
        rungs = _by_row(base, row, longest, (), _NARROW_ROWS) * bool(uses[row])
    else:
        shorter = _by_tiling(program, base, uses)[1:]
        rungs = [rung for rung in shorter if any(uses[axis] and n <= longest for axis, n in rung.lengths.items())]
    return [replace(rung, is_optional=bool(place)) for place, rung in enumerate(rungs)]


def _by_parts(program: ir.Program) -> Iterator[Ladder]:
    """For a launch that only combines parts. It would wait for each tile of many in turn, and idle beside few."""
    host, levels = host_expressions(program), ir.tile_levels(program)
    loops = [loop.over for loop in ir.nodes_of(program, ir.Loop)]
    parts = [level for axis, level in levels.items() if axis.counts_parts and level.stop in host]
    if not parts or len(parts) < len(loops) or passes.unbounded_axes(program):
        return
    if not host.keys() >= set(ir.inputs(program.grid)):
        return
    count, results = host[parts[0].stop], instance_count(program.grid.levels, host, {})
    conditions = f"{_MANY_PARTS} <= {count}", f"{results} <= {_FEW_RESULTS}"
    lengths = dict.fromkeys(levels, _FEW_ACROSS)
    yield [Case(False, conditions=conditions, lengths=lengths, parts=_MOST_PARTS, is_dense=True)]
    if program.grid.levels:
        conditions = f"{count} <= {_FEW_PARTS}", f"{_FEW_RESULTS // 4} <= {results}"
        yield [Case(False, conditions=conditions, parts=_typical(_FEW_PARTS), tiles=_FEW_RESULTS, is_dense=True)]


def _by_row(base: Case, row: Axis, most: int, needed: Sequence[int], offered: Sequence[int]) -> Ladder:
    dense_axis = row if base.is_dense else None
    return [
        replace(
            base, limits={**base.limits, row: n}, lengths={row: n}, dense_axis=dense_axis, is_optional=n not in needed
        )
        for n in sorted(set(offered), reverse=True)
        if (row.typical or 0) <= n <= most
    ]


def _by_tiling(program: ir.Program, base: Case, uses: Counter[Axis | None]) -> Ladder:
    """By the length of the tiled axis along which most accesses are contiguous."""
    levels = ir.tile_levels(program)
    axis = max(
        (axis for axis in uses if axis and axis in levels and axis.size is None), key=uses.__getitem__, default=None
    )
    count = sum(len(ir.levels(node)) for node in ir.walk(program))
    if axis is None or levels[axis].parent or count == 1 or (length := _length(program, levels[axis])) is None:
        return [base]
    (total, segments), is_loop = length, levels[axis] not in program.grid.levels
    # A loop across the rows is taken to be long, and the instances then few, unless the host finds it short.
    across = [x for node in main_accesses(program) for x in ir.union_axes(node.indices)]
    across = [x for x in across if not is_loop and x in levels and levels[x] not in program.grid.levels][-1:]
    host = host_expressions(program)
    across = [x for x in across if host.keys() >= set(ir.bounds(levels[x]))]
    is_flat = len(program.grid.levels) == 1 and all(len(node.indices) == 1 for node in main_accesses(program))
    if is_flat and not (is_loop or across):
        # Its instances are all that there is to share out, so they are taken to be many.
        return [base]
    has_segments = any(not host.keys() >= set(ir.bounds(x)) for x in levels.values()) and not program.grid.typical
    usual = _SIDE if has_segments or _is_outer_product(program) else _LONG_ROW
    long = dict.fromkeys(across, usual)
    rungs = [
        replace(base, conditions=(f"{total} <= {n}{segments}",), lengths={axis: _typical(n), **long}, is_optional=True)
        for n in reversed((*_SHORT_TILINGS[base.is_aligned :], *[_VERY_LONG_ROW // 2] * is_loop))
        if n >= (axis.typical or 0)
    ]
    for level in (levels[x] for x in across):
        is_short = f"{instance_count([level], host, {})} <= {_SHORT_LOOP}"
        row = {axis: _typical(_LONG_ROW)} if len(program.grid.levels) > 1 else {}
        lengths = {**row, level.axis: _typical(_SHORT_LOOP)}
        rungs.append(replace(base, conditions=(is_short,), lengths=lengths, is_optional=True))
    return [replace(base, lengths={axis: _VERY_LONG_ROW if is_loop else usual * 3 // 2, **long}), *rungs]


def _is_outer_product(program: ir.Program) -> bool:
    """Whether three axes meet two at a time. Each is then much shorter than a row."""
    shapes = [ir.union_axes(node.indices) for node in main_accesses(program)]
    return len(set().union(*shapes)) > max([2, *map(len, shapes)])


def _typical(most: int) -> int:
    """Of a class of lengths. Those of the longer classes lie further apart."""
    return most * 3 // (4 if most <= 32 else 8)


def _length(program: ir.Program, level: ir.Tiles) -> tuple[str, str] | None:
    """For the host: a level's length, or if instances take segments of an extent, that and a factor for their count."""
    host = host_expressions(program)
    if level.start in host and level.stop in host:
        is_fixed = None not in map(ir.constant, (level.start, level.stop))
        return None if is_fixed else (instance_count([level], host, {}), "")
    if any(isinstance(bound, ir.Index) for bound in ir.bounds(level)):
        return None
    ranges = [each for each in program.grid.levels if isinstance(each, ir.Range)]
    counts = [[host.get(bound) for bound in ir.bounds(each)] for each in ranges[:1]]
    for node in main_accesses(program):
        if node.indices[-1].axes == (level.axis,) and node.memory.extents[-1] in host and all(map(all, counts)):
            is_shared = len(node.indices) == 1
            segments = "".join(f" * steps({', '.join(map(str, count))})" for count in counts * is_shared)
            return host[node.memory.extents[-1]], segments
    return None
