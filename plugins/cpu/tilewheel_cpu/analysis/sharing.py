"""How instances that add to the same operand keep out of each other's way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewheel import analysis, ir

from tilewheel_cpu.analysis.accesses import Access, walks_a_line
from tilewheel_cpu.analysis.costs import VectorAxis


@dataclass(frozen=True)
class Sharing:
    parallel: tuple[ir.Tiles | ir.Range, ...]
    ordered: tuple[ir.Tiles | ir.Range, ...]
    """The grid's levels along which instances may meet in an Exclusive operand."""
    in_turn: frozenset[ir.Memory]
    """Those operands, if instances can run side by side and add in turn. Otherwise one thread runs them in order."""
    locked: frozenset[ir.Memory]
    """Accumulate operands to which a tile is added under a lock."""
    locked_by_row: frozenset[ir.Memory]
    """Those of them whose rows are picked by loaded indices, and so rarely meet. Each row has a lock."""
    atomic: frozenset[ir.Memory]
    """Those that atomics touch too, so that `+=` must be one."""
    privatised: frozenset[ir.Memory]
    """Those of both kinds that are only added to, at scattered cells. If one is small, each thread adds to a copy."""
    apart: Mapping[ir.Memory, tuple[ir.Tiles | ir.Range, ...]]
    """For other locked operands: the levels along which instances never meet there, and so take different locks."""
    must_repeat: bool
    """Whether the bits must not depend on the number of threads."""

    @property
    def levels(self) -> tuple[ir.Tiles | ir.Range, ...]:
        """In the order in which instances are counted, slowest first."""
        return self.parallel + self.ordered

    @property
    def guarded(self) -> frozenset[ir.Memory]:
        """Other threads wait while one adds to these."""
        return self.in_turn | self.locked


def find_sharing(program: ir.Program, vector_axis: VectorAxis) -> Sharing:
    apart = {memory: analysis.separating_levels(program, memory) for memory in program.operands if memory.mode.adds}
    exclusive = {memory: levels for memory, levels in apart.items() if memory.mode is ir.Mode.EXCLUSIVE}
    parallel = tuple(level for level in program.grid.levels if all(level in levels for levels in exclusive.values()))
    ordered = tuple(level for level in program.grid.levels if level not in parallel)
    met = frozenset(memory for memory, levels in exclusive.items() if not set(ordered) <= set(levels))
    in_turn = frozenset() if _adds_in_a_loop(program, met) else met
    at_once = set(program.grid.levels if in_turn else parallel)
    contended = frozenset(memory for memory, levels in apart.items() if not at_once <= set(levels)) - met
    atomic = contended & {node.memory for node in ir.nodes_of(program, ir.Atomic)}
    privatised = frozenset(memory for memory in contended if _is_privatisable(program, memory))
    by_row = frozenset(memory for memory in contended - atomic if _takes_scattered_rows(program, memory, vector_axis))
    keyed: dict[ir.Memory, tuple[ir.Tiles | ir.Range, ...]]
    keyed = {memory: apart[memory] for memory in contended - atomic - by_row - privatised if apart[memory]}
    return Sharing(parallel, ordered, in_turn, contended - atomic, by_row, atomic, privatised, keyed, bool(exclusive))


def _takes_scattered_rows(program: ir.Program, memory: ir.Memory, vector_axis: VectorAxis) -> bool:
    loaded = analysis.data_dependent(program)

    def is_row(store: Access) -> bool:
        along = vector_axis(axes) if (axes := ir.loop_axes(store)) else None
        is_line = (
            along and along in store.indices[-1].axes and isinstance(store, ir.Store) and walks_a_line(store, along)
        )
        return bool(is_line) and not loaded.isdisjoint(store.indices[:-1])

    return all(map(is_row, ir.accesses(program, memory)))


def _is_privatisable(program: ir.Program, memory: ir.Memory) -> bool:
    readers, accesses = ir.users(program), ir.accesses(program, memory)
    is_blind = all(
        isinstance(node, ir.Store) or (isinstance(node, ir.Atomic) and node.op == "add" and not readers[node])
        for node in accesses
    )
    is_scattered = any(
        isinstance(node, ir.Atomic)
        or not any(index.axes for index in node.indices)
        or analysis.classify(node).kind is not analysis.AccessKind.TENSOR
        for node in accesses
    )
    return is_blind and is_scattered and memory.dtype.bits >= 32 and 1 <= len(memory.extents) <= 2


def _adds_in_a_loop(program: ir.Program, memories: frozenset[ir.Memory]) -> bool:
    """An instance keeps its turn until it ends, so one that adds from its first step on leaves nothing to overlap."""
    return any(
        isinstance(region, ir.Loop) and not isinstance(region.over, ir.Threads)
        for node, around in ir.walk_nested(program)
        if isinstance(node, ir.Store) and node.memory in memories
        for region in around
    )
