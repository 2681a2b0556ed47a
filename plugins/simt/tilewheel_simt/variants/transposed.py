"""The cases for inputs that are contiguous along their last dimension but one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis

from tilewheel_simt.variants.cases import AccessNode, Case, is_open, main_accesses
from tilewheel_simt.variants.host import host_expressions, instance_count

_MANY_ROWS, _SPLIT_ROWS, _SPLIT_TILES, _FEW_ROWS, _LEAST_SIDE = 1024, 256, 32, 8, 16
_SHORT_ROW, _SIDE, _LONG_ROW, _CELLS = 96, 768, 4096, 1 << 26
_SHORT_LOOPS, _ROWS_A_STEP = (128, 16), 64
_HELD_ROWS = 1024, 256, 128, 64, 32, 16
"""A tile that held a longer row would reach too few cells down each column."""
_HELD_BESIDE_A_LOOP = 64
"""The longest class, where a loop serves any length."""
_NEAR_BYTES = 8
"""A row whose cells lie no further apart is read well enough by a kernel for any strides."""


def transposed_ladders(program: ir.Program, limits: Mapping[Axis, int]) -> Iterator[list[Case]]:
    yield from _boxes(program, limits)
    yield list(_planar(program, limits))
    yield [] if passes.unbounded_axes(program) else list(_stencil(program))


def _boxes(program: ir.Program, limits: Mapping[Axis, int]) -> Iterator[list[Case]]:
    """For matrices that are read once, and down whose columns a tile can reach."""
    reduces, host = bool(ir.nodes_of(program, ir.Reduce)), host_expressions(program)
    loads = _box_loads(program)
    tiles = {x.axis: x for x in program.grid.levels if isinstance(x, ir.Tiles) and is_open(x.axis)}
    level = next((tiles[axis] for node in loads for axis in node.indices[-2].axes if axis in tiles), None)
    if level is None or not host.keys() >= set(ir.bounds(level)):
        return
    first, is_split = loads[0], bool(level.axis.size)
    least = _NEAR_BYTES // first.memory.dtype.bytes + 1 if is_split else _MANY_ROWS // (len(first.indices) - 1)
    are_many = f"{least} <= {(rows := instance_count([level], host, {}))}"
    # Of three or more extents, these two are the likely ones to be long.
    lengths = dict.fromkeys(ir.union_axes(first.indices[-2:]) * (len(first.indices) > 2), _LONG_ROW)
    lengths |= {level.axis: _SPLIT_ROWS} if is_split else {}
    turned = frozenset(node.memory for node in loads)
    case = Case(False, limits, turned, conditions=(are_many,), is_dense=True, lengths=lengths, tiles=_SPLIT_TILES)
    across, extent = first.indices[-1].axes[-1], first.memory.extents[-1]
    is_reread = any(len(ir.union_axes(x.indices)) > 1 for x in ir.nodes_of(program, ir.Store))
    is_reread &= reduces and not is_split
    ladder = [case] * (not is_reread and across not in limits)
    if ladder and reduces and not lengths and not limits and extent in host and ir.constant(extent) is None:

        def of_length(length: int, *conditions: str) -> Case:
            typical = {level.axis: _CELLS // length, across: length}
            share = _MANY_ROWS * length / _CELLS
            return replace(case, conditions=(are_many, *conditions), lengths=typical, least_share=share)

        # Rows that are few for their length each need many threads.
        are_few = f"{rows} <= {_ROWS_A_STEP} * steps(0, {host[extent]}, 1)"
        yield _with_vectors(of_length(8 * _LONG_ROW, are_few, f"{rows} <= {6 * _MANY_ROWS}"))
        yield _with_vectors(of_length(_LONG_ROW, are_few))
        shorter = (of_length(n * 3 // 8, f"{host[extent]} <= {n}") for n in _SHORT_LOOPS)
        ladder = [of_length(_SIDE // 2), *(replace(each, is_optional=True) for each in shorter)]
    if ladder and reduces and lengths:
        ladder = _with_vectors(case)
        if len(first.indices) > 2 and not limits and extent in host:
            is_short = f"{host[extent]} <= {_MANY_ROWS}"
            short = replace(case, conditions=(are_many, is_short), lengths={**lengths, across: _SHORT_ROW})
            yield _with_vectors(replace(short, tiles=2 * _SPLIT_TILES))
    if across in passes.unbounded_axes(program) and limits.keys() <= {across}:
        longest = limits.get(across) or (_HELD_BESIDE_A_LOOP if ladder else _HELD_ROWS[0])
        for held in ({across: most} for most in _HELD_ROWS if (across.typical or 0) <= most <= longest):
            ladder.append(replace(case, limits=held, lengths=held, is_optional=bool(ladder)))
    elif ladder and is_split:
        few = replace(case, lengths={**lengths, level.axis: _FEW_ROWS * 3 // 4}, tiles=4 * _SPLIT_TILES)
        ladder.append(replace(few, conditions=(are_many, f"{rows} <= {_FEW_ROWS}")))
    yield ladder


def _with_vectors(case: Case) -> list[Case]:
    """And after it the same with vectors down the columns. The model misses their gain in a narrow batch."""
    is_needed = any(each.dtype.bits <= 16 and len(each.shape) > 2 for each in case.transposed)
    return [case, replace(case, is_aligned=True, is_optional=not is_needed)]


def _box_loads(program: ir.Program) -> list[AccessNode]:
    """The main ones, if all take plain boxes. A copy serves a gather or a scatter better."""
    reduces = bool(ir.nodes_of(program, ir.Reduce))
    loads = [node for node in main_accesses(program) if analysis.is_copy(node)]
    loads = [node for node in loads if not any(axis.counts_parts for axis in ir.union_axes(node.indices))]
    loads = [node for node in loads if len(node.indices) == 2 or (reduces and len(node.indices) > 2)]
    is_plain = all(analysis.classify(node).kind is analysis.AccessKind.TENSOR for node in loads)
    is_plain &= max(Counter(node.memory for node in loads).values(), default=0) <= 2 and not analysis.scatters(program)
    return loads * (is_plain and all(index.axes for node in loads for index in node.indices[-2:]))


def with_planes(program: ir.Program) -> frozenset[ir.GlobalOperand]:
    """The inputs whose few channels a caller may well keep in a plane each."""
    read = {node.memory for node in main_accesses(program) if analysis.is_copy(node) and len(node.indices) > 1}
    return frozenset(
        each
        for each in program.operands
        if each in read and each.mode is ir.Mode.IN
        if ir.constant(each.extents[-1]) in passes.CHANNELS and ir.constant(each.extents[-2]) is None
    )


def _planar(program: ir.Program, limits: Mapping[Axis, int]) -> Iterator[Case]:
    """For pixels whose channels lie in planes, and are read one by one."""
    loads = [node for node in main_accesses(program) if analysis.is_copy(node) and len(node.indices) > 2]
    lasts = [ir.constant(end) for node in loads for end in (node.indices[-1], node.memory.extents[-1])]
    if loads and None not in lasts and all(node.indices[-2].axes for node in loads):
        yield Case(True, limits, frozenset(node.memory for node in loads))


def _stencil(program: ir.Program) -> Iterator[Case]:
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
    is_plain &= all((ir.constant(tiles[axis].stop) or _LEAST_SIDE) >= _LEAST_SIDE for axis in sides)
    if is_plain and len(set(sides)) == 2 and all(host.keys() >= set(ir.bounds(tiles[axis])) for axis in sides):
        counts = [instance_count([tiles[x]], host, {}) for x in sides]
        are_long = *(f"{_LEAST_SIDE} <= {x}" for x in counts), f"{4 * _LEAST_SIDE**2} <= {' * '.join(counts)}"
        lengths, turned = dict.fromkeys(sides, _SIDE), frozenset([loads[0].memory])
        yield Case(False, {}, turned, conditions=are_long, is_dense=True, lengths=lengths)
