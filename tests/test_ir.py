"""The analyses that backends share, and the verifier's hold on passes."""

import weakref
from dataclasses import replace
from random import Random

import pytest
import tilewheel as tw
from tilewheel import analysis, ir, passes
from tilewheel.analysis.sharding import find_shardings
from tilewheel.frontend import trace
from tilewheel.testing import CASES
from tilewheel.testing.random_kernels import random_kernel


def program_of(name, **variant):
    return sequence_of(name, **variant).program


def sequence_of(name, **variant):
    kernel = next(case.kernel for case in CASES if case.kernel.__name__ == name)
    return trace(kernel, kernel.signature.variants(variant)[0])


def accesses(program, name):
    nodes = [node for node in ir.walk(program) if isinstance(node, ir.Load | ir.Store) and node.memory.name == name]
    return list(map(analysis.classify, nodes))


@pytest.mark.parametrize(
    ("kernel", "operand", "kind"),
    [
        ("transpose", "out", "tensor"),
        ("stencil", "x", "tensor"),
        ("read_pages", "pool", "paged"),
        ("sink_everywhere", "pool", "paged"),
        ("sink_everywhere", "spaced", "gathered"),
        ("resample", "x", "gathered"),
        ("diagonal", "x", "gathered"),
        ("embedding", "table", "arbitrary"),
    ],
)
def test_accesses_are_classified(kernel, operand, kind):
    assert {access.kind.value for access in accesses(program_of(kernel), operand)} == {kind}


def test_a_gather_keeps_its_run_time_coefficients():
    def text(form):
        (step,) = form.coefficients.values()
        return [part.text(lambda value: value.name) for part in (step, form.offset)], form.divisor, form.modulus

    assert [text(access.indices[0]) for access in accesses(program_of("resample"), "x")] == [
        (["stride", "offset"], 1, None),
        (["2", "offset"], 3, None),
        (["1", "offset"], 1, 5),
        (["-1", "0"], 1, None),
    ]


@pytest.mark.parametrize(
    ("kernel", "is_covered"),
    [
        *((name, True) for name in ("transpose", "nested_tiles", "total_without_grid", "cumsum_rows")),
        *((name, False) for name in ("branches", "shift_into", "scatter_rows", "stepped_ranges", "grouped_product")),
    ],
)
def test_an_output_is_cleared_unless_the_stores_cover_it(kernel, is_covered):
    program = program_of(kernel)
    assert (
        analysis.is_covered(program, next(operand for operand in program.operands if operand.name == "out"))
        is is_covered
    )


@pytest.mark.parametrize(
    ("start", "margin", "shift", "is_covered"),
    [(1, 1, 1, True), (2, 0, 2, True), (0, 2, 0, True), (1, 2, 1, False), (2, 1, 1, False), (1, 1, 0, False)],
)
def test_shifted_stores_cover_an_output(start, margin, shift, is_covered):
    M, N = tw.dims("M N")

    @tw.kernel
    def interior(x: tw.f32[M, N], out: tw.Out[tw.f32[M - 2, N - 2]]):
        for m, n in tw.grid(range(start, M - margin), tw.tiles(start, N - margin)):
            tw.padded(out)[m - shift, n - shift] = x[m, n]

    assert ("out" in analysis.assigned_operands(trace(interior, {}))) is is_covered


def test_levels_that_keep_instances_apart():
    program = program_of("ordered_sums")
    names = [
        [level.axis.name for level in analysis.separating_levels(program, memory)] for memory in program.operands[1:]
    ]
    assert names == [["n"], []]


def test_an_accumulation_is_one_dot():
    (dot,) = (node for node in ir.walk(program_of("product_nt")) if isinstance(node, ir.Dot))
    assert isinstance(dot.addend, ir.Variable)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda node: [replace(node, dtype=ir.f64)], "malformed Map"),
        (lambda node: [replace(node, axes=())], "malformed Map"),
        (lambda node: [], "used outside the loop or branch"),
    ],
)
def test_the_verifier_catches_a_faulty_pass(damage, cause):
    program = program_of("outer_difference")
    damaged = ir.rewrite(program, lambda node, _: damage(node) if getattr(node, "op", "") == "sub" else None)
    with pytest.raises(tw.KernelError, match=cause):
        ir.verify(damaged)


@pytest.mark.parametrize(
    ("kernel", "rules"),
    [
        ("product_nt", {"M": (0, "whole", 0), "K": (1, 1, "partial"), "N": ("whole", 0, 1)}),
        ("gated_product", {"M": (0, "whole", "whole", 0), "N": ("whole", 0, 0, 1)}),
        ("column_sum", {"M": (0, "partial"), "N": (1, 0)}),
        ("ordered_sums", {"M": (0, "partial", "partial"), "N": (1, 0, "partial")}),
        ("matrix_vector", {"M": (0, "whole", 0), "K": (1, 0, "partial")}),
        ("layer_norm", {"M": (0, 0, "whole", 0, 0)}),
        ("cumsum_rows", {"M": (0, 0)}),
        ("extremes", {"M": (0, 0, 0, 0, 0)}),
        ("embedding", {"N": (1, "whole", 1), "M": ("whole", 0, 0)}),
        ("window_attention", {"B": (0, 0, 0, 0)}),
        *((name, {}) for name in ("stencil", "diagonal", "tiled_variance", "nested_tiles", "tile_atomics")),
    ],
)
def test_the_dims_along_which_a_call_can_be_split(kernel, rules):
    assert {dim: tuple(rule.values()) for dim, rule in find_shardings(sequence_of(kernel)).items()} == rules


def same_results(random, program):
    changed = replace(random)
    vars(changed)["program"] = ir.verify(program)
    changed._compare(changed.expected[0], random.expected[0], "the changed program")


def test_a_widened_range_means_the_same():
    widened = 0
    for random in (random_kernel(Random(seed), largest=17) for seed in range(150)):
        for level in random.sequence.program.grid.levels if "range(B)" in random.source else ():
            if program := passes.widen_range(random.sequence.program, level, size=2):
                assert all(isinstance(each, ir.Tiles) for each in program.grid.levels)
                same_results(random, program)
                widened += 1
    assert widened >= 10


def test_a_dim_of_too_many_values_is_refused_at_once():
    with pytest.raises(tw.KernelError, match="limit of 4096 values"):
        tw.Dim("D", one_of=range(10**9))


def test_an_analysis_runs_once_for_each_program_and_keeps_none_alive():
    runs = []
    count = ir.once_for_each_program(lambda program: runs.append(program.name) or len(list(ir.walk(program))))
    program = replace(program_of("transpose"))
    emptied = replace(program, grid=replace(program.grid, body=()))
    assert count(program) == count(program) > count(emptied)
    assert len(runs) == 2
    analysis.Dependence(program)
    alive = weakref.ref(program)
    del program
    assert alive() is None


def test_copies_of_an_axis_keep_their_order():
    copies = [ir.Axis("part", 3) for _ in range(40)]
    assert ir.ordered([*copies, *copies]) == tuple(copies)
