"""The tilings for which a program gets a pipelined kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewheel import analysis, ir, passes
from tilewheel_simt import (
    Case,
    dot_cases,
    group_levels,
    host_expressions,
    limited,
    ragged_level,
    streamed,
    tile_batch,
    turnable_loads,
    unpacks,
)

from tilewheel_cuda.pipeline.rings import feeding_loads
from tilewheel_cuda.pipeline.timetable import scaled_sums, start_dots_early

_BATCH = 8
_MOST_GROUPS = 512
"""Every block walks all the groups of a ragged grid."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int = 64
    cluster: int = 1
    ping_pong: bool = False
    """Whether each of two warpgroups takes whole tiles, so that one multiplies while the other finishes its last."""
    by_warps: bool = False
    """Whether to take mma.sync, for fewer rows than the 64 of wgmma."""


@dataclass(frozen=True)
class TilingSet:
    products: tuple[Tiling, ...]
    transposed: tuple[Tiling, ...]
    """For each side that a caller may pass transposed."""
    chained: tuple[Tiling, ...]
    """For programs in which one dot feeds another."""
    batched: tuple[Tiling, ...]
    """For programs whose rows can also run along a `range` of the grid. Few are then wasted past a short axis's end."""
    registers: int
    """How many of a thread's may hold results."""
    unpacking: tuple[Tiling, ...] = ()
    """For programs that unpack a side, which then gives the rows. Its narrow cells need deep tiles to fill lines."""
    scaled: tuple[Tiling, ...] = ()
    """For programs that scale each step's product. In a cluster, their pauses would hold up another block."""
    parts: tuple[Tiling, ...] = ()
    """For products whose depth is cut into parts. Those fill the GPU, so tiles need not come in every size."""
    split: tuple[Tiling, ...] = ()
    """For their transposed sides, and for the core's split, whose count of parts is made to suit these."""
    images: tuple[Tiling, ...] = ()
    """Beside `batched`, which takes the large calls, for rows that run along two tiled axes."""
    longest: int = 256
    """The longest whole axis that chained dots hold."""

    def candidates(self, program: ir.Program) -> Iterator[tuple[ir.Program, Case, Tiling]]:
        for case in dot_cases(program):
            is_chained = analysis.is_chained(program)
            looped = passes.run_passes(streamed(program, case, *[self.longest] * is_chained), [start_dots_early])
            case = limited(case, looped)
            is_packed = bool(self.unpacking) and unpacks(program)
            special = self.unpacking if is_packed else self.scaled if scaled_sums(looped) else ()
            products, transposed = (special, self.transposed) if special else self._for_products(program)
            usual = self.chained if is_chained else products
            if ragged_level(lifted := passes.lift_loop(looped, ragged=True)) and (groups := _group_count(lifted)):
                yield looped, replace(case, conditions=(f"{_MOST_GROUPS + 1} <= {groups}",)), usual[len(usual) // 2]
                looped, case = lifted, replace(case, conditions=(f"{groups} <= {_MOST_GROUPS}",))
            elif batched := tile_batch(looped, _BATCH):
                yield from ((batched, case, tiling) for tiling in self.batched * (not is_chained))
                if usual is self.products and sum(isinstance(x, ir.Tiles) for x in looped.grid.levels) > 2:
                    usual = self.images or usual
            yield from ((looped, case, tiling) for tiling in usual)
            for load in turnable_loads(looped) * (not is_packed):
                turned = replace(case, transposed=frozenset([load.memory]))
                yield from ((looped, turned, tiling) for tiling in _for_side(looped, load, transposed))

    def _for_products(self, program: ir.Program) -> tuple[tuple[Tiling, ...], tuple[Tiling, ...]]:
        """For sides as they are written, and for a transposed one."""
        levels, dots = ir.tile_levels(program), ir.nodes_of(program, ir.Dot)
        outer = {level.axis for level in program.grid.levels if isinstance(level, ir.Tiles) and level.axis.size}
        if self.split and all(dot.over in levels and dot.over.typical for dot in dots):
            return self.split, self.split
        if self.parts and all(dot.over in levels and levels[dot.over].parent in outer for dot in dots):
            return self.parts, self.split
        return self.products, self.transposed


def _for_side(program: ir.Program, load: ir.Load, transposed: tuple[Tiling, ...]) -> tuple[Tiling, ...]:
    """Where the first side is transposed, as in a weight's gradient, the rows are many."""
    (dot,) = ir.nodes_of(program, ir.Dot)
    is_first = load is analysis.without_exact_casts(dot.left)
    return tuple(tiling for tiling in transposed if not (is_first and tiling.by_warps))


def is_direct(program: ir.Program) -> bool:
    """Whether every side of every dot is a load that the producer can make."""
    loads, dots = feeding_loads(program), ir.nodes_of(program, ir.Dot)
    return all(side in loads for dot in dots for side in (dot.left, dot.right))


def _group_count(program: ir.Program) -> str | None:
    """A host's expression for about how many groups there are."""
    host, factors = host_expressions(program), []
    for level in group_levels(program):
        if not all(bound in host for bound in ir.bounds(level)):
            return None
        step = host[level.step] if isinstance(level, ir.Range) else level.axis.size or 64
        factors.append(f"steps({host[level.start]}, {host[level.stop]}, {step})")
    return " * ".join(factors) or "1"


_WIDE, _SMALL, _THIN = Tiling(128, 256, cluster=2), Tiling(64, 128), Tiling(64, 32, depth=128)
_TALL, _PING_PONG = Tiling(256, 128, cluster=2), Tiling(128, 128, cluster=2, ping_pong=True)
_FEW_ROWS, _SQUARE = Tiling(16, 32, depth=256, by_warps=True), Tiling(64, 64, depth=128)
WGMMA = TilingSet(
    products=(_WIDE, _TALL, _PING_PONG, Tiling(128, 128), Tiling(128, 64), _SMALL, _THIN, _FEW_ROWS),
    transposed=(_WIDE, _SMALL, _THIN, _FEW_ROWS),
    chained=(Tiling(128, 128), Tiling(64, 128)),
    batched=(_WIDE, Tiling(128, 128, cluster=2), Tiling(256, 64, cluster=2)),
    registers=208,
    unpacking=(
        Tiling(128, 256, 128),
        Tiling(128, 128, 128),
        Tiling(128, 64, 128),
        Tiling(128, 16, 256),
        Tiling(64, 16, 256),
    ),
    scaled=(Tiling(256, 128), Tiling(128, 128), Tiling(128, 64), _SMALL, _THIN, _FEW_ROWS),
    parts=(Tiling(128, 128), Tiling(128, 64), _SQUARE, _THIN, _FEW_ROWS),
    split=(Tiling(128, 128), _SQUARE, _FEW_ROWS),
    images=(Tiling(128, 128), Tiling(128, 64), _SQUARE),
    longest=512,
)
MMA = TilingSet(
    products=(Tiling(128, 128), Tiling(64, 64), Tiling(32, 32, depth=128)),
    transposed=(Tiling(128, 128), Tiling(32, 32, depth=128)),
    chained=(Tiling(128, 64), Tiling(64, 64)),
    batched=(Tiling(128, 128),),
    registers=112,
)
SPLIT = TilingSet(
    products=(Tiling(128, 128), Tiling(64, 64)),
    transposed=(Tiling(128, 128), Tiling(64, 64)),
    chained=(),
    batched=(),
    registers=64,
)
F64 = TilingSet(
    products=(Tiling(128, 128, depth=128), Tiling(64, 64, depth=128), Tiling(32, 32, depth=128)),
    transposed=(Tiling(128, 128, depth=128), Tiling(64, 64, depth=128)),
    chained=(Tiling(128, 32), Tiling(64, 32)),
    batched=(),
    registers=176,
)
