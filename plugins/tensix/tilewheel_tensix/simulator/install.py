"""Sets up the simulator: `tilewheel-tensix-setup`."""

from __future__ import annotations

from pathlib import Path

from tilewheel.vendor import Installation, conda, run_step

GUEST = Path(__file__).with_name("guest")
"""Scripts for the simulator's own Python, which has ttnn and no tilewheel."""

_METALIUM, _WOLFPINE = "0.59.0", "2.2"
_LIBRARIES = ("python=3.10", "pip", "numpy<2", "libhwloc=2.11.2", "libnuma", "gmp", "mpfr", "mpc", "loguru", "networkx")
_BARE = (f"tt-metalium={_METALIUM}", "python-graphviz", "libboost-headers")


def _fill(root: Path) -> None:
    python = root / "env/bin/python"
    # The bare ones' dependencies would bring PyTorch and Graphviz itself, which nothing here calls.
    conda(root / "env", *_LIBRARIES, bare=_BARE)
    run_step(python, "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore", f"wolfpine=={_WOLFPINE}")
    run_step(python, "-I", GUEST / "mend.py", root)


SIMULATOR = Installation(
    "the Tensix simulator",
    "tilewheel-tensix-setup",
    f"metalium-{_METALIUM}-wolfpine-{_WOLFPINE}",
    _fill,
    "Installs tt-metalium and the wolfpine simulator (1.3 GB)",
)
main = SIMULATOR.main
