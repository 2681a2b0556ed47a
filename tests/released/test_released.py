"""What was written against version 0.1.0 keeps working."""

import runpy
from pathlib import Path

from tilewheel.build.config import read_config
from tilewheel.build.planning import Planner, load_project

HERE = Path(__file__).parent


def takes_the_same_calls(then, now):
    """Positions are kept, nothing new is required, and nothing that could be left out is required now."""
    positions = [[word.rstrip("?") for word in words if "=" not in word] for words in (then, now)]
    names = [{word.rstrip("=?") for word in words} for words in (then, now)]
    required = [{word.rstrip("=") for word in words if word[-1] != "?"} for words in (then, now)]
    return positions[1][: len(positions[0])] == positions[0] and names[0] <= names[1] and required[1] <= required[0]


def test_every_name_parameter_flag_and_hook_is_still_there():
    surface, broken = runpy.run_path(str(HERE / "surface.py"))["surface"](), {}
    for line in (HERE / "surface.txt").read_text().splitlines():
        name, _, words = line.partition(":")
        then, now = words.split(), surface.get(name)
        if now is None or not (set(then[1:]) <= set(now) if then[:1] == ["has"] else takes_the_same_calls(then, now)):
            broken[name] = then, now
    assert not broken


def test_a_table_and_a_tuning_file_mean_the_same():
    said, config = [], read_config(HERE / "project")
    files, planner = load_project(config), Planner(config, said.append)
    planned = {f"{name} {lowering}": lowering.options for name, lowering in planner.plan(*files)}
    planner.warn_of_unused_tuning(files)
    own = {"threads": 2, "tile": 512}
    assert planned == {
        "scale scale(T=f32) for cpu:generic": own | {"tiles": {"n": 48}},
        "scale scale(T=bf16) for cpu:generic": own,
        "alias scale(T=f32) for cpu:generic": own | {"tiles": {"n": 48}},
        "alias scale(T=bf16) for cpu:generic": own,
        "scale scale(T=f32, N=256) for tensix:wormhole": {},
        "scale scale(T=bf16, N=256) for tensix:wormhole": {},
        "scale scale(T=bf16, N=64) for tensix:wormhole": {},
    }
    assert not [line for line in said if "warning" in line]
