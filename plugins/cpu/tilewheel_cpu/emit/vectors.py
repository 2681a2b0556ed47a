"""Prints values one vector at a time, for the rows of nests and for strips."""

from __future__ import annotations

from collections.abc import Iterator

from tilewheel import analysis, ir, passes
from tilewheel.ir import Axis, Value, bare

from tilewheel_cpu.analysis.accesses import direct_form, is_piecewise_straight, walks_a_line
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.emit.spellings import from_memory, memory_type, to_memory, value_type


class Vectors:
    """What holds for all of a row is printed at once. The statements for each vector are collected.

    In them `lanes` is the number of elements that the vector has.
    """

    def __init__(self, code: Code, axis: Axis) -> None:
        self.code = code
        self.axis = axis
        self.at = code.at(axis)
        self.position = Position(code)
        self.vectors: dict[Value, str] = {}
        self.places: dict[Value, str] = {}
        """Where the lanes of some of those also lie side by side in memory."""
        self.body: list[str] = []
        self.writes: list[str] = []
        """They end the body, since a tile may overwrite one that the body still reads."""
        self.after: list[str] = []
        self.needs_lanes = False

    def load_line(self, load: ir.Load) -> str:
        raise NotImplementedError

    def named(self, hint: str, c_type: str, expression: str) -> str:
        name = self.code.names.fresh(hint)
        self.body.append(f"const {c_type} {name} = {bare(expression)};")
        return name

    def pointer(self, value: Value) -> str:
        """A name for the start of this row in a stored tile."""
        name = self.code.names.fresh(f"{value.name}_row")
        self.code.line(f"{value_type(value.dtype)}* const {name} = {self.code.address(value, [self.axis])};")
        return name

    def vector(self, value: Value) -> str:
        if value in self.vectors:
            return self.vectors[value]
        c_type = value_type(value.dtype)
        if self.axis in value.axes:
            self.places[value] = f"{self.pointer(value)} + {self.at}"
            self.vectors[value] = self.named(value.name or "t", f"v{c_type}", f"load_{c_type}({self.places[value]}, W)")
        elif value in self.code.plan.buffers:
            name = self.code.names.fresh(value.name or "t")
            self.code.line(f"const {c_type} {name} = {bare(self.position.of(value))};")
            self.vectors[value] = f"splat_{c_type}({name})"
        else:
            self.vectors[value] = f"splat_{c_type}({bare(self.position.of(value))})"
        return self.vectors[value]

    def expression(self, node: Value) -> str:
        code = self.code
        match node:
            case ir.Const():
                return f"splat_{value_type(node.dtype)}({bare(code.scalar(node))})"
            case ir.Index():
                return f"(LANES + (i32)({code.start(self.axis)} + {self.at}))"
            case ir.Map(_, args):
                return code.spell(node, list(map(self.vector, args)), is_vector=True)
        assert isinstance(node, ir.Load)
        loaded = self.load_line(node) if walks_a_line(node, self.axis) else self._gather(node)
        return from_memory(loaded, node.dtype, is_vector=True)

    def _locate(self, access: ir.Load | ir.Store) -> tuple[str, str, dict[int, str]]:
        """Names where the row starts, which lanes are in range, and by place the i32 indices that differ among them."""
        code, memory, indices = self.code, access.memory, {}
        for place, index in enumerate(access.indices):
            form = direct_form(index)
            if form and self.axis in form.coefficients:
                first, step = self.position.linear(form, ()), code.polynomial(form.coefficients[self.axis])
                indices[place] = self.named("index", "vi32", f"stepped_index({first}, {step})")
            elif not form and self.axis in index.axes:
                indices[place] = self.named("index", "vi32", f"narrow_index_v{index.dtype}({bare(self.vector(index))})")
        others, offset = self.position.locate(access, [*indices], [self.axis])
        extents = [code.scalar(memory.extents[place]) for place in indices]
        is_there, start = code.names.fresh("is_there"), code.names.fresh(f"{memory.name}_start")
        code.line(f"const bool {is_there} = {' && '.join([others or 'true', *(f'{each} > 0' for each in extents)])};")
        found = f"{is_there} ? {code.names.of(memory)} + ({offset}) : (void*)&NOTHING"
        code.line(f"{'const ' * isinstance(access, ir.Load)}{memory_type(memory.dtype)}* const {start} = {found};")
        tests = [f"are_below({i}, {is_there} ? {end} : 0)" for i, end in zip(indices.values(), extents, strict=True)]
        return start, " & ".join(tests) or f"splat_i32(-{is_there})", indices

    def _cell(self, access: ir.Load | ir.Store, start: str, indices: dict[int, str]) -> str:
        terms = [f"{name}lanes[lane] * {self.code.stride(access.memory, place)}" for place, name in indices.items()]
        return f"{start}[{' + '.join(terms) or 0}]"

    def _are_neighbours(self, access: ir.Load | ir.Store, inside: str, indices: dict[int, str]) -> str | None:
        """The test for one run of memory, where the index makes that likely."""
        last = len(access.indices) - 1
        if [*indices] != [last] or not is_piecewise_straight(access.indices[last], self.axis):
            return None
        return f"are_neighbours({indices[last]}, {inside}, {self.code.stride(access.memory, last)})"

    def _shortcuts(self, load: ir.Load, start: str, inside: str, indices: dict[int, str]) -> Iterator[tuple[str, str]]:
        """Tests for what is quicker than a gather, each with the cells."""
        if len(indices) != 1:
            return
        code, ((place, index),), (*others, channels) = self.code, indices.items(), load.memory.extents
        c_type, stride = memory_type(load.dtype), code.stride(load.memory, place)
        # Only a computed index is at all likely to stay within a vector or two.
        is_near = load.dtype.bits == 32 and load.indices[place] not in code.loaded
        row = f"{index}, {inside}, {code.scalar(load.memory.extents[place])}, {stride}"
        if is_run := self._are_neighbours(load, inside, indices):
            yield f"LIKELY({is_run})", f"load_{c_type}({start} + {index}[0], W)"
        elif is_near and place == len(others):
            yield f"are_in_a_window({row})", f"pick_from_window({start}, {index})"
        else:
            listed = analysis.without_exact_casts(load.indices[place])
            is_channel = is_near and place == len(others) - 1 and ir.constant(channels) in passes.CHANNELS
            if is_channel:
                yield f"are_in_two_windows({row})", f"pick_from_two_windows({start}, {index}, {stride})"
            if listed in self.places and listed.dtype.is_integer:
                # Each lane's index comes quicker from memory than from a vector.
                self.needs_lanes, test = (
                    True,
                    f"LIKELY(lanes == W && {stride} == 1 && lane_bits({inside}) == ALL_LANES)",
                )
                yield test, f"GATHER_LISTED({c_type}, {load.dtype.bytes * 8}, {start}, {self.places[listed]})"

    def _gather(self, load: ir.Load) -> str:
        c_type, (start, tests, indices) = self.code.defined("GATHERS", load.dtype), self._locate(load)
        inside, name = self.named("inside", "vi32", tests), self.code.names.fresh(load.memory.name)
        fill = to_memory(self.position.of(load.fill), load.dtype, is_vector=False) if load.fill else "0"
        fill = f"splat_{c_type}({fill})"
        memory, stride = load.memory, self.code.stride
        reach = [f"reach_of({self.code.scalar(memory.extents[place])}, {stride(memory, place)})" for place in indices]
        offsets = [f"{index} * (i32){stride(memory, place)}" for place, index in indices.items()] or ["splat_i32(0)"]
        self.code.line(f"const bool {name}is_near = {' + '.join(reach) or 0} <= INT32_MAX;")
        lines = [
            f"if (LIKELY({name}is_near)) {{",
            f"  {name} = gather_{c_type}({start}, ({' + '.join(offsets)}) & {inside});",
            "} else {",
            *(f"  LANE_ARRAY(i32, {index}lanes, {index} & {inside});" for index in indices.values()),
            f"  {name} = GATHER_SLOWLY({c_type}, {self._cell(load, start, indices)});",
            "}",
            f"if (!LIKELY(lane_bits({inside}) == ALL_LANES)) {name} = where_v{c_type}({inside}, {name}, {fill});",
        ]
        self._fetch_next_row(load, start, indices)
        self.body.append(f"v{c_type} {name};")
        shortcuts = list(self._shortcuts(load, start, inside, indices))
        self.body += [f"if ({test}) {name} = (v{c_type}){cells}; else" for test, cells in shortcuts]
        self.body += ["{", *(f"  {line}" for line in lines), "}"] if shortcuts else lines
        return name

    def _fetch_next_row(self, load: ir.Load, start: str, indices: dict[int, str]) -> None:
        """As for `x[m, index[m, k]]`, whose misses the hardware cannot foresee."""
        code, memory, last = self.code, load.memory, len(load.indices) - 1
        if last and [*indices] == [last] and not is_piecewise_straight(load.indices[last], self.axis):
            row = load.indices[last - 1]
            if isinstance(row, ir.Index) or row in code.bounds.ranges:
                lines, size = code.names.fresh("lines"), f"sizeof *{start} * {code.scalar(memory.extents[last])}"
                code.line(f"const i64 {lines} = lines_to_fetch(job, {size}, {code.count(self.axis)});")
                self.body.append(f"PREFETCH_ROW({start} + {code.stride(memory, last - 1)}, {self.at}, {lines});")

    def is_any(self, condition: Value) -> str:
        """An expression for after the last vector."""
        found = self.code.names.fresh("found")
        self.code.line(f"vi32 {found} = {{0}};")
        self.body.append(f"{found} |= LIVE(i32, {bare(self.vector(condition))}, 0);")
        return f"lane_bits({found})"

    def scatter(self, store: ir.Store) -> None:
        """One test skips a vector whose lanes are all out of range. A flag takes one test for the whole row."""
        self.needs_lanes = True
        if (flag := analysis.flag_of(store)) and self.axis in flag[0].axes and flag[0] in self.vectors:
            condition, site = flag
            cell = f"{self.code.names.of(store.memory)}[{site} * {self.code.stride(store.memory, 0)}]"
            is_set = f"{self.is_any(condition)} && is_below({site}, {self.code.scalar(store.memory.extents[0])})"
            self.after.append(self.position.stored(store, is_set, cell, self.code.scalar(store.value)))
            return
        dtype, (start, tests, indices) = store.memory.dtype, self._locate(store)
        inside = self.named("inside", "vi32", f"{tests} & (LANES < (i32)lanes)")
        value = self.named("stored", value_type(dtype, True), self.vector(store.value))
        arrays = [f"LANE_ARRAY(i32, {index}lanes, {index});" for index in indices.values()]
        arrays.append(f"LANE_ARRAY({value_type(dtype)}, {value}lanes, {value});")
        statement = self.position.stored(store, "", self._cell(store, start, indices), f"{value}lanes[lane]")
        if is_run := self._are_neighbours(store, inside, indices):
            whole = f"{start} + {indices[max(indices)]}[0], {to_memory(value, dtype, is_vector=True)}"
            self.writes.append(f"if ({is_run}) store_{memory_type(dtype)}({whole}, W); else")
        self.writes.append(f"if (lane_bits({inside})) {{")
        self.writes += [f"  {line}" for line in (*arrays, f"FOR_SET_LANES(lane_bits({inside}), {statement})")]
        self.writes.append("}")
