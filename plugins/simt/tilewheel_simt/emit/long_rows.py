"""What a loop over a long streamed row does to go at the speed of memory."""

from __future__ import annotations

from dataclasses import replace

from tilewheel import analysis, ir

from tilewheel_simt.emit.cells import stride_name
from tilewheel_simt.emit.values import Values

_LINE_BYTES = 128


def _widest(emitter: Values, loop: ir.Loop) -> list[ir.Load | ir.Store]:
    """The loop's accesses along the row that have the most axes. The others, such as a gain's, serve many rows."""
    case = emitter.schedule.case
    accesses = [node for node in loop.body if isinstance(node, ir.Load | ir.Store)]
    ranks = {node: len(node.indices) for node in accesses if case.is_long(case.contiguous_axis(node))}
    return [node for node, rank in ranks.items() if rank == max(ranks.values())]


def last_pass(emitter: Values, loop: ir.Loop) -> list[ir.Load | ir.Store]:
    """If the loop writes a row: its accesses, which should leave the cache to rows that are yet to be read again."""
    widest = [node for node in _widest(emitter, loop) if node.memory.mode in (ir.Mode.IN, ir.Mode.OUT)]
    return widest if any(isinstance(node, ir.Store) for node in widest) else []


def read_once(emitter: Values, loop: ir.Loop) -> list[ir.Load]:
    """The loads whose lines no other load or instance takes, and which need not push anything out of the cache."""
    program, dependence = emitter.program, analysis.Dependence(emitter.program)
    levels = set(map(ir.level_variable, program.grid.levels))
    return [
        node
        for node in ir.nodes_of(loop.body, ir.Load)
        if analysis.is_copy(node) and len(ir.accesses(program, node.memory)) == 1
        if levels <= dependence.of(node.indices) and analysis.classify(node).kind is analysis.AccessKind.TENSOR
    ]


def aligned_tiles(emitter: Values, loop: ir.Loop, level: ir.Tiles) -> ir.Tiles:
    """`level`, starting a little before the row if that lines its main access up with the lines of the cache."""
    schedule, names, changing = emitter.schedule, emitter.names, emitter.hazards.within(loop.body)
    # A cell that is written again must fall to the same thread, and a scan would sum the lanes before the start.
    is_repeated = loop not in emitter.program.grid.body or any(node.memory.mode.adds for node in changing)
    if schedule.case.is_aligned or not emitter.dialect.address or (changing and is_repeated):
        return level
    if ir.nodes_of(loop.body, ir.Scan, ir.Fold, ir.Loop):
        return level
    for access in sorted(_widest(emitter, loop), key=lambda node: isinstance(node, ir.Load)):
        memory, (*row, last) = access.memory, access.indices
        is_one_row = not any(index in loop.body or schedule.bits(index.axes) for index in row)
        if isinstance(memory, ir.GlobalOperand) and isinstance(last, ir.Index) and is_one_row:
            terms = [f"{emitter.scalar(index)} * {stride_name(names, memory, at)}" for at, index in enumerate(row)]
            address = emitter.dialect.address.format(" + ".join([names.of(memory), *terms]))
            start = ir.Variable(dtype=ir.i32, name="aligned_start", location=loop.location)
            emitter.line(f"const i32 {names.of(start)} = -(i32)({address} % {_LINE_BYTES} / {memory.dtype.bytes});")
            emitter.bind_scalar(start, names.of(start))
            emitter.early.add(level.axis)
            return replace(level, start=start)
    return level
