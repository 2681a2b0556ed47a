"""Proves that pushes and pops balance, and that no kernels wait for each other.

The proof takes no longer for a larger shape. It looks for one schedule that gets all three kernels to their ends,
in which they enter each region together and one pass through a loop leaves every buffer as it was. By induction
that schedule exists for any number of passes; and since a buffer has one producer and one consumer, a step that
can run stays able to, so if one schedule ends, all do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewheel_tensix import spatial
from tilewheel_tensix.chips import SpatialLowerError
from tilewheel_tensix.spatial import (
    Body,
    Handshake,
    Pop,
    Push,
    Region,
    Reserve,
    Role,
    SpatialProgram,
    Statement,
    Wait,
    When,
)


def verify_handshakes(program: SpatialProgram) -> None:
    _Schedule(program).prove()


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
        return self._program.fault(message, self._buffers[buffer].location)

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
        for identifier, at_back in spatial.buffer_ends(statement):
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
                return self._program.fault(detail)
            role = other
        cycle = list(waits.values())[list(waits).index(role) :]
        return self._program.fault("a cycle of waits: " + " → ".join(cycle))


def _has_handshake(region: Region) -> bool:
    return any(isinstance(statement, Handshake) for statement in spatial.walk([region]))
