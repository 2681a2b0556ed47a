"""Deals the grid's instances to blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.ir import GridLevel

from tilewheel_simt.emit import control
from tilewheel_simt.emit.additions import add_gathered
from tilewheel_simt.emit.long_sums import LongSum, counting
from tilewheel_simt.emit.prefetching import prefetch
from tilewheel_simt.emit.values import OrderedLoop, Values
from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.host import instance_count
from tilewheel_simt.variants.levels import (
    MOST_RUNS,
    gathered_levels,
    group_levels,
    ordered_levels,
    ragged_level,
    steady_adds,
    uneven_levels,
)
from tilewheel_simt.variants.scatters import COMBINED_INSTANCES

_BAND_ROWS = 2048
_LONE_BLOCK, _BLOCKS_AHEAD = 512, 128
"""Blocks of so many threads are too few to cover each other's waits, so each fetches for one that starts later."""
_STREAMS = 1024
_FALLING_BAND = 128
"""Instances, about as many as run at once."""
_UNKNOWN_STEPS, _UNKNOWN_TILE = 256, 64


@dataclass(frozen=True)
class Cluster:
    """`size` neighbouring blocks take neighbouring tiles along `axis`. Past the last one, theirs is empty."""

    axis: ir.Axis
    size: int


@dataclass(frozen=True)
class Dealing:
    cluster: Cluster | None = None
    is_persistent: bool = False
    """Whether there may be fewer blocks than instances even where `Machine.most_blocks` promises otherwise."""
    in_pairs: bool = False
    """Whether a block that takes several takes them two at a time, from opposite ends of the last level."""
    is_falling: bool = False
    """Whether work shrinks along the last level. A band of the others then starts all its long instances first."""
    half: str = ""
    """For a block whose two halves take its instances in turn: the variable that is 0 in one and 1 in the other."""


def host_count(facts: Facts, levels: list[GridLevel], cluster: Cluster | None = None) -> str:
    """How many instances, or clusters of them, the levels have. It is a guess where the host cannot tell."""
    sizes = {**facts.schedule.sizes}
    if cluster:
        sizes[cluster.axis] *= cluster.size
    known = {level for level in levels if facts.host.keys() >= set(ir.bounds(level))}
    return " * ".join(instance_count([x], facts.host, sizes) if x in known else _guess(facts, x) for x in levels) or "1"


def _guess(facts: Facts, level: GridLevel) -> str:
    """A tiled level is taken to fill the extent along which it stores. Groups that it does not index share that."""
    program = facts.schedule.program
    if not isinstance(level, ir.Tiles):
        return str(_UNKNOWN_STEPS)
    groups, size = group_levels(program) if level is ragged_level(program) else [], facts.schedule.sizes[level.axis]
    for store in (store for store in ir.nodes_of(program, ir.Store) if not analysis.is_flag(program, store)):
        sharing = host_count(facts, [group for group in groups if ir.level_variable(group) not in store.indices])
        for index, extent in zip(store.indices, store.memory.extents, strict=True):
            if index.axes == (level.axis,) and extent in facts.host:
                return f"maximum(1, steps(0, {facts.host[extent]}, {sharing} * {size}))"
    return str(max(1, _UNKNOWN_STEPS * _UNKNOWN_TILE // size))


def _banded(schedule: Schedule, levels: list[GridLevel]) -> tuple[ir.Tiles, ir.Tiles] | None:
    """The levels of a product's rows and columns. They are walked in bands, so that blocks share sides in the cache."""
    tiles = {level.axis: level for level in levels if isinstance(level, ir.Tiles)}
    for product in schedule.products.values():
        if product.rows and product.columns and {product.rows[0][0], product.columns[0][0]} <= tiles.keys():
            return tiles[product.rows[0][0]], tiles[product.columns[0][0]]
    return None


@contextlib.contextmanager
def instances(emitter: Values, dealing: Dealing) -> Iterator[None]:
    """The loop over a block's instances, if it needs one."""
    program, hazards = emitter.program, emitter.hazards
    grid = _Grid(emitter, dealing)
    accesses = hazards.within(program.grid.body)
    hazards.unfenced = {node for node in accesses if node.memory in program.shared or node.memory.mode.adds}
    with grid.loop() as instance:
        if grid.is_bounded and emitter.schedule.threads >= _LONE_BLOCK and not emitter.schedule.products:
            later, moving = f"({instance} + {_BLOCKS_AHEAD})", [*map(ir.level_variable, grid.free)]
            exists = f"{later} < {grid.product(grid.free)}"
            prefetch(emitter, program.grid, moving, exists, lambda: grid.enter_free(later))
        grid.enter_free(instance)
        with _in_order(emitter, grid) if grid.parts else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _in_order(emitter: Values, grid: _Grid) -> Iterator[None]:
    """The loop over the block's part of the ordered instances, which its teams take by turns."""
    program, teams, sums = emitter.program, emitter.schedule.teams, list[LongSum]()
    emitter.line(f"const u64 places = {grid.product(grid.ordered)}, first_place = places * part / {grid.parts};")
    loop = OrderedLoop(emitter.code.place(), steady_adds(program, grid.ordered), "place == first_place")
    emitter.ordered_loop = loop

    def enter(place: str) -> None:
        for level, step in grid.split(place, grid.ordered).items():
            control.enter(emitter, level, step)

    bounds = "first_place" + " + team" * (teams > 1), f"places * (part + 1) / {grid.parts}", str(teams)
    with counting(emitter, "u64", ("place", "end_place"), bounds, sums):
        if not emitter.schedule.products and teams == 1:
            moving = [*map(ir.level_variable, grid.ordered)]
            prefetch(emitter, program.grid, moving, "place + 1 < end_place", lambda: enter("(place + 1)"))
        enter("place")
        yield
        for node, (layout, total) in loop.sums.items():
            sums += [LongSum(total, ir.union_axes(node.indices), layout)] * (total.dtype is ir.f32)
    for node, (layout, total) in loop.sums.items():
        add_gathered(emitter, node, layout, total)


def block_count(facts: Facts, cluster: Cluster | None) -> str:
    """For the host: how many blocks, or clusters, give each team its own instance or each block its own run."""
    program, teams = facts.schedule.program, facts.schedule.teams
    ordered, gathered = ordered_levels(program), gathered_levels(program)
    free = host_count(facts, [level for level in program.grid.levels if level not in (*ordered, *gathered)], cluster)
    if gathered:
        return f"{free} * minimum(steps(0, {host_count(facts, gathered)}, {teams}), {MOST_RUNS})"
    each = COMBINED_INSTANCES if facts.schedule.case.combined else teams
    return free if each == 1 else f"steps(0, {free}, {each})"


class _Grid:
    def __init__(self, emitter: Values, dealing: Dealing) -> None:
        self.emitter, self.dealing = emitter, dealing
        program, cluster, most = emitter.program, dealing.cluster, emitter.schedule.machine.most_blocks
        self.ordered, teams = ordered_levels(program) or gathered_levels(program), emitter.schedule.teams
        self.ragged, self.groups = ragged_level(program), group_levels(program)
        self.free = [level for level in program.grid.levels if level not in (*self.ordered, *self.groups)]
        self.parts = "parts" if ir.exclusive_operands(program) else "runs" if self.ordered else ""
        """The variable that says among how many blocks the ordered instances are shared."""
        self.teams = 1 if self.parts else teams
        is_counted = all(bound in emitter.facts.host for level in self.free for bound in ir.bounds(level))
        is_fast = emitter.schedule.case.is_aligned or emitter.schedule.case.is_dense
        takes_several = self.parts or self.ragged or emitter.schedule.case.combined
        self.is_bounded = bool(most) and is_counted and is_fast and not takes_several
        if self.is_bounded:
            emitter.conditions.append(f"{host_count(emitter.facts, self.free)} <= {min(most * teams, ir.MAX_EXTENT)}")
        self.type = "u32" if self.is_bounded else "u64"
        self.together = {
            level: cluster.size for level in self.free if cluster and ir.level_variable(level) is cluster.axis
        }
        self.counts: dict[GridLevel, str] = {}
        for level in program.grid.levels:
            if level is not self.ragged:
                self.count(level)
        if self.parts == "runs":
            emitter.line(f"const u64 loads = ({self.product(self.ordered)} + {teams - 1}) / {teams};")
            emitter.line(f"const u64 runs = loads < {MOST_RUNS} ? loads : {MOST_RUNS};")

    def count(self, level: GridLevel) -> None:
        steps, size = control.step_count(self.emitter, level), self.together.get(level)
        count = f"({steps} + {size - 1}) / {size}" if size else steps
        self.counts[level] = self.declare(f"{ir.level_variable(level).name}_count", count)

    def product(self, levels: list[GridLevel]) -> str:
        return " * ".join(self.counts[level] for level in levels) or "1"

    def declare(self, stem: str, value: str) -> str:
        self.emitter.assign(f"const {self.type} {(name := self.emitter.names.fresh(stem))}", value)
        return name

    def block_number(self) -> str:
        """Blocks that run together take distant instances of a scatter, whose sorted indices would meet otherwise."""
        emitter = self.emitter
        if self.parts or emitter.schedule.products or not emitter.plan.scatters:
            return "block_position"
        length = self.declare("stream_length", f"block_count / {_STREAMS}")
        apart = f"block_position % {_STREAMS} * {length} + block_position / {_STREAMS}"
        return self.declare("block", f"block_position < {length} * {_STREAMS} ? {apart} : block_position")

    @contextlib.contextmanager
    def loop(self) -> Iterator[str]:
        dealing, cluster = self.dealing, self.dealing.cluster
        first = "cluster_position" if cluster else self.block_number()
        stride = f"block_count / {cluster.size}" if cluster else "block_count"
        if self.teams > 1:
            schedule = self.emitter.schedule
            teams = f"(block_size / {schedule.threads})" if schedule.growth > 1 else self.teams
            first, stride = f"({self.type}){first} * {teams} + team", f"(u64)block_count * {teams}"
        if self.is_bounded and not dealing.is_persistent:
            instance = self.declare("instance", first)
            with self.emitter.when([f"{instance} < {self.product(self.free)}"] * (self.teams > 1)):
                yield instance
            return
        if dealing.half:
            first, stride = f"{first} + {stride} * {dealing.half}", f"{stride} * 2"
        if self.ragged:
            with self.each_group(self.ragged, first, stride):
                yield "instance"
            return
        total = self.product(self.free) + f" * (u64){self.parts}" * bool(self.parts)
        if dealing.in_pairs and not dealing.half:
            self.emitter.line(f"const u32 paired = {stride} < {total};")
            first, stride = f"{first} << paired", f"paired && instance % 2 ? {stride} * 2 - 1 : paired ? 1 : {stride}"
        if self.emitter.schedule.case.combined:
            # Neighbours have the same popular cells.
            run = COMBINED_INSTANCES
            first, stride = f"(u64){first} * {run}", f"(instance + 1) % {run} ? 1 : ((u64){stride} - 1) * {run} + 1"
        with self.emitter.braces(f"for ({self.type} instance = {first}; instance < {total}; instance += {stride})"):
            yield "instance"

    @contextlib.contextmanager
    def each_group(self, ragged: ir.Tiles, first: str, stride: str) -> Iterator[None]:
        """Every block walks all the groups, and the dealing goes on in each from where it stopped in the last."""
        emitter = self.emitter
        with emitter.braces(f"for (u64 group = 0, instance = {first}; group < {self.product(self.groups)}; ++group)"):
            for level, step in self.split("group", self.groups).items():
                control.enter(emitter, level, step)
            emitter.block(ir.needed(emitter.program.grid.body, ir.bounds(ragged)))
            self.count(ragged)
            total = self.declare("members", self.product(self.free))
            with emitter.braces(f"for (; instance < {total}; instance += {stride})"):
                yield
            emitter.line(f"instance -= {total};")

    def take(self, number: str, count: str) -> tuple[str, str]:
        """The quotient and the remainder."""
        rest = self.declare("rest", f"{number} / {count}")
        return rest, self.declare("step", f"{number} - {rest} * {count}")

    def split(self, number: str, levels: list[GridLevel]) -> dict[GridLevel, str]:
        """A step of each level, the last level fastest."""
        steps = {}
        for level in reversed(levels[1:]):
            number, steps[level] = self.take(number, self.counts[level])
        return dict.fromkeys(levels[:1], number) | steps

    def enter_free(self, number: str) -> None:
        emitter, counts = self.emitter, self.counts
        steps: dict[GridLevel, str] = {}
        if self.parts:
            part, number = self.take(number, f"({self.product(self.free)})")
            emitter.line(f"const i64 part = (i64){part};")
        if banded := _banded(emitter.schedule, self.free):
            rows, columns = banded
            place = number
            if len(self.free) > 2:
                number, place = self.take(number, f"({counts[rows]} * {counts[columns]})")
            most = max(1, _BAND_ROWS // emitter.schedule.sizes[rows.axis] // self.together.get(rows, 1))
            band = self.declare("band", f"{place} / ({most} * {counts[columns]}) * {most}")
            height = self.declare("height", f"{counts[rows]} - {band} < {most} ? {counts[rows]} - {band} : {most}")
            steps[columns], row = self.take(f"({place} - {band} * {counts[columns]})", height)
            steps[rows] = f"({band} + {row})"
        elif self.dealing.is_falling:
            count, others = counts[self.free[-1]], self.product(self.free[:-1])
            tall = self.declare("tall", f"({_FALLING_BAND - 1} + {count}) / {count}")
            band = self.declare("band", f"{number} / ({tall} * {count}) * {tall}")
            height = self.declare("height", f"{others} - {band} < {tall} ? {others} - {band} : {tall}")
            steps[self.free[-1]], row = self.take(f"({number} - {band} * {count})", height)
            number = f"({band} + {row})"
        steps |= self.split(number, [level for level in self.free if level not in steps])
        uneven = [] if self.dealing.is_falling else uneven_levels(emitter.program)
        for level in self.free:
            step, exists = steps[level], ""
            # Later steps tend to be longer, so they start first.
            if level in uneven and self.dealing.in_pairs:
                step = f"({step} & paired ? {step} / 2 : {counts[level]} - 1 - ({step} >> paired))"
            elif level in uneven:
                step = f"({counts[level]} - 1 - {step})"
            if size := self.together.get(level):
                step = f"({step} * {size} + block_position % {size})"
                exists = f"{step} < {control.step_count(emitter, level)}"
            control.enter(emitter, level, step, exists)
