"""Bundles a printed kernel with the parts of the runtime that it needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import resources

from tilewheel.backend import NativeArtifact, Source

from tilewheel_cpu.options import CpuOptions
from tilewheel_cpu.schedule.planning import Plan
from tilewheel_cpu.targets import ISA_FLAGS, CpuTarget

_FLAGS = ("-std=gnu11", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=fast", "-Wno-psabi")
_BUILT_ONCE = ("tw_cpu_launch.c", "tw_cpu_pool.c", "tw_cpu_quota.c", "tw_cpu_memory.c", "tw_cpu_coalescing.c")
_BUILT_FOR_EACH_ISA = ("tw_cpu_lines.c", "tw_cpu_transpose.c", "tw_cpu_sums.c")
_STAND_INS = {"bf16_pairs": "f32", "i8_quads": "i16_pairs", "u8_quads": "i16_pairs"}
"""For the builds of tw_cpu_dot.c whose instructions only some AVX-512 and Arm processors have."""


@functools.cache
def _runtime() -> Mapping[str, str]:
    files = sorted((resources.files(__package__) / "runtime").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".c", ".h"))}


def _dot_builds(kind: str, isa: str) -> list[str]:
    if kind in _STAND_INS:
        own = [kind] if isa in ("avx512", "neon") else []
        return own + _dot_builds(_STAND_INS[kind], isa)
    return ["i32" if kind == "i16_pairs" and isa in ("baseline", "neon") else kind]


def make_artifact(plan: Plan, text: str, target: CpuTarget, options: CpuOptions) -> NativeArtifact:
    runtime = _runtime()
    sources = [Source(name, runtime[name], _FLAGS) for name in _BUILT_ONCE]
    for isa in target.isas:
        # Beside better builds the baseline is a last resort. This shortens its build, at little cost in speed.
        effort = ("-O1", "-DTW_LAST_RESORT") if isa == "baseline" and len(target.isas) > 1 else ()
        flags = (*_FLAGS, *ISA_FLAGS[isa], *effort, f"-DTW_ISA={isa}")
        table = ("-DTW_ALL_ISAS" if len(target.isas) > 1 else "-DTW_ONLY_ISA",) if isa == target.isas[0] else ()
        sources.append(Source(f"{plan.program.symbol}.c", text, (*flags, *table)))
        sources += [Source(name, runtime[name], flags) for name in _BUILT_FOR_EACH_ISA]
        for kind in sorted({kind for product in plan.products.values() for kind in _dot_builds(product.kind, isa)}):
            emulation = ("-DTW_EMULATE_BF16_DOT",) if kind == "bf16_pairs" and options.emulate_bf16_dot else ()
            sources.append(Source("tw_cpu_dot.c", runtime["tw_cpu_dot.c"], (*flags, f"-DTW_DOT_{kind}", *emulation)))
    headers = {name: text for name, text in runtime.items() if name.endswith(".h")}
    return NativeArtifact(tuple(sources), headers, link_flags=("-ldl",))
