"""Where a model's tensors lie, and its kernels for that place. Array libraries only hold memory."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import runpy
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewheel_llm import kernels
from tilewheel_llm.checkpoint import ModelError

Tensor = Any


class Device:
    """One whose kernels take NumPy arrays: the CPU, a GPU that shares its memory, and every simulator."""

    def __init__(self, name: str, simulate: bool) -> None:
        self.has_fixed_shapes = name in ("tensix", "dm")
        # Those chips' matrix engines take no f32.
        self.dtype = "bf16" if self.has_fixed_shapes else "f32"
        self.kernels: Any = (None if simulate else _built(name)) or _from_source(name, simulate)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return array

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """Zeros on a chip that masks the unused part of a tensor, since a product would still spread its NaN."""
        return self.upload((np.zeros if self.has_fixed_shapes else np.empty)(shape, dtype))

    def recorded(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run`, in the form that is quickest to repeat."""
        return run


class Cuda(Device):
    def __init__(self, name: str, simulate: bool) -> None:
        self._cupy = _needed("cupy", f"the device {name}")
        super().__init__(name, simulate)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._cupy.asarray(array)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor.get())

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return self._cupy.empty(shape, dtype)

    def recorded(self, run: Callable[[], None]) -> Callable[[], None]:
        """As a CUDA graph, since launching a step's kernels one by one takes longer than running them."""
        with self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                run()
            finally:
                graph = stream.end_capture()
        launch: Callable[[], None] = graph.launch
        return launch


class Tenstorrent(Device):
    def __init__(self, name: str, simulate: bool) -> None:
        self._ttnn = _needed("ttnn", f"the device {name}")
        self._card = self._ttnn.open_device(device_id=0)
        super().__init__(name, simulate)

    def upload(self, array: NDArray[Any]) -> Tensor:
        ttnn = self._ttnn
        dtype = getattr(ttnn, array.dtype.name)
        values = array if dtype == ttnn.int32 else array.astype(np.float32)
        return ttnn.Tensor(values, dtype, device=self._card, layout=ttnn.TILE_LAYOUT)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.array(tensor.cpu().to(self._ttnn.ROW_MAJOR_LAYOUT).to_list())


class Furiosa(Device):
    def __init__(self, name: str, simulate: bool) -> None:
        self._torch, furiosa = (_needed(module, f"the device {name}") for module in ("torch", "furiosa.torch"))
        self._card = os.environ.get("TILEWHEEL_DM_DEVICE", "furiosa:0")
        try:
            # The kernels take the whole card, which must be said before a tensor is on it.
            furiosa.set_fusion(8)
            self.upload(np.zeros(1, np.int32))
        except RuntimeError as error:
            raise ModelError(f"cannot open the RNGD card {self._card}: {error}") from error
        super().__init__(name, simulate)

    def upload(self, array: NDArray[Any]) -> Tensor:
        # PyTorch takes no NumPy array of bf16.
        bits = self._torch.tensor(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(self._torch, array.dtype.name)).to(self._card)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor.cpu())


DEVICES: dict[str, type[Device]] = {"cpu": Device, "cuda": Cuda, "msl": Device, "tensix": Tenstorrent, "dm": Furiosa}
_SIMULATED = ("msl", "tensix", "dm")


def open_device(name: str, simulate: bool) -> Device:
    if name not in DEVICES:
        raise ModelError(f"there is no device {name!r}; there are {', '.join(DEVICES)}")
    if simulate and name not in _SIMULATED:
        raise ModelError(f"{name} has no simulator; {', '.join(_SIMULATED)} have one")
    return (Device if simulate else DEVICES[name])(name, simulate)


def _needed(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModelError(f"{user} needs {module}: {error}") from error


def _built(target: str) -> Any:
    """The wheel's kernels, if it was built for the target."""
    with contextlib.suppress(AttributeError, ValueError):
        return kernels.on(target)  # type: ignore[attr-defined]


@functools.cache
def _from_source(target: str, simulate: bool) -> Any:
    """Each is compiled at its first call with a shape, and cached on disk."""
    tw = _needed("tilewheel", "a simulator" if simulate else f"{target}, for which this package was not built,")

    def compiled(kernel: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except tw.Error as error:
                raise ModelError(str(error)) from error

        function = tw.compile(kernel, target, simulate=simulate)
        return call

    path = Path(kernels.__file__)
    source = runpy.run_path(str(path.with_name("_kernels_compiled") / "source.txt" if hasattr(kernels, "on") else path))
    try:
        found = {name: compiled(value) for name, value in source.items() if isinstance(value, tw.Kernel)}
    except tw.Error as error:
        raise ModelError(str(error)) from error
    return types.SimpleNamespace(**found)
