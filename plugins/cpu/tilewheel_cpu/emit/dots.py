"""Prints a `Dot`: lists of the lines of both sides, and a call of the runtime's product.

The steps of an accumulation are collected as segments until they are deep enough to be worth a pass over the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewheel import ir
from tilewheel.ir import Axis

from tilewheel_cpu.analysis.accesses import place_of
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.lines import list_lines, list_lines_of_tile
from tilewheel_cpu.emit.spellings import memory_type
from tilewheel_cpu.emit.sums import part_of_tile
from tilewheel_cpu.schedule.products import Product, Side


class Dots:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.collected: dict[ir.Dot, str] = {}
        """The names of the `tw_cpu_dot`s that last through a loop."""
        self._started: dict[ir.Dot, str] = {}
        """For other accumulations from zero, the names of whether a step has run."""

    @contextlib.contextmanager
    def around(self, loop: ir.Loop) -> Iterator[None]:
        """Starts and ends the accumulations whose outermost loop this is."""
        code, endings = self.code, []
        for dot, accumulation in code.plan.accumulations.items():
            product = code.plan.products[dot]
            if accumulation.loop is not loop:
                continue
            if product.left.in_place and product.right.in_place and not product.outer:
                name = self._declare(product, "false" if accumulation.is_from_zero else "true", is_collected=True)
                self.collected[dot] = name
                endings.append(f"if ({name}.segments || !{name}.accumulates) MULTIPLY({product.kind}, {name});")
            elif accumulation.is_from_zero:
                name = self._started[dot] = code.names.fresh("is_started")
                code.line(f"bool {name} = false;")
                endings.append(f"if (!{name}) clear_rows({self._result(product, dot.axes)});")
        yield
        for line in endings:
            code.line(line)

    def print_product(self, product: Product, is_in_output: str) -> None:
        """Where `is_in_output` holds, it adds to the output that its tile lies in."""
        code, dot = self.code, product.dot
        code.note(dot.location)
        if name := self.collected.get(dot):
            sums = [code.sums[carry] for carry, found in code.plan.long_sums.items() if dot in found.adds]
            multiply = (
                "".join(f"{each}.terms += terms_of(&{name}), " for each in sums) + f"MULTIPLY({product.kind}, {name});"
            )
            code.line(f"if ({name}.segments && {name}.depth != {code.count(dot.over)}) {multiply}")
            self._add_segment(product, name)
            code.line(f"if ({name}.segments == most_segments({code.size(dot.over)})) {multiply}")
            return
        if dot.addend:
            code.copy_tile(dot, dot.addend)
        with code.loops(product.outer):
            name = self._declare(product, self._started.get(dot, "true" if dot.addend else is_in_output))
            self._add_segment(product, name)
            code.line(f"MULTIPLY({product.kind}, {name});")
        if dot in self._started:
            code.line(f"{self._started[dot]} = true;")

    def _result(self, product: Product, axes: tuple[Axis, ...]) -> str:
        """The start, the pitch, the rows and the columns of the result's part that has these axes."""
        held = self.code.plan.buffers[product.dot].axes
        return part_of_tile(self.code, product.dot, [axis for axis in held if axis in axes])

    def _declare(self, product: Product, accumulates: str, is_collected: bool = False) -> str:
        code, depth = self.code, self.code.size(product.dot.over)
        name, segments = code.names.fresh("dot"), [f"most_segments({depth})"] * is_collected
        with code.block(f"tw_cpu_dot {name} =", "};"):
            code.line(f"{self._result(product, product.left.axes + product.right.axes)},")
            for field, side in (("left", product.left), ("right", product.right)):
                sizes, most = [*map(code.size, side.axes)], f"maximum_i64({code.volume(side.axes)}, {depth})"
                lines = code.reserve(f"{name}{field}", "address", [most, *segments])
                code.reserve(f"{lines}_spare", memory_type(side.value.dtype), [*sizes, depth, *segments])
                code.line(f".{field} = {{{lines}, SIDE_{side.value.dtype}}},")
            work = code.reserve("dot_work", "char", ["TW_CPU_DOT_WORK"])
            code.line(f".accumulates = {accumulates}, .job = job, .work = {work},")
            if product.dot.dtype is ir.f32:
                sizes = [f"({depth} > TW_CPU_LONG_DEPTH)", *map(code.size, product.left.axes + product.right.axes)]
                code.line(f".totals = {code.reserve(f'{name}totals', 'f64', sizes, is_rare=True)},")
        return name

    def _add_segment(self, product: Product, name: str) -> None:
        code, depth = self.code, product.dot.over
        # The product would transpose its left side again for each window of columns.
        is_narrow = f"{code.count(product.right.axes[0])} <= TW_CPU_MANY_COLUMNS"
        for side, field, tests in ((product.left, "left", [is_narrow]), (product.right, "right", [])):
            if len(side.along) == 1:
                self._list_side(product, side, side.along[0], name, field, "")
                continue
            assert isinstance(side.value, ir.Load)
            usual, other = (code.stride(side.value.memory, place_of(side.value, axis)) for axis in side.along)
            is_other = f"{usual} != 1 && {other} == 1"
            crosses = " && ".join([is_other if side.along[0] is depth else f"!({is_other})", *tests])
            self._list_side(product, side, side.axes[0], name, field, f"if ({crosses})")
            self._list_side(product, side, depth, name, field, "else")
        code.line(f"{name}.depth = {code.count(depth)}, ++{name}.segments;")

    def _list_side(self, product: Product, side: Side, along: Axis, name: str, field: str, head: str) -> None:
        code, lines, is_along_depth = self.code, f"{name}{field}", along is product.dot.over
        axes = side.axes if is_along_depth else (product.dot.over,)
        with code.block(head):
            if is_along_depth:
                code.line(f"{name}.{field}.along_depth = true;")
            if side.in_place:
                assert isinstance(side.value, ir.Load)
                first = " * ".join([f"{name}.segments", *map(code.count, axes)])
                list_lines(code, side.value, along, axes, lines, f"{lines}_spare", first)
            else:
                list_lines_of_tile(code, side.value, along, axes, lines, f"{lines}_spare")
