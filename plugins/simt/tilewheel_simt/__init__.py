"""Turns tiles into threads, for GPU backends.

A backend describes its language with a `Dialect`, its matrix instructions with `MatrixUnit`s and its chip with a
`Machine`. `plan(program, machine)` then gives the kernels, and `dialect.file` their source. The other names are for a
backend that adds a way of its own to run a program, by subclassing `Emitter`.
"""

from tilewheel_simt.cases import Case, dot_cases, turnable_loads
from tilewheel_simt.cells import Cells
from tilewheel_simt.code import Code, Library, all_of, bare, identifiers, printf_arguments
from tilewheel_simt.control import Carries, dot_chain, enter, repeated, step_count, steps, versions
from tilewheel_simt.dialect import C_OPERATIONS, PORTABLE_HEADER, Builtin, Dialect, Entry, Parameter, Space
from tilewheel_simt.emitter import Emitter, Home
from tilewheel_simt.facts import Facts
from tilewheel_simt.fragment_units import Fragment, FragmentUnit
from tilewheel_simt.fusion import fused
from tilewheel_simt.grid import Cluster, Dealing, instances, ordered_levels, uneven_levels
from tilewheel_simt.host import host_expressions
from tilewheel_simt.kernel import Kernel, assemble, declare_shared, parameters
from tilewheel_simt.layout import (
    THREAD,
    Bit,
    Layout,
    Position,
    SharedTile,
    Tile,
    counted,
    gather,
    log2,
    spread,
    thread_position,
)
from tilewheel_simt.machine import Blocking, Machine
from tilewheel_simt.memory import fills_with_zero
from tilewheel_simt.passes import is_chained, is_copy
from tilewheel_simt.planning import limited, plan, prepare, streamed
from tilewheel_simt.register_units import Arrangement, RegisterUnit, Role, swizzled
from tilewheel_simt.regridding import group_levels, lift_loop, ragged_level, tile_batch
from tilewheel_simt.rounding import rough_values
from tilewheel_simt.scheduling import Schedule, schedule
from tilewheel_simt.units import MatrixUnit, Product
from tilewheel_simt.writer import Writer

__all__ = [
    "C_OPERATIONS",
    "PORTABLE_HEADER",
    "THREAD",
    "Arrangement",
    "Bit",
    "Blocking",
    "Builtin",
    "Carries",
    "Case",
    "Cells",
    "Cluster",
    "Code",
    "Dealing",
    "Dialect",
    "Emitter",
    "Entry",
    "Facts",
    "Fragment",
    "FragmentUnit",
    "Home",
    "Kernel",
    "Layout",
    "Library",
    "Machine",
    "MatrixUnit",
    "Parameter",
    "Position",
    "Product",
    "RegisterUnit",
    "Role",
    "Schedule",
    "SharedTile",
    "Space",
    "Tile",
    "Writer",
    "all_of",
    "assemble",
    "bare",
    "counted",
    "declare_shared",
    "dot_cases",
    "dot_chain",
    "enter",
    "fills_with_zero",
    "fused",
    "gather",
    "group_levels",
    "host_expressions",
    "identifiers",
    "instances",
    "is_chained",
    "is_copy",
    "lift_loop",
    "limited",
    "log2",
    "ordered_levels",
    "parameters",
    "plan",
    "prepare",
    "printf_arguments",
    "ragged_level",
    "repeated",
    "rough_values",
    "schedule",
    "spread",
    "step_count",
    "steps",
    "streamed",
    "swizzled",
    "thread_position",
    "tile_batch",
    "turnable_loads",
    "uneven_levels",
    "versions",
]
