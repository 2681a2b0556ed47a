"""Prints a second version of a loop over segments or rows, for when those are short and their operands are dense.

Its steps then test neither their counter nor a stride. They are few instructions each, so more misses overlap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from tilewheel import ir

from tilewheel_cpu.analysis.accesses import line_along
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.schedule.fusion import Nest

_MOST_STEPS = 4096


def has_lean_version(code: Code, loop: ir.Loop) -> bool:
    level = loop.over
    is_segment = isinstance(level, ir.Range) and ir.constant(level.step) == 1 and level.counter in code.loaded
    return is_segment and all(not isinstance(n, ir.Region | ir.Dot) and len(ir.loop_axes(n)) < 2 for n in loop.body)


@contextlib.contextmanager
def lean_version(code: Code, loop: ir.Loop) -> Iterator[None]:
    """Opens the `if` for it."""
    level, accesses = loop.over, [node for node in ir.accesses(loop.body) if node.indices]
    assert isinstance(level, ir.Range)
    start, stop = code.scalar(level.start), code.scalar(level.stop)
    pairs = (pair for node in accesses for pair in zip(node.indices, node.memory.extents, strict=True))
    counted = dict.fromkeys(pair for pair in pairs if pair[0] is level.counter)
    strides = dict.fromkeys(code.stride(node.memory, len(node.indices) - 1) for node in accesses)
    tests = [f"{start} >= 0", f"(i64){stop} - {start} <= {_MOST_STEPS}"]
    tests += [f"{stop} <= {code.scalar(extent)}" for _, extent in counted]
    tests += [f"{code.count(axis)} < 4 * W" for axis in ir.union_axes(ir.nodes_of(loop.body, ir.Value))]
    with _when_dense(code, strides, tests):
        code.in_range.update(counted)
        yield
        code.in_range.difference_update(counted)
        code.line(f"POLL(8 * {code.count_of(level)})")


@contextlib.contextmanager
def lean_rows(code: Code, nest: Nest) -> Iterator[None]:
    """Opens the `if` for that version of a nest."""
    axis, lines = nest.axes[-1], code.plan.fusion.lines(nest)
    strides = dict.fromkeys(code.stride(node.memory, line.place) for node in lines if (line := line_along(node, axis)))
    tests = [f"{code.count(axis)} < 4 * W"]
    tests += [f"!{code.is_streamed(node.memory)}" for node in lines if code.plan.may_stream(node)]
    with _when_dense(code, strides, tests):
        yield


@contextlib.contextmanager
def _when_dense(code: Code, strides: Collection[str], tests: Sequence[str]) -> Iterator[None]:
    """Inside, constants hide the strides."""
    with code.block(f"if ({' && '.join(dict.fromkeys([*tests, *(f'{stride} == 1' for stride in strides)]))})"):
        for stride in strides:
            code.line(f"const i64 {stride} = 1;")
        yield
