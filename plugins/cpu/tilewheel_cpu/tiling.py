"""Chooses tile sizes from the part that each axis plays. The choice is C, made at each launch from the extents."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.ir import Axis

from tilewheel_cpu.code import Code
from tilewheel_cpu.fusion import loop_axes
from tilewheel_cpu.layout import line_along
from tilewheel_cpu.options import CpuOptions
from tilewheel_cpu.products import Product
from tilewheel_cpu.spellings import cost_of
from tilewheel_cpu.sums import Batch, RunningReduce

_GUESSED_STEPS = 256
"""Of a loop whose bounds the launch cannot see."""
_LONG_RUN, _LARGEST_TILE = 512, 1 << 21
_THIN_COMPUTED_DEPTH = 512
"""With few rows, a right side that is computed stays in L1."""
_LANES = 8
"""A middling vector, for estimates that hold for every instruction set."""


@dataclass(frozen=True)
class Role:
    order: int
    """Lower ones choose first."""
    budget: int
    """The elements that a tile should hold, with the axes that have chosen."""
    least: int
    most: int
    granule: int
    smallest: int = 1
    """The size below which splitting it among threads starts to cost."""


# Tiles without dots stay in L1. An axis that is gathered takes a square, so that whole cache lines are used.
_VECTOR = Role(4, 4096, 16, 4096, 16, 1024)
_GATHERED = Role(4, 4096, 16, 64, 16, 64)
_REDUCED_VECTOR = Role(4, 8192, 16, 8192, 16, 1024)
# A transposed tile lies in L2, with long runs on both sides.
_CROSSED_LINES = Role(4, 1 << 16, 16, 128, 16, 128)
_CROSSED_LENGTH = Role(4, 1 << 16, 16, 512, 16, 128)
_OUTER = Role(4, 4096, 1, 4096, 1)
_REDUCED_OUTER = Role(4, 4096, 32, 4096, 1, 32)
# A batch is counted in its own tiles.
_BATCH = Role(5, 0, 1, 64, 1, 16)
# A dot packs its right side once for all its rows, so rows are many if the left side needs no tile.
_ROWS = Role(1, 1 << 22, 6, 1026, 6, 192)
_COMPUTED_ROWS = Role(1, 1 << 20, 6, 192, 6, 96)
# Columns and depth are long in the direction in which the right side's lines run.
_COLUMNS = Role(2, 1 << 19, 256, 4096, 16, 128)
_SHORT_COLUMNS = Role(2, 1 << 19, 256, 384, 16, 128)
_DEPTH = Role(3, 1 << 21, 384, 4096, 32, 256)
_SHORT_DEPTH = Role(3, 1 << 21, 256, 384, 32, 256)


class Tiling:
    def __init__(self, code: Code, options: CpuOptions) -> None:
        self.code = code
        self.options = options
        plan = code.plan
        self.levels = ir.tile_levels(plan.program)
        self._batched = {
            lv.parent: axis for axis, lv in reversed(list(self.levels.items())) if isinstance(lv.parent, Batch)
        }
        self._uniform = {*plan.program.prelude, *plan.program.dims, *plan.program.scalars}
        self._shapes = list(dict.fromkeys(axes for node in ir.walk(plan.program) if (axes := loop_axes(node))))
        self.roles = dict.fromkeys(self.levels, _OUTER) | self._plain_roles() | self._dot_roles()
        self.roles |= dict.fromkeys(self._batched, _BATCH)

    def _plain_roles(self) -> dict[Axis, Role]:
        plan = self.code.plan
        roles: dict[Axis, Role] = {}
        nodes = list(ir.walk(plan.program))
        for node in nodes:
            if isinstance(node, ir.Reduce) and not isinstance(node, RunningReduce):
                roles |= dict.fromkeys(node.over, _REDUCED_OUTER)
        outer = {axis for axes in self._shapes for axis in plan.layout.sorted(axes)[:-1]}
        inner = {axis for axes in self._shapes for axis in axes if axis not in outer}
        roles |= {axis: _REDUCED_VECTOR if axis in roles else _VECTOR for axis in inner}
        for node in nodes:
            if isinstance(node, ir.Load | ir.Store) and len(axes := loop_axes(node)) > 1:
                last = plan.layout.sorted(axes)[-1]
                line = line_along(node, last)
                if line and any(index.axes for index in node.indices[line.place + 1 :]):
                    roles[last] = _GATHERED
        for node in nodes:
            if isinstance(node, ir.Load) and (along := plan.layout.crossing(node)):
                roles[along], roles[plan.layout.sorted(node.axes)[-1]] = _CROSSED_LENGTH, _CROSSED_LINES
        return roles

    def _dot_roles(self) -> dict[Axis, Role]:
        wishes: dict[Axis, list[Role]] = defaultdict(list)
        for product in self.code.plan.products.values():
            left, right, depth = product.left, product.right, product.dot.over
            for axis in left.axes:
                wishes[axis].append(_ROWS if left.in_place else _COMPUTED_ROWS)
            wishes[right.axes[0]].append(_COLUMNS if right.in_place and right.along[0] is not depth else _SHORT_COLUMNS)
            wishes[depth].append(_DEPTH if left.in_place and right.in_place else _SHORT_DEPTH)
        return {axis: min(roles, key=lambda role: (role.most, role.order)) for axis, roles in wishes.items()}

    def extent(self, level: ir.Tiles | ir.Range) -> str | None:
        """The indices or steps that a level covers, if the launch can tell."""
        if not self._uniform.issuperset(ir.bounds(level)):
            return None
        return f"steps({', '.join(map(self.code.scalar, ir.bounds(level)))}{', 1' * isinstance(level, ir.Tiles)})"

    def granule(self, axis: Axis) -> str:
        """Columns come in whole panels, unless the rows are so few that nothing is packed."""
        if axis in self._batched:
            return self.code.size(self._batched[axis])
        for product in self.code.plan.products.values():
            rows = product.left.axes
            if axis in rows[:-1]:
                return "1"
            if axis in product.right.axes and self._has_sized_rows(product) and self.roles[axis].order > _ROWS.order:
                return f"{self._volume(rows)} > 4 ? 64 : {self.roles[axis].granule}"
        return str(self.roles[axis].granule)

    def _has_sized_rows(self, product: Product) -> bool:
        """Whether it has rows, whose sizes are chosen before those of its columns and its depth."""
        rows = product.left.axes
        return bool(rows) and all(r.extent is not None or r.size or self.roles[r].order == _ROWS.order for r in rows)

    def smallest(self, axis: Axis) -> str:
        """The size below which splitting a tile among threads starts to cost."""
        smallest = str(self.roles[axis].smallest)
        if axis in self._batched:
            return f"{smallest} * {self.granule(axis)}"
        for product in self.code.plan.products.values():
            if axis in (rows := product.left.axes)[:-1]:
                return f"1 + how_often({smallest}, {self._volume(rows[rows.index(axis) + 1 :])})"
        return smallest

    def _longest(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        level = self.levels[axis]
        if level.parent is not None:
            return self.code.size(level.parent) if level.parent in chosen else self._longest(level.parent, chosen)
        return self.extent(level) or "INT32_MAX"

    def choices(self) -> Iterator[tuple[Axis, str]]:
        """The size of each tile axis, as an expression of the extents and the sizes before it."""
        layout = self.code.plan.layout
        chosen = dict.fromkeys(axis for axes in self._shapes for axis in axes if axis.extent is not None)
        innermost_first = [*reversed(layout.sorted(filter(layout.__contains__, self.levels))), *self.levels]
        for axis in sorted(dict.fromkeys(innermost_first), key=lambda axis: 0 if axis.size else self.roles[axis].order):
            limit = self.options.tiles.get(axis.name, self.options.tile)
            wanted = str(axis.size or limit or self._wanted(axis, chosen))
            granule = 1 if axis.size or limit else self.granule(axis)
            yield axis, f"tile_size({wanted}, {granule}, {self._longest(axis, chosen)})"
            chosen[axis] = None

    def _wanted(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        role, most = self.roles[axis], str(self.roles[axis].most)
        if axis in self._batched:
            return f"{most} * {self.granule(axis)}"
        # The rows of one dot share their limit, as the two axes of an image do.
        for product in self.code.plan.products.values():
            if axis in product.left.axes and (rows := [row for row in product.left.axes if row in chosen]):
                return f"{most} / ({' * '.join(map(self.code.size, rows))})"
        for product in self.code.plan.products.values():
            if not product.right.in_place and axis in product.right.value.axes and self._has_sized_rows(product):
                thin = _THIN_COMPUTED_DEPTH if axis is product.dot.over else role.granule
                if role.order > _ROWS.order and axis not in product.outer:
                    return f"({self._volume(product.left.axes)} > 4 ? {self._within_budget(axis, chosen)} : {thin})"
        if strided := self._strided(axis):
            return f"({strided} ? {_GATHERED.most // 2} : {self._within_budget(axis, chosen)})"
        return self._within_budget(axis, chosen)

    def _strided(self, axis: Axis) -> str:
        """Whether an argument lies across this vector axis, as a column-major one does."""
        plan, tests = self.code.plan, []
        for node in ir.walk(plan.program) if self.roles[axis] in (_VECTOR, _REDUCED_VECTOR) else ():
            if isinstance(node, ir.Load | ir.Store) and isinstance(node.memory, ir.GlobalOperand):
                line = line_along(node, axis)
                if line and line.place > 0 and len(ir.union_axes(node.indices)) > 1:
                    tensor = f"call->operands[{plan.program.operands.index(node.memory)}]"
                    tests.append(f"lies_across({tensor}, {line.place})")
        return " || ".join(dict.fromkeys(tests))

    def _within_budget(self, axis: Axis, chosen: Iterable[Axis]) -> str:
        role, most = self.roles[axis], str(self.roles[axis].most)
        # A dot's own three axes are never one tile.
        shapes = [axes for axes in self._shapes if axis in axes and not self._is_dot(axes)]
        others = dict.fromkeys(tuple(other for other in axes if other in chosen) for axes in shapes)
        wanted = most
        for axes in filter(None, others):
            if not any(set(axes) < set(larger) for larger in others):
                fitting = f"how_often({role.budget}, {self._volume(axes)})"
                if role is _VECTOR:
                    # Below many whole rows, memory needs long runs more than the tile needs L1.
                    is_stored = any(set(buffer.axes) > {axis} for buffer in self.code.plan.buffers.values())
                    run = f"minimum_i64({_LONG_RUN}, how_often({_LARGEST_TILE}, {self._volume(axes)}))"
                    fitting = f"maximum_i64({fitting}, {run})" if is_stored else most
                wanted = f"minimum_i64({wanted}, {fitting})"
        return f"maximum_i64({role.least}, {wanted})" if wanted != most else most

    def _is_dot(self, axes: tuple[Axis, ...]) -> bool:
        return any(
            loop_axes(dot) == axes and axes not in (dot.left.axes, dot.right.axes) for dot in self.code.plan.products
        )

    def _volume(self, axes: tuple[Axis, ...]) -> str:
        volume, *others = map(self.code.size, axes)
        for size in others:
            volume = f"times({volume}, {size})"
        return volume

    def cycles(self) -> str:
        """A rough count for the whole launch, from which it takes its number of threads."""
        weights: dict[tuple[str, ...], float] = defaultdict(float)
        for node, around in ir.walk_nested(self.code.plan.program):
            if around and not isinstance(node, ir.Region):
                axes, factors = loop_axes(node), []
                levels = [level for region in around for level in ir.levels(region)]
                for level in levels:
                    if isinstance(level, ir.Threads):
                        factors.append(str(level.count))
                    elif not isinstance(level, ir.Tiles):
                        factors.append((isinstance(level, ir.Range) and self.extent(level)) or str(_GUESSED_STEPS))
                factors += map(self._whole_length, axes)
                weights[tuple(sorted(factors))] += _weight(node) / (_LANES if axes else 1)
        return (
            " + ".join(" * ".join([f"{weight:.3f}", *factors]) for factors, weight in weights.items() if weight) or "0"
        )

    def _whole_length(self, axis: Axis) -> str:
        if axis.extent is not None:
            return self.code.scalar(axis.extent)
        level = self.levels[axis]
        return self._whole_length(level.parent) if level.parent else self.extent(level) or str(_GUESSED_STEPS)


def _weight(node: ir.Node) -> float:
    if isinstance(node, ir.Dot):
        return 0.25
    return 2 if isinstance(node, ir.Load | ir.Store) else cost_of(node) / 2
