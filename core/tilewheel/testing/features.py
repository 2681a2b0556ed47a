"""The feature table: a row for each feature of the conformance cases, and a column for each backend."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewheel.testing import CASES

_CORNER = "Feature"
_WORST_FIRST = ("FAILS", "refuses", "not run", "differs", "passes")


def write_column(path: Path, outcomes: Iterable[Sequence[str]]) -> None:
    """Sets one backend's column from its (backend, case, outcome)s, and keeps the rest of the file."""
    by_backend: dict[str, dict[str, str]] = {}
    for backend, case, outcome in outcomes:
        by_backend.setdefault(backend, {})[case] = outcome
    lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
    start = next((number for number, line in enumerate(lines) if line.startswith(f"| {_CORNER} |")), len(lines))
    stop = next((number for number in range(start, len(lines)) if not lines[number].startswith("|")), len(lines))
    head, *rows = [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in lines[start:stop]] or [[]]
    columns = {
        name: {row[0]: row[place] for row in rows[1:] if place < len(row)} for place, name in enumerate(head) if place
    }
    features = sorted({case.feature for case in CASES}, key=str.lower)
    for backend, found in by_backend.items():
        cells = {f: {found.get(case.name, "not run") for case in CASES if case.feature == f} for f in features}
        columns[backend] = {feature: min(cells[feature], key=_WORST_FIRST.index) for feature in features}
    table = [[_CORNER, *columns], ["---"] * (1 + len(columns))]
    table += [[feature, *(column.get(feature, "not run") for column in columns.values())] for feature in features]
    lines[start:stop] = [f"| {' | '.join(row)} |" for row in table]
    path.write_text("\n".join(lines) + "\n", "utf-8")
