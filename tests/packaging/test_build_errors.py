import codecs

import pytest
from tilewheel.build.config import read_pyproject
from validate_pyproject import api, errors

KERNELS = 'kernels = ["src/mypkg/kernels.py"]'
TOY = f'{KERNELS}\ntargets = ["toyc"]\n'
BOXED = f'{KERNELS}\ntargets = ["toypy:boxed"]\n'

OUTSIDE_THE_SCHEMA = [
    (
        f"{KERNELS}\ntarget = []",
        ['pyproject.toml:12:1: [tool.tilewheel] has no key "target"', 'did you mean "targets"'],
    ),
    ("Kernels = []", ['did you mean "kernels"']),
    ("", ['lacks the key "kernels"', 'kernels = ["src/mypkg/kernels.py"]']),
    ('kernels = "a.py"', ["tool.tilewheel.kernels holds a string where a list belongs"]),
    (f"{KERNELS}\ntargets = []", ["tool.tilewheel.targets is empty"]),
    (f"{KERNELS}\ntargets = [1]", ["holds an integer where a string belongs"]),
    (TOY + "shapes.scale = { N = 2 }", ["holds a table where a list belongs", "{softmax = [{M = 256, N = 1024}]}"]),
    (TOY + "shapes.scale = [{ N = 2.5 }]", ["tool.tilewheel.shapes.scale.N holds a float"]),
]
WITHIN_THE_SCHEMA = [
    ('kernels = ["mypkg/kernel.py"]', ["does not exist", 'did you mean "src/mypkg/kernels.py"']),
    ('kernels = ["../a.py"]', ["is outside the project"]),
    ('kernels = ["src/mypkg/__init__.py"]', ["cannot be a kernel file"]),
    ('kernels = ["src/mypkg/helpers.py"]', ["defines no kernel", "@kernel"]),
    (f'{KERNELS}\ntargets = ["cpuu"]', ["pyproject.toml:12:13", 'did you mean "cpu"']),
    (f'{KERNELS}\ntargets = ["absent"]', ["tilewheel-absent", "[build-system] requires"]),
    (f'{KERNELS}\ntargets = ["toyc:near"]', ["no architecture near", "host, far0, far1"]),
    (TOY + "options.toyk = {}", ['names "toyk"', 'did you mean "toyc"']),
    (TOY + 'exclude.toyc = ["scales"]', ['"scales", which is no kernel', 'did you mean "scale"']),
    (f"{KERNELS}\n[tool.tilewheel.options.cpu]\ntile = 8\nthreads = 0", ["pyproject.toml:14:1", "`threads` is 0"]),
    (BOXED, ["needs fixed extents", "[tool.tilewheel.shapes]\nscale = [{ N = 256 }]"]),
    (BOXED + "shapes.scale = [{ M = 2 }]", ["scale has no Dim or one_of named M"]),
    (BOXED + "shapes.scale = [{ N = -2 }]", ["N of scale cannot be -2"]),
    (BOXED + 'shapes.scale = [{ N = 2, T = "fp32" }]', ['did you mean "f32"']),
]


@pytest.mark.parametrize(("table", "words"), OUTSIDE_THE_SCHEMA + WITHIN_THE_SCHEMA)
def test_a_fault_in_the_table(project, table, words):
    project.configure("", kernels=table)
    said = project.refusal()
    assert said.startswith("tilewheel: error: ") and all(word in said for word in words), said


def test_validate_pyproject_agrees(project):
    validate = api.Validator()
    for table, _ in WITHIN_THE_SCHEMA:
        project.configure("", kernels=table)
        validate(read_pyproject(project.root)[1])
    for table, _ in OUTSIDE_THE_SCHEMA:
        project.configure("", kernels=table)
        with pytest.raises(errors.ValidationError, match="tilewheel"):
            validate(read_pyproject(project.root)[1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: codecs.BOM_UTF8 + data, "byte order mark"),
        (lambda data: data + b"# caf\xe9", "not UTF-8"),
        (lambda data: data + b"[", "not valid TOML"),
        (lambda data: data.replace(b"tool.tilewheel", b"tool.TileWheel"), 'is it spelt "TileWheel"'),
        (lambda data: data.replace(b"[project]", b"[Project]"), "is no [project] with a name"),
        (lambda data: data.decode().encode("utf-16"), "is UTF-16"),
        (lambda data: data + b"shapes.scale = [{ N = " + b"9" * 5000 + b" }]", "not valid TOML"),
        (lambda data: data + b"options.toyc.a = 0x" + b"f" * 5000, "not valid TOML"),
        (lambda data: data + b"#" * 2**24, "over the limit"),
    ],
)
def test_an_unreadable_pyproject(project, change, words):
    project.write("pyproject.toml", change((project.root / "pyproject.toml").read_bytes()))
    said = project.refusal()
    assert words in said and said.startswith("tilewheel: error: pyproject.toml:")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("helper(x[n])", "helpr(x[n])", ["kernels.py:18:18", "^^^^^"]),
        ("def helper(x):", "def helper(x:", ["kernels.py:10:"]),
        ("from .helpers", "from absent", ["kernels.py:4:1", "No module named 'absent'", "[build-system] requires"]),
        ('dims("N")', 'dims("1N")', ["kernels.py:6:1", "cannot name a Dim"]),
        pytest.param("FACTOR\n", "FACTOR\n" + "#" * 2**20, ["kernels.py:1:1", "limit is 1048576"], id="size"),
        ("FACTOR\n", "FACTOR\0\n", ["kernels.py:1:1", "save it as UTF-8"]),
        ("def scale", "def on", ["a kernel cannot be named `on`"]),
        ("helper(x[n])", "abs(x[n])", ["kernels.py:18:", "toyc:host is a toy"]),
        ('dims("N")', '__import__("tilewheel").Dim("N", one_of=range(300))', ["600 variants, and the limit is 512"]),
    ],
)
def test_a_fault_in_the_kernel_file_comes_before_the_compiler(project, monkeypatch, old, new, words):
    monkeypatch.setenv("CC", "no-such-compiler")
    project.write("src/mypkg/kernels.py", (project.root / "src/mypkg/kernels.py").read_text().replace(old, new))
    said = project.refusal()
    assert all(word in said for word in words), said


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("PATH", "", "no C compiler is found\n  hint: install GCC or Clang"),
        ("CC", "no-such-compiler", "CC=no-such-compiler is not found"),
        ("CC", "false", "does not run"),
        ("CFLAGS", "-fno-such-flag", "cannot compile a trivial file"),
        ("TILEWHEEL_JOBS", "many", "TILEWHEEL_JOBS is 'many'"),
        ("TILEWHEEL_CACHE_DIR", "pyproject.toml", "set TILEWHEEL_CACHE_DIR to another folder"),
    ],
)
def test_a_fault_in_the_machine(project, monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    assert words in project.refusal()


def test_an_unknown_config_setting(project):
    assert "the only one is tilewheel.targets" in project.refusal({"tilewheel.target": "cpu"})
