"""The layout that suits each value. A user that needs another recomputes the value there, or has it converted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.ir import Axis, Value

from tilewheel_simt.layout.bits import Bit, Layout, restricted
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import AccessNode

Frame = tuple[tuple[Axis, ...], Axis | None]
"""The arguments of `Schedule.blocked` from which a layout comes, whatever the sizes."""


@dataclass(frozen=True)
class _Choice:
    layout: Layout
    is_fixed: bool
    """Whether the value comes from something that can be computed in this layout alone."""
    fastest: Axis | None
    frame: Frame


class Placement:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._choices: dict[Value, _Choice | None] = {}
        self._paired = {node.source: pairing for node, pairing in schedule.pairings.items()}
        self.turned: set[ir.Store] = set()
        """Those whose values are worked out down the columns of transposed operands, and then converted."""
        self._visit(schedule.program.grid.body)

    def layout(self, value: Value) -> Layout:
        choice = self._choices.get(value)
        return choice.layout if choice else self.schedule.blocked(value.axes)

    def fixed(self, value: Value) -> Layout | None:
        choice = self._choices.get(value)
        return choice.layout if choice and choice.is_fixed else None

    def frame(self, value: Value) -> Frame:
        choice = self._choices.get(value)
        return choice.frame if choice else (value.axes, None)

    def fastest(self, value: Value) -> Axis | None:
        """The axis along which a thread holds neighbours: for a load, the one that is contiguous in memory."""
        choice = self._choices.get(value)
        return choice.fastest if choice else None

    def coalesced(self, access: AccessNode) -> Layout:
        return self.schedule.blocked(ir.union_axes(access.indices), self.schedule.case.contiguous_axis(access))

    def working(self, node: ir.Fold | ir.Take | ir.Sort) -> _Choice:
        """How it lies while it is worked out. A total then still has the axis that it crosses."""
        bits, axes = self.schedule.bits, ir.union_axes(node.args) if isinstance(node, ir.Fold) else node.axes
        best = self._best([arg for arg in ir.inputs(node) if bits(arg.axes) == bits(axes)])
        # Threads that hold copies would each do all of the work.
        if best is None or (
            isinstance(node, ir.Sort) and best.layout.count(None) > self.schedule.blocked(axes).count(None)
        ):
            best = _Choice(self.schedule.blocked(axes), True, None, (axes, None))
        if isinstance(node, ir.Take) or best.is_fixed or best.fastest in (None, node.over):
            return best
        # Where memory allows it a thread holds neighbours along the axis, which it joins with no exchange.
        shared = sorted((bit for bit in best.layout if bit and bit[0] is node.over), key=lambda bit: bit[1])
        moved: dict[Bit | None, Bit] = dict(zip(shared[::-1], bits([node.over])[::-1], strict=False))
        return replace(best, layout=tuple(moved.get(bit, bit) for bit in best.layout))

    def _visit(self, block: ir.Block) -> None:
        for node in block:
            if isinstance(node, ir.Loop):
                self._visit_loop(node)
            elif isinstance(node, ir.If):
                self._visit(node.then)
                self._visit(node.otherwise)
                for merge in node.merges:
                    self._choices[merge.result] = self._fixed(merge.then, merge.otherwise)
            elif isinstance(node, Value):
                self._choices[node] = self._choose(node) if node.axes else None
            elif isinstance(node, ir.Store) and self._is_turned(node):
                self.turned.add(node)
                self._choices[node.value] = self._fixed(node.value)

    def _is_turned(self, store: ir.Store) -> bool:
        case, value = self.schedule.case, store.value
        if not case.transposed or case.single or self.schedule.products or isinstance(value, ir.Load):
            return False
        is_whole = value.axes == ir.union_axes(store.indices) and not store.memory.mode.adds
        return is_whole and self.fastest(value) not in (None, case.contiguous_axis(store))

    def _visit_loop(self, loop: ir.Loop) -> None:
        carries = [carry for carry in loop.carries if carry.inside.axes]
        if unknown := [carry for carry in carries if carry.inside not in self._choices]:
            self._visit(loop.body)
            for carry in unknown:
                self._choices[carry.inside] = self._choices[carry.result] = self._fixed(carry.update, carry.initial)
        self._visit(loop.body)

    def _best(self, values: Sequence[Value]) -> _Choice | None:
        choices = [choice for value in values if (choice := self._choices.get(value))]
        return max(choices, key=lambda choice: choice.is_fixed, default=None)

    def _fixed(self, *values: Value) -> _Choice:
        best, axes = self._best(values), values[0].axes
        return replace(best, is_fixed=True) if best else _Choice(self.schedule.blocked(axes), True, None, (axes, None))

    def _choose(self, node: Value) -> _Choice | None:
        match node:
            case ir.Map() if node in self._paired:
                pairing = self._paired[node]
                return _Choice(self.schedule.paired(pairing), True, None, (node.axes, pairing.columns))
            case ir.Map(args=args):
                bits = self.schedule.bits
                return self._best([arg for arg in args if arg.axes and bits(arg.axes) == bits(node.axes)])
            case ir.Load() | ir.Atomic():
                axis = self.schedule.case.contiguous_axis(node)
                return _Choice(self.coalesced(node), node.memory.mode is not ir.Mode.IN, axis, (node.axes, axis))
            case ir.Reduce(source=source) | ir.Scan(source=source):
                return _Choice(restricted(self.layout(source), node.axes), True, None, self.frame(source))
            case ir.Fold() | ir.Take() | ir.Sort():
                choice = self.working(node)
                return replace(choice, layout=restricted(choice.layout, node.axes), is_fixed=True)
            case ir.Dot():
                product = self.schedule.products[node]
                axis = product.columns[0][0] if product.columns else None
                return _Choice(product.layout, True, axis, (node.axes, axis))
        return None
