"""Which programs a project's configuration calls for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from tilewheel import ir
from tilewheel.backend import Options, Target
from tilewheel.backend.discovery import NATIVE, Backend, expand_target, find_target
from tilewheel.build import tuning
from tilewheel.build.config import Config
from tilewheel.build.sources import LoadedFile, load
from tilewheel.call.description import plain_variant
from tilewheel.compiler import cache
from tilewheel.compiler.jobs import Progress
from tilewheel.compiler.lowering import MAX_VARIANTS, Lowering, open_dims, variants_for
from tilewheel.errors import ConfigError, Error, LowerError, suggestion
from tilewheel.frontend import trace
from tilewheel.ir import variant_text
from tilewheel.jit import Kernel
from tilewheel.language import Signature, Variant

Planned = Sequence[tuple[str, Lowering]]
"""Each variant of a file, with the name under which its kernel is exported."""


class Planner:
    """Joins a project's kernels with its options and its tuning file. A variant is traced once for all targets."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self.config = config
        self.progress = progress
        self._traced: dict[tuple[object, ...], ir.Sequence] = {}
        self._tuned: dict[tuning.Key, list[tuning.Tuned]] = {}
        for entry in tuning.read_tuning(config.root):
            self._tuned.setdefault(entry.key, []).append(entry)
        self._unused = dict(self._tuned)
        self._digests: dict[Kernel, tuple[str, ...]] = {}

    def plan(self, file: LoadedFile) -> Planned:
        """Every program is printed here, so that a fault in one shows before any compiler has run."""
        planned: list[tuple[str, Lowering]] = []
        symbols: set[str] = set()
        targets = find_targets(self.config)
        for backend, target in targets:
            for name, kernel in file.kernels.items():
                for variant in variants_to_build(self.config, name, kernel.signature, target):
                    # The first to want a symbol keeps it, and so shares its cache entries with `tw.compile`.
                    symbol = self.traced(kernel, variant).symbol
                    own = f"{symbol}_{cache.digest(name, variant_text(variant), str(target))[:8]}"
                    try:
                        lowering = self.lowering(
                            name, kernel, variant, backend, target, symbol=own * (symbol in symbols)
                        )
                    except LowerError as error:
                        if len(targets) > 1:
                            leave_out = f'list it under [tool.tilewheel.exclude]: {backend.name} = ["{name}"]'
                            error.hint = f"{error.hint or 'change the kernel'}\n  or, to build without it, {leave_out}"
                        raise
                    if not symbols.isdisjoint(each.symbol for each in lowering.sequence.programs):
                        lowering = lowering.renamed(own)
                    symbols.update([lowering.traced.symbol, *(each.symbol for each in lowering.sequence.programs)])
                    planned.append((name, lowering))
                    self.progress(f"printed {lowering}")
        return planned

    def traced(self, kernel: Kernel, variant: Variant) -> ir.Sequence:
        key = kernel, *variant.items()
        if key not in self._traced:
            self._traced[key] = trace(kernel, variant)
        return self._traced[key]

    def lowering(
        self,
        name: str,
        kernel: Kernel,
        variant: Variant,
        backend: Backend,
        target: Target,
        asked: Options | None = None,
        symbol: str = "",
    ) -> Lowering:
        """Printed with the options that were `asked` for, over the project's, over the tuned ones."""
        own = self.config.options_for(target)
        plain = Lowering(self.traced(kernel, variant), backend, target, {**own, **(asked or {})}, remembers_text=True)
        plain = plain.renamed(symbol) if symbol else plain
        problem = None
        if entry := self._entry(name, kernel, plain):
            tuned = dataclasses.replace(plain, options=tuning.merged(entry.options, plain.options))
            try:
                _ = tuned.printed
                return tuned
            except Error as error:
                problem = error.message
        try:
            _ = plain.printed
        except ConfigError as error:
            named = [key for key in own if key in error.message]
            raise error.placed(self.config.locate("options", backend.name, *named[:1]) if own else None) from None
        if problem:
            self._ignore(str(plain), problem)
        return plain

    def warn_of_unused_tuning(self, files: Iterable[LoadedFile]) -> None:
        """After every file is planned. An entry for another machine's architecture is not stale."""
        targets = {str(target).lower(): target for _, target in find_targets(self.config)}
        backends = {target.backend for target in targets.values()}
        known = {each for name, kernel in named_kernels(files) for each in (name, kernel.__name__)}
        for (_, on, _), (entry, *_) in self._unused.items():
            if on in targets and not self.config.excludes(targets[on], entry.kernel):
                problem = "no such variant is built" if entry.kernel in known else "there is no such kernel"
            elif not self.config.targets_overridden and on.partition(":")[0] not in backends:
                problem = "the project has no such target"
            else:
                continue
            self._ignore(f"{entry.kernel}({variant_text(entry.variant)}) for {entry.target}", problem)

    def _entry(self, name: str, kernel: Kernel, lowering: Lowering) -> tuning.Tuned | None:
        variant = plain_variant(lowering.traced.variant)
        # A build for just this machine keeps what was tuned for the backend's default.
        is_native = any(NATIVE in text.lower() for text in self.config.targets)
        targets = lowering.target, *[lowering.backend.target(None)] * is_native
        keys = [tuning.key_of(each, str(on), variant) for on in targets for each in (name, kernel.__name__)]
        entries = [entry for key in keys for entry in self._tuned.get(key, ())]
        if not entries:
            return None
        for key in keys:
            self._unused.pop(key, None)
        if kernel not in self._digests:
            self._digests[kernel] = tuning.source_digests(kernel)
        fresh = next((entry for entry in entries if entry.source in self._digests[kernel]), None)
        if fresh is None:
            self._ignore(str(lowering), "the kernel has changed since")
        return fresh

    def _ignore(self, subject: str, problem: str) -> None:
        way_out = "Run `tilewheel tune` again, or delete the entry"
        self.progress(f"warning: {tuning.FILE_NAME} is ignored for {subject}: {problem}. {way_out}")


def find_targets(config: Config) -> list[tuple[Backend, Target]]:
    """In the order in which calls try them: backends as listed, and each one's newest architecture first."""
    found: dict[str, tuple[Backend, Target]] = {}
    for text in config.targets:
        try:
            pairs = list(map(find_target, expand_target(text)))
        except ConfigError as error:
            error.placed(None if config.targets_overridden else config.locate("targets", text))
            raise
        found |= {str(target): (backend, target) for backend, target in pairs}
    names = [backend.name for backend, _ in found.values()]

    def order(pair: tuple[Backend, Target]) -> tuple[int, int]:
        backend, target = pair
        return names.index(backend.name), -target.archs.index(target.arch) if target.arch in target.archs else 1

    return sorted(found.values(), key=order)


def load_project(config: Config) -> list[LoadedFile]:
    """The kernel files. Every kernel that the table names is in one of them."""
    files = [load(file) for file in config.files]
    known = [name for name, _ in named_kernels(files)]
    uses = {
        "shapes": list(config.shapes),
        "variants": list(config.variants),
        "exclude": [name for names in config.exclude.values() for name in names],
    }
    for key, names in uses.items():
        for name in names:
            if name not in known:
                hint = f"{suggestion(name, known)}The kernels are {', '.join(known)}"
                message = f'tool.tilewheel.{key} names "{name}", which is no kernel'
                raise ConfigError(message, config.locate(key, name), hint)
    return files


def named_kernels(files: Iterable[LoadedFile]) -> Iterator[tuple[str, Kernel]]:
    """Two files may each have a kernel of one name."""
    return (pair for file in files for pair in file.kernels.items())


def variants_of_shape(config: Config, name: str, signature: Signature, target: Target, shape: Variant) -> list[Variant]:
    """Those that agree with an entry of [tool.tilewheel.shapes], and that [tool.tilewheel.variants] wants."""
    found: dict[tuple[object, ...], Variant] = {}
    for wanted in config.listed("variants", name, signature) or [{}]:
        if extra := [key for key in wanted if key not in signature.choices]:
            hint = f"give it a one_of, or list {extra[0]} under [tool.tilewheel.shapes]"
            raise ConfigError(f"{extra[0]} of {name} has no variants", config.locate("variants", name, extra[0]), hint)
        if all(shape.get(key, value) == value for key, value in wanted.items()):
            found |= {tuple(each.items()): each for each in variants_for(signature, target, {**wanted, **shape})}
    if len(found) > MAX_VARIANTS:
        raise ConfigError(f"{name} has more than the limit of {MAX_VARIANTS} variants", config.locate("variants", name))
    return list(found.values())


def missing_shapes(name: str, signature: Signature, shape: Variant) -> str:
    """The lines to add to pyproject.toml."""
    entry = ", ".join(f"{dim} = {shape.get(dim, 256)}" for dim in open_dims(signature, {}))
    return f"[tool.tilewheel.shapes]\n{name} = [{{ {entry} }}]"


def variants_to_build(config: Config, name: str, signature: Signature, target: Target) -> list[Variant]:
    if config.excludes(target, name, signature.suffix):
        return []
    if not target.needs_fixed_extents:
        return variants_of_shape(config, name, signature, target, {})
    variants: dict[tuple[object, ...], Variant] = {}
    for fixed in config.listed("shapes", name, signature) or [{}]:
        variants |= {tuple(each.items()): each for each in variants_of_shape(config, name, signature, target, fixed)}
        if missing := open_dims(signature, fixed):
            raise ConfigError(
                f"{target} needs fixed extents, and {name} has none for {', '.join(missing)}",
                config.locate("shapes", name) if name in config.shapes else signature.location,
                f"list each shape to build in pyproject.toml:\n\n{missing_shapes(name, signature, fixed)}",
            )
        if len(variants) > MAX_VARIANTS:
            message = f"the shapes of {name} make more than the limit of {MAX_VARIANTS} variants"
            raise ConfigError(message, config.locate("shapes", name), 'fix a one_of in each entry, as in T = "bf16"')
    return list(variants.values())
