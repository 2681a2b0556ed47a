"""Chooses a launch as the host's launcher would on an H100, but for the copies of `Exclusive` operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewheel import ir
from tilewheel.backend import Explanation
from tilewheel_simt import Rehearsal

from tilewheel_cuda.launches import Launch

_MULTIPROCESSORS = 132


def explain_launch(program: ir.Program, launches: Sequence[Launch], arguments: Mapping[str, ir.Number]) -> Explanation:
    rehearsal = Rehearsal(program, arguments)
    first = rehearsal.first([launch.kernel for launch in launches])
    padded = _padded(program, launches, rehearsal) if first is launches[-1].kernel else []
    first = rehearsal.first([launch.kernel for launch in launches])
    chosen = next(launch for launch in launches if launch.kernel is first)

    def cluster(launch: Launch) -> int:
        return launch.dealing.cluster.size if launch.dealing.cluster else 1

    def cycles(launch: Launch) -> float:
        assert launch.cost is not None
        rounds = -(-rehearsal[launch.kernel.blocks] // (launch.resident * _MULTIPROCESSORS // cluster(launch)))
        return float(rounds * rehearsal[launch.kernel.ordered] * rehearsal[launch.cost.each_round] + launch.cost.once)

    if chosen.cost:
        chosen = min((launch for launch in launches if launch.cost and rehearsal.fits(launch.kernel)), key=cycles)
    feeding = " fed by the copy engine" if chosen.maps else " fed by asynchronous copies" if chosen.cost else ""
    feeding += f" from padded copies of {' and '.join(x.name for x in padded)}" * bool(padded and chosen.cost)
    explanation = rehearsal.explain(chosen.kernel, feeding)
    return replace(explanation, blocks=(explanation.blocks or 0) * cluster(chosen))


def _padded(program: ir.Program, launches: Sequence[Launch], rehearsal: Rehearsal) -> list[ir.GlobalOperand]:
    """The sides that the launcher would copy to where the copy engine can take them, unless the product is tiny."""
    mapped = {each.operand for launch in launches for each in launch.maps if not each.conditions}
    found = [
        operand
        for place, operand in enumerate(program.operands)
        if place in mapped and not ir.exclusive_operands(program)
        if not rehearsal[f"aligned({place}, {len(operand.shape) - 1}, 16)"]
    ]
    rehearsal.realigned.update(found)
    return found
