"""CUDA C++ with no header."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import ClassVar

from tilewheel import ir
from tilewheel.ir import DType
from tilewheel_simt import (
    C_OPERATIONS,
    PORTABLE_HEADER,
    Builtin,
    Dialect,
    Entry,
    Library,
    Parameter,
    Space,
    bare,
    printf_arguments,
)

from tilewheel_cuda import instructions

_AXES = "xyz"
_VECTORS = {2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}
_NATIVE_ATOMICS = {"add": "Add", "min": "Min", "max": "Max", "and": "And", "or": "Or", "xor": "Xor"}


def _builtins() -> dict[str, Builtin]:
    registers = {"thread_position": "threadIdx", "block_position": "blockIdx"}
    registers |= {"block_size": "blockDim", "block_count": "gridDim"}
    table = {f"{name}_{x}": Builtin(f"{register}.{x}") for name, register in registers.items() for x in _AXES}
    for x in _AXES:
        table[f"absolute_position_{x}"] = Builtin(f"block_position_{x} * block_size_{x} + thread_position_{x}")
        table[f"cluster_position_{x}"] = Builtin(f"__clusterIdx().{x}")
    # Launches are along x alone, so each flat builtin is its x.
    table |= {name.removesuffix("_x"): Builtin(name) for name in table if name.endswith("_x")}
    return table | {
        "subgroup_size": Builtin("32"),
        "subgroup_position": Builtin("thread_position / subgroup_size"),
        "subgroup_lane": Builtin("thread_position % subgroup_size"),
    }


def _header(name: str) -> str:
    return resources.files(__package__).joinpath("device", name).read_text()


class Cuda(Dialect):
    operations: Mapping[str, str] = {
        **C_OPERATIONS,
        **{
            f"{op}.{kind}": f"{op[:3]}({{0}}, {{1}})"
            for op in ("maximum", "minimum")
            for kind in ("signed", "unsigned")
        },
        "sin.f32": "tw_turned_sin({0}, 0)",
        "cos.f32": "tw_turned_sin({0}, 1)",
        "mulhi": "((u32)(tw_wide_product({0}, {1}) >> 32))",
        "mul_beside_mulhi": "((u32)tw_wide_product({0}, {1}))",
        "exact_div_by_common": "tw_exact_div_by_common({0}, {1})",
    }
    approximate_operations: ClassVar[Mapping[str, str]] = {
        **{op: f"tw_approximate_{op}({{0}})" for op in ("exp", "exp2", "tanh")},
        "div": "tw_approximate_div({0}, {1})",
        "div_by_common": "tw_div_by_common({0}, {1})",
        "tanh_of_exponent": "tw_tanh_of_exponent({0})",
    }
    builtins = _builtins()
    barrier = "__syncthreads();"
    fence = "__threadfence();"
    team_shuffle_xor = "__shfl_xor_sync(tw_team_lanes<{2}>(), {0}, {1})"
    team_barrier = "__syncwarp(tw_team_lanes<{0}>());"
    address = "(u64)({0})"
    step = "tw_step({0}, {1}, {2})"
    prefetch = "tw_prefetch<{1}>({0});"
    load_if = "tw_load_if<{3}>({0}, &{1}, {2})"
    after_loads = "tw_end_block();"
    last_read, last_write = "__ldcs(&{0})", "__stcs(&{0}, {1})"

    def __init__(self, has_vector_atomics: bool) -> None:
        self._has_vector_atomics = has_vector_atomics
        sums = [
            f"TW_INLINE {dtype} tw_add_{dtype}({dtype} a, {dtype} b) {{ return {bare(self._sum(dtype, 'a', 'b'))}; }}"
            for dtype in ir.DTYPES
            if dtype is not ir.boolean
        ]
        generated = "\n\n".join([*sums, *instructions.definitions()])
        self.library = Library(PORTABLE_HEADER, *map(_header, ("dialect.h", "helpers.h", "pipeline.h")), generated)

    def _sum(self, dtype: DType, left: str, right: str) -> str:
        wide = ir.widen(dtype)
        return self.cast(self.operation("add", wide, [self.cast(x, dtype, wide) for x in (left, right)]), wide, dtype)

    def declaration(self, parameter: Parameter) -> str:
        kind = self.stored_type(parameter.dtype)
        if parameter.kind != "operand":
            return f"{kind} {parameter.name}"
        return f"{kind}* {parameter.name}" if parameter.is_written else f"const {kind}* __restrict__ {parameter.name}"

    def head(self, entry: Entry, bounds: str, more: Sequence[str] = ()) -> list[str]:
        """The signature of a kernel that calls `tw_follow` itself."""
        parameters = ",\n    ".join([*map(self.declaration, entry.parameters), *more])
        shared = ["extern __shared__ __align__(1024) u8 shared_memory[];"] * bool(entry.shared_bytes)
        return [f'extern "C" __global__ void {bounds} {entry.name}(\n    {parameters}) {{', *shared]

    def signature(self, entry: Entry) -> list[str]:
        # Without the second bound ptxas saves registers, by putting each load of an unrolled loop off until its use.
        bounds = f"{entry.threads}, {entry.resident}" if entry.resident else entry.threads
        return [*self.head(entry, f"__launch_bounds__({bounds})"), "if (tw_follow()) return;", "tw_lead();"]

    def cast(self, value: str, source: DType, target: DType) -> str:
        if source in (ir.i8, ir.u8) and target is ir.f32:
            return f"tw_{source}_to_f32({bare(value)})"
        if source is ir.f32 and target.is_integer and target.bits <= 32:
            # The instruction saturates at 32 bits, and gives 0 for NaN.
            word = f"__float2{'u' * (target is ir.u32)}int_rz({bare(value)})"
            return word if target.bits == 32 else f"(({target})min(max({word}, {target.min}), {target.max}))"
        return super().cast(value, source, target)

    def atomic(self, op: str, dtype: DType, space: Space, pointer: str, args: Sequence[str]) -> str:
        word = ir.u64 if dtype.bits == 64 else ir.u32
        if op in ("load", "store"):
            cell = f"*(volatile {dtype}*){pointer}"
            return f"({cell} = {args[0]})" if args else f"({cell})"
        if op in ("swap", "cas"):
            bits = ", ".join(self.bitcast(arg, dtype, word) for arg in args)
            return self.bitcast(f"atomic{'Exch' if op == 'swap' else 'CAS'}(({word}*){pointer}, {bits})", word, dtype)
        if op == "sub":
            return self.atomic("add", dtype, space, pointer, [self.operation("neg", dtype, args)])
        if dtype in (ir.f16, ir.bf16):
            return f"tw_atomic_add_{dtype}({bare(pointer)}, {args[0]})"
        if dtype.bits < 32 or (dtype.is_float and op != "add"):
            kind = self.stored_type(dtype)
            new = self._sum(dtype, "old", "x") if op == "add" else self.operation(f"{op}imum", dtype, ["old", "x"])
            return f"tw_atomic_update<{word}>({bare(pointer)}, [x = {args[0]}]({kind} old) {{ return {new}; }})"
        native = dtype if dtype.is_float or op in ("min", "max") else word
        return f"(({dtype})atomic{_NATIVE_ATOMICS[op]}(({native}*){pointer}, ({native}){args[0]}))"

    def widest_accumulation(self, dtype: DType) -> int:
        return 4 if dtype is ir.f32 and self._has_vector_atomics else 1

    def accumulate_vector(self, pointer: str, values: Sequence[str]) -> str:
        return f"tw_add_vector{len(values)}({', '.join([pointer, *map(bare, values)])})"

    def shuffle(self, dtype: DType, value: str, lane: str) -> str:
        return f"__shfl_sync(~0u, {value}, {lane})"

    def shuffle_xor(self, dtype: DType, value: str, mask: str) -> str:
        return f"__shfl_xor_sync(~0u, {value}, {mask})"

    def vote(self, op: str, condition: str) -> str:
        return f"__ballot_sync(~0u, {condition})" if op == "ballot" else f"(__{op}_sync(~0u, {condition}) != 0)"

    def print_line(self, texts: Sequence[str], fields: Sequence[tuple[str, DType, str]]) -> str:
        arguments = printf_arguments(texts, fields, long="ll", end="\n")
        return f"printf({arguments});"

    def widest_vector(self, dtype: DType) -> int:
        return 1 if dtype is ir.boolean else 16 // dtype.bytes

    def vector_type(self, dtype: DType, width: int) -> str:
        return _VECTORS[width * dtype.bytes]

    def vector(self, dtype: DType, elements: Sequence[str], unrounded: Sequence[str] | None = None) -> str:
        kind, packed = self.vector_type(dtype, len(elements)), 4 // dtype.bytes
        if set(elements) == {self.literal(0, dtype)}:
            return f"{kind}{{}}"
        if kind == "u16":
            return f"((u16)tw_pack4({', '.join(elements)}, 0, 0))"
        if dtype.bits == 64:
            return f"tw_pack_longs({', '.join(bare(self.bitcast(each, dtype, ir.u64)) for each in elements)})"
        words = []
        for first in range(0, len(elements), packed):
            if packed == 1:
                words.append(self.bitcast(elements[first], dtype, ir.u32))
            else:
                parts = ", ".join(map(bare, (unrounded or elements)[first : first + packed]))
                words.append(f"tw_round_pair_{dtype}({parts})" if unrounded else f"tw_pack{packed}({parts})")
        return words[0] if len(words) == 1 else f"{kind}{{{', '.join(words)}}}"

    def vector_element(self, dtype: DType, width: int, vector: str, place: int) -> str:
        number, shift = divmod(place * dtype.bits, 32)
        if dtype.bits == 64:
            low, high = "xyzw"[number], "xyzw"[number + 1]
            return self.bitcast(f"((u64){vector}.{high} << 32 | {vector}.{low})", ir.u64, dtype)
        word = f"{vector}.{'xyzw'[number]}" if width * dtype.bytes > 4 else vector
        if dtype.bits == 32:
            return self.bitcast(word, ir.u32, dtype)
        return f"(({dtype})({word} >> {shift}))" if shift else f"(({dtype}){word})"
