"""One kernel as a custom operator: its schema, its body and its shape function."""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilewheel_torch.autograd import check_determinism
from tilewheel_torch.gradients import Callee, Named, packed

Rule = Mapping[str, Any]
"""How each operand lies when a call is split along one Dim: the place of that extent, "whole" or "partial"."""

DTYPES = {
    **{"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2, "boolean": torch.bool},
    **{f"{sign[0]}{bits}": getattr(torch, f"{sign}{bits}") for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda x, y: x // y if y != 0 else 0,
}
_SCALAR_TYPES: dict[str, Callable[[Any], float]] = {"Scalar": float, "bool": bool, "SymInt": int, "int": int}


class Parameter(NamedTuple):
    name: str
    dtype: str
    shape: tuple[Any, ...] | None
    mode: str
    default: Any
    is_nullable: bool | None
    flag: tuple[Any, ...] | None
    """This and the one before are None in a package that an earlier tilewheel built."""


def _dims(extent: Any) -> Iterator[str]:
    if isinstance(extent, str):
        yield extent
    elif isinstance(extent, tuple):
        yield from (*_dims(extent[1]), *_dims(extent[2]))


def _evaluate(extent: Any, known: Mapping[str, Any]) -> Any:
    if isinstance(extent, tuple):
        return _ARITHMETIC[extent[0]](_evaluate(extent[1], known), _evaluate(extent[2], known))
    size = known[extent] if isinstance(extent, str) else extent
    return math.prod(size) if isinstance(size, tuple) else size


def _has_default(parameter: Parameter) -> bool:
    return parameter.default is not None or bool(parameter.is_nullable)


def ascii_name(name: str) -> str:
    """PyTorch's schemas take no other letters, so `größe` becomes `gru00f6u00dfe`."""
    return "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name)


def operator_name(namespace: str, kernel: str) -> str:
    name = ascii_name(kernel)
    # The namespace has attributes of its own, such as `name`.
    is_free = isinstance(getattr(getattr(torch.ops, namespace), name, None), torch._ops.OpOverloadPacket | None)
    return name if is_free else f"{name}_"


class Operator:
    """It takes the operands that are read, what only the outputs' types and extents need, and then the scalars."""

    def __init__(self, library: torch.library.Library, kernel: Any, description: Mapping[str, Any]) -> None:
        self.library = library
        self.name = f"{library.ns}.{kernel.__name__}"
        self.kernel = kernel
        self._choices = description["choices"]
        parameters = [Parameter(*map(entry.get, Parameter._fields)) for entry in description["parameters"]]
        self._batches = description.get("batches", ())
        self.inputs = [p for p in parameters if p.shape is not None and (p.mode in ("In", "InOut") or p.is_nullable)]
        self.outputs = [p for p in parameters if p.shape is not None and p not in self.inputs]
        self.mutated = [p.name for p in self.inputs if p.mode != "In"]
        self.has_dots = bool(description.get("has_dots"))
        self._thread = threading.local()
        scalars = sorted((p for p in parameters if p.shape is None), key=_has_default)
        given = {part for p in self.inputs if not p.is_nullable for part in (p.dtype, *(p.shape or ()))}
        needed = {dim: "SymInt" for p in self.outputs for extent in p.shape or () for dim in _dims(extent)}
        needed |= {p.dtype: "ScalarType" for p in self.outputs if p.dtype in self._choices}
        self.extras = {name: kind for name, kind in needed.items() if name not in given}
        self.names = [*(p.name for p in self.inputs), *self.extras, *(p.name for p in scalars)]
        self._defaults = {p.name: p.default for p in scalars}
        is_unordered = description.get(
            "is_unordered", any(p.mode == "Accumulate" and "f" in p.dtype for p in parameters)
        )
        self.callee = Callee(
            self.name, parameters, tuple(self.extras), self.run, lambda: is_unordered, bool(description["backward"])
        )

        declared = []
        for n, p in enumerate(self.inputs):
            # A schema has no required argument after one with a default.
            may_end = not self.extras and all(map(_has_default, (*self.inputs[n:], *scalars)))
            kind = "Tensor" + f"(a{n}!)" * (p.name in self.mutated) + "?" * bool(p.is_nullable)
            declared.append(f"{kind} {p.name}" + "=None" * may_end)
        declared += [f"{kind} {extra}" for extra, kind in self.extras.items()]
        name = operator_name(library.ns, kernel.__name__)
        self.overload = self._define(name, [*declared, *map(self._scalar, scalars)])
        self._floats = [p.name for p in scalars if self._kind(p) == "Scalar"]
        boxed = [f"{'Tensor?' if p.name in self._floats else self._kind(p) + '?'} {p.name}=None" for p in scalars]
        self.boxed = self._define(f"_{name}_boxed_floats", [*declared, *boxed]) if self._floats else None
        """The same with tensors for floats, the only form in which a compiled graph takes them as they come."""

    def _define(self, name: str, arguments: Sequence[str]) -> Any:
        returns = "Tensor" if len(self.outputs) == 1 else f"({', '.join(['Tensor'] * len(self.outputs))})"
        library: Any = self.library
        library.define(ascii_name(f"{name}({', '.join(arguments)}) -> {returns}"), tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, torch.compiler.disable(self._run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        if self.mutated:
            # PyTorch's own handling of a negated view fails halfway for such an operator, so the kernel refuses it.
            library.impl(name, torch.library.fallthrough_kernel, "Negative")
        torch.library.register_fake(f"{library.ns}::{name}", self._shapes, lib=library)
        return getattr(getattr(torch.ops, library.ns), name).default

    def below_autograd(self, overload: Any, args: Sequence[Any]) -> Any:
        if self.boxed is not None and any(isinstance(arg, torch.SymFloat) for arg in args):
            # A product is what torch.compile turns into arithmetic on tensors. Any other use fixes the float's value.
            overload, one = self.boxed, torch.ones((), dtype=torch.float64, device="cpu")
            pairs = zip(self.names, args, strict=False)
            args = [one * arg if name in self._floats and arg is not None else arg for name, arg in pairs]
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    def run(self, bound: Named) -> Any:
        """A call of the operator with the kernel's own arguments, which returns what the kernel would."""
        if missing := [name for name in self.extras if name not in bound and len(self._choices.get(name, ())) != 1]:
            raise TypeError(f"{self.name}: no other argument gives {missing[0]}; add {missing[0]}=...")
        given = {**{name: self._choices[name][0] for name in self.extras if name not in bound}, **bound}
        given |= {
            name: DTYPES.get(str(given[name]), given[name]) for name in self.extras if self.extras[name] != "SymInt"
        }
        results = self.overload(*map(given.get, self.names))
        made = dict(
            zip((p.name for p in self.outputs), results if isinstance(results, tuple) else (results,), strict=False)
        )
        return packed([made[name] if name in made else bound[name] for name in self.callee.returned(bound)])

    def is_running(self) -> bool:
        """Whether this thread is in the operator's body, whose call of the kernel is not to come back here."""
        return getattr(self._thread, "is_running", False)

    def dtypes(self, name: str) -> list[torch.dtype]:
        return [DTYPES[each] for each in self._choices.get(name, [name])]

    def axes(self, parameter: Parameter, place: int, sizes: Named) -> range:
        """Those of a tensor that an extent of its annotation stands for."""
        counts = [len(sizes[e]) if isinstance(sizes.get(e), tuple) else 1 for e in parameter.shape or ()]
        return range(sum(counts[:place]), sum(counts[: place + 1]))

    def keywords(self, arguments: Named) -> Named:
        """`sizes`, with a number for a Batch."""
        return {name: _evaluate(name, sizes) for sizes in [self.sizes(arguments)] for name in sizes}

    def _kind(self, parameter: Parameter) -> str:
        if parameter.flag:
            return type(parameter.flag[0]).__name__
        dtypes = self.dtypes(parameter.dtype)
        return "Scalar" if any(d.is_floating_point for d in dtypes) else "bool" if dtypes == [torch.bool] else "SymInt"

    def _scalar(self, parameter: Parameter) -> str:
        kind = self._kind(parameter)
        if parameter.is_nullable or (kind == "str" and parameter.default is not None):
            return f"{kind}? {parameter.name}=None"
        if parameter.default is None:
            return f"{kind} {parameter.name}"
        default = _SCALAR_TYPES[kind](parameter.default)
        # A schema has no spelling for inf, NaN, a subnormal or the top half of u64, so None stands for the default.
        is_spelt = -(2**63) <= default < 2**63 if kind == "SymInt" else math.isfinite(default)
        if is_spelt and not 0 < abs(default) < sys.float_info.min:
            return f"{kind} {parameter.name}={default!r}"
        return f"{kind}? {parameter.name}=None"

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """PyTorch leaves out arguments that equal their defaults."""
        return self._defaults | {name: arg for name, arg in zip(self.names, args, strict=False) if arg is not None}

    def sizes(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each Dim and `one_of` that `arguments` give."""
        known = {name: arguments[name] for name in self.extras if name in arguments}

        def unknown(parameter: Parameter) -> list[str]:
            return [extent for extent in parameter.shape or () if extent in self._batches and extent not in known]

        pending = [parameter for parameter in self.inputs if parameter.name in arguments]
        while pending:
            pending.remove(parameter := min(pending, key=lambda each: len(unknown(each))))
            tensor, shape, batch = arguments[parameter.name], parameter.shape or (), unknown(parameter)
            counts = [0 if e in batch else len(known[e]) if isinstance(known.get(e), tuple) else 1 for e in shape]
            if (spare := tensor.dim() - sum(counts)) < 0 or (spare and not batch):
                raise ValueError(f"{self.name}: '{parameter.name}' has {tensor.dim()} axes, and needs {sum(counts)}")
            known.setdefault(parameter.dtype, tensor.dtype)
            sizes = iter(tensor.shape)
            for extent, count in zip(shape, counts, strict=True):
                own = tuple(next(sizes) for _ in range(spare if extent in batch else count))
                if isinstance(extent, str):
                    known.setdefault(extent, own if extent in self._batches else own[0])
        return known

    def allocate(
        self, make: Callable[..., torch.Tensor], arguments: Mapping[str, Any], device: Any = None
    ) -> dict[str, torch.Tensor]:
        known = self.sizes(arguments)
        device = device or next((arguments[p.name].device for p in self.inputs if p.name in arguments), None)

        def shape(parameter: Parameter) -> Iterator[Any]:
            for extent in parameter.shape or ():
                yield from known[extent] if isinstance(known.get(extent), tuple) else [_evaluate(extent, known)]

        return {
            p.name: make([*shape(p)], dtype=DTYPES.get(p.dtype) or known[p.dtype], device=device) for p in self.outputs
        }

    def returned(self, tensors: Named) -> Any:
        return packed([tensors[parameter.name] for parameter in self.outputs])

    def _shapes(self, *args: Any) -> Any:
        return self.returned(self.allocate(torch.empty, self.bind(args)))

    def _run(self, *args: Any) -> Any:
        arguments = self.bind(args)
        arguments |= {name: box.item() for name in self._floats if isinstance(box := arguments[name], torch.Tensor)}
        # Where it can, the kernel allocates: it knows which outputs need no clearing.
        outputs = self.allocate(torch.zeros, arguments) if self.extras or not self.inputs else {}
        check_determinism(self.callee)
        self._thread.is_running = True
        try:
            with torch.no_grad():
                results = self.kernel(**{n: each for n, each in arguments.items() if n not in self.extras}, **outputs)
        finally:
            self._thread.is_running = False
        return self.returned(self.callee.named(arguments, results))
