"""Turns a `range` of the grid into `tiles`, so that neighbouring instances share vectors and the sides of dots."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Node, Value

Varying = Collection[Value | ir.Axis]
"""What differs between the instances along a level."""


def widen_ranges(program: ir.Program) -> ir.Program:
    has_dots = any(isinstance(node, ir.Dot) for node in ir.walk(program))
    for level in reversed(program.grid.levels if has_dots else program.grid.levels[-1:]):
        if isinstance(level, ir.Range) and ir.constant(level.step) == 1 and level.counter.dtype is ir.i32:
            varying = ir.Dependence(program).on([level.counter])
            if not program.shared and all(_runs_in_step(node, varying) for node in ir.walk(program.grid.body)):
                exclusive = (memory for memory in program.operands if memory.mode is ir.Mode.EXCLUSIVE)
                if all(level in ir.separating_levels(program, memory) for memory in exclusive):
                    program = _Widening(program, level, varying).program()
    return program


def _runs_in_step(node: Node, varying: Varying) -> bool:
    match node:
        case ir.Atomic() | ir.Print() | ir.Fence() | ir.Loop(ir.Threads()):
            return False
        case ir.Loop(ir.While(condition)) | ir.If(condition):
            return condition not in varying
        case ir.Loop(level):
            return not any(bound in varying for bound in ir.bounds(level))
        case ir.Dot(left, right):
            return node not in varying or (left in varying) != (right in varying)
        case ir.Load(fill=fill):
            return fill not in varying
        case ir.Store(memory, indices):
            is_summed = memory.mode is ir.Mode.ACCUMULATE and memory.dtype.bits >= 32
            return is_summed or any(index in varying for index in indices)
    return True


class _Widening:
    def __init__(self, program: ir.Program, level: ir.Range, varying: Varying) -> None:
        self._program, self._level, self._varying = program, level, varying
        orders = (axis.order for node in ir.walk(program) if isinstance(node, Value) for axis in node.axes)
        self._axis = ir.Axis(level.counter.name, min(orders, default=0) - 1)
        self._wide: dict[Value, Value] = {}

    def program(self) -> ir.Program:
        grid, level, axis = self._program.grid, self._level, self._axis
        lanes = self._wide[level.counter] = ir.Index(axis, "lanes", dtype=ir.i32, axes=(axis,), location=grid.location)
        levels = tuple(ir.Tiles(axis, level.start, level.stop) if other is level else other for other in grid.levels)
        return replace(self._program, grid=replace(grid, levels=levels, body=(lanes, *self._block(grid.body))))

    def _block(self, block: ir.Block) -> list[Node]:
        out: list[Node] = []
        for node in block:
            out.append(self._node(node, out))
        return out

    def _node(self, original: Node, before: list[Node]) -> Node:
        if isinstance(original, ir.Loop):
            return self._loop(original, before)
        if isinstance(original, ir.If):
            return self._if(original)
        node = ir.substitute(original, self._wide)
        if isinstance(node, ir.Store) and not any(self._axis in index.axes for index in node.indices):
            terms, axes = self._spread(node.value, before), tuple(a for a in node.value.axes if a is not self._axis)
            total = ir.Reduce("sum", terms, (self._axis,), dtype=terms.dtype, axes=axes, location=node.location)
            before.append(total)
            return replace(node, value=total)
        if isinstance(node, Value) and isinstance(original, Value) and original in self._varying:
            if isinstance(node, ir.Dot) and node.addend:
                node = replace(node, addend=self._spread(node.addend, before))
            node = self._wide[original] = replace(node, axes=(self._axis, *node.axes))
        return node

    def _spread(self, value: Value, block: list[Node]) -> Value:
        """`value` along the new axis, made at the end of `block` if it lacks that."""
        value = self._wide.get(value, value)
        if self._axis in value.axes:
            return value
        axes = (self._axis, *value.axes)
        wide = ir.Map("broadcast", (value,), dtype=value.dtype, axes=axes, location=value.location)
        block.append(spread := replace(value, axes=axes) if isinstance(value, ir.Const) else wide)
        return spread

    def _variable(self, variable: ir.Variable) -> ir.Variable:
        wide = self._wide[variable] = replace(variable, axes=(self._axis, *variable.axes))
        return wide

    def _loop(self, loop: ir.Loop, before: list[Node]) -> ir.Loop:
        insides = {carry: self._variable(carry.inside) for carry in loop.carries if carry.inside in self._varying}
        body = self._block(loop.body)
        carries = tuple(
            ir.Carry(
                insides[c], self._spread(c.initial, before), self._spread(c.update, body), self._variable(c.result)
            )
            if c in insides
            else c
            for c in loop.carries
        )
        return replace(loop, carries=carries, body=tuple(body))

    def _if(self, node: ir.If) -> ir.If:
        then, otherwise = self._block(node.then), self._block(node.otherwise)
        merges = tuple(
            ir.Merge(self._variable(m.result), self._spread(m.then, then), self._spread(m.otherwise, otherwise))
            if m.result in self._varying
            else m
            for m in node.merges
        )
        return replace(node, then=tuple(then), otherwise=tuple(otherwise), merges=merges)
