"""What a program without dots asks of the machine, summed up so that any schedule of it is quick to judge."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.analysis import carried_reductions
from tilewheel.ir import Axis, GridLevel, Value

from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.margins import find_margins
from tilewheel_simt.schedule.placement import Frame, Placement
from tilewheel_simt.schedule.sums import rescaled_shares
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import AccessNode
from tilewheel_simt.variants.levels import gathered_levels, ordered_levels

Nest = tuple[ir.Level, ...]
"""The loops around a node."""
Spread = tuple[tuple[Axis, ...], Frame]
"""A value's axes, and the frame in which it is computed."""
Neighbours = tuple[tuple[Axis | None, ...], frozenset[tuple[int, ...]]]

_INSTRUCTIONS = {"broadcast": 0, "bitcast": 0, "div": 9, "sqrt": 9, "rsqrt": 3, "exp": 8, "exp2": 3, "pow": 70}
_INSTRUCTIONS |= dict.fromkeys(("log", "log2", "log1p", "expm1", "tanh", "erf", "sin", "cos", "floordiv", "mod"), 22)
"""Of an f32 or an i32, where that is not 1."""
_SORTING_INSTRUCTIONS, _SORTING_ROUNDS, _SORTING_WORDS = 200, 5, 4
"""For each key: a typical bitonic network's instructions, its exchanges along each bit, and its registers."""


@dataclass(frozen=True, eq=False)
class Access:
    node: AccessNode
    nest: Nest
    frame: Frame
    steps: Mapping[analysis.Source, tuple[int, float]]
    """For each axis and counter that moves it: along which dimension, and how far. Loaded indices go anywhere."""
    axes: tuple[Axis, ...]
    contiguous: Axis | None
    widest: int
    """How many elements one instruction may move."""


class Workload:
    def __init__(self, schedule: Schedule) -> None:
        self.program = program = schedule.program
        self._schedule, self._placement, self._facts = schedule, Placement(schedule), Facts(schedule)
        self.dependence, self._loaded = analysis.Dependence(program), analysis.data_dependent(program)
        found = [level for node in ir.walk(program) for level in ir.levels(node) if isinstance(level, GridLevel)]
        self.levels: dict[analysis.Source, GridLevel] = {ir.level_variable(level): level for level in found}
        self.in_turn = tuple(ordered_levels(program) or gathered_levels(program))
        """The levels whose instances a block runs one after another."""
        tiles = {level.axis for level in program.grid.levels if isinstance(level, ir.Tiles)}
        self._margins = find_margins(self._facts)
        self.unmasked = tiles if self._margins else set()
        """The axes whose tiles are full where it matters."""
        self.segments = [x for x in found if x not in program.grid.levels and not self._loaded.isdisjoint(ir.bounds(x))]
        """The loops whose bounds are loaded."""
        self.scatters = analysis.scatters(program)
        self.has_loops = bool(ir.nodes_of(program, ir.Loop))
        self.instructions: Counter[tuple[Nest, Spread]] = Counter()
        self.accesses: list[Access] = []
        self.exchanges: Counter[tuple[Nest, Spread, tuple[Axis, ...], int]] = Counter()
        """Reductions and running sums: their results, the axes that they cross, and the words of an element."""
        self.moves: Counter[tuple[Nest, Spread, Frame]] = Counter()
        """Values that exist in one frame, and are wanted in another."""
        self.waits: dict[Nest, int] = defaultdict(int)
        """How many loads in a row each wait for the one before."""
        self.barriers: Counter[Nest] = Counter()
        self._wanted: dict[Value, dict[Frame, None]] = defaultdict(dict)
        self._carried: dict[ir.Node, int] = {
            node: 1 + len(each.outer) for node, each in carried_reductions(program).items()
        }
        self._carried |= dict.fromkeys(rescaled_shares(program, self._placement), 1)
        self._siblings = ir.fold_siblings(program)
        nests = {node: _nest(around) for node, around in ir.walk_nested(program.grid.body)}
        for node in reversed(nests):
            self._add(node, nests[node])
        self._count_waits(nests)
        self.neighbours = self._neighbours()
        """For a load that others repeat at shifted indices: the axes of those, and the shifts of all."""
        self.live = self._live_sets(list(nests))
        """The words that an element of each spread takes, at the places where most are held."""

    def _want(self, value: Value, frame: Frame) -> None:
        self._wanted[value][frame] = None

    def _add(self, node: ir.Node, nest: Nest) -> None:
        placement = self._placement
        for result in ir.results(node):
            if placement.fixed(result) is not None and not isinstance(result, ir.Map):
                self.moves.update((nest, (result.axes, placement.frame(result)), x) for x in self._wanted[result])
        if isinstance(node, ir.Loop | ir.If):
            for value in ir.inputs(node):
                self._want(value, placement.frame(value))
            self.instructions[(*nest, *ir.levels(node)), ((), ((), None))] += 6
        elif isinstance(node, ir.Reduce | ir.Scan):
            frame, over = placement.frame(node.source), node.over if isinstance(node, ir.Reduce) else (node.over,)
            words = -(-node.dtype.bytes // 4)
            self._want(node.source, frame)
            self.instructions[nest, (node.source.axes, frame)] += 2 * words * (2 if isinstance(node, ir.Scan) else 1)
            self.exchanges[nest[: len(nest) - self._carried.get(node, 0)], (node.axes, frame), over, words] += 1
        elif isinstance(node, ir.Fold | ir.Take | ir.Sort):
            self._add_exchange(node, nest)
        elif isinstance(node, AccessNode):
            self._add_access(node, nest)
        elif isinstance(node, ir.Map):
            is_fixed = placement.fixed(node) is not None
            for frame in self._wanted[node]:
                self.moves.update([(nest, (node.axes, placement.frame(node)), frame)] * is_fixed)
            is_free = self._margins is not None and node in self._free_indices
            for frame in [placement.frame(node)] if is_fixed else self._wanted[node]:
                self.instructions[nest, (node.axes, frame)] += 0 if is_free else _instructions(node)
                for arg in node.args:
                    self._want(arg, frame)

    @functools.cached_property
    def _free_indices(self) -> set[Value]:
        """Far from the margins, these are the constant part of an address."""
        assert self._margins is not None
        shifted = (self._margins.without_clamps(index) for index, _ in self._margins.in_range)
        return {*self._margins.unclamped, *(x for x in shifted if self._facts.peeled(x)[0] is not x)}

    def _neighbours(self) -> dict[Access, Neighbours]:
        groups: dict[object, dict[Access, tuple[int, ...]]] = defaultdict(dict)
        for access in self.accesses:
            if self._margins and analysis.is_copy(access.node):
                parts = [self._facts.peeled(self._margins.without_clamps(index)) for index in access.node.indices]
                axes = tuple(base.axis if isinstance(base, ir.Index) else None for base, _ in parts)
                bases = tuple((base, None if isinstance(shift, int) else shift) for base, shift in parts)
                shifts = tuple(shift if isinstance(shift, int) else 0 for _, shift in parts)
                groups[access.node.memory, access.nest, access.frame, bases, axes][access] = shifts
        return {
            access: (key[-1], frozenset(group.values()))  # type: ignore[index]
            for key, group in groups.items()
            for access in group
            if len(group) > 1
        }

    def _add_exchange(self, node: ir.Fold | ir.Take | ir.Sort, nest: Nest) -> None:
        frame = self._placement.working(node).frame
        for value in ir.inputs(node):
            self._want(value, frame)
        axes = ir.union_axes(node.args) if isinstance(node, ir.Fold) else node.axes
        if isinstance(node, ir.Take):
            self.instructions[nest, (axes, frame)] += 8
            self.barriers[nest] += 2
        elif isinstance(node, ir.Sort):
            self.instructions[nest, (axes, frame)] += _SORTING_INSTRUCTIONS
            self.exchanges[nest, (axes, frame), (node.over,), 2] += _SORTING_ROUNDS
        elif self._siblings[node][0] is node:
            steps = sum(_instructions(each) for each in node.combine.body if isinstance(each, ir.Map))
            self.instructions[nest, (axes, frame)] += 4 * (steps + len(node.sources))
            # A thread exchanges a total for each run of neighbours, and has one run unless those are vectors.
            others = tuple(axis for axis in axes if axis is not node.over)
            spread, words = (axes, 1) if frame[1] is node.over else (others, len(node.sources))
            self.exchanges[nest, (spread, frame), (node.over,), words] += 1

    def _add_access(self, node: AccessNode, nest: Nest) -> None:
        axes, axis = ir.union_axes(node.indices), self._schedule.case.contiguous_axis(node)
        frames: list[Frame] = [(axes, axis)]
        if isinstance(node, ir.Store) and node.value.axes == axes and self._placement.fixed(node.value) is not None:
            frames = frames if node in self._placement.turned else [self._placement.frame(node.value)]
        elif isinstance(node, ir.Load) and analysis.is_copy(node):
            turned = [frame for frame in self._wanted[node] if axis and frame[1] in set(axes) - {axis}]
            self.moves.update((nest, (axes, (axes, axis)), frame) for frame in turned)
            frames = [(axes, axis) if frame in turned else frame for frame in self._wanted[node]]
        else:
            self.barriers[nest] += isinstance(node, ir.Load)
        is_flag = analysis.is_flag(self.program, node)
        widest = self._schedule.widest_vector(node.memory.dtype) if self._facts.has_vectors(node) else 1
        for frame in dict.fromkeys(frames):
            self.accesses += [Access(node, nest, frame, self._steps(node), axes, axis, widest)] * (not is_flag)
            for value in ir.inputs(node):
                self._want(value, frame)

    def _steps(self, node: AccessNode) -> dict[analysis.Source, tuple[int, float]]:
        steps: dict[analysis.Source, tuple[int, float]] = {}
        for dimension, index in reversed(list(enumerate(node.indices))):
            form, sources = analysis.affine(index), self.dependence.of([index])
            for source in (*index.axes, *(each for each in self.levels if each in sources)):
                step: float = math.inf if index in self._loaded and not form else 1
                if form and source in form.coefficients:
                    step = abs(form.coefficients[source].constant or 2) / form.divisor  # type: ignore[index]
                steps[source] = dimension, step
        return steps

    def _count_waits(self, nests: Mapping[ir.Node, Nest]) -> None:
        depths: dict[ir.Node, int] = {}
        for node, nest in nests.items():
            before = max(
                (depths[value] for value in ir.inputs(node) if nests.get(value) == nest and value in depths), default=0
            )
            depths[node] = before + isinstance(node, ir.Load)
            self.waits[nest] = max(self.waits[nest], depths[node])

    def _live_sets(self, nodes: list[ir.Node]) -> set[frozenset[tuple[Spread, float]]]:
        """Elementwise work goes an element at a time, so only loads and what outlasts a meeting fill registers."""
        places = {node: place for place, node in enumerate(nodes)}
        ends = {node: places[[*ir.walk([node])][-1]] for node in nodes}
        spans = {value: [places[node]] * 2 for node in nodes for value in ir.results(node) if value.axes}
        for node, around in ir.walk_nested(self.program.grid.body):
            for value in ir.inputs(node):
                if value in spans:
                    loops = [region for region in (*around, node) if places[region] > spans[value][0]]
                    spans[value][1] = max(
                        spans[value][1], ends[loops[0]] if loops and loops[0] is not node else places[node]
                    )
        meetings = [places[node] for node in nodes if ir.crossed(node) or isinstance(node, ir.Loop)]
        groups = [[value for value, (start, end) in spans.items() if start <= place < end] for place in meetings[:64]]
        for nest in {access.nest for access in self.accesses}:
            loads = [each.node for each in self.accesses if each.nest == nest and isinstance(each.node, ir.Load)]
            loops = [loop for loop in nodes if isinstance(loop, ir.Loop) and loop.over in nest]
            outer = [value for value, (start, end) in spans.items() if any(start <= places[x] < end for x in loops)]
            groups.append([*loads, *outer])
        sums = [store.value for store in ir.nodes_of(self.program, ir.Store) if store.memory.mode is ir.Mode.EXCLUSIVE]
        return {self._words([*group, *sums]) for group in groups}

    def _words(self, values: list[Value]) -> frozenset[tuple[Spread, float]]:
        words: dict[Spread, float] = defaultdict(float)
        for value in dict.fromkeys(values):
            if isinstance(value, ir.Sort):
                words[value.axes, self._placement.frame(value)] += _SORTING_WORDS
            elif value.dtype.is_float or isinstance(value, ir.Load | ir.Variable):
                is_packed = isinstance(value, ir.Load) and self._facts.has_vectors(value)
                frame = next(iter(self._wanted[value]), self._placement.frame(value))
                words[value.axes, frame] += max(value.dtype.bytes / 4, 0 if is_packed else 1)
        return frozenset(words.items())

    def windows(self, access: Access) -> list[tuple[GridLevel, Axis]]:
        """The loops that move an index which an axis of the grid moves too, as a filter's does, with those axes."""
        tiles = [x.axis for x in self.program.grid.levels if isinstance(x, ir.Tiles) and x.axis in access.steps]
        loops = [x for x in access.nest if isinstance(x, GridLevel) and ir.level_variable(x) in access.steps]
        return [
            (loop, axis)
            for loop, axis in itertools.product(loops, tiles)
            if (place := access.steps[axis][0]) == access.steps[ir.level_variable(loop)][0]
            if axis in access.node.indices[place].axes and access.node.indices[place] not in self._loaded
        ]


def _nest(around: tuple[ir.Region, ...]) -> Nest:
    return tuple(level for region in around for level in ir.levels(region))


def _instructions(node: ir.Map) -> int:
    dtype, count = node.args[-1].dtype, _INSTRUCTIONS.get(node.op, 1)
    if node.op in ("floordiv", "mod") and ir.constant(node.args[1]):
        count = 4
    return count * (1 if dtype.bits < 64 else 2 if count == 1 else 4)
