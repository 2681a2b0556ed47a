"""C-family text: lines that can be filled in out of order, and libraries from which only what is used is printed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewheel.ir import DTYPES, DType, Location, source_note

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|"(?:\\.|[^"\\])*"')
_DEFINED = re.compile(r"#define (\w+)|typedef [^;]*?(\w+);|struct [^{]*?(\w+) \{|\b(tw_\w+)\(")


@dataclass
class Code:
    """Lines, and places that were left open for more."""

    location: Location | None = None
    items: list[str | Code] = field(default_factory=list)

    def place(self, location: Location | None = None) -> Code:
        self.items.append(inner := Code(location))
        return inner

    def _lines(self, location: Location | None) -> Iterator[tuple[str, Location | None]]:
        for item in self.items:
            if isinstance(item, str):
                yield item, location
            else:
                yield from item._lines(item.location or location)

    def text(self, depth: int = 0) -> str:
        """Indented by its braces, with a comment wherever the source line changes."""
        lines, noted = [], None
        for line, location in self._lines(self.location):
            closes = line.startswith("}")
            depth -= closes
            if location and not closes and (note := source_note(location)) != noted:
                lines.append(f"{'  ' * depth}// {note}")
                noted = note
            lines.append("  " * depth + line)
            depth += line.endswith("{")
        return "\n".join(lines)


def identifiers(text: str) -> list[str]:
    """Those of `text` outside comments and strings, in order, each once."""
    return list(dict.fromkeys(re.findall(r"\b[A-Za-z_]\w*", _COMMENT_OR_STRING.sub("", text))))


def all_of(conditions: list[str]) -> str:
    return " && ".join(dict.fromkeys(conditions))


class Library:
    """Types, macros and polyfills, of which a kernel gets those that it uses, once.

    Each paragraph of a header defines one name. One whose name ends in `_T` is a template: `tw_mod_T` gives
    `tw_mod_i32`, with `T` as i32, `U` as u32, and `T_BITS`, `T_MIN` and `T_MAX` as numbers. A later header
    overrides an earlier one, and an exact name a template.
    """

    def __init__(self, *headers: str) -> None:
        self._paragraphs: dict[str, str] = {}
        for header in headers:
            for paragraph in header.strip().split("\n\n"):
                if defined := _DEFINED.search(_COMMENT_OR_STRING.sub("", paragraph)):
                    self._paragraphs[next(filter(None, defined.groups()))] = paragraph

    def _definition(self, name: str) -> str | None:
        stem, _, suffix = name.rpartition("_")
        dtype = next((dtype for dtype in DTYPES if dtype.name == suffix), None)
        if name in self._paragraphs or dtype is None or f"{stem}_T" not in self._paragraphs:
            return self._paragraphs.get(name)
        words = _template_words(dtype)
        return re.sub(r"\b(T_BITS|T_MIN|T_MAX|T|U)\b|_T\b", lambda word: words[word[0]], self._paragraphs[f"{stem}_T"])

    def needed_by(self, text: str) -> list[str]:
        """The definitions that `text` needs, each after those that it needs itself."""
        seen: set[str] = set()

        def visit(user: str) -> Iterator[str]:
            for name in identifiers(user):
                if name not in seen:
                    seen.add(name)
                    if definition := self._definition(name):
                        yield from visit(definition)
                        yield definition

        return list(visit(text))


def _template_words(dtype: DType) -> dict[str, str]:
    words = {"T": dtype.name, "_T": f"_{dtype}", "U": f"u{dtype.bits}", "T_BITS": str(dtype.bits)}
    if dtype.is_integer:
        words |= {"T_MIN": integer_literal(int(dtype.min), dtype), "T_MAX": integer_literal(int(dtype.max), dtype)}
    return words


def integer_literal(number: int, dtype: DType) -> str:
    if dtype.bits >= 32 and number == dtype.min < 0:
        return f"({integer_literal(number + 1, dtype)} - 1)"
    digits = f"{number}u" if dtype.kind == "unsigned" and dtype.bits >= 32 else str(number)
    if dtype.bits != 32:
        return f"(({dtype}){digits})"
    return f"({digits})" if number < 0 else digits
