"""The vendor's cycle estimate for tilewheel's TCL against hand-written TCL, and the cost of planning.

Nothing runs on a card. It needs the tools of `tilewheel-dm-setup`.
"""

from __future__ import annotations

import json
import runpy
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilewheel as tw
import tilewheel_dm as dm
from tilewheel import bf16, f32
from tilewheel.frontend import trace
from tilewheel_dm.vendor.install import TOOLS

from benchmarks.dm_kernels import double, put_rows, take_rows

PEERS = Path(__file__).with_name("dm_peers")
EXAMPLES = Path(__file__).parents[1] / "examples/kernels/src/tilewheel_examples/kernels.py"
GOAL, ATTENTION_GOAL = 1.1, 1.2
"""The vendor's attention rounds its scores to bf16, so its passes over them move half as much."""


@dataclass(frozen=True)
class Comparison:
    name: str
    peer: str
    ours: int
    theirs: int

    @property
    def is_met(self) -> bool:
        return 0 < self.ours <= (ATTENTION_GOAL if self.name == "attention" else GOAL) * self.theirs


def compare(names: Collection[str] = ()) -> list[Comparison]:
    """Of all the kernels, unless some are named."""
    examples = runpy.run_path(str(EXAMPLES))
    command = [str(TOOLS.install() / "bin/python"), "-I", str(PEERS / "from_vendor.py")]
    vendors = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    written = {path.stem: path.read_text() for path in PEERS.glob("*.tc")}
    small, large = {"M": 256, "N": 128}, {"M": 1024, "N": 4096, "T": bf16}
    # The vendor's rms_norm has its epsilon built in. A build that makes a binary chooses hints.
    options = {"scalars": {"eps": 1e-6}, "hints": True}
    jobs: list[tuple[str, dict[str, str], tw.Kernel, Any]] = [
        ("add", written, examples["add"], {"N": 256 * 128, "T": f32}),
        ("layout", written, double, small),
        ("softmax", written, examples["softmax"], small | {"T": f32}),
        ("matmul", written, examples["matmul"], small | {"K": 64, "T": bf16}),
        ("scatter", written, put_rows, small | {"K": 32}),
        ("add", vendors, examples["add"], {"N": 1024 * 4096, "T": bf16}),
        ("softmax", vendors, examples["softmax"], large),
        ("rms_norm", vendors, examples["rms_norm"], large),
        ("matmul", vendors, examples["matmul"], large | {"K": 1024}),
        ("linear_gelu", vendors, examples["linear_gelu"], large | {"K": 1024}),
        ("gather", vendors, take_rows, {"M": 4096, "N": 1024, "K": 512}),
        ("attention", vendors, examples["causal_attention"], {"B": 1, "H": 8, "S": 1024, "D": 128, "T": bf16}),
    ]
    return [
        Comparison(
            name,
            "hand-written" if peers is written else "furiosa-kernels",
            dm.cycles(tw.printed_kernels(ours, "dm", options, **fixed)[0].source),
            dm.cycles(peers[name]),
        )
        for name, peers, ours, fixed in jobs
        if name in names or not names
    ]


def plan_matmul(size: int) -> tuple[float, float]:
    """The seconds and the megabytes of Python's heap that it takes from the kernel's source to its plan and TCL."""
    matmul = runpy.run_path(str(EXAMPLES))["matmul"]
    tracemalloc.start()
    start = time.perf_counter()
    dm.print_tcl(dm.make_plan(trace(matmul, {"M": size, "K": size, "N": size, "T": bf16}).program))
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def main() -> int:
    verdicts = []
    print(f"{'kernel':<13}{'peer':<17}{'ours':>8}{'theirs':>8}  ratio, goal {GOAL}, or {ATTENTION_GOAL} for attention")
    for each in compare():
        verdicts.append(each.is_met)
        figures = f"{each.ours:>8}{each.theirs:>8}  {each.ours / each.theirs:.2f}"
        print(f"{each.name:<13}{each.peer:<17}{figures} {'met' if each.is_met else 'MISSED'}")
    seconds, megabytes = plan_matmul(4096)
    verdicts.append(seconds < 2 and megabytes < 200)
    verdict = "met" if verdicts[-1] else "MISSED"
    print(f"planning a 4096³ matmul: {seconds:.2f} s and {megabytes:.1f} MB, goal 2 s and 200 MB: {verdict}")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
