"""A kernel's signature and programs as the plain data that the runtime reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilewheel import analysis, ir
from tilewheel.analysis.sharding import Sharding, find_shardings
from tilewheel.call.runtime import checker
from tilewheel.call.runtime import signature as plain
from tilewheel.call.runtime.dispatch import NativeBuild
from tilewheel.call.runtime.steps import FAULTS, Step
from tilewheel.errors import KernelError
from tilewheel.frontend import KernelSource
from tilewheel.language.signature import Signature, Variant

MAX_PARAMETERS = 64
"""TW_MAX_PARAMETERS of native/call.h, which bounds the Dims too."""


def describe_signature(signature: Signature, name: str) -> plain.Signature:
    for what, count in (("parameters", len(signature.parameters)), ("Dims", len(signature.dims))):
        if count > MAX_PARAMETERS:
            message = f"{name} has {count} {what}, and the limit is {MAX_PARAMETERS}"
            raise KernelError(message, signature.location, "stack operands of one shape along a new axis")
    parameters = tuple(
        plain.Parameter(
            parameter.name,
            parameter.name if parameter.flag else str(parameter.dtype),
            None if parameter.shape is None else tuple(map(_plain_extent, parameter.shape)),
            parameter.mode.value,
            parameter.python_default,
            parameter.keyword_only,
            parameter.is_nullable,
            tuple(flag.value for flag in parameter.flag),
        )
        for parameter in signature.parameters
    )
    choices = {key: tuple(map(_plain_choice, values)) for key, values in signature.choices.items()}
    batches = tuple(dim.name for dim in signature.dims if isinstance(dim, ir.Batch))
    return plain.Signature(name, parameters, tuple(map(str, signature.dims)), choices, signature.keywords, batches)


Links = Mapping[str, tuple[str | None, ...]]
"""For a kernel, the names of the forward that saves its residuals and of its backward kernel, or None."""


def describe_extras(
    kernels: Mapping[str, KernelSource], sequences: Iterable[tuple[str, ir.Sequence]], links: Links
) -> dict[str, dict[str, Any]]:
    """What frameworks need beyond signatures. docs/calling.md gives the keys.

    Args:
        sequences: Those that are built for any extents, each with its kernel's name.
    """
    own: dict[str, list[ir.Sequence]] = {name: [] for name in kernels}
    for name, sequence in dict.fromkeys(sequences):
        own[name].append(sequence)
    extras: dict[str, dict[str, Any]] = {}
    for name, kernel in kernels.items():
        forward, backward = links.get(name, (None, None))
        if kernel.backward is not None and name in links:
            _check_backward(kernel.signature, kernel.backward.signature, is_exported=backward is not None)
        # A rule must hold in every variant, since a helper may branch on a dtype.
        first, *others = [find_shardings(each) for each in own[name] if not kernel.derived_from] or [{}]
        extras[name] = {
            "forward": forward,
            "backward": backward,
            "shardings": {dim: rule for dim, rule in first.items() if all(_agree(rule, o.get(dim)) for o in others)},
            "has_dots": any(ir.nodes_of(program, ir.Dot) for each in own[name] for program in each.programs),
            "is_unordered": any(map(analysis.has_unordered_sums, own[name])),
        }
        for dim, rule in extras[name]["shardings"].items():
            rule.update(pair for other in others for pair in other[dim].items())
    for name, derived in links.items():
        for each in filter(None, derived if kernels[name].grad else ()):
            rules = extras[name]["shardings"].items()
            found = {dim: _derived_sharding(kernels[each].signature, dim, rule) for dim, rule in rules}
            extras[each]["shardings"] = {dim: rule for dim, rule in found.items() if rule}
    return extras


def _agree(rule: Sharding, other: Sharding | None) -> bool:
    """An optional operand is in the rules of some variants only."""
    return other is not None and all(other.get(name, outcome) == outcome for name, outcome in rule.items())


def _derived_sharding(derived: Signature, dim: str, rule: Sharding) -> Sharding | None:
    """A gradient lies as its operand does, but that of a whole one is partial, and that of a partial one is whole."""
    found: Sharding = {}
    for each in (each for each in derived.parameters if each.shape is not None):
        places = [place for place, extent in enumerate(each.shape or ()) if dim in map(str, ir.dims_in(extent))]
        operand = next((name for name in rule if each.name in (f"grad_{name}", f"grad_{name}_after")), None)
        if each.name in rule and not (rule[each.name] == "partial" and each.mode is ir.Mode.IN):
            found[each.name] = rule[each.name]
        elif len(places) == 1:
            found[each.name] = places[0]
        elif operand and (rule[operand], each.mode) in (("whole", ir.Mode.OUT), ("partial", ir.Mode.IN)):
            found[each.name] = "partial" if each.mode is ir.Mode.OUT else "whole"
        else:
            return None
    return found


def _check_backward(forward: Signature, backward: Signature, is_exported: bool) -> None:
    if not is_exported:
        raise KernelError(
            f"the backward kernel of {forward.name} is not in its file", forward.location, "define or import it there"
        )
    modes = {parameter.name: parameter.mode for parameter in forward.parameters if parameter.shape is not None}
    if ir.Mode.INOUT in modes.values() or any(p.is_nullable and p.mode is not ir.Mode.IN for p in forward.parameters):
        raise KernelError(
            f"{forward.name} has a backward kernel and an InOut operand or optional output", forward.location, "use Out"
        )
    inputs = [f"grad_{name}" for name, mode in modes.items() if mode is not ir.Mode.IN]
    inputs += [parameter.name for parameter in forward.parameters]
    outputs = [f"grad_{name}" for name, mode in modes.items() if mode is ir.Mode.IN]
    for parameter in backward.parameters:
        if (
            parameter.name not in (inputs if parameter.mode is ir.Mode.IN else outputs)
            or parameter.mode is ir.Mode.INOUT
        ):
            raise KernelError(
                f"`{parameter.name}` means nothing to {forward.name}, whose backward kernel this is",
                parameter.location,
                f"it may read {', '.join(inputs)}; and write {', '.join(outputs)}",
            )


def plain_variant(variant: Variant) -> dict[str, int | str]:
    return {name: _plain_choice(value) for name, value in variant.items()}


def typed_variant(signature: Signature, variant: plain.Variant) -> Variant:
    typed = {name: ir.dtype_named(str(variant[name])) for name in signature.one_ofs}
    (ordered,) = signature.variants({**variant, **typed})
    return ordered


def native_build(
    sequence: ir.Sequence, address: int, in_place: checker.Pairs = (), without_copy: checker.Pairs = ()
) -> NativeBuild:
    dims = tuple(dim.name for dim in sequence.dims)
    covered = analysis.assigned_operands(sequence)
    return NativeBuild(address, plain_variant(sequence.variant), dims, covered, in_place, without_copy)


def describe_steps(sequence: ir.Sequence) -> dict[str, Any]:
    """What `runtime.steps.Steps` takes."""
    keys: dict[object, object] = {each: each.name for each in sequence.operands}
    keys |= {each: each.name for each in sequence.scalars}
    keys |= {dim: ("dim", dim.name) for dim in sequence.dims} | {sequence.faults: FAULTS}

    def key(thing: object) -> Any:
        return tuple(map(key, thing)) if isinstance(thing, tuple) else keys.setdefault(thing, len(keys))

    def assign(pairs: Iterable[tuple[ir.Value, ir.Value]]) -> Step:
        return "assign", key(tuple(pairs))

    def named(own: Iterable[ir.Value | ir.Memory], given: Iterable[object]) -> dict[str, object]:
        return {each.name: key(other) for each, other in zip(own, given, strict=True)}

    def steps(block: ir.Block) -> Iterator[Step]:
        for node in block:
            match node:
                case ir.Const(number):
                    yield "const", key(node), number
                case ir.Map(op, args):
                    yield "map", key(node), op, node.dtype.name, args[-1].dtype.name, key(args)
                case ir.Loop(level, carries):
                    yield assign((carry.inside, carry.initial) for carry in carries)
                    body = (*steps(node.body), assign((carry.inside, carry.update) for carry in carries))
                    if isinstance(level, ir.Range):
                        yield "range", key(level.counter), key(ir.bounds(level)), body
                    else:
                        yield "while", *key(ir.controls(node)), body
                    yield assign((carry.result, carry.inside) for carry in carries)
                case ir.If(condition, then, otherwise, merges):
                    first = (*steps(then), assign((merge.result, merge.then) for merge in merges))
                    second = (*steps(otherwise), assign((merge.result, merge.otherwise) for merge in merges))
                    yield "if", key(condition), first, second
                case ir.Allocate(scratch):
                    yield "allocate", key(scratch), scratch.name, scratch.dtype.name, key(scratch.extents)
                case ir.Clear(memory):
                    yield "clear", key(memory)
                case ir.Launch(program, operands, dims, scalars):
                    pairs = zip(program.operands, operands, strict=True)
                    yield from (("clear", key(given)) for own, given in pairs if own.mode is ir.Mode.EXCLUSIVE)
                    fixed = {name: key(name) for name, size in program.variant.items() if isinstance(size, int)}
                    yield from (("const", fixed[name], program.variant[name]) for name in fixed)
                    arguments = (
                        named(program.operands, operands),
                        fixed | named(program.dims, dims),
                        named(program.scalars, scalars),
                    )
                    yield "launch", sequence.programs.index(program), *arguments
                case ir.Require(condition, error, texts, args):
                    yield "require", key(condition), error, texts, key(args)
                case ir.RaiseFaults():
                    yield ("faults",)

    faults = sequence.faults.messages if sequence.faults else ()
    return {"name": sequence.name, "steps": tuple(steps(sequence.body)), "faults": faults}


def _plain_choice(value: ir.Choice) -> int | str:
    return value.value if isinstance(value, ir.Flag) else value.name if isinstance(value, ir.DType) else value


def _plain_extent(extent: ir.Extent) -> plain.Extent:
    if isinstance(extent, ir.Derived):
        return extent.symbol, _plain_extent(extent.left), _plain_extent(extent.right)
    return extent if isinstance(extent, int) else extent.name
