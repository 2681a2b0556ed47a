"""Plain forms of `Fold`, `Take` and `Sort`, for targets that lack one and for rows too long for their registers.

`positions` moves values along an axis with no memory, `rooms` gives the memory where that will not do, `takes`, `folds`
and `sorts` write each node with those, `long_sorts` gives a sort launches of its own, and `expand` decides which nodes
a target keeps.
"""
