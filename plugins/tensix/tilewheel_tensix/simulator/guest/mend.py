"""mend.py DIR: fits tt-metalium 0.59 and wolfpine 2.2 to each other."""

# mypy: disable-error-code="import-not-found, import-untyped"

import mmap
import shutil
import struct
import sys
from pathlib import Path
from typing import Any

import yaml
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile


def pages(segment: Any) -> set[int]:
    first, last = segment["p_vaddr"], segment["p_vaddr"] + segment["p_memsz"] - 1
    return set(range(first // mmap.PAGESIZE, last // mmap.PAGESIZE + 1))


def mend_executable(path: Path) -> bool:
    """The loader writes to .dynamic, so no read-only segment may share a page with it."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return False
        elf = ELFFile(file)
        dynamic = {page for segment in elf.iter_segments("PT_DYNAMIC") for page in pages(segment)}
        edits = [
            (elf["e_phoff"] + index * elf["e_phentsize"] + 4, segment["p_flags"] | P_FLAGS.PF_W)
            for index, segment in enumerate(elf.iter_segments())
            if segment["p_type"] == "PT_LOAD" and not segment["p_flags"] & P_FLAGS.PF_W and pages(segment) & dynamic
        ]
    if not edits:
        return False
    image = bytearray(path.read_bytes())
    for offset, flags in edits:
        struct.pack_into("<I", image, offset, flags)
    path.unlink()  # it is a hard link into the package cache, which other environments share
    path.write_bytes(image)
    path.chmod(0o755)
    return True


root = Path(sys.argv[1])
metal = root / "env/libexec/tt-metalium"

files = (metal / "runtime/sfpi/compiler").rglob("*")
programs = [path for path in files if path.is_file() and path.stat().st_mode & 0o100]
print("mended", sum(map(mend_executable, programs)), "of the compiler's executables")

cores = metal / "tt_metal/core_descriptors"
shutil.copy(cores / "wormhole_b0_80_arch.yaml", cores / "wormhole_b0_versim_1x1_arch.yaml")

# The folder that TT_METAL_SIMULATOR names: the chip as the host sees it, and a script that the
# host starts. A session starts the simulator itself, so that it can end it; the script only links
# the address that the host has made up to the socket where the simulator listens.
simulator = root / "wormhole"
simulator.mkdir(exist_ok=True)
# wolfpine's own descriptor will not do: 0.59 cannot read its DRAM endpoints, and hangs silently.
chip = yaml.safe_load((metal / "tt_metal/soc_descriptors/wormhole_b0_80_arch.yaml").read_text())
(simulator / "soc_descriptor.yaml").write_text(yaml.safe_dump(chip | {"eth": []}))
(simulator / "run.sh").write_text('#!/bin/sh\nln -s "$SIM_SOCKET" "${NNG_SOCKET_ADDR#ipc://}"\n')
(simulator / "run.sh").chmod(0o755)
