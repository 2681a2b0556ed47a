"""Serves an editable install whose sources have changed, by compiling each variant at its first call."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tilewheel.build import generated
from tilewheel.build.config import TARGETS_SETTING, read_config
from tilewheel.build.planning import find_targets, variants_to_build
from tilewheel.build.sources import load
from tilewheel.call.description import describe_extras
from tilewheel.call.runtime import Package
from tilewheel.call.runtime.dispatch import Dispatcher
from tilewheel.frontend import trace
from tilewheel.jit import Compiled, Traces, dispatcher_for, kernel_type


def package_from_source(module: str, order: list[str], root: str, override: list[str] | None) -> Package:
    """`order` is that in which the built module tried its targets. Any new ones come after."""
    config = read_config(Path(root), {TARGETS_SETTING: override} if override else None)
    listed = next((file for file in config.files if file.module == module), None)
    if listed is None:
        raise ImportError(f"{module} is no longer a kernel file; run `pip install -e .` in {root} again")
    file = load(listed)
    targets = {str(target): (backend, target) for backend, target in find_targets(config)}

    def dispatcher(name: str, wanted: list[str]) -> Dispatcher:
        kernel = file.kernels[name]
        traces = Traces.bound(kernel)
        routes = [
            Compiled(traces, backend, target, config.options_for(target))
            for backend, target in map(targets.__getitem__, wanted)
            if not config.excludes(target, name, kernel.signature.suffix)
        ]
        return dispatcher_for(kernel, name, lambda device: routes)

    def extras() -> dict[str, dict[str, Any]]:
        sequences = (
            (name, trace(kernel, variant))
            for _, target in targets.values()
            if not target.needs_fixed_extents
            for name, kernel in file.kernels.items()
            for variant in variants_to_build(config, name, kernel.signature, target)
        )
        return describe_extras(file.kernels, sequences, file.links)

    names = [name for name in dict.fromkeys([*order, *targets]) if name in targets]
    return Package(module, names, generated.docs(file), kernel_type(), dispatcher, extras, file.links.__getitem__)
