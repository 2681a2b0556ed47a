"""A plan: a schedule, and all that follows from it. Printing reads it and changes none of it."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

from tilewheel import analysis, ir
from tilewheel.analysis import Gathering, carried_reductions
from tilewheel.ir import Map, Value

from tilewheel_simt.schedule.approximation import approximate_values, exponents
from tilewheel_simt.schedule.facts import Facts
from tilewheel_simt.schedule.margins import Margins, find_margins
from tilewheel_simt.schedule.placement import Placement
from tilewheel_simt.schedule.sums import long_products, long_sums, rescaled_shares
from tilewheel_simt.schedule.tiling import Schedule
from tilewheel_simt.variants.cases import AccessNode, main_accesses


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    placement: Placement
    facts: Facts
    users: Mapping[Value, list[ir.Node]]
    region: Mapping[ir.Node, tuple[ir.Region, ...]]
    """The innermost region of each node and variable, if it has one."""
    approximate: Set[Value]
    spellings: Mapping[Value, str]
    """Where the dialect has a more fitting key than the name of the operation."""
    reductions: Mapping[ir.Reduce, Gathering]
    shares: Mapping[ir.Reduce, ir.Carry]
    """The reductions whose threads meet only when that carry's loop ends."""
    long_sums: Set[ir.Carry]
    long_products: Set[ir.Carry]
    main_accesses: Set[AccessNode]
    siblings: Mapping[ir.Fold, list[ir.Fold]]
    margins: Margins | None
    walking: Set[analysis.Source]
    """What changes from one step of a loop to the next."""
    scatters: Mapping[ir.Store, list[Value]]

    @staticmethod
    def of(schedule: Schedule) -> Plan:
        program, machine = schedule.program, schedule.machine
        region: dict[ir.Node, tuple[ir.Region, ...]] = {}
        for node, around in ir.walk_nested(program):
            region |= dict.fromkeys((node, *ir.results(node)), around[-1:])
            region |= dict.fromkeys(ir.bound_inside(node), (node,)) if isinstance(node, ir.Loop) else {}
        is_quick = bool(machine.dialect.approximate_operations) and not machine.exact_math
        approximate = approximate_values(program) if is_quick else set()
        has_tanh = any(node.op == "tanh" for node in ir.nodes_of(program, Map))
        absolute = exponents(program) if is_quick and has_tanh else set()
        spellings: dict[Value, str] = dict.fromkeys(analysis.shared_products(program), "rounded_mul")
        wide = {node.args for node in ir.nodes_of(program, Map) if node.op == "mulhi"}
        for node in ir.nodes_of(program, Map):
            if node.op == "mul" and node.args in wide:
                spellings[node] = "mul_beside_mulhi"
            if node.dtype is not ir.f32:
                continue
            if node.op == "tanh" and node not in approximate and node in absolute:
                spellings[node] = "tanh_of_exponent"
                approximate.add(node)
            elif node.op == "div" and node.args[1].axes != node.axes:
                spellings[node] = "div_by_common" if node in approximate else "exact_div_by_common"
        placement = Placement(schedule)
        sums = (
            carried_reductions(program),
            rescaled_shares(program, placement),
            long_sums(program),
            long_products(program),
        )
        found = approximate, spellings, *sums, set(main_accesses(program))
        facts, siblings = Facts(schedule), ir.fold_siblings(program)
        loops = (node.over for node in ir.nodes_of(program, ir.Loop) if isinstance(node.over, ir.Tiles | ir.Range))
        walking = analysis.Dependence(program).on(map(ir.level_variable, loops))
        moving = find_margins(facts), walking, analysis.scatters(program)
        return Plan(schedule, placement, facts, ir.users(program), region, *found, siblings, *moving)
