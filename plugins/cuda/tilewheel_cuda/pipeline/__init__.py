"""The pipeline: a producer warpgroup keeps rings of tiles full, for warps that multiply with wgmma or mma.sync.

Any loop whose loads feed a dot takes this form, whatever else it does. A program gets a kernel for each of a few
tilings, and the launcher takes the one that should end first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel_simt import (
    Blocking,
    Case,
    Cluster,
    Machine,
    RegisterUnit,
    Schedule,
    Unit,
    choose_schedule,
    prepare,
    product_registers,
    ragged_level,
    uneven_levels,
)

from tilewheel_cuda.chips import Chip, Settings, usable_shapes
from tilewheel_cuda.launches import Launch
from tilewheel_cuda.pipeline.consumer import Consumer
from tilewheel_cuda.pipeline.design import Design
from tilewheel_cuda.pipeline.kernel import print_pipeline
from tilewheel_cuda.pipeline.overlap import OverlappingConsumer, is_sliced, wave_sums
from tilewheel_cuda.pipeline.rings import Way
from tilewheel_cuda.pipeline.softmax import defer_scales
from tilewheel_cuda.pipeline.splitting import SplitWgmma
from tilewheel_cuda.pipeline.tilings import F64, MMA, SPLIT, WGMMA, Tiling, TilingSet, is_direct
from tilewheel_cuda.pipeline.timetable import find_delay
from tilewheel_cuda.pipeline.unpacking import with_whole_words
from tilewheel_cuda.pipeline.wgmma import WARPGROUP, Wgmma, has_short_sums
from tilewheel_cuda.units import Dmma

_MOST_STAGES = 8
_RESERVED_BYTES = 1024
"""Of shared memory, which the driver takes for each block."""


def pipelined_launches(program: ir.Program, machine: Machine, chip: Chip, settings: Settings) -> list[Launch]:
    program, warp_units = prepare(program, machine), machine.units
    machine = replace(machine, units=_units(program, machine, chip, settings))
    if (tilings := _tiling_set(program, machine)) is None:
        return []
    program = passes.run_passes(program, _passes(program, machine, settings))
    launches: list[Launch] = []
    made, loose = set(), set()
    for looped, case, usual in tilings.candidates(program):
        tiling = settings.applied_to(usual)
        is_wgmma = tilings is WGMMA and not tiling.by_warps
        if tiling.by_warps and (tiling != usual or not is_direct(looped)):
            continue
        own = replace(machine, units=warp_units) if tiling.by_warps else machine
        for chosen in _schedules(looped, own, case, tiling, tilings.registers, is_wgmma):
            cluster = _cluster(chosen, tiling.cluster) if is_wgmma else None
            design = Design(
                chip.capability >= 90, cluster, tiling.ping_pong and is_wgmma, is_crowded=_registers(chosen) > 192
            )
            if (key := (repr(case), *chosen.sizes.values(), bool(cluster), design.ping_pong)) in made:
                break
            if launch := _deepest(chosen, design, settings.stages, f"{program.symbol}_pipeline{len(launches)}"):
                made.add(key)
                launches.append(launch)
            is_plain = not (cluster or design.ping_pong or case.transposed)
            # Large tiles alone would leave a small result to a few multiprocessors.
            kind = repr(case), tiling.rows <= 64
            if launch and launch.has_vectors and is_plain and kind not in loose:
                name = f"{program.symbol}_pipeline{len(launches)}"
                launches += filter(None, [_deepest(chosen, replace(design, is_loose=True), settings.stages, name)])
                loose.add(kind)
            if launch or design.ping_pong:
                break
    return launches


def _units(program: ir.Program, machine: Machine, chip: Chip, settings: Settings) -> tuple[Unit, ...]:
    """wgmma takes 8-bit floats only where a rounding hides the bits that it drops. A split is quicker without it."""
    dots, shapes = ir.nodes_of(program, ir.Dot), usable_shapes(chip, settings, "wgmma")
    is_hidden = all(analysis.ends_narrow(program, dot) for dot in dots if has_short_sums(dot))
    if settings.exact_math or not is_hidden or any(operand.ends_narrow for operand in program.operands):
        shapes = tuple(shape for shape in shapes if shape.operand.is_integer or shape.operand.bits > 8)
    splits = all(dot.left.dtype is ir.f32 for dot in dots) and not (settings.exact_math or analysis.is_chained(program))
    return Wgmma(shapes), *machine.units, *[SplitWgmma(shapes)] * splits


def _passes(program: ir.Program, machine: Machine, settings: Settings) -> list[Callable[[ir.Program], ir.Program]]:
    def is_short(dot: ir.Dot) -> bool:
        return has_short_sums(dot) and bool(machine.units[0].shapes_for(dot))

    return [
        *[defer_scales] * (analysis.is_chained(program) and not settings.exact_math),
        functools.partial(passes.separate_addends, which=is_short),
        functools.partial(passes.join_dot_scales, which=is_short),
    ]


def _tiling_set(program: ir.Program, machine: Machine) -> TilingSet | None:
    """By the best unit that takes any of the dots. None if the program is to have no pipeline."""
    dots = [] if ir.thread_counts(program) else ir.nodes_of(program, ir.Dot)
    unit = next((unit for unit in machine.units if any(map(unit.shapes_for, dots))), None)
    sets = {Wgmma: WGMMA, SplitWgmma: SPLIT, Dmma: F64, RegisterUnit: MMA}
    return next((tilings for kind, tilings in sets.items() if isinstance(unit, kind)), None)


def _schedules(
    program: ir.Program, machine: Machine, case: Case, tiling: Tiling, registers: int, is_wgmma: bool
) -> Iterator[Schedule]:
    """Ever smaller ones whose results fit the registers, with a second warpgroup if there are rows or need for it."""
    is_delayed = any(find_delay(loop, ir.users(program)) for loop in ir.nodes_of(program, ir.Loop))
    # Left to itself, NVVM unrolls a short loop of products four times, and takes twice as long over the kernel.
    loops = [loop.over for loop in ir.nodes_of(program, ir.Loop) if ir.nodes_of(loop.body, ir.Dot)]
    for blocking in Blocking(tiling.rows, tiling.columns, tiling.depth).shrinking():
        if blocking.rows < min(64, tiling.rows):
            return
        pair = choose_schedule(program, machine, case, replace(blocking, threads=2 * WARPGROUP))
        has_rows = any(len(product.rows) > 6 for product in pair.products.values())
        counts = [2] * (not (tiling.ping_pong and is_wgmma) and (has_rows or blocking.columns <= 64))
        counts = counts if counts and has_rows else [1, *counts]
        for count in counts:
            chosen = (
                pair if count == 2 else choose_schedule(program, machine, case, replace(blocking, threads=WARPGROUP))
            )
            chosen = replace(chosen, unrolled=dict.fromkeys(loops, 1))
            if _registers(chosen, with_side=is_delayed or not is_wgmma) <= registers:
                yield with_whole_words(chosen) if is_wgmma and is_sliced(chosen) and blocking.columns == 16 else chosen


def _registers(chosen: Schedule, with_side: bool = True) -> int:
    waves = {dot: chosen.products[dot].shape.n // 2 for dot in wave_sums(chosen)}
    return product_registers(chosen, waves, with_side)


def _cluster(chosen: Schedule, blocks: int) -> Cluster | None:
    """Blocks that differ only in their rows can share the other side, if they take the same steps."""
    program, product = chosen.program, next(iter(chosen.products.values()))
    if not product.rows or ragged_level(program):
        return None
    axis = product.rows[-1][0]
    if blocks == 1 or ir.tile_levels(program).get(axis) not in program.grid.levels or ir.exclusive_operands(program):
        return None
    varying = analysis.Dependence(program).on([axis])
    for node in ir.walk(program.grid.body):
        controls = [bound for level in ir.levels(node) for bound in ir.bounds(level)]
        is_unmasked = isinstance(node, ir.Store | ir.Atomic | ir.Print) and axis not in ir.union_axes(ir.inputs(node))
        is_unmasked &= not (analysis.is_flag(program, node) and varying.isdisjoint(ir.inputs(node)))
        if is_unmasked or not varying.isdisjoint([node.condition] if isinstance(node, ir.If) else controls):
            return None
    return Cluster(axis, blocks)


def _deepest(chosen: Schedule, design: Design, stages: int | None, name: str) -> Launch | None:
    """The kernel with as many stages as shared memory holds. None if the design does not suit the program."""
    program, available = chosen.program, chosen.machine.shared_bytes
    trial = OverlappingConsumer(chosen, design)
    rings = trial.rings
    # Plain loads of a side fit any layout and are not in the estimate, so such a kernel would take dense calls too.
    if not chosen.case.transposed <= {copy.load.memory for ring in rings for copy in ring.copies}:
        return None
    if design.cluster and not any(ring.is_multicast for ring in rings):
        design = replace(design, cluster=None)
        trial = OverlappingConsumer(chosen, design)
    small = sum(each.bytes for each in {ring.slots for ring in rings if Way.CELLS in ring.ways})
    slots = {ring.slots for ring in rings if Way.CELLS not in ring.ways}
    inner = sum(each.bytes for each in slots if each.is_innermost)
    outer = sum(each.bytes for each in slots) - inner
    if not inner or (design.ping_pong and (ir.exclusive_operands(program) or program.shared or uneven_levels(program))):
        return None
    least = print_pipeline(trial, name).kernel.entry.shared_bytes
    if design.ping_pong and (trial.stages_tiles or not trial.accumulating):
        return None
    design, least = _economised(trial, least, available)
    if least > available:
        return None
    # A warpgroup or two that take what they load through registers leave their multiprocessor half idle.
    is_light = chosen.threads == WARPGROUP and not design.ping_pong and _registers(chosen) <= 64
    is_light |= is_sliced(chosen) and _registers(chosen) <= 32
    reads = any(ring.is_read and Way.CELLS not in ring.ways for ring in rings)
    reads |= all(isinstance(product.unit, Dmma) for product in chosen.products.values())
    if is_light and reads and least + inner <= available // 2 - _RESERVED_BYTES:
        design, available = replace(design, resident=2), available // 2 - _RESERVED_BYTES
    room = available - least - 16 * _MOST_STAGES * len(rings) - 1024 * bool(trial.side_rooms or trial.arena.scratch)
    more = max(0, min((stages or _MOST_STAGES) - 2, room // inner))
    more_small = max(0, min(_MOST_STAGES - 2, (room := room - more * inner) // max(small, 1)))
    outer_stages = 1 + (room - more_small * small >= outer)
    design = replace(design, stages=2 + more, small_stages=2 + more_small, outer_stages=outer_stages)
    launch = print_pipeline(OverlappingConsumer(chosen, design), name)
    return launch if launch.kernel.entry.shared_bytes <= chosen.machine.shared_bytes else None


def _economised(trial: Consumer, needed: int, available: int) -> tuple[Design, int]:
    """Gives up buffers, the least useful first, until the rest fits. With the bytes that are then needed."""
    design, sides = trial.design, [sum(form.bytes for form in forms) for _, forms in trial.side_rooms]
    if needed > available:
        design, needed = replace(design, side_buffers=1), needed - sum(sides)
    if needed > available:
        design, needed = replace(design, has_bulk_stores=False), needed - trial.store_bytes * trial.warpgroups
    if needed > available and sides:
        design, needed = replace(design, side_buffers=0), needed - sum(sides) + max(sides)
    return design, needed
