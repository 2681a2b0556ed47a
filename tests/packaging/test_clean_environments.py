"""What a new user does, in fresh environments outside the checkout. tilewheel is on no index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tilewheel.compiler import cache
from tilewheel.vendor import conda, fill_once
from uv import find_uv_bin

UV = find_uv_bin()
USE = "import numpy as np, mypkg; print(mypkg.softmax(np.zeros((1, 4), 'f')).tolist())"
QUARTERS = "[[0.25, 0.25, 0.25, 0.25]]"


class Environment:
    def __init__(self, run, folder, installer, python=sys.executable):
        self.run = run
        self.bin = folder / "bin"
        self.python = self.bin / "python"
        if installer == "pip":
            run(python, "-m", "venv", folder)
            self.installer = (self.bin / "pip", "install")
        else:
            run(UV, "venv", "--no-project", "--python", python, folder, cwd=folder.parent)
            self.installer = (UV, "pip", "install", "--python", self.python)

    def install(self, *words, cwd, **options):
        return self.run(*self.installer, *words, cwd=cwd, **options)


@pytest.fixture(scope="session")
def wheel(run, repository, tmp_path_factory):
    """tilewheel's own, by way of its sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.sample(4)
def test_a_new_package_builds_installs_and_runs(run, wheel, repository, tmp_path, installer, origin):
    environment = Environment(run, tmp_path / "venv", installer)
    environment.install(wheel if origin == "wheel" else f"git+{repository.as_uri()}", cwd=tmp_path)
    run(environment.bin / "tilewheel", "init", "mypkg", cwd=tmp_path)
    environment.install(".[test]", cwd=tmp_path / "mypkg")
    assert "1 passed" in run(environment.bin / "pytest", cwd=tmp_path / "mypkg")


def find_python(version):
    """From PATH, pyenv or conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for found in filter(None, [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*[0-9]/bin/python")]):
        if subprocess.run([found, "-V"], capture_output=True).returncode == 0:
            return found
    return fill_once(cache.folder() / f"python{version}", lambda root: conda(root, f"python={version}")) / "bin/python"


@pytest.mark.parametrize(("builder", "other"), [("3.13", "3.10"), ("3.10", "3.13")])
def test_one_wheel_serves_old_and_new_pythons(run, wheel, tmp_path, builder, other):
    pythons = {version: find_python(version) for version in (builder, other)}
    run(UV, "tool", "run", "--python", pythons[builder], "--from", wheel, "tilewheel", "init", "mypkg", cwd=tmp_path)
    run(UV, "build", "--python", pythons[builder], cwd=tmp_path / "mypkg")
    (built,) = tmp_path.glob("mypkg/dist/*.whl")
    for version, python in pythons.items():
        environment = Environment(run, tmp_path / version, "uv", python)
        environment.install(built, cwd=tmp_path)
        assert run(environment.python, "-c", USE, cwd=tmp_path, env={"PATH": ""}).strip() == QUARTERS
        assert "No module named" in run(environment.python, "-c", "import tilewheel", cwd=tmp_path, fails=True)


def test_out_of_tree_backends_build_a_package_without_cpu(run, wheel, repository, project, tmp_path):
    requires = f'"tilewheel @ {wheel.as_uri()}", "toy-backends @ {(repository / "tests/toys").as_uri()}"'
    project.configure('targets = ["toyc", "toypy"]', requires=requires)
    environment = Environment(run, tmp_path / "venv", "uv")
    said = environment.install("-C", "tilewheel.targets=absent", ".", cwd=project.root, fails=True)
    assert 'no backend named "absent" is installed' in said and "Traceback" not in said
    use = "import numpy as np; from mypkg.kernels import on\n"
    use += "print(*(on(target).scale(np.ones(1, 'f')) for target in ('toyc', 'toypy')))"
    for editable in ([], ["-e"]):
        environment.install("--reinstall-package", "mypkg", *editable, ".", cwd=project.root)
        assert run(environment.python, "-c", use, cwd=tmp_path).strip() == "[3.] [3.]"


def test_the_readmes_commands_run_as_written(run, repository, tmp_path):
    run("git", "clone", repository, tmp_path / "clone")
    readme = (tmp_path / "clone/README.md").read_text()
    (commands,) = re.findall(r"<!-- quickstart -->\s*```sh\n(.*?)```", readme, re.DOTALL)
    run("bash", "-e", "-c", commands, cwd=tmp_path / "clone")


@pytest.mark.full
def test_make_demo(run, repository, tmp_path):
    run("git", "clone", repository, tmp_path / "clone")
    assert "All agree with NumPy" in run("make", "demo", f"PYTHON={sys.executable}", cwd=tmp_path / "clone")
