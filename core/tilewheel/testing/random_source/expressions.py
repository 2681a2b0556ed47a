"""Random expressions: every operator and function, reductions, scans and dots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel.testing.random_source import terms
from tilewheel.testing.random_source.accesses import Accesses
from tilewheel.testing.random_source.terms import MODERATE, SMALL, Axis, Term, arithmetic, as_float, cast, ulp, within

_BIT_FUNCTIONS = ("popcount({})", "clz({})", "ffs({})", "reverse_bits({})", "abs({})", "(~{})", "(-{})", "({} ** 3)")
_ROUNDINGS = (
    *("abs({})", "(-{})", "floor({})", "ceil({} * 0.25)", "floor({} * 0.5)"),
    *("round({} * 0.5)", "trunc({} * 0.25)", "sign({})", "copysign({}, -1)"),
)


class Expressions(Accesses):
    """With `exact`, a method gives a term that has no error."""

    def expression(self, axes: Sequence[Axis], depth: int, exact: bool = False) -> Term:
        """An expression over some of `axes`."""
        return self.choose.together(lambda: self._expression(axes, depth, exact))

    def covering(self, axes: Sequence[Axis], depth: int, exact: bool = False) -> Term:
        """An expression that has every one of `axes`."""
        if depth <= 0 and not self.choose.chance(0.3):
            return self.load(axes)
        return self.cover(self.expression(axes, depth, exact), axes, exact)

    def cover(self, term: Term, axes: Sequence[Axis], exact: bool = False) -> Term:
        missing = [axis for axis in axes if axis not in term.axes]
        return arithmetic(self.choose.pick("+*"), term, self.load(missing, values="small"), exact) if missing else term

    def _expression(self, axes: Sequence[Axis], depth: int, exact: bool) -> Term:
        known = [term for term in self.terms if term.axes <= set(axes) and not (exact and term.error)]
        if depth <= 0:
            kind = self.choose.weighted(load=6, known=2 + 4 * (len(known) > 2), lanes=bool(axes), scalar=1)
        else:
            across = bool(self.free_axes(axes)) and not self.in_threads
            has_row = any(axis.is_whole for axis in axes)
            kind = self.choose.weighted(leaf=1, step=9, reduce=2 * across, dot=across, scan=has_row)
        match kind:
            case "leaf":
                return self.expression(axes, 0, exact)
            case "load":
                return self.load(self.some(axes))
            case "known":
                return self.choose.pick(known[:-4:-1])
            case "lanes":
                axis = self.choose.pick(axes)
                return Term(axis.lanes, ir.i32, frozenset([axis]), axis.extent)
            case "scalar":
                dim = self.choose.pick("MNK")
                scalars = (Term("scale", ir.f32), Term(f"i32({dim})", ir.i32, bound=self.extents[dim]))
                return self.choose.pick((*scalars, Term("min(shift, 1)", ir.i32), Term("max(scale, 2)", ir.f32)))
            case "step":
                return self.step(self.expression(axes, depth - 1, exact), axes, depth - 1, exact)
            case "scan":
                over = self.choose.pick([axis for axis in axes if axis.is_whole])
                return self.scan(self.covering(axes, depth - 1, exact), over, exact)
        over = self.choose.pick(self.free_axes(axes))
        if kind == "dot":
            return self.dot(axes, over, depth - 1, exact)
        return self.reduce(self.covering([*self.some(axes), over], depth - 1, exact), over, exact)

    def decorated(self, x: Term, axes: Sequence[Axis], most: int, exact: bool = False) -> Term:
        """`x` after up to `most` elementwise steps."""
        for _ in range(self.choose.below(most + 1)):
            x = self.choose.together(lambda x=x: self.step(x, axes, 0, exact))  # type: ignore[misc]
        rows = [axis for axis in axes if axis.is_whole and axis in x.axes]
        is_varied = self.choose.variation(4) == 3 and self.may_use("threads")
        return self.rearranged(x, rows[0]) if rows and is_varied else x

    def step(self, x: Term, axes: Sequence[Axis], depth: int, exact: bool) -> Term:
        """One elementwise operation on `x`, and perhaps on other expressions of at most `depth`."""
        sharp, depth = not x.error, self.choose.below(depth + 1)
        kind = self.choose.weighted(
            arithmetic=6, literal=2, cast=2, select=4, smooth=4 * (not exact), sharp=3 * sharp, bits=2 * sharp
        )
        match kind:
            case "arithmetic":
                sides = self.choose.shuffled([x, self.expression(self.some(axes), depth, exact)])
                return arithmetic(self.choose.pick("+*-"), sides[0], sides[1], exact)
            case "literal":
                is_fraction = x.dtype.is_float and not exact and self.choose.chance(0.5)
                literal = (
                    Term("0.3", ir.f32, bound=0.3, has_fraction=True) if is_fraction else Term("3", ir.i8, bound=3)
                )
                x = as_float(within(x, MODERATE)) if is_fraction else x
                return arithmetic(self.choose.pick("*+"), x, literal, exact)
            case "cast":
                return cast(x, self.dtype(lambda dtype: sharp or (dtype.is_float and dtype.bits >= 16)))
            case "select":
                return self._select(x, self.expression(self.some(axes), depth, exact), axes)
            case "smooth":
                self.features.add("math functions")
                return terms.smooth(self.choose.pick(terms.EXPANDED if self.choose.chance(0.25) else terms.SMOOTH), x)
            case "sharp":
                return self._sharp(x)
        self.features.add("integers")
        x = x if x.dtype.is_integer else cast(x, self.dtype(lambda dtype: dtype.is_integer))
        if self.choose.chance(0.5):
            other = cast(self.expression(self.some(axes), depth, True), self.dtype(lambda dtype: dtype.is_integer))
        else:
            other = Term(self.choose.pick(("2", "7", "16", "33")), ir.i8)
        return arithmetic(self.choose.pick(("&", "//", "%", "|", "^", "<<", ">>")), x, other)

    def _sharp(self, x: Term) -> Term:
        """A function that jumps, and so needs an exact argument."""
        wide = ir.widen(x.dtype)
        if self.choose.chance(0.2) and x.dtype is not ir.boolean and not x.dtype.is_float:
            other = self.dtype(lambda dtype: dtype.is_integer and dtype.bits == x.dtype.bits)
            return Term(f"{x.text}.bitcast({other})", other, x.axes, 2.0**other.bits)
        if not x.dtype.is_float and self.choose.chance(0.15):
            self.features.add("tables")
            return Term(f"(3, -1, 4, 1, 5)[{cast(x, ir.i32).text} % 5]", ir.i32, x.axes, 5)
        if not x.dtype.is_float and ir.u64 in self.dtypes and self.choose.chance(0.1):
            self.features.add("random numbers")
            return Term(f"random_bits(shift, {cast(x, ir.i32).text}, 7)", ir.u32, x.axes, 2.0**32)
        if not x.dtype.is_float:
            x = cast(x, wide)
            return Term(self.choose.pick(_BIT_FUNCTIONS).format(x.text), wide, x.axes, 2.0**wide.bits)
        kinds = {"keep": 5, "isnan": 1, "bitcast": 1, "square": 1, "divide": self.may_use("float // and %")}
        match self.choose.weighted(**kinds):
            case "keep":
                template = self.choose.pick(_ROUNDINGS)
                return replace(x, text=template.format(x.text), dtype=wide, bound=x.bound + 1)
            case "isnan":
                return Term(f"{self.choose.pick(('isnan', 'isinf', 'isfinite'))}({x.text})", ir.boolean, x.axes, 1)
            case "bitcast" if x.bound < math.inf:
                # Adding 1 to the size leaves out the zeros, whose sign a chip may lose.
                bits = ir.i64 if wide is ir.f64 and ir.i64 in self.dtypes else ir.i32
                x = cast(as_float(within(x, SMALL, whole=True)), ir.f64 if bits is ir.i64 else ir.f32)
                return Term(f"(abs({x.text}) + 1).bitcast({bits})", bits, x.axes, 2.0**bits.bits)
            case "divide":
                x = as_float(within(x, MODERATE, whole=True))
                text = f"({x.text} {self.choose.pick(('// 4', '% 4', '% -3'))})"
                return Term(text, ir.widen(x.dtype), x.axes, x.bound + 4)
        x = within(x, SMALL, whole=True)
        return Term(f"({x.text} ** 2)", ir.widen(x.dtype), x.axes, x.bound**2)

    def _select(self, x: Term, y: Term, axes: Sequence[Axis]) -> Term:
        if x.error or y.error:
            x, y = (as_float(within(side, MODERATE)) for side in (x, y))
        if x.dtype is not y.dtype:
            dtype = ir.promote(x.dtype, y.dtype) if y.error else x.dtype
            x, y = cast(x, dtype), cast(y if dtype.bits >= 16 or not x.error else within(y, SMALL), dtype)
        kind = self.choose.weighted(where=4, maximum=2, minimum=1, conditional=1, helper=1)
        if kind in ("maximum", "minimum") and x.dtype is not ir.boolean:
            return terms.selection(f"{kind}({x.text}, {y.text})", (x, y))
        test = self.condition([] if kind in ("conditional", "helper") else axes)
        if kind == "conditional":
            return terms.selection(f"({x.text} if {test.text} else {y.text})", (x, y))
        if kind != "helper":
            return terms.selection(f"where({test.text}, {x.text}, {y.text})", (x, y), test.axes)
        self.features.add("if")
        helper = self.fresh("either")
        with self.block(f"def {helper}(first, second)"):
            with self.block(f"if {test.text}"):
                self.line("return first")
            self.line("return second")
        return terms.selection(f"{helper}({x.text}, second={y.text})", (x, y))

    def condition(self, axes: Sequence[Axis], joined: bool = True) -> Term:
        symbol = self.choose.pick(("<", "<=", ">", ">=", "!=", "=="))
        if axes and self.choose.chance(0.5):
            first, second = self.choose.pick(axes), self.choose.pick(axes)
            limit = "5 + shift" if first == second else second.lanes + self.choose.pick(("", " + shift", " - 9"))
            test = Term(f"({first.lanes} {symbol} {limit})", ir.boolean, frozenset((first, second)), 1)
        else:
            left = self.expression(self.some(axes), 0, True)
            right = self.expression(self.some(axes), 0, True) if self.choose.chance(0.4) else Term("1", ir.i32)
            test = Term(f"({left.text} {symbol} {right.text})", ir.boolean, left.axes | right.axes, 1)
        if not (joined and self.choose.chance(0.2)):
            return test
        other = self.condition(axes, joined=False)
        word = self.choose.pick(("&", "|", "& ~", "^") if axes else ("and", "or", "and not"))
        return replace(test, text=f"({test.text} {word} {other.text})", axes=test.axes | other.axes)

    def scan(self, x: Term, over: Axis, exact: bool) -> Term:
        if self.may_use("threads") and self.choose.chance(0.3):
            return self.rearranged(x, over)
        self.features.add("scans")
        x = terms.summable(x, over.extent, exact) if x.dtype.is_float else x
        return terms.summed(f"{x.text}.cumsum({over.name})", x, over.extent, x.axes)

    def rearranged(self, x: Term, over: Axis) -> Term:
        """Each element of the result is one of `x`, or its place."""
        x = within(x, MODERATE)
        kind = self.choose.weighted(at=2, scan=2 * (x.dtype is not ir.boolean), sort=1, argsort=not x.error)
        self.features.add({"at": "at", "scan": "general scans"}.get(kind, "sorting"))
        backwards = self.choose.chance(0.5)
        match kind:
            case "at":
                return replace(x, text=f"{x.text}.at({over.name}, ({over.lanes} * 3 + shift) % {over.dim})")
            case "scan" if self.choose.variation(2):
                # The latest element that is marked, or else the first: its order matters.
                latest = "lambda p, q: (where(q[1], q[0], p[0]), p[1] | q[1])"
                pair = f"({x.text}, {over.lanes} % 5 == shift)"
                return replace(x, text=f"scan({latest}, {pair}, over={over.name}, reverse={backwards})[0]")
            case "scan":
                return replace(x, text=f"scan(maximum, {x.text}, over={over.name}, reverse={backwards})")
            case "sort":
                return replace(x, text=f"{x.text}.sort({over.name}, descending={backwards})")
        return Term(f"{x.text}.argsort({over.name}, descending={backwards})", ir.i32, x.axes, over.extent)

    def ranked(self, x: Term, over: Axis, gives_places: bool) -> Term:
        """A sum of the largest third of a row, or of their places, with weights that tell their order."""
        self.features.add("sorting")
        x, ranks = x if gives_places else cast(within(x, SMALL, whole=True), ir.i32), self.fresh("ranks")
        self.line(f"{ranks} = axis({over.dim} // 3)")
        text = f"({x.text}.topk({over.name}, {ranks})[{int(gives_places)}] % 17 * ({ranks} % 3 + 1)).sum({ranks})"
        return Term(text, ir.i32, x.axes - {over}, 17 * over.extent + 1)

    def reduce(self, x: Term, over: Axis, exact: bool, op: str = "") -> Term:
        sharp = not x.error
        op = op or self.choose.weighted(sum=4, max=2, min=1, argmax=sharp, argmin=sharp, any=sharp, all=sharp)
        is_varied = self.choose.variation(8) == 7 and self.may_use("threads") and not self.in_threads
        if is_varied and over.is_whole and sharp and op in ("max", "min", "argmax", "argmin"):
            return self.ranked(x, over, op.startswith("arg"))
        self.features.add("argmax" if op.startswith("arg") else "reductions")
        if op == "sum" and x.dtype.is_float:
            x = terms.summable(x, over.extent, exact)
        text, left = f"{x.text}.{op}({over.name})", x.axes - {over}
        match op:
            case "sum":
                return terms.summed(text, x, over.extent, left)
            case "any" | "all":
                return Term(f"({x.text} > 5).any({over.name})" if op == "any" else text, ir.boolean, left, 1)
            case "argmax" | "argmin":
                return Term(text, ir.i32, left, over.extent + 1)
        # Over nothing these give the dtype's own limit, or inf.
        extreme = replace(x, text=text, axes=left, bound=math.inf if x.dtype.is_float else 2.0**x.dtype.bits)
        return within(extreme, MODERATE) if x.error else extreme

    def dot_dtype(self) -> DType:
        narrow = [dtype for dtype in (ir.bf16, ir.f16, ir.i8) if dtype in self.dtypes]
        if narrow and self.choose.chance(0.45):
            return self.choose.pick((*narrow[:2], *narrow))
        return self.dtype(lambda dtype: dtype is not ir.boolean and (dtype.is_float or dtype.bits < 64))

    def side(self, axes: Sequence[Axis], dtype: DType, depth: int, exact: bool) -> Term:
        """One side of a dot: a load, or a producer that is fused into it."""
        exact = exact or not self.may_use("fractions in dots")
        if not (depth and self.choose.chance(0.3)):
            values = self.choose.weighted(small=4, real=1 * (not exact and dtype.bits > 8) or not dtype.is_float)
            return self.load(axes, dtype, values, odd=0.12)
        exact = exact or not dtype.is_float or dtype.bits < 16
        term = self.decorated(self.load(axes, values="small"), axes, depth, exact)
        term = cast(within(self.cover(term, axes, exact), SMALL, exact), dtype)
        names = ", ".join(axis.name for axis in axes if not axis.is_whole)
        if not (names and self.choose.chance(0.5)):
            return term
        self.features.add("sources and sinks")
        view = self.fresh("view")
        self.line(f"{view} = source(lambda {names}: {term.text})")
        return replace(term, text=f"{view}[{names}]")

    def contract(self, left: Term, right: Term, over: Axis) -> Term:
        self.features.add("dots" if left.dtype.is_float else "integer dots")
        if self.choose.chance(0.25):
            left, right = right, left
        if left.axes & right.axes == {over}:
            return terms.product_of(f"({left.text} @ {right.text})", left, right, over)
        self.features.add("batch axes")
        return terms.product_of(f"dot({left.text}, {right.text}, over={over.name})", left, right, over)

    def dot(self, axes: Sequence[Axis], over: Axis, depth: int, exact: bool) -> Term:
        dtype = self.dot_dtype()
        owners = {axis: self.choose.pick(("ab"[n % 2], "ab"[n % 2], "a", "b", "ab")) for n, axis in enumerate(axes)}
        left, right = (
            self.side([*(axis for axis in axes if side in owners[axis]), over], dtype, depth + 1, exact)
            for side in "ab"
        )
        return self.contract(left, right, over)

    def normalised(self, x: Term, over: Axis) -> Term:
        """A softmax or a norm along `over`, which `x` has."""
        self.features |= {"reductions", "math functions"}
        x = self.name(as_float(within(x, SMALL)), "row")
        dtype, row, axis = ir.widen(x.dtype), x.text, over.name
        roundings = ulp(dtype) * (8 + math.sqrt(over.extent))
        kind = self.choose.pick(("softmax", "rms", "centred", "log of softmax"))
        if kind == "log of softmax":
            self.line(f"{(peak := self.fresh('peak'))} = {row}.max({axis})")
            text = f"({row} - {peak} - log(exp({row} - {peak}).sum({axis})))"
            return Term(text, dtype, x.axes, 2 * x.bound + 9, 2 * x.error + roundings + 128 * ulp(dtype), True)
        if kind == "softmax":
            self.line(f"{(weights := self.fresh('e'))} = exp({row} - {row}.max({axis}))")
            error = 4 * x.error + roundings + 2 * x.bound * ulp(dtype) * x.has_fraction
            return Term(f"({weights} / {weights}.sum({axis}))", dtype, x.axes, 1, error, True)
        if kind == "centred":
            text = f"({row} - {row}.sum({axis}) / {over.dim})"
            x = self.name(Term(text, dtype, x.axes, 2 * x.bound, 2 * x.error + x.bound * roundings, True), "centred")
        text = f"({x.text} * rsqrt(({x.text} * {x.text}).sum({axis}) / {over.dim} + 1))"
        return Term(text, dtype, x.axes, x.bound, x.error * (1 + x.bound) + x.bound * roundings, True)
