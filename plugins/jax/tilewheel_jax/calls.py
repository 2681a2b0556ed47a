"""One call of a kernel as a custom call of XLA's. It is checked when it is traced, and no Python runs at the launch."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

Named = Mapping[str, Any]

_TARGET = "tilewheel"
_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
"""DLPack's, by XLA's name for the platform."""


@functools.cache
def _platforms() -> dict[str, int]:
    """Registers the handlers. Gives the platforms that JAX has here, each with the number of its first device."""
    spec = importlib.util.find_spec("tilewheel_jax._handler")
    if spec is None or spec.origin is None:
        raise ImportError("tilewheel-jax has not been built; install it with pip")
    library, found = ctypes.CDLL(spec.origin), {}
    for platform in _DEVICE_TYPES:
        try:
            found[platform] = jax.local_devices(backend=platform)[0].local_hardware_id if platform != "cpu" else 0
        except RuntimeError:
            continue
        handler = jax.ffi.pycapsule(getattr(library, f"tilewheel_jax_{platform}"))  # type: ignore[no-untyped-call]
        jax.ffi.register_ffi_target(_TARGET, handler, platform=platform.upper() if platform != "cpu" else platform)
    return found


def call(kernel: Any, written: Sequence[str], others: Named, arrays: Named) -> dict[str, Any]:
    """The `written` operands by name. Which platform runs it is known only once it is lowered, so each has a branch."""
    branches, refusals = {}, []
    for platform, number in _platforms().items():
        try:
            prepared = kernel._prepare({**arrays, **others}, (_DEVICE_TYPES[platform], number))
            branches[platform] = functools.partial(_custom_call, kernel.__name__, _TARGET, prepared, written)
        except ValueError as refusal:
            refusals.append(refusal)
    if not branches:
        raise refusals[-1]
    # XLA's error for a target that it does not know quotes the name.
    lacking = f"{kernel.__name__} was not built for this platform"
    default = functools.partial(_custom_call, kernel.__name__, lacking, prepared, written)
    results: dict[str, Any] = jax.lax.platform_dependent(dict(arrays), default=default, **branches)
    return results


def _custom_call(name: str, target: str, prepared: Any, written: Sequence[str], arrays: Named) -> dict[str, Any]:
    for operand, (_, dtype) in prepared.operands.items():
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"{name}: JAX would narrow '{operand}' from {dtype} to 32 bits; set jax_enable_x64")
    given, results = list(arrays), [each for each in prepared.operands if each in written]
    # The scratch is one more result, so that XLA plans its memory with the rest.
    types = [*map(prepared.operands.get, results), ((prepared.scratch_bytes,), np.uint8)]
    places = [*(~results.index(n) if n in results else given.index(n) for n in prepared.operands), ~len(results)]
    words = np.array([prepared.entry, len(places), *places, *np.frombuffer(prepared.description, np.int64)], np.int64)
    aliases = {given.index(each): place for place, each in enumerate(results) if each in arrays}
    shapes = [jax.ShapeDtypeStruct(*each) for each in types]  # type: ignore[no-untyped-call, unused-ignore]
    function = jax.ffi.ffi_call(target, shapes, vmap_method="sequential", input_output_aliases=aliases)
    return dict(zip(results, function(*arrays.values(), call=words), strict=False))
