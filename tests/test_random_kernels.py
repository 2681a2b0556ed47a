"""The random kernels themselves: they are valid, cover the language, find faults and shrink."""

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_cpu
from hypothesis import HealthCheck, find, settings
from tilewheel import analysis, ir
from tilewheel.testing import CASES, Place, fuzz
from tilewheel.testing.features import read_refusals
from tilewheel.testing.random_kernels import Recipe, random_kernel, random_kernels
from tilewheel.testing.shrinking import shrink
from tilewheel.testing.trials import Outcome, Trial, Worker, try_on

FEATURES = Path(__file__).parents[1] / "docs/features.md"
CPU = Place("cpu:generic")


def test_they_cover_the_language():
    kernels = [random_kernel(Random(seed)) for seed in range(4000)]
    text = "\n".join(each.source for each in kernels)
    named = [name for name, op in ir.OPS.items() if op.doc] + [f"atomic_{name}" for name in ir.ATOMICS]
    named += [*ir.REDUCTIONS, "cumsum", "bitcast", "dot", "dot_scaled", "padded", "paged", "source", "sink", "fence"]
    named += ["shuffle", "shuffle_xor", "shuffle_up", "shuffle_down", "ballot", "len", "one_of", "shared", "indices"]
    named += ["at", "scan", "sort", "argsort", "topk", "random_bits", "reversed", "Batch"]
    assert all(word in text for word in ("break", "continue", "return", "Literal[", "| None", "at_most="))
    assert [name for name in named if f"{name}(" not in text] == []
    assert {operand.dtype for each in kernels for operand in each.operands} == set(ir.DTYPES)
    assert {0, 1, 13, 33, 65, 129, 256, 4097} <= {extent for each in kernels for extent in each.extents.values()}
    tagged = {feature for each in kernels for feature in each.features}
    by_text = {"64-bit integers", "8-bit floats", "f64", "bit counts", "conversions", "elementwise", "literals"}
    assert {case.feature for case in CASES} - tagged == by_text | {"run-time coefficients", "short tiles"}


@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.full) for start in range(60, 1200, 60))])
def test_the_interpreter_agrees_with_itself(start):
    for seed in range(start, start + 60):
        assert random_kernel(Random(seed)).expected


def test_a_result_that_is_slightly_off_fails():
    kernel = next(k for seed in range(99) if "online softmax" in (k := random_kernel(Random(seed))).features)

    def skewed(loaded):
        return lambda **arguments: (result := tw.interpret(loaded)(**arguments)) * np.asarray(1.05, result.dtype)

    kernel.check(tw.interpret)
    with pytest.raises(AssertionError, match="from the backend is wrong"):
        kernel.check(skewed)


@pytest.mark.full
def test_the_strategy_shrinks():
    quiet = settings(database=None, max_examples=5000, suppress_health_check=list(HealthCheck))

    def has_tanh(kernel):
        """Not in a product or in phases, whose lines cannot go one at a time."""
        return "tanh(" in kernel.source and " @ " not in kernel.source and kernel.source.count("grid(") == 1

    def is_least(kernel):
        lines = kernel.source.partition("@kernel\n")[2].splitlines()
        return len(lines) <= 4 and max(kernel.extents.values(), default=0) <= 3

    # Some starts end at a reduction that cannot go alone, and a seed's start changes with the modules that are loaded.
    assert any(is_least(find(random_kernels(), has_tanh, settings=quiet, random=Random(seed))) for seed in range(4))


def with_faulty_pass(change):
    """Makes the CPU backend plan a program in which `change` has rewritten some nodes."""

    def plant(patch, make_plan=tilewheel_cpu.make_plan):
        def faulty(program, *rest):
            return make_plan(ir.rewrite(program, lambda node, _: change(node)), *rest)

        patch.setattr(tilewheel_cpu, "make_plan", faulty)

    return plant


def lose_the_fill(node):
    return [replace(node, fill=None)] if isinstance(node, ir.Load) and node.fill else None


def lose_the_diagonal(node):
    is_mask = isinstance(node, ir.Map) and node.op == "le" and len(node.axes) == 2
    return [replace(node, op="lt")] if is_mask and all(map(analysis.affine, node.args)) else None


def count_dead_lanes(patch, print_plan=tilewheel_cpu.print_plan):
    header = '#include "tw_cpu_kernel.h"\n'
    unmasked = f"{header}#undef LIVE\n#define LIVE(T, x, identity) (x)\n"
    patch.setattr(tilewheel_cpu, "print_plan", lambda *arguments: print_plan(*arguments).replace(header, unmasked))


PLANTED = {
    "a padded load gives 0": (with_faulty_pass(lose_the_fill), "padded"),
    "a mask drops its diagonal": (with_faulty_pass(lose_the_diagonal), "chained dots"),
    "lanes past a short tile count": (count_dead_lanes, "reductions"),
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.sample(3)
def test_it_finds_a_fault_planted_in_a_backend(fault, monkeypatch):
    """To save time, only kernels with the feature at fault are compiled."""
    plant, feature = PLANTED[fault]
    trials = (Trial(kernel, {}) for seed in range(300) if feature in (kernel := random_kernel(Random(seed))).features)
    with monkeypatch.context() as patch:
        plant(patch)
        guilty = next(trial for trial in trials if try_on(CPU, [trial])[0].kind == "wrong")
    assert try_on(CPU, [guilty]) == [Outcome("passed")]


def test_a_seeds_kernel_shrinks():
    seed, first = next(
        (s, k) for s in range(99) if len((k := random_kernel(Random(s))).source) > 800 and "@" in k.source
    )
    last = shrink(Recipe(), seed, lambda kernel: " @ " in kernel.source, 400)
    assert " @ " in last.source and len(last.source) < len(first.source) / 2


class Fatal:
    """An option that does this to the process that receives it."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(("call", "kind"), [((os._exit, (9,)), "crash"), ((time.sleep, (999,)), "hang")])
def test_a_crash_or_a_hang_is_one_kernels_failure(call, kind):
    kernel = random_kernel(Random(2))
    trials = [Trial(kernel, {"tile": Fatal(*call)}), Trial(kernel, {})][: 1 + (kind == "crash")]
    with contextlib.closing(Worker(300 if kind == "crash" else 0.5)) as worker:
        (outcomes,) = worker.run([CPU], trials)
    assert outcomes[0].kind == kind and outcomes[1:] == [Outcome("passed")] * (kind == "crash")


@pytest.mark.full
def test_the_command_counts(capsys):
    words = ["cpu:generic", "--seeds", "3:11", "--batch", "4", "--jobs", "2", "--feature-table", str(FEATURES)]
    assert fuzz.main(words) == 0
    assert "cpu:generic, seeds 3:11: 8 passed, 0 refused, 0 failed" in capsys.readouterr().out


@pytest.mark.full
def test_the_command_shrinks_a_failure(capsys):
    assert fuzz.main(["cpu:generic", "--seeds", "1", "--options", '{"tile": 0}', "--shrink", "30"]) == 1
    first, shrunk = capsys.readouterr().out.partition("features that passed")[0].split("SHRUNK on cpu:generic, seed 1")
    assert "option `tile` is 0" in shrunk and len(shrunk.partition("@kernel")[2]) < len(first.partition("@kernel")[2])


def test_only_a_listed_refusal_is_allowed():
    campaign = fuzz.Campaign([], Recipe(), [{}], read_refusals(FEATURES))
    refusal = Outcome("refused", "has no threads")
    assert campaign.judged(Place("dm:rngd"), refusal) == Outcome("refused", "threads")
    assert campaign.judged(CPU, refusal).verdict == "failed"
