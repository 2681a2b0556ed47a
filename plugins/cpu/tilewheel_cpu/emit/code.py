"""The text under construction, and the C names of all that it speaks of."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tilewheel import analysis, ir
from tilewheel.ir import Axis, Value, bare

from tilewheel_cpu.emit.spellings import literal, memory_type, spell, value_type
from tilewheel_cpu.schedule.bands import Band
from tilewheel_cpu.schedule.buffers import Buffer
from tilewheel_cpu.schedule.planning import Plan


class Code:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = ir.Names()
        self.bounds = analysis.LoopBounds(plan.program)
        self.loaded = analysis.data_dependent(plan.program)
        self.lines: list[str] = []
        self.scratch: dict[str, tuple[bool, str, str]] = {}
        """Whether it is rare, the type and the size in bytes of each array in a thread's scratch."""
        self.constants: dict[str, tuple[str, str]] = {}
        """The type and the value of what instances need and is the same for all."""
        self.definitions: dict[str, None] = {}
        self.per_lane: set[Value] = set()
        """Scalars that are arrays, with an element for each thread of a subgroup."""
        self.in_range: set[tuple[Value, Value]] = set()
        """Indices that a test around the current line has found to be below these extents."""
        self.sums: dict[ir.Carry, str] = {}
        """The names of the `long_sum`s of carries."""
        self.borrowed: dict[Buffer, tuple[str, str]] = {}
        """The start and the pitch of tiles that may lie in an output."""
        self._depth = 0
        self._noted: tuple[str, int] | None = None

    def line(self, text: str = "") -> None:
        self.lines.append("  " * self._depth + text if text else "")

    @contextlib.contextmanager
    def block(self, head: str = "", end: str = "}") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(end)

    def initialise(self, declaration: str, items: Iterable[str]) -> None:
        with self.block(f"{declaration} =", "};"):
            for item in items:
                self.line(f"{item},")

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis], is_unrolled: bool = False) -> Iterator[None]:
        """A scope that runs at each position of the axes' tiles."""
        with contextlib.ExitStack() as stack:
            for axis in axes:
                at, hint = self.at(axis), '_Pragma("GCC unroll 2") ' if is_unrolled and axis is axes[-1] else ""
                stack.enter_context(self.block(f"{hint}for (i64 {at} = 0; {at} < {self.count(axis)}; ++{at})"))
            if not axes:
                stack.enter_context(self.block())
            yield

    def poll(self, region: ir.Region) -> None:
        """Ends a step of the region. Its inner loops count for themselves."""
        nodes = list(ir.blocks(region)[0])
        for node in nodes:
            nodes += [inner for block in ir.blocks(node) for inner in block] if isinstance(node, ir.If) else []
        shapes = dict.fromkeys(map(ir.loop_axes, nodes))
        largest = (axes for axes in shapes if axes and not any(set(axes) < set(other) for other in shapes))
        elements = [" * ".join(map(self.count, axes)) for axes in largest]
        self.line(f"POLL({' + '.join([*elements, str(len(nodes) // 8 + 1)])})")

    def volume(self, axes: Sequence[Axis]) -> str:
        """The most positions that a tile with these axes can have."""
        return " * ".join(map(self.size, axes)) or "1"

    def note(self, location: ir.Location) -> None:
        if self._noted != (location.file, location.line):
            self._noted = location.file, location.line
            self.line(f"// {ir.source_note(location)}")

    def scalar(self, value: Value) -> str:
        if isinstance(value, ir.Const):
            return literal(value.value, value.dtype)
        return self.names.of(value) + "[lane]" * (value in self.per_lane)

    def define(self, value: Value, expression: str, is_const: bool = True) -> None:
        declaration = "" if value in self.per_lane else f"{'const ' * is_const}{value_type(value.dtype)} "
        self.line(f"{declaration}{self.scalar(value)} = {bare(expression)};")

    def polynomial(self, polynomial: analysis.Polynomial) -> str:
        return polynomial.text(lambda value: f"(i64){self.scalar(value)}")

    def at(self, axis: Axis) -> str:
        """The position along the axis's tile, from 0."""
        return f"{self.names.of(axis)}at"

    def count(self, axis: Axis) -> str:
        return f"{self.names.of(axis)}.count"

    def start(self, axis: Axis) -> str:
        return f"{self.names.of(axis)}.start"

    def size(self, axis: Axis) -> str:
        return f"{self.names.of(axis)}.size"

    def count_of(self, level: ir.Tiles | ir.Range) -> str:
        """The number of a level's steps."""
        step = self.size(level.axis) if isinstance(level, ir.Tiles) else self.scalar(level.step)
        return self.steps(level.start, level.stop, step)

    def steps(self, start: Value | None, stop: Value, step: str = "1") -> str:
        first = self.scalar(start) if start else "0"
        is_dim = (first, step) == ("0", "1") and stop in self.plan.program.dims
        return f"(i64){self.scalar(stop)}" if is_dim else f"steps({first}, {self.scalar(stop)}, {step})"

    def step_and_steps(self, level: ir.Range) -> tuple[str, str]:
        """The number of a loop's current step, and how many it has."""
        return f"{self.names.of(level.counter)}step", f"{self.names.of(level.counter)}steps"

    def operand(self, memory: ir.Memory) -> str:
        return f"call->operands[{self.plan.program.operands.index(memory)}]"

    def is_banded(self, band: Band) -> str:
        return "is_column_major(&{}, {}, {})".format(self.operand(band.access.memory), *band.places)

    def stride(self, memory: ir.Memory, place: int) -> str:
        return f"{self.names.of(memory)}stride{place}"

    def is_copy(self, memory: ir.Memory) -> str:
        """Whether this thread adds to a copy of the operand."""
        return f"{self.names.of(memory)}is_copy"

    def unless_private(self, memory: ir.Memory, statement: str) -> str:
        return f"if (!{self.is_copy(memory)}) {statement}" if memory in self.plan.sharing.privatised else statement

    def lost(self, memory: ir.Memory) -> str:
        """The bytes from a cell to what its roundings have lost, or 0 if the launch adds few terms to it."""
        return f"{self.names.of(memory)}lost" if memory in self.plan.compensated else "0"

    def spell(self, node: ir.Map, args: Sequence[str], is_vector: bool) -> str:
        text = spell(node, args, is_vector)
        return f"rounded_{value_type(node.dtype, is_vector)}({bare(text)})" if node in self.plan.rounded else text

    def is_streamed(self, memory: ir.Memory) -> str:
        name, size = f"{self.names.of(memory)}is_streamed", memory.dtype.bytes
        sizes = f"{size} * {self.cells(memory)}, {size}ll * {self.scalar(memory.extents[-1])}"
        # In place, its lines have just been read, and streaming would throw them out of the cache.
        alike = (each.mode is ir.Mode.IN and each.dtype is memory.dtype for each in self.plan.program.operands)
        apart = (f"{self.names.of(memory)} != call->operands[{place}].data" for place, may in enumerate(alike) if may)
        self.constants[name] = "bool", " && ".join([f"is_streamed(job, {self.names.of(memory)}, {sizes})", *apart])
        return name

    def cells(self, memory: ir.Memory) -> str:
        return " * ".join(f"(i64){self.scalar(extent)}" for extent in memory.extents) or "1"

    def defined(self, functions: str, dtype: ir.DType) -> str:
        """Has the runtime's macro of this name define its functions for a dtype, and gives their suffix."""
        self.definitions[f"DEFINE_{functions}({memory_type(dtype)}, {8 * dtype.bytes})"] = None
        return memory_type(dtype)

    def reserve(self, name: str, c_type: str, factors: Sequence[str], is_rare: bool = False) -> str:
        """Adds an array of the product of `factors` elements to the scratch. Those that are rarely touched go last."""
        self.scratch[name] = is_rare, c_type, " * ".join([f"1.0 * sizeof({c_type})", *factors])
        return name

    def buffer(self, buffer: Buffer) -> str:
        *outer, last = map(self.size, buffer.axes)
        return self.reserve(self.names.of(buffer), value_type(buffer.dtype), [*outer, f"padded({last})"])

    def pitch(self, buffer: Buffer, axis: Axis | None) -> str:
        """The elements between neighbours along `axis`, or in the whole tile. Short tiles are stored densely."""
        inner = [self.count(other) for other in buffer.axes[buffer.axes.index(axis) + 1 if axis else 0 :]]
        if not inner:
            return "1"
        return " * ".join(
            [*inner[:-1], self.borrowed[buffer][1] if buffer in self.borrowed else f"padded({inner[-1]})"]
        )

    def address(self, value: Value, at_start: Sequence[Axis] = (), start: str = "") -> str:
        """Of a stored tile's element at the current position, or at position 0 along the axes `at_start`.

        With `start`, of the same place in an array that is laid out like the tile.
        """
        buffer = self.plan.buffers[value]
        terms = [f"{self.at(axis)} * {self.pitch(buffer, axis)}" for axis in buffer.axes if axis not in at_start]
        start = start or (self.borrowed[buffer][0] if buffer in self.borrowed else self.buffer(buffer))
        return " + ".join([start, *(term.removesuffix(" * 1") for term in terms)])

    def copy_tile(self, to: Value, source: Value) -> None:
        buffers = self.plan.buffers[to], self.plan.buffers[source]
        if buffers[0] is not buffers[1]:
            self.line(f"__builtin_memcpy({', '.join(map(self.buffer, buffers))}, {self.tile_bytes(to)});")

    def tile_bytes(self, value: Value) -> str:
        return f"sizeof({value_type(value.dtype)}) * {self.pitch(self.plan.buffers[value], None)}"
