"""Builds a routine from values that are assigned once, and gives them the eight registers."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from tilewheel.ir import Location, f32, u32

from tilewheel_tensix.scalars import Expr, to_word
from tilewheel_tensix.vector.isa import (
    CONSTANT_REGISTERS,
    LANE_REGISTER,
    OPCODES,
    REGISTERS,
    TILE_ADDRESSES,
    Instruction,
    Routine,
    Sweep,
)


class OutOfRegisters(Exception):
    """More than eight values are alive at once."""


@dataclass(frozen=True, eq=False)
class Lanes:
    """32 bits in each lane."""

    recipe: tuple[str, int | Expr] | None = None
    """The one instruction that makes it from nothing, so that it need not be kept in a register."""
    fixed: int | None = None
    """The read-only register that holds it."""


Source = Lanes | float
"""A Python float stands for its f32, and an int for its 32 bits."""


@dataclass(frozen=True)
class _Step:
    op: str
    args: tuple[Lanes, ...]
    results: tuple[Lanes, ...]
    immediate: int | None
    origin: tuple[str, Location] | None


@dataclass
class Builder:
    """All loads must come before any store to the same place."""

    origin: tuple[str, Location] | None = None
    _steps: list[_Step] = field(default_factory=list)
    _recipes: dict[tuple[str, int | Expr], Lanes] = field(default_factory=dict)

    def lanes(self, source: Source) -> Lanes:
        if isinstance(source, Lanes):
            return source
        bits = to_word(source, f32 if isinstance(source, float) else u32)
        return self._recipe("constant", bits, CONSTANT_REGISTERS.get(bits))

    def _recipe(self, op: str, immediate: int | Expr, fixed: int | None = None) -> Lanes:
        return self._recipes.setdefault((op, immediate), Lanes((op, immediate), fixed))

    def splat(self, scalar: Expr) -> Lanes:
        if scalar.constant is not None:
            return self.lanes(to_word(scalar.constant, scalar.dtype))
        return self._recipe("splat", scalar)

    def rows(self, first: Expr) -> Lanes:
        """Each lane's row in the tile, plus `first`."""
        return self("add", self.shift(Lanes(fixed=LANE_REGISTER), -4), self._recipe("row_plus", first))

    def columns(self, first: Expr) -> Lanes:
        return self("add", self("bit_and", 14, Lanes(fixed=LANE_REGISTER)), self._recipe("column_plus", first))

    def load(self, register: int, address: int = 0) -> Lanes:
        return self._recipe("load", register * TILE_ADDRESSES + address)

    def store(self, value: Source, register: int, address: int = 0) -> None:
        self.emit("store", value, results=0, immediate=register * TILE_ADDRESSES + address)

    def emit(self, op: str, *args: Source, results: int, immediate: int | None = None) -> tuple[Lanes, ...]:
        made = tuple(Lanes() for _ in range(results))
        self._steps.append(_Step(op, tuple(map(self.lanes, args)), made, immediate, self.origin))
        return made

    def __call__(self, op: str, *args: Source, immediate: int | None = None) -> Lanes:
        return self.emit(op, *args, results=1, immediate=immediate)[0]

    def mad(self, a: Source, b: Source, c: Source = 0.0) -> Lanes:
        return self("multiply_add", a, b, c)

    def plus(self, a: Source, b: Source) -> Lanes:
        return self.mad(a, 1.0, b)

    def minus(self, a: Source, b: Source) -> Lanes:
        return self.mad(b, -1.0, a)

    def add(self, a: Source, b: Source) -> Lanes:
        """The sum of two integers."""
        if isinstance(b, int) and -2048 <= b < 2048:
            return self("add_small", a, immediate=b)
        return self("add", a, b)

    def subtract(self, a: Source, b: Source) -> Lanes:
        return self.add(a, -b) if isinstance(b, int) else self("subtract_from", b, a)

    def shift(self, bits: Source, left: int) -> Lanes:
        """To the right, with zeros, if `left` is negative."""
        return self("shift", bits, immediate=left)

    def rotate(self, lanes: Lanes, distance: int) -> Lanes:
        """To the right, within each row of eight."""
        for _ in range(distance):
            lanes = self("rotate", lanes)
        return lanes

    def each_row(self, lanes: Lanes) -> tuple[Lanes, ...]:
        """Each of the four rows, repeated in all four. No other value lives through this."""
        return self.emit("transpose", lanes, lanes, lanes, lanes, results=4)

    def sort(self, a: Source, b: Source) -> tuple[Lanes, ...]:
        """The smaller and the larger float, where −NaN is below everything and NaN above."""
        return self.emit("sort", a, b, results=2)

    def if_negative(self, test: Source, then: Source, otherwise: Source) -> Lanes:
        """`then` where the top bit of `test` is set."""
        if isinstance(otherwise, Lanes) and not otherwise.recipe:
            return self("move_if_negative", otherwise, then, test)
        return self("move_unless_negative", then, otherwise, test)

    def if_zero(self, test: Source, then: Source, otherwise: Source) -> Lanes:
        """`then` where no bit of `test` is set."""
        if isinstance(otherwise, Lanes) and not otherwise.recipe:
            return self("move_if_zero", otherwise, then, test)
        return self("move_unless_zero", then, otherwise, test)

    def finish(self, sweep: Sweep) -> Routine:
        """The routine, with as many of its constants made ahead of the sweep as there are registers to spare."""
        uses = Counter(arg for step in self._steps for arg in step.args if _is_invariant(arg))
        ranked = [value for value, _ in uses.most_common(REGISTERS)]
        routine = _Allocation(self._steps, []).routine(sweep)
        if all(step.op != "transpose" for step in self._steps):
            with contextlib.suppress(OutOfRegisters):
                for count in range(len(ranked)):
                    routine = _Allocation(self._steps, ranked[: count + 1]).routine(sweep)
        return routine


def _is_invariant(value: Lanes) -> bool:
    return value.fixed is None and value.recipe is not None and value.recipe[0] in ("constant", "splat")


class _Allocation:
    def __init__(self, steps: list[_Step], pinned: list[Lanes]) -> None:
        self._steps = steps
        self._pinned = {value: REGISTERS - 1 - place for place, value in enumerate(pinned)}
        self._held: dict[Lanes, int] = {}
        self._last_use = {arg: place for place, step in enumerate(steps) for arg in step.args}
        self._code: list[Instruction] = []
        self._origin: tuple[str, Location] | None = None

    def routine(self, sweep: Sweep) -> Routine:
        for place, step in enumerate(self._steps):
            self._origin = step.origin
            self._place(step, place)
        setup = [Instruction(v.recipe[0], (register,), v.recipe[1]) for v, register in self._pinned.items() if v.recipe]
        return Routine(sweep, tuple(setup), tuple(self._code))

    def _place(self, step: _Step, place: int) -> None:
        registers: list[int] = []
        for arg in step.args:
            registers.append(self._fetch(arg, registers))
        overwrites = OPCODES[step.op].overwrites if step.results else 0
        if step.op == "transpose":
            # It works on the first four registers and scrambles the rest, so only its one argument may be alive.
            for register in set(range(4)) - {registers[0]}:
                self._emit("move", register, registers[0])
            registers, self._held = list(range(4)), {}
        else:
            for slot, arg in enumerate(step.args[:overwrites]):
                is_spare = self._last_use[arg] == place or arg.recipe
                if arg in self._held and is_spare and step.args.count(arg) == 1:
                    del self._held[arg]
                else:
                    source, registers[slot] = registers[slot], self._free(registers)
                    self._emit("move", registers[slot], source)
        self._held = {value: at for value, at in self._held.items() if self._last_use.get(value, 0) > place}
        if step.results and not overwrites:
            registers.insert(0, self._free([]))
        self._emit(step.op, *registers, immediate=step.immediate)
        self._held |= {value: at for value, at in zip(step.results, registers, strict=False) if value in self._last_use}

    def _fetch(self, value: Lanes, busy: list[int]) -> int:
        if value.fixed is not None:
            return value.fixed
        if value in self._pinned:
            return self._pinned[value]
        if value not in self._held:
            assert value.recipe
            self._held[value] = self._free(busy)
            self._emit(value.recipe[0], self._held[value], immediate=value.recipe[1])
        return self._held[value]

    def _free(self, busy: list[int]) -> int:
        for register in range(REGISTERS - len(self._pinned)):
            if register not in busy and register not in self._held.values():
                return register
        for value, register in self._held.items():
            if value.recipe and register not in busy:
                return self._held.pop(value)
        raise OutOfRegisters

    def _emit(self, op: str, *registers: int, immediate: int | Expr | None = None) -> None:
        # A product takes two cycles, and the engine does not wait for it.
        if self._code and self._code[-1].op == "multiply_add" and self._code[-1].registers[0] in registers:
            self._code.append(Instruction("settle", origin=self._code[-1].origin))
        self._code.append(Instruction(op, registers, immediate, self._origin))
