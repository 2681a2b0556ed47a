"""The signatures of the kernels that `grad=` asks for: the backward, and a forward that saves what that needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.errors import KernelError, suggestion
from tilewheel.ir import DType, Mode
from tilewheel.language import Parameter, Signature, Variant
from tilewheel.passes.gradients import Needs, find_needs, incoming_name, switch_name

_MOST_SURVEYED = 32
"""Of a kernel with more variants, the backward takes every input, and the rest by what so many need."""


def derived_signatures(
    forward: Signature, grad: bool | Sequence[str], trace: Callable[[Variant], ir.Sequence]
) -> tuple[Signature | None, Signature]:
    """The first is None if nothing is worth saving. A variant works out again what has no parameter."""
    wanted, variants, found = _chosen(forward, grad), forward.variants(), list[tuple[Variant, Needs]]()
    for variant in variants[:_MOST_SURVEYED]:
        # The trace of that variant's backward reports a fault.
        with contextlib.suppress(KernelError, RecursionError):
            found.append((variant, find_needs(trace(variant), [each.name for each in wanted])))
    residuals = list(_residuals(forward, found))
    needed = {name for _, needs in found for name in needs.inputs | needs.outputs}
    kept = [
        each
        for each in forward.parameters
        if each.mode in (Mode.IN, Mode.INOUT) or each.is_nullable or each.name in needed
    ]
    written = [each for each in forward.parameters if each.mode is not Mode.IN and _is_float(forward, each)]
    given = [_renamed(forward, each, incoming_name(each.name, each.mode)) for each in written]
    read = [replace(each, mode=Mode.IN) for each in (*kept, *residuals, *given)]
    for each in kept if len(found) == len(variants) else ():
        others = [other for other in read if other.name != each.name]
        read = others if each.name not in needed and _tells_nothing(forward, each, others) else read
    results = [replace(_renamed(forward, each, f"grad_{each.name}"), mode=Mode.OUT) for each in wanted]
    optional = ((each.name, f"grad_{each.name}") for each in (*wanted, *written) if each.is_nullable)
    saving = replace(
        forward,
        name=f"{forward.name}_forward",
        suffix="_forward",
        doc=f"`{forward.name}`, which also saves what its backward needs.",
        parameters=(*forward.parameters, *residuals),
    )
    return saving if residuals else None, replace(
        forward,
        name=f"{forward.name}_backward",
        suffix="_backward",
        doc=f"The gradients of `{forward.name}`.",
        parameters=(*(replace(each, keyword_only=False) for each in (*read, *results)), *_switches(forward, wanted)),
        paired=tuple(optional),
    )


def _switches(forward: Signature, wanted: Sequence[Parameter]) -> Iterator[Parameter]:
    """A lone gradient is always needed."""
    taken = {*(each.name for each in forward.parameters), *forward.choices, *map(str, forward.dims)}
    for each in wanted if len(wanted) > 1 else ():
        if (name := switch_name(each.name)) not in taken:
            yield Parameter(name, ir.boolean, None, Mode.IN, True, True, each.location)


def _is_float(signature: Signature, each: Parameter) -> bool:
    dtypes = signature.choices[each.dtype] if isinstance(each.dtype, str) else (each.dtype,)
    return each.shape is not None and all(isinstance(dtype, DType) and dtype.is_float for dtype in dtypes)


def _chosen(forward: Signature, grad: bool | Sequence[str]) -> list[Parameter]:
    floats = [each for each in forward.parameters if _is_float(forward, each)]
    read = {each.name: each for each in floats if each.mode in (Mode.IN, Mode.INOUT)}
    for name in (names := list(read) if isinstance(grad, bool) else grad):
        if name not in read:
            hint = f"{suggestion(name, read)}Those are {', '.join(read) or 'none'}"
            raise KernelError(f"grad= names `{name}`, which is no float operand that is read", forward.location, hint)
    if not names or all(each.mode is Mode.IN for each in floats):
        kind = "output" if names else "input"
        raise KernelError(f"{forward.name} has no float {kind} to differentiate", forward.location)
    return [read[name] for name in names]


def _renamed(forward: Signature, each: Parameter, name: str) -> Parameter:
    if any(other.name == name for other in forward.parameters):
        raise KernelError(
            f"the gradient of `{each.name}` would have another parameter's name", each.location, "rename one"
        )
    return replace(each, name=name)


def _residuals(forward: Signature, found: Sequence[tuple[Variant, Needs]]) -> Iterator[Parameter]:
    """Each has the dtype, or the `one_of`, that suits the most variants."""
    uses: dict[str, list[tuple[Variant, ir.GlobalOperand]]] = {}
    for variant, needs in found:
        for each in needs.residuals:
            uses.setdefault(each.name, []).append((variant, each))
    for name, own in uses.items():
        first = own[0][1]
        dtypes: list[DType | str] = [
            *sorted({each.dtype for _, each in own}, key=lambda d: (d.bits, d.name)),
            *forward.one_ofs,
        ]
        tries = [Parameter(name, dtype, first.shape, Mode.OUT, None, True, first.location) for dtype in dtypes]
        if not any(each.name == name for each in forward.parameters):
            yield max(tries, key=lambda made: sum(made.dtype_in(variant) is each.dtype for variant, each in own))


def _tells_nothing(forward: Signature, each: Parameter, others: Sequence[Parameter]) -> bool:
    """Whether it is an operand whose dtype and extents the others give too."""
    sure = [other for other in others if other.shape is not None and not other.is_nullable]
    told = {part for other in sure for part in (other.dtype, *(other.shape or ()))}
    if each.shape is None or each.is_nullable or (isinstance(each.dtype, str) and each.dtype not in told):
        return False
    # An operand with several Batches needs another to tell them apart.
    if sum(isinstance(dim, ir.Batch) for dim in forward.dims) > 1:
        return any(other.shape == each.shape for other in sure)
    return told.issuperset(dim for extent in each.shape for dim in ir.dims_in(extent))
