"""The CPU backend: C with vector types, built for each instruction set and run on a pool of threads."""

from __future__ import annotations

from tilewheel import hookimpl
from tilewheel.backend import Artifact, Explanation, Options, PrintedKernel
from tilewheel.ir import Program

from tilewheel_cpu.artifact import make_artifact
from tilewheel_cpu.emit.printing import print_plan
from tilewheel_cpu.explaining import explain_plan
from tilewheel_cpu.native import native_arch
from tilewheel_cpu.options import read_options
from tilewheel_cpu.schedule.planning import make_plan
from tilewheel_cpu.schedule.tiles import Priority, find_limits
from tilewheel_cpu.targets import CpuTarget, find_target


@hookimpl
def name() -> str:
    return "cpu"


@hookimpl
def target(arch: str | None) -> CpuTarget:
    return find_target(arch)


@hookimpl
def native_archs() -> list[str]:
    return [native_arch()]


@hookimpl
def printed_kernels(program: Program, target: CpuTarget, options: Options) -> list[PrintedKernel]:
    return [PrintedKernel(f"{program.symbol}.c", "kernel", print_plan(make_plan(program), read_options(options)))]


@hookimpl
def tuning_space(program: Program, target: CpuTarget) -> list[Options]:
    """A quarter, half and twice the usual size of each open tile in turn, and a single thread."""
    sizes = {
        (axis.name, size): None
        for axis, limits in find_limits(make_plan(program)).items()
        for size in (limits.most // 4, limits.most // 2, limits.most * 2)
        if axis.size is None and limits.priority is not Priority.BATCH
    }
    return [*({"tiles": {name: size}} for name, size in sizes), {"threads": 1}]


@hookimpl
def lower(program: Program, target: CpuTarget, options: Options) -> Artifact:
    plan, settings = make_plan(program), read_options(options)
    return make_artifact(plan, print_plan(plan, settings), target, settings)


@hookimpl
def explain(program: Program) -> Explanation:
    return explain_plan(make_plan(program))
