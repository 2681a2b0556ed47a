"""The barriers that keep a block's accesses in program order."""

from __future__ import annotations

from collections.abc import Iterable

from tilewheel import analysis, ir

from tilewheel_simt.schedule.plan import Plan
from tilewheel_simt.variants.cases import AccessNode


class Hazards:
    """Different threads may touch one cell in two accesses, so a barrier stands between them if either writes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.unfenced: set[AccessNode] = set()

    @staticmethod
    def within(nodes: Iterable[ir.Node]) -> set[AccessNode]:
        return {
            node for node in ir.walk(list(nodes)) if isinstance(node, AccessNode) and node.memory.mode is not ir.Mode.IN
        }

    def need_barrier(self, nodes: Iterable[ir.Node]) -> bool:
        """Whether one has to come before these nodes, which are taken to come next."""
        accesses = self.within(nodes)
        is_needed = any(self._clash(earlier, later) for earlier in self.unfenced for later in accesses)
        self.unfenced = accesses if is_needed else self.unfenced | accesses
        return is_needed

    def _clash(self, earlier: AccessNode, later: AccessNode) -> bool:
        if earlier.memory is not later.memory or (isinstance(earlier, ir.Load) and isinstance(later, ir.Load)):
            return False
        if isinstance(earlier, ir.Store) and isinstance(later, ir.Store) and later.memory.mode is ir.Mode.ACCUMULATE:
            return False
        if analysis.is_count(earlier, self.plan.users) and analysis.is_count(later, self.plan.users):
            return False
        if analysis.is_flag(self.plan.schedule.program, later):
            return False
        return earlier is not later or not self._keeps_its_threads(later)

    def _keeps_its_threads(self, access: AccessNode) -> bool:
        """Whether a cell falls to the same thread each time that the access runs."""
        indices = [index for index in access.indices if index.axes]
        return bool(indices) and all(isinstance(x, ir.Index) and self._keeps_its_tiles(x.axis) for x in indices)

    def _keeps_its_tiles(self, axis: ir.Axis) -> bool:
        """Whether they always start at the same places. Only `Exclusive` instances may meet in a cell."""
        schedule = self.plan.schedule
        if self.plan.facts.start_multiple(axis, schedule.capacities[axis]) == ():
            return True
        program = schedule.program
        level, once = ir.tile_levels(program).get(axis), {*program.prelude, *program.scalars, *program.grid.body}
        return level is not None and level.start in once and not ir.exclusive_operands(program)
