"""The form in which a backward kernel is built: one block of the host, in which grids stand for launches.

A memory has no mode there, so a store says for itself whether it adds. None of these nodes outlives the pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewheel import analysis, ir
from tilewheel.errors import KernelError
from tilewheel.ir import Block, Builder, Memory, Node, Term, Value
from tilewheel.passes.simplify import without_dead_code
from tilewheel.passes.steps import grid_over, scratch_like

Stepped = ir.Tiles | ir.Range

RECALL = "recall"
"""A `Map` of (value, copy), which equals its copy from memory and passes its gradient to the value."""


@dataclass(frozen=True, eq=False, repr=False)
class Add(ir.Store):
    """`+=`."""


@dataclass(frozen=True, eq=False, repr=False)
class Strips(ir.Loop):
    """A loop of the host over parts of one tile axis, whose indices are offset by a multiple of its counter."""


def refuse(
    node: Node, what: str, hint: str = "cut the path with stop_gradient, or name a backward= kernel"
) -> KernelError:
    return KernelError(f"no gradient is derived through {what}", node.location, hint)


def add_to(new: Builder, memory: Memory, indices: Iterable[Term], term: Term, padded: bool = False) -> None:
    new.emit(Add(memory, tuple(map(new.value, indices)), new.cast(term, memory.dtype), padded, location=new.location))


def recall(new: Builder, value: Value, copy: Term) -> Value:
    args = value, new.cast(copy, value.dtype)
    return new.emit(ir.Map(RECALL, args, dtype=value.dtype, axes=value.axes, name=value.name, location=new.location))


def resolved(block: Block) -> Block:
    """Without the nodes that only steer gradients, or the work that they make needless."""

    def rule(node: Node, _: Node) -> Sequence[Node] | None:
        is_steering = isinstance(node, ir.Map) and node.op in (RECALL, "stop_gradient")
        return [ir.Alias(ir.inputs(node)[-1], location=node.location)] if is_steering else None

    return without_dead_code(ir.rewrite_block(block, rule))


def allocate(host: Builder, name: str, dtype: ir.DType, extents: Iterable[Value]) -> ir.Scratch:
    memory = scratch_like(name, dtype, extents, host.location)
    if len(memory.extents) > ir.MAX_RANK:
        raise KernelError(f"the gradient needs `{name}`, which would have over {ir.MAX_RANK} extents", host.location)
    host.emit(ir.Allocate(memory, location=host.location))
    return memory


def copy_memory(host: Builder, source: Memory, target: Memory, slot: Value | None = None) -> None:
    """The one with more extents is taken at `slot`."""
    smaller = min(target, source, key=lambda memory: len(memory.extents))

    def copy(new: Builder, at: Sequence[Value]) -> None:
        def within(memory: Memory) -> Sequence[Value]:
            return at if slot is None or memory is smaller else (slot, *at)

        new.store(target, within(target), new.load(source, *within(source)))

    host.emit(grid_over(host, smaller.extents, copy))


def loaded(nodes: Sequence[Node]) -> set[Memory]:
    return {node.memory for node in ir.nodes_of(nodes, ir.Load)}


def changed(nodes: Sequence[Node]) -> set[Memory]:
    return ir.written(nodes) | {node.memory for node in ir.nodes_of(nodes, ir.Clear)}


def defined(nodes: Sequence[Node]) -> set[Value]:
    return {value for node in ir.walk(nodes) for value in (*ir.results(node), *ir.bound_inside(node))}


def read(nodes: Sequence[Node]) -> list[Value]:
    return list(dict.fromkeys(value for node in ir.walk(nodes) for value in ir.inputs(node)))


def is_reorderable(block: Block) -> bool:
    """Whether its nodes can run in any order that their values allow."""
    stores = ir.nodes_of(block, ir.Store)
    is_plain = all(isinstance(store, Add) and not isinstance(store.memory, ir.Shared) for store in stores)
    return is_plain and not ir.nodes_of(block, ir.Atomic) and loaded(block).isdisjoint(ir.written(block))


def without(block: Block, is_dropped: Callable[[Node], bool]) -> Block:
    """At every depth. The rest keep their identity, so nothing may read what is dropped."""
    kept = (node for node in block if not is_dropped(node))
    return tuple(ir.map_blocks(node, lambda inner: without(inner, is_dropped)) for node in kept)


def pruned(block: Block, kept: Iterable[Value]) -> Block:
    """Without what neither its effects nor these values need."""
    values = tuple(kept)
    keepers = (ir.Print((), values, (), location=values[0].location),) if values else ()
    live = without_dead_code((*block, *keepers))
    return live[: len(live) - len(keepers)]


def without_dead_steps(body: Block, results: Collection[Memory]) -> Block:
    """Without the writes to memory that no result needs."""
    sources: dict[Any, list[Any]] = defaultdict(list)
    for node, around in ir.walk_nested(body):
        if isinstance(node, ir.Load):
            sources[node].append(node.memory)
        elif isinstance(node, ir.Store | ir.Atomic):
            sources[node.memory] += (*ir.inputs(node), *(value for each in around for value in ir.controls(each)))
    live: set[Any] = analysis.Dependence(body, sources).of(results)  # type: ignore[arg-type]
    writes = ir.Store | ir.Atomic | ir.Clear | ir.Allocate
    body = without_dead_code(without(body, lambda node: isinstance(node, writes) and node.memory not in live))
    return without_dead_code(without(body, lambda node: isinstance(node, ir.Grid) and not node.body))


class Uniform:
    """Gives the host's own value for a scalar of these grids, if it can work that out."""

    def __init__(self, host: Builder, own: Collection[Value]) -> None:
        self._host, self._own = host, own
        self._found: dict[Value, Value | None] = {}

    def __call__(self, value: Value) -> Value | None:
        if value not in self._own:
            return value
        if value not in self._found:
            self._found[value] = self._rebuilt(value) if analysis.is_host_operation(value) else None
        return self._found[value]

    def _rebuilt(self, value: Value) -> Value | None:
        if isinstance(value, ir.Const):
            return self._host.const(value.value, value.dtype)
        assert isinstance(value, ir.Map)
        args = list(filter(None, map(self, value.args)))
        return self._host.map(value.op, *args, dtype=value.dtype) if len(args) == len(value.args) else None

    def level(self, level: Stepped) -> Stepped | None:
        bounds = {bound: self(bound) for bound in ir.bounds(level)}
        return None if None in bounds.values() else ir.Clone(bounds)(level)
