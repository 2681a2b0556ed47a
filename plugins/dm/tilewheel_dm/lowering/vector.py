"""The instructions of the vector engine, on f32 and i32, with what is known at build time folded away."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tilewheel import ir
from tilewheel.ir import Array, Number, f32, i32

from tilewheel_dm.chip import RNGD
from tilewheel_dm.graph import (
    Broadcast,
    Dimension,
    Dims,
    Linear,
    Reduction,
    Select,
    Tensor,
    Vector,
    among,
    union,
    without,
)
from tilewheel_dm.lowering.shapes import Shapes

Operand = Tensor | Number
Bounds = tuple[int, int]

LOWEST, HIGHEST = -(2**31), 2**31 - 1

_FLOAT_INSTRUCTIONS = {
    **{name: name for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "maximum": "max_f", "minimum": "min_f"},
    **{"neg": "neg_f", "abs": "abs_f", "round": "to_i31", "bits": "as_i"},
}
_INTEGER_INSTRUCTIONS = {
    **{"add": "+_fxp", "sub": "-_fxp", "mul": "*_i", "maximum": "max_i", "minimum": "min_i"},
    **{"and": "&_i", "or": "|_i", "xor": "^_i", "shl": "<<", "shr": ">>", "srl": ">>>"},
    **{"float": "to_f31", "from_bits": "as_f"},
}
_CONVERSIONS: dict[str, Callable[[Array], Array]] = {
    "round": lambda x: ir.convert(x + np.copysign(0.5, x.astype(np.float64)), i32),
    "bits": lambda x: x.view(np.int32),
    "float": lambda x: x.astype(np.float32),
    "from_bits": lambda x: x.view(np.float32),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0, "srl": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "maximum", "minimum")
_PREDICATES: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Engine(Shapes):
    """A Python float stands for an f32 and an int for an i32. A boolean is an i32 that is 0 or 1."""

    def value(self, operand: Operand) -> Tensor:
        """As an instruction's argument, which needs no dimension along which it does not vary."""
        if not isinstance(operand, Tensor):
            return self.constant(operand, f32 if isinstance(operand, float) else i32)
        if operand.constant is not None:
            return self.value(operand.constant)
        return operand.args[0] if isinstance(operand.op, Broadcast) else operand

    def __call__(self, name: str, *operands: Operand) -> Tensor:
        args = [self.value(operand) for operand in operands]
        if name in _COMMUTATIVE and args[0].constant is not None:
            args.reverse()
        is_float = args[0].dtype.is_float
        dtype = f32 if is_float != (name in _CONVERSIONS) else i32
        if all(arg.constant is not None for arg in args):
            return self.value(_folded(name, dtype, [np.asarray(arg.constant, arg.dtype.numpy) for arg in args]).item())
        if name in _NEUTRAL and args[1].constant == _NEUTRAL[name]:
            return args[0]
        bounds, linear = None, None
        if not is_float and dtype is i32:
            if (known := _decided(name, *args)) is not None:
                return known
            bounds = _bounds(name, args[0].bounds, args[1].bounds)
            if bounds and bounds[0] == bounds[1]:
                return self.value(bounds[0])
            linear = _linear(name, *args) if bounds else None
            if linear and without(_joined(args), dict(linear.terms)):
                return self.from_linear(linear, args[0].steps | args[1].steps)
        spelling = (_FLOAT_INSTRUCTIONS if is_float else _INTEGER_INSTRUCTIONS).get(name)
        if spelling is None:
            raise RNGD.refusal(f"has no `{name}` of {args[0].dtype}", self.location, "write it with other functions")
        return self.make(Vector(spelling), args, _joined(args), dtype, bounds, linear)

    def select(self, tested: Tensor, predicate: str, threshold: Number, then: Operand, otherwise: Operand) -> Tensor:
        tested, then, otherwise = self.value(tested), self.value(then), self.value(otherwise)
        holds = _PREDICATES[predicate]
        if tested.constant is not None or then is otherwise:
            return then if then is otherwise or holds(tested.constant, threshold) else otherwise
        if not tested.dtype.is_float:
            low, high = tested.bounds
            if len({holds(each, threshold) for each in (low, high, min(max(threshold, low), high))}) == 1:
                return then if holds(low, threshold) else otherwise
        args = [tested, then, otherwise]
        dims = _joined(args)
        if all(len(arg.dims) < len(dims) for arg in args):
            args[0] = self.arrange(tested, dims)
        elif not tested.dims and len(dims) > 2:
            # After a dot, the vendor's compiler finds no layout for a test of one number.
            args[0] = self.arrange(tested, dims[:-1])
        bounds = min(then.bounds[0], otherwise.bounds[0]), max(then.bounds[1], otherwise.bounds[1])
        return self.make(Select(predicate, threshold), args, dims, ir.widen(then.dtype), bounds)

    def where(self, condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
        if isinstance(condition.op, Select) and {arg.constant for arg in condition.args[1:]} == {0, 1}:
            arms = (then, otherwise) if condition.args[1].constant else (otherwise, then)
            return self.select(condition.args[0], condition.op.predicate, condition.op.threshold, *arms)
        return self.select(condition, "!=", 0, then, otherwise)

    def compare(self, left: Operand, predicate: str, right: Operand) -> Tensor:
        left, right = self.value(left), self.value(right)
        if right.constant is not None:
            return self.select(left, predicate, right.constant, 1, 0)
        if left.constant is not None:
            return self.select(right, _MIRRORED.get(predicate, predicate), left.constant, 1, 0)
        if left.dtype.is_float:
            difference = self("sub", left, right)
            if predicate not in ("<", ">"):
                # Equal infinities would differ by NaN.
                differing_bits = self("xor", self("bits", left), self("bits", right))
                difference = self.select(differing_bits, "==", 0, self.zero_or_nan(left), difference)
            return self.compare(difference, predicate, 0.0)
        if predicate in ("==", "!=") or _bounds("sub", left.bounds, right.bounds):
            return self.compare(self("sub", left, right), predicate, 0)
        if predicate in (">", "<="):
            left, right = right, left
        return self.compare(self("xor", self("maximum", left, right), left), "!=" if len(predicate) == 1 else "==", 0)

    def clamp(self, tensor: Tensor, low: Operand, high: Operand) -> Tensor:
        return self("minimum", self("maximum", tensor, low), high)

    def zero_or_nan(self, tensor: Tensor) -> Tensor:
        return self.clamp(tensor, 0.0, 0.0)

    def every(self, conditions: Iterable[Tensor]) -> Tensor:
        result = self.value(1)
        for condition in conditions:
            result = self("and", result, condition)
        return result

    def reduce(self, spelling: str, source: Tensor, over: Dims, bounds: Bounds | None = None) -> Tensor:
        source = self.spread(source, over)
        over = among(source.dims, over)
        dims = source.dims if spelling == "cumsum" else without(source.dims, over)
        return self.make(Reduction(spelling, over), [source], dims, ir.widen(source.dtype), bounds) if over else source

    def from_linear(self, linear: Linear, steps: Iterable[Dimension]) -> Tensor:
        """Of its dimensions, `steps` are those of loops that are running."""
        result = self.value(linear.offset)
        for dim, coefficient in linear.terms:
            index = self.pick(self.ramp(dim), dim) if dim in steps else self.ramp(dim)
            result = self("add", result, self("mul", index, coefficient))
        return result


def _joined(args: list[Tensor]) -> Dims:
    return union(*(arg.dims for arg in sorted(args, key=lambda arg: -arg.size)))


def _folded(name: str, dtype: ir.DType, args: list[Array]) -> Array:
    if name == "srl":
        return ir.apply("shr", ir.u32, [arg.view(np.uint32) for arg in args]).view(np.int32)
    return _CONVERSIONS[name](args[0]) if name in _CONVERSIONS else ir.apply(name, dtype, args)


def _decided(name: str, left: Tensor, right: Tensor) -> Tensor | None:
    """The argument that an integer operation gives back, if their bounds show one."""
    if name in ("maximum", "minimum"):
        for smaller, larger in ((left, right), (right, left)):
            if smaller.bounds[1] <= larger.bounds[0]:
                return larger if name == "maximum" else smaller
    mask = right.constant
    if (
        name == "and"
        and isinstance(mask, int)
        and mask & (mask + 1) == 0
        and 0 <= left.bounds[0] <= left.bounds[1] <= mask
    ):
        return left
    return None


def _bounds(name: str, left: Bounds, right: Bounds) -> Bounds | None:
    """None if they are unknown, or the result may wrap."""
    monotonic: dict[str, Callable[[int, int], int]] = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "maximum": max,
        "minimum": min,
    }
    if 0 <= right[0] <= right[1] < 32:
        monotonic |= {"shl": operator.lshift, "shr": operator.rshift}
        if name == "srl" and right[0]:
            return 0, (left[1] if left[0] >= 0 else 2**32 - 1) >> right[0]
    if name in monotonic:
        corners = list(itertools.starmap(monotonic[name], itertools.product(left, right)))
        return (min(corners), max(corners)) if LOWEST <= min(corners) <= max(corners) <= HIGHEST else None
    highs = [high for low, high in (left, right) if low >= 0]
    if name == "and" and highs:
        return 0, min(highs)
    return (0, 2 ** max(highs).bit_length() - 1) if name in ("or", "xor") and len(highs) == 2 else None


def _linear(name: str, left: Tensor, right: Tensor) -> Linear | None:
    if left.linear is None or right.linear is None:
        return None
    if name in ("add", "sub"):
        return left.linear.plus(right.linear, 1 if name == "add" else -1)
    return Linear().plus(left.linear, right.linear.offset) if name == "mul" and not right.linear.terms else None
