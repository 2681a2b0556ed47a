"""The choices that a seed makes for one job."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import tilewheel as tw
import torch
from tilewheel.ir import DType

Choice = TypeVar("Choice")
Limits = tuple[int, int]

ANY: Limits = (1, 1 << 30)
MEMORY_BOUND, COMPUTE_BOUND = 1 << 23, 1 << 30
"""Products of extents that take a few milliseconds on two cores."""

_GPU_FACTOR = 16
_SMALL_WORK = 3000
_SHAPES = ("even", "even", "odd", "tall", "wide", "few", "tiny")
_LAYOUTS = ("dense", "dense", "dense", "dense", "transposed", "pitched", "offset")


@dataclass(frozen=True)
class Job:
    kernel: tw.Kernel
    arguments: tuple[Any, ...]
    """What the kernel reads, in order. It changes none of them."""
    formula: Callable[..., Any]
    """The results from the same arguments, in PyTorch. It checks the values, and is the peer."""
    compiles: bool = True
    """False if the formula loops in Python for longer than `torch.compile` can unroll."""


@dataclass(frozen=True)
class Edit:
    """A small change to a family's first result."""

    name: str
    in_kernel: Callable[[Any], Any]
    in_torch: Callable[[torch.Tensor], torch.Tensor]


_UNEDITED = Edit("", lambda value: value, lambda value: value)
_EDITS = (
    _UNEDITED,
    _UNEDITED,
    Edit("scaled", lambda value: value * 0.37 + 0.01, lambda value: value * 0.37 + 0.01),
    Edit("masked", lambda value: tw.where(value > 0, value, 0), lambda value: value.where(value > 0, 0)),
    Edit("squashed", lambda value: value * tw.rsqrt(1 + value * value), lambda value: value * (1 + value**2).rsqrt()),
)


class Draw:
    """Two draws that differ only in `variant` are one job, spelt in two ways. "meta" is a GPU with no data."""

    def __init__(self, seed: int, device: str, variant: int = 0, is_small: bool = False) -> None:
        self.device, self.variant, self.is_small = device, variant, is_small
        self.notes: list[str] = []
        self.spellings: list[str] = []
        self.drawn_edit = _UNEDITED
        self._random = random.Random(f"job {seed}")
        self._generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
        self._layout: str | None = None

    def choose(self, name: str, *options: Choice) -> Choice:
        choice = self._random.choice(options)
        self.notes.append(f"{name}={choice}")
        return choice

    def dtype(self, *options: DType) -> DType:
        """By default one that models use on this device."""
        usual = (tw.f32, tw.f32, tw.bf16) if self.device == "cpu" else (tw.f32, tw.bf16, tw.bf16, tw.f16)
        choice = self._random.choice(options or usual)
        self.notes.append(str(choice))
        return choice

    def spelling(self, *options: Choice) -> Choice:
        choice = options[(self._random.randrange(len(options)) + self.variant) % len(options)]
        self.spellings.append(getattr(choice, "__name__", str(choice)))
        return choice

    def edit(self) -> Callable[[Any], Any]:
        """For the kernel to apply to its first result. The formula's gets the same."""
        self.drawn_edit = self._random.choice(_EDITS)
        self.notes += filter(None, [self.drawn_edit.name])
        return self.drawn_edit.in_kernel

    def second_output(self) -> bool:
        is_wanted = self._random.random() < 0.3
        self.notes += ["two outputs"] * is_wanted
        return is_wanted

    def extents(self, work: int, *limits: Limits, powers: tuple[int, ...] = ()) -> list[int]:
        """One within each of `limits`. Their product, each to its power, is about `work` where the limits allow."""
        shape, count = self._random.choice(_SHAPES), len(limits)
        powers = powers or (1,) * count
        work = int(work * (_GPU_FACTOR if self.device != "cpu" else 1) * 2 ** self._random.uniform(-1, 1))
        work = _SMALL_WORK if self.is_small else max(work >> 10, 2) if shape == "tiny" else work
        weights = [self._random.uniform(0.8, 1.25) for _ in limits]
        if shape in ("tall", "wide"):
            weights[0 if shape == "tall" else -1] *= 5
        if shape == "few" and count > 1:
            low, high = limits[0]
            limits = ((low, min(high, max(low, self._random.randint(1, 8)))), *limits[1:])

        def sized(level: float) -> list[float]:
            return [min(max(2 ** (level * w), low), high) for w, (low, high) in zip(weights, limits, strict=True)]

        levels = (step / 64 for step in range(64 * 40))
        level = next((x for x in levels if math.prod(map(pow, sized(x), powers)) >= work), 40)
        found = []
        for size, (low, high) in zip(sized(level), limits, strict=True):
            unit = 1 << max(int(size).bit_length() - 2, 0)
            rounded = int(size) | 1 if shape == "odd" or self.is_small else round(size / unit) * unit
            found.append(min(max(rounded, low), high))
        self.notes.append(" × ".join(map(str, found)))
        return found

    def floats(self, dtype: DType, *shape: int, low: float | None = None, scale: float = 1.0) -> torch.Tensor:
        """Normal with a mean that is not 0, or uniform from `low`. The first matrix of a job draws a layout."""
        sample = torch.randn if low is None else torch.rand
        values = sample(shape, generator=self._generator, device=self.device) * scale
        return self._laid_out((values + (0.25 * scale if low is None else low)).to(torch_dtype(dtype)))

    def integers(self, dtype: DType, stop: int, *shape: int) -> torch.Tensor:
        values = torch.randint(stop, shape, generator=self._generator, device=self.device)
        return self._laid_out(values.to(torch_dtype(dtype)))

    def keys(self, dtype: DType, stop: int, count: int) -> torch.Tensor:
        """Indices that are uniform, follow Zipf's law as words do, or come sorted."""
        spread = self.choose("keys", "uniform", "zipf", "sorted")
        fractions = torch.rand(count, generator=self._generator, device=self.device, dtype=torch.float64)
        keys = (stop**fractions - 1 if spread == "zipf" else stop * fractions).long().clamp(0, stop - 1)
        return (keys.sort().values if spread == "sorted" else keys).to(torch_dtype(dtype))

    def _laid_out(self, values: torch.Tensor) -> torch.Tensor:
        if self._layout is not None or values.dim() < 2:
            return values
        self._layout = self._random.choice(_LAYOUTS)
        self.notes += [self._layout] * (self._layout != "dense")
        if self._layout == "transposed":
            return values.mT.contiguous().mT
        if self._layout == "pitched":
            return torch.nn.functional.pad(values, (0, 24))[..., : values.shape[-1]]
        if self._layout == "offset":
            return torch.nn.functional.pad(values.flatten(), (1, 0))[1:].view(values.shape)
        return values


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.numpy.name)
    return found
