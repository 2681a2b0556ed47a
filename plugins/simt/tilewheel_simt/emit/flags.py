"""A thread notes its failed index checks in registers and reports them last, so that no branch stands between loads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewheel import analysis, ir

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.cells import stride_name
from tilewheel_simt.emit.values import Values


@contextlib.contextmanager
def reported_last(emitter: Values) -> Iterator[None]:
    """Around all of a thread's instances."""
    program, names = emitter.program, dict[tuple[ir.Memory, int], str]()
    for store in ir.nodes_of(program, ir.Store):
        is_global = isinstance(store.memory, ir.GlobalOperand)
        if is_global and (found := analysis.flag_of(store)) and found[1] >= 0 and analysis.is_flag(program, store):
            if (key := (store.memory, found[1])) not in names:
                names[key] = emitter.names.fresh("is_bad")
                emitter.line(f"bool {names[key]} = false;")
            emitter.flags[store] = names[key], found[0]
    yield
    for (memory, number), name in names.items():
        with emitter.when([name, f"{number} < {emitter.scalar(memory.extents[0])}"]):
            cell = f"{emitter.names.of(memory)}[{number} * {stride_name(emitter.names, memory, 0)}]"
            emitter.assign(cell, emitter.dialect.literal(1, memory.dtype))


def note(emitter: Values, store: ir.Store) -> None:
    (name, condition), axes = emitter.flags[store], store.indices[0].axes
    layout = emitter.placement.fixed(condition) if condition.axes == axes else None
    layout = layout or emitter.placement.coalesced(store)
    is_bad, inside = emitter.tile(condition, layout), emitter.inside(axes)
    with emitter.elements(axes, layout) as at:
        emitter.line(f"{name} |= {all_of([*inside(at), is_bad.at(at)])};")
