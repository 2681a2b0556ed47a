"""Turns tiles into threads, for GPU backends.

A backend describes its language with a `Dialect`, its matrix instructions with `MatrixUnit`s and its chip with a
`Machine`. `plan(program, machine)` then gives the kernels, and `dialect.file` their source. The other names are for a
backend that adds a way of its own to run a program, by subclassing `Emitter`.
"""

from tilewheel.ir import bare, printf_arguments

from tilewheel_simt.dialect.code import Code, Library, all_of, identifiers
from tilewheel_simt.dialect.spelling import C_OPERATIONS, PORTABLE_HEADER, Builtin, Dialect, Entry, Parameter, Space
from tilewheel_simt.emit.carries import Carries, dot_chain
from tilewheel_simt.emit.cells import Cells, stride_name
from tilewheel_simt.emit.control import enter, repeated, step_count, steps, versions
from tilewheel_simt.emit.dots import MatrixUnit
from tilewheel_simt.emit.emitter import Emitter
from tilewheel_simt.emit.fusion import fused
from tilewheel_simt.emit.grid import Cluster, Dealing, instances
from tilewheel_simt.emit.kernel import Kernel, assemble, declare_shared, parameters
from tilewheel_simt.emit.values import Definition, Values, fills_with_zero
from tilewheel_simt.emit.writer import Writer, round_up
from tilewheel_simt.explaining import Rehearsal, explain
from tilewheel_simt.layout.bits import (
    LANE_BITS,
    THREAD,
    Bit,
    Layout,
    Position,
    SharedTile,
    Tile,
    counted,
    gather,
    log2,
    restricted,
    spread,
    thread_position,
)
from tilewheel_simt.machine import Blocking, Machine, Unit
from tilewheel_simt.matrix.fragments import Fragment, FragmentUnit
from tilewheel_simt.matrix.registers import Arrangement, RegisterUnit, Role, swizzled
from tilewheel_simt.planning import plan, prepare
from tilewheel_simt.schedule.approximation import approximate_values
from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.plan import Plan
from tilewheel_simt.schedule.pressure import product_registers
from tilewheel_simt.schedule.search import choose_schedule
from tilewheel_simt.schedule.tiling import Product, Schedule
from tilewheel_simt.variants.cases import MOST_HELD, Case, dot_cases, turnable_loads, unpacks
from tilewheel_simt.variants.host import host_expressions
from tilewheel_simt.variants.levels import (
    MOST_RUNS,
    group_levels,
    ordered_levels,
    ragged_level,
    tile_batch,
    uneven_levels,
)
from tilewheel_simt.variants.streaming import limited, streamed
from tilewheel_simt.variants.visits import visits

__all__ = [
    "C_OPERATIONS",
    "LANE_BITS",
    "MOST_HELD",
    "MOST_RUNS",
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
    "Definition",
    "Dialect",
    "Emitter",
    "Entry",
    "Facts",
    "Fragment",
    "FragmentUnit",
    "Kernel",
    "Layout",
    "Library",
    "Machine",
    "MatrixUnit",
    "Parameter",
    "Plan",
    "Position",
    "Product",
    "RegisterUnit",
    "Rehearsal",
    "Role",
    "Schedule",
    "SharedTile",
    "Space",
    "Tile",
    "Unit",
    "Values",
    "Writer",
    "all_of",
    "approximate_values",
    "assemble",
    "bare",
    "choose_schedule",
    "counted",
    "declare_shared",
    "dot_cases",
    "dot_chain",
    "enter",
    "explain",
    "fills_with_zero",
    "fused",
    "gather",
    "group_levels",
    "host_expressions",
    "identifiers",
    "instances",
    "limited",
    "log2",
    "ordered_levels",
    "parameters",
    "plan",
    "prepare",
    "printf_arguments",
    "product_registers",
    "ragged_level",
    "repeated",
    "restricted",
    "round_up",
    "spread",
    "step_count",
    "steps",
    "streamed",
    "stride_name",
    "swizzled",
    "thread_position",
    "tile_batch",
    "turnable_loads",
    "uneven_levels",
    "unpacks",
    "versions",
    "visits",
]
