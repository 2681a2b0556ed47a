"""The errors that users meet, and the source locations that they point to."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

ErrorT = TypeVar("ErrorT", bound="Error")

_CONTEXT = 160
"""The characters shown on each side of a place in a very long line."""


@dataclass(frozen=True)
class Location:
    """A stretch of one line of a kernel file. Columns count characters from 0."""

    file: str
    line: int
    column: int
    end_column: int
    text: str
    caller: Location | None = None
    """The call through which this line was inlined."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column + 1}"

    def excerpt(self) -> str:
        """The line with a caret under the stretch."""
        start = max(len(self.text) - len(self.text.lstrip()), self.column - _CONTEXT)
        shown = self.text[start : self.column + _CONTEXT].rstrip().expandtabs(1)
        carets = "^" * max(1, min(self.end_column - self.column, _CONTEXT))
        return f"    {shown}\n    {' ' * (self.column - start)}{carets}"


class Error(Exception):
    """The base of tilewheel's errors: what is wrong, where, and the way out."""

    def __init__(self, message: str, location: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.hint = hint

    def placed(self: ErrorT, location: Location | None) -> ErrorT:
        """This error, at `location` unless it has a place already."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        lines = [self.message]
        if self.location is not None:
            lines = [f"{self.location}: {self.message}", *[self.location.excerpt()] * bool(self.location.text)]
            callers = []
            caller = self.location.caller
            while caller is not None:
                callers.append(f"  called from {caller}: {caller.text.strip()}")
                caller = caller.caller
            lines += dict.fromkeys(callers)
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class KernelError(Error):
    """A fault in a kernel's source."""


class LowerError(Error):
    """A valid kernel that a target cannot run. The message names the target and its limit."""


class ConfigError(Error):
    """A fault in `[tool.tilewheel]`, an option, a plugin or the tools that a build needs."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """`did you mean "x"? `, if one of `known` is close to `word`."""
    by_lowercase = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f'did you mean "{by_lowercase[close[0]]}"? ' if close else ""
