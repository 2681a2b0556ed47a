"""Proves that a `SpatialProgram` fits its chip, that its buffers balance, and that it cannot deadlock.

The simulator accepts an illegal register, and a deadlock only hangs a chip, so nothing is printed without this.

The proof takes no longer for a larger shape. It looks for one schedule that gets all three kernels to their ends,
in which they enter each region together and one pass through a loop leaves every buffer as it was. By induction
that schedule exists for any number of passes; and since a buffer has one producer and one consumer, a step that
can run stays able to, so if one schedule ends, all do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewheel.ir import Location

from tilewheel_tensix import spatial
from tilewheel_tensix.chips import KIB, SpatialLowerError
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
    Pop,
    Push,
    Receive,
    Region,
    Reserve,
    Role,
    SpatialProgram,
    Statement,
    Unpack,
    Vector,
    Wait,
    When,
)
from tilewheel_tensix.vector.isa import REGISTERS

_SMALLER = "loop over tiles(...) where the kernel takes `:` or fixes a large size, or split it in two"


def verify(program: SpatialProgram) -> SpatialProgram:
    """Returns `program`, or raises a `SpatialLowerError` for the first rule that it breaks."""
    _verify_limits(program)
    for role, body in program.kernels.items():
        for statement in spatial.walk(body):
            _verify_statement(program, role, statement)
    _verify_registers(program, program.compute, False)
    _verify_agreement(program)
    _verify_multicast(program)
    _Schedule(program).prove()
    return program


def _fault(program: SpatialProgram, message: str, location: Location | None = None) -> SpatialLowerError:
    return SpatialLowerError(f"{program.target}: {message}", location or program.source.location)


def code_bytes(program: SpatialProgram, role: Role) -> int:
    """An estimate of a kernel's size in memory, fitted to what Metalium 0.59 builds."""
    statements = list(spatial.walk(program.kernels[role]))
    touched = {name for statement in statements for name in spatial.operands_touched(statement)}
    formats = {each.dtype for each in program.operands if each.identifier in touched}
    size = 8 * KIB if role == "compute" else 4 * KIB + 1792 * len(formats)
    for statement in statements:
        for expr in spatial.expressions(statement):
            size += (2 * KIB if expr.op in ("mod", "floordiv") and expr.dtype.is_float else 8) * bool(expr.args)
        if isinstance(statement, Vector):
            size += 96 + 6 * len(statement.routine.setup + statement.routine.body)
        elif isinstance(statement, Matmul):
            size += 640
        elif not isinstance(statement, spatial.Note | Let | Assign):
            size += 96 if role == "compute" else 64
    return size


def _verify_limits(program: SpatialProgram) -> None:
    target, location = program.target, program.source.location
    if program.l1_bytes > target.buffer_bytes:
        largest = max(program.buffers, key=lambda buffer: buffer.bytes)
        raise target.refusal(
            f"has {target.buffer_bytes // KIB} KiB of L1 for circular buffers, and this kernel needs "
            f"{-(-program.l1_bytes // KIB)} KiB; {largest.bytes // KIB} KiB of it is for {largest.name}",
            largest.location or location,
            _SMALLER,
        )
    code = {role: code_bytes(program, role) for role in program.kernels}
    for what, needed, limit in (
        ("columns of cores", program.columns, target.columns),
        ("rows of cores", program.rows, target.rows),
        ("circular buffers", 1 + max((each.index for each in program.buffers), default=0), target.circular_buffers),
        ("semaphores", program.semaphores, target.semaphores),
        ("runtime arguments", program.runtime_arguments, target.runtime_arguments),
        ("bytes for the reader's code", code["reader"], target.reader_code_bytes),
        ("bytes for code", sum(code.values()), target.code_bytes),
    ):
        if needed > limit:
            raise target.refusal(f"has {limit} {what}, and this kernel needs {needed}", location, "split it in two")
    if spatial.narrows_exponents(program.buffers):
        raise _fault(program, "an f32 dot beside integer buffers needs a bf16 buffer too, or its sides become f16")
    allocations = {buffer.index: buffer for buffer in program.buffers}
    for buffer in program.buffers:
        other = allocations[buffer.index]
        if _shape(buffer) != _shape(other):
            raise _fault(program, f"{buffer.name} and {other.name} have one index, but differ")
        if buffer.page_bytes % target.dram_alignment or buffer.index < 0 or buffer.pages < 1:
            raise _fault(program, f"{buffer.name} needs an index, and pages aligned to {target.dram_alignment} bytes")


def _shape(buffer: Buffer) -> tuple[object, ...]:
    return buffer.dtype, buffer.pages, buffer.producer, buffer.consumer, buffer.kind


def _ends(statement: Statement) -> Iterator[tuple[str, bool]]:
    """The buffers that a statement touches, each with whether it does so at the back."""
    if isinstance(statement, Handshake):
        yield statement.buffer, isinstance(statement, Reserve | Push)
    if written := spatial.buffer_written(statement):
        yield written, True
    yield from ((buffer, False) for buffer in sorted(spatial.buffers_read(statement)))


def _verify_statement(program: SpatialProgram, role: Role, statement: Statement) -> None:
    kind = type(statement).__name__
    if isinstance(statement, spatial.Movement if role == "compute" else spatial.Arithmetic):
        raise _fault(program, f"the {role} kernel cannot run a {kind}")
    buffers = {buffer.name: buffer for buffer in program.buffers}
    for identifier, at_back in _ends(statement):
        if identifier not in buffers:
            raise _fault(program, f"the {role} kernel uses {identifier}, which is no buffer")
        buffer = buffers[identifier]
        if role != (buffer.producer if at_back else buffer.consumer):
            raise _fault(program, f"the {role} kernel has a {kind} on {identifier}, whose end is another kernel's")
        if isinstance(statement, Handshake) and (statement.pages < 1 or buffer.pages % statement.pages):
            raise _fault(program, f"{statement.pages} pages at a time do not divide the {buffer.pages} of {identifier}")
        if isinstance(statement, Matmul | Unpack) and (buffer.kind == "matrix") != isinstance(statement, Matmul):
            raise _fault(program, f"{identifier} is not configured for a {kind}")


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
                    raise _fault(program, f"vector register {each.registers[0]} is not one of the {REGISTERS}")
        for register in used:
            if not 0 <= register < limit:
                raise _fault(program, f"destination register {register} is not one of the {limit} that hold f32 tiles")
        if isinstance(statement, spatial.Arithmetic):
            if is_acquired == isinstance(statement, Acquire):
                state = "are held already" if is_acquired else "are not held"
                raise _fault(program, f"the destination registers {state} at a {type(statement).__name__}")
            is_acquired = not isinstance(statement, Pack)
        if any(_verify_registers(program, inner, is_acquired) != is_acquired for inner in spatial.bodies(statement)):
            raise _fault(program, "the destination registers are not released in the region that acquires them")
    if is_acquired and body is program.compute:
        raise _fault(program, "the destination registers are never released")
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
                    raise _fault(program, f"region {statement.label} runs a different number of times in the {role}")
        for identifier, definition in changes.items():
            if seen.setdefault(identifier, definition) != definition:
                raise _fault(program, f"the {role} kernel has a different value for {identifier} than another")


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
                raise _fault(program, f"some cores of the {along} may miss the multicast of {statement.buffer}")
            for inner in spatial.bodies(statement):
                visit(inner, varying, along, diverges or varies)

    owners: dict[int, tuple[str, int]] = {}
    for role, body in program.kernels.items():
        for statement in spatial.walk(body):
            if isinstance(statement, Multicast):
                if role != "reader":
                    raise _fault(program, "only the reader may multicast")
                for purpose, semaphore in enumerate(statement.semaphores):
                    use = (statement.along, purpose)
                    if not 0 <= semaphore < program.semaphores or owners.setdefault(semaphore, use) != use:
                        raise _fault(program, f"semaphore {semaphore} is not allocated, or has two uses")
    for along, coordinate in (("rows", spatial.CORE_X), ("columns", spatial.CORE_Y)) if owners else ():
        varying, count = {coordinate.leaf}, 0
        while count < len(varying):
            count = len(varying)
            visit(program.reader, varying, along, False)


@dataclass(frozen=True)
class _Queue:
    """A circular buffer's state."""

    pages: tuple[tuple[str, int], ...] = ()
    """What has been pushed and not popped, by buffer name."""
    reserved: tuple[str, int] | None = None
    awaited: tuple[str, int] | None = None

    @property
    def filled(self) -> int:
        return sum(count for _, count in self.pages)


class _Schedule:
    def __init__(self, program: SpatialProgram) -> None:
        self._program = program
        self._buffers = {buffer.name: buffer for buffer in program.buffers}
        self._queues = {buffer.index: _Queue() for buffer in program.buffers}
        self._members: dict[int, set[Role]] = {}
        for role, body in program.kernels.items():
            for statement in spatial.walk(body):
                if isinstance(statement, Region) and _has_handshake(statement):
                    self._members.setdefault(statement.label, set()).add(role)

    def prove(self) -> None:
        empty = dict(self._queues)
        self._run(self._program.kernels)
        self._require_state(empty, "at the end")

    def _require_state(self, expected: Mapping[int, _Queue], where: str) -> None:
        for index, queue in self._queues.items():
            if queue != expected[index]:
                names = [each.name for each in self._program.buffers if each.index == index]
                surplus = queue.filled - expected[index].filled
                detail = f"pushes exceed pops by {surplus} pages" if surplus else "a reserve or a wait is left open"
                raise self._unbalanced(queue.pages[-1][0] if queue.pages else names[0], f"{where}, {detail}")

    def _unbalanced(self, buffer: str, detail: str) -> SpatialLowerError:
        message = f"the pushes and pops of {buffer} do not balance: {detail}"
        return _fault(self._program, message, self._buffers[buffer].location)

    def _run(self, bodies: Mapping[Role, Body]) -> None:
        pending = {role: list(reversed(body)) for role, body in bodies.items()}
        while any(pending.values()):
            if not any(pending[role] and self._step(role, pending) for role in pending):
                raise self._deadlock(pending)

    def _step(self, role: Role, pending: Mapping[Role, list[Statement]]) -> bool:
        statement = pending[role][-1]
        if self._blocker(role, pending):
            return False
        if isinstance(statement, Region) and _has_handshake(statement):
            self._region(
                {member: pending[member].pop() for member in pending if member in self._members[statement.label]}
            )
            return True
        pending[role].pop()
        for inner in spatial.walk([statement]):
            self._apply(inner)
        return True

    def _blocker(self, role: Role, pending: Mapping[Role, list[Statement]]) -> tuple[Role, str] | None:
        """The kernel that `role` waits for, and why."""
        statement = pending[role][-1]
        if isinstance(statement, Reserve | Wait):
            buffer = self._buffers[statement.buffer]
            filled = self._queues[buffer.index].filled
            if isinstance(statement, Wait) and filled < statement.pages:
                return buffer.producer, f"to push {statement.pages} to {buffer.name}"
            if isinstance(statement, Reserve) and filled + statement.pages > buffer.pages:
                return buffer.consumer, f"to pop {buffer.name}"
        elif isinstance(statement, Region) and _has_handshake(statement):
            for member in sorted(self._members[statement.label]):
                there = pending[member][-1] if pending.get(member) else None
                if not (isinstance(there, Region) and there.label == statement.label):
                    return member, f"to enter region {statement.label}"
        return None

    def _region(self, regions: Mapping[Role, Statement]) -> None:
        before = dict(self._queues)
        self._run({role: spatial.bodies(region)[0] for role, region in regions.items()})
        if not isinstance(next(iter(regions.values())), When):
            self._require_state(before, "in each step of a loop")
            return
        after, self._queues = self._queues, before
        self._run({role: spatial.bodies(region)[1] for role, region in regions.items()})
        self._require_state(after, "in one arm of a branch")

    def _apply(self, statement: Statement) -> None:
        for identifier, at_back in _ends(statement):
            index = self._buffers[identifier].index
            queue = self._queues[index]
            claim = queue.reserved if at_back else queue.awaited
            if isinstance(statement, Reserve | Wait):
                wanted = (identifier, statement.pages)
                if claim:
                    raise self._unbalanced(claim[0], f"a {type(statement).__name__} follows another")
                if not at_back and queue.pages[0] != wanted:
                    raise self._unbalanced(identifier, f"a wait for {wanted[1]} finds {queue.pages[0]} at the front")
                reserved, awaited = (wanted, queue.awaited) if at_back else (queue.reserved, wanted)
                self._queues[index] = _Queue(queue.pages, reserved, awaited)
            elif not claim or claim != (identifier, getattr(statement, "pages", claim[1])):
                needed = "reserve" if at_back else "wait"
                raise self._unbalanced(identifier, f"a {type(statement).__name__} has no {needed} to match")
            elif isinstance(statement, Push):
                self._queues[index] = _Queue((*queue.pages, claim), None, queue.awaited)
            elif isinstance(statement, Pop):
                self._queues[index] = _Queue(queue.pages[1:], queue.reserved, None)

    def _deadlock(self, pending: Mapping[Role, list[Statement]]) -> SpatialLowerError:
        role = next(role for role in pending if pending[role])
        waits: dict[Role, str] = {}
        while role not in waits:
            statement, blocker = pending[role][-1], self._blocker(role, pending)
            assert blocker
            other, reason = blocker
            waits[role] = f"{role} waits for {other} {reason}"
            if not pending.get(other):
                detail = f"{waits[role]}, which it never does"
                if isinstance(statement, Handshake):
                    return self._unbalanced(statement.buffer, detail)
                return _fault(self._program, detail)
            role = other
        cycle = list(waits.values())[list(waits).index(role) :]
        return _fault(self._program, "a cycle of waits: " + " → ".join(cycle))


def _has_handshake(region: Region) -> bool:
    return any(isinstance(statement, Handshake) for statement in spatial.walk([region]))
