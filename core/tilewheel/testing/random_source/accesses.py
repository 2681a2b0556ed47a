"""Loads and stores, with every kind of index, view and write mode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel.testing.random_source.draft import Draft, Operand
from tilewheel.testing.random_source.terms import INPUT_BOUND, SMALL, Axis, Term, cast, summable, summed, within

_MOST_INPUTS = 20
"""GPU languages bind about thirty buffers."""
_LAYOUTS = ("contiguous", "contiguous", "pitched", "offset", "permuted", "stepped", "reversed")
_SHIFTS = ("{} + 1", "{} - shift", "2 * {} + 1", "{} * shift + 3", "{} - 16", "({} + shift) // 3")


class Index(NamedTuple):
    extent: str
    text: str
    may_miss: bool = False
    repeats: int = 1
    """How many lanes may meet in one cell."""


def _subscript(indices: Sequence[Index]) -> str:
    return ", ".join(index.text for index in indices) or "()"


class Accesses(Draft):
    def operand(self, dtype: DType, shape: Sequence[str], values: str = "small", mode: str = "") -> Operand:
        layouts = (*_LAYOUTS, *["broadcast"] * (not mode and values != "distinct"))
        layout = "contiguous" if self.is_tidy else self.choose.pick(layouts)
        if mode not in ("", "InOut") and self.choose.chance(0.4):
            layout = "omitted"
        if layout not in ("contiguous", "omitted"):
            self.features.add("strides")
        name = f"{'out' if mode else 'x'}{len(self.operands)}"
        self.operands.append(Operand(name, dtype, tuple(shape), mode, values, layout))
        return self.operands[-1]

    def numbers(self, axes: Sequence[Axis], values: str, batched: bool = False) -> str:
        """A load of indices or lengths."""
        dtype = ir.i64 if self.choose.chance(0.15) and axes and ir.i64 in self.dtypes else ir.i32
        indices = [Index("B", "b") for _ in self.counters if batched] + [Index(a.dim, a.subscript) for a in axes]
        return f"{self.operand(dtype, [index.extent for index in indices], values).name}[{_subscript(indices)}]"

    def length(self, dim: str) -> str:
        self.features.add("loaded bounds")
        return self.numbers([], f"below {dim} + 1", batched=True)

    def _load_index(self, axis: Axis, axes: Sequence[Axis]) -> Index:
        match self.choose.weighted(shifted=4, inside=3, gathered=3, wild=1):
            case "shifted":
                self.features.add("shifted indices")
                other = self.choose.pick(axes)
                text = self.choose.pick(_SHIFTS).format(axis.lanes)
                return Index(axis.dim, text if other == axis else f"{text} + {other.lanes}", True)
            case "inside":
                self.features.add("shifted indices")
                dim, lanes = axis.dim, axis.lanes
                forms = [(f"{dim} + 2", f"{lanes} + 2"), (dim, f"{dim} - 1 - {lanes}"), (f"2 * {dim}", f"2 * {lanes}")]
                forms += [
                    (f"({dim} + 1) // 2", f"{lanes} // 2"),
                    ("3", f"{lanes} % 3"),
                    (f"{dim} + 16", f"{lanes} + 16"),
                ]
                return Index(*self.choose.pick(forms))
            case kind:
                self.features.add("gathers")
                by = axes if self.choose.chance(0.2) else [axis]
                return Index("V", self.numbers(by, "below V" if kind == "gathered" else "small"), kind == "wild")

    def _view(self, name: str, indices: Sequence[Index], fill: str) -> str:
        if not any(index.may_miss for index in indices):
            return name
        if self.choose.chance(0.15):
            self.features.add("indices out of range")
            return name
        self.features.add("padded")
        return f"padded({name}, {fill})"

    def _paged(self, indices: list[Index], is_written: bool) -> tuple[list[str], str]:
        """The shape of a pool in which the first of `indices` is a position, and the name of its table."""
        self.features.add("paged")
        page = self.choose.pick((16, 4, 3, 64))
        slots = f"({indices[0].extent} + {page - 1}) // {page}"
        shape = [slots if is_written else "V", str(page), *(index.extent for index in indices[1:])]
        rows = [Index("B", "b") for _ in self.counters if not is_written]
        indices[:0] = rows
        table = self.operand(ir.i32, [*(row.extent for row in rows), slots], "distinct" if is_written else "below V")
        return shape, table.name

    def load(self, axes: Sequence[Axis], dtype: DType | None = None, values: str = "", odd: float = 0.2) -> Term:
        """A load that has `axes`. With probability `odd`, an index is more than its axis."""
        dtype = dtype or self.dtype()
        if len(self.operands) >= _MOST_INPUTS:
            return Term(f"full(1, {''.join(f'{axis.name}, ' for axis in axes)}dtype={dtype})", dtype, frozenset(axes))
        values = values or self.choose.weighted(small=6, real=2, wild=1)
        if (values == "real" and not dtype.is_float) or (values == "wild" and not self.may_use("NaN")):
            values = "small" if dtype.is_float else "wild"
        order = self.choose.shuffled(axes) if self.choose.chance(0.3) else list(axes)
        indices = [Index(axis.dim, axis.subscript) for axis in order]
        is_odd = self.choose.chance(odd) and bool(axes)
        if is_odd and not order[0].is_whole and self.choose.chance(0.25):
            shape, table = self._paged(indices, is_written=False)
            view = f"paged({self.operand(dtype, shape, values).name}, {table})"
        else:
            if is_odd:
                place = self.choose.below(len(order))
                indices[place] = self._load_index(order[place], order)
            if self.counters and not self.choose.chance(0.3):
                indices.insert(self.choose.pick((0, 0, 0, 1)), Index("B", "b"))
            if self.choose.chance(0.1 if axes else 0.6):
                scalar = self.choose.pick([term for term in self.terms if not term.axes and term.dtype is ir.i32])
                indices.insert(self.choose.below(len(indices) + 1), Index("V", f"{scalar.text} % V"))
            wanted = (dtype, tuple(index.extent for index in indices), values, "")
            alike = [each for each in self.operands if (each.dtype, each.shape, each.values, each.mode) == wanted]
            operand = alike[-1] if alike and self.choose.chance(0.5) else self.operand(dtype, wanted[1], values)
            view = self._view(operand.name, indices, self.choose.pick("01"))
        wild = math.inf if dtype.is_float else 2.0**dtype.bits
        bound = {"small": INPUT_BOUND, "real": 3, "wild": wild}[values]
        has_fraction = dtype.is_float and values != "small"
        return Term(f"{view}[{_subscript(indices)}]", dtype, frozenset(axes), bound, 0, has_fraction)

    def _store_index(self, axis: Axis, adds: bool) -> Index:
        dim, lanes = axis.dim, axis.lanes
        match self.choose.weighted(inside=2, shifted=2, scattered=2, meeting=4 * adds):
            case "inside":
                return self.choose.pick([Index(dim, f"{dim} - 1 - {lanes}"), Index(f"2 * {dim}", f"2 * {lanes} + 1")])
            case "shifted":
                return Index(dim, f"{lanes} + shift", True)
            case "scattered":
                self.features.add("scatters")
                return Index(dim, self.numbers([axis], "distinct"))
        self.features.add("scatters")
        if self.choose.chance(0.7):
            return Index("V", self.numbers([axis], "below V"), repeats=axis.extent)
        return Index("3", f"{lanes} % 3", repeats=axis.extent)

    def store(self, value: Term, axes: Sequence[Axis], parts: int = 0, like: DType | None = None) -> None:
        """Stores `value`, which has `axes`. If it is one of several `parts` of a sum, the instances add theirs up."""
        mode = self.choose.weighted(Out=8 * (not parts), InOut=2 * (not parts), Accumulate=1, Exclusive=1)
        adds, axes, count = mode in ("Accumulate", "Exclusive"), list(axes), max(parts, 1)
        self.features.add(mode)
        dtype = self._stored_dtype(value, adds, like)
        dropped = [axis for axis in axes if adds and self.choose.chance(0.3)]
        indices = [Index(axis.dim, axis.subscript) for axis in axes if axis not in dropped]
        kept = [axis for axis in axes if axis not in dropped]
        is_odd = self.choose.chance(0.2) and bool(kept)
        is_paged = is_odd and not kept[0].is_whole and self.choose.chance(0.2)
        if is_odd and not is_paged:
            place = self.choose.below(len(kept))
            indices[place] = self._store_index(kept[place], adds)
        if self.counters and not (adds and self.choose.chance(0.5)):
            indices.insert(is_paged, Index("B", "b"))
        elif self.counters:
            count *= self.extents["B"]
        if not is_paged and self.choose.chance(0.25):
            self.features.add("transposes")
            indices = self.choose.shuffled(indices)
        count *= math.prod(index.repeats for index in indices)
        if adds or mode == "InOut":
            total = count * math.prod(axis.extent for axis in dropped)
            if value.dtype.is_float or dtype.is_float:
                value = summable(value, 2 * total, exact=not dtype.is_float or dtype.bits < 16)
        if adds and not dtype.is_float:
            # Sums that saturate, or wrap at another width, would depend on the tiles.
            value = cast(cast(value, ir.i32) if value.dtype.is_float else value, ir.widen(dtype))
        elif adds:
            value = value if value.dtype.is_float else cast(value, dtype)
        if dropped:
            text = f"{value.text}.sum({', '.join(axis.name for axis in dropped)})"
            value = summed(text, value, math.prod(axis.extent for axis in dropped), frozenset(kept))
        shape, table = self._paged(indices, is_written=True) if is_paged else ([i.extent for i in indices], "")
        operand, place = self.operand(dtype, shape, mode=mode), len(self.operands) - 1
        view = f"paged({operand.name}, {table})" if is_paged else self._view(operand.name, indices, "0")
        result = self._write(f"{view}[{_subscript(indices)}]", mode, value, kept, dtype)
        if adds and dtype.is_float:
            result = summed("", replace(result, bound=result.bound + INPUT_BOUND), count, frozenset())
        self.operands[place] = replace(operand, tolerance=result.error)

    def _stored_dtype(self, value: Term, adds: bool, like: DType | None) -> DType:
        def suits(dtype: DType) -> bool:
            if adds:
                # A narrow float would round at each addition.
                return dtype.bits >= 32 if dtype.is_float else dtype.is_integer and not value.error
            return not value.error or (dtype.is_float and dtype.bits >= 16)

        preferred = [dtype for dtype in (ir.widen(value.dtype), like or value.dtype) if suits(dtype)]
        return self.choose.pick(preferred) if preferred and not self.choose.chance(0.3) else self.dtype(suits)

    def _write(self, cell: str, mode: str, value: Term, axes: Sequence[Axis], dtype: DType) -> Term:
        """Writes the line, and gives what it leaves in the cell or adds to it."""
        if value.error and value.bound > dtype.max / 4:
            value = within(value, SMALL)
        symbol, result = "=", value
        if mode != "Out":
            symbol = self.choose.pick(("+=", "+=", "-="))
        if mode == "InOut":
            result = summed("", replace(value, bound=value.bound + INPUT_BOUND), 1, value.axes)
        tiled = [axis.name for axis in axes if not axis.is_whole]
        if tiled and self.choose.chance(0.15):
            self.features.add("sources and sinks")
            consume, names = self.fresh("consume"), ", ".join(tiled)
            with self.block(f"def {consume}(value, {names})"):
                self.line(f"{cell} {symbol} value")
            self.line(f"sink({consume})[{names}] = {value.text}")
        else:
            self.line(f"{cell} {symbol} {value.text}")
        return cast(result, dtype)
