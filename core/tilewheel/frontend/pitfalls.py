"""Refuses what would silently be a constant, or one axis, where the author meant something that varies."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from tilewheel import ir
from tilewheel.errors import KernelError, Location
from tilewheel.frontend.source import parse
from tilewheel.frontend.values import describe
from tilewheel.ir import Value
from tilewheel.language import OneOf

_UNREPEATABLE_MODULES = ("random", "_random", "secrets", "uuid", "time", "numpy.random")
_UNREPEATABLE_NAMES = {
    "posix": ("urandom", "getrandom"),
    "datetime": ("now", "utcnow", "today"),
    "torch": ("rand", "randn", "randint", "randperm", "normal", "bernoulli"),
}


def refuse_if_unrepeatable(callee: object) -> None:
    """A function of chance or of the clock would run once, when the kernel is built."""
    owner = getattr(callee, "__self__", None)
    modules = [getattr(each, "__module__", None) or "" for each in (callee, owner, type(owner))]
    is_listed = any(f"{module}.".startswith(f"{each}.") for module in modules for each in _UNREPEATABLE_MODULES)
    if is_listed or any(getattr(callee, "__name__", "") in _UNREPEATABLE_NAMES.get(module, ()) for module in modules):
        raise KernelError(
            f"{describe(callee)} would run once, at build time, and give every cell of every call the same number",
            hint="pass the numbers as an operand or a scalar; for a constant, draw it outside the kernel",
        )


def refuse_branching_annotation(arg: ast.arg, scope: Mapping[str, object], here: Location) -> None:
    """An annotation is worked out once, and not for each variant."""
    annotation: ast.AST | None = arg.annotation
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        try:
            annotation = parse(annotation.value, mode="eval")
        except SyntaxError:
            return
    for node in ast.walk(annotation) if annotation else ():
        test = (
            node.test if isinstance(node, ast.IfExp) else node if isinstance(node, ast.Compare | ast.BoolOp) else None
        )
        for name in (each.id for each in ast.walk(test) if isinstance(each, ast.Name)) if test else ():
            if isinstance(scope.get(name), OneOf | ir.Dim):
                raise KernelError(
                    f"the type of `{arg.arg}` branches on `{name}`, which has no one value here",
                    here,
                    "give the operand a one_of or a Dim of its own, or write a kernel for each case",
                )


def refuse_axes_that_meet(traced: ir.Sequence, spellings: Mapping[Value, str]) -> None:
    """`indices(GROUP // 8)` and `indices(8)` are two axes for most groups, and would be one for a group of 64."""
    origins: dict[Value, dict[ir.Axis, Value]] = {each: {each.axes[0]: each} for each in spellings}

    def follow(target: Value | None, sources: tuple[Value, ...], here: Location) -> None:
        found: dict[ir.Axis, Value] = {}
        for axis, origin in (pair for source in sources for pair in origins.get(source, {}).items()):
            if spellings[first := found.setdefault(axis, origin)] != spellings[origin]:
                texts = (
                    each.location.text[each.location.column : each.location.end_column] for each in (first, origin)
                )
                raise KernelError(
                    f"`{'` and `'.join(texts)}` meet here, and are one axis only because both are {axis.size} long",
                    here,
                    "for two axes, make each with axis(...); for one, use one variable for both",
                )
        if target is not None and target not in spellings:
            origins[target] = {axis: origin for axis, origin in found.items() if axis in target.axes}

    def visit(block: ir.Block) -> None:
        for node in block:
            carries = node.carries if isinstance(node, ir.Loop) else ()
            for carry in carries:
                follow(carry.inside, (carry.initial,), node.location)
            for inner in ir.blocks(node):
                visit(inner)
            for carry in carries:
                follow(carry.result, (carry.initial, carry.update), node.location)
            for merge in node.merges if isinstance(node, ir.If) else ():
                follow(merge.result, (merge.then, merge.otherwise), node.location)
            if not isinstance(node, ir.Region):
                follow(node if isinstance(node, Value) else None, ir.inputs(node), node.location)

    if len(set(spellings.values())) > 1:
        visit(traced.body)
