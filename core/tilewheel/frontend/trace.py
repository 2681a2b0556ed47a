"""The frontend's pipeline: one variant of a kernel in, a verified `Sequence` out."""

from __future__ import annotations

import ast
import functools
import zlib
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.errors import ConfigError, KernelError
from tilewheel.frontend.backward import derived_signatures
from tilewheel.frontend.builder import Builder
from tilewheel.frontend.constants import Constants
from tilewheel.frontend.frames import Definitions, Frame
from tilewheel.frontend.kernel import KernelSource
from tilewheel.frontend.limits import MAX_INLINING_DEPTH
from tilewheel.frontend.pitfalls import refuse_axes_that_meet
from tilewheel.frontend.statements import Statements
from tilewheel.frontend.tile_sizes import refuse_open_tile_results
from tilewheel.frontend.twins import fill_twin_loops
from tilewheel.frontend.values import Values
from tilewheel.frontend.views import MemoryView
from tilewheel.language import Signature, Variant
from tilewheel.passes import run_passes
from tilewheel.passes.accumulate import count_repeated_adds, start_sums_at_zero, widen_narrow_sums
from tilewheel.passes.gradients import derive_backward, derive_forward
from tilewheel.passes.outline import outline
from tilewheel.passes.steps import tidy_steps
from tilewheel.passes.widths import widen_integer_sums, widen_untyped_floats

_TAKEN_SYMBOLS = ("tw_kernel", "tw_kernel_table")
"""The first is what a name with no ASCII letters gives."""
_LONGEST_SYMBOL = 120
"""Files are named after symbols."""


def trace(
    kernel: KernelSource,
    variant: Variant | None = None,
    symbol: str | None = None,
    constants: Constants | None = None,
    is_differentiated: bool = False,
) -> ir.Sequence:
    """The sequence for `variant`, which settles every `one_of` that has a choice and may fix other Dims.

    Args:
        constants: Those that earlier traces read, which this one keeps to and adds to.
        is_differentiated: Keep each `stop_gradient`.
    """
    signature = kernel.signature
    undecided = [name for name, values in signature.choices.items() if len(values) > 1 and name not in (variant or {})]
    if undecided:
        raise ConfigError(f"{signature.name} has several variants", hint=f"choose {', '.join(undecided)}")
    (chosen,) = signature.variants(variant)
    try:
        return _trace(constants or Constants(), (), kernel, chosen, symbol, is_differentiated)
    except RecursionError:
        hint = "name parts of a long expression in variables, and make a long chain of `elif`s or `return`s a loop"
        raise KernelError("this kernel nests too deeply", signature.location, hint) from None
    except KernelError as error:
        # The error has its own place in the kernel, and the frontend's frames would bury it.
        raise error.with_traceback(None) from None


def derive_signatures(kernel: KernelSource, constants: Constants) -> tuple[Signature | None, Signature]:
    """Those of the forward that saves residuals, if there are any, and of the backward. They follow the constants."""
    traced = functools.partial(_trace, constants, (), kernel, is_differentiated=True)
    return derived_signatures(kernel.signature, kernel.grad, traced)


def _trace(
    constants: Constants,
    callers: tuple[KernelSource, ...],
    kernel: KernelSource,
    variant: Variant,
    symbol: str | None = None,
    is_differentiated: bool = False,
) -> ir.Sequence:
    if kernel in callers or len(callers) >= MAX_INLINING_DEPTH:
        raise KernelError(f"`{kernel.__name__}` calls itself, or calls nest too deeply", hint="write it as a loop")
    builder = Builder(kernel.signature.location, is_differentiated)
    symbol = symbol or _symbol(kernel.signature.name, variant)
    if forward := kernel.derived_from:
        own = {name: each for name, each in variant.items() if name in forward.signature.choices or type(each) is int}
        like = _arguments(kernel.signature, builder, variant, symbol)[0]
        plain = _trace(constants, (*callers, kernel), forward, own, is_differentiated=True)
        if kernel.signature.suffix == "_forward":
            return ir.verify_sequence(derive_forward(plain, like))
        return ir.verify_sequence(derive_backward(plain, like, forward.is_deterministic))
    written = _run(constants, (*callers, kernel), builder, variant, symbol)
    traced = fill_twin_loops(written, builder.twins)
    ir.verify_scopes(traced)
    refuse_axes_that_meet(traced, builder.spellings)
    passes = (
        functools.partial(widen_untyped_floats, exact=builder.exact),
        widen_integer_sums,
        outline,
        count_repeated_adds,
        widen_narrow_sums,
        functools.partial(start_sums_at_zero, called=builder.calls),
        tidy_steps,
    )
    sequence = ir.verify_sequence(run_passes(traced, passes))
    for program in sequence.programs:
        analysis.refuse_shared_stores(program)
    refuse_open_tile_results(written, builder)
    return sequence


def _symbol(name: str, variant: Variant) -> str:
    symbol = variant_identifier(f"tw_kernel_{name}", variant)
    if symbol in _TAKEN_SYMBOLS or len(symbol) > _LONGEST_SYMBOL:
        return f"{symbol[:_LONGEST_SYMBOL]}_{zlib.crc32(symbol.encode()):08x}"
    return symbol


def variant_identifier(stem: str, variant: Variant) -> str:
    """A C identifier such as `stem_bf16_D64_causal_True`."""
    forms = {int: "{0}{1}", ir.Flag: "{0}_{1}", ir.DType: "{1}"}
    choices = [forms[type(value)].format(key, value) for key, value in variant.items()]
    return ir.ascii_identifier("_".join([stem, *choices]))


def _require_bound(values: Values, dim: ir.Dim, operands: list[ir.GlobalOperand]) -> None:
    new, extent = values.builder, values.extent(dim)
    owner = next((f"argument '{operand.name}'" for operand in operands if dim in operand.shape), "the call")
    texts = f"{owner} has {dim} = ", f", but {dim} is at most {dim.at_most}"
    if not isinstance(fits := new.value(extent <= (dim.at_most or 0)), ir.Const):
        new.requirements.append(
            ir.Require(fits, "ValueError", texts, (new.cast(extent, ir.i64),), location=new.location)
        )
    elif not fits.value:
        raise KernelError(str(ir.constant(extent)).join(texts), new.location)


def _arguments(
    signature: Signature, builder: Builder, variant: Variant, symbol: str
) -> tuple[ir.Sequence, Values, dict[str, object]]:
    """A sequence with no steps yet, and what each parameter means in the kernel's body."""
    fixed = {name: value for name, value in variant.items() if isinstance(value, int)}
    dims = {dim: builder.argument(dim.name, ir.i32) for dim in signature.dims if dim.name not in fixed}
    values = Values(builder, fixed, {dim: dims.get(dim) for dim in signature.dims})
    values.has_f64 = any(each.dtype_in(variant) is ir.f64 for each in signature.parameters if each.is_in(variant))
    operands, scalars, names = [], [], dict[str, object]()
    for parameter in signature.parameters:
        name, dtype, builder.location = parameter.name, parameter.dtype_in(variant), parameter.location
        if not parameter.is_in(variant):
            names[name] = choice.value if parameter.flag and isinstance(choice := variant[name], ir.Flag) else None
            continue
        if parameter.shape is None:
            scalars.append(builder.argument(name, dtype))
            names[name] = scalars[-1]
            continue
        try:
            extents = tuple(map(values.extent, parameter.shape))
        except KernelError as error:
            error.location = parameter.location
            raise
        operands.append(ir.GlobalOperand(name, dtype, parameter.mode, parameter.shape, extents, parameter.location))
        names[name] = MemoryView(operands[-1])

    for dim in (dim for dim in signature.dims if dim.at_most is not None):
        _require_bound(values, dim, operands)
    sequence = ir.Sequence(
        name=signature.name,
        symbol=symbol,
        variant=variant,
        operands=tuple(operands),
        scalars=tuple(scalars),
        dims=tuple(dims.values()),
        body=tuple(builder.prelude.nodes),
        location=signature.location,
    )
    return sequence, values, names


def _run(
    constants: Constants, kernels: tuple[KernelSource, ...], builder: Builder, variant: Variant, symbol: str
) -> ir.Sequence:
    """The last kernel's statements as they stand, with its grids among them."""
    kernel, signature = kernels[-1], kernels[-1].signature
    sequence, values, names = _arguments(signature, builder, variant, symbol)
    definitions = Definitions(kernel, constants)
    function = definitions.of(kernel.function)
    frame = Frame(function.file, function.outer, names=names)
    dtypes = {
        one_of: choice for name, one_of in signature.one_ofs.items() if isinstance(choice := variant[name], ir.DType)
    }
    assert isinstance(function.node, ast.FunctionDef)
    callee = functools.partial(_trace, constants, kernels, is_differentiated=builder.is_differentiated)
    returned = Statements(values, dtypes, frame, definitions, callee).run(function.node.body)
    if returned and returned.value is not None:
        last = max((node for node in ast.walk(function.node) if isinstance(node, ast.Return)), key=lambda n: n.lineno)
        raise KernelError(
            "a kernel returns nothing",
            function.file.locate(last),
            "store the result in an Out[...] operand, which the call returns",
        )
    return replace(sequence, body=(*builder.prelude.nodes, *builder.requirements, *builder.nodes))
