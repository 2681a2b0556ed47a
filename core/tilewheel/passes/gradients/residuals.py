"""Chooses what a forward kernel saves for its backward, and has the backward read that in place of working it out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.ir import Block, Builder, GlobalOperand, Launch, Map, Memory, Mode, Node, Value
from tilewheel.passes.gradients.cells import Cells, find_cells, indices_of
from tilewheel.passes.gradients.draft import RECALL, Add, Stepped, loaded, recall
from tilewheel.passes.gradients.tilings import with_agreed_tiles
from tilewheel.passes.simplify import hoist_uniform
from tilewheel.passes.steps import map_programs

_LONG = 256
"""A reduction over a fixed axis is worth saving from this length on."""


def with_residuals(forward: ir.Sequence, is_wanted: Callable[[GlobalOperand], bool]) -> ir.Sequence:
    """With another output for each wanted value or scratch that is small beside the work to find it again."""
    return _Saver(map_programs(forward, with_agreed_tiles), is_wanted).run()


class _Saver:
    def __init__(self, forward: ir.Sequence, is_wanted: Callable[[GlobalOperand], bool]) -> None:
        self.forward, self.is_wanted = forward, is_wanted
        self.names = {*forward.variant, *(each.name for each in (*forward.scalars, *forward.dims))}
        self.names |= {each.name for each in forward.operands}
        self.saved: list[GlobalOperand] = []
        self.spellings = {
            e: s for each in forward.operands[::-1] for e, s in zip(each.extents, each.shape, strict=True)
        }

    def run(self) -> ir.Sequence:
        steps = [self.launch(step) if isinstance(step, Launch) else step for step in self.forward.body]
        kept = {step.memory: self.scratch(step.memory) for step in steps if isinstance(step, ir.Allocate)}
        kept = {scratch: operand for scratch, operand in kept.items() if operand}

        def rule(step: Node, _: Node) -> Sequence[Node] | None:
            if isinstance(step, Launch):
                return [replace(step, operands=ir.Clone(kept)(step.operands))]
            if isinstance(step, ir.Allocate | ir.Clear) and step.memory in kept:
                return [ir.Clone(kept).node(step)] if isinstance(step, ir.Clear) else []
            return None

        operands = (*self.forward.operands, *self.saved)
        return replace(self.forward, operands=operands, body=ir.rewrite_block(tuple(steps), rule))

    def operand(self, like: Value | Memory, extents: Sequence[Value]) -> GlobalOperand | None:
        stem = f"saved_{like.name or 'value'}"
        names = (f"{stem}_{count}" if count > 1 else stem for count in itertools.count(1))
        self.names.add(name := next(name for name in names if name not in self.names))
        shape = tuple(self.spellings.get(extent, ir.constant(extent) or 0) for extent in extents)
        made = GlobalOperand(name, like.dtype, Mode.OUT, shape, tuple(extents), like.location)
        self.saved += [made] * self.is_wanted(made)
        return made if made in self.saved else None

    def scratch(self, memory: Memory) -> GlobalOperand | None:
        """That which is read, and is far smaller than an operand or filled by dots."""

        def rank(each: Memory) -> int:
            return sum(not isinstance(extent, ir.Const) for extent in each.extents)

        if memory.is_room or not all(each in self.spellings or isinstance(each, ir.Const) for each in memory.extents):
            return None
        users = [step for step in ir.nodes_of(self.forward.body, Launch) if memory in step.operands]
        uses = [(step.program, step.program.operands[step.operands.index(memory)]) for step in users]
        if not any(own in loaded([program.grid]) for program, own in uses):
            return None
        is_costly = any(ir.nodes_of(program, ir.Dot) for program, own in uses if own.mode is not Mode.IN)
        is_small = rank(memory) < max(map(rank, self.forward.operands))
        return self.operand(memory, memory.extents) if is_costly or is_small else None

    def launch(self, step: Launch) -> Launch:
        program, users = step.program, ir.users(step.program)
        pairs = [pair for pair in zip(program.operands, step.operands, strict=True) if pair[1] in self.forward.operands]
        hosts = {e: h for own, given in pairs[::-1] for e, h in zip(own.extents, given.extents, strict=True)}
        dependence, added = analysis.Dependence(program.grid.body), dict[GlobalOperand, GlobalOperand]()
        spans = [dependence.of(access.indices) for own, _ in pairs for access in ir.accesses(program, own)]

        def cells_for(value: Value, levels: Sequence[Stepped], block: Block) -> Cells | None:
            stores = (node for node in block if isinstance(node, ir.Store) and node.memory.mode is Mode.OUT)
            # Instances never assign one cell, but the steps of a loop may.
            stepped = set(map(ir.level_variable, levels[len(program.grid.levels) :]))
            witnesses = (store for store in stores if dependence.of(store.indices).issuperset(stepped))
            cells = find_cells(value.axes, levels, lambda bound: bound if bound in hosts else None, witnesses)
            # It is to be no larger than an operand.
            return cells if cells is not None and any(span.issuperset(cells) for span in spans) else None

        def visit(block: Block, levels: tuple[Stepped, ...]) -> Iterator[Node]:
            for node in block:
                inner = (*levels, *(each for each in ir.levels(node) if isinstance(each, Stepped)))
                if isinstance(node, ir.If) or (isinstance(node, ir.Loop) and inner != levels and not node.carries):
                    node = ir.map_blocks(node, lambda body, inner=inner: tuple(visit(body, inner)))  # type: ignore[misc]
                yield node
                for value in _costly(node, users):
                    cells = cells_for(value, levels, block)
                    if cells is not None and (made := self.operand(value, [hosts[e] for e in cells.values()])):
                        added[own := replace(made, extents=tuple(cells.values()))] = made
                        new = Builder(node.location)
                        new.store(own, indices_of(new, cells), value)
                        yield from new.nodes

        grid = replace(program.grid, body=tuple(visit(program.grid.body, program.grid.levels)))
        program = hoist_uniform(replace(program, operands=(*program.operands, *added), grid=grid))
        return replace(step, program=program, operands=(*step.operands, *added.values())) if added else step


def _costly(node: Node, users: Mapping[Value, list[Node]]) -> Iterator[Value]:
    """The results of loops and of long reductions, but for those that must agree to the bit with their sources."""

    def is_compared(value: Value) -> bool:
        for user in (user for user in users[value] if isinstance(user, Map)):
            is_test = user.dtype is ir.boolean and not any(isinstance(arg, ir.Const) for arg in user.args)
            if is_test or (user.op in ("cast", "broadcast") and is_compared(user)):
                return True
        return False

    if isinstance(node, ir.Reduce | ir.Dot):
        over = node.over if isinstance(node, ir.Reduce) else (node.over,)
        # Elsewhere the product might be fused into the subtraction of its own maximum, which would then not give 0.
        is_of_product = isinstance(node, ir.Reduce) and node.op == "max" and _is(node.source, "mul")
        if is_of_product or not any(axis.extent and (axis.size or _LONG) >= _LONG for axis in over):
            return
    elif not isinstance(node, ir.Loop):
        return
    yield from (value for value in ir.results(node) if not (value.dtype.is_float and is_compared(value)))


def recalling(block: Block, saved: Mapping[Memory, Memory]) -> Block:
    """What the block stores to these memories, it recalls from those that they map to, for all later users."""
    copy = ir.Clone()

    def visit(block: Block) -> Block:
        nodes: list[Node] = []
        for node in block:
            if isinstance(node, ir.Region):
                nodes.append(ir.substitute(ir.map_blocks(node, visit), copy.copies))
            elif not (isinstance(node, ir.Store) and node.memory in saved):
                nodes.append(copy.node(node))
            # The gradient of an extreme goes to where its source equals it, so both must be of one run.
            elif not (isinstance(node.value, ir.Reduce) and node.value.op in ("max", "min")):
                new, value = Builder(node.location), copy(node.value)
                fill = new.const(0, node.memory.dtype) if node.padded else None
                copy.copies[node.value] = recall(
                    new, value, new.load(saved[node.memory], *copy(node.indices), fill=fill)
                )
                nodes += new.nodes
        return tuple(nodes)

    return visit(block)


def recalling_outputs(block: Block, outputs: Mapping[Memory, Memory]) -> Block:
    """Where an output is the quotient of what a loop or a dot made, its derivative reads the output and not that."""
    users = ir.users(block)

    def rule(store: Node, _: Node) -> Sequence[Node] | None:
        if not (isinstance(store, ir.Store) and store.memory in outputs) or isinstance(store, Add) or store.padded:
            return None
        new, value = Builder(store.location), store.value
        # Where a `where` does not take it, it has no gradient and may be anything.
        while len(users[value]) == 1 and isinstance(value, Map) and value.op in ("cast", "where"):
            if value.dtype.bits < 16 or not value.dtype.is_float:
                return None
            value = next((arg for arg in value.args[-2:] if not isinstance(arg, ir.Const)), value.args[-1])
        is_whole = value.axes == ir.union_axes(store.indices)
        if not (is_whole and len(users[value]) == 1 and isinstance(value, Map) and value.op in ("div", "mul")):
            return None
        for total, other in (value.args, value.args[::-1])[: 1 + (value.op == "mul")]:
            if total.axes != value.axes or not (isinstance(total, ir.Variable | ir.Dot) or _is(total, RECALL)):
                continue
            if value.op == "div":
                recall(new, value, new.load(outputs[store.memory], *store.indices))
            elif _is(other, "div") and isinstance(ir.inputs(other)[0], ir.Const) and len(users[total]) == 1:
                recall(new, total, new.load(outputs[store.memory], *store.indices).to(total.dtype) / other)
        return [*new.nodes, store]

    return ir.rewrite_block(block, rule)


def _is(node: Node, op: str) -> bool:
    return isinstance(node, Map) and node.op == op
