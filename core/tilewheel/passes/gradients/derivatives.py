"""The partial derivatives of rows of `OPS`. A row that is not here is differentiated through its expansion."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewheel.ir import Term, Value, call

FLAT = ("floor", "ceil", "round", "trunc", "sign", "floordiv", "bitcast", "stop_gradient")
"""Rows through which no gradient passes."""

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _share(larger: Value, smaller: Value) -> Term:
    """Sides that tie take half each."""
    return call("where", call("eq", larger, smaller), 0.5, (larger > smaller).to(larger.dtype))


def _power(result: Value, x: Value, y: Value) -> Sequence[Term]:
    along_x = call("where", call("eq", y, 0), 0, y * call("pow", x, y - 1))
    return along_x, call("where", call("eq", x, 0), 0, result * call("log", x))


PARTIALS: dict[str, Callable[..., Sequence[Term]]] = {
    "add": lambda r, x, y: (1, 1),
    "sub": lambda r, x, y: (1, -1),
    "neg": lambda r, x: (-1,),
    "mul": lambda r, x, y: (y, x),
    "div": lambda r, x, y: (1 / y, r * -(1 / y)),
    "mod": lambda r, x, y: (1, -(x // y)),
    "pow": _power,
    "abs": lambda r, x: (call("sign", x),),
    "copysign": lambda r, x, y: (call("sign", x) * call("sign", r), 0),
    "maximum": lambda r, x, y: (_share(x, y), _share(y, x)),
    "minimum": lambda r, x, y: (_share(y, x), _share(x, y)),
    "exp": lambda r, x: (r,),
    "exp2": lambda r, x: (r * math.log(2),),
    "expm1": lambda r, x: (call("exp", x),),
    "log": lambda r, x: (1 / x,),
    "log2": lambda r, x: (math.log2(math.e) / x,),
    "log1p": lambda r, x: (1 / (1 + x),),
    "sqrt": lambda r, x: (0.5 / r,),
    "rsqrt": lambda r, x: (r * r * r * -0.5,),
    "hypot": lambda r, x, y: (x / r, y / r),
    "sigmoid": lambda r, x: (r * (1 - r),),
    "tanh": lambda r, x: (1 - r * r,),
    "erf": lambda r, x: (call("exp", -x * x) * _ERF_SLOPE,),
    "erfc": lambda r, x: (call("exp", -x * x) * -_ERF_SLOPE,),
    "erfinv": lambda r, x: (call("exp", r * r) / _ERF_SLOPE,),
    "sin": lambda r, x: (call("cos", x),),
    "cos": lambda r, x: (-call("sin", x),),
    "asin": lambda r, x: (call("rsqrt", (1 - x) * (1 + x)),),
    "acos": lambda r, x: (-call("rsqrt", (1 - x) * (1 + x)),),
    "atan2": lambda r, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "sinh": lambda r, x: (call("cosh", x),),
    "cosh": lambda r, x: (call("sinh", x),),
    "asinh": lambda r, x: (1 / call("hypot", x, 1),),
    "acosh": lambda r, x: (call("rsqrt", x - 1) * call("rsqrt", x + 1),),
    "atanh": lambda r, x: (1 / ((1 - x) * (1 + x)),),
}
"""Each takes the result and the arguments."""
