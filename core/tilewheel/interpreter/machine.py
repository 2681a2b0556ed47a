"""Runs a program on NumPy arrays, one instance after another."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace

import numpy as np

from tilewheel import analysis, ir
from tilewheel.errors import KernelError
from tilewheel.interpreter import debugger, tiles
from tilewheel.interpreter.memory import Cells, Storage
from tilewheel.ir import Array, Axis, Value

DEFAULT_TILE = 32
ERRORS = {"IndexError": IndexError, "ValueError": ValueError}

Steps = Generator[tuple[ir.Subgroup, list[Array]], Array, None]
"""A thread, which stops at each subgroup operation with its arguments and is sent the result."""


def run(
    program: ir.Program,
    operands: Mapping[str, Array],
    extents: Mapping[str, int],
    scalars: Mapping[str, ir.Number],
    *,
    strict: bool = True,
    tile: int | None = None,
) -> None:
    """Runs `program` in place on checked arguments.

    Args:
        strict: Raise on races and on indices out of range. Otherwise read 0 and drop writes there.
        tile: The size of the tiles whose size the kernel leaves open.
    """
    storage = {memory: Storage(memory, operands[memory.name], strict) for memory in program.operands}
    with np.errstate(all="ignore"):
        launch(program, storage, argument_values(program, extents, scalars), strict, tile or DEFAULT_TILE)


def argument_values(
    taker: ir.Program | ir.Sequence, extents: Mapping[str, int], scalars: Mapping[str, ir.Number]
) -> dict[Value, Array]:
    values: dict[Value, Array] = {dim: np.asarray(extents[dim.name], np.int32) for dim in taker.dims}
    return values | {scalar: np.asarray(scalars[scalar.name]).astype(scalar.dtype.numpy) for scalar in taker.scalars}


def launch(
    program: ir.Program,
    storage: Mapping[ir.GlobalOperand, Storage],
    values: dict[Value, Array],
    strict: bool,
    tile: int,
) -> None:
    dependent = analysis.data_dependent(program)
    may_repeat = {node for node in ir.accesses(program) if not dependent.isdisjoint(node.indices)}
    state = State(values, {}, dict(storage.items()), may_repeat, tile)
    state.finish(program.prelude)
    levels = program.grid.levels
    for instance, steps in enumerate(itertools.product(*map(state.steps, levels))):
        state.instance = instance
        for level, step in zip(levels, steps, strict=True):
            state.enter(level, step)
        for memory in program.shared:
            array = np.zeros([int(values[extent]) for extent in memory.extents], memory.dtype.numpy)
            state.storage[memory] = Storage(memory, array, strict, np.zeros(array.size, bool))
        state.finish(program.grid.body)


@dataclass
class State:
    values: MutableMapping[Value, Array]
    spans: dict[Axis, range]
    storage: dict[ir.Memory, Storage]
    may_repeat: set[ir.Load | ir.Store | ir.Atomic]
    """Accesses at indices that come from memory, which the language allows to collide."""
    tile: int
    instance: int = 0
    thread: int | None = None

    def span(self, axis: Axis) -> range:
        return self.spans[axis] if axis.extent is None else range(int(self.values[axis.extent]))

    def shape(self, axes: tuple[Axis, ...]) -> tuple[int, ...]:
        return tuple(len(self.span(axis)) for axis in axes)

    def aligned(self, values: tuple[Value, ...], axes: tuple[Axis, ...]) -> list[Array]:
        return [tiles.align(self.values[value], value.axes, axes) for value in values]

    def steps(self, level: ir.Tiles | ir.Range) -> Iterator[range]:
        """Each step of a level, as the indices that it covers."""
        start, stop, *step = (int(self.values[bound]) for bound in ir.bounds(level))
        if isinstance(level, ir.Tiles):
            size = level.axis.size or self.tile
            return (range(first, min(first + size, stop)) for first in range(start, stop, size))
        return (range(index, index + 1) for index in (range(start, stop, *step) if step[0] else ()))

    def enter(self, level: ir.Tiles | ir.Range, step: range) -> None:
        if isinstance(level, ir.Tiles):
            self.spans[level.axis] = step
        else:
            self.values[level.counter] = np.asarray(step.start, level.counter.dtype.numpy)

    def finish(self, block: ir.Block) -> None:
        """Runs a block that holds no subgroup operation outside a `threads` loop."""
        for _ in self.block(block):
            raise AssertionError("the verifier keeps subgroup operations inside threads")

    def block(self, block: ir.Block) -> Steps:
        for node in block:
            match node:
                case ir.Loop(ir.Threads() as level):
                    self.threads(level, node.body)
                case ir.Loop():
                    yield from self.loop(node)
                case ir.If(condition, then, otherwise, merges):
                    taken = bool(self.values[condition])
                    yield from self.block(then if taken else otherwise)
                    self.values.update({m.result: self.values[m.then if taken else m.otherwise] for m in merges})
                case ir.Subgroup("lane"):
                    self.values[node] = np.asarray((self.thread or 0) % ir.SUBGROUP_SIZE, np.int32)
                case ir.Subgroup(_, args):
                    self.values[node] = yield node, self.aligned(args, ())
                case ir.Store():
                    self.store(node)
                case ir.Check(condition, message, error):
                    if not self.values[condition].all():
                        raise ERRORS[error](f"{node.location}: {message}")
                case ir.Breakpoint():
                    memories = {memory.name: storage.array for memory, storage in self.storage.items()}
                    debugger.stop(node, [self.values[arg] for arg in node.args], memories)
                case ir.Print():
                    self.print(node)
                case ir.Value():
                    result = self.compute(node)
                    self.values[node] = np.broadcast_to(result, self.shape(node.axes)) if node.axes else result
                case _:
                    self.step(node)

    def step(self, node: ir.Node) -> None:
        """A fence orders nothing here. The host has other steps."""

    def loop(self, node: ir.Loop) -> Steps:
        level, values = node.over, self.values
        values.update({carry.inside: values[carry.initial] for carry in node.carries})
        assert not isinstance(level, ir.Threads)
        for step in itertools.repeat(range(0)) if isinstance(level, ir.While) else self.steps(level):
            if not isinstance(level, ir.While):
                self.enter(level, step)
            elif not values[level.condition]:
                break
            yield from self.block(node.body)
            values.update({carry.inside: values[carry.update] for carry in node.carries})
        values.update({carry.result: values[carry.inside] for carry in node.carries})

    def threads(self, level: ir.Threads, body: ir.Block) -> None:
        for first in range(0, level.count, ir.SUBGROUP_SIZE):
            group = [
                replace(self, thread=t, values=ChainMap({level.counter: np.asarray(t, np.int32)}, self.values)).block(
                    body
                )
                for t in range(first, min(first + ir.SUBGROUP_SIZE, level.count))
            ]
            waiting = [request for thread in group if (request := next(thread, None))]
            while waiting:
                node = waiting[0][0]
                if sum(other is node for other, _ in waiting) < ir.SUBGROUP_SIZE:
                    raise KernelError(
                        f"only some of a group's {ir.SUBGROUP_SIZE} threads arrive at subgroup.{node.op}",
                        node.location,
                        "move it out of branches and loops that differ within a group, and run whole groups",
                    )
                results = tiles.exchange(node, [args for _, args in waiting])
                waiting = [request for pair in zip(group, results, strict=True) if (request := _resume(*pair))]
        for storage in self.storage.values():
            storage.barrier()

    def compute(self, node: Value) -> Array:
        values = self.values
        match node:
            case ir.Const(number):
                return np.asarray(number, node.dtype.numpy)
            case ir.Index(axis, part):
                span = self.span(axis)
                return np.asarray(
                    np.arange(span.start, span.stop) if part == "lanes" else getattr(span, part), np.int32
                )
            case ir.Map(op, args):
                return ir.apply(op, node.dtype, self.aligned(args, node.axes))
            case ir.Reduce(_, source, over):
                return tiles.reduce(node, values[source], self.span(over[0]).start)
            case ir.Scan(source):
                return tiles.scan(node, values[source])
            case ir.Fold(_, args):
                axes = ir.union_axes(args)
                return tiles.fold(node, self.aligned(args, axes), self.shape(axes))
            case ir.Take(source, _, position):
                return tiles.take(node, values[source], self.aligned((position,), node.axes)[0], self.shape(node.axes))
            case ir.Sort(keys, _, ranks):
                return tiles.sort(node, values[keys], len(self.span(ranks)))
            case ir.Dot(left, right, _, addend, scales):
                sides = values[left], values[right]
                return tiles.dot(node, sides, [values[scale] for scale in scales], values[addend] if addend else None)
            case ir.Load():
                return self.load(node)
        assert isinstance(node, ir.Atomic)
        return self.atomic(node)

    def locate(self, node: ir.Load | ir.Store | ir.Atomic) -> tuple[Storage, Cells]:
        axes, storage = ir.union_axes(node.indices), self.storage[node.memory]
        padded = node.fill is not None if isinstance(node, ir.Load) else node.padded
        return storage, storage.locate(self.aligned(node.indices, axes), self.shape(axes), padded, node.location)

    def lanes(self, value: Value, node: ir.Store | ir.Atomic, cells: Cells) -> Array:
        """`value` at the positions of an access that are in range."""
        (aligned,) = self.aligned((value,), ir.union_axes(node.indices))
        return np.asarray(np.broadcast_to(aligned, cells.inside.shape)[cells.inside])

    def load(self, node: ir.Load) -> Array:
        storage, cells = self.locate(node)
        if node not in self.may_repeat:
            storage.note_read(cells, self.instance, self.thread, node.location)
        storage.require_written(cells, node.location)
        result = np.full(cells.inside.shape, self.values[node.fill] if node.fill else 0, node.dtype.numpy)
        result[cells.inside] = storage.array[cells.coordinates]
        return result

    def store(self, node: ir.Store) -> None:
        storage, cells = self.locate(node)
        if node not in self.may_repeat:
            storage.note_write(cells, self.instance, self.thread, node.location)
        if node.memory.mode.adds:
            storage.require_written(cells, node.location)
        storage.mark_written(cells)
        if node.memory.mode.adds:
            np.add.at(storage.array, cells.coordinates, self.lanes(node.value, node, cells))
        else:
            storage.array[cells.coordinates] = self.lanes(node.value, node, cells)

    def atomic(self, node: ir.Atomic) -> Array:
        storage, cells = self.locate(node)
        if node.op != "store":
            storage.require_written(cells, node.location)
        storage.mark_written(cells)
        combine, olds = ir.ATOMICS[node.op].combine, []
        args = [self.lanes(arg, node, cells) for arg in node.args]
        for lane, cell in enumerate(zip(*cells.coordinates, strict=True)):
            olds.append(old := storage.array[cell])
            if combine:
                storage.array[cell] = ir.apply(combine, node.dtype, [old, args[0][lane]])
            elif args and (node.op != "cas" or old.tobytes() == args[0][lane].tobytes()):
                storage.array[cell] = args[-1][lane]
        result = np.zeros(cells.inside.shape, node.dtype.numpy)
        result[cells.inside] = olds
        return result

    def print(self, node: ir.Print) -> None:
        axes = ir.union_axes(node.args)
        args = [np.broadcast_to(arg, self.shape(axes)) for arg in self.aligned(node.args, axes)]
        args = [
            arg.view(f"u{arg.itemsize}") if spec[-1] == "x" else arg
            for arg, spec in zip(args, node.formats, strict=True)
        ]
        for position in np.ndindex(self.shape(axes)):
            fields = [f"%{spec}" % arg[position].item() for arg, spec in zip(args, node.formats, strict=True)]
            print("".join(text + field for text, field in zip(node.texts, [*fields, ""], strict=True)))


def _resume(thread: Steps, result: Array) -> tuple[ir.Subgroup, list[Array]] | None:
    try:
        return thread.send(result)
    except StopIteration:
        return None
