"""Makes a sequence of a draft: chooses how each memory is added to, and turns each grid into a launch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Block, Builder, Grid, Memory, Mode, Node, Value
from tilewheel.passes.gradients.draft import Add, Strips, add_to, allocate, copy_memory, defined, loaded, read, without
from tilewheel.passes.gradients.overlap import Overlap
from tilewheel.passes.simplify import simplify
from tilewheel.passes.steps import grid_over, make_launch, tidy_steps


def make_sequence(like: ir.Sequence, results: Mapping[Memory, Memory], is_deterministic: bool) -> ir.Sequence:
    """`like` has the draft for its body. `results` gives the operand in which each sum is to end."""
    return _Launcher(like, is_deterministic).run(results)


class _Launcher:
    def __init__(self, like: ir.Sequence, is_deterministic: bool) -> None:
        self.like, self.is_deterministic = like, is_deterministic
        self.overlap = Overlap(like.body, like.dims)
        clears = [step.memory for step in ir.nodes_of(like.body, ir.Clear)]
        first = {step.memory for step in like.body if isinstance(step, ir.Clear) and clears.count(step.memory) == 1}
        sites = self.overlap.sites
        self.fresh = {memory for memory in first if all(isinstance(node, Add) for node in sites.get(memory, ()))}
        """The memories that start as zero, and are then only added to."""
        self.assigned = {memory for memory in self.fresh if self.overlap.is_once(memory)}
        self.exclusive: set[Memory] = set()

    def run(self, results: Mapping[Memory, Memory]) -> ir.Sequence:
        last, direct = Builder(self.like.location), dict[Memory, Memory]()
        for sums, result in results.items():
            if sums.dtype is result.dtype or (sums in self.assigned and sums not in loaded(self.like.body)):
                direct[sums] = result
            else:
                copy_memory(last, sums, result)
        self.exclusive = {direct.get(memory, memory) for memory in self.fresh if self.is_exclusive(memory)}

        def redirected(node: Node, _: Node) -> Sequence[Node] | None:
            new = Builder(node.location)
            if isinstance(node, Add):
                write = new.store if node.memory in self.assigned else functools.partial(add_to, new)
                write(direct.get(node.memory, node.memory), node.indices, node.value, node.padded)
                return new.nodes
            if isinstance(node, ir.Load | ir.Store | ir.Atomic | ir.Clear) and node.memory in direct:
                return [replace(node, memory=direct[node.memory])]
            return None

        def launched(step: Node, _: Node) -> Sequence[Node] | None:
            if isinstance(step, Strips):
                return [ir.Loop(step.over, step.carries, step.body, location=step.location)]
            return self.launches(step) if isinstance(step, Grid) else None

        body = ir.rewrite_block((*ir.rewrite_block(self.like.body, redirected), *last.nodes), launched)
        return tidy_steps(replace(self.like, body=_without_needless_clears(body)))

    def is_exclusive(self, memory: Memory) -> bool:
        """Whether one launch makes all its adds, and can keep their order at little cost or has to."""
        regions = [around[0] for around in self.overlap.sites.get(memory, {}).values()]
        if len(set(regions)) != 1 or not isinstance(regions[0], Grid) or memory in self.assigned:
            return False
        return self.is_deterministic or (self.overlap.is_reduction(memory) and not ir.nodes_of(regions[:1], ir.Dot))

    def launches(self, grid: Grid) -> list[Node]:
        """To keep the order of adds onto what memory holds, a launch adds to zeros, and the next adds that on."""
        others = {node.memory for node in ir.accesses([grid]) if not isinstance(node, Add)}
        sums = dict.fromkeys(node.memory for node in ir.nodes_of([grid], Add) if node.memory not in others)
        modes = {memory: Mode.EXCLUSIVE if memory in self.exclusive else Mode.ACCUMULATE for memory in sums}
        new, parts = Builder(grid.location), dict[Memory, Memory]()
        for memory in (each for each in sums if self.is_deterministic and each not in self.exclusive):
            parts[memory] = allocate(new, f"{memory.name}_part", memory.dtype, memory.extents)
        modes |= dict.fromkeys(parts.values(), Mode.EXCLUSIVE)
        new.emit(self.launch(ir.Clone(parts).node(grid) if parts else grid, modes))
        for memory, part in parts.items():
            adding = grid_over(new, memory.extents, functools.partial(_add_on, memory, part))
            new.emit(self.launch(adding, {}))
        return new.nodes

    def launch(self, grid: Node, modes: Mapping[Memory, Mode]) -> ir.Launch:
        assert isinstance(grid, Grid)
        grid = replace(grid, body=ir.substitute_block(grid.body, dict(_repeated_indices(grid.body, {}))))
        launch = make_launch(self.like, grid, prelude_of(grid), modes)
        program = launch.program

        def rule(add: Node, _: Node) -> Sequence[Node] | None:
            if not isinstance(add, Add):
                return None
            new, memory, axes = Builder(add.location), add.memory, ir.union_axes(add.indices)
            if memory.mode.adds:
                new.store(memory, add.indices, add.value, add.padded)
            elif _is_alone(program, add):
                old = new.load(memory, *add.indices, fill=new.const(0, memory.dtype) if add.padded else None)
                new.store(memory, add.indices, old + add.value, add.padded)
            else:
                fields = "add", memory, add.indices, (add.value,), add.padded
                new.emit(ir.Atomic(*fields, dtype=memory.dtype, axes=axes, location=add.location))
            return new.nodes

        # A memory that the launch both assigns and adds to is one that it reads.
        summed = {node.memory for node in ir.nodes_of(program, Add)}
        copy = ir.Clone(
            {m: replace(m, mode=Mode.INOUT) for m in program.operands if m in summed and m.mode is Mode.OUT}
        )
        program = replace(program, operands=copy(program.operands), grid=copy.node(program.grid))  # type: ignore[arg-type]
        return replace(launch, program=simplify(ir.rewrite(program, rule)))


def _add_on(total: Memory, part: Memory, new: Builder, at: Sequence[Value]) -> None:
    new.store(total, at, new.load(total, *at) + new.load(part, *at))


def _is_alone(program: ir.Program, add: Add) -> bool:
    """Whether no other instance, and no other lane, reaches its cells."""
    forms = map(analysis.affine, add.indices)
    told = {form.unit_axis for form in forms if form}
    is_private = (
        isinstance(add.memory, ir.Shared) or analysis.separating_levels(program, add.memory) == program.grid.levels
    )
    return is_private and told.issuperset(ir.union_axes(add.indices))


def _repeated_indices(block: Block, outer: Mapping[object, Value]) -> Iterator[tuple[Value, Value]]:
    """Each with the first that equals it. Backends tell by identity whether two accesses reach the same cells."""
    known = dict(outer)
    for node in block:
        if isinstance(node, ir.Index) and (first := known.setdefault((node.axis, node.part), node)) is not node:
            yield node, first
        for inner in ir.blocks(node):
            yield from _repeated_indices(inner, known)


def prelude_of(grid: Grid) -> Block:
    """The host's constants and arithmetic that it needs.

    An integer that the host makes from floats, such as the size of scratch, is an argument. A device might round it
    another way, and a launcher could not plan with it.
    """
    own, found = defined([grid]), dict[Value, None]()

    def visit(values: Iterable[Value | None]) -> None:
        for value in values:
            if isinstance(value, ir.Map) and value.dtype.is_integer and value.args[-1].dtype.is_float:
                continue
            if isinstance(value, ir.Const | ir.Map) and value not in own and value not in found:
                visit(ir.inputs(value))
                found[value] = None

    visit(read([grid]))
    visit(axis.extent for node in ir.nodes_of([grid], Value) for axis in node.axes)
    visit(node.axis.extent for node in ir.nodes_of([grid], ir.Index))
    visit(extent for node in ir.accesses([grid]) for extent in node.memory.extents)
    return tuple(found)


def _without_needless_clears(block: Block) -> Block:
    rests = {step: block[place + 1 :] for place, step in enumerate(block) if isinstance(step, ir.Clear)}
    return without(block, lambda step: step in rests and analysis.is_assigned(rests[step], step.memory))
