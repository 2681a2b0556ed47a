"""The cost model: a middling core, and what each node costs on it.

One printed kernel serves every instruction set and every extent, so the figures are rough, and lengths that only the
call knows are guessed. The vector axis, the lanes, fusion, tile sizes and the number of threads all come from here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tilewheel import ir
from tilewheel.ir import Axis, Node

from tilewheel_cpu.analysis.accesses import density, line_along, place_of

LANES, REGISTERS = 8, 16
CACHE_LINE, PAGE, L1, L2 = 64, 4 << 10, 32 << 10, 512 << 10
"""In bytes. The hardware prefetches a run of memory up to the end of its page."""

GUESSED_EXTENT, GUESSED_TILE, GUESSED_WHOLE_AXIS, GUESSED_STEPS = 1 << 14, 128, 32, 256

_ONE_INSTRUCTION = {"add", "sub", "mul", "and", "or", "xor", "eq", "ne", "lt", "le", "neg", "not", "abs", "where"}
_ONE_INSTRUCTION |= {"isnan", "shl", "shr"}
_INSTRUCTIONS = {"broadcast": 0, "bitcast": 0, "maximum": 2, "minimum": 2, **dict.fromkeys(_ONE_INSTRUCTION, 1)}
_FUNCTION = 12
GATHER = 3 * LANES
"""The instructions for a vector whose elements are read or written one by one, or transposed."""
LONGEST_SHORT_ROW = 3 * LANES
_SQUARE = 6 * LANES
"""The instructions that transpose a vector's worth of short rows."""
_ACCESS, _MULTIPLY_ADD = 4, 0.5
_START_OF_A_LINE, _FOLD = 16, 24
"""The instructions that each row takes to find an access's line, and to combine a reduction's lanes."""
_DOUBLINGS, _SORTING = 4, 50 * LANES
_INSTRUCTIONS_A_CYCLE = 2

VectorAxis = Callable[[tuple[Axis, ...]], Axis]


def cost_of(node: Node) -> int:
    """In instructions for each vector, if its accesses are contiguous and in the cache."""
    if isinstance(node, ir.Map) and node.op == "cast":
        return _cost_of_cast(node.args[0].dtype, node.dtype)
    if isinstance(node, ir.Map):
        return _INSTRUCTIONS.get(node.op, _FUNCTION)
    if isinstance(node, ir.Fold):
        return sum(map(cost_of, node.combine.body))
    return 0 if isinstance(node, ir.Const | ir.Index) else 1


def _cost_of_cast(source: ir.DType, target: ir.DType) -> int:
    if any(dtype.is_float and dtype.bits == 8 for dtype in (source, target)):
        return _FUNCTION
    is_rounded_by_hand = target is ir.bf16 or (source.is_float and target.is_integer)
    return _FUNCTION // 2 if is_rounded_by_hand else 3 if 64 in (source.bits, target.bits) else 1


def crosses_rows(access: ir.Load | ir.Store, along: Axis) -> bool:
    """Whether each element along the axis lies in a cache line of its own, which others of the tile share."""
    later = ir.union_axes(access.indices[place_of(access, along) + 1 :])
    per_line = 8 * CACHE_LINE // access.memory.dtype.bits
    return any(axis is not along and (axis.size or per_line) >= per_line for axis in later)


def _gathering(access: ir.Load | ir.Store, along: Axis) -> float:
    """The instructions for a vector of cells that are not neighbours."""
    for row in access.indices[-1].axes if line_along(access, along) and not access.memory.mode.adds else ():
        length = guessed_length(row)
        if row is not along and density(access, row) == 1 and LANES // 2 < length <= LONGEST_SHORT_ROW:
            is_next = place_of(access, along) == len(access.indices) - 2
            return _ACCESS * (1 if is_next else 1.5) + _SQUARE * -(-length // LANES) / length
    return GATHER * (1 + crosses_rows(access, along))


def cycles_of(node: Node, along: Axis | None) -> float:
    """For each element, in vectors `along` an axis or else as a scalar."""
    instructions: float = _MULTIPLY_ADD if isinstance(node, ir.Dot) else cost_of(node)
    if isinstance(node, ir.Load | ir.Store):
        is_gathered = along and not 0 < abs(density(node, along)) <= 2
        instructions = _gathering(node, along) if along and is_gathered else _ACCESS
    elif isinstance(node, ir.Scan) and along is node.over:
        instructions = 2 * _DOUBLINGS
    elif isinstance(node, ir.Fold) and along is node.over:
        instructions = _DOUBLINGS * (instructions + len(node.args))
    elif isinstance(node, ir.Take) and along in (node.over, *node.position.axes):
        instructions = GATHER
    elif isinstance(node, ir.Sort):
        instructions = _SORTING if node.ranks is node.over else _ACCESS
    return instructions / _INSTRUCTIONS_A_CYCLE / (LANES if along else 1)


def guessed_length(axis: Axis) -> int:
    if axis.size is not None:
        return axis.size
    return min(filter(None, (GUESSED_TILE if axis.extent is None else GUESSED_WHOLE_AXIS, axis.typical, axis.most)))


def _guessed_steps(level: ir.Level, extent: int) -> float:
    if isinstance(level, ir.Tiles):
        return min(extent, level.axis.typical or extent) / guessed_length(level.axis) if level.parent is None else 1
    start, stop, step = [*map(ir.constant, ir.bounds(level)), None, None, None][:3]
    return extent if start is None or stop is None or not step else max(0, (stop - start) / step)


def guessed_elements(program: ir.Program) -> Iterator[tuple[Node, float]]:
    """Each node of the instances, with the number of positions at which a launch computes it."""
    for node, around in ir.walk_nested(program.grid.body):
        if not isinstance(node, ir.Region):
            steps = [_guessed_steps(level, GUESSED_EXTENT) for level in program.grid.levels]
            steps += [_guessed_steps(level, GUESSED_STEPS) for region in around for level in ir.levels(region)]
            yield node, math.prod([*steps, *map(guessed_length, ir.loop_axes(node))])


def guessed_cycles(program: ir.Program, vector_axis: VectorAxis) -> float:
    """For a whole launch. A short vector axis leaves lanes idle, and starts many rows."""
    total = 0.0
    for node, elements in guessed_elements(program):
        if not (axes := ir.loop_axes(node)):
            total += elements * cycles_of(node, None)
        elif elements:
            along = vector_axis(axes)
            row = _START_OF_A_LINE if isinstance(node, ir.Load | ir.Store) else cost_of(node)
            row = _FOLD if isinstance(node, ir.Reduce) and along in node.over else row
            length = guessed_length(along)
            work = -(-length // LANES) * LANES * cycles_of(node, along)
            total += elements / length * (work + row / _INSTRUCTIONS_A_CYCLE)
    return total


def is_mostly_wide(program: ir.Program, vector_axis: VectorAxis) -> bool:
    """Whether vectors should have the lanes of one register of 64-bit numbers.

    Those of narrower numbers then take twice the instructions. Otherwise the wide ones pass through memory.
    """
    costs = {True: 0.0, False: 0.0}
    for node, elements in guessed_elements(program):
        if (axes := ir.loop_axes(node)) and not isinstance(node, ir.Dot):
            vectors = (value for value in (*ir.inputs(node), *ir.results(node)) if vector_axis(axes) in value.axes)
            costs[any(value.dtype.bits == 64 for value in vectors)] += elements * cost_of(node)
    return 4 * costs[True] > costs[False]
