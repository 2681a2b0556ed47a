"""`tilewheel check`, `bench`, `tune`, `inspect` and `export`, the CMake function and the conformance suite."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from tilewheel.cli import main

CHECKOUT = Path(__file__).parents[2]
SHAPES = '[tool.tilewheel.shapes]\nscale = [{ N = 50000, T = "f32" }]'
RACE = """
@kernel
def halves(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n // 2] = x[n]
"""

# A backend that is quick with the option `fast`, and quicker still, but wrong, with `broken`.
TUNABLE = '''
from tilewheel import hookimpl
from tilewheel.backend import ConfigError, LaunchedArtifact, PrintedKernel, Target
from tilewheel.ir import DTYPES

LAUNCHER = """
import time
def load(files):
    def launch(operands, extents, scalars):
        time.sleep({seconds})
        if "plus" in scalars:
            operands["out"][:] = operands["x"] * {factor}
    return launch
"""

@hookimpl
def name(): return "dial"
@hookimpl
def target(arch): return Target(backend="dial", arch="one", description="", dtypes=DTYPES)
@hookimpl
def tuning_space(program, target): return [{"broken": True}, {"fast": True}]
@hookimpl
def printed_kernels(program, target, options):
    if set(options) - {"fast", "broken"}:
        raise ConfigError("dial has no such option")
    text = LAUNCHER.format(seconds=0 if options else 0.05, factor=2 if "broken" in options else 3)
    return [PrintedKernel("launcher.py", "launcher", text)]
@hookimpl
def lower(program, target, options):
    return LaunchedArtifact(printed_kernels(program, target, options)[0].source)
'''


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main(list(map(str, arguments)))
        output = "".join(capsys.readouterr())
        assert returned == status, output
        return output

    return run


@pytest.fixture
def dial(project, install_plugin):
    install_plugin("dial", TUNABLE, "dial-backend")
    project.configure(f'targets = ["dial"]\n{SHAPES}')
    return project


def append(project, name, text):
    project.write(name, (project.root / name).read_text() + text)


def test_check_passes_right_kernels_and_shows_a_race(project, command):
    project.configure('targets = ["cpu:generic"]')
    assert "2 passed, 0 failed" in command("check", project.root)
    append(project, "src/mypkg/kernels.py", RACE)
    assert "race on one cell of `out`" in command("check", project.root, status=1)
    assert 'did you mean "scale"' in command("check", project.root, "-k", "scal", status=1)


HEADING = "from tilewheel import *\nM, N, V = dims('M N V')\n"
SOUND = """
@kernel
def embed(table: f32[V, N], ids: i64[M, 3], out: Out[f32[M, N]]):
    for m in grid(tiles(M)):
        out[m, :] = table[ids[m, 0], :] + table[2 * ids[m, 1] + 1, :]
@kernel
def scatter(x: f32[M], ids: i32[M], out: Out[f32[N]]):
    for m in grid(tiles(M)):
        out[ids[m]] = log(x[m] - 0.125)
@kernel
def segments(x: f32[N], starts: i32[M + 1], out: Out[f32[M]]):
    for m in grid(range(M)):
        total = 0.0
        for n in tiles(starts[m], starts[m + 1]):
            total += x[n].sum(n)
        out[m] = total
"""
FAULTY = """
@kernel
def shifted(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[n + 1] - x[n]
@kernel
def beyond(x: f32[N], ids: i32[N], out: Out[f32[N]]):
    for n in grid(tiles(N)):
        out[n] = x[ids[n] + N]
@kernel
def idle(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N, 0)):
        out[n] = x[n]
@kernel
def second_tile(x: f32[N], out: Out[f32[N]]):
    for n in grid(tiles(N, size=4096)):
        out[n] = x[n + n.start]
"""


def test_check_takes_valid_indices_and_reports_faults(project, command):
    project.configure('targets = ["cpu:generic"]')
    project.write("src/mypkg/kernels.py", HEADING + SOUND)
    output = command("check", project.root)
    assert "3 passed, 0 failed" in output and "and with V=131075, N=131075, M=131075" in output
    assert "scatter(M=3000, N=3001) on cpu:generic, and with N=131075\n" in output
    project.write("src/mypkg/kernels.py", HEADING + FAULTY)
    output = command("check", project.root, status=1)
    assert "0 passed, 4 failed" in output and output.count("stored no finite value") == 1


def test_check_catches_a_backend_that_is_right_only_for_one_tile(project, install_plugin, command):
    install_plugin("dial", TUNABLE.replace('[:] = operands["x"]', '[:65536] = operands["x"][:65536]'), "dial-backend")
    project.configure('targets = ["dial"]')
    assert "FAILED   scale(T=f32, N=131075) on dial:one" in command("check", project.root, status=1)


def test_check_catches_a_wrong_backend(dial, command):
    append(dial, "pyproject.toml", "[tool.tilewheel.options.dial]\nbroken = true")
    assert "FAILED   scale(T=f32, N=3000) on dial:one" in command("check", dial.root, status=1)


def test_bench_gives_rates_beside_a_reference(project, command):
    project.configure(f'targets = ["cpu:generic"]\n{SHAPES}')
    file = project.root / "src/mypkg/kernels.py"
    (line,) = command("bench", file, "--reference", "numpy:negative").splitlines()
    rate, operations = (float(line.split(unit)[0].split()[-1]) for unit in (" GB/s", " GFLOP/s"))
    assert line.startswith("scale(T=f32, N=50000) on cpu:generic") and "the reference takes" in line
    assert operations == pytest.approx(rate * 2 / 8, abs=0.1)
    assert "cannot load the reference" in command("bench", file, "--reference", "numpy:nothing", status=1)


SEGMENTS = """
from tilewheel import i32
@kernel
def segments(x: f32[N], stop: i32[N], out: Out[f32[N]], start: i32):
    for i in grid(range(N)):
        total = 0.0
        for n in tiles(start, stop[i]):
            total += x[n].sum(n)
        out[i] = total
"""


def test_bench_keeps_sample_loop_bounds_small_and_takes_values(project, command):
    append(project, "src/mypkg/kernels.py", SEGMENTS)
    project.write("peer.py", "def f(x, stop, start): assert (stop == 9).all() and start == 4")
    words = "bench", f"{project.root}/src/mypkg/kernels.py:segments", "-t", "cpu:generic", "--set"
    assert "segments(N=16383) on" in command(*words, "stop=9", "start=4", "-r", f"{project.root}/peer.py:f")
    assert "must be an integer" in command(*words, "start=0.5", status=1)


def sleeps(project):
    site = project.install(project.build())
    return sorted("0.05" in launcher.read_text() for launcher in site.glob("mypkg/*/launcher_*.py"))


def test_a_build_uses_what_tune_found_until_the_kernel_changes(dial, command, capsys):
    output = command("tune", dial.root)
    assert "{'broken': True} gives wrong values" in output
    (entry,) = json.loads((dial.root / "tilewheel-tuning.json").read_text())["entries"]
    assert (entry["variant"], entry["options"]) == ({"T": "f32"}, {"fast": True})
    assert sleeps(dial) == [False, True]
    kernels = (dial.root / "src/mypkg/kernels.py").read_text()
    dial.write("src/mypkg/kernels.py", kernels.replace("x * FACTOR", "x  *  FACTOR  # reformatted"))
    assert sleeps(dial) == [False, True]
    dial.write("src/mypkg/kernels.py", kernels.replace("x * FACTOR", "FACTOR * x"))
    assert sleeps(dial) == [True]
    assert "warning: tilewheel-tuning.json is ignored for scale(T=f32)" in capsys.readouterr().err


def test_entries_that_match_nothing_are_warned_of_and_tune_drops_them(dial, command, capsys):
    command("tune", dial.root)
    dial.write("src/mypkg/helpers.py", "FACTOR = 3.0\n")
    assert sleeps(dial) == [True] and "the kernel has changed" in capsys.readouterr().err
    for name in ("pyproject.toml", "src/mypkg/kernels.py"):
        dial.write(name, (dial.root / name).read_text().replace("scale", "grow"))
    dial.build()
    assert "ignored for scale(T=f32) for dial:one: there is no such kernel" in capsys.readouterr().err
    command("tune", dial.root)
    (entry,) = json.loads((dial.root / "tilewheel-tuning.json").read_text())["entries"]
    assert entry["kernel"] == "grow"
    assert "sleep(0)" in command("print", dial.root / "src/mypkg/kernels.py", "--set", "T=f32")


def test_check_covers_kernels_of_one_name_in_two_files(dial, command):
    dial.write("src/mypkg/more.py", (dial.root / "src/mypkg/kernels.py").read_text().replace("* FACTOR", "* 7"))
    dial.configure(
        'targets = ["dial"]\noptions.dial.fast = true', 'kernels = ["src/mypkg/more.py", "src/mypkg/kernels.py"]'
    )
    assert command("check", dial.root, status=1).count("scale(T=f32, N=3000) on dial:one") == 2


def test_version_1_of_the_tuning_file_stays_readable(dial):
    entry = '{"kernel": "scale", "target": "dial:one", "variant": {"T": "f32"}, '
    entry += '"source": "1d6e599cd0808900", "options": {"fast": true}}'
    dial.write("tilewheel-tuning.json", f'\ufeff{{"version": 1, "entries": [\r\n\t{entry}]}}')
    assert sleeps(dial) == [False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< ours", "is not JSON"),
        ('{"version": 2}', "upgrade tilewheel"),
        ('{"version": 1, "entries": [3]}', "entry 1"),
    ],
)
def test_a_bad_tuning_file_is_named(project, text, cause):
    project.write("tilewheel-tuning.json", text)
    assert cause in project.refusal()


def test_tune_shows_the_shapes_to_add(project, command):
    assert "scale = [{ N = 256 }]" in command("tune", project.root, status=1)


def test_inspect_lists_a_wheel(project, command):
    output = command("inspect", project.build())
    assert "mypkg.kernels: " in output
    assert "  scale(x: T[N], out: Out[T[N]], plus: f32)\n    toyc:" in output
    assert ": T=f32, T=f64" in output
    assert "is not a wheel" in command("inspect", project.root / "pyproject.toml", status=1)


def test_export_keeps_other_files(project, command):
    output = command("export", project.root / "src/mypkg/kernels.py", project.root / "src", status=1)
    assert "nothing was written" in output


def test_export_refuses_names_that_meet_in_c(project, command, tmp_path):
    append(project, "src/mypkg/kernels.py", "_scale = scale\n")
    assert "would both be" in command("export", project.root / "src/mypkg/kernels.py", tmp_path / "out", status=1)


def test_a_cmake_project_calls_a_kernel_from_c_and_python(tmp_path, run):
    source = shutil.copytree(CHECKOUT / "examples/cmake", tmp_path / "a project")
    # A second kernel file brings a second copy of the runtime into the same program.
    shutil.copy(source / "src/blur/kernels.py", source / "other.py")
    with (source / "CMakeLists.txt").open("a") as file:
        file.write("tilewheel_add_kernels(other FILE other.py)\ntarget_link_libraries(blur-demo PRIVATE other)\n")
    with (source / "main.c").open("a") as file:
        file.write('#include "other/blur.h"\nvoid* also_linked = other_blur;\n')
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert run(site / "bin/blur-demo") == "0 1 2 3 4\n"
    script = "import numpy; from blur.kernels import blur; print(blur(numpy.float32([4, 0])))"
    assert run(sys.executable, "-c", script, cwd=site) == "[2. 1.]\n"


def test_the_conformance_suite_runs_anywhere_and_writes_its_column(tmp_path, run):
    (tmp_path / "features.md").write_text(
        "# Features\n\n| Feature | old |\n|---|---|\n| while | refuses |\n\nThe end.\n"
    )
    suite = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--pyargs", "tilewheel.testing", "--backend"]
    assert "1 passed" in run(*suite, "cpu:generic", "-k", "halve_until", "--feature-table", "features.md", cwd=tmp_path)
    text = (tmp_path / "features.md").read_text()
    assert "| while | refuses | passes |\n\nThe end.\n" in text
    assert "| dots | not run | not run |" in text
    assert 'no backend named "nonesuch"' in run(*suite, "nonesuch", cwd=tmp_path, fails=True)


def test_the_conformance_suite_fails_a_refusal_that_is_not_declared(tmp_path, install_plugin, run):
    refusal = 'raise target.refusal("does nothing", program.location, "wait")'
    install_plugin("dial", TUNABLE.replace("if set(options) - {", f"{refusal}\n    if {{"), "dial-backend")
    suite = [sys.executable, "-m", "pytest", "--pyargs", "tilewheel.testing", "--backend=dial", "-k", "halve_until"]
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert "This refusal is not declared" in run(*suite, **where, fails=True)
    assert "1 xfailed" in run(*suite, "--backend-refuses", "does nothing", **where)


def test_packages_that_share_the_cpu_pool_keep_their_own_kernels(tmp_path, command, run):
    source = (CHECKOUT / "examples/cmake/src/blur/kernels.py").read_text()
    for name, text in (("first", source), ("second", source.replace("(1 - 2 * spill)", "9"))):
        (tmp_path / f"{name}.py").write_text(text)
        command("export", "--python", "--target", "cpu:generic", tmp_path / f"{name}.py", tmp_path / name)
    script = "import numpy as np\nfor name in 'first', 'second': print(__import__(name).blur(np.float32([4])))"
    path = f"{tmp_path}/first/python:{tmp_path}/second/python"
    assert run(sys.executable, "-c", script, cwd=tmp_path / "first", env={"PYTHONPATH": path}) == "[2.]\n[36.]\n"
