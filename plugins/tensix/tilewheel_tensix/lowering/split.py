"""Parts the draft into three kernels, with the handshakes between them.

Each kernel keeps the draft's order, and the draft could run on one processor without ever blocking. That is why
the kernels cannot deadlock; the verifier proves it again from the kernels alone.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel import ir

from tilewheel_tensix import spatial
from tilewheel_tensix.chips import TILE
from tilewheel_tensix.lowering.draft import Draft, Held, Item, Nest, On, Slot
from tilewheel_tensix.lowering.numbering import number_buffers
from tilewheel_tensix.scalars import name
from tilewheel_tensix.spatial import (
    ROLES,
    Assign,
    Body,
    Buffer,
    Let,
    Note,
    Pop,
    Push,
    Receive,
    Reserve,
    Role,
    Send,
    Statement,
    Wait,
)

_MAILBOX_PAGES = 4


def split(draft: Draft, items: Sequence[Item]) -> tuple[dict[Role, Body], tuple[Buffer, ...]]:
    items = _with_handshakes(draft, items)
    projection = _Projection()
    kernels = projection.kernels(items)
    others = list(projection.mailboxes.values())
    for role in ("reader", "writer"):
        touched = spatial.operands_touched(kernels[role]) - {each.identifier for each in draft.shared}
        others += [Buffer(f"{role}_scratch", 0, ir.f32, len(touched), role, role, "scratch")] if touched else []
    if draft.shared:
        pages = max(1, -(-sum(math.prod(each.shape) for each in draft.shared) // TILE**2))
        location = next(memory.location for memory in draft.operands if isinstance(memory, ir.Shared))
        others.append(Buffer(spatial.SHARED_BUFFER, 0, ir.f32, pages, "writer", "writer", "scratch", location))
    in_order = [statement for item in items for statement in _statements(item)]
    return kernels, number_buffers(in_order, draft.buffers, others, draft.target.circular_buffers)


def _flat(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        yield from _flat(item.items) if isinstance(item, Slot) else [item]


def _statements(item: Item) -> Iterator[Statement]:
    if isinstance(item, Nest):
        yield item.region
        for body in item.bodies:
            for inner in _flat(body):
                yield from _statements(inner)
    elif not isinstance(item, Held | Slot):
        yield item.statement if isinstance(item, On) else item


def _with_handshakes(draft: Draft, items: Sequence[Item]) -> list[Item]:
    """Waits for each held value just before its first reader, and pops it just after its last."""
    block = [
        replace(item, bodies=tuple(_with_handshakes(draft, body) for body in item.bodies))
        if isinstance(item, Nest)
        else item
        for item in _flat(items)
    ]
    readers_of: dict[str, list[int]] = defaultdict(list)
    for place, item in enumerate(block):
        for buffer in {buffer for statement in _statements(item) for buffer in spatial.buffers_read(statement)}:
            readers_of[buffer].append(place)
    before: list[list[Item]] = [[] for _ in block]
    after: list[list[Item]] = [[] for _ in block]
    for place, item in enumerate(block):
        if isinstance(item, Held):
            readers = [later for later in readers_of[item.buffer] if later >= place] or [place]
            consumer = draft.buffers[item.buffer].consumer
            before[readers[0]].append(On(consumer, Wait(item.buffer, item.pages)))
            after[readers[-1]].append(On(consumer, Pop(item.buffer, item.pages)))
    kept = ([] if isinstance(item, Held) else [item] for item in block)
    return [item for parts in zip(before, kept, after, strict=True) for part in parts for item in part]


class _Projection:
    """Gives each kernel its own statements, and the scalars and regions that those need."""

    def __init__(self) -> None:
        self._needs: dict[Role, set[str]] = {role: set() for role in ROLES}
        self.mailboxes: dict[tuple[Role, Role], Buffer] = {}

    def kernels(self, items: Sequence[Item]) -> dict[Role, Body]:
        while True:
            count = sum(map(len, self._needs.values()))
            kernels = {role: self._body(items, role) for role in ROLES}
            if count == sum(map(len, self._needs.values())):
                return kernels

    def _body(self, items: Sequence[Item], role: Role) -> Body:
        backwards: list[Statement] = []
        for item in reversed(items):
            for statement in reversed(self._share_of(item, role)):
                if not isinstance(statement, Note) or (backwards and not isinstance(backwards[-1], Note)):
                    backwards.append(statement)
                    self._needs[role] |= spatial.names_read(statement)
        return tuple(reversed(backwards))

    def _share_of(self, item: Item, role: Role) -> list[Statement]:
        match item:
            case Nest(region, bodies):
                inner = [self._body(body, role) for body in bodies]
                return [spatial.with_bodies(region, inner)] if any(inner) else []
            case On(owner, Let() as let):
                return self._owned(let, owner, role)
            case On(owner, statement):
                return [statement] if owner == role else []
            case Let() | Assign():
                return [item] if item.name in self._needs[role] else []
        assert isinstance(item, Note)
        return [item]

    def _owned(self, let: Let, owner: Role, role: Role) -> list[Statement]:
        needy = [each for each in ROLES if let.name in self._needs[each]]
        if role != owner:
            if role not in needy:
                return []
            box = self._mailbox(owner, role)
            return [Wait(box), Receive(let.name, let.value.dtype, box), Pop(box)]
        statements: list[Statement] = [let] if needy else []
        for box in (self._mailbox(owner, other) for other in needy if other != owner):
            statements += [Reserve(box), Send(box, name(let.name, let.value.dtype)), Push(box)]
        return statements

    def _mailbox(self, sender: Role, receiver: Role) -> str:
        buffer = Buffer(f"{sender}_to_{receiver}", 0, ir.f32, _MAILBOX_PAGES, sender, receiver, "words")
        return self.mailboxes.setdefault((sender, receiver), buffer).name
