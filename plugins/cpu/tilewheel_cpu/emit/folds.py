"""Prints a scan by any function, as part of a row of a nest."""

from __future__ import annotations

from collections.abc import Sequence

from tilewheel import ir
from tilewheel.ir import Axis

from tilewheel_cpu.emit.spellings import literal, spell, value_type
from tilewheel_cpu.emit.vectors import Vectors


def print_fold(row: Vectors, node: ir.Fold, axes: Sequence[Axis]) -> list[str]:
    """Gives a vector for each item. `axes` are the nest's."""
    items = []
    for source in node.sources:
        vector, name = row.vector(source), row.code.names.fresh(source.name or "item")
        row.body.append(f"{value_type(source.dtype, True)} {name} = {vector};")
        items.append(name)
    shared = list(map(row.vector, node.shared))
    if node.over is row.axis:
        _print_along(row, node, items, shared)
    else:
        _print_across(row, node, items, shared, axes)
    return items


def _combined(row: Vectors, node: ir.Fold, args: Sequence[str]) -> list[str]:
    """The results are new names, so the arguments can then be assigned."""

    def step(each: ir.Const | ir.Map, args: list[str]) -> str:
        if isinstance(each, ir.Const):
            return f"splat_{value_type(each.dtype)}({literal(each.value, each.dtype)})"
        return row.named(each.name or "t", value_type(each.dtype, True), spell(each, args, is_vector=True))

    pairs = zip(node.combine.results, node.combine.apply(args, step), strict=True)
    return [row.named("joined", value_type(value.dtype, True), text) if text in args else text for value, text in pairs]


def _print_along(row: Vectors, node: ir.Fold, items: Sequence[str], shared: Sequence[str]) -> None:
    """Each vector is scanned by itself, so that only one combination waits for the vector before."""
    code, body, types = row.code, row.body, [value_type(source.dtype, True) for source in node.sources]
    befores = [code.names.fresh("before") for _ in items]
    for c_type, before in zip(types, befores, strict=True):
        code.line(f"{c_type} {before} = {{0}};")
    body.append("EACH_HALF(")
    ends = [row.named("end", c_type, f"LOWER_END({item}, half)") for c_type, item in zip(types, items, strict=True)]
    joined = _combined(row, node, [*ends, *items, *shared])
    body += [f"{item} = HALVES({item}, {both}, half);" for item, both in zip(items, joined, strict=True)]
    body.append(")")
    totals = [row.named("total", c_type, f"LAST_LANE({item})") for c_type, item in zip(types, items, strict=True)]
    body.append(f"if (LIKELY({row.at})) {{")
    joined = [text for later in (items, totals) for text in _combined(row, node, [*befores, *later, *shared])]
    body += [f"{name} = {both};" for name, both in zip((*items, *befores), joined, strict=True)]
    body += ["} else {", *(f"{before} = {total};" for before, total in zip(befores, totals, strict=True)), "}"]


def _print_across(
    row: Vectors, node: ir.Fold, items: Sequence[str], shared: Sequence[str], axes: Sequence[Axis]
) -> None:
    """Each item's last row is kept in scratch."""
    code, between = row.code, axes[axes.index(node.over) + 1 : -1]
    sizes, offset = [*map(code.size, between), f"padded({code.size(row.axis)})"], "0"
    for axis, size in zip((*between, row.axis), sizes, strict=True):
        offset = code.at(axis) if offset == "0" else f"({offset}) * {size} + {code.at(axis)}"
    types = [value_type(source.dtype) for source in node.sources]
    cells = [f"{code.reserve(code.names.fresh('before'), c_type, sizes)} + {offset}" for c_type in types]
    row.body.append(f"if ({code.at(node.over)}) {{")
    befores = [f"load_{c_type}({cell}, W)" for c_type, cell in zip(types, cells, strict=True)]
    joined = _combined(row, node, [*befores, *items, *shared])
    row.body += [*(f"{item} = {both};" for item, both in zip(items, joined, strict=True)), "}"]
    row.writes += [
        f"store_{c_type}({cell}, {item}, W);" for c_type, cell, item in zip(types, cells, items, strict=True)
    ]
