"""Random kernels as a Hypothesis strategy, in which each decision is a draw, so that a failure shrinks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, settings, strategies
from hypothesis.database import InMemoryExampleDatabase

from tilewheel.testing.random_source import Choices

if TYPE_CHECKING:
    from tilewheel.testing.random_kernels import RandomKernel, Recipe

Item = TypeVar("Item")

_BYTE = strategies.integers(0, 255)
_MOST_DECISIONS = 4096


class _Drawn(Choices):
    def __init__(self, draw: strategies.DrawFn) -> None:
        super().__init__(lambda: draw(_BYTE))
        self._draw = draw

    def together(self, make: Callable[[], Item]) -> Item:
        return self._draw(strategies.none().map(lambda _: make()))


@strategies.composite
def strategy(draw: strategies.DrawFn, recipe: Recipe) -> RandomKernel:
    return recipe.make(_Drawn(draw))


class _StillFails(Exception):
    pass


def shrink(recipe: Recipe, seed: int, fails: Callable[[RandomKernel], bool], attempts: int) -> RandomKernel:
    """The simplest kernel that `fails` among up to `attempts` which Hypothesis derives from that of `seed`."""
    simplest = recipe.seeded(Random(seed))
    verdicts = {repr(simplest): True}
    is_planting = True

    @settings(
        database=InMemoryExampleDatabase(),
        phases=[Phase.reuse, Phase.shrink],
        deadline=None,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(strategy(recipe), strategies.data())
    def search(kernel: RandomKernel, data: strategies.DataObject) -> None:
        nonlocal simplest
        if is_planting:
            # Hypothesis takes a stored example that replays exactly for one that it has shrunk already.
            data.draw(_BYTE)
        if repr(kernel) not in verdicts:
            verdicts[repr(kernel)] = len(verdicts) <= attempts and fails(kernel)
        if verdicts[repr(kernel)]:
            simplest = min(kernel, simplest, key=lambda each: (len(each.source), sum(each.extents.values())))
            raise _StillFails

    random = Random(seed)
    with contextlib.suppress(_StillFails):
        search.hypothesis.fuzz_one_input(bytes(random.getrandbits(8) for _ in range(_MOST_DECISIONS)))  # type: ignore[attr-defined]
    is_planting = False
    with contextlib.suppress(_StillFails):
        search()
    return simplest
