"""What every op needs of the C API: the library, its element types, and its statuses as exceptions."""

import ctypes
import functools
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.interop.header import ARGUMENT_TYPES
from ggml_ssd.library import library_path

TYPES = ("float32", "float16", "bfloat16")  # a name's position is its value in the header


class ArgumentError(UserError, ValueError):
    """An argument has the wrong shape, type, layout, device or value. The message starts with its name."""


class UnsupportedError(UserError):
    """The path that was asked for cannot run this problem on this device."""


class LibraryError(UserError):
    """CUDA or cuBLAS is missing, or reported an error."""


def _raise_on_failure(status: Any, _function: object, _arguments: object) -> Any:
    """Runs on the thread that made the call, which is the one that holds its cause."""
    if status != 0:
        cause = library().ggml_ssd_last_error().decode(errors="replace")
        raise {1: ArgumentError, 2: UnsupportedError}.get(status, LibraryError)(cause)
    return status


class _Library(ctypes.CDLL):
    def __getitem__(self, name: str) -> Any:
        """ctypes calls this at a function's first use, so a library that lacks another one still serves."""
        function: Any = super().__getitem__(name)
        if name in ARGUMENT_TYPES:
            function.argtypes, function.errcheck = ARGUMENT_TYPES[name], _raise_on_failure
        return function


@functools.cache
def library() -> ctypes.CDLL:
    """The loaded library. A function that returns a status raises when it fails."""
    loaded = _Library(str(library_path()))
    loaded.ggml_ssd_last_error.restype = ctypes.c_char_p
    return loaded
