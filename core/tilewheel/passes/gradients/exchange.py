"""Orders the levels of a nest: which become the grid, and which become loops along which a sum stays in registers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewheel import analysis, ir
from tilewheel.analysis import Source
from tilewheel.ir import Block, Builder, Index, Map, Node, Store, Tiles, Value, call
from tilewheel.passes.gradients.draft import Add, Stepped, Uniform, defined, pruned, read, without


@dataclass(frozen=True)
class Nest:
    """`body` runs once for each combination of the levels. It also works out the bounds that the host does not know."""

    levels: tuple[Stepped, ...]
    body: Block
    lengths: tuple[Value, ...] = ()
    """Bounds that are known not to be negative."""

    @cached_property
    def variables(self) -> tuple[Source, ...]:
        return tuple(map(ir.level_variable, self.levels))

    @cached_property
    def _dependents(self) -> dict[Source, set[Source]]:
        dependence = analysis.Dependence(self.body)
        return {variable: dependence.on([variable]) for variable in self.variables}

    def sources(self, values: Collection[Value]) -> set[Source]:
        """The levels' variables that these depend on."""
        return {variable for variable, after in self._dependents.items() if not after.isdisjoint(values)}

    def uniform(self, host: Builder) -> Uniform:
        return Uniform(host, defined(self.body) | {each for each in self.variables if isinstance(each, Value)})

    def keeping(self, stores: Collection[Store]) -> Nest:
        body = without(self.body, lambda node: isinstance(node, Store) and node not in stores)
        return replace(self, body=pruned(body, (bound for level in self.levels for bound in ir.bounds(level))))

    def free(self, store: Store) -> frozenset[Source]:
        """The variables along which it always adds to the same cells."""
        is_held = isinstance(store, Add) and store in self.body
        return frozenset(set(self.variables) - self.sources(store.indices) if is_held else ())


def ordered_grid(host: Builder, nest: Nest, inner: Collection[Source] = ()) -> ir.Grid:
    """With those of `inner` innermost that their bounds allow. The first levels that the host knows are the grid."""
    nest, inner = _exchanged(nest, set(inner))
    uniform, outer = nest.uniform(host), [level for level in nest.levels if ir.level_variable(level) not in inner]
    levels = tuple(filter(None, map(uniform.level, outer)))
    loops = [level for level in outer if not uniform.level(level)]
    first_held, loops = len(loops), [*loops, *(level for level in nest.levels if level not in outer)]
    variables = list(map(ir.level_variable, loops))
    held = [node for node in nest.body if inner and isinstance(node, Store) and nest.free(node) >= inner]

    def depth(node: Node) -> int:
        sources = variables if ir.written([node]) else nest.sources([*read([node]), *ir.results(node)])
        return max((place for place, each in enumerate(variables, 1) if each in sources), default=0)

    depths = {node: depth(node) for node in _last_dots_last(nest.body, held) if node not in held}
    new = Builder(nest.body[0].location if nest.body else host.location)

    def place(level: int, *sums: Value) -> Sequence[Value]:
        new.nodes.extend(node for node, own in depths.items() if own == level)
        if level == len(loops):
            return [new.value(total + store.value) for total, store in zip(sums, held, strict=True)]
        if level != first_held:
            return new.loop(loops[level], sums, lambda *sums: place(level + 1, *sums))
        zeros = [new.const(0, store.value.dtype, store.value.axes) for store in held]
        totals = new.loop(loops[level], zeros, lambda *sums: place(level + 1, *sums))
        new.nodes.extend(replace(store, value=total) for store, total in zip(held, totals, strict=True))
        return ()

    place(0)
    body = ir.rewrite_block(pruned(tuple(new.nodes), ()), _loop_for_each_product)
    (grid,) = ir.nodes_of(ir.Clone().block([ir.Grid(levels, body, location=new.location)]), ir.Grid)
    return grid


def _terms(value: Value) -> list[Value]:
    is_sum = isinstance(value, Map) and value.op == "add"
    return [term for arg in ir.inputs(value) for term in _terms(arg)] if is_sum else [value]


def _loop_for_each_product(loop: Node, _: Node) -> Sequence[Node] | None:
    """Products that share only their sum take turns, so that a step holds the sides of just one."""
    if not (isinstance(loop, ir.Loop) and len(loop.carries) == 1 and isinstance(loop.over, Tiles)):
        return None
    (carry,) = loop.carries
    first, *dots = _terms(carry.update)
    is_plain = all(isinstance(node, ir.Const | Index | Map | ir.Load | ir.Dot) for node in loop.body)
    if not (is_plain and first is carry.inside and dots[1:] and dots == [x for x in dots if x.axes == first.axes]):
        return None
    parts = [ir.needed(loop.body, [dot]) for dot in dots]
    work = [node for part in parts for node in ir.nodes_of(part, ir.Load, ir.Dot)]
    if len(set(work)) < len(work) or not all(isinstance(dot, ir.Dot) for dot in dots) or first in read(sum(parts, ())):
        return None
    loops, total = list[Node](), carry.initial
    for dot, part in zip(dots, parts, strict=True):
        new = Builder(dot.location)
        own = ir.Carry(first, total, new.value(first + dot), carry.result)
        copy = ir.Clone({carry.result: carry.result} if dot is dots[-1] else {})
        loops.append(copy.node(replace(loop, carries=(own,), body=(*part, *new.nodes))))
        (total,) = ir.results(loops[-1])
    return loops


def _last_dots_last(body: Block, held: Sequence[Store]) -> list[Node]:
    """Dots that only feed sums follow all else, so that they can stay in flight to the next step."""
    users = ir.users(body)
    stores = [*held, *(node for node in body if isinstance(node, Store) and node not in held)]
    last: list[Node] = []
    for store in stores:
        is_own = isinstance(store.value, ir.Dot) and store.value in body and len(users[store.value]) == 1
        last += [store.value, store] if is_own else []
    return [*(node for node in body if node not in last), *last]


def _exchanged(nest: Nest, inner: set[Source]) -> tuple[Nest, set[Source]]:
    """A level stays outside one whose bounds need it, unless those can be turned round."""
    levels, needs = dict(zip(nest.variables, nest.levels, strict=True)), dict[Source, set[Source]]()
    for variable, level in levels.items():
        direct = nest.sources(ir.bounds(level))
        needs[variable] = direct.union(*(needs[each] for each in direct))
    while pairs := [(x, y) for y in levels if y not in inner for x in levels if x in needs[y] & inner]:
        x, y = pairs[-1]
        if len(pairs) == 1 and (turned := _turned(nest, levels[x], levels[y])):
            return turned, inner
        inner.remove(pairs[0][0])
    return nest, inner


def _turned(nest: Nest, outer: Stepped, inner: Stepped) -> Nest | None:
    """With bounds for `inner` that do not need `outer`, and bounds for `outer` that follow `inner`.

    No result depends on the size of an open tile. So `inner` may run as it would under one tile of all of `outer`, and
    `outer` may leave out what `inner` would not reach under tiles of one element.
    """
    if not (isinstance(outer, Tiles) and isinstance(inner, Tiles)) or outer.axis.size or outer.parent or inner.parent:
        return None
    axis, new = outer.axis, Builder(inner.stop.location)

    def follows(value: Value) -> bool:
        return axis in nest.sources([value])

    if inner.axis.size and follows(inner.start):
        return None
    made_of = analysis.Dependence(nest.body).of(ir.bounds(inner))
    if not all(isinstance(v, Map | Index) and not v.axes for v in made_of if isinstance(v, Value) and follows(v)):
        return None

    def at(value: Value, start: Value, stop: Value) -> Value:
        if isinstance(value, Index) and value.axis is axis:
            return start if value.part == "start" else stop
        if isinstance(value, Map) and follows(value):
            return new.map(value.op, *(at(arg, start, stop) for arg in value.args), dtype=value.dtype)
        return value

    def offsets(value: Value, op: str) -> Iterator[Value]:
        """Each `c` for which the bound is the "minimum" or "maximum" of `index + c` and others."""
        if isinstance(value, Map) and value.op == op:
            yield from (found for arg in value.args for found in offsets(arg, op))
        elif is_shifted(value):
            yield at(value, new.const(0), new.const(1))

    def is_shifted(value: Value) -> bool:
        if isinstance(value, Map) and value.op in ("add", "sub"):
            left, right = value.args
            return (
                is_shifted(left)
                if not follows(right)
                else value.op == "add" and not follows(left) and is_shifted(right)
            )
        return isinstance(value, Index) and value.axis is axis

    hull = replace(inner, start=at(inner.start, outer.start, outer.stop), stop=at(inner.stop, outer.start, outer.stop))
    start, stop = outer.start, outer.stop
    # The clamp comes first, so that an offset which stands for no limit does not wrap.
    for offset in offsets(inner.stop, "minimum"):
        lead, first = new.value(offset - 1), new.index(inner.axis, "start")
        is_within = ir.constant(lead) == 0 and hull.start is start
        start = first if is_within else new.value(call("maximum", first, start + lead) - lead)
    for offset in offsets(inner.start, "maximum"):
        stop = new.value(call("minimum", new.index(inner.axis, "stop"), stop + offset) - offset)
    changed: dict[Stepped, Stepped] = {inner: hull, outer: replace(outer, start=start, stop=stop)}
    return Nest(tuple(changed.get(level, level) for level in nest.levels), (*nest.body, *new.nodes))
