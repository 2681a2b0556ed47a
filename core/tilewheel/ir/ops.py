"""The tables of operations: one row each, with its type rule and its meaning in NumPy.

The frontend makes every conversion a "cast", so a `Map`'s arguments share one dtype, apart from the condition of
"where". Types narrower than 32 bits reach only "cast", "bitcast", "broadcast" and "where", and booleans those
and the logic and equality rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewheel.ir import functions, special
from tilewheel.ir.dtypes import Array, DType, Number, boolean, f32, f64, i32
from tilewheel.ir.nodes import Term, call

Domain = Literal["float", "integer", "number", "bits", "wide", "any"]


@dataclass(frozen=True)
class Op:
    name: str
    arity: int
    domain: Domain
    """What its arguments may be: "bits" is integers and booleans, and "wide" numbers and booleans."""
    meaning: Callable[..., Any]
    result: DType | None = None
    """None: the arguments' dtype."""
    doc: str = ""
    """A row with a docstring is a function of the language, under its own name."""
    expansion: Callable[..., Term] | None = None
    """The same in other rows, for a target that does not list this one among its `native` rows."""

    def accepts(self, dtype: DType) -> bool:
        if self.domain == "any" or (dtype is boolean and self.domain in ("bits", "wide")):
            return True
        kinds = {"float": dtype.is_float, "integer": dtype.is_integer, "bits": dtype.is_integer}
        return dtype.bits >= 32 and kinds.get(self.domain, True)


def _rounded_once(function: Callable[..., Any]) -> Callable[..., Array]:
    """Works in f64, so that an f32 result does not depend on NumPy's own f32 approximations."""
    return lambda *args: np.asarray(function(*(arg.astype(np.float64) for arg in args))).astype(args[0].dtype)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _shift_left(x: Array, count: Array) -> Array:
    return np.where(_unsigned(count) < 8 * x.itemsize, x << count, 0)


def _shift_right(x: Array, count: Array) -> Array:
    return np.where(_unsigned(count) < 8 * x.itemsize, x >> count, np.where(x < 0, ~np.zeros_like(x), 0))


def _set_bits(bits: Array) -> Array:
    """NumPy 1 has no `bitwise_count`."""
    octets = np.array(bits, order="C")[..., None].view(np.uint8)
    return np.asarray(np.unpackbits(octets, axis=-1).sum(-1))


def _leading_zeros(x: Array) -> Array:
    smeared = _unsigned(x)
    for step in (1, 2, 4, 8, 16, 32)[: 5 + (x.itemsize == 8)]:
        smeared = smeared | smeared >> step
    return _set_bits(~smeared)


def _first_set(x: Array) -> Array:
    bits = _unsigned(x)
    return np.where(bits == 0, 0, _set_bits(bits ^ (bits - 1)))


def _reverse_bits(x: Array) -> Array:
    bits, width = _unsigned(x), 8 * x.itemsize
    return np.asarray(sum((bits >> i & 1) << (width - 1 - i) for i in range(width))).view(x.dtype)


def _function(name: str, meaning: Callable[..., Any], doc: str, expansion: Callable[..., Term], arity: int = 1) -> Op:
    return Op(name, arity, "float", _rounded_once(meaning), doc=doc, expansion=expansion)


_ROWS = (
    Op("cast", 1, "any", lambda x: x),
    Op("bitcast", 1, "any", lambda x: x),
    Op("broadcast", 1, "any", lambda x: x),
    Op("stop_gradient", 1, "any", lambda x: x, expansion=lambda x: x),
    Op("where", 3, "any", np.where),
    Op("add", 2, "number", np.add),
    Op("sub", 2, "number", np.subtract),
    Op("mul", 2, "number", np.multiply),
    Op("fma", 3, "float", _rounded_once(lambda x, y, z: x * y + z), expansion=lambda x, y, z: x * y + z),
    Op("div", 2, "float", np.divide),
    Op("floordiv", 2, "number", np.floor_divide),
    Op("mod", 2, "number", np.mod),
    Op("pow", 2, "float", _rounded_once(np.power)),
    Op("neg", 1, "number", np.negative),
    Op("abs", 1, "number", np.abs),
    Op("and", 2, "bits", np.bitwise_and),
    Op("or", 2, "bits", np.bitwise_or),
    Op("xor", 2, "bits", np.bitwise_xor),
    Op("not", 1, "bits", np.invert),
    Op("shl", 2, "integer", _shift_left),
    Op("shr", 2, "integer", _shift_right),
    Op("eq", 2, "wide", np.equal, boolean),
    Op("ne", 2, "wide", np.not_equal, boolean),
    Op("lt", 2, "number", np.less, boolean),
    Op("le", 2, "number", np.less_equal, boolean),
    Op("maximum", 2, "number", np.maximum, doc="The larger of x and y, or NaN if either is."),
    Op("minimum", 2, "number", np.minimum, doc="The smaller of x and y, or NaN if either is."),
    Op("exp", 1, "float", _rounded_once(np.exp), doc="e ** x."),
    Op("exp2", 1, "float", _rounded_once(np.exp2), doc="2 ** x."),
    Op("log", 1, "float", _rounded_once(np.log), doc="The natural logarithm of x."),
    Op("log2", 1, "float", _rounded_once(np.log2), doc="The logarithm of x to base 2."),
    Op("sqrt", 1, "float", np.sqrt, doc="The square root of x."),
    Op("rsqrt", 1, "float", _rounded_once(lambda x: 1 / np.sqrt(x)), doc="1 / sqrt(x)."),
    Op("tanh", 1, "float", _rounded_once(np.tanh), doc="The hyperbolic tangent of x."),
    Op("erf", 1, "float", _rounded_once(special.erf), doc="The error function of x."),
    Op("sin", 1, "float", _rounded_once(np.sin), doc="The sine of x radians."),
    Op("cos", 1, "float", _rounded_once(np.cos), doc="The cosine of x radians."),
    Op("floor", 1, "float", np.floor, doc="The largest whole number that is at most x, as a float."),
    Op("ceil", 1, "float", np.ceil, doc="The smallest whole number that is at least x, as a float."),
    Op("isnan", 1, "float", np.isnan, boolean, doc="Whether x is NaN."),
    Op("popcount", 1, "integer", lambda x: _set_bits(_unsigned(x)), doc="The number of set bits in x."),
    Op("clz", 1, "integer", _leading_zeros, doc="The number of leading zero bits in x: its width for 0."),
    Op("ffs", 1, "integer", _first_set, doc="The place of the lowest set bit in x, from 1; 0 for 0."),
    Op("reverse_bits", 1, "integer", _reverse_bits, doc="x with its bits in the opposite order."),
    _function("expm1", np.expm1, "e ** x - 1, accurate near 0.", functions.expm1),
    _function("log1p", np.log1p, "log(1 + x), accurate near 0.", functions.log1p),
    _function("log10", np.log10, "The logarithm of x to base 10.", lambda x: call("log", x) * (1 / math.log(10))),
    _function("sigmoid", lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + e ** -x).", lambda x: 1 / (1 + call("exp", -x))),
    _function("tan", np.tan, "The tangent of x radians.", lambda x: call("sin", x) / call("cos", x)),
    _function("atan2", np.arctan2, "The angle of the point (x, y), from -π to π.", functions.atan2, 2),
    _function("atan", np.arctan, "The angle whose tangent is x.", lambda x: call("atan2", x, 1)),
    _function("asin", np.arcsin, "The angle whose sine is x.", lambda x: call("atan2", x, functions.other_side(x))),
    _function("acos", np.arccos, "The angle whose cosine is x.", lambda x: call("atan2", functions.other_side(x), x)),
    _function("sinh", np.sinh, "The hyperbolic sine of x.", functions.sinh),
    _function("cosh", np.cosh, "The hyperbolic cosine of x.", functions.cosh),
    _function("asinh", np.arcsinh, "The inverse of sinh.", functions.asinh),
    _function("acosh", np.arccosh, "The inverse of cosh, which is not negative.", functions.acosh),
    _function("atanh", np.arctanh, "The inverse of tanh.", functions.atanh),
    _function("hypot", np.hypot, "sqrt(x * x + y * y), with no overflow on the way.", functions.hypot, 2),
    _function("erfc", special.erfc, "1 - erf(x), accurate for large x.", functions.erfc),
    _function("erfinv", special.erfinv, "The inverse of erf.", functions.erfinv),
    _function("lgamma", special.lgamma, "The logarithm of the size of the gamma function at x.", functions.lgamma),
    _function("trunc", np.trunc, "x without its fraction.", lambda x: call("copysign", call("floor", abs(x)), x)),
    Op("mulhi", 2, "integer", lambda x, y: x.astype(np.uint64) * y >> np.uint64(32), expansion=functions.high_product),
    Op("round", 1, "float", np.rint, expansion=functions.round_to_even),
    Op("copysign", 2, "float", np.copysign, doc="The size of x with the sign of y.", expansion=functions.copysign),
    Op("sign", 1, "number", np.sign, doc="-1, 0 or 1 by the sign of x, or NaN.", expansion=functions.sign),
    Op("isinf", 1, "float", np.isinf, boolean, "Whether x is ±inf.", lambda x: call("eq", abs(x), math.inf)),
    Op("isfinite", 1, "float", np.isfinite, boolean, "Whether x is neither ±inf nor NaN.", lambda x: abs(x) < math.inf),
)
OPS = {op.name: op for op in _ROWS}


@dataclass(frozen=True)
class Reduction:
    name: str
    combine: str
    """The row of `OPS` that joins two partial results, or for "argmax" and "argmin" their values."""
    result: DType | None = None

    def identity(self, dtype: DType) -> Number:
        """What `combine` starts from, for a source of `dtype`."""
        if self.combine == "maximum":
            return -math.inf if dtype.is_float else dtype.min
        if self.combine == "minimum":
            return math.inf if dtype.is_float else dtype.max
        return {"add": 0.0 if dtype.is_float else 0, "or": False, "and": True}[self.combine]


REDUCTIONS = {
    row.name: row
    for row in (
        Reduction("sum", "add"),
        Reduction("max", "maximum"),
        Reduction("min", "minimum"),
        Reduction("any", "or"),
        Reduction("all", "and"),
        Reduction("argmax", "maximum", i32),
        Reduction("argmin", "minimum", i32),
    )
}


@dataclass(frozen=True)
class AtomicOp:
    name: str
    arity: int
    combine: str | None = None
    """The row of `OPS` that gives the new value from the old one and the argument."""


ATOMICS = {
    row.name: row
    for row in (
        AtomicOp("add", 1, "add"),
        AtomicOp("sub", 1, "sub"),
        AtomicOp("min", 1, "minimum"),
        AtomicOp("max", 1, "maximum"),
        AtomicOp("and", 1, "and"),
        AtomicOp("or", 1, "or"),
        AtomicOp("xor", 1, "xor"),
        AtomicOp("swap", 1),
        AtomicOp("cas", 2),
        AtomicOp("load", 0),
        AtomicOp("store", 1),
    )
}


def convert(x: Array, dtype: DType) -> Array:
    """The meaning of "cast". A narrow float is reached through f32, and past its range lies inf (NaN in f8e4m3)."""
    if x.dtype == dtype.numpy:
        return x
    is_float = x.dtype.kind not in "iub"
    if is_float and x.itemsize < 4:
        x = x.astype(f32.numpy)
    if dtype.is_float and dtype.bits < 32:
        x = x.astype(f32.numpy)
    if not (is_float and dtype.is_integer):
        return x.astype(dtype.numpy)
    wide = x.astype(f64.numpy)
    too_large = wide >= float(dtype.max + 1)
    truncated = np.where(np.isnan(wide) | too_large, 0, np.maximum(wide, dtype.min)).astype(dtype.numpy)
    return np.where(too_large, np.asarray(dtype.max, dtype.numpy), truncated)


def apply(op: str, dtype: DType, args: Sequence[Array]) -> Array:
    """The value of a `Map` of result type `dtype`, on arguments that broadcast against each other."""
    with np.errstate(all="ignore"):
        if op == "cast":
            return convert(args[0], dtype)
        if op == "bitcast":
            return args[0].view(dtype.numpy)
        if any(np.ndim(arg) == 0 for arg in args):
            # NumPy 1 promotes what has no dimensions by its value, so that `u32(1) - 1` would be an i64.
            result = OPS[op].meaning(*(np.asarray(arg)[None] for arg in args))
            return np.asarray(result)[0, ...].astype(dtype.numpy, copy=False)
        return np.asarray(OPS[op].meaning(*args)).astype(dtype.numpy, copy=False)
