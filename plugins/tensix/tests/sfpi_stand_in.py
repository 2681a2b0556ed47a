"""sfpi_stand_in.py SFPI ARGUMENTS...: takes the place of the compiler that the current ttnn calls, which no index has.

An older SFPI checks our kernels' C++ against ttnn's headers, with the include paths, macros, warnings and generated
files of the real command. It makes no code of them: each binary is an empty loop, which the mock device never runs.
"""

import subprocess
import sys
from pathlib import Path

EMPTY_PROGRAM = b'.section .start, "ax"\n.global _start\n_start: j _start\n'
# The real compiler has C++17 with parts of 20.
STANDARD = "-std=c++20", "-Wno-volatile"

sfpi, arguments = Path(sys.argv[1]), sys.argv[2:]
if "-o" not in arguments:
    # ttnn takes its ready-made firmware only with the compiler that made it.
    print("riscv-tt-elf-g++ (tenstorrent/sfpi:7.89.0[1050]) 15.1.0")
    sys.exit()
output = Path(arguments[arguments.index("-o") + 1])
compiler = [sfpi / "compiler/bin/riscv32-tt-elf-g++", *(word[:11] for word in arguments if word.startswith("-mcpu="))]
if "-Wl,--emit-relocs" in arguments:
    kept = [word for word in arguments if word.startswith(("-Wl,", "-T"))]
    link = [*compiler, "-nostdlib", *kept, "-x", "assembler", "-", "-o", output]
    sys.exit(subprocess.run(link, input=EMPTY_PROGRAM).returncode)
if "Kernel_Source_Code" in output.parts:
    kept = [word for word in arguments if word[:2] in ("-I", "-D", "-W") or word.endswith(".cc")]
    if subprocess.run([*compiler, "-fsyntax-only", *STANDARD, *kept, f"-I{sfpi}/include"]).returncode:
        sys.exit(1)
    print(output.parent.name, file=Path(sys.argv[0]).with_name("checked").open("a"))
if "-MF" in arguments:
    Path(arguments[arguments.index("-MF") + 1]).write_text(f"{output}: {sys.argv[0]}\n")
output.touch()
