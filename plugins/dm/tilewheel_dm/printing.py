"""Prints a plan as Furiosa's Tensor Contraction Language (TCL)."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from tilewheel import ir

from tilewheel_dm.graph import (
    Broadcast,
    Commit,
    Computed,
    Constant,
    Contraction,
    Dimension,
    Dims,
    Gather,
    Pick,
    Ramp,
    Reduction,
    Relabel,
    Scatter,
    Select,
    Slice,
    Tensor,
    Vector,
)
from tilewheel_dm.plan import Plan
from tilewheel_dm.schedule import Block, Loop, Statement, fenced, is_outer

# The compiler's default search for each operation's layout takes several times as long, and minutes for attention.
_CONFIG = {
    "lowering_mode": "Heuristic",
    "local_population_threshold": 0,
    "hierarchical_tactic_population": True,
    "max_num_partitioning_axes": 2,
    "reshape_einsum_mode": "None",
    "scheduler_beam_search": False,
    "allow_reduce_by_ve_cluster_chip_reduce": False,
    "allow_reduce_by_ve_cluster_chip_reduce_base_population": False,
}
_POSTFIX = ("to_i31", "to_f31", "as_i", "as_f")
_INDENT = "    "

Hints = Mapping[Tensor, Sequence[str]]
"""What the vendor's compiler is told of the layout of some dots."""


def print_tcl(plan: Plan, hints: Hints | None = None) -> str:
    program = plan.graph.program
    if not plan.returns:
        return f"# {ir.source_note(program.location)}\n# At these shapes it writes nothing.\n"
    return _Printer(plan, hints or {}).function()


def _literal(value: ir.Number) -> str:
    return f"f{np.float32(value)!s}" if isinstance(value, float) else f"i{value}"


def _dtype(dtype: ir.DType) -> str:
    return "f8_e4" if dtype is ir.f8e4m3 else dtype.name


class _Printer:
    def __init__(self, plan: Plan, hints: Hints) -> None:
        self.plan, self.names, self.hints = plan, plan.names, hints
        self.dims: dict[Dimension, None] = {}
        self.note = ""
        self.fenced = fenced(plan.block)
        self.skipped = {*plan.parameters, *plan.parameters.values()}

    def function(self) -> str:
        plan, program = self.plan, self.plan.graph.program
        parameters = [f"{self.outer_name(each)}: {self.outer_type(each)}" for each in plan.parameters]
        given = list(self.dims)
        body = [
            self.define(each, f"as_logical({self.outer_name(each)})")
            for each in plan.parameters
            if each in plan.layouts
        ]
        body += self.block(plan.block)
        returned = list(plan.returns.values())
        types = ", ".join(map(self.type, returned))
        extents = ", ".join(f"{plan.axes[dim]}={dim.size}" for dim in given)
        # Without the asserts the compiler takes the extents for unknown, and counts no cycles.
        head = [f"assert {plan.axes[dim]} == {dim.size}" for dim in given]
        head += [f"{plan.axes[dim]}: Axis = {dim.size}" for dim in self.dims if dim not in given]
        name = f"{ir.ascii_identifier(program.name).lower()}_"
        lines = [
            f"@compiler_config({json.dumps(_CONFIG)})",
            f"def {name}{f'<{extents}>' if extents else ''}(",
            ",\n".join(_INDENT + each for each in parameters),
            f") -> {types}:",
            *(_INDENT + line for line in (*head, *body, f"return {', '.join(self.names[each] for each in returned)}")),
        ]
        return "\n".join(lines) + "\n"

    def axes(self, dims: Dims, separator: str = ", ") -> str:
        self.dims |= dict.fromkeys(dims)
        return separator.join(self.plan.axes[dim] for dim in dims)

    def type(self, tensor: Tensor) -> str:
        return f"[{self.axes(tensor.dims)}]/{_dtype(tensor.dtype)}"

    def outer_name(self, tensor: Tensor) -> str:
        return self.names[tensor] + "hbm" * (tensor in self.plan.layouts)

    def outer_type(self, tensor: Tensor) -> str:
        if (layout := self.plan.layouts.get(tensor)) is None:
            return self.type(tensor)
        physical = str(layout.mapping(self.plan.axes)).replace("#", "@")
        return f"dram([Broadcast] | [{physical}])/{_dtype(tensor.dtype)} @ original=[{self.axes(tensor.dims)}]"

    def define(self, tensor: Tensor, expression: str) -> str:
        return f"{self.names[tensor]}: {self.type(tensor)} = {expression}"

    def block(self, block: Block) -> Iterator[str]:
        for item in block:
            if isinstance(item, Loop):
                yield from self.loop(item)
            elif item.result not in self.skipped:
                for note in dict.fromkeys(ir.source_note(each.location) for each in item.chain):
                    if note != self.note:
                        self.note = note
                        yield f"# {note}"
                yield from (
                    self.tensor_operation(item) if isinstance(item.result.op, Computed) else self.move(item.result)
                )

    def counter(self, step: Dimension) -> str:
        return f"i_{self.axes((step,)).lower()}i"

    def loop(self, loop: Loop) -> Iterator[str]:
        names, step = self.names, loop.op.step
        results, bindings, yielded, writes = [], [], [], []
        for initial, state, update in loop.op.carries:
            outcome = names[loop.outcomes[state]] if state in loop.outcomes else f"{names[state]}last"
            results.append(f"{outcome}: {self.type(state)}")
            bindings.append(f"{names[state]} = {names[initial]}")
            yielded.append(names[update])
        for value in (each for each in loop.op.stacks if each in loop.outcomes):
            stack, declared = names[loop.outcomes[value]], self.type(loop.outcomes[value])
            yield f"{stack}empty: {declared} = scratchpad()"
            results.append(f"{stack}: {declared}")
            bindings.append(f"{stack}stack = {stack}empty")
            yielded.append(f"{stack}stack")
            writes.append(f"{stack}stack[{self.counter(step)}] = {names[value]}")
        yield f"{', '.join(results)} = for {self.counter(step)} in 0..{self.axes((step,))} ({', '.join(bindings)}):"
        yield from (_INDENT + line for line in (*self.block(loop.body), *writes, f"yield {', '.join(yielded)};"))

    def move(self, tensor: Tensor) -> Iterator[str]:
        args = [self.names[arg] for arg in tensor.args]
        match tensor.op:
            case Constant():
                yield from self.constant(tensor)
                return
            case Ramp():
                expression = f"arange({self.axes(tensor.dims)})"
            case Relabel("concat"):
                expression = f"concat([{', '.join(args)}])"
            case Relabel(spelling):
                expression = f"{spelling}({args[0]})"
            case Slice(along, offset):
                expression = f"slice({args[0]}, {self.axes((along,))}, {offset})"
            case Pick(step):
                expression = f"{args[0]}[{self.counter(step)}]"
            case Gather():
                expression = f"gather({args[0]}, {args[1]}, {self.axes(tensor.args[0].dims[:1])})"
            case _:
                assert isinstance(tensor.op, Scatter)
                expression = f"scatter({args[0]}, {args[1]}, {self.axes(tensor.dims[:1])}, init={args[2]})"
        yield self.define(tensor, expression)

    def constant(self, tensor: Tensor) -> Iterator[str]:
        """`full` takes no exponent, infinity or NaN, and makes no scalar."""
        assert isinstance(tensor.op, Constant)
        name, text = self.names[tensor], repr(tensor.constant)
        axes = self.axes(tensor.dims or (Dimension("one", 1),))
        expression = f"full({text})"
        if tensor.dtype.is_float and (text == "-0.0" or not text.lstrip("-").replace(".", "").isdecimal()):
            yield f"{name}bits: [{axes}]/i{tensor.dtype.bits} = full({tensor.op.bits})"
            expression = f"transmute({name}bits)"
        if not tensor.dims:
            yield f"{name}one: [{axes}]/{_dtype(tensor.dtype)} = {expression}"
            expression = f"reshape({name}one)"
        yield self.define(tensor, expression)

    def tensor_operation(self, statement: Statement) -> Iterator[str]:
        head, result = statement.chain[0], statement.result
        is_product = isinstance(head.op, Contraction)
        # A product is always %2, whatever else is read.
        numbers = [place + (is_product and place > 1) for place in range(len(statement.reads))]
        spelled = {each: f"%{number}" for each, number in zip(statement.reads, numbers, strict=True)}
        suffix = f", broadcast_to=[{self.axes(head.dims)}]" if isinstance(head.op, Broadcast) else ""
        lines = [f"%{n} = read({self.names[each]}{suffix})" for each, n in zip(statement.reads, numbers, strict=True)]
        for each in statement.chain:
            if isinstance(each.op, Contraction):
                spelled[each] = "%2"
                lines.append(f"%2 = dpe.exec(%0, %1 -> [{self.axes(each.dims)}])")
            elif not isinstance(each.op, Commit | Broadcast):
                args = [
                    spelled.get(arg) or _literal(arg.constant if arg.constant is not None else 0) for arg in each.args
                ]
                spelled[each] = f"%{len(lines)}"
                lines.append(f"{spelled[each]} = ve.exec({self.instruction(each, args)})")
        name = self.names[result] + "fenced" * (result in self.fenced)
        yield f"{name}: {self.type(result)} = tk.{_tactic(statement)}("
        yield from (_INDENT + line for line in (*lines, f"write.to({self.type(result)})"))
        hints = ", ".join(self.hints.get(head, ()))
        yield f") @ context(heuristic_hint = {{ {hints} }})" if hints else ")"
        if result in self.fenced:
            yield self.define(result, f"via_dram({name})")

    def instruction(self, tensor: Tensor, args: list[str]) -> str:
        match tensor.op:
            case Select(predicate, threshold):
                return f"if {args[0]} {predicate} {_literal(threshold)} {{ {args[1]} }} else {{ {args[2]} }}"
            case Reduction(spelling, over):
                return f"{spelling} t[{self.axes(over, ' ')}] {args[0]}"
        assert isinstance(tensor.op, Vector)
        spelling = tensor.op.spelling
        return " ".join([args[0], spelling, *args[1:]] if args[1:] or spelling in _POSTFIX else [spelling, args[0]])


def _tactic(statement: Statement) -> str:
    head = statement.chain[0]
    if isinstance(head.op, Contraction):
        return "EinsumByDpe"
    if isinstance(head.op, Commit | Broadcast):
        return "TensorOperation"
    if is_outer(head):
        return "EinsumByVe"
    return "ReduceByVe" if any(isinstance(each.op, Reduction) for each in statement.chain) else "Elementwise"
