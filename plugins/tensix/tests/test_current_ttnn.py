"""tilewheel beside the current ttnn: its launcher on that release's mock device, its kernels against the headers."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from tilewheel_tensix.simulator.session import log_tail, simulated_chip
from uv import find_uv_bin

HERE = Path(__file__).parent
TTNN = "ttnn==0.81.1"
CORES = {"brisc", "ncrisc", "trisc0", "trisc1", "trisc2"}
CARDS = {
    "wormhole": ("wormhole_b0", "n150", 0x18, {"harvest_mask": 1}),
    "blackhole": (
        "blackhole",
        "p150",
        0x40,
        {"harvest_mask": 3, "eth_harvesting_mask": 288, "pcie_harvesting_mask": 2},
    ),
}
"""The driver's names for the chip and the board, the board's code, and the parts that it lacks."""


@pytest.fixture(scope="module")
def environment(simulator, tmp_path_factory):
    """Made in one go, so that the requirements must agree. ttnn has wheels for the simulator's Python."""
    folder, uv = tmp_path_factory.mktemp("ttnn"), find_uv_bin()
    subprocess.run(
        [uv, "venv", "-q", "--no-project", "-p", simulator / "env/bin/python", "venv"], cwd=folder, check=True
    )
    install = [uv, "pip", "install", "-q", "--no-sources", "-p", "venv", TTNN, HERE.parents[2], "-e", HERE.parent]
    subprocess.run(install, cwd=folder, check=True)
    return folder / "venv"


def runtime_root(folder, environment, simulator):
    """ttnn's own files, and a stand-in for its compiler."""
    package = next(environment.glob("lib/*/site-packages/ttnn"))
    (compiler := folder / "runtime/sfpi/compiler/bin/riscv-tt-elf-g++").parent.mkdir(parents=True)
    for part in ("tt_metal", "ttnn", "runtime/hw"):
        (folder / part).symlink_to(package / part)
    script = shutil.copy(HERE / "sfpi_stand_in.py", folder)
    command = [sys.executable, "-IS", script, simulator / "env/libexec/tt-metalium/runtime/sfpi"]
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    compiler.chmod(0o755)
    return folder


def cluster(arch):
    chip, board, code, harvesting = CARDS[arch]
    return {
        "arch": {0: chip},
        "chips": {0: [0, 0, 0, 0]},
        "ethernet_connections": [],
        "chips_with_mmio": [{0: 0}],
        "harvesting": {0: {"noc_translation": True, **harvesting}},
        "boards": [[{"board_id": code << 36}, {"board_type": board}, {"chips": [0]}]],
    }


def run_on_mock_device(script, argument, arch, environment, simulator, folder):
    """Gives the cores for which a kernel was checked, once for each kernel."""
    (folder / "cluster.yaml").write_text(json.dumps(cluster(arch)))
    variables = {
        "TT_METAL_RUNTIME_ROOT": runtime_root(folder, environment, simulator),
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": folder / "cluster.yaml",
        "TT_METAL_SLOW_DISPATCH_MODE": "1",
        "TT_METAL_CACHE": folder / "cache",
    }
    command = [environment / "bin/python", "-I", HERE / script, argument]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-6000:]
    return Counter((folder / "checked").read_text().split())


@pytest.mark.parametrize("arch", ["wormhole", pytest.param("blackhole", marks=pytest.mark.full)])
def test_kernels_launch_and_compile(arch, environment, simulator, tmp_path):
    assert set(run_on_mock_device("call_on_mock_device.py", arch, arch, environment, simulator, tmp_path)) == CORES


@pytest.fixture(scope="module")
def owners_environment(environment):
    """With what docs/tensix.md has a card's owner install."""
    project = f"{HERE.parent}[card]"
    subprocess.run(
        [find_uv_bin(), "pip", "install", "-q", "--no-sources", "-p", environment, "-e", project], check=True
    )
    return environment


@pytest.mark.full
def test_a_llama_launches_and_compiles(owners_environment, simulator, tmp_path):
    checked = run_on_mock_device(
        "llama_on_mock_device.py", tmp_path, "wormhole", owners_environment, simulator, tmp_path
    )
    assert set(checked) == CORES and min(checked.values()) >= 8


@pytest.mark.full
@pytest.mark.parametrize(
    "chosen",
    ["llama and f32", "inner_lines or (transposes-small and rows)"],
    ids=["llama", "layouts"],
)
def test_the_cards_tests_pass_on_the_simulator(chosen, owners_environment, simulator):
    site = next(owners_environment.glob("lib/*/site-packages"))
    tests = ["-qsx", "-p", "no:cacheprovider", HERE / "test_card.py", "-k", chosen]
    with simulated_chip([simulator / "env/bin/python", "-I", HERE / "pytest_on_simulator.py", site, *tests]) as (
        (_, host),
        log,
    ):
        assert host.wait(3000) == 0, log_tail(log)
        print(log_tail(log))
        assert " passed" in log_tail(log) and " skipped" not in log_tail(log)
