"""The keys of `[tool.tilewheel.options.cpu]`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from tilewheel.backend import ConfigError, Options, check_options

MAX_TILE = 1 << 20


@dataclass(frozen=True)
class CpuOptions:
    tile: int | None = None
    """The largest size of every tile that the kernel leaves open."""
    tiles: Mapping[str, int] = field(default_factory=dict)
    """The same for the tile variables with these names."""
    threads: int | None = None
    """The most threads that a launch uses."""
    emulate_bf16_dot: bool = False
    """Take the path for the bf16 dot instruction of AVX-512 or Arm without it, to test that path on other chips."""


def read_options(options: Options) -> CpuOptions:
    check_options("cpu", options, dict.fromkeys(option.name for option in fields(CpuOptions)))
    read = CpuOptions(**options)
    if not isinstance(read.tiles, Mapping):
        raise ConfigError(f"the cpu option `tiles` is {read.tiles!r}", hint="write tiles = { m = 96, n = 256 }")
    numbers = {"tile": read.tile, "threads": read.threads} | {f"tiles.{k}": size for k, size in read.tiles.items()}
    for key, number in numbers.items():
        if number is not None and not (type(number) is int and 1 <= number <= MAX_TILE):
            raise ConfigError(f"the cpu option `{key}` is {number!r}", hint=f"use a whole number from 1 to {MAX_TILE}")
    return read
