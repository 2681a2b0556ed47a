"""Finds the syntax tree of a Python function, and the place of each piece of it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tilewheel.errors import KernelError, Location
from tilewheel.frontend.limits import check_source_size

FunctionNode = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: str
    lines: tuple[str, ...]
    functions: dict[int, list[FunctionNode]]
    """By first line, which for a decorated function is its first decorator's."""

    def locate(self, node: ast.stmt | ast.expr | ast.arg, caller: Location | None = None) -> Location:
        text = self.lines[node.lineno - 1]
        column, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():
            # The parser counts UTF-8 bytes.
            column, end = (len(text.encode()[:offset].decode()) for offset in (column, end))
        return Location(self.path, node.lineno, column, len(text) if end is None else end, text, caller)

    def definition(self, function: FunctionType) -> FunctionNode:
        code = function.__code__
        found = [node for node in self.functions.get(code.co_firstlineno, ()) if _could_be(node, code)]
        if not found:
            raise KernelError(
                f"the source of `{function.__name__}` cannot be found",
                Location(self.path, code.co_firstlineno, 0, 0, ""),
                "define it with a plain `def` or `lambda`, in a file or in a notebook cell with no %%time",
            )
        if len(found) > 1:
            found = [node for node in found if _holds(node, code)] or found
            if len({ast.dump(node) for node in found}) > 1:
                hint = "put each on a line of its own"
                raise KernelError("several lambdas on this line look alike", self.locate(found[0]), hint)
        return found[0]


def parse(path: str, lines: Sequence[str]) -> SourceFile:
    return _parse(path, tuple(lines))


@functools.lru_cache(maxsize=64)
def _parse(path: str, lines: tuple[str, ...]) -> SourceFile:
    text = "".join(lines)
    check_source_size(path, len(text.encode(errors="replace")))
    try:
        tree = ast.parse(text, path)
    except (SyntaxError, ValueError) as error:
        raise KernelError(f"{path} has changed since it was imported: {error}", hint="import it again") from None
    except RecursionError:
        hint = "name parts of it in variables"
        raise KernelError("an expression in this file nests too deeply", Location(path, 1, 0, 0, ""), hint) from None
    functions: dict[int, list[FunctionNode]] = {}
    for node in ast.walk(tree):
        if isinstance(node, FunctionNode):
            first = (getattr(node, "decorator_list", None) or [node])[0]
            functions.setdefault(first.lineno, []).append(node)
    return SourceFile(path, tuple(line.rstrip() for line in lines), functions)


def _could_be(node: FunctionNode, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    names = tuple(arg.arg for arg in (*node.args.posonlyargs, *node.args.args))
    return code.co_name == "<lambda>" and names == code.co_varnames[: code.co_argcount]


def _holds(node: FunctionNode, code: CodeType) -> bool:
    """Whether some instruction lies in the node. Python 3.10 has no columns to tell by."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    positions: Iterable[Any] = getattr(code, "co_positions", tuple)()
    return any(start <= (line, column) < end for line, _, column, end_column in positions if end_column)
