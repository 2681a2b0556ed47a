"""`TensixBackend`: from a verified `SpatialProgram` to sources, a wheel's artifact, or a standalone project."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from tilewheel.backend import Artifact, LaunchedArtifact, PrintedKernel
from tilewheel.ir import Mode

from tilewheel_tensix.chips import SpatialTarget, chip
from tilewheel_tensix.printing import KERNEL_HEADERS, shipped
from tilewheel_tensix.printing.host import print_host
from tilewheel_tensix.printing.kernels import print_kernel
from tilewheel_tensix.spatial import ROLES, SpatialProgram
from tilewheel_tensix.verifier import verify


@runtime_checkable
class SpatialBackend(Protocol):
    """A backend for a grid of cores that pass tiles through buffers."""

    def name(self) -> str: ...

    def target(self) -> SpatialTarget: ...

    def lower(self, program: SpatialProgram) -> Artifact: ...


@dataclass(frozen=True)
class TensixArtifact:
    """A CMake project that needs only Metalium."""

    kernels: tuple[PrintedKernel, ...]
    host: str = field(repr=False)
    cmake_lists: str = field(repr=False)

    @property
    def files(self) -> dict[str, str]:
        """Its text, headers included, by relative path."""
        return {
            "CMakeLists.txt": self.cmake_lists,
            "host.cpp": self.host,
            "tilewheel_host.h": shipped("include/tilewheel_host.h"),
            **{f"kernels/{name}": text for name, text in _kernel_files(self.kernels).items()},
        }


class TensixBackend:
    """Every method verifies its program against this backend's chip first.

    Example:
        backend = TensixBackend(chip("wormhole"))
        reader, compute, writer = backend.printed_kernels(lower_to_spatial(program, backend.target()))
    """

    def __init__(self, target: SpatialTarget | None = None) -> None:
        self._target = target or chip()

    def name(self) -> str:
        return self._target.backend

    def target(self) -> SpatialTarget:
        return self._target

    def printed_kernels(self, program: SpatialProgram) -> list[PrintedKernel]:
        """The reader, the compute kernel and the writer. They do not depend on the fills."""
        program = self._verified(program)
        return [PrintedKernel(f"{role}.cpp", role, print_kernel(program, role)) for role in ROLES]

    def compute_kernel_source(self, program: SpatialProgram) -> str:
        return print_kernel(self._verified(program), "compute")

    def print_host(self, program: SpatialProgram) -> str:
        """A C++ program that makes the inputs, runs the kernels and compares with the interpreter's results.

        Raises:
            SpatialLowerError: If an input's fill is `External`, or a scalar has no value.
        """
        return print_host(self._verified(program))

    def lower_tensix(self, program: SpatialProgram) -> TensixArtifact:
        """The kernels and `print_host`'s program, as a project."""
        kernels = tuple(self.printed_kernels(program))
        return TensixArtifact(kernels, self.print_host(program), shipped("printing/CMakeLists.txt"))

    def lower(self, program: SpatialProgram) -> LaunchedArtifact:
        """The kernels, and a launcher that takes ttnn tensors. It needs no fills."""
        files = {**_kernel_files(self.printed_kernels(program)), "program.json": self._description(program)}
        return LaunchedArtifact(shipped("launcher.py"), {name: text.encode() for name, text in files.items()})

    def _verified(self, program: SpatialProgram) -> SpatialProgram:
        if not isinstance(program, SpatialProgram):
            raise TypeError(f"expected a SpatialProgram, which lower_to_spatial makes, not {type(program).__name__}")
        return verify(replace(program, target=self._target))

    def _description(self, program: SpatialProgram) -> str:
        """What launcher.py reads."""
        fields = ("index", "bytes", "page_bytes", "unpacks_exactly")
        description = {
            "name": program.source.name,
            "arch": self._target.arch,
            "columns": program.columns,
            "rows": program.rows,
            "semaphores": program.semaphores,
            "operands": [each.name for each in program.source.operands],
            "temporaries": [each.planes for each in program.temporaries],
            "written": [each.name for each in program.source.operands if each.mode is not Mode.IN],
            "scalars": {each.name: each.dtype.name for each in program.scalars},
            "buffer_indices": self._target.circular_buffers,
            "buffers": [
                {"dtype": each.dtype.name, **{name: getattr(each, name) for name in fields}}
                for each in program.allocations
            ],
        }
        return json.dumps(description, indent=1)


def _kernel_files(kernels: tuple[PrintedKernel, ...] | list[PrintedKernel]) -> Mapping[str, str]:
    return {each.name: each.source for each in kernels} | {name: shipped(f"include/{name}") for name in KERNEL_HEADERS}
