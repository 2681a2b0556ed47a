"""Decides which tile values are computed where they are used, and groups the rest into loop nests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tilewheel import analysis, ir
from tilewheel.analysis import are_same_cells, may_interleave
from tilewheel.ir import Axis, Node, Value

from tilewheel_cpu.analysis.accesses import Access, computed_inputs, density, fits_vectors, walks_a_line
from tilewheel_cpu.analysis.costs import GATHER, cost_of
from tilewheel_cpu.analysis.sharing import Sharing
from tilewheel_cpu.schedule.layout import Layout
from tilewheel_cpu.schedule.products import Product
from tilewheel_cpu.schedule.strips import StripLoop

CHEAP = 3
"""A value that takes at most this many instructions is computed again at each use, and never stored."""
_LOOK_BACK = 8
_MOST_ROOTS = 16


@dataclass(eq=False)
class Nest:
    """One loop over `axes`, outermost first, that computes each of `roots` at every position."""

    axes: tuple[Axis, ...]
    is_vector: bool
    roots: list[Node] = field(default_factory=list)
    ordered: list[Access] = field(default_factory=list)
    """Its accesses to writable memory."""
    crossing: Axis | None = None
    """If its one root is a transposing load, or a store of one, the axis along which that lies in memory."""
    strip_vectors: int = 0
    """Unless 0, it only reduces across its rows, and does so for a strip of this many vectors at a time."""
    is_jammed: bool = False
    """Whether each strip serves two positions of the next axis outwards, which share its loads."""
    is_unrolled: bool = False
    has_lean_rows: bool = False
    """Whether it has a second version for short dense rows, whose start would take as long as the rest."""


Step = Nest | Product | StripLoop | Node
"""A node that is a step of its own is a region, a `Take` or a `Sort`, or works on scalars."""


def product_inputs(product: Product) -> tuple[Value, ...]:
    sides = (computed_inputs(side.value) if side.in_place else (side.value,) for side in (product.left, product.right))
    return (*(value for values in sides for value in values), *filter(None, [product.dot.addend]))


def _running_reductions(program: ir.Program, layout: Layout) -> Iterator[tuple[Value, ir.Carry]]:
    """As of `total += x.sum(rows)` in a loop. So small tiles cost no more than large ones."""
    for part, found in analysis.carried_reductions(program).items():
        if part.axes and found.fade is None and layout.vector_axis(part.source.axes) not in part.over:
            yield part, found.carry


class Fusion:
    def __init__(
        self,
        program: ir.Program,
        layout: Layout,
        sharing: Sharing,
        products: Mapping[ir.Dot, Product],
        strips: Mapping[Node, StripLoop],
    ) -> None:
        self.layout = layout
        self.running = dict(_running_reductions(program, layout))
        """Reductions that start from what a carry holds in place of the identity, and leave their result there."""
        self._sharing = sharing
        self._products = products
        self._strips = strips
        self._levels = ir.tile_levels(program)
        nodes = list(ir.walk(program))
        self._places = {node: place for place, node in enumerate(nodes)}
        # Nodes of one stretch share a block, and no write or region comes between them.
        self._blocks: dict[Node, int] = {}
        self._stretches: dict[Node, Node | int] = {}
        for number, block in enumerate(block for node in nodes for block in ir.blocks(node)):
            stretch: Node | int = number
            for node in block:
                self._blocks[node], self._stretches[node] = number, stretch
                if isinstance(node, ir.Store | ir.Atomic | ir.Fence | ir.Region):
                    stretch = node
        self.inlined: set[Value] = set()
        self.recomputed: set[Value] = set()
        """Those of `inlined` that several steps or roots compute."""
        self._unused: set[Value] = set()
        in_strips = {node for strip in strips.values() for node in ir.walk(strip.loop.body)}
        self._choose([node for node in nodes if node not in in_strips])

    def is_vector(self, node: Node) -> bool:
        """Whether its nest can work on whole vectors."""
        if isinstance(node, ir.Atomic | ir.Print):
            return False
        if not isinstance(node, ir.Load | ir.Store):
            return True
        return node.memory not in self._sharing.atomic and fits_vectors(
            node, self.layout.vector_axis(ir.loop_axes(node))
        )

    def _inputs(self, node: Node) -> tuple[Value, ...]:
        if node in self._strips:
            return self._strips[node].inputs
        return product_inputs(self._products[node]) if isinstance(node, ir.Dot) else computed_inputs(node)

    def _choose(self, nodes: list[Node]) -> None:
        needs_tile: set[Value] = set()
        costs: dict[Value, int] = {}
        for node in nodes:
            if isinstance(node, ir.Region | ir.Take | ir.Sort):
                needs_tile.update(() if node in self._strips else ir.inputs(node))
            elif isinstance(node, ir.Dot):
                product = self._products[node]
                needs_tile.update(side.value for side in (product.left, product.right) if not side.in_place)
                needs_tile.update(filter(None, [node.addend]))
            elif self.layout.crossing(node):
                continue
            elif isinstance(node, ir.Const | ir.Index | ir.Map | ir.Load) and node.axes and self.is_vector(node):
                lanes = self.layout.vector_axis(node.axes)
                args = (costs.get(arg, 1) for arg in computed_inputs(node) if lanes in arg.axes)
                is_gathered = isinstance(node, ir.Load) and not 0 < abs(density(node, lanes)) <= 2
                costs[node] = (GATHER if is_gathered else cost_of(node)) + sum(
                    cost if cost <= CHEAP else 1 for cost in args
                )

        roots: dict[Value, set[Node]] = {}
        for node in reversed(nodes):
            served = {node}
            if isinstance(node, Value) and node.axes and not isinstance(node, ir.Atomic) and node not in needs_tile:
                if node not in roots:
                    self._unused.add(node)
                    continue
                is_cheap = node in costs and self._can_inline(node, roots[node], costs[node])
                if is_cheap or self._is_only_moved(node, roots[node]):
                    self.inlined.add(node)
                    served = roots[node]
                    self.recomputed.update([node] if len(served) > 1 else [])
            for value in self._inputs(node):
                roots.setdefault(value, set()).update(served)

    def _is_only_moved(self, value: Value, roots: set[Node]) -> bool:
        """Whether it is a transposing load that one store takes as it is, so that it needs no tile."""
        match [*roots]:
            case [ir.Store(memory, indices) as store] if store.value is value and isinstance(value, ir.Load):
                is_box = (
                    analysis.classify(store).kind is analysis.AccessKind.TENSOR and ir.loop_axes(store) == value.axes
                )
                is_plain = memory.mode is ir.Mode.OUT and value.memory.mode is ir.Mode.IN and value not in indices
                return bool(self.layout.crossing(value)) and is_box and is_plain
        return False

    def _can_inline(self, value: Value, roots: set[Node], cost: int) -> bool:
        root = next(iter(roots))
        is_alone = len(roots) == 1 and self._blocks[root] == self._blocks[value] and not isinstance(root, ir.Dot)
        if isinstance(value, ir.Load) and value.memory.mode is not ir.Mode.IN:
            if not (is_alone and isinstance(root, ir.Store) and self._stretches[root] == self._stretches[value]):
                return False
            return root.memory is not value.memory or are_same_cells(value, root)
        if cost <= CHEAP:
            return True
        is_guarded = isinstance(root, ir.Store) and root.memory in self._sharing.guarded
        return is_alone and ir.loop_axes(root) == value.axes and self.is_vector(root) and not is_guarded

    def expand(self, values: Iterable[Value]) -> tuple[list[Value], list[Value]]:
        """The inlined values that `values` are or need, in program order; and the others that those rest on."""
        seen: dict[Value, None] = dict.fromkeys(values)
        pending = [value for value in seen if value in self.inlined]
        while pending:
            for value in computed_inputs(pending.pop()):
                if value not in seen:
                    seen[value] = None
                    pending += [value] if value in self.inlined else []
        inlined = sorted((value for value in seen if value in self.inlined), key=self._places.__getitem__)
        return inlined, [value for value in seen if value not in self.inlined]

    def nodes(self, nest: Nest) -> list[Node]:
        """All that a nest computes."""
        return [*self.expand(value for root in nest.roots for value in computed_inputs(root))[0], *nest.roots]

    def lines(self, nest: Nest) -> list[ir.Load | ir.Store]:
        """Its accesses that walk along its last axis."""
        return [x for x in self.nodes(nest) if isinstance(x, ir.Load | ir.Store) and walks_a_line(x, nest.axes[-1])]

    def leaves(self, node: Node) -> list[Value]:
        """The scalars and stored tiles that a node reads."""
        return self.expand(self._inputs(node))[1]

    def steps(self, block: ir.Block, skipped: set[Value]) -> list[Step]:
        steps: list[Step] = []
        made_by: dict[Value, int] = {}
        for node in block:
            if node in self.inlined or node in self._unused or node in skipped:
                continue
            if isinstance(node, ir.Const) and not node.axes:
                continue
            if isinstance(node, ir.Dot | ir.Take | ir.Sort) or not ir.loop_axes(node):
                steps.append(self._products[node] if isinstance(node, ir.Dot) else self._strips.get(node, node))
                place = len(steps) - 1
            else:
                place = self._join(node, steps, made_by)
            made_by.update(dict.fromkeys(ir.results(node), place))
        return steps

    def _join(self, root: Node, steps: list[Step], made_by: dict[Value, int]) -> int:
        """Adds `root` to a recent nest over the same axes, or to a new one. Returns that step's place."""
        axes, is_vector = self.layout.sorted(ir.loop_axes(root)), self.is_vector(root)
        inlined, leaves = self.expand(self._inputs(root))
        ordered = [node for node in (*inlined, root) if isinstance(node, Access) and node.memory.mode is not ir.Mode.IN]
        # A reduction is complete only after its nest.
        earliest = max((made_by[v] + isinstance(v, ir.Reduce) for v in leaves if v in made_by), default=0)
        earliest = max(earliest, len(steps) - (1 if ordered else _LOOK_BACK))
        crossing = self.layout.crossing(root.value if isinstance(root, ir.Store) and root.value in inlined else root)
        for place in reversed(range(earliest, len(steps))) if is_vector and not crossing else ():
            nest = steps[place]
            if isinstance(nest, Nest) and nest.axes == axes and nest.is_vector and not nest.crossing:
                is_guarded = any(access.memory in self._sharing.guarded for access in (*nest.ordered, *ordered))
                is_free = all(may_interleave(old, new, self._levels) for old in nest.ordered for new in ordered)
                if not is_guarded and is_free and len(nest.roots) < _MOST_ROOTS and not self._is_apart(root, nest):
                    nest.roots.append(root)
                    nest.ordered += ordered
                    return place
        steps.append(Nest(axes, is_vector, [root], ordered, crossing))
        return len(steps) - 1

    def _is_apart(self, root: Node, nest: Nest) -> bool:
        """Whether it writes another plane of an output, from other values.

        Planes are often whole pages apart, and stores past the cache then take twice as long if they alternate.
        """
        if not (isinstance(root, ir.Store) and root.memory.mode is ir.Mode.OUT and root.indices[-1].axes):
            return False
        others = [old for old in nest.roots if isinstance(old, ir.Store) and old.memory is root.memory]
        if not any(old.indices[-1] is root.indices[-1] for old in others):
            return False
        own, theirs = (
            {value for group in self.expand(values) for value in group if nest.axes[-1] in value.axes}
            for values in ([root.value], [x for old in nest.roots for x in computed_inputs(old)])
        )
        return all(isinstance(value, ir.Const | ir.Index) for value in own & theirs)
