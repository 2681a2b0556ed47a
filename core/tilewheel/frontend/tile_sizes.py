"""Refuses a result that plainly depends on a tile size which the backend picks."""

from __future__ import annotations

from collections.abc import Iterator

from tilewheel import ir
from tilewheel.analysis import Dependence
from tilewheel.errors import KernelError
from tilewheel.frontend.builder import Builder
from tilewheel.ir import Axis, Value

Partials = dict[Axis, Value]
"""For each open tile axis, a reduction, scan or dot over just one of its tiles."""


def refuse_open_tile_results(traced: ir.Sequence, builder: Builder) -> None:
    """Such a partial result must be completed by a carry or by `+=` before it is stored."""
    if builder.origins or any(builder.is_open(axis) for node in ir.walk(traced.body) for axis in _across(node)):
        _Flow(traced, builder).visit(traced.body, ())


def _across(node: ir.Node) -> tuple[Axis, ...]:
    """Without the axis of a `Take` that only renames or permutes it."""
    is_moved = isinstance(node, ir.Take) and not {*node.position.axes} <= {*node.source.axes} - {node.over}
    return () if is_moved else ir.crossed(node)


class _Flow:
    def __init__(self, traced: ir.Sequence, builder: Builder) -> None:
        self.builder = builder
        self.dependence = Dependence(traced.body)
        self.partials: dict[Value, Partials] = {}

    def joined(self, *values: Value) -> Partials:
        return {axis: part for value in reversed(values) for axis, part in self.partials.get(value, {}).items()}

    def visit(self, block: ir.Block, loops: tuple[ir.Loop, ...]) -> None:
        for node in block:
            if isinstance(node, ir.Loop):
                self.partials |= {carry.inside: self.joined(carry.initial) for carry in node.carries}
                self.visit(node.body, (*loops, node))
                self.partials |= {carry.result: dict(self.left_by(node, carry)) for carry in node.carries}
            elif isinstance(node, ir.Region):
                for inner in ir.blocks(node):
                    self.visit(inner, loops)
                merges = node.merges if isinstance(node, ir.If) else ()
                self.partials |= {merge.result: self.joined(merge.then, merge.otherwise) for merge in merges}
            elif isinstance(node, ir.Store):
                self.check(node, loops)
            elif isinstance(node, Value) and not isinstance(node, ir.Atomic):
                # A condition may only spare work, as `if mask.any():` does.
                sources = ir.inputs(node)[isinstance(node, ir.Map) and node.op == "where" :]
                axes = [*_across(node), *self.builder.origins.get(node, ())]
                own = {self.builder.twins.get(axis, axis): node for axis in axes if self.builder.is_open(axis)}
                self.partials[node] = own | self.joined(*sources)

    def left_by(self, loop: ir.Loop, carry: ir.Carry) -> Iterator[tuple[Axis, Value]]:
        level = loop.over
        for axis, part in self.joined(carry.initial, carry.update).items():
            if not (isinstance(level, ir.Tiles) and level.axis is axis and self.is_carried(carry.update, loop)):
                yield axis, part
            elif level.parent is not None and self.builder.is_open(level.parent):
                yield level.parent, part

    def is_carried(self, value: Value, loop: ir.Loop) -> bool:
        return not self.dependence.of([value]).isdisjoint(carry.inside for carry in loop.carries)

    def check(self, store: ir.Store, loops: tuple[ir.Loop, ...]) -> None:
        partials = self.joined(store.value)
        if not partials or isinstance(store.memory, ir.Shared):
            return
        sources = self.dependence.of([store.value])
        adds = store.memory.mode.adds or any(isinstance(s, ir.Load) and s.memory is store.memory for s in sources)
        # An atomic that hands out room completes a count, as a compaction's does.
        is_ranked = any(isinstance(source, ir.Atomic) for source in sources)
        for axis, part in partials.items():
            own = [loop for loop in loops if isinstance(loop.over, ir.Tiles) and loop.over.axis is axis]
            is_along = axis in ir.union_axes(store.indices)
            is_slot = isinstance(store.memory, ir.Scratch) and not is_along
            if (
                (adds and not is_along)
                or is_slot
                or is_ranked
                or any(self.is_carried(store.value, loop) for loop in own)
            ):
                continue
            raise KernelError(
                f"this works on one tile of `{axis}`, whose size the backend picks, and line {store.location.line} "
                f"stores the result in `{store.memory.name}`",
                part.location,
                f"index with `:` to take the whole extent, or name the axes to reduce; carry it through a loop over "
                f"`{axis}`; or fix the tile with tiles(..., size=...)",
            )
