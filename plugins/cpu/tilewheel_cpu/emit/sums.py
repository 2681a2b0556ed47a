"""Prints the bookkeeping of long f32 sums, which tw_cpu_sums.h explains."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import ir
from tilewheel.ir import Axis, Value

from tilewheel_cpu.analysis.sums import MOST_TERMS
from tilewheel_cpu.emit.code import Code


def start_sum(code: Code, sizes: Sequence[str]) -> str:
    name = code.names.fresh("sum")
    code.line(f"long_sum {name} = {{{code.reserve(f'{name}totals', 'f64', sizes, is_rare=True)}}};")
    return name


def part_of_tile(code: Code, value: Value, axes: Sequence[Axis]) -> str:
    """The start, the pitch, the rows and the columns of the part that has these of its last axes."""
    if not axes:
        return f"{code.address(value) if value.axes else f'&{code.scalar(value)}'}, 0, 1, 1"
    *rows, columns = axes
    pitch = code.pitch(code.plan.buffers[value], rows[-1]) if rows else "0"
    return f"{code.address(value, axes)}, {pitch}, {' * '.join(map(code.count, rows)) or 1}, {code.count(columns)}"


def terms_of_a_step(code: Code, carry: ir.Carry, collected: Sequence[Value] = ()) -> str:
    """Dots whose steps are `collected` count for themselves when they run."""
    terms = []
    for node in code.plan.long_sums[carry].adds:
        parts = [
            value for value in ir.inputs(node) if isinstance(value, ir.Reduce) and value in code.plan.fusion.running
        ]
        if isinstance(node, ir.Dot):
            terms += [] if node in collected else [f"2 + {code.count(node.over)} / {MOST_TERMS}"]
        else:
            terms.append(" * ".join(code.count(axis) for part in parts for axis in part.over) or "1")
    return " + ".join(terms) or "0"


def pass_on(code: Code, carry: ir.Carry, finish: str) -> None:
    """Ends a carry's sum with the expression `finish`, which gives its terms."""
    outer = code.plan.long_sums[carry].outer
    code.line(f"{code.sums[outer]}.terms += {finish};" if outer else f"{finish};")
