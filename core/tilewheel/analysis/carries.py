"""What each carry of a loop is. Splitting, streaming and accurate sums all ask here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tilewheel import ir
from tilewheel.analysis.dependence import Dependence, Source
from tilewheel.analysis.forms import Exponential, exponentials, is_made_of, without_casts
from tilewheel.ir import Carry, Const, Dot, If, Loop, Map, Merge, Node, Reduce, Value

FOLDS = ("add", "maximum", "minimum", "or", "and", "xor", "mul")


@dataclass(frozen=True)
class Fold:
    """Terms that depend on no carry are joined to it by `op`, perhaps in inner loops, branches or dots."""

    op: str


@dataclass(frozen=True)
class Selection:
    """It takes a new value in the steps in which a candidate beats `best`, which may be this very carry."""

    best: Carry
    test: str
    """"lt" or "le"."""
    is_largest: bool
    """Whether the test is of (best, candidate), and not of (candidate, best)."""
    candidate: Value = field(compare=False, kw_only=True)
    condition: Value = field(compare=False, kw_only=True)


@dataclass(frozen=True)
class Rescaled:
    """A sum of terms that each hold `e ** (scale * (x - shift))`, where the shift follows the running maximum `peak`.

    Each step first multiplies it by `fade`, which is made of the peak before and after the step.
    """

    peak: Carry
    fade: Value
    exponential: Exponential
    """That of `fade`."""


@dataclass(frozen=True)
class Linear:
    """`factor * carry + term`, of which neither depends on a carry."""


Recurrence = Fold | Selection | Rescaled | Linear


def classify_carries(loop: Loop) -> dict[Carry, Recurrence | None]:
    """None for a carry that is of no kind above."""
    return _Carries(loop).classify()


def is_read_on_the_way(loop: Loop) -> bool:
    """Whether a store, atomic or print in the loop depends on a carry, as those of a running sum do."""
    carried = Dependence((loop,)).on(carry.inside for carry in loop.carries)
    return any(
        not carried.isdisjoint((*ir.inputs(node), *(value for region in around for value in ir.controls(region))))
        for node, around in ir.walk_nested(loop.body)
        if isinstance(node, ir.Store | ir.Atomic | ir.Print)
    )


class _Carries:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        dependence = Dependence((loop,))
        self.after = {carry: dependence.on([carry.inside]) for carry in loop.carries}
        self.carried: set[Source] = set().union(*self.after.values())
        self.joins: dict[Value, tuple[Loop | If, Carry | Merge]] = {}
        """The inner region that binds each variable."""
        for node in ir.walk(loop.body):
            if isinstance(node, Loop):
                self.joins |= {variable: (node, c) for c in node.carries for variable in (c.inside, c.result)}
            elif isinstance(node, If):
                self.joins |= {merge.result: (node, merge) for merge in node.merges}

    def classify(self) -> dict[Carry, Recurrence | None]:
        kinds = {carry: next(self._alone(carry), None) for carry in self.loop.carries}
        leaders = {carry: kind for carry, kind in kinds.items() if kind}
        peaks = [carry for carry, kind in leaders.items() if kind == Fold("maximum")]
        for carry in (carry for carry in self.loop.carries if carry not in leaders):
            rescaled = (kind for peak in peaks for kind in self._rescaled(carry, peak))
            kinds[carry] = next(self._selected(carry, leaders), None) or next(rescaled, None)
        return kinds

    def _alone(self, carry: Carry) -> Iterator[Recurrence]:
        dtype = carry.inside.dtype
        usable = [op for op in FOLDS if ir.OPS[op].accepts(dtype if dtype is ir.boolean else ir.widen(dtype))]
        yield from (Fold(op) for op in usable if self._joins(carry.update, carry, op, set()))
        yield from self._selected(carry, None)
        if dtype.is_float and self._joins(carry.update, carry, "linear", set()):
            yield Linear()

    def _joins(self, value: Value, carry: Carry, op: str, chain: set[Node]) -> bool:
        """Whether `value` is the carry joined by `op` to what depends on no carry."""
        if value is carry.inside or value in chain:
            return True
        if value not in self.after[carry]:
            return False
        chain.add(value)
        own: tuple[Value, ...] = ()
        free: tuple[Value, ...] = ()
        ops = {"add": ("add", "sub"), "linear": ("add", "sub", "mul", "div")}.get(op, (op,))
        match value:
            case Map("broadcast", args):
                own = args
            case Map("cast", args) if op in ("maximum", "minimum"):
                own = args
            case Map("where", (condition, *arms)):
                own, free = tuple(arms), (condition,)
            case Map(name, (left, right)) if name in ops:
                is_left = left in self.after[carry] or (name == "sub" and op == "add") or name == "div"
                own, free = ((left,), (right,)) if is_left else ((right,), (left,))
            case Dot(addend=Value() as addend) if "add" in ops:
                own, free = (addend,), (value.left, value.right, *value.scales)
            case ir.Variable() if value in self.joins:
                region, join = self.joins[value]
                own = (join.initial, join.update) if isinstance(join, Carry) else (join.then, join.otherwise)
                free = ir.controls(region)
        return bool(own) and self.carried.isdisjoint(free) and all(self._joins(v, carry, op, chain) for v in own)

    def _choice(self, value: Value) -> tuple[Value, Value, Value] | None:
        if isinstance(value, Map) and value.op == "where":
            return value.args[0], value.args[1], value.args[2]
        region, join = self.joins.get(value, (None, None))
        return (
            (region.condition, join.then, join.otherwise)
            if isinstance(region, If) and isinstance(join, Merge)
            else None
        )

    def _selected(self, carry: Carry, found: Mapping[Carry, Recurrence] | None) -> Iterator[Recurrence]:
        """With no `found`, only as its own `best`."""
        condition, taken, kept = self._choice(carry.update) or (carry.update,) * 3
        if not (isinstance(condition, Map) and condition.op in ("lt", "le")) or kept is not carry.inside:
            return
        sides = [without_casts(side) for side in condition.args]
        for best in [carry] if found is None else found:
            if best.inside not in sides or taken in self.carried or best.inside.axes != carry.inside.axes:
                continue
            is_largest = sides[0] is best.inside
            candidate = sides[is_largest]
            kind = Selection(best, condition.op, is_largest, candidate=candidate, condition=condition)
            if candidate not in self.carried and (
                without_casts(taken) is candidate if found is None else self._tracks(best, found[best], kind, candidate)
            ):
                yield kind

    def _tracks(self, best: Carry, kind: Recurrence, wanted: Selection, candidate: Value) -> bool:
        """Whether `best` becomes the candidate just when that beats it."""
        update = best.update
        while isinstance(update, Map) and update.op == "cast":
            (update,) = update.args
        if kind == Fold("maximum" if wanted.is_largest else "minimum") and isinstance(update, Map):
            return set(map(without_casts, update.args)) == {best.inside, candidate}
        choice = self._choice(best.update)
        return kind == wanted and choice is not None and without_casts(choice[1]) is candidate

    def _rescaled(self, carry: Carry, peak: Carry) -> Iterator[Recurrence]:
        terms = list(self._terms(carry.update))
        own = [term for term in terms if not self.after[carry].isdisjoint((term, *ir.inputs(term)))]
        if len(own) != 1 or not (isinstance(faded := own[0], Map) and faded.op == "mul" and carry.inside in faded.args):
            return
        fade = faded.args[faded.args[0] is carry.inside]
        for form in exponentials(fade, lambda value: value not in self.carried):
            is_of_peak = self._is_function_of(form.shift, peak.update) and self._is_function_of(
                form.source, peak.inside
            )
            if is_of_peak and self._follows(form, peak):
                rest = [term for term in terms if term is not faded]
                if rest and all(self._holds_once(term, form) for term in rest):
                    yield Rescaled(peak, fade, form)

    def _terms(self, value: Value) -> Iterator[Value]:
        """A dot stands for its product alone."""
        if isinstance(value, Map) and value.op == "add":
            for arg in value.args:
                yield from self._terms(arg)
        elif isinstance(value, Dot) and value.addend:
            yield from self._terms(value.addend)
            yield Dot(value.left, value.right, value.over, dtype=value.dtype, axes=value.axes, location=value.location)
        else:
            yield value

    def _is_function_of(self, value: Value, peak: Value) -> bool:
        """Elementwise, and with nothing else that the loop makes."""
        if without_casts(peak) is value or peak is value:
            return True
        inner = {result for node in ir.walk(self.loop.body) for result in ir.results(node)}

        def is_plain(node: Value) -> bool:
            if node is peak or node not in inner or isinstance(node, Const):
                return node is peak or node not in self.carried
            return isinstance(node, Map) and all(map(is_plain, node.args))

        return is_made_of(value, peak) and is_plain(value)

    def _follows(self, form: Exponential, peak: Carry) -> bool:
        """Whether the fade starts from the shift of the step before: from the peak, or from the same clamp of it."""
        return form.scale.number > 0 and (
            _is_clamp(form.shift, without_casts(peak.update))
            if form.source is peak.inside
            else _is_same(form.source, form.shift, peak)
        )

    def _holds_once(self, value: Value, fade: Exponential) -> bool:
        """Whether `value` is proportional to `e ** (scale * -shift)`."""

        def holds(node: Value) -> bool:
            return self._holds_once(node, fade)

        def is_free(node: Value) -> bool:
            return node not in self.carried

        match value:
            case Map("exp" | "exp2"):
                forms = exponentials(value, is_free)
                return any(f.shift is fade.shift and f.scale.matches(fade.scale) and is_free(f.source) for f in forms)
            case Map("cast", (source,)):
                return value.dtype.is_float and holds(source)
            case Map("broadcast" | "neg", (source,)) | Reduce("sum", source):
                return holds(source)
            case Map("mul", (left, right)) | Dot(left, right, addend=None):
                return (is_free(right) and holds(left)) or (is_free(left) and holds(right))
            case Map("div", (left, right)):
                return is_free(right) and holds(left)
            case Map("add" | "sub", args):
                return all(map(holds, args))
            case Map("where", (condition, *arms)):
                return is_free(condition) and all((isinstance(a, Const) and a.value == 0) or holds(a) for a in arms)
        return False


def _is_clamp(shift: Value, peak: Value) -> bool:
    """Whether it differs from the peak only where every term so far is as good as 0."""
    match shift:
        case Map("maximum", args) if shift is not peak:
            return any(
                without_casts(a) is peak and isinstance(b, Const) and b.value <= -1e4 for a, b in (args, args[::-1])
            )
        case Map("where", (Map("eq", (tested, Const(number))), Const(), kept)):
            return without_casts(tested) is without_casts(kept) is peak and number == float("-inf")
    return shift is peak


def _is_same(before: Value, after: Value, peak: Carry) -> bool:
    if before is peak.inside or before is after:
        return after is (without_casts(peak.update) if before is peak.inside else before)
    if not (isinstance(before, Map) and isinstance(after, Map) and before.op == after.op):
        return False
    return all(_is_same(without_casts(a), without_casts(b), peak) for a, b in zip(before.args, after.args, strict=True))
