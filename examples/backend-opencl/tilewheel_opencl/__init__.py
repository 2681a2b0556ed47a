"""An OpenCL backend: the hooks. It uses only what `tilewheel` and `tilewheel_simt` export."""

from __future__ import annotations

import json
from importlib import resources

from tilewheel import hookimpl, ir
from tilewheel.backend import ConfigError, LaunchedArtifact, Options, PrintedKernel, Target, check_options
from tilewheel_simt import MOST_RUNS, Blocking, Kernel, Machine, plan

from tilewheel_opencl.dialect import OpenCLDialect

TARGET = Target(
    backend="opencl",
    arch="1.2",
    archs=("1.2",),
    description="any OpenCL 1.2 device with doubles",
    dtypes=ir.DTYPES,
    parallelism=256,
    accurate_depth=32768,
    # The least that OpenCL promises, less the dialect's own room for shuffles.
    limits={"threads": 256, "shared_bytes": (32 << 10) - 8 * 256, "summed_elements": 4096},
    plain_adds=MOST_RUNS,
)


@hookimpl
def name() -> str:
    return TARGET.backend


@hookimpl
def target(arch: str | None) -> Target:
    if arch not in (None, *TARGET.archs):
        raise ConfigError(f"opencl has no architecture {arch!r}", hint=f"it has {', '.join(TARGET.archs)}")
    return TARGET


@hookimpl
def printed_kernels(program: ir.Program, target: Target, options: Options) -> list[PrintedKernel]:
    check_options("opencl", options, {})
    _refuse_divergent_exchanges(program, target)
    dialect = OpenCLDialect()
    # Tile code shuffles within one subgroup, so that is the whole work-group unless the kernel asks for threads.
    most = target.limits["threads"] if ir.thread_counts(program) else ir.SUBGROUP_SIZE
    machine = Machine(
        target,
        dialect,
        target.limits["shared_bytes"],
        blocking=Blocking(threads=32),
        max_threads=most,
        row_classes=(256,),
    )
    kernels = plan(program, machine)
    launches = {
        "operands": [operand.name for operand in program.operands],
        "dims": [dim.name for dim in program.dims],
        "scalars": [scalar.name for scalar in program.scalars],
        "kernels": list(map(_describe, kernels)),
        "limit": kernels[-1].limit,
    }
    return [
        PrintedKernel("kernels.cl", "device", dialect.file([kernel.source for kernel in kernels])),
        PrintedKernel("launches.json", "host", json.dumps(launches, indent=2)),
    ]


@hookimpl
def lower(program: ir.Program, target: Target, options: Options) -> LaunchedArtifact:
    files = {printed.name: printed.source.encode() for printed in printed_kernels(program, target, options)}
    return LaunchedArtifact((resources.files(__package__) / "launcher.py").read_text("utf-8"), files)


def _refuse_divergent_exchanges(program: ir.Program, target: Target) -> None:
    """Shuffles go through barriers here, which the whole work-group must reach."""
    for node, around in ir.walk_nested(program):
        levels = [level for region in around for level in ir.levels(region)]
        if isinstance(node, ir.Subgroup) and node.op != "lane":
            count = next(level.count for level in levels if isinstance(level, ir.Threads))
            is_direct = any(isinstance(level, ir.Threads) for level in ir.levels(around[-1]))
            if not is_direct or count % ir.SUBGROUP_SIZE:
                way_out = "move it out of the branch or loop, and use a multiple of 32 threads"
                raise target.refusal("has subgroup operations only where every thread arrives", node.location, way_out)


def _describe(kernel: Kernel) -> dict[str, object]:
    return {
        "name": kernel.entry.name,
        "threads": kernel.entry.threads,
        "blocks": kernel.blocks,
        "conditions": kernel.conditions,
        "parameters": [
            vars(parameter) | {"dtype": ir.widen(parameter.dtype).numpy.name} for parameter in kernel.entry.parameters
        ],
    }
