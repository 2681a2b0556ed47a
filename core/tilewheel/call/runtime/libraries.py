"""What differs between array libraries. None is imported until the caller passes one of its arrays."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from .dtypes import BY_LIBRARY_NAME, DTYPES, numpy_dtype
from .views import DEVICE_NAMES, HOST, METAL, Device, Unusable, View, capsule_view, device_name, working_device

# How native/arrays.c reads an object.
FOREIGN, NUMPY, NUMPY_SCALAR, DLPACK, TORCH = range(5)

_ALIGNMENT = 64
_ALIGNED_FROM_BYTES = 4096
_LEGACY_DEFAULT_STREAM, _NO_SYNCHRONISATION = 1, -1
_EXTERNAL_DEVICE = 12


class Library:
    """Any library that speaks DLPack."""

    kind = DLPACK
    exchange: object = None
    """The capsule of its DLPack C exchange API."""
    mutable = False
    """Whether its arrays may be written when their capsule does not say."""

    def export(self, array: Any, **request: Any) -> object:
        try:
            return array.__dlpack__(max_version=(1, 0), **request)
        except TypeError:
            return array.__dlpack__(**request)

    def view(self, array: Any) -> View:
        try:
            return capsule_view(self.export(array), self.mutable)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unusable(ValueError, f"cannot be read through DLPack: {error}") from error

    def stream(self, device_number: int) -> int | None:
        """The current stream, if the library tells it."""
        return None

    def order_before(self, array: Any, stream: int) -> None:
        """Makes another library's stream wait for what is pending on `array`."""
        array.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """Uninitialised memory beside `like`, or None to leave that to the backend."""
        if working_device(*like.__dlpack_device__()) == HOST:
            return NumPy().allocate(like, shape, dtype)
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"the library of {type(like).__name__} has no way to take a new array; pass the output")
        return None

    def dense_copy(self, array: Any) -> Any:
        """Row-major, and in the same library."""
        if not hasattr(array, "__array_namespace__"):
            raise TypeError(f"the library of {type(array).__name__} has no way to copy an array; pass a dense copy")
        library = array.__array_namespace__()
        return library.reshape(library.asarray(library.reshape(array, (-1,)), copy=True), array.shape)

    def scratch(self, like: Any, size: int) -> tuple[int, object] | None:
        """The address of so many bytes on the current stream, and what holds them; None to leave it to the backend."""
        return None

    def adopt(self, like: Any, result: Any) -> Any:
        """The caller's kind of array for a finished output: a NumPy array, or a capsule of the backend's memory."""
        if not hasattr(like, "__array_namespace__"):
            return result
        if hasattr(result, "shape"):
            adopted = like.__array_namespace__().asarray(result, device=getattr(like, "device", None))
            if result.itemsize == 8 and self.view(adopted).element_bytes != 8:
                raise TypeError(f"the library of {type(like).__name__} narrows {result.dtype}; pass the output")
            return adopted
        return like.__array_namespace__().from_dlpack(_Exported(result, like.__dlpack_device__()))

    def device_view(self, array: Any) -> View:
        """As `view`, but on its device even if the host can see it too. `array` may be what `allocate` gave."""
        return view_of(array)

    def synchronize(self, device: Device) -> None:
        """Waits for the library's own work there, ahead of a launch on a queue that it does not know."""

    def note_writes(self, arrays: tuple[Any, ...]) -> None:
        """Tells the library that these have changed."""


class _Exported:
    def __init__(self, capsule: object, device: Device) -> None:
        self._capsule = capsule
        self._device = device

    def __dlpack__(self, **request: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> Device:
        return self._device


class _Allocating(Library):
    """A library whose own arrays a kernel can fill."""

    mutable = True

    def dense_copy(self, array: Any) -> Any:
        return array.copy(order="C")

    def adopt(self, like: Any, result: Any) -> Any:
        return result


class Masked(Library):
    kind = FOREIGN

    def view(self, array: Any) -> View:
        raise Unusable(TypeError, "is a masked array, and a kernel would ignore its mask; pass .filled(value)")


class Jax(Library):
    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        wanted = numpy_dtype(dtype)
        if sys.modules["jax"].dtypes.canonicalize_dtype(wanted) != wanted:
            raise TypeError(f"JAX would narrow an output of {dtype} to 32 bits; set jax_enable_x64, or pass the output")
        return super().allocate(like, shape, dtype)


class MlxMemory:
    """An MLX array that is only to be read. A bare one takes the way through `mlx.py`."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Mlx(Library):
    """Its memory is unified, so it gives the host's view of an array with no copy. An export evaluates the array."""

    def __init__(self, mlx: Any) -> None:
        self._mlx = mlx

    def export(self, array: Any, **request: Any) -> object:
        return super().export(array, dl_device=HOST) if array.__dlpack_device__() != HOST else super().export(array)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        if self._dtype(dtype) is None:
            raise TypeError(f"MLX has no dtype for an output of {dtype}; pass the output as a NumPy array")
        # Nothing else has seen this array, so it may be written, through NumPy.
        made = MlxMemory(self._mlx.zeros(shape, self._dtype(dtype), stream=self._mlx.cpu))
        view = self.view(made)
        return view._replace(writable=True, owner=(made, view.owner)).numpy()

    def dense_copy(self, array: Any) -> Any:
        return MlxMemory(super().dense_copy(array.array))

    def adopt(self, like: Any, result: Any) -> Any:
        if made := self._behind(result):
            return made.array
        # Left to itself, MLX makes float64 into float32.
        return self._mlx.array(result, self._dtype(BY_LIBRARY_NAME[result.dtype.name]))

    def device_view(self, array: Any) -> View:
        own = self._behind(array) or array
        return capsule_view(super().export(own), False) if isinstance(own, MlxMemory) else view_of(array)

    def _behind(self, array: Any) -> MlxMemory | None:
        """The array whose memory `allocate` lent."""
        while getattr(array, "base", None) is not None:
            array = array.base
        owner = getattr(array, "owner", None)
        return owner[0] if isinstance(owner, tuple) and isinstance(owner[0], MlxMemory) else None

    def _dtype(self, name: str) -> Any:
        return getattr(self._mlx, "bool_" if name == "boolean" else DTYPES[name].library_name, None)


class Foreign(Library):
    def __init__(self, kind: int = FOREIGN) -> None:
        self.kind = kind

    def view(self, array: Any) -> View:
        raise Unusable(TypeError, f"must be a NumPy, PyTorch or other DLPack array, not {type(array).__name__}")


class NumPy(_Allocating):
    kind = NUMPY

    def __init__(self) -> None:
        import ctypes

        import numpy

        self._numpy, self._ctypes = numpy, ctypes
        self._dtype = functools.cache(numpy_dtype)

    def view(self, array: Any) -> View:
        array = self._numpy.asarray(array)
        dtype = array.dtype
        name = BY_LIBRARY_NAME.get(dtype.name, dtype.name)
        if not dtype.isnative:
            raise Unusable(TypeError, f"is byte-swapped {name}; convert it with .astype(x.dtype.newbyteorder())")
        address, is_read_only = array.__array_interface__["data"]
        return View(name, array.shape, array.strides, address, dtype.itemsize, HOST, not is_read_only, array)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        element = self._dtype(dtype)
        size = math.prod(shape) * element.itemsize
        if size < _ALIGNED_FROM_BYTES:
            return self._numpy.empty(shape, element)
        memory: Any = self._numpy.empty(size + _ALIGNMENT, "u1")
        # NumPy's own ways to an address take three times as long.
        address = self._ctypes.addressof(self._ctypes.c_char.from_buffer(memory))
        return self._numpy.ndarray(shape, element, memory, -address % _ALIGNMENT)


class Torch(_Allocating):
    kind = TORCH
    heeds_autocast = False
    """Whether some kernel has a delegate, which casts its arguments."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._dtypes = {name: getattr(torch, dtype.library_name, None) for name, dtype in DTYPES.items()}
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.grad_enabled = torch.is_grad_enabled
        self.is_negated = torch.Tensor.is_neg
        forward, native = torch.autograd.forward_ad, torch._C
        modes, has_function_mode = native._len_torch_dispatch_stack, native._is_torch_function_mode_enabled
        is_tracing, self._is_autocasting = native._is_tracing, native._is_any_autocast_enabled
        # Asked at every call, and only if so is `doubts` asked of each tensor.
        self.is_transforming: Callable[[], bool] = lambda: (
            forward._current_level >= 0
            or modes() > 0
            or has_function_mode()
            or is_tracing()
            or (Torch.heeds_autocast and self._is_autocasting())
        )
        if self.exchange is not None:
            # What the public function ends in. Every version with the exchange API gives it a tuple.
            self.note_writes = torch._C._increment_version  # type: ignore[method-assign]

    def export(self, array: Any, **request: Any) -> object:
        # Unlike __dlpack__, this takes a parameter under no_grad, and a tensor on another GPU than the current.
        return self._torch.utils.dlpack.to_dlpack(array)

    def view(self, array: Any) -> View:
        if array.requires_grad and self.grad_enabled():
            raise Unusable(
                ValueError,
                "requires grad, and the kernel has no backward; give it grad=True, or use .detach() or torch.no_grad()",
            )
        if array.layout != self._torch.strided or array.is_nested:
            raise Unusable(ValueError, "is sparse or nested, and a kernel takes dense tensors")
        if array.is_neg():
            raise Unusable(ValueError, "is a lazily negated view; use .resolve_neg()")
        if array.is_meta or not self._torch._C._has_storage(array):
            raise Unusable(ValueError, "has no memory of its own, as on the meta device; for vmap, see tilewheel-torch")
        if self.is_transforming() and (objection := self.objection(array)):
            raise Unusable(ValueError, objection)
        name, size = str(array.dtype).removeprefix("torch."), array.element_size()
        strides = tuple(stride * size for stride in array.stride())
        dtype, device = BY_LIBRARY_NAME.get(name, name), self._device(array)
        handle = array.untyped_storage().data_ptr() if device == METAL else 0
        return View(dtype, tuple(array.shape), strides, array.data_ptr(), size, device, True, array, handle)

    def synchronize(self, device: Device) -> None:
        if device == METAL:
            self._torch.mps.synchronize()

    def doubts(self, array: Any) -> bool:
        """Whether Python must see this call."""
        return bool((Torch.heeds_autocast and self._is_autocasting()) or self.objection(array))

    def objection(self, array: Any) -> str | None:
        """What PyTorch expects of an operation on `array` here, and a kernel would silently leave undone."""
        torch, tracing = self._torch, sys.modules.get("torch.fx.experimental.proxy_tensor")
        if torch._C._is_tracing() or (tracing and tracing.get_proxy_mode() is not None):
            return "is being traced, and the graph would lack this call; register the kernel with tilewheel-torch"
        if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            return "has a forward-mode tangent, and the kernel has no derivative for it; use .detach()"
        return None

    def is_external(self, array: Any) -> bool:
        """Whether it is on a device that DLPack has no name for."""
        return self._device(array)[0] == _EXTERNAL_DEVICE and not array.is_meta

    def _device(self, array: Any) -> Device:
        name = {"mps": "metal", "xpu": "oneapi"}.get(array.device.type, array.device.type)
        if name == "cuda" and self._torch.version.hip:
            name = "rocm"
        types = {known: number for number, known in DEVICE_NAMES.items()}
        return working_device(types.get(name, _EXTERNAL_DEVICE), array.device.index or 0)

    def stream(self, device_number: int) -> int:
        return int(self._torch.cuda.current_stream(device_number).cuda_stream)

    def order_before(self, array: Any, stream: int) -> None:
        super().order_before(array.detach(), stream)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        # PyTorch reads separate extents sooner than a tuple.
        return self._torch.empty(*shape or [()], dtype=self._dtypes[dtype], device=like.device)

    def dense_copy(self, array: Any) -> Any:
        return array.clone(memory_format=self._torch.contiguous_format)

    def scratch(self, like: Any, size: int) -> tuple[int, object]:
        try:
            memory = self._torch.empty(size, dtype=self._torch.uint8, device=like.device)
        except self._torch.OutOfMemoryError as error:
            raise MemoryError from error
        return memory.data_ptr(), memory

    def note_writes(self, arrays: tuple[Any, ...]) -> None:
        for array in arrays:
            if not array.is_inference():
                self._torch.autograd.graph.increment_version(array)


class CuPy(_Allocating):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def export(self, array: Any, **request: Any) -> object:
        # The launch goes on CuPy's current stream, so nothing needs to wait.
        return super().export(array, stream=_NO_SYNCHRONISATION)

    def stream(self, device_number: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device_number).ptr)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return self._cupy.empty(shape, numpy_dtype(dtype))

    def scratch(self, like: Any, size: int) -> tuple[int, object]:
        with like.device:
            memory = self._cupy.cuda.alloc(size)
        return memory.ptr, memory


def library_of(array: object) -> Library:
    array_type: type = type(array)
    return _library_of_type(array_type)


@functools.cache
def _library_of_type(array_type: type) -> Library:
    numpy, torch, cupy = map(sys.modules.get, ("numpy", "torch", "cupy"))
    if numpy and issubclass(array_type, numpy.generic):
        return Foreign(NUMPY_SCALAR)
    if numpy and issubclass(array_type, numpy.ndarray):
        return Masked() if hasattr(array_type, "mask") else NumPy()
    if torch and issubclass(array_type, torch.Tensor):
        if array_type is torch.Tensor:
            return Torch(torch)
        # A subclass that intercepts operations, such as a DTensor or a FakeTensor, does not hold its own values.
        is_plain = getattr(array_type, "__torch_dispatch__", None) == torch.Tensor.__torch_dispatch__
        return _library_of_type(torch.Tensor) if is_plain else Foreign()
    if cupy and issubclass(array_type, cupy.ndarray):
        return CuPy(cupy)
    if (mlx := sys.modules.get("mlx.core")) and issubclass(array_type, (mlx.array, MlxMemory)):
        return Mlx(mlx) if array_type is MlxMemory else Foreign()
    if not hasattr(array_type, "__dlpack__"):
        return Foreign()
    return Jax() if array_type.__module__.partition(".")[0] in ("jax", "jaxlib") else Library()


def native_fields(array_type: type) -> tuple[Any, ...]:
    """A `tw_library` of native/call.h."""
    library = _library_of_type(array_type)
    of_torch = (getattr(library, name, None) for name in ("grad_enabled", "is_negated", "is_transforming"))
    methods = library.export, library.allocate, library.note_writes
    return library, library.kind, library.exchange, library.mutable, *methods, *of_torch


def allocate(shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    """An output in the library of `like`, or in NumPy for a call that was given no array."""
    library = NumPy() if like is None else library_of(like)
    return library.allocate(like, shape, dtype)


def view_of(array: Any) -> View:
    view = library_of(array).view(array)
    if not view.address and not view.is_empty:
        raise Unusable(ValueError, f"has no memory on {device_name(view.device)}")
    return view


def _readable(array: Any) -> Any:
    mlx = sys.modules.get("mlx.core")
    return MlxMemory(array) if mlx and isinstance(array, mlx.array) else array


def zeros_like(array: Any) -> Any:
    """Zeros that a kernel can write: NumPy's, beside the host's arrays of a library that never writes its own."""
    library = library_of(_readable(array))
    if not library.mutable and (view := view_of(_readable(array))).device == HOST:
        zeros = (library if isinstance(library, Mlx) else NumPy()).allocate(None, view.shape, view.dtype)
        zeros[...] = 0
        return zeros
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    return (namespace or sys.modules[type(array).__module__.partition(".")[0]]).zeros_like(array)


def adopted(like: Any, result: Any) -> Any:
    """Such zeros once they are written, in the library of `like`."""
    is_borrowed = library_of(result).kind == NUMPY != library_of(like).kind
    return library_of(_readable(like)).adopt(like, result) if is_borrowed else result


def copy_of(array: Any) -> Any:
    """What is no array is left for the call to refuse."""
    library = library_of(array)
    return array if isinstance(library, Foreign) else library.dense_copy(array)
