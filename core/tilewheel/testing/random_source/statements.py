"""Random loops and branches that carry values."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.testing.random_source import terms
from tilewheel.testing.random_source.draft import DIMS, steps
from tilewheel.testing.random_source.expressions import Expressions
from tilewheel.testing.random_source.terms import SMALL, Axis, Term, cast, ulp, within

_MOST_TRIPS = 64


def names_of(axes: Sequence[Axis]) -> str:
    return "".join(f"{axis.name}, " for axis in axes)


class Statements(Expressions):
    def statement(self, axes: Sequence[Axis], depth: int) -> Term:
        """Lines that leave a variable over some of `axes`."""
        return self.choose.together(lambda: self._statement(axes, depth))

    def _statement(self, axes: Sequence[Axis], depth: int) -> Term:
        loops = depth > 0 and self.trips < _MOST_TRIPS
        tiled = loops and bool(self.free_axes(axes)) and not self.in_threads
        carrying = {"range": 2 * loops, "if": 2 * (depth > 0), "while": loops and self.may_use("while")}
        match self.choose.weighted(name=2, unrolled=1, tiles=5 * tiled, **carrying):
            case "name":
                return self.name(self.expression(axes, 1 + (depth > 0)))
            case "unrolled":
                return self._unrolled(axes)
            case "tiles":
                return self.streamed(axes, depth)
            case kind:
                return self._carrying(kind, axes, depth)

    def _unrolled(self, axes: Sequence[Axis]) -> Term:
        x = self.name(within(self.expression(axes, 0, True), SMALL, whole=True))
        x = x if x.dtype.kind != "unsigned" else self.name(cast(x, ir.i32))
        result = Term(self.fresh("v"), ir.widen(x.dtype), x.axes, 4 * (x.bound + 1) ** 2)
        if self.choose.chance(0.5):
            self.line(f"{result.text} = sum([c * ({x.text} + i) for i, c in enumerate((2, -1))])")
        else:
            self.line(f"{result.text} = 1")
            with self.block(f"for {(place := self.fresh('i'))} in range(2)"):
                self.line(f"{result.text} = {result.text} * {x.text} + (2, -1)[{place}]")
        self.terms.append(result)
        return result

    @contextlib.contextmanager
    def loop_over(self, axis: Axis, bounds: str | None = None) -> Iterator[None]:
        """A loop over tiles of `axis`, perhaps in two levels. With no `bounds` it may cover a part of the extent."""
        if bounds is None and self.choose.chance(0.25):
            form = self.choose.pick(("1, {0}", "min({0}, shift * 9)", "16, {0}", "{1}", "{1}, {0}"))
            bounds = form.format(axis.dim, "{1}" in form and self.length(axis.dim))
        with contextlib.ExitStack() as stack:
            if self.choose.chance(0.1):
                self.features.add("nested tiles")
                stack.enter_context(self.block(f"for {axis.name}_part in {self.tiles(axis, bounds, 0.6)}"))
                bounds = f"{axis.name}_part"
            stack.enter_context(self.block(f"for {axis.name} in {self.tiles(axis, bounds)}", trips=steps(axis)))
            yield

    def streamed(self, axes: Sequence[Axis], depth: int) -> Term:
        """A reduction that is carried from tile to tile."""
        self.features.add("carried loops")
        dims = [axis.dim for axis in self.free_axes(axes)] or [min(DIMS, key=self.extents.__getitem__)]
        over = self.axis(self.choose.pick(dims), self.fresh("k"))
        kind = self.choose.weighted(sum=3, dot=2, max=2, argmax=1, logsumexp=2, count=1)
        total, other, inner, k = self.fresh("total"), self.fresh("peak"), [*axes, over], over.name
        exact = kind in ("argmax", "count")
        start, indent = len(self.lines), "    " * self.depth
        with self.loop_over(over):
            if depth > 1 and self.choose.chance(0.25):
                self.statement(inner, depth - 1)
            x = self.dot(axes, over, 0, False) if kind == "dot" else self.covering(inner, depth - 1, exact)
            match kind:
                case "count":
                    # The lengths of the tiles add up to the same, whatever their size.
                    x = self.reduce(cast(x, ir.boolean), over, True, "sum")
                    self.line(f"{total} += {self.choose.pick((f'len({k})', f'{k}.stop - {k}.start'))} - {x.text}")
                    initial, result = f"{total} = 0", replace(x, text=total)
                case "sum" | "dot":
                    x = x if kind == "dot" else self.reduce(x, over, False, "sum")
                    first = self.choose.pick((f"zeros({names_of(axes)}dtype={x.dtype})", f"{x.dtype}(0)"))
                    self.line(f"{total} += {x.text}")
                    initial, result = f"{total} = {first}", replace(x, text=total)
                case "max":
                    x = self.reduce(x if not x.error else within(x, 9), over, False, "max")
                    x = cast(x, ir.i32) if x.dtype is ir.boolean else x
                    self.line(f"{total} = maximum({total}, {x.text})")
                    initial, result = f"{total} = full(0, {names_of(axes)}dtype={x.dtype})", replace(x, text=total)
                case "argmax":
                    self.features.add("argmax")
                    tile = self.name(terms.as_float(within(x, terms.MODERATE))).text
                    self.line(f"{total} = where({tile}.max({k}) > {other}, {tile}.argmax({k}), {total})")
                    self.line(f"{other} = maximum({other}, {tile}.max({k}))")
                    initial = f"{total}, {other} = full(-1, {names_of(axes)}dtype=i32), -inf"
                    result = Term(total, ir.i32, frozenset(axes), over.extent + 1)
                case _:
                    self.features.add("online softmax")
                    x = self.name(cast(within(x, SMALL), ir.f32))
                    self.line(f"{other}_new = maximum({other}, {x.text}.max({k}))")
                    self.line(f"{total} = {total} * exp({other} - {other}_new) + exp({x.text} - {other}_new).sum({k})")
                    self.line(f"{other} = {other}_new")
                    initial = f"{total}, {other} = full(1, {names_of(axes)}), full(-20, {names_of(axes)})"
                    error = x.error + ulp(ir.f32) * (128 + 8 * math.sqrt(over.extent))
                    result = Term(f"({other} + log({total}))", ir.f32, frozenset(axes), 30, error, True)
        self.lines.insert(start, indent + initial)
        self.terms.append(result)
        return result

    def _jump(self, form: int, counter: Term, carried: Term) -> None:
        """Forms 4 and 5 break, which makes the loop a `while`, and 6 and 7 continue."""
        if form >= 6 or (form >= 4 and self.may_use("while")):
            self.features.add("jumps")
            is_plain = form % 2 or any(not axis.is_whole for axis in carried.axes)
            test = f"{counter.text} == 1" if is_plain else f"({carried.text} > 8){'.any()' * bool(carried.axes)}"
            with self.block(f"if {test}"):
                self.line("continue" if form >= 6 else "break")

    def _carrying(self, kind: str, axes: Sequence[Axis], depth: int) -> Term:
        """A loop or an `if` that assigns one or two variables, each perhaps from the other."""
        self.features.add("carried loops" if kind == "range" else kind)
        dtype = self.dtype(lambda dtype: dtype.is_float or dtype.kind == "signed")

        def small(term: Term) -> Term:
            return cast(within(term, 14, whole=True), dtype)

        starts = [small(self.covering(axes, 0, True)) for _ in range(1 + self.choose.chance(0.3))]
        carried = [self.name(replace(start, bound=SMALL)) for start in starts]

        def arm() -> None:
            if depth > 1 and self.choose.chance(0.3):
                self.statement(axes, depth - 1)
            olds = self.choose.shuffled(carried)
            news = [
                old if n and self.choose.chance(0.5) else small(self.step(old, axes, 0, True))
                for n, old in enumerate(olds)
            ]
            self.line(f"{', '.join(each.text for each in carried)} = {', '.join(new.text for new in news)}")

        counter = Term(self.fresh("step"), ir.i32)
        if kind == "if":
            for head in (f"if {self.condition([]).text}", "else")[: 1 + self.choose.chance(0.5)]:
                with self.block(head):
                    arm()
        elif kind == "range":
            bounds = self.choose.pick(("3", "B", "shift", "4, shift, -2", "-1, 5, 2"))
            form = self.choose.variation(8)
            over = f"reversed(range({bounds}))" if form in (1, 5) else f"range({bounds})"
            with self.block(f"for {counter.text} in {over}", counter, trips=3):
                self._jump(form, counter, carried[0])
                arm()
        else:
            self.line(f"{counter.text} = shift")
            with self.block(f"while {counter.text} < 2", counter, trips=3):
                self._jump(self.choose.variation(4) * 2 % 6, counter, carried[0])
                arm()
                self.line(f"{counter.text} += 1")
        return carried[0]
