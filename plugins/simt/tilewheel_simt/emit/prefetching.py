"""Asks the cache for what a later step or instance will load, where barriers keep the loads from overlapping."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tilewheel import analysis, ir

from tilewheel_simt.emit.cells import Cells
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import LANE_BITS, log2

_LINE_BYTES = 128


def _meets(emitter: Values, node: ir.Node) -> bool:
    """Whether the block's subgroups wait for each other there."""
    if not isinstance(node, ir.Reduce | ir.Scan) or node in emitter.accumulators or node in emitter.plan.shares:
        return False
    over = node.over if isinstance(node, ir.Reduce) else (node.over,)
    return any(bit and bit[0] in over for bit in emitter.placement.layout(node.source)[LANE_BITS:])


def prefetch(
    emitter: Values,
    region: ir.Loop | ir.Grid,
    moving: Collection[analysis.Source],
    has_next: str,
    enter_next: Callable[[], None],
) -> None:
    """For the loads of a region's body that any of `moving` index. It comes before the current step is entered."""
    body, carried = region.body, [carry.inside for carry in region.carries] if isinstance(region, ir.Loop) else []
    if not (emitter.dialect.prefetch and any(_meets(emitter, node) for node in body)):
        return
    computed = {*carried, *(value for node in body for value in ir.results(node))}
    loads = [
        node
        for node in body
        if isinstance(node, ir.Load) and analysis.is_copy(node)
        if node.axes and not set(moving).isdisjoint((*node.axes, *node.indices))
        if all(isinstance(index, ir.Index) or index not in computed for index in node.indices)
    ]
    if not loads:
        return
    is_read_twice = isinstance(region, ir.Loop) and emitter.schedule.case.writes_long(emitter.program)
    with emitter.when([has_next]):
        enter_next()
        emitter.block(tuple(node for node in body if any(node in load.indices for load in loads)))
        for load in loads:
            _request(emitter, load, is_read_twice)


def _request(emitter: Values, load: ir.Load, is_read_twice: bool) -> None:
    """The threads share out the tile's lines of the cache, and ask once for each."""
    schedule, count = emitter.schedule, log2(emitter.schedule.threads)
    axis = schedule.case.contiguous_axis(load)
    run = schedule.bits([axis] if axis else [])[: log2(_LINE_BYTES // load.dtype.bytes)]
    bits = [bit for bit in schedule.bits(sorted(load.axes, key=lambda each: each is axis)) if bit not in run]
    cells = Cells(emitter, load, (*bits, *[None] * count)[:count], widest=1)
    first = {**cells.base, **dict.fromkeys(run, 0)}
    with emitter.each(bits[count:], first) as at, emitter.when([*cells.owner, *cells.conditions(at)]):
        emitter.line(emitter.dialect.prefetch.format(cells.pointer(at), int(is_read_twice)))
