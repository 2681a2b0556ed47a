"""Finds the syntax tree of a Python function, and the place of each piece of it."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import linecache
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tilewheel.errors import KernelError, Location
from tilewheel.frontend.limits import check_source_size

_PARSING = threading.RLock()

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

    def definition(self, code: CodeType) -> FunctionNode:
        found = [node for node in self.functions.get(code.co_firstlineno, ()) if _could_be(node, code)]
        if not found:
            raise _not_found(code)
        if len(found) > 1:
            found = [node for node in found if _holds(node, code)] or found
            if len({ast.dump(node) for node in found}) > 1:
                hint = "put each on a line of its own"
                raise KernelError("several lambdas on this line look alike", self.locate(found[0]), hint)
        return found[0]


class Texts:
    """The source of a kernel's file and of its helpers' files, from before any later edit."""

    def __init__(self, function: FunctionType) -> None:
        self._versions: dict[str, list[tuple[str, ...]]] = {}
        for each in reachable_functions(function):
            if each.__code__.co_filename not in self._versions:
                self._read(each)

    def _read(self, function: FunctionType) -> list[tuple[str, ...]]:
        path = function.__code__.co_filename
        # What linecache has from an earlier kernel may be the only trace of the file as it was imported.
        earlier = tuple(linecache.getlines(path, function.__globals__))
        linecache.checkcache(path)
        now = tuple(linecache.getlines(path, function.__globals__))
        self._versions[path] = list(dict.fromkeys(filter(None, [*self._versions.get(path, ()), now, earlier])))
        return self._versions[path]

    def find(self, function: FunctionType, code: CodeType) -> tuple[SourceFile, FunctionNode]:
        """The text from which Python compiled `code`, which is the function's."""
        path = code.co_filename
        loader = function.__globals__.get("__loader__")
        # A notebook's cell never changes, and a loader such as pytest's makes other code than `compile` does.
        is_checkable = os.path.isfile(path) and (loader is None or type(loader) is SourceFileLoader)
        faulty = None
        for is_fresh in (False, True):
            for lines in self._read(function) if is_fresh else self._versions.get(path, []):
                try:
                    file = _parse(path, lines)
                except KernelError as error:
                    faulty = error
                    continue
                if twin := _twin(code, lines) if is_checkable else code:
                    return file, file.definition(twin)
        if faulty or not self._versions[path]:
            raise faulty or _not_found(code)
        raise KernelError(
            f"`{code.co_name}` has changed in its file since it was imported, and its source from then is gone",
            Location(path, code.co_firstlineno, 0, 0, ""),
            "reload its module with importlib.reload and import the name again, or restart Python",
        )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=1024)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """The globals, closure variables and attributes that a function or one inside it names."""
    return frozenset((*code.co_freevars, *(name for each in _nested(code) for name in each.co_names)))


def reachable_functions(function: FunctionType) -> Iterator[FunctionType]:
    """It, and those that it names by now, directly or not."""
    pending: list[tuple[object, frozenset[str]]] = [(function, frozenset())]
    seen: dict[tuple[int, frozenset[str]], object] = {}
    while pending:
        thing, names = pending.pop()
        if isinstance(thing, FunctionType):
            names = mentioned_names(thing.__code__)
        if (id(thing), names) in seen:
            continue
        seen[id(thing), names] = thing
        inner: list[object] = []
        if isinstance(thing, FunctionType):
            yield thing
            inner = [*map(thing.__globals__.get, names), *(thing.__defaults__ or ())]
            for cell in thing.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    inner.append(cell.cell_contents)
        elif isinstance(thing, ModuleType) and thing.__name__ != "tilewheel":
            inner = [*map(vars(thing).get, names)]
        elif isinstance(thing, functools.partial):
            inner = [thing.func, *thing.args]
        pending += [(each, names) for each in inner if isinstance(each, FunctionType | ModuleType | functools.partial)]


def _twin(code: CodeType, lines: tuple[str, ...]) -> CodeType | None:
    """The code that `lines` give for the same function, if it does the same. It may have moved."""
    compiled = _compile(lines, code.co_flags & __future__.annotations.compiler_flag)
    if compiled is None:
        return code
    twins = [each for each in compiled if each.co_name == code.co_name and _essence(each) == _essence(code)]
    return min(twins, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno), default=None)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [_essence(each) if isinstance(each, CodeType) else _typed(each) for each in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, code.co_argcount


def _typed(constant: object) -> object:
    if isinstance(constant, tuple):
        return tuple(map(_typed, constant))
    return type(constant), repr(constant) if isinstance(constant, float | complex) else constant


@functools.lru_cache(maxsize=64)
def _compile(lines: tuple[str, ...], flags: int) -> Sequence[CodeType] | None:
    """None if the text nests too deeply to be compiled from here."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(_nested(compile("".join(lines), "<source>", "exec", flags, dont_inherit=True)))
    except SyntaxError:
        return ()
    except (RecursionError, MemoryError):
        return None


def _not_found(code: CodeType) -> KernelError:
    return KernelError(
        f"the source of `{code.co_name}` cannot be found",
        Location(code.co_filename, code.co_firstlineno, 0, 0, ""),
        "define it with a plain `def` or `lambda`, in a file or in a notebook cell with no %%time",
    )


def parse(text: str, path: str = "<unknown>", mode: str = "exec") -> ast.AST:
    # Some releases of Python 3.11 and 3.12 raise a SystemError if two threads are in `ast.parse`.
    with _PARSING:
        return ast.parse(text, path, mode)


@functools.lru_cache(maxsize=64)
def _parse(path: str, lines: tuple[str, ...]) -> SourceFile:
    text = "".join(lines)
    check_source_size(path, len(text.encode(errors="replace")))
    try:
        tree = parse(text, path)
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
