"""Prints the steps of a block, with its loops and branches."""

from __future__ import annotations

from tilewheel import ir
from tilewheel.ir import Node

from tilewheel_cpu.emit import sums
from tilewheel_cpu.emit.code import Code
from tilewheel_cpu.emit.dots import Dots
from tilewheel_cpu.emit.lean import has_lean_version, lean_version
from tilewheel_cpu.emit.levels import repeat
from tilewheel_cpu.emit.nests import print_nest
from tilewheel_cpu.emit.permutations import print_sort, print_take
from tilewheel_cpu.emit.prefetching import Fetches, print_fetches
from tilewheel_cpu.emit.scalars import Position
from tilewheel_cpu.emit.spellings import value_type
from tilewheel_cpu.emit.strips import print_strip_loop
from tilewheel_cpu.schedule.borrowing import Borrowing
from tilewheel_cpu.schedule.fusion import Nest, Step
from tilewheel_cpu.schedule.products import Product
from tilewheel_cpu.schedule.strips import StripLoop


class Blocks:
    def __init__(self, code: Code) -> None:
        self.code = code
        self._dots = Dots(code)
        self._around = list(code.plan.sharing.levels)
        """The levels around the block that is being printed."""
        self._copies: dict[Nest, str] = {}
        """Nests that are not needed while the named condition holds."""

    def print_arm(self, region: ir.Region, arm: int = 0) -> None:
        steps = self.code.plan.steps[region][arm]
        for step, fetches in zip(steps, print_fetches(self.code, steps, self._around), strict=True):
            self._step(step, fetches)

    def _step(self, step: Step, fetches: Fetches | None = None) -> None:
        code, sharing = self.code, self.code.plan.sharing
        roots = step.roots if isinstance(step, Nest) else [step]
        written = {root.memory for root in roots if isinstance(root, ir.Store)}
        locked = next(iter(written & sharing.locked - sharing.locked_by_row), None)
        if isinstance(step, Node):
            code.note(step.location)
        if not written.isdisjoint(sharing.in_turn):
            code.line("tw_cpu_await_turn(job, instance);")
        if locked:
            code.line(code.unless_private(locked, f"tw_cpu_lock(job, {self._lock(locked)});"))
        match step:
            case Nest() if step in self._copies:
                with code.block(f"if (!{self._copies[step]})"):
                    print_nest(code, step, None)
            case Nest():
                print_nest(code, step, fetches)
            case Product():
                self._dots.print_product(step, self._borrow_for(step.dot))
            case StripLoop():
                print_strip_loop(code, step)
            case ir.Take():
                print_take(code, step)
            case ir.Sort():
                print_sort(code, step)
            case ir.Loop():
                self._loop(step)
            case ir.If():
                self._if(step)
            case _:
                Position(code).statement(step)
        if locked:
            code.line(code.unless_private(locked, f"tw_cpu_unlock({self._lock(locked)});"))

    def _lock(self, memory: ir.Memory) -> str:
        code, key = self.code, ""
        for level in code.plan.sharing.apart.get(memory, ()):
            place = code.start(level.axis) if isinstance(level, ir.Tiles) else code.scalar(level.counter)
            key = f"({key}) * 65599 + {place}" if key else f"(u64){place}"
        return f"tw_cpu_row_lock(job, {key})" if key else "&job->lock"

    def _start_carries(self, loop: ir.Loop) -> None:
        for carry in loop.carries:
            if not carry.inside.axes:
                self.code.define(carry.inside, self.code.scalar(carry.initial), is_const=False)

    def _update_carries(self, loop: ir.Loop) -> None:
        code = self.code
        scalars = {
            carry: code.names.fresh(f"next_{carry.inside.name}") for carry in loop.carries if not carry.inside.axes
        }
        for carry, name in scalars.items():
            code.line(f"const {value_type(carry.inside.dtype)} {name} = {code.scalar(carry.update)};")
        for carry in loop.carries:
            if carry in scalars:
                code.line(f"{code.scalar(carry.inside)} = {scalars[carry]};")
            else:
                code.copy_tile(carry.inside, carry.update)

    def _finish_carries(self, loop: ir.Loop) -> None:
        for carry in loop.carries:
            if not carry.inside.axes:
                self.code.define(carry.result, self.code.scalar(carry.inside))

    def _loop(self, loop: ir.Loop) -> None:
        assert not isinstance(loop.over, ir.Threads)
        code = self.code
        self._start_carries(loop)
        self._borrow_for(loop)
        outside = self._around
        self._around = [] if isinstance(loop.over, ir.While) else [*outside, loop.over]
        long = {carry: code.plan.buffers[carry.inside].axes for carry in loop.carries if carry in code.plan.long_sums}
        code.sums |= {carry: sums.start_sum(code, [*map(code.size, axes)]) for carry, axes in long.items()}

        def print_step() -> None:
            self.print_arm(loop)
            self._update_carries(loop)
            for carry, axes in long.items():
                terms = sums.terms_of_a_step(code, carry, [*self._dots.collected])
                code.line(f"count_terms(&{code.sums[carry]}, {terms}, {sums.part_of_tile(code, carry.inside, axes)});")

        if has_lean_version(code, loop):
            with lean_version(code, loop), repeat(code, loop.over):
                print_step()
            code.line("else")
        with self._dots.around(loop), repeat(code, loop.over):
            print_step()
            code.poll(loop)
        for carry, axes in long.items():
            sums.pass_on(code, carry, f"finish_sum(&{code.sums[carry]}, {sums.part_of_tile(code, carry.inside, axes)})")
        self._around = outside
        self._finish_carries(loop)

    def _borrow_for(self, step: ir.Loop | ir.Dot) -> str:
        """Gives the condition that a tile which starts there lies in an output."""
        return " || ".join(self._borrow(each) for each in self.code.plan.borrowings if each.start is step) or "false"

    def _borrow(self, borrowing: Borrowing) -> str:
        """A product writes whole vectors, so the output serves only where its rows need no padding."""
        code, store, buffer = self.code, borrowing.store, borrowing.buffer
        (*outer, rows, columns), rank, position = buffer.axes, len(store.indices), Position(code)
        is_borrowed, start, pitch = map(code.names.fresh, ("is_in_output", buffer.name, "pitch"))
        offset = position.locate(store, at_start=buffer.axes)[1]
        strides = [code.stride(store.memory, place) for place in range(rank - len(buffer.axes), rank)]
        tests = [f"{code.count(columns)} % 16 == 0", f"{strides[-1]} == 1"]
        for level in borrowing.meeting:
            tests.append(f"{code.count(level.axis)} == (i64){code.scalar(level.stop)} - {code.scalar(level.start)}")
        # The rows of several axes must be evenly spaced.
        for place, axis in enumerate(outer):
            volume = " * ".join(map(code.count, buffer.axes[place + 1 : -1]))
            tests.append(f"({code.count(axis)} == 1 || {strides[place]} == {volume} * {strides[-2]})")
        code.line(f"const bool {is_borrowed} = {' && '.join([*tests, *position.box_is_inside(store)])};")
        memory = f"{code.names.of(store.memory)} + ({offset})"
        code.line(f"{value_type(buffer.dtype)}* const {start} = {is_borrowed} ? {memory} : {code.buffer(buffer)};")
        code.line(f"const i64 {pitch} = {is_borrowed} ? {strides[-2]} : {code.pitch(buffer, rows)};")
        code.borrowed[buffer] = start, pitch
        if borrowing.copy:
            self._copies[borrowing.copy] = is_borrowed
        return is_borrowed

    def _merge(self, node: ir.If, arm: int) -> None:
        for merge in node.merges:
            if not merge.result.axes:
                value = (merge.then, merge.otherwise)[arm]
                self.code.line(f"{self.code.scalar(merge.result)} = {self.code.scalar(value)};")

    def _if(self, node: ir.If) -> None:
        code = self.code
        for merge in node.merges:
            if not merge.result.axes:
                code.define(merge.result, "0", is_const=False)
        for arm, head in enumerate((f"if ({code.scalar(node.condition)})", "else")):
            if arm == 0 or node.otherwise or node.merges:
                with code.block(head):
                    self.print_arm(node, arm)
                    self._merge(node, arm)
