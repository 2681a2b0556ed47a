"""Estimates the clock cycles of a pipelined kernel, well enough to choose between tilings at a launch."""

from __future__ import annotations

from tilewheel import ir
from tilewheel_simt import Product

from tilewheel_cuda.launches import Cost
from tilewheel_cuda.pipeline.consumer import Consumer
from tilewheel_cuda.pipeline.fma import Fma
from tilewheel_cuda.pipeline.wgmma import Wgmma

# What a multiprocessor does in a cycle, with 16-bit sides. The fetched bytes are for when all the others fetch too.
_WGMMA_PRODUCTS, _MMA_PRODUCTS, _FETCHED_BYTES, _SHARED_BYTES, _INSTRUCTIONS = 2048, 1024, 50, 96, 128
_STEP_CYCLES, _INSTANCE_CYCLES = 100, 600
"""The least that a step takes, and what it takes to empty and refill the tensor cores."""
_PING_PONG_SLOWDOWN = 1.09
"""Measured: its smaller tiles move more through shared memory."""
_UNKNOWN_LENGTH = 4096


def estimate(consumer: Consumer) -> Cost:
    schedule, design = consumer.schedule, consumer.design
    rings = [ring for ring in consumer.rings if ring.is_innermost]
    products = sum(map(_multiplying, schedule.products.values()))
    fetched = sum(copy.form.bytes // (1 + copy.is_multicast) for ring in rings for copy in ring.copies)
    step = max(products, fetched // _FETCHED_BYTES, _STEP_CYCLES)
    around = dict(ir.walk_nested(consumer.program))[rings[0].copies[0].load]
    loops = [region.over for region in around if isinstance(region, ir.Loop)]
    looping = " * ".join([f"{step}.0", *(_steps(consumer, loop) for loop in loops)])
    ending = _INSTANCE_CYCLES + _ending(consumer)
    if design.ping_pong:
        return Cost(f"maximum({looping} * {_PING_PONG_SLOWDOWN}, ({looping} + {2 * ending}) / 2)", ending)
    return Cost(f"({looping} + {ending}) * {1 + (design.resident - 1) / 2}")


def _multiplying(product: Product) -> int:
    count = (product.a.dtype.bytes << len(product.rows + product.columns + product.depth)) // 2
    if isinstance(product.unit, Fma):
        # A thread reads a vector for every four of its rows and columns at each step of the depth.
        rows, columns = (1 << len(set(bits) - set(product.layout)) for bits in (product.rows, product.columns))
        return int(count // 2 // _INSTRUCTIONS * (1 + (rows + columns) / (rows * columns)))
    if not isinstance(product.unit, Wgmma):
        return count // _MMA_PRODUCTS
    # A narrow instruction waits for shared memory, from which it reads 64 rows and its columns.
    return max(count // _WGMMA_PRODUCTS, 2 * count * (64 + product.shape.n) // (64 * product.shape.n) // _SHARED_BYTES)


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
