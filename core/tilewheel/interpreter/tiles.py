"""The meaning of reductions, scans, gathers, sorts, dots and subgroup exchanges on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewheel import ir
from tilewheel.ir import OPS, REDUCTIONS, SUBGROUP_SIZE, Array, Axis, Dot, Reduce, Scan, Subgroup, convert, f32


def align(array: Array, axes: tuple[Axis, ...], to: tuple[Axis, ...]) -> Array:
    """`array`, whose dimensions are `axes`, ready to broadcast over `to`."""
    if len(axes) in (0, len(to)):
        return array
    return array[tuple(slice(None) if axis in axes else np.newaxis for axis in to)]


def _wide(array: Array) -> Array:
    """Sums may be reordered, so the reference adds in 64 bits and rounds once."""
    return array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)


def reduce(node: Reduce, source: Array, first_index: int) -> Array:
    row, over = REDUCTIONS[node.op], tuple(map(node.source.axes.index, node.over))
    if row.result:
        if source.shape[over[0]] == 0:
            return np.full(np.delete(source.shape, over), -1, np.int32)
        return np.asarray(getattr(source, node.op)(axis=over[0]) + first_index, np.int32)
    source = _wide(source) if node.op == "sum" else source
    total = OPS[row.combine].meaning.reduce(source, axis=over, initial=row.identity(node.dtype))  # type: ignore[attr-defined]
    return np.asarray(total).astype(node.dtype.numpy)


def scan(node: Scan, source: Array) -> Array:
    return np.cumsum(_wide(source), axis=node.axes.index(node.over)).astype(node.dtype.numpy)


def fold(node: ir.Fold, args: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """By doubling, so that a long axis takes few steps. The arguments broadcast to `shape`."""

    def step(each: ir.Const | ir.Map, args: list[Array]) -> Array:
        if isinstance(each, ir.Const):
            return np.asarray(each.value, each.dtype.numpy)
        return ir.apply(each.op, each.dtype, args)

    place, count = ir.union_axes(node.args).index(node.over), len(node.sources)
    lines = [np.moveaxis(np.broadcast_to(arg, shape), place, 0) for arg in args]
    items, reach = [line.copy() for line in lines[:count]], 1
    while reach < shape[place]:
        sides = (*(item[:-reach].copy() for item in items), *(x[reach:].copy() for x in (*items, *lines[count:])))
        for item, joined in zip(items, node.combine.apply(sides, step), strict=True):
            item[reach:] = joined
        reach *= 2
    if node.is_scan:
        return np.moveaxis(items[node.pick], 0, place)
    return np.asarray(items[node.pick][-1]) if shape[place] else np.zeros((), node.dtype.numpy)


def take(node: ir.Take, source: Array, position: Array, shape: tuple[int, ...]) -> Array:
    if not (length := source.shape[node.source.axes.index(node.over)]):
        return np.zeros((), node.dtype.numpy)
    lanes = dict(zip(node.axes, np.indices(shape, sparse=True), strict=True)) | {
        node.over: position.clip(0, length - 1)
    }
    return np.asarray(source[tuple(lanes[axis] for axis in node.source.axes)])


def sort(node: ir.Sort, keys: Array, count: int) -> Array:
    place = node.keys.axes.index(node.over)
    order = np.argsort(keys, place, kind="stable").take(range(count), place)
    return np.moveaxis(order, place, node.axes.index(node.ranks)).astype(np.int32)


def dot(node: Dot, sides: Sequence[Array], scales: Sequence[Array], addend: Array | None) -> Array:
    values = (node.left, node.right)
    wide = [
        _wide(convert(side, f32) if value.dtype.bits < 32 and value.dtype.is_float else side)
        for value, side in zip(values, sides, strict=True)
    ]
    for place, (value, scale) in enumerate(zip(node.scales, scales, strict=True)):
        factor = np.where(scale == 255, np.nan, np.exp2(scale.astype(np.float64) - 127))
        wide[place] = wide[place] * align(factor, value.axes, values[place].axes)
    labels = {axis: label for label, axis in enumerate((*node.axes, node.over))}
    left, right, result = ([labels[axis] for axis in value.axes] for value in (*values, node))
    total = np.einsum(wide[0], left, wide[1], right, result, optimize=wide[0].size > 512)
    return np.asarray(total if addend is None else total + _wide(addend)).astype(node.dtype.numpy)


def exchange(node: Subgroup, args: Sequence[Sequence[Array]]) -> list[Array]:
    """Each lane's result, from each lane's arguments."""
    values = np.stack([lane[0] for lane in args])
    lanes = np.arange(SUBGROUP_SIZE)
    if node.op in ("all", "any", "ballot"):
        vote = (values.astype(np.int64) << lanes).sum() if node.op == "ballot" else getattr(values, node.op)()
        return [np.asarray(vote, node.dtype.numpy)] * SUBGROUP_SIZE
    amounts = np.stack([lane[1] for lane in args]).astype(np.int64)
    sources = {
        "shuffle": amounts % SUBGROUP_SIZE,
        "shuffle_xor": (lanes ^ amounts) % SUBGROUP_SIZE,
        "shuffle_up": lanes - amounts,
        "shuffle_down": lanes + amounts,
    }[node.op]
    return [np.asarray(value) for value in values[np.where((sources >= 0) & (sources < SUBGROUP_SIZE), sources, lanes)]]
