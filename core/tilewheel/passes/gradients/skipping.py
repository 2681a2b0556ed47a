"""Puts the steps that only some gradients need under a branch of the host, so that a frozen input costs no launch."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewheel import analysis, ir
from tilewheel.analysis.dependence import reached
from tilewheel.ir import Block, Memory, Mode, Node, Value


def switch_name(name: str) -> str:
    """That of the backward's scalar which says whether an input's gradient is needed."""
    return f"needs_grad_{name}"


def skip_unneeded(backward: ir.Sequence, switches: Mapping[Memory, Value]) -> ir.Sequence:
    """A gradient whose switch is off may then hold anything."""
    sources: dict[Node | Memory, list[Node | Memory]] = defaultdict(list)
    for step in ir.walk(backward.body):
        if isinstance(step, ir.Clear):
            sources[step.memory].append(step)
        elif isinstance(step, ir.Launch):
            for memory, own in zip(step.operands, step.program.operands, strict=True):
                sources[memory] += [step] * (own.mode is not Mode.IN)
                sources[step] += [memory] * (own.mode not in (Mode.OUT, Mode.EXCLUSIVE))
    results = [each for each in backward.operands if each.mode is not Mode.IN]
    needs = {result: reached(sources, [result]) for result in results}

    def guards(step: Node) -> list[Value]:
        """Empty if it always runs."""
        own = [result for result in results if step in needs[result]]
        return [switches[each] for each in own] if len(own) < len(results) and switches.keys() >= {*own} else []

    def guarded(block: Block) -> Iterator[Node]:
        for own, steps in itertools.groupby(block, guards):
            if not own:
                yield from (ir.map_blocks(step, lambda inner: tuple(guarded(inner))) for step in steps)
                continue
            run = tuple(steps)
            new = ir.Builder(run[0].location)
            condition = functools.reduce(functools.partial(new.map, "or"), own)
            yield from (*new.nodes, ir.If(condition, run, (), (), location=new.location))

    return replace(backward, body=tuple(guarded(backward.body)), assigned=analysis.assigned_operands(backward))
