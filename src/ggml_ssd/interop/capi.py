"""What every op needs of ggml-ssd.h, in ctypes: the library, its element types, and its statuses as exceptions."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_void_p
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.library import library_path

TYPES = ("float32", "float16", "bfloat16")  # a name's position is its value in the header

_ARGUMENT_TYPES: dict[str, tuple[Any, ...]] = {}


class ArgumentError(UserError, ValueError):
    """An argument has the wrong shape, type, layout, device or value. The message starts with its name."""


class UnsupportedError(UserError):
    """The path that was asked for cannot run this problem on this device."""


class LibraryError(UserError):
    """CUDA or cuBLAS is missing, or reported an error."""


class DeviceFacts(ctypes.Structure):
    _fields_ = (("compute_capability", c_int32), ("n_processor", c_int32), ("shared_bytes", c_int64))


class Heads(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("stride_head", "stride_token", "stride_seq")),
        ("type", c_int32),
    )


def _raise_on_failure(status: Any, _function: object, _arguments: object) -> Any:
    """Runs on the thread that made the call, which is the one that holds its cause."""
    if status != 0:
        cause = library().ggml_ssd_last_error().decode(errors="replace")
        raise {1: ArgumentError, 2: UnsupportedError}.get(status, LibraryError)(cause)
    return status


def declare(name: str, *argument_types: Any) -> None:
    """Gives the arguments of a function that returns a status. Each op declares its own, beside its structs."""
    _ARGUMENT_TYPES[name] = argument_types


declare("ggml_ssd_cuda_device", c_int, POINTER(DeviceFacts))


class _Library(ctypes.CDLL):
    def __getitem__(self, name: str) -> Any:
        """ctypes calls this at a function's first use, so an op may be imported after the library is loaded."""
        function: Any = super().__getitem__(name)
        if name in _ARGUMENT_TYPES:
            function.argtypes, function.errcheck = _ARGUMENT_TYPES[name], _raise_on_failure
        return function


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded library. A function that returns a status raises when it fails."""
    loaded = _Library(str(library_path()))
    loaded.ggml_ssd_last_error.restype = c_char_p
    return loaded
