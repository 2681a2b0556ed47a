"""Makes the plan: all that is decided about a program before any of it is printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Node, Value

from tilewheel_cpu.analysis.accesses import Access, density, walks_a_line
from tilewheel_cpu.analysis.accumulations import Accumulation, find_accumulations
from tilewheel_cpu.analysis.coalescing import Coalescing, coalesce
from tilewheel_cpu.analysis.costs import LANES, cost_of, is_mostly_wide
from tilewheel_cpu.analysis.sharing import Sharing, find_sharing
from tilewheel_cpu.analysis.sums import LongSum, find_compensated, find_long_sums
from tilewheel_cpu.schedule.bands import Band, find_bands
from tilewheel_cpu.schedule.borrowing import Borrowing, find_borrowings
from tilewheel_cpu.schedule.buffers import Allocation, Buffer, Steps
from tilewheel_cpu.schedule.fusion import Fusion, Nest, Step
from tilewheel_cpu.schedule.layout import Layout, choose_layout
from tilewheel_cpu.schedule.pipeline import prepare
from tilewheel_cpu.schedule.products import Product, see_product
from tilewheel_cpu.schedule.short_rows import ShortRows, find_short_rows
from tilewheel_cpu.schedule.strips import StripLoop, find_strip_loops, vectors_for

_SHORT_BODY, _LEAN_BODY, _JAMMED_BODY = 24, 48, 6
"""In instructions."""


@dataclass(frozen=True)
class Plan:
    program: ir.Program
    coalescing: Coalescing
    filled: tuple[bool, ...]
    """For each operand, whether every cell is assigned."""
    layout: Layout
    is_wide: bool
    """Whether a vector has the lanes of one register of 64-bit numbers."""
    sharing: Sharing
    products: Mapping[ir.Dot, Product]
    strips: Mapping[Node, StripLoop]
    fusion: Fusion
    steps: Steps
    nests: tuple[Nest, ...]
    buffers: Mapping[Value, Buffer]
    accumulations: Mapping[ir.Dot, Accumulation]
    borrowings: tuple[Borrowing, ...]
    bands: Mapping[tuple[Nest, Node], Band]
    long_sums: Mapping[ir.Carry, LongSum]
    compensated: tuple[ir.Memory, ...]
    rounded: frozenset[Value]
    short_rows: tuple[ShortRows, Plan] | None = None

    @property
    def transposes(self) -> bool:
        return any(nest.crossing for nest in self.nests)

    def may_stream(self, access: Access) -> bool:
        """Whether its vectors are written past the cache, if the output is large. Narrower elements lose by it."""
        is_plain = not (self.products or self.transposes)
        return (
            is_plain
            and access.memory.mode is ir.Mode.OUT
            and isinstance(access, ir.Store)
            and access.memory.dtype.bits >= 32
        )

    def is_transposed_output(self, access: Access) -> bool:
        """Its rows are short and far apart, so reading them only to overwrite them costs the most."""
        is_output = isinstance(access, ir.Store) and access.memory.mode is ir.Mode.OUT
        return self.transposes and is_output and len(ir.loop_axes(access)) > 1


def make_plan(program: ir.Program) -> Plan:
    filled = tuple(each.mode is ir.Mode.OUT and analysis.is_covered(program, each) for each in program.operands)
    written, coalescing = coalesce(program)
    program = prepare(written)
    layout = choose_layout(program)
    plan = _plan(program, layout, coalescing, filled, is_mostly_wide(program, layout.vector_axis))
    if short := find_short_rows(written, program, layout, coalescing):
        second = _plan(short.program, short.layout, Coalescing((), ()), filled, plan.is_wide)
        return replace(plan, short_rows=(short, second))
    return plan


def _plan(program: ir.Program, layout: Layout, coalescing: Coalescing, filled: tuple[bool, ...], is_wide: bool) -> Plan:
    sharing = find_sharing(program, layout.vector_axis)
    products = {dot: see_product(dot, layout) for dot in ir.nodes_of(program, ir.Dot)}
    strips: dict[Node, StripLoop] = {each.loop: each for each in find_strip_loops(program.grid.body, layout, is_wide)}
    fusion = Fusion(program, layout, sharing, products, strips)
    accumulations = find_accumulations(program)
    skipped = {found.carry.initial for found in accumulations.values() if found.is_from_zero}
    skipped |= {value for carry in fusion.running.values() for value in (carry.update, *ir.inputs(carry.update))}
    steps: Steps = {
        node: [fusion.steps(block, skipped) for block in ir.blocks(node)]
        for node, around in ir.walk_nested(program)
        if isinstance(node, ir.Region) and not any(region in strips for region in (*around, node))
    }
    nests = tuple(step for arms in steps.values() for arm in arms for step in arm if isinstance(step, Nest))
    buffers: dict[Value, Buffer] = {}
    Allocation(fusion, steps, buffers, program.grid, 0).run()
    for arm in (arm for arms in steps.values() for arm in arms):
        for nest in (step for step in arm if isinstance(step, Nest)):
            nest.strip_vectors = _strip_vectors(nest, fusion, buffers, is_wide)
            nest.is_jammed = _is_worth_jamming(nest, fusion, is_wide)
            is_hot = _is_hot(nest, arm, nests)
            nest.is_unrolled = is_hot and _is_short(nest, fusion, _SHORT_BODY)
            nest.has_lean_rows = (
                is_hot and not products and _is_short(nest, fusion, _LEAN_BODY) and _has_dense_rows(nest, fusion)
            )
    return Plan(
        program=program,
        coalescing=coalescing,
        filled=filled,
        layout=layout,
        is_wide=is_wide,
        sharing=sharing,
        products=products,
        strips=strips,
        fusion=fusion,
        steps=steps,
        nests=nests,
        buffers=buffers,
        accumulations=accumulations,
        borrowings=tuple(find_borrowings(program, accumulations, fusion, steps, buffers)),
        bands={(band.nest, band.access): band for band in find_bands(program, fusion, steps)},
        long_sums=find_long_sums(program),
        compensated=tuple(dict.fromkeys(find_compensated(program))),
        rounded=_rounded_products(program, fusion),
    )


def _rounded_products(program: ir.Program, fusion: Fusion) -> frozenset[Value]:
    """A value is one number wherever it is used, so these are not fused into sums."""
    products = (node for node in ir.nodes_of(program, ir.Map) if node.op == "mul" and node.dtype.is_float)
    return frozenset(analysis.shared_products(program) | {p for p in products if p.name or p in fusion.recomputed})


def _strip_vectors(nest: Nest, fusion: Fusion, buffers: Mapping[Value, Buffer], is_wide: bool) -> int:
    """Rows that come from memory are better read whole."""
    reductions = [root for root in nest.roots if isinstance(root, ir.Reduce) and root.over == nest.axes[-2:-1]]
    others = [node for node in fusion.nodes(nest) if node not in reductions]
    is_made_of_tiles = all(
        not set(nest.axes[-2:]) <= set(ir.loop_axes(node)) and node not in nest.roots
        if isinstance(node, ir.Load)
        else isinstance(node, ir.Const | ir.Index | ir.Map) and node not in buffers
        for node in others
    )
    return vectors_for(reductions, nest.axes[-1], is_wide) if reductions and is_made_of_tiles else 0


def _is_worth_jamming(nest: Nest, fusion: Fusion, is_wide: bool) -> bool:
    """A short body waits for its loads, and for its few totals' last step."""
    if not (nest.strip_vectors and len(nest.axes) > 2 and len(nest.roots) == 1):
        return False
    (root,), (*_, outer, rows, axis) = nest.roots, nest.axes
    is_shared = any({rows, axis} <= {*leaf.axes} and outer not in leaf.axes for leaf in fusion.leaves(root))
    fits = is_wide or all(value.dtype.bits < 64 for value in ir.results(root))
    work = sum(cost_of(node) for node in fusion.nodes(nest) if axis in ir.loop_axes(node))
    return is_shared and fits and work <= _JAMMED_BODY


def _is_hot(nest: Nest, beside: Sequence[Step], nests: Sequence[Nest]) -> bool:
    """Whether it may take much of the time. One that starts or ends a loop of dots does not."""
    has_dots = ir.nodes_of([step for step in beside if isinstance(step, ir.Loop)], ir.Dot)
    return not has_dots and not any(set(nest.axes) < set(other.axes) for other in nests)


def _has_dense_rows(nest: Nest, fusion: Fusion) -> bool:
    """Whether it has rows of run-time length in memory, and takes each of their cells in turn."""
    axis, lines = nest.axes[-1], fusion.lines(nest)
    return len(nest.axes) > 1 and axis.size is None and bool(lines) and all(density(x, axis) == 1 for x in lines)


def _is_short(nest: Nest, fusion: Fusion, most: int) -> bool:
    """More copies of a longer body gain little, and take long to compile."""
    axis = nest.axes[-1]
    nodes = [node for node in fusion.nodes(nest) if axis in ir.loop_axes(node)]
    gathers = any(isinstance(node, ir.Load) and not walks_a_line(node, axis) for node in nodes)
    return sum(map(cost_of, nodes)) <= most and not gathers and (axis.size is None or axis.size >= 4 * LANES)
