"""Which kernel may do what, with which buffers and registers, and on what all kernels and cores must agree."""

from __future__ import annotations

from collections.abc import Mapping

from tilewheel.ir import bf16

from tilewheel_tensix import spatial
from tilewheel_tensix.spatial import (
    Acquire,
    Assign,
    Body,
    Buffer,
    For,
    Handshake,
    Let,
    Matmul,
    Multicast,
    Pack,
    Receive,
    Region,
    Role,
    SpatialProgram,
    Statement,
    Unpack,
    Vector,
)
from tilewheel_tensix.vector.isa import REGISTERS


def verify_rules(program: SpatialProgram) -> None:
    buffers = {buffer.name: buffer for buffer in program.buffers}
    for role, body in program.kernels.items():
        for statement in spatial.walk(body):
            _verify_statement(program, buffers, role, statement)
    _verify_registers(program, program.compute, False)
    _verify_agreement(program)
    _verify_multicast(program)


def _verify_statement(program: SpatialProgram, buffers: Mapping[str, Buffer], role: Role, statement: Statement) -> None:
    kind = type(statement).__name__
    if isinstance(statement, spatial.Movement if role == "compute" else spatial.Arithmetic):
        raise program.fault(f"the {role} kernel cannot run a {kind}")
    for identifier, at_back in spatial.buffer_ends(statement):
        if identifier not in buffers:
            raise program.fault(f"the {role} kernel uses {identifier}, which is no buffer")
        buffer = buffers[identifier]
        if role != (buffer.producer if at_back else buffer.consumer):
            raise program.fault(f"the {role} kernel has a {kind} on {identifier}, whose end is another kernel's")
        if isinstance(statement, Handshake) and (statement.pages < 1 or buffer.pages % statement.pages):
            raise program.fault(f"{statement.pages} pages at a time do not divide the {buffer.pages} of {identifier}")
        if isinstance(statement, Matmul | Unpack) and (buffer.kind == "matrix") != isinstance(statement, Matmul):
            raise program.fault(f"{identifier} is not configured for a {kind}")
        if isinstance(statement, Unpack) and statement.transposes and buffer.dtype is not bf16:
            raise program.fault(f"the unpacker transposes only bf16, and {identifier} holds {buffer.dtype}")


def _verify_registers(program: SpatialProgram, body: Body, is_acquired: bool) -> bool:
    """Returns whether the destination registers are held after `body`."""
    limit = program.target.destination_tiles
    for statement in body:
        used = []
        if isinstance(statement, Unpack | Matmul):
            used = [statement.register]
        elif isinstance(statement, Pack):
            used = [statement.registers - 1]
        elif isinstance(statement, Vector):
            used = [register for _, register in statement.routine.accesses()]
            for each in statement.routine.setup + statement.routine.body:
                if each.registers and each.op != "store" and not 0 <= each.registers[0] < REGISTERS:
                    raise program.fault(f"vector register {each.registers[0]} is not one of the {REGISTERS}")
        for register in used:
            if not 0 <= register < limit:
                raise program.fault(f"destination register {register} is not one of the {limit} that hold f32 tiles")
        if isinstance(statement, spatial.Arithmetic):
            if is_acquired == isinstance(statement, Acquire):
                state = "are held already" if is_acquired else "are not held"
                raise program.fault(f"the destination registers {state} at a {type(statement).__name__}")
            is_acquired = not isinstance(statement, Pack)
        if any(_verify_registers(program, inner, is_acquired) != is_acquired for inner in spatial.bodies(statement)):
            raise program.fault("the destination registers are not released in the region that acquires them")
    if is_acquired and body is program.compute:
        raise program.fault("the destination registers are never released")
    return is_acquired


def _verify_agreement(program: SpatialProgram) -> None:
    """A region runs as often in each kernel if its control, and every name in that, is defined alike in each."""
    seen: dict[object, object] = {}
    for role, body in program.kernels.items():
        changes: dict[str, list[object]] = {}
        for statement in spatial.walk(body):
            if isinstance(statement, Let | Assign):
                changes.setdefault(statement.name, []).append(statement)
            elif isinstance(statement, Region):
                header = spatial.with_bodies(statement, [()] * len(spatial.bodies(statement)))
                if seen.setdefault(statement.label, header) != header:
                    raise program.fault(f"region {statement.label} runs a different number of times in the {role}")
        for identifier, definition in changes.items():
            if seen.setdefault(identifier, definition) != definition:
                raise program.fault(f"the {role} kernel has a different value for {identifier} than another")


def _verify_multicast(program: SpatialProgram) -> None:
    """All the cores of a row, or of a column, must come to each of its multicasts, and in one order."""

    def visit(body: Body, varying: set[str], along: str, diverges: bool) -> None:
        for statement in body:
            varies = bool(spatial.names_read(statement) & varying)
            if (
                isinstance(statement, Receive)
                or (isinstance(statement, Let) and varies)
                or (isinstance(statement, Assign) and (varies or diverges))
            ):
                varying.add(statement.name)
            elif isinstance(statement, For) and varies:
                varying.add(statement.counter)
            elif isinstance(statement, Multicast) and statement.along == along and diverges:
                raise program.fault(f"some cores of the {along} may miss the multicast of {statement.buffer}")
            for inner in spatial.bodies(statement):
                visit(inner, varying, along, diverges or varies)

    owners: dict[int, tuple[str, int]] = {}
    for role, body in program.kernels.items():
        for statement in spatial.walk(body):
            if isinstance(statement, Multicast):
                if role != "reader":
                    raise program.fault("only the reader may multicast")
                for purpose, semaphore in enumerate(statement.semaphores):
                    use = (statement.along, purpose)
                    if not 0 <= semaphore < program.semaphores or owners.setdefault(semaphore, use) != use:
                        raise program.fault(f"semaphore {semaphore} is not allocated, or has two uses")
    for along, coordinate in (("rows", spatial.CORE_X), ("columns", spatial.CORE_Y)) if owners else ():
        varying, count = {coordinate.leaf}, 0
        while count < len(varying):
            count = len(varying)
            visit(program.reader, varying, along, False)
