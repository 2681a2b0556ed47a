"""Draws results as bars of speed relative to each one's fastest peer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.timing import Result

_LONGEST_BAR = 2.0


def draw(results: Sequence[Result], path: Path) -> None:
    # A work's first result is against its fastest peer; later ones are against the memory's limit or a slower peer.
    firsts = {result.work: result for result in reversed(results) if result.unit != "ratio"}
    shown = sorted(firsts.values(), key=lambda result: -result.ratio)
    rows = (len(shown) + 1) // 2
    figure = Figure(figsize=(11, 0.18 * rows + 0.6), layout="constrained")
    for axes, part in zip(figure.subplots(1, 2), (shown[:rows], shown[rows:]), strict=True):
        lengths = [min(result.ratio, _LONGEST_BAR) for result in part]
        bars = axes.barh([result.work for result in part], lengths, color="#2a7ab9")
        axes.bar_label(bars, [f"{result.ratio:.2f} × {result.peer}" for result in part], padding=3, fontsize=8)
        axes.axvline(1, color="#222", linewidth=0.8, zorder=0)
        axes.set(xlim=(0, _LONGEST_BAR + 1.8), ylim=(rows - 0.4, -0.6), xticks=[0, 1, 2])
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed on the CPU, relative to the fastest peer", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewheel"}):
        figure.savefig(path, metadata={"Date": None})
