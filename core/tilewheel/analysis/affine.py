"""Classifies each access to memory, so that a backend can move whole lines or boxes at once."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewheel.ir import Atomic, Axis, Index, Load, Map, Store, Value, constant, converts_exactly

_MAX_TERMS = 16


@dataclass(frozen=True)
class Polynomial:
    """A sum of terms, each a whole number times a product of integer scalars. It does not wrap."""

    terms: tuple[tuple[int, tuple[Value, ...]], ...] = ()

    @staticmethod
    def of(value: Value | int) -> Polynomial:
        number = value if isinstance(value, int) else constant(value)
        if number is None:
            assert isinstance(value, Value)
            return Polynomial(((1, (value,)),))
        return Polynomial(((number, ()),) if number else ())

    @property
    def constant(self) -> int | None:
        return None if any(factors for _, factors in self.terms) else sum(number for number, _ in self.terms)

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(factor for _, factors in self.terms for factor in factors))

    def __add__(self, other: Polynomial) -> Polynomial:
        sums: dict[tuple[Value, ...], int] = {}
        spelt: dict[tuple[int, ...], tuple[Value, ...]] = {}
        for number, written in self.terms + other.terms:
            factors = spelt.setdefault(tuple(sorted(map(id, written))), written)
            sums[factors] = sums.get(factors, 0) + number
        return Polynomial(tuple((number, factors) for factors, number in sums.items() if number))

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial() + Polynomial(tuple((a * b, x + y) for a, x in self.terms for b, y in other.terms))

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple((-number, factors) for number, factors in self.terms))

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def split(self, value: Value) -> tuple[Polynomial, Polynomial]:
        """`factor` and `rest`, such that this is `factor * value + rest`."""
        having = [(number, factors, factors.index(value)) for number, factors in self.terms if value in factors]
        factor = Polynomial(tuple((number, factors[:at] + factors[at + 1 :]) for number, factors, at in having))
        return factor, Polynomial(tuple(term for term in self.terms if value not in term[1]))

    def text(self, spell: Callable[[Value], str]) -> str:
        """As an expression of C or Python, with no outer parentheses."""
        products = [
            " * ".join([str(number)] * (number != 1 or not factors) + [spell(factor) for factor in factors])
            for number, factors in self.terms
        ]
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"


@dataclass(frozen=True)
class Affine:
    """`(sum(coefficient * index along axis) + offset) // divisor % modulus`, flooring."""

    coefficients: Mapping[Axis, Polynomial]
    offset: Polynomial = Polynomial()
    divisor: int = 1
    modulus: int | None = None

    @property
    def is_linear(self) -> bool:
        return self.divisor == 1 and self.modulus is None

    @property
    def unit_axis(self) -> Axis | None:
        """The axis, if this is one axis plus a scalar."""
        if self.is_linear and len(self.coefficients) == 1:
            ((axis, coefficient),) = self.coefficients.items()
            return axis if coefficient.constant == 1 else None
        return None


class AccessKind(enum.Enum):
    """Sources and sinks are inlined, so each of their accesses is one of these."""

    TENSOR = "tensor"
    """A box as it lies: each index is a scalar, or an axis of its own plus a scalar."""
    PAGED = "paged"
    """`pool[table[..., position // size], position % size, ...]`, and a box otherwise."""
    GATHERED = "gathered"
    """Every index is `Affine`."""
    ARBITRARY = "arbitrary"


@dataclass(frozen=True)
class Paging:
    table: Load
    position: Affine
    page_size: int


@dataclass(frozen=True)
class Access:
    kind: AccessKind
    indices: tuple[Affine | None, ...]
    """None for an index that is not affine."""
    paging: Paging | None = None


def classify(node: Load | Store | Atomic) -> Access:
    forms = tuple(map(affine, node.indices))
    if _is_box(forms):
        return Access(AccessKind.TENSOR, forms)
    if None not in forms:
        return Access(AccessKind.GATHERED, forms)
    paging = _paging(node.indices, forms)
    return Access(AccessKind.PAGED if paging else AccessKind.ARBITRARY, forms, paging)


def _is_box(forms: tuple[Affine | None, ...]) -> bool:
    axes = [form and form.unit_axis for form in forms if form is None or form.coefficients]
    return None not in axes and len(set(axes)) == len(axes)


def _paging(indices: tuple[Value, ...], forms: tuple[Affine | None, ...]) -> Paging | None:
    table = without_exact_casts(indices[0])
    slot = forms[1] if len(forms) > 1 else None
    if not (isinstance(table, Load) and slot and slot.modulus and slot.divisor == 1 and table.indices):
        return None
    position = Affine(slot.coefficients, slot.offset)
    *rows, page = map(affine, table.indices)
    if page == Affine(slot.coefficients, slot.offset, slot.modulus) and _is_box((*rows, position, *forms[2:])):
        return Paging(table, position, slot.modulus)
    return None


def without_exact_casts(value: Value) -> Value:
    """What `value` was before conversions that lose nothing. A dot can read that in its place."""
    while isinstance(value, Map) and value.op == "cast" and converts_exactly(value.args[0].dtype, value.dtype):
        value = value.args[0]
    return value


# Indices share subexpressions, which would be visited once for each path without the cache.
@functools.lru_cache(maxsize=4096)
def affine(index: Value) -> Affine | None:
    """An integer value as a function of its axes. A scalar is all offset."""
    if not index.axes or constant(index) is not None:
        return Affine({}, Polynomial.of(index))
    if isinstance(index, Index):
        return Affine({index.axis: Polynomial.of(1)})
    if not (isinstance(index, Map) and all(value.dtype.kind == "signed" for value in (index, *index.args))):
        return None
    args = [affine(arg) for arg in index.args]
    match index.op, args:
        case "broadcast", [only]:
            return only
        case "cast", [only] if converts_exactly(index.args[0].dtype, index.dtype):
            return only
        case "neg", [Affine(is_linear=True) as only]:
            return _scaled(only, Polynomial.of(-1))
        case "add", [Affine(is_linear=True) as left, Affine(is_linear=True) as right]:
            return _sum(left, right)
        case "sub", [Affine(is_linear=True) as left, Affine(is_linear=True) as right]:
            return _sum(left, _scaled(right, Polynomial.of(-1)))
        case "mul", [Affine(is_linear=True) as left, Affine(is_linear=True) as right]:
            if left.coefficients and right.coefficients:
                return None
            product = _scaled(left, right.offset) if left.coefficients else _scaled(right, left.offset)
            sizes = [len(polynomial.terms) for polynomial in (product.offset, *product.coefficients.values())]
            return product if max(sizes) <= _MAX_TERMS else None
        case "floordiv" | "mod", [Affine(modulus=None) as left, _] if (by := constant(index.args[1]) or 0) > 0:
            if index.op == "mod":
                return Affine(left.coefficients, left.offset, left.divisor, by)
            return Affine(left.coefficients, left.offset, left.divisor * by)
        case "shr", [Affine(modulus=None) as left, _] if 0 < (by := constant(index.args[1]) or 0) < 31:
            return Affine(left.coefficients, left.offset, left.divisor << by)
    return None


def _scaled(form: Affine, factor: Polynomial) -> Affine:
    return Affine({axis: value * factor for axis, value in form.coefficients.items()}, form.offset * factor)


def _sum(left: Affine, right: Affine) -> Affine:
    coefficients = dict(left.coefficients)
    for axis, value in right.coefficients.items():
        coefficients[axis] = coefficients.get(axis, Polynomial()) + value
    return Affine(coefficients, left.offset + right.offset)
