"""The Metal backend: prints Metal Shading Language through the SIMT layer."""

from __future__ import annotations

import json
import platform
from collections.abc import Mapping, Sequence
from importlib import resources

import tilewheel
from tilewheel import ir
from tilewheel.backend import Explanation, LaunchedArtifact, Options, PrintedKernel, Simulator, Template
from tilewheel_simt import explain

from tilewheel_msl import launcher, metallib
from tilewheel_msl.bindings import check_buffers, manifest
from tilewheel_msl.chip import MslTarget, find_target, fitted, machine
from tilewheel_msl.simulator import simulate
from tilewheel_msl.template import TEMPLATE


@tilewheel.hookimpl
def name() -> str:
    return "msl"


@tilewheel.hookimpl
def target(arch: str | None) -> MslTarget:
    return find_target(arch)


@tilewheel.hookimpl
def native_archs() -> list[str]:
    return [find_target(None).arch] * ((platform.system(), platform.machine()) == ("Darwin", "arm64"))


@tilewheel.hookimpl
def printed_kernels(program: ir.Program, target: MslTarget, options: Options) -> list[PrintedKernel]:
    """The kernels, then the manifest from which the launcher picks one and binds its arguments."""
    gpu = machine(program, target, options)
    kernels = fitted(program, gpu)
    for kernel in kernels:
        check_buffers(program, kernel.entry, target)
    return [
        PrintedKernel(f"{program.symbol}.metal", "device", gpu.dialect.file([kernel.source for kernel in kernels])),
        PrintedKernel(f"{program.symbol}.json", "host", json.dumps(manifest(program, kernels), indent=2) + "\n"),
    ]


@tilewheel.hookimpl
def lower(program: ir.Program, target: MslTarget, options: Options) -> LaunchedArtifact:
    device, host = printed_kernels(program, target, options)
    files = {launcher.SOURCE: device.source.encode(), launcher.MANIFEST: host.source.encode()}
    if metallib.has_compiler():
        files[launcher.LIBRARY] = metallib.compile_source(device, json.loads(host.source)["prints"])
    return LaunchedArtifact(resources.files(__package__).joinpath("launcher.py").read_text(), files)


@tilewheel.hookimpl(specname="explain")
def explain_launch(
    program: ir.Program, target: MslTarget, options: Options, arguments: Mapping[str, ir.Number]
) -> Explanation:
    return explain(program, fitted(program, machine(program, target, options)), arguments)


@tilewheel.hookimpl(specname="simulator")
def find_simulator(target: MslTarget) -> Simulator:
    return simulate


@tilewheel.hookimpl(specname="template")
def find_template(target: MslTarget) -> Template:
    return TEMPLATE


@tilewheel.hookimpl
def tuning_space(program: ir.Program, target: MslTarget) -> Sequence[Options]:
    if not ir.nodes_of(program, ir.Dot):
        return [{}]
    sizes = ((64, 32), (32, 64), (32, 32))
    return [{}, *({"rows": rows, "columns": columns, "depth": depth} for rows, columns in sizes for depth in (16, 32))]
