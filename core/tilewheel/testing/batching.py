"""Compiles many programs for the host in one run of the C compiler, which costs as much to start as a small kernel."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tilewheel as tw
from tilewheel import ir
from tilewheel.backend import NativeArtifact, Source
from tilewheel.backend.discovery import Backend
from tilewheel.call.description import covered_operands, plain_variant
from tilewheel.call.runtime.checker import Call
from tilewheel.call.runtime.dispatch import NativeBuild
from tilewheel.compiler.linking import Part, link_library
from tilewheel.jit import dispatcher_for, kernel_type

_STATIC_FUNCTION = re.compile(r"^static [^(=;]*?(\w+)\(", re.MULTILINE)
_TABLE_AT = "tw_table_at"


class _Built:
    """A `Route` with one build."""

    name = "a batch"

    def __init__(self, build: NativeBuild) -> None:
        self._build = build

    def launcher(self) -> None:
        return None

    def build(self, call: Call) -> NativeBuild:
        return self._build


def _with_own_names(text: str, symbol: str) -> str:
    for name in set(_STATIC_FUNCTION.findall(text)):
        text = re.sub(rf"(?<![.>])\b{name}\b", f"{symbol}_{name}", text)
    return text


def _joined(built: Sequence[tuple[ir.Program, NativeArtifact]]) -> NativeArtifact:
    """The programs' own sources become one for each set of flags, and the flags stay as they are."""
    own: dict[tuple[str, ...], list[str]] = {}
    shared: dict[Source, None] = {}
    for program, artifact in built:
        for source in artifact.sources:
            if program.symbol in source.text:
                own.setdefault(source.flags, []).append(_with_own_names(source.text, program.symbol))
            else:
                shared[source] = None
    finder = (
        '#include "tilewheel_backend.h"\nextern const tw_kernel_table* const tw_tables[];\n'
        f'__attribute__((visibility("default"))) const void* {_TABLE_AT}(int place) {{ return tw_tables[place]; }}\n'
    )
    sources = [Source("batch.c", "\n".join(texts), flags) for flags, texts in own.items()]
    return NativeArtifact(
        (*sources, *shared, Source("finder.c", finder)),
        {name: text for _, artifact in built for name, text in artifact.headers.items()},
        {name: data for _, artifact in built for name, data in artifact.blobs.items()},
        built[0][1].link_flags,
    )


def compile_together(
    kernels: Sequence[tw.Kernel], built: Sequence[tuple[ir.Program, NativeArtifact]], backend: Backend
) -> list[Callable[..., Any]]:
    """A callable for each kernel, from its one program, which has a symbol of its own."""
    whole = _joined(built)
    artifacts = [whole, *[replace(whole, sources=(), blobs={})] * (len(built) - 1)]
    parts = [Part(program.symbol, each, backend.fault) for (program, _), each in zip(built, artifacts, strict=True)]
    library = ctypes.CDLL(str(link_library(parts, with_call_path=False)))
    table_at = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)((_TABLE_AT, library))

    def callable_for(place: int) -> Callable[..., Any]:
        kernel, program = kernels[place], built[place][0]
        dims = tuple(dim.name for dim in program.dims)
        route = _Built(NativeBuild(table_at(place), plain_variant(program.variant), dims, covered_operands(program)))
        dispatcher = dispatcher_for(kernel, kernel.__name__, lambda device: [route])
        return kernel_type()(kernel.function.__module__, kernel.__name__, "", lambda: dispatcher)

    return [callable_for(place) for place in range(len(built))]
