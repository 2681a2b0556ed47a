import os
import signal
import subprocess
import sys
import time

import pytest
from tilewheel.compiler import cache

BUILD = "import sys, tilewheel.build; tilewheel.build.build_wheel(sys.argv[1])"


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """An empty cache, and a function that gives the files compiled since it was last called."""
    log, compiler = tmp_path / "log", tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("TILEWHEEL_CACHE_DIR", str(tmp_path / "cache"))

    def since():
        words = log.read_text().split()
        log.write_text("")
        return sorted(word[2:] for word in words if word.endswith(".c"))

    return since


def test_only_what_changed_is_compiled_and_damage_heals(project, compiled, capsys):
    first = project.build().read_bytes()
    assert compiled().count("toy.c") == 1
    assert "tilewheel: [2/2] lowered scale(T=f" in capsys.readouterr().err
    assert project.build().read_bytes() == first and compiled() == []

    project.write("src/mypkg/helpers.py", "FACTOR = 4\n")
    assert project.build().read_bytes() != first
    assert compiled() == ["tw_kernel_scale_f32.c", "tw_kernel_scale_f64.c"]

    project.write("src/mypkg/helpers.py", "FACTOR = 3\n")
    for entry in cache.folder().glob("entries/*/*"):
        if entry.suffix != ".digest":
            entry.write_bytes(entry.read_bytes()[:-9])
    assert project.build().read_bytes() == first


def test_builds_share_a_cache_and_survive_a_killed_one(project, compiled, toys):
    def start(folder):
        command, env = [sys.executable, "-c", BUILD, folder], os.environ | {"PYTHONPATH": toys}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=project.root, env=env, start_new_session=True, **pipes)

    with start("killed") as killed:
        assert any("compiled" in line for line in killed.stdout)
        os.killpg(killed.pid, signal.SIGKILL)
    assert not list(project.root.glob("killed/*"))
    for build in [start("one"), start("two")]:
        output = build.communicate()[0]
        assert build.returncode == 0, output
    one, two = (next(project.root.glob(f"{folder}/*.whl")).read_bytes() for folder in ("one", "two"))
    assert one == two


def test_a_rebuild_prints_nothing_again_unless_a_line_has_moved(project, monkeypatch):
    project.configure('targets = ["toypy"]')
    project.build()
    monkeypatch.setattr("tilewheel.backend.discovery.Backend.printed_kernels", lambda *_: sys.exit("printed again"))
    project.build().unlink()
    project.write("src/mypkg/kernels.py", "\n" + (project.root / "src/mypkg/kernels.py").read_text())
    assert project.refusal() == "printed again"


def test_what_a_month_has_not_used_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWHEEL_CACHE_DIR", str(tmp_path))
    idle, used = (cache.fetch(cache.digest(name), ".o", name.encode) for name in ("idle", "used"))
    (litter := idle.with_name(".writing-killed")).mkdir()
    (stranger := tmp_path / "python3.10").mkdir()
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    assert cache.find(cache.digest("used"), ".o") == used
    cache.fetch(cache.digest("new"), ".o", bytes)
    assert [path.exists() for path in (idle, litter, used, stranger)] == [False, False, True, True]


def test_a_full_disk_leaves_no_wheel(project, monkeypatch):
    def move_half(source, destination):
        destination.write_bytes(source.read_bytes()[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shutil.move", move_half)
    assert "No space left on device" in project.refusal()
