"""Imports a kernel file from its source, before its package is built."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tilewheel.errors import ConfigError, Error, KernelError, Location
from tilewheel.frontend.limits import check_source_size
from tilewheel.language.kernel import Kernel

_DEFERRED = "__tilewheel_deferred__"
_OPENED: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("opened", default=None)


@dataclass(frozen=True)
class KernelFile:
    path: Path
    root: Path
    """The folder from which `module` is imported."""
    module: str


@dataclass(frozen=True)
class LoadedFile:
    file: KernelFile
    doc: str
    kernels: Mapping[str, Kernel]
    modules: frozenset[str]
    """The paths of the file and of the modules that it imported, other than installed ones."""
    opened: frozenset[str]
    """The paths that it opened while it was imported, such as a table of constants."""

    def sources(self, project: Path) -> list[str]:
        """The files that its kernels were made from."""
        data = (path for path in self.opened if Path(path).is_relative_to(project) and not _is_installed(path))
        return sorted({*self.modules, *(path for path in data if os.path.isfile(path) and not path.endswith(".pyc"))})


def kernel_file(path: Path, project: Path | None = None) -> KernelFile:
    """Works out the file's module name from the project's layout, or else from the `__init__.py` files above it."""
    if project is None:
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    else:
        folders = [folder for folder in reversed(path.parents) if folder.is_relative_to(project)][1:]
        packages = [folder for folder in folders if (folder / "__init__.py").exists()]
        if folders and folders[0].name in ("src", "python") and folders[0] not in packages:
            root = folders[0]
        else:
            root = packages[0].parent if packages else project
    return KernelFile(path, root, ".".join(path.relative_to(root).with_suffix("").parts))


def load(file: KernelFile) -> LoadedFile:
    check_source_size(str(file.path), file.path.stat().st_size)
    with _importing(file) as imported, _noting_opened_files() as opened:
        try:
            if package := file.module.rpartition(".")[0]:
                importlib.import_module(package)
            module = _run(file)
        except (Exception, SystemExit) as error:
            raise _located(error, file) from error
    kernels = {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}
    if not kernels:
        raise ConfigError("this file defines no kernel", _start(file), "mark a function with @kernel")
    if "on" in kernels:
        location = kernels["on"].signature.location
        raise KernelError(
            "a kernel cannot be named `on`, which picks a target in the built module", location, "rename it"
        )
    return LoadedFile(file, module.__doc__ or "", kernels, frozenset({str(file.path), *imported}), frozenset(opened))


def _run(file: KernelFile) -> ModuleType:
    loader = _SourceLoader(file.module, str(file.path))
    spec = importlib.util.spec_from_file_location(file.module, file.path, loader=loader)
    assert spec is not None
    module = sys.modules[file.module] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _start(file: KernelFile) -> Location:
    return Location(str(file.path), 1, 0, 0, "")


def _located(error: BaseException, file: KernelFile) -> Error:
    if isinstance(error, Error) and error.location is not None:
        return error
    if isinstance(error, SyntaxError | ValueError) and b"\0" in file.path.read_bytes():
        return KernelError("this file holds null bytes, as UTF-16 does", _start(file), "save it as UTF-8")
    if isinstance(error, SyntaxError):
        name, line, column = error.filename or str(file.path), error.lineno or 1, max((error.offset or 1) - 1, 0)
        return KernelError(error.msg, Location(name, line, column, column + 1, (error.text or "").rstrip()))
    location = _start(file)
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).is_relative_to(file.root) and not _is_installed(frame.filename):
            text = linecache.getline(frame.filename, frame.lineno or 1).rstrip()
            location = Location(frame.filename, frame.lineno or 1, len(text) - len(text.lstrip()), len(text), text)
    if isinstance(error, Error):
        return type(error)(error.message, location, error.hint)
    is_missing = isinstance(error, ModuleNotFoundError)
    hint = "what a kernel file imports must be listed in [build-system] requires" if is_missing else None
    return KernelError(f"importing {file.path.name} raises {type(error).__name__}: {error}", location, hint)


def _is_installed(path: str) -> bool:
    folders = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    return bool({"site-packages", "dist-packages"} & {*Path(path).parts}) or any(
        map(Path(path).is_relative_to, folders)
    )


@contextlib.contextmanager
def _noting_opened_files() -> Iterator[set[str]]:
    _watch_opens()
    opened: set[str] = set()
    token = _OPENED.set(opened)
    try:
        yield opened
    finally:
        _OPENED.reset(token)


@functools.cache
def _watch_opens() -> None:
    """Once, since an audit hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _OPENED.get()) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                opened.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(note)


@contextlib.contextmanager
def _importing(file: KernelFile) -> Iterator[set[str]]:
    """Hides any installed copy of the file's package. Gives a set that ends up with the paths imported meanwhile."""
    finder = _Finder(file)
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if finder.owns(name)}
    before = set(sys.modules)
    imported: set[str] = set()
    importlib.invalidate_caches()
    linecache.checkcache()
    sys.meta_path.insert(0, finder)
    sys.path.insert(0, str(file.root))
    try:
        yield imported
    finally:
        sys.path.remove(str(file.root))
        sys.meta_path.remove(finder)
        for name in set(sys.modules) - before:
            namespace = getattr(sys.modules[name], "__dict__", {})
            path = namespace.get("__file__")
            is_local = isinstance(path, str) and os.path.isfile(path) and not _is_installed(path)
            if is_local and not namespace.get(_DEFERRED):
                imported.add(str(path))
            if finder.owns(name) or (
                is_local and str(path).endswith(".py") and Path(str(path)).is_relative_to(file.root)
            ):
                del sys.modules[name]
        sys.modules.update(hidden)


class _Finder:
    def __init__(self, file: KernelFile) -> None:
        self.file = file

    def owns(self, name: str) -> bool:
        return name.partition(".")[0] == self.file.module.partition(".")[0]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self.owns(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path or [str(self.file.root)])
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            is_parent = self.file.module.startswith(f"{name}.")
            spec.loader = (_ParentLoader if is_parent else _SourceLoader)(name, spec.origin)
        return spec


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Neither writes bytecode into the project nor trusts it: its check misses an edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _ParentLoader(_SourceLoader):
    """Runs a package's `__init__.py` only if a name of its own is wanted. It may import what a build lacks."""

    def exec_module(self, module: ModuleType) -> None:
        def run_for(name: str) -> object:
            if importlib.machinery.PathFinder.find_spec(name, module.__path__):
                return importlib.import_module(f"{module.__name__}.{name}")
            if name.startswith("__") and name != "__version__":
                raise AttributeError(name)
            del vars(module)["__getattr__"], vars(module)[_DEFERRED]
            _SourceLoader.exec_module(self, module)
            return getattr(module, name)

        vars(module).update({"__getattr__": run_for, _DEFERRED: True})
