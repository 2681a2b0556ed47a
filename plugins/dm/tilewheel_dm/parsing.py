"""Reads a mapping from its text."""

from __future__ import annotations

import re

from tilewheel.ir import Location

from tilewheel_dm.mappings import Axis, Broadcast, Mapping, MappingError, Reframe, paired

MAX_TOKENS = 256
MAX_DIGITS = 30


class _Parser:
    def __init__(self, text: str, extents: dict[str, int]) -> None:
        self._text = text
        self._extents = extents
        self._tokens = re.finditer(r"[0-9]+|\w+|\S|\Z", text)
        self._count = 0
        self._last = self._next = next(self._tokens)

    def place(self) -> Location:
        """Of the token that was taken last."""
        return Location("<mapping>", 1, *self._last.span(), re.sub(r"\s", " ", self._text))

    def _take(self, pattern: str, expected: str) -> str:
        self._last, self._next = self._next, next(self._tokens, self._next)
        self._count += bool(token := self._last[0])
        if self._count > MAX_TOKENS:
            raise MappingError(f"this mapping is past the limit of {MAX_TOKENS} tokens")
        if not re.fullmatch(pattern, token):
            raise MappingError(f"expected {expected}, not {repr(token) if token else 'the end'}")
        return token

    def _number(self, digits: str) -> int:
        if len(digits) > MAX_DIGITS:
            raise MappingError(f"this number is past the limit of {MAX_DIGITS} digits")
        return int(digits)

    def sequence(self, end: str, expected: str) -> Mapping:
        parts = [self._term()]
        while self._take(f",|{end}", expected) == ",":
            parts.append(self._term())
        return paired(*parts)

    def _term(self) -> Mapping:
        first = self._take(r"\[|[0-9]+|[^\W\d]\w*", "an axis, a number or `[`")
        if first == "[":
            result = self.sequence(r"\]", "`]`")
        elif first.isdecimal():
            result = Broadcast(self._number(first))
        elif first in self._extents:
            result = Axis(first, self._extents[first])
        else:
            raise MappingError(f"the axis {first} has no extent: pass one, as in {first}=8")
        while self._next[0] in ("/", "%", "=", "#"):
            symbol = self._take(".", "an operator")
            result = Reframe(result, symbol, self._number(self._take("[0-9]+", "a number")))  # type: ignore[arg-type]
        return result


def mapping(text: str, /, **extents: int) -> Mapping:
    """Parses a mapping. `/ % = #` bind alike, from the left and before `,`; brackets group.

    Example:
        mapping("C, D # 64", C=13, D=61).index(64) == {"C": 1, "D": 0}
    """
    parser = _Parser(text, extents)
    try:
        return parser.sequence("", "`,` or an operator")
    except MappingError as error:
        error.location = parser.place()
        raise
