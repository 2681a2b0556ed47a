"""Where each tensor of a kernel lies and when, and the transfers that take it there."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from collections.abc import Mapping as Table
from dataclasses import dataclass

from tilewheel.ir import Array, DType

from tilewheel_dm.chip import ALIGNMENT, CLUSTERS, PACKET_BYTES, SLICES, round_up
from tilewheel_dm.device import Device
from tilewheel_dm.graph import Dimension, Graph, Tensor
from tilewheel_dm.layouts import DmLayout, HbmLayout
from tilewheel_dm.mappings import Mapping, paired
from tilewheel_dm.schedule import Block
from tilewheel_dm.tensors import DmTensor, HbmTensor, View


@dataclass(eq=False)
class Buffer:
    """A tensor's place in DM, or in HBM. It lives from event `first` to event `last`."""

    name: str
    dtype: DType
    layout: DmLayout | Mapping
    first: int
    last: int
    address: int = 0

    @property
    def is_in_dm(self) -> bool:
        return isinstance(self.layout, DmLayout)

    @property
    def mapping(self) -> Mapping:
        layout = self.layout
        return paired(layout.cluster, layout.slice, layout.element) if isinstance(layout, DmLayout) else layout

    @property
    def bytes(self) -> int:
        """In DM, those of one slice."""
        element = self.layout.element if isinstance(self.layout, DmLayout) else self.layout
        return round_up(element.size * self.dtype.bytes, ALIGNMENT)

    def on(self, device: Device) -> DmTensor | HbmTensor:
        if isinstance(layout := self.layout, DmLayout):
            return DmTensor.from_addr(device, self.dtype, self.address, layout.cluster, layout.slice, layout.element)
        return HbmTensor.from_addr(device, self.dtype, self.address, layout)

    def __str__(self) -> str:
        where = f"[{self.layout}]"
        if isinstance(layout := self.layout, DmLayout):
            where = f"cluster [{layout.cluster}] slice [{layout.slice}] element [{layout.element}]"
        return f"{self.name}: {self.dtype} at {self.address}, {self.bytes} B, events {self.first}..{self.last}, {where}"


@dataclass(frozen=True)
class Transfer:
    """A DMA between HBM and DM. In HBM it takes the tile at the current step along each of the axes `steps`."""

    source: Buffer
    destination: Buffer
    steps: tuple[str, ...] = ()

    def views(self, device: Device, step: int) -> tuple[View, View]:
        """Where it reads and writes in a loop's step `step`, or in its last if it is shorter."""
        views = [self.source.on(device).view(), self.destination.on(device).view_mut()]
        side = int(self.source.is_in_dm)
        for axis in self.steps:
            views[side] = views[side].tile(axis, min(step, views[side].shape[axis] - 1), 1)
        return views[0], views[1]

    def run(self, device: Device, step: int) -> None:
        source, destination = self.views(device, step)
        source.copy_to(device.tdma, destination)

    def __str__(self) -> str:
        in_dm = self.source if self.source.is_in_dm else self.destination
        size = math.prod(in_dm.mapping.axes.values()) * in_dm.dtype.bytes
        tile = f"[{', '.join(self.steps)}]" if self.steps else ""
        names = [each.name + ("" if each.is_in_dm else tile) for each in (self.source, self.destination)]
        how = "to_hbm" if self.source.is_in_dm else "to_dm"
        return f"{how} {names[0]} -> {names[1]}: {size} B in packets of {min(in_dm.bytes, PACKET_BYTES)} B"


@dataclass(frozen=True)
class IndexedTransfer:
    """A gather from the rows of `source`; or a scatter to those of `destination`, which starts as `initial`."""

    source: Buffer
    destination: Buffer
    index: Buffer
    initial: Buffer | None = None

    def run(self, device: Device, step: int) -> None:
        source, destination, index = (each.on(device) for each in (self.source, self.destination, self.index))
        if self.initial is None:
            assert isinstance(source, HbmTensor)
            source.dma_gather(index, destination)
        else:
            assert isinstance(destination, HbmTensor)
            self.initial.on(device).view().copy_to(device.tdma, destination.view_mut())
            source.dma_scatter(index, destination)

    def __str__(self) -> str:
        source, destination, index = self.source.name, self.destination.name, self.index.name
        if self.initial is None:
            return f"dma_gather {source}[{index}] -> {destination}"
        return f"dma_scatter {source} -> {destination}[{index}], over a copy of {self.initial.name}"


Dma = Transfer | IndexedTransfer


@dataclass(frozen=True)
class Work:
    """A statement, or the start or end of a loop."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Plan:
    graph: Graph
    block: Block
    names: Table[Tensor, str]
    axes: Table[Dimension, str]
    parameters: Table[Tensor, Tensor]
    """For each tensor that the TCL takes, the argument whose bytes it is."""
    returns: Table[str, Tensor]
    """For each result, the tensor whose bytes it is."""
    layouts: Table[Tensor, HbmLayout]
    """Of the parameters that do not lie plainly."""
    buffers: tuple[Buffer, ...]
    events: tuple[Dma | Work, ...]

    @property
    def transfers(self) -> list[Dma]:
        return [event for event in self.events if isinstance(event, Dma)]

    @property
    def slice_bytes(self) -> int:
        """The end of the highest buffer in DM."""
        return max((each.address + each.bytes for each in self.buffers if each.is_in_dm), default=0)

    @property
    def hbm_bytes(self) -> int:
        return max((each.address + each.bytes for each in self.buffers if not each.is_in_dm), default=0)

    def replay(self, device: Device, contents: Callable[[Buffer], Array], step: int = 0) -> Iterator[Dma]:
        """Runs the transfers on the model, yielding after each, with one step for each loop.

        The model refuses buffers that overlap while they live. `contents` stands in for the work: it gives the values
        of each buffer as it comes to life, with the axes in the order of its mapping. Indices must be in range.
        """
        for number, event in enumerate(self.events):
            for buffer in (each for each in self.buffers if each.first == number):
                buffer.on(device).claim().view_mut().write(contents(buffer))
            if isinstance(event, Dma):
                event.run(device, step)
                yield event
            for buffer in (each for each in self.buffers if each.last == number):
                buffer.on(device).free()

    def __str__(self) -> str:
        cuts = [cut for cut in self.graph.cuts.values() if cut.part < cut.count]
        lines = [
            f"{self.graph.program.name}: {self.slice_bytes} B in each of {CLUSTERS} x {SLICES} slices, "
            f"{self.hbm_bytes} B of HBM",
            *(f"{cut.name}: {cut.count} in parts of {cut.part}, so as to fit" for cut in cuts),
            *(f"the launcher checks: {each.condition.location.text.strip()}" for each in self.graph.checks),
        ]
        for title, is_in_dm in (("HBM", False), ("DM", True)):
            lines += ["", title, *(f"  {each}" for each in self.buffers if each.is_in_dm == is_in_dm)]
        lines += ["", "Events", *(f"  {number:3} {event}" for number, event in enumerate(self.events))]
        return "\n".join(lines) + "\n"
