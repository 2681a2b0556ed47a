"""Evaluates Python expressions into values of the IR, or into constants."""

from __future__ import annotations

import abc
import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewheel.errors import KernelError
from tilewheel.frontend.evaluation import at_build_time
from tilewheel.frontend.formatting import Text, formatted
from tilewheel.frontend.frames import Frame, Function, Unavailable
from tilewheel.frontend.hints import unsupported
from tilewheel.frontend.methods import spread
from tilewheel.frontend.operators import Operators
from tilewheel.frontend.source import FunctionNode
from tilewheel.frontend.tables import look_up
from tilewheel.frontend.values import NotConstant, describe, is_numeric
from tilewheel.frontend.views import WHOLE, Cell, MemoryView, View
from tilewheel.ir import Axis, Const, DType, Map, Value, Variable
from tilewheel.language import Intrinsic


class Expressions(Operators):
    @abc.abstractmethod
    def assign(self, target: ast.expr, value: object) -> None: ...

    def evaluate(self, node: ast.expr) -> object:
        with self.at(node):
            result = self.admit(self._evaluate(node))
            if isinstance(result, tuple | str | bytes) and not isinstance(node, ast.Name | ast.Attribute):
                self.builder.budget.hold(result)
            return result

    def _evaluate(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                found = self.frame.lookup(name)
                if isinstance(found, Unavailable):
                    raise (NotConstant if found.unrolling_helps else KernelError)(found.message, hint=found.hint)
                return found
            case ast.Tuple(items):
                return tuple(self._spread(items))
            case ast.List(items):
                return self.listed(self._spread(items))
            case ast.ListComp(item, generators) | ast.GeneratorExp(item, generators):
                with self.entering(Frame(self.frame.file, self.frame, self.frame.caller)):
                    return self.listed(self._comprehend(item, generators))
            case ast.BinOp(left, op, right):
                return self.binary(op, self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(op, operand):
                return self.unary(op, self.evaluate(operand))
            case ast.Compare(first, ops, others):
                sides = [self.evaluate(side) for side in (first, *others)]
                outcomes = map(self.binary, ops, sides, sides[1:])
                return functools.reduce(functools.partial(self.values.elementwise, "and"), outcomes)
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.And), operands)
            case ast.IfExp(test, body, orelse):
                return self._choose(self.evaluate(test), lambda: self.evaluate(body), lambda: self.evaluate(orelse))
            case ast.Attribute(value, name):
                return self.attribute(self.evaluate(value), name)
            case ast.Subscript(value, index):
                return self._subscript(self.evaluate(value), index)
            case ast.Lambda():
                return self.define(node)
            case ast.Call():
                return self._call_site(node)
            case ast.JoinedStr(parts):
                pieces = [self._text_piece(part) for part in parts]
                texts = [piece for piece in pieces if isinstance(piece, str)]
                return "".join(texts) if len(texts) == len(pieces) else Text(tuple(pieces))
        raise unsupported(node)

    def _spread(self, nodes: list[ast.expr]) -> Iterator[object]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self.unrolled(self.evaluate(node.value))
            else:
                yield self.evaluate(node)

    def _comprehend(self, item: ast.expr, generators: list[ast.comprehension]) -> Iterator[object]:
        if not generators:
            yield self.evaluate(item)
            return
        for value in self.unrolled(self.evaluate(generators[0].iter)):
            self.assign(generators[0].target, value)
            if all(self.constant(self.evaluate(test), "a comprehension's condition") for test in generators[0].ifs):
                yield from self._comprehend(item, generators[1:])

    def _text_piece(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.FormattedValue):
            return self.evaluate(node)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return formatted(self.values, self.evaluate(node.value), str(self.constant(spec, "a format")))

    def _choose(self, test: object, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
        condition = self.condition(test)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self.control.choose(condition, then, otherwise)

    def _short_circuit(self, is_and: bool, nodes: list[ast.expr]) -> object:
        first = self.evaluate(nodes[0])
        if len(nodes) == 1:
            self.condition(first)
            return first
        rest = functools.partial(self._short_circuit, is_and, nodes[1:])
        return self._choose(first, rest, lambda: first) if is_and else self._choose(first, lambda: first, rest)

    def subscript(self, index: ast.expr) -> list[object]:
        """The indices of a view."""
        items: list[object] = []
        for node in index.elts if isinstance(index, ast.Tuple) else [index]:
            if not isinstance(node, ast.Slice):
                items += [item for x in self._spread([node]) for item in (x if isinstance(x, tuple) else [x])]
            elif node.lower or node.upper or node.step:
                with self.at(node):
                    raise KernelError(
                        "a slice takes the whole extent, with no bounds",
                        hint="write start + indices(count), or loop over tiles(start, stop)",
                    )
            else:
                items.append(WHOLE)
        return items

    def _subscript(self, thing: object, index: ast.expr) -> object:
        if isinstance(thing, View):
            return thing.load(self.values, self.subscript(index))
        if isinstance(thing, DType):
            return thing[tuple(self.subscript(index))]
        if is_numeric(thing):
            raise KernelError(
                f"{describe(thing)} cannot be indexed",
                hint="values line up by axis, so no [:, None] is needed; to pick a part, index the operand",
            )
        parts = (index.lower, index.upper, index.step) if isinstance(index, ast.Slice) else (index,)
        given = [part and self.evaluate(part) for part in parts]
        if isinstance(thing, tuple | np.ndarray) and not isinstance(index, ast.Slice):
            keys = [self.values.static(key) for key in spread(given)]
            if any(isinstance(key, Value | Axis) for key in keys) and not self._would_unroll(keys):
                return look_up(self.values, thing, keys)
        keys = [self.constant(key, "an index into a Python value") for key in given]
        return at_build_time(operator.getitem, thing, slice(*keys) if isinstance(index, ast.Slice) else keys[0])

    def _would_unroll(self, keys: Sequence[object]) -> bool:
        """Whether unrolling a loop that the trace is in may make these constants."""
        pending, seen = [self.values.value(key) for key in keys], set[Value]()
        while self.unrollable and pending:
            if isinstance(value := pending.pop(), Map) and not value.axes:
                pending += {*value.args} - seen
                seen.update(value.args)
            elif not (isinstance(value, Const) or (isinstance(value, Variable) and value not in self.builder.uniform)):
                return False
        return bool(self.unrollable)

    def define(self, node: FunctionNode) -> Function:
        defaults = tuple(map(self.evaluate, node.args.defaults))
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        keyword_defaults = {arg.arg: self.evaluate(default) for arg, default in pairs if default}
        return Function(node, self.frame.file, self.frame, defaults, keyword_defaults)

    def _call_site(self, node: ast.Call) -> object:
        callee, nodes, args = self.evaluate(node.func), node.args, []
        is_atomic = isinstance(callee, Intrinsic) and callee.__name__.startswith("atomic_")
        if is_atomic and nodes and isinstance(nodes[0], ast.Subscript):
            view = self.evaluate(nodes[0].value)
            args = [Cell(view, self.subscript(nodes[0].slice)) if isinstance(view, MemoryView) else view]
            nodes = nodes[1:]
        args += self._spread(nodes)
        keywords: dict[str, object] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else at_build_time(dict, value)
        return self.call(callee, args, keywords)
