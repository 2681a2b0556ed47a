"""Tensors in HBM and DM, and the transfers between them. Each checks everything before it writes a byte."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from tilewheel.ir import Array, DType

from tilewheel_dm.chip import ALIGNMENT, CLUSTERS, SLICES, round_up
from tilewheel_dm.device import Context, Device, Memory, TensorError
from tilewheel_dm.mappings import Broadcast, Mapping, paired
from tilewheel_dm.parsing import mapping

Spelled = Mapping | str
"""Text is parsed with the axes of the tensor at hand."""
TensorT = TypeVar("TensorT", bound="Tensor")

ONE_CHIP = Broadcast(1)
_LEVEL_SIZES = {"chip": 1, "cluster": CLUSTERS, "slice": SLICES}


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """A handle on bytes. As a NumPy array, its axes are in the order in which its mapping first names them."""

    device: Device = field(repr=False)
    dtype: DType
    address: int
    chip: Mapping = ONE_CHIP
    element: Mapping

    def __post_init__(self) -> None:
        for level, part in self.levels.items():
            if not isinstance(part, Mapping):
                raise TypeError(f"the {level} mapping is {part!r}; make one with tilewheel_dm.mapping")
            if part.size != (size := _LEVEL_SIZES.get(level, part.size)):
                advice = f"; pad it, as in `[{part}] # {size}`" if part.size < size else ""
                raise TensorError(f"the {level} mapping `{part}` has size {part.size}, not {size}{advice}")
        self.memory.require_valid(self.addresses)

    @property
    def levels(self) -> dict[str, Mapping]:
        return {"chip": self.chip, "element": self.element}

    @property
    def memory(self) -> Memory:
        return self.device.hbm

    @property
    def mapping(self) -> Mapping:
        """The nested `Pair` of its levels."""
        return paired(*self.levels.values())

    @property
    def addresses(self) -> range:
        start = operator.index(self.address)
        return range(start, start + round_up(self.element.size * self.dtype.bytes, ALIGNMENT))

    def view(self) -> View:
        """A read-only window on all of it."""
        return View(self, {name: range(extent) for name, extent in self.mapping.axes.items()}, is_writable=False)

    def view_mut(self) -> View:
        return replace(self.view(), is_writable=True)

    def reshape(self: TensorT, **levels: Spelled) -> TensorT:
        """Other mappings, by the level's name, over the same bytes. Each level keeps its size."""
        for level, part in (parsed := self._parsed(levels)).items():
            if level not in self.levels:
                raise TensorError(f"{type(self).__name__} has no {level} mapping, only {', '.join(self.levels)}")
            if part.size != (size := self.levels[level].size):
                raise TensorError(f"reshape keeps the {level} size of {size}, but `{part}` has size {part.size}")
        return replace(self, **parsed)  # type: ignore[arg-type]

    def to_hbm(self, context: Context, address: int, element: Spelled) -> HbmTensor:
        """Copies it by DMA to free addresses of HBM."""
        levels = self._parsed({"element": element})
        return self._moved(context, HbmTensor.from_addr(self.device, self.dtype, address, **levels))

    def to_dm(
        self, context: Context, address: int, slice: Spelled, element: Spelled, cluster: Spelled | None = None
    ) -> DmTensor:
        """Copies it by DMA to free addresses of DM. By default it stays on its clusters, or goes to the first."""
        cluster = cluster or self.levels.get("cluster", f"1 # {CLUSTERS}")
        levels = self._parsed({"cluster": cluster, "slice": slice, "element": element})
        return self._moved(context, DmTensor.from_addr(self.device, self.dtype, address, **levels))

    def dma_scatter(
        self, index: Tensor, output: HbmTensor, scaled: bool = False, context: Context | None = None
    ) -> None:
        """`output[n, index[n, k], v] = self[n, k, v]`, where N, K and V each stand for any number of axes.

        Args:
            scaled: Whether `index` holds byte offsets along the output's own axis, in place of rows.
            context: The tensor DMA context, which is the default.
        """
        cells = _indexed_cells("scatter", self, index, output, scaled, context)
        result = output.view().read()
        result[cells] = self.view().read()
        output.view_mut().write(result)

    def claim(self: TensorT) -> TensorT:
        """Marks its addresses as taken, as the transfers do for what they make."""
        self.memory.require_apart(self.addresses, self.memory.taken)
        self.memory.taken.add(self.addresses)
        return self

    def free(self) -> None:
        self.memory.taken.discard(self.addresses)

    def _parsed(self, levels: dict[str, Spelled]) -> dict[str, Mapping]:
        axes = self.mapping.axes
        return {level: mapping(part, **axes) if isinstance(part, str) else part for level, part in levels.items()}

    def _moved(self, context: Context, destination: TensorT) -> TensorT:
        destination.memory.require_apart(destination.addresses, destination.memory.taken)
        self.view().copy_to(context, destination.view_mut())
        return destination.claim()


@dataclass(frozen=True, kw_only=True)
class HbmTensor(Tensor):
    @staticmethod
    def from_addr(device: Device, dtype: DType, address: int, element: Mapping, chip: Mapping = ONE_CHIP) -> HbmTensor:
        """A handle on what lies at an address."""
        return HbmTensor(device=device, dtype=dtype, address=address, chip=chip, element=element)

    def dma_gather(self, index: Tensor, output: Tensor, scaled: bool = False, context: Context | None = None) -> None:
        """`output[n, k, v] = self[n, index[n, k], v]`: the inverse of `dma_scatter`."""
        cells = _indexed_cells("gather", output, index, self, scaled, context)
        output.view_mut().write(np.asarray(self.view().read()[cells]))


@dataclass(frozen=True, kw_only=True)
class DmTensor(Tensor):
    cluster: Mapping
    slice: Mapping

    @staticmethod
    def from_addr(
        device: Device,
        dtype: DType,
        address: int,
        cluster: Mapping,
        slice: Mapping,
        element: Mapping,
        chip: Mapping = ONE_CHIP,
    ) -> DmTensor:
        """A handle on what lies at an address of every slice."""
        return DmTensor(
            device=device, dtype=dtype, address=address, chip=chip, cluster=cluster, slice=slice, element=element
        )

    @property
    def levels(self) -> dict[str, Mapping]:
        return {"chip": self.chip, "cluster": self.cluster, "slice": self.slice, "element": self.element}

    @property
    def memory(self) -> Memory:
        return self.device.dm

    def to_dm_pcopy(self, context: Context, destination: DmTensor) -> None:
        """Copies it into another DM tensor, on the sub context."""
        _require_context(context, "sub", self, destination)
        if not isinstance(destination, DmTensor):
            raise TensorError("a parallel copy goes to a DmTensor; to_hbm reaches HBM")
        _copy(self.view(), destination.view_mut())


@dataclass(frozen=True)
class View:
    """A window on a tensor: a range along each axis."""

    tensor: Tensor
    window: dict[str, range]
    is_writable: bool

    @property
    def shape(self) -> dict[str, int]:
        return {name: len(span) for name, span in self.window.items()}

    def tile(self, axis: str, start: int, length: int) -> View:
        """The part of the window from `start` along `axis`."""
        span = self._span(axis)
        if not 0 <= start < start + length <= len(span):
            raise TensorError(f"the tile {start}..{start + length} is empty or outside {axis}, of extent {len(span)}")
        return replace(self, window=self.window | {axis: span[start : start + length]})

    def split(self, axis: str, length: int) -> list[View]:
        """Disjoint tiles along `axis`. The last may be shorter."""
        extent = len(self._span(axis))
        return [self.tile(axis, start, min(length, extent - start)) for start in range(0, extent, max(length, 1))]

    def read(self) -> Array:
        """The values, from the host's side."""
        values, is_held = self._gathered(self.shape)
        if not is_held.all():
            raise TensorError(f"`{self.tensor.mapping}` holds only a part of the window {self.shape}; take a tile")
        return values.reshape(tuple(self.shape.values()))

    def write(self, values: Array) -> None:
        """Sets the values, from the host's side. Padding keeps its bytes."""
        expected = (self.tensor.dtype.numpy, tuple(self.shape.values()))
        if (values.dtype, values.shape) != expected:
            raise TensorError(f"the window takes {expected[0]}{expected[1]}, not {values.dtype}{values.shape}")
        self._scatter(values.ravel(), self._places(self.shape))

    def copy_to(self, context: Context, destination: View) -> None:
        """Copies the window by DMA into one of the same shape."""
        _require_context(context, "tdma", self.tensor, destination.tensor)
        _copy(self, destination)

    def _span(self, axis: str) -> range:
        if axis not in self.window:
            raise TensorError(f"`{self.tensor.mapping}` has no axis {axis}")
        return self.window[axis]

    def _places(self, shape: dict[str, int]) -> Array:
        """For each position, its place in an array of `shape`: −1 at padding, and −2 outside the window."""
        indices, is_live = self.tensor.mapping.indices()
        places, is_inside = np.zeros(is_live.shape, np.int64), is_live
        for name, span in self.window.items():
            is_inside = is_inside & (indices[name] >= span.start) & (indices[name] < span.stop)
        for name, extent in shape.items():
            if extent > 1:
                places = places * extent + indices[name] - self.window[name].start
        return np.where(is_inside, places, -1 - is_live).reshape(self.tensor.memory.rows, -1)

    def _cells(self) -> Array:
        return self.tensor.memory.read(self.tensor.addresses).view(self.tensor.dtype.numpy)

    def _gathered(self, shape: dict[str, int]) -> tuple[Array, Array]:
        """The flat values in the order of `shape`, and which of them the mapping holds."""
        places, count = self._places(shape), math.prod(shape.values())
        values, is_held = np.zeros(count, self.tensor.dtype.numpy), np.zeros(count, bool)
        values[places[places >= 0]] = self._cells()[:, : places.shape[1]][places >= 0]
        is_held[places[places >= 0]] = True
        return values, is_held

    def _scatter(self, values: Array, places: Array) -> None:
        if not self.is_writable:
            raise TensorError("this view is read-only; view_mut gives a writable one")
        cells = self._cells()
        if isinstance(self.tensor, DmTensor):
            whole = np.pad(places, ((0, 0), (0, cells.shape[1] - places.shape[1])), constant_values=-1)
            words = whole.reshape(-1, ALIGNMENT // cells.itemsize)
            if ((words >= 0).any(1) & (words == -2).any(1)).any():
                raise TensorError(f"the window is not aligned to {ALIGNMENT} bytes, as a write to DM must be")
        cells[:, : places.shape[1]][places >= 0] = values[places[places >= 0]]
        self.tensor.memory.write(self.tensor.addresses, cells.view(np.uint8))


def _require_context(context: Context, name: str, *tensors: Tensor) -> None:
    if not isinstance(context, Context) or context.name != name:
        raise TensorError(f"this transfer runs on the context device.{name}, not {getattr(context, 'name', context)}")
    if any(tensor.device is not context.device for tensor in tensors):
        raise TensorError("a transfer's tensors and its context must belong to one device")


def _require_copyable(source: Tensor, destination: Tensor) -> None:
    if source.dtype is not destination.dtype:
        raise TensorError(f"a transfer cannot turn {source.dtype} into {destination.dtype}")
    if source.memory is destination.memory:
        source.memory.require_apart(destination.addresses, {source.addresses})


def _copy(source: View, destination: View) -> None:
    _require_copyable(source.tensor, destination.tensor)
    ours, theirs = ({name: size for name, size in view.shape.items() if size > 1} for view in (source, destination))
    differ = f"`{source.tensor.mapping}` and `{destination.tensor.mapping}` do not hold the same tensor"
    if ours != theirs:
        raise TensorError(f"{differ}: their axes are {ours} and {theirs}")
    (values, is_held), places = source._gathered(ours), destination._places(ours)
    is_wanted = np.bincount(places[places >= 0], minlength=is_held.size) > 0
    if (odd := np.flatnonzero(is_held != is_wanted)).size:
        index = dict(zip(ours, map(int, np.unravel_index(odd[0], tuple(ours.values()))), strict=True))
        raise TensorError(f"{differ}: only one has {index}")
    destination._scatter(values, places)


def _indexed_cells(
    verb: str, data: Tensor, index: Tensor, table: Tensor, scaled: bool, context: Context | None
) -> tuple[Array, ...]:
    """For each element of `data`, its place in `table`."""
    _require_context(context or data.device.tdma, "tdma", data, index, table)
    _require_copyable(data, table)
    role = "output" if verb == "scatter" else "table"
    if not (isinstance(table, HbmTensor) and index.dtype.is_integer):
        raise TensorError(f"a {verb} takes an index of integers, and an HbmTensor as its {role}")
    ours, keys, theirs = (each.mapping.axes for each in (data, index, table))
    own = [name for name in theirs if name not in ours]
    kept = {name: extent for name, extent in theirs.items() if name in ours}
    if len(own) != 1 or ours != keys | kept or any(ours[name] != extent for name, extent in keys.items()):
        raise TensorError(
            f"a {verb} takes data [N, K, V], an index [N, K] and its {role} [N, X, V], not {ours}, {keys} and {theirs}"
        )
    rows = index.view().read().astype(np.int64)
    row_bytes = _row_bytes(table, own[0]) if scaled else 1
    if (wrong := (rows < 0) | (rows >= theirs[own[0]] * row_bytes) | (rows % row_bytes != 0)).any():
        unit = f" of {row_bytes} bytes each" if scaled else ""
        raise TensorError(f"the {verb} index {rows[wrong][0]} is out of range for {theirs[own[0]]} rows{unit}")
    shape = tuple(ours.values())
    places: dict[str, Array] = dict(zip(ours, np.indices(shape, sparse=True), strict=True))
    places[own[0]] = rows[tuple(places[name] for name in keys)] // row_bytes
    return tuple(np.broadcast_to(places[name], shape) for name in theirs)


def _row_bytes(tensor: HbmTensor, axis: str) -> int:
    """The bytes from one index along `axis` to the next."""
    indices, is_live = tensor.mapping.indices()
    rows, firsts = np.unique(np.where(is_live, indices[axis], -1), return_index=True)
    strides = set(np.diff(firsts[rows >= 0]).tolist()) or {tensor.element.size}
    if len(strides) > 1:
        raise TensorError(f"byte offsets need rows at even distances, which {axis} of `{tensor.element}` lacks")
    return int(strides.pop()) * tensor.dtype.bytes
