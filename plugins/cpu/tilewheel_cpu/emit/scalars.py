"""Prints work at one position: scalar statements, the elements of tiles, and the addresses of accesses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Node, Value, bare

from tilewheel_cpu.analysis.accesses import Access, direct_form, line_along
from tilewheel_cpu.emit import spellings
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.spellings import from_memory, memory_type, to_memory, value_type

_FETCHING = ("add", "sub", "and", "or", "xor")


class Position:
    """The current position of the loops around it, at which every value is a scalar."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.defined: set[Value] = set()

    def prepare(self, values: Iterable[Value], without: Axis | None = None) -> None:
        """Defines the inlined values that `values` need, apart from those that have the axis `without`."""
        for value in self.code.plan.fusion.expand(values)[0]:
            if without not in value.axes and value not in self.defined and not isinstance(value, ir.Const):
                self.define(value)

    def define(self, value: Value) -> None:
        self.code.define(value, self.expression(value))
        self.defined.add(value)

    def of(self, value: Value) -> str:
        if value.axes and value not in self.defined and value in self.code.plan.buffers:
            return f"(*({self.code.address(value)}))"
        return self.code.scalar(value)

    def expression(self, node: Value) -> str:
        code = self.code
        match node:
            case ir.Const():
                return code.scalar(node)
            case ir.Index(axis, part):
                past_start = {"start": "", "stop": f" + {code.count(axis)}", "lanes": f" + {code.at(axis)}"}
                return code.start(axis) + past_start[part]
            case ir.Map(_, args):
                return code.spell(node, list(map(self.of, args)), is_vector=False)
            case ir.Load(fill=fill):
                inside, cell = self.cell(node)
                loaded = from_memory(cell, node.dtype, is_vector=False)
                return f"{inside} ? {loaded} : {self.of(fill) if fill else 0}" if inside else loaded
        assert isinstance(node, ir.Atomic)
        inside, cell = self.cell(node)
        update = self._atomic(node.op, node.memory, cell, list(map(self.of, node.args)))
        return f"{inside} ? {update} : 0" if inside else update

    def statement(self, node: Node) -> None:
        if isinstance(node, Value):
            self.define(node)
        elif isinstance(node, ir.Store):
            self.code.line(self.stored(node, *self.cell(node), self.of(node.value)))
        elif isinstance(node, ir.Print):
            self._print(node)
        else:
            self.code.line("__atomic_thread_fence(__ATOMIC_SEQ_CST);")

    def index(self, index: Value, at_start: Sequence[Axis] = ()) -> str:
        """In 64 bits; at the start of the tile along the axes `at_start`."""
        form = direct_form(index)
        if form is None:
            return f"(i64){self.of(index)}"
        linear = self.linear(form, at_start)
        return linear if form.divisor == 1 else f"floordiv_i64({linear}, {form.divisor})"

    def linear(self, form: analysis.Affine, at_start: Sequence[Axis]) -> str:
        code = self.code
        terms = [code.polynomial(form.offset)] if form.offset.terms or not form.coefficients else []
        for axis, coefficient in form.coefficients.items():
            place = code.start(axis) + ("" if axis in at_start else f" + {code.at(axis)}")
            terms.append(place if coefficient.constant == 1 else f"({code.polynomial(coefficient)}) * ({place})")
        return " + ".join(terms)

    def _is_in_range(self, index: Value, extent: Value) -> bool:
        return (index, extent) in self.code.in_range or self.code.bounds.is_within(index, extent)

    def locate(self, access: Access, skipped: Sequence[int] = (), at_start: Sequence[Axis] = ()) -> tuple[str, str]:
        """Whether the indices are in range ("" if surely), and their offset. Leaves out the places `skipped`."""
        checks, terms = [], []
        for place, (index, extent) in enumerate(zip(access.indices, access.memory.extents, strict=True)):
            if place not in skipped:
                text = self.index(index, at_start)
                terms.append(f"{f'({text})' if ' ' in text else text} * {self.code.stride(access.memory, place)}")
                if not self._is_in_range(index, extent):
                    checks.append(f"is_below({text}, {self.code.scalar(extent)})")
        return " && ".join(checks), " + ".join(terms) or "0"

    def box_is_inside(self, access: Access) -> list[str]:
        """For an access to a box, the tests that all of its current tile is in range."""
        tests = []
        for index, extent in zip(access.indices, access.memory.extents, strict=True):
            if not self._is_in_range(index, extent):
                first, limit = self.index(index, index.axes), self.code.scalar(extent)
                tests.append(f"is_below({first}, {limit})")
                tests += [f"{first} + {self.code.count(axis)} <= {limit}" for axis in index.axes]
        return tests

    def cell(self, access: Access) -> tuple[str, str]:
        inside, offset = self.locate(access)
        return inside, f"{self.code.names.of(access.memory)}[{offset}]"

    def line(self, access: Access, axis: Axis, skipped: Sequence[int] = (), fields: Sequence[str] = ()) -> str:
        """The `tw_cpu_line` that an access walks along `axis`, as if the indices at `skipped` were 0."""
        code, memory, line = self.code, access.memory, line_along(access, axis)
        assert line is not None
        inside, offset = self.locate(access, [line.place, *skipped])
        form = direct_form(access.indices[line.place])
        assert form is not None
        first, step = self.linear(form, [axis]), code.polynomial(line.step)
        extent, stride = code.scalar(memory.extents[line.place]), code.stride(memory, line.place)
        start = f"(char*){code.names.of(memory)}", offset, inside or "true"
        repeats = [f".repeats = {line.repeats}"] if line.repeats > 1 else []
        every = *start, first, step, extent, stride, code.count(axis), *repeats, *fields
        return f"LINE({memory_type(memory.dtype)}, {', '.join(every)})"

    def fill_bits(self, load: ir.Load) -> str:
        if load.fill is None:
            return "0"
        return spellings.bits_of(to_memory(self.of(load.fill), load.dtype, is_vector=False), load.dtype)

    def stored(self, store: ir.Store, inside: str, cell: str, value: str) -> str:
        """The statement that writes or adds one element."""
        memory, plan = store.memory, self.code.plan
        if memory in plan.sharing.atomic:
            statement = self._atomic("add", memory, cell, [value])
        else:
            total = spellings.added(cell, value, memory.dtype, is_vector=False) if memory.mode.adds else value
            statement = f"{cell} = {bare(to_memory(total, memory.dtype, is_vector=False))}"
        if memory in plan.compensated:
            lost = self.code.lost(memory)
            statement = f"{lost} ? add_compensated(&{cell}, {lost}, {value}) : (void)({statement})"
        return f"if ({inside}) {statement};" if inside else f"{statement};"

    def _atomic(self, op: str, memory: ir.Memory, cell: str, args: Sequence[str]) -> str:
        dtype, combine = memory.dtype, ir.ATOMICS[op].combine
        is_private = isinstance(memory, ir.Shared)
        if op == "load":
            return cell if is_private else f"ATOMIC_LOAD({dtype}, &{cell})"
        update = spellings.operation(combine, dtype, ("old", args[0]), is_vector=False) if combine else args[-1]
        if op == "cas":
            update = f"{spellings.bits_of('old', dtype)} == {spellings.bits_of(args[0], dtype)} ? {update} : old"
        plain, atomic = (f"{how}_UPDATE({value_type(dtype)}, &{cell}, {bare(update)})" for how in ("PLAIN", "ATOMIC"))
        if op in _FETCHING and dtype.is_integer:
            atomic = f"__atomic_fetch_{op}(&{cell}, {args[0]}, __ATOMIC_RELAXED)"
        if memory in self.code.plan.sharing.privatised:
            return f"({self.code.is_copy(memory)} ? {plain} : {atomic})"
        return plain if is_private else atomic

    def _print(self, node: ir.Print) -> None:
        def field(value: Value, spec: str) -> tuple[str, ir.DType, str]:
            x, dtype = self.of(value), value.dtype
            # printf would show the sign of a NaN.
            shown = (
                f"{x} != {x} ? NOT_A_NUMBER : {x}" if dtype.is_float else f"(long long){x}" if dtype.bits == 64 else x
            )
            return spec, dtype, shown

        arguments = ir.printf_arguments(node.texts, [*map(field, node.args, node.formats)], long="ll", end="\n")
        self.code.line(f"printf({arguments});")
        self.code.line("fflush(stdout);")
