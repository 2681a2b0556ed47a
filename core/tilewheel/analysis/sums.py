"""The sums and reductions that loops carry. Each way of regrouping those, or keeping them accurate, starts here."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from tilewheel import ir
from tilewheel.analysis.carries import Fold, Rescaled, classify_carries
from tilewheel.analysis.dependence import Dependence, Source
from tilewheel.ir import Carry, Loop, Value


@dataclass(frozen=True)
class CarriedSum:
    carry: Carry
    fade: Value | None
    """What each step first multiplies it by, if it is rescaled."""
    links: Set[Source]
    """The values that stand for it on the way from one step to the next."""
    is_private: bool
    """Whether nothing in the loop depends on it but its own update."""

    @property
    def is_regroupable(self) -> bool:
        """Whether it is a tile that is only added to, so that a backend may group its terms as it likes."""
        return self.is_private and self.fade is None and bool(self.carry.inside.axes)


def carried_sums(loop: Loop) -> list[CarriedSum]:
    if not any(carry.inside.dtype is ir.f32 for carry in loop.carries):
        return []
    dependence, found = Dependence((loop,)), []
    read = {value for node in ir.nodes_of(loop.body, ir.Store, ir.Atomic, ir.Print) for value in ir.inputs(node)}
    read |= {value for node in ir.walk(loop.body) if isinstance(node, ir.Region) for value in ir.controls(node)}
    for carry, kind in classify_carries(loop).items():
        if carry.inside.dtype is ir.f32 and (kind == Fold("add") or isinstance(kind, Rescaled)):
            after = dependence.on([carry.inside])
            is_private = after.isdisjoint((*read, *(other.update for other in loop.carries if other is not carry)))
            fade = kind.fade if isinstance(kind, Rescaled) else None
            found.append(CarriedSum(carry, fade, after & dependence.of([carry.update]), is_private))
    return found


@dataclass(frozen=True)
class Gathering:
    """A carry that only gathers a reduction, after any `fade`. The two can then be one reduction."""

    carry: ir.Carry
    fade: ir.Value | None
    outer: tuple[Carry, ...] = ()
    """Those of the loops around it that do nothing but hand it on."""


def carried_reductions(program: ir.Program) -> dict[ir.Reduce, Gathering]:
    users = ir.users(program)
    found: dict[ir.Reduce, Gathering] = {}
    loops = ir.nodes_of(program, Loop)
    holders: dict[object, Carry] = {(carry.inside, carry.update): carry for loop in loops for carry in loop.carries}

    def outer(carry: Carry) -> tuple[Carry, ...]:
        holder = holders.get((carry.initial, carry.result))
        return (holder, *outer(holder)) if holder and len(users[carry.initial]) == len(users[carry.result]) == 1 else ()

    for loop in loops:
        for carry in loop.carries:
            # It may have been through `copy_carries`.
            update = carry.update
            if isinstance(update, ir.Map) and update.op == "broadcast" and update.args[0].axes == update.axes:
                update = update.args[0]
            parts = [
                x for x in ir.inputs(update) if isinstance(x, ir.Reduce) and x in loop.body and x.axes == update.axes
            ]
            if not (isinstance(update, ir.Map) and len(update.args) == 2 and len(parts) == 1):
                continue
            part, kept = parts[0], update.args[update.args[0] is parts[0]]
            row, fade = ir.REDUCTIONS[part.op], _fade(loop, carry, kept, part)
            is_private = all(len(users[value]) == 1 for value in (carry.inside, kept, part, update))
            if is_private and row.combine == update.op and not row.result and (kept is carry.inside or fade):
                found[part] = Gathering(carry, fade, () if fade else outer(carry))
    return found


def _fade(loop: ir.Loop, carry: ir.Carry, kept: ir.Value, part: ir.Reduce) -> ir.Value | None:
    """What a sum from 0 is multiplied by before it gains `part`. Without dots, such a sum is compensated instead."""
    is_sum = part.op == "sum" and isinstance(carry.initial, ir.Const) and carry.initial.value == 0
    if not (is_sum and isinstance(kept, ir.Map) and kept.op == "mul" and carry.inside in kept.args):
        return None
    fade = kept.args[kept.args[0] is carry.inside]
    return fade if ir.nodes_of(loop.body, ir.Dot) and fade in loop.body[: loop.body.index(part)] else None
