"""Small questions about what kind of thing a node is."""

from __future__ import annotations

from collections.abc import Mapping

from tilewheel import ir
from tilewheel.analysis.dependence import Dependence
from tilewheel.ir import Dot, Node, Value


def is_chained(program: ir.Program) -> bool:
    """Whether a side of one dot is computed from another dot."""
    dots = ir.nodes_of(program, Dot)
    later = Dependence(program).on(dots)
    return any(dot.left in later or dot.right in later for dot in dots)


def ends_narrow(program: ir.Program, value: Value) -> bool:
    """Whether all that comes of it is stored as floats of 16 bits or fewer, whose rounding hides its last bits."""
    later = Dependence(program).on([value])
    for node in ir.walk(program):
        is_narrow = isinstance(node, ir.Store) and _rounds(node.memory)
        if isinstance(node, ir.Store | ir.Atomic | ir.Print) and not (is_narrow or later.isdisjoint(ir.inputs(node))):
            return False
        if isinstance(node, ir.Region) and not later.isdisjoint(ir.controls(node)):
            return False
    return True


def _rounds(memory: ir.Memory) -> bool:
    return memory.ends_narrow or (memory.dtype.is_float and memory.dtype.bits <= 16)


def is_thin(dot: Dot, single: ir.Axis | None) -> bool:
    """Whether a side is a vector, given that tiles along `single` have one element."""
    left, right = set(dot.left.axes) - {single}, set(dot.right.axes) - {single}
    return not dot.scales and not (left - right and right - left)


def is_copy(node: Node) -> bool:
    """Whether it is a load of memory that never changes."""
    return isinstance(node, ir.Load) and node.memory.mode is ir.Mode.IN


def is_count(node: Node, users: Mapping[Value, list[Node]]) -> bool:
    """Whether it is an atomic sum of integers whose old value nothing reads. The order of such cannot be seen."""
    return isinstance(node, ir.Atomic) and node.op in ("add", "sub") and node.dtype.is_integer and not users[node]


def is_pure(node: Node) -> bool:
    """Whether it is elementwise, and gives the same wherever and however often it runs."""
    return isinstance(node, ir.Const | ir.Index | ir.Map) or is_copy(node)


def is_uniform(program: ir.Program, level: ir.Level) -> bool:
    """Whether a level's bounds are the same in every instance."""
    return {*program.prelude, *program.dims, *program.scalars}.issuperset(ir.bounds(level))


def has_any_tiles(level: ir.Tiles | ir.Range) -> bool:
    """Whether its steps mean the same wherever a run of them starts."""
    if isinstance(level, ir.Tiles):
        return level.axis.size is None
    return ir.constant(level.step) == 1 and level.counter.dtype is ir.i32


def flag_of(store: ir.Store) -> tuple[ir.Value, int] | None:
    """The condition and the number, if it is how a check of indices reports: a 1 at `where(is_bad, number, -1)`."""
    if store.padded and ir.constant(store.value) == 1 and len(store.indices) == 1:
        index = store.indices[0]
        if isinstance(index, ir.Map) and index.op == "where" and ir.constant(index.args[2]) == -1:
            number = ir.constant(index.args[1])
            return None if number is None else (index.args[0], number)
    return None


def is_flag(program: ir.Program, node: Node) -> bool:
    """Whether it stores a constant to an operand that nothing reads or gives another value, as an index check does.

    Such stores may run in any order, and more than once.
    """

    def stored(access: Node) -> ir.Number | None:
        is_constant = isinstance(access, ir.Store) and access.padded and isinstance(access.value, ir.Const)
        return access.value.value if is_constant else None  # type: ignore[attr-defined]

    if not isinstance(node, ir.Store) or stored(node) is None or node.memory.mode.adds:
        return False
    return all(stored(other) == stored(node) for other in ir.accesses(program, node.memory))
