"""What goes into a wheel: the TCL, how to pass it its arguments, the launcher, and on request the binary."""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

from tilewheel.backend import LaunchedArtifact

from tilewheel_dm import checks
from tilewheel_dm.chip import Settings
from tilewheel_dm.graph import Argument, Tensor
from tilewheel_dm.lowering import OVERRUN
from tilewheel_dm.plan import Plan
from tilewheel_dm.printing import print_tcl
from tilewheel_dm.vendor.compiler import compile_edf
from tilewheel_dm.vendor.hints import hinted_tcl


def source(plan: Plan, settings: Settings) -> str:
    return hinted_tcl(plan) if settings.hints else print_tcl(plan)


def artifact(plan: Plan, settings: Settings) -> LaunchedArtifact:
    tcl = source(plan, settings)
    files = {"kernel.tc": tcl.encode(), "interface.json": json.dumps(_interface(plan, settings)).encode()}
    if settings.edf and plan.returns:
        files["kernel.edf"] = compile_edf(tcl, plan.graph.program)
    return LaunchedArtifact(resources.files(__package__).joinpath("launcher.py").read_text("utf-8"), files)


def _interface(plan: Plan, settings: Settings) -> dict[str, Any]:
    """What launcher.py reads."""
    program = plan.graph.program

    def form(name: str, declared: Tensor, whole: Tensor) -> dict[str, Any]:
        """The operand is padded to `whole` and reshaped to `shape`; a layout transposes and pads it again."""
        layout = plan.layouts.get(declared)
        return {
            "name": name,
            "dtype": declared.dtype.name,
            "limit": whole.op.limit if isinstance(whole.op, Argument) else None,
            "whole": whole.shape,
            "shape": declared.shape,
            "order": layout and [declared.dims.index(dim) for dim in layout.dims],
            "sizes": layout and layout.sizes,
        }

    def scalar(name: str, dtype: str) -> dict[str, Any]:
        return {"dtype": dtype, **({"fixed": settings.scalars[name]} if name in settings.scalars else {})}

    given = [(whole.op.name, each, whole) for each, whole in plan.parameters.items() if isinstance(whole.op, Argument)]
    return {
        "name": program.name,
        "scalars": {each.name: scalar(each.name, each.dtype.numpy.name) for each in program.scalars},
        "parameters": [form(*each) for each in given],
        "results": [{"name": name, "whole": plan.graph.results[name].shape} for name in plan.returns],
        "overrun": OVERRUN,
        "checks": list(map(checks.describe, plan.graph.checks)),
    }
