"""Estimates the clock cycles of a pipelined kernel, well enough to choose between tilings at a launch."""

from __future__ import annotations

from collections.abc import Iterator

from tilewheel import ir
from tilewheel_simt import Product, unpacks

from tilewheel_cuda.launches import Cost
from tilewheel_cuda.pipeline.consumer import Consumer
from tilewheel_cuda.pipeline.splitting import TERMS, SplitWgmma
from tilewheel_cuda.pipeline.wgmma import WARPGROUP, Wgmma

# What a multiprocessor does in a cycle, with 16-bit sides. The fetched bytes are for when all the others fetch too.
_WGMMA_PRODUCTS, _MMA_PRODUCTS, _FETCHED_BYTES, _SHARED_BYTES, _INSTRUCTIONS = 2048, 1024, 50, 96, 128
_STEP_CYCLES, _INSTANCE_CYCLES = 100, 600
"""The least that a step takes, and what it takes to empty and refill the tensor cores."""
_PING_PONG_SLOWDOWN = 1.09
"""Measured: its smaller tiles move more through shared memory."""
_UNKNOWN_LENGTH = 4096
_F64_PRODUCTS, _UNPACKING_STEP_CYCLES = 128, 500
_UNPACKING, _SPLITTING, _DRAINING = 3, 10, 12
"""Instructions for an element that is unpacked, cut into pieces, or stored without the copy engine."""


def estimate(consumer: Consumer) -> Cost:
    design, regions = consumer.design, dict(ir.walk_nested(consumer.program))
    inner = [ring for ring in consumer.rings if ring.slots.is_innermost]
    loops = []
    for block in dict.fromkeys(ring.block for ring in inner):
        copies = [copy for ring in inner if ring.block is block for copy in ring.copies]
        products = sum(_multiplying(consumer, consumer.schedule.products[dot]) for dot in ir.nodes_of(block, ir.Dot))
        fetched = sum(copy.form.bytes // (1 + copy.is_multicast) for copy in copies)
        counts = [_steps(consumer, region.over) for region in regions[block[0]] if isinstance(region, ir.Loop)]
        loops.append(" * ".join([f"{max(products, fetched // _FETCHED_BYTES, _STEP_CYCLES)}.0", *counts]))
    looping, once = f"({' + '.join(loops)})", _INSTANCE_CYCLES + _ending(consumer)
    ending = f"({' + '.join([str(once), *_draining(consumer)])})"
    if design.ping_pong:
        return Cost(f"maximum({looping} * {_PING_PONG_SLOWDOWN}, ({looping} + 2 * {ending}) / 2)", once)
    return Cost(f"({looping} + {ending}) * {1 + (design.resident - 1) / 2}", int(design.is_loose))


def _multiplying(consumer: Consumer, product: Product) -> int:
    count = 1 << len(product.rows + product.columns + product.depth)
    a, b = (1 << len(free + product.depth) for free in (product.rows, product.columns))
    if product.a.dtype is ir.f64:
        # With one warp to a scheduler, nothing hides the reads of its fragments.
        is_lone = consumer.schedule.threads == WARPGROUP
        return count * 5 // 4 // _F64_PRODUCTS + 2 * _STEP_CYCLES if is_lone else count // _F64_PRODUCTS
    if isinstance(product.unit, SplitWgmma):
        return len(TERMS) * count // _WGMMA_PRODUCTS + (a + b) * _SPLITTING // _INSTRUCTIONS + 2 * _STEP_CYCLES
    count = count * product.a.dtype.bytes // 2
    if not isinstance(product.unit, Wgmma):
        return count // _MMA_PRODUCTS
    if unpacks(consumer.program):
        return max(count // _WGMMA_PRODUCTS, a * _UNPACKING // _INSTRUCTIONS) + _UNPACKING_STEP_CYCLES
    # A narrow instruction waits for shared memory, from which it reads 64 rows and its columns.
    return max(count // _WGMMA_PRODUCTS, 2 * count * (64 + product.shape.n) // (64 * product.shape.n) // _SHARED_BYTES)


def _draining(consumer: Consumer) -> Iterator[str]:
    """The cycles that each store adds if its operand cannot be mapped."""
    for node, bulk in (pair for pair in consumer.bulk_stores.items() if pair[1].boxes.map.conditions):
        cycles = (_DRAINING << len(consumer.schedule.bits(node.value.axes))) // _INSTRUCTIONS
        yield f"{cycles} * (1 - {' * '.join(f'({each})' for each in bulk.boxes.map.conditions)})"


def _steps(consumer: Consumer, loop: ir.Level) -> str:
    bounds = [consumer.facts.host.get(bound) for bound in ir.bounds(loop)]
    if not isinstance(loop, ir.Tiles):
        return "1" if None in bounds else f"steps({', '.join(filter(None, bounds))})"
    size = consumer.schedule.sizes[loop.axis]
    if None in bounds:
        return str((consumer.schedule.sizes[loop.parent] if loop.parent else _UNKNOWN_LENGTH) / size)
    return f"steps({bounds[0]}, {bounds[1]}, {size})"


def _ending(consumer: Consumer) -> int:
    """The cycles of an instance's arithmetic and stores outside its loops."""
    instructions = 0
    for node in consumer.program.grid.body:
        if isinstance(node, ir.Map | ir.Store):
            weight = 8 if isinstance(node, ir.Store) or ir.OPS[node.op].domain == "float" else 1
            instructions += weight << len(consumer.schedule.bits(ir.union_axes(ir.inputs(node))))
    return instructions // 2 // _INSTRUCTIONS  # about two operations fuse into one instruction
