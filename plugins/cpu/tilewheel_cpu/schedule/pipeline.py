"""The backend's passes, which leave a program in the few forms that the planner handles."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilewheel import ir, passes
from tilewheel.ir import Node

from tilewheel_cpu.analysis.accesses import line_along
from tilewheel_cpu.schedule.lanes import choose_loop_forms, predicate_instances, unroll_short_axes
from tilewheel_cpu.schedule.layout import choose_layout
from tilewheel_cpu.schedule.products import has_columns, readable


def prepare(program: ir.Program) -> ir.Program:
    return passes.run_passes(
        program,
        (
            passes.expand_scaled_dots,
            passes.sweep_exponentials,
            passes.unroll_short_loops,
            passes.tile_strided_loops,
            passes.widen_ranges,
            choose_loop_forms,
            passes.carry_sums_in_f64,
            predicate_instances,
            functools.partial(passes.find_dots, is_read_in_place=_is_a_line),
            passes.unroll_short_loops,
            unroll_short_axes,
            passes.batch_sums,
            passes.expand_arg_reductions,
            passes.expand_totals,
            passes.skip_round_trips,
            passes.narrow_comparisons,
            passes.narrow_divisions,
            passes.hoist_invariants,
            passes.copy_carries,
            fit_dots,
        ),
    )


def _is_a_line(load: ir.Load, axis: ir.Axis) -> bool:
    return load.memory.mode is ir.Mode.IN and line_along(load, axis) is not None


def fit_dots(program: ir.Program) -> ir.Program:
    """Leaves only dots that the runtime's product can run in the program's layout. The others become sums."""
    layout = choose_layout(program) if ir.nodes_of(program, ir.Dot) else None
    unfit = [dot for dot in ir.nodes_of(program, ir.Dot) if layout and not has_columns(dot, layout)]

    def rule(dot: Node, original: Node) -> Sequence[Node] | None:
        if not isinstance(dot, ir.Dot):
            return None
        new = ir.Builder(dot.location)
        if original in unfit:
            return new.giving(passes.dot_as_sum(new, dot))
        left, right = (side if readable(side, dot) else new.cast(side, dot.dtype) for side in (dot.left, dot.right))
        starts_at_zero = isinstance(dot.addend, ir.Const) and dot.addend.value == 0
        return [*new.nodes, replace(dot, left=left, right=right, addend=None if starts_at_zero else dot.addend)]

    fitted = passes.remove_dead_code(ir.rewrite(program, rule))
    # Without those dots, the layout may be another.
    return fit_dots(fitted) if unfit else fitted
