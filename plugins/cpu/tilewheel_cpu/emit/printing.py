"""Prints a plan as one C file: a function that runs instances, and the launch that sizes and shares them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from tilewheel import ir

from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.estimates import Estimates
from tilewheel_cpu.emit.levels import enter
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.emit.spellings import from_memory, memory_type
from tilewheel_cpu.emit.threads import BlocksWithThreads
from tilewheel_cpu.emit.tiling import Tiling
from tilewheel_cpu.options import CpuOptions
from tilewheel_cpu.schedule.planning import Plan
from tilewheel_cpu.schedule.short_rows import ShortRows

_HEADERS = {
    "<stdio.h>": "printf",
    '"tw_cpu_math.h"': r"(exp|exp2|expm1|log|log2|pow|tanh|erf|sin|cos|sqrt|floor|ceil)_v?f\d\d",
    '"tw_cpu_sort.h"': r"find_order_\w+",
}
"""With the functions that each defines. Reading them all would take longer than compiling a small kernel."""


def print_plan(plan: Plan, options: CpuOptions) -> str:
    code, program = Code(plan), plan.program
    if plan.short_rows:
        short = Code(plan.short_rows[1])
        _print_functions(short, options, "run_short_rows", "launch_short_rows")
        code.lines, code.definitions = ["#ifndef TW_LAST_RESORT", *short.lines, "#endif", ""], short.definitions
    _print_functions(code, options, "run", f"LAUNCH({program.symbol})")
    text = "\n".join([*code.definitions, "", *code.lines, f"DEFINE_TABLE({program.symbol})", ""])
    includes = [f"#include {header}" for header, names in _HEADERS.items() if re.search(rf"\b({names})\(", text)]
    return "\n".join([*_heading(plan), *includes, text])


def _heading(plan: Plan) -> Iterator[str]:
    program, variant = plan.program, ir.variant_text(plan.program.variant)
    yield f"// {ir.source_note(program.location)}"
    yield f"// Printed by tilewheel{f' for {variant}' if variant else ''}.".encode("ascii", "replace").decode()
    if plan.is_wide:
        yield "#define TW_WIDE_LANES"
    yield '#include "tw_cpu_kernel.h"'


def _print_functions(code: Code, options: CpuOptions, run: str, launch: str) -> None:
    program = code.plan.program
    for thing in (*program.operands, *program.dims, *program.scalars):
        code.names.of(thing)
    tiling = Tiling(code, options)
    with code.block(f"static void {run}(tw_cpu_job* job, int64_t first, int64_t stop, char* scratch)"):
        _print_run(code, tiling)
    code.line()
    with code.block(f"{'' if run == 'run' else 'static '}tw_status {launch}(const tw_call* call)"):
        _print_launch(code, tiling, options, run, launch)
    code.line()


def _print_arguments(code: Code) -> None:
    program = code.plan.program
    for place, dim in enumerate(program.dims):
        code.define(dim, f"call->dims[{place}]")
    for place, scalar in enumerate(program.scalars):
        code.define(scalar, from_memory(f"call->scalars[{place}].{memory_type(scalar.dtype)}", scalar.dtype, False))
    for node in program.prelude:
        if not isinstance(node, ir.Const):
            Position(code).statement(node)
    for axis in ir.union_axes(node for node in ir.walk(program) if isinstance(node, ir.Value)):
        if axis.extent is not None:
            extent = code.scalar(axis.extent)
            code.line(f"const tile {code.names.of(axis)} = {{0, {extent}, {extent}}};")


def _print_memories(code: Code) -> None:
    program = code.plan.program
    for number, operand in enumerate(program.operands):
        c_type, tensor = memory_type(operand.dtype), f"call->operands[{number}]"
        data, strides = f"{tensor}.data", [f"{tensor}.strides[{place}]" for place in range(len(operand.extents))]
        if operand in code.plan.compensated:
            code.line(f"intptr_t {code.lost(operand)} = job->sums[{code.plan.compensated.index(operand)}].distance;")
        if operand in code.plan.sharing.privatised:
            data, strides = _print_copy(code, operand, data, strides)
        code.line(f"{'const ' * (operand.mode is ir.Mode.IN)}{c_type}* const {code.names.of(operand)} = {data};")
        for place, stride in enumerate(strides):
            code.line(f"const i64 {code.stride(operand, place)} = {stride};")
    for memory in program.shared:
        sizes = [ir.constant(extent) or 0 for extent in memory.extents]
        code.reserve(code.names.of(memory), memory_type(memory.dtype), [str(math.prod(sizes))])
        for place in range(len(sizes)):
            code.line(f"const i64 {code.stride(memory, place)} = {math.prod(sizes[place + 1 :])};")


def _print_copy(code: Code, operand: ir.Memory, data: str, strides: list[str]) -> tuple[str, list[str]]:
    """Clears this thread's copy of an operand. Returns the start and the strides of whichever is in use."""
    is_copy, name, cells = code.is_copy(operand), f"{code.names.of(operand)}copy", code.cells(operand)
    c_type = memory_type(operand.dtype)
    code.line(f"const bool {is_copy} = is_worth_a_copy(job, {cells}, stop - first);")
    code.reserve(name, c_type, [f"room_for_a_copy(&job, {cells})"])
    code.line(f"if ({is_copy}) __builtin_memset({name}, 0, sizeof({c_type}) * {cells});")
    if operand in code.plan.compensated:
        with code.block(f"if ({is_copy} && {code.lost(operand)})"):
            code.line(f"{code.lost(operand)} = sizeof(f32) * {cells};")
            code.line(f"__builtin_memset({name} + {cells}, 0, {code.lost(operand)});")
    dense = [*map(code.scalar, operand.extents[1:]), "1"]
    return f"{is_copy} ? {name} : {data}", [f"{is_copy} ? {a} : {b}" for a, b in zip(dense, strides, strict=True)]


def _print_adding_copies(code: Code) -> None:
    for number, operand in enumerate(code.plan.program.operands):
        if operand in code.plan.sharing.privatised:
            rank, (rows, columns) = len(operand.extents), ["1", *map(code.scalar, operand.extents)][-2:]
            is_compensated = operand in code.plan.compensated
            lost = f"job->sums[{code.plan.compensated.index(operand)}].distance" if is_compensated else 0
            is_by_row = operand in code.plan.sharing.locked_by_row
            lock = f"tw_cpu_row_lock(job, row * call->operands[{number}].strides[0])" if is_by_row else "&job->lock"
            is_atomic = int(operand in code.plan.sharing.atomic)
            arguments = f"job, call->operands[{number}], {rank}, {lock}, {is_atomic}, {lost}"
            arguments += f", {code.names.of(operand)}, {rows}, {columns}"
            code.line(f"if ({code.is_copy(operand)}) ADD_COPY({memory_type(operand.dtype)}, {arguments})")


def _print_run(code: Code, tiling: Tiling) -> None:
    blocks, sharing = BlocksWithThreads(code), code.plan.sharing
    code.line("const tw_call* const call = job->call;")
    _print_arguments(code)
    arrays_go_at = len(code.lines)
    _print_memories(code)
    for place, axis in enumerate(tiling.levels):
        code.line(f"tile {code.names.of(axis)} = {{.size = job->tile_sizes[{place}]}};")
    constants_go_at = len(code.lines)

    # The instances' numbers are counted like an odometer, since a division is slow beside a small instance.
    numbers = {level: f"{code.names.of(ir.level_variable(level))}step" for level in sharing.levels}
    code.line("u64 rest = first;")
    code.line("i64 until_poll = ELEMENTS_BETWEEN_POLLS;")
    for level, number in reversed(numbers.items()):
        code.line(f"const i64 {number}s = {code.count_of(level)};")
        code.line(f"i64 {number} = take_digit(&rest, {number}s);")
    with code.block("for (i64 instance = first; instance < stop; ++instance)"):
        for level, number in numbers.items():
            enter(code, level, number)
        blocks.print_arm(code.plan.program.grid)
        if sharing.in_turn:
            code.line("tw_cpu_pass_turn(job, instance);")
        code.poll(code.plan.program.grid)
        if numbers:
            code.line(f"(void)({' && '.join(f'rolls_over(&{n}, {n}s)' for n in reversed(numbers.values()))});")
    _print_adding_copies(code)
    code.scratch = dict(sorted(code.scratch.items(), key=lambda item: item[1][0]))
    constants = (f"  const {c_type} {name} = {value};" for name, (c_type, value) in code.constants.items())
    code.lines[constants_go_at:constants_go_at] = constants
    code.lines[arrays_go_at:arrays_go_at] = (
        f"  {c_type}* const {name} = (void*)(scratch + job->array_starts[{place}]);"
        for place, (name, (_, c_type, _)) in enumerate(code.scratch.items())
    )


def _print_coalescing(code: Code) -> None:
    program, opened = code.plan.program, code.plan.coalescing.opened
    dims = [*(f"call->dims[{place}]" for place in range(len(program.dims) - len(opened))), *map(str, opened)]
    code.line(f"COPY_CALL({len(program.operands)}, {', '.join(dims)});")
    for pair in code.plan.coalescing.pairs:
        with code.block(f"tw_cpu_coalesce(operands, {len(program.operands)}, (tw_cpu_walk[])", "});"):
            for walk in pair:
                places = ", ".join(map(str, walk.places))
                code.line(f"{{&dims[{program.dims.index(walk.dim)}], {walk.most}, (int8_t[]){{{places}}}}},")


def _print_choice(code: Code, short: ShortRows) -> None:
    rows, lengths = code.steps(*short.lanes) if short.lanes else "INT32_MAX", [code.steps(*row) for row in short.rows]
    tests = [f"are_short_rows({rows}, {length}, {short.longest})" for length in lengths or ["1"]]
    if merged := short.merged:
        tests = [f"are_joined(&call->operands[{number}], {code.scalar(merged.stop)})" for number in merged.operands]
    turned = [f"runs_along(&call->operands[{number}], {place})" for number, place in short.turned]
    code.lines += ["#ifndef TW_LAST_RESORT"]
    for each in filter(None, [tests * bool(short.longest), turned]):
        code.line(f"if ({' && '.join(each)}) return launch_short_rows(call);")
    code.lines += ["#endif"]


def _print_packing(code: Code, estimates: Estimates, launch: str) -> None:
    """The launch starts again on the copy, which it cannot do once it has changed the Dims that no call passes."""
    operands = code.plan.program.operands
    for number, operand in enumerate(() if code.plan.coalescing.opened else operands):
        if operand.mode is ir.Mode.IN and (reads := estimates.gathered_reads(operand)):
            code.line(f"if (is_worth_packing(&call->operands[{number}], {code.cells(operand)}, {reads}))")
            code.line(f"  return LAUNCH_PACKED({launch}, call, {len(operands)}, {number});")


def _print_launch(code: Code, tiling: Tiling, options: CpuOptions, run: str, launch: str) -> None:
    plan, estimates = code.plan, tiling.estimates
    if plan.coalescing.pairs:
        _print_coalescing(code)
    _print_arguments(code)
    if plan.short_rows:
        _print_choice(code, plan.short_rows[0])
    for axis, size in tiling.choices():
        code.line(f"tile {code.names.of(axis)} = {{.size = {size}}};")
    _print_packing(code, estimates, launch)
    code.line(f'tw_cpu_job job = {{.run = {run}, .call = call, .name = "{plan.program.symbol}"}};')
    code.line(f"job.cycles = {estimates.cycles()};")
    code.line(f"job.threads = minimum_i32({options.threads or 'INT32_MAX'}, tw_cpu_threads_for(job.cycles));")
    code.line(f"job.operand_bytes = {estimates.operand_bytes()};")
    code.line(f"job.filled = {sum(bit << number for number, bit in enumerate(plan.filled[:64])):#x};")
    _print_sharing(code, tiling)
    code.line(f"job.tile_sizes = (const int64_t[]){{{', '.join(map(code.size, tiling.levels)) or 0}}};")
    sums = [f"{{&{code.operand(each)}, {', '.join(estimates.adds(each))}}}" for each in plan.compensated]
    _print_array(code, "tw_cpu_sum", "sums", "sum_count", sums)
    _print_array(code, "double", "array_bytes", "array_count", [size for *_, size in code.scratch.values()])
    code.line("return tw_cpu_run(&job);")


def _print_array(code: Code, c_type: str, name: str, count: str, items: Sequence[str]) -> None:
    if items:
        code.initialise(f"{c_type} {name}[]", items)
        code.line(f"job.{name} = {name}, job.{count} = {len(items)};")


def _print_sharing(code: Code, tiling: Tiling) -> None:
    sharing = code.plan.sharing
    levels = [f"{{{tiling.split(level)}}}" for level in sharing.levels] or ["{1}"]
    code.initialise("const tw_cpu_split levels[]", levels)
    if sharing.must_repeat:
        order = f"{len(sharing.ordered)}, {'true' if sharing.in_turn else 'false'}"
        code.line(f"tw_cpu_share_repeatably(&job, levels, {len(levels)}, {order});")
    else:
        code.line(f"job.instances = tw_cpu_share(levels, {len(levels)}, job.threads);")
    if sharing.locked_by_row or sharing.apart:
        code.line("job.row_locks = (char[ROW_LOCKS]){0};")
    for operand in code.plan.program.operands:
        if operand in sharing.privatised:
            code.line(f"make_pieces_worth_a_copy(&job, {code.cells(operand)});")
