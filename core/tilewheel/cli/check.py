"""Compare a package's kernels with the interpreter, and their gradients with differences, on its targets."""

from __future__ import annotations

import argparse
import functools
import textwrap
from collections.abc import Callable
from typing import Any

import tilewheel as tw
from tilewheel.backend import Target
from tilewheel.backend.discovery import Backend
from tilewheel.build.planning import Planner, find_targets, variants_to_build
from tilewheel.checking import find_place
from tilewheel.checking.gradients import check_gradients
from tilewheel.checking.places import Place
from tilewheel.checking.runs import FAULTS, choose_runs
from tilewheel.cli.choosing import Named, add_project, read_project
from tilewheel.compiler.jobs import to_stderr
from tilewheel.ir import variant_text
from tilewheel.language import Variant

_LONGEST, _LONGEST_SIMULATED = 1 << 17, 1 << 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project(parser)
    parser.add_argument("--tolerance", type=float, help="a relative error to allow, for a chip whose docs state one")


def run(arguments: argparse.Namespace) -> int:
    config, kernels, everything = read_project(arguments)
    planner, outcomes = Planner(config, to_stderr), []
    for backend, target in find_targets(config):
        try:
            place = find_place(str(target))
        except tw.ConfigError as error:
            print(f"not run  {error.message}")
            continue
        # A derived kernel takes what its forward saves, so it is checked with that.
        for name, kernel in ((name, kernel) for name, kernel in kernels if not kernel.derived_from):
            for variant in variants_to_build(config, name, kernel.signature, target):
                label = f"{name}({variant_text(variant)})"
                try:
                    options = planner.lowering(name, kernel, variant, backend, target).options
                    longest = _LONGEST_SIMULATED if place.is_simulated else _LONGEST
                    shapes, function = config.listed("shapes", name, kernel.signature), place.on_numpy(kernel, options)
                    runs = choose_runs(kernel, variant, planner.traced(kernel, variant), shapes, longest)
                    for each in runs:
                        label = each.case.name
                        each.check(function, arguments.tolerance)
                    on_numpy = functools.partial(_compiled, planner, place, backend, target, everything, variant)
                    small = runs[: 2 if kernel.grad or kernel.backward else 0]
                    peers = {check_gradients(each.case, on_numpy, arguments.tolerance) for each in small}
                except (AssertionError, *FAULTS) as error:
                    outcomes.append(False)
                    print(f"FAILED   {label} on {place}\n{textwrap.indent(str(error).strip(), '    ')}", flush=True)
                else:
                    outcomes.append(True)
                    longs = ", ".join(each.remark for each in runs[1:])
                    print(f"ok       {runs[0].case} on {place}{f', and with {longs}' * bool(longs)}", flush=True)
                    print(*(f"         its gradients match {peer}\n" for peer in sorted(peers)), sep="", end="")
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return 0 if outcomes and all(outcomes) else 1


def _compiled(
    planner: Planner, place: Place, backend: Backend, target: Target, named: Named, like: Variant, kernel: tw.Kernel
) -> Callable[..., Any]:
    """With the options that a build gives its variant which is most `like` that of the forward."""
    name = next((name for name, each in named if each is kernel), kernel.__name__)
    built = variants_to_build(planner.config, name, kernel.signature, target)
    variant = max(built, key=lambda each: len(each.items() & like.items()), default=None)
    return place.on_numpy(
        kernel, None if variant is None else planner.lowering(name, kernel, variant, backend, target).options
    )
