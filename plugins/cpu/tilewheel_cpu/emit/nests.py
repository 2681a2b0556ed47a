"""Prints a loop nest: rows in plain loops, and each row a vector at a time."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

from tilewheel import ir
from tilewheel.ir import Value, bare

from tilewheel_cpu.analysis.accesses import computed_inputs, density, place_of, walks_a_line
from tilewheel_cpu.analysis.sums import may_be_long
from tilewheel_cpu.emit import spellings
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.folds import print_fold
from tilewheel_cpu.emit.lean import lean_rows
from tilewheel_cpu.emit.lines import list_lines
from tilewheel_cpu.emit.prefetching import Fetches, print_row_fetch
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.emit.spellings import identity, memory_type, operation, to_memory, value_type
from tilewheel_cpu.emit.strips import print_jammed_reduction, print_strip_reductions
from tilewheel_cpu.emit.sums import part_of_tile, start_sum
from tilewheel_cpu.emit.vectors import Vectors
from tilewheel_cpu.schedule.bands import Band
from tilewheel_cpu.schedule.fusion import Nest
from tilewheel_cpu.schedule.pairs import find_partners, shuffled_step

Sums = dict[ir.Reduce, tuple[str, str]]

_LONGEST_INLINE_TEXT = 70


def print_nest(code: Code, nest: Nest, fetches: Fetches | None) -> None:
    buffers = code.plan.buffers
    roots = [root for root in nest.roots if not _is_already_there(code, root, nest)]
    if not roots:
        return
    for root in roots:
        code.note(root.location)
        if isinstance(root, ir.Reduce) and root not in code.plan.fusion.running and not nest.strip_vectors:
            _start_reduction(code, root, nest)
    if nest.crossing:
        _print_transposition(code, nest, nest.crossing)
    elif nest.strip_vectors:
        (print_jammed_reduction if nest.is_jammed else print_strip_reductions)(code, nest)
    elif nest.is_vector:
        if nest.has_lean_rows:
            with lean_rows(code, nest):
                _print_rows(code, _Row(code, nest, roots, is_lean=True), None, 0, {})
        with code.block("else") if nest.has_lean_rows else contextlib.nullcontext():
            _print_rows(code, _Row(code, nest, roots), fetches, 0, {})
    else:
        (root,), scope = roots, contextlib.ExitStack()
        is_scattered = isinstance(root, ir.Store) and root.memory in code.plan.sharing.privatised
        if isinstance(root, ir.Store) and is_scattered:
            scope.enter_context(
                code.block(f"WITH_UNIT_STRIDE({code.stride(root.memory, len(root.indices) - 1)},", "})")
            )
        with scope, code.loops(nest.axes, is_unrolled=is_scattered):
            position = Position(code)
            position.prepare(computed_inputs(root))
            position.statement(root)
            if isinstance(root, Value) and root in buffers:
                code.line(f"*({code.address(root)}) = {position.of(root)};")


def _print_rows(code: Code, row: _Row, fetches: Fetches | None, depth: int, counted: Sums) -> None:
    """The loops from `nest.axes[depth]` inwards. `counted` has the long sums that run through them."""
    nest, roots = row.nest, row.roots
    axis, *inner = nest.axes[depth:]
    if not inner:
        row.print(fetches)
        if any(outer.extent is not None and outer.size is None for outer in nest.axes[:-1]):
            code.line(f"POLL({code.count(axis)} + 1)")
        return
    started = {}
    for root in (root for root in roots if isinstance(root, ir.Reduce)):
        is_starting = axis in root.over and root not in counted
        if is_starting and may_be_long(root, tuple(other for other in root.over if other is not inner[-1])):
            kept = [other for other in inner if other in root.axes]
            started[root] = start_sum(code, [*map(code.size, kept)]), part_of_tile(code, root, kept)
    with _row_loop(code, axis, roots if len(inner) == 1 else [], inner[-1]):
        _print_rows(code, row, fetches, depth + 1, counted | started)
        for root, (name, part) in (counted | started).items():
            if axis in root.over and not any(other in root.over for other in inner[:-1]):
                code.line(f"count_terms(&{name}, 1, {part});")
    for name, part in started.values():
        code.line(f"finish_sum(&{name}, {part});")


def _is_summed_in_batches(code: Code, node: ir.Node, along: ir.Axis) -> bool:
    """Adding up the lanes of one row is a chain of latencies, which a short row cannot hide. Several share the work."""
    is_row_sum = isinstance(node, ir.Reduce) and (node.op, node.over, node.dtype) == ("sum", (along,), ir.f32)
    return is_row_sum and bool(ir.results(node)[0].axes) and not code.plan.is_wide


def _lane_sums(code: Code, node: ir.Value) -> str:
    return code.reserve(f"{code.names.of(node)}lanes", "vf32", ["BATCH_ROWS"])


@contextlib.contextmanager
def _row_loop(code: Code, axis: ir.Axis, roots: list[ir.Node], along: ir.Axis) -> Iterator[None]:
    sums = [root for root in roots if isinstance(root, Value) and _is_summed_in_batches(code, root, along)]
    at, first = code.at(axis), f"{code.at(axis)}_first"
    with code.block(f"FOR_BATCHES({first}, {at}, {code.count(axis)})") if sums else contextlib.nullcontext():
        with code.block(f"for (; {at} < {first}_stop; ++{at})") if sums else code.loops([axis]):
            yield
        for node in sums:
            code.line(
                f"tw_cpu_sum_rows({code.address(node, [axis])} + {first}, {_lane_sums(code, node)}, {at} - {first});"
            )


def _print_transposition(code: Code, nest: Nest, along: ir.Axis) -> None:
    """Into a tile, or straight into an output, where the strides allow it."""
    (root,), across = nest.roots, nest.axes[-1]
    load = root.value if isinstance(root, ir.Store) else root
    assert isinstance(load, ir.Load)
    lines, spare = (code.names.fresh(f"{load.memory.name}_{part}") for part in ("lines", "spare"))
    code.reserve(lines, "address", [code.size(across)])
    code.reserve(spare, memory_type(load.dtype), [code.size(across), code.size(along)])
    tests = [f"{code.stride(load.memory, len(load.indices) - 1)} == 1"]
    if isinstance(root, ir.Store):
        position = Position(code)
        rows, columns = (code.stride(root.memory, place_of(root, axis)) for axis in (along, across))
        tests += [f"{columns} == 1", *position.box_is_inside(root)]
        offset = position.locate(root, at_start=[along, across])[1]
        to, bypasses = f"{code.names.of(root.memory)} + ({offset}), {rows}", "is_too_large_to_cache(job)"
    else:
        to, bypasses = f"{code.address(load, [along, across])}, {code.pitch(code.plan.buffers[load], along)}", "false"
    with code.block(f"if ({' && '.join(tests)})"), code.loops([axis for axis in nest.axes[:-1] if axis is not along]):
        list_lines(code, load, along, [across], lines, spare)
        sizes = f"{code.count(across)}, {code.count(along)}, sizeof *{spare}"
        code.line(f"TRANSPOSE(&(tw_cpu_transposition){{{to}, {lines}, {sizes}, {bypasses}}});")
    with code.block("else"), code.loops(nest.axes[:-1]):
        _Row(code, nest, nest.roots).print(None)


def _is_already_there(code: Code, root: ir.Node, nest: Nest) -> bool:
    """Whether it is a copy of a tile onto itself."""
    if not (isinstance(root, ir.Map) and root.op == "broadcast" and root in code.plan.buffers):
        return False
    return code.plan.buffers[root] is code.plan.buffers.get(root.args[0]) and root.args[0] not in nest.roots


def _start_reduction(code: Code, node: ir.Reduce, nest: Nest) -> None:
    c_type = value_type(node.dtype)
    if not node.axes:
        code.define(node, identity(node), is_const=False)
    elif node.over != nest.axes[-1:]:
        buffer = code.plan.buffers[node]
        store = f"store_{c_type}({code.buffer(buffer)} + i, splat_{c_type}({identity(node)}), W)"
        code.line(f"for (i64 i = 0; i < {code.pitch(buffer, None)}; i += W) {store};")


class _Row(Vectors):
    """One row of a vector nest. Its statements fall before, in and after the loop along the vector axis."""

    def __init__(self, code: Code, nest: Nest, roots: list[ir.Node], is_lean: bool = False) -> None:
        super().__init__(code, nest.axes[-1])
        self.is_lean = is_lean
        """Whether it is known to be short, dense and written through the cache."""
        self.nest = nest
        self.roots = roots
        self.partners = find_partners(roots, self.axis, code.plan.is_wide)
        self.folds: dict[object, list[str]] = {}
        self.between_blocks: list[str] = []
        """They move partial sums to f64."""
        self.overlap = ""
        """Names the cells that all its padded loads have."""

    def print(self, fetches: Fetches | None) -> None:
        code, fusion = self.code, self.code.plan.fusion
        inputs = [value for root in self.roots for value in computed_inputs(root)]
        self.position.prepare(inputs, without=self.axis)
        inlined = [value for value in fusion.expand(inputs)[0] if self.axis in value.axes]
        uses = Counter([value for node in inlined for value in computed_inputs(node)] + inputs)
        self.shared = {value for value, count in uses.items() if value.name or count > 1}
        fetching = self._fetch(fetches) if fetches else []
        for root in self.roots:
            for value in fusion.expand(computed_inputs(root))[0]:
                if self.axis in value.axes and value not in self.vectors:
                    self._define(value, self.expression(value))
            self._root(root)
        count = code.count(self.axis)
        head = f"{'FOR_CHUNKS' if self.nest.is_unrolled and not self.is_lean else 'FOR_VECTORS'}({self.at}, {count},"
        before = [f"if ({fetches.reach}) {{", *(f"  {line}" for line in fetching), "}"] if fetches else []
        before += [f"if (STARTS_BLOCK({self.at})) {{ {' '.join(self.between_blocks)} }}"] if self.between_blocks else []
        if before:
            with code.block(head, "},"):
                for line in before:
                    code.line(line)
            loop = code.block("", "})")
        elif self.needs_lanes:
            loop = code.block(f"{head} ,", "})")
        else:
            loop = code.block(f"for (i64 {self.at} = 0; {self.at} < {count}; {self.at} += W)")
        with loop:
            for line in self.body + self.writes:
                code.line(line)
        for line in self.after:
            code.line(line)

    def _define(self, value: Value, expression: str, is_forced: bool = False) -> None:
        if is_forced or value in self.shared or len(expression) > _LONGEST_INLINE_TEXT:
            self.body.append(f"const {value_type(value.dtype, True)} {self.code.names.of(value)} = {bare(expression)};")
            expression = self.code.names.of(value)
        self.vectors[value] = expression

    def _line(self, access: ir.Load | ir.Store) -> tuple[str, str]:
        """Its line, and the spare that serves if that is not contiguous."""
        code, band = self.code, None if self.is_lean else self.code.plan.bands.get((self.nest, access))
        name, room = code.names.fresh(f"{access.memory.name}_spare"), code.size(self.axis)
        if access in self.partners or (isinstance(access, ir.Load) and self._step(access) == 2):
            band, room = None, f"3 * {room}"
        elif band:
            extent = access.memory.extents[band.places[0]]
            rows = code.size(band.rows) if isinstance(band.rows, ir.Axis) else code.scalar(extent)
            room = f"band_room({code.is_banded(band)}, {rows}, {room})"
        spare = code.reserve(name, memory_type(access.memory.dtype), [room])
        print_row_fetch(self.position, access, self.axis)
        fields = [".streams = is_too_large_to_cache(job)"] if code.plan.is_transposed_output(access) else []
        line = self.position.line(access, self.axis, fields=fields + (self._in_band(band) if band else []))
        return f"turned({line})" if self._step(access) == -1 else line, spare

    def _in_band(self, band: Band) -> list[str]:
        code, rows = self.code, band.rows
        is_banded = " && ".join([code.is_banded(band), *self.position.box_is_inside(band.access)])
        row, count = (code.at(rows), code.count(rows)) if isinstance(rows, ir.Axis) else code.step_and_steps(rows)
        return [f".row = {row}", f".rows = {is_banded} ? {count} : 0"]

    def _step(self, access: ir.Load | ir.Store) -> int | None:
        return shuffled_step(access, self.axis, self.code.plan.is_wide)

    def _place(self, access: ir.Load | ir.Store, row: str) -> str:
        return (
            f"{row} + {self.code.count(self.axis)} - {self.at} - lanes"
            if self._step(access) == -1
            else f"{row} + {self.at}"
        )

    def _in_order(self, access: ir.Load | ir.Store, vector: str) -> str:
        if self._step(access) != -1:
            return vector
        return f"backwards_{self.code.defined('BACKWARDS', access.memory.dtype)}({vector}, lanes)"

    def expression(self, node: Value) -> str:
        if not isinstance(node, ir.Fold):
            return super().expression(node)
        if node.family not in self.folds:
            self.folds[node.family] = print_fold(self, node, self.nest.axes)
        return self.folds[node.family][node.pick]

    def load_line(self, node: ir.Load) -> str:
        code = self.code
        c_type, name = memory_type(node.dtype), code.names.fresh(f"{node.memory.name}_row")
        (line, spare), fill = self._line(node), self.position.fill_bits(node)
        if node.fill and density(node, self.axis) == 1:
            return self._load_clipped(code.defined("CLIPPED", node.dtype), name, f"{line}, {spare}", fill)
        read, load = "read_line", self._in_order(node, f"load_{c_type}({self._place(node, name)}, lanes)")
        if self._step(node) == 2:
            read, load = "read_evens", f"load_evens_{code.defined('PAIRS', node.dtype)}({name} + 2 * {self.at}, lanes)"
        code.line(f"const {c_type}* const {name} = {read}({line}, {spare}, {fill});")
        if self._step(node) not in (-1, 2):
            self.places[node] = self._place(node, name)
        self.needs_lanes = True
        return load

    def _load_clipped(self, c_type: str, name: str, line: str, fill: str) -> str:
        """One test tells whether a vector keeps clear of the margins of all the row's padded loads."""
        self.code.line(f"const tw_cpu_clipped {name} = read_clipped({line}, {fill});")
        if self.overlap:
            self.code.line(f"{self.overlap} = overlap({self.overlap}, {name});")
        else:
            self.overlap = self.code.names.fresh("overlap")
            self.code.line(f"tw_cpu_clipped {self.overlap} = {name};")
        self.needs_lanes = True
        is_whole = f"lanes == W && has_cells({self.overlap}, {self.at}, W)"
        return f"load_clipped_{c_type}({name}, {self.at}, {is_whole}, {fill})"

    def _root(self, root: ir.Node) -> None:
        if isinstance(root, ir.Store) and (pair := self.partners.get(root)):
            if root is max(pair, key=self.roots.index):
                self._store_pair(*pair)
        elif isinstance(root, ir.Store):
            (self._store if walks_a_line(root, self.axis) else self.scatter)(root)
        elif isinstance(root, ir.Reduce):
            (self._reduce_along if self.axis in root.over else self._reduce_across)(root)
        elif isinstance(root, Value):
            self._define(root, self._scan(root) if isinstance(root, ir.Scan) else self.expression(root), is_forced=True)
            if root in self.code.plan.buffers:
                self._write(root, self.pointer(root), self.vectors[root])

    def _write(self, value: Value, pointer: str, vector: str) -> None:
        self.writes.append(f"store_{value_type(value.dtype)}({pointer} + {self.at}, {bare(vector)}, W);")

    def _store(self, store: ir.Store) -> None:
        code, dtype = self.code, store.memory.dtype
        c_type, value, (walked, spare) = memory_type(dtype), self.vector(store.value), self._line(store)
        line, row = (code.names.fresh(f"{store.memory.name}_{part}") for part in ("line", "row"))
        code.line(f"const tw_cpu_line {line} = {walked};")
        lock = f"tw_cpu_row_lock(job, {line}.offset)" if store.memory in code.plan.sharing.locked_by_row else None
        if lock:
            code.line(code.unless_private(store.memory, f"tw_cpu_lock(job, {lock});"))
        finish = f"finish_line({line}, {spare});"
        if store.memory.mode.adds:
            start = f"read_line({line}, {spare}, 0)"
            if store.memory in code.plan.compensated:
                lost = code.lost(store.memory)
                start = f"{lost} ? __builtin_memset({spare}, 0, sizeof(f32) * {line}.count) : {start}"
                finish = f"{lost} ? add_line({line}, {lost}, {spare}) : {finish}"
            code.line(f"{c_type}* const {row} = {start};")
            value = spellings.added(f"load_{c_type}({row} + {self.at}, lanes)", value, dtype, is_vector=True)
        else:
            code.line(f"{c_type}* const {row} = start_line({line}, {spare});")
        write = f"store_{c_type}("
        if code.plan.may_stream(store) and not self.is_lean:
            streams, can_stream = code.names.fresh("streams"), f"can_stream({line}, {int(self._step(store) == -1)})"
            code.line(f"const bool {streams} = {code.is_streamed(store.memory)} && {can_stream};")
            write = f"stream_{code.defined('STREAM', dtype)}({streams}, "
        self.writes.append(
            f"{write}{self._place(store, row)}, {self._in_order(store, self._stored(value, dtype))}, lanes);"
        )
        self.after += [finish, *([code.unless_private(store.memory, f"tw_cpu_unlock({lock});")] if lock else [])]

    def _store_pair(self, even: ir.Store, odd: ir.Store) -> None:
        code, dtype, (walked, spare) = self.code, even.memory.dtype, self._line(even)
        first, second, row = (code.names.fresh(f"{even.memory.name}_{part}") for part in ("even", "odd", "row"))
        code.line(f"const tw_cpu_line {first} = {walked};")
        code.line(f"const tw_cpu_line {second} = {self.position.line(odd, self.axis)};")
        code.line(f"{memory_type(dtype)}* const {row} = start_pairs({first}, {second}, {spare});")
        values = ", ".join(self._stored(self.vector(store.value), dtype) for store in (even, odd))
        self.writes.append(f"store_pairs_{code.defined('PAIRS', dtype)}({row} + 2 * {self.at}, {values}, lanes);")
        self.after.append(f"finish_pairs({first}, {second}, {row}, {spare});")

    def _stored(self, vector: str, dtype: ir.DType) -> str:
        """It is computed in the body, so that it has read all that it needs before any write."""
        name = self.code.names.fresh("stored")
        self.body.append(f"const v{memory_type(dtype)} {name} = {bare(to_memory(vector, dtype, is_vector=True))};")
        self.needs_lanes = True
        return name

    def _reduce_along(self, node: ir.Reduce) -> None:
        code, c_type, combine = self.code, value_type(node.dtype), ir.REDUCTIONS[node.op].combine
        # Two partial results take turns, which halves the chain of latencies.
        first, second, joined = (code.names.fresh(f"{node.name or node.op}_part") for _ in range(3))
        code.line(f"v{c_type} {first} = splat_{c_type}({identity(node)}), {second} = {first};")
        live = f"LIVE({c_type}, {bare(self.vector(node.source))}, {identity(node)})"
        self.body.append(f"const v{c_type} {joined} = {bare(operation(combine, node.dtype, (live, first), True))};")
        self.body.append(f"{first} = {second}, {second} = {joined};")
        self.needs_lanes = True
        both = bare(operation(combine, node.dtype, (first, second), True))
        if may_be_long(node, (self.axis,)) and not self.is_lean:
            blocks = code.names.fresh("blocks")
            code.line(f"f64 {blocks} = 0;")
            self.between_blocks.append(f"{blocks} += sum_of_lanes({both}); {first} = {second} = splat_f32(0);")
            both += f" + (vf32){{{blocks}}}"
        if _is_summed_in_batches(code, node, self.axis):
            at = code.at(self.nest.axes[-2])
            self.after.append(f"{_lane_sums(code, node)}[{at} - {at}_first] = {both};")
            return
        result, total = self.position.of(node), f"{first}[0]"
        if node.over != (self.axis,):
            total = operation(combine, node.dtype, (result, total), is_vector=False)
        self.after += [
            f"{first} = {both};",
            f"FOLD({first}, {spellings.combiner(combine, node.dtype)});",
            f"{bare(result)} = {bare(total)};",
        ]

    def _reduce_across(self, node: ir.Reduce) -> None:
        pointer, c_type = self.pointer(node), value_type(node.dtype)
        sides = self.vector(node.source), f"load_{c_type}({pointer} + {self.at}, W)"
        joined = self.code.names.fresh(node.name or node.op)
        combined = operation(ir.REDUCTIONS[node.op].combine, node.dtype, sides, is_vector=True)
        self.body.append(f"const v{c_type} {joined} = {bare(combined)};")
        self._write(node, pointer, joined)

    def _scan(self, node: ir.Scan) -> str:
        code, c_type, source = self.code, value_type(node.dtype), self.vector(node.source)
        if node.over is not self.axis:
            above = f"{self.pointer(node)} - {code.pitch(code.plan.buffers[node], node.over)} + {self.at}"
            if not may_be_long(node, (node.over,)):
                return f"({code.at(node.over)} ? {source} + load_{c_type}({above}, W) : {source})"
            outer = self.nest.axes[: self.nest.axes.index(node.over) + 1]
            sizes = [*map(code.size, self.nest.axes[len(outer) : -1]), f"padded({code.size(self.axis)})"]
            lost = f"{code.address(node, outer, code.reserve(code.names.fresh('lost'), 'f32', sizes))}"
            first = f"(store_f32({lost}, splat_f32(0), W), {source})"
            return f"({code.at(node.over)} ? compensated_vf32(load_f32({above}, W), {source}, {lost}) : {first})"
        before, sums = code.names.fresh("before"), code.names.fresh("sums")
        code.line(f"v{c_type} {before} = {{0}};")
        self.body += [
            f"v{c_type} {sums} = {bare(source)};",
            f"PREFIX_SUM({sums});",
            f"{sums} += {before};",
            f"{before} = splat_{c_type}({sums}[W - 1]);",
        ]
        if self.is_lean or not may_be_long(node, (self.axis,)):
            return sums
        blocks, base = code.names.fresh("blocks"), code.names.fresh("base")
        code.line(f"f64 {blocks} = 0;")
        code.line(f"vf32 {base} = {{0}};")
        self.between_blocks.append(f"{base} = splat_f32({blocks} += {before}[0]); {before} = splat_f32(0);")
        return f"({sums} + {base})"

    def _fetch(self, fetches: Fetches) -> list[str]:
        """Statements that fetch this pass's part for one span of the row."""
        code, part = self.code, self.code.names.fresh("part")
        found = f"part_of({code.count(self.axis)}, {self.at}, {fetches.start}, {fetches.length}, {fetches.reach})"
        statements = [f"const i64 {part} = {found};"]
        for stream, ahead in fetches.aheads.items():
            later, step = code.names.fresh(f"{stream.memory.name}_later"), density(stream, self.axis)
            code.line(f"const i64 {later} = {self.position.locate(stream, at_start=[self.axis])[1]} + {ahead};")
            scale = f" * {step.numerator}" * (step.numerator != 1) + f" / {step.denominator}" * (step.denominator != 1)
            length = math.ceil(abs(step) * fetches.length)
            fetch = f"PREFETCH_SPAN({code.names.of(stream.memory)}, {later} + {part}{scale}, {length});"
            statements.append(
                f"if (!{code.is_streamed(stream.memory)}) {fetch}" if code.plan.may_stream(stream) else fetch
            )
        return statements
