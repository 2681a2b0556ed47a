"""The choices that one pipelined kernel makes beyond its tile sizes."""

from __future__ import annotations

from dataclasses import dataclass

from tilewheel_simt import Cluster


@dataclass(frozen=True)
class Design:
    has_engine: bool
    """Whether the chip has TMA."""
    cluster: Cluster | None = None
    ping_pong: bool = False
    """See `Tiling`."""
    stages: int = 2
    """Of the rings in innermost loops."""
    outer_stages: int = 1
    small_stages: int = 2
    """Of the rings of cells."""
    resident: int = 1
    """Blocks on one multiprocessor."""
    side_buffers: int = 2
    """For each side that consumers compute and wgmma reads from shared memory. With none, it passes through scratch."""
    has_bulk_stores: bool = True
    is_loose: bool = False
    """Whether the consumers' own accesses do without vectors, and so take any alignment."""
    is_crowded: bool = False
    """Whether the consumers need every register that the producer can spare."""
