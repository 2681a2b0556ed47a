"""The NVIDIA backend: prints CUDA C++ through the SIMT layer, and compiles it with NVRTC."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from weakref import WeakKeyDictionary

import tilewheel
from tilewheel import ir
from tilewheel.backend import Explanation, NativeArtifact, Options, PrintedKernel, Source, Template
from tilewheel_simt import Machine, plan

from tilewheel_cuda.chips import (
    ALL_ARCHS,
    DEFAULT_ARCH,
    Chip,
    CudaTarget,
    Settings,
    arch_for,
    dialect,
    find_target,
    installed_capabilities,
    machine,
    read_settings,
)
from tilewheel_cuda.compression import compress
from tilewheel_cuda.explaining import explain_launch
from tilewheel_cuda.launches import HELPERS, Launch, blob_name, print_tables, sum_kernel
from tilewheel_cuda.nvrtc import compile_source, major_version
from tilewheel_cuda.pipeline import pipelined_launches

_PRINTED = WeakKeyDictionary[ir.Program, dict[tuple[str, Settings], list[PrintedKernel]]]()


@tilewheel.hookimpl
def name() -> str:
    return "cuda"


@tilewheel.hookimpl
def target(arch: str | None) -> CudaTarget:
    return find_target(arch)


@tilewheel.hookimpl
def native_archs() -> list[str]:
    return [arch for arch in map(arch_for, installed_capabilities()) if arch]


@tilewheel.hookimpl
def template(target: CudaTarget) -> Template:
    return Template(published_arch=ALL_ARCHS if target.arch == DEFAULT_ARCH else None)


@tilewheel.hookimpl
def printed_kernels(program: ir.Program, target: CudaTarget, options: Options) -> list[PrintedKernel]:
    """A device file for each chip, then the launcher's tables."""
    # A build prints a program and then lowers it, and printing is the search for its schedules.
    known, key = _PRINTED.setdefault(program, {}), (str(target), settings := read_settings(options))
    if key not in known:
        known[key] = _print(program, target, settings)
    return list(known[key])


def _print(program: ir.Program, target: CudaTarget, settings: Settings) -> list[PrintedKernel]:
    sums = list(map(sum_kernel, ir.exclusive_operands(program)))
    launches, printed = _launches_by_chip(program, target, settings), []
    for chip in target.chips:
        source = dialect(chip).file([launch.kernel.source for launch in launches[chip]], sums)
        printed.append(PrintedKernel(f"{program.symbol}.{chip.arch}.cu", "device", source))
    tables = print_tables(program, launches, target.ptx_chip, launches[chip][-1].kernel.limit)
    return [*printed, PrintedKernel(f"{program.symbol}.c", "host", tables)]


def _launches_by_chip(program: ir.Program, target: CudaTarget, settings: Settings) -> dict[Chip, list[Launch]]:
    """Without dots or adds to memory, chips differ only in their shared memory, and one search serves all that fit."""
    differs = any(isinstance(node, ir.Dot | ir.Atomic) for node in ir.walk(program))
    differs |= any(each.mode.adds for each in program.operands)
    found: dict[Chip, list[Launch]] = {}
    last: list[Launch] = []
    for chip in sorted(target.chips, key=lambda chip: -chip.shared_bytes):
        if differs or not last or any(each.kernel.entry.shared_bytes > chip.shared_bytes for each in last):
            last = _launches(program, machine(target, chip, settings), chip, settings)
        found[chip] = last
    return {chip: found[chip] for chip in target.chips}


def _launches(program: ir.Program, gpu: Machine, chip: Chip, settings: Settings) -> list[Launch]:
    pipelined = pipelined_launches(program, gpu, chip, settings)
    if any(launch.maps for launch in pipelined):
        # What the copy engine cannot take is padded for it, so the last kernel is left with small products.
        gpu = replace(gpu, blocking=settings.applied_to(replace(gpu.blocking, rows=64, columns=64)))
    general = [Launch(kernel) for kernel in plan(program, gpu, has_own_products=bool(pipelined))]
    return [*general[:-1], *pipelined, general[-1]]


@tilewheel.hookimpl
def explain(
    program: ir.Program, target: CudaTarget, options: Options, arguments: Mapping[str, ir.Number]
) -> Explanation:
    """For the target's newest chip."""
    chip, settings = target.chips[-1], read_settings(options)
    return explain_launch(program, _launches(program, machine(target, chip, settings), chip, settings), arguments)


def _host_file(name: str) -> str:
    return resources.files(__package__).joinpath("host", name).read_text()


def _blobs(symbol: str, source: str, chip: Chip, with_ptx: bool) -> dict[str, bytes]:
    compiled = compile_source(source, f"{symbol}.{chip.arch}.cu", chip.arch)
    codes = {False: compiled.cubin, True: compiled.ptx} if with_ptx else {False: compiled.cubin}
    return {blob_name(symbol, chip, is_ptx): compress(code, is_ptx) for is_ptx, code in codes.items()}


@functools.cache
def _helper_blobs(chip: Chip, with_ptx: bool) -> Mapping[str, bytes]:
    """Every artifact has them, and a library keeps one copy."""
    return _blobs(HELPERS, dialect(chip).file([], ["tw_clear", "tw_pad", "tw_transpose"]), chip, with_ptx)


@tilewheel.hookimpl
def lower(program: ir.Program, target: CudaTarget, options: Options) -> NativeArtifact:
    *devices, tables = printed_kernels(program, target, options)
    blobs: dict[str, bytes] = {}
    for chip, device in zip(target.chips, devices, strict=True):
        blobs |= _blobs(program.symbol, device.source, chip, with_ptx=chip == target.ptx_chip)
        blobs |= _helper_blobs(chip, with_ptx=chip == target.ptx_chip)
    flags = "-O2", f"-DTW_CUDA_MAJOR={major_version()}"
    stems = "tilewheel_cuda_driver", "tilewheel_cuda_lzma", "tilewheel_cuda"
    shared = [Source(f"{stem}.c", _host_file(f"{stem}.c"), flags) for stem in stems]
    headers = (f"{stem}.h" for stem in (*stems, "tilewheel_cuda_tables"))
    return NativeArtifact(
        (Source(tables.name, tables.source, ("-O1",)), *shared),
        {name: _host_file(name) for name in headers},
        blobs,
        ("-ldl", "-lpthread"),
    )


@tilewheel.hookimpl
def tuning_space(program: ir.Program, target: CudaTarget) -> Sequence[Options]:
    if not ir.nodes_of(program, ir.Dot):
        return [{}]
    sizes = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
    return [{}, *({"rows": rows, "columns": columns, "cluster": c} for rows, columns in sizes for c in (1, 2))]
