"""The frontend's pipeline: one variant of a kernel in, a verified `Program` out."""

from __future__ import annotations

import ast

from tilewheel import ir
from tilewheel.errors import ConfigError, KernelError
from tilewheel.frontend.builder import Builder
from tilewheel.frontend.frames import Definitions, Frame
from tilewheel.frontend.statements import Statements
from tilewheel.frontend.values import Values
from tilewheel.frontend.views import MemoryView
from tilewheel.ir.passes import demote_unread_swaps, fuse_accumulation
from tilewheel.language import Kernel, Signature, Variant


def trace(kernel: Kernel, variant: Variant | None = None, symbol: str | None = None) -> ir.Program:
    """The program for `variant`, which settles every `one_of` that has a choice and may fix other Dims."""
    signature = kernel.signature
    undecided = [name for name, values in signature.choices.items() if len(values) > 1 and name not in (variant or {})]
    if undecided:
        raise ConfigError(f"{signature.name} has several variants", hint=f"choose {', '.join(undecided)}")
    (chosen,) = signature.variants(variant)
    try:
        program = _build(kernel, signature, chosen, symbol or variant_identifier(f"tw_kernel_{signature.name}", chosen))
        program = ir.remove_dead_code(ir.verify(program))
        program = fuse_accumulation(program)
        program = demote_unread_swaps(program)
        return ir.verify(ir.remove_dead_code(program))
    except RecursionError:
        hint = "name parts of a long expression in variables, and make a long chain of `elif`s or `return`s a loop"
        raise KernelError("this kernel nests too deeply", signature.location, hint) from None
    except KernelError as error:
        # The error has its own place in the kernel, and the frontend's frames would bury it.
        raise error.with_traceback(None) from None


def variant_identifier(stem: str, variant: Variant) -> str:
    """A C identifier such as `stem_bf16_D64`."""
    choices = [f"{key}{value}" if isinstance(value, int) else str(value) for key, value in variant.items()]
    return ir.ascii_identifier("_".join([stem, *choices]))


def _build(kernel: Kernel, signature: Signature, variant: Variant, symbol: str) -> ir.Program:
    builder = Builder(signature.location)
    fixed = {name: value for name, value in variant.items() if isinstance(value, int)}
    dims = {dim: builder.argument(dim.name, ir.i32) for dim in signature.dims if dim.name not in fixed}
    values = Values(builder, fixed, {dim: dims.get(dim) for dim in signature.dims})

    definitions = Definitions(kernel)
    function = definitions.of(kernel.function)
    frame = Frame(function.file, function.outer)
    operands, scalars = [], []
    for parameter in signature.parameters:
        name, dtype, builder.location = parameter.name, parameter.dtype_in(variant), parameter.location
        if parameter.shape is None:
            scalars.append(builder.argument(name, dtype))
            frame.names[name] = scalars[-1]
            continue
        try:
            extents = tuple(map(values.extent, parameter.shape))
        except KernelError as error:
            error.location = parameter.location
            raise
        operands.append(ir.GlobalOperand(name, dtype, parameter.mode, parameter.shape, extents, parameter.location))
        frame.names[name] = MemoryView(operands[-1])

    dtypes = {
        one_of: choice for name, one_of in signature.one_ofs.items() if isinstance(choice := variant[name], ir.DType)
    }
    assert isinstance(function.node, ast.FunctionDef)
    returned = Statements(values, dtypes, frame, definitions).run(function.node.body)
    if returned and returned.value is not None:
        last = max((node for node in ast.walk(function.node) if isinstance(node, ast.Return)), key=lambda n: n.lineno)
        raise KernelError(
            "a kernel returns nothing",
            function.file.locate(last),
            "store the result in an Out[...] operand, which the call returns",
        )
    grid = ir.Grid(builder.levels or (), tuple(builder.scopes[0].nodes), location=signature.location)
    return ir.Program(
        name=signature.name,
        symbol=symbol,
        variant=variant,
        operands=tuple(operands),
        scalars=tuple(scalars),
        dims=tuple(dims.values()),
        shared=tuple(builder.shared),
        prelude=tuple(builder.prelude.nodes),
        grid=grid,
        location=signature.location,
    )
