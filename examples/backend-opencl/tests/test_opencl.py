import subprocess
import sys
from pathlib import Path

import pytest
import tilewheel as tw
from tilewheel.testing import CASES

BY_NAME = {case.name: case for case in CASES}


SAMPLE = "layer_norm-ragged or product_nt-ragged or float_atomics or shuffles-f32 or saturating_tanh"


@pytest.mark.parametrize("chosen", [SAMPLE, pytest.param("", marks=pytest.mark.full)], ids=["sample", "all"])
def test_the_conformance_suite(tmp_path, chosen):
    """In a process of its own: PoCL finds no device in one that has run the other tests."""
    suite = ["pytest", "-q", "--pyargs", "tilewheel.testing", "--backend", "opencl", "-k", chosen]
    suite += ["--backend-refusals", str(Path(__file__).parents[3] / "docs/features.md")]
    done = subprocess.run([sys.executable, "-m", *suite], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_a_shuffle_in_a_branch_is_refused():
    with pytest.raises(tw.LowerError, match=r"(?s)only where every thread arrives.*shuffle_xor"):
        tw.printed_kernels(BY_NAME["subgroup_sum-ragged"].kernel, "opencl")


def test_pip_builds_a_package_with_it(tmp_path):
    def python(*arguments, cwd=tmp_path):
        return subprocess.run(
            [sys.executable, *arguments], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    python("-m", "tilewheel", "init", "mypkg", "--target", "opencl")
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", "./mypkg")
    script = "import sys, numpy; sys.modules['tilewheel'] = None; import mypkg\n"
    script += "print(mypkg.softmax(numpy.ones((1, 4), 'f')))"
    assert python("-c", script, cwd=tmp_path / "site") == "[[0.25 0.25 0.25 0.25]]\n"


def test_small_instances_and_long_sums():
    script = f"""
import os, runpy, numpy, tilewheel as tw
from tilewheel.testing import check
simt = runpy.run_path({str(Path(__file__).parents[3] / "plugins/simt/tests/simt_cases.py")!r})
for case in simt["MAPPED"]:
    if case.name in ("collatz-ragged", "segment_shares-2", "positive_totals-203", "spans-hubs", "peeled-transposed 24"):
        check(case, tw.compile(case.kernel, "opencl"))
for name in ("carried_tiles", "any_order", "grid_order"):
    summing = tw.compile(simt[name], "opencl")
    simt["check_tenths"](simt[name], lambda rows: summing(numpy.full((rows, 4), 0.1, "f")).flat[-1], 1 << 20)
simt["check_popular_cells"](lambda each: tw.compile(each, "opencl"), False)
os.environ["TILEWHEEL_SPLIT_ALWAYS"] = "1"
simt["check_grouped_rows"](lambda each: tw.compile(each, "opencl"), 700, 44)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_derived_gradients():
    script = """
import tilewheel as tw
from tilewheel.testing import GRADIENT_CASES, check_gradients
check_gradients(GRADIENT_CASES[0], lambda each: tw.compile(each, "opencl"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
