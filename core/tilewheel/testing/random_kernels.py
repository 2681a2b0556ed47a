"""Random kernels with their calls, and the comparison of a backend with the interpreter on them.

`python -m tilewheel.testing.fuzz` runs many. Only the strategy and `shrink` need Hypothesis.

Example:
    @given(random_kernels())
    def test_matches_the_interpreter(random):
        random.check(lambda kernel: tw.compile(kernel, "mybackend"))
"""

from __future__ import annotations

import functools
import linecache
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewheel as tw
from tilewheel import interpreter, ir
from tilewheel.checking.case import expect_index_error, goes_out_of_range
from tilewheel.frontend import trace
from tilewheel.ir import DTYPES, Array, DType
from tilewheel.testing.random_arrays import make_array
from tilewheel.testing.random_source import EXTENTS, LARGEST_EXTENT, Choices, Operand, Writer

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["EXTENTS", "RandomKernel", "Recipe", "random_kernel", "random_kernels"]

_OTHER_EXTENTS = (0, 1, 1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65)


@dataclass(frozen=True, repr=False)
class RandomKernel:
    source: str
    operands: tuple[Operand, ...]
    extents: dict[str, int]
    seed: int
    """Of the operands' values."""
    scalars: Mapping[str, int] = field(default_factory=dict)
    variant: Mapping[str, ir.Choice] = field(default_factory=dict)
    other_extents: Mapping[str, int] | None = None
    """Those of a second call of the same compiled kernel."""
    features: frozenset[str] = frozenset()
    batch: str | None = None
    """A Dim that the backend gets as two extents."""

    def __repr__(self) -> str:
        calls = " and then ".join(str(dict(extents)) for extents in self._calls)
        notes = [f"# extents {calls}; scalars {self.scalars}; values from seed {self.seed}"]
        for each in self.operands:
            facts = [f"{each.values} values"] * (each.values != "small") + [each.layout] * (each.layout != "contiguous")
            facts += [f"tolerance {each.tolerance:.2g}"] * bool(each.tolerance)
            notes += [f"# {each.name}: {', '.join(facts)}"] * bool(facts)
        return "\n".join([*notes, self.source])

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomKernel, tuple(getattr(self, each.name) for each in fields(self))

    def load(self) -> tw.Kernel:
        return self._kernel

    @functools.cached_property
    def _kernel(self) -> tw.Kernel:
        name = f"<random kernel {zlib.crc32(self.source.encode())}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(keepends=True), name
        scope: dict[str, Any] = {"__name__": "random_kernel"}
        exec(compile(self.source, name, "exec"), scope)
        kernel: tw.Kernel = scope["random_kernel"]
        return kernel

    @functools.cached_property
    def sequence(self) -> ir.Sequence:
        return trace(self.load(), dict(self.variant))

    @property
    def _calls(self) -> list[Mapping[str, int]]:
        return [self.extents] + [other for other in [self.other_extents] if other and other != self.extents]

    def keywords(self, extents: Mapping[str, int] | None = None) -> dict[str, Any]:
        """Fresh arguments by name, without the omitted ones."""
        random = np.random.default_rng(self.seed)
        passed = [operand for operand in self.operands if operand.layout != "omitted"]
        return {**{each.name: make_array(random, each, extents or self.extents) for each in passed}, **self.scalars}

    def arguments(self) -> list[Any]:
        """The same in order. None stands for an omitted operand."""
        keywords = self.keywords()
        return [*(keywords.get(operand.name) for operand in self.operands), *self.scalars.values()]

    def _interpret(self, extents: Mapping[str, int], tile: int, strict: bool) -> list[Array]:
        arrays = self.keywords(extents)
        for operand, memory in zip(self.operands, self.sequence.operands, strict=True):
            if operand.layout == "omitted" or operand.mode == "Exclusive":
                shape = [ir.evaluate_extent(extent, extents) or 0 for extent in memory.shape]
                arrays[operand.name] = np.zeros(shape, operand.dtype.numpy)
        interpreter.run_sequence(self.sequence, arrays, extents, self.scalars, strict=strict, tile=tile)
        return [arrays[operand.name] for operand in self.operands if operand.mode]

    @functools.cached_property
    def expected(self) -> list[list[Array]]:
        """The results of each call, on which the interpreter agrees with itself at two tile sizes."""
        longest = max(self.extents.values(), default=0)
        coarse, fine = max(32, longest * 2 // 3), max(11, longest // 3 + 1)
        strict = "indices out of range" not in self.features
        results = [self._interpret(extents, coarse, strict) for extents in self._calls]
        self._compare(self._interpret(self.extents, fine, False), results[0], "the interpreter at another tile size")
        return results

    def _spread(self, array: Array, operand: Operand) -> Array:
        """A view with two extents in place of the Batch."""
        if self.batch not in operand.shape:
            return array
        shape, place = list(array.shape), operand.shape.index(self.batch)
        outer = next(factor for factor in (3, 2, 1) if shape[place] % factor == 0)
        shape[place : place + 1] = outer, shape[place] // outer
        return array.reshape(shape)

    def _compare(self, results: Sequence[Array], expected: Sequence[Array], label: str) -> None:
        written = [operand for operand in self.operands if operand.mode]
        for operand, got, want in zip(written, results, expected, strict=True):
            heading = f"`{operand.name}` from {label}"
            assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{heading} is {got.dtype}{got.shape}"
            if operand.dtype.is_float:
                with np.errstate(invalid="ignore"):
                    got, want = got.astype(np.float64), want.astype(np.float64)
                wrong = ~np.isclose(got, want, 0, operand.tolerance, equal_nan=True)
            else:
                wrong = got != want
            if np.any(wrong):
                first = tuple(map(int, np.argwhere(wrong)[0]))
                raise AssertionError(
                    f"{heading} is wrong in {np.sum(wrong)} cells of {got.shape}: "
                    f"at {list(first)} it is {got[first]}, and should be {want[first]}"
                )

    def check(self, compile: Callable[[tw.Kernel], Callable[..., Any]], *, calls: int = 2) -> None:
        """Asserts that the compiled kernel gives what the interpreter does at two tile sizes.

        Args:
            calls: 1 leaves out the call with other extents, for which some targets would compile again.
        """
        function = compile(self.load())

        def call(extents: Mapping[str, int], expected: Sequence[Array]) -> None:
            given = self.keywords(extents)
            given |= {each.name: self._spread(given[each.name], each) for each in self.operands if each.name in given}
            results = function(**given)
            shaped = list(map(self._spread, expected, (each for each in self.operands if each.mode)))
            self._compare(results if isinstance(results, tuple) else (results,), shaped, "the backend")

        is_wild = "indices out of range" in self.features
        for extents, expected in zip(self._calls[:calls], self.expected, strict=False):
            try:
                if is_wild and goes_out_of_range(functools.partial(self._interpret, extents, 32, True)):
                    expect_index_error(functools.partial(call, extents, expected))
                else:
                    call(extents, expected)
            except tw.KernelError as error:
                if not (is_wild and "always goes out of range" in error.message):
                    raise


@dataclass(frozen=True)
class Recipe:
    """What random kernels may use."""

    dtypes: Sequence[DType] = DTYPES
    """These must hold f32, i32 and boolean."""
    without: Collection[str] = ()
    """Names from `random_source.OPTIONAL`."""
    largest: int = LARGEST_EXTENT

    def make(self, choices: Choices) -> RandomKernel:
        writer = Writer(choices, self.dtypes, without=self.without, largest=self.largest)
        source = writer.write()
        others = {
            dim: extent if dim in writer.fixed else choices.pick([extent, *(e for e in _OTHER_EXTENTS if e < extent)])
            for dim, extent in writer.extents.items()
        }
        others |= {"V": max(others["V"], 1)} if "V" in others else {}
        operands, features = tuple(writer.operands), frozenset(writer.features)
        given = writer.extents, choices.byte(), writer.scalars, writer.variant
        return RandomKernel(source, operands, *given, others, features, writer.batch)

    def seeded(self, random: Random) -> RandomKernel:
        return self.make(Choices(lambda: random.getrandbits(8)))


def _recipe(dtypes: Sequence[DType], threads: bool, without: Collection[str], largest: int) -> Recipe:
    return Recipe(dtypes, {*without, *(() if threads else ("threads", "atomics"))}, largest)


def random_kernel(
    random: Random,
    dtypes: Sequence[DType] = DTYPES,
    threads: bool = True,
    *,
    without: Collection[str] = (),
    largest: int = LARGEST_EXTENT,
) -> RandomKernel:
    return _recipe(dtypes, threads, without, largest).seeded(random)


def random_kernels(
    dtypes: Sequence[DType] = DTYPES,
    threads: bool = True,
    *,
    without: Collection[str] = (),
    largest: int = LARGEST_EXTENT,
) -> SearchStrategy[RandomKernel]:
    """A Hypothesis strategy for valid kernels that use only `dtypes`, which must hold f32, i32 and boolean."""
    from tilewheel.testing.shrinking import strategy

    return strategy(_recipe(dtypes, threads, without, largest))
