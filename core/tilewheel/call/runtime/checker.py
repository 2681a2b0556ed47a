"""Checks a call's arguments against a kernel's signature.

Every refusal is worded here or by `bind`. The C caller only recognises calls that are like one that passed.
"""

from __future__ import annotations

import itertools
import math
import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .dtypes import BOOL, BY_LIBRARY_NAME, DTYPES, INT
from .libraries import NUMPY_SCALAR, library_of
from .signature import Extent, Number, Parameter, Signature, dims_in, evaluate
from .views import HOST, Device, Unusable, View, device_name

MAX_EXTENT = 2**31 - 1
MAX_RANK = 8
Pairs = tuple[tuple[str, str], ...]
"""Of an output and an input."""


class Call(NamedTuple):
    """Arguments that passed."""

    arrays: dict[str, Any]
    """The operands that were given."""
    views: dict[str, View]
    dtypes: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    """Of omitted operands too, though not of absent ones. A Batch has all its extents here."""
    extents: dict[str, int]
    scalars: dict[str, Number]
    variant: dict[str, int | str]
    device: Device
    scattered: tuple[str, ...]
    """The operands in which no one stride walks a Batch."""
    in_place: Pairs
    """Those that are one array."""


def check(signature: Signature, bound: Mapping[str, Any], view_of: Callable[[Any], View]) -> Call:
    return _Checker(signature).check(bound, view_of)


def listed(values: Any) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last


class _Checker:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.known: dict[str, Any] = {}
        """The value of each Dim and `one_of` so far."""
        self.givers: dict[str, str] = {}
        self.batches: dict[str, tuple[int, ...]] = {}
        self.scattered: list[str] = []

    def refuse(self, kind: type[Exception], parameter: Parameter, reason: str) -> Exception:
        return kind(f"{self.signature.name}: argument '{parameter.name}' {reason}")

    def check(self, bound: Mapping[str, Any], view_of: Callable[[Any], View]) -> Call:
        signature = self.signature
        present = [
            each for each in signature.parameters if not each.flag and (each.name in bound or not each.is_nullable)
        ]
        views: dict[Parameter, View] = {}
        for operand in signature.operands:
            if operand.name in bound:
                try:
                    views[operand] = view_of(bound[operand.name])
                except Unusable as unusable:
                    raise self.refuse(unusable.kind, operand, unusable.reason) from unusable.__cause__
                self.learn_dtype(operand, views[operand].dtype)
                if not self.open_batches(operand):
                    self.learn_extents(operand, views[operand])
        pending = [operand for operand in views if self.open_batches(operand)]
        while pending:
            pending.remove(operand := min(pending, key=lambda each: len(self.open_batches(each))))
            self.learn_extents(operand, views[operand])
        self.learn_choices(bound)
        self.check_all_known(present, bound)
        # What is left belongs to absent parameters.
        self.known = (
            dict.fromkeys(signature.dims, 0) | {name: own[0] for name, own in signature.choices.items()} | self.known
        )
        shapes = {each.name: self.shape(each, views.get(each)) for each in present if each.shape is not None}
        dtypes = {each.name: self.known[each.dtype] if self.varies(each) else each.dtype for each in present}
        scalars = {
            each.name: self.scalar(each, dtypes[each.name], bound[each.name]) for each in present if each.shape is None
        }
        in_place = self.check_memory(views)
        return Call(
            arrays={operand.name: bound[operand.name] for operand in views},
            views={operand.name: view for operand, view in views.items()},
            dtypes=dtypes,
            shapes=shapes,
            extents={dim: self.known[dim] for dim in signature.dims},
            scalars=scalars,
            variant={name: self.known[name] for name in signature.choices},
            device=next((view.device for view in views.values()), HOST),
            scattered=tuple(dict.fromkeys(self.scattered)),
            in_place=in_place,
        )

    def open_batches(self, operand: Parameter) -> list[Extent]:
        return [each for each in operand.shape or () if each in self.signature.batches and each not in self.batches]

    def learn_choices(self, bound: Mapping[str, Any]) -> None:
        signature = self.signature
        for each in signature.parameters:
            if each.is_nullable:
                self.known[each.name] = each.name in bound
            elif each.flag:
                value = _plain(bound[each.name])
                if not (isinstance(value, type(each.flag[0])) and value in each.flag):
                    reason = f"must be {listed(map(repr, each.flag))}, not {reprlib.repr(value)}"
                    raise self.refuse(ValueError if isinstance(value, type(each.flag[0])) else TypeError, each, reason)
                self.known[each.name] = each.flag[each.flag.index(value)]
        for name in (name for name in signature.keywords if name in bound):
            keyword = Parameter(name, name, None, "In", None, True)
            value = self.extent(keyword, bound[name]) if name in signature.dims else _dtype_name(bound[name])
            if value not in signature.choices.get(name, (value,)):
                kind = ValueError if name in signature.dims else TypeError
                raise self.refuse(kind, keyword, f"must be {listed(signature.choices[name])}, not {value}")
            if not self.learn(name, value, keyword):
                raise self.refuse(
                    ValueError, keyword, f"is {value}, but it is {self.known[name]} in '{self.givers[name]}'"
                )
            if name in signature.batches and name not in self.batches:
                self.batches[name] = (self.known[name],)
        self.known = {name: values[0] for name, values in signature.choices.items() if len(values) == 1} | self.known

    def extent(self, keyword: Parameter, given: Any) -> int:
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise self.refuse(TypeError, keyword, f"must be an integer, not {type(given).__name__}")
        if not 0 <= operator.index(given) <= MAX_EXTENT:
            raise self.refuse(ValueError, keyword, f"is no extent: those are 0 to {MAX_EXTENT}")
        return operator.index(given)

    def varies(self, parameter: Parameter) -> bool:
        return parameter.dtype in self.signature.choices

    def learn(self, name: str, value: int | str, operand: Parameter) -> bool:
        """Whether `value` agrees with what earlier operands said of `name`."""
        self.givers.setdefault(name, operand.name)
        return bool(self.known.setdefault(name, value) == value)

    def learn_dtype(self, operand: Parameter, dtype: str) -> None:
        allowed = self.signature.choices.get(operand.dtype, (operand.dtype,))
        if dtype not in allowed:
            raise self.refuse(TypeError, operand, f"has dtype {dtype}, and must have {listed(allowed)}")
        if self.varies(operand) and not self.learn(operand.dtype, dtype, operand):
            earlier = f"{operand.dtype} is {self.known[operand.dtype]} in '{self.givers[operand.dtype]}'"
            raise self.refuse(TypeError, operand, f"has dtype {dtype}, but {earlier}")

    def learn_extents(self, operand: Parameter, view: View) -> None:
        extents, shape, unknown = operand.shape or (), view.shape, self.open_batches(operand)

        def misfit(reason: str) -> Exception:
            return self.refuse(ValueError, operand, f"has shape {shape} for {operand.annotation}, but {reason}")

        counts = [len(self.batches[each]) if each in self.batches else int(each not in unknown) for each in extents]
        spare = len(shape) - sum(counts)
        if len(unknown) > 1:
            raise misfit(f"no other argument tells which extents are {unknown[0]} and which {unknown[1]}")
        if spare < 0 or (spare and not unknown):
            told = "".join(f"; {e} is {self.batches[e]} in '{self.givers[e]}'" for e in extents if e in self.batches)
            raise misfit(f"its rank must be {'at least ' * len(unknown)}{sum(counts)}, not {len(shape)}{told}")
        if len(shape) > MAX_RANK:
            raise misfit(f"no array may have over {MAX_RANK} extents")
        stop = 0
        for extent, count in zip(extents, counts, strict=True):
            start, stop = stop, stop + (spare if extent in unknown else count)
            length = math.prod(shape[start:stop])
            if isinstance(extent, str) and extent in self.signature.batches:
                if self.batches.setdefault(extent, shape[start:stop]) != shape[start:stop]:
                    raise misfit(f"{extent} is {self.batches[extent]} in '{self.givers[extent]}'")
                if not view.merges(start, stop):
                    if view.strides is None:
                        raise misfit(f"on this device {extent} must be one extent; reshape it")
                    self.scattered.append(operand.name)
            if length > MAX_EXTENT:
                raise misfit(f"no extent may pass {MAX_EXTENT}")
            if isinstance(extent, str):
                if length not in self.signature.choices.get(extent, (length,)):
                    raise misfit(f"{extent} must be {listed(self.signature.choices[extent])}")
                if not self.learn(extent, length, operand):
                    raise misfit(f"{extent} is {self.known[extent]} in '{self.givers[extent]}'")

    def check_all_known(self, present: list[Parameter], bound: Mapping[str, Any]) -> None:
        # An omitted operand comes first, since passing it is a way out.
        for parameter in sorted(present, key=lambda each: each.shape is None):
            needed = [dim for extent in parameter.shape or () for dim in dims_in(extent)]
            needed += [parameter.dtype] * self.varies(parameter)
            if unknown := [name for name in dict.fromkeys(needed) if name not in self.known]:
                problem = "is missing" if parameter.name not in bound else "has no dtype"
                problem = "has an extent that is derived" if parameter.name in bound and parameter.shape else problem
                ways = ", ".join(f"{name}=..." for name in unknown if name in self.signature.keywords)
                reason = f"{problem}, and no other argument gives {', '.join(unknown)}" + f"; add {ways}" * bool(ways)
                raise self.refuse(TypeError, parameter, reason)

    def shape(self, operand: Parameter, view: View | None) -> tuple[int, ...]:
        parts = (self.batches.get(extent, (evaluate(extent, self.known),)) for extent in operand.shape or ())  # type: ignore[arg-type]
        shape = tuple(itertools.chain(*parts))
        if view is not None and view.shape != shape:
            raise self.refuse(ValueError, operand, f"has shape {view.shape}, but {operand.annotation} is {shape}")
        if len(shape) > MAX_RANK or not all(0 <= length <= MAX_EXTENT for length in shape):
            limit = (
                f"no array may have over {MAX_RANK} extents" if shape[MAX_RANK:] else f"extents are 0 to {MAX_EXTENT}"
            )
            raise self.refuse(ValueError, operand, f"would have shape {shape} for {operand.annotation}, but {limit}")
        return shape

    def scalar(self, parameter: Parameter, dtype_name: str, given: object) -> Number:
        dtype = DTYPES[dtype_name]
        value = _plain(given)
        wanted = "a number" if dtype.overflow else "True or False" if dtype.code == BOOL else "an integer"
        if not isinstance(value, (int | float) if dtype.overflow else int):
            raise self.refuse(TypeError, parameter, f"must be {wanted} ({dtype_name}), not {type(given).__name__}")
        if dtype.overflow:
            if dtype.overflow <= abs(value) < math.inf or (isinstance(value, int) and value.bit_length() > 1023):
                raise self.refuse(ValueError, parameter, f"is too large for {dtype_name}")
            return float(value)
        bits = 1 if dtype.code == BOOL else 8 * dtype.size
        low = -(2 ** (bits - 1)) if dtype.code == INT else 0
        if not low <= value < low + 2**bits:
            raise self.refuse(ValueError, parameter, f"is outside {dtype_name}, which is {low} to {low + 2**bits - 1}")
        return bool(value) if dtype.code == BOOL else int(value)

    def check_memory(self, views: Mapping[Parameter, View]) -> Pairs:
        in_place = []
        for (earlier, before), (operand, view) in itertools.pairwise(views.items()):
            if view.device != before.device:
                places = f"is on {device_name(view.device)}, but '{earlier.name}' is on {device_name(before.device)}"
                raise self.refuse(ValueError, operand, places)
        for operand, view in views.items():
            if not view.is_aligned:
                reason = f"is not aligned to its {view.element_bytes}-byte elements; pass a copy"
                raise self.refuse(ValueError, operand, reason)
            if not operand.is_written:
                continue
            if not view.writable:
                raise self.refuse(ValueError, operand, "is read-only, and the kernel writes it")
            if view.overlaps_itself():
                raise self.refuse(ValueError, operand, "is written and overlaps itself, as a broadcast array does")
            for other, other_view in views.items():
                if other is not operand and view.overlaps(other_view):
                    if not (view.is_same(other_view) and (operand.mode, other.mode) == ("Out", "In")):
                        raise overlap_error(self.signature, operand.name, other.name)
                    in_place.append((operand.name, other.name))
        return tuple(in_place)


def overlap_error(signature: Signature, written: str, other: str) -> ValueError:
    return ValueError(f"{signature.name}: argument '{written}' is written and overlaps '{other}'; pass a copy of one")


def _plain(given: Any) -> Any:
    return given.item() if library_of(given).kind == NUMPY_SCALAR else given


def _dtype_name(given: object) -> str:
    """For a dtype of tilewheel's or of any array library, or the name of one."""
    text = getattr(given, "__name__", None) or str(given)
    name = text.rpartition(".")[2].removesuffix("_")
    return BY_LIBRARY_NAME.get(name, name[:40])
