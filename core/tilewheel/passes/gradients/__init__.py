"""Derives a kernel's backward kernel in reverse mode, and a forward variant that saves what that needs.

| File | Does |
|---|---|
| `tilings`, `residuals` | have the forward store what is small beside the work to find it again |
| `inlining`, `draft` | write its launches as grids among the host's steps, the form that the rest works on |
| `shifts` | turns a running maximum into a constant where that changes nothing |
| `activity`, `overlap` | find what has a gradient, and which stores meet in a cell |
| `steps` | takes the host's steps backwards, with copies of memory that is written again |
| `reverse`, `derivatives` | take one grid backwards |
| `checkpoints`, `tapes` | take a loop backwards whose steps need each other |
| `merging`, `distribute`, `exchange`, `cells` | cut and reorder a reversed grid, so that `+=` moves few bytes |
| `launches` | gives each sum its mode, and makes the programs |
| `fusing`, `skipping` | join elementwise launches to others, and guard those that only some gradients need |
"""

from tilewheel.passes.gradients.pipeline import Needs, derive_backward, derive_forward, find_needs, incoming_name
from tilewheel.passes.gradients.skipping import switch_name

__all__ = ["Needs", "derive_backward", "derive_forward", "find_needs", "incoming_name", "switch_name"]
