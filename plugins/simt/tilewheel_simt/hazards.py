"""The barriers that keep a block's accesses in program order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tilewheel import ir

from tilewheel_simt.cases import AccessNode
from tilewheel_simt.passes import is_count

if TYPE_CHECKING:
    from tilewheel_simt.emitter import Emitter


class Hazards:
    """Different threads may touch one cell in two accesses, so a barrier stands between them if either writes."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.unfenced: set[AccessNode] = set()

    @staticmethod
    def within(nodes: Iterable[ir.Node]) -> set[AccessNode]:
        return {
            node for node in ir.walk(list(nodes)) if isinstance(node, AccessNode) and node.memory.mode is not ir.Mode.IN
        }

    def before(self, nodes: Iterable[ir.Node]) -> None:
        if self.emitter.in_threads:
            return
        accesses = self.within(nodes)
        if any(self._clash(earlier, later) for earlier in self.unfenced for later in accesses):
            self.emitter.barrier()
            self.unfenced = set()
        self.unfenced = self.unfenced | accesses

    def _clash(self, earlier: AccessNode, later: AccessNode) -> bool:
        if earlier.memory is not later.memory or (isinstance(earlier, ir.Load) and isinstance(later, ir.Load)):
            return False
        if isinstance(earlier, ir.Store) and isinstance(later, ir.Store) and later.memory.mode is ir.Mode.ACCUMULATE:
            return False
        if is_count(earlier, self.emitter.users) and is_count(later, self.emitter.users):
            return False
        return earlier is not later or not self._keeps_its_threads(later)

    def _keeps_its_threads(self, access: AccessNode) -> bool:
        """Whether a cell falls to the same thread each time that the access runs."""
        indices = [index for index in access.indices if index.axes]
        return bool(indices) and all(
            isinstance(index, ir.Index)
            and self.emitter.facts.start_multiple(index.axis, self.emitter.schedule.capacities[index.axis]) == ()
            for index in indices
        )
