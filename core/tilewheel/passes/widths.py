"""Gives numbers the width that their results need, in a kernel as it was traced.

Floats to which the author gave no dtype are f32, unless they reach 64 bits. Integer sums and arithmetic on extents are
32 bits wide, unless they might wrap on the way to a float or to 64 bits.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from tilewheel import ir
from tilewheel.analysis import Ranges
from tilewheel.ir import Block, Builder, Carry, Const, Dot, Map, Merge, Node, Reduce, Scan, Value, f32, f64, i64

_ARITHMETIC = ("add", "sub", "mul", "neg", "abs")
_EXACT = (*_ARITHMETIC, "floordiv", "mod", "shl", "shr", "maximum", "minimum", "where", "broadcast")
"""What gives the same in 64 bits as in 32, until it wraps."""
_DEPTH_LIMITS = (2**17 - 1, 2**15)
"""The longest dots of i8 and of u8 that cannot wrap."""
_SAFE_TILE = 128


def _operands(block: Block) -> dict[Value, tuple[Value, ...]]:
    """What each value is a function of, without conditions and indices."""
    found: dict[Value, tuple[Value, ...]] = {}
    for node in ir.walk(block):
        if isinstance(node, Map | Reduce | Scan | Dot):
            found[node] = ir.inputs(node)[isinstance(node, Map) and node.op == "where" :]
        elif isinstance(node, ir.Take):
            found[node] = (node.source,)
        elif isinstance(node, ir.Loop):
            for carry in node.carries:
                found |= {carry.inside: (carry.initial, carry.update), carry.result: (carry.inside,)}
        elif isinstance(node, ir.If):
            found |= {merge.result: (merge.then, merge.otherwise) for merge in node.merges}
    return found


def _closure(starts: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _inverse(edges: Mapping[Value, tuple[Value, ...]]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for value, args in edges.items():
        for arg in args:
            users[arg].append(value)
    return users


def _is_cast(value: Node) -> bool:
    return isinstance(value, Map) and value.op == "cast"


def widen_untyped_floats(traced: ir.Sequence, exact: Mapping[Value, ir.Number]) -> ir.Sequence:
    """`exact` has each f32 constant that the author gave no dtype. A cast from f32 to f32 marks one that was given."""
    operands = {value: args for value, args in _operands(traced.body).items() if value.dtype is f32}
    leaves = {*exact, *(value for value, args in operands.items() if _is_cast(value) and not args[0].dtype.is_float)}
    inner = {v: args for v, args in operands.items() if not (isinstance(v, Map) and v.op in ("cast", "bitcast"))}
    users = _inverse(inner)
    typed = _closure((value for value in users if value not in inner and value not in leaves), users.__getitem__)
    untyped = inner.keys() - typed

    def is_long(value: Value) -> bool:
        made_of = _closure([value], lambda each: inner.get(each, ()))
        return any(_is_cast(leaf) and ir.inputs(leaf)[0].dtype.bits == 64 for leaf in made_of)

    casts = [node for node in ir.nodes_of(traced.body, Map) if node.op == "cast" and node.dtype.bits == 64]
    casts = [node for node in casts if node.args[0] in untyped or node.args[0] in leaves]
    roots = [node.args[0] for node in casts if node.dtype is f64 or is_long(node.args[0])]
    # A value is one number wherever it is used, so its other users become wide too.
    chosen = _closure(untyped.intersection(roots), lambda value: untyped.intersection((*inner[value], *users[value])))

    def leaf(new: Builder, original: Value, now: Value) -> Value:
        if original in exact:
            return new.const(float(exact[original]), f64, original.axes)
        return new.cast(ir.inputs(now)[0] if original in leaves else now, f64)

    body = _Widening(traced.location, chosen | leaves.intersection(roots), f64, leaf, leaves).block(traced.body)
    return replace(traced, body=ir.rewrite_block(body, _without_marks))


def _without_marks(node: Node, _: Node) -> list[Node] | None:
    if not (isinstance(node, Map) and node.op == "cast" and node.args[0].dtype is node.dtype):
        return None
    return [ir.Alias(node.args[0], location=node.location)]


def widen_integer_sums(traced: ir.Sequence) -> ir.Sequence:
    """A dot that cannot wrap below some depth keeps its 32 bits, and its matrix unit, in calls that are no deeper."""
    wrapping, _ = _wrapping(traced)
    # One that fits is a term of a sum that may not.
    terms = wrapping | {arg for value in wrapping for arg in ir.inputs(value)}
    dots = [dot for dot in ir.nodes_of(traced.body, Dot) if dot in terms and dot.left.dtype.bits == 8]
    if not dots:
        return _with_wide_sums(traced)
    count, levels = ir.scalars_at_start(traced.body), ir.tile_levels(traced.body)
    start, rest = traced.body[:count], traced.body[count:]
    short = {d.over: replace(d.over, size=_SAFE_TILE) for d in dots if d.over in levels and d.over.size is None}
    safe = _with_wide_sums(replace(traced, body=(*start, *ir.Clone(short).block(rest))))
    lengths = [dot.over.extent or levels[dot.over].stop for dot in dots]
    lengths += [levels[parent].stop for dot in dots if dot.over in levels and (parent := levels[dot.over].parent)]
    depths = [dim for dim in traced.dims if dim in _closure(lengths, ir.inputs)]
    for limit in _DEPTH_LIMITS if depths else ():
        limits: dict[Value, int] = dict.fromkeys(depths, limit)
        still, _ = _wrapping(traced, limits)
        if still.union(*map(ir.inputs, still)).isdisjoint(dots):
            new = Builder(traced.location)
            is_shallow = new.value(functools.reduce(operator.and_, (dim <= limit for dim in depths)))
            then, otherwise = (
                tuple(node for node in version.body if node not in start)
                for version in (_with_wide_sums(traced, limits), safe)
            )
            return replace(
                traced, body=(*start, *new.nodes, ir.If(is_shallow, then, otherwise, (), location=new.location))
            )
    return safe


def _wrapping(traced: ir.Sequence, limits: Mapping[Value, int] | None = None) -> tuple[set[Value], set[Value]]:
    """The 32-bit values that must be worked out in 64, and the arithmetic on extents."""
    operands = {
        value: args
        for value, args in _operands(traced.body).items()
        if value.dtype.is_integer and value.dtype.bits == 32 and (not isinstance(value, Map) or value.op in _EXACT)
        if not (isinstance(value, Reduce) and value.op.startswith("arg"))
    }
    maps = ir.nodes_of(traced.body, Map)
    exits = {node.args[0] for node in maps if node.op == "cast" and (node.dtype.is_float or node.dtype.bits == 64)}
    quotients = {node for node in maps if node.op in ("floordiv", "mod")}
    if operands.keys().isdisjoint(exits | quotients):
        return set(), set()
    ranges, users = Ranges(traced.body, traced.dims, limits), _inverse(operands)
    extents = _on_extents(traced, operands)
    feeding = _closure(exits | quotients, lambda value: operands.get(value, ()))
    sums = {value for value in feeding if value in operands and ranges.is_sum(value)}
    summed = _closure(sums, users.__getitem__)

    def terms_of(value: Value) -> list[Value]:
        args = () if isinstance(value, Dot) else operands[value]
        return [arg for arg in args if isinstance(arg, Map) and arg.op in _ARITHMETIC and arg.dtype is ir.i32]

    watched = (_closure(sums, terms_of) | summed | extents) & feeding & operands.keys()
    tainted = _closure((v for v in watched if not ranges.exact(v).fits(v.dtype)), users.__getitem__)
    # A quotient of a sum would be wrong even where it fits.
    roots = tainted & (exits | (quotients & summed))
    chosen = _closure(roots, lambda value: (each for each in operands[value] if each in tainted))
    return chosen, extents


def _on_extents(traced: ir.Sequence, operands: Mapping[Value, tuple[Value, ...]]) -> set[Value]:
    found: set[Value] = set(traced.dims)
    for node in ir.walk(traced.body):
        found.update(level.counter for level in ir.levels(node) if isinstance(level, ir.Range | ir.Threads))
        is_derived = isinstance(node, Map) and node in operands and found.issuperset(operands[node])
        found |= {node} if isinstance(node, Value) and (is_derived or isinstance(node, Const | ir.Index)) else set()
    return found


def _with_wide_sums(traced: ir.Sequence, limits: Mapping[Value, int] | None = None) -> ir.Sequence:
    chosen, extents = _wrapping(traced, limits)
    if not chosen:
        return traced
    # Indices and bounds go on using the narrow ones.
    widening = _Widening(traced.location, chosen, i64, lambda new, _, now: new.cast(now, i64), extents)
    return replace(traced, body=widening.block(traced.body))


class _Widening:
    """Works out the `chosen` values in `dtype`. Casts and comparisons read those, and other users a narrowed one.

    Args:
        leaf: Gives the wide form of an operand that is not itself widened, from it and what stands for it now.
        kept: Values that stay as they are for their other users.
    """

    def __init__(
        self,
        location: ir.Location,
        chosen: Collection[Value],
        dtype: ir.DType,
        leaf: Callable[[Builder, Value, Value], Value],
        kept: Collection[Value],
    ) -> None:
        self.new, self.chosen, self.dtype, self.leaf, self.kept = Builder(location), chosen, dtype, leaf, kept
        self.wide: dict[Value, Value] = {}
        self.now: dict[Value, Value] = {}

    def block(self, block: Block) -> Block:
        return self._block(block)[0] if self.chosen else block

    def _block(
        self, block: Block, bound: Iterable[Value] = (), ends: Iterable[tuple[Value, bool]] = ()
    ) -> tuple[Block, list[Value]]:
        """Also gives each of `ends`, wide or as it stands, at the end of the block."""
        with self.new.inside() as scope:
            self._narrow(bound)
            for node in block:
                self.new.location = node.location
                self._node(node)
            last = [self._wide(value) if is_wide else self.now.get(value, value) for value, is_wide in ends]
        return tuple(scope.nodes), last

    def _wide(self, value: Value) -> Value:
        return self.wide.get(value) or self.leaf(self.new, value, self.now.get(value, value))

    def _narrow(self, values: Iterable[Value]) -> None:
        self.now.update({value: self.new.cast(self.wide[value], value.dtype) for value in values if value in self.wide})

    def _variable(self, variable: ir.Variable, is_wide: bool) -> ir.Variable:
        if is_wide:
            self.wide[variable] = variable = replace(variable, dtype=self.dtype)
        return variable

    def _node(self, node: Node) -> None:
        if isinstance(node, ir.Loop):
            return self._loop(node)
        if isinstance(node, ir.If):
            return self._if(node)
        if isinstance(node, ir.Grid):
            self.new.emit(replace(ir.substitute(node, self.now), body=self._block(node.body)[0]))
        elif isinstance(node, Map) and node not in self.chosen and self._reads_wide(node):
            args = map(self._wide, node.args)
            self.now[node] = self.new.map(node.op, *args, dtype=node.dtype, name=node.name)
        elif not (isinstance(node, Value) and node in self.chosen and node not in self.kept):
            copy = self.new.emit(ir.substitute(node, self.now))
            self.now |= {node: copy} if isinstance(node, Value) and isinstance(copy, Value) and copy is not node else {}
        if isinstance(node, Value) and node in self.chosen:
            self.wide[node] = self._widened(node)
            self._narrow([] if node in self.kept else [node])
        return None

    def _reads_wide(self, node: Map) -> bool:
        if node.op == "cast":
            return node.args[0] in self.wide
        return node.dtype is ir.boolean and any(arg in self.wide and arg not in self.kept for arg in node.args)

    def _widened(self, node: Value) -> Value:
        if isinstance(node, Const) or _is_cast(node):
            return self._wide(node)
        if isinstance(node, ir.Take):
            return self.new.take(self._wide(node.source), node.over, self.now.get(node.position, node.position))
        if isinstance(node, Dot) and self.dtype is i64:
            return self.new.reduce("sum", self._wide(node.left) * self._wide(node.right), node.over)
        copy = ir.substitute(
            node,
            {arg: self._wide(arg) if arg.dtype is node.dtype else self.now.get(arg, arg) for arg in ir.inputs(node)},
        )
        return self.new.emit(replace(copy, dtype=self.dtype))

    def _loop(self, loop: ir.Loop) -> None:
        widths = [(carry, carry.inside in self.chosen) for carry in loop.carries]
        initials = [self._wide(c.initial) if is_wide else self.now.get(c.initial, c.initial) for c, is_wide in widths]
        insides = [self._variable(carry.inside, is_wide) for carry, is_wide in widths]
        body, updates = self._block(loop.body, ir.bound_inside(loop), [(c.update, is_wide) for c, is_wide in widths])
        results = [self._variable(carry.result, is_wide) for carry, is_wide in widths]
        level = ir.substitute(replace(loop, carries=()), self.now).over
        self.new.emit(
            ir.Loop(level, tuple(map(Carry, insides, initials, updates, results)), body, location=loop.location)
        )
        self._narrow(ir.results(loop))

    def _if(self, node: ir.If) -> None:
        widths = [(merge, merge.result in self.chosen) for merge in node.merges]
        then, firsts = self._block(node.then, (), [(merge.then, is_wide) for merge, is_wide in widths])
        otherwise, seconds = self._block(node.otherwise, (), [(merge.otherwise, is_wide) for merge, is_wide in widths])
        merges = tuple(map(Merge, [self._variable(m.result, is_wide) for m, is_wide in widths], firsts, seconds))
        condition = self.now.get(node.condition, node.condition)
        self.new.emit(ir.If(condition, then, otherwise, merges, location=node.location))
        self._narrow(ir.results(node))
