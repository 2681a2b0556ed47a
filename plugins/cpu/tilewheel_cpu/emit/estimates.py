"""What a launch can tell of its own size before it runs, as C expressions of its arguments."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.costs import GUESSED_STEPS, cycles_of
from tilewheel_cpu.emit.code import Code

Counted = ir.Tiles | ir.Range


class Estimates:
    def __init__(self, code: Code) -> None:
        program, self.code = code.plan.program, code
        self._levels, self._dependence = ir.tile_levels(program), analysis.Dependence(program)

    def extent(self, level: ir.Tiles | ir.Range) -> str | None:
        """The indices or steps that a level covers, if the launch can tell."""
        if not analysis.is_uniform(self.code.plan.program, level):
            return None
        return self.code.steps(
            level.start, level.stop, self.code.scalar(level.step) if isinstance(level, ir.Range) else "1"
        )

    def operand_bytes(self) -> str:
        factors = (
            [f"{each.dtype.bits / 8}", *map(self.code.scalar, each.extents)] for each in self.code.plan.program.operands
        )
        return " + ".join(map(" * ".join, factors)) or "0"

    def cycles(self) -> str:
        """An estimate for the whole launch, from which it takes its number of threads."""
        weights: dict[tuple[str, ...], float] = defaultdict(float)
        for node, around in ir.walk_nested(self.code.plan.program):
            if around and not isinstance(node, ir.Region):
                axes = ir.loop_axes(node)
                along = self.code.plan.layout.vector_axis(axes) if axes else None
                weights[tuple(sorted(self._elements(axes, around)))] += cycles_of(node, along)
        return (
            " + ".join(" * ".join([f"{weight:.3f}", *factors]) for factors, weight in weights.items() if weight) or "0"
        )

    def gathered_reads(self, operand: ir.Memory) -> str | None:
        """The cells that vectors along an input's rows read, with those that no band serves counted as they cost.

        None if each cell is read once, in a band.
        """
        plan, terms, may_gain = self.code.plan, [], False
        sides = {
            side.value: side for each in plan.products.values() for side in (each.left, each.right) if side.in_place
        }
        for load, around in ir.walk_nested(plan.program):
            if not (isinstance(load, ir.Load) and load.memory is operand and load.axes):
                continue
            lines = sides[load].along if load in sides else [plan.layout.vector_axis(load.axes)]
            if all(axis in load.indices[-1].axes for axis in lines):
                nests = [nest for nest in plan.nests if load in plan.fusion.nodes(nest)]
                for axes, is_banded in [(n.axes, (n, load) in plan.bands) for n in nests] or [(load.axes, False)]:
                    factors = self._elements(axes, around)
                    weight = "1.0" if is_banded else f"cost_of_gathering(&{self.code.operand(operand)})"
                    terms.append(" * ".join([weight, *factors]))
                    may_gain |= not is_banded or len(factors) > len(load.indices)
        counts = Counter(terms)
        total = " + ".join(f"{count} * " * (count > 1) + term for term, count in counts.items())
        return total if may_gain or len(terms) > 1 else None

    def adds(self, memory: ir.Memory) -> tuple[str, str]:
        """The terms that are added to an operand, and those that meet in one cell. It needs the tile sizes."""
        # Not from the bounds of a loop, whose steps may well meet.
        values, total, met = ir.nodes_of(self.code.plan.program, ir.Value), [], []
        made_from: dict[analysis.Source, list[analysis.Source]]
        made_from = {value: [value.axis] if isinstance(value, ir.Index) else [*ir.inputs(value)] for value in values}
        made_from |= {axis: [level.parent] for axis, level in self._levels.items() if level.parent}
        for store, around in ir.walk_nested(self.code.plan.program):
            if isinstance(store, ir.Store) and store.memory is memory:
                sources = analysis.reached(made_from, store.indices)
                levels = [level for region in around for level in ir.levels(region)]
                moving = [lv for lv in levels if isinstance(lv, Counted) and ir.level_variable(lv) in sources]
                others = [level for level in levels if level not in moving]
                tiles = [self._steps(level) for level in others if isinstance(level, ir.Tiles)]
                total.append(" * ".join(["1.0", *tiles, *self._elements(ir.loop_axes(store), around)]))
                met.append(" * ".join(["1.0", *map(self._steps, others)]))
        return " + ".join(total), " + ".join(met)

    def _steps(self, level: ir.Level) -> str:
        if isinstance(level, ir.Tiles) and level.parent is not None:
            return f"steps(0, {self.code.size(level.parent)}, {self.code.size(level.axis)})"
        if isinstance(level, ir.Tiles | ir.Range) and self.extent(level):
            return self.code.count_of(level)
        if isinstance(level, ir.Range) and ir.constant(level.step) == 1:
            return self._guessed_length(level)
        return str(level.count if isinstance(level, ir.Threads) else GUESSED_STEPS)

    def _elements(self, axes: Sequence[Axis], around: Sequence[ir.Region]) -> list[str]:
        """Factors of the positions at which a node with these axes runs, counting the tiles that it lacks as one."""
        levels = [level for region in around for level in ir.levels(region) if not isinstance(level, ir.Tiles)]
        return [*map(self._steps, levels), *map(self._whole_length, axes)]

    def _whole_length(self, axis: Axis) -> str:
        if axis.extent is not None:
            return self.code.scalar(axis.extent)
        level = self._levels[axis]
        return self._whole_length(level.parent) if level.parent else self.extent(level) or self._guessed_length(level)

    def _guessed_length(self, level: Counted) -> str:
        """Bounds that follow from the place in the grid are taken to share out the extent that the level indexes."""
        program = self.code.plan.program
        sources = self._dependence.of(ir.bounds(level))
        extents = [
            extent
            for access in ir.accesses(program)
            for index, extent in zip(access.indices, access.memory.extents, strict=True)
            if (index.axis if isinstance(index, ir.Index) else index) is ir.level_variable(level)
        ]
        if not extents or any(isinstance(source, ir.Load | ir.Atomic) for source in sources):
            return str(GUESSED_STEPS)
        parts = [self.code.count_of(other) for other in program.grid.levels if ir.level_variable(other) in sources]
        return f"share_of({self.code.scalar(extents[0])}, {' * '.join(parts) or 1}, {GUESSED_STEPS})"
