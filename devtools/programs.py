"""`python -m devtools.programs FOLDER` installs actionlint there, and whatever else the tests call and PATH lacks."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from tilewheel.vendor import conda

_PACKAGES = {"git": "git", "bash": "bash", "c++": "gxx", "ar": "binutils", "ln": "coreutils"}

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    # Cleared first, since it may be on the PATH itself.
    shutil.rmtree(folder, ignore_errors=True)
    conda(folder, "actionlint", *(package for program, package in _PACKAGES.items() if not shutil.which(program)))
