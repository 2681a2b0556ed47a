"""The Python state that tracing reads: names, attributes and the contents of containers.

Each is read once and then kept, so all variants agree, and `is_current` tells when the kept state is out of date.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import enum
import functools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewheel.frontend.kernel import KernelSource
from tilewheel.frontend.source import mentioned_names


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = _Missing.MISSING

_NUMBERS_AND_TEXT = (int, float, complex, str, bytes, range, np.generic)
_IMMUTABLE = (*_NUMBERS_AND_TEXT, type(None), slice, frozenset, CodeType, enum.Enum, np.dtype, np.ufunc)
_IMMUTABLE_TYPE = 1 << 8
"""Py_TPFLAGS_IMMUTABLETYPE, which the types of builtins and extensions have."""
_WATCHED_DEPTH = 4
"""How far to look into an object whose use is hidden from the frontend."""


class Constants:
    def __init__(self, keeps_breakpoints: bool = False) -> None:
        self.keeps_breakpoints = keeps_breakpoints
        """If not, `breakpoint` stands for a function that does nothing, and leaves no mark on the trace."""
        self._read: dict[tuple[int, str | None], tuple[object, object]] = {}
        """By the id of an owner and a name: the owner, which keeps the id taken, and the value."""
        self._names: list[tuple[dict[str, Any], str, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._tests: list[Callable[[], bool]] = []
        self._watched: dict[int, tuple[object, list[Callable[[], bool]]]] = {}

    def __getstate__(self) -> list[tuple[object, str | None, object]]:
        return [(owner, name, value) for (_, name), (owner, value) in self._read.items() if name is not None]

    def __setstate__(self, state: list[tuple[object, str | None, object]]) -> None:
        Constants.__init__(self)
        self._read = {(id(owner), name): (owner, value) for owner, name, value in state}

    def is_current(self) -> bool:
        """Every call of a kernel asks this, so the usual case is a bare loop of identity tests."""
        try:
            for scope, name, value in self._names:
                if scope.get(name, MISSING) is not value and not _is_same(scope.get(name, MISSING), value):
                    return False
            for owner, name, value in self._attributes:
                if (now := getattr(owner, name, MISSING)) is not value and not _is_same(now, value):
                    return False
            if self._tests and not all(test() for test in self._tests):
                return False
            return not self._watched or self.changed_object() is MISSING
        except Exception:  # An object of the user's is now broken, and tracing again says where.
            return False

    def changed_object(self) -> object:
        """One that was kept as it is, since it cannot be copied, and has changed; or MISSING."""
        watched = tuple(self._watched.values())
        return next((thing for thing, tests in watched if not all(test() for test in tests)), MISSING)

    def accept_changes(self) -> None:
        """After a trace, in which such an object may have changed itself, as one does that fills a cache."""
        things, self._watched = self._watched, {}
        for thing, _ in things.values():
            self.watch(thing)

    def name(self, function: FunctionType, name: str) -> Any:
        """What `name` means in the function's closure or module, or MISSING."""
        if (id(function), name) not in self._read:
            if name in (free := function.__code__.co_freevars):
                assert function.__closure__ is not None
                value = _contents(cell := function.__closure__[free.index(name)])
                if value is MISSING:
                    self._tests.append(lambda: _contents(cell) is MISSING)
                else:
                    self._attributes.append((cell, "cell_contents", value))
            else:
                value = function.__globals__.get(name, MISSING)
                if not any(scope is function.__globals__ and known == name for scope, known, _ in self._names):
                    self._names.append((function.__globals__, name, value))
            # A name may yet be defined further down the file, though that must not change what a builtin means.
            if value is MISSING and not hasattr(builtins, name):
                return MISSING
            self._read[id(function), name] = function, self.held(value)
        return self._read[id(function), name][1]

    def attribute(self, owner: object, name: str) -> Any:
        if _is_immutable(owner) or isinstance(owner, _COPIED):
            return getattr(owner, name)
        # Another key than that of a function's global of the same name.
        key = id(owner), f".{name}"
        if key not in self._read:
            try:
                value = getattr(owner, name)
            except AttributeError:
                self._attributes.append((owner, name, MISSING))
                raise
            if _is_same(getattr(owner, name), value):
                self._attributes.append((owner, name, value))
            else:
                # A property that makes something new each time.
                self.watch(owner)
            self._read[key] = owner, self.held(value)
        return self._read[key][1]

    def definition(self, function: FunctionType) -> tuple[CodeType, tuple[object, ...], Mapping[str, object]]:
        """Its code and defaults, which IPython's autoreload replaces in place."""
        code, defaults, keywords = (self.attribute(function, f"__{n}__") for n in ("code", "defaults", "kwdefaults"))
        return code, defaults or (), keywords or {}

    def held(self, thing: Any) -> Any:
        """`thing` as it is now: a copy, if it is or holds a container that can change."""
        if _is_immutable(thing):
            return thing
        if (id(thing), None) not in self._read:
            # Stands in while a container that holds itself is copied.
            self._read[id(thing), None] = thing, thing
            self._read[id(thing), None] = thing, self._copy(thing)
        return self._read[id(thing), None][1]

    def _copy(self, thing: Any) -> Any:
        if isinstance(thing, tuple):
            items = list(map(self.held, thing))
            return thing if all(map(operator.is_, items, thing)) else tuple.__new__(type(thing), items)
        if isinstance(thing, _COPIED):
            self._tests.append(_test_of_contents(thing))
            duplicate: Any = copy.copy(thing)
            if isinstance(thing, list | dict | deque):
                for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
                    duplicate[key] = self.held(item)
            return duplicate
        if isinstance(thing, functools.partial):
            return functools.partial(self.held(thing.func), *self.held(thing.args), **self.held(thing.keywords))
        if isinstance(thing, BuiltinFunctionType) and isinstance(thing.__self__, _COPIED):
            return getattr(self.held(thing.__self__), thing.__name__)
        # Subscripts, `len`, `in` and conditions read such an object with no attribute between.
        subject = thing.__self__ if isinstance(thing, MethodType) else thing
        if not isinstance(subject, type) and any(hasattr(type(subject), f"__{n}__") for n in _PROTOCOLS):
            self.watch(subject)
        return thing

    def watch(self, thing: object, depth: int = _WATCHED_DEPTH) -> None:
        """Notes all the state of an object that code which the frontend does not trace is going to read."""
        if isinstance(thing, BuiltinFunctionType) and isinstance(thing.__self__, _COPIED):
            self.watch(thing.__self__)
        elif isinstance(thing, (tuple, *_COPIED)):
            # Any container that a trace has is a copy already.
            for item in () if isinstance(thing, np.ndarray) or not depth else _items(thing):
                self.watch(item, depth - 1)
        elif not _is_immutable(thing) and id(thing) not in self._watched:
            self._watched[id(thing)] = thing, list(_tests_of_state(thing, _WATCHED_DEPTH, set()))

    def bind(self, kernel: KernelSource) -> bool:
        """Reads now what any variant may read by name. False if it met an object of which only a trace knows more."""
        pending: list[object] = [kernel]
        seen: dict[int, object] = {}
        modules: list[ModuleType] = []
        names: set[str] = set()
        is_complete = True
        while pending:
            thing = pending.pop()
            if not _is_immutable(thing) and id(thing) not in seen:
                seen[id(thing)] = thing
                match thing:
                    case KernelSource():
                        pending += thing.function, thing.backward
                    case FunctionType():
                        code, *defaults = self.definition(thing)
                        names |= (mentioned := mentioned_names(code))
                        found = (self.name(thing, name) for name in mentioned)
                        pending += [*defaults, *(value for value in found if value is not MISSING)]
                    case ModuleType():
                        modules.append(thing)
                    case functools.partial():
                        pending += [thing.func, thing.args, thing.keywords]
                    case tuple() | list() | deque() | set() | dict():
                        pending += thing.values() if isinstance(thing, dict) else thing
                        is_complete &= type(thing).__module__ in ("builtins", "collections")
                    case _:
                        is_complete &= isinstance(thing, _COPIED)
            if not pending:
                pairs = [(module, name) for module in modules for name in names & vars(module).keys()]
                pending += [self.attribute(*pair) for pair in pairs if (id(pair[0]), f".{pair[1]}") not in self._read]
        return is_complete


_COPIED = (list, dict, set, deque, bytearray, np.ndarray)
_PROTOCOLS = ("getitem", "len", "contains", "bool")


def _is_immutable(thing: object) -> bool:
    """The language's own objects count, apart from kernels, which lead to their authors' functions."""
    if isinstance(thing, _IMMUTABLE):
        return True
    if isinstance(thing, BuiltinFunctionType):
        return _is_immutable(thing.__self__) or isinstance(thing.__self__, ModuleType)
    if isinstance(thing, ModuleType):
        return thing.__name__ in ("tilewheel", "tilewheel.language")
    kind = thing if isinstance(thing, type) else type(thing)
    if kind is thing and kind.__flags__ & _IMMUTABLE_TYPE:
        return True
    return str(kind.__module__).startswith("tilewheel.") and not issubclass(kind, KernelSource)


def _is_same(left: object, right: object) -> bool:
    """Whether no kernel could tell them apart, which `==` does not say: 1 equals 1.0, and 0.0 equals -0.0."""
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_is_same, left, right))
    if isinstance(left, float | complex | np.generic):
        return np.asarray(left).tobytes() == np.asarray(right).tobytes()
    return isinstance(left, (*_NUMBERS_AND_TEXT, MethodType, BuiltinFunctionType)) and left == right


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _items(container: Collection[object]) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else tuple(container)


def _test_of_contents(container: Any) -> Callable[[], bool]:
    if isinstance(container, np.ndarray):
        before = container.dtype, container.shape, container.tobytes()
        return lambda: (container.dtype, container.shape, container.tobytes()) == before
    items = _items(container)

    def test() -> bool:
        now = _items(container)
        return len(now) == len(items) and (all(map(operator.is_, now, items)) or _is_same(now, items))

    return test


def _tests_of_state(thing: Any, depth: int, seen: set[int]) -> Iterator[Callable[[], bool]]:
    if not depth or _is_immutable(thing) or id(thing) in seen or isinstance(thing, ModuleType):
        return
    seen.add(id(thing))
    inner: Iterable[object] = ()
    if isinstance(thing, FunctionType):
        own = Constants()
        inner = [own.name(thing, name) for name in mentioned_names(own.definition(thing)[0])]
        yield own.is_current
    elif isinstance(thing, (*_COPIED, tuple, type(vars(object)))):
        yield _test_of_contents(thing)
        inner = () if isinstance(thing, np.ndarray) else _items(thing)
    elif isinstance(thing, MethodType | BuiltinFunctionType):
        inner = thing.__self__, getattr(thing, "__func__", None)
    elif not isinstance(thing, type) and hasattr(thing, "tolist"):
        # Another library's array.
        with contextlib.suppress(Exception):
            before = repr(thing.tolist())
            yield lambda: repr(thing.tolist()) == before
    else:
        kind = thing if isinstance(thing, type) else type(thing)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        filled = tuple(getattr(thing, name, None) for name in slots)
        if slots:
            yield lambda: _is_same(tuple(getattr(thing, name, None) for name in slots), filled)
        methods = (getattr(kind, f"__{name}__", None) for name in ("init", "call", *_PROTOCOLS))
        inner = getattr(thing, "__dict__", None), *filled, *(m for m in methods if isinstance(m, FunctionType))
    for item in inner:
        yield from _tests_of_state(item, depth - 1, seen)
