"""The page of features: a table of each backend's conformance, and a table of the refusals that each may give."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewheel.backend.discovery import split_target
from tilewheel.errors import ConfigError
from tilewheel.testing import CASES, GRADIENT_CASES

_CORNER = "Feature"
_REFUSALS_CORNER = "Backends"
_WORST_FIRST = ("FAILS", "refuses", "differs", "passes", "not run")


def _table(lines: Sequence[str], corner: str) -> tuple[slice, list[list[str]]]:
    """Where the table with this first heading lies, and its cells."""
    start = next((number for number, line in enumerate(lines) if line.startswith(f"| {corner} |")), len(lines))
    stop = next((number for number in range(start, len(lines)) if not lines[number].startswith("|")), len(lines))
    return slice(start, stop), [[cell.strip() for cell in line.strip(" |").split("|")] for line in lines[start:stop]]


def _cell(outcomes: Sequence[str]) -> str:
    worst, ran = min(outcomes, key=_WORST_FIRST.index), sum(outcome != "not run" for outcome in outcomes)
    return worst if ran in (0, len(outcomes)) else f"{worst} ({ran} of {len(outcomes)} run)"


def write_column(path: Path, outcomes: Iterable[Sequence[str]]) -> None:
    """Sets one backend's column from its (backend, case, outcome)s, and keeps the rest of the file."""
    by_backend: dict[str, dict[str, str]] = {}
    for backend, case, outcome in outcomes:
        by_backend.setdefault(backend, {})[case] = outcome
    lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
    span, cells = _table(lines, _CORNER)
    head, *rows = cells or [[]]
    columns = {
        name: {row[0]: row[place] for row in rows[1:] if place < len(row)} for place, name in enumerate(head) if place
    }
    cases = (*CASES, *GRADIENT_CASES)
    features = sorted({case.feature for case in cases}, key=str.lower)
    for backend, found in by_backend.items():
        columns[backend] = {
            feature: _cell([found.get(case.name, "not run") for case in cases if case.feature == feature])
            for feature in features
        }
    table = [[_CORNER, *columns], ["---"] * (1 + len(columns))]
    table += [[feature, *(column.get(feature, "not run") for column in columns.values())] for feature in features]
    lines[span] = [f"| {' | '.join(row)} |" for row in table]
    path.write_text("\n".join(lines) + "\n", "utf-8")


@dataclass(frozen=True)
class Refusal:
    backends: Sequence[str]
    feature: str
    phrases: Sequence[str]

    def covers(self, target: str, message: str) -> bool:
        return split_target(target)[0] in self.backends and any(phrase in message for phrase in self.phrases)


def read_refusals(path: Path) -> list[Refusal]:
    """The rows of `| Backends | Feature | The message has |`, in which names and phrases stand in backquotes."""
    _, rows = _table(path.read_text("utf-8-sig", "replace").splitlines(), _REFUSALS_CORNER)
    if not rows or any(len(row) != 3 for row in rows):
        raise ConfigError(
            f"{path} has no table of refusals", hint="give it three columns: | Backends | Feature | The message has |"
        )
    quoted = re.compile("`([^`]+)`").findall
    return [Refusal(quoted(backends), feature, quoted(phrases)) for backends, feature, phrases in rows[2:]]
