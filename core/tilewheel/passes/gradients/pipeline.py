"""The pass from end to end."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.ir import GlobalOperand, Grid, Memory, Mode
from tilewheel.passes.across.expand import expand_for_gradients
from tilewheel.passes.expand import expand_operations
from tilewheel.passes.gradients.distribute import distribute
from tilewheel.passes.gradients.draft import is_reorderable, loaded, resolved, without_dead_steps
from tilewheel.passes.gradients.fusing import fuse_launches
from tilewheel.passes.gradients.inlining import Inlined
from tilewheel.passes.gradients.launches import make_sequence
from tilewheel.passes.gradients.merging import merge_adds
from tilewheel.passes.gradients.residuals import with_residuals
from tilewheel.passes.gradients.skipping import skip_unneeded, switch_name
from tilewheel.passes.gradients.steps import Deriver, Interface
from tilewheel.passes.steps import map_programs


def incoming_name(name: str, mode: Mode) -> str:
    """That of the gradient which the backward takes for an operand that the forward writes."""
    return f"grad_{name}_after" if mode is Mode.INOUT else f"grad_{name}"


@dataclass(frozen=True)
class Needs:
    """What one variant's backward reads of the forward."""

    inputs: frozenset[str]
    """Enough even if it is given nothing else."""
    outputs: frozenset[str]
    residuals: tuple[GlobalOperand, ...]


def find_needs(forward: ir.Sequence, wanted: Collection[str]) -> Needs:
    draft = _Draft(forward, wanted, lambda _: True)
    body = draft.run(draft.host.emit)
    either = {memory.name for memory in loaded(without_dead_steps(body, draft.results)) & draft.taken}
    least = {memory.name for memory in loaded(without_dead_steps(resolved(body), draft.results)) & draft.taken}
    inputs = {each.name for each in forward.operands if each.mode in (Mode.IN, Mode.INOUT)}
    outputs = {each.name for each in forward.operands} - inputs
    residuals = tuple(each for each in draft.residuals if each.name in least)
    return Needs(frozenset(either & inputs), frozenset(least & outputs), residuals)


def derive_forward(forward: ir.Sequence, like: ir.Sequence) -> ir.Sequence:
    """`like` has the forward's arguments and the residuals, and no steps."""
    saving = _named(with_residuals(forward, _is_taken_by(like)), like)
    native = [op for op in ir.OPS if op != "stop_gradient"]
    return _bound(fuse_launches(map_programs(saving, lambda program: expand_operations(program, native))), like)


def derive_backward(forward: ir.Sequence, like: ir.Sequence, is_deterministic: bool = False) -> ir.Sequence:
    """`like` has the backward's arguments, and no steps."""
    wanted = [each.name.removeprefix("grad_") for each in like.operands if each.mode is Mode.OUT]
    draft = _Draft(forward, wanted, _is_taken_by(like))

    def finish(grid: Grid) -> None:
        grid = replace(grid, body=resolved(grid.body))
        if not is_reorderable(grid.body):
            draft.host.emit(grid)
            return
        grid = replace(grid, body=resolved(merge_adds(grid.body)))
        draft.host.nodes.extend(distribute(draft.host, grid, draft.assigned(), is_deterministic))

    body = without_dead_steps(draft.run(finish), draft.results)
    backward = make_sequence(_named(replace(forward, body=body), like), draft.results, is_deterministic)
    return skip_unneeded(_bound(fuse_launches(backward), like), _switches(forward, like))


def _switches(forward: ir.Sequence, backward: ir.Sequence) -> dict[Memory, ir.Value]:
    taken = {each.name for each in forward.scalars}
    scalars = {each.name: each for each in backward.scalars if each.name not in taken}
    names = {each: switch_name(each.name.removeprefix("grad_")) for each in backward.operands if each.mode is Mode.OUT}
    return {result: scalars[name] for result, name in names.items() if name in scalars}


class _Draft:
    """The backward's steps, over operands of its own that have the names of its parameters."""

    def __init__(self, forward: ir.Sequence, wanted: Collection[str], is_taken: Callable[[Memory], bool]) -> None:
        saving = with_residuals(forward, is_taken)
        self.forward, self.residuals = forward, saving.operands[len(forward.operands) :]
        self.inlined = inlined = Inlined(expand_for_gradients(saving))
        self.host, written = inlined.host, inlined.written

        def operand(like: Memory, name: str, mode: Mode = Mode.IN) -> GlobalOperand:
            return GlobalOperand(name, like.dtype, mode, like.shape, like.extents, like.location)

        memories = {**inlined.operands, **written}
        modes = {each.name: each.mode for each in forward.operands}
        given = {
            each: operand(each, incoming_name(name, modes[name])) for name, each in written.items() if name in modes
        }
        held = {each: operand(each, name) for name, each in written.items()}
        before = {each: own for each, own in held.items() if modes.get(own.name) is Mode.INOUT}
        self.wanted = {
            memories[name]: operand(memories[name], f"grad_{name}", Mode.OUT) for name in wanted if name in modes
        }
        self.interface = Interface(
            given={each: own for each, own in given.items() if each.dtype.is_float},
            wanted=self.wanted,
            before=before,
            after={each: own for each, own in held.items() if each not in before and is_taken(own)},
            residuals={written[each.name] for each in self.residuals} - loaded(inlined.steps),
        )
        self.taken = {*inlined.operands.values(), *held.values()}
        self.results: dict[Memory, Memory] = {}

    def run(self, finish: Callable[[Grid], object]) -> ir.Block:
        self.deriver = Deriver(self.inlined, self.forward.dims, self.interface, finish)
        gradients = self.deriver.run()
        self.results = {gradients[memory]: result for memory, result in self.wanted.items() if memory in gradients}
        return tuple(self.host.nodes)

    def assigned(self) -> set[Memory]:
        adding = {self.inlined.written.get(each.name) for each in self.forward.operands if each.mode.adds}
        return {own for each, own in self.interface.given.items() if each not in self.deriver.overwritten | adding}


def _is_taken_by(like: ir.Sequence) -> Callable[[Memory], bool]:
    fixed = {name: size for name, size in like.variant.items() if isinstance(size, int)}

    def key(memory: Memory) -> object:
        sizes = (size if (size := ir.evaluate_extent(each, fixed)) is not None else each for each in memory.shape)
        return memory.name, memory.dtype, *sizes

    keys = set(map(key, like.operands))
    return lambda memory: key(memory) in keys


def _named(sequence: ir.Sequence, like: ir.Sequence) -> ir.Sequence:
    names = {"name": like.name, "symbol": like.symbol, "variant": like.variant}
    return map_programs(replace(sequence, **names), lambda program: replace(program, **names))  # type: ignore[arg-type]


def _bound(sequence: ir.Sequence, like: ir.Sequence) -> ir.Sequence:
    """With the arguments of `like` in place of those that have their names."""
    operands = {each.name: each for each in like.operands}
    values = {each.name: each for each in (*like.dims, *like.scalars)}
    steps = ir.nodes_of(sequence.body, ir.Launch, ir.Clear)
    memories = [each for s in steps for each in (s.operands if isinstance(s, ir.Launch) else (s.memory,))]  # type: ignore[attr-defined]
    own = [memory for memory in memories if isinstance(memory, GlobalOperand)]
    if missing := [memory.name for memory in own if memory.name not in operands]:
        raise KernelError(f"this variant of {like.name} needs `{missing[0]}`, which the others do not", like.location)
    copy = ir.Clone(
        {m: operands[m.name] for m in own} | {v: values[v.name] for v in (*sequence.dims, *sequence.scalars)}
    )
    return replace(like, body=copy.block(sequence.body))
