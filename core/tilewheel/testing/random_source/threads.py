"""Random `threads` loops, with shared memory, atomics and subgroup operations, that have no race."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel.testing.random_source.statements import Statements
from tilewheel.testing.random_source.terms import SMALL, Axis, Term, cast, within

_EXCHANGES = (
    "shuffle_xor({}, 3)",
    "shuffle({}, 7 * subgroup.lane + shift)",
    "shuffle_up({}, 2)",
    "shuffle_down({}, 5)",
)
_VOTES = ("ballot({} > 1)", "any({} > 6)", "all({} != 7)")


class Threads(Statements):
    @contextlib.contextmanager
    def _threads(self, count: int) -> Iterator[None]:
        self.features.add("threads")
        with self.block(f"for t in threads({count})", Term("t", ir.i32, bound=count), trips=count // 2):
            self.in_threads = True
            yield
            self.in_threads = False

    def _own_value(self, dtype: DType, count: int, start: Term | None = None) -> Term:
        """What one thread works out, and perhaps trades with the others."""
        x = start or self.load([], values="small")
        if self.choose.chance(0.3):
            self.terms.append(x := self.name(x))
            self.statement([], 1)
            x = self.expression([], 0, True)
        x = self.decorated(x, [], 1, True)
        if count % 32 == 0 and self.may_use("subgroups") and self.choose.chance(0.4):
            self.features.add("subgroups")
            if self.choose.chance(0.3):
                x = Term(f"subgroup.{self.choose.pick(_VOTES).format(x.text)}.to(u32)", ir.u32, bound=2.0**32)
            else:
                x = replace(x, text=f"subgroup.{self.choose.pick(_EXCHANGES).format(x.text)}")
            x = self.name(x)
        return cast(within(x, 14, whole=True) if dtype.is_float else x, dtype)

    def atomic_dtype(self) -> DType:
        return self.dtype(lambda dtype: dtype.bits == 32 or (dtype.bits == 64 and self.may_use("64-bit atomics")))

    def atomic_op(self, dtype: DType) -> str:
        """One whose result is the same in any order."""
        self.features.add("64-bit atomics" if dtype.bits == 64 else "atomics")
        return self.choose.pick(("add", "add", "max", "min", "sub", *("or", "xor", "and") * dtype.is_integer))

    def _combine(self, cells: str, size: str, dtype: DType, count: int) -> None:
        """All threads meet in the cells, perhaps in a loop that strides over an extent."""
        op = self.atomic_op(dtype)
        with self._threads(count), contextlib.ExitStack() as stack:
            value, index = self._own_value(dtype, count), "t"
            if self.extents["K"] < 300 and self.choose.chance(0.3):
                stack.enter_context(self.block(f"for i in range(t, K, {count})"))
                index = f"{self.operand(ir.i32, ['K']).name}[i]"
            if self.choose.chance(0.3):
                stack.enter_context(self.block(f"if t % 3 != {self.choose.pick(('1', 'shift'))}"))
            self.line(f"atomic_{op}({cells}[{index} % {size}], {value.text})")

    def _exchange(self, cells: str, dtype: DType, count: int) -> None:
        """Each thread works on its own cell, with the atomics that give back what it held."""
        self.features.add("64-bit atomics" if dtype.bits == 64 else "atomics")
        with self._threads(count):
            value = self.name(self._own_value(dtype, count)).text
            forms = ("swap({}, {})", "cas({}, 1, {})", "add({}, {})", "max({}, {})")
            self.line(f"old = atomic_{self.choose.pick(forms).format(f'{cells}[t]', value)}")
            if self.choose.chance(0.3):
                self.line("fence()")
            self.line(f"atomic_store({cells}[t], atomic_load({cells}[t]) + 2 * old)")

    def shared_result(self, axes: Sequence[Axis]) -> Term:
        """Fills shared memory in a few phases, and reads it back at `axes`."""
        count = self.choose.pick((32, 5, 32, 40, 64))
        is_atomic = self.may_use("atomics") and self.choose.chance(0.6)
        dtype = self.atomic_dtype() if is_atomic else self.dtype()
        cells, is_filled = self.fresh("cells"), is_atomic and not self.choose.chance(0.3)
        self.line(f"{cells} = shared({dtype}[{count}]{', fill=1' * is_filled})")
        if not is_filled and self.choose.chance(0.4):
            row = self.load([Axis(str(count), str(count), True, count)], dtype, "small", odd=0)
            self.line(f"{cells}[:] = {row.text}")
        elif not is_filled:
            with self._threads(count):
                self.line(
                    f"{cells}[{self.choose.pick(('t', f'{count - 1} - t'))}] = {self._own_value(dtype, count).text}"
                )
        bound = SMALL * 2.0**10 if dtype.is_float else 2.0**dtype.bits
        if is_atomic and self.choose.chance(0.3):
            self._exchange(cells, dtype, count)
        elif is_atomic:
            self._combine(cells, self.choose.pick(("5", str(count))), dtype, count)
        if self.choose.chance(0.4):
            before, cells = cells, self.fresh("cells")
            self.line(f"{cells} = shared({dtype}[{count}])")
            with self._threads(count):
                other = Term(f"{before}[(3 * t + 1) % {count}]", dtype, bound=bound)
                self.line(f"{cells}[t] = {self._own_value(dtype, count, other).text}")
        if axes:
            index = " + ".join(axis.lanes for axis in axes)
            return Term(f"{cells}[({index}) % {count}]", dtype, frozenset(axes), bound)
        whole = Axis(str(count), str(count), True, count)
        return self.reduce(Term(f"{cells}[:]", dtype, frozenset([whole]), bound), whole, True, "sum")

    def threads_write(self) -> None:
        """Threads that write an operand themselves. The grid has no tiles."""
        count = self.choose.pick((32, 5, 40, 64))
        if self.may_use("atomics") and self.choose.chance(0.5):
            dtype = self.atomic_dtype()
            out = self.operand(dtype, ["V"], mode=self.choose.pick(("InOut", "Accumulate")))
            self._combine(out.name, "V", dtype, count)
            return
        dtype = self.dtype()
        out = self.operand(dtype, [*["B"] * len(self.counters), str(count)], mode="Out")
        with self._threads(count):
            self.line(f"{out.name}[{'b, ' * len(self.counters)}t] = {self._own_value(dtype, count).text}")
