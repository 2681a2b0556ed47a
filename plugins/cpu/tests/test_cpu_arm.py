"""`cpu:neon` on Arm Linux under qemu, which shows values and nothing of speed or memory ordering."""

import re
import shutil

import pytest
from tilewheel.testing import CASES, GRADIENT_CASES
from tilewheel.testing.packages import build_package

from devtools import arm

pytestmark = pytest.mark.skipif(not arm.CAN_EMULATE, reason="the emulator and cross compiler are for x86-64 Linux")

PLAIN, WITH_BYTE_DOT, WITH_BOTH_DOTS = "cortex-a53", "neoverse-n1", "max,sve=off,sme=off,pauth=off"

KERNELS = """\
from tilewheel import *

M, N, K = dims("M N K")
Float, Byte = one_of(bf16, f32), one_of(i8, u8)

@kernel
def floats(a: Float[M, K], b: Float[K, N], out: Out[f32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[m, :] @ b[:, n]

@kernel
def integers(a: i8[M, K], b: Byte[K, N], out: Out[i32[M, N]]):
    for m, n in grid(tiles(M), tiles(N)):
        out[m, n] = a[m, :].to(i32) @ b[:, n].to(i32)
"""

USE = """\
import numpy as np
from ml_dtypes import bfloat16
from sample.kernels import floats, integers

random = np.random.default_rng(0)
for m, n, k in (15, 29, 64), (7, 16, 37), (2, 9, 70):
    a, b = random.integers(-128, 128, (m, k)), random.integers(-128, 128, (k, n))
    for left, right in ("f4", "f4"), (bfloat16, bfloat16), ("i1", "i1"), ("i1", "u1"):
        function, x, y = integers if left == "i1" else floats, a.astype(left), b.astype(right)
        assert (function(x, y) == x.astype(int) @ y.astype(int)).all(), (m, n, k, left, right)
tiny = np.full((8, 8), 2.0**-130).astype(bfloat16)
print("flushed" if floats(tiny, np.ones_like(tiny))[0, 0] == 0 else "kept")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A wheel that is built for Arm from here, which takes much less time than an emulated build."""
    cross = {"CC": arm.compiler(), "CFLAGS": "-O1", "_PYTHON_HOST_PLATFORM": "linux-aarch64"}
    return str(build_package(tmp_path_factory.mktemp("arm"), "sample", KERNELS, "cpu", **cross).site)


def test_one_wheel_runs_with_the_dot_instructions_and_without(site):
    # Only BFDOT takes a subnormal input as zero.
    assert arm.python(WITH_BOTH_DOTS, "-c", USE, PYTHONPATH=site) == "flushed\n"
    assert arm.python(PLAIN, "-c", USE, PYTHONPATH=site) == "kept\n"


@pytest.mark.full
def test_the_byte_instruction_is_chosen_apart_from_the_bf16_one(site, tmp_path):
    log = tmp_path / "translated"
    assert (
        arm.python(WITH_BYTE_DOT, "-c", USE, PYTHONPATH=site, QEMU_LOG="in_asm", QEMU_LOG_FILENAME=str(log)) == "kept\n"
    )
    assert re.search(r"\bsdot\b", log.read_text())


def passed(processor, *arguments):
    summary = arm.python(processor, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments).splitlines()[-1]
    return int(re.search(r"(\d+) passed", summary)[1])


SUITE = ("--pyargs", "tilewheel.testing.test_conformance", "--backend", "cpu:neon")


@pytest.mark.full
def test_the_conformance_suite():
    assert passed(WITH_BOTH_DOTS, *SUITE) == len(CASES) + len(GRADIENT_CASES)


@pytest.mark.full
def test_the_products_of_the_conformance_suite_with_no_dot_instruction():
    assert passed(PLAIN, *SUITE, "-k", "product") == sum("product" in str(case) for case in (*CASES, *GRADIENT_CASES))


@pytest.mark.full
def test_dots_of_every_pair_of_byte_types():
    tests = "plugins/cpu/tests/test_cpu_fast_paths.py::test_dots_of_bytes_are_exact"
    assert passed(WITH_BOTH_DOTS, tests, "-k", "neon and (CC or FF)") == 8


@pytest.mark.full
def test_the_quickstart_builds_a_wheel_on_arm_that_runs_alone(tmp_path):
    arm.python(PLAIN, "-c", "from tilewheel.cli import main; main(['init', 'mypkg'])", cwd=tmp_path)
    arm.python(PLAIN, "-c", "import tilewheel.build; tilewheel.build.build_wheel('dist')", cwd=tmp_path / "mypkg")
    (wheel,) = tmp_path.glob("mypkg/dist/*-abi3-*linux*_aarch64.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    use = "import numpy as np, mypkg; print(mypkg.softmax(np.zeros((1, 4), 'f')).tolist())"
    assert arm.python(PLAIN, "-c", use, PYTHONPATH=str(tmp_path / "site")) == "[[0.25, 0.25, 0.25, 0.25]]\n"
