"""Finds the accesses that take every other element, as of complex numbers. They are split and joined in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewheel import analysis, ir
from tilewheel.analysis import shift
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import density, line_along


def takes_every_other(access: ir.Load | ir.Store, axis: Axis) -> bool:
    """If the argument is dense. A vector of 64-bit lanes takes two registers, which GCC shuffles a lane at a time."""
    line, memory = line_along(access, axis), access.memory
    return bool(
        line and line.repeats == 1 and density(access, axis) == 2 and memory.dtype.bits < 64 and not memory.mode.adds
    )


def runs_backwards(access: ir.Load | ir.Store, axis: Axis) -> bool:
    """Whether its vectors are reversed in registers, under the same terms."""
    memory = access.memory
    return density(access, axis) == -1 and memory.dtype.bits < 64 and not memory.mode.adds


def find_partners(roots: Sequence[ir.Node], axis: Axis) -> dict[ir.Store, tuple[ir.Store, ir.Store]]:
    """For each store that fills a run of memory together with another, those of the even and the odd elements."""
    stores = [root for root in roots if isinstance(root, ir.Store) and takes_every_other(root, axis)]
    partners: dict[ir.Store, tuple[ir.Store, ir.Store]] = {}
    for even, odd in itertools.permutations(stores, 2):
        if even.memory is odd.memory and even not in partners and odd not in partners:
            *others, last = map(shift, even.indices, odd.indices)
            if last == analysis.Polynomial.of(1) and all(other == analysis.Polynomial() for other in others):
                partners[even] = partners[odd] = even, odd
    return partners
