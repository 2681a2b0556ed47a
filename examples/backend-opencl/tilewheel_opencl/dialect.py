"""OpenCL C 1.2, stated as its differences from the C that the SIMT layer prints."""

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
    Space,
    bare,
    printf_arguments,
)

_POSITIONS = {
    "absolute_position": "get_global_id",
    "block_position": "get_group_id",
    "block_count": "get_num_groups",
    "block_size": "get_local_size",
    "thread_position": "get_local_id",
}
_SUFFIXES = {"": 0, "_x": 0, "_y": 1, "_z": 2}


class OpenCLDialect(Dialect):
    library = Library(PORTABLE_HEADER, (resources.files(__package__) / "polyfills.h").read_text("utf-8"))
    operations: Mapping[str, str] = {**C_OPERATIONS, "tanh": "tw_tanh_{T}({0})"}
    address_spaces: ClassVar[Mapping[Space, str]] = {Space.GLOBAL: "global", Space.SHARED: "local"}
    builtins: Mapping[str, Builtin] = {
        **{
            name + end: Builtin(f"{call}({axis})")
            for name, call in _POSITIONS.items()
            for end, axis in _SUFFIXES.items()
        },
        **{f"cluster_position{end}": Builtin("0") for end in _SUFFIXES},
        "subgroup_size": Builtin("32"),
        "subgroup_position": Builtin("thread_position / 32"),
        "subgroup_lane": Builtin("thread_position % 32"),
    }
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    fence = "mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

    def signature(self, entry: Entry) -> list[str]:
        """A narrow scalar arrives as 32 bits."""
        declared, lines = [], []
        for parameter in entry.parameters:
            name, dtype = parameter.name, parameter.dtype
            if parameter.kind == "operand":
                declared.append(
                    f"{self.pointer(self.stored_type(dtype), Space.GLOBAL, not parameter.is_written)} {name}"
                )
            else:
                declared.append(f"{ir.widen(dtype)} {name}_given")
                lines.append(
                    f"const {self.type(dtype)} {name} = {bare(self.cast(f'{name}_given', ir.widen(dtype), dtype))};"
                )
        if entry.shared_bytes:
            lines.append(f"local u8 shared_memory[{entry.shared_bytes}] __attribute__((aligned(32)));")
        return [
            f"__attribute__((reqd_work_group_size({entry.threads}, 1, 1)))",
            f"kernel void {entry.name}({', '.join(declared)}) {{",
            f"local u64 lanes_of_group[{entry.threads}];",
            *lines,
        ]

    def atomic(self, op: str, dtype: DType, space: Space, pointer: str, args: Sequence[str]) -> str | None:
        """Each is a loop around compare-and-swap, the one atomic that all dtypes can share."""
        if dtype.bits < 32:
            return None
        word, combine = ir.dtype_named(f"u{dtype.bits}"), ir.ATOMICS[op].combine
        old = self.bitcast("tw_old", word, dtype)
        new = self.operation(combine, dtype, [old, args[0]]) if combine else args[-1] if args else old
        new = self.bitcast(new, dtype, word)
        if op == "cas":
            new = f"tw_old == {self.bitcast(args[0], dtype, word)} ? {new} : tw_old"
        swap = "atomic_cmpxchg" if dtype.bits == 32 else "atom_cmpxchg"
        cell = f"(volatile {self.pointer(word.name, space)}){pointer}"
        return self.bitcast(f"TW_UPDATE({word}, {swap}, {cell}, {new})", word, dtype)

    def shuffle(self, dtype: DType, value: str, lane: str) -> str:
        word = ir.dtype_named(f"u{dtype.bits}")
        moved = f"(({word})tw_shuffle(lanes_of_group, {bare(self.bitcast(value, dtype, word))}, {bare(lane)}))"
        return self.bitcast(moved, word, dtype)

    def shuffle_xor(self, dtype: DType, value: str, mask: str) -> str:
        return self.shuffle(dtype, value, f"((i32)subgroup_lane ^ {mask})")

    def vote(self, op: str, condition: str) -> str:
        ballot = f"tw_ballot(lanes_of_group, {bare(condition)})"
        return {"ballot": ballot, "any": f"({ballot} != 0)", "all": f"({ballot} == ~0u)"}[op]

    def print_line(self, texts: Sequence[str], fields: Sequence[tuple[str, DType, str]]) -> str:
        arguments = printf_arguments(texts, fields, long="l", end="\n")
        return f"printf({arguments});"
