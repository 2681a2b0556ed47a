"""The IR as text, for people. It holds all that a program means apart from source locations."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewheel.ir.names import Names, variant_text
from tilewheel.ir.nodes import (
    Atomic,
    Axis,
    Block,
    Check,
    Const,
    Dot,
    Fence,
    Fold,
    If,
    Index,
    Level,
    Load,
    Loop,
    Map,
    Memory,
    Node,
    Print,
    Program,
    Range,
    Reduce,
    Scan,
    Sort,
    Store,
    Subgroup,
    Take,
    Threads,
    Tiles,
    Value,
)
from tilewheel.ir.sequence import Allocate, Clear, Launch, RaiseFaults, Require, Sequence


def format_program(program: Program) -> str:
    return "\n".join(_Printer().program(program)) + "\n"


def format_sequence(sequence: Sequence) -> str:
    """The host's steps and then each program. Steps that only launch the one program are left out."""
    if [type(step) for step in sequence.body] == [Launch]:
        return format_program(sequence.program)
    return "\n".join(["\n".join(_Printer().sequence(sequence)) + "\n", *map(format_program, sequence.programs)])


class _Printer:
    def __init__(self) -> None:
        self.names = Names()
        self.places: dict[Program, int] = {}

    def name(self, thing: Value | Axis | Memory) -> str:
        if isinstance(thing, Const) and not thing.axes:
            return f"{thing.dtype}({thing.value})"
        if isinstance(thing, Axis) and thing.extent is not None:
            return f":{thing.name}"
        return self.names.of(thing).removesuffix("_")

    def list(self, things: Iterable[Value | Axis | Memory]) -> str:
        return ", ".join(map(self.name, things))

    def typed(self, value: Value) -> str:
        return f"{self.name(value)}: {value.dtype}" + (f"[{self.list(value.axes)}]" if value.axes else "")

    def program(self, program: Program) -> Iterator[str]:
        yield f"kernel {program.name}({variant_text(program.variant)}):"
        for variable in (*program.dims, *program.scalars):
            yield f"  argument {self.typed(variable)}"
        yield from self.block(program.prelude, "  ")
        for memory in (*program.operands, *program.shared):
            mode = "shared" if memory in program.shared else memory.mode.value
            yield f"  {mode} {self.name(memory)}: {memory.dtype}[{self.list(memory.extents)}]"
        yield f"  grid {', '.join(map(self.level, program.grid.levels))}".rstrip() + ":"
        yield from self.block(program.grid.body, "    ")

    def sequence(self, sequence: Sequence) -> Iterator[str]:
        yield f"sequence {sequence.name}({variant_text(sequence.variant)}):"
        yield from (f"  argument {self.typed(variable)}" for variable in (*sequence.dims, *sequence.scalars))
        yield from (
            f"  {each.mode.value} {self.name(each)}: {each.dtype}{list(each.shape)}" for each in sequence.operands
        )
        self.places = {program: place for place, program in enumerate(sequence.programs, 1)}
        yield from self.block(sequence.body, "  ")

    def level(self, level: Level) -> str:
        match level:
            case Tiles(axis, start, stop):
                size = f", size={axis.size}" if axis.size else ""
                return f"{self.name(axis)} in tiles({self.list((start, stop))}{size})"
            case Range(counter, start, stop, step):
                return f"{self.name(counter)} in range({self.list((start, stop, step))})"
            case Threads(counter, count):
                return f"{self.name(counter)} in threads({count})"
        return f"while {self.name(level.condition)}"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        inner = indent + "  "
        for node in block:
            if isinstance(node, Loop):
                yield from (f"{indent}carry {self.typed(c.inside)} = {self.name(c.initial)}" for c in node.carries)
                yield f"{indent}loop {self.level(node.over)}:"
                yield from self.block(node.body, inner)
                yield from (f"{inner}next {self.name(c.inside)} = {self.name(c.update)}" for c in node.carries)
                yield from (f"{indent}{self.typed(c.result)} = last {self.name(c.inside)}" for c in node.carries)
            elif isinstance(node, If):
                yield f"{indent}if {self.name(node.condition)}:"
                yield from self.block(node.then, inner)
                if node.otherwise:
                    yield f"{indent}else:"
                    yield from self.block(node.otherwise, inner)
                for merge in node.merges:
                    yield f"{indent}{self.typed(merge.result)} = merge({self.list((merge.then, merge.otherwise))})"
            elif not isinstance(node, Value):
                yield indent + self.operation(node)
            elif node.axes or not isinstance(node, Const):
                yield f"{indent}{self.typed(node)} = {self.operation(node)}"
                if isinstance(node, Fold):
                    yield f"{inner}given {self.list(node.combine.parameters)}"
                    yield from self.block(node.combine.body, inner)
                    yield f"{inner}give {self.list(node.combine.results)}"

    def cell(self, node: Load | Store | Atomic) -> str:
        return f"{self.name(node.memory)}[{self.list(node.indices)}]"

    def operation(self, node: Node) -> str:
        match node:
            case Const(value):
                return repr(value)
            case Index(axis, part):
                return f"{self.name(axis)}.{part}"
            case Map(op, args):
                return f"{op}({self.list(args)})"
            case Reduce(op, source, over):
                return f"{op}({self.name(source)}, over {self.list(over)})"
            case Scan(source, over):
                return f"cumsum({self.name(source)}, over {self.name(over)})"
            case Fold(_, args, over, pick):
                return (
                    f"item {pick} of {'scan' if node.is_scan else 'total'}({self.list(args)}, over {self.name(over)}):"
                )
            case Take(source, over, position):
                return f"take({self.name(source)}, over {self.name(over)}, at {self.name(position)})"
            case Sort(keys, over, ranks):
                return f"order({self.name(keys)}, over {self.name(over)}, along {self.name(ranks)})"
            case Dot(left, right, over, addend, scales):
                product = f"dot({self.list((left, right, *scales))}, over {self.name(over)})"
                return f"{self.name(addend)} + {product}" if addend else product
            case Load(fill=fill):
                return self.cell(node) + (f" or {self.name(fill)}" if fill else "")
            case Store(memory, _, value, padded):
                return f"{self.cell(node)} {'+=' if memory.mode.adds else '='} {self.name(value)}" + " padded" * padded
            case Atomic(op, args=args, padded=padded):
                return f"atomic_{op}({', '.join([self.cell(node), *map(self.name, args)])})" + " padded" * padded
            case Subgroup(exchange, args):
                return f"subgroup.{exchange}({self.list(args)})"
            case Print(texts, args, formats):
                fields = [f"{{{self.name(arg)}:{spec}}}" for arg, spec in zip(args, formats, strict=True)]
                return f"print({''.join(text + field for text, field in zip(texts, [*fields, ''], strict=True))!r})"
            case Check(condition, message):
                return f"check {self.name(condition)}, {message!r}"
            case Allocate(scratch):
                return f"scratch {self.name(scratch)}: {scratch.dtype}[{self.list(scratch.extents)}]"
            case Clear(memory):
                return f"clear {self.name(memory)}"
            case Launch(program, operands, dims, scalars):
                return f"launch program {self.places[program]}({self.list((*operands, *dims, *scalars))})"
            case Require(condition, error, texts):
                return f"require {self.name(condition)}, or {error}({'{}'.join(texts).partition(chr(10))[0]!r})"
            case RaiseFaults():
                return "raise faults"
        assert isinstance(node, Fence)
        return "fence()"
