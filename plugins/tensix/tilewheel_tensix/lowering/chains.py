"""Chains of elementwise operations, which run from one set of destination registers with no trip through L1."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Const, Index, Map, Node, Program, Value

from tilewheel_tensix.chips import tiles_in
from tilewheel_tensix.lowering.draft import Draft, Position
from tilewheel_tensix.scalars import number
from tilewheel_tensix.vector.builder import Builder, Lanes, OutOfRegisters
from tilewheel_tensix.vector.isa import Routine
from tilewheel_tensix.vector.operations import Spelling, keeps_bits, spelling

_LONGEST_CHAIN = 48


def choose_inlined(draft: Draft, program: Program, scalars: Container[Value]) -> set[Value]:
    """Keeps a value in L1 where computing it at its uses would repeat work, if it is small enough to keep."""
    users = ir.users(program)
    depth = {node: len(around) for node, around in ir.walk_nested(program)}
    maps = [node for node in depth if isinstance(node, Map) and node not in scalars and not draft.is_by_elements(node)]
    from_indices: set[Value] = set()
    for node in maps:
        if not node.dtype.is_float and all(
            arg in scalars or arg in from_indices or isinstance(arg, Const | Index) for arg in node.args
        ):
            from_indices.add(node)

    def pages(value: Value) -> int:
        count = 1
        for axis in value.axes:
            count *= tiles_in(draft.span(axis).size if axis.extent else draft.plan.sizes[axis])
        return count

    inlined: set[Value] = set()
    ends: dict[Node, set[Node]] = defaultdict(set)
    for node in reversed(maps):
        for user in users[node]:
            ends[node] |= ends[user] if user in inlined else {user}
        repeats = len(ends[node]) > 1 or any(_repeats(node, end, depth[end] > depth[node]) for end in ends[node])
        if keeps_bits(node) or node in from_indices or not repeats or pages(node) > draft.plan.most_kept_pages:
            inlined.add(node)
    return inlined


def _repeats(value: Value, end: Node, is_deeper: bool) -> bool:
    """Whether the chain that ends in `end` comes by each tile of `value` more than once."""
    if isinstance(end, ir.Dot):
        return is_deeper and value is end.addend
    return is_deeper or (isinstance(end, Map | ir.Store) and ir.union_axes(ir.inputs(end)) != value.axes)


@dataclass(frozen=True)
class Chain:
    leaves: dict[Value, int]
    """The tiles that it starts from, each with its register."""
    routine: Routine | None
    """None if the one leaf is the result."""


def chain(
    draft: Draft, value: Value, at: Position, register: int, *, computes: bool = False, onto: Spelling | None = None
) -> Chain:
    """Leaves a tile of `value` in `register`, using those above it too. What does not fit is kept in L1 instead.

    Args:
        computes: Whether to compute `value` even if it has a buffer.
        onto: Combines the tile with the register below, and leaves the result there.
    """
    while True:
        leaves, steps = _trace(draft, value, computes)
        if len(leaves) <= draft.target.destination_tiles - register and len(steps) <= _LONGEST_CHAIN:
            registers = {leaf: register + place for place, leaf in enumerate(leaves)}
            if len(leaves) == 1 and not onto and all(isinstance(step, Map) and keeps_bits(step) for step in steps):
                return Chain(registers, None)
            try:
                return Chain(registers, _routine(draft, value, at, registers, steps, register, onto))
            except OutOfRegisters:
                pass
        draft.inlined.remove(_cut(draft, value, steps, computes))


def _cut(draft: Draft, value: Value, steps: list[Value], computes: bool) -> Value:
    """The step to keep in L1: the longest part of the chain that fits by itself."""
    cuts = [step for step in steps if step in draft.inlined and not (computes and step is value)]
    # Steps follow what they need, so the parts that fit begin early. Weighing them all would take quadratic time.
    del cuts[_LONGEST_CHAIN:]

    def merit(step: Value) -> tuple[bool, bool, int, int]:
        leaves, inner = _trace(draft, step, True)
        fits = len(leaves) <= draft.target.destination_tiles and len(inner) <= _LONGEST_CHAIN
        return step is not value, fits, len(leaves), len(inner)

    return max(cuts, key=merit)


def _trace(draft: Draft, root: Value, computes: bool) -> tuple[list[Value], list[Value]]:
    """The chain's leaves, and its other values in an order in which to compute them."""
    leaves: list[Value] = []
    steps: dict[Value, None] = {}
    pending = [root]
    while pending:
        value = pending[-1]
        if value in draft.scalars or isinstance(value, Const | Index):
            steps[value] = None
        elif isinstance(value, Map) and (value in draft.inlined or (computes and value is root)):
            missing = [arg for arg in value.args if arg not in steps and arg not in leaves]
            if missing:
                pending += reversed(missing)
                continue
            steps[value] = None
        elif value not in leaves:
            leaves.append(value)
        pending.pop()
    return leaves, list(steps)


def _routine(
    draft: Draft,
    root: Value,
    at: Position,
    leaves: dict[Value, int],
    steps: list[Value],
    register: int,
    onto: Spelling | None,
) -> Routine:
    v = Builder()
    lanes: dict[Value, Lanes] = {leaf: v.load(place) for leaf, place in leaves.items()}
    for value in steps:
        if value in draft.scalars:
            lanes[value] = v.splat(draft.scalars[value])
        elif isinstance(value, Const):
            lanes[value] = v.splat(number(value.value, value.dtype))
        elif isinstance(value, Index):
            v.origin = (ir.ascii_identifier(value.axis.name), value.location)
            first = draft.span(value.axis).start + at.offsets()[value.axis]
            along = {at.layout.rows: v.rows, at.layout.columns: v.columns}
            lanes[value] = along.get(value.axis, v.splat)(first)
        else:
            assert isinstance(value, Map)
            spell = spelling(value)
            assert spell
            v.origin = (f"{ir.ascii_identifier(value.name)} = {value.op}" if value.name else value.op, value.location)
            lanes[value] = spell(v, *(lanes[arg] for arg in value.args))
    v.origin = None
    if onto:
        v.store(onto(v, v.load(register - 1), lanes[root]), register - 1)
    else:
        v.store(lanes[root], register)
    return v.finish(draft.live_part(at.layout))
