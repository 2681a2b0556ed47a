"""Checks of indices that the launcher works out, since they need only integers that it has in hand.

On the chip each would cost transfers of its own, and several times what a small gather or scatter does.
"""

from __future__ import annotations

from typing import Any

from tilewheel.ir import i32

from tilewheel_dm.graph import (
    RESHAPE,
    Argument,
    Broadcast,
    Check,
    Commit,
    Constant,
    Ramp,
    Select,
    Slice,
    Tensor,
    Vector,
    among,
)

_MOST_ELEMENTS = 1 << 20


def _sources(condition: Tensor) -> list[Tensor]:
    """Itself and all that it is made of, each after its arguments."""
    seen, pending = {condition}, [condition]
    while pending:
        fresh = set(pending.pop().args) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda tensor: tensor.serial)


def _step(tensor: Tensor) -> list[Any] | None:
    """The name of a function of the launcher's, and its constant arguments."""
    match tensor.op:
        case Argument(name, None):
            return ["argument", name]
        case Constant(bits):
            return ["constant", bits]
        case Ramp():
            return ["ramp"]
        case Vector(spelling):
            return [spelling]
        case Select(predicate, threshold):
            return ["select", predicate, threshold]
        case Slice(along, offset):
            return ["slice", tensor.args[0].dims.index(along), offset]
        case Broadcast() | Commit() if tensor.dtype in (i32, tensor.args[0].dtype):
            return ["same"]
    return ["reshape"] if tensor.op == RESHAPE else None


def is_for_host(condition: Tensor) -> bool:
    return all(_step(each) and not each.dtype.is_float and each.size <= _MOST_ELEMENTS for each in _sources(condition))


def describe(check: Check) -> dict[str, Any]:
    """For the launcher. An argument of a step is the number of an earlier one, a transposition and a new shape."""
    numbers = {tensor: number for number, tensor in enumerate(_sources(check.condition))}

    def argument(arg: Tensor, user: Tensor) -> list[Any]:
        if isinstance(user.op, Slice) or user.op == RESHAPE:
            return [numbers[arg], list(range(len(arg.dims))), arg.shape]
        order = [arg.dims.index(dim) for dim in among(user.dims, arg.dims)]
        return [numbers[arg], order, [dim.size if dim in arg.dims else 1 for dim in user.dims]]

    steps = [[_step(each), [argument(arg, each) for arg in each.args], each.shape] for each in numbers]
    return {"operand": check.operand, "cell": check.cell, "steps": steps}
