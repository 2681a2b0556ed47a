"""Prints a kernel in which one warpgroup loads while the others compute."""

from __future__ import annotations

import functools
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel_simt import (
    THREAD,
    Dealing,
    Emitter,
    assemble,
    declare_shared,
    instances,
    ordered_levels,
    parameters,
    ragged_level,
    uneven_levels,
)

from tilewheel_cuda.dialect import Cuda
from tilewheel_cuda.launches import Launch
from tilewheel_cuda.pipeline.consumer import Consumer
from tilewheel_cuda.pipeline.cost import estimate
from tilewheel_cuda.pipeline.producer import ELECTED, Gatherer, Producer
from tilewheel_cuda.pipeline.rings import Way
from tilewheel_cuda.pipeline.stores import LEADER
from tilewheel_cuda.pipeline.wgmma import WARPGROUP

_REGISTERS = 512
"""Of a multiprocessor, for each thread of a warpgroup."""


def _dealing(consumer: Consumer) -> Dealing:
    """Persistent blocks load their next tile while they finish the last, but a fixed order needs even work."""
    program, cluster = consumer.program, consumer.design.cluster
    uneven = uneven_levels(program)
    loops = [loop.over for loop in ir.nodes_of(program, ir.Loop)]
    ends = [end for loop in loops for end in ir.bounds(loop)]
    is_ramp = uneven == list(program.grid.levels[-1:]) and analysis.data_dependent(program).isdisjoint(ends)
    has_to_stay = consumer.design.ping_pong or ragged_level(program) or ordered_levels(program)
    if consumer.design.is_crowded and not has_to_stay:  # a loop over instances would spill registers
        moving = analysis.Dependence(program).on(map(ir.level_variable, uneven))
        starts = [loop.start for loop in loops if isinstance(loop, ir.Tiles | ir.Range)]
        return Dealing(cluster, is_falling=is_ramp and not moving.isdisjoint(starts))
    if not uneven:
        return Dealing(cluster, is_persistent=True)
    in_pairs = is_ramp and not cluster and not ordered_levels(program)
    return Dealing(cluster, is_persistent=in_pairs, in_pairs=in_pairs)


def print_pipeline(consumer: Consumer, name: str) -> Launch:
    design, dealing, warpgroups = consumer.design, _dealing(consumer), consumer.warpgroups
    offered, small = (
        list(parameters(consumer.program, consumer.names)),
        [x for x in consumer.rings if Way.CELLS in x.ways],
    )
    producer = Producer(consumer, [ring for ring in consumer.rings if ring not in small])
    boxes = [copy.boxes for ring in consumer.rings for copy in ring.copies if copy.boxes]
    boxes += [store.boxes for store in consumer.bulk_stores.values()]
    boxes += [each.boxes for each in consumer.epilogue.arrivals] if consumer.epilogue else []
    consumer.conditions += [condition for each in boxes for condition in each.conditions]
    at_first = _REGISTERS // design.resident // 3 // 8 * 8
    spare = 72 if not producer.is_one_thread else 24 if design.is_crowded else 40

    # The shuffle lets the compiler keep what follows from these in uniform registers.
    consumer.line("const u32 warp = __shfl_sync(~0u, subgroup_position, 0), warpgroup = warp / 4;")
    for each in boxes:
        with consumer.when(
            [f"thread_position == {warpgroups * WARPGROUP}", *[each.map.flag] * bool(each.map.conditions)]
        ):
            consumer.line(f"tw_prefetch_map(&{each.map.name});")
    _set_up_rings(consumer)
    with consumer.braces(f"if (warpgroup == {warpgroups})"):
        if warpgroups > 1:
            consumer.line(f"tw_give_registers<{spare}>();")
        with consumer.when([ELECTED] * producer.is_one_thread), producer.into(consumer.code.place()):
            _run_program(producer, dealing)
        if small:
            with consumer.when(["warp % 4 != 0"]), (gatherer := Gatherer(consumer, small)).into(consumer.code.place()):
                _run_program(gatherer, dealing)
        if not producer.is_one_thread:
            consumer.line("tw_finish_copies();")
        consumer.line("} else {")
        if warpgroups > 1:
            consumer.line(f"tw_take_registers<{(at_first * 3 - spare) // 2 // 8 * 8}>();")
        declare_shared(consumer)
        opening = consumer.code.place()
        _run_program(consumer, replace(dealing, half="warpgroup" * design.ping_pong))
        if consumer.takes_turns:
            with consumer.into(opening), consumer.when(["warpgroup == 1"]):
                consumer.has_rings = design.ping_pong
                (consumer.hand_over if design.ping_pong else consumer.pass_turn)()
        if consumer.bulk_stores:
            consumer.line(f"if ({LEADER}) tw_await_stores<0>();")
    if design.cluster:
        consumer.line("tw_cluster_meet();  // a block must outlive its partner's arrivals at its barriers")

    threads, dialect, blocks = (warpgroups + 1) * WARPGROUP, consumer.dialect, 2 if design.cluster else 1
    assert isinstance(dialect, Cuda)
    bounds = f"__launch_bounds__({threads}, {design.resident})" + f" __cluster_dims__({blocks}, 1, 1)" * (blocks > 1)
    maps = [f"const __grid_constant__ tw_tensor_map {each.map.name}" for each in boxes]
    maps += [f"i32 {each.map.flag}" for each in boxes if each.map.conditions]
    signature = functools.partial(dialect.head, bounds=bounds, more=maps)
    kernel = assemble(consumer, name, offered, threads, design.cluster, signature)
    maps_used = tuple(each.map for each in boxes)
    return Launch(kernel, maps_used, dealing, design.resident, estimate(consumer), _has_own_vectors(consumer))


def _has_own_vectors(consumer: Consumer) -> bool:
    """Along a run-time extent that the producer's copies leave free. Boxes do, if the launcher may pad them."""
    if consumer.epilogue:
        return True
    is_padded = not ir.exclusive_operands(consumer.program)
    copies = [x for _, x in consumer.copies.values() if x.way is Way.LINES or (x.boxes and not is_padded)]
    aligned = {consumer.schedule.case.contiguous_axis(copy.load) for copy in copies}
    return any(axis not in aligned and (axis.extent is None or axis.size is None) for axis, _ in consumer.together)


def _run_program(emitter: Emitter, dealing: Dealing) -> None:
    emitter.line(f"const i32 {THREAD} = (i32)thread_position % {emitter.schedule.threads};")
    emitter.arguments()
    with emitter.into(emitter.code.place(emitter.program.grid.location)), instances(emitter, dealing):
        emitter.block(emitter.program.grid.body)


def _set_up_rings(consumer: Consumer) -> None:
    arena, rings = consumer.arena, {ring.slots: ring for ring in consumer.rings}
    for slots in sorted(rings, key=lambda slots: -(slots.bytes & -slots.bytes)):
        slots.start = arena.keep(slots.stages * slots.bytes, min(1024, slots.bytes & -slots.bytes))
    for slots, ring in rings.items():
        consumer.line(f"u64* const {slots.name}full = (u64*)(shared_memory + {arena.keep(16 * slots.stages, 8)});")
        consumer.line(f"u64* const {slots.name}empty = {slots.name}full + {slots.stages};")
        consumer.line(f"u32 {ring.turn} = 0;")
    if consumer.design.ping_pong:
        consumer.line(f"u32* const handed_turns = (u32*)(shared_memory + {arena.keep(8 * len(rings), 4)});")
    if consumer.epilogue:
        consumer.epilogue.set_up(consumer, consumer.warpgroups)
    with consumer.when(["thread_position == 0"]):
        for slots, ring in rings.items():
            fillers = sum(WARPGROUP if way is Way.LINES else 1 for way in ring.ways)
            readers = consumer.schedule.threads // 32 * (1 + ring.is_multicast)
            with consumer.braces(f"tw_unrolled(i, {slots.stages})"):
                consumer.line(f"tw_barrier_init({slots.name}full + i, {fillers});")
                consumer.line(f"tw_barrier_init({slots.name}empty + i, {readers});")
        consumer.line("tw_publish_barriers();")
    consumer.line("tw_cluster_meet();" if consumer.design.cluster else "__syncthreads();")
    consumer.line("tw_follow();  // every load comes behind a branch")
