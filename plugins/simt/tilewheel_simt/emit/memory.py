"""Loads, stores, atomics and prints."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import ir
from tilewheel.ir import bare

from tilewheel_simt.dialect.code import all_of
from tilewheel_simt.emit.cells import Cells
from tilewheel_simt.emit.fusion import fused
from tilewheel_simt.emit.values import Values
from tilewheel_simt.layout.bits import Layout, Position, Tile, gather, owner_conditions
from tilewheel_simt.variants.cases import AccessNode

_MANY_VECTORS_BITS = 4


def read(emitter: Values, node: AccessNode, layout: Layout, stem: str, outside: ir.Value | None) -> Tile:
    axes, dtype = ir.union_axes(node.indices), node.memory.dtype
    cells, dialect = Cells(emitter, node, layout), emitter.dialect
    fill = emitter.scalar(outside) if outside else dialect.literal(0, dtype)
    is_read_only = isinstance(node.memory, ir.GlobalOperand) and node.memory.mode is ir.Mode.IN
    is_narrow = dtype.bits < 32 and dtype is not ir.boolean
    is_predicated = dialect.load_if and is_read_only and is_narrow and not emitter.schedule.products

    def element(at: Position) -> str:
        conditions, cell = cells.conditions(at), cells.element_ahead(at, is_const=True)
        if conditions and is_predicated:
            return dialect.load_if.format(all_of(conditions), cell, fill, dialect.stored_type(dtype))
        cell = f"({cell} != 0)" if dtype is ir.boolean else cell
        return f"({all_of(conditions)} ? {cell} : {fill})" if conditions else f"({cell})"

    def line(at: Position, ahead: int = 0) -> str:
        cell = cells.line(at, True, ahead)
        return dialect.last_read.format(cell) if node in emitter.last_pass else cell

    if not cells.vector and emitter.is_read_where_used(node):
        return Tile(dtype, element, depth=1)
    tile = emitter.declare(stem, dtype, axes, (*layout, *cells.repeats))
    if not cells.vector:
        with emitter.each(cells.starts, cells.base) as at:
            emitter.assign(tile.at(at), element(at))
        if dialect.after_loads and emitter.schedule.case.dense_axis in axes:
            emitter.line(dialect.after_loads)
        return tile
    width = 1 << len(cells.vector)
    vector = dialect.vector_type(dtype, width)
    if cells.is_loose:
        lines, is_plain = emitter.names.fresh("lines"), emitter.names.fresh("is_plain")
        emitter.line(f"{vector} {lines}[{1 << len(cells.starts)}];")
        emitter.line(f"bool {is_plain} = true;")
        with emitter.each(cells.starts, cells.base) as at:
            is_begun = all_of(cells.is_begun(at))
            emitter.line(f"{is_plain} &= {f'!({is_begun}) || ' * bool(is_begun)}({all_of(cells.is_whole(at))});")
            own = f"{lines}[{gather(at[bit] for bit in cells.starts)}]"
        # Unless a line is cut or misplaced, no branch stands between one and the next, so all are on their way at once.
        with emitter.when([is_plain]):
            with emitter.each(cells.starts, cells.base) as at:
                if is_begun:
                    emitter.assign(own, dialect.vector(dtype, [fill] * width))
                with emitter.when(cells.is_begun(at)):
                    emitter.assign(own, line(at))
            emitter.line("} else {")
            with emitter.each(cells.starts, cells.base) as at:
                emitter.assign(own, dialect.vector(dtype, list(map(element, cells.positions(at)))))
        with emitter.each(cells.starts, cells.base) as at:
            emitter.unpack(tile, cells.positions(at), own)
        return tile
    with emitter.each(cells.starts, cells.base, braced=True) as at:
        places = [cells.shift + cells.step * number for number in range(width)]
        names = {place // width: f"line{place // width or ''}" for place in places}
        for number, name in names.items():
            ahead = number * width - cells.shift
            conditions = cells.conditions(at, ahead)
            emitter.assign(f"{vector} {name}", dialect.vector(dtype, [fill] * width) if conditions else line(at, ahead))
            if conditions:
                emitter.line(f"if ({all_of(conditions)}) {name} = {line(at, ahead)};")
        for place, position in zip(places, cells.positions(at), strict=True):
            name = names[place // width]
            emitter.assign(tile.at(position), dialect.vector_element(dtype, width, name, place % width))
    is_held = not (emitter.loops or emitter.schedule.products) and emitter.schedule.case.limits.keys() & set(axes)
    if dialect.after_loads and is_held and len(cells.starts) >= _MANY_VECTORS_BITS:
        emitter.line(dialect.after_loads)
    return tile


def layout_for(emitter: Values, node: AccessNode, values: Sequence[ir.Value]) -> Layout:
    """Where its values already are, if they are tied to a layout; else the one that suits the memory."""
    axes = ir.union_axes(node.indices)
    fixed = (
        emitter.placement.fixed(value)
        for value in values
        if value.axes == axes and node not in emitter.placement.turned
    )
    return next(filter(None, fixed), None) or emitter.placement.coalesced(node)


def store(emitter: Values, node: ir.Store) -> None:
    layout = layout_for(emitter, node, [node.value])
    write(emitter, node, layout, fused(emitter, node.value, layout), is_atomic=node.memory.mode.adds)


def interleaved_stores(emitter: Values, stores: Sequence[ir.Store]) -> None:
    """Together they fill whole vectors."""
    layout = layout_for(emitter, stores[0], [each.value for each in stores])
    values, cells = [emitter.tile(each.value, layout) for each in stores], Cells(emitter, stores[0], layout)
    if not cells.vector:
        for each, value in zip(stores, values, strict=True):
            write(emitter, each, layout, value)
        return
    width, dtype = 1 << len(cells.vector), stores[0].memory.dtype
    with emitter.when(cells.owner), emitter.each(cells.starts, cells.base) as at:
        elements = [(value, position) for position in cells.positions(at) for value in values]
        for ahead in range(0, len(elements), width):
            own = elements[ahead : ahead + width]
            unrounded = [value.unrounded.at(position) for value, position in own if value.unrounded]
            line = [value.at(position) for value, position in own]
            with emitter.when(cells.conditions(at, ahead)):
                vector = emitter.dialect.vector(dtype, line, unrounded if len(unrounded) == width else None)
                emitter.assign(cells.line(at, ahead=ahead), vector)


def write(emitter: Values, node: ir.Store, layout: Layout, value: Tile, is_atomic: bool = False) -> None:
    widest = emitter.dialect.widest_accumulation(node.memory.dtype)
    cells = Cells(emitter, node, layout, widest if is_atomic else None)
    with emitter.when(cells.owner), emitter.each(cells.starts, cells.base) as at:
        if is_atomic:
            with emitter.when(cells.conditions(at)):
                terms = [value.at(position) for position in cells.positions(at)]
                if cells.vector:
                    emitter.line(f"{emitter.dialect.accumulate_vector(cells.pointer(at), terms)};")
                else:
                    emitter.line(f"{spelled_atomic(emitter, 'add', cells, at, terms)};")
        else:
            (_write_vector if cells.vector else _write_element)(cells, at, value)


def _write_element(cells: Cells, at: Position, value: Tile) -> None:
    emitter, cell, element = cells.emitter, cells.element_ahead(at), value.at(at)
    if cells.conditions(at) and not emitter.schedule.products:
        # Under the test, what the elements have in common would be worked out for each.
        emitter.assign(f"const {emitter.dialect.type(value.dtype)} {(name := emitter.names.fresh(''))}", element)
        element = name
    with emitter.when(cells.conditions(at)):
        emitter.assign(cell, element)


def _write_vector(cells: Cells, start: Position, value: Tile) -> None:
    emitter, dtype, positions = cells.emitter, cells.memory.dtype, cells.positions(start)
    dialect, vector = emitter.dialect, emitter.vector(value, positions)
    spelling = dialect.last_write if cells.access in emitter.last_pass else "{0} = {1}"
    if not cells.is_loose:
        with emitter.when(cells.conditions(start)):
            emitter.line(f"{spelling.format(cells.line(start), bare(vector))};")
        return
    emitter.assign(
        f"const {dialect.vector_type(dtype, len(positions))} {(line := emitter.names.fresh('line'))}", vector
    )
    with emitter.when(cells.is_whole(start)):
        emitter.line(f"{spelling.format(cells.line(start), line)};")
        emitter.line("} else {")
        with emitter.when(cells.is_begun(start)):
            for place, at in enumerate(positions):
                cell = cells.element_ahead(at)
                with emitter.when(cells.conditions(at)):
                    emitter.assign(cell, dialect.vector_element(dtype, len(positions), line, place))


def spelled_atomic(emitter: Values, op: str, cells: Cells, position: Position, args: Sequence[str]) -> str:
    dtype = cells.memory.dtype
    dialect, cell = emitter.dialect, (dtype, cells.space, f"({cells.pointer(position)})")
    is_store = isinstance(cells.access, ir.Store)
    spelled = dialect.accumulate(*cell, args[0]) if is_store else dialect.atomic(op, *cell, args)
    if spelled is None:
        raise emitter.schedule.machine.target.refusal(
            f"has no atomic {op} of {dtype} in {cells.space.value} memory", cells.access.location, "use a 32-bit dtype"
        )
    return spelled


def atomic(emitter: Values, node: ir.Atomic) -> None:
    layout = layout_for(emitter, node, node.args)
    cells, args = Cells(emitter, node, layout, widest=1), [emitter.tile(arg, layout) for arg in node.args]
    zero = emitter.constant(0, node.dtype)
    old = emitter.copy(node.name or "old", zero, node.axes, layout) if emitter.users[node] else None
    with emitter.when(cells.owner), emitter.elements(node.axes, layout) as at, emitter.when(cells.conditions(at)):
        spelled = spelled_atomic(emitter, node.op, cells, at, [arg.at(at) for arg in args])
        emitter.line(f"{old.at(at)} = {bare(spelled)};" if old else f"{spelled};")
    if old:
        emitter.bind(node, layout, emitter.convert(old, node.name, node.axes, layout, layout) if cells.owner else old)


def fence(emitter: Values) -> None:
    """Outside `threads`, it orders the accesses of the whole instance."""
    emitter.line(emitter.dialect.fence)
    if not emitter.in_threads:
        emitter.barrier()


def print_lines(emitter: Values, node: ir.Print) -> None:
    axes = ir.union_axes(node.args)
    layout = emitter.schedule.blocked(axes)
    args, inside = [emitter.tile(arg, layout) for arg in node.args], emitter.inside(axes)
    owner = [] if emitter.in_threads else owner_conditions(layout)
    with emitter.when(owner), emitter.elements(axes, layout) as at, emitter.when(inside(at)):
        fields = [(spec, arg.dtype, arg.at(at)) for spec, arg in zip(node.formats, args, strict=True)]
        if (statement := emitter.dialect.print_line(node.texts, fields)) is None:
            raise emitter.schedule.machine.target.refusal(
                "cannot print", node.location, "run the kernel under `tilewheel.interpret` to see its prints"
            )
        emitter.line(statement)
