"""Prints per-thread statements on registers and shared memory. It knows tiles, and nothing of the IR's nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.ir import Axis, DType, bare

from tilewheel_simt.dialect.code import Code, all_of
from tilewheel_simt.dialect.spelling import Space
from tilewheel_simt.layout.bits import (
    Bit,
    Layout,
    Position,
    SharedTile,
    Tile,
    counted,
    gather,
    log2,
    owner_conditions,
    restricted,
    spread,
    thread_position,
)
from tilewheel_simt.schedule.tiling import Schedule

# Longer loops stay loops, with their arrays in local memory: unrolled, they would take minutes to compile.
_MOST_UNROLLED = 256


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class NeedsBlock(Exception):
    """The threads of a team have to meet in a way for which the dialect has no words."""


class Arena:
    """Shared memory: first what is kept, then `scratch`, which each step uses between barriers of its own."""

    def __init__(self) -> None:
        self.kept = 0
        self.scratch = 0
        self.scratch_alignment = 32

    def keep(self, size: int, alignment: int) -> int:
        offset = round_up(self.kept, alignment)
        self.kept = offset + size
        return offset

    @property
    def scratch_start(self) -> int:
        return round_up(self.kept, self.scratch_alignment)

    @property
    def bytes(self) -> int:
        return round_up(self.scratch_start + self.scratch, 32)


class Writer:
    group = ""
    """Where subgroups multiply in groups: the variable that numbers those."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.dialect = schedule.machine.dialect
        self.names = ir.Names()
        self.arena = Arena()
        self.code = Code()

    def line(self, text: str) -> None:
        self.code.items.append(text)

    def assign(self, target: str, value: str) -> None:
        self.line(f"{target} = {bare(value)};")

    def barrier(self) -> None:
        threads, dialect = self.schedule.threads, self.dialect
        if self.schedule.teams == 1:
            self.line(dialect.barrier)
        elif threads > 1:
            if not dialect.team_barrier:
                raise NeedsBlock
            self.line(dialect.team_barrier.format(threads))

    @contextlib.contextmanager
    def into(self, code: Code) -> Iterator[None]:
        before, self.code = self.code, code
        yield
        self.code = before

    @contextlib.contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        yield
        self.line("}")

    def when(self, conditions: list[str]) -> contextlib.AbstractContextManager[None]:
        return self.braces(f"if ({bare(all_of(conditions))})") if conditions else contextlib.nullcontext()

    @contextlib.contextmanager
    def each(self, bits: Sequence[Bit], base: Position, counter: str = "i", braced: bool = False) -> Iterator[Position]:
        """A loop over the settings of `bits`. With none there is no loop, and no scope unless `braced`."""
        count = 1 << len(bits)
        if count > _MOST_UNROLLED:
            head = f"for (i32 {counter} = 0; {counter} < {count}; ++{counter})"
        else:
            head = f"tw_unrolled({counter}, {count})" if bits else ""
        with self.braces(head) if bits or braced else contextlib.nullcontext():
            yield {**base, **counted(bits, counter)}

    def registers(self, axes: Sequence[Axis], layout: Layout) -> tuple[Bit, ...]:
        return tuple(bit for bit in self.schedule.bits(axes) if bit not in layout)

    def elements(self, axes: Sequence[Axis], layout: Layout) -> contextlib.AbstractContextManager[Position]:
        """A loop over the elements that a thread holds."""
        return self.each(self.registers(axes, layout), thread_position(layout))

    def constant(self, number: ir.Number, dtype: DType) -> Tile:
        return Tile(dtype, lambda _: self.dialect.literal(number, dtype))

    def declare(self, stem: str, dtype: DType, axes: Sequence[Axis], layout: Layout) -> Tile:
        return self.array(stem, dtype, self.registers(axes, layout))

    def array(self, stem: str, dtype: DType, bits: Sequence[Bit]) -> Tile:
        """A new variable, with a register for each setting of `bits`."""
        name = self.names.fresh(stem)
        self.line(f"{self.dialect.type(dtype)} {name}{f'[{1 << len(bits)}]' if bits else ''};")
        return Tile(dtype, lambda at: f"{name}[{bare(gather(at[bit] for bit in bits))}]" if bits else name, name)

    def fill(self, target: Tile, source: Tile, axes: Sequence[Axis], layout: Layout) -> None:
        with self.elements(axes, layout) as at:
            self.assign(target.at(at), source.at(at))

    def copy(self, stem: str, source: Tile, axes: Sequence[Axis], layout: Layout) -> Tile:
        """A new variable that holds `source`."""
        if self.registers(axes, layout):
            self.fill(tile := self.declare(stem, source.dtype, axes, layout), source, axes, layout)
            return tile
        name = self.names.fresh(stem)
        self.assign(f"{self.dialect.type(source.dtype)} {name}", source.at(thread_position(layout)))
        return Tile(source.dtype, lambda _: name, name)

    def combined(self, op: str, *args: Tile) -> Tile:
        """A row of `OPS`, written out."""
        return Tile(args[0].dtype, lambda at: self.dialect.operation(op, args[0].dtype, [x.at(at) for x in args]))

    def vector(self, tile: Tile, positions: Sequence[Position]) -> str:
        unrounded = [tile.unrounded.at(at) for at in positions] if tile.unrounded else None
        return self.dialect.vector(tile.dtype, [tile.at(at) for at in positions], unrounded)

    def vector_bits(self, dtype: DType, contiguous: Sequence[Bit], registers: Sequence[Bit]) -> tuple[Bit, ...]:
        """The lowest of `contiguous` that one thread holds and one access can move."""
        count = 0
        while count < len(contiguous) and contiguous[count] in registers:
            count += 1
        while 1 << count > self.schedule.widest_vector(dtype):
            count -= 1
        return tuple(contiguous[:count])

    def shared_pointer(self, stem: str, dtype: DType, address: str) -> str:
        name, pointer = self.names.fresh(stem), self.dialect.pointer(self.dialect.stored_type(dtype), Space.SHARED)
        self.line(f"{pointer} {name} = ({pointer})({address});")
        return name

    def keep(self, form: SharedTile) -> SharedTile:
        """Room that nothing else uses."""
        offset = self.arena.keep(form.bytes, form.alignment)
        return replace(form, pointer=self.shared_pointer("kept", form.dtype, f"shared_memory + {offset}"))

    def scratch(self, *forms: SharedTile) -> list[SharedTile]:
        """Room that can be written now, and read after a barrier until the next call."""
        if self.schedule.teams > 1:
            raise NeedsBlock
        self.barrier()
        placed, end = [], 0
        for form in forms:
            offset = round_up(end, form.alignment)
            end = offset + form.bytes
            self.arena.scratch_alignment = max(self.arena.scratch_alignment, form.alignment)
            placed.append(replace(form, pointer=self.shared_pointer("staged", form.dtype, f"scratch + {offset}")))
        self.arena.scratch = max(self.arena.scratch, end)
        return placed

    def excess(self, size: int, bits: Sequence[Bit]) -> tuple[Bit, ...]:
        """The last of `bits`, along which to cut `size` bytes into pieces that fit in the scratch room."""
        room = max(self.schedule.machine.shared_bytes - self.arena.scratch_start, 1)
        return tuple(bits[max(0, len(bits) - log2(-(-size // room))) :])

    def _shared_vector(self, shared: SharedTile, registers: Sequence[Bit]) -> tuple[Bit, ...]:
        bits = self.vector_bits(shared.dtype, shared.columns, registers)
        while shared.pitch % (1 << len(bits)):
            bits = bits[:-1]
        return bits

    def as_vector(self, dtype: DType, width: int, space: Space, pointer: str, is_const: bool = False) -> str:
        return f"*({self.dialect.pointer(self.dialect.vector_type(dtype, width), space, is_const)})({pointer})"

    def unpack(self, target: Tile, positions: Sequence[Position], vector: str) -> None:
        for place, at in enumerate(positions):
            self.assign(target.at(at), self.dialect.vector_element(target.dtype, len(positions), vector, place))

    def write(
        self, shared: SharedTile, tile: Tile, axes: Sequence[Axis], layout: Layout, fixed: Position | None = None
    ) -> None:
        """The elements along `axes`, or the piece of them that lies at `fixed`."""
        base = {**thread_position(layout), **(fixed or {})}
        registers = [bit for bit in self.schedule.bits(axes) if bit not in base]
        vector = self._shared_vector(shared, registers)
        owns = owner_conditions(
            tuple(bit if bit in (*shared.columns, *shared.rows, *(fixed or ())) else None for bit in layout)
        )
        with self.when(owns), self.each([bit for bit in registers if bit not in vector], base) as at:
            if vector:
                cell = self.as_vector(
                    tile.dtype, 1 << len(vector), Space.SHARED, f"{shared.pointer} + {shared.offset(at)}"
                )
                self.assign(cell, self.vector(tile, list(spread(at, vector))))
            else:
                self.assign(f"{shared.pointer}[{bare(shared.offset(at))}]", tile.at(at))

    def read(
        self, shared: SharedTile, stem: str, axes: Sequence[Axis], layout: Layout, fixed: Position | None = None
    ) -> Tile:
        """The elements along `axes`, at `fixed` along any others."""
        tile = self.declare(stem, shared.dtype, axes, (*layout, *(fixed or ())))
        self._read_into(tile, shared, axes, layout, fixed or {})
        return tile

    def _read_into(self, tile: Tile, shared: SharedTile, axes: Sequence[Axis], layout: Layout, fixed: Position) -> None:
        registers = [bit for bit in self.registers(axes, layout) if bit not in fixed]
        vector = self._shared_vector(shared, registers)
        base = {**thread_position(restricted(layout, axes)), **fixed}
        with self.each([bit for bit in registers if bit not in vector], base, braced=bool(vector)) as at:
            if vector:
                width, pointer = 1 << len(vector), f"{shared.pointer} + {shared.offset(at)}"
                cell = self.as_vector(tile.dtype, width, Space.SHARED, pointer)
                self.assign(f"const {self.dialect.vector_type(tile.dtype, width)} line", cell)
                self.unpack(tile, list(spread(at, vector)), "line")
            else:
                self.assign(tile.at(at), f"{shared.pointer}[{bare(shared.offset(at))}]")

    def convert(self, tile: Tile, stem: str, axes: Sequence[Axis], source: Layout, target: Layout) -> Tile:
        """`tile` in another layout, or with its copies made equal to their owner's."""
        result = self.declare(stem, tile.dtype, axes, target)
        with self.staged(tile, axes, source, target) as (shared, piece), self.when(_holds(target, piece)):
            self._read_into(result, shared, axes, target, piece)
        return result

    @contextlib.contextmanager
    def staged(
        self, tile: Tile, axes: Sequence[Axis], source: Layout, target: Layout
    ) -> Iterator[tuple[SharedTile, Position]]:
        """Puts `tile` in shared memory for readers in the `target` layout, a piece at a time if it is large."""
        first = next((bit[0] for bit in target if bit), None)
        bits = self.schedule.bits(sorted(axes, key=lambda axis: axis is first))
        # Rows of 33 words, so that neither a row nor a column lies in one bank.
        width = (128 // tile.dtype.bytes).bit_length() - 1
        padding = max(1, 4 // tile.dtype.bytes) if bits[width:] else 0
        whole = SharedTile(tile.dtype, bits[:width], bits[width:], padding)
        # Cutting along bits that pick registers leaves no thread idle.
        cuts = self.excess(whole.bytes, sorted(whole.rows, key=lambda bit: (bit not in source) + (bit not in target)))
        with self.each(cuts, {}, "piece") as piece:
            (shared,) = self.scratch(replace(whole, rows=tuple(bit for bit in whole.rows if bit not in cuts)))
            with self.when(_holds(source, piece)):
                self.write(shared, tile, axes, source, piece)
            self.barrier()
            yield shared, piece


def _holds(layout: Layout, piece: Position) -> list[str]:
    """The conditions under which a thread has elements of a piece."""
    threads = thread_position(layout)
    return [f"{gather([threads[bit]])} == {gather([piece[bit]])}" for bit in piece if bit in threads]
