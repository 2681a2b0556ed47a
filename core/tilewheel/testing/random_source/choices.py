"""The decisions that make a kernel. Each is one byte, and a lower byte gives a simpler kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Choices:
    def __init__(self, byte: Callable[[], int]) -> None:
        self._source, self._last = byte, 0

    def byte(self) -> int:
        self._last = self._source()
        return self._last

    def variation(self, count: int) -> int:
        """One of `count`, from the low bits of the last byte, which hardly count in its own decision.

        It draws nothing, so a seed keeps the rest of its kernel.
        """
        return self._last % count

    def together(self, make: Callable[[], Item]) -> Item:
        """Marks the decisions of `make` as one part, which a shrinker may drop or move whole."""
        return make()

    def below(self, count: int) -> int:
        return self.byte() * count >> 8

    def chance(self, probability: float) -> bool:
        return self.byte() >= 256 * (1 - probability)

    def pick(self, items: Sequence[Item]) -> Item:
        return items[self.below(len(items))]

    def weighted(self, **weights: int) -> str:
        return self.pick([name for name, weight in weights.items() for _ in range(weight)])

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        left = list(items)
        return [left.pop(self.below(len(left)) if len(left) > 1 else 0) for _ in items]
