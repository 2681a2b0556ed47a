"""The cases of a program without dots: for aligned, for dense and for any operands, a ladder of ever shorter rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis

from tilewheel_simt.machine import Machine
from tilewheel_simt.variants.cases import MOST_HELD, Case, general_case, is_open, main_accesses
from tilewheel_simt.variants.host import host_expressions

_SHORT_ALIGNED_ROWS, _SHORT_ROWS, _SHORT_TILINGS = (
    (16, 32, 64, 128, 512),
    (4, 16, 32, 64, 512, 2048),
    (4, 16, 32, 256, 2048),
)
_SHORT_LOOP = 64
_LONGEST_ACROSS = 256
"""A whole axis that is not contiguous, and longer than this, would crowd the contiguous one out of a tile."""
_MANY_ROWS, _SPLIT_ROWS = 1024, 64
_SIDE, _LONG_ROW, _VERY_LONG_ROW = 512, 4096, 32768

Ladder = list[Case]


def ladders(program: ir.Program, machine: Machine, has_vectors: bool = True) -> Iterator[Ladder]:
    """The aligned one, if `has_vectors`, the dense one, one for transposed inputs and the general one.

    Each starts with its longest class.
    """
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
    yield from _transposed(program, limits)
    yield from _planar(program, limits)
    yield from _transposed_stencil(program) if not unbounded else ()
    general = general_case(program, limits)
    yield [
        general,
        *(
            _by_row(Case(False, limits), row, most, [1024] * (row in held), (64, 1024)[: 1 + (row in held)])
            if row
            else []
        ),
    ]


def _transposed(program: ir.Program, limits: Mapping[Axis, int]) -> Iterator[Ladder]:
    """For matrices that are read once, and down whose many columns a tile can reach."""
    reduces = bool(ir.nodes_of(program, ir.Reduce))
    loads = [node for node in main_accesses(program) if analysis.is_copy(node)]
    loads = [node for node in loads if not any(axis.counts_parts for axis in ir.union_axes(node.indices))]
    loads = [node for node in loads if len(node.indices) == 2 or (reduces and len(node.indices) > 2)]
    host, rows = host_expressions(program), {x.axis: x for x in program.grid.levels if isinstance(x, ir.Tiles)}
    firsts = [axis for node in loads for axis in node.indices[-2].axes if axis in rows and is_open(axis)]
    is_reread = any(len(ir.union_axes(x.indices)) > 1 for x in ir.nodes_of(program, ir.Store)) and reduces
    # A copy serves a gather or a scatter better.
    is_plain = all(analysis.classify(node).kind is analysis.AccessKind.TENSOR for node in loads)
    is_plain &= max(Counter(node.memory for node in loads).values(), default=0) <= 2 and not analysis.scatters(program)
    if is_plain and all(index.axes for node in loads for index in node.indices[-2:]) and firsts and not is_reread:
        level = rows[firsts[0]]
        if host.keys() >= set(ir.bounds(level)):
            least = _SPLIT_ROWS if level.axis.size else _MANY_ROWS // (len(loads[0].indices) - 1)
            are_many = f"{least} <= steps({host[level.start]}, {host[level.stop]}, 1)"
            turned = frozenset(node.memory for node in loads)
            # Of three or more extents, these two are the likely ones to be long.
            lengths = dict.fromkeys(ir.union_axes(loads[0].indices[-2:]) * (len(loads[0].indices) > 2), _LONG_ROW)
            lengths |= {level.axis: _SPLIT_ROWS * 4} if level.axis.size else {}
            case = Case(False, limits, turned, conditions=(are_many,), is_dense=True, lengths=lengths)
            (across,), extent = loads[0].indices[-1].axes[-1:], loads[0].memory.extents[-1]
            if reduces and not lengths and not limits and extent in host and ir.constant(extent) is None:
                # Where the rows are long they are few, and each needs many threads.
                long = {level.axis: 2 * _MANY_ROWS, across: _VERY_LONG_ROW}
                yield [replace(case, conditions=(are_many, f"{_MANY_ROWS} <= {host[extent]}"), lengths=long)]
            yield [case]


def _planar(program: ir.Program, limits: Mapping[Axis, int]) -> Iterator[Ladder]:
    """For pixels whose channels lie in planes, and are read one by one."""
    loads = [node for node in main_accesses(program) if analysis.is_copy(node) and len(node.indices) > 2]
    lasts = [ir.constant(end) for node in loads for end in (node.indices[-1], node.memory.extents[-1])]
    if loads and None not in lasts and all(node.indices[-2].axes for node in loads):
        yield [Case(True, limits, frozenset(node.memory for node in loads))]


def _transposed_stencil(program: ir.Program) -> Iterator[Ladder]:
    """It is worked out down the columns, as its input lies, and only its results change their layout."""
    loaded, host = analysis.data_dependent(program), host_expressions(program)
    loads = [node for node in main_accesses(program) if isinstance(node, ir.Load) and analysis.is_copy(node)]
    is_repeated = len(loads) > 2 or bool(ir.nodes_of(program, ir.Loop))
    if not (is_repeated and len({node.memory for node in loads}) == 1 and len(loads[0].indices) > 1):
        return
    tiles = {x.axis: x for x in program.grid.levels if isinstance(x, ir.Tiles) and x.axis.size is None}
    shapes = {tuple(index.axes for index in node.indices[-2:]) for node in loads}
    sides = [axis for axes in shapes.pop() if len(axes) == 1 for axis in axes if axis in tiles]
    is_plain = not (
        shapes or ir.nodes_of(program, ir.Reduce, ir.Scan, ir.Fold, ir.Atomic) or analysis.scatters(program)
    )
    is_plain &= all(loaded.isdisjoint(node.indices) and set(sides) <= set(node.axes) for node in loads)
    is_plain &= all(each.mode in (ir.Mode.IN, ir.Mode.OUT) for each in program.operands)
    if is_plain and len(set(sides)) == 2 and all(host.keys() >= set(ir.bounds(tiles[axis])) for axis in sides):
        are_long = (f"{_SHORT_LOOP} <= steps({host[tiles[x].start]}, {host[tiles[x].stop]}, 1)" for x in sides)
        lengths, turned = dict.fromkeys(sides, _SIDE * 3 // 2), frozenset([loads[0].memory])
        yield [Case(False, {}, turned, conditions=tuple(are_long), is_dense=True, lengths=lengths)]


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
        is_short = f"steps({host[level.start]}, {host[level.stop]}, 1) <= {_SHORT_LOOP}"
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
        return None if is_fixed else (f"steps({host[level.start]}, {host[level.stop]}, 1)", "")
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
