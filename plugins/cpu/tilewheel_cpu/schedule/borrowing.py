"""Finds accumulators that can lie in the output which they end up in, which saves a pass over both."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewheel import analysis, ir

from tilewheel_cpu.analysis.accumulations import Accumulation
from tilewheel_cpu.schedule.buffers import Buffer, Steps, reads
from tilewheel_cpu.schedule.fusion import Fusion, Nest


@dataclass(frozen=True)
class Borrowing:
    start: ir.Loop | ir.Dot
    """The step from which the tile is in use."""
    buffer: Buffer
    store: ir.Store
    copy: Nest | None
    """The store's nest, if that does nothing but copy the accumulator."""
    meeting: tuple[ir.Tiles, ...] = ()
    """For `+=`, the levels along which instances add to the same cells. The output serves if each has one step."""


def find_borrowings(
    program: ir.Program,
    accumulations: Mapping[ir.Dot, Accumulation],
    fusion: Fusion,
    steps: Steps,
    buffers: Mapping[ir.Value, Buffer],
) -> Iterator[Borrowing]:
    yield from _added_products(program, fusion, steps, buffers)
    taken: set[ir.Store] = set()
    for accumulation in accumulations.values():
        loop, carry, buffer = accumulation.loop, accumulation.carry, buffers[accumulation.dot]
        holders = {value for value, held in buffers.items() if held is buffer}
        if len(buffer.axes) < 2 or not accumulation.is_from_zero or not holders <= accumulation.values:
            continue
        around = next(arm for arms in steps.values() for arm in arms if loop in arm)
        match [step for step in around if carry.result in reads(fusion, steps, step)]:
            case [Nest(roots=[ir.Store() as store]) as nest] if nest.axes == buffer.axes and store not in taken:
                if store.memory.mode is ir.Mode.OUT and _is_only_box(program, store, buffer):
                    taken.add(store)
                    yield Borrowing(loop, buffer, store, nest if store.value is carry.result else None)


def _added_products(
    program: ir.Program, fusion: Fusion, steps: Steps, buffers: Mapping[ir.Value, Buffer]
) -> Iterator[Borrowing]:
    """Of `out[i, j] += a @ b`, once in an instance. A shallow product would take no longer than the addition."""
    (body,) = steps[program.grid]
    for dot in (node for node in program.grid.body if isinstance(node, ir.Dot) and not node.addend):
        match [step for step in body if dot in reads(fusion, steps, step)]:
            case [Nest(roots=[ir.Store() as store]) as nest] if store.value is dot and store.memory.mode.adds:
                buffer, apart = buffers[dot], analysis.separating_levels(program, store.memory)
                meeting = [level for level in program.grid.levels if level not in apart]
                tiled = tuple(level for level in meeting if isinstance(level, ir.Tiles))
                is_own = [value for value, held in buffers.items() if held is buffer] == [dot]
                is_alone = is_own and ir.accesses(program, store.memory) == [store] and len(tiled) == len(meeting)
                if (
                    is_alone
                    and len(buffer.axes) > 1
                    and nest.axes == buffer.axes
                    and _is_only_box(program, store, buffer)
                ):
                    yield Borrowing(dot, buffer, store, nest, tiled)


def _is_only_box(program: ir.Program, store: ir.Store, buffer: Buffer) -> bool:
    """Whether it is the one store to its operand, and its cells lie as the tile's do."""
    counters = set(map(ir.level_variable, program.grid.levels))
    is_alone = sum(other.memory is store.memory for other in ir.nodes_of(program, ir.Store)) == 1
    lanes = [index.axis for index in store.indices if isinstance(index, ir.Index) and index.axes]
    is_box = lanes == list(buffer.axes) and all(i in counters for i in store.indices[: -len(lanes)])
    return store.memory.dtype is buffer.dtype and is_alone and is_box
