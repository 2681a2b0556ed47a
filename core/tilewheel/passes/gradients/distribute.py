"""Cuts a reversed grid that has dots into launches, so that `+=` moves few bytes beside their work.

A loop whose steps are independent joins the grid's levels in one nest. What the instance works out before the loop goes
to a launch ahead of it, and what needs the loop's sums to one after it. The nest then runs in one order for all its
sums, or once for each. Every way is written out, and the cheapest is kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewheel import analysis, ir
from tilewheel.analysis import Source
from tilewheel.ir import Axis, Block, Builder, Loop, Memory, Node, Store, Tiles, Value, call
from tilewheel.passes.gradients.cells import Cells, find_cells, indices_of
from tilewheel.passes.gradients.checkpoints import spans_in
from tilewheel.passes.gradients.cost import cost
from tilewheel.passes.gradients.draft import Add, Stepped, Strips, add_to, allocate, defined, read, without
from tilewheel.passes.gradients.exchange import Nest, ordered_grid

_WORTH_A_CHANGE = 0.95
_STRIP_BYTES = 128 << 20
_STRIP_UNIT, _MOST_UNITS = 512, 8
"""A strip has from one to `_MOST_UNITS` times `_STRIP_UNIT` indices."""


def distribute(host: Builder, grid: ir.Grid, assigned: Collection[Memory], is_deterministic: bool) -> list[Node]:
    """The steps for a grid that `is_reorderable`.

    Args:
        assigned: The gradients of outputs of which the forward assigns each cell once.
    """
    if not ir.nodes_of(grid.body, ir.Dot):
        return [grid]
    nest = Nest(grid.levels, grid.body)
    best = _Search(host, assigned, is_deterministic, frozenset(nest.variables)).best(nest, grid.body)
    return best if cost(best, is_deterministic) < _WORTH_A_CHANGE * cost([grid], is_deterministic) else [grid]


@dataclass(frozen=True)
class _Search:
    host: Builder
    assigned: Collection[Memory]
    is_deterministic: bool
    bounded: frozenset[Source]
    """The levels along which scratch may lie whole: those of the forward's grid, and those that are cut into strips."""

    def best(self, nest: Nest, own: Block) -> list[Node]:
        """`own` is the part of its body that stood inside all its levels to begin with."""
        stores = ir.nodes_of(nest.body, Store)
        ways = self._ways(nest.keeping(stores), own) if stores else [[]]
        return min(ways, key=functools.partial(cost, is_deterministic=self.is_deterministic))

    def _ways(self, nest: Nest, own: Block) -> Iterator[list[Node]]:
        yield [ordered_grid(self.host, nest)]
        if loops := [node for node in nest.body if isinstance(node, Loop) and _is_independent(node)]:
            cut = _Cut(self, nest, loops[-1], own)
            if steps := cut.steps():
                level = cut.level_to_strip()
                yield (
                    [*(step for step in steps if isinstance(step, Value)), *self._strips(cut, level)]
                    if level
                    else steps
                )
            return
        stores = ir.nodes_of(nest.body, Store)
        orders = sorted(dict.fromkeys(filter(None, map(nest.free, stores))), key=len)
        for inner in orders:
            yield [ordered_grid(self.host, nest, inner)]
        groups: dict[frozenset[Source], list[Store]] = {}
        for store in stores if orders else ():
            groups.setdefault(next((each for each in orders if each <= nest.free(store)), orders[0]), []).append(store)
        if len(groups) > 1:
            yield [ordered_grid(self.host, nest.keeping(group), inner) for inner, group in groups.items()]

    def _strips(self, cut: _Cut, level: Tiles) -> list[Node]:
        """The nest for one part of `level` after another, so that what passes between its launches stays small."""
        host, nest, unit = self.host, cut.nest, math.lcm(_STRIP_UNIT, level.axis.size or 1)
        with host.inside() as outer:
            stop, line = nest.uniform(host)(level.stop), host.const(0, ir.f64)
            assert stop is not None
            for memory, cells in cut.kept.items():
                others = (extent.to(ir.f64) for variable, extent in cells.items() if variable is not level.axis)
                line = host.value(line + math.prod(others, start=host.const(memory.dtype.bytes, ir.f64)))
            units = host.cast(call("maximum", call("minimum", _STRIP_BYTES / unit / line, _MOST_UNITS), 1), ir.i32)
            steps = ir.Range(host.variable("strip", ir.i32), host.const(0), host.value(spans_in(stop, unit)), units)
            with host.inside() as inner:
                first = host.value(steps.counter * unit)
                part = replace(level, stop=host.value(call("minimum", units * unit, stop - first)))
                new = Builder(cut.loop.location)
                indices = (node for node in ir.nodes_of(nest.body, ir.Index) if node.axis is level.axis)
                copy = ir.Clone({node: new.value(new.index(node.axis, node.part) + first) for node in indices})
                body = (*new.nodes, *copy.block(nest.body))
                moved = Nest(tuple(part if each is level else copy(each) for each in nest.levels), body, (part.stop,))
                inner.nodes += replace(self, bounded=self.bounded | {level.axis}).best(moved, ())
        return [*outer.nodes, Strips(steps, (), tuple(inner.nodes), location=cut.loop.location)]


def _is_independent(loop: Loop) -> bool:
    """Whether it adds the results of dots to memory, and its carries only sum from zero."""
    users = ir.users([loop])

    def is_sum(carry: ir.Carry) -> bool:
        update, is_zero = carry.update, isinstance(carry.initial, ir.Const) and carry.initial.value == 0
        is_added = isinstance(update, ir.Map) and update.op == "add" and update.args[0] is carry.inside
        return is_zero and is_added and users[carry.inside] == [update] and users[update] == [loop]

    has_work = ir.written([loop]) and ir.nodes_of(loop.body, ir.Dot)
    return bool(has_work) and isinstance(loop.over, Stepped) and all(map(is_sum, loop.carries))


class _Cut:
    """A nest as three: before one of its loops, with that loop's level, and after it."""

    def __init__(self, search: _Search, nest: Nest, loop: Loop, own: Block) -> None:
        self.search, self.host, self.nest, self.loop, self.own = search, search.host, nest, loop, own
        self.after = analysis.Dependence(nest.body).on(ir.results(loop))
        self.kept: dict[Memory, Cells] = {}
        """The scratch between the three."""

    def steps(self) -> list[Node]:
        """Empty if a sum has no place."""
        nest, loop, best = self.nest, self.loop, self.search.best
        assert isinstance(loop.over, Stepped)
        others = [node for node in nest.body if node is not loop]
        early = tuple(node for node in others if self.after.isdisjoint(read([node])))
        values = without(early, lambda node: isinstance(node, Store))
        with self.host.inside() as scope:
            adds, loads = Builder(loop.location), Builder(loop.location)
            totals, sunk = self._summed(adds, loads)
            if len(totals) + len(sunk) < len(loop.carries):
                return []
            middle = replace(nest, levels=(*nest.levels, loop.over), body=(*values, *loop.body, *adds.nodes))
            middle, saves = self._from_scratch(middle.keeping(ir.nodes_of(middle.body, Store)))
            late = tuple(node for node in others if node not in early and node not in sunk)
            steps = best(replace(nest, body=(*early, *saves)), self.own) + best(middle, loop.body)
            steps += best(replace(nest, body=(*values, *loads.nodes, *ir.substitute_block(late, totals))), self.own)
        return [*scope.nodes, *steps]

    def level_to_strip(self) -> Tiles | None:
        """One that the forward only looped over, and along which scratch lies beside other tiles, as scores would."""
        for level in reversed(self.nest.levels):
            if isinstance(level, Tiles) and level.axis not in self.search.bounded and ir.constant(level.start) == 0:
                for cells in self.kept.values():
                    is_square = sum(isinstance(each, Axis) and not each.extent for each in cells) > 1
                    if is_square and level.axis in cells and self.nest.uniform(self.host)(level.stop):
                        return level
        return None

    def _cells(self, axes: Sequence[Axis]) -> Cells | None:
        extents = {*self.nest.lengths, *(each for node in ir.accesses(self.nest.body) for each in node.memory.extents)}

        def extent_of(bound: Value) -> Value | None:
            known = self.nest.uniform(self.host)(bound)
            return known if known is None or known in extents else self.host.cast(call("maximum", known, 0), ir.i32)

        witnesses = [node for node in self.own if isinstance(node, ir.Load) and node.memory in self.search.assigned]
        return find_cells(axes, self.nest.levels, extent_of, witnesses)

    def _scratch(self, like: Value, cells: Cells) -> Memory:
        memory = allocate(self.host, like.name or "kept", like.dtype, cells.values())
        self.kept[memory] = cells
        return memory

    def _summed(self, adds: Builder, loads: Builder) -> tuple[dict[Value, Value], list[Node]]:
        """Turns each carry into an add to memory. Gives the loads of those sums, and the stores that moved instead."""
        users, totals, sunk = ir.users(self.nest.body), dict[Value, Value](), list[Node]()
        for carry in self.loop.carries:
            term, result = ir.inputs(carry.update)[1], carry.result
            match users[result]:
                case [Add() as store] if store in self.nest.body and self.after.isdisjoint(store.indices):
                    sunk.append(store)
                    adds.emit(replace(store, value=term))
                    continue
            # Along a tile that it lacks, each instance adds at its first index. What follows is linear in the sum.
            tiles = (level.axis for level in self.nest.levels if isinstance(level, Tiles))
            lacking = [axis for axis in tiles if axis not in result.axes]
            if (cells := self._cells((*result.axes, *lacking))) is not None:
                self.host.emit(ir.Clear(memory := self._scratch(result, cells), location=self.loop.location))
                starts = {adds.index(axis): adds.index(axis, "start") for axis in lacking}
                add_to(adds, memory, (starts.get(index, index) for index in indices_of(adds, cells)), term)
                totals[result] = loads.reduce("sum", loads.load(memory, *indices_of(loads, cells)), *lacking)
        return totals, sunk

    def _from_scratch(self, middle: Nest) -> tuple[Nest, Block]:
        """With loads for the values from before the loop that are costly, or sides of dots. Gives their stores too."""
        variable, saves, new = middle.variables[-1], Builder(self.loop.location), Builder(self.loop.location)
        moving = [n for n in middle.body if ir.written([n]) or variable in middle.sources([*read([n]), *ir.results(n)])]
        fixed = tuple(node for node in middle.body if node not in moving)
        owners = {value: node for node in fixed for value in ir.results(node)}
        sides = {side for dot in ir.nodes_of(moving, ir.Dot) for side in (dot.left, dot.right)}
        plain = ir.Const | ir.Index | ir.Map | ir.Load
        costly = analysis.Dependence(fixed).on(value for value, node in owners.items() if not isinstance(node, plain))
        pending, loads = read(moving), dict[Value, Value]()
        for value in (value for value in pending if value in owners):
            is_kept = value in costly or (value in sides and not isinstance(analysis.without_casts(value), ir.Load))
            is_spread = isinstance(value, ir.Map) and value.op == "broadcast"
            if is_kept and not is_spread and (cells := self._cells(value.axes)) is not None:
                saves.store(memory := self._scratch(value, cells), indices_of(saves, cells), value)
                loads[value] = new.load(memory, *indices_of(new, cells))
            else:
                pending += [each for each in read([owners[value]]) if each not in pending]
        inside = defined(self.loop.body)
        hoisted = tuple(node for node in fixed if not inside.isdisjoint(ir.results(node)))
        body = (*new.nodes, *fixed, *ir.substitute_block(tuple(moving), loads))
        return replace(middle, body=body), (*hoisted, *saves.nodes)
