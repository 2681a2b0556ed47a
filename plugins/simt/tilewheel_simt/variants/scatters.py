"""The case of a large scatter, in which each block sums the adds to the cells that it meets first."""

from __future__ import annotations

from tilewheel import analysis, ir

from tilewheel_simt.dialect.spelling import Space
from tilewheel_simt.machine import Machine
from tilewheel_simt.variants.cases import Case
from tilewheel_simt.variants.host import host_expressions, instance_count
from tilewheel_simt.variants.levels import gathered_levels

COMBINING_THREADS, COMBINING_TILE, COMBINED_INSTANCES = 256, 1024, 8
_FEWEST_ADDS = 1 << 22
"""Fewer would leave too few blocks, since each takes several instances."""
_MOST_TABLES = 3


def combining_case(program: ir.Program, machine: Machine) -> Case | None:
    """For a program that only maps cells, and adds them at loaded indices which differ along its last level."""
    host, levels = host_expressions(program), program.grid.levels
    if not (levels and isinstance(last := levels[-1], ir.Tiles) and host.keys() >= set(ir.inputs(program.grid))):
        return None
    are_open = all(x.size is None and x.extent is None for x in ir.union_axes(ir.nodes_of(program, ir.Value)))
    is_dealt_plainly = not (
        analysis.beyond_tiles(program) or ir.exclusive_operands(program) or gathered_levels(program)
    )
    if not (analysis.is_map(program) and are_open and is_dealt_plainly):
        return None
    scatters = analysis.scatters(program)

    def is_scattered(node: ir.Node) -> bool:
        """Rows are left to vector atomics."""
        if not (isinstance(node, ir.Store) and (keys := scatters.get(node))):
            return False
        return last.axis in ir.union_axes(keys) and (node.indices[-1] in keys or not node.indices[-1].axes)

    memories = [
        memory
        for memory in dict.fromkeys(store.memory for store in scatters)
        if memory.dtype.bits >= 32 and host.keys() >= set(memory.extents)
        if machine.dialect.atomic("add", memory.dtype, Space.SHARED, "cell", ["term"])
        if all(map(is_scattered, ir.accesses(program, memory)))
    ][:_MOST_TABLES]
    if not memories:
        return None
    conditions = (
        f"{_FEWEST_ADDS} <= {instance_count(levels, host, {})}",
        f"{2 * COMBINING_TILE} <= {instance_count([last], host, {})}",
        *(f"{' * '.join(host[x] for x in each.extents)} <= {ir.MAX_EXTENT}" for each in memories if each.extents[1:]),
    )
    return Case(is_dense=True, conditions=conditions, combined=tuple(memories))
