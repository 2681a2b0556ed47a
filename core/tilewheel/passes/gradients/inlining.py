"""Writes a forward kernel's launches as grids over the host's own memories and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Block, Builder, Memory, Mode, Node, Value
from tilewheel.passes.expand import expand_operations, expand_scaled_dots
from tilewheel.passes.gradients.derivatives import FLAT, PARTIALS
from tilewheel.passes.gradients.draft import Add, refuse, without
from tilewheel.passes.simplify import without_dead_code


def _made_of(values: tuple[Value, ...]) -> Block:
    return tuple(node for value in values for node in (*_made_of(ir.inputs(value)), value))


class Inlined:
    """`host` gets all scratch and the scalars that no loop changes, so that any copy of `steps` shares them."""

    def __init__(self, forward: ir.Sequence) -> None:
        self.host, self._steps = Builder(forward.location), Builder(forward.location)
        self._fixed: set[Value] = {*forward.dims, *forward.scalars}
        self._varying: set[Value] = set()
        self._copy = copy = ir.Clone()
        self.operands: dict[str, ir.GlobalOperand] = {}
        self.written: dict[str, Memory] = {}
        """The scratch that stands for each operand that is written."""
        for operand in forward.operands:
            # The host's steps may have no use for an extent, and then lack it.
            self._scalars(_made_of(operand.extents), copy)
            self.operands[operand.name] = own = copy(operand)
            if operand.mode is not Mode.IN:
                copy.copies[operand] = self.written[operand.name] = self.scratch(own.name, own.dtype, own)
        self.steps = self._block(forward.body)
        self.memories = [step.memory for step in ir.nodes_of(self.host.nodes, ir.Allocate)]

    def scratch(self, name: str, dtype: ir.DType, like: Memory) -> ir.Scratch:
        memory = ir.Scratch(name, dtype, Mode.INOUT, like.shape, like.extents, like.location, is_room=like.is_room)
        self.host.emit(ir.Allocate(memory, location=like.location))
        return memory

    def _scalars(self, block: Block, copy: ir.Clone) -> list[Node]:
        """Makes each once, so that equal extents stay one value. Gives those that only a device can work out."""
        others = []
        for node in block:
            if isinstance(node, ir.Const):
                self._fixed.add(copy.copies.setdefault(node, self.host.const(node.value, node.dtype)))
            elif isinstance(node, ir.Map):
                args = copy(node.args)
                if not (analysis.is_host_operation(node) and (self._fixed | self._varying).issuperset(args)):
                    others.append(copy.node(node))
                    continue
                new, known = (self.host, self._fixed) if self._fixed.issuperset(args) else (self._steps, self._varying)
                known.add(copy.copies.setdefault(node, new.map(node.op, *args, dtype=node.dtype)))
        return others

    def _block(self, block: Block) -> Block:
        with self._steps.inside() as scope:
            for step in block:
                self._take(step)
        return tuple(scope.nodes)

    def _take(self, step: Node) -> None:
        copy = self._copy
        if isinstance(step, ir.Launch):
            self._launch(step)
        elif isinstance(step, Value):
            self._scalars((step,), copy)
        elif isinstance(step, ir.Allocate):
            own = copy(step.memory)
            if not self._fixed.issuperset(own.extents):
                raise refuse(step, "scratch whose size changes in a loop", "bound the grid by extents alone")
            copy.copies[step.memory] = self.scratch(own.name, own.dtype, own)
        elif isinstance(step, ir.Region):
            self._varying.update(ir.bound_inside(step), ir.results(step))
            self._steps.emit(ir.substitute(ir.map_blocks(step, self._block), copy.copies))
        else:
            self._steps.emit(copy.node(step))

    def _launch(self, step: ir.Launch) -> None:
        program = expand_operations(expand_scaled_dots(step.program), (*PARTIALS, *FLAT))

        def marked(node: Node, _: Node) -> Sequence[Node] | None:
            if isinstance(node, ir.Store) and node.memory.mode.adds:
                return [Add(node.memory, node.indices, node.value, node.padded, location=node.location)]
            return None

        own, given = (*program.operands, *program.dims, *program.scalars), (*step.operands, *ir.inputs(step))
        copy = ir.Clone(dict(zip(own, self._copy(given), strict=True)))
        first, grid = self._scalars(program.prelude, copy), copy.node(ir.rewrite(program, marked).grid)
        assert isinstance(grid, ir.Grid)
        self._steps.nodes.extend(
            ir.Clear(copy(each), location=step.location) for each in ir.exclusive_operands(program)
        )
        body = without((*first, *grid.body), lambda node: isinstance(node, ir.Print | ir.Check))
        self._steps.emit(replace(grid, body=without_dead_code(body)))
