"""Passes: named functions from IR to IR. The core runs some for every target, and backends list others among theirs."""

from tilewheel.passes.across.folds import expand_totals, total_as_take
from tilewheel.passes.batch import batch_sums
from tilewheel.passes.compensate import (
    PLAIN_ADDS,
    add_exactly,
    carry_sums_in_f64,
    compensate_carries,
    compensate_running_sums,
    has_few_steps,
    loop_long_sums,
    most_steps,
    rounding_residue,
)
from tilewheel.passes.conversions import narrow_comparisons, narrow_divisions, skip_round_trips
from tilewheel.passes.copies import copy_carries
from tilewheel.passes.dot_sums import chain_dot_loops, join_dot_scales, separate_addends
from tilewheel.passes.expand import (
    dot_as_sum,
    expand_arg_reductions,
    expand_operations,
    expand_scaled_dots,
    place_of_extreme,
)
from tilewheel.passes.find_dots import find_dots
from tilewheel.passes.flatten import CHANNELS, flatten_channels, unroll_read_channels
from tilewheel.passes.hoist import hoist_dot_scales, hoist_dot_sides, hoist_invariants, invariant_nodes, load_early
from tilewheel.passes.lift import lift_loop
from tilewheel.passes.limbs import split_wide_integers
from tilewheel.passes.merge_axes import MergedAxes, merge_last_axes
from tilewheel.passes.pair_up import FEWEST_PAIRED_TILES, LEAST_PAIRED_DEPTH, PAIRED_TILE, SHORTEST_PAIRED_SIDE, pair_up
from tilewheel.passes.powers import refine_powers
from tilewheel.passes.privatise import Privatised, privatise_scatter
from tilewheel.passes.runner import observing, run_passes
from tilewheel.passes.scalarize import as_range, unroll_axis, unroll_components
from tilewheel.passes.simplify import hoist_uniform, remove_dead_code, simplify
from tilewheel.passes.sink import sink_adds
from tilewheel.passes.stream import longest_held, stream_axes, tile_shapes, unbounded_axes
from tilewheel.passes.sweep import sweep_exponentials
from tilewheel.passes.thin_dots import reduce_thin_dots
from tilewheel.passes.unroll import unroll_short_loops
from tilewheel.passes.vectorize import tile_strided_loops, vectorize_loops
from tilewheel.passes.widen import predicate_range, widen_range, widen_ranges

__all__ = [
    "CHANNELS",
    "FEWEST_PAIRED_TILES",
    "LEAST_PAIRED_DEPTH",
    "PAIRED_TILE",
    "PLAIN_ADDS",
    "SHORTEST_PAIRED_SIDE",
    "MergedAxes",
    "Privatised",
    "add_exactly",
    "as_range",
    "batch_sums",
    "carry_sums_in_f64",
    "chain_dot_loops",
    "compensate_carries",
    "compensate_running_sums",
    "copy_carries",
    "dot_as_sum",
    "expand_arg_reductions",
    "expand_operations",
    "expand_scaled_dots",
    "expand_totals",
    "find_dots",
    "flatten_channels",
    "has_few_steps",
    "hoist_dot_scales",
    "hoist_dot_sides",
    "hoist_invariants",
    "hoist_uniform",
    "invariant_nodes",
    "join_dot_scales",
    "lift_loop",
    "load_early",
    "longest_held",
    "loop_long_sums",
    "merge_last_axes",
    "most_steps",
    "narrow_comparisons",
    "narrow_divisions",
    "observing",
    "pair_up",
    "place_of_extreme",
    "predicate_range",
    "privatise_scatter",
    "reduce_thin_dots",
    "refine_powers",
    "remove_dead_code",
    "rounding_residue",
    "run_passes",
    "separate_addends",
    "simplify",
    "sink_adds",
    "skip_round_trips",
    "split_wide_integers",
    "stream_axes",
    "sweep_exponentials",
    "tile_shapes",
    "tile_strided_loops",
    "total_as_take",
    "unbounded_axes",
    "unroll_axis",
    "unroll_components",
    "unroll_read_channels",
    "unroll_short_loops",
    "vectorize_loops",
    "widen_range",
    "widen_ranges",
]
