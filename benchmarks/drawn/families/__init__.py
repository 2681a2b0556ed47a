"""Families of real work. Each is a function from a `Draw` to a `Job`, with the kernel written the plain way."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType

from benchmarks.drawn.draw import Draw, Job
from benchmarks.drawn.families import graphs, images, learning, products, science, signals

Families = dict[str, Callable[[Draw], Job]]


def _families(*modules: ModuleType) -> Families:
    return {
        name: function
        for module in modules
        for name, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
    }


FAMILIES = _families(learning, science, images, graphs, signals)
PRODUCTS = _families(products)
