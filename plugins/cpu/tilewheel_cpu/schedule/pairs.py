"""Finds the accesses that are shuffled in registers: those that run backwards, or take one of a pair of elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.analysis import shift
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import density, line_along


def shuffled_step(access: ir.Load | ir.Store, axis: Axis, is_wide: bool) -> int | None:
    """-1 or 2, if the argument is dense. GCC shuffles a vector of two registers a lane at a time."""
    line, memory, step = line_along(access, axis), access.memory, density(access, axis)
    fits = line and line.repeats == 1 and (is_wide or memory.dtype.bits < 64) and not memory.mode.adds
    return int(step) if fits and step in (-1, 2) else None


def find_partners(roots: Sequence[ir.Node], axis: Axis, is_wide: bool) -> dict[ir.Store, tuple[ir.Store, ir.Store]]:
    """For each store that fills a run of memory together with another, those of the even and the odd elements."""
    stores = [root for root in roots if isinstance(root, ir.Store) and shuffled_step(root, axis, is_wide) == 2]
    partners: dict[ir.Store, tuple[ir.Store, ir.Store]] = {}
    for even, odd in itertools.permutations(stores, 2):
        if even.memory is odd.memory and even not in partners and odd not in partners:
            *others, last = map(shift, even.indices, odd.indices)
            if last == analysis.Polynomial.of(1) and all(other == analysis.Polynomial() for other in others):
                partners[even] = partners[odd] = even, odd
    return partners
