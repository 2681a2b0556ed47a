"""How a GPU language spells things. A backend subclasses `Dialect` and states where it differs from C."""

from __future__ import annotations

import abc
import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import ClassVar, Literal

from tilewheel.ir import DType, Number, bare, boolean, f32, f64

from tilewheel_simt.dialect.code import Library, identifiers, integer_literal

PORTABLE_HEADER = resources.files(__package__).joinpath("portable.h").read_text()


class Space(enum.Enum):
    GLOBAL = "global"
    SHARED = "shared"


@dataclass(frozen=True)
class Builtin:
    """A u32 that tells a thread where it is."""

    expression: str = ""
    """Its value, which may name other builtins: those are then declared before it."""
    attribute: str = ""
    """Instead, for a language that passes it as a parameter: how `Dialect.signature` is to mark that."""


@dataclass(frozen=True)
class Parameter:
    """One thing that the host passes to a kernel."""

    name: str
    dtype: DType
    kind: Literal["operand", "stride", "dim", "scalar", "parts", "part_stride"]
    """An operand is a pointer to `dtype`, and strides count elements. See `Kernel.ordered` for the last two."""
    index: int = 0
    """Its place in `Program.operands`, `.dims` or `.scalars`."""
    dimension: int = 0
    is_written: bool = False


@dataclass(frozen=True)
class Entry:
    """What a kernel's first lines have to declare."""

    name: str
    parameters: tuple[Parameter, ...]
    builtins: Mapping[str, Builtin]
    """The used ones that have an `attribute`."""
    threads: int
    shared_bytes: int
    resident: int | None = None
    """How few blocks on a multiprocessor will do. None leaves that to the compiler."""


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBM = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "ceil")

C_OPERATIONS: Mapping[str, str] = {
    **{op: f"({{0}} {symbol} {{1}})" for op, symbol in _INFIX.items()},
    # Signed overflow is undefined in C, and wraps in the language.
    **{f"{op}.signed": f"(({{T}})(({{U}}){{0}} {_INFIX[op]} ({{U}}){{1}}))" for op in ("add", "sub", "mul")},
    **{op: f"{op}({{0}})" for op in _LIBM},
    **{op: f"tw_{op}_{{T}}({{0}})" for op in ("abs", "isnan", "popcount", "clz", "ffs", "reverse_bits")},
    **{op: f"tw_{op}_{{T}}({{0}}, {{1}})" for op in ("floordiv", "mod", "shl", "shr", "maximum", "minimum")},
    **{f"{op}.float": f"tw_float_{op}_{{T}}({{0}}, {{1}})" for op in ("floordiv", "mod")},
    "where": "({0} ? {1} : {2})",
    # A product that is never fused with a sum. C fuses only within one expression.
    "rounded_mul": "tw_rounded_mul_{T}({0}, {1})",
    "mulhi": "((u32)((u64){0} * {1} >> 32))",
    "pow": "pow({0}, {1})",
    "neg": "(({T})(0 - ({U}){0}))",
    "neg.float": "(-{0})",
    "abs.float": "fabs({0})",
    "abs.unsigned": "{0}",
    "not": "(~{0})",
    "not.boolean": "(!{0})",
    # Not `&&` and `||`, which would skip a shuffle in some threads.
    "and.boolean": "((bool)({0} & {1}))",
    "or.boolean": "((bool)({0} | {1}))",
    "xor.boolean": "({0} != {1})",
}


class Dialect(abc.ABC):
    """A language of the C family whose threads run in subgroups of 32. It holds no state.

    Printed code calls each dtype by its name in tilewheel, and `boolean` `bool`. Every expression that a dialect
    takes or returns binds as tightly as a name.
    """

    library: Library
    """`Library(PORTABLE_HEADER, own)`. The dialect's own header defines:

    - `TW_INLINE`, which starts a function, and a typedef for each dtype of the target but the 8-bit floats;
    - for each float, `tw_f32_bits` and `tw_f32_from_bits`, and for f16 and bf16 `tw_f16_to_f32` and `tw_f32_to_f16`;
    - the bit counts `tw_popcount_T`, `tw_clz_T` and `tw_reverse_bits_T`.
    """
    includes: tuple[str, ...] = ()
    """The first lines of a file."""
    operations: Mapping[str, str] = C_OPERATIONS
    """Spellings by "op.dtype", "op.kind" or "op". `{T}` is the dtype, and `{U}` the unsigned one of its width."""
    approximate_operations: ClassVar[Mapping[str, str]] = {}
    """Faster f32 spellings, for values whose error nothing magnifies before a rounding to a 16-bit float.

    "div_by_common" is for a divisor that many elements share, and "tanh_of_exponent" must have a small absolute error.
    """
    address_spaces: ClassVar[Mapping[Space, str]] = {}
    """What stands before the type that a pointer points to."""
    builtins: Mapping[str, Builtin]
    """By name: `absolute_position`, `block_position`, `block_count`, `block_size`, `thread_position` and
    `cluster_position`, each also with `_x`, `_y` and `_z`; `subgroup_size`, `subgroup_position` and `subgroup_lane`.
    Kernels are launched along x alone.
    """
    barrier: str
    """A statement at which a block's threads meet, and which orders both their shared and their global accesses."""
    fence: str
    """A statement that orders a thread's accesses as the whole device sees them."""
    team_shuffle_xor = ""
    """`shuffle_xor` of the 32 bits `{0}` by `{1}` among `{2}` neighbouring lanes, while other lanes are elsewhere.

    With it, an instance can have part of a subgroup.
    """
    team_barrier = ""
    """`barrier`, for such a team of `{0}` lanes."""
    address = ""
    """The pointer `{0}` to global memory as a u64. With it, long rows move as vectors whatever their alignment."""
    step = ""
    """The pointer `{0}`, moved `{1}` times by the stride `{2}`. The host must then have the function `narrow`."""
    prefetch = ""
    """A statement that brings what the pointer `{0}` points to into the cache. `{1}` is 1 if that is read twice."""
    load_if = ""
    """`{0} ? {1} : {2}` for a narrow cell of type `{3}` in read-only memory, where a branch would hold up loads."""
    after_loads = ""
    """A statement that does nothing, but keeps the compiler from putting each load of a row off until its use."""
    last_read, last_write = "{0}", "{0} = {1}"
    """A read and a write of the vector `{0}` in global memory, which the cache need not keep."""

    @abc.abstractmethod
    def signature(self, entry: Entry) -> list[str]:
        """The kernel's lines up to where each parameter is in scope by its name, with one brace left open.

        If `entry.shared_bytes` is not 0, they also declare `shared_memory`: that many u8, aligned to 32.
        """

    @abc.abstractmethod
    def atomic(self, op: str, dtype: DType, space: Space, pointer: str, args: Sequence[str]) -> str | None:
        """A row of `ATOMICS`, relaxed, which gives the old value; None if the target cannot do it."""

    def accumulate(self, dtype: DType, space: Space, pointer: str, value: str) -> str | None:
        """An atomic add of any dtype, whose old value nothing reads."""
        return self.atomic("add", dtype, space, pointer, [value])

    def widest_accumulation(self, dtype: DType) -> int:
        """How many neighbouring cells of global memory `accumulate_vector` can add to."""
        return 1

    def accumulate_vector(self, pointer: str, values: Sequence[str]) -> str:
        raise NotImplementedError

    @abc.abstractmethod
    def shuffle(self, dtype: DType, value: str, lane: str) -> str:
        """`value`, of 32 or 64 bits, as the thread at `lane` (an i32 below 32) of the subgroup has it."""

    @abc.abstractmethod
    def shuffle_xor(self, dtype: DType, value: str, mask: str) -> str:
        """`shuffle` from the thread's own lane ^ `mask`."""

    @abc.abstractmethod
    def vote(self, op: str, condition: str) -> str:
        """The subgroup's "all" or "any", a bool, or its "ballot", a u32."""

    @abc.abstractmethod
    def print_line(self, texts: Sequence[str], fields: Sequence[tuple[str, DType, str]]) -> str | None:
        """The statement for a `Print`, whose fields are (format, dtype, value); None if the target cannot print."""

    def widest_vector(self, dtype: DType) -> int:
        """How many elements one access can move. The three methods below are asked for powers of two up to that."""
        return 1

    def vector_type(self, dtype: DType, width: int) -> str:
        raise NotImplementedError

    def vector(self, dtype: DType, elements: Sequence[str], unrounded: Sequence[str] | None = None) -> str:
        """A vector of `elements`. `unrounded` are the f32 values that those round, if they do."""
        raise NotImplementedError

    def vector_element(self, dtype: DType, width: int, vector: str, place: int) -> str:
        raise NotImplementedError

    def type(self, dtype: DType) -> str:
        return "bool" if dtype is boolean else dtype.name

    def stored_type(self, dtype: DType) -> str:
        """The type in memory, where a boolean is a byte."""
        return "u8" if dtype is boolean else dtype.name

    def pointer(self, element: str, space: Space, is_const: bool = False) -> str:
        return " ".join(filter(None, ("const" * is_const, self.address_spaces.get(space), f"{element}*")))

    def literal(self, number: Number, dtype: DType) -> str:
        if dtype is boolean:
            return "true" if number else "false"
        if dtype.is_integer:
            return integer_literal(int(number), dtype)
        if dtype.bits < 32 and repr(float(number)) == "0.0":
            return f"tw_{dtype}_from_bits((u{dtype.bits})0)"
        if dtype.bits < 32 or (dtype is f64 and not math.isfinite(number)):
            return self.cast(self.literal(number, f32), f32, dtype)
        if math.isfinite(number):
            digits = f"{dtype.numpy.type(abs(number))!s}{'f' * (dtype is f32)}"
        else:
            digits = "TW_NAN" if math.isnan(number) else "TW_INF"
        return f"(-{digits})" if math.copysign(1, number) < 0 else digits

    def operation(self, op: str, dtype: DType, args: Sequence[str], is_approximate: bool = False) -> str:
        """A row of `OPS` on arguments of `dtype`."""
        spelling = self.approximate_operations.get(op) if is_approximate and dtype is f32 else None
        for key in (f"{op}.{dtype}", f"{op}.{dtype.kind}", op):
            spelling = spelling or self.operations.get(key)
        assert spelling, f"no spelling for {op}"
        is_call = spelling[0].isalpha()
        return spelling.format(*(map(bare, args) if is_call else args), T=dtype.name, U=f"u{dtype.bits}")

    def cast(self, value: str, source: DType, target: DType) -> str:
        if source is target:
            return value
        if source.is_float and source.bits < 32:
            return self.cast(f"tw_{source}_to_f32({bare(value)})", f32, target)
        if target.is_float and target.bits < 32:
            return f"tw_f32_to_{target}({bare(self.cast(value, source, f32))})"
        if target is boolean:
            return f"({value} != 0)"
        if source.is_float and target.is_integer:
            return f"tw_{source}_to_{target}({bare(value)})"
        return f"(({target}){value})"

    def bitcast(self, value: str, source: DType, target: DType) -> str:
        bits = f"tw_{source}_bits({bare(value)})" if source.is_float else f"((u{source.bits}){value})"
        return f"tw_{target}_from_bits({bare(bits)})" if target.is_float else f"(({self.type(target)}){bits})"

    def used_builtins(self, text: str) -> dict[str, Builtin]:
        """The builtins that `text` needs, each after those that it is computed from."""
        used: dict[str, Builtin] = {}
        for name in identifiers(text):
            if name in self.builtins:
                used |= self.used_builtins(self.builtins[name].expression)
                used[name] = self.builtins[name]
        return used

    def file(self, kernels: Sequence[str], helpers: Sequence[str] = ()) -> str:
        """A whole source file: the includes, the library's `helpers` and what the kernels use, and the kernels."""
        text = "\n\n".join(kernels)
        definitions = self.library.needed_by(" ".join([text, *helpers]))
        return "\n".join([*self.includes, *definitions, "", text, ""])
