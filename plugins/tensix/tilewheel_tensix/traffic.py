"""Counts what a `SpatialProgram` moves, without moving it."""

from __future__ import annotations

import numpy as np

from tilewheel_tensix import spatial
from tilewheel_tensix.model import Scope
from tilewheel_tensix.spatial import Body, SpatialProgram


def dram_bytes(program: SpatialProgram) -> int:
    """The bytes that all cores read from and write to DRAM in boxes, for a program whose control needs no data."""
    operands = {each.identifier: each for each in program.operands}
    statements = list(spatial.walk(program.reader + program.writer))
    boxes = [each.box for each in statements if isinstance(each, spatial.Read | spatial.Write)]
    sizes = [expr for box in boxes for expr in (box.rows, box.columns)]
    sizes += [spatial.control(each) for each in statements if isinstance(each, spatial.Region)]
    matters = {part.leaf for expr in sizes for part in expr.walk() if part.op == "name"}
    for each in reversed(statements):
        if isinstance(each, spatial.Assign) or (isinstance(each, spatial.Let) and each.name in matters):
            matters |= {each.name, *spatial.names_read(each)}
    has_carries = any(isinstance(each, spatial.Assign) for each in statements)

    def count(body: Body, scope: Scope) -> int:
        total = 0
        for statement in body:
            if isinstance(statement, spatial.Let | spatial.Assign) and statement.name in matters:
                scope.names[statement.name] = scope.value(statement.value)
            elif isinstance(statement, spatial.Read | spatial.Write) and statement.box.operand in operands:
                rows, columns = (max(0, scope.value(each)) for each in (statement.box.rows, statement.box.columns))
                total += rows * columns * operands[statement.box.operand].dtype.bytes
            elif isinstance(statement, spatial.For) and statement.counter not in matters and not has_carries:
                total += max(0, scope.value(statement.count)) * count(statement.body, scope)
            elif isinstance(statement, spatial.Region):
                total += sum(count(inner, scope) for inner in scope.passes(statement))
        return total

    places = np.ndindex(program.columns, program.rows)
    return sum(count(body, Scope(place, {})) for place in places for body in (program.reader, program.writer))
