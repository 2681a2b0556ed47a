"""Holds `[tool.tilewheel]` to its form, which is stated once, in schema.json."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewheel.build.documents import Document
from tilewheel.errors import ConfigError, Location, suggestion

_TYPES = {"object": dict, "array": list, "string": str, "integer": int}
_WORDS = {dict: "a table", list: "a list", str: "a string", int: "an integer", float: "a float", bool: "a boolean"}


def schema(tool_name: str = "tilewheel") -> dict[str, Any]:
    """The JSON schema of the table. validate-pyproject finds it through an entry point."""
    return dict(json.loads(Path(__file__).with_name("schema.json").read_bytes()))


def validate(table: object, document: Document) -> None:
    _check(table, schema(), (), document)


def _check(value: Any, form: Mapping[str, Any], path: tuple[str, ...], document: Document) -> None:
    """Holds `value` to the few keywords of JSON Schema that schema.json uses."""
    where = ".".join(("tool", "tilewheel", *path))

    def refusal(message: str) -> ConfigError:
        key = path[0] if path else "kernels"
        example = json.dumps(schema()["properties"][key]["examples"][0])
        as_toml = re.sub(r'"(\w+)": ', r"\1 = ", example)
        return ConfigError(message, locate_key(document, *path), f"for example, {key} = {as_toml}")

    allowed = [_TYPES[name] for name in ([form["type"]] if isinstance(form["type"], str) else form["type"])]
    if type(value) not in allowed:
        wanted, found = " or ".join(_WORDS[kind] for kind in allowed), _WORDS.get(type(value), "a date or time")
        raise refusal(f"{where} holds {found} where {wanted} belongs")
    if isinstance(value, list):
        if len(value) < form.get("minItems", 0):
            raise refusal(f"{where} is empty")
        for item in value:
            _check(item, form["items"], path, document)
    if isinstance(value, dict):
        named = form.get("properties", {})
        for key, item in value.items():
            inner = named.get(key, form.get("additionalProperties"))
            if inner is False:
                keys = f"{suggestion(key, named)}Its keys are {', '.join(named)}"
                raise ConfigError(f'[{where}] has no key "{key}"', locate_key(document, *path, key), keys)
            if inner is not None:
                _check(item, inner, (*path, key), document)
        for key in form.get("required", ()):
            if key not in value:
                raise refusal(f'[{where}] lacks the key "{key}"')


def locate_key(document: Document, *keys: str) -> Location:
    """Where the key that these lead to stands in the table."""
    heading = re.search(r"^[ \t]*\[[ \t]*tool\.tilewheel", document.text, re.MULTILINE)
    return document.find("tilewheel", *keys, start=heading.start() if heading else 0)
