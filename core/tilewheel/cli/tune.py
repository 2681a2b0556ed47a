"""Search each backend's options on this machine for the declared shapes, and write them to a file to commit."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tilewheel as tw
from tilewheel.backend import Options, Target
from tilewheel.build.config import Config
from tilewheel.build.planning import find_targets, missing_shapes, variants_of_shape
from tilewheel.build.tuning import FILE_NAME, Tuned, merged, read_tuning, source_digests, write_tuning
from tilewheel.call.description import plain_variant
from tilewheel.checking import Place, compare, find_place
from tilewheel.checking.samples import Sample
from tilewheel.checking.survey import index_uses
from tilewheel.cli.choosing import add_project, read_project
from tilewheel.compiler.lowering import open_dims
from tilewheel.compiler.pipeline import prepare
from tilewheel.frontend import trace
from tilewheel.ir import Array, variant_text
from tilewheel.language import Signature, Variant

_WORTHWHILE = 0.97
"""A candidate must take less than this share of the best time so far, twice, since timings are noisy."""
_INTERPRETER_TILE = 512
_BAR = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project(parser)


def run(arguments: argparse.Namespace) -> int:
    config, kernels, every_kernel = read_project(arguments)
    unlisted = [(name, kernel) for name, kernel in kernels if name not in config.shapes]
    for name, kernel in unlisted if arguments.kernel or unlisted == kernels else []:
        _require_extents(config, name, kernel.signature, {})
    current = {
        (known_as, digest)
        for name, kernel in every_kernel
        for known_as in (name, kernel.__name__)
        for digest in source_digests(kernel)
    }
    entries, count = [entry for entry in read_tuning(config.root) if (entry.kernel, entry.source) in current], 0
    for backend, target in find_targets(config):
        try:
            place = find_place(str(target), simulate=False)
        except tw.ConfigError as error:
            print(f"not tuned: {error.message}")
            continue
        for name, kernel in kernels:
            for built, sizes in _by_build(config, name, kernel.signature, target):
                label = f"{name}({variant_text(built)}) on {place}"
                uses = index_uses(traced := trace(kernel, built))
                search = _Search(place, [Sample(kernel, sized, uses) for sized in sizes], config.options_for(target))
                programs = prepare(traced, target).programs
                spaces = {repr(each): each for program in programs for each in backend.tuning_space(program, target)}
                best, gain = search.run(label, list(spaces.values()))
                print(
                    f"{label}: {f'{best} is {gain:.2f} times as fast' if best else 'the defaults are best'}", flush=True
                )
                digests = source_digests(kernel)
                new = Tuned(name, str(target), plain_variant(built), digests[0], best)
                entries = [*(old for old in entries if old.key != new.key or old.source not in digests), new]
                write_tuning(config.root, entries)
                count += 1
    print(f"Wrote {count} entries to {FILE_NAME}" if count else "Nothing could be tuned here")
    return 0 if count else 1


def _require_extents(config: Config, name: str, signature: Signature, shape: Variant) -> None:
    if missing := open_dims(signature, shape):
        raise tw.ConfigError(
            f"tuning {name} needs extents for {', '.join(missing)}",
            config.locate("shapes", name) if name in config.shapes else signature.location,
            f"list the shapes that matter in pyproject.toml:\n\n{missing_shapes(name, signature, shape)}",
        )


def _by_build(config: Config, name: str, signature: Signature, target: Target) -> list[tuple[Variant, list[Variant]]]:
    """Each variant that a build makes, with the shapes that it serves: one set of options must suit them all."""
    groups: dict[tuple[tuple[str, Any], ...], list[Variant]] = defaultdict(list)
    is_wanted = not config.excludes(target, name, signature.suffix)
    shapes = config.listed("shapes", name, signature) or ([] if open_dims(signature, {}) else [{}])
    for shape in shapes if is_wanted else []:
        _require_extents(config, name, signature, shape)
        for sized in variants_of_shape(config, name, signature, target, shape):
            kept = (item for item in sized.items() if target.needs_fixed_extents or item[0] in signature.choices)
            groups[tuple(kept)].append(sized)
    return [(dict(built), sizes) for built, sizes in groups.items()]


class _Search:
    def __init__(self, place: Place, samples: list[Sample], fixed: Options) -> None:
        self.place, self.fixed, self.kernel = place, fixed, samples[0].kernel
        self.expected: list[tuple[Array, ...]] = []
        interpreted = tw.interpret(self.kernel, tile=_INTERPRETER_TILE)
        try:
            valid = [each.with_valid_indices(lambda c: self.expected.append(c.call(interpreted))) for each in samples]
        except (IndexError, ValueError) as error:
            raise tw.ConfigError(
                str(error), hint="mend the kernel or its shapes; `tilewheel check` finds such faults"
            ) from error
        self.cases = cases = [sample.case() for sample in valid]
        self.arrays = [{name: place.upload(value) for name, value in case.keywords().items()} for case in cases]

    def run(self, label: str, candidates: Sequence[Options]) -> tuple[dict[str, Any], float]:
        """Adds each candidate in turn to the best options so far, and keeps it if it is right and faster."""
        best: dict[str, Any] = {}
        for done, candidate in enumerate(candidates):
            if sys.stderr.isatty():
                print(
                    f"\r[{'#' * (_BAR * done // len(candidates)):<{_BAR}}] {label}", end="", file=sys.stderr, flush=True
                )
            trial = merged(best, candidate)
            if (
                trial != best
                and self._is_right(trial, label)
                and all(self._gain(trial, best) * _WORTHWHILE > 1 for _ in range(2))
            ):
                best = trial
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        return best, self._gain(best, {}) if best else 1.0

    def _is_right(self, options: Options, label: str) -> bool:
        try:
            function = self.place.on_numpy(self.kernel, merged(options, self.fixed))
            for case, expected in zip(self.cases, self.expected, strict=True):
                compare(case, case.call(function), expected)
        except (tw.LowerError, MemoryError):
            return False
        except AssertionError:
            print(f"{label}: {options} gives wrong values, and is left out", flush=True)
            return False
        return True

    def _gain(self, options: Options, baseline: Options) -> float:
        functions = [self.place.compile(self.kernel, merged(each, self.fixed)) for each in (baseline, options)]
        times = [[self.place.seconds(functools.partial(f, **arrays), 0.1) for f in functions] for arrays in self.arrays]
        return statistics.geometric_mean(before / after for before, after in times)
