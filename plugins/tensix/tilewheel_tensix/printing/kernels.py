"""The reader, compute kernel and writer as C++ for Metalium."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tilewheel.ir import Location, bf16, i32, source_note

from tilewheel_tensix import spatial
from tilewheel_tensix.printing.expressions import Expressions, c_format, c_type
from tilewheel_tensix.scalars import Expr
from tilewheel_tensix.spatial import Body, Role, SpatialProgram, Statement
from tilewheel_tensix.vector.isa import Instruction, Routine

_HANDSHAKES = {
    spatial.Reserve: "cb_reserve_back",
    spatial.Push: "cb_push_back",
    spatial.Wait: "cb_wait_front",
    spatial.Pop: "cb_pop_front",
}


def print_kernel(program: SpatialProgram, role: Role) -> str:
    return "\n".join((_Compute if role == "compute" else _Mover)(program, role).lines()) + "\n"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (line if line[:1] in ("", "#") else f"    {line}" for line in lines)


class _Kernel:
    header: str

    def __init__(self, program: SpatialProgram, role: Role) -> None:
        self.program, self.role = program, role
        self.buffers = {buffer.name: buffer for buffer in program.buffers}
        self.c = Expressions(self.buffers)
        self.statements = list(spatial.walk(program.kernels[role]))
        self._assigned = {each.name for each in self.statements if isinstance(each, spatial.Assign)}
        self._note = ""

    def lines(self) -> Iterator[str]:
        program = self.program
        yield f"// The {self.role} kernel of {source_note(program.source.location)}"
        yield f"// For {program.target}, on {program.columns} x {program.rows} cores."
        yield f'#include "{self.header}"'
        yield ""
        for buffer in program.buffers:
            if self.role in (buffer.producer, buffer.consumer):
                holds = f"{buffer.pages} {'words' if buffer.kind == 'words' else f'tiles of {buffer.dtype}'}"
                route = f"{buffer.producer} -> {buffer.consumer}"
                yield f"constexpr uint32_t {buffer.name} = {buffer.index};  // {holds}, {route}"
        yield ""
        yield "void kernel_main() {"
        if self.statements:
            yield from indented((*self._arguments(), *self.opening(), "", *self.body(program.kernels[self.role])))
            yield from indented(self.closing())
        yield "}"

    def _arguments(self) -> Iterator[str]:
        used = {name for statement in self.statements for name in spatial.names_read(statement)}
        arguments, place = (
            [(0, spatial.CORE_X.leaf, i32), (1, spatial.CORE_Y.leaf, i32)],
            2 + len(self.program.operands),
        )
        for scalar in self.program.scalars:
            arguments.append((place, scalar.identifier, scalar.dtype))
            place += scalar.words
        for place, name, dtype in arguments:
            kind, word = c_type(dtype), f"get_arg_val<uint32_t>({place})"
            if name in used and dtype.bits > 32:
                yield f"const {kind} {name} = uint64_t(get_arg_val<uint32_t>({place + 1})) << 32 | {word};"
            elif name in used:
                yield f"const {kind} {name} = tw::from_word<{kind}>({word});"

    def opening(self) -> Iterator[str]:
        raise NotImplementedError

    def closing(self) -> Iterator[str]:
        return iter(())

    def own(self, statement: Statement) -> Iterator[str]:
        raise NotImplementedError

    def note(self, location: Location) -> Iterator[str]:
        if self._note != source_note(location):
            self._note = source_note(location)
            yield f"// {self._note}"

    def body(self, body: Body) -> Iterator[str]:
        for statement in body:
            match statement:
                case spatial.Note(location):
                    yield from self.note(location)
                case spatial.Let(name, value):
                    qualifier = "" if name in self._assigned else "const "
                    yield f"{qualifier}{c_type(value.dtype)} {name} = {self.c.text(value)};"
                case spatial.Assign(name, value):
                    yield f"{name} = {self.c.text(value)};"
                case spatial.Receive(name, dtype, buffer):
                    yield f"const {c_type(dtype)} {name} = tw::receive<{c_type(dtype)}>({buffer});"
                case spatial.For() | spatial.While() | spatial.When():
                    yield from self.region(statement)
                case spatial.Handshake(buffer, pages):
                    yield from self.own(statement)
                    yield f"{_HANDSHAKES[type(statement)]}({buffer}, {pages});"
                case _:
                    yield from self.own(statement)

    def region(self, region: spatial.Region) -> Iterator[str]:
        control = self.c.text(spatial.control(region))
        if isinstance(region, spatial.For):
            counter = region.counter
            yield "{" if control == "1" else f"for (int32_t {counter} = 0; {counter} < {control}; ++{counter}) {{"
        else:
            yield f"{'if' if isinstance(region, spatial.When) else 'while'} ({control}) {{"
        yield from self.arm(region.body)
        if isinstance(region, spatial.When) and region.otherwise:
            yield "} else {"
            yield from self.arm(region.otherwise)
        yield "}"

    def arm(self, body: Body) -> Iterator[str]:
        return indented(self.body(body))


class _Mover(_Kernel):
    header = "tilewheel_dataflow.h"

    def opening(self) -> Iterator[str]:
        program = self.program
        touched = spatial.operands_touched(program.kernels[self.role])
        operands = [(place, each) for place, each in enumerate(program.operands, 2) if each.identifier in touched]
        for slot, (place, operand) in enumerate(operands):
            scratch = f"get_write_ptr({self.role}_scratch) + {slot * self.buffers[f'{self.role}_scratch'].page_bytes}"
            arguments = f"get_arg_val<uint32_t>({place}), {', '.join(map(str, operand.planes))}, {scratch}"
            yield f"tw::Tensor<{c_format(operand.dtype)}> {operand.identifier}({arguments});"
        offset = 0
        for memory in program.shared:
            if memory.identifier in touched:
                address = f"get_write_ptr({spatial.SHARED_BUFFER}) + {offset}"
                yield f"const tw::Shared {memory.identifier}{{{address}, {', '.join(map(str, memory.planes))}}};"
            offset += 4 * math.prod(memory.shape)
        directions = {each.along for each in self.statements if isinstance(each, spatial.Multicast)}
        if directions:
            for place, name in enumerate(spatial.NOC_ARGUMENTS, program.runtime_arguments - len(spatial.NOC_ARGUMENTS)):
                yield f"[[maybe_unused]] const uint32_t {name} = get_arg_val<uint32_t>({place});"
        for along, cores, others, is_first in (
            ("rows", "first_x, own_y, second_x, own_y, last_x, own_y", program.columns - 1, "own_x == first_x"),
            ("columns", "own_x, first_y, own_x, second_y, own_x, last_y", program.rows - 1, "own_y == first_y"),
        ):
            if along in directions:
                yield f"const tw::Line {along}{{{cores}, {others}, {is_first}}};"

    def closing(self) -> Iterator[str]:
        if self.role == "writer":
            yield "noc_async_write_barrier();"

    def _box(self, box: spatial.Box) -> str:
        return f"{{{self.c.list(*box.corner, box.rows, box.columns)}}}"

    def own(self, statement: Statement) -> Iterator[str]:
        c = self.c
        match statement:
            case spatial.Push(buffer) if self.buffers[buffer].kind != "words":
                yield "noc_async_read_barrier();"
            case spatial.Pop(buffer) if self.buffers[buffer].kind != "words" and self.role == "writer":
                yield "noc_async_writes_flushed();"
            case spatial.Read(buffer, page, row, box, fill):
                tile = c.tile("back", buffer, page)
                yield f"{box.operand}.read({tile}, {c.text(row)}, {self._box(box)}, {c.word(fill)});"
            case spatial.Write(buffer, page, row, box):
                yield f"{box.operand}.write({c.tile('front', buffer, page)}, {c.text(row)}, {self._box(box)});"
            case spatial.Poke(cell, value):
                yield f"{c.tile('back', cell.buffer, cell.page)}.set({c.list(cell.row, cell.column)}, {c.word(value)});"
            case spatial.Put(operand, place, value):
                yield f"{operand}.put({c.list(*place)}, {c.word(value)});"
            case spatial.Spread(buffer, page, over):
                yield f"tw::spread_{over}({c.tile('back', buffer, page)});"
            case spatial.Clear(buffer, page, over, start):
                yield f"tw::clear_{over}({c.tile('back', buffer, page)}, {c.text(start)});"
            case spatial.Multicast(buffer, pages, along, (ready, arrived)):
                size = pages * self.buffers[buffer].page_bytes
                yield f"tw::multicast({along}, {buffer}, {size}, {ready}, {arrived});"
            case spatial.Send(buffer, value):
                yield f"tw::send<{c_type(value.dtype)}>({buffer}, {c.text(value)});"


class _Compute(_Kernel):
    """Reconfigures the unpacker and the packer only where the last statement may have left them otherwise."""

    header = "tilewheel_vector.h"

    def __init__(self, program: SpatialProgram, role: Role) -> None:
        super().__init__(program, role)
        self._modes: dict[str, object] = {}

    def opening(self) -> Iterator[str]:
        # Starting on integers would put the matrix engine in its 8-bit mode.
        tiles = [each for each in self.program.buffers if each.kind != "words"]
        first = min(tiles, key=lambda each: (not each.dtype.is_float, each.dtype is not bf16)).index
        product = next((each for each in self.statements if isinstance(each, spatial.Matmul)), None)
        if product:
            # A product's left side goes to the second source register.
            yield f"compute_kernel_hw_startup<SrcOrder::Reverse>({product.left}, {product.right}, {first});"
        else:
            yield f"compute_kernel_hw_startup({first}, {first});"
        yield "MATH(simd::startup());"

    def _mode(self, statement: Statement) -> tuple[str, object, tuple[str, ...]] | None:
        """The unit that a statement needs set up, what for, and how."""
        match statement:
            case spatial.Unpack(buffer, _, _, transposes):
                init = "transpose_init" if transposes else "copy_init"
                calls = (f"reconfig_data_format_srca({buffer});", f"{init}({buffer});")
                return "unpacker", (self.buffers[buffer].dtype, transposes), calls
            case spatial.Matmul(left, _, right, _, _, transposes):
                calls = (f"reconfig_data_format({right}, {left});", f"matmul_init({left}, {right}, {transposes:d});")
                return "unpacker", (self.buffers[left].dtype, self.buffers[right].dtype, transposes), calls
            case spatial.Pack(buffer):
                return "packer", self.buffers[buffer].dtype, (f"pack_reconfig_data_format({buffer});",)
        return None

    def _enter(self, unit: str, mode: object, calls: tuple[str, ...]) -> Iterator[str]:
        if self._modes.get(unit) != mode:
            self._modes[unit] = mode
            yield from calls

    def region(self, region: spatial.Region) -> Iterator[str]:
        needs = [mode for mode in map(self._mode, spatial.walk([region])) if mode]
        mixed = {unit for unit, mode, _ in needs if any(unit == other[0] and mode != other[1] for other in needs)}
        for need in needs:
            if need[0] not in mixed:
                yield from self._enter(*need)
        self._modes = {unit: mode for unit, mode in self._modes.items() if unit not in mixed}
        yield from super().region(region)

    def arm(self, body: Body) -> Iterator[str]:
        before = dict(self._modes)
        yield from super().arm(body)
        self._modes = before

    def own(self, statement: Statement) -> Iterator[str]:
        c = self.c
        if mode := self._mode(statement):
            yield from self._enter(*mode)
        match statement:
            case spatial.Acquire():
                yield "tile_regs_acquire();"
            case spatial.Unpack(buffer, page, register, transposes):
                yield f"{'transpose' if transposes else 'copy'}_tile({buffer}, {c.text(page)}, {register});"
            case spatial.Matmul(left, left_page, right, right_page, register):
                yield f"matmul_tiles({left}, {right}, {c.list(left_page, right_page)}, {register});"
            case spatial.Vector(routine):
                yield from self._routine(routine)
            case spatial.Pack(buffer, page, registers):
                yield from ("tile_regs_commit();", "tile_regs_wait();")
                for register in range(registers):
                    yield f"pack_tile<true>({register}, {buffer}, {c.text(page + register)});"
                yield "tile_regs_release();"

    def _routine(self, routine: Routine) -> Iterator[str]:
        sweep = routine.sweep
        last = sweep.addresses[-1]
        # Past the end of an inner run, jump to the next.
        gap = sweep.outer_stride - sweep.inner * sweep.inner_stride
        step = f"{sweep.inner_stride or 1}"
        if sweep.outer > 1:
            step = (
                f"at % {sweep.outer_stride} == {sweep.addresses[sweep.inner - 1]} ? {gap + sweep.inner_stride} : {step}"
            )
        yield "#ifdef TRISC_MATH"
        yield "simd::begin();"
        yield from map(self._instruction, routine.setup)
        yield "#pragma GCC unroll 1"
        yield f"for (uint32_t at = 0; at <= {last}; at += {step}) {{"
        origin = None
        for each in routine.body:
            if each.origin and each.origin != origin:
                yield from indented(self.note(each.origin[1]))
            remark = f"  // {each.origin[0]}" if each.origin and each.origin != origin else ""
            origin = each.origin
            yield f"    {self._instruction(each)}{remark}"
        yield "}"
        yield "simd::end();"
        yield "#endif"

    def _instruction(self, each: Instruction) -> str:
        fixed, passed = [str(register) for register in each.registers], ""
        if isinstance(each.immediate, Expr):
            passed = f"{'at, ' * (each.op != 'splat')}{self.c.word(each.immediate)}"
        elif each.op in ("load", "store"):
            passed = f"at + {each.immediate}" if each.immediate else "at"
        elif each.immediate is not None:
            fixed.append(f"{each.immediate:#x}" if each.op == "constant" else str(each.immediate))
        return f"simd::{each.op}<{', '.join(fixed)}>({passed});" if fixed else f"simd::{each.op}();"
