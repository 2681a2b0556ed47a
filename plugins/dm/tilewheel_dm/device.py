"""The bytes of one chip: its HBM, the data memory (DM) of each slice, and which addresses are taken."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tilewheel import Error
from tilewheel.ir import Array

from tilewheel_dm.chip import ALIGNMENT, CLUSTERS, HBM_BYTES, SLICE_BYTES, SLICES

_PAGE_BYTES = 1 << 20


class TensorError(Error, ValueError):
    """A tensor or a transfer that the chip does not allow. No byte has changed."""


class Memory:
    """`rows` equal address spaces, of which a tensor takes the same addresses in each. Untouched bytes are 0."""

    def __init__(self, name: str, rows: int, capacity: int) -> None:
        self.name = name
        self.rows = rows
        self.capacity = capacity
        self.taken: set[range] = set()
        self._page_bytes = _PAGE_BYTES // rows
        self._pages: dict[int, Array] = {}

    def read(self, addresses: range) -> Array:
        """A copy of the bytes, as [rows, addresses]."""
        result = np.zeros((self.rows, len(addresses)), np.uint8)
        for page, inside, outside in self._pieces(addresses):
            if page in self._pages:
                result[:, outside] = self._pages[page][:, inside]
        return result

    def write(self, addresses: range, data: Array) -> None:
        for page, inside, outside in self._pieces(addresses):
            if page not in self._pages:
                self._pages[page] = np.zeros((self.rows, self._page_bytes), np.uint8)
            self._pages[page][:, inside] = data[:, outside]

    def require_valid(self, addresses: range) -> None:
        if addresses.start % ALIGNMENT:
            raise TensorError(f"the {self.name} address {addresses.start} is not aligned to {ALIGNMENT} bytes")
        if addresses.start < 0 or addresses.stop > self.capacity:
            whole = f"a slice's {self.capacity >> 10} KiB" if self.rows > 1 else f"the {self.capacity >> 30} GiB"
            raise TensorError(f"the {self.name} addresses {_span(addresses)} overflow {whole}")

    def require_apart(self, addresses: range, others: set[range]) -> None:
        for other in others:
            if addresses.start < other.stop and other.start < addresses.stop:
                raise TensorError(f"the {self.name} addresses {_span(addresses)} overlap the tensor at {_span(other)}")

    def _pieces(self, addresses: range) -> Iterator[tuple[int, slice, slice]]:
        size, start = self._page_bytes, addresses.start
        for page in range(start // size, -(-addresses.stop // size)):
            low, high = max(start, page * size), min(addresses.stop, (page + 1) * size)
            yield page, slice(low - page * size, high - page * size), slice(low - start, high - start)


def _span(addresses: range) -> str:
    return f"{addresses.start}..{addresses.stop}"


class Device:
    """A model of one chip. `tdma` and `sub` are the contexts on which transfers run."""

    def __init__(self) -> None:
        self.hbm = Memory("HBM", 1, HBM_BYTES)
        self.dm = Memory("DM", CLUSTERS * SLICES, SLICE_BYTES)

    @functools.cached_property
    def tdma(self) -> Context:
        return Context(self, "tdma")

    @functools.cached_property
    def sub(self) -> Context:
        return Context(self, "sub")


@dataclass(frozen=True)
class Context:
    device: Device
    name: str
