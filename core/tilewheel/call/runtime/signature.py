"""A kernel's parameters as plain data, and the binding of a call's arguments to them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import inspect


Number = bool | int | float
Extent = int | str | tuple[str, Any, Any]
"""A number, the name of a Dim, or an operator and its two extents."""
Variant = Mapping[str, int | str]
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda left, right: left // right if right else 0,
}


class Parameter(NamedTuple):
    name: str
    dtype: str
    """A dtype's name, or a key of `Signature.choices`."""
    shape: tuple[Extent, ...] | None
    """None for a scalar."""
    mode: str
    default: Number | str | None
    keyword_only: bool
    is_nullable: bool = False
    """Whether there is a variant without it."""
    flag: tuple[int | str, ...] = ()
    """Its values, if it picks a variant and is no argument of that."""

    @property
    def is_written(self) -> bool:
        return self.mode != "In"

    @property
    def is_optional(self) -> bool:
        return self.default is not None or self.is_nullable or self.mode not in ("In", "InOut")

    @property
    def extent_texts(self) -> tuple[str, ...]:
        return tuple(map(_text, self.shape or ()))

    @property
    def annotation(self) -> str:
        if self.flag:
            return "bool" if self.flag[0] is False and self.flag[1:] else f"Literal{list(self.flag)}"
        text = self.dtype if self.shape is None else f"{self.dtype}[{', '.join(self.extent_texts) or '()'}]"
        return (f"{self.mode}[{text}]" if self.is_written else text) + " | None" * self.is_nullable


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    dims: tuple[str, ...]
    choices: Mapping[str, tuple[int | str, ...]]
    """The values of each `one_of` (extents, or the names of dtypes) and flag, and whether an argument is given."""
    keywords: tuple[str, ...] = ()
    """The Dims and `one_of`s that a call may give by name."""
    batches: tuple[str, ...] = ()

    @property
    def operands(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.shape is not None]

    @property
    def scalars(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.shape is None and not parameter.flag]

    def inspected(self) -> inspect.Signature:
        import inspect

        make = inspect.Parameter
        parameters = [
            make(
                parameter.name,
                make.KEYWORD_ONLY if parameter.keyword_only else make.POSITIONAL_OR_KEYWORD,
                default=parameter.default if parameter.is_optional else make.empty,
                annotation=parameter.annotation,
            )
            for parameter in self.parameters
        ]
        parameters += [make(name, make.KEYWORD_ONLY, default=None) for name in self.keywords]
        # An output, which is optional, may stand before an input.
        return inspect.Signature(parameters, __validate_parameters__=False)


def bind(signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, in the signature's order, with defaults and without omitted outputs."""
    name = signature.name
    positional = [parameter.name for parameter in signature.parameters if not parameter.keyword_only]
    if len(args) > len(positional):
        raise TypeError(
            f"{name}: takes at most {len(positional)} positional arguments ({', '.join(positional)}), not {len(args)}"
        )
    given = dict(zip(positional, args, strict=False))
    names = [*(parameter.name for parameter in signature.parameters), *signature.keywords]
    for keyword, value in kwargs.items():
        if keyword not in names:
            raise TypeError(f"{name}: has no argument '{keyword}'; it takes {', '.join(names)}")
        if keyword in given:
            raise TypeError(f"{name}: argument '{keyword}' is given twice")
        given[keyword] = value
    bound = {}
    for parameter in signature.parameters:
        if parameter.name not in given and not parameter.is_optional:
            raise TypeError(f"{name}: argument '{parameter.name}' is missing")
        value = given.get(parameter.name, parameter.default)
        if value is not None or not (parameter.is_nullable or (parameter.shape is not None and parameter.is_optional)):
            bound[parameter.name] = value
    return bound | {name: given[name] for name in signature.keywords if given.get(name) is not None}


def merged_shape(operand: Parameter, extents: Mapping[str, int]) -> tuple[int, ...]:
    """As the kernel sees it, with one extent for a Batch."""
    return tuple(evaluate(extent, extents) for extent in operand.shape or ())


def dims_in(extent: Extent) -> list[str]:
    if isinstance(extent, tuple):
        return dims_in(extent[1]) + dims_in(extent[2])
    return [extent] if isinstance(extent, str) else []


def evaluate(extent: Extent, known: Mapping[str, int]) -> int:
    if isinstance(extent, tuple):
        return _ARITHMETIC[extent[0]](evaluate(extent[1], known), evaluate(extent[2], known))
    return known[extent] if isinstance(extent, str) else extent


def _text(extent: Extent) -> str:
    if not isinstance(extent, tuple):
        return str(extent)
    left, right = (f"({_text(side)})" if isinstance(side, tuple) else side for side in extent[1:])
    return f"{left} {extent[0]} {right}"
