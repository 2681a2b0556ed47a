"""List the installed backends' targets, with their dtypes, limits and matrix shapes."""

from __future__ import annotations

import argparse
import itertools
import sys
import warnings
from collections.abc import Iterator

from tilewheel.backend import Target
from tilewheel.backend.discovery import backends, expand_target, find_backend, find_target, split_target
from tilewheel.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="TARGET", help="name, name:arch or native (default: all)")


def run(arguments: argparse.Namespace) -> int:
    """A broken backend is reported and the rest are listed. That is a failure only if it was asked for by name."""
    status = 0
    for name, arch in (split_target(each) for text in arguments.names or backends() for each in expand_target(text)):
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            try:
                backend = find_backend(name)
                default = backend.target(None)
                archs = [arch] if arch else dict.fromkeys([default.arch, *default.archs])
                for _, target in (find_target(f"{name}:{each}") for each in archs):
                    print(*_lines(target, target.arch == default.arch), sep="\n")
            except ConfigError as error:
                print(f"tilewheel: error: {error}", file=sys.stderr)
                status = int(bool(arguments.names))
        for note in notes:
            print(f"tilewheel: warning: {note.message}", file=sys.stderr)
    return status


def _lines(target: Target, is_default: bool) -> Iterator[str]:
    yield f"{target}{' (default)' if is_default else ''}: {target.description}"
    yield f"  dtypes  {' '.join(map(str, target.dtypes))}"
    if target.limits:
        yield f"  limits  {', '.join(f'{name} {value}' for name, value in target.limits.items())}"
    for unit, shapes in itertools.groupby(target.matrix_shapes, key=lambda shape: shape.unit):
        products = (f"{shape.m}x{shape.n}x{shape.k} {shape.operand}->{shape.accumulator}" for shape in shapes)
        yield f"  matrix  {unit}: {', '.join(products)}"
    if target.needs_fixed_extents:
        yield "  needs fixed extents, from [tool.tilewheel.shapes]"
