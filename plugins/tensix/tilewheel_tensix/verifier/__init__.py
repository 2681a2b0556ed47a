"""Proves that a `SpatialProgram` fits its chip, that its buffers balance, and that it cannot deadlock.

The simulator accepts an illegal register, and a deadlock only hangs a chip, so nothing is printed without this.
"""

from __future__ import annotations

from tilewheel_tensix.spatial import SpatialProgram
from tilewheel_tensix.verifier.handshakes import verify_handshakes
from tilewheel_tensix.verifier.limits import verify_limits
from tilewheel_tensix.verifier.rules import verify_rules


def verify(program: SpatialProgram) -> SpatialProgram:
    """Returns `program`, or raises a `SpatialLowerError` for the first rule that it breaks."""
    verify_limits(program)
    verify_rules(program)
    verify_handshakes(program)
    return program
