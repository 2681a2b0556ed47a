"""Prints one kernel, and says how to launch it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewheel import ir

from tilewheel_simt.dialect.code import Code, identifiers
from tilewheel_simt.dialect.spelling import Entry, Parameter, Space
from tilewheel_simt.emit import control, flags, grid
from tilewheel_simt.emit.cells import stride_name
from tilewheel_simt.emit.combining import tables
from tilewheel_simt.emit.emitter import Emitter
from tilewheel_simt.emit.privatisation import cell_count
from tilewheel_simt.layout.bits import THREAD
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.levels import ordered_levels


@dataclass(frozen=True)
class Kernel:
    """Its expressions are in the language of `tilewheel_simt.variants.host`."""

    entry: Entry
    source: str
    """The function alone: `Dialect.file` adds what it needs."""
    conditions: tuple[str, ...]
    """It may be launched if all of these hold."""
    blocks: str
    """How many blocks give each its own instance. None are launched for 0.

    Otherwise any number from 1 is right too, apart from the promise of `Machine.most_blocks`.
    """
    ordered: str
    """How many instances each block runs in turn, to keep the order of `Exclusive` operands.

    With the parameter `parts` at 1, that is all. With more, and `parts` times the blocks, part p of those instances
    adds to a copy of each such operand that starts `p * part_stride` elements on, and the host sums the copies.
    """
    limit: str
    """For the last kernel of a plan: what to tell a caller for whom its conditions fail."""
    fills_parts: bool = False
    """Whether it assigns every cell of those copies, so that they need no clearing."""
    schedule: Schedule | None = None

    @property
    def growth(self) -> int:
        """`blocks` counts blocks of this many times fewer threads than the entry's. Those between will do too."""
        return self.schedule.growth if self.schedule else 1


def parameters(program: ir.Program, names: ir.Names) -> Iterator[Parameter]:
    for index, operand in enumerate(program.operands):
        yield Parameter(names.of(operand), operand.dtype, "operand", index, is_written=operand.mode is not ir.Mode.IN)
        for dimension in range(len(operand.shape)):
            yield Parameter(stride_name(names, operand, dimension), ir.i64, "stride", index, dimension)
        if operand.mode is ir.Mode.EXCLUSIVE:
            yield Parameter(stride_name(names, operand, None), ir.i64, "part_stride", index)
    for index, dim in enumerate(program.dims):
        yield Parameter(names.of(dim), dim.dtype, "dim", index)
    for index, scalar in enumerate(program.scalars):
        yield Parameter(names.of(scalar), scalar.dtype, "scalar", index)
    yield Parameter("parts", ir.i32, "parts")


def declare_shared(emitter: Emitter) -> None:
    """Gives room to the memories that the author declared."""
    for memory in emitter.program.shared:
        size = memory.dtype.bytes * cell_count(memory)
        pointer = emitter.dialect.pointer(emitter.dialect.stored_type(memory.dtype), Space.SHARED)
        offset = emitter.arena.keep(max(size, 1), 16)
        emitter.line(f"{pointer} {emitter.names.of(memory)} = ({pointer})(shared_memory + {offset});")


def print_kernel(emitter: Emitter, name: str) -> Kernel:
    """With every thread running the whole program."""
    offered = list(parameters(emitter.program, emitter.names))
    threads, teams = emitter.schedule.threads, emitter.schedule.teams
    emitter.line(f"const i32 {THREAD} = (i32)(thread_position{f' % {threads}' * (teams > 1)});")
    if teams > 1:
        emitter.line(f"const u32 team = thread_position / {threads};")
    declare_shared(emitter)
    emitter.arguments()
    body = emitter.code.place(emitter.program.grid.location)
    with emitter.into(body), flags.reported_last(emitter), tables(emitter), grid.instances(emitter, grid.Dealing()):
        control.instance(emitter)
    return assemble(emitter, name, offered, threads * teams * emitter.schedule.growth)


def assemble(
    emitter: Emitter,
    name: str,
    offered: list[Parameter],
    threads: int,
    cluster: grid.Cluster | None = None,
    signature: Callable[[Entry], list[str]] | None = None,
) -> Kernel:
    """Puts the signature, and the declarations that turned out to be needed, around the emitter's code."""
    dialect, schedule, arena = emitter.dialect, emitter.schedule, emitter.arena
    body = emitter.code.text(1)
    used, builtins = set(identifiers(body)), dialect.used_builtins(body)
    passed = {name: builtin for name, builtin in builtins.items() if builtin.attribute}
    entry = Entry(
        name,
        tuple(parameter for parameter in offered if parameter.name in used),
        passed,
        threads,
        arena.bytes,
        schedule.resident,
    )
    head = Code(items=list((signature or dialect.signature)(entry)))
    head.items += [
        f"const u32 {name} = {builtin.expression};" for name, builtin in builtins.items() if name not in passed
    ]
    if arena.scratch:
        head.items.append(f"{dialect.pointer('u8', Space.SHARED)} scratch = shared_memory + {arena.scratch_start};")
    limits = [
        f"{emitter.facts.host[axis.extent]} <= {most}" for axis, most in schedule.case.limits.items() if axis.extent
    ]
    ordered = ordered_levels(schedule.program)
    bounds = " and ".join(f"{axis.name} <= {most}" for axis, most in schedule.case.limits.items())
    tiles = ", ".join(f"{ir.ascii_identifier(axis.name)} = {size}" for axis, size in schedule.sizes.items())
    team = f" Threads for each instance: {schedule.threads}." * (schedule.teams > 1)
    return Kernel(
        entry,
        f"// Tiles: {tiles or 'none'}.{team}\n{head.text()}\n{body}\n}}",
        tuple(dict.fromkeys([*schedule.case.conditions, *schedule.case.guards, *limits, *emitter.conditions])),
        grid.block_count(emitter.facts, cluster),
        grid.host_count(emitter.facts, ordered),
        f"{schedule.machine.target} keeps a value along a whole axis in registers here, which needs {bounds}; "
        "loop over the axis with `tiles` instead of `:`",
        all(bound in emitter.facts.host for level in ordered for bound in ir.bounds(level))
        and bool(
            emitter.ordered_loop and emitter.ordered_loop.assigned.issuperset(ir.exclusive_operands(schedule.program))
        ),
        schedule,
    )
