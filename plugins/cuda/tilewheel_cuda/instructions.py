"""The matrix instructions of each generation, and functions of inline PTX for instructions that come in families."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewheel.backend import MatrixShape
from tilewheel.ir import accumulator, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32, u8

_PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", u8: "u8", f8e4m3: "e4m3", f8e5m2: "e5m2"}
_WMMA_SIZES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
_WGMMA_WIDTHS = (256, 128, 64, 32, 16)
MAX_BOX_RANK = 5

WMMA_F16 = tuple(MatrixShape("wmma", *size, f16, f32) for size in _WMMA_SIZES)
WMMA_BF16 = tuple(MatrixShape("wmma", *size, bf16, f32) for size in _WMMA_SIZES)
WMMA_TF32 = (MatrixShape("wmma", 16, 16, 8, f32, f32),)
MMA = tuple(MatrixShape("mma", 16, 8, 32 // side.bytes, side, accumulator(side)) for side in (f16, bf16, i8, u8))
MMA_FP8 = tuple(MatrixShape("mma", 16, 8, 32, side, f32) for side in (f8e4m3, f8e5m2))
SCALED_MMA = tuple(MatrixShape("scaled_mma", 16, 8, 32, side, f32) for side in (f8e4m3, f8e5m2))
MMA_F64 = (MatrixShape("mma", 16, 8, 8, f64, f64),)
WGMMA = tuple(replace(shape, unit="wgmma", m=64, n=n) for shape in MMA + MMA_FP8 for n in _WGMMA_WIDTHS)


def size(shape: MatrixShape) -> str:
    return f"m{shape.m}n{shape.n}k{shape.k}"


def function(shape: MatrixShape, *details: str) -> str:
    return "_".join(("tw", shape.unit, size(shape), _PTX_TYPES[shape.operand], *details))


def wmma_registers(shape: MatrixShape, role: str) -> int:
    # An f16 side is always given in 8 registers, with copies.
    if role == "accumulator" or shape.operand is f16:
        return 8
    return (shape.m if role == "a" else shape.n) * shape.k * shape.operand.bytes // 128


class _Asm:
    """Numbers the operands of one asm statement. The outputs have to be named first."""

    def __init__(self) -> None:
        self.outputs: list[str] = []
        self.inputs: list[str] = []

    def one(self, constraint: str, value: str) -> str:
        (self.outputs if constraint[0] in "=+" else self.inputs).append(f'"{constraint}"({value})')
        return f"%{len(self.outputs) + len(self.inputs) - 1}"

    def array(self, constraint: str, name: str, count: int) -> str:
        return "{" + ", ".join(self.one(constraint, f"{name}[{place}]") for place in range(count)) + "}"

    def define(self, name: str, parameters: Sequence[str], text: str, template: str = "", memory: bool = False) -> str:
        operands = [", ".join(self.outputs), ", ".join(self.inputs), *['"memory"'] * memory]
        body = f'  asm volatile("{text}"' + "".join(f"\n      : {part}" for part in operands) + ");"
        return f"{template}TW_INLINE void {name}({', '.join(parameters)}) {{\n{body}\n}}"


def _wmma(shape: MatrixShape) -> Iterator[str]:
    kind, total = _PTX_TYPES[shape.operand], "tw_fragment<f32, 8>& d"
    counts = {role: wmma_registers(shape, role) for role in "ab"}
    sides = {role: f"tw_fragment<u32, {count}>& {role}" for role, count in counts.items()}
    for order in ("row", "col"):
        for role, count in counts.items():
            asm = _Asm()
            operands = f"{asm.array('=r', f'{role}.x', count)}, [{asm.one('r', 'tw_shared_address(from)')}]"
            operands += f", {asm.one('r', 'pitch')}"
            text = f"wmma.load.{role}.sync.aligned.{order}.{size(shape)}.shared.{kind} {operands};"
            parameters = (sides[role], "const void* from", "u32 pitch")
            yield asm.define(function(shape, "load", role, order), parameters, text, memory=True)
        for b_order in ("row", "col"):
            asm = _Asm()
            d = asm.array("+f", "d.x", 8)
            a, b = (asm.array("r", f"{role}.x", count) for role, count in counts.items())
            types = "f32.f32" if shape.operand is f16 else f"f32.{kind}.{kind}.f32"
            text = f"wmma.mma.sync.aligned.{order}.{b_order}.{size(shape)}.{types} {d}, {a}, {b}, {d};"
            yield asm.define(function(shape, order, b_order), (total, *sides.values()), text)
    asm = _Asm()
    operands = f"[{asm.one('r', 'tw_shared_address(to)')}], {asm.array('f', 'd.x', 8)}, {asm.one('r', 'pitch')}"
    text = f"wmma.store.d.sync.aligned.row.{size(shape)}.shared.f32 {operands};"
    yield asm.define(function(shape, "store"), (total, "void* to", "u32 pitch"), text, memory=True)


def _mma(shape: MatrixShape) -> str:
    asm, kind = _Asm(), _PTX_TYPES[shape.operand]
    total, constraint = ("s32", "+r") if shape.accumulator is i32 else ("f32", "+f")
    d = "{" + ", ".join(asm.one(constraint, f"d{place}") for place in range(4)) + "}"
    operands = f"{d}, {asm.array('r', 'a', 4)}, {asm.array('r', 'b', 2)}, {d}"
    parameters = [*(f"{shape.accumulator}& d{place}" for place in range(4)), "const u32* a", "const u32* b"]
    types = f"{total}.{kind}.{kind}.{total}"
    if shape in SCALED_MMA:
        types = f"kind::mxf8f6f4.block_scale.scale_vec::1X.{types}.ue8m0"
        # {0, 0}: the scale is the lowest byte, and comes from the first lanes of each four.
        operands += "".join(f", {asm.one('r', scale)}, {{0, 0}}" for scale in ("a_scale", "b_scale"))
        parameters += ["u32 a_scale", "u32 b_scale"]
    return asm.define(function(shape), parameters, f"mma.sync.aligned.{size(shape)}.row.col.{types} {operands};")


def _mma_f64(shape: MatrixShape) -> str:
    asm, names = (
        _Asm(),
        {role: [f"{role}{place}" for place in range(count)] for role, count in zip("dab", (4, 4, 2), strict=True)},
    )
    d, a, b = ("{" + ", ".join(asm.one("+d" if role == "d" else "d", x) for x in names[role]) + "}" for role in "dab")
    parameters = [f"f64{'&' * (role == 'd')} {name}" for role in "dab" for name in names[role]]
    return asm.define(
        function(shape), parameters, f"mma.sync.aligned.{size(shape)}.row.col.f64.f64.f64.f64 {d}, {a}, {b}, {d};"
    )


def _wgmma(shape: MatrixShape, a_in_registers: bool) -> str:
    asm, kind, is_float = _Asm(), _PTX_TYPES[shape.operand], shape.operand.is_float
    d = asm.array("+f" if is_float else "+r", "d", shape.n // 2)
    a = asm.array("r", "a", 4) if a_in_registers else asm.one("l", "a")
    b, keep = asm.one("l", "b"), asm.one("r", "keep")
    flags = ("B_ACROSS",) if a_in_registers else ("A_ACROSS", "B_ACROSS")
    # Only the forms for floats can negate a side, and only those for 16 bits can transpose one.
    modifiers = ["1", "1"] * is_float + [asm.one("n", flag) for flag in flags if shape.operand.bits == 16]
    name = f"wgmma.mma_async.sync.aligned.{size(shape)}.{'f32' if is_float else 's32'}.{kind}.{kind}"
    text = f"{{.reg .pred p; setp.ne.b32 p, {keep}, 0; {name} {', '.join([d, a, b, 'p', *modifiers])};}}"
    parameters = (f"{shape.accumulator}* d", "const u32* a" if a_in_registers else "u64 a", "u64 b", "i32 keep")
    template = f"template <{', '.join(f'int {flag}' for flag in flags)}> "
    return asm.define(function(shape, "registers" if a_in_registers else "shared"), parameters, text, template)


def _box_copies(rank: int) -> Iterator[str]:
    """The copy engine's moves of one box of a tensor map."""
    coordinates = [f"i32 x{place}" for place in range(rank)]
    copy = f"cp.async.bulk.tensor.{rank}d"

    def box(asm: _Asm) -> str:
        return f"[{asm.one('l', 'map')}, {{{', '.join(asm.one('r', f'x{place}') for place in range(rank))}}}]"

    for name, multicast, blocks in (("load", "", ""), ("multicast", ".multicast::cluster", ", 3")):
        asm = _Asm()
        to, barrier = (f"[{asm.one('r', f'tw_shared_address({pointer})')}]" for pointer in ("to", "barrier"))
        kind = f"shared::cluster.global.mbarrier::complete_tx::bytes{multicast}"
        text = f"{copy}.{kind} {to}, {box(asm)}, {barrier}{blocks};"
        parameters = ("void* to", "u64* barrier", "const tw_tensor_map* map", *coordinates)
        yield asm.define(f"tw_{name}_box{rank}", parameters, text, memory=True)
    for name, kind in (("store", f"{copy}.global.shared::cta"), ("add", f"cp.reduce{copy[2:]}.global.shared::cta.add")):
        asm, parameters = _Asm(), ("void* from", "const tw_tensor_map* map", *coordinates)
        text = f"{kind}.bulk_group {box(asm)}, [{asm.one('r', 'tw_shared_address(from)')}];"
        yield asm.define(f"tw_{name}_box{rank}", parameters, text, memory=True)


def definitions() -> Iterator[str]:
    for shape in WMMA_F16 + WMMA_BF16 + WMMA_TF32:
        yield from _wmma(shape)
    for rank in range(1, MAX_BOX_RANK + 1):
        yield from _box_copies(rank)
    yield from map(_mma, MMA + MMA_FP8 + SCALED_MMA)
    yield from map(_mma_f64, MMA_F64)
    yield from (_wgmma(shape, in_registers) for shape in WGMMA for in_registers in (False, True))
