import codecs
import json
import sys
import tarfile
import zipfile

import pytest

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
        import inspect, pickle, pytest
        from mypkg import kernels
        assert not {"mypkg._kernels_compiled.checker", "mypkg._kernels_compiled.manifest"} & set(sys.modules)
        assert (kernels.__doc__, kernels.scale.__doc__) == ("Some kernels.", "Scales, then shifts.")
        assert kernels.__all__ == ["scale", "on"] and kernels.scale.axes == {"x": ("N",), "out": ("N",)}
        assert list(inspect.signature(kernels.scale).parameters) == ["x", "out", "plus"]
        assert pickle.loads(pickle.dumps(kernels.scale)) is kernels.scale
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
    ],
)
def test_layouts_and_imports(project, path, module, imports):
    source = (project.root / "src/mypkg/kernels.py").read_text().replace("from .helpers import FACTOR", imports)
    project.write(path, source)
    project.write("src/mypkg/__init__.py", "import sys\nassert not sys.modules['tilewheel'], 'ran at build time'\n")
    project.write("other/__init__.py", "FACTOR = 3\n")
    project.configure('targets = ["toyc"]', kernels=f'kernels = ["{path}"]')
    project.install(project.build())
    assert project.python(f"from {module} import scale; print(scale(np.ones(1)))") == "[3.]"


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


def test_a_kernel_that_traces_only_with_fixed_extents(project):
    source = (project.root / "src/mypkg/kernels.py").read_text()
    project.write("src/mypkg/kernels.py", source.replace("helper(x[n])", "x[n] * (0, 0, 3, 0, 0, 7)[N]"))
    project.configure(BOXED)
    assert project.build().is_file()


def test_the_stub_types_the_calls(project, run):
    project.write("src/mypkg/py.typed", "")
    site = project.install(project.build())
    (site / "use.py").write_text("from mypkg.kernels import on, scale\nscale([], plus=1)\non('a').scale([], minus=1)\n")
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
    (report,) = json.loads(run("sh", "-c", '"$0" -m abi3audit --report "$1" 2>/dev/null', sys.executable, wheel))[
        "specs"
    ].values()
    assert [extension["result"]["is_abi3_baseline_compatible"] for extension in report["wheel"]] == [True]
    path = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    run(sys.executable, "-m", "auditwheel", "repair", "-w", "repaired", wheel, cwd=project.root, env=path)
    (repaired,) = project.root.glob("repaired/*manylinux*.whl")
    project.install(repaired)
    assert project.python(SCALE) == "[4.0, 7.0]"
