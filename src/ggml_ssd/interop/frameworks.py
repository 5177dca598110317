"""NumPy, PyTorch and CuPy behind one interface: where an array lies, how to make one, and the current stream."""

import importlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError

Array = Any  # of whichever framework the caller uses

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_ML_DTYPES = ("bfloat16", "float8_e4m3fn")  # NumPy and CuPy have these from the package ml_dtypes


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _ML_DTYPES:
        return np.dtype(name)
    if not importlib.util.find_spec("ml_dtypes"):
        raise UserError(f"NumPy and CuPy need the package ml_dtypes for {name}")
    dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    return dtype


def device_name(ordinal: int | None) -> str:
    return "cpu" if ordinal is None else f"cuda:{ordinal}"


@dataclass(frozen=True)
class Layout:
    """An array as the C API sees it. Strides count bytes."""

    array: Array  # keeps the memory alive
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int
    writable: bool = True


class Framework(ABC):
    """One array library on one device: the CUDA device `ordinal`, or the CPU if that is None."""

    name: ClassVar[str]

    def __init__(self, ordinal: int | None = None) -> None:
        self.module: ModuleType = importlib.import_module(self.name)
        self.ordinal = ordinal
        self.device = device_name(ordinal)

    @abstractmethod
    def layout(self, array: Array) -> Layout:
        """Describes an array, which may be another library's if it speaks DLPack. Never copies."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """A copy on this device."""

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """The values on the CPU. PyTorch widens a type that NumPy lacks to float32."""

    def stream(self) -> int:
        """The current cudaStream_t."""
        return 0

    def capturing(self) -> bool:
        """Whether a CUDA graph is capturing the current stream, so that nothing may wait for it."""
        return False


class NumPy(Framework):
    name = "numpy"

    def layout(self, array: Array) -> Layout:
        if not isinstance(array, np.ndarray):
            array = np.from_dlpack(array)
        pointer, dtype = array.ctypes.data, str(array.dtype)
        return Layout(array, pointer, array.shape, array.strides, dtype, array.itemsize, array.flags.writeable)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def upload(self, array: NDArray[Any]) -> Array:
        return array.copy()

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)


class Torch(Framework):
    name = "torch"

    def layout(self, array: Array) -> Layout:
        if not isinstance(array, self.module.Tensor):
            array = self.module.from_dlpack(array)
        itemsize = array.element_size()
        strides = tuple(stride * itemsize for stride in array.stride())
        dtype = str(array.dtype).removeprefix("torch.")
        return Layout(array, array.data_ptr(), tuple(array.shape), strides, dtype, itemsize)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.module.empty(shape, dtype=getattr(self.module, dtype), device=self.device)

    def upload(self, array: NDArray[Any]) -> Array:
        dense = np.ascontiguousarray(array)
        bits = dense.view(f"i{dense.itemsize}") if dense.dtype.name in _ML_DTYPES else dense
        return self.module.from_numpy(bits).to(self.device, copy=True).view(getattr(self.module, dense.dtype.name))

    def download(self, array: Array) -> NDArray[Any]:
        widened = array.float() if str(array.dtype).removeprefix("torch.") in _ML_DTYPES else array
        return np.asarray(widened.detach().cpu().numpy())

    def stream(self) -> int:
        return int(self.module.cuda.current_stream(self.ordinal).cuda_stream)

    def capturing(self) -> bool:
        if self.ordinal is None:
            return False
        with self.module.cuda.device(self.ordinal):
            return bool(self.module.cuda.is_current_stream_capturing())


class CuPy(Framework):
    name = "cupy"

    def layout(self, array: Array) -> Layout:
        if not isinstance(array, self.module.ndarray):
            array = self.module.from_dlpack(array)
        return Layout(array, array.data.ptr, array.shape, array.strides, str(array.dtype), array.itemsize)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.module.cuda.Device(self.ordinal):
            return self.module.empty(shape, numpy_dtype(dtype))

    def upload(self, array: NDArray[Any]) -> Array:
        dense = np.ascontiguousarray(array)
        with self.module.cuda.Device(self.ordinal):
            if dense.dtype.name in _ML_DTYPES:  # CuPy can hold more types than it can convert
                return self.module.asarray(dense.view(f"u{dense.itemsize}")).view(dense.dtype)
            return self.module.asarray(dense)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def stream(self) -> int:
        with self.module.cuda.Device(self.ordinal):
            return int(self.module.cuda.get_current_stream().ptr)

    def capturing(self) -> bool:
        with self.module.cuda.Device(self.ordinal):
            stream = self.module.cuda.get_current_stream()
            return bool(stream.ptr and stream.is_capturing())  # the default stream cannot be captured


def cuda_framework(ordinal: int = 0) -> Framework | None:
    """CuPy on that device if it is installed and can use it, else PyTorch, which is slower to import, else None."""
    if importlib.util.find_spec("cupy") and importlib.import_module("cupy").cuda.is_available():
        return CuPy(ordinal)
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.device_count() > ordinal:
        return Torch(ordinal)
    return None


def ordinal_of(array: Array) -> int | None:
    """The CUDA device that holds an array, or None for the CPU."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"expected a NumPy, PyTorch, CuPy or other DLPack array, got {type(array).__name__}")
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor) and array.device.type == "cpu":
        return None  # DLPack gives pinned memory a device type of its own
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return int(array.device.id)
    kind, ordinal = array.__dlpack_device__()
    if kind not in (_DLPACK_CPU, _DLPACK_CUDA):
        raise ValueError(f"expected an array on the CPU or a CUDA device, got DLPack device type {int(kind)}")
    return None if kind == _DLPACK_CPU else int(ordinal)


def framework_of(array: Array) -> Framework:
    """The array's own framework, or for another library's array, one that can view it through DLPack."""
    ordinal = ordinal_of(array)
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return Torch(ordinal)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return CuPy(ordinal)
    framework = NumPy() if ordinal is None else cuda_framework(ordinal)
    if framework is None:
        raise ValueError("a CUDA array of this library needs PyTorch or CuPy installed, to hold the outputs")
    return framework


def framework_for(device: str) -> Framework:
    """One that can hold arrays on "cpu" or "cuda"."""
    if framework := NumPy() if device == "cpu" else cuda_framework():
        return framework
    raise UserError("arrays on the GPU need CuPy or PyTorch with CUDA, and neither is installed")
