"""The standalone host program, which makes the inputs, runs the kernels and compares with a golden."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping

import numpy as np
from tilewheel import ir
from tilewheel.checking import TOLERANCES, run_program
from tilewheel.ir import Array, Mode

from tilewheel_tensix.chips import SpatialLowerError
from tilewheel_tensix.fills import Constant, External, Ramp, Random, Reproducible, Zeros, generate
from tilewheel_tensix.printing.expressions import c_format, literal
from tilewheel_tensix.printing.kernels import indented
from tilewheel_tensix.scalars import to_word
from tilewheel_tensix.spatial import Matmul, Operand, Scalar, SpatialProgram, is_tiled, walk

MATRIX_TOLERANCE = 2.0**-7
"""For a result that has been through the matrix engine, as docs/tensix.md derives."""

_GOLDEN_ELEMENTS = 4096
_DATA_FORMATS = {ir.f32: "Float32", ir.bf16: "Float16_b", ir.i32: "Int32"}


def print_host(program: SpatialProgram) -> str:
    fills = _fills(program)
    arrays = {each.name: generate(fills[each.name], each.dtype, each.shape) for each in program.operands}
    scalars = {each.name: each.value or 0 for each in program.scalars}
    run_program(program.source, arrays, {}, scalars, strict=False)
    written = [each for each in program.operands if each.mode is not Mode.IN and each not in program.temporaries]
    lines = [
        f"// Runs, on {program.target}, {ir.source_note(program.source.location)}",
        '#include "tilewheel_host.h"',
        "",
        "using namespace tt::tt_metal;",
        "",
        *(line for each in written for line in _golden(each, arrays[each.name])),
        "static bool run(IDevice* device) {",
        *indented(_run(program, fills, written)),
        "}",
        "",
        "int main() {",
        '    setenv("TT_METAL_SLOW_DISPATCH_MODE", "1", 1);',
        "    IDevice* device = CreateDevice(0);",
        "    const bool passed = run(device);",
        '    std::puts(passed ? "PASSED" : "FAILED");',
        "    std::fflush(stdout);",
        "    CloseDevice(device);",
        "    return passed ? 0 : 1;",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _fills(program: SpatialProgram) -> dict[str, Reproducible]:
    """An output needs no fill: it starts as zeros."""
    external = [each for each in program.operands if isinstance(each.fill, External)]
    if names := [each.name for each in external if each.mode in (Mode.IN, Mode.INOUT)]:
        raise SpatialLowerError(
            f"a host program for {program.target} cannot reproduce the data of {', '.join(map('`{}`'.format, names))}, "
            "whose fill is External",
            next(each.location for each in program.source.operands if each.name == names[0]),
            "give each input a fill of Zeros, Constant, Ramp or Random; printed_kernels and lower need none",
        )
    for scalar in program.scalars:
        if scalar.value is None:
            raise SpatialLowerError(
                f"a host program for {program.target} needs a value for the scalar `{scalar.name}`",
                program.source.location,
                f'pass scalars={{"{scalar.name}": ...}} to lower_to_spatial',
            )
    return {
        each.name: Zeros() if isinstance(each.fill, External) or each.mode is Mode.EXCLUSIVE else each.fill
        for each in program.operands
    }


def _stride(operand: Operand) -> int:
    """A large result is sampled, at a stride that comes by every row and column of a tile."""
    stride = -(-math.prod(operand.shape) // _GOLDEN_ELEMENTS) or 1
    while math.gcd(stride, 2 * max(1, operand.planes[2])) > 1 and stride > 1:
        stride += 1
    return stride


def _golden(operand: Operand, array: Array) -> Iterator[str]:
    sample = array.reshape(-1)[:: _stride(operand)].astype(np.float32 if operand.dtype.is_float else np.int32)
    words = " ".join(f"{word:#010x}," for word in sample.view(np.uint32))
    yield f"static const std::vector<uint32_t> golden_{operand.identifier} = {{"
    yield from indented(textwrap.wrap(words, 108))
    yield from ("};", "")


def _fill(operand: Operand, fill: Reproducible) -> str:
    match fill:
        case Ramp():
            return f"tw::ramp({c_format(operand.dtype)})"
        case Random(seed):
            return f"tw::random({c_format(operand.dtype)}, {seed % 2**32}u)"
        case Zeros() | Constant():
            return f"tw::constant({generate(fill, operand.dtype, ()).view(f'u{operand.dtype.bytes}').item():#x})"


def _words(scalar: Scalar) -> list[int]:
    if scalar.words == 1:
        return [to_word(scalar.value or 0, scalar.dtype)]
    return [(int(scalar.value or 0) >> shift) % 2**32 for shift in (0, 32)]


def _run(program: SpatialProgram, fills: Mapping[str, Reproducible], written: list[Operand]) -> Iterator[str]:
    for each in program.operands:
        shape, fill = ", ".join(map(str, each.planes)), _fill(each, fills[each.name])
        tiled = literal(is_tiled(each.dtype, each.shape), ir.boolean)
        yield f"const tw::Operand {each.identifier}(device, {c_format(each.dtype)}, {shape}, {tiled}, {fill});"
    yield ""
    yield "Program program = CreateProgram();"
    yield f"const CoreRange cores(CoreCoord(0, 0), CoreCoord({program.columns - 1}, {program.rows - 1}));"
    yield "ComputeConfig compute{.math_fidelity = MathFidelity::HiFi4, .fp32_dest_acc_en = true};"
    yield f"compute.unpack_to_dest_mode.assign({program.target.circular_buffers}, UnpackToDestMode::Default);"
    for buffer in program.allocations:
        config = f"{buffer.bytes}, {{{{{buffer.index}, tt::DataFormat::{_DATA_FORMATS[buffer.dtype]}}}}}"
        yield "CreateCircularBuffer("
        yield f"    program, cores, CircularBufferConfig({config}).set_page_size({buffer.index}, {buffer.page_bytes}));"
        if buffer.unpacks_exactly:
            yield f"compute.unpack_to_dest_mode[{buffer.index}] = UnpackToDestMode::UnpackToDestFp32;"
    yield from ["CreateSemaphore(program, cores, 0);"] * program.semaphores
    yield "const KernelHandle kernels[] = {"
    yield '    CreateKernel(program, KERNELS "/reader.cpp", cores, ReaderDataMovementConfig()),'
    yield '    CreateKernel(program, KERNELS "/compute.cpp", cores, compute),'
    yield '    CreateKernel(program, KERNELS "/writer.cpp", cores, WriterDataMovementConfig()),'
    yield "};"
    arguments = ["uint32_t(core.x)", "uint32_t(core.y)", *(f"{each.identifier}.address()" for each in program.operands)]
    arguments += [f"{word:#x}" for each in program.scalars for word in _words(each)]
    yield "for (const CoreCoord& core : cores) {"
    yield f"    std::vector<uint32_t> arguments = {{{', '.join(arguments)}}};"
    if program.semaphores:
        second = f"CoreCoord({min(1, program.columns - 1)}, {min(1, program.rows - 1)})"
        yield f"    for (const CoreCoord& logical : {{core, cores.start_coord, {second}, cores.end_coord}}) {{"
        yield "        const CoreCoord on_noc = device->worker_core_from_logical_core(logical);"
        yield "        arguments.insert(arguments.end(), {uint32_t(on_noc.x), uint32_t(on_noc.y)});"
        yield "    }"
    yield "    for (const KernelHandle kernel : kernels) SetRuntimeArgs(program, kernel, core, arguments);"
    yield "}"
    yield "detail::LaunchProgram(device, program);"
    yield ""
    yield "bool passed = true;"
    has_matmul = any(isinstance(statement, Matmul) for statement in walk(program.compute))
    for each in written:
        tolerance = max(TOLERANCES.get(each.dtype.name, 0), MATRIX_TOLERANCE * has_matmul)
        golden = f"golden_{each.identifier}, {_stride(each)}, {tolerance}"
        yield f"passed &= {each.identifier}.matches({ir.c_string(each.name)}, {golden});"
    yield "return passed;"
