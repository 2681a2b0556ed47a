"""Seeded kernels that mix the pipeline's paths: packings, scales, layouts, tilings and chains of dots."""

import runpy
from random import Random

import numpy as np
import pytest
import tilewheel as tw
from tilewheel.testing import Case, check

HEAD = 'from tilewheel import *\nM, N, K = dims("M N K")\nD = Dim("D", one_of=({size},))\n'
PRODUCT = """
@kernel
def random_product({parameters}, out: {mode}[{result}[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        acc, more = zeros(m, n, dtype={total}), zeros(m, n, dtype={total})
        for k in tiles(K{size}):
            acc += {term}
        {second}
        out[m, n] {assign} {ending}
"""
CHAIN = """
@kernel
def random_product({parameters}, own: Out[{half}[N, D]], out: Accumulate[f32[M, D]]):
    for n in grid(tiles(N)):
        keys, total = k[n, :], zeros(n, D)
        for m in tiles({start}, M):
            weights = {weights}
            {steps}
        own[n, :] = total
"""


def packed(choose, half):
    """A weight's expression, and the operands that it reads."""
    bits, cell, group = choose([2, 4, 4, 8]), choose(["u8", "i8", "u32", "i32"]), choose([32, 64, 128, 256])
    count = (8 if cell[1] == "8" else 32) // bits
    along = choose("kkn")
    indices = [f"{axis} // {count}" if axis == along else axis for axis in choose(["nk", "kn"])]
    groups = choose([["n", f"k // {group}"], [f"k // {group}", "n"], ["n"]])
    place = choose([f"{along} % {count}", f"({count - 1} - {along} % {count})"])
    level = f"(w[{', '.join(indices)}].to(i32) >> {place} * {bits} & {2**bits - 1})"
    scale, zero = (f"{name}[{', '.join(groups)}]" for name in ("scale", "zero"))
    weight = choose(
        [f"({level} - {2 ** (bits - 1)}) * {scale}", f"({level} - ({zero} & 3)) * {scale}", f"{level} * {scale} + 0.5"]
    )
    return weight, {"w": (cell, indices), "scale": (choose([half, half, "f32"]), groups), "zero": ("u8", groups)}


def product(choose):
    kind, half = choose(["packed", "packed", "packed", "fp8", "fp8", "f32", "f64", "half"]), choose(["bf16", "f16"])
    side = {"packed": half, "half": half, "fp8": choose(["f8e4m3", "f8e5m2"])}.get(kind, kind)
    left, right = (choose([[axis, "k"]] * 3 + [["k", axis]]) for axis in "mn")
    operands, size = {"x": (side, left), "w": (side, right)}, ""
    x, w = (f"{name}[{', '.join(operands[name][1])}]" for name in "xw")
    term = f"{x} @ {w}"
    if kind == "packed":
        weight, more = packed(choose, half)
        operands, term = operands | more, f"{x} @ ({weight}).to({half})"
    elif kind != "f64" and choose([True, False]):
        operands |= {"rows": ("f32", ["m", "k // 128"]), "blocks": ("f32", ["k // 128", "n // 64"])}
        term, size = f"({term}) * rows[m, k.start // 128] * blocks[k.start // 128, n // 64]", ", size=128"
    result = kind if kind in ("f32", "f64") else half if kind == "fp8" else choose([half, "f32"])
    adds = result == "f32" and choose([True, False])
    operands["bias"] = (half, choose([["n"], ["m", "n"]]))
    parts = {
        "mode": "Accumulate" if adds else "Out",
        "assign": "+=" if adds else "=",
        "total": "f64" if kind == "f64" else "f32",
        "second": choose(["pass", f"for k in tiles(K // 2{size}): more += {term}"]),
        "ending": choose(["acc + more", "acc + 3 * more", f"acc + more + bias[{', '.join(operands['bias'][1])}]"]),
    }
    return PRODUCT, {"result": result, "term": term, "size": size, **parts}, operands


def chain(choose):
    half = choose(["bf16", "f16"])
    operands = {name: (half, [axis, "D"]) for name, axis in zip("qkv", "mnm", strict=True)} | {"shift": ("f32", ["m"])}
    scores = "q[m, :] @ keys * 0.05"
    weights = choose([f"exp({scores} - shift[m])", f"where(n <= m, tanh({scores}), 0)", f"{scores} * (v[m, :] @ keys)"])
    steps = [f"total += weights.to({half}) @ v[m, :]", f"out[m, :] += weights.to({half}) @ keys"]
    body = "; ".join(choose([steps, steps[::-1]]))
    return CHAIN, {"half": half, "weights": weights, "steps": body, "start": choose(["0", "0", "5"])}, operands


def draw(seed, folder):
    choose = Random(seed).choice
    template, parts, operands = choose([product, product, product, chain])(choose)
    extents = {"M": choose([1, 13, 70, 301, 520]), "N": choose([64, 192, 576]), "K": choose([256, 768, 1280])}
    if not any("//" in index for _, indices in operands.values() for index in indices):
        extents |= {"N": extents["N"] + choose([0, 1, 8]), "K": extents["K"] + choose([0, 3, 16])}
    extents["D"] = choose([32, 64, 128, 256])
    shapes = {name: [index.upper() for index in indices] for name, (_, indices) in operands.items()}
    parameters = ", ".join(f"{name}: {operands[name][0]}[{', '.join(shape)}]" for name, shape in shapes.items())
    known = f"{parameters}, extents: u8[N, K]" if template is PRODUCT else parameters
    (path := folder / "drawn.py").write_text(
        HEAD.format(size=extents["D"]) + template.format(parameters=known, **parts)
    )

    def make(data):
        arrays = []
        for name, shape in shapes.items():
            dtype, sizes = getattr(tw, operands[name][0]), [eval(each, extents.copy()) for each in shape]
            is_whole = dtype.is_integer
            arrays.append(
                data.integers(*sizes, dtype=dtype)
                if is_whole
                else data.floats(*sizes, dtype=dtype, mean=0.05, spread=0.2)
            )
        return arrays + [np.zeros((extents["N"], extents["K"]), "u1")] * (template is PRODUCT)

    tiling = dict(
        zip(
            ("rows", "columns"),
            choose([(128, 16), (64, 16), (128, 64), (128, 128), (256, 128), (128, 256)]),
            strict=True,
        )
    )
    case = Case(f"seed {seed}", "", runpy.run_path(str(path))["random_product"], make, None)
    return case, tiling if template is PRODUCT else {}, template is CHAIN


@pytest.mark.parametrize("seed", range(96))
def test_on_a_gpu(on_gpu, seed, tmp_path):
    case, options, is_chained = draw(seed, tmp_path)
    # A chain's f32 output adds products of a side that was rounded to 16 bits.
    check(case, on_gpu(case.kernel, options), tolerance=1.6e-2 if is_chained else None)


@pytest.mark.parametrize("seed", range(6))
def test_they_have_pipelines(seed, tmp_path):
    case, options, _ = draw(seed, tmp_path)
    variant = next(iter(case.kernel.signature.variants({})))
    assert "_pipeline0" in tw.printed_kernels(case.kernel, "cuda:sm_90a", options, **variant)[-2].source
