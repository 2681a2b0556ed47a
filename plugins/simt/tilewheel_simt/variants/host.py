"""What the host works out before a launch, as expressions that read the same in C and in Python.

They hold 64-bit integers, `+ - * == <=`, `dims[i]`, and calls of these:

    scalar(i)                          an integer argument, by its place in `Program.scalars`
    floordiv mod minimum maximum       the language's, of two integers
    wrap32(x)                          x as an i32
    steps(start, stop, step)           the length of that range, which is 0 for a step of 0
    aligned(operand, dimension, bytes) whether that stride is 1, and `bytes` divides the address and the other strides
    packed(operand, bytes)             the same, for the last two dimensions as one; see `Machine.knows_packed`
    narrow(operand, dimension)         whether that stride, in bytes, is an i32; see `Dialect.step`
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tilewheel import ir

_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_CALLS = ("floordiv", "mod", "minimum", "maximum")
_LONGEST = 400

FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "minimum": min,
    "maximum": max,
    "wrap32": lambda x: (x + 2**31) % 2**32 - 2**31,
    "steps": lambda start, stop, step: step and len(range(start, stop, step)),
}


@ir.once_for_each_program
def host_expressions(program: ir.Program) -> Mapping[ir.Value, str]:
    """The i32 values of the prelude that the host can compute."""
    known: dict[ir.Value, str] = {dim: f"dims[{index}]" for index, dim in enumerate(program.dims)}
    known |= {value: f"scalar({index})" for index, value in enumerate(program.scalars) if value.dtype is ir.i32}
    for node in ir.walk(program):
        if not isinstance(node, ir.Value) or node.axes or node.dtype is not ir.i32:
            continue
        if isinstance(node, ir.Const):
            known[node] = f"({node.value})" if node.value < 0 else str(node.value)
        elif isinstance(node, ir.Map) and all(len(known.get(arg, " " * _LONGEST)) < _LONGEST for arg in node.args):
            args = [known[arg] for arg in node.args]
            if node.op in _INFIX:
                known[node] = f"wrap32({args[0]} {_INFIX[node.op]} {args[1]})"
            elif node.op in _CALLS:
                known[node] = f"{node.op}({', '.join(args)})"
    return known


def instance_count(
    levels: Iterable[ir.Tiles | ir.Range], host: Mapping[ir.Value, str], sizes: Mapping[ir.Axis, int]
) -> str:
    """Of levels whose bounds the host knows."""
    steps = {x: sizes.get(x.axis, 1) if isinstance(x, ir.Tiles) else host[x.step] for x in levels}
    return " * ".join(f"steps({host[x.start]}, {host[x.stop]}, {step})" for x, step in steps.items()) or "1"
