"""Finds the f32 sums that may grow long."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import Carry, Value

MOST_TERMS = 128
"""As in tw_cpu_sums.h."""


@dataclass(frozen=True)
class LongSum:
    """A carried tile that is only added to, so that every so often it can move to f64 totals and start again."""

    adds: tuple[Value, ...]
    """The additions and dots of one step, apart from those of inner loops."""
    outer: Carry | None
    """The sum that it goes on from."""


def find_long_sums(program: ir.Program) -> dict[Carry, LongSum]:
    found: dict[Carry, LongSum] = {}
    owners: dict[analysis.Source, Carry] = {}
    for loop in ir.nodes_of(program, ir.Loop):
        own = [node for node, around in ir.walk_nested(loop.body) if all(isinstance(r, ir.If) for r in around)]
        for carry, chain in ((each.carry, each.links) for each in analysis.carried_sums(loop) if each.is_regroupable):
            adds = (n for n in own if isinstance(n, ir.Dot) or (isinstance(n, ir.Map) and n.op in ("add", "sub")))
            found[carry] = LongSum(tuple(node for node in adds if node in chain), owners.get(carry.initial))
            owners |= dict.fromkeys(chain, carry)
    return found


def may_be_long(node: ir.Node, axes: tuple[ir.Axis, ...]) -> bool:
    """Whether it is an f32 sum or running sum, with too many positions along these of its axes to add one by one."""
    is_sum = isinstance(node, ir.Scan) or (isinstance(node, ir.Reduce) and node.op == "sum")
    most = math.prod(MOST_TERMS + 1 if axis.size is None else axis.size for axis in axes)
    return is_sum and ir.results(node)[0].dtype is ir.f32 and most > MOST_TERMS


def find_compensated(program: ir.Program) -> Iterator[ir.Memory]:
    """The f32 operands to one cell of which many instances or steps may add, at indices that are not loaded."""
    loaded = analysis.data_dependent(program)
    atomic = {node.memory for node in ir.nodes_of(program, ir.Atomic)}
    for store, around in ir.walk_nested(program):
        if isinstance(store, ir.Store) and store.memory.mode.adds and store.memory.dtype is ir.f32:
            repeats = analysis.may_repeat(program, store) or any(isinstance(region, ir.Loop) for region in around)
            if repeats and store.memory not in atomic and loaded.isdisjoint(store.indices):
                yield store.memory
