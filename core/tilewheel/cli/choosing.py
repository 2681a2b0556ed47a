"""Reads which kernels, extents and options a command is asked about."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewheel.backend import Options, Target
from tilewheel.backend.discovery import Backend, expand_target, find_target
from tilewheel.build.config import TARGETS_SETTING, Config, config_for_file, fixed_value, read_config
from tilewheel.build.planning import Planner, load_project, named_kernels
from tilewheel.build.sources import load
from tilewheel.compiler.jobs import to_stderr
from tilewheel.compiler.lowering import Lowering
from tilewheel.errors import ConfigError, suggestion
from tilewheel.ir import Number
from tilewheel.jit import Kernel
from tilewheel.language import Variant

Named = list[tuple[str, Kernel]]


@dataclass(frozen=True)
class Choice:
    """Kernels of one file, for one target."""

    planner: Planner
    backend: Backend
    target: Target
    options: Options
    kernels: Mapping[str, Kernel]
    fixed: Mapping[str, Variant]
    """For each kernel, the part of `--set` that it has names for."""
    values: Mapping[str, Number]
    """The part that names arguments."""

    def lowering(self, name: str, variant: Variant) -> Lowering:
        return self.planner.lowering(name, self.kernels[name], variant, self.backend, self.target, self.options)


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE[:KERNEL]", help="a kernel file, and one of its kernels (default: all)")
    parser.add_argument("-t", "--target", help="name or name:arch (default: the project's first)")
    pairs: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "NAME=VALUE"}
    parser.add_argument("-s", "--set", **pairs, help="fix an extent, one_of, flag or argument, as in M=256 T=bf16")
    parser.add_argument("-O", "--option", **pairs, help="an option of the backend's")


def read_file(arguments: argparse.Namespace, with_derived: bool = False) -> Choice:
    """What `add_file` asked for, with the options, exclusions and tuning of the project that lists the file."""
    path, separator, wanted = arguments.file.rpartition(":")
    if not separator or os.path.isfile(arguments.file):
        path, wanted = arguments.file, ""
    config = config_for_file(Path(path))
    every = load(*config.files).kernels
    kernels = dict(_chosen(every.items(), [wanted] if wanted else [], path))
    backend, target = find_target(arguments.target or expand_target(config.targets[0])[0])
    if len(kernels) > 1:
        kernels = {
            name: kernel
            for name, kernel in kernels.items()
            if not config.excludes(target, name, kernel.signature.suffix)
        }
    if with_derived and wanted:
        kernels |= {name: kernel for name, kernel in every.items() if kernel.derived_from is every[wanted]}
    given, signatures = _read_pairs(arguments.set), [kernel.signature for kernel in kernels.values()]
    parameters = {parameter.name for signature in signatures for parameter in signature.parameters}
    parameters -= {name for signature in signatures for name in signature.choices}
    parameters -= {dim.name for signature in signatures for dim in signature.dims}
    values = {name: given.pop(name) for name in parameters if isinstance(given.get(name), Number)}
    options, fixed = _read_pairs(arguments.option), _read_fixed(given, kernels)
    return Choice(Planner(config, to_stderr), backend, target, options, kernels, fixed, values)


def add_project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="its folder (default: this one)")
    parser.add_argument("-t", "--target", action="append", default=[], help="in place of the project's; may repeat")
    parser.add_argument("-k", "--kernel", action="append", default=[], help="only this kernel; may repeat")


def read_project(arguments: argparse.Namespace) -> tuple[Config, Named, Named]:
    """The project that `add_project` asked for, the kernels asked for, and all of them."""
    root = Path(os.path.abspath(arguments.project))
    if not (root / "pyproject.toml").is_file():
        raise ConfigError(f"{root} has no pyproject.toml", hint="name the folder of a kernel package")
    config = read_config(root, {TARGETS_SETTING: arguments.target})
    kernels = list(named_kernels(load_project(config)))
    return config, _chosen(kernels, arguments.kernel, config.name), kernels


def _chosen(kernels: Iterable[tuple[str, Kernel]], wanted: Sequence[str], owner: str) -> Named:
    named = list(kernels)
    known = dict(named)
    for name in wanted:
        if name not in known:
            hint = f"{suggestion(name, known)}It has {', '.join(known)}"
            raise ConfigError(f"{owner} has no kernel named {name}", hint=hint)
    return [(name, kernel) for name, kernel in named if name in wanted or not wanted]


def _read_fixed(pairs: Mapping[str, Any], kernels: Mapping[str, Kernel]) -> Mapping[str, Variant]:
    given = {name: fixed_value(value if isinstance(value, int) else str(value)) for name, value in pairs.items()}
    names = {name: [*kernel.signature.choices, *map(str, kernel.signature.dims)] for name, kernel in kernels.items()}
    known = dict.fromkeys(each for some in names.values() for each in some)
    for key in given:
        if key not in known:
            hint = f"{suggestion(key, known)}There are {', '.join(known)}"
            raise ConfigError(f"no Dim or one_of is named {key}", hint=hint)
    return {
        name: {key: kernel.signature.chosen(key, value) for key, value in given.items() if key in names[name]}
        for name, kernel in kernels.items()
    }


def _read_pairs(texts: Sequence[str]) -> dict[str, Any]:
    pairs = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator:
            raise ConfigError(f'"{text}" is not NAME=VALUE', hint="put the file before --set and --option")
        try:
            pairs[name] = json.loads(value)
        except (ValueError, RecursionError):
            pairs[name] = value
    return pairs
