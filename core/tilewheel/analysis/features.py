"""What a program asks of a chip, and what a host can do in its place."""

from __future__ import annotations

from tilewheel.ir import Atomic, Const, Fence, Location, Loop, Map, Print, Program, Threads, Value, crossed, walk


def beyond_tiles(program: Program) -> tuple[str, Location, str] | None:
    """For a target that runs only tiles, the arguments of its `refusal` of the first thing that needs more."""
    for node in walk(program):
        match node:
            case Loop(Threads()):
                return "has no threads", node.location, "write this with tiles"
            case Atomic() if node.memory.is_room:
                return "has no atomics, with which topk collects the best of a long row", node.location, "use argmax"
            case Atomic() | Fence():
                return "has no atomics", node.location, "write with += to an Accumulate[...] operand"
            case Print():
                return "cannot print", node.location, "run the kernel with tw.interpret to see its values"
    for memory in program.shared:
        return "has no shared memory", memory.location, "keep the values in a tile"
    return None


HOST_OPS = frozenset(
    (
        *("cast", "where", "add", "sub", "mul", "div", "floordiv", "mod", "pow", "neg", "abs", "maximum", "minimum"),
        *("and", "or", "xor", "not", "shl", "shr", "popcount", "clz", "eq", "ne", "lt", "le"),
        *("exp", "exp2", "log", "log2", "sqrt", "floor", "ceil", "isnan"),
    )
)
"""The rows of `OPS` that the call path works out between launches, in C and in Python."""


def is_map(program: Program) -> bool:
    """Whether it has no loop, and nothing that combines the positions along an axis."""
    return not any(isinstance(node, Loop) or crossed(node) for node in walk(program))


def is_host_operation(node: Value) -> bool:
    """A host only passes narrow floats on or widens them."""
    if isinstance(node, Map) and node.op in HOST_OPS and not node.axes:
        return not (node.op == "cast" and node.dtype.is_float and node.dtype.bits < 32)
    return isinstance(node, Const) and not node.axes
