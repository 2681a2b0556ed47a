"""The variables that hold what a loop carries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewheel import ir

from tilewheel_simt.emit.dots import unit_of
from tilewheel_simt.emit.exchange import Partial
from tilewheel_simt.emit.long_sums import LongProduct, LongSum
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Tile
from tilewheel_simt.schedule.sums import ACCURATE_DEPTH


def dot_chain(emitter: Values, loop: ir.Loop, carry: ir.Carry) -> list[ir.Dot]:
    """The dots, in inner loops too, that add to a carry which nothing else in the loop touches; else none."""
    chain: list[ir.Dot] = []
    nested = {inner.result: (node, inner) for node in loop.body if isinstance(node, ir.Loop) for inner in node.carries}
    value: ir.Value | None = carry.update
    while value and value is not carry.inside and len(emitter.users[value]) == 1:
        if isinstance(value, ir.Dot) and value in loop.body:
            chain.append(value)
            value = value.addend
        elif value in nested and (inner_chain := dot_chain(emitter, *nested[value])):
            chain += inner_chain
            value = nested[value][1].initial
        else:
            break
    products = [emitter.schedule.products[dot] for dot in chain]
    kinds = {(type(product.unit), product.shape, product.layout, product.rows) for product in products}
    return chain if value is carry.inside and len(emitter.users[value]) == 1 and len(kinds) == 1 else []


class Carries:
    """The variables that hold a loop's carries. Making this declares them."""

    def __init__(self, emitter: Values, loop: ir.Loop) -> None:
        self.emitter = emitter
        self.plain: dict[ir.Carry, Tile] = {}
        self.long_sums: list[LongSum] = []
        self._endings: list[Callable[[], object]] = []
        reductions = {
            carry: node for node, each in emitter.plan.reductions.items() for carry in (each.carry, *each.outer)
        }
        for carry in loop.carries:
            if chain := dot_chain(emitter, loop, carry):
                if chain[0] not in emitter.accumulators:  # else a loop around this one holds them
                    self._hold_dots(carry, chain)
            elif reduction := reductions.get(carry):
                self._hold_reduction(carry, reduction)
            else:
                self._hold_plain(carry)

    def _hold_plain(self, carry: ir.Carry) -> None:
        emitter, inside = self.emitter, carry.inside
        layout, is_long = emitter.placement.layout(inside), carry in emitter.plan.long_sums
        # A long sum starts from 0, since a loop around it may have made its initial value large.
        initial, is_apart = emitter.tile(carry.initial, layout), is_long and not isinstance(carry.initial, ir.Const)
        start = emitter.constant(-0.0, inside.dtype) if is_apart else initial
        tile = self.plain[carry] = emitter.copy(inside.name, start, inside.axes, layout)
        self.long_sums += [LongSum(tile, inside.axes, layout)] * is_long
        for node in (node for node, own in emitter.plan.shares.items() if own is carry):
            self._endings.append(Partial(emitter, node, emitter.placement.layout(node.source), tile).finish)
        if is_apart:
            self._endings.append(
                lambda: emitter.fill(tile, emitter.combined("add", initial, tile), inside.axes, layout)
            )

    def _hold_dots(self, carry: ir.Carry, chain: list[ir.Dot]) -> None:
        emitter, product = self.emitter, self.emitter.schedule.products[chain[0]]
        accumulator = unit_of(product).begin(emitter, product, carry.initial)
        emitter.accumulators.update(dict.fromkeys(chain, accumulator))
        unit, dot = unit_of(product), chain[0]
        if unit.truncates and carry in emitter.plan.long_products:
            run = max(1, ACCURATE_DEPTH // sum(emitter.schedule.capacities[each.over] for each in chain))
            settle = functools.partial(unit.settle, emitter, accumulator)
            self.long_sums.append(LongProduct(accumulator, dot.axes, product.layout, run, settle))

        def end() -> None:
            for each in chain:
                del emitter.accumulators[each]
            emitter.bind(carry.result, product.layout, unit.end(emitter, product, carry.initial, accumulator))

        self._endings.append(end)

    def _hold_reduction(self, carry: ir.Carry, node: ir.Reduce) -> None:
        emitter, layout = self.emitter, self.emitter.placement.layout(node.source)
        partial, outer = Partial(emitter, node, layout), emitter.accumulators.get(node)
        emitter.accumulators[node] = partial.tile
        self.long_sums += [LongSum(partial.tile, node.axes, layout)] * (carry in emitter.plan.long_sums)

        def end() -> None:
            if outer:
                emitter.accumulators[node] = outer
                emitter.fill(outer, emitter.combined(partial.op, outer, partial.tile), node.axes, layout)
                return
            del emitter.accumulators[node]
            total = emitter.combined(partial.op, emitter.tile(carry.initial, layout), partial.finish())
            emitter.bind(carry.result, layout, emitter.copy(carry.result.name, total, node.axes, layout))

        self._endings.append(end)

    def enter(self) -> None:
        for carry, tile in self.plain.items():
            self.emitter.bind(carry.inside, self.emitter.placement.layout(carry.inside), tile)

    def update(self, carries: Sequence[ir.Carry] | None = None) -> None:
        emitter, names = self.emitter, {tile.name for tile in self.plain.values()}
        moves = []
        for carry in self.plain if carries is None else carries:
            layout, axes = emitter.placement.layout(carry.inside), carry.inside.axes
            tile = emitter.tile(carry.update, layout)
            if len(self.plain) > 1 and (not tile.name or tile.name in names):
                tile = emitter.copy("next", tile, axes, layout)
            moves.append((self.plain[carry], tile, axes, layout))
        for move in moves:
            emitter.fill(*move)

    def leave(self) -> None:
        for end in self._endings:
            end()
        for carry, tile in self.plain.items():
            self.emitter.bind(carry.result, self.emitter.placement.layout(carry.inside), tile)
