"""Facts about programs, which passes and backends share."""

from tilewheel.analysis.affine import (
    Access,
    AccessKind,
    Affine,
    Paging,
    Polynomial,
    affine,
    classify,
    without_exact_casts,
)
from tilewheel.analysis.aliasing import (
    has_unordered_sums,
    in_place_pairs,
    may_repeat,
    pairs_needing_no_copy,
    refuse_shared_stores,
    separating_levels,
)
from tilewheel.analysis.carries import (
    Fold,
    Linear,
    Recurrence,
    Rescaled,
    Selection,
    classify_carries,
    is_read_on_the_way,
)
from tilewheel.analysis.cells import are_same_cells, may_interleave, set_the_same_flag, shift
from tilewheel.analysis.coverage import assigned_operands, covers, is_assigned, is_covered
from tilewheel.analysis.dependence import Dependence, Source, data_dependent, reached, scatters
from tilewheel.analysis.features import HOST_OPS, beyond_tiles, is_host_operation
from tilewheel.analysis.forms import Exponential, Scale, ShiftedSum, exponentials, scalings, shifted_sums, without_casts
from tilewheel.analysis.kinds import (
    ends_narrow,
    flag_of,
    has_any_tiles,
    is_chained,
    is_copy,
    is_count,
    is_flag,
    is_pure,
    is_thin,
    is_uniform,
)
from tilewheel.analysis.pairings import Pairing, pairings
from tilewheel.analysis.products import shared_products
from tilewheel.analysis.ranges import Interval, Ranges
from tilewheel.analysis.sums import CarriedSum, Gathering, carried_reductions, carried_sums
from tilewheel.analysis.within import LoopBounds, with_shift

__all__ = [
    "HOST_OPS",
    "Access",
    "AccessKind",
    "Affine",
    "CarriedSum",
    "Dependence",
    "Exponential",
    "Fold",
    "Gathering",
    "Interval",
    "Linear",
    "LoopBounds",
    "Paging",
    "Pairing",
    "Polynomial",
    "Ranges",
    "Recurrence",
    "Rescaled",
    "Scale",
    "Selection",
    "ShiftedSum",
    "Source",
    "affine",
    "are_same_cells",
    "assigned_operands",
    "beyond_tiles",
    "carried_reductions",
    "carried_sums",
    "classify",
    "classify_carries",
    "covers",
    "data_dependent",
    "ends_narrow",
    "exponentials",
    "flag_of",
    "has_any_tiles",
    "has_unordered_sums",
    "in_place_pairs",
    "is_assigned",
    "is_chained",
    "is_copy",
    "is_count",
    "is_covered",
    "is_flag",
    "is_host_operation",
    "is_pure",
    "is_read_on_the_way",
    "is_thin",
    "is_uniform",
    "may_interleave",
    "may_repeat",
    "pairings",
    "pairs_needing_no_copy",
    "reached",
    "refuse_shared_stores",
    "scalings",
    "scatters",
    "separating_levels",
    "set_the_same_flag",
    "shared_products",
    "shift",
    "shifted_sums",
    "with_shift",
    "without_casts",
    "without_exact_casts",
]
