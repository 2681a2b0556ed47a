"""The builds that a wheel holds, as the `manifest` module beside this one lists them."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from .checker import Call
from .dispatch import Dispatcher, LaunchedBuild, NativeBuild, NotBuilt
from .signature import Parameter, Signature, Variant
from .steps import Steps


def _sibling(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def extras() -> dict[str, dict[str, Any]]:
    return dict(_sibling("manifest").EXTRAS)


def dispatcher(name: str, targets: list[str]) -> Dispatcher:
    parameters, dims, choices, builds, *more = _sibling("manifest").KERNELS[name]
    signature = Signature(name, tuple(Parameter(*fields) for fields in parameters), dims, choices, *more)
    routes = [_Route(target, builds[target]) for target in targets]
    return Dispatcher(signature, lambda device: routes, functools.partial(_sibling, "native"))


class _Route:
    def __init__(self, name: str, entries: list[dict[str, Any]]) -> None:
        self.name = name
        self._entries = entries

    def launcher(self) -> Any:
        return next((_sibling(entry["launchers"][0]) for entry in self._entries if "launchers" in entry), None)

    def build(self, call: Call) -> NativeBuild | LaunchedBuild:
        given = call.variant | call.extents
        for entry in self._entries:
            if entry["variant"].items() <= given.items():
                # The entry is shared by `on(...)` and the plain kernel, so a launcher loads it once.
                build: NativeBuild | LaunchedBuild = entry.get("build") or entry.setdefault("build", _load(entry))
                return build
        if not self._entries:
            raise NotBuilt("was built without this kernel")
        wanted = _text({name: given[name] for name in self._entries[0]["variant"]})
        built = " or ".join(_text(entry["variant"]) for entry in self._entries)
        raise NotBuilt(f"was not built for {wanted}, only for {built}")


def _text(variant: Variant) -> str:
    return "(" + ", ".join(f"{name}={value}" for name, value in variant.items()) + ")"


def _read(stored: str) -> bytes:
    try:
        with open(os.path.join(os.path.dirname(__file__), stored), "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        # In a frozen application or a zip file, which have only the modules.
        import base64
        import zlib

        return zlib.decompress(base64.b85decode(_sibling("archive").FILES[stored]))


def _load(entry: dict[str, Any]) -> NativeBuild | LaunchedBuild:
    if "sequence" in entry:
        address = _sibling("native").sequence(entry["sequence"])
        return NativeBuild(address, *(entry[key] for key in ("variant", "dims", "covered", "in place", "without copy")))
    files: list[dict[str, bytes]] = [{} for _ in entry["launchers"]]
    for (program, name), stored in entry["files"].items():
        files[program][name] = _read(stored)
    launchers = [_sibling(name) for name in entry["launchers"]]
    launches = [launcher.load(own) for launcher, own in zip(launchers, files, strict=True)]
    return LaunchedBuild(
        Steps(entry["steps"], launches, launchers[0]), entry["covered"], entry["in place"], launchers[0]
    )
