"""The layout that suits each value. A user that needs another recomputes the value there, or has it converted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Value

from tilewheel_simt.cases import AccessNode
from tilewheel_simt.layout import LANE_BITS, Layout, log2, restricted
from tilewheel_simt.scheduling import Schedule


@dataclass(frozen=True)
class _Choice:
    layout: Layout
    is_firm: bool
    """Whether the value comes from something that can be computed in this layout alone."""
    fastest: Axis | None = None


class Placement:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._choices: dict[Value, _Choice | None] = {}
        reductions = ir.nodes_of(schedule.program, ir.Reduce)
        self._reduced = {axis for node in reductions for axis in node.over}
        self._visit(schedule.program.grid.body)

    def layout(self, value: Value) -> Layout:
        choice = self._choices.get(value)
        return choice.layout if choice else self.blocked(value.axes)

    def firm(self, value: Value) -> Layout | None:
        choice = self._choices.get(value)
        return choice.layout if choice and choice.is_firm else None

    def fastest(self, value: Value) -> Axis | None:
        """The axis along which a thread holds neighbours: for a load, the one that is contiguous in memory."""
        choice = self._choices.get(value)
        return choice.fastest if choice else None

    def coalesced(self, access: AccessNode) -> Layout:
        return self.blocked(ir.union_axes(access.indices), self.schedule.case.contiguous_axis(access))

    def blocked(self, axes: Sequence[Axis], fastest: Axis | None = None) -> Layout:
        """A vector for each thread along one axis, the lanes side by side, and subgroups where they need not meet."""
        schedule, count = self.schedule, log2(self.schedule.threads)
        order = sorted(axes, key=lambda axis: (axis is fastest, axis in schedule.vectors))
        bits, own = schedule.bits(order), schedule.bits(order[-1:])
        vector = log2(schedule.vectors.get(order[-1], 1)) if order else 0
        bits = bits[min(vector, len(own), max(0, len(bits) - count)) :]
        subgroups = sorted(bits[LANE_BITS:], key=lambda bit: (bit[0] in self._reduced, bit in own))
        return (*bits[:LANE_BITS], *subgroups, *[None] * count)[:count]

    def _visit(self, block: ir.Block) -> None:
        for node in block:
            if isinstance(node, ir.Loop):
                self._visit_loop(node)
            elif isinstance(node, ir.If):
                self._visit(node.then)
                self._visit(node.otherwise)
                for merge in node.merges:
                    self._choices[merge.result] = self._settled(merge.then, merge.otherwise)
            elif isinstance(node, Value):
                self._choices[node] = self._choose(node) if node.axes else None

    def _visit_loop(self, loop: ir.Loop) -> None:
        carries = [carry for carry in loop.carries if carry.inside.axes]
        if unknown := [carry for carry in carries if carry.inside not in self._choices]:
            self._visit(loop.body)
            for carry in unknown:
                self._choices[carry.inside] = self._choices[carry.result] = self._settled(carry.update, carry.initial)
        self._visit(loop.body)

    def _best(self, values: Sequence[Value]) -> _Choice | None:
        choices = [choice for value in values if (choice := self._choices.get(value))]
        return max(choices, key=lambda choice: choice.is_firm, default=None)

    def _settled(self, *values: Value) -> _Choice:
        best = self._best(values)
        return _Choice(best.layout, True, best.fastest) if best else _Choice(self.blocked(values[0].axes), True)

    def _choose(self, node: Value) -> _Choice | None:
        match node:
            case ir.Map(args=args):
                bits = self.schedule.bits
                return self._best([arg for arg in args if arg.axes and bits(arg.axes) == bits(node.axes)])
            case ir.Load() | ir.Atomic():
                is_firm = node.memory.mode is not ir.Mode.IN
                return _Choice(self.coalesced(node), is_firm, self.schedule.case.contiguous_axis(node))
            case ir.Reduce(source=source) | ir.Scan(source=source):
                return _Choice(restricted(self.layout(source), node.axes), True)
            case ir.Dot():
                product = self.schedule.products[node]
                return _Choice(product.layout, True, product.columns[0][0] if product.columns else None)
        return None
