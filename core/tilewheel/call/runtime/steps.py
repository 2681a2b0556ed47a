"""Takes the steps of a call for targets that launch from Python. `call/description.py` writes the steps."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .dtypes import BOOL, DTYPES, INT, numpy_dtype
from .signature import Number

Launch = Callable[[Mapping[str, Any], Mapping[str, int], Mapping[str, Number]], None]
Step = tuple[Any, ...]
"""A kind and its fields. Values and memories are named by keys, which for the arguments are their own names."""

FAULTS = "?faults"

_ERRORS = {"IndexError": IndexError, "ValueError": ValueError}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "ne", "lt", "le")},
    **{"and": operator.and_, "or": operator.or_, "maximum": max, "minimum": min},
    "floordiv": lambda x, y: y and x // y,
    "mod": lambda x, y: y and x % y,
}
_IN_NUMPY = {"sub": "subtract", "mul": "multiply", "div": "divide", "floordiv": "floor_divide", "pow": "power"}
_IN_NUMPY |= {"neg": "negative", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}


def evaluate(op: str, dtype: str, source: str, args: Sequence[Any]) -> Number:
    """A row of `OPS` on scalars of the dtype `source`."""
    if op == "where":
        return args[1] if args[0] else args[2]  # type: ignore[no-any-return]
    if DTYPES[source].overflow:
        return _converted(_on_floats(op, source, args), dtype)
    bits = 1 if DTYPES[source].code == BOOL else 8 * DTYPES[source].size
    mask, (x, y) = (1 << bits) - 1, (*args, 0)[:2]
    on_bits: dict[str, Callable[[], int]] = {
        "cast": lambda: x,
        "not": lambda: x ^ mask,
        "shl": lambda: x << min(y & mask, bits),
        "shr": lambda: x >> min(y & mask, bits),
        "popcount": lambda: (x & mask).bit_count(),
        "clz": lambda: bits - (x & mask).bit_length(),
    }
    return _converted(on_bits[op]() if op in on_bits else _ON_INTEGERS[op](*args), dtype)


def _on_floats(op: str, source: str, args: Sequence[float]) -> Number:
    import numpy

    with numpy.errstate(all="ignore"):
        wide = [float(numpy.asarray(arg).astype(numpy_dtype(source))) for arg in args]
        return wide[0] if op == "cast" else getattr(numpy, _IN_NUMPY.get(op, op))(*wide).item()


def _converted(number: Number, name: str) -> Number:
    dtype = DTYPES[name]
    if dtype.overflow:
        return _on_floats("cast", name, [number])
    if dtype.code == BOOL:
        return bool(number)
    span = 1 << 8 * dtype.size
    low = -span // 2 if dtype.code == INT else 0
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, low), low + span - 1))
    return (number - low) % span + low


class Memories:
    """Scratch as NumPy arrays. A launcher with tensors of its own stands in for this."""

    def allocate(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        import numpy

        return numpy.empty(shape, numpy_dtype(dtype))

    def clear(self, array: Any) -> None:
        array[...] = 0

    def read(self, array: Any) -> Any:
        return array


class Steps:
    """A `Launch` for a whole kernel, from one for each of its programs."""

    def __init__(self, described: Mapping[str, Any], launches: Sequence[Launch], launcher: Any = None) -> None:
        self.name, self.steps, self.faults = described["name"], described["steps"], described["faults"]
        self.launches = launches
        self.memories = launcher if hasattr(launcher, "describe") else Memories()
        self._batch = getattr(launcher, "batch", lambda: contextlib.nullcontext(self.memories))

    def __call__(self, operands: Mapping[str, Any], extents: Mapping[str, int], scalars: Mapping[str, Number]) -> None:
        values: dict[object, Any] = {**{("dim", name): size for name, size in extents.items()}, **scalars}  # type: ignore[dict-item]
        arrays: dict[object, Any] = {**operands}  # type: ignore[dict-item]
        like = next(iter(operands.values()), None)
        if self.faults:
            arrays[FAULTS] = self.memories.allocate((len(self.faults),), "i32", like)
            self.memories.clear(arrays[FAULTS])
        # Refusals and the lack of memory come before anything is written.
        _Run(self, values, arrays, like, None).block(self.steps)
        with self._batch() as queue:
            _Run(self, values, arrays, like, queue).block(self.steps)


class _Run:
    """`queue` clears and reads memory in order with the launches. A run with none is dry."""

    def __init__(
        self, owner: Steps, values: dict[object, Any], arrays: dict[object, Any], like: Any, queue: Any
    ) -> None:
        self.owner, self.values, self.arrays, self.like, self.queue = owner, values, arrays, like, queue

    def block(self, steps: Sequence[Step]) -> None:
        for kind, *fields in steps:
            if not (self.queue is None and kind in ("clear", "launch", "faults")):
                getattr(self, f"_{kind}")(*fields)

    def _assign(self, pairs: Sequence[tuple[object, object]]) -> None:
        self.values.update({key: self.values[source] for key, source in pairs})

    def _const(self, key: int, number: Number) -> None:
        self.values[key] = number

    def _map(self, key: int, op: str, dtype: str, source: str, args: Sequence[object]) -> None:
        self.values[key] = evaluate(op, dtype, source, [self.values[arg] for arg in args])

    def _range(self, counter: int, bounds: Sequence[object], body: Sequence[Step]) -> None:
        start, stop, step = (self.values[bound] for bound in bounds)
        for self.values[counter] in range(start, stop, step) if step else ():
            self.block(body)

    def _while(self, condition: int, body: Sequence[Step]) -> None:
        while self.values[condition]:
            self.block(body)

    def _if(self, condition: object, then: Sequence[Step], otherwise: Sequence[Step]) -> None:
        self.block(then if self.values[condition] else otherwise)

    def _require(self, condition: object, error: str, texts: Sequence[str], args: Sequence[object]) -> None:
        if not self.values[condition]:
            numbers = [*(str(self.values[arg]) for arg in args), ""]
            raise _ERRORS[error](f"{self.owner.name}: " + "".join(map(str.__add__, texts, numbers)))

    def _allocate(self, key: int, name: str, dtype: str, extents: Sequence[object]) -> None:
        shape = tuple(self.values[extent] for extent in extents)
        if (key, shape) not in self.arrays:
            try:
                self.arrays[key, shape] = self.owner.memories.allocate(shape, dtype, self.like)
            except (MemoryError, RuntimeError, ValueError) as error:
                message = f"{self.owner.name}: no memory for the scratch `{name}`, of shape {shape}: {error}"
                raise MemoryError(message) from error
        self.arrays[key] = self.arrays[key, shape]

    def _clear(self, key: object) -> None:
        self.queue.clear(self.arrays[key])

    def _launch(self, program: int, operands: Mapping[str, object], *numbers: Mapping[str, object]) -> None:
        dims, scalars = ({name: self.values[key] for name, key in each.items()} for each in numbers)
        self.owner.launches[program]({name: self.arrays[key] for name, key in operands.items()}, dims, scalars)

    def _faults(self) -> None:
        if hasattr(self.queue, "read"):
            for flag, message in zip(self.queue.read(self.arrays[FAULTS]), self.owner.faults, strict=True):
                if flag:
                    raise IndexError(f"{self.owner.name}: {message}")
