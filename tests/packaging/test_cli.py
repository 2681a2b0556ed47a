import pytest
from tilewheel.build.config import read_pyproject
from tilewheel.cli import main
from validate_pyproject import api


@pytest.fixture
def tilewheel(capsys):
    def call(*words, status=0):
        assert main([*map(str, words)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return call


def test_init(tilewheel, tmp_path):
    assert "pip install" in tilewheel("init", tmp_path / "My-Kernels")
    root = tmp_path / "My-Kernels"
    document = api.Validator()(read_pyproject(root)[1])
    assert document["tool"]["tilewheel"] == {"kernels": ["src/my_kernels/kernels.py"], "targets": ["cpu"]}
    workflow = (root / ".github/workflows/wheels.yml").read_text()
    assert "${{ matrix.os }}" in workflow and "python -m cibuildwheel" in workflow
    assert "kernel softmax():" in tilewheel("print", root / "src/my_kernels/kernels.py", "--ir")


def test_init_for_another_backend(tilewheel, tmp_path, toys):
    tilewheel("init", tmp_path / "boxes", "--target", "toypy:boxed")
    document = read_pyproject(tmp_path / "boxes")[1]
    assert document["build-system"]["requires"][1:] == ["toy-backends>=1.0"]
    assert document["tool"]["tilewheel"]["shapes"] == {"softmax": [{"M": 256, "N": 1024}]}
    # cibuildwheel refuses the pure wheel that this target gives.
    assert "python -m build" in (tmp_path / "boxes/.github/workflows/wheels.yml").read_text()


def test_init_replaces_nothing(tilewheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    assert "README.md already exists" in tilewheel("init", ".", status=1)
    for name in ("two words", "1st", "class", "json", "numpy", 'a"b'):
        assert "hint" in tilewheel("init", name, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]


def test_targets(tilewheel, toys):
    listing = tilewheel("targets")
    assert "cpu:" in listing and "toyc:host (default): a toy" in listing and "toyc:far1: a toy" in listing
    assert tilewheel("targets", "toypy:boxed").splitlines()[1] == "  dtypes  f32 i32"
    assert 'did you mean "toyc"' in tilewheel("targets", "toyk", status=1)


def test_print(tilewheel, project):
    file = project.root / "src/mypkg/kernels.py"
    assert tilewheel("print", file).count("==> tw_kernel_scale_f") == 2
    assert "double" not in tilewheel("print", f"{file}:scale", "--set", "T=f32")
    assert "# 7" in tilewheel("print", file, "--target", "toypy", "--option", "note=7")
    assert "add --set N=256" in tilewheel("print", file, "--target", "toypy:boxed", status=1)
    assert 'did you mean "scale"' in tilewheel("print", f"{file}:scal", status=1)
    assert "no Dim or one_of is named Q" in tilewheel("print", file, "--set", "Q=1", status=1)
    assert "does not exist" in tilewheel("print", project.root / "absent.py", status=1)
    project.configure('targets = ["toypy:boxed"]\nshapes.scale = [{ N = 77 }]')
    assert "= 77" in tilewheel("print", file)


def test_bundle(tilewheel, project, tmp_path):
    words = ("print", project.root / "src/mypkg/kernels.py", "--bundle", tmp_path / "bundle")
    tilewheel(*words, "--target", "toypy")
    assert (tmp_path / "bundle/golden.bin").read_bytes() == b"\0\1" and (tmp_path / "bundle/src/kernel.py").is_file()
    assert "already exists" in tilewheel(*words, "--target", "toypy", status=1)
    tilewheel(*words)
    assert (tmp_path / "bundle/tw_kernel_scale_f64/tw_kernel_scale_f64.c").is_file()


def test_init_publishes_for_other_machines_what_it_builds_for_this_one(tilewheel, tmp_path):
    tilewheel("init", tmp_path / "mine", "--target", "native", "--target", "cuda")
    tools = read_pyproject(tmp_path / "mine")[1]["tool"]
    assert tools["tilewheel"]["targets"] == ["native", "cuda"]
    assert {"cpu", "cuda:all"} <= set(tools["cibuildwheel"]["config-settings"]["tilewheel.targets"].split(","))


def test_native_is_one_instruction_set(tilewheel):
    first = tilewheel("targets", "NATIVE").splitlines()[0]
    assert first.startswith("cpu:") and "one build" in first and tilewheel("targets", "cpu:native").startswith(first)
