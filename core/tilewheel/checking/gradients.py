"""Compares a kernel's gradients with central differences of its forward, which the interpreter takes in f64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewheel as tw
from tilewheel import interpreter, ir
from tilewheel.call.description import typed_variant
from tilewheel.call.runtime import libraries
from tilewheel.call.runtime.prepared import check_shapes
from tilewheel.call.runtime.signature import merged_shape
from tilewheel.call.runtime.views import HOST
from tilewheel.checking.case import TOLERANCES, Case, Data
from tilewheel.frontend import trace
from tilewheel.passes import expand_scaled_dots
from tilewheel.passes.across.expand import expand_for_gradients
from tilewheel.passes.steps import map_programs

_STEP, _DIRECTIONS = 1e-6, 3
_LEAST_TOLERANCE = 1e-5
"""What such differences can tell."""


def check_gradients(
    case: Case, on_numpy: Callable[[tw.Kernel], Callable[..., Any]], tolerance: float | None = None
) -> str:
    """Asserts that they agree in a few random directions for each input. Gives what they were compared with.

    A path that `stop_gradient` cuts shows in the differences, so then the interpreter's own gradients may stand in.
    """
    kernel, interpreted, data = case.kernel, tw.interpret(case.kernel), Data(f"gradients of {case.name}")
    family = {each.__name__: on_numpy(each) for each in (kernel, *kernel.derived) if each}
    compiled = interpreted._gradients(lambda each: lambda bound: family[each.__name__](**bound))
    signature = interpreted._dispatcher.signature
    call = check_shapes(signature, interpreted._bind(**case.keywords()), HOST)
    omitted = compiled.forward.returned(())
    sizes = {name: (call.variant | call.extents)[name] for name in signature.keywords}

    def arguments() -> dict[str, Any]:
        return interpreted._bind(**{n: each for n, each in case.keywords().items() if n not in omitted}, **sizes)

    sequence = trace(kernel, typed_variant(kernel.signature, call.variant), is_differentiated=True)
    wide, given = _in_f64(sequence), arguments()
    floats = [each.name for each in sequence.operands if each.mode is not ir.Mode.IN and each.dtype.is_float]
    shapes = {each.name: merged_shape(each, call.extents) for each in signature.operands}

    def outputs(moved: Mapping[str, ir.Array]) -> list[ir.Array]:
        starts = {each: given.get(each.name, np.zeros(shapes[each.name])) for each in wide.operands}
        arrays = {m.name: np.array(x.astype(m.dtype.numpy)).reshape(shapes[m.name]) for m, x in starts.items()}
        arrays |= {name: np.array(arrays[name] + way.reshape(shapes[name])) for name, way in moved.items()}
        interpreter.run_sequence(wide, arrays, call.extents, call.scalars)
        return [arrays[name].reshape(call.shapes[name]) for name in floats]

    middle = dict(zip(floats, outputs({}), strict=True))
    taken = [name for name in floats if not compiled.ignored({name: True})]
    weights = {
        n: (data.floats(*x.shape) * np.isfinite(x)).astype(ir.dtype_named(call.dtypes[n]).numpy)
        for n, x in middle.items()
    }
    weights = {name: np.asarray(weights[name]) for name in taken}

    def gradients(wiring: Any) -> dict[str, ir.Array]:
        found = wiring.vjp(arguments(), libraries)[1](*map(weights.get, floats))
        return {
            name: each.astype(np.float64) for name, each in zip(wiring.inputs, found, strict=True) if each is not None
        }

    dtypes = {node.dtype for program in sequence.programs for node in ir.nodes_of(program, ir.Value)}
    bound = max(*(4 * TOLERANCES.get(each.name, 0) for each in dtypes), tolerance or 0, _LEAST_TOLERANCE)
    is_finite = all(np.isfinite(each).all() for each in middle.values())
    found = {n: x if is_finite else np.where(np.isfinite(x), x, 0) for n, x in gradients(compiled).items()}

    def mismatch(name: str) -> str | None:
        way = data.floats(*found[name].shape, dtype=tw.f64)
        up, down = (dict(zip(floats, outputs({name: way * step}), strict=True)) for step in (_STEP, -_STEP))

        def weighed(change: Callable[[str], ir.Array]) -> ir.Array:
            with np.errstate(all="ignore"):
                terms = np.concatenate([np.ravel(change(each) * weights[each].astype("d") / _STEP) for each in taken])
            return np.asarray(terms[np.isfinite(terms)])

        slopes, terms = weighed(lambda n: (up[n] - down[n]) / 2), found[name] * way
        # At a kink, as between maxima that tie, any slope between the two sides is right.
        slack = abs(weighed(lambda n: up[n] - 2 * middle[n] + down[n])).sum()
        if abs(terms.sum() - slopes.sum()) <= slack + bound * (np.linalg.norm(terms) + np.linalg.norm(slopes)):
            return None
        return (
            f"the gradient of `{name}` of {case} gives a slope of {terms.sum():.6g}, and differences {slopes.sum():.6g}"
        )

    problem = next(filter(None, (mismatch(name) for name in found for _ in range(_DIRECTIONS))), None)
    if problem is None:
        return "finite differences"
    is_cut = any(node.op == "stop_gradient" for each in sequence.programs for node in ir.nodes_of(each, ir.Map))
    assert is_cut and kernel.grad, problem
    for name, expected in gradients(interpreted._gradients(lambda each: lambda bound: each(**bound))).items():
        gap = np.linalg.norm(found[name] - np.nan_to_num(expected))
        assert gap <= bound * np.linalg.norm(np.nan_to_num(expected)), (
            f"the gradient of `{name}` of {case} is off by {gap:.3g}"
        )
    return "the interpreter's, since it cuts a path"


def _in_f64(sequence: ir.Sequence) -> ir.Sequence:
    """With every float an f64, apart from those whose bits it reads or writes."""
    kept: set[ir.Node] = set()

    def guarded(node: ir.Node, _: ir.Node) -> Sequence[ir.Node] | None:
        if not (isinstance(node, ir.Map) and node.op == "bitcast"):
            return None
        narrow = replace(node, op="cast", dtype=node.args[0].dtype)
        kept.update([narrow, bits := replace(node, args=(narrow,))])
        return [narrow, bits, replace(node, op="cast", args=(bits,))]

    class Widening(ir.Clone):
        def __call__(self, thing: Any) -> Any:
            if isinstance(thing, ir.Program):
                prelude, grid = self.block(thing.prelude), self.node(thing.grid)
                arguments = {name: self(getattr(thing, name)) for name in ("scalars", "operands", "shared")}
                return replace(thing, **arguments, prelude=prelude, grid=grid)  # type: ignore[arg-type]
            if isinstance(thing, ir.Memory | ir.Variable) and thing.dtype.is_float and thing not in self.copies:
                extents = {"extents": self(thing.extents)} if isinstance(thing, ir.Memory) else {}
                self.copies[thing] = replace(thing, dtype=ir.f64, **extents)
            return ir.f64 if isinstance(thing, ir.DType) and thing.is_float else super().__call__(thing)

        def node(self, node: ir.Node) -> ir.Node:
            copy = super().node(node)
            if node in kept and isinstance(node, ir.Value):
                copy = self.copies[node] = replace(copy, dtype=node.dtype)  # type: ignore[call-arg]
            return copy

    plain = map_programs(expand_for_gradients(sequence), lambda each: ir.rewrite(expand_scaled_dots(each), guarded))
    widen = Widening()
    return replace(plain, operands=widen(plain.operands), scalars=widen(plain.scalars), body=widen.block(plain.body))
