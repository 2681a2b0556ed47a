"""The programs and the foreign platforms that the project's own tests use."""

from __future__ import annotations

import os
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewheel-devtools").absolute()
"""For what is too large to install in each clone."""
