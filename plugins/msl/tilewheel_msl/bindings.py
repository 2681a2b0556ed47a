"""How a kernel's parameters reach it: a buffer for each operand, and one more for everything else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewheel import ir
from tilewheel.backend import Target
from tilewheel_simt import Entry, Kernel, Parameter


def buffers(entry: Entry) -> list[Parameter]:
    return [parameter for parameter in entry.parameters if parameter.kind == "operand"]


def packed_dtype(parameter: Parameter) -> ir.DType:
    """Narrow scalars travel as 32 bits, so that the launcher needs to know no float format but f32."""
    return ir.widen(parameter.dtype)


def packed(entry: Entry) -> list[Parameter]:
    """The members of the struct in the last buffer. The widest come first, which leaves no gaps."""
    members = [parameter for parameter in entry.parameters if parameter.kind != "operand"]
    return sorted(members, key=lambda member: -packed_dtype(member).bytes)


def check_buffers(program: ir.Program, entry: Entry, target: Target) -> None:
    operands, room = buffers(entry), target.limits["buffers"] - bool(packed(entry))
    if len(operands) > room:
        raise target.refusal(
            f"binds {target.limits['buffers']} buffers, which leaves {room} for operands, "
            f"and this kernel uses {len(operands)}",
            program.operands[operands[room].index].location,
            "stack operands of one dtype into one array, or split the kernel",
        )


def _struct_format(members: Sequence[Parameter]) -> str:
    """For Python's `struct`, with the padding that C++ puts at the end."""
    codes = {ir.f32: "f", ir.i32: "i", ir.u32: "I", ir.i64: "q", ir.u64: "Q"}
    dtypes = [packed_dtype(member) for member in members]
    padding = -sum(dtype.bytes for dtype in dtypes) % max((dtype.bytes for dtype in dtypes), default=1)
    return "<" + "".join(codes[dtype] for dtype in dtypes) + "x" * padding


def _host_value(member: Parameter) -> str:
    return {
        "stride": f"stride({member.index}, {member.dimension})",
        "part_stride": f"part_strides[{member.index}]",
        "dim": f"dims[{member.index}]",
        "scalar": f"scalar({member.index})",
        "parts": "parts",
    }[member.kind]


def manifest(program: ir.Program, kernels: Sequence[Kernel]) -> dict[str, Any]:
    """What the launcher reads. Its expressions extend `tilewheel_simt.host`'s, and hold no text of the author's."""
    return {
        "name": program.name,
        "operands": [operand.name for operand in program.operands],
        "written": [index for index, operand in enumerate(program.operands) if operand.mode is not ir.Mode.IN],
        "exclusive": [index for index, operand in enumerate(program.operands) if operand.mode is ir.Mode.EXCLUSIVE],
        "dims": [dim.name for dim in program.dims],
        "scalars": [scalar.name for scalar in program.scalars],
        "prints": bool(ir.nodes_of(program, ir.Print)),
        "limit": kernels[-1].limit,
        "kernels": [
            {
                "name": kernel.entry.name,
                "condition": " and ".join(kernel.conditions) or "True",
                "blocks": kernel.blocks,
                "ordered": kernel.ordered,
                "threads": kernel.entry.threads,
                "buffers": [operand.index for operand in buffers(kernel.entry)],
                "arguments": f"[{', '.join(map(_host_value, packed(kernel.entry)))}]",
                "format": _struct_format(packed(kernel.entry)),
            }
            for kernel in kernels
        ],
    }
