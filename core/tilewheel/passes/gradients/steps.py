"""The backward kernel's steps: those of the forward that later ones read, and then the backward of each, last first.

Memory that is written again is copied before a step reads it. A loop or a branch around grids is run again from a copy
of what it writes, so the same holds inside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewheel import ir
from tilewheel.ir import Block, Builder, Grid, Memory, Node, Value
from tilewheel.passes.gradients.activity import find_active
from tilewheel.passes.gradients.checkpoints import Rewinder, State, root, spans_in
from tilewheel.passes.gradients.draft import (
    Add,
    allocate,
    changed,
    copy_memory,
    loaded,
    recall,
    refuse,
    resolved,
    without,
)
from tilewheel.passes.gradients.inlining import Inlined
from tilewheel.passes.gradients.overlap import Overlap
from tilewheel.passes.gradients.residuals import recalling, recalling_outputs
from tilewheel.passes.gradients.reverse import Reverser, is_ordered
from tilewheel.passes.gradients.shifts import without_shifts
from tilewheel.passes.gradients.tapes import Tapes

_TAPED_TILE = 32
"""The size that open tiles get in a grid that needs a tape."""

Copies = Mapping[Memory, Memory]


@dataclass(frozen=True)
class Interface:
    """The backward kernel's operands, by the forward's memories."""

    given: Copies
    """The gradients that it takes."""
    wanted: Collection[Memory]
    before: Copies
    """What InOut operands held before the call."""
    after: Copies
    """What outputs and saved scratch held after it."""
    residuals: Collection[Memory]
    """Those of `after` that only hold values for the backward."""


class Deriver:
    """`finish` puts the steps for a reversed grid into the host's block."""

    def __init__(
        self, forward: Inlined, dims: Sequence[Value], interface: Interface, finish: Callable[[Grid], object]
    ) -> None:
        self.forward, self.host, self.interface, self.finish = forward, forward.host, interface, finish
        self.pristine = dict(interface.before)
        """The InOut operands that nothing has written so far."""

        def normalised(step: Node, _: Node) -> Sequence[Node] | None:
            if not isinstance(step, Grid):
                return None
            return [replace(step, body=without_shifts(step.body, interface.residuals))]

        self.steps = ir.rewrite_block(forward.steps, normalised)
        self.refuse_atomic_results()
        active = find_active(self.steps, interface.wanted, interface.given)
        used = dict.fromkeys([*interface.given, *(node.memory for node in ir.accesses(self.steps))])
        self.active = [memory for memory in used if memory in active]
        overlap = Overlap(self.steps, dims)
        self.overwritten = {memory for memory in overlap.sites if self.is_overwritten(memory, overlap)}
        self.gradients: dict[Memory, Memory] = {}

    def refuse_atomic_results(self) -> None:
        users = ir.users(self.steps)
        for node in ir.nodes_of(self.steps, ir.Atomic):
            if users[node] and not node.memory.is_room:
                raise refuse(node, f"an atomic_{node.op} whose result is used")

    def is_first_touch(self, clear: ir.Clear) -> bool:
        before = self.steps[: self.steps.index(clear)] if clear in self.steps else self.steps
        return clear.memory not in changed(before) | self.interface.before.keys()

    def is_overwritten(self, memory: Memory, overlap: Overlap) -> bool:
        """Whether a cell may hold one value with a gradient and then another, or an instance reads what it wrote."""
        sites, grids = overlap.sites[memory], ir.nodes_of(self.steps, Grid)
        if memory.is_room or any(memory in loaded([grid]) & ir.written([grid]) for grid in grids):
            return True
        assigning = [node for node in sites if not isinstance(node, Add | ir.Atomic)]
        # Instances that assign one cell race, unless its index is loaded, and then either may win.
        is_once = len(assigning) == len(sites) and overlap.is_once(memory, ignored=Grid)
        return bool(assigning) and (memory in self.interface.before or not is_once)

    def run(self) -> Copies:
        """Gives the memory that ends with each gradient."""
        host, interface = self.host, self.interface
        cleared = [each for each in ir.nodes_of(self.steps, ir.Clear) if not self.is_first_touch(each)]
        busy = loaded(self.steps) | self.overwritten | {*interface.wanted, *(each.memory for each in cleared)}
        for memory in self.active:
            name, dtype, given = f"grad_{memory.name}", ir.widen(memory.dtype), interface.given.get(memory)
            if given and memory not in busy:
                self.gradients[memory] = given
            elif isinstance(memory, ir.Shared):
                self.gradients[memory] = replace(memory, name=name, dtype=dtype)
            else:
                self.gradients[memory] = own = self.forward.scratch(name, dtype, memory)
                copy_memory(host, given, own) if given else host.emit(ir.Clear(own, location=own.location))
        # Scratch too, since a copy reads the cells that the forward leaves unwritten.
        for memory in (each for each in self.forward.memories if not each.is_room):
            before = interface.before.get(memory)
            copy_memory(host, before, memory) if before else host.emit(ir.Clear(memory, location=memory.location))
        self.differentiate(self.steps, interface.after)
        return self.gradients

    def differentiate(self, block: Block, final: Copies) -> None:
        """`final` has what memories hold at the end of the block."""
        undoing: list[Callable[[], object]] = []
        for place, step in enumerate(block):
            self.host.location = step.location
            later, written = changed(block[place:]), changed([step])
            if not written:
                self.host.emit(step)
                continue
            copies = {memory: copy for memory, copy in final.items() if memory not in later}
            is_read = not written.isdisjoint(loaded(block[place + 1 :]))
            if isinstance(step, ir.Clear):
                self.host.emit(step)
                if step.memory in self.gradients and not self.is_first_touch(step):
                    undoing.append(functools.partial(self.host.emit, replace(step, memory=self.gradients[step.memory])))
            elif isinstance(step, Grid):
                undoing.append(self.phase(step, later, copies, is_read))
            else:
                assert isinstance(step, ir.Loop | ir.If)
                undoing.append(self.region(step, later, copies, is_read))
            self.pristine = {memory: copy for memory, copy in self.pristine.items() if memory not in written}
        for undo in reversed(undoing):
            undo()

    def snapshot(self, memory: Memory) -> Memory:
        if memory in self.pristine:
            return self.pristine[memory]
        copy_memory(self.host, memory, kept := allocate(self.host, f"{memory.name}_was", memory.dtype, memory.extents))
        return kept

    def phase(self, grid: Grid, later: Collection[Memory], copies: Copies, is_read: bool) -> Callable[[], None]:
        active = find_active((grid,), self.active, self.active)
        loops = ir.nodes_of([grid], ir.Loop)
        if _reads_own_writes(grid) or any(is_ordered(loop, active, self.overwritten) for loop in loops):
            sizes = {axis: replace(axis, size=axis.size or _TAPED_TILE) for axis in ir.tile_levels([grid])}
            (grid,) = ir.nodes_of(ir.Clone(sizes).block([grid]), Grid)
        tapes, own_writes = Tapes(self.host, grid), _reads_own_writes(grid)
        copies, logs = {**self.pristine, **copies}, dict[Memory, Memory]()

        def rule(load: Node, original: Node) -> Sequence[Node] | None:
            if not isinstance(load, ir.Load) or load.memory.is_room:
                return None
            new = Builder(load.location)
            if original in own_writes:
                tape = tapes.log(new, load, own_writes[original])
                logs[tape] = tape
                return [load, *new.giving(load)]
            if load.memory in later and load.memory not in copies:
                copies[load.memory] = self.snapshot(load.memory)
            if load.memory not in copies:
                return None
            return [load, *new.giving(recall(new, load, new.load(copies[load.memory], *load.indices, fill=load.fill)))]

        body = ir.rewrite_block(grid.body, rule)
        if is_read or logs:
            self.host.emit(ir.Clone().node(replace(grid, body=resolved(body))))
        saved = {memory: self.interface.after[memory] for memory in self.interface.residuals}
        outputs = {m: copy for m, copy in self.interface.after.items() if m not in self.overwritten and m not in saved}
        body = recalling_outputs(recalling(body, logs | saved), outputs)
        return functools.partial(self.undo_phase, replace(grid, body=body))

    def undo_phase(self, grid: Grid) -> None:
        if ir.written([grid]).isdisjoint(self.active):
            return
        new, touched = Builder(grid.location), {node.memory for node in ir.accesses([grid])}
        for room in (self.gradients[each] for each in self.active if each in touched and isinstance(each, ir.Shared)):
            sizes = enumerate(room.extents, -len(room.extents))
            new.store(room, [new.index(ir.Axis("cell", place, ir.constant(size), size)) for place, size in sizes], 0)
        active = find_active((grid,), self.active, self.active)
        Reverser(new, active, self.gradients, self.overwritten, Tapes(self.host, grid)).run(grid.body)
        self.finish(replace(grid, body=tuple(new.nodes)))

    def region(
        self, region: ir.Loop | ir.If, later: Collection[Memory], copies: Copies, is_read: bool
    ) -> Callable[[], None]:
        host, written = self.host, changed([region])
        touched = dict.fromkeys(node.memory for node in ir.accesses([region]) if not isinstance(node.memory, ir.Shared))
        read = [memory for memory in touched if memory in loaded([region]) and not memory.is_room]
        state = {memory: self.snapshot(memory) for memory in read if memory in written}
        copies = {**copies, **{m: self.snapshot(m) for m in read if m in later and m not in written}}
        (pure,) = without((region,), lambda node: isinstance(node, Grid | ir.Clear | ir.Require))
        host.emit(_reading(region if is_read else pure, copies))

        def arm(block: Block) -> None:
            self.differentiate(ir.Clone().block(block), copies)

        def undo() -> None:
            if written.isdisjoint(self.active):
                return
            for memory, kept in state.items():
                copy_memory(host, kept, memory)
            if isinstance(region, ir.If):
                host.branch(region.condition, lambda: arm(region.then), lambda: arm(region.otherwise))
                return

            def step(given: Mapping[Any, Any], _: State) -> State:
                self.differentiate(ir.Clone(given).block(region.body), copies)
                return ()

            assert isinstance(pure, ir.Loop)
            rewinder = Rewinder(host, _reading(region, copies), pure)
            count = rewinder.count()
            width = root(host, count, 2)
            sizes = (width, host.value(spans_in(count, width))), (host.const(1), width)
            rewinder.run(count, [(size, _Copied(host, state, slots)) for size, slots in sizes], (), step)

        return undo


def _reading(region: Any, copies: Copies) -> Any:
    """With its loads from the copies, and its own variables as they are."""
    own = (*ir.results(region), *ir.bound_inside(region))
    return ir.Clone({**copies, **{each: each for each in own}}).node(region)


class _Copied:
    """Checkpoints of the memories that a loop of the host both reads and writes."""

    def __init__(self, host: Builder, memories: Collection[Memory], slots: Value) -> None:
        self._host = host
        self._kept = {
            each: allocate(host, f"{each.name}_steps", each.dtype, (slots, *each.extents)) for each in memories
        }

    def save(self, slot: Value, state: State) -> None:
        for memory, kept in self._kept.items():
            copy_memory(self._host, memory, kept, slot)

    def restore(self, slot: Value) -> None:
        for memory, kept in self._kept.items():
            copy_memory(self._host, kept, memory, slot)


def _reads_own_writes(grid: Grid) -> dict[Node, list[ir.Loop]]:
    """The loads that may follow a write of their instance to the same memory, each with the loops around it."""
    found, written = {}, set[Memory]()
    for node, around in ir.walk_nested(grid.body):
        loops = [each for each in around if isinstance(each, ir.Loop)]
        if isinstance(node, ir.Store | ir.Atomic):
            written.add(node.memory)
        elif isinstance(node, ir.Load) and not node.memory.is_room:
            is_threads = any(isinstance(loop.over, ir.Threads) for loop in loops)
            if not is_threads and node.memory in written | ir.written(loops[:1]):
                found[node] = loops
    return found  # type: ignore[return-value]
