"""Times contestants in turns on the CPU, and states each result as a ratio to the fastest peer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Contestants = dict[str, Callable[[], object]]

OURS = "tilewheel"
PAUSE = 0.25
"""Between turns, since another library's idle threads spin for a while."""


@dataclass(frozen=True)
class Result:
    work: str
    unit: str
    rates: Mapping[str, float]
    """By contestant; higher is better."""
    target: float | None = None

    @property
    def peer(self) -> str:
        return max((name for name in self.rates if name != OURS), key=self.rates.__getitem__)

    @property
    def ratio(self) -> float:
        return self.rates[OURS] / self.rates[self.peer]

    def against(self, *peers: str, target: float | None = None) -> Result:
        return Result(self.work, self.unit, {name: self.rates[name] for name in (OURS, *peers)}, target)

    def __str__(self) -> str:
        verdict = "" if self.target is None else f"{'meets' if self.ratio >= self.target else 'MISSES'} {self.target}"
        rates = ", ".join(f"{name} {rate:.1f}" for name, rate in self.rates.items())
        return f"{self.work:<44}{self.ratio:5.2f} x {self.peer:<22}{verdict:<12}{self.unit}: {rates}"


def race(
    work: str,
    amount: float,
    unit: str,
    contestants: Mapping[str, Callable[[], object]],
    *,
    target: float | None = None,
    turns: int = 5,
    seconds: float = 0.15,
) -> Result:
    """Each contestant's rate is `amount` over its median call, in its best turn."""
    rates = dict.fromkeys(contestants, 0.0)
    for _ in range(turns):
        for name, call in contestants.items():
            time.sleep(PAUSE)
            call()
            times: list[float] = []
            until = time.perf_counter() + seconds
            while (start := time.perf_counter()) < until or len(times) < 2:
                call()
                times.append(time.perf_counter() - start)
            rates[name] = max(rates[name], amount / statistics.median(times))
    return Result(work, unit, rates, target)
