"""The architecture that suits this machine's processor."""

from __future__ import annotations

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

from tilewheel_cpu.targets import find_target

_AVX2 = "AVX2", "FMA3", "F16C"
_NEEDS = {"avx512": (*_AVX2, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"), "avx2": _AVX2, "generic": ()}


def native_arch() -> str:
    default = find_target(None)
    if default.arch != "x86_64":
        return default.arch
    return next(arch for arch, needs in _NEEDS.items() if all(map(__cpu_features__.get, needs)))
