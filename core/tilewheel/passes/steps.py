"""What passes over a whole sequence share: ways to make a launch, and to put steps in the place of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.analysis import assigned_operands, is_host_operation
from tilewheel.errors import KernelError
from tilewheel.ir import Launch, Memory, Mode, Node, Program, Value
from tilewheel.passes.simplify import simplify, without_dead_code


def map_programs(sequence: ir.Sequence, change: Callable[[Program], Program]) -> ir.Sequence:
    """For a change that keeps a program's arguments."""
    changed = functools.cache(change)
    return map_launches(sequence, lambda launch: [replace(launch, program=changed(launch.program))])


def map_launches(sequence: ir.Sequence, change: Callable[[Launch], Sequence[Node] | None]) -> ir.Sequence:
    body = ir.rewrite_block(sequence.body, lambda step, _: change(step) if isinstance(step, Launch) else None)
    return replace(sequence, body=body)


def replace_launches(sequence: ir.Sequence, change: Callable[[Launch], Sequence[Node] | None]) -> ir.Sequence:
    """For a change after which it may no longer be provable that an operand needs no clearing."""
    changed = map_launches(sequence, change)
    is_same = changed.programs == sequence.programs
    return sequence if is_same else replace(changed, assigned=assigned_operands(sequence))


def host_of(program: Program) -> tuple[ir.Builder, set[Value]]:
    """A block for steps that are written with the program's own arguments, and the values that it starts with."""
    host, known = ir.Builder(program.location), set[Value]((*program.dims, *program.scalars))
    for node in program.prelude:
        if isinstance(node, Value) and is_host_operation(node) and known.issuperset(ir.inputs(node)):
            known.add(host.emit(node))
    return host, known


def with_arguments(steps: Iterable[Node], launch: Launch) -> ir.Block:
    """Such steps, with what `launch` gives its program in place of the program's own arguments."""
    own = (*launch.program.operands, *launch.program.dims, *launch.program.scalars)
    return ir.Clone(dict(zip(own, (*launch.operands, *ir.inputs(launch)), strict=True))).block(steps)


def scratch_like(name: str, dtype: ir.DType, extents: Iterable[Value], at: ir.Location) -> ir.Scratch:
    sizes = tuple(extents)
    shape = tuple(
        ir.Dim(ir.ascii_identifier(size.name or "E")) if (fixed := ir.constant(size)) is None else fixed
        for size in sizes
    )
    return ir.Scratch(name, dtype, Mode.INOUT, shape, sizes, at)


def stride(level: ir.Tiles | ir.Range) -> ir.Term:
    """Of a range, or of tiles that have a size."""
    return level.step if isinstance(level, ir.Range) else level.axis.size or 1


def step_count(new: ir.Builder, level: ir.Tiles | ir.Range, size: int | None = None) -> Value:
    """`size` is for tiles that are yet to get one."""
    return new.cast(ir.call("maximum", -((level.start - level.stop) // (size or stride(level))), 0), ir.i32)


def step_number(new: ir.Builder, level: ir.Tiles | ir.Range, size: int | None = None) -> Value:
    first = level.counter if isinstance(level, ir.Range) else new.index(level.axis, "start")
    return new.cast((first - level.start) // (size or stride(level)), ir.i32)


def make_launch(
    like: Program | ir.Sequence,
    grid: ir.Grid,
    prelude: ir.Block = (),
    modes: Mapping[Memory, Mode] | None = None,
    keeps: Sequence[Memory] = (),
) -> Launch:
    """A launch of `grid`, which is written with the host's own memories and values.

    The program takes the memories that it touches, each in the mode in which it does, and the variables that it reads
    but does not define.

    Args:
        like: Gives the name, the variant, and the Dims and scalars that come first.
        prelude: The host's `Const`s and `Map`s that the grid may need.
        modes: Memories whose stores add, if their own mode does not say so.
        keeps: Memories that it takes in their own mode, touched or not.
    """
    own = {value for node in ir.walk((*prelude, grid)) for value in (*ir.results(node), *ir.bound_inside(node))}
    touched = dict.fromkeys([*keeps, *(node.memory for node in ir.accesses([grid]))])
    read = [value for node in ir.walk((*prelude, grid)) for value in ir.inputs(node)]
    read += [extent for memory in touched for extent in memory.extents]
    read += [axis.extent for node in ir.nodes_of([grid], Value) for axis in node.axes if axis.extent]
    scalars = tuple(dict.fromkeys([*like.scalars, *(v for v in read if v not in own and v not in like.dims)]))
    draft = Program(
        name=like.name,
        symbol=like.symbol,
        variant=like.variant,
        operands=tuple(memory for memory in touched if not isinstance(memory, ir.Shared)),  # type: ignore[misc]
        scalars=scalars,  # type: ignore[arg-type]
        dims=like.dims,
        shared=tuple(memory for memory in touched if isinstance(memory, ir.Shared)),
        prelude=prelude,
        grid=grid,
        location=like.location,
    )
    return _with_own_arguments(simplify(draft), len(like.scalars), modes or {}, keeps)


def _with_own_arguments(draft: Program, declared: int, modes: Mapping[Memory, Mode], keeps: Sequence[Memory]) -> Launch:
    memories = tuple(memory for memory in draft.operands if memory in keeps or ir.accesses(draft, memory))
    needed = {*ir.users(draft), *(extent for memory in memories for extent in memory.extents)}
    needed |= {axis.extent for node in ir.nodes_of(draft, Value) for axis in node.axes if axis.extent}
    scalars = (*draft.scalars[:declared], *(value for value in draft.scalars[declared:] if value in needed))
    taken = {each.name for each in (*draft.dims, *scalars[:declared])}

    def unique(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    # Launchers get arguments by name, so a Dim's may not change.
    names = {memory: unique(memory.name) for memory in sorted(memories, key=lambda m: isinstance(m, ir.Scratch))}
    variables = {
        value: ir.Variable(dtype=value.dtype, name=unique(value.name or "t"), location=value.location)
        for value in scalars[declared:]
    }
    copy = ir.Clone(variables)
    prelude = copy.block(draft.prelude)
    for memory in memories:
        mode = memory.mode if memory in keeps else _mode_of_use(draft, memory, modes.get(memory, memory.mode))
        extents = copy(memory.extents)
        own = ir.GlobalOperand(names[memory], memory.dtype, mode, memory.shape, extents, memory.location)
        copy.copies[memory] = replace(own, is_room=memory.is_room, ends_narrow=memory.ends_narrow)
    (grid,) = copy.block([draft.grid])
    program = replace(
        draft,
        operands=copy(memories),
        scalars=copy(scalars),
        shared=copy(draft.shared),
        prelude=prelude,
        grid=grid,  # type: ignore[arg-type]
    )
    return Launch(program, memories, draft.dims, scalars, location=draft.grid.location)


def _mode_of_use(program: Program, memory: Memory, declared: Mode) -> Mode:
    found = ir.accesses(program, memory)
    loads = [node for node in found if isinstance(node, ir.Load)]
    if len(loads) == len(found):
        return Mode.IN
    if not declared.adds:
        return Mode.OUT if all(isinstance(node, ir.Store) for node in found) else Mode.INOUT
    if loads:
        raise KernelError(
            f"`{memory.name}` is {declared.value}, which is never read while it is being added to",
            loads[0].location,
            "read it in a later grid",
        )
    return declared


def grid_over(
    new: ir.Builder, extents: Sequence[Value], body: Callable[[ir.Builder, tuple[Value, ...]], None]
) -> ir.Grid:
    """A grid that runs `body` on the indices of every cell of so many. Its bounds go into the open block."""
    zero, tiled = new.const(0), len(extents) - 2
    levels = tuple(
        ir.Tiles(ir.Axis(f"i{place}", place), zero, extent)
        if place >= tiled
        else ir.Range(new.variable(f"i{place}", ir.i32), zero, extent, new.const(1))
        for place, extent in enumerate(extents)
    )
    with new.inside() as scope:
        body(new, tuple(new.index(each.axis) if isinstance(each, ir.Tiles) else each.counter for each in levels))
    return ir.Grid(levels, tuple(scope.nodes), location=new.location)


def for_each_cell(
    like: ir.Sequence | Program, host: ir.Block, memory: Memory, body: Callable[[ir.Builder, tuple[Value, ...]], None]
) -> Launch:
    """A launch that runs `body` on the indices of every cell of `memory`. Its stores assign, whatever the modes."""
    new = ir.Builder(memory.location)
    prelude = ir.needed(tuple(n for n in ir.walk(host) if isinstance(n, ir.Const | ir.Map)), memory.extents)
    grid = grid_over(new, memory.extents, body)
    modes = {node.memory: Mode.INOUT for node in ir.accesses([grid])}
    return make_launch(like, grid, (*prelude, *new.nodes), modes)


def tidy_steps(sequence: ir.Sequence) -> ir.Sequence:
    """Drops the host's dead values and unused scratch, and gives each program a symbol of its own."""
    used = {memory for step in ir.nodes_of(sequence.body, Launch) for memory in step.operands}

    def drop(step: Node, _: Node) -> Sequence[Node] | None:
        if isinstance(step, Launch) and used and not step.operands and not step.program.grid.body:
            return []
        is_unused = isinstance(step, ir.Allocate | ir.Clear) and isinstance(step.memory, ir.Scratch)
        return [] if is_unused and step.memory not in used else None  # type: ignore[attr-defined]

    sequence = replace(sequence, body=without_dead_code(ir.rewrite_block(sequence.body, drop)))
    programs = sequence.programs
    suffixes = {program: f"_step{place}" * (len(programs) > 1) for place, program in enumerate(programs, 1)}
    return map_programs(sequence, lambda program: replace(program, symbol=sequence.symbol + suffixes[program]))
