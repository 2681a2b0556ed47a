"""From a program to a graph of whole tensors: the grid becomes dimensions, and branches become masks.

`control` walks the program, with `levels` for the steps of grids and loops, `memories` and `accesses` for loads and
stores, and `numbers` and `reductions` for arithmetic. All of them make tensors through `vector.Engine`.
"""

from tilewheel_dm.lowering.control import OVERRUN, lower_to_graph

__all__ = ["OVERRUN", "lower_to_graph"]
