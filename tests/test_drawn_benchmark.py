"""The drawn benchmark's command, and what its calls would launch on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import tilewheel as tw
import torch
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.explaining import explain_call
from tilewheel.compiler.lowering import Lowering
from tilewheel.jit import Traces

from benchmarks.drawn.draw import Draw
from benchmarks.drawn.families import FAMILIES

H100_MULTIPROCESSORS = 132


def drawn(*arguments):
    command = [sys.executable, "-m", "benchmarks.drawn", "cpu", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.full
def test_a_row_is_timed_in_two_spellings_and_charted(tmp_path):
    output = drawn("--family", "zero_crossings", "--eager", "--chart", tmp_path / "chart.svg")
    assert all(words in output for words in (" tiles ", " range ", " eager ", "0 of 1 are refused or wrong"))
    assert "zero_crossings" in (tmp_path / "chart.svg").read_text()


@pytest.mark.full
def test_every_family_agrees_with_its_formula():
    assert drawn("--small").count("     ok ") >= 40


def explained(family, seed):
    """What `tilewheel explain` finds for a drawn call on an H100."""
    job = FAMILIES[family](Draw(seed, "meta"))
    signature, extents, scalars = job.kernel.signature, {}, {}
    for parameter, argument in zip(signature.parameters, job.arguments, strict=False):
        if isinstance(argument, torch.Tensor):
            sizes = zip(parameter.shape, argument.shape, strict=True)
            extents |= {dim.name: size for dim, size in sizes if isinstance(dim, tw.Dim)}
        else:
            scalars[parameter.name] = argument
    (variant,) = signature.variants({})
    lowering = Lowering(Traces.bound(job.kernel)[variant], *find_target("cuda:sm_90a"), {})
    return explain_call(lowering, extents, scalars)


# Long inputs with few rows, which fill the chip only if they are split, or with tiny ones.
@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("clip_by_norm", 13),
        ("max_pool", 36),
        ("segment_max", 44),
        ("matvec", 83),
        ("group_sum", 99),
        ("linear_recurrence", 103),
        ("zero_crossings", 107),
    ],
)
def test_a_drawn_call_fills_an_h100(family, seed):
    steps = explained(family, seed)
    assert max(step.explanation.blocks for step in steps) >= H100_MULTIPROCESSORS
    assert not [remark.reason for step in steps for remark in step.remarks if "not split" in remark.reason]


@pytest.mark.parametrize("seed", [8177, 8123])
def test_many_distances_are_tiled_as_a_product_is(seed):
    found = explained("kmeans_assign", seed)[0].explanation
    assert "pairs from shared memory" in found.path and found.blocks >= H100_MULTIPROCESSORS


@pytest.mark.parametrize(
    ("family", "seed", "axis", "size"), [("rms_norm_backward", 9560, "N", 16), ("edge_scores", 8305, "F", 512)]
)
def test_neither_a_short_unaligned_row_nor_an_odd_number_of_rows_takes_a_longer_class(family, seed, axis, size):
    assert explained(family, seed)[-1].explanation.tiles[axis] == size


def test_a_small_call_has_more_threads(monkeypatch):
    def threads():
        (found,) = (step.explanation for step in explained("cross_entropy", 8270))
        return found.blocks * found.threads

    usual = threads()
    monkeypatch.delenv("TILEWHEEL_NO_SMALL_KERNELS")
    assert threads() >= 8 * usual
