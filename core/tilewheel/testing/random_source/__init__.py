"""Writes random valid kernels, each with the tolerance that the language's rules for numbers give its results.

Each module builds on the one before: `choices`, `terms`, `draft`, `accesses`, `expressions`, `statements`, `threads`
and `shapes`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from random import Random

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel.testing.random_source.choices import Choices
from tilewheel.testing.random_source.draft import DIMS, EXTENTS, OPTIONAL, Operand
from tilewheel.testing.random_source.shapes import Shapes
from tilewheel.testing.random_source.terms import INPUT_BOUND, Axis, Term

__all__ = [
    "DIMS",
    "EXTENTS",
    "INPUT_BOUND",
    "LARGEST_EXTENT",
    "OPTIONAL",
    "Axis",
    "Choices",
    "Operand",
    "Term",
    "Writer",
]

LARGEST_EXTENT = 4097


class Writer(Shapes):
    def __init__(
        self,
        random: Random | Choices,
        dtypes: Sequence[DType] = ir.DTYPES,
        uses_threads: bool = True,
        without: Collection[str] = (),
        largest: int = LARGEST_EXTENT,
    ) -> None:
        choices = Choices(lambda: random.getrandbits(8)) if isinstance(random, Random) else random
        super().__init__(choices, dtypes, {*without, *(() if uses_threads else ("threads", "atomics"))}, largest)
        self.scalars: dict[str, int] = {}
        self.variant: dict[str, ir.Choice] = {}
        self.batch: str | None = None
        """The Dim that is a `Batch`."""

    def write(self) -> str:
        """The text of a file that defines `random_kernel`."""
        self.body()
        body = "\n".join(self.lines)
        words = set(re.findall(r"\w+", " ".join([body, *(f"{each} {each.values}" for each in self.operands)])))
        self.extents = {dim: extent for dim, extent in self.extents.items() if dim in words}
        given = {extent for each in self.operands if each.layout != "omitted" for extent in each.shape}
        self.operands += [Operand(f"size_{dim}", ir.i32, (dim,)) for dim in self.extents if dim not in given]
        self.scalars = {name: self.choose.pick((1, 0, 2, 3, -1, -2)) for name in ("shift", "scale") if name in words}
        scalars = [f"{name}: {'i32' if name == 'shift' else 'f32'}" for name in self.scalars]
        header, parameters = ["from tilewheel import *"], [*map(str, self.operands), *scalars]
        match self.choose.variation(8):
            case 5 | 6:
                self.batch = next(filter(self._may_be_batch, self.extents), None)
            case 7:
                # Only the defaults pick the variant that does anything.
                header.append("from typing import Literal")
                parameters += ["absent: i32[3] | None = None", 'mode: Literal["off", "on"] = "on"']
                body = f'    if absent is not None or mode == "off":\n        return\n{body}'
                self.variant |= {"absent": ir.Flag(False), "mode": ir.Flag("on")}
        function = f"def random_kernel({', '.join(parameters)}):\n{body}\n"
        for dim, extent in self.extents.items():
            kind = "Batch" if dim == self.batch else "Dim"
            bound = f", one_of=({extent},)" if dim in self.fixed else f", at_most={extent}" * self._is_bounded(dim)
            header.append(f'{dim} = {kind}("{dim}"{bound})')
        first = self.operands[0]
        if first.dtype.name in ("f16", "bf16") and not first.mode and self.choose.chance(0.3):
            header.append(f"T = one_of({first.dtype}, f32)")
            function, self.variant["T"] = re.sub(rf"\b{first.dtype}\b(?!\()", "T", function), first.dtype
        return "\n".join([*header, "@kernel", function])

    def _may_be_batch(self, dim: str) -> bool:
        return dim not in self.fixed and all(each.shape.count(dim) < 2 for each in self.operands)

    def _is_bounded(self, dim: str) -> bool:
        return dim == "N" and dim != self.batch and self.choose.variation(8) == 4 and self.extents[dim] > 0
