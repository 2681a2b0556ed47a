"""Gives each stored tile its room in a thread's scratch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Node, Value

from tilewheel_cpu.schedule.fusion import Fusion, Nest, Step
from tilewheel_cpu.schedule.products import Product
from tilewheel_cpu.schedule.strips import StripLoop

Steps = Mapping[Node, list[list[Step]]]
"""For each block of each region."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Room in a thread's scratch for one tile, which later tiles of the same type may take over."""

    name: str
    dtype: ir.DType
    axes: tuple[Axis, ...]


def reads(fusion: Fusion, steps: Steps, step: Step) -> Iterator[Value]:
    """The values that a step reads from buffers or scalars, its inner steps included."""
    if isinstance(step, Nest):
        own = {root for root in step.roots if isinstance(root, Value)}
        yield from (leaf for root in step.roots for leaf in fusion.leaves(root) if leaf not in own)
    elif isinstance(step, Product | StripLoop):
        yield from fusion.leaves(step.dot if isinstance(step, Product) else step.loop)
    else:
        yield from ir.inputs(step)
        yield from (value for arm in steps.get(step, ()) for inner in arm for value in reads(fusion, steps, inner))


class Allocation:
    """Adds the tiles of one block to `buffers`. A tile overwrites an input that nothing needs after it."""

    def __init__(self, fusion: Fusion, steps: Steps, buffers: dict[Value, Buffer], region: ir.Region, arm: int) -> None:
        self.fusion, self.all_steps, self.buffers = fusion, steps, buffers
        self.steps = steps[region][arm]
        self.reads = [list(reads(fusion, steps, step)) for step in self.steps]
        self.last_read = {value: place for place, values in enumerate(self.reads) for value in values}
        carries = [carry for carry in region.carries if carry.inside.axes] if isinstance(region, ir.Loop) else []
        self.carried = {carry.update: buffers[carry.inside] for carry in carries}
        self.holders: dict[Buffer, Value] = {buffers[carry.inside]: carry.inside for carry in carries}
        """Of the buffers that this block may overwrite."""
        self.last_read |= dict.fromkeys(self.carried, len(self.steps))

    def run(self) -> None:
        for place, step in enumerate(self.steps):
            if isinstance(step, Nest):
                for root in step.roots:
                    if isinstance(root, Value) and root.axes and root not in self.buffers:
                        self._place_root(root, place, step)
            elif isinstance(step, Product):
                addend = step.dot.addend
                is_only_added = addend not in (step.left.value, step.right.value)
                self._place(step.dot, place, [addend] if addend and is_only_added else [])
            elif isinstance(step, StripLoop):
                for result in ir.results(step.loop):
                    if result.axes and result in self.last_read:
                        self._place(result, place, [])
            elif isinstance(step, ir.Region):
                self._enter(step)
            elif isinstance(step, Value) and step.axes:
                self._place(step, place, [])

    def _place_root(self, root: Value, place: int, nest: Nest) -> None:
        if root in self.carried:
            # It may not take another carry's buffer, which that carry's update would overwrite.
            holder = self.holders[self.carried[root]]
            is_free = self.last_read.get(holder, -1) <= place and holder not in nest.roots
            self._hold(root, self.carried[root] if is_free else self._fresh(root))
        elif carry := self.fusion.running.get(root):
            self._hold(root, self.buffers[carry.inside])
            self.buffers[carry.update] = self.buffers[root]
        elif isinstance(root, ir.Reduce) or nest.crossing:
            self._place(root, place, [])
        elif root in self.last_read or (isinstance(root, ir.Scan) and root.over is not nest.axes[-1]):
            self._place(root, place, self.reads[place])

    def _place(self, value: Value, place: int, inputs: list[Value]) -> None:
        for other in inputs:
            buffer = self.buffers.get(other)
            is_alike = (other.dtype, other.axes) == (value.dtype, value.axes)
            if buffer and is_alike and self.holders.get(buffer) is other and self.last_read[other] == place:
                self._hold(value, buffer)
                return
        self._hold(value, self._fresh(value))

    def _fresh(self, value: Value) -> Buffer:
        return Buffer(f"{value.name or 't'}_tile", value.dtype, self.fusion.layout.sorted(value.axes))

    def _hold(self, value: Value, buffer: Buffer) -> None:
        self.buffers[value], self.holders[buffer] = buffer, value

    def _enter(self, region: ir.Region) -> None:
        buffers = self.buffers
        for carry in region.carries if isinstance(region, ir.Loop) else ():
            if carry.inside.axes:
                self._hold(carry.result, buffers.get(carry.initial) or self._fresh(carry.inside))
                buffers[carry.inside] = buffers[carry.result]
        for merge in region.merges if isinstance(region, ir.If) else ():
            if merge.result.axes:
                self._hold(merge.result, self._fresh(merge.result))
                buffers[merge.then] = buffers[merge.otherwise] = buffers[merge.result]
        for arm in range(len(ir.blocks(region))):
            Allocation(self.fusion, self.all_steps, buffers, region, arm).run()
