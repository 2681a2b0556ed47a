"""What passes between the core and a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewheel.errors import Location, LowerError
from tilewheel.ir import Array, DType, Memory, Number, Program, Value

Options = Mapping[str, Any]


@dataclass(frozen=True)
class MatrixShape:
    """One product that a matrix unit of the chip performs."""

    unit: str
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True, kw_only=True)
class Target:
    """A chip. A backend subclasses this to add what its lowering needs."""

    backend: str
    arch: str
    description: str
    dtypes: tuple[DType, ...]
    archs: tuple[str, ...] = ()
    """Every architecture that the backend knows, for `tilewheel targets`."""
    limits: Mapping[str, int] = field(default_factory=dict, hash=False)
    matrix_shapes: tuple[MatrixShape, ...] = ()
    needs_fixed_extents: bool = False
    """If so, its programs have no `dims`: builds read `[tool.tilewheel.shapes]`, and `tw.compile` the call."""
    native: tuple[str, ...] = ()
    """What it does itself, of the rows of `ir.OPS` that have an expansion and of the nodes "fold", "take" and "sort".

    The core expands the others.
    """
    parallelism: int = 1
    """How many instances fill the machine. The core splits the long loops of a launch that has far fewer."""
    accurate_depth: int | None = None
    """The most terms over which its f32 dots keep their accuracy, if there is a limit. The core splits longer ones."""
    works_in_place: bool = False
    """Whether its native code writes a cell once, after every load of that cell which it or an earlier store needs.

    If so, an output that is the input of a map or of a row's normalisation needs no copy of that input.
    """

    plain_adds: int | None = None
    """If it makes some `+=` straight to their cells, the most that a cell takes. The core spreads more over copies."""

    has_shared: bool = True
    """Whether its programs may have `Shared` memory. If not, the tiles that passes put aside go to scratch."""

    device: str | None = None
    """DLPack's name for the device whose arrays pick this target in a plain call, if that is not the backend's name."""

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}"

    def refusal(self, limit: str, location: Location, way_out: str) -> LowerError:
        """The error for what this target cannot do: `raise target.refusal("has no f64", ...)`."""
        return LowerError(f"{self} {limit}", location, way_out)

    def require_dtypes(self, things: Iterable[Value | Memory]) -> None:
        """Refuses the first whose dtype is not among `dtypes`."""
        for thing in things:
            if thing.dtype not in self.dtypes:
                way_out = f"use one of {', '.join(map(str, self.dtypes))}, or leave this target out"
                raise self.refusal(f"has no {thing.dtype}", thing.location, way_out)


@dataclass(frozen=True)
class PrintedKernel:
    name: str
    """A file name, with its suffix."""
    role: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Template:
    """What `tilewheel init` adds to a package for a target. In the texts, `$package` is the package's name."""

    dependencies: tuple[str, ...] = ()
    jobs: str = ""
    """The end of its GitHub workflow."""
    tests: str = ""
    """The end of its test file."""
    published_arch: str | None = None
    """What its workflow builds in place of the target, if published wheels are to serve more chips."""


@dataclass(frozen=True)
class Remark:
    """Why a line of the kernel takes a slow path."""

    location: Location
    reason: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a backend would run one launch."""

    path: str
    """A few words on the kind of code, such as the matrix unit that it uses."""
    blocks: int | None = None
    """The pieces of work that can run side by side."""
    threads: int | None = None
    """Of each block."""
    tiles: Mapping[str, int] = field(default_factory=dict)
    """The size of each tile, by the name of its axis."""
    remarks: tuple[Remark, ...] = ()


@dataclass(frozen=True)
class Source:
    """A C file to compile. Programs of one build may give the same one, which is then compiled once."""

    name: str
    text: str = field(repr=False)
    flags: tuple[str, ...] = ()
    """For GCC or Clang. The same `name` with other flags is another object file."""


@dataclass(frozen=True)
class Artifact:
    """What `lower` makes of one program: a `NativeArtifact` or a `LaunchedArtifact`."""


@dataclass(frozen=True)
class NativeArtifact(Artifact):
    """C that defines `const tw_kernel_table <program.symbol>`, as tilewheel_backend.h declares it."""

    sources: tuple[Source, ...]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Text by file name, for the sources to `#include "name"`."""
    blobs: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Bytes by C identifier. Each is linked in as `const tw_blob identifier`."""
    link_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class LaunchedArtifact(Artifact):
    """Data files, and a Python module that launches them with only the vendor's runtime.

    The module defines `load(files)`, which takes `files` and returns `launch(operands, extents, scalars)`.
    That is called with checked arguments, as a `Launch` is.

    For a device whose tensors are not NumPy arrays, it also defines `describe(tensor)`, which returns
    `(dtype name, shape)` or None for a foreign object, `allocate(shape, dtype_name, like)` and `clear(tensor)`.
    """

    launcher: str = field(repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)


Launch = Callable[[Mapping[str, Array], Mapping[str, int], Mapping[str, Number]], None]
"""Runs a program in place on its operands, the value of every Dim, and its scalars, each by name.

The core has checked them, allocated omitted operands, and cleared those that must start as zeros.
"""

Simulator = Callable[[Program, Artifact], Launch]
"""Runs what `lower` gave for a program on NumPy arrays, with no device."""
