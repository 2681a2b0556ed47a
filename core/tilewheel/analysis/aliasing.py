"""Which instances can meet in one cell."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewheel import ir
from tilewheel.analysis.affine import affine, without_exact_casts
from tilewheel.analysis.dependence import Dependence, Source
from tilewheel.errors import KernelError
from tilewheel.ir import (
    Memory,
    Program,
    Range,
    Shared,
    Store,
    Tiles,
    Value,
    controls,
    level_variable,
    tile_levels,
    walk_nested,
)


def separating_levels(program: Program, memory: Memory) -> tuple[Tiles | Range, ...]:
    """The grid's levels along which instances provably touch different cells of `memory`.

    Instances that differ in one of these never meet there, so only the other levels need an order or atomics.
    """
    owners = tile_levels(program)

    def position(index: Value) -> tuple[Source, int] | None:
        form = affine(index)
        if form is None or not index.axes:
            return without_exact_casts(index), 0
        axis = form.unit_axis
        if axis is None or form.offset.constant is None:
            return None
        while axis in owners and (parent := owners[axis].parent) is not None:
            axis = parent
        return axis, form.offset.constant

    accesses = ir.accesses(program, memory)
    columns = [set(map(position, column)) for column in zip(*(node.indices for node in accesses), strict=True)]
    agreed = {only[0] for column in columns if len(column) == 1 for only in column if only}
    return tuple(level for level in program.grid.levels if not accesses or level_variable(level) in agreed)


def refuse_shared_stores(program: Program) -> None:
    """Refuses a store at which all instances along a grid variable would write the same cells."""
    dependence = Dependence(program)
    for variable in map(level_variable, program.grid.levels):
        dependents = dependence.on([variable])
        for node, around in walk_nested(program):
            if not isinstance(node, Store) or node.memory.mode.adds or isinstance(node.memory, Shared):
                continue
            if dependents.isdisjoint((*node.indices, *(value for region in around for value in controls(region)))):
                raise KernelError(
                    f"every instance along `{variable.name}` writes the same cells of `{node.memory.name}`",
                    node.location,
                    f"index it with `{variable.name}`; or, to add up the instances' values, annotate it as "
                    "Accumulate[...] (any order) or Exclusive[...] (grid order) and write with +=",
                )


def may_repeat(program: Program, store: Store) -> bool:
    """Whether two lanes, threads or instances may reach one cell through this store. Steps of a loop take turns."""
    owners = tile_levels(program)
    told: set[Source] = set()
    for index in store.indices:
        form = affine(index)
        axis = form.unit_axis if form and form.offset.constant is not None else None
        told.add(without_exact_casts(index))
        while axis is not None:
            told.add(axis)
            axis = owners[axis].parent if axis in owners else None
    (around,) = (around for node, around in walk_nested(program) if node is store)
    apart: list[Source] = [each.counter for r in around for each in ir.levels(r) if isinstance(each, ir.Threads)]
    apart += [] if isinstance(store.memory, Shared) else map(level_variable, program.grid.levels)
    return not told.issuperset((*apart, *ir.union_axes(store.indices)))


def has_unordered_sums(sequence: ir.Sequence) -> bool:
    """Whether floats may be added to one cell in an order that differs from run to run."""

    def is_unordered(program: Program, node: ir.Node, around: tuple[ir.Region, ...]) -> bool:
        if isinstance(node, ir.Atomic):
            return node.op in ("add", "sub") and node.dtype.is_float
        if not (isinstance(node, Store) and node.memory.mode is ir.Mode.ACCUMULATE and node.memory.dtype.is_float):
            return False
        is_shared = separating_levels(program, node.memory) != program.grid.levels
        return is_shared or may_repeat(program, node) or any(isinstance(region, ir.Loop) for region in around)

    return any(is_unordered(program, *site) for program in sequence.programs for site in walk_nested(program))


def in_place_pairs(sequence: ir.Sequence) -> tuple[tuple[str, str], ...]:
    """Each output, with an input of which every cell is read only by the instance that writes it, or before."""
    launches = ir.nodes_of(sequence.body, ir.Launch)

    def is_cellwise(output: Memory, given: Memory) -> bool:
        writers = [step for step in launches if output in step.operands]
        if len(writers) != 1 or writers[0] not in sequence.body:
            return False
        if any(given in step.operands for step in launches[launches.index(writers[0]) + 1 :]):
            return False
        program, own = writers[0].program, dict(zip(writers[0].operands, writers[0].program.operands, strict=True))
        (grid,) = ir.Clone({own[given]: own[output]} if given in own else {}).block([program.grid])
        joined = replace(program, grid=grid)  # type: ignore[arg-type]
        return separating_levels(joined, own[output]) == joined.grid.levels

    return tuple(
        (output.name, given.name)
        for output, given in itertools.permutations(sequence.operands, 2)
        if (output.mode, given.mode) == (ir.Mode.OUT, ir.Mode.IN) and output.dtype is given.dtype
        if len(output.shape) == len(given.shape) and is_cellwise(output, given)
    )


def pairs_needing_no_copy(sequence: ir.Sequence) -> tuple[tuple[str, str], ...]:
    """Those of `in_place_pairs` that stay right although a backend loads a cell again wherever it is used.

    The kernel ends in its only store, reads the input at just those indices, and reduces along one axis at most. Or it
    is a map with several results, and that output's is the last to need the input.
    """
    launches = ir.nodes_of(sequence.body, ir.Launch)
    if len(launches) != 1:
        return ()
    program, own = launches[0].program, dict(zip(launches[0].operands, launches[0].program.operands, strict=True))
    if len(ir.nodes_of(program, Store)) > 1:
        named = {each.name: own[each] for each in sequence.operands if each in own}
        pairs = (pair for pair in in_place_pairs(sequence) if named.keys() >= set(pair))
        return tuple((output, given) for output, given in pairs if _is_last_use(program, named[output], named[given]))
    *before, store = [program.grid, *ir.walk(program.grid.body)]
    if not (isinstance(store, Store) and store in program.grid.body):
        return ()
    long = [axis for axis in ir.union_axes(ir.nodes_of(program, Value)) if axis.extent or axis.size]
    is_direct = all(isinstance(index, ir.Index | ir.Variable) for index in store.indices)
    if not is_direct or long[1:] or not all(_only_maps_or_reduces(node, long) for node in before[1:]):
        return ()
    loads = {each.name: ir.accesses(program, own[each]) for each in sequence.operands if each in own}
    return tuple(
        (output, given)
        for output, given in in_place_pairs(sequence)
        if all(load.indices == store.indices for load in loads.get(given, ()))
    )


def _is_last_use(program: Program, output: Memory, given: Memory) -> bool:
    body, loads = program.grid.body, ir.accesses(program, given)
    stores = ir.nodes_of(body, Store)
    if not all(isinstance(node, ir.Const | ir.Index | ir.Map | ir.Load | Store) for node in body):
        return False
    places = stores[0].indices
    is_map = all(isinstance(index, ir.Index | ir.Variable) for index in places)
    is_map &= all(node.indices == places for node in (*stores, *loads))
    is_map &= all(each.mode in (ir.Mode.IN, ir.Mode.OUT) for each in program.operands)
    if not (is_map and len(loads) == 1 and isinstance(loads[0], ir.Load)):
        return False
    needing = Dependence(program).on([loads[0]])
    return [store for store in stores if store.value in needing][-1:] == ir.accesses(program, output)


def _only_maps_or_reduces(node: ir.Node, axes: list[ir.Axis]) -> bool:
    if isinstance(node, ir.Reduce):
        return [*node.over] == axes
    if isinstance(node, ir.Load):
        # A loaded index gets a check, which would be a second user of the input.
        return all(not index.axes or affine(index) for index in node.indices)
    return isinstance(node, ir.Const | ir.Index | ir.Map | ir.If)
