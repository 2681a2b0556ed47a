"""The core's passes that depend on the target, which come between the frontend and a backend's hooks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TypeVar

from tilewheel import ir
from tilewheel.backend import LowerError, Target
from tilewheel.passes import expand_operations, run_passes
from tilewheel.passes.across.expand import expand_tile_operations
from tilewheel.passes.bounds import check_indices
from tilewheel.passes.canonicalise import prefer_tiles
from tilewheel.passes.group_scatters import group_scatters
from tilewheel.passes.hold import hold_short_rows
from tilewheel.passes.join_lookups import join_lookups
from tilewheel.passes.spill import spill_long_rows
from tilewheel.passes.split import Capacity, split_long_loops
from tilewheel.passes.spread_adds import spread_adds
from tilewheel.passes.steps import map_programs, tidy_steps
from tilewheel.passes.tabulate import tabulate

Result = TypeVar("Result")

_CACHED_ROW = 16384
"""The longest row worth holding, on a target that sets no limit."""


def prepare(sequence: ir.Sequence, target: Target, splits: bool = True) -> ir.Sequence:
    def expand(sequence: ir.Sequence) -> ir.Sequence:
        return map_programs(sequence, functools.partial(expand_operations, native=target.native))

    capacity = capacity_of(target) if splits else Capacity(1)
    split = functools.partial(split_long_loops, capacity=capacity)
    group = functools.partial(group_scatters, capacity=capacity)
    most_held = target.limits.get("held_elements", 0)
    across = functools.partial(
        expand_tile_operations, native=target.native, most_held=most_held, has_shared=target.has_shared
    )
    spill = functools.partial(spill_long_rows, most_held=most_held)
    summed_row = target.limits.get("summed_elements", 0)
    spread = functools.partial(spread_adds, most=target.plain_adds or 0, longest_row=summed_row)
    hold = functools.partial(hold_short_rows, longest=(most_held or _CACHED_ROW) * (capacity.instances > 1))
    ahead = [join_lookups] * (capacity.instances > 1) + [tabulate, prefer_tiles] * capacity.is_wide
    return run_passes(sequence, (check_indices, *ahead, across, spread, split, group, hold, spill, expand, tidy_steps))


def capacity_of(target: Target) -> Capacity:
    return Capacity(target.parallelism, target.accurate_depth, bool(os.environ.get("TILEWHEEL_SPLIT_ALWAYS")))


def prepare_and_lower(
    traced: ir.Sequence, target: Target, lower: Callable[[ir.Program], Result]
) -> tuple[ir.Sequence, list[Result]]:
    """With what `lower` makes of each program. A faster form that the backend refuses is left out."""
    sequence = prepare(traced, target)
    try:
        return sequence, list(map(lower, sequence.programs))
    except LowerError:
        whole = prepare(traced, target, splits=False)
        if len(whole.programs) == len(sequence.programs) and not capacity_of(target).is_wide:
            raise
    return whole, list(map(lower, whole.programs))
