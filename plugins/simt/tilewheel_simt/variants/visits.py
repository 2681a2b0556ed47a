"""How much of an input a launch reads, by which a host can tell whether to copy it to a better layout first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tilewheel import analysis, ir, passes

from tilewheel_simt.variants.host import host_expressions, instance_count


def visits(program: ir.Program) -> dict[ir.GlobalOperand, list[str]]:
    """For inputs of several dimensions: host expressions whose product is about how many cells their loads reach."""
    host, dependence = host_expressions(program), analysis.Dependence(program)
    loaded = analysis.data_dependent(program)
    levels = [each for node in ir.walk(program) for each in ir.levels(node) if isinstance(each, ir.Tiles | ir.Range)]

    def factors(load: ir.Load) -> list[str]:
        sources = dependence.of(load.indices)
        moving = [level for level in levels if ir.level_variable(level) in sources]
        walked: list[str] = []
        for segment in [level for level in moving if ir.level_variable(level) in loaded]:
            if not (walked := _extent_walked(segment, sources, host)):
                return []
            inside = dependence.of(ir.bounds(segment)) | {ir.level_variable(segment)}
            moving = [level for level in moving if ir.level_variable(level) not in inside]
        if not all(bound in host for level in moving for bound in ir.bounds(level)):
            # Parts of an extent, or a triangle.
            return [host.get(extent, "1") for extent in load.memory.extents]
        whole = (axis.extent for axis in ir.ordered(x for x in sources if isinstance(x, ir.Axis)) if axis.extent)
        return [*walked, *(host.get(x, "1") for x in whole), *(instance_count([level], host, {}) for level in moving)]

    inputs = (each for each in program.operands if each.mode is ir.Mode.IN and len(each.shape) > 1)
    # Planes of a few channels need no copy, since a kernel's lanes go along the dimension before those.
    inputs = (each for each in inputs if (ir.constant(each.extents[-1]) or ir.MAX_EXTENT) > max(passes.CHANNELS))
    loads = {each: [node for node in ir.accesses(program, each) if isinstance(node, ir.Load)] for each in inputs}
    found = {each: max(map(factors, own), key=len, default=[]) for each, own in loads.items()}
    return {each: [*most, str(_interleaved(loads[each]))] for each, most in found.items() if most}


def _interleaved(loads: Sequence[ir.Load]) -> int:
    """How many of them may reach different cells, as those of a pooling window do."""
    forms = filter(None, map(analysis.affine, loads[0].indices))
    steps = (max((abs(step.constant or 1) for step in form.coefficients.values()), default=1) for form in forms)
    return min(len(loads), math.prod(steps))


def _extent_walked(
    segment: ir.Tiles | ir.Range, sources: Iterable[analysis.Source], host: Mapping[ir.Value, str]
) -> list[str]:
    """That of the list of which each instance takes a stretch, if there is one."""
    variable = ir.level_variable(segment)
    for load in (x for x in sources if isinstance(x, ir.Load) and len(x.indices) == 1):
        if (index := load.indices[0]) is variable or (isinstance(index, ir.Index) and index.axis is variable):
            return [host.get(load.memory.extents[0], "1")]
    return []
