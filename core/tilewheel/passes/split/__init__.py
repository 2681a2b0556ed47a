"""Splits the long loops and rows of a launch over the machine, for calls whose grid would not fill it.

`chains` finds what runs along one long extent, `cost` says at the call into how many parts to cut it, `partials` says
what each part leaves in scratch and how those are combined, and `programs` writes the launches. The parts depend only
on the extents and are combined in a fixed order, so results repeat bit for bit. `segments` does the same
for loops whose bounds are loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewheel import ir
from tilewheel.passes.split.chains import Obstacle, find_chain, survey
from tilewheel.passes.split.cost import Capacity, cut
from tilewheel.passes.split.programs import split_steps
from tilewheel.passes.split.segments import find_segments, segment_steps
from tilewheel.passes.steps import host_of, replace_launches, with_arguments

__all__ = ["Capacity", "missed_splits", "split_long_loops"]


def split_long_loops(sequence: ir.Sequence, capacity: Capacity) -> ir.Sequence:
    def split(launch: ir.Launch) -> Sequence[ir.Node] | None:
        program = launch.program
        host, uniform = host_of(program)
        # A few threads that take instances as they come even out long rows by themselves.
        is_wanted = capacity.is_wide or capacity.is_eager
        if is_wanted and (segments := find_segments(program, uniform, _flags(sequence, launch))):
            segment_steps(host, segments, capacity, uniform)
            return with_arguments(host.nodes, launch)
        if (chain := find_chain(program, uniform, _flags(sequence, launch))) is None:
            return None
        parts = cut(host, chain, capacity, uniform)
        whole = ir.Launch(program, program.operands, program.dims, program.scalars, location=launch.location)
        host.branch(parts.is_worthwhile, lambda: split_steps(host, chain, parts), lambda: host.nodes.append(whole))
        return with_arguments(host.nodes, launch)

    if capacity.instances == 1:
        return sequence
    return replace_launches(sequence, split)


def missed_splits(
    sequence: ir.Sequence, launch: ir.Launch, capacity: Capacity
) -> Iterator[tuple[Obstacle, ir.Block, ir.Value]]:
    """Each obstacle in a launch, and a block of its program's arguments that gives whether a split was wanted."""
    host, uniform = host_of(launch.program)
    for found in survey(launch.program, uniform, _flags(sequence, launch)):
        if isinstance(found, Obstacle):
            is_wanted = cut(host, found.chain, capacity, uniform).is_worthwhile
            yield found, tuple(host.nodes), is_wanted


def _flags(sequence: ir.Sequence, launch: ir.Launch) -> list[ir.Memory]:
    pairs = zip(launch.program.operands, launch.operands, strict=True)
    return [own for own, given in pairs if given is sequence.faults]
