"""Loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import bare

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.carries import Carries
from tilewheel_simt.emit.interior import interior
from tilewheel_simt.emit.long_rows import aligned_tiles, last_pass, read_once
from tilewheel_simt.emit.long_sums import LongSum, counting
from tilewheel_simt.emit.prefetching import prefetch
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import THREAD


def step_count(emitter: Values, level: ir.Tiles | ir.Range) -> str:
    """An unsigned number, of the width of the level's bounds."""
    step = emitter.schedule.sizes[level.axis] if isinstance(level, ir.Tiles) else emitter.scalar(level.step)
    dtype = ir.i32 if isinstance(level, ir.Tiles) else level.counter.dtype
    return f"tw_steps_{dtype}({bare(emitter.scalar(level.start))}, {bare(emitter.scalar(level.stop))}, {step})"


def enter(emitter: Values, level: ir.Tiles | ir.Range, number: str, exists: str = "") -> None:
    """Declares what step `number` of a level gives its body. Where `exists` fails, a tile is empty."""
    start = emitter.scalar(level.start)
    if isinstance(level, ir.Range):
        dtype, name = level.counter.dtype, emitter.names.fresh(level.counter.name)
        step, unsigned = emitter.scalar(level.step), f"(u{dtype.bits})"
        moved = f"{unsigned}{number}" + f" * {unsigned}{step}" * (step != "1")
        emitter.line(f"const {dtype} {name} = ({dtype})({f'{unsigned}{start} + ' * (start != '0')}{moved});")
        emitter.bind_scalar(level.counter, name)
        return
    size, stop = emitter.schedule.sizes[level.axis], emitter.scalar(level.stop)
    first, length = (emitter.names.fresh(f"{level.axis.name}_{part}") for part in ("start", "length"))
    emitter.line(f"const i32 {first} = (i32)({f'(u32){start} + ' * (start != '0')}(u32){number} * {size});")
    cut = f"tw_tile_length({first}, {bare(stop)}, {size})"
    emitter.line(f"const i32 {length} = {f'{exists} ? {cut} : 0' if exists else cut};")
    emitter.spans[level.axis] = first, length


@contextlib.contextmanager
def repeated(emitter: Values, body: ir.Block) -> Iterator[None]:
    """The body of a loop, where a step may follow any access of the step before."""
    hazards = emitter.hazards
    hazards.unfenced = before = hazards.unfenced | hazards.within(body)
    emitter.loops += 1
    yield
    emitter.loops -= 1
    hazards.unfenced = before


@contextlib.contextmanager
def steps(
    emitter: Values,
    level: ir.Tiles | ir.Range,
    first: int = 0,
    ahead: ir.Loop | None = None,
    sums: Sequence[LongSum] = (),
) -> Iterator[str]:
    """The loop over a level, from step `first`, which may prefetch for `ahead`. Gives the name of the step's number."""
    count, unsigned = step_count(emitter, level), f"u{32 if isinstance(level, ir.Tiles) else level.counter.dtype.bits}"
    step, end = emitter.names.fresh("step"), emitter.names.fresh("steps")
    pragma = f"#pragma unroll {together}" if (together := emitter.schedule.unrolled.get(level)) else ""
    with counting(emitter, unsigned, (step, end), (str(first), count, "1"), sums, pragma):
        if ahead and isinstance(level, ir.Tiles):
            prefetch(
                emitter, ahead, [level.axis], f"{step} + 1 < {end}", lambda: enter(emitter, level, f"({step} + 1)")
            )
        enter(emitter, level, step)
        yield step


def versions(emitter: Values, node: ir.Loop) -> Iterator[None]:
    """Yields once for each copy of a loop's body: one for tiles that need no mask, if that pays, and one for any."""
    found = interior(emitter, node)
    if found is None:
        yield
        return
    full, known_conditions, unfenced = emitter.full, emitter.known_conditions, emitter.hazards.unfenced
    emitter.line(f"if ({all_of(found.conditions)}) {{")
    emitter.full, emitter.known_conditions = full | found.full, {**known_conditions, **found.known_conditions}
    margins = emitter.margins
    if found.in_range:
        emitter.margins = replace(margins, in_range=margins.in_range | found.in_range)
    yield
    emitter.margins = margins
    emitter.full, emitter.known_conditions, emitter.hazards.unfenced = full, known_conditions, unfenced
    emitter.line("} else {")
    yield
    emitter.line("}")


def instance(emitter: Values) -> None:
    """The grid's body, with a copy for the instances that are far from every margin if the plan has one."""
    body, margins = emitter.program.grid.body, emitter.plan.margins
    if margins is None:
        emitter.block(body)
        return

    def spelled(value: ir.Value) -> str:
        if not isinstance(value, ir.Index):
            return f"(i64){emitter.scalar(value)}"
        size = emitter.schedule.sizes[value.axis]
        return f"((i64){emitter.span(value.axis)[0]}{f' + {size}' * (value.part == 'stop')})"

    sizes, tiles = emitter.schedule.sizes, [x.axis for x in emitter.program.grid.levels if isinstance(x, ir.Tiles)]
    full = [axis for axis in tiles if axis not in emitter.full and sizes[axis] == emitter.schedule.capacities[axis]]
    tests = [f"{emitter.span(axis)[1]} == {sizes[axis]}" for axis in full]
    tests += [f"{test.text(spelled)} >= 0" for test in margins.tests]
    if tests:
        before = emitter.full, emitter.margins, emitter.hazards.unfenced
        emitter.line(f"if ({' & '.join(f'({test})' for test in tests)}) {{")
        emitter.full, emitter.margins = emitter.full | set(full), margins
        emitter.block(body)
        emitter.full, emitter.margins, emitter.hazards.unfenced = before
        emitter.line("} else {")
    emitter.block(body)
    if tests:
        emitter.line("}")


def loop(emitter: Values, node: ir.Loop) -> None:
    level = node.over
    if isinstance(level, ir.Threads):
        _threads(emitter, node, level)
        return
    carries = Carries(emitter, node)
    head: contextlib.AbstractContextManager[object]
    if isinstance(level, ir.While):
        condition = next(tile for carry, tile in carries.plain.items() if carry.inside is level.condition)
        head = emitter.braces(f"while ({condition.name})")
    else:
        if isinstance(level, ir.Tiles) and emitter.schedule.case.is_long(level.axis):
            emitter.last_pass.update(last_pass(emitter, node))
            level = aligned_tiles(emitter, node, level)
        if isinstance(level, ir.Tiles) and level.axis.is_last_pass:
            emitter.last_pass.update(read_once(emitter, node))
        # Long aligned rows have enough loads under way as it is.
        is_fed = emitter.schedule.products or (emitter.schedule.case.is_aligned and emitter.schedule.case.long_axis)
        head = steps(emitter, level, ahead=None if is_fed else node, sums=carries.long_sums)
    with repeated(emitter, node.body), head:
        for _ in versions(emitter, node):
            carries.enter()
            emitter.block(node.body)
            carries.update()
    carries.leave()


def _threads(emitter: Values, node: ir.Loop, level: ir.Threads) -> None:
    emitter.order_before(node.body)
    is_partial = level.count < emitter.schedule.threads
    with emitter.braces(f"if ({THREAD} < {level.count})" if is_partial else ""):
        emitter.in_threads = True
        emitter.bind_scalar(level.counter, THREAD)
        emitter.block(node.body)
        emitter.in_threads = False


def branch(emitter: Values, node: ir.If) -> None:
    layouts = [emitter.placement.layout(merge.result) for merge in node.merges]
    results = [
        emitter.declare(merge.result.name, merge.result.dtype, merge.result.axes, layout)
        for merge, layout in zip(node.merges, layouts, strict=True)
    ]
    before = emitter.hazards.unfenced

    def arm(block: ir.Block, values: list[ir.Value]) -> None:
        emitter.hazards.unfenced = before
        emitter.block(block)
        for result, value, layout in zip(results, values, layouts, strict=True):
            emitter.fill(result, emitter.tile(value, layout), value.axes, layout)

    with emitter.braces(f"if ({bare(emitter.scalar(node.condition))})"):
        arm(node.then, [merge.then for merge in node.merges])
        if node.otherwise or node.merges:
            emitter.line("} else {")
            arm(node.otherwise, [merge.otherwise for merge in node.merges])
    emitter.hazards.unfenced = before | emitter.hazards.within([node])
    for merge, layout, result in zip(node.merges, layouts, results, strict=True):
        emitter.bind(merge.result, layout, result)
