"""Chooses the calls with which `tilewheel check` tries a kernel: ones that it accepts, and that store something."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilewheel as tw
from tilewheel import ir
from tilewheel.checking.case import Case, compare
from tilewheel.checking.samples import Sample, cells_for, with_extents
from tilewheel.checking.survey import estimate_work, index_uses, largest_step
from tilewheel.interpreter.machine import DEFAULT_TILE
from tilewheel.language import Variant

_CELLS = 3000
_LEAST_RAGGED, _SHORT = 7, 3
_MOST_CELLS, _MOST_STEPS = 1 << 22, 4000
"""What the interpreter does in about a second."""
_STEPS = 3
_ONE_ON_AN_EDGE_IN = 20_000


@dataclass(frozen=True)
class Run:
    case: Case
    expected: tuple[ir.Array, ...]
    """What the interpreter gave."""
    remark: str = ""
    """The Dim that is long in it."""

    def check(self, function: Callable[..., Any], tolerance: float | None) -> None:
        """Asserts that `function`, the kernel compiled for NumPy arrays, gives the same."""
        results = list(self.case.call(function))
        if any(np.asarray(each).dtype.kind in "fV" for each in self.case.arguments()):
            # Among so many floats, a few lie within a rounding error of where an integer made from them changes.
            for place, (got, want) in enumerate(zip(results, self.expected, strict=True)):
                if want.dtype.kind in "iu" and np.count_nonzero(got != want) <= want.size // _ONE_ON_AN_EDGE_IN:
                    results[place] = np.where(np.maximum(got, want) - np.minimum(got, want) == 1, want, got)
        compare(self.case, results, self.expected, tolerance)


class NothingStored(Exception):
    def __str__(self) -> str:
        return "it stored no finite value with any of the sample arguments, so there is nothing to compare"


FAULTS = (IndexError, ValueError, MemoryError, NothingStored, tw.Error)


def choose_runs(
    kernel: tw.Kernel, variant: Variant, sequence: ir.Sequence, shapes: Sequence[Variant], longest: int
) -> list[Run]:
    """One with ragged extents, and for each open Dim one in which it is long enough to span a backend's tiles.

    Args:
        shapes: Extents that the author lists, which serve if the kernel does not take others.
        longest: How long that is.

    Raises:
        One of `FAULTS`, from the interpreter's run with ragged extents, if no extents serve.
    """
    uses, signature = index_uses(sequence), kernel.signature
    ragged = with_extents(signature, variant, cells_for(sequence, _CELLS), _LEAST_RAGGED)
    names = [name for name in ragged if name not in variant]
    even = {**variant, **dict.fromkeys(names, min((ragged[name] for name in names), default=0))}  # type: ignore[type-var]
    if not Sample(kernel, ragged, uses).has_room and Sample(kernel, even, uses).has_room:
        ragged = even
    try:
        runs = [_run(Sample(kernel, ragged, uses), DEFAULT_TILE)]
    except FAULTS as fault:
        # Extents that are too few for distinct indices make a scatter race, and a kernel may ask for equal ones.
        may_be_the_samples = not isinstance(fault, IndexError) and (uses.indices or not isinstance(fault, tw.Error))
        equal = [{**variant, **dict.fromkeys(names, 16)}] if names and may_be_the_samples else []
        listed = [{**shape, **variant} for shape in shapes if {*names} <= shape.keys() and names]
        for sized in (*equal, *listed):
            try:
                return [_run(Sample(kernel, sized, uses), _tile_for(sized))]
            except FAULTS:
                continue
        raise
    longest = max(longest, _STEPS * largest_step(sequence))
    for name in (dim.name for dim in signature.dims if dim.name in names and dim.at_most is None):
        long = next(_long(kernel, sequence, {**variant, **dict.fromkeys(names, _SHORT)}, name, longest), None)
        # Where indices repeat, the threads of a long call decide which store wins.
        if long is not None and long[name] > ragged[name] and Sample(kernel, long, uses).has_room:  # type: ignore[operator]
            try:
                runs.append(replace(_run(Sample(kernel, long, uses), _tile_for(long)), remark=f"{name}={long[name]}"))
            except (IndexError, tw.Error):
                if not uses.indices and not shapes:
                    raise
            except FAULTS:
                continue
    return runs


def _tile_for(sized: Variant) -> int:
    return max(DEFAULT_TILE, *(size // (_STEPS + 1) for size in sized.values() if isinstance(size, int)), 0)


def _long(kernel: tw.Kernel, sequence: ir.Sequence, short: Variant, name: str, length: int) -> Iterator[Variant]:
    """Longest first, of those that the interpreter can afford."""
    while length > _SHORT:
        sized = {**short, name: length + 3}
        extents = {key: size for key, size in sized.items() if isinstance(size, int)}
        cells, steps = estimate_work(sequence, extents, _tile_for(sized))
        shapes = [parameter.shape or () for parameter in kernel.signature.parameters]
        sizes = [math.prod(ir.evaluate_extent(extent, extents) or 0 for extent in shape) for shape in shapes]
        if max([cells, *sizes]) <= _MOST_CELLS and steps <= _MOST_STEPS:
            yield sized
        length //= 2


def _run(usual: Sample, tile: int) -> Run:
    interpreted, first = tw.interpret(usual.kernel, tile=tile), None
    results: list[tuple[ir.Array, ...]] = []
    for changes in ({}, {"is_positive": True}, {"first_integer": 1}, {"first_integer": 0}):
        try:
            sample = replace(usual, **changes)
            case = sample.with_valid_indices(lambda case: results.append(case.call(interpreted))).case()
            if _shows_a_store(case, results[-1]):
                return Run(case, results[-1])
        except (IndexError, ValueError) as error:
            first = first or error
    raise first or NothingStored


def _shows_a_store(case: Case, results: Sequence[ir.Array]) -> bool:
    given = case.keywords()
    written = [given[name] for name in case.written()]
    pairs = zip(written, results, strict=True)
    return any(((after != before) & np.isfinite(after.astype(np.float64))).any() for before, after in pairs)
