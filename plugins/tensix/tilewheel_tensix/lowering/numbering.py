"""Gives each buffer one of the chip's few indices, which those that are never in use together may share."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewheel import ir

from tilewheel_tensix.spatial import Buffer, Handshake, Multicast, Statement, narrows_exponents


def number_buffers(
    statements: Sequence[Statement], drafted: Mapping[str, Buffer], permanent: Sequence[Buffer], limit: int
) -> tuple[Buffer, ...]:
    """Sharing between kernels costs overlap, so that is done only if there would be more indices than `limit`.

    Args:
        statements: Those of all three kernels, in the draft's order.
        permanent: The buffers that never share.
    """
    for across_kernels in (False, True):
        numbered = _shared(statements, drafted, across_kernels)
        rest = list(permanent)
        if narrows_exponents([*numbered, *rest]):
            rest.append(Buffer("wide_exponents", 0, ir.bf16, 1, "compute", "compute", "scratch"))
        taken = len({buffer.index for buffer in numbered})
        if taken + len(rest) <= limit:
            break
    return (*numbered, *(replace(buffer, index=index) for index, buffer in enumerate(rest, taken)))


def _shared(statements: Sequence[Statement], drafted: Mapping[str, Buffer], across_kernels: bool) -> list[Buffer]:
    """A buffer takes over the index of a like one which is done with."""
    handshakes = [(place, each) for place, each in enumerate(statements) if isinstance(each, Handshake)]
    first = {each.buffer: place for place, each in reversed(handshakes)}
    last = {each.buffer: place for place, each in handshakes}
    pushed = {each.buffer: each.pages for _, each in handshakes}
    multicast = {each.buffer for each in statements if isinstance(each, Multicast)}
    indices = itertools.count()
    occupants: dict[object, list[Buffer]] = defaultdict(list)
    numbered = []
    for name in sorted(first, key=first.__getitem__):
        buffer = drafted[name]
        may_share = name not in multicast and (across_kernels or buffer.producer == buffer.consumer)
        alike = occupants[buffer.configuration, pushed[name]] if may_share else []
        done = next((place for place, other in enumerate(alike) if last[other.name] < first[name]), None)
        numbered.append(replace(buffer, index=next(indices) if done is None else alike.pop(done).index))
        alike.append(numbered[-1])
    return numbered
