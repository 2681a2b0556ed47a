"""The methods of a tile."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.frontend import across, sorting
from tilewheel.frontend.scans import Scanner
from tilewheel.frontend.values import Values, describe
from tilewheel.ir import Axis, DType, Value
from tilewheel.passes.across.positions import Line, at, mirrored


def as_dtype(thing: object) -> DType:
    if not isinstance(thing, DType):
        raise KernelError(f"{describe(thing)} is not a dtype", hint="use one of tilewheel's, such as f32 or i32")
    return thing


def spread(things: Sequence[object]) -> list[object]:
    """`f(m, n)` and `f((m, n))` mean the same."""
    return [item for thing in things for item in (thing if isinstance(thing, tuple) else (thing,))]


class Methods:
    """Each public one is the language's of that name."""

    def __init__(self, values: Values, thing: object) -> None:
        self._values, self._new, self._thing, self.value = values, values.builder, thing, values.value(thing)

    def _axis(self, action: str, *things: object) -> Axis:
        return across.one_axis(self._values, self.value.axes, spread(things), action)

    def _reduce(self, op: str, *axes: object, axis: object = ()) -> Value:
        return across.reduce(self._values, op, self.value, spread((*axes, axis)))

    def _scanner(self, op: str, value: object, axis: Axis, reverse: object = False) -> Scanner:
        combine = functools.partial(self._values.elementwise, op)
        return Scanner(self._values, combine, value, axis, self._values.flag(reverse, "`reverse`"))

    def to(self, dtype: object) -> Value:
        return self._values.to(self._thing, as_dtype(dtype))

    def bitcast(self, dtype: object) -> Value:
        return self._values.bitcast(self.value, as_dtype(dtype))

    def mean(self, *axes: object, axis: object = ()) -> object:
        over = across.own_axes(self._values, self.value.axes, spread((*axes, axis)), "mean")
        count = functools.reduce(self._new_product, (Line(self._new, each).length for each in over))
        return self._values.elementwise("div", self._reduce("sum", *over), count)

    def _new_product(self, left: Value, right: Value) -> Value:
        return self._new.value(left.to(ir.i64) * right.to(ir.i64))

    def prod(self, *axes: object, axis: object = ()) -> object:
        product: object = self.value
        for each in across.own_axes(self._values, self.value.axes, spread((*axes, axis)), "multiply"):
            product = self._scanner("mul", product, each).reduce(identity=1)
        return product

    def cumsum(self, *axes: object, axis: object = (), reverse: object = False) -> object:
        if self._values.flag(reverse, "`reverse`"):
            along = self._axis("cumsum", *axes, axis)
            return mirrored(
                self._new, across.scan(self._values, mirrored(self._new, self.value, along), [along]), along
            )
        return across.scan(self._values, self.value, spread((*axes, axis)))

    def cumprod(self, axis: object = (), *, reverse: object = False) -> object:
        return self._scanner("mul", self.value, self._axis("cumprod", axis), reverse).scan()

    def at(self, axis: object, index: object) -> Value:
        new, line = self._new, Line(self._new, self._values.axis(axis))
        place = self._values.integer(index, "an index")
        stop = line.axis.extent or new.index(line.axis, "stop")
        is_twin = isinstance(place, ir.Index) and place.part == "lanes" and line.axis.extent is None
        if not (is_twin and len({new.twins.get(each, each) for each in (line.axis, *place.axes)}) == 1):
            new.check_within(place, line.start, stop, f"the axis `{line.axis}`")
        return at(new, self.value, line.axis, place.to(ir.i32) - line.start)

    def _order(self, axis: Axis, descending: object) -> Value:
        return sorting.order(self._new, self.value, axis, self._values.flag(descending, "`descending`"))

    def argsort(self, axis: object = (), descending: object = False) -> Value:
        along = self._axis("sort", axis)
        return self._new.value(self._order(along, descending) + Line(self._new, along).start)

    def sort(self, axis: object = (), descending: object = False) -> Value:
        along = self._axis("sort", axis)
        return at(self._new, self.value, along, self._order(along, descending), is_inside=True)

    def topk(self, axis: object, ranks: object) -> tuple[Value, Value]:
        along, other = self._axis("topk", axis), self._values.axis(ranks)
        if other.extent is None or other in self.value.axes:
            raise KernelError(f"`topk` needs a new axis for its results, and `{other}` is none", hint="pass axis(K)")
        positions = sorting.largest(self._new, self.value, along, other)
        places = self._new.value(positions + Line(self._new, along).start)
        return at(self._new, self.value, along, positions, is_inside=True), places


METHODS = tuple(name for name in vars(Methods) if not name.startswith("_"))
