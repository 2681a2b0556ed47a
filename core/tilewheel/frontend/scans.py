"""Scans and reductions by any associative function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.frontend.across import one_axis
from tilewheel.frontend.structures import are_alike, leaves, with_leaves
from tilewheel.frontend.values import Values, describe
from tilewheel.ir import Axis, Value
from tilewheel.passes.across.folds import doubled
from tilewheel.passes.across.positions import Line, at, mirrored


class Scanner:
    """An elementwise function becomes `Fold`s. Any other, such as a product of matrices, is written out as a loop."""

    def __init__(
        self, values: Values, combine: Callable[[object, object], object], value: object, over: object, reverse: bool
    ) -> None:
        self.values, self.new, self.combine, self.like, self.reverse = values, values.builder, combine, value, reverse
        items = [values.value(leaf) for leaf in leaves(value)]
        self.axis = one_axis(values, ir.union_axes(items), () if over is None else (over,), "combine")
        # Each item takes the dtype and axes that combining gives it.
        while True:
            with self.new.inside():
                results = self.combined(items, items)
            grown = [
                self.new.broadcast(self.new.cast(item, values.shared_dtype((item, other))), (self.axis, *other.axes))
                for item, other in zip(items, results, strict=True)
            ]
            if all(map(lambda x, y: (x.dtype, x.axes) == (y.dtype, y.axes), grown, items)):
                break
            items = grown
        self.items, self.line = self.in_order(items), Line(self.new, self.axis)

    def in_order(self, items: list[Value]) -> list[Value]:
        return [mirrored(self.new, item, self.axis) for item in items] if self.reverse else items

    def combined(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        result = self.combine(*(with_leaves(self.like, iter(side)) for side in (earlier, later)))
        if not are_alike(result, self.like):
            shape = f"a tuple like its arguments, of {len(self.like)}" if isinstance(self.like, tuple) else "one value"
            given = f"a tuple of {len(result)}" if isinstance(result, tuple) else describe(result)
            raise KernelError(f"`combine` must give {shape}, and gives {given}")
        return [self.values.value(leaf) for leaf in leaves(result)]

    def scan(self) -> object:
        return with_leaves(self.like, iter(self.in_order(self.folds(is_scan=True) or self.written_out())))

    def reduce(self, identity: ir.Number | None = None) -> object:
        new, axis, length = self.new, self.axis, self.line.length
        totals = self.folds(is_scan=False) or [at(new, item, axis, length - 1) for item in self.written_out()]
        if axis.extent and identity is None:
            new.check(length > 0, f"`reduce` has nothing to combine, since {axis} is 0", "ValueError")
        elif axis.extent and identity is not None:
            totals = [new.map("where", length > 0, total, identity) for total in totals]
        return with_leaves(self.like, iter(totals))

    def written_out(self) -> list[Value]:
        scanned = list(map(self.new.copy, doubled(self.new, self.items, self.axis, self.combined)))
        self.new.origins |= dict.fromkeys(scanned, (self.axis,))
        return scanned

    def folds(self, is_scan: bool) -> list[Value] | None:
        new, items = self.new, self.items
        # Such an item may yet become f64, which the block of a `Fold` could not follow.
        if self.values.has_f64 and any(item.dtype is ir.f32 for item in items):
            return None
        earlier, later = ([new.variable(name, x.dtype, x.axes) for x in items] for name in ("earlier", "later"))
        with new.inside() as scope:
            results = [new.cast(x, item.dtype) for x, item in zip(self.combined(earlier, later), items, strict=True)]
        own, body, ahead = set[Value]((*earlier, *later)), list[ir.Map](), list[ir.Node]()
        for node in scope.nodes:
            if not isinstance(node, Value) or isinstance(node, ir.Atomic) or self.is_out_of_place(node, own):
                return None
            if isinstance(node, ir.Map) and not own.isdisjoint(node.args):
                own.add(node)
                body.append(node)
            else:
                ahead.append(node)
        if any(self.axis in value.axes for value in {*results, *(x for node in body for x in node.args)} - own):
            return None
        new.nodes.extend(ahead)
        families: dict[tuple[Axis, ...], tuple[ir.Combine, tuple[Value, ...], list[int]]] = {}
        for axes in dict.fromkeys(item.axes for item in items):
            # An item is made only of those that have no other axes.
            places = [place for place, item in enumerate(items) if {*item.axes} <= {*axes}]
            sides, ends = [side[place] for side in (earlier, later) for place in places], [results[p] for p in places]
            combine, shared = _closed(sides, ir.needed(tuple(body), ends), ends)
            families[axes] = combine, (*(items[place] for place in places), *shared), places
        return [
            new.fold(combine, args, self.axis, places.index(place), is_scan)
            for place, (combine, args, places) in enumerate(families[item.axes] for item in items)
        ]

    def is_out_of_place(self, node: Value, own: set[Value]) -> bool:
        """Whether it reads the function's arguments, and cannot stand in the block of a `Fold`."""
        if own.isdisjoint(ir.inputs(node)):
            return False
        return not isinstance(node, ir.Map) or (self.values.has_f64 and node.dtype is ir.f32)


def _closed(sides: Sequence[Value], body: ir.Block, results: Sequence[Value]) -> tuple[ir.Combine, list[Value]]:
    """The same function of scalars, and the values from outside that it reads."""
    read = dict.fromkeys([*(value for node in body for value in ir.inputs(node)), *results])
    outer = [value for value in read if value not in sides and value not in body]
    new, shared = ir.Builder(results[0].location), [value for value in outer if ir.constant(value) is None]
    parameters = tuple(new.variable(value.name, value.dtype) for value in (*sides, *shared))
    scalars: dict[Value, Value] = dict(zip((*sides, *shared), parameters, strict=True))
    scalars |= {value: new.const(ir.constant(value) or 0, value.dtype) for value in outer if value not in shared}
    for node in ir.nodes_of(body, ir.Map):
        args = tuple(scalars[arg] for arg in node.args)
        is_copy = node.op in ("broadcast", "cast") and args[0].dtype is node.dtype
        scalars[node] = args[0] if is_copy else new.emit(replace(node, args=args, axes=()))
    block = tuple(node for node in new.nodes if isinstance(node, ir.Const | ir.Map))
    return ir.Combine(parameters, block, tuple(scalars[result] for result in results)), shared
