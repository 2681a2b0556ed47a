"""The kernels that together serve every call of a program: fast ones for the usual cases, and one for the rest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from tilewheel import ir
from tilewheel.ir import Axis

from tilewheel_simt.emitter import Emitter
from tilewheel_simt.host import host_expressions
from tilewheel_simt.kernel import Kernel, print_kernel
from tilewheel_simt.layout import log2
from tilewheel_simt.passes import hoist_dot_sides, is_chained, is_copy, is_thin, load_early, reduce_thin_dots
from tilewheel_simt.regridding import lift_loop, tile_strided_loops
from tilewheel_simt.scheduling import Access, Case, Machine, schedule
from tilewheel_simt.streaming import stream

_MOST_HELD = 16384
"""Elements of one tile, in a program without dots."""
_MOST_CARRIED = 1 << 20
"""Elements of a tile that cannot be streamed. Most of such a tile lies in local memory."""
_LONGEST_DOT_AXES = (256, 64)
"""With dots, the longest axis that is held whole: the first of these for which the tiles fit."""
_SHORT_ROW, _LONG_ROW = 64, 4096
_FEW_ROWS = 8


def plan(program: ir.Program, machine: Machine, has_own_products: bool = False) -> list[Kernel]:
    """The first kernel whose conditions hold is the one to launch.

    The last has none, unless the program carries a whole axis of run-time extent, which limits that extent.
    With `has_own_products`, the backend puts its own kernels for aligned matrix products before the last.
    """
    program = prepare(program, machine)
    kernels: list[Kernel] = []
    for case in [*_thin_cases(program, machine), *list(_cases(program, machine))[-has_own_products:]]:
        kernel = _fitted(reduce_thin_dots(program, case.single), machine, case, f"{program.symbol}_{len(kernels)}")
        if not any(set(earlier.conditions) <= set(kernel.conditions) for earlier in kernels):
            kernels.append(kernel)
    return kernels


def prepare(program: ir.Program, machine: Machine) -> ir.Program:
    """Refuses dtypes that the target lacks, and rewrites the dots that no matrix unit is to see."""
    target = machine.target
    typed: list[ir.Value | ir.Memory] = [*program.operands, *program.scalars]
    for thing in typed + ir.nodes_of(program, ir.Value):
        if thing.dtype not in target.dtypes:
            raise target.refusal(f"has no {thing.dtype}", thing.location, "use another dtype, or leave this target out")
    levels = ir.tile_levels(program)

    def is_scaled_by_unit(dot: ir.Dot) -> bool:
        level, left, right = levels.get(dot.over), set(dot.left.axes), set(dot.right.axes)
        starts_at_block = level is None or (ir.constant(level.start) == 0 and (dot.over.size or 0) % 32 == 0)
        is_matrix = left & right == {dot.over} and len(left) > 1 and len(right) > 1
        return starts_at_block and is_matrix and any(unit.shapes_for(dot) for unit in machine.units)

    if not all(is_scaled_by_unit(node) for node in ir.nodes_of(program, ir.Dot) if node.scales):
        program = ir.expand_scaled_dots(program)
    program = tile_strided_loops(program)
    return lift_loop(ir.remove_dead_code(hoist_dot_sides(reduce_thin_dots(program))))


def _shapes(program: ir.Program) -> list[tuple[Axis, ...]]:
    return list(dict.fromkeys(node.axes for node in ir.nodes_of(program, ir.Value)))


def _has_dots(program: ir.Program) -> bool:
    return bool(ir.nodes_of(program, ir.Dot))


def _unbounded(program: ir.Program) -> list[Axis]:
    axes = dict.fromkeys(axis for shape in _shapes(program) for axis in shape)
    return [axis for axis in axes if axis.extent and axis.size is None]


def dot_cases(program: ir.Program) -> list[Case]:
    """The aligned cases of a program with dots: one, or a few sizes if it carries an axis of run-time extent."""
    unbounded = _unbounded(program)
    _, held = stream(program, unbounded)
    return [
        Case(True, {axis: most for axis in unbounded if axis in held}) for most in ((64, 128, 256) if held else (0,))
    ]


def turnable_loads(program: ir.Program) -> list[ir.Load]:
    """The sides of a program's only dot that a caller may well pass transposed: `a @ b.T` is as usual as `a @ b`."""
    dots = ir.nodes_of(program, ir.Dot)
    sides = map(ir.without_exact_casts, (dots[0].left, dots[0].right) if len(dots) == 1 else ())
    return [
        side
        for side in sides
        if isinstance(side, ir.Load) and is_copy(side) and side.dtype.is_float and side.dtype.bits in (16, 32)
        if len(side.indices) <= 3 and len(side.axes) == 2 and all(index.axes for index in side.indices[-2:])
        if ir.classify(side).kind is ir.AccessKind.TENSOR
    ]


def _thin_cases(program: ir.Program, machine: Machine) -> Iterator[Case]:
    """A product with a few rows is bound by reading the other side, which sums in registers do best."""
    dots, host = ir.nodes_of(program, ir.Dot), host_expressions(program)
    has_unit = any(unit.shapes_for(dot) for dot in dots for unit in machine.units)
    if not dots or dot_cases(program)[0].limits or (has_unit and is_chained(program)):
        return
    for level in program.grid.levels:
        is_open = isinstance(level, ir.Tiles) and level.axis.size is None and {level.start, level.stop} <= host.keys()
        if isinstance(level, ir.Tiles) and is_open and all(is_thin(dot, level.axis) for dot in dots):
            is_few = f"steps({host[level.start]}, {host[level.stop]}, 1) <= {1 if has_unit else _FEW_ROWS}"
            others = [load.memory for load in turnable_loads(program) if level.axis not in load.axes]
            for turned in ([], *([memory] for memory in others)):
                yield Case(True, transposed=frozenset(turned), single=level.axis, conditions=(is_few,))
            return


def _cases(program: ir.Program, machine: Machine) -> Iterator[Case]:
    if _has_dots(program):
        aligned = dot_cases(program)
        yield from (*aligned, Case(False, aligned[-1].limits))
        return
    unbounded = _unbounded(program)
    _, held = stream(program, unbounded)
    uses = Counter(Case().contiguous_axis(node) for node in ir.walk(program) if isinstance(node, Access))
    together = max(len(held.intersection(shape)) for shape in [(), *_shapes(program)])
    most = 1 << log2(_MOST_HELD) // max(together, 1)
    limits = {axis: most for axis in unbounded if axis in held}
    if row := max(unbounded, key=lambda axis: (axis in held, uses[axis]), default=None):
        yield Case(False, {**limits, row: min(_SHORT_ROW, most)})
        for length in machine.row_classes:
            if length <= most:
                yield Case(True, {**limits, row: length})
        for length in machine.unaligned_row_classes:
            if length <= most:
                yield Case(False, {**limits, row: length}, dense_axis=row)
        if row in held:
            yield Case(False, {**limits, row: min(1024, most)})
        else:
            assert row.extent
            is_long = (f"{_LONG_ROW} <= {host_expressions(program)[row.extent]}",)
            yield from (Case(is_aligned, limits, conditions=is_long, long_axis=row) for is_aligned in (True, False))
    if row is None or row in held:
        yield Case(True, limits)
    yield Case(False, limits)


def streamed(program: ir.Program, case: Case, longest: int = _LONGEST_DOT_AXES[0]) -> ir.Program:
    """`program` with the axes that `case` does not bound, and the fixed ones that are too long, turned into loops."""
    long = {axis for axis in _unbounded(program) if axis not in case.limits}

    def size(axis: Axis) -> int:
        return 1 if axis in long else 1 << log2(case.limits.get(axis) or axis.size or 1)

    if _has_dots(program):
        long |= {axis for shape in _shapes(program) for axis in shape if size(axis) > longest}
    for shape in _shapes(program):
        while math.prod(map(size, shape)) > _MOST_HELD * (4 if _has_dots(program) else 1):
            long.add(max(shape, key=lambda axis: (axis not in case.limits, size(axis))))
    program = stream(program, long)[0]
    # Beside a product's result there is room only for vectors, such as a bias.
    return load_early(program, 1 if _has_dots(program) else max(1, *map(len, [(), *_shapes(program)])))


def _fitted(program: ir.Program, machine: Machine, case: Case, name: str) -> Kernel:
    """The kernel with the largest tiles that fit."""
    needed = 0
    has_dots = _has_dots(program)
    for longest in _LONGEST_DOT_AXES if has_dots else _LONGEST_DOT_AXES[:1]:
        looped = streamed(program, case, longest)
        for node in ir.walk(looped):
            if isinstance(node, ir.Value) and math.prod(axis.size or 1 for axis in node.axes) > _MOST_CARRIED:
                raise machine.target.refusal(
                    f"cannot keep a tile of more than {_MOST_CARRIED:,} elements",
                    node.location,
                    "loop over it with `tiles`",
                )
        blockings = list(machine.blocking.shrinking()) if has_dots else [machine.blocking]
        for blocking in blockings:
            chosen = schedule(looped, machine, case, blocking)
            if chosen.threads > machine.max_threads:
                raise machine.target.refusal(
                    f"runs at most {machine.max_threads} threads in an instance", program.location, "ask for fewer"
                )
            if chosen.product_registers <= blocking.registers or blocking is blockings[-1]:
                kernel = print_kernel(Emitter(chosen), name)
                if (needed := kernel.entry.shared_bytes) <= machine.shared_bytes:
                    return kernel
    raise machine.target.refusal(
        f"has {machine.shared_bytes:,} bytes of shared memory for an instance, and this kernel needs {needed:,}",
        (program.shared or [program])[0].location,
        "make `shared` arrays or fixed tiles smaller",
    )
