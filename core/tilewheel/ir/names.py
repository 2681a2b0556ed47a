"""Turns the author's names and text into what is safe to print as code."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence

from tilewheel.errors import Location
from tilewheel.ir.dtypes import DType


def ascii_identifier(name: str) -> str:
    """`name` in ASCII letters and digits, with single underscores between them. It may be a keyword."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = "_".join(re.findall("[A-Za-z0-9]+", plain))
    return words if words[:1].isalpha() else f"v{words}"


class Names:
    """Gives each thing its own identifier, close to the author's name for it.

    Each ends in `_` or in `_` and a number, so none is a keyword, a macro or a name of the backend's own.
    """

    def __init__(self) -> None:
        self._given: dict[Hashable, str] = {}
        self._counts: dict[str, int] = {}

    def fresh(self, name: str) -> str:
        stem = ascii_identifier(name or "t")
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}_" if count == 1 else f"{stem}_{count}"

    def of(self, thing: Hashable) -> str:
        """The identifier of a value, axis or memory: the same each time."""
        if thing not in self._given:
            self._given[thing] = self.fresh(getattr(thing, "name", ""))
        return self._given[thing]


def variant_text(variant: Mapping[str, object]) -> str:
    """`T=f32, D=64`, as messages name a variant."""
    return ", ".join(f"{name}={value}" for name, value in variant.items())


def c_string(text: str) -> str:
    """A C string literal that holds `text` as UTF-8."""
    plain = {*range(32, 127)} - {*b'"\\?'}
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return '"' + "".join(escaped).replace("\\012", "\\n") + '"'


def bare(expression: str) -> str:
    """`expression` without parentheses around the whole."""
    depth = 0
    for character in expression[:-1]:
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return expression
    return expression[1:-1] if expression.startswith("(") else expression


def printf_arguments(texts: Sequence[str], fields: Sequence[tuple[str, DType, str]], long: str, end: str) -> str:
    """From the spec, dtype and value of each field. `long` marks a 64-bit integer, and `end` closes the line."""
    specs = [f"%{spec[:-1]}{long * (dtype.is_integer and dtype.bits == 64)}{spec[-1]}" for spec, dtype, _ in fields]
    pattern = "".join(text.replace("%", "%%") + spec for text, spec in zip(texts, [*specs, end], strict=True))
    return ", ".join([c_string(pattern), *(value for *_, value in fields)])


def source_place(location: Location) -> str:
    """`file.py:12`. It holds no folder, so that builds repeat."""
    return f"{os.path.basename(location.file)}:{location.line}"


def source_note(location: Location) -> str:
    """`file.py:12: the line`, safe inside a line comment."""
    note = f"{source_place(location)}: {location.text.strip()}"
    return re.sub(r"[^ -~]|\\", " ", note).replace("??", "? ?").replace("*/", "* /").rstrip()
