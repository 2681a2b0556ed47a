"""The printed kernels, compiled by Tenstorrent's compiler and run on the simulator."""

import os
import runpy
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tilewheel as tw
import tilewheel_tensix as tensix
from tilewheel.testing import CASES, cases, check
from tilewheel_tensix.printing.host import MATRIX_TOLERANCE
from tilewheel_tensix.simulator.session import log_tail, simulated_chip

UNUSUAL = runpy.run_path(str(Path(__file__).with_name("unusual.py")))

# Each has ragged edges and takes more than one core. The simulator's time grows with both.
EXAMPLES = {
    "add": (tw.f32, [(70,), (70,)], {}),
    "softmax": (tw.f32, [(35, 37)], {}),
    "rms_norm": (tw.bf16, [(35, 19), (19,)], {}),
    "matmul": (tw.f32, [(35, 37), (37, 34)], {"multicast": True, "exact_dots": False}),
    "linear_gelu": (tw.bf16, [(3, 37), (37, 35), (35,)], {"multicast": False}),
    "causal_attention": (tw.bf16, [(1, 1, 35, 64)] * 3, {}),
}
PHASES = {"unit_norm": lambda d: [d.floats(3, 37)], "diffuse": lambda d: [d.floats(3, 5), 1]}


def check_example(name, examples, lowered):
    dtype, shapes, options = EXAMPLES[name]
    kernel = getattr(examples, name)
    (case,) = cases(
        kernel, name, None, ragged=lambda d: [d.floats(*shape, dtype=dtype, spread=0.5) for shape in shapes]
    )
    extents = zip(
        (str(x) for each in kernel.signature.parameters for x in each.shape or ()), sum(shapes, ()), strict=False
    )
    assert lowered(kernel, options=options, T=dtype, **dict(extents)).busy_cores > 1
    has_dot = name in ("matmul", "linear_gelu", "causal_attention")
    check(case, tw.compile(kernel, "tensix", options, simulate=True), tolerance=MATRIX_TOLERANCE if has_dot else None)


def simulated(case):
    """One case is about the matrix engine's formats."""
    return tw.compile(case.kernel, "tensix", {"exact_dots": "dot_beside_integers" not in case.name}, simulate=True)


@pytest.mark.parametrize("third", [0, *(pytest.param(third, marks=pytest.mark.full) for third in (1, 2))])
def test_kernels_match_the_interpreter(simulator, examples, lowered, subtests, third):
    """One test, so that one worker starts one simulator."""
    for name in list(EXAMPLES)[third::3]:
        with subtests.test(name):
            check_example(name, examples, lowered)
    for case in UNUSUAL["ON_SIMULATOR"][third::3]:
        with subtests.test(case.name):
            check(case, simulated(case))
    for name, arguments in list(PHASES.items())[third::3]:
        with subtests.test(name):
            case = replace(next(case for case in CASES if case.name.startswith(f"{name}-")), make=arguments)
            check(case, tw.compile(case.kernel, "tensix", simulate=True))
    with subtests.test("a bf16 NaN, in a whole tile and at an edge"):
        x = np.resize(np.array([np.nan, -np.inf, 1], tw.bf16.numpy), (33, 32))
        np.testing.assert_array_equal(tw.compile(doubled, "tensix", simulate=True)(x).astype("f"), 2 * x.astype("f"))


@tw.kernel
def doubled(x: tw.bf16[33, 32], out: tw.Out[tw.bf16[33, 32]]):
    out[:, :] = 2 * x[:, :]


@pytest.mark.parametrize(("rows", "columns"), [(1, 6), pytest.param(7, 1, marks=pytest.mark.full)])
def test_multicast_spans_the_cores_that_are_no_workers(simulator, examples, rows, columns):
    shapes, random = ((32 * rows, 32), (32, 32 * columns)), np.random.default_rng(0)
    a, b = (random.integers(0, 3, shape).astype(tw.bf16.numpy) for shape in shapes)
    options = {"multicast": True, "tiles": {"m": 32, "n": 32}}
    np.testing.assert_array_equal(tw.compile(examples.matmul, "tensix", options, simulate=True)(a, b), a @ b)


@pytest.mark.full
def test_an_f32_dot_keeps_every_bit(simulator, examples):
    a = np.float32([[1 + 2**-20, 0], [0, 3]])
    np.testing.assert_array_equal(tw.compile(examples.matmul, "tensix", simulate=True)(a, np.eye(2, dtype="f")), a)


@pytest.mark.full
@pytest.mark.parametrize("case", UNUSUAL["ON_SIMULATOR_IN_FULL"], ids=str)
def test_more_kernels_match_the_interpreter(case, simulator):
    check(case, simulated(case))


def group_members(group):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = stat.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(its_group) == group and state != "Z":
            yield stat.parent.name


def assert_gone(group):
    deadline = time.monotonic() + 30
    while list(group_members(group)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(group_members(group))


def test_a_timeout_leaves_no_process_and_writes_nothing(simulator, examples, monkeypatch):
    session, groups = tensix.Session(), []
    close = session.close
    monkeypatch.setattr(session, "close", lambda: (groups.append(session.processes[0].pid), close()))
    monkeypatch.setattr(tensix, "shared_session", lambda: session)
    monkeypatch.setenv("TILEWHEEL_TENSIX_TIMEOUT", "1")
    ones, out = np.ones(5, np.float32), np.zeros(5, np.float32)
    with pytest.raises(tensix.SimulatorError, match="add ran for more than 1 s"):
        tw.compile(examples.add, "tensix", simulate=True)(ones, ones, out)
    assert not out.any()
    assert_gone(*groups)


def test_the_simulator_ends_with_an_owner_that_is_killed(simulator, tmp_path):
    script = (
        "import os\nfrom tilewheel_tensix.simulator.session import simulated_chip\n"
        "with simulated_chip(['sleep', '300']) as (processes, log):\n"
        "    print(processes[0].pid, log.parent, flush=True)\n    os.kill(os.getpid(), 9)"
    )
    group, scratch = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert_gone(int(group))
    shutil.rmtree(scratch)


def test_a_missing_simulator_names_the_command(examples, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWHEEL_TENSIX_HOME", str(tmp_path))
    monkeypatch.setattr(tensix, "shared_session", tensix.Session)
    with pytest.raises(tw.ConfigError, match="tilewheel-tensix-setup"):
        tw.compile(examples.add, "tensix", simulate=True)(*np.ones((2, 5), np.float32))


@pytest.fixture(scope="module")
def host_program(simulator, examples, tmp_path_factory):
    """A bundle that multicasts, built with its own CMakeLists.txt against Metalium's headers and library."""
    folder = tmp_path_factory.mktemp("bundle") / "a project"
    shape = ["--set", "M=37", "K=33", "N=20", "T=bf16", "--option", "multicast=true"]
    kernel = f"{examples.__file__}:linear_gelu"
    tools = Path(sys.executable).parent
    subprocess.run([tools / "tilewheel", "print", kernel, "-t", "tensix", *shape, "--bundle", folder], check=True)
    assert "CreateSemaphore" in (folder / "host.cpp").read_text()
    prefix = simulator / "env"
    options = {"cwd": folder, "check": True, "env": os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}}
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_EXE_LINKER_FLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"]
    subprocess.run(["cmake", "-B", "build", *flags], **options)
    subprocess.run(["cmake", "--build", "build"], **options)
    return folder / "build/host"


@pytest.mark.full
def test_the_host_program_builds(host_program):
    assert os.access(host_program, os.X_OK)


@pytest.mark.full
def test_the_host_program_meets_its_golden(host_program):
    with simulated_chip([host_program]) as ((_, host), log):
        assert host.wait(600) == 0, log_tail(log)
        assert "out: 0 of 740 checked elements differ" in log.read_text(errors="replace")
