"""Says how a plan runs. Its tile sizes are left out, since the launch picks them from the caches and the threads."""

from __future__ import annotations

from tilewheel import analysis, ir
from tilewheel.backend import Explanation, Remark

from tilewheel_cpu.analysis.accesses import Access
from tilewheel_cpu.schedule.planning import Plan


def explain_plan(plan: Plan) -> Explanation:
    lanes, loaded = _lanes(plan), analysis.data_dependent(plan.program)
    parts = ["packed products"] * bool(plan.products) + [f"vectors along {_names(lanes)}" if lanes else "scalars"]
    parts += ["transposed tiles"] * plan.transposes
    if plan.short_rows:
        parts.append(f"or along {_names(_lanes(plan.short_rows[1]))} if rows are many and short")
    remarks = (
        Remark(node.location, f"`{node.memory.name}` is written one element at a time, at loaded indices")
        for node, axis in lanes.items()
        if not isinstance(node, ir.Load) and any(axis in index.axes and index in loaded for index in node.indices)
    )
    return Explanation(path=", ".join(parts), remarks=tuple(remarks))


def _lanes(plan: Plan) -> dict[Access, ir.Axis]:
    accesses = [node for node in ir.accesses(plan.program) if not analysis.is_flag(plan.program, node)]
    return {node: plan.layout.vector_axis(axes) for node in accesses if (axes := ir.union_axes(node.indices))}


def _names(lanes: dict[Access, ir.Axis]) -> str:
    return " and ".join(dict.fromkeys(axis.name for axis in lanes.values()))
