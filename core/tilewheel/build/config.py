"""Reads `[tool.tilewheel]`, and the settings that override it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tilewheel.backend import Options, Target
from tilewheel.backend.discovery import backends, split_target
from tilewheel.build.documents import Document
from tilewheel.build.importing import KernelFile
from tilewheel.build.layout import Layout, kernel_file
from tilewheel.build.validation import locate_key, schema, validate
from tilewheel.errors import ConfigError, Location, suggestion
from tilewheel.ir import DTYPES, Choice
from tilewheel.language import Signature, Variant

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Fixed = Mapping[str, object]
"""Part of a variant, as a user wrote it."""
Settings = Mapping[str, str | list[str]]

TARGETS_SETTING = "tilewheel.targets"


def default_targets() -> list[str]:
    return list(schema()["properties"]["targets"]["default"])


@dataclass(frozen=True)
class Config:
    root: Path
    document: Document
    name: str
    files: tuple[KernelFile, ...]
    targets: tuple[str, ...]
    targets_overridden: bool
    shapes: Mapping[str, list[Fixed]] = field(default_factory=dict)
    variants: Mapping[str, list[Fixed]] = field(default_factory=dict)
    options: Mapping[str, Options] = field(default_factory=dict)
    exclude: Mapping[str, list[str]] = field(default_factory=dict)
    scikit_build: Mapping[str, Any] = field(default_factory=dict)

    def listed(self, table: Literal["shapes", "variants"], name: str, signature: Signature) -> list[Variant]:
        """A kernel's entries in that table, if it has any. A derived kernel that has none takes its source's."""

        def chosen(key: str, value: object) -> Choice:
            try:
                return signature.chosen(key, value)
            except ConfigError as error:
                raise error.placed(self.locate(table, name, key)) from None

        lists = self.shapes if table == "shapes" else self.variants
        name = name if name in lists else name.removesuffix(signature.suffix)
        entries = lists.get(name, ())
        return [{key: chosen(key, value) for key, value in entry.items()} for entry in entries]

    def options_for(self, target: Target) -> Options:
        return {**self.options.get(target.backend, {}), **self.options.get(str(target).lower(), {})}

    def excludes(self, target: Target, kernel: str, suffix: str = "") -> bool:
        """A derived kernel, whose name has that `suffix`, goes with its source."""
        names = {kernel, kernel.removesuffix(suffix)}
        return any(not names.isdisjoint(self.exclude.get(key, ())) for key in (target.backend, str(target).lower()))

    def packages(self) -> list[str]:
        """What goes into the wheel by default: the packages that hold kernel files, and the project's namesake."""
        namesake = re.sub(r"[-.]", "_", self.name)
        beside = (self.root / folder / namesake for folder in ("src", "python", "."))
        found = [path for path in beside if namesake and (path / "__init__.py").is_file()][:1]
        tops = [file.root / file.module.partition(".")[0] if "." in file.module else file.path for file in self.files]
        return list(dict.fromkeys(path.relative_to(self.root).as_posix() for path in (*tops, *found)))

    def locate(self, *keys: str) -> Location:
        return locate_key(self.document, *keys)


def read_config(root: Path, settings: Settings | None = None) -> Config:
    document, tables = read_pyproject(root)
    tools = tables.get("tool", {})
    if not isinstance(tools, dict) or "tilewheel" not in tools:
        close = suggestion("tilewheel", tools if isinstance(tools, dict) else ()).replace("did you mean", "is it spelt")
        raise ConfigError(
            "there is no [tool.tilewheel]",
            document.find("tool"),
            f'{close}Add these lines:\n\n[tool.tilewheel]\nkernels = ["src/mypkg/kernels.py"]',
        )
    project = tables.get("project")
    if not isinstance(project, dict) or not isinstance(project.get("name"), str):
        hint = 'add [project], name = "mypkg" and a version'
        raise ConfigError("there is no [project] with a name", document.find("project"), hint)
    table = tools["tilewheel"]
    validate(table, document)
    listed = table.get("targets", default_targets())
    override = _target_override(settings or {})
    targets = tuple(override or listed)
    known = {*backends(), *(split_target(target)[0] for target in (*listed, *targets))}
    scikit_build = tools.get("scikit-build", {})
    layout = Layout(root, project["name"], scikit_build)
    return Config(
        root=root,
        document=document,
        name=project["name"],
        files=tuple(dict.fromkeys(_kernel_file(layout, name, document) for name in dict.fromkeys(table["kernels"]))),
        targets=targets,
        targets_overridden=bool(override),
        shapes=_entries(table, "shapes"),
        variants=_entries(table, "variants"),
        options=_by_target(table, "options", known, document),
        exclude=_by_target(table, "exclude", known, document),
        scikit_build=scikit_build,
    )


def config_for_file(path: Path, targets: Sequence[str] = ()) -> Config:
    """That of the project which lists the kernel file, narrowed to it, or else the defaults."""
    if not path.is_file():
        raise ConfigError(f"the kernel file {path} does not exist")
    path = Path(os.path.abspath(path))
    root = next((folder for folder in path.parents if (folder / "pyproject.toml").is_file()), None)
    if root and isinstance(tools := read_pyproject(root)[1].get("tool"), dict) and "tilewheel" in tools:
        config = read_config(root, {TARGETS_SETTING: list(targets)})
        if listed := tuple(file for file in config.files if file.path == path):
            return replace(config, files=listed)
    file = kernel_file(path)
    return Config(file.root, Document("", ""), file.module, (file,), tuple(targets or default_targets()), True)


def read_pyproject(root: Path) -> tuple[Document, dict[str, Any]]:
    document = Document.read(root / "pyproject.toml")
    if document.text.startswith("\ufeff"):
        raise ConfigError(
            "this file starts with a byte order mark (BOM), which TOML readers such as pip's refuse",
            document.at(0),
            'save it as "UTF-8", not "UTF-8 with BOM"',
        )
    try:
        tables = tomllib.loads(document.text)
        # Messages and cache keys print values, which fails on a hex integer of thousands of digits.
        repr(tables)
    except (ValueError, RecursionError) as error:
        found = re.search(r" \(at line (\d+), column (\d+)\)$", str(error))
        place = document.at_line(*map(int, found.groups())) if found else document.at(len(document.text.rstrip()))
        raise ConfigError(f"this is not valid TOML: {str(error)[: found and found.start()]}", place) from error
    return document, tables


def fixed_value(value: float | str) -> object:
    """An extent, the dtype that a string names, or else the value of a flag. To JSON Schema, 2.0 is an integer."""
    if not isinstance(value, str):
        return value if isinstance(value, bool) else int(value)
    return next((dtype for dtype in DTYPES if dtype.name == value.strip().lower()), value)


def _entries(table: Mapping[str, Any], key: str) -> dict[str, list[Fixed]]:
    return {
        kernel: [{name: fixed_value(value) for name, value in entry.items()} for entry in entries]
        for kernel, entries in table.get(key, {}).items()
    }


def _target_override(settings: Settings) -> list[str]:
    for key in settings:
        if key.startswith("tilewheel.") and key != TARGETS_SETTING:
            raise ConfigError(f"there is no config setting {key}", hint=f"the only one is {TARGETS_SETTING}=a,b")
    given = settings.get(TARGETS_SETTING) or os.environ.get("TILEWHEEL_TARGETS", "")
    return (given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()


def _by_target(table: Mapping[str, Any], key: str, known: set[str], document: Document) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for target, value in table.get(key, {}).items():
        name, arch = split_target(target)
        # A table for a backend that is neither listed nor installed may serve an override, unless it is a typo.
        if name not in known and (close := suggestion(name, known)):
            message = f'tool.tilewheel.{key} names "{target}", which is no target here'
            raise ConfigError(message, locate_key(document, key, target), close.strip())
        spelt = f"{name}:{arch}" if arch else name
        earlier = values.get(spelt, type(value)())
        values[spelt] = earlier | value if isinstance(value, dict) else earlier + value
    return values


def _kernel_file(layout: Layout, name: str, document: Document) -> KernelFile:
    def refusal(message: str, hint: str) -> ConfigError:
        return ConfigError(message, locate_key(document, "kernels", name), hint)

    root = layout.project
    path = Path(os.path.normpath(root / name.replace("\\", "/")))
    if not path.is_relative_to(root):
        raise refusal(f'the kernel file "{name}" is outside the project', "move it into the package")
    if not os.path.isfile(path):
        nearby = (found for depth in range(4) for found in root.glob("*/" * depth + "*.py"))
        close = suggestion(name, (found.relative_to(root).as_posix() for found in nearby))
        raise refusal(f'the kernel file "{name}" does not exist', f"{close}Paths are relative to pyproject.toml")
    try:
        file = layout.kernel_file(path)
    except ConfigError as error:
        raise error.placed(locate_key(document, "kernels", name)) from None
    if path.suffix != ".py" or path.stem == "__init__" or not all(map(str.isidentifier, file.module.split("."))):
        hint = "kernels go in a module of their own whose path Python can import, such as src/mypkg/kernels.py"
        raise refusal(f'"{name}" cannot be a kernel file', hint)
    return file
