"""The language's operations in the vector engine's instructions, keeping its rules where the chip's differ.

A value is a tensor that reads as the right number: a narrow one may be held wide, and a u32 is held as its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import DType, boolean, f8e4m3, f32, i32, u32

from tilewheel_dm.chip import RNGD
from tilewheel_dm.graph import Tensor, Vector
from tilewheel_dm.lowering.vector import LOWEST, Engine

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ROUNDS_TO_F8_MAX = 464.0


def stored_as(dtype: DType) -> DType:
    """The chip writes only signed integers."""
    return dtype if dtype.is_float else ir.dtype_named(f"i{dtype.bits}")


def decode(do: Engine, stored: Tensor, dtype: DType) -> Tensor:
    return do("and", stored, int(dtype.max)) if dtype.min == 0 and dtype.bits < 32 else stored


def operate(do: Engine, node: ir.Map, args: Sequence[Tensor]) -> Tensor:
    name, source, x, y = node.op, node.args[-1].dtype, args[0], args[-1]
    match name:
        case "broadcast":
            return x
        case "where":
            return do.where(*args)
        case "cast" if source.is_float and node.dtype.is_float and _is_exact_in(node.args[0], node.dtype):
            return x
        case "cast":
            return cast(do, x, source, node.dtype)
        case "bitcast" if source.bits == 32:
            return x if source.is_float == node.dtype.is_float else do("bits" if source.is_float else "from_bits", x)
        case "bitcast":
            bits = do.arrange(x, x.dims, stored_as(source))
            return decode(do, do.transmute(bits, stored_as(node.dtype)), node.dtype)
        case "not":
            return do.where(x, 0, 1) if source is boolean else do("xor", x, -1)
        case "lt" | "le" | "eq" | "ne":
            return do.compare(in_order(do, x, source), _COMPARISONS[name], in_order(do, y, source))
        case "maximum" | "minimum":
            return in_order(do, do(name, in_order(do, x, source), in_order(do, y, source)), source)
        case "abs" if source is u32:
            return x
        case "shl" | "shr":
            count = do("and", y, -32)
            if name == "shr" and source is i32:
                return do("shr", x, do.select(count, "==", 0, y, 31) if y.bounds[0] < 0 else do("minimum", y, 31))
            return do.select(count, "==", 0, do("srl" if name == "shr" else name, x, y), 0)
        case "floordiv" | "mod" if source.is_float:
            raise RNGD.refusal("has no exact // or % of floats", node.location, "write floor(a / b) or use integers")
        case "floordiv" | "mod":
            return (_divide_unsigned if source is u32 else divide)(do, x, y)[name == "mod"]
    composite = (_FLOAT_COMPOSITES if source.is_float else _INTEGER_COMPOSITES).get(name)
    return composite(do, *args) if composite else do(name, *args)


def _is_exact_in(value: ir.Value, dtype: DType) -> bool:
    """Whether rounding would change nothing, as for the largest of some numbers that were widened from `dtype`."""
    if isinstance(value, ir.Reduce) and value.op in ("max", "min"):
        value = value.source
    return ir.converts_exactly(analysis.without_exact_casts(value).dtype, dtype)


def in_order(do: Engine, x: Tensor, dtype: DType) -> Tensor:
    """Values that compare as signed numbers the way `x` does as `dtype`. It is its own inverse."""
    return do("xor", x, LOWEST) if dtype is u32 else x


def cast(do: Engine, x: Tensor, source: DType, target: DType) -> Tensor:
    if target is boolean:
        return do.compare(x, "!=", 0.0 if source.is_float else 0)
    if target.is_float:
        x = x if source.is_float else _unsigned_to_float(do, x) if source is u32 else do("float", x)
        if target is f32 or ir.converts_exactly(source, target):
            return x
        if target is f8e4m3:
            # The chip would saturate.
            x = do.select(do("abs", x), "<=", _ROUNDS_TO_F8_MAX, x, math.nan)
        return do.arrange(x, x.dims, target)
    if source.is_float and target is u32:
        upper_half = do("xor", _truncate(do, do("sub", x, 2.0**31)), LOWEST)
        return do.select(x, ">=", 2.0**31, upper_half, _truncate(do, do("maximum", x, 0.0)))
    if source.is_float:
        return do.clamp(_truncate(do, x), int(target.min), int(target.max))
    if target.bits == 32 or target.min <= x.bounds[0] <= x.bounds[1] <= target.max:
        return x
    return do("and", x, int(target.max)) if target.min == 0 else do.arrange(x, x.dims, target)


def _unsigned_to_float(do: Engine, x: Tensor) -> Tensor:
    # The bit shifted out stays, so that a tie is still told from what lies above it.
    half = do("or", do("srl", x, 1), do("and", x, 1))
    return do.select(x, "<", 0, do("mul", do("float", half), 2.0), do("float", x))


def _truncate(do: Engine, x: Tensor) -> Tensor:
    """The chip rounds to the nearest, and takes NaN for an infinity."""
    nearest = do("round", x)
    overshoot = do("sub", do("abs", do("float", nearest)), do("abs", x))
    inwards = do("sub", nearest, do.clamp(nearest, -1, 1))
    return do.where(isnan(do, x), 0, do.select(overshoot, ">", 0.0, inwards, nearest))


def divide(do: Engine, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The floored quotient and remainder. The chip divides only floats, so their estimate is corrected."""
    if isinstance(by := y.constant, int) and by > 0 and x.linear and (forms := x.linear.divided(by)):
        return do.from_linear(forms[0], x.steps), do.from_linear(forms[1], x.steps)
    if isinstance(by, int) and by > 0 and by & (by - 1) == 0:
        return do("shr", x, by.bit_length() - 1), do("and", x, by - 1)
    quotient, remainder = do.value(0), x
    for _ in range(1 if max(map(abs, x.bounds)) < 2**22 else 2):
        estimate = do("round", do("div", do("float", remainder), do("float", y)))
        quotient, remainder = do("add", quotient, estimate), do("sub", remainder, do("mul", estimate, y))
    # −1 where the remainder's sign is not the divisor's.
    excess = do("minimum", do("mul", do.clamp(remainder, -1, 1), do.clamp(y, -1, 1)), 0)
    quotient, remainder = do("add", quotient, excess), do("sub", remainder, do("mul", excess, y))
    if isinstance(by, int) and by > 0:
        # These change nothing, but tell later accesses that they are in range.
        return do.clamp(quotient, x.bounds[0] // by, x.bounds[1] // by), do.clamp(remainder, 0, by - 1)
    return do.select(y, "==", 0, 0, quotient), do.select(y, "==", 0, 0, remainder)


def _divide_unsigned(do: Engine, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    quotient = do.select(y, "<", 0, 0, do("shl", divide(do, do("srl", x, 1), y)[0], 1))
    remainder = do("sub", x, do("mul", quotient, y))
    quotient = do("add", quotient, do.compare(in_order(do, y, u32), "<=", in_order(do, remainder, u32)))
    return do.select(y, "==", 0, 0, quotient), do.select(y, "==", 0, 0, do("sub", x, do("mul", quotient, y)))


def isnan(do: Engine, x: Tensor) -> Tensor:
    return do.select(x, ">=", -math.inf, 0, 1)


def _quotient(do: Engine, x: Tensor, y: Tensor) -> Tensor:
    """A term of `x` that is 0 or NaN, as a scaled carry is in its first step, moves to a smaller divisor."""
    if x.op == Vector("+") and len(y.dims) < len(x.dims):
        for term, rest in (x.args, x.args[::-1]):
            if term.op == Vector("*") and term.args[1].constant == 0 and set(term.dims) <= set(y.dims):
                # Subtracting +0 keeps the sign of a zero.
                return do("div", rest, do("sub", y, do("abs", term)))
    return do("div", x, y)


def _exp(do: Engine, x: Tensor) -> Tensor:
    """The chip's own stops at 2¹²⁷, and never reaches inf."""
    root = do("exp", do("mul", x, 0.5))
    return do("mul", root, root)


def _exp2(do: Engine, x: Tensor) -> Tensor:
    x = do.clamp(x, -252.0, 252.0)
    whole = do.clamp(do("round", x), -252, 252)
    result = do("exp", do("mul", do("sub", x, do("float", whole)), math.log(2)))
    for half in (do("shr", whole, 1), do("sub", whole, do("shr", whole, 1))):
        result = do("mul", result, do("from_bits", do("shl", do("add", half, 127), 23)))
    return result


def _tanh(do: Engine, x: Tensor) -> Tensor:
    """The chip's own is right only to 10⁻⁷, which is many ulp near 0. There this is the Taylor series."""
    square, series = do("mul", x, x), do.value(62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = do("add", do("mul", series, square), coefficient)
    return do.select(do("abs", x), "<", 0.25, do("mul", series, x), do("tanh", x))


def _within_a_turn(do: Engine, x: Tensor) -> Tensor:
    """`x` less a multiple of 2π, past which the chip's sin and cos are NaN. Factors of 11 bits multiply exactly."""
    turns = do("round", do("mul", x, 1 / math.tau))
    high = do("and", do("add", turns, 1024), -2048)
    halves, rest, angle = (do("float", high), do("float", do("sub", turns, high))), math.tau, x
    for scale in (2**8, 2**19, 2**30, 2**41):
        piece = round(rest * scale) / scale
        rest -= piece
        for half in halves:
            angle = do("sub", angle, do("mul", half, piece))
    return do("add", do.clamp(angle, -6.28, 6.28), do("mul", x, 0.0))


def _floor(do: Engine, x: Tensor) -> Tensor:
    nearest = do("float", do("round", x))
    below = do.select(do("sub", nearest, x), ">", 0.0, do("sub", nearest, 1.0), nearest)
    return do.select(do("abs", x), "<", 2.0**23, below, x)


def _power(do: Engine, x: Tensor, y: Tensor) -> Tensor:
    logarithm = do("log", do("abs", x))
    size = do.select(logarithm, "==", 0.0, 1.0, _exp(do, do("mul", logarithm, y)))
    is_odd = do.compare(do("sub", y, do("mul", _floor(do, do("mul", y, 0.5)), 2.0)), "==", 1.0)
    sign = do("and", do("bits", x), do.where(is_odd, LOWEST, 0))
    is_fraction = do.compare(y, "!=", _floor(do, y))
    is_complex = do.every([is_fraction, do.compare(x, "<", 0.0), do.compare(x, ">", -math.inf)])
    return do.select(
        y, "==", 0.0, 1.0, do.where(is_complex, math.nan, do("from_bits", do("or", do("bits", size), sign)))
    )


_BIT_FIELDS = {1: 0x55555555, 2: 0x33333333, 4: 0x0F0F0F0F, 8: 0x00FF00FF, 16: 0x0000FFFF}


def _popcount(do: Engine, x: Tensor) -> Tensor:
    for width, mask in _BIT_FIELDS.items():
        x = do("add", do("and", x, mask), do("and", do("srl", x, width), mask))
    return x


def _reverse_bits(do: Engine, x: Tensor) -> Tensor:
    for width, mask in _BIT_FIELDS.items():
        x = do("or", do("shl", do("and", x, mask), width), do("and", do("srl", x, width), mask))
    return x


def _leading_zeros(do: Engine, x: Tensor) -> Tensor:
    for width in _BIT_FIELDS:
        x = do("or", do("srl", x, width), x)
    return do("sub", 32, _popcount(do, x))


# What takes several instructions. An operation that is one instruction is a row in vector.py.
_FLOAT_COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "div": _quotient,
    "exp": _exp,
    "exp2": _exp2,
    "log2": lambda do, x: do("mul", do("log", x), 1 / math.log(2)),
    "tanh": _tanh,
    "sin": lambda do, x: do("sin", _within_a_turn(do, x)),
    "cos": lambda do, x: do("cos", _within_a_turn(do, x)),
    "rsqrt": lambda do, x: do("div", 1.0, do("sqrt", x)),
    "floor": _floor,
    "ceil": lambda do, x: do("neg", _floor(do, do("neg", x))),
    "isnan": isnan,
    "pow": _power,
}
_INTEGER_COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "neg": lambda do, x: do("sub", 0, x),
    "abs": lambda do, x: do("maximum", do("sub", 0, x), x),
    "popcount": _popcount,
    "clz": _leading_zeros,
    "ffs": lambda do, x: do.select(x, "==", 0, 0, _popcount(do, do("xor", do("sub", x, 1), x))),
    "reverse_bits": _reverse_bits,
}
