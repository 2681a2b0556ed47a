"""Prints loops, and reductions across rows, that work on one strip of a tile at a time in registers.

A value along the vector axis is an array with a vector for each `u`, and the C compiler unrolls every loop over `u`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tilewheel import ir
from tilewheel.ir import Axis, Node, Value, bare

from tilewheel_cpu.analysis.accesses import computed_inputs, density, walks_a_line
from tilewheel_cpu.analysis.sums import may_be_long
from tilewheel_cpu.emit import sums
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.levels import repeat
from tilewheel_cpu.emit.spellings import identity, memory_type, operation, to_memory, value_type
from tilewheel_cpu.emit.vectors import Vectors
from tilewheel_cpu.schedule.fusion import Nest
from tilewheel_cpu.schedule.strips import StripLoop


def print_strip_loop(code: Code, step: StripLoop) -> None:
    loop = step.loop
    code.note(loop.location)
    for result in ir.results(loop):
        if not result.axes:
            code.define(result, "0", is_const=False)
    strip = _Strip(code, step.axes[-1], step.vectors, step)
    # Every strip takes about as many terms, so the last speaks for all.
    terms = {carry: code.names.fresh("terms") for carry in loop.carries if carry in code.plan.long_sums}
    for name in terms.values():
        code.line(f"i64 {name} = 0;")
    with code.loops(step.axes[:-1]), strip.each():
        inlined, leaves = code.plan.fusion.expand(step.inputs)
        strip.block([*(leaf for leaf in leaves if strip.axis in leaf.axes), *inlined], is_live=True)
        for carry, finish in strip.loop(loop).items():
            code.line(f"{terms[carry]} = {finish};")
        for carry in loop.carries:
            if carry.result in code.plan.buffers or not carry.result.axes:
                strip.write(carry.result, strip.of(carry.inside))
        strip.flush()
    for carry, name in terms.items():
        if code.plan.long_sums[carry].outer:
            sums.pass_on(code, carry, name)


def print_strip_reductions(code: Code, nest: Nest) -> None:
    *outer, rows, axis = nest.axes
    reductions = [root for root in nest.roots if isinstance(root, ir.Reduce)]
    strip = _Strip(code, axis, nest.strip_vectors, None)
    with code.loops(outer), strip.each():
        totals = {node: strip.declare(node, f"splat_{value_type(node.dtype)}({identity(node)})") for node in reductions}
        strip.flush()
        long = {node: strip.start_sum() for node in reductions if may_be_long(node, node.over)}
        with code.loops([rows]):
            for root in nest.roots:
                inlined = code.plan.fusion.expand(computed_inputs(root))[0]
                strip.block([node for node in (*inlined, root) if node not in totals], is_live=True)
            for node, total in totals.items():
                strip.body.append(f"{total} = {bare(_joined(node, strip.vector(node.source), total))};")
            strip.flush()
            for node, name in long.items():
                code.line(f"COUNT_STRIP_TERMS({name}, 1, {totals[node].removesuffix('[u]')})")
        code.line(f"POLL({code.count(rows)} * {nest.strip_vectors} + 1)")
        for node, total in totals.items():
            if node in long:
                code.line(f"FINISH_STRIP_SUM({long[node]}, {total.removesuffix('[u]')});")
            strip.write(node, _joined(node, total, strip.stored(node)) if node in code.plan.fusion.running else total)
        strip.flush()


def print_jammed_reduction(code: Code, nest: Nest) -> None:
    """The C compiler merges the loads that the two positions share. After an odd count, the last is done twice."""
    (node,), (*outer, pair, rows, axis), vectors = nest.roots, nest.axes, nest.strip_vectors
    assert isinstance(node, ir.Reduce)
    first, totals, c_type = code.names.fresh(f"{pair.name}_pair"), code.names.fresh("totals"), value_type(node.dtype)
    total, strip = f"{totals}[v * {vectors} + u]", _Strip(code, axis, vectors, None)

    @contextlib.contextmanager
    def both(condition: str = "") -> Iterator[None]:
        with code.block(f"UNROLLED(v, 2){condition}"):
            code.line(f"const i64 {code.at(pair)} = minimum_i64({first} + v, {code.count(pair)} - 1);")
            yield
            strip.flush()

    pairs = f"for (i64 {first} = 0; {first} < {code.count(pair)}; {first} += 2)"
    with code.loops(outer), code.block(pairs), strip.each():
        code.line(f"v{c_type} {totals}[{2 * vectors}];")
        code.line(f"UNROLLED(u, {2 * vectors}) {totals}[u] = splat_{c_type}({identity(node)});")
        long = sums.start_sum(code, [f"{2 * vectors} * W"]) if may_be_long(node, node.over) else None
        with code.loops([rows]):
            with both():
                strip.block(code.plan.fusion.expand(computed_inputs(node))[0], is_live=True)
                strip.body.append(f"{total} = {bare(_joined(node, strip.vector(node.source), total))};")
            if long:
                code.line(f"COUNT_STRIP_TERMS({long}, 1, {totals})")
        code.line(f"POLL({code.count(rows)} * {2 * vectors} + 1)")
        if long:
            code.line(f"FINISH_STRIP_SUM({long}, {totals});")
        with both(f" if ({first} + v < {code.count(pair)})"):
            strip.write(node, _joined(node, total, strip.stored(node)) if node in code.plan.fusion.running else total)


def _joined(node: ir.Reduce, x: str, y: str) -> str:
    return operation(ir.REDUCTIONS[node.op].combine, node.dtype, (x, y), is_vector=True)


class _Strip(Vectors):
    def __init__(self, code: Code, axis: Axis, vectors: int, step: StripLoop | None) -> None:
        super().__init__(code, axis)
        self._count, self._width, self._step = vectors, f"{vectors} * W", step
        self._first = code.names.fresh(f"{axis.name}_first")
        self._arrays: dict[Value, str] = {}
        self._blocks: dict[Node, str] = {}

    @contextlib.contextmanager
    def each(self) -> Iterator[None]:
        first, count = self._first, self.code.count(self.axis)
        with self.code.block(f"for (i64 {first} = 0; {first} < {count}; {first} += {self._width})"):
            yield

    def flush(self) -> None:
        """Prints the collected statements. Vectors past the end of the tile repeat the first, with no lanes."""
        code, first = self.code, self._first
        if self.body or self.writes:
            with code.block(f"UNROLLED(u, {self._count})"):
                code.line(f"STRIP_VECTOR({self.at}, {first}, {code.count(self.axis)});")
                for line in self.body + self.writes:
                    code.line(line)
        for line in self.after:
            code.line(line)
        self.body, self.writes, self.after, self.vectors = [], [], [], dict(self._arrays)

    def of(self, value: Value) -> str:
        return self.vector(value) if self.axis in value.axes else self.position.of(value)

    def stored(self, value: Value) -> str:
        return f"load_{value_type(value.dtype)}({self.pointer(value)} + {self.at}, W)"

    def write(self, value: Value, text: str) -> None:
        if self.axis in value.axes:
            self.writes.append(
                f"if (lanes > 0) store_{value_type(value.dtype)}({self.pointer(value)} + {self.at}, {text}, W);"
            )
        else:
            self.code.line(f"{bare(self.position.of(value))} = {text};")

    def start_sum(self) -> str:
        return sums.start_sum(self.code, [self._width])

    def _variable(self, like: Value) -> str:
        is_vector, name = self.axis in like.axes, self.code.names.fresh(like.name or "t")
        self.code.line(f"{value_type(like.dtype, is_vector)} {name}{f'[{self._count}]' if is_vector else ''};")
        return f"{name}[u]" if is_vector else name

    def _assign(self, variable: str, text: str) -> None:
        (self.body.append if variable.endswith("[u]") else self.code.line)(f"{variable} = {bare(text)};")

    def declare(self, value: Value, text: str | None) -> str:
        if self.axis in value.axes:
            variable = self._arrays[value] = self.vectors[value] = self._variable(value)
        else:
            self.code.line(f"{value_type(value.dtype)} {(variable := self.code.scalar(value))};")
            self.position.defined.add(value)
        if text:
            self._assign(variable, text)
        return variable

    def block(self, nodes: Iterable[Node], is_live: bool = False) -> None:
        for node in nodes:
            is_needed = is_live or (self._step and node in self._step.live)
            if not is_needed or node in self._arrays or node in self.position.defined:
                continue
            if isinstance(node, ir.Loop):
                for carry, finish in self.loop(node).items():
                    sums.pass_on(self.code, carry, finish)
                for carry in node.carries:
                    self.declare(carry.result, self.of(carry.inside))
            elif isinstance(node, ir.If):
                self._branch(node)
            elif isinstance(node, ir.Reduce):
                self._any(node)
            elif isinstance(node, Value) and node in self.code.plan.buffers:
                self.declare(node, self.stored(node))
            elif self.axis not in ir.loop_axes(node):
                if not isinstance(node, ir.Const):
                    self.position.statement(node)
            elif isinstance(node, ir.Store):
                self._store(node)
            elif isinstance(node, Value):
                self.declare(node, self.expression(node))

    def _any(self, node: ir.Reduce) -> None:
        bits = self.is_any(node.source)
        self.flush()
        self.code.define(node, f"-({bits} != 0)")

    def _set_all(self, variables: Sequence[str], values: Sequence[Value]) -> None:
        """Each tile among `values` is a copy of its own, but a scalar may be another of the variables."""
        self.flush()
        held = [self.of(value) if value.axes else self._variable(value) for value in values]
        for variable, value in zip(held, values, strict=True):
            if not value.axes:
                self._assign(variable, self.of(value))
        for variable, text in zip(variables, held, strict=True):
            self._assign(variable, text)
        self.flush()

    def loop(self, loop: ir.Loop) -> dict[ir.Carry, str]:
        """Gives the expressions that end its long sums."""
        code = self.code
        assert isinstance(loop.over, ir.Range | ir.While)
        insides = {carry: self.declare(carry.inside, self.of(carry.initial)) for carry in loop.carries}
        self.flush()
        long = {carry: inside.removesuffix("[u]") for carry, inside in insides.items() if carry in code.plan.long_sums}
        code.sums |= {carry: self.start_sum() for carry in long}
        blocks = [self._start_block(group) for group in self._step.blocks[loop]] if self._step else []
        with repeat(code, loop.over):
            self.block(loop.body)
            self._set_all([*insides.values()], [carry.update for carry in loop.carries])
            for carry, array in long.items():
                code.line(f"COUNT_STRIP_TERMS({code.sums[carry]}, {sums.terms_of_a_step(code, carry)}, {array})")
            code.line(f"POLL({self._count * len(loop.body) // 4 + 1})")
        for block in blocks:
            code.line(f"finish_block(&{block});")
        return {carry: f"FINISH_STRIP_SUM({code.sums[carry]}, {array})" for carry, array in long.items()}

    def _branch(self, node: ir.If) -> None:
        results = [self.declare(merge.result, None) for merge in node.merges]
        self.flush()
        for arm, head in enumerate((f"if ({self.code.scalar(node.condition)})", "else")):
            with self.code.block(head):
                self.block(ir.blocks(node)[arm])
                self._set_all(results, [(merge.then, merge.otherwise)[arm] for merge in node.merges])

    def _start_block(self, group: Sequence[ir.Load | ir.Store]) -> str:
        code, memory, last = self.code, group[0].memory, len(group[0].indices) - 1
        name, is_read = code.names.fresh(f"{memory.name}_block"), any(isinstance(node, ir.Load) for node in group)
        part = f"part_of_line({self.position.line(group[0], self.axis, [last])}, {self._first}, {self._width})"
        columns = f"{code.scalar(memory.extents[last])}, {code.stride(memory, last)}"
        cells = code.reserve(f"{name}cells", memory_type(memory.dtype), ["BLOCK_COLUMNS", self._width])
        code.line(f"tw_cpu_block {name} = start_block({part}, {self._width}, {columns}, {int(is_read)}, {cells});")
        self._blocks |= dict.fromkeys(group, name)
        return name

    def _find(self, access: ir.Load | ir.Store, found: str, otherwise: str) -> None:
        if block := self._blocks.get(access):
            where = f"&{block}, {self.position.index(access.indices[-1])}"
            size = f"{self._width} * sizeof({memory_type(access.memory.dtype)})"
            otherwise = (
                f"holds({where}) ? column_of({where}, {size}, {int(isinstance(access, ir.Store))}) : {otherwise}"
            )
        self.code.line(f"const strided {found} = {otherwise};")

    def _part(self, access: ir.Load | ir.Store) -> tuple[str, str, str]:
        """Names the access's part of its line, where that will lie, and its spare."""
        code = self.code
        part, found, spare = (code.names.fresh(f"{access.memory.name}_{word}") for word in ("part", "strip", "spare"))
        line = self.position.line(access, self.axis)
        code.line(f"const tw_cpu_line {part} = part_of_line({line}, {self._first}, {self._width});")
        return part, found, code.reserve(spare, memory_type(access.memory.dtype), [self._width])

    def load_line(self, load: ir.Load) -> str:
        part, found, spare = self._part(load)
        fill = self.position.fill_bits(load)
        if density(load, self.axis) == 1 and load not in self._blocks:
            self.code.line(f"const tw_cpu_clipped {found} = read_whole_strip({part}, {self._width}, {spare}, {fill});")
            is_whole = f"has_cells({found}, 0, {self._width})"
            return f"load_clipped_{self.code.defined('CLIPPED', load.dtype)}({found}, u * W, {is_whole}, {fill})"
        self._find(load, found, f"read_strip({part}, {self._width}, {spare}, {fill})")
        return f"load_strided_{self.code.defined('GATHERS', load.dtype)}({found}, u)"

    def _store(self, store: ir.Store) -> None:
        """It ends a run of statements, since what follows may read its cells."""
        if walks_a_line(store, self.axis):
            (part, found, spare), dtype = self._part(store), store.memory.dtype
            self._find(store, found, f"start_strip({part}, {self._width}, {spare})")
            value = to_memory(self.vector(store.value), dtype, is_vector=True)
            self.writes.append(f"store_strided_{self.code.defined('GATHERS', dtype)}({found}, u, {bare(value)});")
            self.after.append(f"finish_strip({part}, {found}, {spare});")
        else:
            self.scatter(store)
        self.flush()
