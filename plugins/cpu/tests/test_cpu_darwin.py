"""The call path and the conformance kernels, compiled and linked for both Macs by the Clang in `ziglang`."""

import shlex
import struct
from pathlib import Path

import pytest
import ziglang
from tilewheel.backend.discovery import find_target
from tilewheel.compiler.linking import Part, link_library
from tilewheel.compiler.lowering import Lowering, variants_for
from tilewheel.frontend import trace
from tilewheel.testing import CASES

from devtools import arm

KERNELS = {case.kernel.__name__: case.kernel for case in CASES}

# From <mach-o/loader.h> and <mach/machine.h>.
MAGIC, DYNAMIC_LIBRARY = 0xFEEDFACF, 6
CPU_TYPES = {"arm64": 0x0100000C, "x86_64": 0x01000007}

pytestmark = pytest.mark.skipif(not arm.CAN_EMULATE, reason="the cross build's Python headers are for x86-64 Linux")


@pytest.fixture
def build_for(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # `zig cc --version` leaves a file behind.

    def choose(machine):
        triple = f"{machine.replace('arm64', 'aarch64')}-macos.11.0"
        zig = Path(ziglang.__file__).with_name("zig")
        monkeypatch.setenv("CC", shlex.join([str(zig), "cc", "-target", triple, "-g0", f"-I{arm.python_headers()}"]))
        monkeypatch.setenv("_PYTHON_HOST_PLATFORM", f"macosx-11.0-{machine}")
        monkeypatch.setenv("ZIG_LOCAL_CACHE_DIR", str(tmp_path / "zig"))

    return choose


def assert_is_library(path, machine):
    magic, cpu_type, _, kind = struct.unpack_from("<4I", path.read_bytes())
    assert (magic, cpu_type, kind) == (MAGIC, CPU_TYPES[machine], DYNAMIC_LIBRARY)


def link(kernel, target, *, with_call_path):
    """Every variant of the kernel."""
    backend, found = find_target(target)
    lowerings = [
        Lowering(trace(kernel, each), backend, found, {}) for each in variants_for(kernel.signature, found, {})
    ]
    parts = [Part(each.sequence, each.artifacts(), backend.fault) for each in lowerings]
    return link_library(parts, with_call_path=with_call_path)


@pytest.mark.parametrize(
    ("machine", "target", "name"), [("arm64", "cpu:neon", "product_f64"), ("x86_64", "cpu:avx2", "fibonacci")]
)
def test_a_kernel_with_the_call_path(machine, target, name, build_for, monkeypatch):
    build_for(machine)
    # To keep the sample short. Zig would take longer to build its own runtime library than all of this.
    monkeypatch.setenv("CFLAGS", "-O1")
    monkeypatch.setenv("LDFLAGS", "-rtlib=none -undefined dynamic_lookup")
    assert_is_library(link(KERNELS[name], target, with_call_path=True), machine)


@pytest.mark.full
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("machine", CPU_TYPES)
def test_the_conformance_kernels(machine, name, build_for):
    """With no symbol left for the loader but the system's."""
    build_for(machine)
    assert_is_library(link(KERNELS[name], "cpu", with_call_path=False), machine)
