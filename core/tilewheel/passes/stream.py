"""Turns axes that are too long for registers into loops over tiles, recomputing what each loop needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Atomic, Axis, Block, Dot, Load, Map, Node, Reduce, Scan, Store, Value, call
from tilewheel.passes.rerun import Retiling, can_rerun, without_axis
from tilewheel.passes.roll import roll_chains
from tilewheel.passes.simplify import remove_dead_code
from tilewheel.passes.stream_folds import (
    Carrier,
    Chain,
    Scope,
    continue_fold,
    continue_reduction,
    continue_scan,
    continue_shift,
    continue_shifted_sum,
)

LONGEST_BESIDE_DOTS = 256
_MOST_TOGETHER = 8
"""Reductions that share one loop."""
_MOST_NESTED = 2
"""Loops over one axis, each inside the last. Every further one multiplies both the code and its running time."""


class _MustHold(Exception):
    """Values along these axes cannot be computed a second time."""

    def __init__(self, axes: Iterable[Axis]) -> None:
        self.axes = set(axes)


def stream_axes(program: ir.Program, axes: Collection[Axis], reruns: bool = False) -> tuple[ir.Program, set[Axis]]:
    """A program with no values along `axes`, apart from those axes, also returned, that have to be held whole.

    With `reruns`, what loops and branches give is computed again too, where it can be.
    """
    held: set[Axis] = set()
    while remaining := set(axes) - held:
        rolled = roll_chains(program, remaining)
        try:
            body = _Streamer(rolled, remaining, reruns).block(rolled.grid.body)
        except _MustHold as refusal:
            # Holding a fixed axis limits no call, and may be enough for the others to be streamed.
            held |= {axis for axis in refusal.axes if axis.size is not None} or refusal.axes
        else:
            return remove_dead_code(replace(program, grid=replace(program.grid, body=body))), held
    return program, held


def tile_shapes(program: ir.Program) -> list[tuple[Axis, ...]]:
    return list(dict.fromkeys(node.axes for node in ir.nodes_of(program, ir.Value)))


def unbounded_axes(program: ir.Program) -> list[Axis]:
    """The whole axes whose extents arrive at the launch."""
    axes = dict.fromkeys(axis for shape in tile_shapes(program) for axis in shape)
    return [axis for axis in axes if axis.extent and axis.size is None]


def longest_held(program: ir.Program, held: set[Axis], most: int) -> int:
    """The limit on each of these axes, if a tile may have `most` elements. Dots leave room for few."""
    if ir.nodes_of(program, Dot):
        return LONGEST_BESIDE_DOTS
    together = max(len(held.intersection(shape)) for shape in [(), *tile_shapes(program)])
    return 1 << (most.bit_length() - 1) // max(together, 1)


def _same_cells(first: Load | Store, second: Load | Store) -> bool:
    """Whether two accesses meet only at equal positions, so that they can go tile by tile together."""
    one, other = analysis.classify(first), analysis.classify(second)
    return one.kind is analysis.AccessKind.TENSOR and one == other


def _tile_axes(chain: Chain) -> dict[Axis, Axis]:
    """For each axis that the chain streams, the tile axis in its place."""
    return {scope.axis: scope.level.axis for scope in chain if scope.axis and scope.level}


class _Streamer:
    def __init__(self, program: ir.Program, axes: set[Axis], reruns: bool) -> None:
        self.axes, self.reruns = axes, reruns
        self.users = ir.users(program)
        self.places = {value: place for place, node in enumerate(ir.walk(program)) for value in ir.results(node)}
        self.scanned = {node.over for node in ir.walk(program) if isinstance(node, Scan | ir.Fold)}
        accesses = [node for node in ir.walk(program) if isinstance(node, Load | Store)]
        self.streamed_memories = {node.memory for node in accesses if self.long(node.indices)}
        self.shifted_sums = {found.total: found for found in analysis.shifted_sums(program)}
        self.unscaled: dict[Value, tuple[analysis.ShiftedSum, Value, Value, ir.Tiles]] = {}
        """For a sum that was found beside its maximum: the shift that it used, what it came to, and the loop."""
        self.later: dict[Value, list[Reduce]] = {}
        """For each reduction, the next ones of its block."""
        self.replaced: dict[Value, Value] = {}
        self.writes: Counter[ir.Memory] = Counter()
        self.writes_before: dict[Load, int] = {}
        self.reread: list[Load] = []
        self.regions: dict[Value, ir.Loop | ir.If] = {}
        """For each streamed result of a loop or a branch, what to run again."""

    def long(self, values: Iterable[Value]) -> list[Axis]:
        """Their streamed axes in the order of nesting. A running sum is carried by the innermost loop."""
        return sorted((axis for axis in ir.union_axes(values) if axis in self.axes), key=self.scanned.__contains__)

    def block(self, block: Block) -> Block:
        outside, folds = Scope([]), [node for node in block if isinstance(node, Reduce)]
        self.later |= {node: folds[place + 1 : place + _MOST_TOGETHER] for place, node in enumerate(folds)}
        # Stores wait as long as they can: what they overwrite may have to be read again, and they can share a loop.
        waiting: list[Store] = []
        for node in block:
            if waiting and not self.may_pass(node, waiting):
                self.effects(waiting, outside)
                waiting = []
            if isinstance(node, Store) and self.long(node.indices):
                waiting.append(node)
            else:
                self.node(node, outside)
        if waiting:
            self.effects(waiting, outside)
        return tuple(outside.nodes)

    def may_pass(self, node: Node, waiting: list[Store]) -> bool:
        if isinstance(node, Store) and not self.long(node.indices):
            return node.memory not in self.streamed_memories
        if isinstance(node, Store):
            clashes = any(store.memory is node.memory and not _same_cells(store, node) for store in waiting)
            return self.long(node.indices) == self.long(waiting[0].indices) and not clashes
        return not any(
            isinstance(inner, Store | Atomic | ir.Fence)
            or (isinstance(inner, Load) and inner.memory in ir.written(waiting))
            for inner in ir.walk([node])
        )

    def node(self, node: Node, outside: Scope) -> None:
        if isinstance(node, ir.Loop | ir.If):
            if long := self.long(ir.results(node)):
                if not (self.reruns and can_rerun(node, self.axes)):
                    raise _MustHold(long)
                self.put_off(node, long[0], outside)
                return
            if isinstance(node, ir.Loop):
                self.writes.update(ir.written(node.body))
                node = replace(node, body=self.block(node.body))
            else:
                node = replace(node, then=self.block(node.then), otherwise=self.block(node.otherwise))
            outside.nodes.append(ir.substitute(node, self.replaced))
        elif isinstance(node, Atomic | ir.Print) and (long := self.long(ir.inputs(node))):
            if isinstance(node, Atomic) and self.users[node]:
                raise _MustHold(long)
            self.effects([node], outside)
        elif not isinstance(node, Value):
            outside.nodes.append(ir.substitute(node, self.replaced))
            self.writes.update(ir.written([node]))
        elif not self.long([node]):
            self.replaced[node] = self.replaced.get(node) or self.compute(node, (outside,))
            self.writes.update(ir.written([node]))
        elif isinstance(node, Load):
            self.writes_before[node] = self.writes[node.memory]

    def put_off(self, region: ir.Loop | ir.If, axis: Axis, outside: Scope) -> None:
        """Runs a region for its results that lack `axis`, and leaves the others to the loops that need them."""
        outside.nodes.append(without_axis(region, axis, self.replaced))
        self.regions |= {result: region for result in ir.results(region) if axis in result.axes}

    def rerun(self, result: Value, chain: Chain) -> Value:
        """The result of a region that was put off, for the current tile."""
        scope, region = chain[-1], self.regions[result]
        copy = Retiling(_tile_axes(chain[-1:]), {value: self.copy(value, chain) for value in self.sources(result)})
        scope.nodes.append(copy.node(region))
        scope.copies.update({each: copy(each) for each in ir.results(region) if each in self.regions})
        return scope.copies[result]

    def effects(self, nodes: Sequence[Node], outside: Scope) -> None:
        self.reread = []
        chain: Chain = (outside,)
        for axis in self.long(ir.inputs(nodes[0])):
            chain = self.open(axis, chain, nodes[0])
        chain[-1].nodes.extend([self.rebuilt(node, chain) for node in nodes])
        while len(chain) > 1:
            chain = self.close(chain, nodes[0])
        for load in self.reread:
            for node in nodes:
                if load.memory in ir.written([node]) and not (isinstance(node, Store) and _same_cells(load, node)):
                    raise _MustHold(self.long([load]))
        self.writes.update(ir.written(nodes))

    def open(self, axis: Axis, chain: Chain, user: Node) -> Chain:
        if sum(scope.axis is axis for scope in chain) == _MOST_NESTED:
            raise _MustHold([axis])
        new, tile = chain[-1].builder(user.location), Axis(axis.name, axis.order)
        if axis.extent is None:
            level = ir.Tiles(tile, new.index(axis, "start"), new.index(axis, "stop"), axis)
        else:
            level = ir.Tiles(tile, new.const(0), axis.extent)
        return (*chain, Scope([], axis, level))

    def close(self, chain: Chain, user: Node) -> Chain:
        scope = chain[-1]
        assert scope.level
        chain[-2].nodes.append(ir.Loop(scope.level, tuple(scope.carries), tuple(scope.nodes), location=user.location))
        return chain[:-1]

    def copy(self, value: Value, chain: Chain) -> Value:
        """`value` for the current tiles, computed in the outermost loop that has them all."""
        long = self.long([value])
        if not long:
            return self.replaced.get(value, value)
        depth = max(place for place, scope in enumerate(chain) if scope.axis in long)
        scope = chain[depth]
        if value not in scope.copies:
            if isinstance(value, Load) and value.memory.mode is not ir.Mode.IN:
                if self.writes_before[value] != self.writes[value.memory]:
                    raise _MustHold(long)
                self.reread.append(value)
            for earlier in (*self.arithmetic_before(value, scope), value):
                scope.copies[earlier] = scope.copies.get(earlier) or self.compute(earlier, chain[: depth + 1])
        return scope.copies[value]

    def arithmetic_before(self, value: Value, scope: Scope) -> list[Value]:
        """The maps and regions' results like `value` that lead to it, in order.

        Unrolled kernels hold chains too long for recursion.
        """
        found, pending = {value}, [value]
        while pending:
            args = [arg for arg in self.sources(pending.pop()) if arg.axes == value.axes and arg not in scope.copies]
            fresh = [arg for arg in args if (isinstance(arg, Map) or arg in self.regions) and arg not in found]
            pending += dict.fromkeys(fresh)
            found.update(fresh)
        return sorted(found - {value}, key=self.places.__getitem__)

    def sources(self, value: Value) -> Sequence[Value]:
        """What it is computed from; for a region's result, all that the region reads from outside."""
        if value not in self.regions:
            return ir.inputs(value)
        nodes = list(ir.walk([self.regions[value]]))
        own = {each for node in nodes for each in (*ir.results(node), *ir.bound_inside(node))}
        return [arg for node in nodes for arg in ir.inputs(node) if arg not in own]

    def rebuilt(self, node: Node, chain: Chain) -> Node:
        return Retiling(_tile_axes(chain), {value: self.copy(value, chain) for value in ir.inputs(node)}).node(node)

    def compute(self, value: Value, chain: Chain) -> Value:
        if value in self.regions:
            return self.rerun(value, chain)
        if value in self.unscaled:
            return self.rescaled(*self.unscaled[value], chain[0])
        if isinstance(value, ir.Take | ir.Sort) and (held := self.axes.intersection(ir.crossed(value))):
            raise _MustHold(held)
        removed = [axis for axis in ir.crossed(value) if axis not in value.axes]
        if long := sorted(self.axes.intersection(removed), key=lambda axis: (axis in self.scanned, axis.order)):
            assert isinstance(value, Reduce | Dot | ir.Fold)
            return self.fold(value, long, chain)
        if not ir.inputs(value) and not self.long([value]):
            chain[-1].nodes.append(value)
            return value
        copy = self.rebuilt(value, chain) if len(chain) > 1 else ir.substitute(value, self.replaced)
        assert isinstance(copy, Value)
        chain[-1].nodes.append(copy)
        if isinstance(value, Scan | ir.Fold) and value.over in self.axes:
            if chain[-1].axis is not value.over:
                raise _MustHold([value.over])
            assert isinstance(copy, Scan | ir.Fold)
            return continue_scan(copy, chain) if isinstance(copy, Scan) else continue_fold(copy, chain)
        return copy

    def fold(self, value: Reduce | Dot | ir.Fold, long: list[Axis], chain: Chain) -> Value:
        """A loop over the first of `long` that carries the result so far."""
        axes = tuple(_tile_axes(chain).get(axis, axis) for axis in value.axes)
        addend = self.copy(value.addend, chain) if isinstance(value, Dot) and value.addend else None
        beside = self.companions(value, chain[0]) if isinstance(value, Reduce) and len(long) == len(chain) == 1 else []
        inner = self.open(long[0], chain, value)
        carrier = Carrier(inner, value, axes)
        if isinstance(value, Dot):
            total = carrier.start(addend or 0, value.dtype)
            product = self.rebuilt(replace(value, addend=None), inner)
            assert isinstance(product, Dot)
            result = carrier.finish(total, carrier.new.emit(replace(product, addend=total)))
        elif isinstance(value, ir.Fold):
            part = self.rebuilt(value, inner)
            assert isinstance(part, ir.Fold)
            result = continue_fold(part, inner)
        elif long[1:]:
            result = continue_reduction(self.fold(value, long[1:], inner), value.op, carrier)
        else:
            result = self.reduce(value, beside, inner, carrier)
        self.close(inner, value)
        return result

    def reduce(self, value: Reduce, beside: list[Reduce], chain: Chain, carrier: Carrier) -> Value:
        part, level = carrier.new.emit(self.rebuilt(value, chain)), chain[-1].level
        assert isinstance(part, Reduce) and level
        sums = {other: found for other in beside if (found := self.shifted_by(value, other))}
        for other in (other for other in beside if other not in sums):
            self.replaced[other] = self.reduce(other, [], chain, Carrier(chain, other, other.axes))
        if sums:
            shift = continue_shift(part, carrier)
        for other, found in sums.items():
            weight, own = self.copy(found.weight, chain) if found.weight else None, Carrier(chain, other, other.axes)
            total = continue_shifted_sum(part, shift, self.scale(found), weight, own)
            self.unscaled[other] = found, shift.last, total, level
        return continue_reduction(part, value.op, carrier)

    def shifted_by(self, peak: Reduce, total: Reduce) -> analysis.ShiftedSum | None:
        found = self.shifted_sums.get(total)
        return found if found and found.peak is peak and total.dtype is peak.dtype else None

    def scale(self, found: analysis.ShiftedSum) -> analysis.Scale:
        scale = found.exponential.scale
        factors, divisors = (
            tuple(self.replaced.get(value, value) for value in values) for values in (scale.factors, scale.divisors)
        )
        return analysis.Scale(scale.number, factors, divisors)

    def rescaled(self, found: analysis.ShiftedSum, used: Value, total: Value, level: ir.Tiles, scope: Scope) -> Value:
        """The sum with the author's shift in place of the one that was used."""
        new, shift = scope.builder(total.location), self.copy(found.exponential.shift, (scope,))
        factor = call("exp", self.scale(found).times(used - new.cast(shift, used.dtype)))
        return new.map("where", level.start < level.stop, total * factor, 0, name=found.total.name)

    def companions(self, first: Reduce, outside: Scope) -> list[Reduce]:
        """The later reductions that can share the loop of `first`. What they need from outside it is made now."""
        together, peaks = [], {found.peak for found in self.shifted_sums.values()}
        for other in self.later[first]:
            found = self.shifted_by(first, other)
            # A weight may have axes of its own, as attention's values do.
            fits = other.axes == first.axes or (found and set(other.axes) > set(first.axes) and not self.long([other]))
            if other.over != first.over or not fits or other in self.replaced or other in self.unscaled:
                continue
            needs: Sequence[Value] = [other.source]
            if found:
                needs = [*found.exponential.scale.values, *([found.weight] if found.weight else [])]
                if any(need.dtype is not first.dtype for need in needs):
                    continue
            elif other in peaks:
                continue
            if (ahead := self.pure_after(first, needs)) is not None:
                together.append(other)
                for value in ahead:
                    self.node(value, outside)
        return together

    def pure_after(self, first: Value, needs: Sequence[Value]) -> list[Value] | None:
        """What `needs` are made of from `first` on, in order. None unless all of that could as well come before it."""
        found, pending = set(), list(needs)
        while pending:
            value = pending.pop()
            if value not in found and self.places.get(value, -1) >= self.places[first]:
                if not analysis.is_pure(value):
                    return None
                found.add(value)
                pending += ir.inputs(value)
        return sorted(found, key=self.places.__getitem__)
