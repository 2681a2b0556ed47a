"""Finds the Dims along which a call can be split among processes, each of which runs the kernel on its own part."""

from __future__ import annotations

from tilewheel.ir import Launch, Sequence, level_variable, nodes
from tilewheel.ir.extents import Derived, dims_in
from tilewheel.ir.nodes import (
    Axis,
    Const,
    Dot,
    Index,
    Load,
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Store,
    Tiles,
    Value,
)
from tilewheel.ir.walk import Region, constant, crossed, inputs, levels, nodes_of, union_axes, users, walk_nested

Sharding = dict[str, int | str]
"""For each operand: the place of the extent that is split, or else "whole" or "partial" (the parts add up to it)."""


class _Entangled(Exception):
    """The parts would need each other."""


def find_shardings(sequence: Sequence) -> dict[str, Sharding]:
    """None are found for a kernel of several phases."""
    steps = [step for step in sequence.body if not isinstance(step, Value)]
    if len(steps) != 1 or not isinstance(steps[0], Launch) or steps[0].operands != sequence.operands:
        return {}
    program, rules = sequence.program, {}
    for dim in program.dims:
        try:
            rules[dim.name] = _Split(program, dim).rule()
        except _Entangled:
            continue
    return rules


def _require(condition: object) -> None:
    if not condition:
        raise _Entangled


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0


class _Split:
    def __init__(self, program: Program, dim: Value) -> None:
        self.program, self.dim = program, dim
        self.readers = users(program)
        self.variables: set[Axis | Value] = set()
        """The axes and counters that run over the Dim."""
        self.partial: set[Value] = set()
        self.outcomes: dict[nodes.Memory, set[str]] = {}

    def rule(self) -> Sharding:
        extents = [extent for operand in self.program.operands for extent in operand.shape]
        _require(not any(self.dim.name in map(str, dims_in(e)) for e in extents if isinstance(e, Derived)))
        _require(all(isinstance(reader, Region) for reader in self.readers[self.dim]))
        for node, around in walk_nested(self.program):
            self._visit(node, around)
        for loop in nodes_of(self.program, Loop):
            self._check_carries(loop)
        rule: Sharding = {}
        for operand in self.program.operands:
            places = [place for place, extent in enumerate(operand.extents) if extent is self.dim]
            outcomes = self.outcomes.get(operand, {"whole"})
            _require(len(places) <= 1 and len(outcomes) == 1)
            rule[operand.name] = places[0] if places else next(iter(outcomes))
        return rule

    def _runs_over(self, node: Node) -> list[Tiles | Range]:
        return [level for level in levels(node) if isinstance(level, Tiles | Range) and level.stop is self.dim]

    def _is_position(self, value: Value) -> bool:
        return value in self.variables or (isinstance(value, Index) and value.axis in self.variables)

    def _visit(self, node: Node, around: tuple[Region, ...]) -> None:
        axes = union_axes([*inputs(node), *([node] if isinstance(node, Value) else [])])
        self.variables.update(axis for axis in axes if axis.extent is self.dim)
        enclosing = [level_variable(level) for region in (*around, node) for level in self._runs_over(region)]
        self.variables.update(enclosing)
        _require(len({*enclosing, *(axis for axis in axes if axis in self.variables)}) <= 1)
        _require(not isinstance(node, nodes.Atomic | nodes.Print))
        others = inputs(node)
        if isinstance(node, Region):
            for level in self._runs_over(node):
                # Fixed tiles would start elsewhere in a part.
                _require(constant(level.start) == 0)
                _require(level.axis.size is None if isinstance(level, Tiles) else constant(level.step) == 1)
            _require(others.count(self.dim) == len(self._runs_over(node)))
        if isinstance(node, Load | Store):
            for index, extent in zip(node.indices, node.memory.extents, strict=True):
                _require(self._is_position(index) == (extent is self.dim) and index not in self.partial)
                _require(not (self._is_position(index) and isinstance(index, Index) and index.part != "lanes"))
            _require(self.dim in node.memory.extents or node.memory.mode is not nodes.Mode.INOUT)
            others = others[len(node.indices) :]
        _require(not any(map(self._is_position, others)))
        if isinstance(node, Loop):
            self._enter_carries(node)
        elif isinstance(node, Store):
            self._store(node, bool(enclosing))
        elif self._is_partial(node, others) and isinstance(node, Value):
            self.partial.add(node)

    def _is_partial(self, node: Node, args: tuple[Value, ...]) -> bool:
        count = sum(arg in self.partial for arg in args)
        match node:
            case Reduce(op, _, over):
                is_summed = not self.variables.isdisjoint(over)
                _require(op == "sum" or not (is_summed or count))
                _require(not (is_summed and count))
                return is_summed or count > 0
            case Dot(left, right, over, addend):
                terms = (over in self.variables) + (left in self.partial) + (right in self.partial)
                _require(terms <= 1 and (addend is None or _is_zero(addend) or (addend in self.partial) == bool(terms)))
                return terms > 0
            case nodes.Scan(_, over):
                _require(over not in self.variables)
            case nodes.Fold() | nodes.Take() | nodes.Sort():
                _require(count == 0 and self.variables.isdisjoint(crossed(node)))
            case Map("add" | "sub") if count:
                _require(all(arg in self.partial or _is_zero(arg) for arg in args))
            case Map("mul" | "neg" | "broadcast" | "div") if count:
                _require(count == 1 and (node.op != "div" or args[0] in self.partial))
                _require(self.variables.isdisjoint(node.axes))
            case Map("cast") if count:
                _require(node.dtype.is_float and args[0].dtype.is_float)
            case _:
                _require(count == 0)
        return count > 0

    def _enter_carries(self, loop: Loop) -> None:
        for carry in loop.carries:
            if self._runs_over(loop):
                self.partial |= {carry.inside, carry.result}
            else:
                _require(carry.initial not in self.partial)

    def _check_carries(self, loop: Loop) -> None:
        """Across the Dim, only a plain sum from zero may be carried."""
        for carry in loop.carries:
            if not self._runs_over(loop):
                _require(carry.update not in self.partial)
                continue
            update = carry.update
            is_added = (isinstance(update, Map) and update.op == "add") or (
                isinstance(update, Dot) and update.addend is carry.inside
            )
            _require(_is_zero(carry.initial) and is_added and self.readers[carry.inside] == [update])
            _require(self.readers[update] == [loop])

    def _store(self, store: Store, is_repeated: bool) -> None:
        is_partial = store.value in self.partial
        if self.dim in store.memory.extents:
            _require(not is_partial)
            return
        _require(store.memory.mode.adds or not is_repeated)
        self.outcomes.setdefault(store.memory, set()).add("partial" if is_partial or is_repeated else "whole")
