"""Writes the launches of a split: one for each stage of partial results, and one that finishes the program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.analysis import ShiftedSum
from tilewheel.ir import Axis, Block, Builder, Dot, Loop, Node, Reduce, Scan, Term, Value, call
from tilewheel.passes.across.folds import continued
from tilewheel.passes.split import partials
from tilewheel.passes.split.chains import Chain
from tilewheel.passes.split.cost import CELLS_WORTH_A_LAUNCH, Cut
from tilewheel.passes.steps import make_launch

Rooms = dict[Node, list[partials.Room]]
"""For each partial result of each unit."""
Carried = dict[Node, Sequence[Value]]


def split_steps(host: Builder, chain: Chain, cut: Cut) -> None:
    rooms: Rooms = {}
    for stage in (*sorted(set(chain.stages.values())), None):
        host.emit(_Writer(host, chain, cut, rooms, stage).launch())


def _grouped(values: Iterable[Value], like: Carried) -> Carried:
    each = iter(values)
    return {unit: [next(each) for _ in own] for unit, own in like.items()}


def _flat(carried: Carried) -> list[Value]:
    return [value for own in carried.values() for value in own]


def _without_stores(block: Block) -> Block:
    return tuple(ir.map_blocks(node, _without_stores) for node in block if not isinstance(node, ir.Store))


class _Writer:
    """With no `stage`, for the last launch."""

    def __init__(self, host: Builder, chain: Chain, cut: Cut, rooms: Rooms, stage: int | None) -> None:
        self.host, self.chain, self.cut, self.rooms, self.stage = host, chain, cut, rooms, stage
        self.program, self.body = chain.program, chain.program.grid.body
        self.new = new = Builder(self.program.grid.location)
        self.copy = ir.Clone()
        self.zero, one = new.const(0), new.const(1)
        self.prelude = (*self.program.prelude, *new.nodes)
        new.nodes.clear()
        self.part = new.variable("part", ir.i32)
        self.is_parted = stage is not None or bool(chain.spread)
        self.parts = (ir.Range(self.part, self.zero, cut.count, one),) if self.is_parted else ()
        start = self.zero if ir.constant(chain.start) == 0 else chain.start
        if self.is_parted:
            # The maximum changes nothing, and shows a backend that the part's indices are in range.
            self.start = new.map("maximum", self.part * cut.granules * cut.granule + start, start, name="part_start")
            self.stop = new.map("minimum", self.start + cut.granules * cut.granule, chain.stop, name="part_stop")
        self.prefixes: dict[Node, Sequence[Value]] = {}
        """For each scan, the total of the parts before this one."""

    def launch(self) -> ir.Launch:
        missing: set[object] = set()
        """What this launch cannot have yet."""
        dependence = analysis.Dependence(self.program)
        due = [unit for unit, stage in self.chain.stages.items() if stage == self.stage]
        for node in self.body:
            stage = self.chain.stages.get(node)
            if self.stage is not None and stage is not None and stage >= self.stage:
                missing |= dependence.on(ir.results(node))
                if node in due and isinstance(node, Loop):
                    self.run_part(node)
            elif stage is not None or node in self.chain.spread:
                self.finish(node)
            elif not self.chain.along(node) and missing.isdisjoint(v for n in ir.walk([node]) for v in ir.inputs(n)):
                self.plain(node)
            else:
                missing |= set() if self.chain.along(node) else dependence.on(ir.results(node))
        self.reduce_part([unit for unit in due if isinstance(unit, Value)])
        levels, typical = (*self.parts, *self.program.grid.levels), self.cut.typical_instances[self.is_parted]
        grid = replace(self.program.grid, levels=levels, body=tuple(self.new.nodes), typical=typical)
        # An Exclusive operand is cleared by the launch that takes it.
        keeps = ir.exclusive_operands(self.program) if self.stage is None else ()
        return make_launch(self.program, self.narrowed(grid), self.prelude, keeps=keeps)

    def narrowed(self, grid: ir.Grid) -> ir.Grid:
        """Rows are few here, so a tile of several would leave most of its lanes idle. An innermost chain is long."""
        rows = [each.axis for each in grid.levels if isinstance(each, ir.Tiles) and not each.axis.size]
        rows *= self.cut.has_few_rows and not (self.cut.has_products and ir.nodes_of([grid], Dot))
        loops = [loop for loop in ir.nodes_of([grid], Loop) if self.is_parted and not ir.nodes_of(loop.body, Loop)]
        long = [x.over.axis for x in loops if isinstance(x.over, ir.Tiles) and x.over.start is self.start]
        if self.cut.is_wide:
            size, typical = 1, 1
        elif any(isinstance(x.over, ir.Range) for x in loops):
            size, typical = 1, None
        else:
            # A CPU takes one row at a time by itself, or all of them if they turn out to lie side by side.
            size, typical = None, 1
        axes = {axis: replace(axis, size=size, typical=typical) for axis in rows if axis not in self.cut.dense}
        is_last = self.cut.is_wide and not self.chain.spread and self.stage == max(self.chain.stages.values())
        axes |= {axis: replace(axis, typical=CELLS_WORTH_A_LAUNCH, is_last_pass=is_last) for axis in long}
        copy = ir.Clone(axes).node(grid)
        assert isinstance(copy, ir.Grid)
        return copy

    def plain(self, node: Node) -> None:
        """Every part works out its values, and in the last launch the first does its stores."""
        new, has_stores = self.new, bool(ir.nodes_of([node], ir.Store))
        if self.stage is None and not (has_stores and self.is_parted):
            new.emit(self.copy.node(node))
            return
        if self.stage is None:
            new.branch(call("eq", self.part, 0), lambda: new.nodes.append(ir.Clone(self.copy.copies).node(node)))
        new.nodes.extend(map(self.copy.node, _without_stores((node,))))

    def over_part(self, loop: Loop) -> Loop:
        copy = self.copy.node(loop)
        assert isinstance(copy, Loop) and isinstance(copy.over, ir.Tiles | ir.Range)
        return replace(copy, over=replace(copy.over, start=self.start, stop=self.stop))

    def run_part(self, loop: Loop) -> None:
        (kept,) = _without_stores((loop,)) if loop in self.chain.spread else (loop,)
        assert isinstance(kept, Loop)
        fresh = self.new.emit(partials.starting_afresh(self.new, self.over_part(kept), loop, self.chain))
        self.keep(loop, ir.results(fresh))

    def keep(self, unit: Node, values: Sequence[Value]) -> None:
        levels, dims = self.program.grid.levels, self.program.dims
        ends_narrow = self.cut.has_products and all(analysis.ends_narrow(self.program, x) for x in ir.results(unit))
        for value in values:
            # The parts lie side by side, unless the result's own cells do.
            is_dense = any(axis in self.cut.dense or axis.extent for axis in value.axes)
            room = partials.Room.allocate(self.host, value, levels, self.cut.count, is_dense, dims, ends_narrow)
            room.save(self.new, self.part, value)
            self.rooms.setdefault(unit, []).append(room)

    def loaders(self, unit: Node) -> list[partials.Loader]:
        return [functools.partial(room.load, self.new) for room in self.rooms[unit]]

    def tiles(self) -> ir.Tiles:
        assert self.chain.axis is not None
        return ir.Tiles(Axis(self.chain.axis.name, self.chain.axis.order), self.start, self.stop)

    def sliced(self, level: ir.Tiles, needed: Iterable[Value], carried: Carried | None = None) -> ir.Clone:
        """Makes what is `needed` along the axis for one tile. Each scan goes on from what is `carried`."""
        copy, new = ir.Clone({**self.copy.copies, self.chain.axis: level.axis}), self.new
        wanted = set(needed)
        row = [node for node in self.body if isinstance(node, Value) and self.chain.along(node)]
        for node in reversed(row):
            wanted |= set(ir.inputs(node)) if node in wanted else set()
        for node in (node for node in row if node in wanted):
            own = new.emit(copy.node(node))
            if carried and node in carried and isinstance(own, Scan):
                copy.copies[node] = new.value(carried[node][0] + own)
                carried[node] = self.go_on(own, carried[node])
            elif carried and node in carried and isinstance(own, ir.Fold):
                is_later = new.index(level.axis, "start") > 0
                copy.copies[node] = continued(new, own, carried[node], is_later, is_scan=True)[own.pick]
                carried[node] = continued(new, own, carried[node], is_later, is_scan=False)
        return copy

    def reduce_part(self, units: Sequence[Value]) -> None:
        """The units of this stage that are no loops share one."""
        if not units:
            return
        shifted = self.chain.shifted
        starts: Carried = {unit: self.starts(unit) for unit in units}

        def step(*carries: Value) -> list[Term]:
            plain, before = [unit for unit in units if unit not in shifted], _grouped(carries, starts)
            weights = (shifted[unit].weight for unit in units if unit in shifted)
            copy = self.sliced(level, [*(value for unit in plain for value in ir.inputs(unit)), *filter(None, weights)])
            after = {unit: self.go_on(copy.node(unit), before[unit]) for unit in plain}
            for unit in (unit for unit in units if unit in shifted):
                found = shifted[unit]
                peaks = before[found.peak][0], after[found.peak][0]
                after[unit] = [self.sum_shifted(found, before[unit][0], copy, level.axis, *peaks)]
            return [term for unit in units for term in after[unit]]

        results = self.new.loop(level := self.tiles(), _flat(starts), step)
        for unit, values in _grouped(results, starts).items():
            self.keep(unit, values)

    def starts(self, unit: Value) -> list[Value]:
        like = self.new.variable(
            unit.name, unit.dtype, tuple(axis for axis in unit.axes if axis is not self.chain.axis)
        )
        if isinstance(unit, ir.Fold):
            return [self.new.const(0, source.dtype, like.axes) for source in unit.sources]
        if not isinstance(unit, Reduce):
            return [partials.identity(self.new, "add", like)]
        row = ir.REDUCTIONS[unit.op]
        best = partials.identity(self.new, row.combine, replace(like, dtype=unit.source.dtype))
        return [best, self.new.const(-1, ir.i32, like.axes)] if row.result else [best]

    def go_on(self, unit: Node, carries: Sequence[Value]) -> list[Value]:
        """The carries after one more tile, for which `unit` has been copied."""
        new, total = self.new, carries[0]
        if isinstance(unit, Dot):
            return [new.emit(replace(unit, addend=total))]
        if isinstance(unit, Scan):
            return [new.value(total + new.reduce("sum", unit.source, unit.over))]
        if isinstance(unit, ir.Fold):
            return continued(new, unit, carries, new.index(unit.over, "start") > self.start, is_scan=False)
        assert isinstance(unit, Reduce)
        row = ir.REDUCTIONS[unit.op]
        joined = new.map(row.combine, total, new.reduce(unit.op.removeprefix("arg"), unit.source, *unit.over))
        if row.result is None:
            return [joined]
        improves = (carries[1] < 0) | (call("eq", total, total) & call("ne", joined, total))
        return [joined, new.map("where", improves, new.emit(unit), carries[1])]

    def sum_shifted(
        self, found: ShiftedSum, total: Value, copy: ir.Clone, axis: Axis, old: Value, peak: Value
    ) -> Value:
        """The sum after one more tile, shifted by the peak so far."""
        new, times, least = self.new, found.exponential.scale.times, total.dtype.min
        shift = new.map("maximum", peak, least)
        fade = call("exp", times(call("maximum", old, least) - shift))
        terms = call("exp", times(copy(found.peak.source) - shift))
        return new.value(total * fade + new.reduce("sum", terms * copy(found.weight) if found.weight else terms, axis))

    def finish(self, node: Node) -> None:
        """Combines a unit's partial results, and in the last launch runs this part's share of what is spread."""
        new, count, is_last = self.new, self.cut.count, self.stage is None
        if isinstance(node, Loop):
            combine = functools.partial(
                partials.combine_carries, new, node, self.chain, self.loaders(node) if node.carries else ()
            )
            if is_last and node in self.chain.spread:
                before, loop = combine(self.part, self.copy), self.over_part(node)
                carries = (replace(c, initial=before[own]) for c, own in zip(loop.carries, node.carries, strict=True))
                new.emit(replace(loop, carries=tuple(carries)))
            self.copy.copies |= {carry.result: value for carry, value in combine(count, self.copy).items()}
        elif isinstance(node, Scan):
            if is_last:
                self.prefixes[node] = [
                    partials.fold(new, "add", self.starts(node)[0], self.part, self.loaders(node)[0])
                ]
        elif isinstance(node, ir.Fold):
            if not node.is_scan:
                self.copy.copies[node] = self.folded(node, count)[node.pick]
            elif is_last:
                self.prefixes[node] = self.folded(node, self.part)
        elif isinstance(node, Value):
            self.copy.copies[node] = self.combined(node)
        elif is_last and node is (stores := [each for each in self.chain.spread if isinstance(each, ir.Store)])[-1]:
            self.store_part(stores)

    def folded(self, unit: ir.Fold, count: Value) -> Sequence[Value]:
        """The totals of the first `count` parts, combined."""
        new, axis = self.new, partials.parts_axis()

        def step(*before: Value) -> list[Value]:
            args = *(load(new.index(axis)) for load in self.loaders(unit)), *self.copy(unit.shared)
            parts = replace(unit, args=args, over=axis)
            return continued(new, parts, before, new.index(axis, "start") > 0, is_scan=False)

        return new.loop(ir.Tiles(axis, self.zero, count), self.starts(unit), step)

    def combined(self, unit: Value) -> Value:
        new, count, (load, *others) = self.new, self.cut.count, self.loaders(unit)
        if isinstance(unit, Dot):
            return partials.fold(
                new, "add", self.copy(unit.addend) if unit.addend else self.starts(unit)[0], count, load
            )
        assert isinstance(unit, Reduce)
        if found := self.chain.shifted.get(unit):
            (peaks,), shift = self.loaders(found.peak), self.copy(found.exponential.shift).to(unit.dtype)

            def term(parts: Value) -> Term:
                gap = call("maximum", peaks(parts), unit.dtype.min) - shift
                return load(parts) * call("exp", found.exponential.scale.times(gap))

            return partials.fold(new, "add", self.starts(unit)[0], count, term)
        total = partials.fold(new, ir.REDUCTIONS[unit.op].combine, self.starts(unit)[0], count, load)
        return others[0](partials.first_with(new, total, count, load)) if others else total

    def store_part(self, stores: Sequence[ir.Store]) -> None:
        level = self.tiles()

        def step(*sums: Value) -> list[Value]:
            carried = _grouped(sums, self.prefixes)
            copy = self.sliced(level, (value for store in stores for value in ir.inputs(store)), carried)
            self.new.nodes.extend(map(copy.node, stores))
            return _flat(carried)

        self.new.loop(level, _flat(self.prefixes), step)
