"""What a `SpatialProgram` takes of L1, circular buffers, semaphores and room for code."""

from __future__ import annotations

from tilewheel_tensix import spatial
from tilewheel_tensix.chips import KIB
from tilewheel_tensix.spatial import (
    Assign,
    Let,
    Matmul,
    Role,
    SpatialProgram,
    Vector,
)

_SMALLER = "loop over tiles(...) where the kernel takes `:` or fixes a large size, or split it in two"


def code_bytes(program: SpatialProgram) -> int:
    return sum(_code_bytes(program, role) for role in program.kernels)


def _code_bytes(program: SpatialProgram, role: Role) -> int:
    """An estimate of a kernel's size in memory, fitted to what Metalium 0.59 builds."""
    statements = list(spatial.walk(program.kernels[role]))
    touched = spatial.operands_touched(program.kernels[role])
    formats = {each.dtype for each in program.operands if each.identifier in touched}
    size = 8 * KIB if role == "compute" else 4 * KIB + 1792 * len(formats)
    for statement in statements:
        for expr in spatial.expressions(statement):
            size += (2 * KIB if expr.op in ("mod", "floordiv") and expr.dtype.is_float else 8) * bool(expr.args)
        if isinstance(statement, Vector):
            size += 96 + 6 * len(statement.routine.setup + statement.routine.body)
        elif isinstance(statement, Matmul):
            size += 640
        elif not isinstance(statement, spatial.Note | Let | Assign):
            size += 96 if role == "compute" else 64
    return size


def verify_limits(program: SpatialProgram) -> None:
    target, location = program.target, program.source.location
    if program.l1_bytes > target.buffer_bytes:
        largest = max(program.buffers, key=lambda buffer: buffer.bytes)
        raise target.refusal(
            f"has {target.buffer_bytes // KIB} KiB of L1 for circular buffers, and this kernel needs "
            f"{-(-program.l1_bytes // KIB)} KiB; {largest.bytes // KIB} KiB of it is for {largest.name}",
            largest.location or location,
            _SMALLER,
        )
    for what, needed, limit in (
        ("columns of cores", program.columns, target.columns),
        ("rows of cores", program.rows, target.rows),
        ("circular buffers", 1 + max((each.index for each in program.buffers), default=0), target.circular_buffers),
        ("semaphores", program.semaphores, target.semaphores),
        ("runtime arguments", program.runtime_arguments, target.runtime_arguments),
        ("bytes for the reader's code", _code_bytes(program, "reader"), target.reader_code_bytes),
        ("bytes for code", code_bytes(program), target.code_bytes),
    ):
        if needed > limit:
            raise target.refusal(f"has {limit} {what}, and this kernel needs {needed}", location, "split it in two")
    if spatial.narrows_exponents(program.buffers):
        raise program.fault("an f32 dot beside integer buffers needs a bf16 buffer too, or its sides become f16")
    allocations = {buffer.index: buffer for buffer in program.buffers}
    for buffer in program.buffers:
        other = allocations[buffer.index]
        if buffer.configuration != other.configuration:
            raise program.fault(f"{buffer.name} and {other.name} have one index, but differ")
        if buffer.page_bytes % target.dram_alignment or buffer.index < 0 or buffer.pages < 1:
            raise program.fault(f"{buffer.name} needs an index, and pages aligned to {target.dram_alignment} bytes")
