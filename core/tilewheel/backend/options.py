"""Checks a backend's options, so that all backends word a mistake alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewheel.backend.contract import Options
from tilewheel.errors import ConfigError, suggestion


def check_options(backend: str, options: Options, choices: Mapping[str, Sequence[object] | None]) -> None:
    """Raises a `ConfigError` for an option that `choices` lacks, or a value that it does not list.

    Args:
        choices: The values of each option, or None for one that the backend checks itself.

    Example:
        check_options("mychip", options, {"rows": (16, 32, 64), "tiles": None})
    """
    for name, value in options.items():
        if name not in choices:
            known = f"Its options are {', '.join(choices)}" if choices else "It takes none"
            raise ConfigError(f"{backend} has no option {name!r}", hint=suggestion(str(name), choices) + known)
        allowed = choices[name]
        # The types count, since True == 1.
        if allowed is not None and not any(type(value) is type(each) and value == each for each in allowed):
            hint = f"choose from {', '.join(map(repr, allowed))}"
            raise ConfigError(f"{backend}'s option {name} cannot be {value!r}", hint=hint)
