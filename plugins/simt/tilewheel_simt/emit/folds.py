"""Scans and totals by any associative function, which need have no identity."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewheel import ir

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.exchange import partners
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Bit, Position, Tile, gather, thread_position


def fold(emitter: Values, node: ir.Fold) -> None:
    """The first of its siblings prints them all."""
    siblings = emitter.plan.siblings[node]
    if node is siblings[0]:
        emitter.schedule.machine.target.require_dtypes(node.combine.body)
        _Folder(emitter, siblings).print()


class _Folder:
    """A thread scans each *run* of neighbours that it holds.

    The runs' totals are then joined in pairs, once for each higher bit of the axis, and the upper run of a pair notes
    the lower one as coming before it. At the end each element takes in all that came before its run.
    """

    def __init__(self, emitter: Values, siblings: Sequence[ir.Fold]) -> None:
        self.emitter, self.siblings, self.node = emitter, siblings, (node := siblings[0])
        self.axes, self.layout = ir.union_axes(node.args), emitter.placement.working(node).layout
        bits = emitter.schedule.bits([node.over])
        self.low = tuple(itertools.takewhile(lambda bit: bit not in self.layout, bits))
        self.high = bits[len(self.low) :]
        self.runs = [bit for bit in emitter.registers(self.axes, self.layout) if bit not in self.low]
        self.base = {**thread_position(self.layout), **dict.fromkeys(self.low, 0)}
        self.shared = [emitter.tile(value, self.layout) for value in node.shared]
        # What lies past the end of a short tile comes last, so only a total has to leave it out.
        self.inside = emitter.inside([node.over] * (not all(each.is_scan for each in siblings)))

    def combined(self, earlier: Sequence[str], later: Sequence[str], at: Position) -> list[str]:
        """The results are new names, so the arguments can then be assigned."""
        emitter, combine = self.emitter, self.node.combine

        def named(value: ir.Value, text: str) -> str:
            name = emitter.names.fresh(value.name)
            emitter.assign(f"const {emitter.dialect.type(value.dtype)} {name}", text)
            return name

        def step(each: ir.Const | ir.Map, args: list[str]) -> str:
            if isinstance(each, ir.Const):
                return emitter.dialect.literal(each.value, each.dtype)
            return named(each, emitter.spelling(each)(args))

        args = [*earlier, *later, *_at(self.shared, at)]
        pairs = zip(combine.results, combine.apply(args, step), strict=True)
        return [named(value, text) if text in args else text for value, text in pairs]

    def assign(self, cells: Sequence[str], values: Sequence[str]) -> None:
        for cell, value in zip(cells, values, strict=True):
            self.emitter.assign(cell, value)

    def print(self) -> None:
        emitter, node, layout = self.emitter, self.node, self.layout
        items = [emitter.copy(each.name, emitter.tile(each, layout), self.axes, layout) for each in node.sources]
        totals, befores = ([emitter.array(stem, x.dtype, self.runs) for x in items] for stem in ("total", "before"))
        with emitter.each(self.runs, self.base) as run:
            for tiles in (totals, befores):
                self.assign(_at(tiles, run), _at(items, run))
            if self.low:
                with emitter.each(self.low, run, "j") as at, emitter.when([_is_any(at, self.low), *self.inside(at)]):
                    joined = self.combined(_at(totals, run), _at(items, at), at)
                    self.assign([*_at(totals, run), *_at(items, at)], joined * 2)
        for count, bit in enumerate(self.high):
            with emitter.braces():
                self.join_pairs(totals, befores, bit, self.high[:count])
        if self.high:
            with emitter.elements(self.axes, layout) as at, emitter.when([_is_any(at, self.high)]):
                self.assign(_at(items, at), self.combined(_at(befores, at), _at(items, at), at))
        first = dict.fromkeys(self.high, 0)
        for each in self.siblings:
            total = Tile(each.dtype, lambda at, own=totals[each.pick]: own.at({**at, **first}))  # type: ignore[misc]
            emitter.bind(each, layout, items[each.pick] if each.is_scan else emitter.copy("", total, each.axes, layout))

    def join_pairs(self, totals: Sequence[Tile], befores: Sequence[Tile], bit: Bit, done: Sequence[Bit]) -> None:
        emitter, others = self.emitter, partners(self.emitter, totals, bit, self.layout, self.runs)
        with emitter.each(self.runs, self.base) as at:
            is_upper, own, other = _is_any(at, [bit]), _at(totals, at), _at(others, at)
            lower, upper = (
                [f"({is_upper} ? {x} : {y})" for x, y in zip(*sides, strict=True)]
                for sides in ((other, own), (own, other))
            )
            with emitter.when([is_upper]):
                joined = self.combined(other, _at(befores, at), at) if done else other
                self.assign(_at(befores, at), _chosen([_is_any(at, done)] * bool(done), joined, other))
            has_upper = self.inside({**at, **dict.fromkeys(done, 0), bit: 1})
            self.assign(own, _chosen(has_upper, self.combined(lower, upper, at), lower))


def _at(tiles: Sequence[Tile], position: Position) -> list[str]:
    return [tile.at(position) for tile in tiles]


def _is_any(position: Position, bits: Sequence[Bit]) -> str:
    return f"({gather(position[bit] for bit in bits)} != 0)"


def _chosen(conditions: list[str], then: Sequence[str], otherwise: Sequence[str]) -> list[str]:
    pairs = zip(then, otherwise, strict=True)
    return [f"({all_of(conditions)} ? {x} : {y})" if conditions else x for x, y in pairs]
