"""The rules that every program obeys before a backend sees it."""

from __future__ import annotations

from collections.abc import Iterator

from tilewheel.errors import KernelError
from tilewheel.ir.dtypes import accumulator, boolean, i32, i64, u8, u32, u64, widen
from tilewheel.ir.nodes import (
    Atomic,
    Axis,
    Block,
    Const,
    Dot,
    Fold,
    Grid,
    If,
    Index,
    Load,
    Loop,
    Map,
    Memory,
    Mode,
    Node,
    Program,
    Reduce,
    Scan,
    Sort,
    Store,
    Subgroup,
    Take,
    Threads,
    Tiles,
    Value,
)
from tilewheel.ir.ops import ATOMICS, OPS, REDUCTIONS
from tilewheel.ir.sequence import Launch, Sequence
from tilewheel.ir.walk import (
    blocks,
    bound_inside,
    bounds,
    inputs,
    levels,
    nodes_of,
    ordered,
    results,
    union_axes,
    walk_nested,
)


def verify(program: Program) -> Program:
    """Returns `program`, or raises a `KernelError` at the first node that breaks a rule."""
    _verify_block((*program.prelude, program.grid), {*program.dims, *program.scalars})
    _verify_threads(program)
    # Between phases any memory may be read, so this is a rule of programs alone.
    for load in nodes_of(program, Load):
        if load.memory.mode not in (Mode.IN, Mode.INOUT):
            raise KernelError("malformed Load: the memory is readable", load.location)
    return program


def verify_scopes(traced: Sequence) -> None:
    """For a kernel as it was traced: no value is used outside the region that made it, and threads are used rightly."""
    _verify_block(traced.body, {*traced.dims, *traced.scalars}, has_rules=False)
    _verify_threads(traced.body)


def verify_sequence(sequence: Sequence) -> Sequence:
    _verify_block(sequence.body, {*sequence.dims, *sequence.scalars})
    for program in sequence.programs:
        verify(program)
    return sequence


def _verify_block(
    block: Block, visible: set[Value | Axis], yielded: tuple[Value, ...] = (), has_rules: bool = True
) -> None:
    """Checks a block, and that `yielded` is visible at its end. Leaves `visible` as it was."""
    defined: list[Value] = []
    for node in block:
        yields = _yields(node)
        reads = [value for value in inputs(node) if not any(value in values for values in yields)]
        _require_visible(node, reads, visible)
        for holds, rule in _rules(node) if has_rules else ():
            if not holds:
                raise KernelError(f"malformed {type(node).__name__}: {rule}", node.location)
        bound: set[Value | Axis] = {
            *bound_inside(node),
            *(level.axis for level in levels(node) if isinstance(level, Tiles)),
        }
        visible |= bound
        for inner, values in zip(blocks(node), yields, strict=True):
            _verify_block(inner, visible, values, has_rules)
        visible -= bound
        defined += results(node)
        visible.update(results(node))
        _require_visible(node, list(results(node)), visible)
    for value in yielded:
        _require_visible(value, [value], visible)
    visible.difference_update(defined)


def _yields(node: Node) -> tuple[tuple[Value, ...], ...]:
    """For each block of a region, the values read at its end."""
    if isinstance(node, If):
        return tuple(merge.then for merge in node.merges), tuple(merge.otherwise for merge in node.merges)
    if isinstance(node, Loop):
        return (tuple(carry.update for carry in node.carries),)
    return ((),) if isinstance(node, Grid) else ()


def _require_visible(node: Node, values: list[Value], visible: set[Value | Axis]) -> None:
    for value in values:
        axes = (value.axis,) if isinstance(value, Index) else value.axes
        if value not in visible or any(axis.extent is None and axis not in visible for axis in axes):
            raise KernelError(
                f"{f'`{value.name}`' if value.name else 'a value'} is used outside the loop or branch that made it",
                node.location,
                "assign it to a variable that is set before the loop or branch",
            )


def _alike(*values: Value) -> bool:
    return len({(value.dtype, value.axes) for value in values}) == 1


def _rules(node: Node) -> Iterator[tuple[bool, str]]:
    """What the frontend guarantees of each kind of node, and a pass must keep."""
    if isinstance(node, Value):
        yield node.axes == ordered(node.axes), "axes are in order"
    for level in levels(node):
        yield all(not bound.axes and bound.dtype in (i32, i64) for bound in bounds(level)), "bounds are scalars"
    if isinstance(node, Load | Store | Atomic):
        yield len(node.indices) == len(node.memory.extents), "there is an index for each extent"
        yield all(index.dtype in (i32, i64) for index in node.indices), "indices are i32 or i64"
        yield union_axes(inputs(node)) == union_axes(node.indices), "the indices have every axis"
        dtype = (node.value if isinstance(node, Store) else node).dtype
        # Until `passes.widen_narrow_sums` has given such terms an f32 memory.
        is_unrounded = node.memory.mode.adds and node.memory.dtype.is_float and dtype is widen(node.memory.dtype)
        yield dtype is node.memory.dtype or is_unrounded, "the dtype is the memory's"
    match node:
        case Const():
            yield isinstance(node.value, float) == node.dtype.is_float, "the number is of the dtype's kind"
        case Map(op, args):
            yield op in OPS and len(args) == OPS[op].arity, "the operation is in the table"
            yield op != "where" or args[0].dtype is boolean, "the condition is a boolean"
            dtype = args[-1].dtype
            yield all(arg.dtype is dtype for arg in args[op == "where" :]), "the arguments share a dtype"
            yield OPS[op].accepts(dtype), f"{op} takes {dtype}"
            yield op in ("cast", "bitcast") or node.dtype is (OPS[op].result or dtype), "the dtype is the table's"
            yield op != "bitcast" or node.dtype.bits == dtype.bits, "a bitcast keeps the width"
            yield node.axes == union_axes((node, *args) if op == "broadcast" else args), "the axes are the arguments'"
        case Reduce(op, source, over):
            yield op in REDUCTIONS and OPS[REDUCTIONS[op].combine].accepts(source.dtype), "the table has the reduction"
            yield bool(over) and ordered(node.axes + over) == source.axes, "the source has the reduced axes"
            yield node.dtype is (REDUCTIONS[op].result or source.dtype), "the dtype is the table's"
        case Scan(source, over):
            yield _alike(node, source) and over in node.axes, "the result is like the source"
        case Fold(combine, args, over, pick):
            _verify_block(combine.body, set(combine.parameters), combine.results)
            dtypes = [arg.dtype for arg in (*node.sources, *args)]
            yield [each.dtype for each in combine.parameters] == dtypes, "the arguments are the function's"
            yield all(r.dtype is s.dtype for r, s in zip(combine.results, args, strict=False)), "items keep their dtype"
            yield [arg for arg in args if over in arg.axes] == [*node.sources], "only the items have the axis"
            yield ordered((*node.axes, over)) == union_axes(args), "the axes are the arguments'"
            yield node.dtype is node.sources[pick].dtype, "the dtype is its item's"
        case Take(source, over, position):
            yield over in source.axes and position.dtype is i32 and node.dtype is source.dtype, "it reads its source"
            yield {*node.axes} == {*source.axes} - {over} | {*position.axes}, "the position's axes replace one"
        case Sort(keys, over, ranks):
            yield keys.dtype in (u32, u64) and node.dtype is i32 and over in keys.axes, "it orders unsigned keys"
            yield {*node.axes} == {*keys.axes} - {over} | {ranks}, "the ranks replace an axis"
        case Dot(left, right, over, addend, scales):
            yield left.dtype is right.dtype and node.dtype is accumulator(left.dtype), "the sides share a dtype"
            yield over in left.axes and over in right.axes, "both sides have the contracted axis"
            yield node.axes == ordered({*left.axes, *right.axes} - {over}), "the axes are the sides' others"
            yield addend is None or _alike(node, addend), "the addend is like the result"
            yield len(scales) in (0, 2) and all(scale.dtype is u8 for scale in scales), "scales are two u8"
        case Store(memory):
            yield memory.mode is not Mode.IN, "the memory is writable"
        case Atomic(op, memory, _, args):
            yield op in ATOMICS and len(args) == ATOMICS[op].arity, "the operation is in the table"
            yield memory.mode in (Mode.INOUT, Mode.ACCUMULATE) and node.dtype.bits >= 32, "the memory takes atomics"
        case Launch(program):
            given: tuple[Memory | Value, ...] = (*node.operands, *node.dims, *node.scalars)
            wanted: tuple[Memory | Value, ...] = (*program.operands, *program.dims, *program.scalars)
            yield [each.dtype for each in given] == [each.dtype for each in wanted], "it gives what the program takes"
        case Loop(_, carries):
            yield all(_alike(c.inside, c.initial, c.update, c.result) for c in carries), "carries keep their type"
        case If(condition, merges=merges):
            yield condition.dtype is boolean and not condition.axes, "the condition is a boolean scalar"
            yield all(_alike(m.result, m.then, m.otherwise) for m in merges), "both arms give one type"


def _is_threads(node: Node) -> bool:
    return isinstance(node, Loop) and isinstance(node.over, Threads)


def _verify_threads(program: Program | Block) -> None:
    for node, around in walk_nested(program):
        if not any(map(_is_threads, around)):
            if isinstance(node, Subgroup):
                raise KernelError(
                    "subgroup operations need threads", node.location, "put this inside `for t in threads(32):`"
                )
        elif _is_threads(node):
            raise KernelError("`threads` loops do not nest", node.location, "use `range` for the inner loop")
        elif union_axes((*inputs(node), *results(node))) or any(isinstance(level, Tiles) for level in levels(node)):
            raise KernelError(
                "a thread works on scalars, and this is a tile",
                node.location,
                "index with scalars and loop with `range`, or move this out of the `threads` loop",
            )
