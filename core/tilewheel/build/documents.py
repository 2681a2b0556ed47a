"""Places in pyproject.toml and in the tuning file, whose parsers keep none."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path

from tilewheel.errors import ConfigError, Location

MAX_BYTES = 1 << 24

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True)
class Document:
    name: str
    text: str = field(repr=False)

    @staticmethod
    def read(path: Path) -> Document:
        """A BOM stays, as the first character."""
        start = Document(path.name, "").at(0)
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"this file is over the limit of {MAX_BYTES} bytes", start)
        data = path.read_bytes()
        try:
            return Document(path.name, data.decode())
        except UnicodeDecodeError as error:
            if data.startswith(_UTF16_MARKS):
                raise ConfigError("this file is UTF-16, not UTF-8", start, "save it as UTF-8") from error
            place = Document(path.name, data.decode(errors="replace")).at(len(data[: error.start].decode()))
            raise ConfigError(f"this file is not UTF-8: {error.reason}", place, "save it as UTF-8") from error

    def at(self, start: int, length: int = 1) -> Location:
        begin = self.text.rfind("\n", 0, start) + 1
        line = self.text[begin:].partition("\n")[0].rstrip()
        return Location(self.name, self.text.count("\n", 0, start) + 1, start - begin, start - begin + length, line)

    def at_line(self, line: int, column: int) -> Location:
        """Both count from 1."""
        return self.at(sum(len(earlier) + 1 for earlier in self.text.split("\n")[: line - 1]) + column - 1)

    def find(self, *words: str, start: int = 0) -> Location:
        """The last of `words` that can be found, each after the one before and not in a comment's line."""
        span = start, start + 1
        for word in filter(None, words):
            pattern = re.compile(rf"^[ \t]*#.*|(?<![\w/])({re.escape(word)})(?![\w/])", re.MULTILINE)
            if found := next((match for match in pattern.finditer(self.text, start) if match[1]), None):
                span, start = found.span(), found.end()
        return self.at(span[0], span[1] - span[0])
