"""Refuses what the chip cannot do, and rewrites the operations that it lacks into those that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewheel import analysis, ir, passes
from tilewheel.ir import Builder, Const, Dot, Map, Node, Program, Reduce, Value, call, i32

from tilewheel_tensix.chips import TILE, Settings, SpatialTarget
from tilewheel_tensix.lowering.adds import expand_adds, loop_over_shared_cells
from tilewheel_tensix.lowering.dense import pack_densely

_EXPONENT = 0x7F80_0000
_LARGEST_INVERTIBLE = 2.0**126


def prepare(program: Program, target: SpatialTarget, settings: Settings) -> Program:
    _refuse_the_impossible(program, target)
    pipeline: tuple[Callable[[Program], Program], ...] = (
        functools.partial(passes.expand_operations, native=target.native),
        passes.expand_scaled_dots,
        functools.partial(expand_reductions, exact_dots=settings.exact_dots),
        functools.partial(split_wide_tiles, target=target),
        passes.refine_powers,
        functools.partial(passes.loop_long_sums, longest=passes.PLAIN_ADDS * TILE),
        functools.partial(passes.compensate_carries, tile=TILE),
        loop_over_shared_cells,
        expand_adds,
        functools.partial(pack_densely, settings=settings),
        share_reciprocals,
        put_constants_last,
    )
    return passes.run_passes(program, pipeline)


def _refuse_the_impossible(program: Program, target: SpatialTarget) -> None:
    for dim in program.dims:
        raise target.refusal(
            f"needs fixed extents, and `{dim.name}` is not fixed",
            program.location,
            f"list the shapes of {program.name} under [tool.tilewheel.shapes], or pass {dim.name}=...",
        )
    target.require_dtypes([*program.operands, *(each for each in program.scalars if each.dtype.is_float)])
    if cause := analysis.beyond_tiles(replace(program, shared=())):
        raise target.refusal(*cause)
    target.require_dtypes(node for node in ir.nodes_of(program, Value) if node.dtype.is_float)


def expand_reductions(program: Program, exact_dots: bool) -> Program:
    """The places of extremes, and the dots that the matrix engine is not to do."""

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        new = Builder(node.location)
        if isinstance(node, Reduce) and node.op in ("argmax", "argmin"):
            return new.giving(passes.place_of_extreme(new, node))
        if isinstance(node, Dot):
            is_exact = not node.dtype.is_float or (exact_dots and node.left.dtype is ir.f32)
            return new.giving(passes.dot_as_sum(new, node)) if is_exact or node.left.axes == node.right.axes else None
        return None

    return passes.hoist_uniform(ir.rewrite(program, expand))


def split_wide_tiles(program: Program, target: SpatialTarget) -> Program:
    """The data-movement cores do 64-bit arithmetic element by element, but no tile or memory holds it."""
    held = [node.source for node in ir.nodes_of(program, Reduce)] + [*ir.nodes_of(program, ir.Scan)]
    held += [value for node in ir.nodes_of(program, ir.Loop, ir.If) for value in ir.results(node) if value.axes]
    if any(value.dtype.bits > 32 for value in held) or any(memory.dtype.bits > 32 for memory in program.shared):
        program = passes.split_wide_integers(program)
    target.require_dtypes(program.shared)
    return program


def share_reciprocals(program: Program) -> Program:
    """A divisor that many elements share has its reciprocal taken once."""

    def expand(node: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(node, Map) and node.op == "div" and node.args[1].axes != node.axes):
            return None
        new, (dividend, divisor) = Builder(node.location), node.args
        if isinstance(divisor, Const) and 1 / _LARGEST_INVERTIBLE <= abs(divisor.value) <= _LARGEST_INVERTIBLE:
            if abs(math.frexp(divisor.value)[0]) == 0.5:
                return new.giving(dividend * (1 / divisor.value))
            return new.giving(_quotient(dividend, divisor, new.const(1 / divisor.value, node.dtype)))
        # The reciprocal of a larger one would flush to 0.
        scale = new.map("where", abs(divisor) < _LARGEST_INVERTIBLE, 1.0, 0.25)
        scaled = new.value(divisor * scale)
        return new.giving(_quotient(dividend, scaled, new.value(1 / scaled)) * scale)

    return passes.hoist_uniform(ir.rewrite(program, expand))


def _quotient(dividend: Value, divisor: Value, inverse: Value) -> ir.Expression:
    """One correction makes an exact quotient come out exact."""
    estimate = dividend * inverse
    corrected = call("fma", call("fma", -estimate, divisor, dividend), inverse, estimate)
    return call("where", call("eq", corrected.bitcast(i32) & _EXPONENT, _EXPONENT), estimate, corrected)


def put_constants_last(program: Program) -> Program:
    """A product by a power of two is then found to be a shift."""

    def swap(node: Node, _: Node) -> Sequence[Node] | None:
        is_backwards = isinstance(node, Map) and node.op == "mul" and isinstance(node.args[0], Const)
        return [replace(node, args=node.args[::-1])] if is_backwards and isinstance(node, Map) else None

    return ir.rewrite(program, swap)
