"""Which values and memories have a gradient: those on a path of floats from a chosen input to an output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tilewheel import ir
from tilewheel.analysis.dependence import reached
from tilewheel.ir import Memory, Value
from tilewheel.passes.gradients.derivatives import FLAT
from tilewheel.passes.gradients.draft import RECALL

Active = set[Value | Memory]


def _flows(node: ir.Node) -> Iterator[tuple[Value | Memory, Value | Memory]]:
    """Each source, with what it flows into."""
    match node:
        case ir.Map(op, args) if op not in FLAT:
            yield from ((arg, node) for arg in (args[:1] if op == RECALL else args))
        case ir.Reduce() | ir.Scan() | ir.Dot() | ir.Subgroup():
            yield from ((source, node) for source in ir.inputs(node))
        case ir.Load(memory, _, fill):
            yield memory, node
            yield fill or memory, node
        case ir.Store(memory, _, value):
            yield value, memory
        case ir.Atomic(_, memory, _, args):
            yield memory, node
            yield from ((arg, memory) for arg in args)
        case ir.Loop(_, carries):
            for carry in carries:
                yield from ((carry.initial, carry.inside), (carry.update, carry.inside), (carry.inside, carry.result))
        case ir.If(merges=merges):
            yield from ((arm, merge.result) for merge in merges for arm in (merge.then, merge.otherwise))


def find_active(body: ir.Block, inputs: Iterable[Memory], outputs: Iterable[Memory]) -> Active:
    forwards: dict[Value | Memory, list[Value | Memory]] = defaultdict(list)
    backwards: dict[Value | Memory, list[Value | Memory]] = defaultdict(list)
    for source, target in (flow for node in ir.walk(body) for flow in _flows(node)):
        if source.dtype.is_float and target.dtype.is_float:
            forwards[source].append(target)
            backwards[target].append(source)
    return reached(forwards, inputs) & reached(backwards, outputs)
