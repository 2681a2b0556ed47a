"""Finds a kernel file's kernels, before its package is built."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tilewheel.build.importing import KernelFile, importing, is_installed, noting_opened_files, run_file
from tilewheel.errors import ConfigError, Error, KernelError, Location
from tilewheel.frontend.limits import check_source_size
from tilewheel.frontend.source import reachable_functions
from tilewheel.jit import Kernel

_CORE = Path(__file__).parents[1]
_WATCHED_MODULES = 100
"""Of a library with more, such as PyTorch, every import of an editable install hashes only the files of helpers."""


@dataclass(frozen=True)
class LoadedFile:
    file: KernelFile
    doc: str
    kernels: Mapping[str, Kernel]
    modules: Mapping[str, str]
    """By name, the paths of the file and of the modules that it was the first to import."""
    opened: frozenset[str]
    """The paths that it opened while it was imported, such as a table of constants."""

    @property
    def links(self) -> dict[str, tuple[str | None, ...]]:
        """For each kernel, the names of `Kernel.derived`."""
        names: dict[Kernel | None, str] = {kernel: name for name, kernel in reversed(list(self.kernels.items()))}
        return {name: tuple(map(names.get, kernel.derived)) for name, kernel in self.kernels.items()}

    def sources(self, project: Path) -> list[str]:
        """The files that its kernels were made from."""
        data = (path for path in self.opened if Path(path).is_relative_to(project) and not is_installed(path))
        own = (path for path in self.modules.values() if not is_installed(path))
        return sorted({*own, *filter(_is_data, data)})

    def libraries(self) -> dict[str, list[str]]:
        """The files of installed libraries that its kernels may be made from, by each library's top-level name."""
        by_library: dict[str, list[str]] = {}
        for name, path in self.modules.items():
            library = name.partition(".")[0]
            if is_installed(path) and library not in sys.stdlib_module_names and not Path(path).is_relative_to(_CORE):
                by_library.setdefault(library, []).append(path)
        functions = (each for kernel in self.kernels.values() for each in reachable_functions(kernel.function))
        helpers = {function.__code__.co_filename for function in functions}
        for library, paths in by_library.items():
            if len(paths) > _WATCHED_MODULES:
                paths[:] = helpers.intersection(paths)
            else:
                paths += filter(_is_data, (path for path in self.opened if library in Path(path).parent.parts))
        return {library: sorted(set(paths)) for library, paths in sorted(by_library.items()) if paths}


def _is_data(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith(".pyc")


def load(file: KernelFile) -> LoadedFile:
    check_source_size(str(file.path), file.path.stat().st_size)
    with importing(file) as imported, noting_opened_files() as opened:
        try:
            module = run_file(file)
        except (Exception, SystemExit) as error:
            raise _located(error, file) from error
    kernels = {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}
    for name, kernel in [(name, each) for name, each in kernels.items() if each.grad]:
        for derived in (each for each in kernel.derived if each and each not in kernels.values()):
            if (taken := kernels.setdefault(name + derived.signature.suffix, derived)) is not derived:
                message = f"this is the name of a kernel that is derived for the gradients of {name}"
                raise KernelError(message, taken.signature.location, "rename it")
    if not kernels:
        raise ConfigError("this file defines no kernel", _start(file), "mark a function with @kernel")
    if "on" in kernels:
        location = kernels["on"].signature.location
        raise KernelError(
            "a kernel cannot be named `on`, which picks a target in the built module", location, "rename it"
        )
    return LoadedFile(file, module.__doc__ or "", kernels, {file.module: str(file.path), **imported}, frozenset(opened))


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
        if Path(frame.filename).is_relative_to(file.root) and not is_installed(frame.filename):
            text = linecache.getline(frame.filename, frame.lineno or 1).rstrip()
            location = Location(frame.filename, frame.lineno or 1, len(text) - len(text.lstrip()), len(text), text)
    if isinstance(error, Error):
        return type(error)(error.message, location, error.hint)
    is_missing = isinstance(error, ModuleNotFoundError)
    hint = "what a kernel file imports must be listed in [build-system] requires" if is_missing else None
    return KernelError(f"importing {file.path.name} raises {type(error).__name__}: {error}", location, hint)
