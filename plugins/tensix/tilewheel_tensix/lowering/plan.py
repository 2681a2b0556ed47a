"""Chooses tile sizes and places the grid on the cores, by an estimate of time and of L1."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Dot, Load, Mode, Program, Range, Store, Tiles, Value

from tilewheel_tensix.chips import TILE, Settings, SpatialTarget, tiles_in
from tilewheel_tensix.scalars import Expr, call, number
from tilewheel_tensix.spatial import Direction

Level = Tiles | Range

_MOST_GRID_TILES = 16
_LOOP_TILES = (8, 4, 2, 1)
# Approximate cycles for a tile, which only rank the candidates.
_PRODUCT_CYCLES, _VECTOR_CYCLES, _START_CYCLES = 64, 128, 300


@dataclass(frozen=True)
class Plan:
    sizes: Mapping[Axis, int]
    """The most elements in a tile of each tile axis."""
    stepped: frozenset[Axis]
    """The axes of size 1, which make room in a 32×32 tile for two others."""
    columns: int
    rows: int
    busy_cores: int
    mesh: tuple[Level, Level] | None = None
    """The levels that run down and across the cores. With none, instances are dealt out in turn."""
    shared: Mapping[Load, Direction] = field(default_factory=dict)
    most_kept_pages: float = math.inf
    """A larger value is read, or computed, again wherever it is needed."""
    depth: int = 2
    """How many tiles of a load fit in its buffer."""
    narrows_tiles: bool = False
    """Whether tiles of bf16 reach the vector engine and leave it as they are, which makes a NaN an infinity."""
    saves_code: bool = False
    """Whether the writer does the integer arithmetic and the choices, in far less code than the vector engine."""


def plans(program: Program, target: SpatialTarget, settings: Settings) -> Iterator[Plan]:
    """The fastest plan first, and then ones that need ever less L1."""
    planner = _Planner(program, target, settings)
    ranked = sorted(((*planner.estimate(plan), plan) for plan in planner.candidates()), key=lambda row: row[:2])
    smallest = min(ranked, key=lambda row: row[1])[2]
    limit = float(target.buffer_bytes)
    for _, l1_bytes, plan in ranked:
        if l1_bytes <= limit:
            yield plan
            limit = 0.8 * l1_bytes - 1
    yield smallest
    yield replace(smallest, depth=1)
    for pages in (64, 8):
        yield replace(smallest, most_kept_pages=pages)


def known_scalars(program: Program) -> dict[Value, Expr]:
    """The values of the prelude that need no scalar argument."""
    known: dict[Value, Expr] = {}
    for node in program.prelude:
        if isinstance(node, ir.Const):
            known[node] = number(node.value, node.dtype)
        elif isinstance(node, ir.Map) and all(arg in known for arg in node.args):
            known[node] = call(node.op, node.dtype, *(known[arg] for arg in node.args))
    return known


def _stepped_axes(program: Program) -> frozenset[Axis]:
    """A value has only rows and columns, so of three axes the outermost goes one element at a time."""
    nodes = list(ir.walk(program))
    contracted = {node.over for node in nodes if isinstance(node, Dot)}
    innermost = {axis for node in nodes if isinstance(node, Load | Store) for axis in ir.union_axes(node.indices[-2:])}
    stepped: set[Axis] = set()
    for node in nodes:
        axes = [axis for axis in node.axes if axis not in stepped] if isinstance(node, Value) else []
        free = [axis for axis in axes if not axis.extent and not axis.size and axis not in contracted]
        if isinstance(node, Load | Dot):
            stepped.update(sorted(free, key=innermost.__contains__)[: max(0, len(axes) - 2)])
    return frozenset(stepped)


class _Planner:
    def __init__(self, program: Program, target: SpatialTarget, settings: Settings) -> None:
        self._program, self._target, self._settings = program, target, settings
        self._known = {value: expr.constant for value, expr in known_scalars(program).items()}
        self._levels = ir.tile_levels(program)
        self._lengths: dict[Level, int] = {}
        self._stepped = _stepped_axes(program)
        self._guess = max((self._known[extent] for each in program.operands for extent in each.extents), default=1)
        self._reaches = {axis: self._find_reach(axis) for axis, x in self._levels.items() if not self._is_fixed(x)}
        self._work: Counter[tuple[tuple[Axis, ...], tuple[Level, ...], Load | Store | Dot | None]] = Counter()
        for node, around in ir.walk_nested(program.grid.body):
            if isinstance(node, Value | Store):
                loops = tuple(level for region in around for level in ir.levels(region) if isinstance(level, Level))
                axes = node.axes if isinstance(node, Value) else ir.union_axes(node.indices)
                self._work[axes, loops, node if isinstance(node, Load | Store | Dot) else None] += 1

    def candidates(self) -> Iterator[Plan]:
        meshes = list(self._meshes())
        for sizes in self._sizings():
            if not (meshes and self._settings.multicast):
                yield self._dealt(sizes)
            for mesh, shared in meshes:
                columns, rows = map(min, self._settings.cores, (self._steps(level, sizes) for level in mesh[::-1]))
                cores = {"rows": columns, "columns": rows}
                useful = {load: along for load, along in shared.items() if cores[along] > 1}
                columns, rows = max(columns, 1), max(rows, 1)
                if useful or self._settings.multicast:
                    yield Plan(sizes, self._stepped, columns, rows, columns * rows, mesh, useful)

    def _sizings(self) -> Iterator[dict[Axis, int]]:
        given = {
            axis: size
            for axis in self._levels
            if (size := axis.size or self._settings.tiles.get(axis.name) or int(axis in self._stepped))
        }
        free = [
            level.axis for level in self._program.grid.levels if isinstance(level, Tiles) and level.axis not in given
        ]
        ranges = [range(1, min(tiles_in(self._length(self._levels[axis])), _MOST_GRID_TILES) + 1) for axis in free[-2:]]
        for *in_grid, in_loops in itertools.product(*ranges, _LOOP_TILES):
            tiles = dict.fromkeys(free, 1) | dict(zip(free[-2:], in_grid, strict=True))
            sizes: dict[Axis, int] = {}
            for axis, level in self._levels.items():
                size = given.get(axis, tiles.get(axis, in_loops) * TILE)
                if level.parent:
                    size = min(size, sizes[level.parent])
                elif self._is_fixed(level):
                    size = min(size, max(1, self._length(level)))
                elif axis not in given:
                    size = min(size, tiles_in(self._reaches[axis]) * TILE)
                sizes[axis] = size
            yield sizes

    def _find_reach(self, axis: Axis) -> int:
        """Of an axis whose bounds are not known before the launch: the longest extent that it indexes by itself."""
        extents = [
            self._known[extent]
            for access in ir.walk(self._program)
            if isinstance(access, Load | Store)
            for index, extent in zip(access.indices, access.memory.extents, strict=True)
            if isinstance(index, ir.Index) and index.axis is axis
        ]
        return max(extents, default=self._guess)

    def _is_fixed(self, level: Level) -> bool:
        return all(bound in self._known for bound in ir.bounds(level))

    def _length(self, level: Level) -> int:
        """How many indices it covers; a guess if that is not known before the launch."""
        if level not in self._lengths:
            self._lengths[level] = self._guess
            if self._is_fixed(level):
                start, stop, *step = (self._known[bound] for bound in ir.bounds(level))
                self._lengths[level] = len(range(start, stop, *step)) if step != [0] else 0
        return self._lengths[level]

    def _steps(self, level: Level, sizes: Mapping[Axis, int]) -> int:
        if isinstance(level, Range):
            return self._length(level)
        return -(-(sizes[level.parent] if level.parent else self._length(level)) // sizes[level.axis])

    def _dealt(self, sizes: Mapping[Axis, int]) -> Plan:
        width, height = self._settings.cores
        busy = max(1, min(width * height, math.prod(self._steps(level, sizes) for level in self._program.grid.levels)))
        rows = -(-busy // width)
        return Plan(sizes, self._stepped, -(-busy // rows), rows, busy)

    def _meshes(self) -> Iterator[tuple[tuple[Level, Level], dict[Load, Direction]]]:
        """Pairs of levels, with the loads that every core of a row, or of a column, would repeat."""
        nested = list(ir.walk_nested(self._program.grid.body))
        # A core past the grid's edge runs an empty instance, in which a `while` might never end.
        has_while = any(isinstance(level, ir.While) for node, _ in nested for level in ir.levels(node))
        if self._settings.multicast is False or has_while:
            return
        dependence, from_data = analysis.Dependence(self._program), analysis.data_dependent(self._program)
        levels = [level for level in self._program.grid.levels if isinstance(level, Tiles) and self._is_fixed(level)]
        for down, across in itertools.combinations(levels[-3:], 2):
            varies: dict[Direction, set[Value | Axis]] = {
                "rows": dependence.on([across.axis]) | from_data,
                "columns": dependence.on([down.axis]) | from_data,
            }
            shared: dict[Load, Direction] = {}
            for node, around in nested:
                if isinstance(node, Load) and node.memory.mode is Mode.IN and len(node.axes) > 1:
                    needs = {*ir.inputs(node), *(value for region in around for value in _controls(region))}
                    for along in varies:
                        if varies[along].isdisjoint(needs):
                            shared[node] = along
            if shared:
                yield (down, across), shared

    def estimate(self, plan: Plan) -> tuple[float, int]:
        """Cycles, and bytes of L1."""
        steps = {level: self._steps(level, plan.sizes) for level in self._program.grid.levels}
        instances = math.prod(steps.values())
        spread = [(instances, plan.busy_cores)]
        if plan.mesh:
            spread = [(steps[plan.mesh[0]], plan.rows), (steps[plan.mesh[1]], plan.columns)]
        rounds = instances * math.prod(-(-count // cores) / max(count, 1) for count, cores in spread)

        def tiles(axis: Axis) -> int:
            return tiles_in(self._known[axis.extent] if axis.extent else plan.sizes[axis])

        cycles = dram_bytes = 0.0
        l1_bytes = 0
        for (axes, loops, node), count in self._work.items():
            pages, runs = math.prod(map(tiles, axes)), count * math.prod(self._steps(x, plan.sizes) for x in loops)
            cycles += runs * (_START_CYCLES + pages * _VECTOR_CYCLES)
            if isinstance(node, Dot):
                cycles += runs * pages * tiles(node.over) * _PRODUCT_CYCLES
                l1_bytes += 2 * pages * TILE * TILE * 4
            elif node:
                size = pages * TILE * TILE * node.memory.dtype.bytes
                along = plan.shared.get(node) if isinstance(node, Load) else None
                dram_bytes += runs * size / {None: 1, "rows": plan.columns, "columns": plan.rows}[along]
                l1_bytes += 2 * size * isinstance(node, Load)
        return rounds * cycles + instances * dram_bytes / self._target.dram_bytes_per_cycle, l1_bytes


def _controls(region: ir.Region) -> tuple[Value, ...]:
    if isinstance(region, ir.If):
        return (region.condition,)
    return tuple(bound for level in ir.levels(region) for bound in ir.bounds(level))
