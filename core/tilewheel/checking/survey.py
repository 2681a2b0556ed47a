"""What a kernel's programs say about the arguments that suit it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tilewheel import ir

_DOT_SPEED = 16
"""How many terms of a dot cost the interpreter as much as one element of other work."""


@dataclass(frozen=True)
class IndexUses:
    """How the values of integer operands are used, by the operands' names."""

    indices: set[str] = field(default_factory=set)
    """Those from which an index is worked out."""
    scattering: set[str] = field(default_factory=set)
    """Those of them that place a store, of which only one wins where they repeat."""
    bounds: set[str] = field(default_factory=set)
    """Those from which a loop's bounds are."""
    extents: dict[str, set[ir.Extent]] = field(default_factory=lambda: defaultdict(set))
    """The extents that each one indexes as it is."""


def _launches(sequence: ir.Sequence) -> Iterator[tuple[ir.Program, Mapping[ir.Memory, ir.Memory]]]:
    for step in ir.nodes_of(sequence.body, ir.Launch):
        yield step.program, dict(zip(step.program.operands, step.operands, strict=True))


def _flows(node: ir.Node, given: Mapping[ir.Memory, ir.Memory]) -> Iterator[tuple[object, tuple[object, ...]]]:
    """Each value or memory that the node sets, and what from."""
    match node:
        case ir.Load(memory) | ir.Atomic(memory=memory):
            yield node, (given.get(memory, memory),)
        case ir.Store(memory, _, value):
            yield given.get(memory, memory), (value,)
        case ir.Loop(level, carries):
            yield from ((each, (c.initial, c.update)) for c in carries for each in (c.inside, c.result))
            if isinstance(level, ir.Tiles | ir.Range):
                yield ir.level_variable(level), ir.bounds(level)
        case ir.If(merges=merges):
            yield from ((merge.result, (merge.then, merge.otherwise)) for merge in merges)
        case ir.Index(axis):
            yield node, (axis,)
        case ir.Map("where", (_, *choices)):
            yield node, tuple(choices)
        case ir.Value() if node.dtype.is_integer:
            yield node, ir.inputs(node)


def index_uses(sequence: ir.Sequence) -> IndexUses:
    origins: dict[object, frozenset[str]] = defaultdict(frozenset)
    origins |= {operand: frozenset([operand.name]) for operand in sequence.operands if operand.dtype.is_integer}
    nodes = [(node, given) for program, given in _launches(sequence) for node in ir.walk(program)]
    flows = [flow for node, given in nodes for flow in _flows(node, given)]
    is_growing = True
    while is_growing:
        is_growing = False
        for target, sources in flows:
            before = origins[target]
            origins[target] = before.union(*map(origins.__getitem__, sources))
            is_growing |= origins[target] != before
    uses = IndexUses()
    for node, given in nodes:
        if isinstance(node, ir.Loop):
            uses.bounds.update(*map(origins.__getitem__, ir.bounds(node.over)))
        elif isinstance(node, ir.Load | ir.Store | ir.Atomic):
            for index, extent in zip(node.indices, given.get(node.memory, node.memory).shape, strict=True):
                uses.indices.update(origins[index])
                if isinstance(node, ir.Store) and not node.memory.mode.adds:
                    uses.scattering.update(origins[index])
                while isinstance(index, ir.Map) and index.op in ("cast", "broadcast"):
                    (index,) = index.args
                if isinstance(index, ir.Load):
                    uses.extents[given.get(index.memory, index.memory).name].add(extent)
    return uses


def largest_step(sequence: ir.Sequence) -> int:
    """The largest `size=` of a tile or constant step of a `range`, in the grids and loops."""
    levels = [level for program in sequence.programs for node in ir.walk(program) for level in ir.levels(node)]
    sizes = [level.axis.size for level in levels if isinstance(level, ir.Tiles)]
    steps = [ir.constant(level.step) for level in levels if isinstance(level, ir.Range)]
    return max((abs(each or 1) for each in (*sizes, *steps)), default=1)


def estimate_work(sequence: ir.Sequence, extents: Mapping[str, int], tile: int) -> tuple[int, int]:
    """At most how many elements one node handles in a launch, and in how many steps of the interpreter.

    A bound that the Dims do not decide is taken to be the largest of them.
    """
    most_cells = most_steps = 0
    longest = max(extents.values(), default=1)
    for program in sequence.programs:
        known: dict[ir.Node, int] = {dim: extents[dim.name] for dim in program.dims if dim.name in extents}
        for node in program.prelude:
            if isinstance(node, ir.Const) and node.dtype.is_integer:
                known[node] = int(node.value)
            elif isinstance(node, ir.Map) and node.dtype.is_integer and all(arg in known for arg in node.args):
                args = [arg.dtype.numpy.type(known[arg]) for arg in node.args]
                known[node] = int(ir.apply(node.op, node.dtype, args))
        for node, around in ir.walk_nested(program):
            axes = ir.union_axes((*ir.results(node), *ir.inputs(node)))
            cells = math.prod(known.get(axis.extent, longest) for axis in axes if axis.extent is not None)
            steps = 1
            for level in (level for region in around for level in ir.levels(region)):
                if isinstance(level, ir.Threads):
                    steps *= level.count
                elif not isinstance(level, ir.While) and not (isinstance(level, ir.Tiles) and level.parent):
                    length = abs(known.get(level.stop, longest) - known.get(level.start, 0))
                    size = level.axis.size or tile if isinstance(level, ir.Tiles) else abs(known.get(level.step, 1))
                    steps *= -(-length // max(size, 1))
                    cells *= min(size, length) if isinstance(level, ir.Tiles) and level.axis in axes else 1
            cells = cells * steps // (_DOT_SPEED if isinstance(node, ir.Dot) else 1)
            most_cells, most_steps = max(most_cells, cells), max(most_steps, steps)
    return most_cells, most_steps
