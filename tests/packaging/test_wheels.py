import codecs
import json
import modulefinder
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from tilewheel.compiler.toolchain import find_toolchain

SCALE = "import mypkg; print(mypkg.scale(np.array([1, 2], 'f'), plus=1).tolist())"
BOXED = 'targets = ["toypy:boxed"]\n[tool.tilewheel.shapes]\nscale = [{ N = 2 }, { N = 5, T = "f32" }]'


def test_a_native_wheel_runs_with_no_tilewheel_torch_or_compiler(project):
    wheel = project.build()
    assert "-cp310-abi3-" in wheel.name
    site = project.install(wheel)
    assert project.python(SCALE) == "[4.0, 7.0]"
    assert (site / "mypkg/_kernels_compiled/source.txt").read_bytes() == (
        project.root / "src/mypkg/kernels.py"
    ).read_bytes()
    assert not list(project.root.rglob("__pycache__"))


def test_the_generated_module(project):
    project.install(project.build())
    project.python("""
        import copy, inspect, pickle, pytest
        from mypkg import kernels
        assert not {"mypkg._kernels_compiled.checker", "mypkg._kernels_compiled.manifest"} & set(sys.modules)
        assert (kernels.__doc__, kernels.scale.__doc__) == ("Some kernels.", "Scales, then shifts.")
        assert kernels.__all__ == ["scale", "on"] and kernels.scale.axes == {"x": ("N",), "out": ("N",)}
        assert list(inspect.signature(kernels.scale).parameters) == ["x", "out", "plus"]
        assert pickle.loads(pickle.dumps(kernels.scale)) is kernels.scale
        assert pickle.loads(pickle.dumps(kernels.on))("toyc") is kernels.on("toyc")
        assert pickle.loads(pickle.dumps(kernels.on("toyc"))).scale is copy.deepcopy(kernels.on("toyc").scale)
        assert kernels.on("ToyC").scale(np.ones(1)) == kernels.on("toyc:host").scale(np.ones(1)) == 3
        with pytest.raises(AttributeError, match="move it to another module"):
            kernels.helper
        with pytest.raises(ValueError, match="built for toyc:host, not for 'msl'"):
            kernels.on("msl")
        with pytest.raises(TypeError, match="scale: argument 'x' has dtype i64, and must have f32 or f64"):
            kernels.scale(np.arange(3))
    """)


def test_a_wheel_launched_from_python_is_pure_and_needs_no_compiler(project, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    wheel = project.build(settings={"tilewheel.targets": "toypy"})
    assert wheel.name.endswith("-py3-none-any.whl")
    project.install(wheel)
    assert project.python(SCALE) == "[4.0, 7.0]"
    said = project.python("import mypkg; mypkg.scale(np.ones(2))", fails=True)
    assert "toypy:host was not built for (T=f64), only for (T=f32)" in said


def test_the_arguments_pick_among_targets(project):
    project.configure(BOXED.replace('"toypy:boxed"', '"toypy:boxed", "toyc:far1", "toyc"'))
    project.install(project.build())
    project.python("""
        import pytest
        from types import SimpleNamespace as Box
        from mypkg.kernels import on, scale
        for _ in range(2):
            assert scale(Box(contents=np.ones(5, "f"))).contents.tolist() == [3] * 5
            assert scale(np.ones(3, "f")).tolist() == [3] * 3
        with pytest.raises(ValueError, match=r"not built for .T=f32, N=3., only for .T=f32, N=2. or .T=f32, N=5."):
            scale(Box(contents=np.ones(3, "f")))
        with pytest.raises(TypeError, match="argument 'x' must be a tensor of toypy:boxed, not ndarray"):
            on("toypy").scale(np.ones(2, "f"))
        with pytest.raises(ValueError, match="argument 'out' is written and overlaps 'x'"):
            scale(box := Box(contents=np.ones(2, "f")), box)
    """)


def test_options_exclusions_and_the_environments_targets(project, monkeypatch):
    project.configure('[tool.tilewheel.options.toypy]\nnote = "hello"\n[tool.tilewheel.exclude]\nToyC = ["scale"]')
    monkeypatch.setenv("TILEWHEEL_TARGETS", "TOYC, toypy")
    site = project.install(project.build())
    assert [path.read_text().splitlines()[0] for path in site.rglob("kernel.py")] == ["# 'hello'"]
    said = project.python("from mypkg.kernels import on; on('toyc').scale(np.ones(2))", fails=True)
    assert "toyc:host was built without this kernel" in said


def test_a_wheel_from_the_sdist_has_the_same_bytes(project, tmp_path, monkeypatch):
    """It is built in another folder with another cache, and git ignores the kernel file."""
    project.write(".gitignore", "kernels.py\ndist\n")
    first = project.build().read_bytes()
    with tarfile.open(project.build("sdist")) as sdist:
        sdist.extractall(tmp_path / "elsewhere", filter="data")
    project.root = tmp_path / "elsewhere" / "mypkg-1.0"
    monkeypatch.setenv("TILEWHEEL_CACHE_DIR", str(tmp_path / "cache"))
    assert project.build().read_bytes() == first


def test_odd_paths_line_ends_and_names(project, tmp_path, monkeypatch):
    odd = tmp_path / """a b;'c' "d" $é"""
    odd.mkdir()
    project.root = project.root.rename(odd / "project")
    monkeypatch.setenv("TILEWHEEL_CACHE_DIR", str(odd / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    source = (
        "from tilewheel import *\nN = dims('N')\n@kernel\n"
        "def int(size: f32[N], float: Out[f32[N]], self: f32[N], größe: f32 = -inf):\n"
        "\tr'''*/ %n \"\"\" \\.'''\n"
        "\tfor n in grid(tiles(N)):\n\t\tfloat[n] = size[n] + self[n] + größe\n"
    )
    project.write("src/mypkg/kernels.py", codecs.BOM_UTF8 + source.replace("\n", "\r\n").encode())
    project.write("src/mypkg/__init__.py", "")
    project.configure('targets = ["TOYC:Host"]', kernels=r"kernels = ['.\src\mypkg\kernels.py']")
    project.write("pyproject.toml", (project.root / "pyproject.toml").read_text().replace("\n", "\r\n"))
    site = project.install(project.build())
    code = """
        from mypkg.kernels import int
        x = np.ones(1, "f")
        print(int(x, self=x), int(x, None, x, größe=1), int.__doc__)
    """
    assert project.python(code) == '[-inf] [3.] */ %n """ \\.'
    compile((site / "mypkg/kernels.pyi").read_text(), "kernels.pyi", "exec")


@pytest.mark.parametrize(
    ("path", "module", "imports"),
    [
        ("src/mypkg/kernels.py", "mypkg.kernels", "from mypkg.helpers import FACTOR"),
        ("src/mypkg/kernels.py", "mypkg.kernels", "from . import helpers; FACTOR = helpers.FACTOR"),
        ("src/mypkg/deep/ops.py", "mypkg.deep.ops", "from ..helpers import FACTOR"),
        ("src/alone.py", "alone", "FACTOR = 3"),
        ("other/ops.py", "other.ops", "from other import FACTOR"),
        ("lib/other/ops.py", "other.ops", "from other import FACTOR"),
    ],
)
def test_layouts_and_imports(project, path, module, imports):
    source = (project.root / "src/mypkg/kernels.py").read_text().replace("from .helpers import FACTOR", imports)
    project.write(path, source)
    project.write("src/mypkg/__init__.py", "import sys\nassert not sys.modules['tilewheel'], 'ran at build time'\n")
    project.write("other/__init__.py", "FACTOR = 3\n")
    project.write("lib/other/__init__.py", "FACTOR = 3\n")
    project.configure('targets = ["toyc"]', kernels=f'kernels = ["{path}"]')
    project.install(project.build())
    assert project.python(f"from {module} import scale; print(scale(np.ones(1)))") == "[3.]"


def test_a_flat_namespace_package_lands_at_its_own_path(project):
    for name in ("__init__", "helpers", "kernels"):
        text = (project.root / f"src/mypkg/{name}.py").read_text().replace("mypkg", "acme.vision")
        project.write(f"acme/vision/{name}.py", text)
    listed = 'kernels = ["acme/vision/kernels.py"]'
    project.configure('targets = ["toyc"]', kernels=listed)
    assert 'set wheel.packages = ["acme"] to import acme.vision, or ["acme/vision"]' in project.refusal()
    settled = (project.root / "pyproject.toml").read_text()
    for text in (settled.replace("mypkg", "Acme-Vision"), f'{settled}[tool.scikit-build]\nwheel.packages = ["acme"]'):
        project.write("pyproject.toml", text)
        assert not (project.install(project.build()) / "acme/__init__.py").exists()
        assert project.python("from acme.vision import scale; print(scale(np.ones(1)))") == "[3.]"


GENERATED = '[[tool.scikit-build.generate]]\npath = "{}"\nlocation = "{}"\ntemplate = "version = \'${{version}}\'"'
PROVIDED = '[tool.scikit-build]\nexperimental = true\nmetadata.version = { provider = "stamp", provider-path = "." }'
STAMP = """
def dynamic_metadata(field, settings=None):
    with open("src/mypkg/_version.py", "w") as file:
        file.write("version = '1.0'")
    return "1.0"
"""


@pytest.mark.parametrize(
    "table",
    [GENERATED.format("mypkg/_version.py", "install"), GENERATED.format("src/mypkg/_version.py", "source"), PROVIDED],
)
def test_a_kernel_file_imports_from_a_package_with_a_generated_version(project, table):
    project.configure(f'targets = ["toyc"]\n{table}')
    if table is PROVIDED:
        project.write("stamp.py", STAMP)
        text = (project.root / "pyproject.toml").read_text()
        project.write("pyproject.toml", text.replace('version = "1.0"', 'dynamic = ["version"]'))
    project.write("src/mypkg/__init__.py", "from ._version import version\n")
    project.write("src/mypkg/helpers.py", "from . import version\nFACTOR = 2 + float(version)\n")
    project.install(project.build())
    assert project.python("from mypkg.kernels import scale; print(scale(np.ones(1)))") == "[3.]"


def test_any_kernel_name_builds(project, run):
    names = ["table", "table_", "_", "tilewheel", "main", "globals", "Package", "数", "核", "a", "a_steps", "x" * 300]
    kernel = "@kernel\ndef {}(x: f32[2], out: Out[f32[2]]):\n    out[:] = x[:] + {}\n"
    project.write("src/mypkg/__init__.py", "")
    project.write("src/mypkg/kernels.py", "from tilewheel import *\n" + "".join(map(kernel.format, names, range(99))))
    project.configure('targets = ["cpu:generic"]')
    project.install(project.build())
    code = f"import mypkg.kernels as k; print([int(getattr(k, name)(np.zeros(2, 'f'))[0]) for name in {names}])"
    assert project.python(code) == str(list(range(len(names))))


@pytest.mark.parametrize("variable", ["CC", "CFLAGS", "LDFLAGS"])
def test_flags_that_change_floats_never_reach_the_compiler(monkeypatch, variable):
    monkeypatch.setenv(variable, f"{'cc' * (variable == 'CC')} -g0 -O3")
    exact = find_toolchain()
    monkeypatch.setenv(variable, f"{'cc' * (variable == 'CC')} -ffast-math -g0 -Ofast -ffp-contract=fast -mpc32")
    assert find_toolchain() == exact


def test_fast_math_changes_neither_results_nor_the_process(project, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math -funsafe-math-optimizations")
    project.configure('targets = ["cpu:generic"]')
    project.write(
        "src/mypkg/kernels.py", (project.root / "src/mypkg/kernels.py").read_text().replace("+ plus", "- 3 * x[n]")
    )
    project.install(project.build())
    code = "import mypkg; print(mypkg.scale(np.array([np.inf])), sys.float_info.min / 2 > 0)"
    assert project.python(code) == "[nan] True"
    project.write("flags.txt", "-ffast-math")
    monkeypatch.setenv("CFLAGS", f"@{project.root / 'flags.txt'}")
    with pytest.raises(SystemExit, match="has fast math switched on"):
        project.build()


def test_a_bundler_finds_every_module_and_needs_no_other_file(project):
    project.configure('targets = ["toyc", "toypy"]')
    site = project.install(project.build())
    finder = modulefinder.ModuleFinder([str(site)])
    finder.import_hook("mypkg")
    found = {Path(module.__file__) for module in finder.modules.values() if module.__file__}
    for path in site.glob("mypkg/**/*"):
        if path.is_file() and path not in found:
            path.unlink()
    assert project.python(f"{SCALE}; print(mypkg.kernels.on('toypy').scale(np.ones(1, 'f')))") == "[4.0, 7.0]\n[3.]"


@pytest.mark.full
def test_a_pyinstaller_application(project, run, tmp_path):
    project.configure('targets = ["toyc", "toypy"]')
    site = project.install(project.build())
    script = f"import numpy as np; {SCALE}; print(mypkg.kernels.on('toypy').scale(np.ones(1, 'f')))"
    (tmp_path / "app.py").write_text(script)
    unused = [f"--exclude-module={name}" for name in ("torch", "scipy", "pytest", "setuptools", "hypothesis")]
    variables = {"PYINSTALLER_CONFIG_DIR": str(tmp_path / "settings")}
    run(sys.executable, "-m", "PyInstaller", "--paths", site, *unused, "app.py", cwd=tmp_path, env=variables)
    assert run(tmp_path / "dist/app/app") == "[4.0, 7.0]\n[3.]\n"


def test_two_kernel_files_and_the_users_own_settings(project):
    project.write("src/mypkg/more.py", "from .kernels import scale as triple, scale as thrice\n")
    project.write("src/mypkg/notes.txt", "")
    project.write("extra.txt", "")
    project.configure(
        'targets = ["toyc"]\n[tool.scikit-build]\nwheel.exclude = ["notes.txt"]\nwheel.py-api = "cp311"\n'
        'wheel.force-include = { "extra.txt" = "mypkg/extra.txt" }',
        kernels='kernels = ["src/mypkg/kernels.py", "src/mypkg/more.py"]',
    )
    wheel = project.build()
    names = zipfile.ZipFile(wheel).namelist()
    assert "mypkg/notes.txt" not in names and "mypkg/extra.txt" in names and "-cp310-abi3-" not in wheel.name
    project.install(wheel)
    assert project.python("from mypkg.more import *; print(triple(thrice(np.ones(1))))") == "[9.]"


def test_an_editable_install_never_runs_stale_code(project, toys):
    project.install(project.build("editable"))
    project.write("src/mypkg/fresh.py", "")
    assert project.python("import mypkg.fresh\n" + SCALE) == "[4.0, 7.0]"
    project.write("src/mypkg/helpers.py", "FACTOR = 5\n")
    said = project.python(SCALE, fails=True)
    assert "helpers.py has changed since mypkg.kernels was built. Run `pip install -e .`" in said
    assert project.python(SCALE + "; mypkg.kernels.on('toyc').scale", with_tilewheel=toys) == "[6.0, 11.0]"
    project.install(project.build("editable"))
    assert project.python(SCALE) == "[6.0, 11.0]"


def test_an_editable_install_watches_the_data_that_a_kernel_file_reads(project, toys):
    project.write("factor.txt", "3")
    project.write(
        "src/mypkg/helpers.py", f"with open({str(project.root / 'factor.txt')!r}) as f: FACTOR = int(f.read())"
    )
    project.install(project.build("editable"))
    assert project.python(SCALE) == "[4.0, 7.0]"
    project.write("factor.txt", "5")
    assert project.python(SCALE, with_tilewheel=toys) == "[6.0, 11.0]"


def test_an_editable_install_follows_a_library_of_helpers(project, toys, tmp_path, monkeypatch):
    built, used = tmp_path / "isolated/site-packages", tmp_path / "own/site-packages"
    for site in (built, used):
        (site / "gains").mkdir(parents=True)
        (site / "gains/__init__.py").write_text("from .values import FACTOR\n")
        (site / "gains/values.py").write_text("FACTOR = 3\n")
    monkeypatch.syspath_prepend(built)
    project.write("src/mypkg/helpers.py", "from gains import FACTOR\n")
    project.install(project.build("editable"))
    del sys.modules["gains"], sys.modules["gains.values"]
    shutil.rmtree(built)
    assert project.python(SCALE) == project.python(f"sys.path.append({str(used)!r}); {SCALE}") == "[4.0, 7.0]"
    (used / "gains/values.py").write_text("FACTOR = 50\n")
    assert project.python(SCALE, with_tilewheel=f"{toys}:{used}") == "[51.0, 101.0]"


def test_a_kernel_that_traces_only_with_fixed_extents(project):
    source = (project.root / "src/mypkg/kernels.py").read_text()
    project.write("src/mypkg/kernels.py", source.replace("helper(x[n])", "x[n] * (0, 0, 3, 0, 0, 7)[N]"))
    project.configure(BOXED)
    assert project.build().is_file()


def test_the_stub_types_the_calls(project, run):
    project.write("src/mypkg/py.typed", "")
    site = project.install(project.build())
    calls = "scale(x := memoryview(b''), plus=1)\non('a').scale(x, minus=1)\n"
    (site / "use.py").write_text(f"from mypkg.kernels import on, scale\n{calls}")
    command = (
        sys.executable,
        "-m",
        "mypy",
        "--no-site-packages",
        "--follow-imports=silent",
        "use.py",
        "mypkg/kernels.pyi",
    )
    errors = [line for line in run(*command, cwd=site, fails=True).splitlines() if "error:" in line]
    assert len(errors) == 1 and errors[0].startswith('use.py:3: error: Unexpected keyword argument "minus"')


@pytest.mark.skipif(sys.platform != "linux", reason="auditwheel is for Linux")
def test_a_cpu_wheel_passes_auditwheel_and_abi3audit(project, run):
    wheel = project.build(settings={"tilewheel.targets": ["cpu"]})
    (report,) = json.loads(run("/bin/sh", "-c", '"$0" -m abi3audit --report "$1" 2>/dev/null', sys.executable, wheel))[
        "specs"
    ].values()
    assert [extension["result"]["is_abi3_baseline_compatible"] for extension in report["wheel"]] == [True]
    path = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    run(sys.executable, "-m", "auditwheel", "repair", "-w", "repaired", wheel, cwd=project.root, env=path)
    (repaired,) = project.root.glob("repaired/*manylinux*.whl")
    project.install(repaired)
    assert project.python(SCALE) == "[4.0, 7.0]"
