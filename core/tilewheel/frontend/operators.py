"""What an operator or an attribute means, on values, NamedTuples, lists and constants."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilewheel.errors import KernelError
from tilewheel.frontend import across
from tilewheel.frontend.calls import Calls
from tilewheel.frontend.evaluation import at_build_time
from tilewheel.frontend.hints import own_form
from tilewheel.frontend.library import Method
from tilewheel.frontend.limits import MAX_ITEMS, is_short
from tilewheel.frontend.structures import Listed, is_named_tuple
from tilewheel.frontend.values import EXTENT_OPS, is_numeric
from tilewheel.frontend.views import MemoryView, View
from tilewheel.ir import OPS, Axis, Derived, Dim, DType, Value
from tilewheel.language import subgroup

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "shl", ast.RShift: "shr", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le"},
    **{ast.USub: "neg", ast.Invert: "not", ast.MatMult: "dot"},
}
_EXTENT_SYMBOLS = {op: symbol for symbol, op in EXTENT_OPS.items()}
_ON_OBJECTS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_},
    **{ast.IsNot: operator.is_not, ast.In: lambda x, xs: x in xs, ast.NotIn: lambda x, xs: x not in xs},
}
_SPECIAL_NAMES = {"div": "truediv", "shl": "lshift", "shr": "rshift", "dot": "matmul", "not": "invert"}
_LIST_METHODS = ("append", "extend", "insert", "pop", "reverse")


class Operators(Calls):
    def unary(self, op: ast.unaryop, thing: object) -> object:
        if isinstance(op, ast.Not):
            return self.values.elementwise("not", self.condition(thing))
        if isinstance(op, ast.UAdd):
            return self.values.operand(thing)
        name = OPERATORS[type(op)]
        own = _own_operator(thing, _SPECIAL_NAMES.get(name, name))
        return self.call(own, [thing], {}) if own else self.values.elementwise(name, thing)

    def binary(self, op: ast.operator | ast.cmpop, left: object, right: object) -> object:
        name = OPERATORS.get(type(op))
        if name and isinstance(op, ast.operator):
            special = _SPECIAL_NAMES.get(name, name)
            for own, pair in (
                (_own_operator(left, special), (left, right)),
                (_own_operator(right, f"r{special}"), (right, left)),
            ):
                if own:
                    return self.call(own, pair, {})
        if isinstance(op, ast.Mult) and isinstance(left, tuple):
            count = self.values.static_int(right, "the number of repeats", 0, MAX_ITEMS // max(len(left), 1))
            return self.listed(left * count) if isinstance(left, Listed) else left * count
        if isinstance(op, ast.Add) and isinstance(left, Listed) and isinstance(right, tuple):
            return self.listed((*left, *right))
        if type(op) in _ON_OBJECTS and (name is None or not any(map(_is_computed, (left, right)))):
            if not isinstance(op, ast.Is | ast.IsNot | ast.Add):
                left, right = (self.constant(side, "each side of this test") for side in (left, right))
            if isinstance(right, range) and not isinstance(left, int):
                self.builder.budget.hold(right)
            return at_build_time(_ON_OBJECTS[type(op)], left, right)
        assert name is not None
        if name == "dot":
            return across.dot(self.values, self.values.value(left), self.values.value(right))
        if isinstance(left, Dim | Derived) or isinstance(right, Dim | Derived):
            # It stays symbolic, since it may yet name an axis.
            sides = [side for side in (left, right) if isinstance(side, Dim | Derived) or type(side) is int]
            if name in _EXTENT_SYMBOLS and len(sides) == 2 and is_short(*sides):
                return Derived(_EXTENT_SYMBOLS[name], *sides)
        if isinstance(op, ast.Gt | ast.GtE):
            left, right = right, left
        return self.values.elementwise(name, left, right)

    def attribute(self, thing: object, name: str) -> object:
        if is_numeric(thing):
            try:
                return self.library.attribute(thing, name)
            except KernelError as error:
                error.hint = error.hint if name in OPS else own_form(name) or error.hint
                raise
        if isinstance(thing, DType) and name in ("min", "max"):
            return self.builder.const(getattr(thing, name), thing)
        if isinstance(thing, DType) and thing.is_float and name == "eps":
            return thing.eps
        if isinstance(thing, Listed) and name in _LIST_METHODS:
            return Method(functools.partial(self.edit, thing, name))
        if isinstance(thing, tuple) and is_named_tuple(kind := type(thing)):
            if name == "_replace":
                return Method(lambda **new: at_build_time(functools.partial(getattr(thing, name), **new)))
            if isinstance(own := getattr(kind, name, None), property):
                return self.call(own.fget, [thing], {})
            return at_build_time(getattr, thing, name)
        if isinstance(thing, MemoryView) and name in ("dtype", "shape"):
            return thing.shape if name == "shape" else thing.memory.dtype
        if isinstance(thing, View):
            raise KernelError(f"`{thing}` has no `.{name}`", hint=f"load a tile first, as in {thing}[m, :].{name}")
        found = at_build_time(self._constants.attribute, thing, name)
        return self.library.subgroup("lane") if found is subgroup.lane else found

    def edit(self, thing: Listed, method: str, *args: object) -> object:
        """Calls a method of Python's lists."""
        given = list(args)
        if method == "extend":
            given = list(map(self.unrolled, args))
        elif method != "append" and args:
            given[0] = self.constant(args[0], "an index into a list")
        self.builder.budget.hold(thing)
        return thing.change(self.builder.scopes[-1], lambda items: at_build_time(getattr(items, method), *given))


def _own_operator(thing: object, name: str) -> FunctionType | None:
    """A special method that the author gave a NamedTuple."""
    found = getattr(type(thing), f"__{name}__", None) if is_named_tuple(type(thing)) else None
    return found if isinstance(found, FunctionType) else None


def _is_computed(thing: object) -> bool:
    """Whether an operator on `thing` is the language's own and not Python's."""
    return isinstance(thing, Value | Axis | Dim | Derived | View)
