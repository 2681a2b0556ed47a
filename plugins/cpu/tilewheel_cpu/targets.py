"""The instruction sets, and the targets that bundle them."""

from __future__ import annotations

import os
import platform
import sysconfig
from dataclasses import dataclass

from tilewheel.backend import ConfigError, Target
from tilewheel.ir import DTYPES

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
ISA_FLAGS = {
    "baseline": (),
    "avx2": (*_AVX2, "-mtune=haswell"),
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mtune=cascadelake"),
    "neon": (),
}
ARCHS = {
    "x86_64": ("baseline, AVX2 and AVX-512 builds, chosen when loaded", ("baseline", "avx2", "avx512")),
    "avx512": ("one build, which needs AVX-512", ("avx512",)),
    "avx2": ("one build, which needs AVX2 and FMA", ("avx2",)),
    "neon": ("one build for 64-bit Arm, which chooses its dot instructions when loaded", ("neon",)),
    "generic": ("one build with 128-bit vectors, for any processor", ("baseline",)),
}


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    isas: tuple[str, ...]


def _known_archs() -> tuple[str, ...]:
    """Those of the processor that the compiler builds for, the default first."""
    # On a Mac, ARCHFLAGS names that processor, or both. Without it, a universal Python builds for the one it runs on.
    name = os.environ.get("ARCHFLAGS") or sysconfig.get_platform().replace("universal2", platform.machine())
    is_x86, is_arm = "x86_64" in name, "arm64" in name or "aarch64" in name
    if is_x86 == is_arm:
        return ("generic",)
    return ("x86_64", "avx512", "avx2", "generic") if is_x86 else ("neon", "generic")


def find_target(arch: str | None) -> CpuTarget:
    known = _known_archs()
    arch = arch or known[0]
    if arch not in known:
        raise ConfigError(f"cpu has no architecture `{arch}` on this machine", hint=f"it has {', '.join(known)}")
    description, isas = ARCHS[arch]
    return CpuTarget(
        backend="cpu",
        arch=arch,
        description=description,
        dtypes=DTYPES,
        archs=known,
        native=("expm1", "fold", "take", "sort"),
        works_in_place=True,
        isas=isas,
        # Not the number of threads, on which the bits of a result must not depend.
        parallelism=32,
    )
