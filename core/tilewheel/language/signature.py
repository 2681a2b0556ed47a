"""What a kernel's annotations say: its parameters, and the variants that they call for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from tilewheel.errors import ConfigError, KernelError, Location, suggestion
from tilewheel.ir import (
    MAX_EXTENT,
    Annotation,
    Choice,
    Dim,
    DType,
    Extent,
    Flag,
    Mode,
    Number,
    Shapeable,
    TensorType,
    dims_in,
)

Variant = Mapping[str, Choice]
"""A dtype for each `one_of`, a number for some Dims, and a `Flag` for each flag and optional parameter, by name."""

GIVEN, ABSENT = Flag(True), Flag(False)


def dims(names: str) -> tuple[Dim, ...] | Dim:
    """Extents that the arguments give at run time. One name gives the `Dim` itself.

    Example:
        M, N = dims("M N")
    """
    found = tuple(map(Dim, str(names).replace(",", " ").split()))
    return found[0] if len(found) == 1 else found


@dataclass(frozen=True, eq=False)
class OneOf(Shapeable):
    choices: tuple[DType, ...]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            raise KernelError(
                f"outside a kernel's body, {self} is none of its dtypes yet, so this test would always fail",
                hint="test it inside the kernel; for an operand whose dtype differs, write another one_of or kernel",
            )
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"one_of({', '.join(map(str, self.choices))})"


def one_of(*dtypes: DType) -> OneOf:
    """A dtype with a few values. One variant is built for each, in which it is a constant.

    Example:
        T = one_of(f16, bf16, f32)
    """
    if not dtypes or not all(isinstance(dtype, DType) for dtype in dtypes):
        raise KernelError("one_of takes dtypes", hint='write one_of(f16, f32), or Dim("D", one_of=(64, 128))')
    return OneOf(tuple(dict.fromkeys(dtypes)))


@dataclass(frozen=True)
class Written(Annotation):
    """The annotation of an operand that the kernel writes."""

    mode: Mode
    tensor: TensorType

    def __repr__(self) -> str:
        return f"{self.mode.value}[{self.tensor}]"


class _WriteMode:
    def __class_getitem__(cls, tensor: object) -> Written:
        if not isinstance(tensor, TensorType):
            raise KernelError(
                f"{cls.__name__}[{tensor!r}] has no extents", hint=f"write {cls.__name__}[f32[M, N]], or f32[()] inside"
            )
        return Written(Mode(cls.__name__), tensor)


class Out(_WriteMode):
    """`Out[T[M, N]]`: assigned and never read. Unwritten cells keep their value, or are 0 if it is omitted."""


class InOut(_WriteMode):
    """`InOut[T[M, N]]`: read and written. It must be passed."""


class Accumulate(_WriteMode):
    """`Accumulate[T[M, N]]`: many instances `+=` onto what it holds, in any order. If omitted, it starts as 0."""


class Exclusive(_WriteMode):
    """`Exclusive[T[M, N]]`: ends as zero plus every `+=` in grid order, so its bits repeat from run to run."""


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType | str
    """A string is the name of a `one_of`: a key of `Signature.choices`."""
    shape: tuple[Extent, ...] | None
    """None for a scalar."""
    mode: Mode
    default: Number | None
    """A flag's is the place of that among its values."""
    keyword_only: bool
    location: Location
    flag: tuple[Flag, ...] = ()
    """The values of a flag, which is no argument of the compiled code, and whose dtype means nothing."""
    is_nullable: bool = False

    @property
    def python_default(self) -> Number | str | None:
        return self.flag[int(self.default)].value if self.flag and self.default is not None else self.default

    def is_in(self, variant: Variant) -> bool:
        """Whether that variant's code takes it."""
        return not self.flag and not (self.is_nullable and variant[self.name] == ABSENT)

    def dtype_in(self, variant: Variant) -> DType:
        dtype = variant[self.dtype] if isinstance(self.dtype, str) else self.dtype
        assert isinstance(dtype, DType)
        return dtype


@dataclass(frozen=True)
class Signature:
    name: str
    doc: str
    parameters: tuple[Parameter, ...]
    dims: tuple[Dim, ...]
    """In order of first appearance. Each is the whole extent of some operand, or only outputs have it."""
    one_ofs: Mapping[str, OneOf]
    location: Location
    paired: tuple[tuple[str, str], ...] = ()
    """Optional parameters that are given together or not at all."""
    suffix: str = ""
    """For a kernel that `grad=` derives, what follows the name of the one that it comes from."""

    @property
    def choices(self) -> Mapping[str, tuple[Choice, ...]]:
        """The values of each `one_of`, dtypes first, and then those of flags and optional parameters."""
        dtypes: dict[str, tuple[Choice, ...]] = {name: one.choices for name, one in self.one_ofs.items()}
        flags = {each.name: each.flag or (ABSENT, GIVEN) for each in self.parameters if each.flag or each.is_nullable}
        return dtypes | {dim.name: dim.one_of for dim in self.dims if dim.one_of} | flags

    @property
    def keywords(self) -> tuple[str, ...]:
        """The Dims and `one_of`s that a call may give by name, since no operand that it must pass has them."""
        required = [each for each in self.parameters if each.mode in (Mode.IN, Mode.INOUT) and not each.is_nullable]
        taken = {str(part) for each in required if each.shape is not None for part in (each.dtype, *each.shape)}
        taken |= {each.name for each in self.parameters}
        return tuple(name for name in (*map(str, self.dims), *self.one_ofs) if name not in taken)

    def variants(self, fixed: Mapping[str, object] | None = None) -> list[Variant]:
        """Every combination of choices that agrees with `fixed`, which may fix other Dims too."""
        choices = dict(self.choices) | {name: (self.chosen(name, value),) for name, value in (fixed or {}).items()}
        names = [name for name in dict.fromkeys((*self.one_ofs, *map(str, self.dims), *choices)) if name in choices]
        found = (
            dict(zip(names, values, strict=True)) for values in itertools.product(*map(choices.__getitem__, names))
        )
        found = (variant for variant in found if all(variant[one] == variant[other] for one, other in self.paired))
        return [variant for variant in found if all(variant[name] == choices[name][0] for name in self._idle(variant))]

    def _idle(self, variant: Variant) -> set[str]:
        """The choices that only absent parameters have."""
        used = {True: set[str](), False: set[str]()}
        for each in self.parameters:
            names = [each.dtype, *(dim.name for extent in each.shape or () for dim in dims_in(extent))]
            used[each.is_in(variant)].update(name for name in names if isinstance(name, str) and name in variant)
        return used[False] - used[True]

    def chosen(self, name: str, value: object) -> Choice:
        known = list(dict.fromkeys((*self.one_ofs, *map(str, self.dims), *self.choices)))
        if name not in known:
            raise ConfigError(f"{self.name} has no Dim or one_of named {name}", hint=f"it has {', '.join(known)}")
        if flags := [choice for choice in self.choices.get(name, ()) if isinstance(choice, Flag)]:
            # A command line and TOML spell True in their own ways.
            text = str(value.value if isinstance(value, Flag) else value)
            near = [flag for flag in flags if str(flag.value).lower() == text.lower()]
            value = next((flag for flag in near if str(flag.value) == text), near[0] if near else value)
        if name in self.choices and value not in self.choices[name]:
            texts = list(map(str, self.choices[name]))
            hint = f"it is one of {', '.join(texts)}" + ", given without quotes" * (value in texts)
            hint = suggestion(value, texts) + hint if isinstance(value, str) and value not in texts else hint
            raise ConfigError(f"{name} of {self.name} cannot be {value!r}", hint=hint)
        if name not in self.one_ofs and not flags and not (type(value) is int and 0 <= value <= MAX_EXTENT):
            raise ConfigError(
                f"{name} of {self.name} cannot be {value!r}", hint=f"extents are plain numbers, 0 to {MAX_EXTENT}"
            )
        assert isinstance(value, Choice)
        return value
