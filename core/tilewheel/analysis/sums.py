"""The f32 sums that loops carry. Each way of keeping those accurate starts here."""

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
