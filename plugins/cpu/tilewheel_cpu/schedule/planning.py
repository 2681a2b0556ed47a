"""Makes the plan: all that is decided about a program before any of it is printed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.ir import Node, Value

from tilewheel_cpu.analysis.accumulations import Accumulation, find_accumulations
from tilewheel_cpu.analysis.coalescing import Coalescing, coalesce
from tilewheel_cpu.analysis.costs import is_mostly_wide
from tilewheel_cpu.analysis.sharing import Sharing, find_sharing
from tilewheel_cpu.analysis.sums import LongSum, find_compensated, find_long_sums
from tilewheel_cpu.schedule.bands import Band, find_bands
from tilewheel_cpu.schedule.borrowing import Borrowing, find_borrowings
from tilewheel_cpu.schedule.buffers import Allocator, Buffer, Steps
from tilewheel_cpu.schedule.fusion import Fusion, Nest
from tilewheel_cpu.schedule.layout import Layout, choose_layout
from tilewheel_cpu.schedule.pipeline import prepare
from tilewheel_cpu.schedule.products import Product, see_product
from tilewheel_cpu.schedule.short_rows import ShortRows, find_short_rows
from tilewheel_cpu.schedule.strips import StripLoop, find_strip_loops, vectors_for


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
    running: Mapping[Value, ir.Carry]
    """Reductions that start from what a carry holds in place of the identity, and leave their result there."""
    long_sums: Mapping[ir.Carry, LongSum]
    compensated: tuple[ir.Memory, ...]
    rounded: frozenset[Value]
    short_rows: tuple[ShortRows, Plan] | None = None

    @property
    def transposes(self) -> bool:
        return any(nest.crossing for nest in self.nests)

    @property
    def streamable(self) -> list[ir.Memory]:
        """The outputs whose rows pass the cache by, if they are large. Narrower elements lose by it."""
        outputs = (each for each in self.program.operands if each.mode is ir.Mode.OUT and each.extents)
        return [] if self.products or self.transposes else [each for each in outputs if each.dtype.bits >= 32]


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
    accumulations, running = find_accumulations(program), dict(_running_reductions(program, layout))
    skipped = {found.carry.initial for found in accumulations.values() if found.is_from_zero}
    skipped |= {value for carry in running.values() for value in (carry.update, *ir.inputs(carry.update))}
    steps: Steps = {
        node: [fusion.steps(block, skipped) for block in ir.blocks(node)]
        for node, around in ir.walk_nested(program)
        if isinstance(node, ir.Region) and not any(region in strips for region in (*around, node))
    }
    nests = tuple(step for arms in steps.values() for arm in arms for step in arm if isinstance(step, Nest))
    buffers = Allocator(layout, fusion, steps, running, {}).allocate(program.grid)
    for nest in nests:
        nest.strip_vectors = _strip_vectors(nest, fusion, buffers, is_wide)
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
        running=running,
        long_sums=find_long_sums(program),
        compensated=tuple(dict.fromkeys(find_compensated(program))),
        rounded=_rounded_products(program, fusion),
    )


def _rounded_products(program: ir.Program, fusion: Fusion) -> frozenset[Value]:
    """A value is one number wherever it is used, so these are not fused into sums."""
    products = (node for node in ir.nodes_of(program, ir.Map) if node.op == "mul" and node.dtype.is_float)
    return frozenset(analysis.shared_products(program) | {p for p in products if p.name or p in fusion.recomputed})


def _running_reductions(program: ir.Program, layout: Layout) -> Iterator[tuple[Value, ir.Carry]]:
    """As of `total += x.sum(rows)` in a loop. So small tiles cost no more than large ones."""
    for part, found in analysis.carried_reductions(program).items():
        if part.axes and found.fade is None and layout.vector_axis(part.source.axes) not in part.over:
            yield part, found.carry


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
