"""A `Fold` as loops. Neighbours in memory are combined by doubling, in chunks. Other axes are walked in turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis, Builder, Fold, Term, Value, call
from tilewheel.passes.across.positions import Line, at
from tilewheel.passes.across.rooms import Rooms

Items = Sequence[Value]
Function = Callable[[Items, Items], Items]

_CHUNK = 256
_STEPS_OF_A_TILE = 8


def _function(new: Builder, fold: Fold) -> Function:
    return lambda earlier, later: new.combined(fold.combine, (*earlier, *later, *fold.shared))


def _joined(new: Builder, combine: Function, is_due: Term, earlier: Items, later: Items) -> list[Value]:
    pairs = zip(combine(earlier, later), later, strict=True)
    return [new.map("where", is_due, new.cast(both, own.dtype), own) for both, own in pairs]


def continued(new: Builder, fold: Fold, before: Items, is_later: Term, is_scan: bool) -> list[Value]:
    """All the items of a fold over one tile. If that `is_later` than the first, they go on from `before`."""
    own = [new.fold(*fold.family, pick, is_scan) for pick in range(len(before))]
    return _joined(new, _function(new, fold), is_later, before, own)


def total_as_take(new: Builder, fold: Fold) -> Value:
    """The last element of its scan."""
    length = Line(new, fold.over).length
    return new.take(new.fold(*fold.family, fold.pick, is_scan=True), fold.over, length - 1)


def doubled(new: Builder, items: Items, axis: Axis, combine: Function, size: int | None = None) -> Items:
    """The scan of a tile of at most `size`, in as many steps as that has bits."""
    line, power, most = Line(new, axis), new.variable("power", ir.i32), size or axis.size

    if most == 1:
        return items

    def step(*sofar: Value) -> Items:
        other = new.value(line.positions - (new.const(1) << power))
        earlier = [at(new, item, axis, call("maximum", other, 0)) for item in sofar]
        return _joined(new, combine, other >= 0, earlier, sofar)

    steps = new.value(32 - call("clz", call("maximum", new.const(most) if most else line.length, 1) - 1))
    return new.loop(ir.Range(power, new.const(0), steps, new.const(1)), items, step)


def expand_folds(new: Builder, rooms: Rooms, siblings: Sequence[Fold], node: Fold) -> list[Value]:
    """A value for each of the siblings. `node` is the first, with the arguments that they have by now."""
    scans, totals = _Folder(new, rooms, node).run(sorted({each.pick for each in siblings if each.is_scan}))
    return [new.broadcast((scans if each.is_scan else totals)[each.pick], each.axes) for each in siblings]


@dataclass(frozen=True)
class _Folder:
    new: Builder
    rooms: Rooms
    node: Fold

    @property
    def items(self) -> Items:
        return [self.new.broadcast(item, ir.union_axes(self.node.args)) for item in self.node.sources]

    @property
    def others(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.node.axes if axis is not self.node.over)

    def run(self, scanned: Sequence[int]) -> tuple[Mapping[int, Value], Mapping[int, Value]]:
        """By their places in the tuple: the scans of at least those items, and all totals."""
        new, axis = self.new, self.node.over
        is_across = bool(self.others) and self.is_strided()
        size = axis.size if axis.extent else self.rooms.pin(axis, _STEPS_OF_A_TILE if is_across else _CHUNK)
        if is_across or not size or size > _CHUNK:
            return self.in_turn(scanned, is_across)
        scans = dict(enumerate(doubled(new, self.items, axis, _function(new, self.node), size)))
        return scans, {place: at(new, item, axis, Line(new, axis).length - 1) for place, item in scans.items()}

    def is_strided(self) -> bool:
        """Whether another axis than the scan's runs along memory."""
        axis, seen, pending = self.node.over, dict[Value, None](), list(self.node.sources)
        while pending:
            if axis in (node := pending.pop()).axes and node not in seen:
                seen[node] = None
                pending += ir.inputs(node)
        loads = [node for node in seen if isinstance(node, ir.Load)]
        widest = max(loads, key=lambda load: len(load.axes), default=None)
        return widest is not None and axis not in widest.indices[-1].axes

    def in_turn(self, scanned: Sequence[int], is_across: bool) -> tuple[Mapping[int, Value], Mapping[int, Value]]:
        new, rooms, axis, items = self.new, self.rooms, self.node.over, self.items
        line, combine = Line(new, axis), _function(new, self.node)
        rooms.pin_beside(
            self.others, min(rooms.size(axis) or _STEPS_OF_A_TILE, _STEPS_OF_A_TILE) if is_across else None
        )
        reads = [rooms.reader(new, item, axis, ("read", place)) for place, item in enumerate(items)]
        axes = (axis, *self.others) if is_across else (*self.others, axis)
        kept = {place: rooms.room(new, items[place].dtype, axes, axis, ("scan", place)) for place in scanned}
        chunk, counter, zero = rooms.axis(axis.name, _CHUNK), new.variable(axis.name, ir.i32), new.const(0)

        def step(*before: Value) -> Items:
            position = counter if is_across else new.index(chunk)
            own: Items = [read(position) for read in reads]
            own = own if is_across else doubled(new, own, chunk, combine)
            own = _joined(new, combine, (counter if is_across else new.index(chunk, "start")) > 0, before, own)
            for place, room in kept.items():
                room.store(position, own[place])
            return own if is_across else [at(new, item, chunk, Line(new, chunk).length - 1) for item in own]

        level = ir.Range(counter, zero, line.length, new.const(1)) if is_across else ir.Tiles(chunk, zero, line.length)
        totals = new.loop(level, [new.const(0, item.dtype, self.others) for item in items], step)
        return {place: room.load(line.positions) for place, room in kept.items()}, dict(enumerate(totals))


def expand_totals(program: ir.Program) -> ir.Program:
    """Leaves no fold but scans."""

    def rule(node: ir.Node, _: ir.Node) -> Sequence[ir.Node] | None:
        if not isinstance(node, ir.Fold) or node.is_scan:
            return None
        new = ir.Builder(node.location)
        return new.giving(total_as_take(new, node))

    return ir.rewrite(program, rule)
