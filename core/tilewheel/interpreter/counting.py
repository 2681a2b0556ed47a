"""Counts a program's floating-point operations from its loops' bounds, without running it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewheel import ir
from tilewheel.interpreter.host import launches

_MOVES = ("cast", "bitcast", "broadcast", "where")


def count_operations(sequence: ir.Sequence, scalars: Mapping[str, Any]) -> int | None:
    """Two for each term of a dot, and one for each other result or term. Every extent must be fixed.

    None if some arithmetic is under a bound or a condition that changes as the program runs.
    """
    counts = [_count(launch.program, values) for launch, values in launches(sequence, {}, scalars)]
    return None if None in counts else sum(filter(None, counts))


def _count(program: ir.Program, arguments: Mapping[ir.Value, ir.Array]) -> int | None:
    known: dict[ir.Node, ir.Array] = {**arguments}  # type: ignore[dict-item]
    for node in program.prelude:
        if isinstance(node, ir.Const):
            known[node] = np.asarray(node.value, node.dtype.numpy)
        elif isinstance(node, ir.Map):
            known[node] = ir.apply(node.op, node.dtype, [known[arg] for arg in node.args])
    total = 0
    for node, around in ir.walk_nested(program):
        is_arithmetic = isinstance(node, ir.Dot | ir.Reduce | ir.Scan | ir.Fold) or (
            isinstance(node, ir.Map) and node.op not in _MOVES
        )
        if not (is_arithmetic and isinstance(node, ir.Value) and node.dtype.is_float):
            continue
        axes = set(ir.union_axes((node, *ir.inputs(node))))
        count = math.prod(axis.size or 0 for axis in axes if axis.extent is not None) * (1 + isinstance(node, ir.Dot))
        if any(isinstance(region, ir.If) for region in around):
            return None
        for level in reversed([level for region in around for level in ir.levels(region)]):
            if isinstance(level, ir.Tiles) and level.parent is not None:
                axes |= {level.parent} if level.axis in axes else set()
            elif isinstance(level, ir.Threads):
                count *= level.count
            elif isinstance(level, ir.While) or not all(bound in known for bound in ir.bounds(level)):
                return None
            elif isinstance(level, ir.Range) or level.axis in axes:
                start, stop, *step = (int(known[bound]) for bound in ir.bounds(level))
                count *= len(range(start, stop, *step)) if all(step) else 0
        total += count
    return total
