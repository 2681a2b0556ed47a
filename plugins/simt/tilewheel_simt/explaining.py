"""Which kernel a launch would take, and why it is slow, for contiguous operands at aligned addresses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewheel import analysis, ir
from tilewheel.backend import Explanation, Remark

from tilewheel_simt.emit.kernel import Kernel
from tilewheel_simt.schedule.tiling import PlainUnit, Schedule
from tilewheel_simt.variants.host import FUNCTIONS, host_expressions

_LEAST_CELLS = 1 << 16
"""Of an operand whose alignment is worth a remark."""
_LEAST_PRODUCT = 16
"""Rows and columns of a tile, below which a matrix unit would be of no use."""


class Rehearsal:
    def __init__(self, program: ir.Program, arguments: Mapping[str, ir.Number]) -> None:
        self.program, self.host = program, host_expressions(program)
        self.misaligned: dict[ir.Memory, str] = {}
        self.realigned: set[ir.Memory] = set()
        """Operands of which the launcher takes aligned copies."""
        self._scope = {
            **FUNCTIONS,
            "dims": [arguments[dim.name] for dim in program.dims],
            "scalar": lambda index: arguments[program.scalars[index].name],
            "aligned": self._is_aligned,
            "packed": self._is_packed,
            "narrow": self._is_narrow,
            "mappable": lambda index: 0 not in self.shape(program.operands[index]),
        }

    def __getitem__(self, expression: str) -> Any:
        return eval(expression, self._scope)

    def shape(self, memory: ir.Memory) -> list[int]:
        return [self[self.host.get(extent, "1")] for extent in memory.extents]

    def _is_aligned(self, index: int, dimension: int, size: int) -> bool:
        shape = self.shape(operand := self.program.operands[index])
        if math.prod(shape[dimension + 1 :]) > 1:
            return False
        row = shape[dimension] * operand.dtype.bytes
        if math.prod(shape[:dimension]) > 1 and row % size and operand not in self.realigned:
            self.misaligned.setdefault(operand, f"rows of `{operand.name}` have {row:,} bytes, no multiple of {size}")
            return False
        return True

    def _is_packed(self, index: int, size: int) -> bool:
        *others, row, channels = self.shape(operand := self.program.operands[index])
        return math.prod(others) <= 1 or row * channels * operand.dtype.bytes % size == 0

    def _is_narrow(self, index: int, dimension: int) -> bool:
        length, *inner = self.shape(operand := self.program.operands[index])[dimension:]
        return length <= 1 or math.prod(inner) * operand.dtype.bytes <= ir.MAX_EXTENT

    def fits(self, kernel: Kernel) -> bool:
        return all(self[condition] for condition in kernel.conditions)

    def first(self, kernels: Sequence[Kernel]) -> Kernel:
        if (kernel := next(filter(self.fits, kernels), None)) is None:
            raise ValueError(kernels[-1].limit)
        return kernel

    def explain(self, kernel: Kernel, feeding: str = "") -> Explanation:
        schedule = kernel.schedule
        assert schedule is not None
        units = dict.fromkeys(product.shape.unit for product in schedule.products.values())
        vectors = max(schedule.vectors.values(), default=1)
        parts = [f"{' and '.join(units)} products{feeding}"] * bool(units)
        parts += ["pairs from shared memory"] * bool(schedule.pairings)
        parts += ["popular cells summed in shared memory"] * bool(schedule.case.combined)
        parts += [f"{schedule.teams} instances to a block"] * (schedule.teams > 1)
        parts += [f"vectors of {vectors}" if schedule.case.is_aligned and vectors > 1 else "one element at a time"]
        parts += [f"{axis.name} held, up to {most:,}" for axis, most in schedule.case.limits.items()]
        return Explanation(
            path=", ".join(parts),
            blocks=self[kernel.blocks],
            threads=kernel.entry.threads // kernel.growth,
            tiles={axis.name: size for axis, size in schedule.sizes.items()},
            remarks=tuple(self._remarks(schedule)),
        )

    def _remarks(self, schedule: Schedule) -> Iterator[Remark]:
        if not schedule.case.is_aligned:
            for operand, reason in self.misaligned.items():
                if math.prod(self.shape(operand)) < _LEAST_CELLS:
                    continue
                yield Remark(
                    ir.accesses(self.program, operand)[0].location, f"{reason}, so the kernel moves no vectors"
                )
        for dot, product in schedule.products.items():
            is_large = min(len(product.rows), len(product.columns)) >= math.log2(_LEAST_PRODUCT)
            if isinstance(product.unit, PlainUnit) and is_large and not analysis.is_thin(dot, None):
                yield Remark(dot.location, f"no matrix unit takes this product of {dot.left.dtype}")


def explain(program: ir.Program, kernels: Sequence[Kernel], arguments: Mapping[str, ir.Number]) -> Explanation:
    """For a backend that launches the first of `plan`'s kernels that fits."""
    rehearsal = Rehearsal(program, arguments)
    return rehearsal.explain(rehearsal.first(kernels))
