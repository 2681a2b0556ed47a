"""From a `Program` to a verified `SpatialProgram`.

`prepare` and `plan` come first. `control` then drafts one sequential program in which each statement has a role,
drawing on `arithmetic` and `movement` for the tiles that it needs. `split` parts that into three kernels, and
`numbering` gives their buffers indices.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewheel.backend import ConfigError, Options
from tilewheel.ir import Mode, Number, Program

from tilewheel_tensix.chips import Settings, SpatialTarget
from tilewheel_tensix.fills import External, Fill
from tilewheel_tensix.lowering.control import draft_program
from tilewheel_tensix.lowering.plan import Plan, plans
from tilewheel_tensix.lowering.prepare import prepare
from tilewheel_tensix.lowering.split import split
from tilewheel_tensix.spatial import SpatialProgram
from tilewheel_tensix.verifier import verify
from tilewheel_tensix.verifier.limits import code_bytes


def lower_to_spatial(
    program: Program,
    target: SpatialTarget,
    options: Options | None = None,
    *,
    fills: Mapping[str, Fill] | None = None,
    scalars: Mapping[str, Number] | None = None,
) -> SpatialProgram:
    """Places a program whose extents are all fixed on a chip.

    Args:
        options: As in `[tool.tilewheel.options.tensix]`.
        fills: What operands hold in the standalone host program, by name. The default is `External`.
        scalars: The scalar arguments that it passes, by name.

    Raises:
        SpatialLowerError: If the chip cannot run the program.
    """
    settings = Settings.of(target, options or {})
    fills, scalars = fills or {}, scalars or {}
    for kind, given, known in (("operand", fills, program.operands), ("scalar", scalars, program.scalars)):
        names = [each.name for each in known]
        for name in sorted(given.keys() - names):
            raise ConfigError(f"{program.name} has no {kind} `{name}`", hint=f"it has {', '.join(names) or 'none'}")
    for name, fill in fills.items():
        if not isinstance(fill, Fill):
            raise ConfigError(f"{fill!r}, given for `{name}`, is no fill", hint="pass one such as Zeros() or Random(1)")
    prepared = prepare(program, target, settings)
    for plan in plans(prepared, target, settings):
        tried = replace(plan, narrows_tiles=not settings.exact_nans)
        spatial = _place(prepared, target, tried)
        if code_bytes(spatial) > target.code_bytes:
            spatial = min(spatial, _place(prepared, target, replace(tried, saves_code=True)), key=code_bytes)
        if spatial.l1_bytes <= target.buffer_bytes:
            break
    modes = {each.name: each.mode for each in program.operands}
    operands = tuple(
        replace(each, mode=modes.get(each.name, Mode.EXCLUSIVE), fill=fills.get(each.name, External()))
        for each in spatial.operands
    )
    arguments = tuple(replace(each, value=scalars.get(each.name)) for each in spatial.scalars)
    return verify(replace(spatial, source=program, operands=operands, scalars=arguments))


def _place(program: Program, target: SpatialTarget, plan: Plan) -> SpatialProgram:
    try:
        draft, items = draft_program(program, target, plan)
    except RecursionError:
        raise target.refusal(
            "cannot hold the code of so many steps that each need the last", program.location, "write them as a loop"
        ) from None
    kernels, buffers = split(draft, items)
    return SpatialProgram(
        source=program,
        target=target,
        columns=plan.columns,
        rows=plan.rows,
        busy_cores=plan.busy_cores,
        tile_sizes={axis.name: size for axis, size in plan.sizes.items()},
        operands=(*(draft.operands[each] for each in program.operands), *draft.lost.values()),
        scalars=tuple(draft.arguments),
        buffers=buffers,
        semaphores=2 * len(set(plan.shared.values())),
        reader=kernels["reader"],
        compute=kernels["compute"],
        writer=kernels["writer"],
        shared=draft.shared,
    )
