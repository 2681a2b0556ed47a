"""Print the code that a target's backend makes of a file's kernels."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tilewheel import ir
from tilewheel.cli.choosing import Choice, add_file, read_file
from tilewheel.cli.files import write_new_files
from tilewheel.compiler.lowering import Lowering, open_dims, variants_for
from tilewheel.compiler.pipeline import prepare
from tilewheel.errors import ConfigError, suggestion
from tilewheel.frontend import trace
from tilewheel.interpreter.host import launches
from tilewheel.language.signature import Variant
from tilewheel.passes import observing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--ir", action="store_true", help="print the IR that the backend receives")
    parser.add_argument(
        "--after", metavar="PASS", help="with --ir, print it as this pass of the core or backend leaves it"
    )
    instead.add_argument("--bundle", type=Path, metavar="DIR", help="write a standalone project into a new folder")


def run(arguments: argparse.Namespace) -> int:
    choice = read_file(arguments, with_derived=True)
    if arguments.after and not arguments.ir:
        raise ConfigError("--after shows the IR", hint="add --ir")
    if arguments.ir:
        print(*(_ir_text(choice, *each, arguments.after) for each in _variants(choice)), sep="\n", end="")
        return 0
    lowerings = [(name, choice.lowering(name, variant)) for name, variant in _variants(choice)]
    if arguments.bundle:
        _write_bundle(arguments.bundle, [(each, _arguments(choice, name, each)) for name, each in lowerings])
    else:
        # Variants may share a file, such as a runtime.
        for printed in dict.fromkeys(printed for _, lowering in lowerings for printed in lowering.printed):
            print(f"==> {printed.name} ({printed.role}) <==\n{printed.source}")
    return 0


def _ir_text(choice: Choice, name: str, variant: Variant, after: str | None) -> str:
    stages: dict[str, list[str]] = {}

    def note(each: str, unit: ir.Program | ir.Sequence) -> None:
        texts = stages.setdefault(each, [])
        if each == after:
            texts.append(ir.format_program(unit) if isinstance(unit, ir.Program) else ir.format_sequence(unit))

    with observing(note):
        options = {**choice.planner.config.options_for(choice.target), **choice.options}
        lowering = Lowering(trace(choice.kernels[name], variant), choice.backend, choice.target, options)
        if after is None:
            return ir.format_sequence(prepare(lowering.traced, choice.target))
        _ = lowering.printed
    if after not in stages:
        hint = f"{suggestion(after, stages)}Its passes are {', '.join(stages)}"
        raise ConfigError(f"no pass named {after} runs for {lowering}", hint=hint)
    return "\n".join(dict.fromkeys(stages[after]))


def _variants(choice: Choice) -> Iterator[tuple[str, Variant]]:
    target, config = choice.target, choice.planner.config
    for name, kernel in choice.kernels.items():
        shapes = config.listed("shapes", name, kernel.signature) if target.needs_fixed_extents else []
        variants: dict[tuple[object, ...], Variant] = {}
        for shape in shapes or [{}]:
            fixed = {**shape, **choice.fixed[name]}
            if target.needs_fixed_extents and (missing := open_dims(kernel.signature, fixed)):
                example = " ".join(f"{dim}=256" for dim in missing)
                hint = f"add --set {example}, or list them under [tool.tilewheel.shapes]"
                raise ConfigError(f"{target} needs fixed extents for {name}", hint=hint)
            variants |= {tuple(each.items()): each for each in variants_for(kernel.signature, target, fixed)}
        yield from ((name, variant) for variant in variants.values())


def _arguments(choice: Choice, name: str, lowering: Lowering) -> dict[ir.Program, dict[str, ir.Number]]:
    """The scalars of each program at its first launch, as far as defaults, the option `scalars` and `--set` tell."""
    sequence, listed = lowering.sequence, lowering.options.get("scalars", {})
    given = {each.name: each.default for each in choice.kernels[name].signature.parameters if each.default is not None}
    given |= {**listed, **choice.values}
    found: dict[ir.Program, dict[str, ir.Number]] = {}
    if not sequence.dims and all(scalar.name in given for scalar in sequence.scalars):
        try:
            for step, values in launches(sequence, {}, given):
                found.setdefault(step.program, {own.name: values[own].item() for own in step.program.scalars})
        except (IndexError, ValueError, OverflowError) as error:
            raise ConfigError(str(error), hint="change --set") from error
        return found
    for step in ir.nodes_of(sequence.body, ir.Launch):
        passed = zip(step.program.scalars, step.scalars, strict=True)
        known = {own.name: given[each.name] for own, each in passed if each in sequence.scalars and each.name in given}
        found.setdefault(step.program, known)
    return found


def _write_bundle(
    folder: Path, lowerings: Sequence[tuple[Lowering, Mapping[ir.Program, Mapping[str, ir.Number]]]]
) -> None:
    """One program's project goes into the folder itself, and several each into a folder of their own."""
    files: dict[str, str | bytes] = {}
    programs = [(each, replace(program, arguments=own)) for each, known in lowerings for program, own in known.items()]
    for each, program in programs:
        prefix = f"{program.symbol}/" if len(programs) > 1 else ""
        bundle = each.backend.bundle(program, each.target, each.options)
        files |= {prefix + name: content for name, content in bundle.items()}
    write_new_files(folder, files)
    print(f"Wrote {len(files)} files to {folder}")
