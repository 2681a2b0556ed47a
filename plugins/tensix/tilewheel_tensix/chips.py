"""The chips, their limits, and the options that steer the lowering."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tilewheel.backend import ConfigError, LowerError, MatrixShape, Options, Target
from tilewheel.ir import DTYPES, Location, Number, bf16, f32

TILE = 32
KIB = 1024


def tiles_in(length: int) -> int:
    """How many rows, or columns, of tiles hold `length` elements. Even none take one."""
    return max(1, -(-length // TILE))


class SpatialLowerError(LowerError):
    """A kernel that a Tensix chip cannot run, or a `SpatialProgram` that breaks one of its rules."""


@dataclass(frozen=True, kw_only=True)
class SpatialTarget(Target):
    """A grid of Tensix cores. The limits are each core's."""

    columns: int
    rows: int
    l1_bytes: int
    circular_buffers: int
    dram_alignment: int
    dram_bytes_per_cycle: int
    reader_code_bytes: int
    l1_reserved_bytes: int = 112 * KIB
    """Below the circular buffers: firmware, mailboxes, and the kernels' code and arguments."""
    code_bytes: int = 68 * KIB
    """For the three kernels together."""
    semaphores: int = 16
    runtime_arguments: int = 341
    destination_tiles: int = 4
    """Of f32, in the half of the destination registers that the packer is not draining."""

    @property
    def cores(self) -> int:
        return self.columns * self.rows

    @property
    def buffer_bytes(self) -> int:
        return self.l1_bytes - self.l1_reserved_bytes

    def refusal(self, limit: str, location: Location, way_out: str) -> SpatialLowerError:
        return SpatialLowerError(f"{self} {limit}", location, way_out)


_CHIPS = {
    "wormhole": {
        "columns": 8,
        "rows": 8,
        "l1_bytes": 1464 * KIB,
        "circular_buffers": 32,
        "dram_alignment": 32,
        "dram_bytes_per_cycle": 288,
        "reader_code_bytes": 16 * KIB,
    },
    "blackhole": {
        "columns": 13,
        "rows": 10,
        "l1_bytes": 1536 * KIB,
        "circular_buffers": 64,
        "dram_alignment": 64,
        "dram_bytes_per_cycle": 379,
        "reader_code_bytes": 68 * KIB,
    },
}


def chip(arch: str | None = None) -> SpatialTarget:
    """The target called `arch`: "wormhole", which is the default, or "blackhole"."""
    arch = "wormhole" if arch is None else arch.lower()
    if arch not in _CHIPS:
        raise ConfigError(f"tensix has no architecture {arch!r}", hint=f"choose from {', '.join(_CHIPS)}")
    limits: dict[str, Any] = _CHIPS[arch]
    return SpatialTarget(
        backend="tensix",
        arch=arch,
        description=f"Tenstorrent {arch.title()}, {limits['columns']}×{limits['rows']} Tensix cores",
        dtypes=tuple(dtype for dtype in DTYPES if dtype.bits <= 32),
        archs=tuple(_CHIPS),
        limits=limits,
        matrix_shapes=tuple(MatrixShape("matmul_tiles", TILE, TILE, TILE, dtype, f32) for dtype in (bf16, f32)),
        needs_fixed_extents=True,
        native=("fma",),
        **limits,
    )


@dataclass(frozen=True)
class Settings:
    """The backend's options, checked."""

    cores: tuple[int, int]
    """How many columns and rows of cores to use."""
    multicast: bool | None = None
    """Whether cores share operand tiles where they can. None leaves it to the estimate of time."""
    exact_dots: bool = True
    """Whether f32 dots run on the vector engine, which keeps every bit of an operand."""
    exact_nans: bool = True
    """Whether the reader and the writer convert bf16 for the vector engine, since the hardware's way loses NaN."""
    tiles: Mapping[str, int] = field(default_factory=dict)
    """The size of a `tiles` loop, by its variable's name."""
    scalars: Mapping[str, Number] = field(default_factory=dict)
    """What a bundle's host program passes for scalar arguments, in place of their defaults."""

    @staticmethod
    def of(target: SpatialTarget, options: Options) -> Settings:
        def require(holds: bool, name: str, wanted: str) -> None:
            if not holds:
                raise ConfigError(f"the option {name} = {options[name]!r} of {target} is not {wanted}")

        known = [option.name for option in fields(Settings)]
        for name in sorted(options.keys() - known):
            raise ConfigError(f"{target} has no option {name!r}", hint=f"its options are {', '.join(known)}")
        most = (target.columns, target.rows)
        cores, tiles = options.get("cores", most), options.get("tiles", {})
        require(
            isinstance(cores, list | tuple)
            and len(cores) == 2
            and all(type(count) is int and 0 < count <= limit for count, limit in zip(cores, most, strict=True)),
            "cores",
            f"[columns, rows], from [1, 1] to {list(most)}",
        )
        require(
            isinstance(tiles, Mapping) and all(type(size) is int and 0 < size <= 2**20 for size in tiles.values()),
            "tiles",
            "a table of sizes from 1 to 1048576, such as { m = 64 }",
        )
        scalars = options.get("scalars", {})
        require(
            isinstance(scalars, Mapping) and all(isinstance(value, int | float) for value in scalars.values()),
            "scalars",
            "a table of numbers, such as { eps = 1e-6 }",
        )
        for name in ("multicast", "exact_dots", "exact_nans"):
            require(isinstance(options.get(name, False), bool), name, "true or false")
        return Settings(**{**options, "cores": tuple(cores)})
