"""Ways to visit and rebuild a program."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tilewheel.ir.nodes import (
    Atomic,
    Axis,
    Block,
    Carry,
    Check,
    Const,
    Dot,
    Fold,
    GlobalOperand,
    Grid,
    If,
    Level,
    Load,
    Loop,
    Map,
    Memory,
    Merge,
    Mode,
    Node,
    Print,
    Program,
    Range,
    Reduce,
    Scan,
    Sort,
    Store,
    Subgroup,
    Take,
    Threads,
    Tiles,
    Value,
    Variable,
    While,
)
from tilewheel.ir.sequence import Allocate, Launch, Require

NodeT = TypeVar("NodeT", bound=Node)
Found = TypeVar("Found")
Region = Grid | Loop | If


def union_axes(values: Iterable[Value]) -> tuple[Axis, ...]:
    return ordered(axis for value in values for axis in value.axes)


def ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, each once, as `Value.axes` holds them. Copies of one axis keep their order, so that builds repeat."""
    return tuple(sorted(dict.fromkeys(axes), key=lambda axis: axis.order))


def constant(value: Value) -> int | None:
    """The value of an integer `Const`; None for any other."""
    return int(value.value) if isinstance(value, Const) and value.dtype.is_integer else None


def bounds(level: Level) -> tuple[Value, ...]:
    if isinstance(level, Tiles):
        return level.start, level.stop
    return (level.start, level.stop, level.step) if isinstance(level, Range) else ()


def levels(node: Node) -> tuple[Level, ...]:
    if isinstance(node, Grid):
        return node.levels
    return (node.over,) if isinstance(node, Loop) else ()


def level_variable(level: Tiles | Range) -> Axis | Variable:
    return level.axis if isinstance(level, Tiles) else level.counter


def controls(region: Region) -> tuple[Value, ...]:
    """What decides whether, and how often, the contents of a loop or an `if` run."""
    if isinstance(region, If):
        return (region.condition,)
    if isinstance(region, Loop):
        return (region.over.condition,) if isinstance(region.over, While) else bounds(region.over)
    return ()


def inputs(node: Node) -> tuple[Value, ...]:
    """The values that a node reads itself. For a region those include its updates, but not its blocks' reads."""
    match node:
        case Map() | Subgroup() | Print() | Fold():
            return node.args
        case Reduce() | Scan():
            return (node.source,)
        case Take():
            return node.source, node.position
        case Sort():
            return (node.keys,)
        case Dot():
            return (node.left, node.right, *node.scales, *([node.addend] if node.addend else []))
        case Load():
            return (*node.indices, *([node.fill] if node.fill else []))
        case Store():
            return (*node.indices, node.value)
        case Atomic():
            return (*node.indices, *node.args)
        case Loop():
            return (*bounds(node.over), *(value for carry in node.carries for value in (carry.initial, carry.update)))
        case If():
            return (node.condition, *(value for merge in node.merges for value in (merge.then, merge.otherwise)))
        case Grid():
            return tuple(value for level in node.levels for value in bounds(level))
        case Check():
            return (node.condition,)
        case Launch():
            return (*node.dims, *node.scalars)
        case Require():
            return (node.condition, *node.args)
        case Allocate():
            return node.memory.extents
    return ()


def crossed(node: Node) -> tuple[Axis, ...]:
    """The axes along which it joins different positions, so that it cannot run on a part of one by itself."""
    if isinstance(node, Sort):
        return ordered((node.over, node.ranks))
    if isinstance(node, Reduce):
        return node.over
    return (node.over,) if isinstance(node, Scan | Dot | Fold | Take) else ()


def blocks(node: Node) -> tuple[Block, ...]:
    if isinstance(node, If):
        return node.then, node.otherwise
    return (node.body,) if isinstance(node, Loop | Grid) else ()


def bound_inside(node: Node) -> tuple[Variable, ...]:
    """The variables that a region gives its blocks."""
    counters = tuple(level.counter for level in levels(node) if isinstance(level, Range | Threads))
    return counters + (tuple(carry.inside for carry in node.carries) if isinstance(node, Loop) else ())


def results(node: Node) -> tuple[Value, ...]:
    """The values that a node gives the rest of its block."""
    if isinstance(node, Loop):
        return tuple(carry.result for carry in node.carries)
    if isinstance(node, If):
        return tuple(merge.result for merge in node.merges)
    return (node,) if isinstance(node, Value) else ()


def loop_axes(node: Node) -> tuple[Axis, ...]:
    """The axes at each position of which a node does its work. A region does none of its own."""
    return () if isinstance(node, Region) else union_axes((*inputs(node), *results(node)))


def once_for_each_program(find: Callable[[Program], Found]) -> Callable[[Program], Found]:
    """Remembers what an analysis found while its program lives. That may neither be changed nor hold the program."""
    known: WeakKeyDictionary[Program, Found] = WeakKeyDictionary()

    @functools.wraps(find)
    def remembering(program: Program) -> Found:
        try:
            return known[program]
        except KeyError:
            pass
        return known.setdefault(program, find(program))

    return remembering


def walk(scope: Program | Sequence[Node]) -> Iterator[Node]:
    """Every node in program order, a region before its contents."""
    return iter(_all_nodes(scope)) if isinstance(scope, Program) else _walk_block(scope)


@once_for_each_program
def _all_nodes(program: Program) -> tuple[Node, ...]:
    return tuple(_walk_block(_outermost(program)))


def _walk_block(block: Sequence[Node]) -> Iterator[Node]:
    for node in block:
        yield node
        if isinstance(node, Region):
            for inner in blocks(node):
                yield from _walk_block(inner)


def nodes_of(scope: Program | Sequence[Node], *kinds: type[NodeT]) -> list[NodeT]:
    """The nodes of these classes, in program order: `nodes_of(program, Dot)`."""
    return [node for node in walk(scope) if isinstance(node, kinds)]


def walk_nested(
    scope: Program | Sequence[Node], around: tuple[Region, ...] = ()
) -> Iterator[tuple[Node, tuple[Region, ...]]]:
    """Every node with the regions around it, outermost first."""
    for node in _outermost(scope):
        yield node, around
        if isinstance(node, Region):
            for block in blocks(node):
                yield from walk_nested(block, (*around, node))


def _outermost(scope: Program | Sequence[Node]) -> Sequence[Node]:
    return (*scope.prelude, scope.grid) if isinstance(scope, Program) else scope


def accesses(scope: Program | Sequence[Node], memory: Memory | None = None) -> list[Load | Store | Atomic]:
    """Those of one memory, or of all."""
    return [n for n in walk(scope) if isinstance(n, Load | Store | Atomic) and memory in (None, n.memory)]


def fold_siblings(scope: Program | Sequence[Node]) -> Mapping[Fold, list[Fold]]:
    """For each fold, those of its family that stand in its block, in order and with itself."""
    found: dict[Fold, list[Fold]] = {}
    for block in (_outermost(scope), *(block for node in walk(scope) for block in blocks(node))):
        families: dict[object, list[Fold]] = defaultdict(list)
        for node in (node for node in block if isinstance(node, Fold)):
            found[node] = families[node.family]
            found[node].append(node)
    return found


def written(scope: Program | Sequence[Node]) -> set[Memory]:
    """The memories that its stores and atomics touch."""
    return {node.memory for node in walk(scope) if isinstance(node, Store | Atomic)}


def tile_levels(scope: Program | Sequence[Node]) -> Mapping[Axis, Tiles]:
    """The level that owns each tile axis."""
    return {level.axis: level for node in walk(scope) for level in levels(node) if isinstance(level, Tiles)}


def thread_counts(program: Program) -> list[int]:
    """How many threads each `threads` loop runs."""
    return [loop.over.count for loop in nodes_of(program, Loop) if isinstance(loop.over, Threads)]


def exclusive_operands(program: Program) -> list[GlobalOperand]:
    return [operand for operand in program.operands if operand.mode is Mode.EXCLUSIVE]


def users(scope: Program | Sequence[Node]) -> Mapping[Value, list[Node]]:
    """The nodes that read each value, once for each read. An unused value gives []."""
    found: dict[Value, list[Node]] = defaultdict(list)
    for node in walk(scope):
        for value in inputs(node):
            found[value].append(node)
    return found


def scalars_at_start(block: Block) -> int:
    """How many scalar `Const`s and `Map`s it starts with. In a traced kernel those give the extents."""
    return next((at for at, node in enumerate(block) if not isinstance(node, Const | Map) or node.axes), len(block))


def needed(block: Block, roots: Iterable[Value]) -> Block:
    """The nodes of a block without regions that `roots` are computed from, as a host needs of the prelude."""
    wanted: set[Node] = set(roots)
    for node in reversed(block):
        if node in wanted:
            wanted.update(inputs(node))
    return tuple(node for node in block if node in wanted)


def substitute(node: NodeT, replacements: Mapping[Value, Value]) -> NodeT:
    """`node` reading the replacements in place of its inputs; the same object if none applies."""

    def visit(item: Any) -> Any:
        if isinstance(item, Value):
            return replacements.get(item, item)
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        return rebuilt(item) if isinstance(item, Tiles | Range | Carry | Merge) else item

    def rebuilt(item: Any) -> Any:
        is_region = isinstance(item, Region)
        names = [f.name for f in dataclasses.fields(item) if not (is_region and f.name in _BLOCK_FIELDS)]
        return dataclasses.replace(item, **{name: visit(getattr(item, name)) for name in names})

    return rebuilt(node) if any(value in replacements for value in inputs(node)) else node


_BLOCK_FIELDS = ("body", "then", "otherwise")

Rule = Callable[[Node, Node], Sequence[Node] | None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Alias(Node):
    """Ends the nodes that a rule gives, to name what a value's users read in its place. It enters no block."""

    value: Value


def map_blocks(node: NodeT, change: Callable[[Block], Block]) -> NodeT:
    """A region with each of its blocks changed; any other node as it is."""
    if isinstance(node, If):
        return dataclasses.replace(node, then=change(node.then), otherwise=change(node.otherwise))
    return dataclasses.replace(node, body=change(node.body)) if isinstance(node, Loop | Grid) else node


def rewrite(program: Program, rule: Rule) -> Program:
    """Rebuilds the grid's body with `rewrite_block`."""
    return dataclasses.replace(program, grid=map_blocks(program.grid, lambda body: rewrite_block(body, rule)))


def substitute_block(block: Block, replacements: Mapping[Value, Value]) -> Block:
    """The block, at every depth, reading the replacements."""
    return rewrite_block(block, lambda node, _: None, replacements)


def rewrite_block(block: Block, rule: Rule, given: Mapping[Value, Value] | None = None) -> Block:
    """Rebuilds a block, inner blocks first.

    `rule(node, original)` sees each node with its inputs already rewritten, and returns None to keep it or the
    nodes that take its place. A value's users then read the last of those. `given` has replacements to start from.
    """
    replacements = dict(given or {})

    def visit(block: Block) -> Block:
        rewritten: list[Node] = []
        for original in block:
            node = substitute(map_blocks(original, visit), replacements)
            nodes = rule(node, original)
            nodes = [node] if nodes is None else nodes
            rewritten += (each for each in nodes if not isinstance(each, Alias))
            last = nodes[-1].value if nodes and isinstance(nodes[-1], Alias) else nodes[-1] if nodes else None
            if isinstance(original, Value) and isinstance(last, Value) and last is not original:
                replacements[original] = last
        return tuple(rewritten)

    return visit(block)
