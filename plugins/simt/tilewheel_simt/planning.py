"""The kernels that together serve every call of a program: fast ones for the usual cases, and one for the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilewheel import analysis, ir, passes

from tilewheel_simt.emit.emitter import Emitter
from tilewheel_simt.emit.kernel import Kernel, print_kernel
from tilewheel_simt.emit.writer import NeedsBlock
from tilewheel_simt.machine import Machine
from tilewheel_simt.schedule.approximation import avoid_cancelling_tanh
from tilewheel_simt.schedule.plan import Plan
from tilewheel_simt.schedule.pressure import product_registers
from tilewheel_simt.schedule.search import Search, choose_schedule
from tilewheel_simt.schedule.selection import search_for, searches
from tilewheel_simt.schedule.sizing import Sizer
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import Case, dot_cases, fills_plain_tiles, general_case, has_whole_lines, thin_cases
from tilewheel_simt.variants.levels import share_steps, tile_scalars
from tilewheel_simt.variants.pairs import paired_case
from tilewheel_simt.variants.streaming import LONGEST_DOT_AXES, limited, refuse_huge_tiles, streamed

_RARE_TILE = 32


def plan(program: ir.Program, machine: Machine, has_own_products: bool = False) -> list[Kernel]:
    """The first kernel whose conditions hold is the one to launch.

    The last has none, unless the program must hold a whole axis of run-time extent, which limits that extent.
    With `has_own_products`, the backend puts its own kernels for aligned matrix products before the last.
    """
    program = prepare(program, machine)
    kernels: list[Kernel] = []
    for printer in _printers(program, machine, has_own_products):
        kernel = printer(f"{program.symbol}_{len(kernels)}")
        if kernel and not any(set(earlier.conditions) <= set(kernel.conditions) for earlier in kernels):
            kernels.append(kernel)
    return kernels


def prepare(program: ir.Program, machine: Machine) -> ir.Program:
    """Refuses dtypes that the target lacks, and runs the passes that come before there are cases."""
    target = machine.target
    target.require_dtypes([*program.operands, *program.scalars, *ir.nodes_of(program, ir.Value)])
    is_quick = bool(machine.dialect.approximate_operations) and not machine.exact_math
    return passes.run_passes(
        program,
        [
            *[passes.expand_scaled_dots] * (not _has_scaling_units(program, machine)),
            *[avoid_cancelling_tanh] * is_quick,
            passes.tile_strided_loops,
            passes.reduce_thin_dots,
            passes.hoist_dot_scales,
            passes.hoist_dot_sides,
            passes.chain_dot_loops,
            passes.remove_dead_code,
            *[passes.skip_round_trips, passes.narrow_comparisons] * (not ir.nodes_of(program, ir.Dot)),
            passes.narrow_divisions,
            passes.lift_loop,
            passes.sink_adds,
            functools.partial(share_steps, has_folds="fold" in target.native),
            tile_scalars,
        ],
    )


def _has_scaling_units(program: ir.Program, machine: Machine) -> bool:
    levels = ir.tile_levels(program)

    def is_scaled_by_unit(dot: ir.Dot) -> bool:
        level, left, right = levels.get(dot.over), set(dot.left.axes), set(dot.right.axes)
        starts_at_block = level is None or (ir.constant(level.start) == 0 and (dot.over.size or 0) % 32 == 0)
        is_matrix = left & right == {dot.over} and len(left) > 1 and len(right) > 1
        return starts_at_block and is_matrix and any(unit.shapes_for(dot) for unit in machine.units)

    return all(is_scaled_by_unit(node) for node in ir.nodes_of(program, ir.Dot) if node.scales)


def _printers(
    program: ir.Program, machine: Machine, has_own_products: bool
) -> Iterator[Callable[[str], Kernel | None]]:
    """One for each kernel, the fastest first. It takes the kernel's name, and gives None if the chip has no room."""
    if ir.nodes_of(program, ir.Dot):
        for case in thin_cases(program, machine, has_own_products):
            search = search_for(passes.reduce_thin_dots(program, case.single), machine, case)
            yield functools.partial(print_searched, search.best())
        aligned, has_small_tiles = dot_cases(program), analysis.is_chained(program) and has_whole_lines(program)
        are_long = fills_plain_tiles(program, machine) * has_small_tiles
        for case in aligned * (not has_own_products):
            yield functools.partial(_print_if_fitting, program, machine, replace(case, conditions=are_long))
        if has_small_tiles:
            # Only odd views and short calls come to the last kernel, and small tiles compile in a fraction of the time.
            sizes = {name: min(getattr(machine.blocking, name), _RARE_TILE) for name in ("rows", "columns")}
            machine = replace(machine, blocking=replace(machine.blocking, **sizes))
        general = [general_case(program, case.limits) for case in reversed(aligned)]
        yield functools.partial(_print_with_dots, program, machine, general)
        return
    if paired := paired_case(program):
        yield functools.partial(_print, Sizer(paired[0], machine, paired[1]).around_pairings())
    for search, point in searches(program, machine):
        yield functools.partial(print_searched, search.finished(point))


def _print(schedule: Schedule, name: str) -> Kernel:
    machine = schedule.machine
    if schedule.threads > machine.max_threads:
        limit = f"runs at most {machine.max_threads} threads in an instance"
        raise machine.target.refusal(limit, schedule.program.location, "ask for fewer")
    return print_kernel(Emitter(Plan.of(schedule)), name)


def print_searched(schedule: Schedule, name: str) -> Kernel:
    try:
        kernel = _print(schedule, name)
    except NeedsBlock:
        kernel = _print(Search(schedule.program, schedule.machine, schedule.case, shares_subgroups=False).best(), name)
    return _fitting([kernel], schedule.program, schedule.machine)


def _print_with_dots(program: ir.Program, machine: Machine, cases: Iterable[Case], name: str) -> Kernel:
    """The first that fits, with the largest tiles that do."""
    return _fitting((kernel for case in cases for kernel in _shrinking(program, machine, case, name)), program, machine)


def _print_if_fitting(program: ir.Program, machine: Machine, case: Case, name: str) -> Kernel | None:
    return next(
        (x for x in _shrinking(program, machine, case, name) if x.entry.shared_bytes <= machine.shared_bytes), None
    )


def _shrinking(program: ir.Program, machine: Machine, case: Case, name: str) -> Iterator[Kernel]:
    for longest in LONGEST_DOT_AXES:
        looped, blockings = streamed(program, case, longest), list(machine.blocking.shrinking())
        refuse_huge_tiles(looped, machine)
        bounded = limited(case, looped, longest)
        for blocking in blockings:
            chosen = choose_schedule(looped, machine, bounded, blocking)
            if product_registers(chosen) <= blocking.registers or blocking is blockings[-1]:
                yield _print(chosen, name)


def _fitting(kernels: Iterable[Kernel], program: ir.Program, machine: Machine) -> Kernel:
    for kernel in kernels:
        if (needed := kernel.entry.shared_bytes) <= machine.shared_bytes:
            return kernel
    raise machine.target.refusal(
        f"has {machine.shared_bytes:,} bytes of shared memory for an instance, and this kernel needs {needed:,}",
        (program.shared or [program])[0].location,
        "make `shared` arrays or fixed tiles smaller",
    )
