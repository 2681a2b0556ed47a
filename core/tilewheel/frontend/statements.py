"""Runs Python statements at build time, emitting the regions and stores that they stand for."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType

from tilewheel import ir
from tilewheel.errors import KernelError
from tilewheel.frontend.builder import give_name
from tilewheel.frontend.calls import bind
from tilewheel.frontend.control import CONDITION, Bindings
from tilewheel.frontend.expressions import Expressions
from tilewheel.frontend.frames import Definitions, Frame, Function, Unavailable, assigned_names, jumps, may_return
from tilewheel.frontend.hints import unsupported
from tilewheel.frontend.library import GridOf, RangeOf, ThreadsOf, TilesOf
from tilewheel.frontend.limits import MAX_INLINING_DEPTH, MAX_UNROLL, too_many_to_unroll
from tilewheel.frontend.operators import OPERATORS
from tilewheel.frontend.phases import Tracer
from tilewheel.frontend.structures import Listed
from tilewheel.frontend.values import NotConstant, Values, describe
from tilewheel.frontend.views import MemoryView, View
from tilewheel.language import OneOf


@dataclass(frozen=True, eq=False)
class Returned:
    value: object


_STEP_ENDED = Returned(None)
"""By `break` or `continue`."""
_BROKEN = "broken?"
"""The name under which a loop carries whether it has met a `break`."""
_COUNTER = "counter?"
_REVERSED_TILE = 128


class Statements(Expressions):
    def __init__(
        self, values: Values, dtypes: dict[OneOf, ir.DType], frame: Frame, definitions: Definitions, trace: Tracer
    ) -> None:
        super().__init__(values, dtypes, frame, definitions.constants, trace)
        self._definitions = definitions
        self._active: list[tuple[object, ...]] = []

    def inline(self, callee: Function | FunctionType, args: Sequence[object], keywords: dict[str, object]) -> object:
        function = callee if isinstance(callee, Function) else self._definitions.of(callee)
        bound = bind(f"`{function}`", function.signature, args, keywords)
        bound.apply_defaults()
        # A helper may run inside itself on behalf of another callback, which is no recursion.
        callbacks = [arg for arg in bound.arguments.values() if isinstance(arg, Function | FunctionType | View)]
        call = (function.identity, *map(id, callbacks))
        if call in self._active:
            raise KernelError(f"`{function}` calls itself, and recursion cannot be inlined", hint="write it as a loop")
        if len(self._active) >= MAX_INLINING_DEPTH:
            raise KernelError(f"calls nest past the limit of {MAX_INLINING_DEPTH}", hint="is this a recursion?")
        self._active.append(call)
        try:
            with self.entering(Frame(function.file, function.outer, self.builder.location, dict(bound.arguments))):
                if isinstance(function.node, ast.Lambda):
                    return self.evaluate(function.node.body)
                returned = self.run(function.node.body)
                return returned and returned.value
        finally:
            self._active.pop()

    def run(self, statements: list[ast.stmt]) -> Returned | None:
        for place, statement in enumerate(statements):
            with self.at(statement):
                if isinstance(statement, ast.If) and (may_return(statement) or jumps(statement)):
                    # The arm that does not return goes on with the rest, so that both end in a value.
                    return self._if(statement, statements[place + 1 :])
                if returned := self._run(statement):
                    return returned
        return None

    def _run(self, node: ast.stmt) -> Returned | None:
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(ast.Subscript(base, index), op, value) if not isinstance(op, ast.MatMult):
                if isinstance(view := self._view(base), Listed):
                    key = self.evaluate(index)
                    old = self.edit(view, "__getitem__", key)
                    self.edit(view, "__setitem__", key, self.binary(op, old, self.evaluate(value)))
                else:
                    view.update(self.values, self.subscript(index), OPERATORS[type(op)], self.evaluate(value))
            case ast.AugAssign(ast.Name() as target, op, value):
                old, other = self.evaluate(target), self.evaluate(value)
                if isinstance(old, Listed) and isinstance(op, ast.Add):
                    self.edit(old, "extend", other)
                else:
                    self.assign(target, self.binary(op, old, other))
            case ast.FunctionDef(name, decorator_list=decorators):
                function: object = self.define(node)
                for decorator in reversed(decorators):
                    function = self.call(self.evaluate(decorator), [function], {})
                self.frame.names[name] = function
            case ast.Return(value):
                return Returned(value and self.evaluate(value))
            case ast.Assert():
                self._assert(node)
            case ast.Break():
                self.frame.names[_BROKEN] = True
                return _STEP_ENDED
            case ast.Continue():
                return _STEP_ENDED
            case ast.If():
                return self._if(node, [])
            case ast.For(orelse=[]):
                with self._breakable():
                    return self._for(node)
            case ast.While(orelse=[]):
                with self._breakable():
                    self._while(node)
            case ast.For() | ast.While():
                raise KernelError("a loop in a kernel has no `else`", hint="put those lines after the loop")
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)
        return None

    def _assert(self, node: ast.Assert) -> None:
        test = self.values.static(self.evaluate(node.test))
        holds = self.values.truth(test) if isinstance(test, ir.Value) else self.condition(test)
        if holds is not True:
            why = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
            message = f"assertion failed: {why if isinstance(why, str) else ast.unparse(node.msg or node.test)}"
            if holds is False:
                raise KernelError(message)
            self.builder.check(holds, message, "ValueError")

    def _view(self, node: ast.expr) -> View | Listed:
        view = self.evaluate(node)
        if not isinstance(view, View | Listed):
            raise KernelError(
                f"{describe(view)} cannot be assigned in part",
                hint="values never change: make a new one with where(...), or use shared memory",
            )
        return view

    def assign(self, target: ast.expr, value: object) -> None:
        match target:
            case ast.Name(name):
                give_name(value.memory if isinstance(value, MemoryView) else value, name)
                self.frame.names[name] = value
            case ast.Tuple(targets) | ast.List(targets) if not any(isinstance(t, ast.Starred) for t in targets):
                items = self.unrolled(value)
                if len(items) != len(targets):
                    raise KernelError(f"{len(items)} values cannot be unpacked into {len(targets)} names")
                for inner, item in zip(targets, items, strict=True):
                    self.assign(inner, item)
            case ast.Subscript(base, index):
                with self.at(target):
                    if isinstance(view := self._view(base), Listed):
                        self.edit(view, "__setitem__", self.evaluate(index), value)
                    else:
                        view.store(self.values, self.subscript(index), value)
            case _:
                raise unsupported(target)

    def _if(self, node: ast.If, rest: list[ast.stmt]) -> Returned | None:
        with self.at(node.test):
            condition = self.condition(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.run((node.body if condition else node.orelse) + rest)
        if self.frame.open_loops and may_return(node):
            raise _return_in_loop()
        names, before = self.frame.names, dict(self.frame.names)

        def arm(statements: list[ast.stmt]) -> Bindings:
            names.clear()
            names.update(before)
            returned = self.run(statements + rest)
            if self.frame.open_loops and returned not in (None, _STEP_ENDED):
                raise _return_in_loop()
            return {"": returned and returned.value} if may_return(node) else dict(names)

        if may_return(node):
            return Returned(self.control.choose(condition, lambda: arm(node.body)[""], lambda: arm(node.orelse)[""]))
        merged = self.control.branch(condition, lambda: arm(node.body), lambda: arm(node.orelse))
        names.clear()
        names.update(merged)
        return None

    def _step(self, node: ast.For | ast.While) -> Returned | None:
        """Runs the body, unless an earlier step has met a `break`."""
        self.frame.open_loops += 1
        try:
            returned = self._if(_unless_broken(node), []) if _breaks(node) else self.run(node.body)
        finally:
            self.frame.open_loops -= 1
        return None if returned is _STEP_ENDED else returned

    @contextlib.contextmanager
    def _breakable(self) -> Iterator[None]:
        outer, self.frame.names[_BROKEN] = self.frame.names.get(_BROKEN, False), False
        yield
        self.frame.names[_BROKEN] = outer

    def _body(self, node: ast.For | ast.While) -> None:
        if self._step(node):
            raise _return_in_loop()

    def _for(self, node: ast.For) -> Returned | None:
        over = self.evaluate(node.iter)
        if isinstance(over, GridOf | ThreadsOf) and _breaks(node):
            raise KernelError("these steps run side by side, so `break` cannot stop them", hint="write `continue`")
        if isinstance(over, GridOf):
            self._grid(node, over)
        elif isinstance(over, ThreadsOf):
            self._threads(node, over)
        elif isinstance(over, TilesOf) or (isinstance(over, RangeOf) and over.constant is None):
            self._loop(node, over)
        elif not (isinstance(over, RangeOf) and over.constant and self._attempt(lambda: self._loop(node, over))):
            with self.at(node.iter):
                items = self.unrolled(over)
            for item in items:
                if self.frame.names[_BROKEN] is True:
                    break
                is_unsure = self.frame.names[_BROKEN] is not False
                self.assign(node.target, item)
                if returned := self._step(node):
                    return returned
                if is_unsure:
                    self._end(
                        assigned_names(node.target),
                        "is a loop's variable, and ended with its loop",
                        "copy it in the loop",
                    )
        return None

    def _attempt(self, loop: Callable[[], None]) -> bool:
        """Emits a run-time loop, unless its body needs constants that only unrolling can give."""
        before = dict(self.frame.names)
        self.unrollable += 1
        try:
            loop()
        except NotConstant:
            self.frame.names.clear()
            self.frame.names.update(before)
            return False
        finally:
            self.unrollable -= 1
        return True

    def _level(self, over: TilesOf | RangeOf, target: ast.expr) -> ir.Tiles | ir.Range:
        name = target.id if isinstance(target, ast.Name) else "i"
        if isinstance(over, TilesOf):
            return ir.Tiles(self.builder.axis(name, over.size), over.start, over.stop, over.parent)
        return ir.Range(self.builder.variable(name, over.bounds[0].dtype), *over.bounds)

    def _end(self, names: Sequence[str], reason: str, hint: str) -> None:
        self.frame.names.update({name: Unavailable(f"`{name}` {reason}", hint) for name in names})

    def _loop(self, node: ast.For, over: TilesOf | RangeOf) -> None:
        own = assigned_names(node.target)
        carried = [name for name in assigned_names(*node.body) if name not in own] + [_BROKEN] * _breaks(node)

        def step(variable: object) -> None:
            self.assign(node.target, variable)
            self._body(node)

        def run(level: ir.Tiles | ir.Range) -> None:
            self.control.loop(level, self.frame.names, carried, lambda: step(ir.level_variable(level)))

        level = self._level(over, node.target)
        if isinstance(level, ir.Range) and _breaks(node):
            self._until_broken(level, carried, step)
        elif isinstance(level, ir.Tiles) and isinstance(over, TilesOf) and over.is_reversed:
            # A loop over tiles only goes forwards, so each is a loop of one step.
            new, size = self.builder, self.builder.pin(level.axis, _REVERSED_TILE)
            last = new.value(ir.call("where", level.start < level.stop, (level.stop - 1 - level.start) // size, -1))
            count = ir.Range(new.variable("tile", ir.i32), last, new.const(-1), new.const(-1))

            def one_tile() -> None:
                start = new.value(count.counter * size + level.start)
                stop = new.value(start + ir.call("minimum", level.stop - start, size))
                run(ir.Tiles(level.axis, start, stop))

            self.control.loop(count, self.frame.names, carried, one_tile)
        else:
            run(level)
        self._end(own, "is a loop's variable, and ended with its loop", "use it inside the loop")

    def _until_broken(self, level: ir.Range, carried: Sequence[str], step: Callable[[object], None]) -> None:
        new, names, start = self.builder, self.frame.names, level.start
        outer = names.get(CONDITION), names.get(_COUNTER)
        names[_COUNTER] = start
        names[CONDITION] = new.value(
            ((level.step > 0) & (start < level.stop)) | ((level.step < 0) & (start > level.stop))
        )

        def body() -> None:
            step(counter := self.values.value(names[_COUNTER]))
            # In 64 bits, so that the last step cannot wrap.
            left, stride = level.stop.to(ir.i64) - counter.to(ir.i64), level.step.to(ir.i64)
            goes_on = ir.call("where", stride > 0, left > stride, left < stride) & ~self.values.truth(names[_BROKEN])
            names[_COUNTER], names[CONDITION] = new.value(counter + level.step), new.value(goes_on)

        self.control.loop(None, names, [*(name for name in carried if name != _BROKEN), _COUNTER, CONDITION], body)
        names[CONDITION], names[_COUNTER] = outer

    def _while(self, node: ast.While) -> None:
        names = self.frame.names

        def test() -> bool | ir.Value:
            with self.at(node.test):
                return self.condition(self.evaluate(node.test))

        def body() -> None:
            self._body(node)
            broken = self.condition(names[_BROKEN])
            names[CONDITION] = self._choose(broken, lambda: False, test)
            if names[CONDITION] is True:
                raise KernelError("this loop never ends", hint="test something that its body changes")

        def loop() -> None:
            outer = names.get(CONDITION)
            names[CONDITION] = test()
            self.control.loop(None, names, [*assigned_names(*node.body), CONDITION], body)
            names[CONDITION] = outer

        if isinstance(first := test(), ir.Value):
            loop()
        elif first and not self._attempt(loop):
            for _ in range(MAX_UNROLL):
                goes_on = self._choose(names[_BROKEN], lambda: False, test)
                if not self.constant(goes_on, "the condition of a loop whose body needs constants"):
                    return
                self._body(node)
            raise too_many_to_unroll()

    def _threads(self, node: ast.For, over: ThreadsOf) -> None:
        counter = self.builder.variable(node.target.id if isinstance(node.target, ast.Name) else "t", ir.i32)
        self.builder.is_in_threads = True
        try:
            with self.builder.inside() as scope:
                self.assign(node.target, counter)
                self._body(node)
        finally:
            self.builder.is_in_threads = False
        self.builder.emit(
            ir.Loop(ir.Threads(counter, over.count), (), tuple(scope.nodes), location=self.builder.location)
        )
        self._end(assigned_names(node), "was each thread's own, and ended with them", "pass it on in shared memory")

    def _grid(self, node: ast.For, over: GridOf) -> None:
        builder = self.builder
        if builder.is_in_grid:
            raise KernelError("grids do not nest", hint="loop over `tiles` inside it, or put this grid after it")
        targets = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target] * len(over.levels)
        if len(targets) != len(over.levels) or (len(targets) == 1 and targets[0] is not node.target):
            count = len(over.levels)
            raise KernelError(f"this grid yields {count} variable{'s' * (count > 1)}", hint="give one name for each")
        levels = tuple(map(self._level, over.levels, targets))
        variables = tuple(map(ir.level_variable, levels))
        carried = [name for name in assigned_names(*node.body) if name in self.frame.names]
        self._end(
            carried,
            "is assigned before the grid and in it, but parallel instances cannot carry a variable",
            "use a new name inside; to add up over instances, write to an Accumulate[...] or Exclusive[...] operand",
        )
        builder.end_phase()
        # An instance may return, whatever loops are around its grid.
        open_loops, self.frame.open_loops, builder.is_in_grid = self.frame.open_loops, 0, True
        try:
            with builder.inside() as scope:
                self.assign(node.target, variables if len(variables) > 1 else variables[0])
                if (returned := self.run(node.body)) and returned.value is not None:
                    raise KernelError("an instance returns nothing", hint="store its result in an operand")
        finally:
            self.frame.open_loops, builder.is_in_grid = open_loops, False
        builder.emit(ir.Grid(levels, tuple(scope.nodes), location=over.location))
        builder.end_phase()
        self._end(assigned_names(node), "was each instance's own, and ended with the grid", "use it inside the grid")


def _breaks(loop: ast.For | ast.While) -> bool:
    return any(ast.Break in jumps(statement) for statement in loop.body)


@functools.lru_cache(maxsize=1024)
def _unless_broken(loop: ast.For | ast.While) -> ast.If:
    test = ast.copy_location(ast.Name(_BROKEN, ast.Load()), loop)
    return ast.copy_location(ast.If(test, [], loop.body), loop)


def _return_in_loop() -> NotConstant:
    return NotConstant("`return` cannot leave a loop at run time", hint="put the rest of the body under an `if`")
