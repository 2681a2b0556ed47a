"""Prints each kind of node."""

from __future__ import annotations

from tilewheel import ir

from tilewheel_simt.emit import additions, control, exchange, flags, folds, memory, permutations
from tilewheel_simt.emit.dots import unit_of
from tilewheel_simt.emit.privatisation import privatised
from tilewheel_simt.emit.values import Definition, Values
from tilewheel_simt.layout.bits import Layout, Tile


class Emitter(Values):
    def load(self, node: ir.Load, layout: Layout) -> Tile:
        return memory.read(self, node, layout, node.name or node.memory.name, node.fill)

    def block(self, block: ir.Block) -> None:
        for node in block:
            with self.into(self.code.place(node.location)):
                self.statement(node)

    def statement(self, node: ir.Node) -> None:
        match node:
            case ir.Load() if node.memory.mode is not ir.Mode.IN:
                self.order_before([node])
                layout = self.placement.layout(node)
                self.bind(node, layout, self.load(node, layout))
            case ir.Const() | ir.Index() | ir.Map() | ir.Load():
                self.definitions[node] = Definition(self.code, self.loops)
            case ir.Dot():
                self.dot(node)
            case ir.Reduce():
                exchange.reduce(self, node)
            case ir.Scan():
                exchange.scan(self, node)
            case ir.Fold():
                folds.fold(self, node)
            case ir.Take():
                permutations.take(self, node)
            case ir.Sort():
                permutations.sort(self, node)
            case ir.Subgroup():
                exchange.subgroup(self, node)
            case ir.Store() if node in self.flags:
                flags.note(self, node)
            case ir.Store() if stores := self.facts.interleaved.get(node):
                if node is ir.accesses(self.program, node.memory)[-1]:
                    self.order_before([node])
                    memory.interleaved_stores(self, stores)
            case ir.Store():
                self.order_before([node])
                (additions.add if node.memory.mode.adds else memory.store)(self, node)
            case ir.Atomic():
                self.order_before([node])
                memory.atomic(self, node)
            case ir.Print():
                memory.print_lines(self, node)
            case ir.Fence():
                memory.fence(self)
            case ir.If():
                control.branch(self, node)
            case ir.Loop():
                with privatised(self, node):
                    self.loop(node)

    def loop(self, node: ir.Loop) -> None:
        control.loop(self, node)

    def dot(self, node: ir.Dot) -> None:
        unit = unit_of(product := self.schedule.products[node])
        if accumulator := self.accumulators.get(node):
            unit.multiply(self, product, accumulator)
            return
        accumulator = unit.begin(self, product, node.addend)
        unit.multiply(self, product, accumulator)
        self.bind(node, product.layout, unit.end(self, product, node.addend, accumulator))
